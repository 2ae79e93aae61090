"""An evaluation: one replay in time order, watched as it goes, and judged at its end."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from slatewise.evaluation import trials
from slatewise.evaluation.baselines import Ranker
from slatewise.evaluation.experiments import Outcomes
from slatewise.evaluation.findings import Observations, make_report
from slatewise.evaluation.methods import Method, recipes
from slatewise.evaluation.predictions import Predictions
from slatewise.evaluation.report import Report
from slatewise.evaluation.timeline import Timeline
from slatewise.evaluation.trials import Columns, Trial
from slatewise.features.errors import SlatewiseError
from slatewise.features.events import CONSUMED
from slatewise.features.store import UserStore
from slatewise.models.slate_config import Experiment
from slatewise.replaying import replay_settings
from slatewise.settings import make_settings
from slatewise.workers.assembly import make_memory_store
from slatewise.workers.engine import Result
from slatewise.workers.replay import Replay, recording_decoder
from slatewise.workers.settings import Settings

#: The shares of the events at which the validation slice and the test slice begin.
SLICES = (0.5, 0.8)
#: The rankers, ours and theirs, are fitted afresh this often.
_REFIT_SHARE = 0.1
_VALIDATION_SAMPLES = 0.4
_LEAST_WATCHES, _LEAST_REQUESTS = 100, 100
_WARM_UP, _VALIDATION, _TEST = range(3)


class Evaluation:
    def __init__(
        self, recording: Path, settings: Settings, store: UserStore, samples: int, compare_sources: bool
    ) -> None:
        """It writes to `settings.data_dir`, and to the store."""
        self._recording, self._settings, self._samples = recording, settings, samples
        self._timeline = Timeline(recording, recording_decoder(settings))
        if self._timeline.watches < _LEAST_WATCHES:
            found = self._timeline.watches
            raise SlatewiseError(f"{recording} has {found} valid watches, and an evaluation needs {_LEAST_WATCHES}")
        self._trains_candidates = compare_sources and settings.training.enabled and settings.training.candidates.enabled
        self._compares_sources = compare_sources
        self._replay = Replay(
            make_settings(settings, {"training.candidates.enabled": False}), self._observe, store=store
        )
        engine = self._replay.engine
        self.recipes = {
            stage: recipes(settings.slates, engine.catalog.families, all_of_them=stage == _TEST)
            for stage in (_VALIDATION, _TEST)
        }
        self._stage = _WARM_UP
        self._rankers: dict[Method, Ranker] = {}
        self.seen = Observations(
            uses_requests=self._timeline.ranked_requests >= _LEAST_REQUESTS,
            watches=Columns(),
            validation=Trial(),
            test=Trial(),
            sources=Trial(),
            predictions=Predictions(engine),
            outcomes=Outcomes(Experiment(settings.experiment, settings.slates)),
        )

    def run(self, progress: Callable[[int], None] = lambda _: None) -> Report:
        with self._replay as replay:
            replay.play("evaluation", self._lines(progress))
        return make_report(self._recording.name, self._settings, replay, self.seen, self._timeline.was_sorted)

    def _lines(self, progress: Callable[[int], None]) -> Iterator[tuple[list[int], list[bytes]]]:
        refits = np.arange(SLICES[0], 0.999, _REFIT_SHARE).round(6).tolist()
        for share, numbers, lines in self._timeline.batches([*refits, SLICES[1]]):
            self._stage = sum(share >= start for start in SLICES)
            if refits and share >= refits[0]:
                refits = [later for later in refits if later > share]
                self._refit()
            if self._stage == _TEST and self._compares_sources:
                self._fit_ranker(trials.POPULAR, personal=False)  # cheap enough for anyone to keep fresh
            progress(round(100 * share**2))  # the later slices take far longer
            yield numbers, lines

    def _refit(self) -> None:
        judges_sources = self._stage == _TEST and self._compares_sources
        if judges_sources or not self.seen.uses_requests:
            self._fit_ranker(trials.EASE, personal=True)
        if judges_sources and self._trains_candidates:
            self._replay.train("candidates")

    def _fit_ranker(self, method: Method, personal: bool) -> None:
        watches, catalog = self.seen.watches, self._replay.engine.catalog
        if not len(catalog):
            raise SlatewiseError("the recording has no items before its events: import it with --items")
        if not watches or not len(watches.joined("item")):
            raise SlatewiseError("the first half of the recording has no consumed watch: is watch_s in seconds?")
        self._rankers[method] = Ranker(watches.joined("user"), watches.joined("item"), catalog, personal=personal)

    def _rate(self, moments: float) -> float:
        """The share of this slice's moments to judge, if the whole recording has that many."""
        first, second = SLICES
        wanted, span = (
            (_VALIDATION_SAMPLES, second - first)
            if self._stage == _VALIDATION
            else (1 - _VALIDATION_SAMPLES, 1 - second)
        )
        return self._samples * wanted / max(moments * span, 1)

    def _observe(self, result: Result) -> None:
        seen, engine, counts = self.seen, self._replay.engine, self._replay.summary.outcomes
        trials.note_watches(seen.watches, result)
        seen.outcomes.note(result)
        if self._stage == _WARM_UP:
            return
        is_test, stage_recipes = self._stage == _TEST, self.recipes[self._stage]
        watch_rate = self._rate(self._timeline.events * counts["consumed"] / counts.total())
        events = watched = trials.sample(result, CONSUMED, watch_rate)
        if seen.uses_requests:
            events, requests = trials.own_requests(result, self._rate(self._timeline.ranked_requests))
        if len(events):
            if not seen.uses_requests:
                requests = self._rankers[trials.EASE].requests(result.moments.take(events))
            trial = seen.test if is_test else seen.validation
            trials.compare_orders(trial, engine, result, events, requests, stage_recipes, rivals=is_test)
        if is_test:
            seen.predictions.note(result)
            if self._compares_sources and len(watched):
                trials.compare_sources(seen.sources, engine, result, watched, self._rankers, stage_recipes)


def evaluation_settings(settings: Settings, folder: Path) -> Settings:
    """Models come from the recording alone: one trained elsewhere may have seen its future."""
    values = settings.model_dump(exclude_unset=True, exclude={"models", "feature_log"})
    return replay_settings(make_settings(values), folder, slates=False)


def evaluate(
    recording: Path,
    settings: Settings,
    *,
    samples: int = 30_000,
    compare_sources: bool = True,
    progress: Callable[[int], None] = lambda _: None,
) -> Report:
    """`progress` is told a percentage."""
    with TemporaryDirectory(prefix="slatewise-") as folder:
        settings = evaluation_settings(settings, Path(folder))
        return Evaluation(recording, settings, make_memory_store(settings), samples, compare_sources).run(progress)

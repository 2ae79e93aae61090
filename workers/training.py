"""When to train, and whether to publish. The trainer runs it by the clock, and a replay by event time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from pydantic import BaseModel, Field

from slatewise.features.catalog import Catalog
from slatewise.features.config import Config, Duration
from slatewise.features.feature_log import FeatureLog
from slatewise.models.candidate_model import CandidateModelConfig
from slatewise.models.examples import example_columns
from slatewise.models.files import KINDS, Contender, Kind
from slatewise.models.loading import ModelLoader
from slatewise.models.served_candidates import WATCH_COLUMNS, train_on_watches

logger = logging.getLogger(__name__)


class Schedule(Config):
    enabled: bool = True
    """Train this model."""
    interval: Duration = Field(timedelta(hours=6), ge=timedelta(0))
    """The least time between two trainings."""
    min_examples: int = Field(2000, ge=1)
    """The fewest new consumed watches that a training waits for. The first comes as soon as they are there."""
    window: int = Field(1_000_000, ge=1000)
    """How many of the feature log's latest rows it reads."""
    replay_growth: float = Field(0.05, ge=0)
    """A replay also waits until the watches have grown by this share, so that its cost stays linear."""


class CandidatesSchedule(Schedule):
    interval: Duration = Field(timedelta(hours=24), ge=timedelta(0))
    """The least time between two trainings."""
    window: int = Field(2_000_000, ge=1000)
    """How many of the latest consumed watches it reads."""
    replay_growth: float = Field(0.3, ge=0)
    """A replay also waits until the watches have grown by this share, so that its cost stays linear."""
    model: CandidateModelConfig = CandidateModelConfig()


class TrainingConfig(Schedule):
    """Its own keys are the intent model's."""

    enabled: bool = True
    """Train at all. Models that were published before are still served."""
    candidates: CandidatesSchedule = CandidatesSchedule()


class _Attempt(BaseModel):
    """A kind's last training, whether or not it was promoted."""

    time_ms: int | None = None
    watches: int = 0


@dataclass(frozen=True)
class Trained:
    kind: Kind
    version: str | None  # None if it was not promoted
    verdict: str

    def __str__(self) -> str:
        return (
            f"published {self.version}: {self.verdict}"
            if self.version
            else f"kept the {self.kind} model: {self.verdict}"
        )


class Training:
    def __init__(
        self, config: TrainingConfig, log: FeatureLog, loader: ModelLoader, catalog: Catalog, *, in_replay: bool
    ) -> None:
        self._config, self._log, self._loader, self._catalog, self._in_replay = (
            config,
            log,
            loader,
            catalog,
            in_replay,
        )
        self._attempts: dict[Kind, _Attempt] = {}
        self.reload()

    def reload(self) -> None:
        """Another trainer may have had a turn."""
        for kind in KINDS:
            self._attempts[kind] = _Attempt.model_validate_json(
                self._loader.files.folder.read(f"{kind}/ATTEMPT") or b"{}"
            )

    def due(self, now_ms: int, watches: int, *, at_once: bool = False) -> list[Kind]:
        """`watches` is how many consumed ones were ever logged. `at_once` waits for no interval."""
        return [kind for kind in KINDS if self._config.enabled and self._is_due(kind, now_ms, watches, at_once)]

    def train(self, kind: Kind, now_ms: int, watches: int) -> Trained:
        files, new_watches = self._loader.files, self._new_watches(kind, watches)
        self._loader.update(kind)
        train: Callable[[int], Contender | None] = self._train_intent if kind == "intent" else self._train_candidates
        contender = train(new_watches)
        trained = Trained(kind, None, contender.verdict if contender else "too few examples")
        if contender and contender.is_better:
            trained = Trained(kind, files.publish(contender.manifest, contender.tensors).version, contender.verdict)
        self._attempts[kind] = _Attempt(time_ms=now_ms, watches=watches)
        files.folder.write(f"{kind}/ATTEMPT", self._attempts[kind].model_dump_json().encode())
        logger.log(logging.DEBUG if self._in_replay else logging.INFO, "%s", trained)
        return trained

    def _new_watches(self, kind: Kind, watches: int) -> int:
        """All of them, if the log was started afresh."""
        seen = self._attempts[kind].watches
        return watches - seen if watches >= seen else watches

    def _is_due(self, kind: Kind, now_ms: int, watches: int, at_once: bool) -> bool:
        schedule, last = self._config if kind == "intent" else self._config.candidates, self._attempts[kind]
        growth = schedule.replay_growth * min(last.watches, schedule.window) if self._in_replay else 0
        needed = 1 if at_once else max(schedule.min_examples, growth)
        if not schedule.enabled or self._new_watches(kind, watches) < needed:
            return False
        if at_once or last.time_ms is None or now_ms - last.time_ms >= schedule.interval.total_seconds() * 1000:
            return True
        return not self._loader.files.versions(kind) and watches >= 2 * last.watches

    def _train_intent(self, new_watches: int) -> Contender | None:
        from slatewise.models.intent_training import train_intent_model

        table = self._log.newest(self._config.window, example_columns(self._catalog.families))
        return train_intent_model(table, self._catalog, self._loader.intent, new_watches) if table else None

    def _train_candidates(self, new_watches: int) -> Contender | None:
        schedule = self._config.candidates
        table = self._log.newest(schedule.window, WATCH_COLUMNS, only_consumed=True)
        return (
            train_on_watches(table, self._catalog, schedule.model, self._loader.candidates, new_watches)
            if table
            else None
        )

"""From what an evaluation observed to its report."""

from dataclasses import dataclass

import numpy as np

from slatewise.evaluation import baselines, trials
from slatewise.evaluation.experiments import Outcomes
from slatewise.evaluation.methods import OURS, RANKER, Method
from slatewise.evaluation.predictions import Predictions
from slatewise.evaluation.report import Example, Report, ShownItem, Table
from slatewise.evaluation.scoring import ILD, Scores, watches_around
from slatewise.evaluation.statistics import user_means
from slatewise.evaluation.trials import Columns, Trial
from slatewise.features.catalog import Catalog
from slatewise.features.catalog_arrays import UNKNOWN
from slatewise.features.compiled import Array
from slatewise.features.errors import SlatewiseError
from slatewise.features.intents import TOPIC
from slatewise.features.keys import NO_KEY
from slatewise.workers.replay import Replay
from slatewise.workers.settings import Settings

_LONG_HISTORY = 20
_THIRDS = ("Most focused third", "Middle third", "Broadest third")
_EXAMPLES, _RECENT_SHOWN = 3, 6
_FEW_USERS = 200


@dataclass(frozen=True)
class Observations:
    uses_requests: bool
    watches: Columns
    validation: Trial
    test: Trial
    sources: Trial
    predictions: Predictions
    outcomes: Outcomes


def _scores(trial: Trial, name: str, watches: Columns, catalog: Catalog) -> Scores:
    if not trial.moments or not (scores := Scores(trial, watches, catalog)).measures:
        raise SlatewiseError(
            f"in the {name} slice no user watched anything after a slate, so there is nothing to judge"
        )
    return scores


def make_report(name: str, settings: Settings, replay: Replay, seen: Observations, was_sorted: bool) -> Report:
    catalog, ranker, ours = replay.engine.catalog, Method(RANKER), Method(OURS)
    earlier, test = (
        _scores(seen.validation, "validation", seen.watches, catalog),
        _scores(seen.test, "test", seen.watches, catalog),
    )
    validation = earlier.table("Choosing gamma, on the validation slice", [ranker, *earlier.frontier(OURS)])
    harmless = [row for row in validation.rows if row.ndcg.value >= validation.rows[0].ndcg.value]
    gamma = max(harmless, key=lambda row: np.nan_to_num(row.ild.value)).setting or 0
    on_frontiers = [method for method in test.measures if method.setting is not None]
    means = test.draws([ours, *on_frontiers])
    rival_names = dict.fromkeys(method.name for method in on_frontiers if method.name != OURS)
    # Each rival is shown where it is as diverse as we are, or as near as it comes.
    nearest = [
        min(test.frontier(rival), key=lambda m: abs(means[m][0, ILD] - means[ours][0, ILD])) for rival in rival_names
    ]
    recommended = [Method(OURS, gamma)] if gamma not in (0, settings.slates.gamma) else []
    comparison = test.table("On the test slice", [ranker, *nearest, ours, *recommended])
    promoted = [trained for trained in replay.summary.trainings if trained.version and trained.kind == "intent"]
    notes = {
        "MMR and DPP are left out: install the `baselines` extra.": not baselines.HAS_PYVERSITY,
        "No intent model was promoted, so the priors are smoothed counts.": not promoted,
        "The recording was not in time order, and was sorted first.": not was_sorted,
        "No item has topics, so diversity cannot be measured.": not catalog.arrays.family_sizes[TOPIC],
        f"Only {comparison.users} users were judged, so mind the intervals.": comparison.users < _FEW_USERS,
    }
    return Report(
        recording=name,
        events=replay.summary.events,
        dead_letters=replay.summary.dead_letters.total(),
        candidates="recording" if seen.uses_requests else "EASE",
        models_promoted=len(promoted),
        skewness=replay.loader.intent.manifest.skewness if replay.loader.intent else None,
        gamma=settings.slates.gamma,
        recommended_gamma=gamma,
        validation=validation,
        comparison=comparison,
        lead=test.lead(),
        frontiers=test.table("Frontiers", [ranker, ours, *on_frontiers]),
        ablation=test.table("What each part adds", [ours, *(method for method in test.measures if method.is_ablation)]),
        by_diversity=by_diversity(test),
        sources=_sources(seen, catalog),
        families=seen.predictions.judge(),
        variants=seen.outcomes.judge(),
        examples=_examples(test, seen.watches, catalog),
        notes=[note for note, applies in notes.items() if applies],
    )


def by_diversity(scores: Scores) -> list[Table]:
    """Users with a long history, in thirds by the percentile of their diversity score."""
    rows = np.flatnonzero((scores.moments["sample_size"] >= _LONG_HISTORY) & ~np.isnan(scores.moments["percentile"]))
    users = scores.moments["user"][rows]
    if len(distinct := np.unique(users)) < len(_THIRDS):
        return []
    order = np.argsort(user_means(users, scores.moments["percentile"][rows, None])[:, 0], kind="stable")
    return [
        scores.table(title, [Method(RANKER), Method(OURS)], rows[np.isin(users, third)])
        for title, third in zip(_THIRDS, np.array_split(distinct[order], len(_THIRDS)), strict=True)
    ]


def _sources(seen: Observations, catalog: Catalog) -> list[Table]:
    if not seen.sources.moments or not (scores := Scores(seen.sources, seen.watches, catalog)).measures:
        return []
    methods, unseen = (
        [trials.EASE, trials.POPULAR, trials.CATALOG, trials.BUILT_IN_ORDER, trials.BUILT_IN],
        scores.moments["unseen"],
    )
    groups = {"Candidate sources": np.ones_like(unseen), "Candidate sources, for users unseen in training": unseen}
    return [scores.table(title, methods, rows) for title, rows in groups.items() if rows.any()]


def _examples(scores: Scores, watches: Columns, catalog: Catalog) -> list[Example]:
    """Typical ones, not the best: users around the median gain in diversity."""
    before, after = scores.slates[Method(RANKER)], scores.slates[Method(OURS)]
    gains = np.nan_to_num(scores.measures[Method(OURS)][:, ILD] - scores.measures[Method(RANKER)][:, ILD])
    seasoned = np.flatnonzero(scores.moments["sample_size"] >= min(_RECENT_SHOWN, scores.moments["sample_size"].max()))
    rows = seasoned[np.unique(scores.moments["user"][seasoned], return_index=True)[1]]
    rows = rows[np.argsort(np.abs(gains[rows] - np.median(gains[rows])), kind="stable")[:_EXAMPLES]]
    recent = watches_around(
        watches, scores.moments["user"][rows], scores.moments["sequence"][rows], -np.arange(_RECENT_SHOWN)
    )
    return [
        Example(
            user_id=scores.moments["user_id"][row],
            recent=_shown(latest, np.empty(0), catalog),
            before=_shown(before[row], scores.wanted[row], catalog),
            after=_shown(after[row], scores.wanted[row], catalog),
        )
        for row, latest in zip(rows, recent, strict=True)
    ]


def _shown(keys: Array, wanted: Array, catalog: Catalog) -> list[ShownItem]:
    keys, items = keys[keys != NO_KEY], []
    for key, row in zip(keys, catalog.rows_of(keys), strict=True):
        item_id = "(not in the catalogue)" if row == UNKNOWN else catalog.ids[row]
        topics = [catalog.intent_names[intent] for intent in catalog.tags_of(np.array([row]), TOPIC)[1]["intent"]]
        items.append(
            ShownItem(
                item_id=item_id, title=catalog.titles.get(item_id, item_id), topics=topics, was_watched=key in wanted
            )
        )
    return items

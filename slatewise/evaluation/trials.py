"""During a replay, build each method's slates at a sample of moments, knowing only what came before."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from slatewise.evaluation import baselines
from slatewise.evaluation.methods import OURS, SIZE, Method, Recipe
from slatewise.features.catalog_arrays import UNKNOWN
from slatewise.features.compiled import Array
from slatewise.features.events import CONSUMED, REQUESTED
from slatewise.features.keys import NO_KEY
from slatewise.features.moments import Moments
from slatewise.models.gathering import FROM_CATALOG
from slatewise.models.orders import NO_WISH, Orders, Variants, Wish
from slatewise.models.priors import heads_from_counts
from slatewise.models.reranker import Reranked
from slatewise.workers.engine import Engine, Result

BUILT_IN, BUILT_IN_ORDER, CATALOG, EASE, POPULAR = (
    Method(name)
    for name in ("Built-in slates", "Built-in, not diversified", "Catalogue alone", "EASE", "Recent popularity")
)


class Columns(defaultdict[object, list[Array]]):
    """Arrays that grow a batch at a time."""

    def __init__(self) -> None:
        super().__init__(list)

    def add(self, **parts: Array) -> None:
        for name, part in parts.items():
            self[name].append(part)

    def joined(self, name: object) -> Array:
        self[name][:] = [np.concatenate(self[name])]
        return self[name][0]


@dataclass
class Trial:
    """The moments of one comparison, and each method's slates as i8[moments, SIZE] of item keys."""

    moments: Columns = field(default_factory=Columns)
    slates: Columns = field(default_factory=Columns)

    def note(self, result: Result, events: Array) -> Moments:
        profiles = result.moments.profiles.take(events)
        self.moments.add(
            user=result.batch.user_keys[events],
            user_id=np.array(result.batch.user_ids, object)[result.batch.events["user"][events]],
            sequence=profiles["lifetime_watches"].astype(np.int64),
            sample_size=profiles["sample_size"],
            percentile=profiles["percentile"],
        )
        return result.moments.take(events)

    def add(self, method: Method, keys: Array) -> None:
        self.slates[method].append(np.pad(keys, ((0, 0), (0, SIZE - keys.shape[1])), constant_values=NO_KEY))


def sample(result: Result, outcome: int, rate: float) -> Array:
    """Events of that outcome, drawn by their keys so that a run can be repeated."""
    keys = result.batch.user_keys ^ result.batch.events["key"] ^ result.batch.events["playback"]
    return np.flatnonzero((result.moments.outcomes == outcome) & (keys % (1 << 20) < rate * (1 << 20)))


def _rerank(
    engine: Engine, moments: Moments, users: Array, variants: Variants, requests: list[Wish], source: int
) -> Reranked:
    orders = Orders(variants, source)
    for event, (request, seed) in enumerate(
        zip(requests, users ^ moments.profiles["lifetime_watches"].astype(np.int64), strict=True)
    ):
        orders.add(event, 0, int(seed), request)
    return Reranked(engine.catalog, engine.serving, moments, engine.serving.predict(moments), users, orders)


def own_requests(result: Result, rate: float) -> tuple[Array, list[Wish]]:
    """A sample of the requests that bring candidates."""
    chosen = set(sample(result, REQUESTED, rate).tolist())
    found = {
        question.event: question.wish._replace(size=SIZE, pins=None)
        for question in result.batch.questions
        if question.event in chosen and question.wish.candidates
    }
    return np.array(list(found), np.int64), list(found.values())


def compare_orders(
    trial: Trial,
    engine: Engine,
    result: Result,
    events: Array,
    requests: list[Wish],
    recipes: dict[Method, Recipe],
    rivals: bool,
) -> None:
    """Every method orders the same candidates."""
    moments, catalog = trial.note(result, events), engine.catalog
    variants = Variants([recipe.config for recipe in recipes.values()], catalog.families)
    reranked = _rerank(engine, moments, result.batch.user_keys[events], variants, requests, FROM_CATALOG)
    if rivals and baselines.HAS_PYVERSITY:
        _run_rivals(trial, engine, reranked)
    model, counts = reranked.heads, heads_from_counts(moments.profiles["repeat_slow"], moments.evidence)
    for variant, (method, recipe) in enumerate(recipes.items()):
        reranked.vary(variant, model if recipe.uses_model else counts)
        trial.add(method, reranked.item_keys())


def _run_rivals(trial: Trial, engine: Engine, reranked: Reranked) -> None:
    methods = [Method(name, setting) for name, settings in baselines.TRADE_OFFS.items() for setting in settings]
    slates = np.full((len(methods), len(reranked.jobs), SIZE), NO_KEY)
    for job in range(len(reranked.jobs)):
        # The workspace has the candidates that were left after filtering, and their relevance.
        work = reranked.redo(job)
        rows, relevance = work.gathered.rows[: work.counts[0]], work.scratch.now.relevance[: work.counts[0]]
        keys, vectors = (reranked.named_keys[work.gathered.origins[: len(rows)]], engine.catalog.topic_shares(rows))
        for slate, method in zip(slates[:, job], methods, strict=True):
            chosen = baselines.diversified(method.name, method.setting or 0, vectors, relevance, SIZE)
            slate[: len(chosen)] = keys[chosen]
    for method, keys in zip(methods, slates, strict=True):
        trial.add(method, keys)


def compare_sources(
    trial: Trial,
    engine: Engine,
    result: Result,
    events: Array,
    rankers: dict[Method, baselines.Ranker],
    recipes: dict[Method, Recipe],
) -> None:
    """What a user with no ranker gets after a watch, beside what simple rankers would give."""
    moments, users, serving = trial.note(result, events), result.batch.user_keys[events], engine.serving
    unseen = (
        serving.user_numbers(moments.profiles, users) == UNKNOWN if serving.candidates else np.ones(len(users), bool)
    )
    trial.moments.add(unseen=unseen)
    ours = recipes[Method(OURS)].config
    plain = Variants(
        [ours.model_copy(update={"gamma": 0, "fresh_share": 0, "scores": "relative"})], engine.catalog.families
    )
    full, no_requests = Variants([ours], engine.catalog.families), [NO_WISH] * len(events)
    for method, variants, source in (
        (BUILT_IN, full, serving.built_in_source),
        (BUILT_IN_ORDER, plain, serving.built_in_source),
        (CATALOG, full, FROM_CATALOG),
    ):
        trial.add(method, _rerank(engine, moments, users, variants, no_requests, source).item_keys())
    for method, ranker in rankers.items():
        trial.add(method, _rerank(engine, moments, users, plain, ranker.requests(moments), FROM_CATALOG).item_keys())


def note_watches(watches: Columns, result: Result) -> None:
    events, moments = np.flatnonzero(result.moments.outcomes == CONSUMED), result.moments
    watches.add(
        user=result.batch.user_keys[events],
        item=result.batch.item_keys[events],
        sequence=moments.profiles["lifetime_watches"][events].astype(np.int64),
    )

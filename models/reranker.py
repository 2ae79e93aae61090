"""Builds a batch's priors and slates, with whichever models are being served."""

from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from slatewise.features.catalog import UNKNOWN, Catalog, ranges
from slatewise.features.compiled import Array
from slatewise.features.intents import COMPONENTS, CREATOR, FIXED_INTENTS, TOP_INTENTS, TOPIC
from slatewise.features.keys import id_keys, table_mask
from slatewise.features.messages import Request
from slatewise.features.moments import Moments
from slatewise.features.state import MAX_HISTORY
from slatewise.features.tally import Tally
from slatewise.models.composing import OPTIONS, Composed, Workspace, compose
from slatewise.models.diversifier import ALIGNMENT, Pool, make_policy, make_scratch
from slatewise.models.files import NO_MODEL
from slatewise.models.gathering import FROM_CATALOG, FROM_MODEL, FROM_REQUEST, JOB, Gathered, Supply
from slatewise.models.postings import Postings
from slatewise.models.priors import TOP, Heads, heads_from_counts
from slatewise.models.served_candidates import ServedCandidates
from slatewise.models.slate_config import Experiment, SlatesConfig

if TYPE_CHECKING:  # torch is imported only once there is a model
    from slatewise.models.intent_model import IntentModel

#: A candidate model is asked for this many more items than are wanted, since some will be filtered out.
_SPARE_CANDIDATES = 8


class Orders:
    """The slates that a batch calls for, in the order of their events."""

    def __init__(self, experiment: Experiment, built_in_source: int) -> None:
        self.jobs: list[tuple[int, ...]] = []  # in JOB's layout
        self.ids: list[str] = []
        self.values = array("d")
        self._configs = experiment.configs
        self._built_in_source = built_in_source

    def add(self, event: int, variant: int, seed: int, request: Request | None) -> None:
        config, ids = self._configs[variant], self.ids
        size, source, is_scored, pins = config.size, self._built_in_source, False, config.pins
        start = excluded_start = len(ids)
        if request:
            size = size if request.size is None else request.size
            if request.item_ids is not None:
                source, is_scored = FROM_REQUEST, request.scores is not None
                ids += request.item_ids
                self.values.fromlist(request.scores or [])
                excluded_start = len(ids)
            ids += request.exclude or ()
            if request.pins:
                pins = request.pins | {
                    item_id: at for item_id, at in pins.items() if item_id not in request.pins
                }
        pins_start = len(ids)
        if len(self.values) < pins_start:
            self.values.frombytes(bytes(8 * (pins_start - len(self.values))))
        if pins:
            ids += pins
            self.values.extend(pins.values())
        wanted = 0 if source == FROM_REQUEST else max(config.candidates, 2 * size)
        self.jobs.append(
            (
                event,
                size,
                variant,
                source,
                seed,
                start,
                excluded_start,
                pins_start,
                len(ids),
                is_scored,
                wanted,
                0,
            )
        )


@dataclass(frozen=True)
class Reranked:
    heads: Heads
    jobs: Array  # JOB[jobs]
    supply: Supply
    work: Workspace
    composed: Composed


class Reranker:
    def __init__(self, experiment: Experiment, catalog: Catalog) -> None:
        self.experiment = experiment
        self.intent_model: IntentModel | None = None
        self.candidate_model: ServedCandidates | None = None
        self._catalog = catalog
        self._postings = self._fresh_postings = Postings(catalog)
        self._catalog_rows = np.empty(0, np.int32)  # by the candidate model's item number
        self._bound_intents = 0
        self._policies = np.stack([_policies(config, catalog.families) for config in experiment.configs])
        options = [
            (config.personal, config.fresh_share, config.exclude_watched) for config in experiment.configs
        ]
        self._options = np.array(options, OPTIONS)

    @property
    def model_version(self) -> str:
        return self.intent_model.version if self.intent_model else NO_MODEL["intent"]

    def serve(self, intent: "IntentModel | None", candidates: ServedCandidates | None) -> bool:
        """Swap models between batches. Returns whether the priors change."""
        if candidates is not self.candidate_model:
            self._serve_candidate_model(candidates)
        if priors_change := intent is not self.intent_model:
            self._serve_intent_model(intent)
        return priors_change

    def _serve_intent_model(self, model: "IntentModel | None") -> None:
        self.intent_model, self._bound_intents = model, 0
        self._catalog.use_model_cuts(model.length_cuts if model else None)
        self._bind_intents()

    def _serve_candidate_model(self, model: ServedCandidates | None) -> None:
        self.candidate_model = model
        # One more entry, for the -1 that pads the model's results.
        self._catalog_rows = np.full(len(model.item_keys) + 1 if model else 0, UNKNOWN, np.int32)
        self._bind_items(np.arange(len(self._catalog)))
        self._fresh_postings = Postings(self._catalog, only_unmodelled=True) if model else self._postings

    def take_in(self, rows: Array) -> None:
        """Call with the rows that the catalogue just changed."""
        self._bind_intents()
        self._postings.update(rows)
        if self.candidate_model:
            self._bind_items(rows)
            self._fresh_postings.update(rows)

    def new_orders(self) -> Orders:
        return Orders(self.experiment, FROM_MODEL if self.candidate_model else FROM_CATALOG)

    def rerank(self, moments: Moments, user_keys: Array, orders: Orders, tally: Tally) -> Reranked:
        """Also fills in the moments' percentiles. `user_keys` is i8[events]."""
        if self.intent_model:
            moments.profiles["percentile"] = self.intent_model.percentiles(moments.profiles)
            heads = self.intent_model.heads(moments.profiles, moments.evidence)
        else:
            heads = heads_from_counts(moments.profiles["repeat_slow"], moments.evidence)
        jobs = np.array(orders.jobs, JOB)
        supply = Supply(
            id_keys(orders.ids),
            np.frombuffer(orders.values),
            *self._retrieve(moments, user_keys, jobs),
            self._postings.arrays,
            self._fresh_postings.arrays,
        )
        composed = Composed(
            np.zeros((len(moments.outcomes), len(self._catalog.families), TOP_INTENTS), TOP),
            np.zeros(len(jobs), np.int64),
            np.empty(jobs["size"].sum(), np.int32),
        )
        reranked = Reranked(heads, jobs, supply, self._make_workspace(jobs, tally), composed)
        self._compose(0, len(moments.outcomes), moments, reranked, jobs, composed)
        return reranked

    def redo(self, moments: Moments, reranked: Reranked, job: int) -> Workspace:
        """Build one slate again, for the workspace that describes it."""
        jobs = reranked.jobs[job : job + 1]
        event, size = int(jobs["event"][0]), jobs["size"][0]
        scrap = reranked.composed._replace(lengths=np.zeros(1, np.int64), items=np.empty(size, np.int32))
        self._compose(event, event + 1, moments, reranked, jobs, scrap)
        return reranked.work

    def _compose(
        self, first: int, end: int, moments: Moments, batch: Reranked, jobs: Array, out: Composed
    ) -> None:
        policies, options, catalog = self._policies, self._options, self._catalog.arrays
        compose(
            first, end, moments, batch.heads, jobs, policies, options, batch.supply, catalog, batch.work, out
        )

    def _retrieve(self, moments: Moments, user_keys: Array, jobs: Array) -> tuple[Array, Array]:
        """The candidate model's (catalogue rows, scores) for the jobs that call for it, which are told their row."""
        asking = np.flatnonzero(jobs["source"] == FROM_MODEL) if self.candidate_model else ()
        if not self.candidate_model or not len(asking):
            return np.empty((0, 0), np.int32), np.empty((0, 0), np.float32)
        jobs["retrieval"][asking] = np.arange(len(asking))
        asked = jobs[asking]
        # A job's own count decides its candidates, so that its neighbours in the batch cannot.
        counts = (
            asked["wanted"]
            + np.minimum(asked["pins_start"] - asked["excluded_start"], MAX_HISTORY)
            + _SPARE_CANDIDATES
        )
        rows = np.full((len(asked), counts.max()), UNKNOWN, np.int32)
        scores = np.zeros(rows.shape, np.float32)
        kinds = 2 * counts + self._options["exclude_watched"][asked["variant"]]
        for kind in np.unique(kinds).tolist():
            count, exclude_watched = divmod(kind, 2)
            group = np.flatnonzero(kinds == kind)
            events = asked["event"][group]
            spans = moments.history_spans[events]
            lengths = spans[:, 1] - spans[:, 0]
            history = moments.history_rows[ranges(spans[:, 0], lengths)]
            history = np.where(history == UNKNOWN, UNKNOWN, self._catalog.arrays.items["model_item"][history])
            profiles = moments.profiles.take(events)
            first_event_ms = profiles["last_event_ms"] + 1000 * (profiles["idle_s"] - profiles["age_s"])
            users = self.candidate_model.user_numbers(user_keys[events], first_event_ms)
            items, scores[group, :count] = self.candidate_model.retrieve(
                lengths, history, users, count, bool(exclude_watched)
            )
            rows[group, :count] = self._catalog_rows[items]
        return rows, scores

    def _make_workspace(self, jobs: Array, tally: Tally) -> Workspace:
        families = len(self._catalog.families)
        candidates = int((jobs["end"] - jobs["start"] + jobs["wanted"] + jobs["size"]).max(initial=0))
        alignments = candidates * (self._catalog.most_tags + 1)
        intents = min(alignments + len(FIXED_INTENTS), self._catalog.intent_count)
        rows, origins, wishes, slate = np.empty((4, candidates), np.int32)
        scores, seen = np.empty(candidates), np.empty(table_mask(candidates + MAX_HISTORY) + 1, np.int64)
        starts = np.empty(candidates + 1, np.int32)
        return Workspace(
            tally,
            np.empty((families, COMPONENTS)),
            Gathered(rows, origins, scores, seen, wishes),
            Pool(
                scores,
                starts,
                np.empty(alignments, ALIGNMENT),
                np.empty(intents),
                np.empty(intents, np.int32),
            ),
            np.empty(intents, np.int32),
            make_scratch(candidates, alignments, intents, families),
            slate,
            np.zeros(1, np.int64),
        )

    def _bind_intents(self) -> None:
        intents = self._catalog.arrays.intents[self._bound_intents : self._catalog.intent_count]
        intents["popularity"] = self.intent_model.popularity(intents["key"]) if self.intent_model else 0
        self._bound_intents = self._catalog.intent_count

    def _bind_items(self, rows: Array) -> None:
        items = self._catalog.arrays.items
        if self.candidate_model:
            numbers = items["model_item"][rows] = self.candidate_model.item_numbers(items["key"][rows])
            self._catalog_rows[numbers[numbers != UNKNOWN]] = rows[numbers != UNKNOWN]


def _policies(config: SlatesConfig, families: tuple[str, ...]) -> Array:
    """POLICY[2]: for scores of our own making, and for a request's."""
    gammas = [config.gamma_of(family) for family in families]
    policies = np.concatenate(
        [
            make_policy(gammas, config.satisfaction, kind, config.divide_by_mass)
            for kind in ("relative", config.scores)
        ]
    )
    policies["most"][:, [CREATOR, TOPIC]] = config.max_per_creator or 0, config.max_per_topic or 0
    policies["spacing"][:, [CREATOR, TOPIC]] = config.creator_spacing, config.topic_spacing
    policies["has_rules"] = policies["most"].any() or policies["spacing"].any()
    return policies

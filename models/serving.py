"""The models being served, tied to the catalogue's own numbering of items and intents."""

from typing import TYPE_CHECKING

import numpy as np

from slatewise.features.arrays import ranges
from slatewise.features.catalog import Catalog
from slatewise.features.catalog_arrays import UNKNOWN
from slatewise.features.compiled import Array
from slatewise.features.moments import Moments
from slatewise.models.files import NO_MODEL
from slatewise.models.gathering import FROM_CATALOG, FROM_MODEL
from slatewise.models.postings import Postings
from slatewise.models.priors import Heads, heads_from_counts
from slatewise.models.served_candidates import ServedCandidates

if TYPE_CHECKING:  # torch is imported only once there is a model
    from slatewise.models.intent_model import IntentModel

#: A candidate model is asked for this many more items than are wanted, since some will be filtered out.
_SPARE_CANDIDATES = 8
_MOST_SPARE_FOR_EXCLUDED = 1000


class Serving:
    def __init__(self, catalog: Catalog) -> None:
        self.intent: IntentModel | None = None
        self.candidates: ServedCandidates | None = None
        self.postings = self.fresh_postings = Postings(catalog)
        self._catalog = catalog
        self._catalog_rows = np.empty(0, np.int32)  # by the candidate model's item number
        self._bound_intents = 0

    @property
    def model_version(self) -> str:
        return self.intent.version if self.intent else NO_MODEL["intent"]

    @property
    def built_in_source(self) -> int:
        return FROM_MODEL if self.candidates else FROM_CATALOG

    def swap(self, intent: "IntentModel | None", candidates: ServedCandidates | None) -> bool:
        """Call between batches. Returns whether the priors change."""
        priors_change, candidates_change = intent is not self.intent, candidates is not self.candidates
        self.intent, self.candidates = intent, candidates
        every_row = np.arange(len(self._catalog) if priors_change or candidates_change else 0)
        if candidates_change:
            # One more entry, for the -1 that pads the model's results.
            self._catalog_rows = np.full(len(candidates.item_keys) + 1 if candidates else 0, UNKNOWN, np.int32)
            self._bind_candidates(every_row)
            self.fresh_postings = self.postings.unmodelled() if candidates else self.postings
        if priors_change:
            self._catalog.use_model_cuts(intent.length_cuts if intent else None)
            self._bound_intents = 0
            self._bind_popularity(every_row)
        return priors_change

    def take_in(self, rows: Array) -> None:
        """Call with the rows that the catalogue just changed."""
        self.postings.update(rows)
        if self.intent:
            self._bind_popularity(rows)
        if self.candidates:
            self._bind_candidates(rows)
            self.fresh_postings.update(rows)

    def predict(self, moments: Moments) -> Heads:
        """Also fills in the moments' percentiles."""
        if not self.intent:
            return heads_from_counts(moments.profiles["repeat_slow"], moments.evidence)
        moments.profiles["percentile"] = self.intent.percentiles(moments.profiles)
        return self.intent.heads(moments.profiles, moments.evidence)

    def retrieve(self, moments: Moments, user_keys: Array, jobs: Array, options: Array) -> tuple[Array, Array]:
        """The candidate model's (catalogue rows, scores) for the jobs that call for it, each told its row."""
        if not self.candidates or not len(asking := np.flatnonzero(jobs["source"] == FROM_MODEL)):
            return np.empty((0, 0), np.int32), np.empty((0, 0), np.float32)
        jobs["retrieval"][asking] = np.arange(len(asking))
        asked = jobs.take(asking)
        # Jobs are grouped by their own count, so that their neighbours in the batch cannot change it.
        excluded = np.minimum(asked["pins_start"] - asked["excluded_start"], _MOST_SPARE_FOR_EXCLUDED)
        counts = asked["wanted"] + excluded + _SPARE_CANDIDATES
        rows = np.full((len(asked), counts.max()), UNKNOWN, np.int32)
        scores = np.zeros(rows.shape, np.float32)
        kinds = 2 * counts + options["exclude_watched"][asked["variant"]]
        for kind in set(kinds.tolist()):
            (count, exclude_watched), group = divmod(kind, 2), np.flatnonzero(kinds == kind)
            events = asked["event"][group]
            begins, ends = moments.history_spans[events].T
            history = moments.history_rows[ranges(begins, ends - begins)]
            history = np.where(history == UNKNOWN, UNKNOWN, self._catalog.arrays.items["model_item"][history])
            users = self.user_numbers(moments.profiles.take(events), user_keys[events])
            found = self.candidates.retrieve(ends - begins, history, users, count, bool(exclude_watched))
            rows[group, :count], scores[group, :count] = self._catalog_rows[found[0]], found[1]
        return rows, scores

    def user_numbers(self, profiles: Array, user_keys: Array) -> Array:
        """In the candidate model, or UNKNOWN for users that it did not train on."""
        assert self.candidates
        first_event_ms = profiles["last_event_ms"] + 1000 * (profiles["idle_s"] - profiles["age_s"])
        return self.candidates.user_numbers(user_keys, first_event_ms)

    def _bind_popularity(self, rows: Array) -> None:
        """Of these rows, and of the intents that are new since the last call."""
        items, model = self._catalog.arrays.items, self.intent.popularity if self.intent else None
        intents = self._catalog.arrays.intents[self._bound_intents : self._catalog.intent_count]
        intents["popularity"], intents["baseline"] = (
            model.of_intents(intents["key"], intents["family"]) if model else (0, 0)
        )
        items["popularity"][rows], items["reach"][rows] = model.of_items(items["key"][rows]) if model else (0, UNKNOWN)
        self._bound_intents = self._catalog.intent_count

    def _bind_candidates(self, rows: Array) -> None:
        items = self._catalog.arrays.items
        if self.candidates:
            numbers = items["model_item"][rows] = self.candidates.item_numbers(items["key"][rows])
            self._catalog_rows[numbers[numbers != UNKNOWN]] = rows[numbers != UNKNOWN]

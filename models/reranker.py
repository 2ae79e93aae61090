"""Builds a batch's priors and slates: sets out the arrays that `compose` works in, and keeps them for asking."""

import numpy as np

from slatewise.features.catalog import Catalog
from slatewise.features.compiled import Array
from slatewise.features.intents import COMPONENTS, FIXED_INTENTS, TOP_INTENTS
from slatewise.features.keys import NO_KEY, read_ids, table_mask
from slatewise.features.moments import Moments
from slatewise.features.state import MAX_HISTORY
from slatewise.features.tally import make_tally
from slatewise.models.beliefs import ALIGNMENT, Pool
from slatewise.models.composing import Composed, Workspace, compose
from slatewise.models.diversifier import make_scratch
from slatewise.models.gathering import JOB, Gathered, Supply
from slatewise.models.orders import Orders
from slatewise.models.priors import TOP, Heads
from slatewise.models.serving import Serving


class Reranked:
    """It can be asked more only until the catalogue changes."""

    def __init__(
        self, catalog: Catalog, serving: Serving, moments: Moments, heads: Heads, user_keys: Array, orders: Orders
    ) -> None:
        """`user_keys` is i8[events]."""
        self.heads, self.jobs = heads, np.array(orders.jobs, JOB)
        self._catalog, self._moments, self._orders = catalog, moments, orders
        model_rows, model_scores = serving.retrieve(moments, user_keys, self.jobs, orders.variants.options)
        postings = serving.postings.arrays, serving.fresh_postings.arrays
        #: The ids that the orders name: their JSON text, their places in it, and their keys.
        self.named_text = np.frombuffer(b"".join(orders.ids), np.uint8)
        self.named_keys, self.named_places = read_ids(self.named_text, orders.count)
        values = np.frombuffer(b"".join(orders.values))
        self._supply = Supply(self.named_keys, values, model_rows, model_scores, *postings)
        self._work = _make_workspace(catalog, self.jobs)
        #: TOP[events, families, TOP_INTENTS]
        self.tops = np.zeros((len(moments.outcomes), len(catalog.families), TOP_INTENTS), TOP)
        self._composed = self._compose(0, len(moments.outcomes), self.jobs)

    @property
    def lengths(self) -> Array:
        return self._composed.lengths

    @property
    def items(self) -> Array:
        """Of every slate, end to end: a named id's number, or for a built-in item the complement of its row."""
        return self._composed.items[: self.lengths.sum()]

    def item_keys(self) -> Array:
        """i8[jobs, largest size], padded with NO_KEY."""
        items = self.items
        named, known = np.append(self._supply.keys, NO_KEY), self._catalog.arrays.items["key"]
        keys = np.full((len(self.jobs), self.jobs["size"].max(initial=0)), NO_KEY)
        is_filled = np.arange(keys.shape[1]) < self.lengths[:, None]
        keys[is_filled] = np.where(items >= 0, named[np.maximum(items, 0)], known[np.maximum(~items, 0)])
        return keys

    def vary(self, variant: int, heads: Heads) -> None:
        """Build every slate again from the same candidates, with other settings or priors."""
        self.jobs["variant"], self.heads = variant, heads
        self._composed = self._compose(0, len(self._moments.outcomes), self.jobs)

    def last_slate_rows(self) -> Array:
        """The catalogue rows of the slate that was built last."""
        rows: Array = self._work.gathered.rows[self._work.slate[: self._work.counts[1]]]
        return rows

    def redo(self, job: int) -> Workspace:
        """Build one slate again, for the workspace that describes it."""
        event = int(self.jobs["event"][job])
        self._compose(event, event + 1, self.jobs[job : job + 1])
        return self._work

    def _compose(self, first: int, end: int, jobs: Array) -> Composed:
        out = Composed(self.tops, np.zeros(len(jobs), np.int64), np.empty(jobs["size"].sum(), np.int32))
        policies, options, catalog = (self._orders.variants.policies, self._orders.variants.options, self._catalog)
        compose(
            first,
            end,
            self._moments,
            self.heads,
            jobs,
            policies,
            options,
            self._supply,
            catalog.arrays,
            self._work,
            out,
        )
        return out


def _make_workspace(catalog: Catalog, jobs: Array) -> Workspace:
    """Sized for the worst case. Memory that is never touched costs nothing."""
    families = len(catalog.families)
    candidates = int((jobs["end"] - jobs["start"] + jobs["wanted"] + jobs["size"]).max(initial=0))
    alignments = candidates * (catalog.most_tags + 1)
    intents = min(alignments + len(FIXED_INTENTS), catalog.intent_count)
    rows, origins, wishes, slate, starts = np.empty((5, candidates + 1), np.int32)
    scores, seen = np.empty(candidates), np.empty(table_mask(candidates + MAX_HISTORY) + 1, np.int64)
    pool = Pool(
        scores,
        starts,
        np.empty(alignments, ALIGNMENT),
        np.empty(intents),
        np.empty(intents),
        np.empty(intents, np.int32),
    )
    return Workspace(
        make_tally(catalog),
        np.empty((families, COMPONENTS)),
        Gathered(rows, origins, scores, seen, wishes),
        pool,
        np.empty(intents, np.int32),
        make_scratch(candidates, alignments, intents, families),
        slate,
        np.zeros(2, np.int64),
    )

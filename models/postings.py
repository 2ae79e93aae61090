"""Items by creator and topic, for candidates from the catalogue alone.

Each list is ordered by item key, so a seed picks the same items however the catalogue was built up. New
entries wait in a small sorted array of their own, so an update does not rewrite the large one.
"""

import math
from typing import NamedTuple

import numpy as np

from slatewise.features.catalog import Catalog
from slatewise.features.catalog_arrays import UNKNOWN, CatalogArrays
from slatewise.features.compiled import Array, step
from slatewise.features.intents import CREATOR, TOPIC
from slatewise.features.keys import add_key, scramble

#: Stands for an intent that every item has.
EVERYTHING = -1

#: `order` is the list's number above the item key's low bits. An entry dies when its item is revised.
_ENTRY = np.dtype([("order", "i8"), ("row", "i4"), ("revision", "i4")])
_KEY_BITS = 37
_KEY_MASK = (1 << _KEY_BITS) - 1
_END = 1 << 62


class PostingArrays(NamedTuple):
    settled: Array  # _ENTRY[...], sorted
    recent: Array  # _ENTRY[...], sorted


class Postings:
    def __init__(self, catalog: Catalog) -> None:
        """Starts empty: `update` fills it."""
        self.arrays = PostingArrays(np.empty(0, _ENTRY), np.empty(0, _ENTRY))
        self._catalog = catalog
        self._only_unmodelled = False
        self._deaths = self._rewritten = 0  # since the recent entries last settled

    def unmodelled(self) -> "Postings":
        """The same lists, of only those items that the candidate model lacks, now and after updates."""
        other, is_unmodelled = Postings(self._catalog), self._catalog.arrays.items["model_item"] == UNKNOWN
        other.arrays = PostingArrays(*(entries.compress(is_unmodelled[entries["row"]]) for entries in self.arrays))
        other._only_unmodelled, other._deaths = True, self._deaths
        return other

    def update(self, rows: Array) -> None:
        """Take in the catalogue's rows i[n] that were just added, replaced or deleted."""
        items = self._catalog.arrays.items
        self._deaths += int(np.count_nonzero(items["revision"][rows] > 1))
        rows = rows[~items["deleted"][rows]]
        if self._only_unmodelled:
            rows = rows[items["model_item"][rows] == UNKNOWN]
        owners, intents = [rows], [np.full(len(rows), EVERYTHING)]
        for family in (CREATOR, TOPIC):
            starts, tags = self._catalog.tags_of(rows, family)
            owners.append(np.repeat(rows, np.diff(starts)))
            intents.append(tags["intent"])
        new = np.empty(sum(map(len, owners)), _ENTRY)
        new["row"] = np.concatenate(owners)
        new["revision"] = items["revision"][new["row"]]
        new["order"] = (np.concatenate(intents) + 1) << _KEY_BITS | items["key"][new["row"]] & _KEY_MASK
        settled, recent = self.arrays.settled, _merge(self.arrays.recent, new)
        self._rewritten += len(recent)
        # Settle once waiting has cost as much as settling would, or dead entries could slow a draw.
        if self._rewritten > len(settled) or self._deaths > 256 + 2 * math.isqrt(len(settled)):
            settled, recent, self._deaths, self._rewritten = _merge(settled, recent), np.empty(0, _ENTRY), 0, 0
            settled = settled.compress(items["revision"][settled["row"]] == settled["revision"])
        self.arrays = PostingArrays(settled, recent)


def _merge(ordered: Array, others: Array) -> Array:
    both = np.concatenate([ordered, others])
    return both.take(np.argsort(both["order"], kind="stable"))


@step
def _lower_bound(entries: Array, order: int) -> int:
    low, high = 0, len(entries)
    while low < high:
        middle = (low + high) >> 1
        if entries[middle]["order"] < order:
            low = middle + 1
        else:
            high = middle
    return low


@step
def draw(
    postings: PostingArrays,
    catalog: CatalogArrays,
    intent: int,
    seed: int,
    seen: Array,
    mask: int,
    rows: Array,
    count: int,
    wanted: int,
) -> int:
    """Extend `rows[:count]` to at most `wanted` with an intent's items that the set `seen` lacks.

    Returns the new count. It reads on from a point of the list that the seed picks, and wraps around.
    """
    settled, recent = postings.settled, postings.recent
    first = (intent + 1) << _KEY_BITS
    pivot = first | scramble(seed if intent == EVERYTHING else seed ^ catalog.intents[intent]["key"]) & _KEY_MASK
    for lap in range(2):
        if count >= wanted:
            break
        start, end = (pivot, first + _KEY_MASK + 1) if lap == 0 else (first, pivot)
        at_settled, at_recent = _lower_bound(settled, start), _lower_bound(recent, start)
        while count < wanted:
            next_settled = settled[at_settled]["order"] if at_settled < len(settled) else _END
            next_recent = recent[at_recent]["order"] if at_recent < len(recent) else _END
            if min(next_settled, next_recent) >= end:
                break
            if next_settled <= next_recent:
                entry, at_settled = settled[at_settled], at_settled + 1
            else:
                entry, at_recent = recent[at_recent], at_recent + 1
            item = catalog.items[entry["row"]]
            if item["revision"] == entry["revision"] and add_key(seen, mask, item["key"]):
                rows[count] = entry["row"]
                count += 1
    return count

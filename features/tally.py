"""Sum a history by intent. Features, labels and priors are all read from this one tally."""

from typing import NamedTuple

import numpy as np

from slatewise.features.catalog import Catalog
from slatewise.features.catalog_arrays import UNKNOWN, CatalogArrays, intent_of
from slatewise.features.compiled import Array, inlined, step
from slatewise.features.intents import CREATOR, DECAYS, HORIZONS
from slatewise.features.state import MAX_HISTORY

#: [age in watches, horizon]. The floor keeps clear of subnormal numbers, which are slow.
_WEIGHTS = np.maximum(np.array(DECAYS) ** np.arange(MAX_HISTORY)[:, None], 1e-30)

#: An intent that the history aligns with. `newest` is the position of its latest watch.
MEMBER = np.dtype([("intent", "i4"), ("family", "i4"), ("watches", "i4"), ("newest", "i4")])


class Tally(NamedTuple):
    members: Array  # MEMBER[capacity], in order of first appearance
    weights: Array  # f8[capacity, horizons]
    totals: Array  # f8[families, horizons]
    repeats: Array  # f8[horizons]: the weight of watches whose creator came earlier too
    popularity: Array  # f8[1]: the items' own, summed


def make_tally(catalog: Catalog) -> Tally:
    capacity, families = min(MAX_HISTORY * catalog.most_tags, catalog.intent_count), len(catalog.families)
    totals, repeats = np.empty((families, HORIZONS)), np.empty(HORIZONS)
    return Tally(np.empty(capacity, MEMBER), np.empty((capacity, HORIZONS)), totals, repeats, np.empty(1))


@inlined
def member_slot(members: Array, count: int, intents: Array, intent: int) -> int:
    """Where an intent is among the first `count` members, or -1. A slot left by another tally fails the check."""
    slot = intents[intent]["tally_slot"]
    return int(slot) if slot < count and members[slot]["intent"] == intent else -1


@step
def count_intents(tally: Tally, catalog: CatalogArrays, rows: Array, start: int, end: int) -> int:
    """Tally the catalogue rows `rows[start:end]`, oldest first. Returns the number of members."""
    members, weights, totals = tally.members, tally.weights, tally.totals
    for h in range(HORIZONS):
        tally.repeats[h] = 0.0
        for family in range(len(totals)):
            totals[family, h] = 0.0
    count, tally.popularity[0] = 0, 0.0
    for position in range(start, end):
        if rows[position] == UNKNOWN:
            continue
        item, age = catalog.items[np.uint32(rows[position])], np.uint32(end - 1 - position)
        tally.popularity[0] += item["popularity"]
        for t in range(item["start"], item["end"]):
            tag = catalog.tags[np.uint32(t)]
            found = intent_of(tag, item, catalog.length_cuts)
            if found == UNKNOWN:
                continue
            intent = np.uint32(found)
            slot = catalog.intents[intent]["tally_slot"]
            if slot >= count or members[slot]["intent"] != intent:
                slot = catalog.intents[intent]["tally_slot"] = np.uint32(count)
                count += 1
                members[slot]["intent"], members[slot]["family"], members[slot]["watches"] = (intent, tag["family"], 0)
                for h in range(HORIZONS):
                    weights[slot, h] = 0.0
            elif tag["family"] == CREATOR:
                for h in range(HORIZONS):
                    tally.repeats[h] += _WEIGHTS[age, h]
            members[slot]["watches"] += 1
            members[slot]["newest"] = position - start
            share = tag["share"]
            for h in range(HORIZONS):
                weights[slot, h] += share * _WEIGHTS[age, h]
    for slot in range(count):
        for h in range(HORIZONS):
            totals[np.uint32(members[slot]["family"]), h] += weights[slot, h]
    return count

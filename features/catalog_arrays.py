"""The catalogue as compiled code sees it: what each item aligns with, in flat arrays.

Row and intent numbers depend on the order in which items arrived, so they never leave the process and
never break a tie. Keys do both.
"""

import math
from typing import NamedTuple

import numpy as np

from slatewise.features.compiled import Array, Record, inlined, step
from slatewise.features.intents import (
    REACH,
    REACH_SHARES,
    SHORT,
    VISIT_LENGTH,
    WIDEST_REACH,
)
from slatewise.features.keys import NO_KEY, find_slot

UNKNOWN = -1

ITEM = np.dtype(
    [
        ("duration_s", "f8"),  # 0 when unknown
        ("key", "i8"),
        ("start", "i4"),  # its tags are tags[start:end]
        ("end", "i4"),
        ("creator", "i4"),
        ("revision", "i4"),
        # The next three come from the models being served.
        ("model_item", "i4"),  # its number in the candidate model
        ("popularity", "f4"),  # its share of recent viewing
        ("reach", "i1"),  # its intent in that family, or UNKNOWN
        ("deleted", "?"),
    ],
    align=True,
)
TAG = np.dtype([("share", "f8"), ("intent", "i4"), ("family", "i4")])
INTENT = np.dtype(
    [
        ("key", "i8"),
        # The next two come from the intent model being served.
        ("popularity", "f4"),  # its share of all viewing
        ("baseline", "f4"),  # what a prior may be divided by, or 0
        ("family", "i4"),
        ("size", "i4"),  # items not deleted
        # Scratch space for sparse sets. They sit here to share a cache line with the fields above.
        ("tally_slot", "u4"),
        ("pool_slot", "u4"),
    ]
)

_REACH_SHARES = np.array(list(REACH_SHARES.values()))
# Terciles come from a histogram of durations, which does not depend on the order of items.
BINS_PER_OCTAVE, DURATION_BINS = 8, 256


class CatalogArrays(NamedTuple):
    items: Array  # ITEM[capacity]
    tags: Array  # TAG[capacity]
    intents: Array  # INTENT[capacity]
    table: Array  # i8[slots]: item keys
    table_rows: Array  # i4[slots]
    family_sizes: Array  # i8[families]: the sum of the family's intent sizes
    length_cuts: Array  # f8[2], in seconds


@inlined
def find_row(table: Array, table_rows: Array, key: int) -> int:
    slot = find_slot(table, len(table) - 1, key)
    return UNKNOWN if table[slot] == NO_KEY else int(table_rows[slot])


@step
def find_rows(table: Array, table_rows: Array, keys: Array, rows: Array) -> None:
    for at in range(len(keys)):
        rows[at] = find_row(table, table_rows, keys[at])


@inlined
def intent_of(tag: Record, item: Record, length_cuts: Array) -> int:
    """A tag's intent, or UNKNOWN. Reach and visit length are decided on use, because they move."""
    if tag["family"] == REACH:
        return int(item["reach"])
    if tag["family"] != VISIT_LENGTH:
        return int(tag["intent"])
    return int(SHORT + (item["duration_s"] > length_cuts[0]) + (item["duration_s"] > length_cuts[1]))


@inlined
def catalog_share(intents: Array, family_sizes: Array, intent: int) -> float:
    """For the families whose tiers are cut to a plan, it is the planned share."""
    family = intents[intent]["family"]
    if family == REACH:
        return float(_REACH_SHARES[intent - WIDEST_REACH])
    return 1 / 3 if family == VISIT_LENGTH else float(intents[intent]["size"] / max(family_sizes[family], 1))


@step
def index_rows(items: Array, first: int, end: int, table: Array, table_rows: Array) -> None:
    for row in range(first, end):
        slot = find_slot(table, len(table) - 1, items[row]["key"])
        table[slot], table_rows[slot] = items[row]["key"], row


@step
def count_items(catalog: CatalogArrays, durations: Array, rows: Array, sign: int) -> None:
    for row in rows:
        item = catalog.items[row]
        if item["deleted"]:
            continue
        for t in range(item["start"], item["end"]):
            catalog.intents[catalog.tags[t]["intent"]]["size"] += sign
            catalog.family_sizes[catalog.tags[t]["family"]] += sign
        if item["duration_s"] > 0:
            durations[math.ceil(BINS_PER_OCTAVE * math.log2(max(item["duration_s"], 1.0)))] += sign

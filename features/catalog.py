"""The catalogue: what each item aligns with, in flat arrays that compiled code can walk.

Row and intent numbers depend on the order in which items arrived, so they never leave the process and
never break a tie. Keys do both.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import orjson

from slatewise.features.compiled import Array, Record, inlined, step
from slatewise.features.errors import DeadLetterError
from slatewise.features.intents import (
    BUILT_IN_FAMILIES,
    CREATOR,
    FIXED_INTENTS,
    REACH,
    REACH_SHARES,
    SHORT,
    TOPIC,
    VISIT_LENGTH,
    WIDEST_REACH,
    IntentsConfig,
)
from slatewise.features.keys import NO_KEY, find_slot, id_keys, table_mask
from slatewise.features.messages import MAX_TOPICS, Item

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
_BINS_PER_OCTAVE, _DURATION_BINS = 8, 256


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
def _find_rows(table: Array, table_rows: Array, keys: Array, rows: Array) -> None:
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
def _index_rows(items: Array, first: int, end: int, table: Array, table_rows: Array) -> None:
    for row in range(first, end):
        slot = find_slot(table, len(table) - 1, items[row]["key"])
        table[slot], table_rows[slot] = items[row]["key"], row


@step
def _count_items(catalog: CatalogArrays, durations: Array, rows: Array, sign: int) -> None:
    for row in rows:
        item = catalog.items[row]
        if item["deleted"]:
            continue
        for t in range(item["start"], item["end"]):
            catalog.intents[catalog.tags[t]["intent"]]["size"] += sign
            catalog.family_sizes[catalog.tags[t]["family"]] += sign
        if item["duration_s"] > 0:
            durations[math.ceil(_BINS_PER_OCTAVE * math.log2(max(item["duration_s"], 1.0)))] += sign


def with_room(array: Array, needed: int) -> Array:
    if needed <= len(array):
        return array
    return np.concatenate([array, np.zeros(max(needed - len(array), len(array) // 2), array.dtype)])


class Description(NamedTuple):
    """An item, checked and ready to be added."""

    item_id: str
    title: str | None
    duration_s: float
    creator: int
    tags: list[tuple[float, int, int]]  # in TAG's layout
    deleted: bool


class Catalog:
    def __init__(self, config: IntentsConfig) -> None:
        self.families = config.families
        self.ids: list[str] = []
        self.titles: dict[str, str] = {}
        self.rows: dict[str, int] = {}
        self.intent_names = [name for _, name in FIXED_INTENTS]
        self.most_tags = 0
        self.intent_count = 0  # those that are in the arrays
        self._config = config
        self._intent_families = [family for family, _ in FIXED_INTENTS]
        self._intent_numbers: list[dict[str, int]] = [{} for _ in self.families]
        self._tags_used = 0
        self._durations = np.zeros(_DURATION_BINS, np.int64)
        self._model_cuts: Sequence[float] | None = None
        self.arrays = CatalogArrays(
            np.zeros(16, ITEM),
            np.zeros(16, TAG),
            np.zeros(16, INTENT),
            np.zeros(16, np.int64),
            np.zeros(16, np.int32),
            np.zeros(len(self.families), np.int64),
            np.zeros(2),
        )
        self.add([])

    def __len__(self) -> int:
        return len(self.ids)

    def describe(self, item: Item) -> Description:
        """Raises DeadLetterError for an item past a limit."""
        tags = [(1.0, WIDEST_REACH, REACH)]
        creator = self._number(CREATOR, item.creator_id) if item.creator_id else UNKNOWN
        if creator != UNKNOWN:
            tags.append((1.0, creator, CREATOR))
        duration_s = max(item.duration_s or 0.0, 0.0)
        if duration_s:
            tags.append((1.0, SHORT, VISIT_LENGTH))
        if item.topics:
            self._tag(tags, TOPIC, item.topics)
        for family, name in enumerate(self._config.custom, len(BUILT_IN_FAMILIES)):
            value = (item.attributes or {}).get(name)
            values = value if isinstance(value, list) else [value]
            if len(values) > MAX_TOPICS:
                raise DeadLetterError("limit", f"attributes.{name}: the limit is {MAX_TOPICS} values")
            self._tag(tags, family, [v if v is None or isinstance(v, str) else _spell(v) for v in values])
        return Description(item.item_id, item.title, duration_s, creator, tags, bool(item.deleted))

    def add(self, descriptions: Sequence[Description]) -> Array:
        """Add or replace items, and return their rows as i4[distinct items]."""
        latest: dict[str, Description] = {}
        for description in descriptions:
            if description.deleted and len(description.tags) == 1:
                # A bare deletion keeps what was known, which users' histories still need.
                known = latest.get(description.item_id) or self._known(description.item_id)
                description = known._replace(deleted=True) if known else description
            latest[description.item_id] = description
        self._store_intents()
        rows = self._reserve_rows(list(latest))
        _count_items(self.arrays, self._durations, rows, -1)
        self._store_items(rows, list(latest.values()))
        _count_items(self.arrays, self._durations, rows, 1)
        self.use_model_cuts(self._model_cuts)
        return rows

    @property
    def has_durations(self) -> bool:
        return bool(self._durations.any())

    def terciles(self) -> tuple[float, float]:
        """Of the durations, rounded up to an eighth of an octave."""
        counts = self._durations.cumsum()
        short, medium = 2 ** (np.searchsorted(3 * counts, [counts[-1], 2 * counts[-1]]) / _BINS_PER_OCTAVE)
        return float(short), float(medium)

    def use_model_cuts(self, cuts: Sequence[float] | None) -> None:
        self._model_cuts = cuts
        self.arrays.length_cuts[:] = self._config.length_cuts_s or cuts or self.terciles()

    def rows_of(self, keys: Array) -> Array:
        rows = np.empty(len(keys), np.int32)
        _find_rows(self.arrays.table, self.arrays.table_rows, np.ascontiguousarray(keys), rows)
        return rows

    def tags_of(self, rows: Array, family: int) -> tuple[Array, Array]:
        """One family's tags for i[n] rows: (starts i8[n + 1], TAG[...]). An UNKNOWN row has none."""
        items = self.arrays.items[rows]
        counts = np.where(rows == UNKNOWN, 0, items["end"] - items["start"])
        tags = self.arrays.tags[ranges(items["start"], counts)]
        wanted = tags["family"] == family
        return np.append(0, wanted.cumsum())[np.append(0, counts.cumsum())], tags[wanted]

    def topic_shares(self, rows: Array) -> Array:
        """For catalogue rows of any shape, that shape by the topics among them: each item's share of each."""
        starts, tags = self.tags_of(rows.ravel(), TOPIC)
        topics, columns = np.unique(tags["intent"], return_inverse=True)
        shares = np.zeros((rows.size, len(topics)), np.float32)
        shares[np.repeat(np.arange(rows.size), np.diff(starts)), columns] = tags["share"]
        return shares.reshape(*rows.shape, len(topics))

    def _known(self, item_id: str) -> Description | None:
        if item_id not in self.rows:
            return None
        item = self.arrays.items[self.rows[item_id]]
        tags = self.arrays.tags[item["start"] : item["end"]].tolist()
        return Description(item_id, self.titles.get(item_id), item["duration_s"], item["creator"], tags, True)

    def _number(self, family: int, name: str) -> int:
        number = self._intent_numbers[family].setdefault(name, len(self.intent_names))
        if number == len(self.intent_names):
            self.intent_names.append(name)
            self._intent_families.append(family)
        return number

    def _tag(self, tags: list[tuple[float, int, int]], family: int, names: Sequence[str | None]) -> None:
        distinct = [name for name in dict.fromkeys(names) if name]
        tags += [(1 / len(distinct), self._number(family, name), family) for name in distinct]

    def _store_intents(self) -> None:
        new = slice(self.intent_count, len(self.intent_names))
        intents = with_room(self.arrays.intents, new.stop)
        intents["family"][new] = families = self._intent_families[new]
        names = zip(families, self.intent_names[new], strict=True)
        intents["key"][new] = id_keys([f"{self.families[family]}={name}" for family, name in names])
        self.arrays, self.intent_count = self.arrays._replace(intents=intents), new.stop

    def _reserve_rows(self, ids: list[str]) -> Array:
        first, new_ids = len(self.ids), [item_id for item_id in ids if item_id not in self.rows]
        self.ids += new_ids
        self.rows.update(zip(new_ids, range(first, len(self.ids)), strict=True))
        items = with_room(self.arrays.items, len(self.ids))
        items["key"][first : len(self.ids)] = id_keys(new_ids)
        items["model_item"][first : len(self.ids)] = items["reach"][first : len(self.ids)] = UNKNOWN
        table, table_rows = self.arrays.table, self.arrays.table_rows
        if (slots := table_mask(len(self.ids)) + 1) > len(table):
            table, table_rows, first = np.zeros(slots, np.int64), np.zeros(slots, np.int32), 0
        _index_rows(items, first, len(self.ids), table, table_rows)
        self.arrays = self.arrays._replace(items=items, table=table, table_rows=table_rows)
        return np.array([self.rows[item_id] for item_id in ids], np.int32)

    def _store_items(self, rows: Array, descriptions: list[Description]) -> None:
        new_tags = np.array([tag for description in descriptions for tag in description.tags], TAG)
        if self._tags_used + len(new_tags) > len(self.arrays.tags):
            self._repack_tags(len(new_tags))
        items, counts = self.arrays.items, np.array([len(d.tags) for d in descriptions], np.int64)
        items["end"][rows] = ends = self._tags_used + counts.cumsum()
        items["start"][rows] = ends - counts
        items["revision"][rows] += 1
        items["duration_s"][rows] = [description.duration_s for description in descriptions]
        items["creator"][rows] = [description.creator for description in descriptions]
        items["deleted"][rows] = [description.deleted for description in descriptions]
        self.arrays.tags[self._tags_used : self._tags_used + len(new_tags)] = new_tags
        self._tags_used += len(new_tags)
        self.most_tags = max(self.most_tags, int(counts.max(initial=0)))
        self.titles.update((d.item_id, d.title) for d in descriptions if d.title is not None)

    def _repack_tags(self, room: int) -> None:
        """Drop the tags that updates left behind, and leave space to grow."""
        items = self.arrays.items[: len(self.ids)]
        counts = items["end"] - items["start"]
        tags = self.arrays.tags[ranges(items["start"], counts)]
        items["end"] = counts.cumsum()
        items["start"] = items["end"] - counts
        self._tags_used = len(tags)
        self.arrays = self.arrays._replace(tags=with_room(tags, len(tags) + room + len(items)))


def ranges(starts: Array, counts: Array) -> Array:
    """The concatenation of `range(start, start + count)` over both arrays."""
    ends = np.cumsum(counts)
    indices: Array = np.repeat(starts - (ends - counts), counts) + np.arange(counts.sum())
    return indices


def _spell(value: object) -> str:
    return orjson.dumps(value).decode() if isinstance(value, bool) else str(value)

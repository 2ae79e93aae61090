"""The catalogue: takes in items, and keeps their arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import orjson

from slatewise.features.arrays import ranges, starts_kept, starts_of, with_room
from slatewise.features.catalog_arrays import (
    BINS_PER_OCTAVE,
    DURATION_BINS,
    INTENT,
    ITEM,
    TAG,
    UNKNOWN,
    CatalogArrays,
    count_items,
    find_rows,
    index_rows,
)
from slatewise.features.compiled import Array
from slatewise.features.errors import DeadLetterError
from slatewise.features.intents import (
    BUILT_IN_FAMILIES,
    CREATOR,
    FIXED_INTENTS,
    REACH,
    SHORT,
    TOPIC,
    VISIT_LENGTH,
    WIDEST_REACH,
    IntentsConfig,
)
from slatewise.features.keys import id_keys, table_mask
from slatewise.features.messages import MAX_TOPICS, Item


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
        self._durations = np.zeros(DURATION_BINS, np.int64)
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
        count_items(self.arrays, self._durations, rows, -1)
        self._store_items(rows, list(latest.values()))
        count_items(self.arrays, self._durations, rows, 1)
        self.use_model_cuts(self._model_cuts)
        return rows

    @property
    def has_durations(self) -> bool:
        return bool(self._durations.any())

    def terciles(self) -> tuple[float, float]:
        """Of the durations, rounded up to an eighth of an octave."""
        counts = self._durations.cumsum()
        short, medium = 2 ** (np.searchsorted(3 * counts, [counts[-1], 2 * counts[-1]]) / BINS_PER_OCTAVE)
        return float(short), float(medium)

    def use_model_cuts(self, cuts: Sequence[float] | None) -> None:
        self._model_cuts = cuts
        self.arrays.length_cuts[:] = self._config.length_cuts_s or cuts or self.terciles()

    def rows_of(self, keys: Array) -> Array:
        rows = np.empty(len(keys), np.int32)
        find_rows(self.arrays.table, self.arrays.table_rows, np.ascontiguousarray(keys), rows)
        return rows

    def tags_of(self, rows: Array, family: int) -> tuple[Array, Array]:
        """One family's tags for i[n] rows: (starts i8[n + 1], TAG[...]). An UNKNOWN row has none."""
        items = self.arrays.items[rows]
        counts = np.where(rows == UNKNOWN, 0, items["end"] - items["start"])
        tags = self.arrays.tags[ranges(items["start"], counts)]
        wanted = tags["family"] == family
        return starts_kept(starts_of(counts), wanted), tags[wanted]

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
        index_rows(items, first, len(self.ids), table, table_rows)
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


def _spell(value: object) -> str:
    return orjson.dumps(value).decode() if isinstance(value, bool) else str(value)

"""Each slate's `item_ids` and `priors` as JSON text. As lists and dicts they would cost more than choosing them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import orjson
from pydantic_core import to_json

from slatewise.features.arrays import with_room
from slatewise.features.catalog import Catalog
from slatewise.features.compiled import Array, inlined, step
from slatewise.models.reranker import Reranked

_SHOWN = 3
_DECIMALS = 4
_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _COMMA, _COLON, _POINT, _ZERO = b"{}[],:.0"


@inlined
def _put(character: int, out: Array, at: int) -> int:
    out[at] = character
    return at + 1


@inlined
def _copy(text: Array, start: int, end: int, out: Array, at: int) -> int:
    for step_in in range(end - start):
        out[np.uint64(at + step_in)] = text[np.uint64(start + step_in)]
    return at + end - start


@step
def _write_priors(tops: Array, events: Array, names: Array, starts: Array, out: Array, ends: Array) -> None:
    """`names` has the families' and then the intents'."""
    at, families = 0, tops.shape[1]
    for job in range(len(events)):
        for family in range(families):
            at = _copy(names, starts[family], starts[family + 1], out, _put(_COMMA if family else _OPEN, out, at))
            at = _put(_OPEN, out, _put(_COLON, out, at))
            for rank in range(_SHOWN):
                top = tops[events[job], family, rank]
                if top["intent"] < 0:
                    break
                at, name = _put(_COMMA, out, at) if rank else at, families + top["intent"]
                at = _put(_COLON, out, _copy(names, starts[name], starts[name + 1], out, at))
                digits = np.uint32(top["probability"] * 10**_DECIMALS + 0.5)
                for place in range(_DECIMALS + 1, 1, -1):
                    out[at + place], digits = _ZERO + digits % 10, digits // 10
                at = _put(_POINT, out, _put(_ZERO + int(digits), out, at)) + _DECIMALS
            at = _put(_CLOSE, out, at)
        at = ends[job] = _put(_CLOSE, out, at)


@step
def _write_ids(
    items: Array, lengths: Array, named: Array, places: Array, known: Array, starts: Array, out: Array, ends: Array
) -> None:
    at = first = 0
    for job in range(len(lengths)):
        at = _put(_OPEN_LIST, out, at)
        for position in range(lengths[job]):
            at, item = _put(_COMMA, out, at) if position else at, items[first + position]
            if item >= 0:
                at = _copy(named, places[item, 0], places[item, 1], out, at)
            else:
                at = _copy(known, starts[~item], starts[~item + 1], out, at)
        first += lengths[job]
        at = ends[job] = _put(_CLOSE_LIST, out, at)


class _Spellings:
    """The JSON spelling of each name in a list that only grows."""

    def __init__(self) -> None:
        self.text, self.starts = np.empty(0, np.uint8), np.zeros(1, np.int64)
        self.count = self.longest = 0

    def extend(self, names: Sequence[str]) -> None:
        if not names:
            return
        # Not with orjson, each of whose results holds on to a buffer of 4 kB.
        spelled, used, count = list(map(to_json, names)), self.starts[self.count], self.count + len(names)
        ends = used + np.cumsum(list(map(len, spelled)))
        self.text, self.starts = with_room(self.text, ends[-1]), with_room(self.starts, count + 1)
        self.text[used : ends[-1]] = np.frombuffer(b"".join(spelled), np.uint8)
        self.starts[self.count + 1 : count + 1] = ends
        self.count, self.longest = count, max(self.longest, *map(len, spelled))


def _fragments(out: Array, ends: Array) -> list[orjson.Fragment]:
    text = out[: ends[-1]].tobytes()
    return [orjson.Fragment(text[start:end]) for start, end in pairwise([0, *ends.tolist()])]


class SlateText:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._intents, self._items = catalog, _Spellings(), _Spellings()
        self._intents.extend(catalog.families)

    def priors(self, tops: Array, events: Array) -> list[orjson.Fragment]:
        """For these events of TOP[events, families, TOP_INTENTS]."""
        names, families = self._intents, len(self._catalog.families)
        names.extend(self._catalog.intent_names[names.count - families :])
        out = np.empty(len(events) * families * (_SHOWN + 1) * (names.longest + _DECIMALS + 5), np.uint8)
        ends = np.empty(len(events), np.int64)
        _write_priors(tops, np.ascontiguousarray(events), names.text, names.starts, out, ends)
        return _fragments(out, ends)

    def item_ids(self, reranked: Reranked) -> list[orjson.Fragment]:
        known, items, lengths = self._items, reranked.items, reranked.lengths
        known.extend(self._catalog.ids[known.count :])
        out = np.empty(len(reranked.named_text) + len(items) * (known.longest + 1) + 2 * len(lengths), np.uint8)
        ends = np.empty(len(lengths), np.int64)
        _write_ids(items, lengths, reranked.named_text, reranked.named_places, known.text, known.starts, out, ends)
        return _fragments(out, ends)

"""Each slate's `priors` as JSON text. Built as dicts, they would cost more than all the rest of a slate."""

from itertools import pairwise

import numpy as np
import orjson

from slatewise.features.catalog import Catalog, with_room
from slatewise.features.compiled import Array, step

_SHOWN = 3
_DECIMALS = 4
_OPEN, _CLOSE, _COMMA, _POINT, _ZERO = b"{},.0"


@step
def _write_name(names: Array, starts: Array, number: int, out: Array, at: int) -> int:
    for source in range(starts[number], starts[number + 1]):
        out[at] = names[source]
        at += 1
    return at


@step
def _write_priors(tops: Array, events: Array, names: Array, starts: Array, out: Array, ends: Array) -> None:
    """`names` has the families' and then the intents', each quoted and followed by a colon."""
    at, families = 0, tops.shape[1]
    for job in range(len(events)):
        for family in range(families):
            out[at] = _COMMA if family else _OPEN
            at = _write_name(names, starts, family, out, at + 1)
            out[at], at = _OPEN, at + 1
            for rank in range(_SHOWN):
                top = tops[events[job], family, rank]
                if top["intent"] < 0:
                    break
                out[at] = _COMMA
                at = _write_name(names, starts, families + top["intent"], out, at + (rank > 0))
                digits = np.uint32(top["probability"] * 10**_DECIMALS + 0.5)
                for place in range(_DECIMALS + 1, 1, -1):
                    out[at + place], digits = _ZERO + digits % 10, digits // 10
                out[at], out[at + 1], at = _ZERO + digits, _POINT, at + _DECIMALS + 2
            out[at], at = _CLOSE, at + 1
        out[at], at = _CLOSE, at + 1
        ends[job] = at


class PriorText:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._names, self._starts, self._count = np.empty(0, np.uint8), np.zeros(1, np.int64), 0
        self._longest = 0
        self._learn(list(catalog.families))

    def write(self, tops: Array, events: Array) -> list[orjson.Fragment]:
        """For these events of TOP[events, families, TOP_INTENTS]."""
        families = len(self._catalog.families)
        if new_names := self._catalog.intent_names[self._count - families :]:
            self._learn(new_names)
        out = np.empty(len(events) * families * (_SHOWN + 1) * (self._longest + _DECIMALS + 4), np.uint8)
        ends = np.empty(len(events), np.int64)
        _write_priors(tops, np.ascontiguousarray(events), self._names, self._starts, out, ends)
        text, bounds = out[: ends[-1]].tobytes(), [0, *ends.tolist()]
        return [orjson.Fragment(text[start:end]) for start, end in pairwise(bounds)]

    def _learn(self, names: list[str]) -> None:
        spelled, used = [orjson.dumps(name) + b":" for name in names], self._starts[self._count]
        ends, count = used + np.cumsum(list(map(len, spelled))), self._count + len(names)
        self._names, self._starts = with_room(self._names, ends[-1]), with_room(self._starts, count + 1)
        self._names[used : ends[-1]] = np.frombuffer(b"".join(spelled), np.uint8)
        self._starts[self._count + 1 : count + 1], self._count = ends, count
        self._longest = max(self._longest, *map(len, spelled))

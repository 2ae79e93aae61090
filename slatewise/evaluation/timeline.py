"""A recording's lines in time order, and how many events of each kind it has."""

from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from slatewise.features.decoding import Decoder
from slatewise.features.errors import DeadLetterError
from slatewise.features.messages import Item, Request, Watch, to_ms
from slatewise.features.state import NEVER
from slatewise.workers.recordings import read_lines

_LINES_AT_ONCE = 1024


class Timeline:
    def __init__(self, path: Path, decoder: Decoder) -> None:
        self._path = path
        self.watches = self.ranked_requests = 0
        times, latest_ms = array("q"), NEVER
        is_event = array("b")
        for _, lines in read_lines(path):
            for line in lines:
                try:
                    message = decoder(line)
                except DeadLetterError:
                    message = None
                self.watches += isinstance(message, Watch)
                self.ranked_requests += isinstance(message, Request) and bool(message.item_ids)
                # An item has no time of its own, and stays after the event that it follows.
                if message and not isinstance(message, Item):
                    latest_ms = to_ms(message.timestamp)
                times.append(latest_ms)
                is_event.append(message is not None and not isinstance(message, Item))
        moments = np.array(times, np.int64)
        self.was_sorted = bool((np.diff(moments) >= 0).all())
        if not self.was_sorted:
            moments[~np.array(is_event, bool)] = NEVER  # in a shuffled file an item's place means nothing
        self._order = np.argsort(moments, kind="stable")
        self._events_before = np.append(0, np.array(is_event)[self._order].cumsum())
        self.events = int(self._events_before[-1])

    def batches(self, cuts: list[float]) -> Iterator[tuple[float, list[int], list[bytes]]]:
        """Yield (the share of the events before, numbers, lines). A batch begins at each share in `cuts`."""
        wanted = np.searchsorted(self._events_before, np.ceil(np.array(cuts) * self.events))
        starts = np.union1d(np.arange(0, len(self._order), _LINES_AT_ONCE), wanted[wanted < len(self._order)]).tolist()
        lines = (line for _, batch in read_lines(self._path) for line in batch)
        if not self.was_sorted:
            held = list(lines)
            lines = (held[line] for line in self._order.tolist())
        for start, end in zip(starts, [*starts[1:], len(self._order)], strict=True):
            share = self._events_before[start] / max(self.events, 1)
            yield float(share), list(range(start + 1, end + 1)), [next(lines) for _ in range(start, end)]

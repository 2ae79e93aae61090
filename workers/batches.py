"""Raw records in, columns out: a batch of events in the form that the engine's compiled code takes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import numpy as np
import orjson
from pydantic_core import to_json
from xxhash import xxh3_64_hexdigest

from slatewise.features.catalog import Catalog, Description
from slatewise.features.compiled import Array
from slatewise.features.decoding import Decoder, decode, identify_request
from slatewise.features.errors import DeadLetterError
from slatewise.features.events import EVENT, FORGET, NOT_GIVEN, REFRESH, REQUEST, WATCH
from slatewise.features.keys import NO_KEY, id_keys, text_key
from slatewise.features.messages import MAX_AHEAD_MS, Event, Request, Watch, to_ms
from slatewise.models.orders import NO_WISH, Wish

Headers = Sequence[tuple[str, bytes | None]]

#: Past this, the arrays of one batch would no longer fit in the processor's cache.
MAX_BATCH_EVENTS = 1024


class Chunk(NamedTuple):
    """Consecutive records of one source: a partition of a topic, or a recording."""

    source: str
    values: Sequence[bytes | None]
    offsets: Sequence[int]
    stamps: Iterable[int] = repeat(0)
    headers: Iterable[Headers] = repeat(())
    decoder: Decoder = decode
    #: Records below this offset were answered before: they change state, and nothing is sent for them.
    answered: int = 0
    takes_items: bool = True
    takes_events: bool = True

    def position(self, offset: int) -> int:
        return bisect_left(self.offsets, offset)


class DeadLetter(NamedTuple):
    source: str
    offset: int
    kind: str
    reason: str


class Question(NamedTuple):
    """An event that may get a slate."""

    event: int
    message: Watch | Request
    key: int
    slate_id: str | None
    headers: Headers
    source: str
    offset: int
    error: str | None
    wish: Wish


@dataclass(frozen=True)
class Batch:
    user_ids: list[str]  # in the order of their numbers
    events: Array  # EVENT[n]
    user_keys: Array  # i8[n]
    item_keys: Array  # i8[n]
    logged: Array  # bool[n]: false for events that were answered before, and for invalid requests
    questions: Sequence[Question] = ()

    @classmethod
    def refresh(cls, user_ids: Sequence[str]) -> "Batch":
        """Events that change nothing, and have these users' features computed again."""
        events = np.zeros(len(user_ids), EVENT)
        events["kind"], events["user"] = REFRESH, np.arange(len(events))
        return cls(
            list(user_ids), events, id_keys(user_ids), np.zeros(len(events), np.int64), np.zeros(len(events), bool)
        )

    def changes_of(self, user_ids: set[str]) -> "Batch":
        """The events that may change these users, with nothing to send for them."""
        is_wanted = np.array([user_id in user_ids for user_id in self.user_ids])
        rows = np.flatnonzero(is_wanted[self.events["user"]] & (self.events["kind"] != REQUEST))
        events = self.events.take(rows)
        users, events["user"] = np.unique(events["user"], return_inverse=True)
        ids = [self.user_ids[user] for user in users.tolist()]
        return Batch(ids, events, self.user_keys[rows], self.item_keys[rows], np.zeros(len(rows), bool))


@dataclass
class BatchBuilder:
    asks_on_watch: bool
    users: dict[str, int] = field(default_factory=dict)  # id to number, in order of appearance
    rows: list[tuple[float, ...]] = field(default_factory=list)  # in EVENT's layout
    item_ids: list[str] = field(default_factory=list)  # "" for all but watches
    questions: list[Question] = field(default_factory=list)
    unlogged: list[int] = field(default_factory=list)

    def build(self) -> Batch:
        user_ids, events, logged = list(self.users), np.array(self.rows, EVENT), np.ones(len(self.rows), bool)
        logged[self.unlogged] = False
        user_keys = id_keys(user_ids)[events["user"]]
        return Batch(user_ids, events, user_keys, id_keys(self.item_ids), logged, self.questions)

    def add(
        self, message: Event, time_ms: int, chunk: Chunk, source: int, offset: int, stamp: int, headers: Headers,
        error: str | None = None,
    ) -> None:  # fmt: skip
        event, user = len(self.rows), self.users.setdefault(message.user_id, len(self.users))
        kind, item_id, slate_id, zone, wish = FORGET, "", None, None, NO_WISH
        key = playback = from_slate = NO_KEY
        watch_s, consumed = math.nan, NOT_GIVEN
        if type(message) is Watch:
            kind, item_id, zone = WATCH, message.item_id, message.utc_offset_minutes
            if message.playback_id:
                playback = text_key(f"playback\0{message.playback_id}\0{item_id}")
            if message.event_id:
                key = text_key(f"id\0{message.event_id}")
            elif not playback:
                key = text_key(f"at\0{time_ms}\0{item_id}")
            if message.slate_id:
                from_slate = text_key(message.slate_id)
            if message.watch_s is not None:
                watch_s = message.watch_s
            if message.consumed is not None:
                consumed = message.consumed
        elif type(message) is Request:
            kind, zone = REQUEST, message.utc_offset_minutes
            wish = Wish.of(message.item_ids, message.scores, message.size, message.exclude, message.pins)
            # Freed now, the next request's are made in the same memory.
            message.__dict__.update(item_ids=None, scores=None)
            slate_id = message.request_id or _content_id(message, wish, time_ms)
            key = text_key(slate_id)
        zone = NOT_GIVEN if zone is None else zone
        self.rows.append(
            (kind, user, time_ms, key, playback, from_slate, watch_s, consumed, zone, source, offset, stamp)
        )
        self.item_ids.append(item_id)
        if offset < chunk.answered or error:
            self.unlogged.append(event)
        if offset >= chunk.answered and (type(message) is Request or (self.asks_on_watch and type(message) is Watch)):
            self.questions.append(
                Question(event, message, playback or key, slate_id, headers, chunk.source, offset, error, wish)
            )


def _content_id(request: Request, wish: Wish, time_ms: int) -> str:
    content = orjson.dumps((request.user_id, time_ms, wish.size, wish.exclude, wish.pins, request.explain))
    return xxh3_64_hexdigest(content + wish.ids + (wish.scores or b"") + to_json(request.context))


def split_records(
    chunks: Iterable[Chunk],
    arrival_ms: int,
    catalog: Catalog,
    dead_letters: list[DeadLetter],
    check_user: Callable[[str], None] | None = None,
    asks_on_watch: bool = True,
) -> Iterator[Batch | list[Description]]:
    """Decode records into runs of events and runs of items, in order. Bad ones join `dead_letters`."""
    batch = BatchBuilder(asks_on_watch)
    items: list[Description] = []
    for chunk in chunks:
        source, decoder = text_key(chunk.source), chunk.decoder
        for raw, offset, stamp, headers in zip(chunk.values, chunk.offsets, chunk.stamps, chunk.headers, strict=False):
            if raw is None:
                continue
            message, error = None, None
            try:
                if (message := decoder(raw)) is None:
                    continue
                if message.type == "item":
                    if not chunk.takes_items:
                        raise DeadLetterError("invalid", "type: an item belongs on the items topic")
                    description = catalog.describe(message)
                    if batch.rows:
                        yield batch.build()
                        batch = BatchBuilder(asks_on_watch)
                    items.append(description)
                    continue
                if not chunk.takes_events:
                    raise DeadLetterError("invalid", f"type: a {message.type} belongs on the events topic")
                if (time_ms := to_ms(message.timestamp)) > arrival_ms + MAX_AHEAD_MS:
                    raise DeadLetterError(
                        "limit", f"timestamp: {message.timestamp.isoformat()} is more than a day ahead"
                    )
                if check_user:
                    check_user(message.user_id)
            except DeadLetterError as refusal:
                if offset >= chunk.answered:
                    dead_letters.append(DeadLetter(chunk.source, offset, refusal.kind, str(refusal)))
                known = message.model_dump() if message else refusal.fields or raw
                if not chunk.takes_events or (message := identify_request(known, raw, arrival_ms)) is None:
                    continue
                time_ms, error = to_ms(message.timestamp), str(refusal)
            if items:
                yield items
                items = []
            batch.add(message, time_ms, chunk, source, offset, stamp, headers, error)
            if len(batch.rows) == MAX_BATCH_EVENTS:
                yield batch.build()
                batch = BatchBuilder(asks_on_watch)
    if batch.rows or items:
        yield items or batch.build()

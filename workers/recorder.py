"""Kafka into a recording: the catalogue, then the events of every partition merged by time."""

import heapq
import hmac
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from kafka import KafkaConsumer, TopicPartition

from slatewise.features.decoding import decode
from slatewise.features.errors import DeadLetterError, SlatewiseError
from slatewise.features.keys import text_key
from slatewise.features.messages import MAX_AHEAD_MS, Event, Item, to_line, to_ms
from slatewise.models.files import KINDS
from slatewise.workers.assembly import make_model_loader, make_store
from slatewise.workers.batches import Chunk
from slatewise.workers.kafka_catalog import item_chunks
from slatewise.workers.reading import read_partitions
from slatewise.workers.recordings import write_lines
from slatewise.workers.records import Chunker
from slatewise.workers.settings import Settings
from slatewise.workers.snapshots import write_snapshot
from slatewise.workers.topics import ensure_topics, kafka_errors_explained, make_consumer, sources_of

_PERSONAL_IDS = ("user_id", "event_id", "playback_id", "request_id", "slate_id")
#: A spooled line begins with its time in this many digits, counted from this far before the epoch.
_TIME_DIGITS, _TIME_BIAS_MS = 16, 10**14


@dataclass(frozen=True)
class Stretch:
    """Which events to record. The ends of the ranges are left out."""

    from_ms: int | None = None
    until_ms: int | None = None
    from_offset: int | None = None
    until_offset: int | None = None
    #: Wait this long before reading, so that the stretch holds what arrives meanwhile.
    seconds: float = 0


@dataclass
class Recorded:
    items: int = 0
    events: int = 0
    invalid: int = 0
    users: int = 0  # in the snapshot


class Recorder:
    def __init__(self, settings: Settings, stretch: Stretch, pseudonym_key: bytes | None = None) -> None:
        self._settings, self._stretch, self._pseudonym_key = settings, stretch, pseudonym_key
        self._applied: dict[str, dict[int, int]] = {}
        self._done = Recorded()

    def record(self, output: Path, snapshot: Path | None = None, stop: threading.Event | None = None) -> Recorded:
        """With a snapshot, the stretch begins where the snapshot leaves off. `stop` cuts the wait short."""
        settings, stretch = self._settings, self._stretch
        if snapshot and (stretch.from_ms, stretch.from_offset) != (None, None):
            raise SlatewiseError("a snapshot is of the present, so it cannot go with --from or --from-offset")
        topics, chunker = ensure_topics(settings, settings.event_topics), Chunker(settings)
        sources = sources_of(topics)
        with ExitStack() as stack, kafka_errors_explained(settings.kafka):
            consumer = stack.enter_context(closing(make_consumer(settings.kafka)))
            stored = self._take_snapshot(snapshot, list(sources.values())) if snapshot else {}
            (stop or threading.Event()).wait(stretch.seconds)
            starts, ends = self._bounds(consumer, {p: stored.get(source, 0) for p, source in sources.items()})
            spools = {partition: stack.enter_context(TemporaryFile()) for partition in sources}
            for partition, records in read_partitions(consumer, starts, ends):
                for chunk in chunker.chunks(partition.topic, sources[partition], records):
                    spools[partition].writelines(self._event_lines(chunk))
            with write_lines(output) as file:
                self._write_items(file)
                for spool in spools.values():
                    spool.seek(0)
                # A merge keeps each partition's own order, which is the order that the worker saw.
                merged = heapq.merge(*spools.values(), key=lambda line: line[:_TIME_DIGITS])
                file.writelines(line[_TIME_DIGITS:] for line in merged)
        return self._done

    def _take_snapshot(self, path: Path, sources: list[str]) -> dict[str, int]:
        loader = make_model_loader(self._settings)
        with closing(make_store(self._settings)) as store:
            # The offsets first: every user is then at or past them.
            stored = store.resume(sources)
            self._applied = write_snapshot(path, store, {kind: loader.version(kind) for kind in KINDS}, self._rename)
        self._done.users = len(self._applied)
        return stored

    def _bounds(
        self, consumer: KafkaConsumer, stored: dict[TopicPartition, int]
    ) -> tuple[dict[TopicPartition, int], dict[TopicPartition, int]]:
        stretch, partitions = self._stretch, list(stored)
        starts, ends = consumer.beginning_offsets(partitions), consumer.end_offsets(partitions)
        if stretch.from_ms is not None:
            # No event is dated more than a day after its record, so earlier records need not be read.
            found = consumer.offsets_for_times(dict.fromkeys(partitions, max(stretch.from_ms - MAX_AHEAD_MS, 0)))
            starts |= {partition: place.offset for partition, place in found.items() if place}
        if stretch.until_offset is not None:
            ends = {partition: min(end, stretch.until_offset) for partition, end in ends.items()}
        return {p: max(starts[p], stored[p], stretch.from_offset or 0) for p in partitions}, ends

    def _rename(self, name: str) -> str:
        return hmac.digest(self._pseudonym_key, name.encode(), "sha256").hex()[:24] if self._pseudonym_key else name

    def _event_lines(self, chunk: Chunk) -> Iterator[bytes]:
        stretch, source, time_ms = self._stretch, text_key(chunk.source), -_TIME_BIAS_MS
        for raw, offset in zip(chunk.values, chunk.offsets, strict=True):
            try:
                message = None if raw is None else chunk.decoder(raw)
            except DeadLetterError:
                self._done.invalid += 1
                # Kept, so that a replay refuses it too, unless that could give away a user.
                if raw and chunk.decoder is decode and not self._pseudonym_key and b"\n" not in raw.strip():
                    yield b"%016d%s\n" % (time_ms + _TIME_BIAS_MS, raw.strip())
                continue
            if message is None or isinstance(message, Item):
                continue
            time_ms = to_ms(message.timestamp)
            is_early = stretch.from_ms is not None and time_ms < stretch.from_ms
            is_late = stretch.until_ms is not None and time_ms >= stretch.until_ms
            if not is_early and not is_late and offset > self._applied.get(message.user_id, {}).get(source, -1):
                self._done.events += 1
                yield b"%016d%s\n" % (time_ms + _TIME_BIAS_MS, to_line(self._pseudonymised(message)))

    def _pseudonymised(self, event: Event) -> Event:
        """Other ids often hold the user's, and a request's context may hold anything."""
        if not self._pseudonym_key:
            return event
        renamed = {name: self._rename(value) for name in _PERSONAL_IDS if (value := getattr(event, name, None))}
        return event.model_copy(update=renamed | ({"context": None} if event.type == "request" else {}))

    def _write_items(self, file: IO[bytes]) -> None:
        for chunk in item_chunks(self._settings, {}):
            for raw in filter(None, chunk.values):
                try:
                    if isinstance(message := chunk.decoder(raw), Item):
                        file.write(to_line(message) + b"\n")
                        self._done.items += 1
                except DeadLetterError:
                    self._done.invalid += 1

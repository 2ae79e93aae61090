"""Recordings and dead letters into Kafka."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson
from kafka import KafkaProducer, OffsetAndMetadata

from slatewise.features.decoding import decode
from slatewise.features.errors import DeadLetterError, SlatewiseError
from slatewise.features.messages import MAX_MESSAGE_BYTES, Incoming, Item, to_line, to_ms
from slatewise.workers.reading import read_partitions
from slatewise.workers.recordings import Progress, read_lines
from slatewise.workers.replay import recording_decoder
from slatewise.workers.settings import Settings
from slatewise.workers.topics import ensure_topics, kafka_errors_explained, make_consumer, make_producer, partitions_of

DEAD_LETTER_HEADERS = ("reason", "kind", "topic", "partition", "offset", "omitted")
#: kafka-python buffers without limit, so the sender is waited for this often.
_UNFLUSHED_BYTES = 8 << 20
#: A busy worker looks for new items ten times a second.
_ITEMS_HEAD_START_S = 0.2


class _Sender:
    """Sends with bounded memory, and fails if a record was not delivered."""

    def __init__(self, producer: KafkaProducer) -> None:
        self._producer = producer
        self._deliveries: list[Any] = []
        self._bytes = 0

    def send(
        self,
        topic: str,
        key: bytes | None,
        value: bytes,
        headers: list[tuple[str, bytes]] | None = None,
        partition: int | None = None,
    ) -> None:
        self._deliveries.append(self._producer.send(topic, value, key, headers, partition))
        self._bytes += len(value) + 200
        if self._bytes > _UNFLUSHED_BYTES:
            self.flush()

    def flush(self) -> None:
        self._producer.flush()
        for delivery in self._deliveries:
            if delivery.exception:
                raise delivery.exception
        self._deliveries, self._bytes = [], 0


@contextmanager
def _sending(settings: Settings) -> Iterator[_Sender]:
    with kafka_errors_explained(settings.kafka), closing(make_producer(settings.kafka)) as producer:
        sender = _Sender(producer)
        yield sender
        sender.flush()


@dataclass
class Published:
    items: int = 0
    events: int = 0
    invalid: int = 0  # sent as they are, for a worker to set aside
    too_large: list[int] = field(default_factory=list)  # the lines that could not be sent


def _route_invalid(line: bytes) -> tuple[bool, bytes | None]:
    """Whether a bad line is meant as an item, and its key, as far as can be told."""
    with suppress(orjson.JSONDecodeError, AttributeError):
        fields = orjson.loads(line)
        is_item = fields.get("type") == "item"
        key = fields.get("item_id" if is_item else "user_id")
        # A compacted topic takes no record without a key, and a valid item's key would have it replaced.
        return is_item, b"\0invalid" + line[:200] if is_item else None if key is None else str(key)[:256].encode()
    return False, None


def publish(
    settings: Settings, recording: Path, speed: float | None = None, progress: Progress | None = None
) -> Published:
    """With a `speed`, events keep their spacing in time, divided by it."""
    if not recording.exists():
        raise SlatewiseError(f"cannot read {recording}: No such file or directory")
    topics, decoder, done = settings.kafka.topics, recording_decoder(settings), Published()
    ensure_topics(settings, [topics.items, topics.events])
    origin: tuple[float, float] | None = None
    has_unsent_items = False
    with _sending(settings) as sender:
        for numbers, lines in read_lines(recording, progress):
            for number, line in zip(numbers, lines, strict=True):
                message: Incoming | None = None
                try:
                    if (message := decoder(line)) is None:
                        continue
                    is_item = isinstance(message, Item)
                    key: bytes | None = (message.item_id if isinstance(message, Item) else message.user_id).encode()
                    line = line if decoder is decode else to_line(message)
                except DeadLetterError:
                    if len(line) > MAX_MESSAGE_BYTES:
                        done.too_large.append(number)
                        continue
                    is_item, key = _route_invalid(line)
                    done.invalid += 1
                if has_unsent_items and not is_item:
                    sender.flush()
                    time.sleep(0 if done.events else _ITEMS_HEAD_START_S)
                has_unsent_items = is_item
                if speed and message and not isinstance(message, Item):
                    event_s = to_ms(message.timestamp) / 1000
                    origin = origin or (time.monotonic(), event_s)
                    if event_s < time.time() + 86_400:
                        time.sleep(max(origin[0] + (event_s - origin[1]) / speed - time.monotonic(), 0))
                sender.send(topics.items if is_item else topics.events, key, line)
                done.items, done.events = done.items + is_item, done.events + (not is_item)
    return done


def resend_dead_letters(settings: Settings) -> int:
    """Send the dead letters that were not yet resent back to their topics, and return how many.

    One that is refused again becomes a new dead letter. A consumer group of its own remembers how far it got.
    """
    kafka, sent = settings.kafka, set()
    partitions = partitions_of(list(ensure_topics(settings, [kafka.topics.dead_letters]).values()))
    with _sending(settings) as sender, closing(make_consumer(kafka, f"{kafka.group}.resend")) as consumer:
        earliest, ends = consumer.beginning_offsets(partitions), consumer.end_offsets(partitions)
        starts = {partition: max(consumer.committed(partition) or 0, earliest[partition]) for partition in partitions}
        for _, records in read_partitions(consumer, starts, ends):
            for record in records:
                notes = dict(record.headers)
                # A dead letter is delivered at least once, so one record may have several.
                origin = tuple(notes.get(name, b"") for name in ("topic", "partition", "offset"))
                if origin[0] and "omitted" not in notes and origin not in sent:
                    sent.add(origin)
                    headers = [(name, text or b"") for name, text in record.headers if name not in DEAD_LETTER_HEADERS]
                    sender.send(origin[0].decode(), record.key, record.value, headers, int(origin[1]))
        sender.flush()
        consumer.commit({partition: OffsetAndMetadata(end, "", -1) for partition, end in ends.items()})
    return len(sent)

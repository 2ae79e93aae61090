"""What the worker sends: slates, dead letters and the feature log, in whole Kafka batches."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.errors import KafkaError, MessageSizeTooLargeError
from aiokafka.partitioner import murmur2

from slatewise.features.errors import RewindError
from slatewise.workers.batches import DeadLetter, Headers
from slatewise.workers.kafka_config import KafkaConfig
from slatewise.workers.slate_writer import OutgoingSlate
from slatewise.workers.topics import MAX_DEAD_LETTER_BYTES

logger = logging.getLogger(__name__)

#: (key, value, headers)
_Record = tuple[bytes | None, bytes | None, Headers]
#: Under a broker's default limit of 1 MiB. A larger record gets a batch to itself.
_BATCH_BYTES = 900_000
_MAX_TRACE_HEADER_BYTES = 2048


@lru_cache(maxsize=1 << 16)
def _key_and_hash(user_id: str) -> tuple[bytes, int]:
    """Java's partitioner, so that other clients agree on a user's partition."""
    key = user_id.encode()
    return key, murmur2(key) & 0x7FFFFFFF


@contextmanager
def _as_rewind() -> Iterator[None]:
    try:
        yield
    except (KafkaError, OSError) as error:
        raise RewindError(f"sending to Kafka failed: {error!r}") from error


class Outbox:
    """Each method raises RewindError when something could not be delivered."""

    def __init__(self, config: KafkaConfig) -> None:
        self._config, self._topics = config, config.topics
        self._producer = AIOKafkaProducer(
            **config.aiokafka_options(), acks="all", max_batch_size=_BATCH_BYTES, max_request_size=MAX_DEAD_LETTER_BYTES
        )
        self._deliveries: list[asyncio.Future[Any]] = []

    async def start(self) -> None:
        with _as_rewind():
            await self._producer.start()

    async def stop(self) -> None:
        with suppress(KafkaError, TimeoutError):
            await asyncio.wait_for(self._producer.stop(), 2)

    async def send_slates(self, slates: Sequence[OutgoingSlate]) -> None:
        topics = self._topics
        if not topics.watch_slates:
            return await self._send_keyed(topics.slates, slates)
        await self._send_keyed(topics.slates, [slate for slate in slates if slate.is_answer])
        return await self._send_keyed(topics.watch_slates, [slate for slate in slates if not slate.is_answer])

    async def send_log(self, packets: Iterable[bytes]) -> None:
        # One partition keeps a forget in order with the rows around it.
        await self._send(self._topics.feature_log, 0, [(None, packet, ()) for packet in packets])

    async def send_dead_letters(self, letters: Sequence[tuple[DeadLetter, TopicPartition, Any]]) -> None:
        """Each comes with its partition and its record."""
        small: list[_Record] = []
        for letter, partition, record in letters:
            notes = {"reason": letter.reason, "kind": letter.kind, "topic": partition.topic}
            notes |= {"partition": str(partition.partition), "offset": str(letter.offset)}
            ours = [(name, text.encode()) for name, text in notes.items()]
            theirs = [(name, value) for name, value in record.headers if name not in notes]
            size = sum(len(part or b"") for part in (record.key, record.value, *(value for _, value in theirs)))
            if size < _BATCH_BYTES:
                small.append((record.key, record.value, theirs + ours))
            elif not await self._try_large((record.key, record.value, theirs + ours)):
                logger.error("the dead letter for %s offset %d is too large for its topic", partition, letter.offset)
                small.append(
                    (None, b"", [*ours, ("omitted", b"the record is too large for this topic: read it at its offset")])
                )
        await self._send(self._topics.dead_letters, 0, small)

    async def flush(self) -> None:
        """Wait until all that was sent has been delivered."""
        deliveries, self._deliveries = self._deliveries, []
        with _as_rewind():
            for outcome in await asyncio.gather(*deliveries, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome

    async def _try_large(self, record: _Record) -> bool:
        """By itself, so that a refusal for its size concerns no other."""
        await self.flush()
        try:
            await self._send(self._topics.dead_letters, 0, [record])
            await self.flush()
        except RewindError as error:
            if not isinstance(error.__cause__, MessageSizeTooLargeError):
                raise
            return False
        return True

    async def _send_keyed(self, topic: str, slates: Sequence[OutgoingSlate]) -> None:
        if not slates:
            return
        with _as_rewind():
            partitions = len(await self._producer.partitions_for(topic))
        traced, records = self._config.trace_headers, defaultdict(list)
        for user_id, value, _, headers in slates:
            key, hashed = _key_and_hash(user_id)
            if headers:
                passed = {name: text for name, text in headers if name.lower() in traced}
                headers = [(name, text) for name, text in passed.items() if len(text or b"") <= _MAX_TRACE_HEADER_BYTES]
            records[hashed % partitions].append((key, value, headers))
        for partition, of_partition in records.items():
            await self._send(topic, partition, of_partition)

    async def _send(self, topic: str, partition: int, records: Sequence[_Record]) -> None:
        at = 0
        while at < len(records):
            batch = self._producer.create_batch()
            for key, value, headers in records[at:]:
                if batch.append(key=key, value=value, timestamp=None, headers=list(headers)) is None:
                    break
            at += batch.record_count()
            with _as_rewind():
                # This waits while the partition's previous batch is unsent, which bounds what is held.
                self._deliveries.append(await self._producer.send_batch(batch, topic, partition=partition))

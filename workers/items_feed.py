"""The items topics, which every worker reads whole and then follows."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from slatewise.features.errors import RewindError
from slatewise.workers.kafka_config import KafkaConfig
from slatewise.workers.topics import Topic

#: A quiet worker looks for new items before every fetch, and a busy one this often.
_CHECKS_PER_S, _BURST = 10, 30


class ItemsFeed:
    def __init__(self, config: KafkaConfig) -> None:
        options = config.aiokafka_options() | {"isolation_level": "read_committed", "auto_offset_reset": "earliest"}
        # It is paused between reads: a waiting fetch would hold up the question of whether there is anything new.
        self._consumer = AIOKafkaConsumer(**options, enable_auto_commit=False, fetch_max_wait_ms=1)
        self._timeout_s = config.timeout_s
        self._credit, self._credited_s = float(_BURST), time.monotonic()
        self.sources: dict[TopicPartition, str] = {}
        #: Source to the offset up to which the catalogue has it.
        self.offsets: dict[str, int] = {}

    async def start(self) -> None:
        try:
            await self._consumer.start()
        except KafkaError as error:
            raise RewindError(f"Kafka failed: {error!r}") from error

    async def stop(self) -> None:
        with suppress(KafkaError, TimeoutError):
            await asyncio.wait_for(self._consumer.stop(), 2)

    def follow(self, topics: Sequence[Topic]) -> None:
        sources = {TopicPartition(t.name, number): t.source(number) for t in topics for number in range(t.partitions)}
        if sources != self.sources:
            self.sources = sources
            self._consumer.assign(list(sources))
            self._consumer.pause(*sources)

    def is_due(self) -> bool:
        now_s = time.monotonic()
        self._credit = min(self._credit + (now_s - self._credited_s) * _CHECKS_PER_S, _BURST)
        self._credited_s = now_s
        if is_due := self._credit >= 1:
            self._credit -= 1
        return is_due

    async def new_records(self) -> AsyncIterator[tuple[TopicPartition, Sequence[Any]]]:
        """All that is in the topics now. Records count as taken once the caller comes back for more."""
        consumer, offsets = self._consumer, self.offsets
        try:
            ends = await consumer.end_offsets(list(self.sources))
            # An offset past the end is of a topic that was recreated.
            behind = {p: end for p, end in ends.items() if offsets.get(self.sources[p], 0) != end}
            for partition, end in behind.items():
                offset = offsets.get(self.sources[partition], 0)
                consumer.seek(partition, offset if offset < end else 0)
            progress_s = time.monotonic()
            while behind:
                consumer.resume(*behind)
                fetched = await consumer.getmany(*behind, timeout_ms=50, max_records=20_000)
                for partition in list(behind):
                    position = await asyncio.wait_for(consumer.position(partition), self._timeout_s)
                    if partition in fetched:
                        yield partition, fetched[partition]
                        progress_s = time.monotonic()
                    offsets[self.sources[partition]] = position
                    if position >= behind[partition]:
                        del behind[partition]
                        consumer.pause(partition)
                if time.monotonic() - progress_s > self._timeout_s:
                    raise TimeoutError
        except (KafkaError, TimeoutError) as error:
            consumer.pause(*self.sources)
            raise RewindError(f"reading items failed: {error!r}") from error

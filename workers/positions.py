"""Where to read each partition from, given what Kafka and the store each remember."""

import asyncio
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.structs import OffsetAndMetadata

from slatewise.features.messages import to_ms
from slatewise.workers.kafka_config import KafkaConfig


class Bounds(NamedTuple):
    """What Kafka knows of a partition."""

    earliest: int
    end: int
    committed: int | None
    #: Where `kafka.start_from` points, or None for the earliest.
    configured: int | None = None


class Start(NamedTuple):
    offset: int
    #: Records below this were answered before.
    answered: int
    #: Records that retention deleted before they were read.
    lost: int


def choose_start(bounds: Bounds, stored: int | None) -> Start:
    """`stored` is the offset below which the store holds the partition's events, if it knows one."""
    earliest, end, committed, configured = bounds
    if stored is not None and stored > end:
        stored = None
    if committed is None or committed > end:  # past the end, the topic was recreated or cut back
        if configured is None or committed is not None:
            return Start(earliest, 0, 0)
        committed = configured if stored is None else stored
        stored = committed
    # A store that is behind has lost writes, and one with no offset has lost everything.
    wanted = earliest if stored is None else min(stored, committed)
    return Start(max(wanted, earliest), committed, max(earliest - (committed if stored is None else wanted), 0))


async def ask_bounds(
    client: AIOKafkaConsumer, sources: Mapping[TopicPartition, str], config: KafkaConfig
) -> dict[TopicPartition, Bounds]:
    if not (partitions := list(sources)):
        return {}
    async with asyncio.timeout(config.timeout_s):
        # The commits first: another member's, made meanwhile, could otherwise seem to be past the end.
        commits = await client._coordinator.fetch_committed_offsets(partitions)
        earliest, ends = await client.beginning_offsets(partitions), await client.end_offsets(partitions)
        configured: dict[TopicPartition, int] = ends if config.start_from == "latest" else {}
        if isinstance(config.start_from, datetime):
            found = await client.offsets_for_times(dict.fromkeys(partitions, to_ms(config.start_from)))
            configured = {p: found[p].offset if found.get(p) else ends[p] for p in partitions}
    # A commit names its source, so one left from a deleted topic of the same name is not trusted.
    committed = {p: commit.offset for p, commit in commits.items() if commit.offset >= 0}
    stale = {p for p in committed if commits[p].metadata not in (None, "", sources[p])}
    return {
        p: Bounds(earliest[p], ends[p], None, None)
        if p in stale
        else Bounds(earliest[p], ends[p], committed.get(p), configured.get(p))
        for p in partitions
    }


async def commit(client: AIOKafkaConsumer, offsets: Mapping[TopicPartition, tuple[int, str]], timeout_s: float) -> None:
    """`offsets` has each partition's next offset and source."""
    async with asyncio.timeout(timeout_s):
        await client.commit({partition: OffsetAndMetadata(*entry) for partition, entry in offsets.items()})

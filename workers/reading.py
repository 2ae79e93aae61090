"""Read partitions between two offsets with kafka-python, in no group."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kafka import KafkaConsumer, TopicPartition

from slatewise.features.errors import RewindError

_POLL_MS = 200


def read_partitions(
    consumer: KafkaConsumer, starts: Mapping[TopicPartition, int], ends: Mapping[TopicPartition, int] | None
) -> Iterator[tuple[TopicPartition, Sequence[Any]]]:
    """Yield runs of records, up to `ends` or for ever. An idle poll yields an empty run, so the caller can stop."""
    unfinished = {partition for partition, start in starts.items() if ends is None or start < ends[partition]}
    if not unfinished:
        return
    consumer.assign(list(unfinished))
    consumer.resume(*unfinished)
    for partition in unfinished:
        consumer.seek(partition, starts[partition])
    progress_s, timeout_s = time.monotonic(), consumer.config["request_timeout_ms"] / 1000
    while unfinished:
        fetched = consumer.poll(_POLL_MS)
        for partition, records in (fetched or {min(unfinished): []}).items():
            yield partition, records if ends is None else [r for r in records if r.offset < ends[partition]]
        if ends is None:
            continue
        for partition in list(unfinished):
            if (consumer.position(partition, _POLL_MS) or 0) >= ends[partition]:
                unfinished.remove(partition)
                consumer.pause(partition)
        progress_s = time.monotonic() if fetched else progress_s
        if unfinished and time.monotonic() - progress_s > timeout_s:
            raise RewindError(f"Kafka sent nothing for {timeout_s:.0f} s")

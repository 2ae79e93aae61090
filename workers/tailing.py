"""Slates or dead letters as lines of JSON."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import orjson

from slatewise.workers.reading import read_partitions
from slatewise.workers.settings import Settings
from slatewise.workers.topics import ensure_topics, kafka_errors_explained, make_consumer, partitions_of

_LAST_FEW = 3


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="backslashreplace")


def _dead_letter(record: Any) -> str:
    notes = {name: _text(value) for name, value in record.headers}
    return orjson.dumps(notes | {"record": _text(record.value)}).decode()


def tail(settings: Settings, *, dead_letters: bool, user: str | None, from_start: bool, follow: bool) -> Iterator[str]:
    names = settings.kafka.topics
    wanted = {names.dead_letters} if dead_letters else {names.slates, names.watch_slates or names.slates}
    partitions = partitions_of(list(ensure_topics(settings, sorted(wanted)).values()))
    with kafka_errors_explained(settings.kafka), closing(make_consumer(settings.kafka)) as consumer:
        starts, ends = consumer.beginning_offsets(partitions), consumer.end_offsets(partitions)
        if not from_start:
            starts = {partition: max(start, ends[partition] - _LAST_FEW) for partition, start in starts.items()}
        for _, records in read_partitions(consumer, starts, None if follow else ends):
            for record in records:
                if user is None or record.key == user.encode():
                    yield _dead_letter(record) if dead_letters else _text(record.value)

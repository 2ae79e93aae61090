"""Bound what a compressed record batch may cost. aiokafka would inflate any batch whole, and stall on a bad one.

This patches private parts of the pinned aiokafka, for every consumer in the process.
"""

import mmap
from collections.abc import Callable, Iterator
from typing import Any

import cramjam
from aiokafka.codec import snappy_decode
from aiokafka.consumer import fetcher
from aiokafka.record._crecords import default_records
from aiokafka.record.memory_records import MemoryRecords

MAX_BATCH_BYTES = 32 << 20
#: Once a partition's fetch has inflated to this, the rest of it is left for the next one.
_FETCH_BUDGET_BYTES = 8 << 20
#: The header of the one record that stands in for a batch that could not be read. Its value is the reason.
UNREADABLE = "slatewise-unreadable-batch"


class _UnreadableError(Exception):
    def __init__(self, payload: bytes) -> None:
        self.payload = payload


def _bounded(inflate: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    def decode(payload: Any) -> bytes:
        try:
            return inflate(payload)
        except (cramjam.DecompressionError, OSError, ValueError):
            raise _UnreadableError(bytes(payload)) from None

    return decode


def _streaming(codec: Any) -> Callable[[Any], bytes]:
    def inflate(payload: Any) -> bytes:
        # Pages that are never written cost nothing.
        with mmap.mmap(-1, MAX_BATCH_BYTES) as room:
            return room[: codec.decompress_into(payload, room)]

    return inflate


class _Batch:
    def __init__(self, batch: Any, owner: "_Records") -> None:
        self._batch, self._owner = batch, owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def __iter__(self) -> Iterator[Any]:
        try:
            records = list(self._batch)
        except _UnreadableError as error:
            batch = self._batch
            reason = (
                f"the compressed batch of offsets {batch.base_offset} to {batch.next_offset - 1} is damaged, "
                f"or inflates past the limit of {MAX_BATCH_BYTES >> 20} MiB"
            )
            self._owner.inflated += _FETCH_BUDGET_BYTES
            headers = [(UNREADABLE, reason.encode())]
            return iter([default_records.DefaultRecord(batch.next_offset - 1, 0, 0, None, error.payload, headers)])
        self._owner.inflated += sum([len(record.value or b"") for record in records]) + 64 * len(records)
        return iter(records)


class _Records:
    def __init__(self, data: bytes) -> None:
        self._records, self.inflated = MemoryRecords(data), 0
        self.size_in_bytes = self._records.size_in_bytes

    def has_next(self) -> bool:
        return self.inflated < _FETCH_BUDGET_BYTES and bool(self._records.has_next())

    def next_batch(self) -> Any:
        batch = self._records.next_batch()
        return _Batch(batch, self) if getattr(batch, "compression_type", 0) and not batch.is_control_batch else batch


def install() -> None:
    default_records.gzip_decode = _bounded(_streaming(cramjam.gzip))
    default_records.lz4_decode = _bounded(_streaming(cramjam.lz4))
    default_records.zstd_decode = _bounded(_streaming(cramjam.zstd))
    default_records.snappy_decode = _bounded(snappy_decode)  # its format cannot inflate much past twentyfold
    fetcher.MemoryRecords = _Records
    # The parser's own record has all that we read, and copying each costs as much as validating it.
    fetcher.PartitionRecords._consumer_record = lambda _self, _partition, record: record

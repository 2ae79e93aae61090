"""From a partition's Kafka records, of either client, to the engine's chunks."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import orjson

from slatewise.features.decoding import Decoder, decode
from slatewise.features.errors import DeadLetterError
from slatewise.features.messages import Incoming
from slatewise.features.sources import make_decoders
from slatewise.workers.batches import Chunk
from slatewise.workers.fetch_guard import UNREADABLE
from slatewise.workers.settings import Settings


def _refuse(reason: str) -> Decoder:
    def refuse(_: bytes) -> Incoming | None:
        raise DeadLetterError("limit", reason)

    return refuse


def _deletion(key: bytes) -> bytes:
    return orjson.dumps({"type": "item", "item_id": key.decode(errors="replace"), "deleted": True})


class Chunker:
    def __init__(self, settings: Settings) -> None:
        self._decoders = make_decoders(settings.sources)
        self._item_topics = frozenset(settings.item_topics)

    def chunks(self, topic: str, source: str, records: Sequence[Any], answered: int = 0) -> Iterator[Chunk]:
        is_items = topic in self._item_topics
        whole = Chunk(
            source,
            [record.value for record in records],
            [record.offset for record in records],
            [record.timestamp for record in records],
            headers := [record.headers for record in records],
            self._decoders.get(topic, decode),
            answered,
            takes_items=is_items,
            takes_events=not is_items,
        )
        # The stand-in for an unreadable batch ends its fetch.
        if headers and headers[-1] and headers[-1][0][0] == UNREADABLE:
            yield from self.chunks(topic, source, records[:-1], answered)
            reason = (headers[-1][0][1] or b"").decode(errors="replace")
            yield whole._replace(values=[b""], offsets=whole.offsets[-1:], decoder=_refuse(reason))
        elif is_items and None in whole.values:
            # A null is how a compacted topic deletes a key.
            for is_null, group in groupby(records, lambda record: record.value is None):
                run = list(group)
                if is_null:
                    deletions = [record.key and _deletion(record.key) for record in run]
                    yield whole._replace(values=deletions, offsets=[record.offset for record in run], decoder=decode)
                else:
                    yield from self.chunks(topic, source, run, answered)
        else:
            yield whole

"""The catalogue from the items topics, for the tools and the trainer."""

from collections.abc import Iterator
from contextlib import closing

from slatewise.features.catalog import Catalog, Description
from slatewise.workers.batches import Chunk, split_records
from slatewise.workers.reading import read_partitions
from slatewise.workers.records import Chunker
from slatewise.workers.settings import Settings
from slatewise.workers.topics import ensure_topics, kafka_errors_explained, make_consumer, sources_of


def item_chunks(settings: Settings, offsets: dict[str, int]) -> Iterator[Chunk]:
    """What the items topics hold past `offsets`, which are moved on."""
    topics, chunker = ensure_topics(settings, settings.item_topics), Chunker(settings)
    sources = sources_of(topics)
    with kafka_errors_explained(settings.kafka), closing(make_consumer(settings.kafka)) as consumer:
        earliest, ends = consumer.beginning_offsets(list(sources)), consumer.end_offsets(list(sources))
        starts = {p: max(offsets.get(source, 0), earliest[p]) for p, source in sources.items()}
        for partition, records in read_partitions(consumer, starts, ends):
            yield from chunker.chunks(partition.topic, sources[partition], records)
    offsets |= {sources[partition]: end for partition, end in ends.items()}


def new_items(settings: Settings, catalog: Catalog, offsets: dict[str, int]) -> Iterator[list[Description]]:
    """Bad records are passed over: the workers report them."""
    for chunk in item_chunks(settings, offsets):
        yield from (run for run in split_records([chunk], 0, catalog, []) if isinstance(run, list))

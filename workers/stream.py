"""The stream worker: fetches go through the pipeline and out to Kafka, with a checkpoint on a timer.

Every failure of the store or the broker has one remedy: discard what came after the last checkpoint, wait,
and read it again. Anything else ends the process, with no offset committed past it.
"""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from aiokafka import TopicPartition

from slatewise.features.errors import RewindError
from slatewise.features.log_rows import to_packets
from slatewise.workers import metrics
from slatewise.workers.checkpoint import Pipeline
from slatewise.workers.faust_driver import App, Fetch
from slatewise.workers.health import Health
from slatewise.workers.items_feed import ItemsFeed
from slatewise.workers.outbox import Outbox
from slatewise.workers.positions import Start, ask_bounds, choose_start, commit
from slatewise.workers.records import Chunker
from slatewise.workers.settings import Settings
from slatewise.workers.topics import ensure_topics
from slatewise.workers.upkeep import Upkeep

logger = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.1, 3.0
_GOODBYE_S = 5.0


class StreamWorker:
    def __init__(self, settings: Settings, pipeline: Pipeline, upkeep: Upkeep, health: Health) -> None:
        self._settings, self._pipeline, self._upkeep, self._health = settings, pipeline, upkeep, health
        self._chunker = Chunker(settings)
        self._outbox, self._items = Outbox(settings.kafka), ItemsFeed(settings.kafka)
        self._app = App(settings.kafka, settings.event_topics, self._handle)
        #: Fetches, checkpoints and seeks take turns.
        self._turn = asyncio.Lock()
        self._failure: BaseException | None = None
        self._retry_s = 0.0
        self._sources: dict[TopicPartition, str] = {}
        self._starts: dict[TopicPartition, Start] = {}
        self._committed: dict[TopicPartition, tuple[int, str]] = {}
        self._items_answered: dict[str, int] = {}
        self._lags: dict[TopicPartition, int] = {}
        self._oldest_unwritten_s: float | None = None

    async def run(self, stop: threading.Event) -> None:
        async with AsyncExitStack() as cleanup:
            for part in (self._outbox, self._items):
                cleanup.push_async_callback(part.stop)
                await part.start()
            await self._follow_topics([])
            await self._read_items()
            cleanup.push_async_callback(self._leave_group)
            self._health.start_watchdog()
            await self._app.start()
            cleanup.callback(asyncio.create_task(self._upkeep.poll_models()).cancel)
            await self._tick_until(stop)

    async def _tick_until(self, stop: threading.Event) -> None:
        driver, config = self._app.driver, self._settings.worker
        while not stop.is_set():
            await asyncio.sleep(self._retry_s)
            with suppress(TimeoutError):
                await asyncio.wait_for(driver.needs_position.wait(), config.checkpoint_interval.total_seconds())
            driver.needs_position.clear()
            if failure := self._failure or self._app.failure:
                raise failure
            async with self._taking_turn():
                if driver.is_positioned:
                    await self._read_items()
                    self._upkeep.before_checkpoint()
                    await self._checkpoint()
                    self._upkeep.after_checkpoint()
                    self._retry_s, self._health.not_ready = 0.0, None
                elif self._app.rebalancing or not self._app.rebalancing_count:
                    self._health.not_ready = "joining the group"
                    await driver.check_joining()
                else:
                    await self._resume()
            is_polling = time.monotonic() - driver.last_poll_s < config.stall_timeout.total_seconds() / 2
            if is_polling or self._health.not_ready or not self._sources:
                self._health.beat()
        async with self._taking_turn():
            if driver.is_positioned:
                await self._checkpoint()
            driver.invalidate()
        if self._failure:
            raise self._failure

    @asynccontextmanager
    async def _taking_turn(self) -> AsyncIterator[None]:
        async with self._turn:
            try:
                yield
            except RewindError as error:
                self._app.driver.invalidate()
                self._retry_s = min(2 * self._retry_s or _FIRST_RETRY_S, _LONGEST_RETRY_S)
                self._health.not_ready = "waiting for the store or the broker"
                metrics.REWINDS.inc()
                logger.warning("%s; going back to the last checkpoint in %.1f s", error, self._retry_s)
            except Exception as error:
                self._app.driver.invalidate()
                self._failure = error

    async def _handle(self, fetch: Fetch) -> None:
        async with self._taking_turn():
            if fetch.epoch != self._app.driver.epoch:
                return
            offsets = self._pipeline.offsets
            if any(offsets.get(self._sources.get(p, "")) != start for p, start in fetch.starts.items()):
                raise RewindError("a partition moved under us")
            for partition, end in fetch.ends.items():
                first = fetch.records[partition][0].offset if partition in fetch.records else end
                if first != fetch.starts[partition]:
                    await self._check_jump(partition, fetch.starts[partition], first)
            if fetch.records:
                if self._items.is_due():
                    await self._read_items()
                await self._process(fetch.records, self._sources, {p: s.answered for p, s in self._starts.items()})
                oldest_s = min(records[0].timestamp for records in fetch.records.values()) / 1000
                metrics.LATENCY.observe(max(time.time() - oldest_s, 0))
                self._oldest_unwritten_s = self._oldest_unwritten_s or oldest_s
            self._pipeline.advance({self._sources[partition]: end for partition, end in fetch.ends.items()})
            self._lags = fetch.lags
            if self._pipeline.is_full:
                await self._checkpoint()

    async def _check_jump(self, partition: TopicPartition, expected: int, found: int) -> None:
        """Markers and compaction leave gaps too, so only Kafka's earliest offset can tell of a loss."""
        if found < expected:
            raise RewindError(f"{partition.topic} was recreated or cut back")
        if found - expected > 1:
            earliest = await self._app.driver.call(lambda client: client.beginning_offsets([partition]))
            _report_loss(partition, min(earliest[partition], found) - expected)

    async def _process(
        self,
        records: Mapping[TopicPartition, Sequence[Any]],
        sources: Mapping[TopicPartition, str],
        answered: Mapping[TopicPartition, int],
    ) -> None:
        chunks = [c for p, of in records.items() for c in self._chunker.chunks(p.topic, sources[p], of, answered[p])]
        for output in self._pipeline.process(chunks, round(time.time() * 1000)):
            if output.result:
                self._upkeep.note(output.result)
                await self._outbox.send_slates(output.result.slates)
            if output.dead_letters:
                originals = {(sources[p], record.offset): (p, record) for p, of in records.items() for record in of}
                letters = [(letter, *originals[letter.source, letter.offset]) for letter in output.dead_letters]
                await self._outbox.send_dead_letters(letters)
                for letter in output.dead_letters:
                    metrics.DEAD_LETTERS.labels(letter.kind).inc()
                logger.warning("%d dead letters, such as: %r", len(letters), output.dead_letters[0].reason)
            self._health.beat()
            await asyncio.sleep(0)  # lets these slates leave before the next batch is worked on

    async def _read_items(self) -> None:
        sources = self._items.sources
        async for partition, records in self._items.new_records():
            await self._process(
                {partition: records}, sources, {partition: self._items_answered.get(sources[partition], 0)}
            )
            # Items are not read again after a rewind, so their dead letters must be out before they count as read.
            await self._outbox.flush()
            self._health.beat()

    async def _follow_topics(self, partitions: Sequence[TopicPartition]) -> dict[str, int]:
        """Look up the topics and start the pipeline afresh. Returns the store's offsets."""
        settings = self._settings
        topics = await asyncio.to_thread(ensure_topics, settings, [*settings.item_topics, *settings.event_topics])
        self._items.follow([topics[name] for name in settings.item_topics])
        self._sources = {p: topics[p.topic].source(p.partition) for p in partitions}
        self._pipeline.shares_users = len(partitions) < sum(topics[name].partitions for name in settings.event_topics)
        stored = self._pipeline.resume([*self._sources.values(), *self._items.sources.values()])
        self._items_answered = stored
        return stored

    async def _resume(self) -> None:
        driver, epoch = self._app.driver, self._app.driver.epoch
        with suppress(RewindError):
            await self._outbox.flush()  # what is still on its way belongs to work that is being discarded
        stored = await self._follow_topics([TopicPartition(*partition) for partition in driver.assignment()])
        bounds = await driver.call(partial(ask_bounds, sources=self._sources, config=self._settings.kafka))
        self._starts = {p: choose_start(bounds[p], stored.get(source)) for p, source in self._sources.items()}
        self._committed, self._lags, self._oldest_unwritten_s = {}, {}, None
        metrics.LAG.clear()
        for partition, start in self._starts.items():
            _report_loss(partition, start.lost)
            if start.offset < start.answered:
                logger.warning(
                    "the store is behind on %s: rebuilding it from offset %d", _name(partition), start.offset
                )
        self._pipeline.advance({self._sources[partition]: start.offset for partition, start in self._starts.items()})
        await self._checkpoint()  # pins `kafka.start_from`, and shows that the store takes writes
        await driver.position(epoch, {partition: start.offset for partition, start in self._starts.items()})
        if driver.is_positioned:
            self._health.not_ready = None
            logger.info("reading %d partitions: %s", len(self._starts), " ".join(sorted(map(_name, self._starts))))

    async def _checkpoint(self) -> None:
        self._pipeline.advance(self._items.offsets)
        with self._pipeline.checkpoint() as log:
            await self._outbox.send_log(to_packets(log) if log else ())
            await self._outbox.flush()
        metrics.CHECKPOINT_TIME.set_to_current_time()
        if self._oldest_unwritten_s:
            metrics.FRESHNESS.observe(max(time.time() - self._oldest_unwritten_s, 0))
            self._oldest_unwritten_s = None
        for partition, lag in self._lags.items():
            metrics.LAG.labels(*partition).set(lag)
        # While the store is rebuilt, Kafka's offset stays where it was.
        offsets = {p: (max(self._pipeline.offsets[s], self._starts[p].answered), s) for p, s in self._sources.items()}
        if offsets != self._committed:
            try:
                await self._app.driver.call(partial(commit, offsets=offsets, timeout_s=self._settings.kafka.timeout_s))
                self._committed = offsets
            except RewindError as error:
                logger.warning("the commit is left for the next checkpoint: %s", error)

    async def _leave_group(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._app.stop(), _GOODBYE_S)


def _name(partition: TopicPartition) -> str:
    return f"{partition.topic}[{partition.partition}]"


def _report_loss(partition: TopicPartition, records: int) -> None:
    if records > 0:
        metrics.LOST.inc(records)
        logger.error("retention deleted %d records of %s before they were read: a gap", records, _name(partition))

"""Faust, made to deliver one event for each fetch. All of Faust's private API that we use is in this file.

Faust runs the group membership, the consumer's thread and the agent. Offsets are ours: its topic has
acknowledgements off, because Faust would also acknowledge an event whose agent raised.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import faust
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from aiokafka.errors import GroupAuthorizationFailedError, InvalidSessionTimeoutError, KafkaError
from faust.app.base import BootStrategy
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, ConsumerMessage

from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.workers.kafka_config import KafkaConfig

_Result = TypeVar("_Result")

_RECORDS_PER_FETCH = 4096
_QUEUED_FETCHES = 2
_POLL_MS = 250


class Fetch(NamedTuple):
    epoch: int
    records: Mapping[TopicPartition, Sequence[Any]]
    #: Every partition's position before and after. Markers and aborted records move it too.
    starts: dict[TopicPartition, int]
    ends: dict[TopicPartition, int]
    lags: dict[TopicPartition, int]


class _Thread(driver.AIOKafkaConsumerThread):
    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        config: KafkaConfig = self.app.kafka  # type: ignore[attr-defined]

        class Assignor(RoundRobinPartitionAssignor):  # type: ignore[misc]
            @classmethod
            def assign(cls, cluster: Any, members: Any) -> Any:
                time.sleep(config.assignment_delay_s if len(members) > 1 else 0)
                return super().assign(cluster, members)

        session_ms = round(config.session_timeout_s * 1000)
        options = config.aiokafka_options()
        # A join is answered only when the rebalance ends.
        options["request_timeout_ms"] += session_ms
        return AIOKafkaConsumer(
            **options,
            group_id=config.group,
            partition_assignment_strategy=[Assignor],
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=min(session_ms // 4, 1000),
            fetch_max_wait_ms=config.fetch_wait_ms,
            metadata_max_age_ms=30_000,
        )


class Consumer(driver.Consumer):
    """Whatever makes fetched records doubtful starts a new epoch. Nothing is read until `position` is called."""

    epoch = 0
    positioned_epoch = -1
    last_poll_s = 0.0
    _events = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.needs_position = asyncio.Event()

    def invalidate(self) -> None:
        self.epoch += 1
        self.needs_position.set()

    @property
    def is_positioned(self) -> bool:
        return self.positioned_epoch == self.epoch

    async def call(self, function: Callable[[AIOKafkaConsumer], Coroutine[Any, Any, _Result]]) -> _Result:
        """Run a coroutine on the client, in the client's thread."""
        call = asyncio.run_coroutine_threadsafe(function(self._thread._ensure_consumer()), self._thread.thread_loop)
        try:
            return await asyncio.wrap_future(call)
        except (KafkaError, TimeoutError) as error:
            raise RewindError(f"Kafka failed: {error!r}") from error

    async def position(self, epoch: int, offsets: Mapping[TopicPartition, int]) -> None:  # type: ignore[override]
        async def seek(client: AIOKafkaConsumer) -> None:
            if epoch == self.epoch and client.assignment() == offsets.keys():
                for partition, offset in offsets.items():
                    client.seek(partition, offset)
                client.resume(*offsets)
                self.positioned_epoch = epoch

        await self.call(seek)

    async def check_joining(self) -> None:
        """The client keeps a failed join to itself until it is polled, which Faust does only once it has joined."""

        async def check(client: AIOKafkaConsumer) -> None:
            try:
                client._coordinator.check_errors()
            except InvalidSessionTimeoutError:
                raise SlatewiseError("the broker does not allow this kafka.session_timeout_s") from None
            except GroupAuthorizationFailedError:
                raise SlatewiseError("the broker does not let us join the group that kafka.group names") from None

        await self.call(check)

    async def _poll(self, client: AIOKafkaConsumer) -> Fetch | None:
        epoch, partitions = self.epoch, client.assignment()
        if not self.is_positioned:
            # Polling goes on, with nothing to read, so that the group keeps this member through an outage.
            client.pause(*partitions)
            await client.getmany(timeout_ms=0)
            await asyncio.sleep(0.02)
            return None
        starts = {partition: await client.position(partition) for partition in partitions}
        records = await client.getmany(timeout_ms=_POLL_MS, max_records=_RECORDS_PER_FETCH)
        if epoch != self.epoch:
            return None
        ends = {partition: await client.position(partition) for partition in partitions}
        lags = {p: max((client.last_stable_offset(p) or 0) - end, 0) for p, end in ends.items()}
        return Fetch(epoch, records, starts, ends, lags)

    async def _getmany(self, active_partitions: set[TP] | None, timeout: float) -> Any:
        try:
            fetch = await self.call(self._poll)
        except RewindError as error:
            self.log.error("%s", error)
            self.invalidate()
            await asyncio.sleep(1)
            fetch = None
        self.last_poll_s = time.monotonic()
        return {min(active_partitions): [fetch]} if fetch and active_partitions else {}

    def _to_message(self, tp: TP, record: Any) -> ConsumerMessage:
        self._events += 1
        generation = self.app.consumer_generation_id
        return ConsumerMessage(
            tp.topic, tp.partition, self._events, 0, 0, None, None, record, None, 0, 0, tp, generation_id=generation
        )

    def _new_consumer_thread(self) -> driver.AIOKafkaConsumerThread:
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    async def on_partitions_revoked(self, revoked: set[TP]) -> None:
        self.invalidate()
        await super().on_partitions_revoked(revoked)

    async def perform_seek(self) -> None:
        """Faust calls this when a rebalance is over."""
        self.invalidate()

    def highwater(self, tp: TP) -> int:
        return 0  # Faust asks only for its own monitor, and at times of a partition that it has just lost

    def on_buffer_full(self, tp: TP) -> None:
        """The fetch loop waits for room in the queue, which is all the backpressure needed."""

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust's check would take our own commits for a stall. The worker has a watchdog instead."""


class _Transport(driver.Transport):
    Consumer = Consumer


class _RawSchema(faust.Schema):  # type: ignore[type-arg]
    def loads_key(self, app: Any, message: Any, **_: Any) -> Any:
        return None

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class _Boot(BootStrategy):
    enable_kafka_producer = enable_web = enable_sensors = False


class App(faust.App):
    BootStrategy = _Boot

    def __init__(self, kafka: KafkaConfig, topics: Sequence[str], handle: Callable[[Fetch], Awaitable[None]]) -> None:
        """`handle` must not raise: Faust would restart the agent, and carry on."""
        self.kafka = kafka
        super().__init__(
            kafka.group,
            broker="kafka://unused",
            loop=asyncio.get_running_loop(),
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            stream_wait_empty=False,
            stream_recovery_delay=0,
            stream_buffer_maxsize=_QUEUED_FETCHES,
        )

        @self.agent(self.topic(*topics, schema=_RawSchema(), acks=False), name="fetches")
        async def _(fetches: Any) -> None:
            async for fetch in fetches:
                await handle(fetch)

    @property
    def driver(self) -> Consumer:
        assert isinstance(self.consumer, Consumer)
        return self.consumer

    @property
    def failure(self) -> BaseException | None:
        """A crashed Faust app may stay alive and do nothing, so the worker asks."""
        services: list[Any] = [self, self.driver, self.driver._thread, self._fetcher]
        return next((service.crash_reason for service in services if service.crash_reason), None)

    async def on_first_start(self) -> None:
        """Faust would make a folder for tables, and there are none."""

    async def on_started(self) -> None:
        """Faust would wait here until the group is joined, deaf to signals and to a join that fails."""

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker_consumer, self)

"""Workers, a broker and a store in one process, stepped in a random order, with faults between the steps.

The workers are the real pipeline. Only Kafka and the store's failures are make-believe.
"""

import json
import random
from collections import Counter
from dataclasses import dataclass, field

from slatewise.features.errors import RewindError
from slatewise.features.memory_store import MemoryStore
from slatewise.features.store import Writes
from slatewise.workers.batches import Chunk
from slatewise.workers.checkpoint import Pipeline
from slatewise.workers.positions import Bounds, choose_start
from tests.helpers import forget, request, watch
from tests.pipelines import NOW_MS, encode

PARTITIONS = ("p0", "p1", "p2")
STEPS = ("resume", "process", "deliver", "write a user", "write offsets", "commit")


class CrashError(Exception):
    pass


def make_events(rng, users=4, count=24):
    events = []
    for at in range(count):
        user, chance = f"u{rng.randrange(users)}", rng.random()
        if chance < 0.6:
            events.append(watch(user, f"i{rng.randrange(40)}", at * 600, watch_s=rng.choice([1, 60, 60])))
        elif chance < 0.8:
            events.append(request(user, at * 600, request_id=at))
        elif chance < 0.85:
            events.append(forget(user, at * 600))
        else:
            events.append(rng.choice([b"garbage", *events]))
    return events


class Connection(MemoryStore):
    """One worker's view of the shared store. Like Redis's, each call is a write that a later call can miss."""

    def __init__(self, world):
        super().__init__(world.store.naming)
        self.world, self.name, self.calls = world, None, 0

    def _call(self):
        world = self.world
        if world.calls.get(self.name, 0) < self.calls and world.rules.notice_rollbacks:
            raise RewindError("rolled back")
        world.remember()
        self.calls = world.calls[self.name] = self.calls + 1

    def resume(self, sources):
        self.name, self.calls = object(), 0
        self._call()
        return self.world.store.resume(sources)

    def read(self, user_ids, known_versions):
        self._call()
        return self.world.store.read(user_ids, known_versions)

    def write(self, writes, version):
        conflicts, store = [], self.world.store
        for row, user_id in enumerate(writes.user_ids):
            self.world.reach("write a user")
            self._call()
            expected = writes.expected[row] if self.world.rules.compare else store.read([user_id], [b""])[0].version
            features = writes.features and writes.features._replace(
                rows=writes.features.rows[row : row + 1], model_versions=writes.features.model_versions[row : row + 1]
            )
            conflicts += store.write(Writes([user_id], [expected], [writes.states[row]], features), version)
        return conflicts

    def write_offsets(self, offsets):
        self.world.reach("write offsets")
        self._call()
        self.world.store.write_offsets(offsets)


@dataclass(frozen=True)
class Rules:
    """Each can be switched off, to show that the simulation notices."""

    deliver_first: bool = True
    compare: bool = True
    notice_rollbacks: bool = True
    trust_the_store: bool = True


class Worker:
    def __init__(self, world, partitions):
        self.world, self.partitions, self.is_owner = world, partitions, True
        self.pipeline = Pipeline(world.engine, Connection(world), cache_users=world.rng.choice([1, 100]))
        self.starts, self.unsent, self.is_busy = None, [], False

    def act(self):
        """A real worker can be frozen in the middle of this, while the others go on: see `World.reach`."""
        self.is_busy = True
        try:
            if self.starts is None:
                self.resume()
            elif self.world.rng.random() < 0.6:
                self.process()
            else:
                self.checkpoint()
        except RewindError:
            self.starts = None
            if not self.is_owner:
                self.world.workers.remove(self)
        except CrashError:
            self.world.workers.remove(self)
            if self.is_owner:
                self.world.rebalance()
        self.is_busy = False

    def resume(self):
        world = self.world
        world.reach("resume")
        stored, self.unsent = self.pipeline.resume(self.partitions), []
        self.pipeline.shares_users = len(self.partitions) < len(PARTITIONS)
        trusted = stored if world.rules.trust_the_store else world.committed
        self.starts = {
            p: choose_start(Bounds(0, len(world.topic[p]), world.committed.get(p)), trusted.get(p))
            for p in self.partitions
        }
        self.pipeline.advance({p: start.offset for p, start in self.starts.items()})

    def process(self):
        world, partition = self.world, self.world.rng.choice(self.partitions)
        start = self.pipeline.offsets[partition]
        values = world.topic[partition][start : start + world.rng.randint(1, 4)]
        chunk = Chunk(partition, values, range(start, start + len(values)), answered=self.starts[partition].answered)
        for output in self.pipeline.process([chunk], NOW_MS):
            self.unsent += [("dead letter", letter[:2]) for letter in output.dead_letters]
            self.unsent += [("slate", slate.value) for slate in output.result.slates] if output.result else []
        world.reach("process")
        self.pipeline.advance({partition: start + len(values)})
        self.deliver(world.rng.randint(0, len(self.unsent)))

    def deliver(self, count):
        for _ in range(count):
            self.world.reach("deliver")
            self.world.delivered.add(self.unsent.pop(self.world.rng.randrange(len(self.unsent))))

    def checkpoint(self):
        world = self.world
        with self.pipeline.checkpoint() as log:
            self.unsent += [("log", row) for row in log["row_id"].to_pylist()] if log else []
            self.deliver(len(self.unsent) * world.rules.deliver_first)
        self.deliver(len(self.unsent))
        world.reach("commit")
        if self.is_owner:
            world.committed |= {p: max(self.pipeline.offsets[p], self.starts[p].answered) for p in self.partitions}


@dataclass
class World:
    engine: object
    store: MemoryStore
    rng: random.Random
    topic: dict
    rules: Rules
    faults_left: int = 6
    committed: dict = field(default_factory=dict)
    delivered: set = field(default_factory=set)
    calls: dict = field(default_factory=dict)
    past: list = field(default_factory=list)
    workers: list = field(default_factory=list)
    crashes: Counter = field(default_factory=Counter)

    def remember(self):
        self.past.append([dict(part) for part in (self.store.users, self.store.rows, self.store.offsets, self.calls)])

    def roll_back(self):
        """The store loses its latest writes, or now and then everything."""
        kept = max(len(self.past) - self.rng.choice([1, 2, 5, 10, 10**6]), 0)
        if self.past:
            self.store.users, self.store.rows, self.store.offsets, self.calls = self.past[kept]
            del self.past[kept:]

    def rebalance(self):
        """The old owners are not told: they go on for a while, like workers that were frozen."""
        for worker in self.workers:
            worker.is_owner = False
        count = self.rng.randint(1, len(PARTITIONS))
        self.workers += [Worker(self, list(PARTITIONS[number::count])) for number in range(count)]

    def reach(self, step):
        """A point at which anything may happen."""
        if self.faults_left and self.rng.random() < 0.06:
            self.faults_left -= 1
            fault = self.rng.choice(["crash", "crash", "error", "rebalance", "roll back"])
            if fault == "crash":
                self.crashes[step] += 1
                raise CrashError
            if fault == "error":
                raise RewindError(step)
            self.rebalance() if fault == "rebalance" else self.roll_back()
        while self.rng.random() < 0.25 and (idle := [worker for worker in self.workers if not worker.is_busy]):
            self.rng.choice(idle).act()

    def is_done(self):
        ends = {partition: len(records) for partition, records in self.topic.items()}
        owners = [worker for worker in self.workers if worker.is_owner]
        return self.committed == ends and all(
            worker.starts and worker.pipeline.offsets == {p: ends[p] for p in worker.partitions} for worker in owners
        )

    def run(self):
        self.rebalance()
        while not self.is_done():
            worker = self.rng.choice(self.workers)
            self.workers.remove(worker) if not worker.is_owner and self.rng.random() < 0.1 else worker.act()
        # Left alone, each worker goes on checkpointing, which is when it would notice a last rollback.
        self.faults_left, self.workers = 0, [worker for worker in self.workers if worker.is_owner]
        for _ in range(2):
            for worker in self.workers:
                worker.is_busy = True
                try:
                    worker.checkpoint() if worker.starts else None
                except RewindError:
                    worker.starts = None
                worker.is_busy = False
            while not self.is_done():
                self.rng.choice(self.workers).act()
        return self

    def slates(self):
        return [json.loads(value) for kind, value in self.delivered if kind == "slate"]


def deal(events, rng, keyed):
    topic = {partition: [] for partition in PARTITIONS}
    for event, line in zip(events, encode(events), strict=True):
        number = int(event["user_id"][1:]) if keyed and isinstance(event, dict) else rng.randrange(9)
        topic[PARTITIONS[number % len(PARTITIONS)]].append(line)
    return topic

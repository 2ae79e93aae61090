"""Three real workers over Redis, through one fault after another.

SLATEWISE_TEST_CHAOS=full, which `make chaos` sets, runs 200,000 events and 24 faults in place of the short form.
"""

import json
import os
import random
import signal
import threading
from collections import Counter

import confluent_kafka as ck
import pytest

import slatewise
from slatewise.simulator import Simulator
from tests.helpers import NO_TRAINING, by_id, feast_features, request
from tests.kafka_mock import OFFSET_COMMIT, PRODUCE
from tests.servers import wait_for

pytestmark = [pytest.mark.broker, pytest.mark.timeout(1800)]

IS_FULL = os.environ.get("SLATEWISE_TEST_CHAOS") == "full"
EVENTS, ROUNDS = (200_000, 3) if IS_FULL else (16_000, 1)
PARTITIONS = 12


class SlateReader(threading.Thread):
    """Reads as they come, since the mock keeps only the latest few megabytes."""

    def __init__(self, deployment):
        super().__init__(daemon=True)
        self.slates, self.conflicting, self.is_done = {}, [], False
        self._consumer = ck.Consumer(
            {"bootstrap.servers": deployment.address, "group.id": "reader", "fetch.wait.max.ms": 20, "log_level": 0}
        )
        self._consumer.assign([ck.TopicPartition(deployment.topics["slates"], p, 0) for p in range(PARTITIONS)])
        self.start()

    def run(self):
        while not self.is_done:
            for record in self._consumer.consume(5000, 0.1):
                if not record.error():
                    slate = json.loads(record.value())
                    if self.slates.setdefault((slate["user_id"], slate["slate_id"]), slate) != slate:
                        self.conflicting.append(slate)
        self._consumer.close()


class Chaos:
    """Each fault calls `strike` at the moment that it happens, which checks that work remains."""

    def __init__(self, deployment, cluster, redis, events, keyed):
        self.deployment, self.cluster, self.redis, self.keyed = deployment, cluster, redis, keyed
        self.rng, self.struck = random.Random(7), Counter()
        self.faults = [
            self.kill,
            self.freeze,
            self.join,
            self.leave,
            self.lose_writes,
            self.refuse_sends,
            self.refuse_commits,
            self.kill,
        ]
        # Three bursts for each fault, and one more for Redis to lose.
        size = -(-len(events) // (ROUNDS * (3 * len(self.faults) + 1)))
        self.bursts = (events[start : start + size] for start in range(0, len(events), size))
        self.workers = [deployment.start() for _ in range(3)]

    def feed(self):
        self.deployment.send(next(self.bursts, []), self.keyed)

    def strike(self, name, action, victim=None):
        """The workers are in the middle of one burst. They hold still while another is laid and the fault set."""
        held = [worker.process for worker in self.workers]
        for process in held:
            process.send_signal(signal.SIGSTOP)
        self.feed()
        action()
        assert self.deployment.lag() > 0, f"{name} struck an idle system"
        self.struck[name] += 1
        for process in held:
            if process is not victim:
                process.send_signal(signal.SIGCONT)

    def total(self, metric):
        return sum(worker.metric(metric) for worker in self.workers)

    def settle(self):
        def is_settled():
            assert all(worker.process.poll() is None for worker in self.workers), [w.log for w in self.workers]
            return all(worker.get("/health/ready")[0] == 200 for worker in self.workers) and self.deployment.lag() == 0

        wait_for(is_settled, 120, lambda: "\n".join(worker.log[-3000:] for worker in self.workers))

    def run(self):
        self.settle()
        for fault in self.faults * ROUNDS:
            self.feed()
            fault()
            self.feed()
            self.settle()
        for burst in self.bursts:
            self.deployment.send(burst, self.keyed)
        self.settle()
        for worker in self.workers:
            worker.stop()

    def kill(self):
        self.strike("kill -9", lambda: self.workers.pop(self.rng.randrange(3)).process.kill())
        self.workers.append(self.deployment.start())

    def freeze(self):
        frozen = self.rng.choice(self.workers).process
        self.strike("freeze", lambda: None, victim=frozen)
        # Only once its session has timed out, and the others have taken its partitions, can the lag go.
        wait_for(lambda: self.deployment.lag() == 0, 120)
        frozen.send_signal(signal.SIGCONT)

    def join(self):
        self.workers.append(joining := self.deployment.start())
        joining.wait_until(lambda: "joining the group" in joining.get("/health/ready")[1])
        self.strike("join", lambda: None)

    def leave(self):
        leaving = self.workers[0]
        self.strike("leave", lambda: self.workers.pop(0).process.terminate())
        assert leaving.process.wait(60) == 0

    def lose_writes(self):
        self.redis.client.save()
        self.feed()
        self.settle()
        rebuilds = sum(worker.log.count("rebuilding") for worker in self.workers)
        self.strike("Redis loses writes", self.redis.kill)
        self.redis.start()
        wait_for(lambda: sum(worker.log.count("rebuilding") for worker in self.workers) > rebuilds)

    def refuse_sends(self):
        rewinds = self.total("slatewise_rewinds_total")
        errors = (ck.KafkaError.NOT_ENOUGH_REPLICAS, ck.KafkaError.TOPIC_AUTHORIZATION_FAILED) * 2
        self.strike("produce errors", lambda: self.cluster.fail_next(PRODUCE, *errors))
        self.settle()
        wait_for(lambda: self.total("slatewise_rewinds_total") > rewinds)

    def refuse_commits(self):
        errors = (
            ck.KafkaError.NOT_COORDINATOR,
            ck.KafkaError.GROUP_AUTHORIZATION_FAILED,
            ck.KafkaError.ILLEGAL_GENERATION,
        )
        self.strike("commit errors", lambda: self.cluster.fail_next(OFFSET_COMMIT, *errors))


@pytest.fixture(scope="module")
def stream():
    simulator, events = Simulator(seed=0, users=EVENTS // 40), []
    while len(events) < EVENTS:
        for event in simulator.run(days=1, requests=False):
            events.append(event)
            if len(events) % 9 == 0:
                events.append(request(event["user_id"]) | {"timestamp": event["timestamp"]})
    return simulator.items, events[:EVENTS]


@pytest.mark.parametrize("keyed", [True, False], ids=["keyed", "unkeyed"])
def test_nothing_is_lost_or_counted_twice(on_mock, mock_cluster, redis_server, trained, stream, keyed):
    items, events = stream
    models = {
        kind: max(path.stem for path in (trained / "models" / kind).glob("*.json")) for kind in ("intent", "candidates")
    }
    # With so few recent events, only the offsets can tell a redelivery.
    shared = {"models.url": str(trained / "models"), "state.recent_events": 2}
    pins = {"models.pin": models["intent"], "models.pin_candidates": models["candidates"]}
    on_mock.settings |= shared | pins | {"store.url": redis_server.url, "worker.checkpoint_interval": 0.5}
    for topic in ("events", "slates"):
        mock_cluster.create_topic(on_mock.topics[topic], PARTITIONS)
    on_mock.producer = on_mock.make_producer(**{"sticky.partitioning.linger.ms": 0, "max.in.flight": 1})
    on_mock.send(items)
    clean = slatewise.replay(items + events, NO_TRAINING | shared | pins)
    reader, chaos = SlateReader(on_mock), Chaos(on_mock, mock_cluster, redis_server, events, keyed)

    chaos.run()

    expected = by_id(clean.slates)
    wait_for(
        lambda: reader.slates.keys() >= expected.keys(),
        30,
        lambda: f"{len(expected.keys() - reader.slates.keys())} slates",
    )
    reader.is_done = True
    reader.join()
    features = feast_features(on_mock.data_dir / "feast", clean.features)
    print(f"{len(events):,} events, {len(expected):,} slates, {chaos.struck.total()} faults: {dict(chaos.struck)}")
    assert chaos.struck.total() == 8 * ROUNDS
    assert reader.slates.keys() == expected.keys()
    if keyed:
        assert features == clean.features
        assert (reader.slates, reader.conflicting) == (expected, [])
    else:
        counts = [
            {u: v["user_diversity"]["lifetime_watches"] for u, v in found.items()}
            for found in (features, clean.features)
        ]
        assert counts[0] == counts[1]

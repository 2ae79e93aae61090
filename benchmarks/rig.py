"""A broker, a Redis and the processes under test, and how they are timed."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import confluent_kafka as ck
import numpy as np
import orjson
import psutil

from benchmarks.workloads import Record, write_recording
from slatewise.features.compiled import Array
from tests.deployment import SLATEWISE, variables
from tests.kafka_mock import MockCluster
from tests.servers import RedisServer, wait_for

PARTITIONS = 12
#: The mock keeps 5 MB a partition.
_BACKLOG_BYTES = 3_200_000 * PARTITIONS
ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Cost:
    """Of one workload."""

    count: int
    cpu_s: float
    redis_cpu_s: float
    wall_s: float
    memory_mb: float

    @property
    def rate(self) -> float:
        """Per CPU-second of the workers."""
        return self.count / self.cpu_s


def cpu_s(processes: Sequence[psutil.Process]) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))


def _peak_memory_mb(process: psutil.Process) -> float:
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def _backlogs(records: Sequence[Record]) -> list[Sequence[Record]]:
    size = _BACKLOG_BYTES // (len(records[0][1]) + 20)
    return [records[start : start + size] for start in range(0, len(records), size)]


class Rig(ExitStack):
    """Every contender gets a fresh broker and Redis, of the same kind."""

    def __init__(self, items: Sequence[Record], fetch_wait_ms: int = 100) -> None:
        """The mock holds an empty fetch for its whole wait, so a short one is needed to see latency."""
        super().__init__()
        self._fetch_wait_ms = fetch_wait_ms
        self.folder = Path(self.enter_context(TemporaryDirectory(prefix="slatewise-bench-")))
        broker, self.redis = MockCluster(), RedisServer(self.folder / "redis")
        self.callback(broker.close)
        self.callback(self.redis.kill)
        self.address, self.workers = broker.address, list[psutil.Process]()
        self._client = {"bootstrap.servers": broker.address, "log_level": 0}
        for name in ("items", "events", "slates"):
            broker.create_topic(name, PARTITIONS)
        self._producer = ck.Producer(self._client | {"linger.ms": 20, "queue.buffering.max.messages": 2_000_000})
        self._watcher = ck.Consumer(self._client | {"group.id": "bench"})
        self.callback(self._watcher.close)
        write_recording(self.folder / "items.jsonl", items)
        self.send(items, "items")

    def start_ours(self, settings: dict[str, object]) -> None:
        names = {f"kafka.topics.{topic}": topic for topic in ("items", "events", "slates")}
        ours = {"kafka.bootstrap_servers": self.address, "kafka.group": "bench", "store.url": self.redis.url}
        ours |= {"kafka.fetch_wait_ms": str(self._fetch_wait_ms), "kafka.session_timeout_s": "10"}
        self._start([SLATEWISE, "worker"], variables({"data_dir": self.folder / "data"} | names | ours | settings))

    def start_peer(self, models: Path, commit_interval_s: float) -> None:
        self._start_module("peer", self.redis.port, self.folder, models, commit_interval_s)

    def start_floor(self) -> None:
        self._start_module("floor")

    def stop_workers(self) -> None:
        self._signal(signal.SIGTERM)
        psutil.wait_procs(self.workers)
        self.workers = []

    def send(self, records: Sequence[Record], topic: str = "events") -> None:
        for key, value in records:
            self._producer.produce(topic, value, key)
        self._producer.flush()

    def lag(self) -> int:
        partitions = [ck.TopicPartition("events", number) for number in range(PARTITIONS)]
        commits = self._watcher.committed(partitions, 30)
        return sum(self._watcher.get_watermark_offsets(commit, 30)[1] - max(commit.offset, 0) for commit in commits)

    def drain(self) -> None:
        def is_drained() -> bool:
            assert all(worker.status() != psutil.STATUS_ZOMBIE for worker in self.workers), self.log()
            time.sleep(0.02)
            return self.lag() == 0

        wait_for(is_drained, 900, self.log)

    def log(self) -> str:
        return "".join(path.read_text() for path in self.folder.glob("*.log"))

    def measure(self, records: Sequence[Record]) -> Cost:
        """The workers hold still while a backlog is laid, and are timed until they have committed all of it."""
        redis, spent = [psutil.Process(self.redis.process.pid)], np.zeros(3)
        for backlog in _backlogs(records):
            self.drain()
            self._signal(signal.SIGSTOP)
            self.send(backlog)
            spent -= cpu_s(self.workers), cpu_s(redis), time.monotonic()
            self._signal(signal.SIGCONT)
            self.drain()
            spent += cpu_s(self.workers), cpu_s(redis), time.monotonic()
        memory_mb = max(map(_peak_memory_mb, self.workers))
        return Cost(len(records), spent[0], spent[1], spent[2], memory_mb)

    def slates_sent(self) -> int:
        return sum(
            self._watcher.get_watermark_offsets(ck.TopicPartition("slates", n), 30)[1] for n in range(PARTITIONS)
        )

    def latencies_ms(self, requests: Sequence[Record], per_s: float) -> Array:
        """From when each request was due to be sent to when its slate was read, at a steady rate."""
        self.drain()
        reader = ck.Consumer(self._client | {"group.id": "reader", "fetch.wait.max.ms": 1})
        slates = [ck.TopicPartition("slates", number) for number in range(PARTITIONS)]
        reader.assign(
            [ck.TopicPartition("slates", p.partition, reader.get_watermark_offsets(p, 30)[1]) for p in slates]
        )
        sender = ck.Producer(self._client | {"linger.ms": 1, "socket.nagle.disable": True})
        sender.list_topics("events")
        reader.poll(1)
        arrivals: list[tuple[float, bytes]] = []
        start_s = time.monotonic()

        def read() -> None:
            while len(arrivals) < len(requests) and time.monotonic() < start_s + len(requests) / per_s + 60:
                if (record := reader.poll(0.1)) is not None and not record.error():
                    arrivals.append((time.monotonic(), record.value() or b""))

        (thread := threading.Thread(target=read)).start()
        for number, (key, value) in enumerate(requests):
            if (early_s := start_s + number / per_s - time.monotonic()) > 0:
                time.sleep(early_s)
            sender.produce("events", value, key)
        sender.flush()
        thread.join()
        reader.close()
        assert len(arrivals) == len(requests), self.log()
        due_s = {orjson.loads(value)["request_id"]: start_s + n / per_s for n, (_, value) in enumerate(requests)}
        return np.array([1000 * (at_s - due_s[orjson.loads(slate)["slate_id"]]) for at_s, slate in arrivals])

    def _start_module(self, name: str, *arguments: object) -> None:
        command = [
            sys.executable,
            "-m",
            f"benchmarks.{name}",
            self.address,
            str(self._fetch_wait_ms),
            *map(str, arguments),
        ]
        self._start(command, dict(os.environ, OMP_NUM_THREADS="1", PYTHONPATH=str(ROOT)))

    def _start(self, command: list[str], environment: dict[str, str]) -> None:
        with (self.folder / f"{len(self.workers)}.log").open("wb") as log:
            process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        self.workers.append(psutil.Process(process.pid))

    def _signal(self, number: int) -> None:
        for worker in self.workers:
            worker.send_signal(number)

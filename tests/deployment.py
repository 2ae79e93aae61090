"""Slatewise as users run it: real processes, set up by variables, against a broker."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import confluent_kafka as ck
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import free_port, wait_for

SLATEWISE = str(Path(sys.executable).with_name("slatewise"))
TOPICS = ("items", "events", "slates", "dead_letters", "feature_log")


def variables(settings):
    """Dotted settings as the variables that set them, on top of an environment with none."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SLATEWISE_")}
    for key, value in settings.items():
        text = json.dumps(value) if isinstance(value, list | dict | bool) else str(value)
        environment["SLATEWISE_" + key.replace(".", "__").upper()] = text
    return environment


def run(*arguments, cwd, settings=None, status=0):
    done = subprocess.run(
        [SLATEWISE, *map(str, arguments)], cwd=cwd, env=variables(settings or {}), capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Service:
    def __init__(self, arguments, folder, settings):
        self.port = free_port()
        self._log = folder / f"{arguments[0]}-{self.port}.log"
        with self._log.open("wb") as log:
            environment = variables({"http.port": self.port} | settings)
            self.process = subprocess.Popen(
                [SLATEWISE, *arguments], cwd=folder, env=environment, stdout=log, stderr=log
            )

    @property
    def log(self):
        return self._log.read_text()

    def get(self, path):
        """(status, body), with status 0 while nothing listens."""
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until(self, condition, timeout=90):
        def check():
            assert self.process.poll() is None, self.log
            return condition()

        return wait_for(check, timeout, lambda: f"the service:\n{self.log}")

    def wait_ready(self):
        self.wait_until(lambda: self.get("/health/ready")[0] == 200)
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log


class Deployment:
    """Its topics and group have names of their own, so that several can share a real cluster."""

    def __init__(self, address, folder, settings=None):
        name = f"test-{uuid.uuid4().hex[:8]}"
        self.address, self.folder, self.services = address, Path(folder), []
        self.topics = {topic: f"{name}.{topic}" for topic in TOPICS}
        self.settings = {f"kafka.topics.{topic}": full for topic, full in self.topics.items()} | {
            "data_dir": self.folder / "data",
            "kafka.bootstrap_servers": address,
            "kafka.group": name,
            "kafka.partitions": 4,
            "kafka.session_timeout_s": 6 if os.environ.get("SLATEWISE_TEST_KAFKA") else 2,
            "kafka.fetch_wait_ms": 20,
            "worker.checkpoint_interval": 0.1,
            **(settings or {}),
        }
        self._client = {"bootstrap.servers": address, "log_level": 0}
        self.producer, self._watcher = self.make_producer(), None

    def reconnect(self):
        """New clients, since the old ones back off for long after the broker was away."""
        if self._watcher is not None:
            self._watcher.close()
        self.producer, self._watcher = self.make_producer(), None

    @property
    def data_dir(self):
        return self.settings["data_dir"]

    def make_producer(self, **options):
        limits = {"message.max.bytes": 64 << 20, "queue.buffering.max.messages": 2_000_000, "enable.idempotence": False}
        return ck.Producer(self._client | limits | options)

    def run(self, *arguments, status=0, settings=None):
        return run(*arguments, cwd=self.folder, settings=self.settings | (settings or {}), status=status)

    def start(self, *arguments, settings=None):
        self.services.append(Service(arguments or ("worker",), self.folder, self.settings | (settings or {})))
        return self.services[-1]

    def send(self, messages, keyed=True, producer=None):
        """Dicts go to their own topics, items first. Bytes go to the events topic."""
        producer = producer or self.producer
        for items_turn in (True, False):
            for message in messages:
                fields = message if isinstance(message, dict) else {}
                if (is_item := fields.get("type") == "item") == items_turn:
                    key = fields.get("item_id" if is_item else "user_id") if keyed or is_item else None
                    value = json.dumps(message) if fields else message
                    producer.produce(self.topics["items" if is_item else "events"], value, key and str(key))
            assert producer.flush(60) == 0

    def _consumer(self):
        group = {"group.id": self.settings["kafka.group"], "enable.auto.commit": False, "fetch.wait.max.ms": 10}
        return ck.Consumer(self._client | group | {"enable.partition.eof": True, "auto.offset.reset": "earliest"})

    def _partitions(self, topic):
        name = self.topics.get(topic, topic)
        return [
            ck.TopicPartition(name, p, ck.OFFSET_BEGINNING)
            for p in self.producer.list_topics(name, 30).topics[name].partitions
        ]

    def read(self, topic):
        """Every record that the topic has now."""
        consumer, partitions, records, ended = self._consumer(), self._partitions(topic), [], set()
        consumer.assign(partitions)
        while len(ended) < len(partitions):
            for record in consumer.consume(10_000, 0.05):
                if not record.error():
                    records.append(record)
                elif record.error().code() == ck.KafkaError._PARTITION_EOF:
                    ended.add(record.partition())
        consumer.close()
        return records

    def slates(self, topic="slates"):
        """The first slate of each (user, slate id), as consumers keep them."""
        first = {}
        for slate in (json.loads(record.value()) for record in self.read(topic)):
            first.setdefault((slate["user_id"], slate["slate_id"]), slate)
        return first

    def lag(self, *topics):
        """Records that the group has not committed."""
        self._watcher = self._consumer() if self._watcher is None else self._watcher
        partitions = [partition for topic in topics or ("events",) for partition in self._partitions(topic)]
        ends = [self._watcher.get_watermark_offsets(partition, 30) for partition in partitions]
        commits = self._watcher.committed(partitions, 30)
        return sum(end - max(commit.offset, start) for (start, end), commit in zip(ends, commits, strict=True))

    def drain(self, service, *topics):
        service.wait_until(lambda: self.lag(*topics) == 0)

    def close(self):
        for service in self.services:
            if service.process.poll() is None:
                # `up` has children of its own, which only SIGTERM reaches.
                service.process.terminate() if service.process.args[1] == "up" else service.process.kill()
            service.process.wait()
        if self._watcher is not None:
            self._watcher.close()

"""Real servers for tests and benchmarks, on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import redis


def missing(what):
    """Skip the test, except in CI, where everything must be there."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def wait_for(condition, timeout=60, what=None):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what or condition}"
        time.sleep(0.03)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    """It persists only on `save`, so a restart loses what came after that."""

    def __init__(self, folder, *options):
        if not shutil.which("redis-server"):
            missing("redis-server")
        self.port, self.folder, self.options = free_port(), Path(folder), options
        self.folder.mkdir(parents=True, exist_ok=True)
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port)
        self.start()

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self.options]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_for(lambda: is_listening(self.port))

    def kill(self):
        self.process.kill()
        self.process.wait()


class NoidaBroker:
    """A Kafka-protocol broker with CreateTopics, transactions and long backlogs. It never evicts a dead member."""

    def __init__(self, folder):
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        command = [Path(sys.executable).with_name("noida-db"), "start", "--only", "kafka", "--kafka-port", str(port)]
        self.process = subprocess.Popen(
            [*command, "--data-dir", folder], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0
        )
        wait_for(lambda: is_listening(port))

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)  # the command is a wrapper, and the broker its child
        self.process.wait()

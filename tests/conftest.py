import os
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

from slatewise.settings import make_settings
from slatewise.simulator import Simulator, write_recording
from slatewise.workers.assembly import make_memory_store
from slatewise.workers.replay import Replay
from tests.deployment import Deployment
from tests.kafka_mock import MockCluster
from tests.servers import NoidaBroker, RedisServer, missing

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("SLATEWISE_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        missing("the folder of public data (SLATEWISE_TEST_DATA)")
    return folder


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path / "redis")
    yield server
    server.kill()


@pytest.fixture
def mock_cluster():
    cluster = MockCluster()
    yield cluster
    cluster.close()


@pytest.fixture
def on_mock(mock_cluster, tmp_path):
    """A deployment on the mock cluster, for tests that inject faults into the broker."""
    deployment = Deployment(mock_cluster.address, tmp_path)
    yield deployment
    deployment.close()


@pytest.fixture
def deployment(request, tmp_path):
    """A deployment on the cluster that SLATEWISE_TEST_KAFKA names, or else on the mock."""
    if not (address := os.environ.get("SLATEWISE_TEST_KAFKA")):
        yield request.getfixturevalue("on_mock")
        return
    deployment = Deployment(address, tmp_path)
    deployment.run("topics")
    yield deployment
    deployment.close()


@pytest.fixture
def on_full_broker(tmp_path):
    """A deployment on a broker with CreateTopics and transactions."""
    broker = None if os.environ.get("SLATEWISE_TEST_KAFKA") else NoidaBroker(tmp_path / "broker")
    deployment = Deployment(broker.address if broker else os.environ["SLATEWISE_TEST_KAFKA"], tmp_path)
    deployment.settings["kafka.session_timeout_s"] = 6  # the least that Kafka allows by default
    yield deployment
    deployment.close()
    if broker:
        broker.close()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A data directory whose models and feature log come from a replay of simulated viewers."""
    folder, simulator = tmp_path_factory.mktemp("trained"), Simulator(seed=0, users=250)
    recording = write_recording(folder / "recording.jsonl", simulator.items + simulator.run(days=7, requests=False))
    settings = make_settings({"data_dir": folder, "training.candidates.min_examples": 3000, "slates.on_watch": False})
    with Replay(settings, store=make_memory_store(settings)) as replay:
        replay.play_file(recording)
    return folder

"""A real worker process on a broker."""

import pytest

import slatewise
from slatewise.simulator import Simulator, write_recording
from tests.helpers import NO_TRAINING, by_id, feast_features

pytestmark = pytest.mark.broker


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_worker_gives_the_slates_and_features_of_a_replay(deployment, request, store):
    if store == "redis":
        deployment.settings["store.url"] = request.getfixturevalue("redis_server").url
    simulator = Simulator(seed=1, users=60, items=300)
    recording = write_recording(deployment.folder / "events.jsonl.gz", simulator.items + simulator.run(days=5))
    expected = slatewise.replay(recording, NO_TRAINING)

    worker = deployment.start().wait_ready()
    deployment.run("publish", recording)
    deployment.drain(worker)
    worker.stop()

    assert len(expected.slates) > 1000
    assert deployment.slates() == by_id(expected.slates)
    assert len(deployment.read("slates")) == len(expected.slates)
    assert feast_features(deployment.data_dir / "feast", expected.features) == expected.features
    assert " WARNING " not in worker.log
    assert " ERROR " not in worker.log

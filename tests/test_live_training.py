"""A running worker and trainer."""

import dataclasses
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from slatewise.simulator import Simulator
from tests.helpers import feast_features, forget

pytestmark = pytest.mark.broker


def logged_users(deployment):
    parts = (deployment.data_dir / "feature-log").glob("*.parquet")
    return [user for part in parts for user in pq.read_table(part, columns=["user_id"])["user_id"].to_pylist()]


def test_priors_follow_a_change_of_behaviour_with_no_restart(deployment):
    simulator = Simulator(seed=4, users=200, creators=400)
    simulator.viewers = [dataclasses.replace(viewer, curiosity=-2.5) for viewer in simulator.viewers]
    before = simulator.run(days=4, requests=False)
    # A quiet user: only a new model can change their stored prior.
    quiet = [event | {"user_id": "quiet"} for event in before if event["user_id"] == "viewer-0"][:8]
    simulator.viewers = [dataclasses.replace(viewer, curiosity=3) for viewer in simulator.viewers]
    # Newcomers, whose first watches look just like the quiet user's, and who then behave otherwise.
    after = [
        event | {"user_id": f"{event['user_id']}-{day}"}
        for day in range(6)
        for event in simulator.run(days=1, requests=False)
    ]
    schedule = {"interval": 0.5, "min_examples": 1000, "window": 4000, "candidates": {"enabled": False}}
    deployment.settings |= {"training": schedule, "models.poll_interval": 0.2, "slates.on_watch": False}

    def stored():
        return feast_features(deployment.data_dir / "feast", ["quiet"])["quiet"]["user_intents"]

    deployment.send(simulator.items + quiet + before)
    up = deployment.start("up").wait_ready()
    deployment.drain(up)
    up.wait_until(lambda: stored()["model_version"] != "counts")
    first = stored()
    for part in np.array_split(np.array(after), 3):
        published = up.log.count("log loss")
        deployment.send(part.tolist())
        up.wait_until(lambda published=published: up.log.count("log loss") > published)
    up.wait_until(lambda: stored()["exploration"] > first["exploration"] + 0.2)
    assert first["exploration"] < 0.55
    assert stored()["model_version"] > first["model_version"]
    up.stop()
    assert up.log.count("reading 4 partitions") == 1


def test_two_trainers_a_crashing_training_and_forget(deployment):
    simulator = Simulator(seed=5, users=120)
    events = simulator.run(days=5, requests=False)
    deployment.settings |= {"feature_log.flush_interval": 0.2, "models.poll_interval": 0.2, "slates.on_watch": False}
    deployment.send(simulator.items + events)
    worker = deployment.start()
    deployment.drain(worker)

    # A folder in the place of a file makes training fail.
    blocker = deployment.data_dir / "models" / "intent" / "ATTEMPT"
    blocker.mkdir(parents=True)
    deployment.run("trainer", "--once", status=1)
    assert worker.get("/health/ready")[0] == 200
    shutil.rmtree(blocker)

    trainers = [deployment.start("trainer") for _ in range(2)]
    worker.wait_until(
        lambda: "serving candidates: candidates-" in worker.log and "serving intent: intent-" in worker.log
    )
    deployment.send([forget("viewer-1") | {"timestamp": events[-1]["timestamp"]}, *events[:500]])
    deployment.drain(worker)
    worker.wait_until(lambda: all(trainer.get("/health/ready")[0] == 200 for trainer in trainers))
    for trainer in trainers:
        trainer.stop()
    assert "Nothing to train on" in deployment.run("trainer", "--once").stdout

    assert len(list((deployment.data_dir / "models").glob("*/*.json"))) == 2
    assert sorted(logged_users(deployment)) == sorted(e["user_id"] for e in events if e["user_id"] != "viewer-1")
    assert list(feast_features(deployment.data_dir / "feast", ["viewer-1", "viewer-2"])) == ["viewer-2"]

"""Backfill, cutover, recording, resending and the examples, with real processes."""

import json
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

import slatewise
from examples.consume import NewestSlates
from slatewise.simulator import Simulator, write_recording
from tests.deployment import SLATEWISE, variables
from tests.helpers import NO_TRAINING, T0, by_id, catalog, feast_features, request, watch
from tests.servers import wait_for

pytestmark = pytest.mark.broker

EXAMPLES = Path(__file__).parents[1] / "examples"


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_backfill_then_live_with_an_overlap_equals_one_replay(deployment, redis_server):
    simulator = Simulator(seed=6, users=40, items=300)
    events = simulator.run(days=6, requests=False)
    first_ms, last_ms = events[0]["timestamp"], events[-1]["timestamp"]
    # One user's overlap is far more than the recent events that tell a duplicate.
    events += [
        watch("heavy", f"v{n % 300}") | {"timestamp": first_ms + n * (last_ms - first_ms) // 2000} for n in range(2000)
    ]
    events.sort(key=lambda event: event["timestamp"])
    history = write_recording(deployment.folder / "history.jsonl", simulator.items + events)
    deployment.settings |= {"store.url": redis_server.url, "models.pin": "counts", "models.pin_candidates": "catalog"}

    backfill = deployment.run("replay", history, "--until", events[len(events) * 3 // 4]["timestamp"], "--no-slates")
    assert "Built 0 slates" in backfill.stdout
    deployment.send(simulator.items + events[len(events) // 4 :])
    deployment.drain(deployment.start())

    expected = slatewise.replay(history, NO_TRAINING).features
    assert feast_features(deployment.data_dir / "feast", expected) == expected


def test_a_backfill_trains_the_first_models_and_a_worker_starts_from_the_latest(deployment):
    simulator = Simulator(seed=6, users=60, items=300)
    events = simulator.run(days=5, requests=False)
    history = write_recording(deployment.folder / "history.jsonl", simulator.items + events)
    deployment.run("replay", history, "--until", "2026-01-01", "--no-slates")
    deployment.send([*simulator.items, request("viewer-1", request_id="before the cutover")])
    deployment.settings["kafka.start_from"] = "latest"
    deployment.start().wait_ready().stop()

    # The group has an offset now, so the setting no longer applies.
    deployment.send([request("viewer-1", request_id="while it was down")])
    deployment.drain(deployment.start())
    (slate,) = deployment.slates().values()
    assert (slate["slate_id"], slate["source"], slate["model_version"][:7]) == ("while it was down", "model", "intent-")
    assert slate["sequence"] > 0


def test_a_worker_starts_from_a_time(on_full_broker):
    deployment = on_full_broker
    deployment.run("topics")
    now = int(time.time()) - 600
    for at in range(3):
        value = json.dumps(request("u", request_id=at))
        deployment.producer.produce(deployment.topics["events"], value, "u", timestamp=(now + 60 * at) * 1000)
        deployment.producer.flush()
    deployment.drain(deployment.start(settings={"kafka.start_from": datetime.fromtimestamp(now + 30, UTC).isoformat()}))
    assert sorted(deployment.slates()) == [("u", "1"), ("u", "2")]


def test_a_recorded_stretch_replays_to_the_very_slates_that_were_sent(deployment, trained):
    simulator, folder = Simulator(seed=0, users=40), deployment.folder
    earlier, stretch = simulator.run(days=3), [*simulator.run(days=2), request("viewer-1", size=501)]
    deployment.settings |= {
        "models.url": trained / "models",
        "kafka.topics.watch_slates": f"{deployment.topics['slates']}-watch",
    }

    def sent():
        return deployment.slates() | deployment.slates(deployment.settings["kafka.topics.watch_slates"])

    deployment.send(simulator.items + earlier)
    deployment.drain(worker := deployment.start())
    before = sent()
    command = [SLATEWISE, "record", "-o", "stretch.jsonl", "--snapshot", "users.jsonl.gz", "--seconds", "600"]
    recorder = subprocess.Popen(command, cwd=folder, env=variables(deployment.settings), stdout=subprocess.DEVNULL)
    wait_for((folder / "users.jsonl.gz").exists)
    deployment.send(stretch)
    deployment.drain(worker)
    recorder.send_signal(signal.SIGINT)
    assert recorder.wait(60) == 0

    live = [slate for identity, slate in sent().items() if identity not in before]
    assert {slate["trigger"] for slate in deployment.slates().values()} == {"request"}
    assert {slate["source"] for slate in live} == {"request", "model"}
    write_recording(folder / "live.jsonl", live)
    deployment.run(
        "replay", "stretch.jsonl", "--snapshot", "users.jsonl.gz", "--out", "replayed.jsonl", "--data-dir", "again"
    )
    replayed = read_json_lines(folder / "replayed.jsonl")
    assert sorted(replayed, key=lambda slate: slate["slate_id"]) == sorted(live, key=lambda slate: slate["slate_id"])
    deployment.run("diff", "live.jsonl", "replayed.jsonl")

    shown = json.loads(deployment.run("inspect", "viewer-1", "--json").stdout)
    assert shown["features"] == feast_features(deployment.data_dir / "feast", ["viewer-1"])["viewer-1"]


def test_record_takes_ranges_and_pseudonymises(deployment):
    events = [watch("alice", f"i{at}", at, event_id=f"alice-{at}") for at in range(10)]
    deployment.send([*catalog(3), *events, request("alice", 10, context={"email": "alice"}), b"alice"])
    (deployment.folder / "key").write_text("secret\n")

    def recorded(*flags):
        deployment.run("record", "-o", "out.jsonl", *flags)
        return (deployment.folder / "out.jsonl").read_bytes().splitlines()

    def watched(*flags):
        return [json.loads(line)["item_id"] for line in recorded(*flags) if b'"watch"' in line]

    assert by_id(slatewise.replay(recorded()).slates) == by_id(
        slatewise.replay([*catalog(3), *events, request("alice", 10, context={"email": "alice"})]).slates
    )
    assert watched("--from", T0 + 2, "--until", "2023-11-14T22:13:24Z") == ["i2", "i3"]
    hidden = recorded("--key-file", "key")
    assert (len(hidden), b"alice" in b"".join(hidden)) == (14, False)
    assert len({json.loads(line)["user_id"] for line in hidden[3:]}) == 1
    assert hidden[3:] == recorded("--key-file", "key")[3:] != recorded("--pseudonymise")[3:]

    for at in range(20, 25):
        deployment.producer.produce(deployment.topics["events"], json.dumps(watch("b", f"x{at}", at)), partition=3)
    deployment.producer.flush()
    offsets = {
        json.loads(r.value())["item_id"]: r.offset() for r in deployment.read("events") if b'"watch"' in r.value()
    }
    assert sorted(watched("--from-offset", 1, "--until-offset", 3)) == sorted(
        name for name, at in offsets.items() if 1 <= at < 3
    )


def test_a_mapping_that_matches_nothing_says_why_and_its_dead_letters_can_be_resent(deployment):
    topic = f"{deployment.topics['events']}-theirs"
    plays = [{"viewer": {"id": "u"}, "video": f"i{n}", "at": T0 + n} for n in range(3)]
    for play in plays:
        deployment.producer.produce(topic, json.dumps(play), "u")
    deployment.producer.flush()

    def sources(user_path):
        return {
            "sources": [
                {
                    "topic": topic,
                    "type": "watch",
                    "fields": {"user_id": user_path, "item_id": "video", "timestamp": "at"},
                }
            ]
        }

    deployment.drain(wrong := deployment.start(settings=sources("user.id")), topic)
    wrong.stop()
    letters = deployment.run("tail", "--dead-letters", "--from-start", "--no-follow").stdout.splitlines()
    assert [json.loads(json.loads(letter)["record"]) for letter in letters] == plays
    for text in (json.loads(letters[0])["reason"], wrong.log):
        assert "'user.id' is missing" in text
        assert "viewer.id" in text

    deployment.settings |= sources("viewer.id")
    assert [deployment.run("resend").stdout[:6] for _ in range(2)] == ["Sent 3", "Sent 0"]
    deployment.drain(deployment.start(), topic)
    slates = deployment.run("tail", "--from-start", "--user", "u", "--limit", 3).stdout.splitlines()
    assert [json.loads(slate)["sequence"] for slate in slates] == [1, 2, 3]

    # `record` and `replay` honour the same mapping.
    deployment.run("record", "-o", "mapped.jsonl")
    assert [line["item_id"] for line in read_json_lines(deployment.folder / "mapped.jsonl")] == ["i0", "i1", "i2"] * 2
    assert len(slatewise.replay(plays, sources("viewer.id")).slates) == 3


def test_the_example_producer_and_consumer(on_mock):
    on_mock.settings = {key: value for key, value in on_mock.settings.items() if not key.startswith("kafka.topics")}
    subprocess.run([sys.executable, EXAMPLES / "produce.py", on_mock.address], check=True)
    on_mock.drain(on_mock.start(), "slatewise.events")
    printed = subprocess.check_output([sys.executable, EXAMPLES / "consume.py", on_mock.address, "3"], text=True)
    newest = json.loads(printed.splitlines()[-1])["viewer-1"]
    assert (len(newest), newest[0]) == (5, "jazz-1")
    assert len({name.partition("-")[0] for name in newest}) > 1


def test_the_example_consumer_drops_duplicates_and_older_slates():
    newest = NewestSlates()

    def offer(slate_id, sequence, second):
        return newest.offer(
            {"user_id": "u", "slate_id": slate_id, "sequence": sequence, "timestamp": f"2025-01-01T00:00:0{second}Z"}
        )

    assert [offer("b", 2, 5), offer("b", 2, 5), offer("a", 1, 4), offer("late", 3, 1), offer("forgotten", 0, 9)] == [
        True,
        False,
        False,
        True,
        True,
    ]

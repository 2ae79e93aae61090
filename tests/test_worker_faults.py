"""A real worker process, with bad records and a broker or store that misbehaves."""

import json
import random
import signal

import confluent_kafka as ck
import pytest

import slatewise
from tests.helpers import NO_TRAINING, by_id, catalog, feast_features, item, request, watch
from tests.kafka_mock import OFFSET_COMMIT, PRODUCE
from tests.pipelines import encode

pytestmark = pytest.mark.broker

MIB = 1 << 20
#: So few that only the offsets can tell a redelivery.
SHORT_MEMORY = {"state.recent_events": 2}


def watches(count, first=0):
    return [watch(f"u{n % 7}", f"i{n % 40}", n) for n in range(first, first + count)]


def lifetime_watches(deployment, users=tuple(f"u{n}" for n in range(7))):
    features = feast_features(deployment.data_dir / "feast", users)
    return sum(views["user_diversity"]["lifetime_watches"] for views in features.values())


def notes(record):
    return {name: value.decode() for name, value in record.headers()}


def test_bad_records_become_dead_letters_and_every_codec_is_read(deployment):
    topics, producer = deployment.topics, deployment.producer
    oversized = encode([watch("u", "i", padding=random.Random(0).randbytes(600_000).hex())])[0]
    good = [b"\0\0\0\0\x07" + encode([watch("u", "i1")])[0], *encode([watch("u", "i2", 1)])]
    deployment.send(catalog())
    producer.produce(topics["items"], b'{"type": "item"}', b"bad", partition=0)
    producer.produce(topics["items"], None, b"i39")
    for value in (good[0], b"\xffgarbage", None, oversized, *encode([item("misplaced")]), good[1]):
        producer.produce(topics["events"], value, b"u", partition=0, headers={"origin": "app"})
    producer.flush()
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        compressing = deployment.make_producer(**{"compression.type": codec, "linger.ms": 100})
        deployment.send([watch("u", f"{codec}-{n}", 2, padding="x" * 500) for n in range(5)], producer=compressing)
    bomber = deployment.make_producer(**{"compression.type": "zstd"})
    bomber.produce(topics["events"], b" " * 60 * MIB, b"u", partition=1)
    bomber.flush()
    producer.produce(
        topics["events"],
        encode([request("v", size=40)])[0],
        b"v",
        partition=1,
        headers={"traceparent": "00-ab", "cookie": "no"},
    )
    producer.flush()

    worker = deployment.start()
    deployment.drain(worker)
    letters = {
        (notes(r)["topic"], notes(r)["partition"], notes(r)["offset"]): r for r in deployment.read("dead_letters")
    }
    garbage, too_large, misplaced = (letters.pop((topics["events"], "0", offset)) for offset in "134")
    assert (garbage.value(), garbage.key(), notes(garbage)["origin"]) == (b"\xffgarbage", b"u", "app")
    assert "Invalid JSON" in notes(garbage)["reason"]
    assert (too_large.value(), notes(too_large)["kind"]) == (oversized, "limit")
    assert "items topic" in notes(misplaced)["reason"]
    assert sorted(notes(record)["reason"][:20] for record in letters.values()) == [
        "item_id: is required",
        "the compressed batch",
    ]
    assert lifetime_watches(deployment, ["u"]) == 22
    (answer,) = (record for record in deployment.read("slates") if record.key() == b"v")
    assert notes(answer) == {"traceparent": "00-ab"}
    assert set(json.loads(answer.value())["item_ids"]) == {f"i{n}" for n in range(39)}

    assert worker.get("/health/live") == (200, "ok\n")
    worker.wait_until(lambda: worker.metric("slatewise_events_total", outcome="consumed") == 22)
    assert worker.metric("slatewise_dead_letters_total", reason="limit") == 2
    assert worker.metric("slatewise_model_info", version="counts") == 1
    assert worker.metric("slatewise_slate_diversity_count") > 0
    worker.stop()
    again = deployment.start().wait_ready()
    again.stop()
    assert len(deployment.read("dead_letters")) == 5


def test_aborted_transactions_do_not_count_and_lag_reaches_zero(on_full_broker):
    deployment = on_full_broker
    deployment.run("topics")
    refused = deployment.start(settings={"kafka.session_timeout_s": 1})
    assert (refused.process.wait(60), "kafka.session_timeout_s" in refused.log) == (1, True)
    producer = deployment.make_producer(
        **{"transactional.id": deployment.settings["kafka.group"], "enable.idempotence": True}
    )
    producer.init_transactions(30)
    for first, finish in (
        (0, producer.commit_transaction),
        (10, producer.abort_transaction),
        (20, producer.commit_transaction),
        (30, producer.abort_transaction),
    ):
        producer.begin_transaction()
        deployment.send(watches(10, first), producer=producer)
        finish(30)
    worker = deployment.start()
    deployment.drain(worker)
    assert (lifetime_watches(deployment), worker.metric("slatewise_lag_records")) == (20, 0)


@pytest.mark.parametrize(
    ("sabotage", "status", "logged"),
    [("raise ZeroDivisionError", 1, "ZeroDivisionError"), ("time.sleep(600)", 70, "no progress")],
)
def test_a_worker_that_raises_or_sticks_exits_and_commits_nothing_past_it(
    deployment, monkeypatch, sabotage, status, logged
):
    (deployment.folder / "sabotage.py").write_text(
        "import time\n"
        "from slatewise.workers.engine import Engine\n"
        "run = Engine.run\n"
        "def sabotaged(self, batch, states):\n"
        f"    if 'poison' in batch.user_ids: {sabotage}\n"
        "    return run(self, batch, states)\n"
        "Engine.run = sabotaged\n"
        "def decode(raw): return None\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(deployment.folder))
    # A source's decoder is the documented way to have a worker import a module.
    source = {"topic": deployment.topics["items"], "type": "item", "decoder": "sabotage:decode"}
    worker = deployment.start(settings={"sources": [source], "worker.stall_timeout": 4}).wait_ready()
    deployment.send([watch("poison", "i1")])
    assert worker.process.wait(60) == status
    assert logged in worker.log
    assert deployment.lag() == 1

    deployment.drain(deployment.start())
    assert lifetime_watches(deployment, ["poison"]) == 1


def test_a_worker_waits_out_the_store_and_the_broker(on_mock, mock_cluster, redis_server):
    on_mock.settings |= SHORT_MEMORY | {"store.url": redis_server.url, "store.timeout_s": 0.5, "kafka.timeout_s": 2}
    events = watches(600)
    parts = (events[start : start + 100] for start in range(0, 600, 100))

    def wait_for_trouble():
        worker.wait_until(lambda: worker.get("/health/ready")[0] == 503)
        assert worker.get("/health/live")[0] == 200

    redis_server.kill()
    on_mock.send([*catalog(), *next(parts)])
    worker = on_mock.start()
    worker.wait_until(lambda: "cannot start yet" in worker.log)
    redis_server.start()
    on_mock.drain(worker)

    redis_server.process.send_signal(signal.SIGSTOP)
    on_mock.send(next(parts))
    wait_for_trouble()
    redis_server.process.send_signal(signal.SIGCONT)
    on_mock.drain(worker)

    on_mock.send(next(parts))
    mock_cluster.set_up(False)
    wait_for_trouble()
    mock_cluster.set_up(True)
    on_mock.reconnect()
    on_mock.drain(worker)

    mock_cluster.fail_next(OFFSET_COMMIT, *[ck.KafkaError.GROUP_AUTHORIZATION_FAILED] * 2)
    on_mock.send(next(parts))
    on_mock.drain(worker)
    assert "the commit is left" in worker.log

    worker.process.send_signal(signal.SIGSTOP)
    on_mock.send(next(parts))
    mock_cluster.fail_next(PRODUCE, ck.KafkaError.TOPIC_AUTHORIZATION_FAILED)
    worker.process.send_signal(signal.SIGCONT)
    on_mock.drain(worker)
    assert "sending to Kafka failed" in worker.log

    # An emptied store rebuilds itself, and no slate is sent for what was answered before.
    sent = len(on_mock.read("slates"))
    redis_server.client.flushall()
    worker.wait_until(lambda: "rebuilding" in worker.log and lifetime_watches(on_mock) == 500)
    on_mock.send(next(parts))
    on_mock.drain(worker)
    worker.stop()
    expected = slatewise.replay([*catalog(), *events], NO_TRAINING | SHORT_MEMORY)
    assert len(on_mock.read("slates")) == sent + 100
    assert on_mock.slates() == by_id(expected.slates)
    assert feast_features(on_mock.data_dir / "feast", expected.features) == expected.features


def test_retention_and_a_recreated_topic(on_mock, mock_cluster):
    events = on_mock.topics["events"]
    mock_cluster.create_topic(events, 1)
    on_mock.send(watches(10))
    worker = on_mock.start()
    on_mock.drain(worker)
    worker.stop()
    on_mock.send(watches(5, 10))
    on_mock.send(watches(5, 15))
    mock_cluster.delete_records(events, 0, before=15)

    worker = on_mock.start()
    on_mock.drain(worker)
    assert (lifetime_watches(on_mock), worker.metric("slatewise_retention_gap_records_total")) == (15, 5)
    assert "retention deleted 5 records" in worker.log

    mock_cluster.delete_topic(events)
    mock_cluster.create_topic(events, 1)
    on_mock.send(watches(7, 20), producer=on_mock.make_producer())
    worker.wait_until(lambda: worker.metric("slatewise_events_total", outcome="consumed") == 12)
    worker.stop()
    assert lifetime_watches(on_mock) == 22


def test_users_expire_and_logs_can_be_json(deployment):
    deployment.send(watches(7))
    worker = deployment.start(settings={"store.expire_after": "2s", "logging.format": "json"})
    deployment.drain(worker)
    worker.wait_until(lambda: lifetime_watches(deployment) == 0)
    worker.stop()
    assert len(deployment.slates()) == 7
    assert {json.loads(line)["level"] for line in worker.log.splitlines()} == {"INFO"}

"""Joining a Feast repo that has an int64 entity and a view of its own."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
import yaml

import slatewise
from slatewise.features.errors import SlatewiseError
from slatewise.workers.assembly import make_store
from tests.helpers import NO_TRAINING, T0, by_id, catalog, feast_features, forget, request, watch
from tests.real_stores import feast_command, historical, replay_into, settings_for
from tests.schema_registry import SchemaRegistry

THEIR_DEFINITIONS = """
from pathlib import Path
from feast import Entity, FeatureView, Field, FileSource, ValueType
from feast.types import Int64, String

viewer = Entity(name="viewer", join_keys=["viewer_id"], value_type=ValueType.INT64)
plans = FileSource(name="plans", path=str(Path(__file__).with_name("plans.parquet")), timestamp_field="at")
schema = [Field(name="viewer_id", dtype=Int64), Field(name="plan", dtype=String)]
user_session = FeatureView(name="user_session", entities=[viewer], source=plans, schema=schema)
"""
PLANS = {7: "free", -8: "family", 1 << 40: "student"}
MESSAGES = [*catalog(), *(watch(user, f"i{n}", n) for n, user in enumerate([*PLANS, 7, 99]))]
REQUEST_SCHEMA = {
    "type": "record",
    "name": "FeedRequest",
    "fields": [
        {"name": "requestId", "type": "string"},
        {"name": "viewerId", "type": "long"},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "videoIds", "type": {"type": "array", "items": "string"}},
    ],
}


class TheirRepo:
    def __init__(self, path, **settings):
        self.path = path
        self.joined = {
            "feast.repo": path,
            "feast.entity": "viewer",
            "feast.entity_type": "int64",
            "feast.prefix": "sw_",
        }
        path.mkdir()
        usual = {"project": "shop", "provider": "local", "registry": "data/registry.db"}
        (path / "feature_store.yaml").write_text(
            yaml.safe_dump(usual | {"entity_key_serialization_version": 3} | settings)
        )

    def fill(self, definitions=THEIR_DEFINITIONS):
        (self.path / "shop.py").write_text(definitions)
        plans = {"viewer_id": list(PLANS), "plan": list(PLANS.values()), "at": datetime.fromtimestamp(T0, UTC)}
        pd.DataFrame(plans).to_parquet(self.path / "plans.parquet")
        feast_command(self.path, "apply")
        self.client().write_to_online_store("user_session", pd.DataFrame(plans))
        return self

    def client(self):
        from feast import FeatureStore

        return FeatureStore(repo_path=str(self.path))

    def plans(self):
        found = self.client().get_online_features(["user_session:plan"], [{"viewer_id": user} for user in PLANS])
        return dict(zip(PLANS, found.to_dict()["plan"], strict=True))

    def ours(self):
        return feast_features(self.path, [*PLANS, 99], "viewer_id", "sw_")


def on_redis(server, **more):
    return {"type": "redis", "connection_string": f"127.0.0.1:{server.port}", **more}


@pytest.fixture(params=["sqlite", "redis"])
def theirs(request, tmp_path):
    online = (
        on_redis(request.getfixturevalue("redis_server")) if request.param == "redis" else {"path": "data/online.db"}
    )
    return TheirRepo(tmp_path / "their repo", online_store={"type": "sqlite"} | online).fill()


def test_joining_only_adds_and_their_commands_keep_ours(theirs, tmp_path):
    view, entity = theirs.client().get_feature_view("user_session"), theirs.client().get_entity("viewer")
    summary = replay_into(tmp_path / "data", [*MESSAGES, watch("007", "i1")], theirs.joined)
    expected = slatewise.replay(MESSAGES, NO_TRAINING).features

    assert summary.dead_letters.total() == 1
    assert theirs.client().get_feature_view("user_session").to_proto() == view.to_proto()
    assert theirs.client().get_entity("viewer").to_proto() == entity.to_proto()
    assert (theirs.ours(), theirs.plans()) == (expected, PLANS)

    assert "Deleted" not in feast_command(theirs.path, "apply")
    feast_command(theirs.path, "materialize", "2020-01-01T00:00:00", "2030-01-01T00:00:00")
    assert (theirs.ours(), theirs.plans()) == (expected, PLANS)
    features = ["sw_user_session_logged:watch_count", "user_session:plan"]
    assert historical(theirs.path, features, [(7, 1), (7, 5)], "viewer_id") == [(1, "free"), (2, "free")]

    registry = (theirs.path / "data" / "registry.db").read_bytes()
    make_store(settings_for(tmp_path / "data", theirs.joined)).close()
    assert (theirs.path / "data" / "registry.db").read_bytes() == registry


def test_forget_and_expiry_leave_their_data_whole(theirs, tmp_path):
    replay_into(tmp_path / "data", MESSAGES, theirs.joined)
    replay_into(tmp_path / "data", [forget(7, 100)], theirs.joined, "forget")
    assert theirs.ours().keys() == {"-8", str(1 << 40), "99"}
    assert theirs.plans() == PLANS

    with closing(make_store(settings_for(tmp_path / "data", theirs.joined))) as store:
        assert not any(store.expire(page, timedelta(hours=1)) for page in store.scan())
        expired = {user for page in store.scan() for user in store.expire(page, timedelta(0))}
        assert not any(store.scan())
    assert expired == {*map(str, PLANS), "99"}
    assert (theirs.ours(), theirs.plans()) == ({}, PLANS)


def test_workers_with_data_dirs_of_their_own_start_at_once(theirs, tmp_path):
    def start(number):
        make_store(
            settings_for(tmp_path / f"data-{number}", theirs.joined | {"feast.prefix": f"p{number % 2}_"})
        ).close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(start, range(4)))
    assert len(theirs.client().list_feature_views()) == 1 + 2 * 8
    assert theirs.plans() == PLANS


def test_an_entity_that_they_lack_is_added_and_survives_their_apply(tmp_path):
    theirs = TheirRepo(tmp_path / "repo").fill()
    joined = {"feast.repo": theirs.path, "feast.prefix": "sw_"}
    for source in ("first", "again"):
        replay_into(tmp_path / "data", MESSAGES, joined, source)
        assert "Deleted" not in feast_command(theirs.path, "apply")
    assert feast_features(theirs.path, ["7"], prefix="sw_").keys() == {"7"}


def test_their_expiry_of_whole_entities_is_renewed_and_rules_out_volatile_eviction(tmp_path, redis_server):
    theirs = TheirRepo(tmp_path / "repo", online_store=on_redis(redis_server, key_ttl_seconds=5000)).fill()
    replay_into(tmp_path / "data", MESSAGES, theirs.joined)
    lives = [redis_server.client.ttl(key) for key in redis_server.client.keys("*shop")]
    assert lives == pytest.approx([5000] * 4, abs=100)

    redis_server.client.config_set("maxmemory-policy", "volatile-lru")
    with pytest.raises(SlatewiseError, match="volatile-lru"):
        make_store(settings_for(tmp_path / "data", theirs.joined))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"online_store": {"type": "dynamodb"}}, "'dynamodb'"),
        ({"online_store": "cassandra"}, "'cassandra'"),
        ({"online_store": None}, "'none'"),
        ({"entity_key_serialization_version": 2}, "entity_key_serialization_version"),
        ({"registry": {"path": "r.db", "enable_online_feature_view_versioning": True}}, "view_versioning"),
    ],
)
def test_a_store_that_cannot_be_written_safely_is_refused_by_name(tmp_path, settings, named):
    theirs = TheirRepo(tmp_path / "repo", **settings)
    with pytest.raises(SlatewiseError, match=named):
        make_store(settings_for(tmp_path / "data", theirs.joined))
    assert [path.name for path in theirs.path.iterdir()] == ["feature_store.yaml"]


@pytest.mark.parametrize("stated_type", [", value_type=ValueType.INT64", ""])
def test_settings_that_do_not_fit_the_repo_are_refused(tmp_path, stated_type):
    theirs = TheirRepo(tmp_path / "repo").fill(THEIR_DEFINITIONS.replace(", value_type=ValueType.INT64", stated_type))
    for change, named in (
        ({"feast.prefix": ""}, "'user_session' of its own"),
        ({"feast.entity_type": "string"}, "of type int64"),
        ({"feast.repo": tmp_path}, "no feature_store.yaml"),
    ):
        with pytest.raises(SlatewiseError, match=named):
            make_store(settings_for(tmp_path / "data", theirs.joined | change))
    assert [view.name for view in theirs.client().list_feature_views()] == ["user_session"]


@pytest.mark.broker
def test_a_worker_joins_their_topics_and_their_repo_by_settings_alone(on_mock, mock_cluster, redis_server):
    theirs = TheirRepo(on_mock.folder / "repo", online_store=on_redis(redis_server)).fill()
    mock_cluster.create_topic("player-events", 3)
    mock_cluster.create_topic("feed-requests", 5)
    watches = [watch(user, f"i{n}", n, watch_s=2.5 * n) for n, user in enumerate([*PLANS, 99] * 3)]
    candidates = [f"i{n}" for n in range(30)]
    requests = [request(user, 60, request_id=f"r{user}", item_ids=candidates) for user in PLANS]
    expected = slatewise.replay([*catalog(), *watches, *requests], NO_TRAINING)

    with SchemaRegistry() as registry:
        (on_mock.folder / "slatewise.toml").write_text(f"""
            [feast]
            repo = "repo"
            entity = "viewer"
            entity_type = "int64"
            prefix = "sw_"

            [[sources]]
            topic = "player-events"
            type = "watch"
            fields.user_id = "viewer.id"
            fields.item_id = "play.videoId"
            fields.timestamp = "sentAt"
            fields.watch_s = "play.playedMs"
            units = {{ timestamp = "ms", watch_s = "ms" }}
            filter = {{ eventName = "play" }}

            [[sources]]
            topic = "feed-requests"
            type = "request"
            format = "avro"
            registry = {{ url = "{registry.url}" }}
            fields.user_id = "viewerId"
            fields.timestamp = "at"
            fields.request_id = "requestId"
            fields.item_ids = "videoIds"
        """)

        def deliver(topic, values_by_user):
            for user, value in values_by_user:
                on_mock.producer.produce(topic, value, str(user))
            assert on_mock.producer.flush(60) == 0
            on_mock.drain(worker, topic)

        def as_player_event(message, name):
            play = {"videoId": message["item_id"], "playedMs": message["watch_s"] * 1000}
            event = {"eventName": name, "viewer": {"id": message["user_id"]}, "play": play}
            return message["user_id"], json.dumps(event | {"sentAt": message["timestamp"] * 1000})

        def as_avro(message):
            record = {"requestId": message["request_id"], "viewerId": message["user_id"], "videoIds": candidates}
            return message["user_id"], registry.frame(schema_id, record | {"at": message["timestamp"] * 1000})

        schema_id, worker = registry.register(REQUEST_SCHEMA), on_mock.start()
        on_mock.send(catalog())
        worker.wait_ready()
        deliver("player-events", [as_player_event(message, name) for message in watches for name in ("play", "hover")])
        deliver("feed-requests", map(as_avro, requests))
        assert on_mock.slates() == by_id(expected.slates)
        assert on_mock.read("dead_letters") == []
        assert (theirs.ours(), theirs.plans()) == (expected.features, PLANS)
        worker.stop()

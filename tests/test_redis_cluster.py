"""The store on a real Redis Cluster of three nodes."""

from contextlib import ExitStack, closing
from itertools import permutations

import pytest
import yaml
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

import slatewise
from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.features.store import ABSENT, Writes, new_version
from slatewise.workers.assembly import make_store
from tests.helpers import NO_TRAINING, by_id, feast_features, watch
from tests.real_stores import replay_into, settings_for, simulated
from tests.secure_servers import LEAST_RIGHTS
from tests.servers import RedisServer, free_port, wait_for

USERS = [f"user-{n}" for n in range(60)]


class Cluster:
    """Three nodes share the slots. A fourth has none, until `move` gives it some."""

    def __init__(self, folder, cleanup):
        self.nodes, buses = [], [free_port() for _ in range(4)]
        for number, bus in enumerate(buses):
            options = ("--cluster-enabled", "yes", "--cluster-port", str(bus), "--cluster-node-timeout", "30000")
            self.nodes.append(RedisServer(folder / f"node-{number}", *options))
            cleanup.callback(self.nodes[-1].kill)
            self.tell(self.nodes[-1], "SET-CONFIG-EPOCH", number + 1)
        self.url = self.nodes[1].url
        for number, node in enumerate(self.nodes[:3]):
            first, end = (n * REDIS_CLUSTER_HASH_SLOTS // 3 for n in (number, number + 1))
            self.tell(node, "ADDSLOTSRANGE", first, end - 1)
        for (node, _), (other, bus) in permutations(zip(self.nodes, buses, strict=True), 2):
            self.tell(node, "MEET", "127.0.0.1", other.port, bus)
        self.wait_until_whole()

    @staticmethod
    def tell(node, *words):
        return node.client.execute_command("CLUSTER", *words)

    def wait_until_whole(self):
        wait_for(lambda: all(b"cluster_state:ok" in self.tell(node, "INFO") for node in self.nodes))

    def move(self, slot, target, midway=lambda: None):
        port = next(owner[1] for first, last, owner in self.tell(target, "SLOTS") if first <= slot <= last)
        source = next(node for node in self.nodes if node.port == port)
        if source is target:
            return
        self.tell(target, "SETSLOT", slot, "IMPORTING", self.tell(source, "MYID"))
        self.tell(source, "SETSLOT", slot, "MIGRATING", self.tell(target, "MYID"))
        if keys := self.tell(source, "GETKEYSINSLOT", slot, 1000):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
        midway()
        for node in (target, *self.nodes):
            self.tell(node, "SETSLOT", slot, "NODE", self.tell(target, "MYID"))


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with ExitStack() as cleanup:
        yield Cluster(tmp_path_factory.mktemp("cluster"), cleanup)


@pytest.fixture
def cluster(shared_cluster):
    for node in shared_cluster.nodes:
        node.client.flushall()
    return shared_cluster


@pytest.fixture
def store(cluster, tmp_path):
    with closing(make_store(settings_for(tmp_path / "data", {"store.url": cluster.url}))) as store:
        yield store


def write_all(store, state, offset):
    stored = store.read(USERS, [b""] * len(USERS))
    assert store.write(Writes(USERS, [user.version for user in stored], [state] * len(USERS)), new_version()) == []
    store.write_offsets({"events": offset})


def states(store):
    return {user.state for user in store.read(USERS, [b""] * len(USERS))}


def slot_of(store, user):
    return key_slot(store.naming.entity_keys([user], store.naming.project.encode())[0])


def test_a_replay_on_the_cluster_equals_one_on_sqlite(cluster, tmp_path):
    messages = simulated()
    users = {message["user_id"] for message in messages if "user_id" in message}
    replay_into(tmp_path / "sqlite", messages)
    replay_into(tmp_path / "data", messages, {"store.url": cluster.url, "store.cache_users": 5})

    features = feast_features(tmp_path / "data" / "feast", users)
    assert features.keys() == users
    assert features == feast_features(tmp_path / "sqlite" / "feast", users)
    assert all(node.client.dbsize() > 5 for node in cluster.nodes[:3])


def test_a_user_with_the_least_rights_writes_and_scans_every_shard(cluster, tmp_path):
    for node in cluster.nodes:
        node.client.execute_command("ACL SETUSER", "worker", "on", ">secret", *LEAST_RIGHTS.split())
    url = cluster.url.replace("//", "//worker:secret@")
    with closing(make_store(settings_for(tmp_path, {"store.url": url}))) as store:
        write_all(store, b"one", 1)
        assert sorted(user for page in store.scan() for user in page) == sorted(USERS)


def test_a_joined_repo_may_be_on_a_cluster(cluster, tmp_path):
    online = {"type": "redis", "redis_type": "redis_cluster", "connection_string": f"127.0.0.1:{cluster.nodes[0].port}"}
    theirs = {"project": "shop", "provider": "local", "registry": "registry.db", "online_store": online}
    (tmp_path / "feature_store.yaml").write_text(yaml.safe_dump(theirs))
    replay_into(tmp_path / "data", [watch(user, "i1") for user in USERS], {"feast.repo": tmp_path})
    assert feast_features(tmp_path, USERS).keys() == set(USERS)


def test_a_database_number_is_refused(cluster, tmp_path):
    with pytest.raises(SlatewiseError, match="only number 0"):
        make_store(settings_for(tmp_path, {"store.url": cluster.url.replace("/0", "/2")}))


def test_a_shard_that_loses_its_last_writes_is_noticed(cluster, store):
    node = cluster.nodes[2]
    write_all(store, b"one", 10)
    node.client.save()
    write_all(store, b"two", 20)
    node.kill()
    with pytest.raises(RewindError):
        states(store)
    node.start()
    cluster.wait_until_whole()

    with pytest.raises(RewindError, match="lost writes"):
        states(store)
    assert store.resume(["events", "unheard of"]) == {"events": 10}
    assert states(store) == {b"one", b"two"}


def test_an_emptied_shard_leaves_no_offset_to_trust(cluster, store):
    write_all(store, b"one", 10)
    cluster.nodes[0].client.flushall()
    with pytest.raises(RewindError, match="lost writes"):
        store.write_offsets({"events": 11})
    assert store.resume(["events"]) == {}
    assert states(store) == {b"one", ABSENT.state}


def test_a_user_in_a_moving_slot_is_never_taken_for_absent(cluster, store):
    write_all(store, b"one", 10)

    def assert_waits():
        store.resume([])
        with pytest.raises(RewindError):
            states(store)

    cluster.move(slot_of(store, USERS[0]), cluster.nodes[3], assert_waits)
    with pytest.raises(RewindError):
        states(store)
    assert store.resume(["events"]) == {"events": 10}
    assert states(store) == {b"one"}


def test_offsets_survive_the_move_of_their_own_slots(cluster, store):
    write_all(store, b"one", 10)
    for offset, node in ((10, cluster.nodes[3]), (11, cluster.nodes[0]), (12, cluster.nodes[1])):
        for tag in range(4):
            cluster.move(key_slot(b"%d" % tag), node)
        assert store.resume(["events"]) == {"events": offset}
        write_all(store, b"two", offset + 1)


@pytest.mark.broker
def test_a_worker_expires_old_users_and_loses_nothing_while_slots_move(cluster, store, deployment):
    messages = simulated()
    expected, half = slatewise.replay(messages, NO_TRAINING), len(messages) // 2
    long_ago = bytes(len(new_version()))
    store.write(Writes(USERS, [b""] * len(USERS), [b"old"] * len(USERS)), long_ago)
    worker = deployment.start(settings={"store.url": cluster.url, "store.expire_after": "30 days"})
    worker.wait_until(lambda: states(store) == {ABSENT.state})
    deployment.send(messages[:half])
    deployment.drain(worker)

    def send_the_rest():
        deployment.send(messages[half:])
        worker.wait_until(lambda: worker.metric("slatewise_rewinds_total"))

    # The worker has these users in its cache, so it is their writes that meet the move.
    earlier, later = ({m.get("user_id") for m in part} for part in (messages[:half], messages[half:]))
    first, *others = sorted(earlier & later)
    cluster.move(slot_of(store, first), cluster.nodes[3], send_the_rest)
    for user in others:
        cluster.move(slot_of(store, user), cluster.nodes[3])
    deployment.drain(worker)
    worker.stop()

    assert feast_features(deployment.data_dir / "feast", expected.features) == expected.features
    assert deployment.slates() == by_id(expected.slates)
    assert "rebuilding" not in worker.log

"""Models and the feature log on an S3-compatible server, and the lease there and on disk."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import requests
from moto.server import create_backend_app
from werkzeug.serving import make_server

import slatewise
from slatewise.features import folder as folder_module
from slatewise.features.errors import RewindError
from slatewise.features.folder import Folder
from slatewise.workers.assembly import make_model_files, make_model_loader
from tests.helpers import catalog, forget, watch
from tests.real_stores import historical, replay_into, settings_for, simulated
from tests.servers import free_port


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    nowhere = str(tmp_path_factory.mktemp("aws") / "none")
    variables = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
    variables |= {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": nowhere, "SHARED_CREDENTIALS_FILE": nowhere}
    # One request at a time: moto looks for a key and writes it in two steps, where S3 does both at once.
    server = make_server("127.0.0.1", 0, create_backend_app("s3"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (variables | {"MAX_ATTEMPTS": "1"}).items():
            patch.setenv(f"AWS_{name}", value)
        yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


@pytest.fixture
def bucket(endpoint):
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    requests.put(f"{endpoint}/{name}", timeout=30).raise_for_status()
    return name


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    if request.param == "disk":
        return Folder(str(tmp_path / "files"))
    return Folder(f"s3://{request.getfixturevalue('bucket')}/files/", request.getfixturevalue("endpoint"))


def test_files_are_written_listed_read_and_removed(folder):
    assert (folder.names(), folder.read("a.json")) == ([], None)
    for name, data in (("a.json", b"old"), ("a.json", b"new"), ("b.bin", b""), ("inner/c.json", b"deep")):
        folder.write(name, data)
    assert (folder.names(".json"), folder.names(".json", "inner")) == (["a.json"], ["c.json"])
    with folder.open("a.json") as file:
        assert (file.read(), folder.read("b.bin")) == (b"new", b"")
    folder.remove("a.json")
    folder.remove("a.json")
    assert folder.read("a.json") is None


def test_the_lease_has_one_holder_at_a_time(folder, monkeypatch):
    monkeypatch.setattr(folder_module, "_RETRY_S", 0.001)

    def add_one(_):
        with folder.lease():
            folder.write("count", b"%d" % (int(folder.read("count") or 0) + 1))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add_one, range(15)))
    assert folder.read("count") == b"15"
    assert len(folder.names(".lease", "leases")) < 10


def test_a_held_lease_is_renewed_and_a_dead_holders_runs_out(folder, monkeypatch):
    monkeypatch.setattr(folder_module, "_LEASE_S", 0.8)
    monkeypatch.setattr(folder_module, "_RENEW_S", 0.05)
    give_up = threading.Event()
    with folder.lease():
        threading.Timer(1, give_up.set).start()
        with pytest.raises(InterruptedError), folder.lease(give_up):
            pass

    runs_out_s = time.time() + 0.3
    folder.write("leases/000000000002.lease", b"%f" % runs_out_s)
    with folder.lease():
        assert time.time() >= runs_out_s


def test_a_taker_that_was_held_up_does_not_win_a_number_that_was_cleared_away(folder, monkeypatch):
    folder.write("leases/000000000020.lease", b"%f" % (time.time() + 60))
    listings, names, give_up = [[]], folder.names, threading.Event()
    monkeypatch.setattr(folder, "names", lambda *where: listings.pop() if listings else names(*where))
    give_up.set()
    with pytest.raises(InterruptedError), folder.lease(give_up):
        pass


def test_storage_that_fails_is_named_and_waited_for(endpoint):
    with pytest.raises(RewindError, match=r"s3://no-such/files.*bucket does not exist"):
        Folder("s3://no-such/files", endpoint).write("a", b"")
    with pytest.raises(RewindError, match="Could not connect"):
        Folder("s3://bucket/files", f"http://127.0.0.1:{free_port()}").names()


def test_models_are_trained_from_the_log_there_and_served_from_there(endpoint, bucket, tmp_path):
    on_s3 = {"s3_endpoint": endpoint, "models.url": f"s3://{bucket}/models", "feature_log.url": f"s3://{bucket}/log"}
    training = {"training.enabled": True, "training.candidates.enabled": False, "training.min_examples": 3000}
    summary = replay_into(
        tmp_path / "trainer", simulated(users=150, days=8), on_s3 | training | {"training.interval": "1000d"}
    )
    (version,) = (trained.version for trained in summary.trainings)

    elsewhere = settings_for(tmp_path / "worker", on_s3)
    assert make_model_loader(elsewhere).intent.version == version
    (slate,) = slatewise.replay([*catalog(), watch("ann", "i1")], elsewhere, models=[version]).slates
    assert slate.model_version == version
    make_model_files(elsewhere).pin("intent", "counts")
    assert make_model_loader(elsewhere).intent is None
    assert not {"models", "feature-log"} & {path.name for path in (tmp_path / "trainer").iterdir()}


def test_feast_reads_the_log_there_through_s3fs(endpoint, bucket, tmp_path, monkeypatch):
    import ibis

    duckdb = ibis.duckdb.connect(autoinstall_known_extensions=False, autoload_known_extensions=False)
    duckdb.register_filesystem(fsspec.filesystem("s3a", endpoint_url=endpoint, use_listings_cache=False))
    monkeypatch.setattr(ibis.options, "default_backend", duckdb)
    on_s3 = {"s3_endpoint": endpoint, "feature_log.url": f"s3a://{bucket}/log"}
    replay_into(tmp_path, [*catalog(), watch("ann", "i1", 10), watch("bob", "i1", 10), watch("ann", "i2", 20)], on_s3)
    replay_into(tmp_path, [forget("bob", 30)], on_s3, "forget")

    moments = [("ann", 15), ("ann", 25), ("bob", 25)]
    assert historical(tmp_path / "feast", ["user_session_logged:watch_count"], moments) == [(1,), (2,), (None,)]

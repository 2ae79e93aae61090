"""Passwords, access rules and TLS, against a real Redis."""

import json
import traceback
from contextlib import ExitStack, closing
from urllib.parse import quote

import pytest

import slatewise
from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.features.feast_repo import PASSWORD_VARIABLE
from slatewise.workers.assembly import make_store
from tests.helpers import NO_TRAINING, catalog, feast_features, forget, watch
from tests.real_stores import replay_into, settings_for
from tests.secure_servers import LEAST_RIGHTS, PASSWORD, TELLTALE, Certificates, files_with_a_secret
from tests.servers import RedisServer, free_port

MESSAGES = [*catalog(), watch("ann", "i1"), watch("bob", "i2", 1), watch("ann", "i3", 2), forget("bob", 3)]


@pytest.fixture
def start_redis(tmp_path):
    with ExitStack() as servers:

        def start(*options):
            server = RedisServer(tmp_path / "redis", *map(str, options))
            servers.callback(server.kill)
            return server

        yield start


@pytest.fixture
def refusal(tmp_path):
    def refusal(store):
        with pytest.raises(SlatewiseError) as caught:
            replay_into(tmp_path / "refused", MESSAGES, {"store": store})
        assert TELLTALE not in "".join(traceback.format_exception(caught.value))
        return caught

    return refusal


def assert_feast_reads_a_replay(folder, store):
    replay_into(folder / "data", MESSAGES, {"store": store})
    expected = slatewise.replay(MESSAGES, NO_TRAINING).features
    assert feast_features(folder / "data" / "feast", ["ann", "bob"]) == expected
    assert files_with_a_secret(folder) == []


@pytest.mark.parametrize(
    "password", ["007", "true", "hunter2 #a: 'b' @/%41?{c}=$HOME é"], ids=["digits", "word", "symbols"]
)
@pytest.mark.parametrize("in_url", [True, False])
def test_a_password(start_redis, tmp_path, monkeypatch, password, in_url):
    url = start_redis("--requirepass", password).url
    monkeypatch.setenv(PASSWORD_VARIABLE, password)
    with_login = url.replace("//", f"//:{quote(password, safe='')}@")
    assert_feast_reads_a_replay(tmp_path, {"url": with_login} if in_url else {"url": url, "password": password})


def test_feast_takes_commas_quotes_and_backslashes_escaped(start_redis, tmp_path, monkeypatch):
    password = f"{PASSWORD}\\"
    monkeypatch.setenv(PASSWORD_VARIABLE, json.dumps(password)[1:-1].replace(",", r"\u002c"))
    assert_feast_reads_a_replay(tmp_path, {"url": start_redis("--requirepass", password).url, "password": password})


def test_a_wrong_or_missing_password_is_not_waited_out(start_redis, refusal):
    url = start_redis("--requirepass", PASSWORD).url
    for store in ({"url": url}, {"url": url, "password": f"not {PASSWORD}"}):
        caught = refusal(store)
        assert caught.match("refused the login")
        assert caught.type is SlatewiseError


@pytest.mark.parametrize("login", [":a/hunter2", ":hunter2#a", ":hunter2?a", "127.0.0.1:{port}/hunter2", ":[hunter2"])
def test_an_unescaped_password_is_refused_and_not_shown(refusal, login):
    port = free_port()
    assert refusal({"url": f"redis://{login.format(port=port)}@127.0.0.1:{port}"}).match("percent-encode")


def test_an_acl_user_with_the_least_rights_in_another_database(start_redis, tmp_path, monkeypatch, refusal):
    server = start_redis()
    server.client.execute_command("ACL SETUSER", "42", "on", ">hunter2", *LEAST_RIGHTS.split(), "+hmget")
    server.client.execute_command("ACL SETUSER", "reader", "on", ">hunter2", "~*", "+@read", "+info")
    server.client.execute_command("ACL SETUSER", "default", "resetpass", ">another")
    monkeypatch.setenv(PASSWORD_VARIABLE, "hunter2")
    store = {"url": f"redis://42@127.0.0.1:{server.port}/3", "password": "hunter2"}

    assert_feast_reads_a_replay(tmp_path, store)
    with closing(make_store(settings_for(tmp_path / "data", {"store": store}))) as opened:
        assert {user for page in opened.scan() for user in page} == {"ann", "bob"}
    assert list(server.client.info("keyspace")) == ["db3"]
    caught = refusal({"url": f"redis://reader:hunter2@127.0.0.1:{server.port}"})
    assert caught.match("access rules.*eval")
    assert caught.type is SlatewiseError


def test_mutual_tls(start_redis, tmp_path, refusal):
    (folder := tmp_path / "keys, and more").mkdir()
    files, port = Certificates(folder), free_port()
    served = ("--tls-cert-file", files.server, "--tls-key-file", files.server, "--tls-ca-cert-file", files.ca)
    plain = start_redis("--tls-port", port, *served)
    plain.client.ping()
    trusting = {"url": f"rediss://127.0.0.1:{port}", "ca_file": files.ca}
    store = trusting | {"cert_file": files.client, "key_file": files.client_key}

    assert_feast_reads_a_replay(tmp_path, store)
    assert refusal(trusting).type is RewindError
    assert refusal(store | {"ca_file": files.stranger}).match("certificate is not trusted")
    assert refusal(store | {"url": f"rediss://localhost:{port}"}).match("Hostname mismatch")
    assert refusal(store | {"key_file": folder / "gone.key"}).match("gone.key")
    assert refusal(store | {"url": plain.url}).match("rediss://")


def test_a_redis_that_evicts_is_refused(start_redis, tmp_path, refusal):
    server = start_redis("--maxmemory-policy", "allkeys-lru")
    assert refusal({"url": server.url}).match("allkeys-lru.*noeviction")

    # Users' keys have no expiry, so a volatile policy leaves them alone.
    server.client.config_set("maxmemory-policy", "volatile-lru")
    with closing(make_store(settings_for(tmp_path / "data", {"store.url": server.url}))) as store:
        server.client.config_set("maxmemory-policy", "allkeys-random")
        with pytest.raises(SlatewiseError, match="allkeys-random"):
            store.resume([])

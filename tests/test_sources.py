import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from pydantic import ValidationError

from slatewise.features.errors import DeadLetterError, RewindError, SlatewiseError
from slatewise.features.sources import SourceConfig, make_decoder, make_decoders
from tests.schema_registry import SchemaRegistry

WATCH = json.dumps({"user_id": "u", "item_id": "i", "timestamp": 1_700_000_000, "kind": "play"}).encode()
MOMENT = datetime(2024, 2, 1, 10, tzinfo=UTC)
CANDIDATE = {"type": "record", "name": "Candidate", "fields": [{"name": "id", "type": "long"}]}
REQUEST = {
    "type": "record",
    "name": "Request",
    "fields": [
        {"name": "user_id", "type": "long"},
        {"name": "timestamp", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {"name": "ranked", "type": {"type": "array", "items": "Candidate"}},
        {"name": "context", "type": ["null", "bytes"]},
    ],
}


def decoder(**keys):
    return make_decoder(SourceConfig(**{"topic": "t", "type": "watch", **keys}))


def avro_decoder(url, **credentials):
    registry = {"url": url, **credentials}
    return decoder(type="request", fields={"item_ids": "ranked.id"}, format="avro", registry=registry)


def avro_request(registry):
    registry.register(CANDIDATE)
    record = {"user_id": 7, "timestamp": MOMENT, "ranked": [{"id": 1}, {"id": 2}], "context": b"abc"}
    return registry.frame(registry.register(REQUEST, ["Candidate"]), record)


def read_words(raw):
    if raw == b"skip":
        return None
    if raw == b"loop":
        record = {}
        record["context"] = record
        return record
    user_id, item_id = raw.decode().split()
    return {"user_id": user_id, "item_id": item_id, "timestamp": MOMENT}


@pytest.fixture
def registry():
    with SchemaRegistry() as running:
        yield running


@pytest.mark.parametrize("frame", [b"", b"\0\0\0\0\x07"])
def test_json_with_or_without_a_frame(frame):
    assert decoder()(frame + WATCH).item_id == "i"


@pytest.mark.parametrize(
    ("raw", "kind"),
    [
        (b"", "json"),
        (b"\xff", "json"),
        (b"null", "invalid"),
        (b"[1]", "invalid"),
        (b"\0\0\0\0\x07\x02", "format"),
        pytest.param(b'{"a":' * 100_000, "json", id="deep"),
        pytest.param(WATCH + b" " * (1 << 20), "limit", id="large"),
    ],
)
def test_bad_payloads_are_dead_letters(raw, kind):
    with pytest.raises(DeadLetterError) as refusal:
        decoder()(raw)
    assert refusal.value.kind == kind


def test_sources_can_share_a_topic():
    decode = make_decoders(
        [
            SourceConfig(topic="t", type="forget", filter={"erase": True}),
            SourceConfig(topic="t", type="watch", filter={"kind": "play"}),
        ]
    )["t"]
    assert decode(WATCH).type == "watch"
    assert decode(b'{"erase": true, "user_id": 1, "timestamp": 1}').type == "forget"
    assert decode(b'{"kind": "pause"}') is None
    with pytest.raises(DeadLetterError, match="user_id"):
        decode(b'{"kind": "play"}')


def test_a_users_decoder_gives_records_skips_and_dead_letters():
    decode = decoder(decoder=f"{__name__}:read_words")
    assert decode(b"u i").timestamp == MOMENT
    assert decode(b"skip") is None
    for raw in (b"private", b"loop"):
        with pytest.raises(DeadLetterError, match=r"read_words failed with \w+Error$"):
            decode(raw)


@pytest.mark.parametrize("name", ["no_such_module:f", "json:nothing", "json:__name__"])
def test_a_decoder_that_cannot_be_loaded_is_named(name):
    with pytest.raises(SlatewiseError, match=name):
        decoder(decoder=name)


def test_avro_with_a_reference_fetches_each_schema_once(registry):
    raw, decode = avro_request(registry), avro_decoder(registry.url)
    request = decode(raw)
    assert (request.user_id, request.timestamp, request.item_ids) == ("7", MOMENT, ["1", "2"])
    assert request.context == "YWJj"
    assert decode(raw) == request
    assert len(registry.calls) == 2


def test_bad_avro_is_a_dead_letter(registry):
    raw, decode = avro_request(registry), avro_decoder(registry.url)
    for payload, reason in [(raw[:8], "Avro failed"), (WATCH, "frame"), (b"\0\0\0\0\x63", "id 99")]:
        with pytest.raises(DeadLetterError, match=reason):
            decode(payload)


@pytest.mark.parametrize("status", [200, 401, 404, 429, 500])
def test_a_failing_registry_rewinds_and_then_recovers(registry, status):
    raw, decode = avro_request(registry), avro_decoder(registry.url)
    registry.failure = status
    with pytest.raises(RewindError, match=str(status)):
        decode(raw)
    registry.failure = None
    assert decode(raw).user_id == "7"


@pytest.mark.parametrize(
    ("credentials", "header"),
    [({"username": "a", "password": "hush"}, "Basic YTpodXNo"), ({"token": "hush"}, "Bearer hush")],
)
def test_credentials_are_sent_and_never_shown(credentials, header):
    with SchemaRegistry(header) as registry:
        raw = avro_request(registry)
        assert avro_decoder(registry.url, **credentials)(raw).user_id == "7"
    with pytest.raises(RewindError, match="ConnectionError") as failure:
        avro_decoder(registry.url, **credentials)(raw)
    source = SourceConfig(topic="t", format="avro", registry={"url": registry.url, **credentials})
    assert "hush" not in f"{failure.value} {source!r} {source.model_dump_json()}"


@pytest.mark.parametrize(
    "keys",
    [
        {"format": "avro"},
        {"decoder": "no_colon"},
        {"format": "avro", "registry": {"url": "http://a:hush@127.0.0.1"}},
        {"format": "avro", "registry": {"url": "http://127.0.0.1", "password": "hush"}},
    ],
)
def test_mistaken_settings_are_refused_without_their_secrets(keys):
    with pytest.raises(ValidationError) as refusal:
        SourceConfig(topic="t", **keys)
    assert "hush" not in str(refusal.value)


def test_importing_sources_loads_no_heavy_library():
    code = "import sys, slatewise.features.sources; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"numpy", "pyarrow", "fastavro", "requests"} & set(loaded.stdout.split())

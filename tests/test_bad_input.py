"""Bad records get a dead letter that names the cause, and never disturb their neighbours."""

import gzip
import json
import random
import resource
import subprocess

import pytest

from slatewise import Slate, replay
from tests.deployment import SLATEWISE, variables
from tests.helpers import NO_TRAINING, T0, catalog, forget, item, request, watch
from tests.pipelines import InMemory, encode

MIB = 1 << 20
LIMITS = {
    "message": (watch("u", "i", padding="x" * MIB), "1 MiB"),
    "candidates": (request("u", item_ids=list(range(10_001))), "item_ids: List should have at most 10000"),
    "slate": (request("u", size=501), "size: Input should be less than or equal to 500"),
    "id": (watch("u" * 257, "i"), "user_id: String should have at most 256 characters"),
    "integer id": (watch("u", 10**300), "item_id: must be a string or an integer, of at most 256"),
    "topics": (item("i", topics=list(range(257))), "topics: List should have at most 256"),
    "time": (watch("u", "i") | {"timestamp": "2099-01-01"}, "more than a day ahead"),
    "nesting": (b'{"type":"watch","x":' + b"[" * 500_000, "recursion limit"),
}
FAULTS = {
    "garbage": (b"\xff\xfe not json", "Invalid JSON"),
    "cut short": (b'{"type": "watch", "user', "Invalid JSON"),
    "no object": (b"[1, 2]", "should be an object"),
    "no type": ({"user_id": "u"}, "type: is required"),
    "other type": ({"type": "click"}, "type: must be item, watch, request or forget"),
    "no user": (watch(None, "i"), "user_id"),
    "empty user": (watch("", "i"), "user_id"),
    "float id": (watch(1.5, "i"), "user_id: must be a string or an integer"),
    "boolean id": (watch("u", True), "item_id: must be a string or an integer"),
    "no time": ({"type": "forget", "user_id": "u"}, "timestamp: is required"),
    "bad time": (watch("u", "i") | {"timestamp": "yesterday"}, "timestamp"),
    "negative time watched": (watch("u", "i", watch_s=-1), "watch_s"),
    "NaN score": (request("u", item_ids=["a", "b"], scores=[1, float("nan")]), "scores[1]: Input should be a finite"),
    "infinite score": (request("u", item_ids=["a"], scores=[float("inf")]), "scores[0]"),
    "unequal lists": (request("u", item_ids=["a", "b"], scores=[1]), "scores has 1 entries but item_ids has 2"),
    "scores alone": (request("u", scores=[1]), "scores has 1 entries but item_ids has 0"),
    "Avro": (b"\0\0\0\0\x07\x02u\x02i", "Avro or Protobuf"),
    "newer format": (watch("u", "i", slatewise_format=2), "slatewise_format"),
}


@pytest.mark.parametrize(("bad", "reason"), (LIMITS | FAULTS).values(), ids=LIMITS | FAULTS)
def test_good_bad_good(bad, reason):
    result = replay(encode([watch("u", "a", 0), bad, watch("u", "b", 1)]), NO_TRAINING)
    (letter,) = result.dead_letters
    assert letter.line == 2
    assert reason in letter.reason
    assert result.features["u"]["user_diversity"]["lifetime_watches"] == 2


def test_input_at_each_limit_is_taken():
    ids = [str(n) for n in range(10_000)]
    events = [
        item("i" * 256, topics=ids[:256]),
        watch("u" * 256, "i" * 256),
        request("u", item_ids=ids, size=500, explain=True),
    ]
    result = replay(events, NO_TRAINING)
    assert (result.dead_letters, len(result.slates[-1].item_ids)) == ([], 500)


@pytest.mark.parametrize(
    "fault",
    [{"scores": [1]}, {"size": 501}, {"timestamp": "never"}, {"timestamp": "2099-01-01"}, {"padding": "x" * 2 * MIB}],
    ids=lambda fault: next(iter(fault)),
)
def test_an_invalid_request_that_can_be_identified_gets_an_empty_slate(fault):
    result = replay([*catalog(), watch("u", "i1"), request("u", request_id="r", context=[1]) | fault], NO_TRAINING)
    slate = result.slates[-1]
    assert (slate.slate_id, slate.item_ids, slate.context, slate.sequence) == ("r", [], [1], 1)
    assert slate.error == result.dead_letters[0].reason


def test_a_request_with_no_user_gets_only_a_dead_letter():
    result = replay([request(None, request_id="r")], NO_TRAINING)
    assert (len(result.slates), len(result.dead_letters)) == (0, 1)


def test_a_slate_too_large_to_send_becomes_an_error():
    result = replay([*catalog(), request("u", context="x" * (MIB - 200))], NO_TRAINING)
    assert "its slate would have" in result.slates[0].error == result.dead_letters[0].reason


def test_json_in_a_schema_registry_frame_is_read():
    assert list(replay([b"\0\0\0\0\x07" + json.dumps(watch("u", "i")).encode()], NO_TRAINING).features) == ["u"]


ODD_VALUES = [
    *(
        None,
        True,
        False,
        0,
        -1,
        1,
        0.5,
        -0.0,
        1e308,
        -1e308,
        5e-324,
        2**63,
        -(2**63),
        10**40,
        T0,
        T0 * 1000,
        float("nan"),
    ),
    *(
        "",
        " ",
        "0",
        "i1",
        "\0",
        "\ud800",
        "é" * 256,
        "x" * 257,
        "0001-01-01T00:00:00+23:00",
        "9999-12-31T23:59:59",
        "1969-12-31",
    ),
    *(
        [],
        {},
        [None],
        [[]],
        ["i1", "i1"],
        [1e308, -1e308],
        {"i1": 1},
        {"": 500},
        {"language": [[], {}, None, 1.5]},
        list(range(300)),
    ),
]


def generated_messages(count, rng):
    for _ in range(count):
        user, at, some = (f"u{rng.randrange(30)}", rng.randrange(10**5), [f"i{rng.randrange(60)}" for _ in range(2)])
        message = rng.choice(
            [
                item(some[0], "c", ["t1", "t2"], 30, attributes={"language": "en"}, deleted=False, title="t"),
                watch(
                    user,
                    some[0],
                    at,
                    watch_s=9,
                    event_id=at,
                    playback_id=at % 5,
                    slate_id="s",
                    consumed=None,
                    utc_offset_minutes=0,
                ),
                request(
                    user,
                    at,
                    item_ids=some,
                    scores=[1, 2],
                    size=3,
                    exclude=[],
                    explain=True,
                    context=1,
                    pins={},
                    request_id="r",
                ),
                request(user, at, explain=True, size=4),
                forget(user, at // 100),
            ]
        )
        for name in rng.sample(list(message), rng.randrange(3)):
            message[name] = rng.choice(ODD_VALUES)
        raw = bytearray(json.dumps(message).encode())
        for _ in range(rng.choice([0, 0, 0, 1, 4])):
            at = rng.randrange(len(raw))
            raw[at : at + rng.randrange(3)] = rng.choice([rng.randbytes(1), b'"', b"\\", b"{", b"[", b",", b"9", b"\0"])
        yield bytes(raw)


def test_100_000_generated_and_mutated_messages_are_each_applied_or_refused():
    run = InMemory({"intents.custom": ["language"], "slates.max_per_creator": 2})
    lines = list(generated_messages(100_000, random.Random(5)))
    run.feed([*catalog(), *lines], batch=5000)
    refused = {letter.offset for letter in run.dead_letters}
    applied = {offset for result in run.results for offset in result.batch.events["offset"].tolist()}
    for offset in set(range(40, 100_040)) - refused - applied:
        assert json.loads(lines[offset - 40])["type"] == "item"
    assert 20_000 < len(refused) < 80_000
    assert all(letter.reason for letter in run.dead_letters)
    for slate in map(Slate.model_validate, run.slates):
        assert len(set(slate.item_ids)) == len(slate.item_ids)
        assert all(0 <= p <= 1 for priors in slate.priors.values() for p in priors.values())
    assert len(run.store.features()) > 20


def replay_under_memory_cap(recording, *parts):
    """A gzip file may be many members end to end, which makes a bomb quick to build."""
    recording.write_bytes(b"".join(parts))
    return subprocess.run(
        [SLATEWISE, "replay", recording, "--data-dir", recording.parent / "data"],
        env=variables({}),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
    )


def test_limits_and_a_compression_bomb_are_refused_under_a_memory_cap(tmp_path):
    start = gzip.compress(b"\n".join(encode([watch("u", "a"), *(bad for bad, _ in LIMITS.values()), b""])))
    filler, end = gzip.compress(b"a" * 64 * MIB), gzip.compress(b"\n" + encode([watch("u", "b", 1)])[0])
    bombed = replay_under_memory_cap(tmp_path / "bomb.jsonl.gz", start, filler * 1000, end)
    assert (bombed.returncode, bombed.stderr.count("line 10 runs past 128 MiB")) == (1, 1)

    done = replay_under_memory_cap(tmp_path / "long.jsonl.gz", start, filler, end)
    assert done.returncode == 0, done.stderr
    assert "2 consumed" in done.stdout
    letters = (tmp_path / "data" / "dead-letters.jsonl").read_text().splitlines()
    assert [json.loads(letter)["line"] for letter in letters] == list(range(2, len(LIMITS) + 3))

"""One suite for both online stores, read back through stock Feast."""

import time
from datetime import timedelta

import numpy as np
import pytest

from slatewise.features.errors import SlatewiseError
from slatewise.features.state import HEADER
from slatewise.features.store import ABSENT, Writes, new_version
from slatewise.settings import make_settings
from slatewise.workers.assembly import make_store
from tests.helpers import catalog, feast_features, forget, item, request, watch
from tests.pipelines import InMemory


@pytest.fixture(params=["sqlite", "redis"])
def settings(request, tmp_path):
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    return make_settings({"data_dir": tmp_path / "data", "store.url": url})


def test_stock_feast_reads_every_value_that_was_written(settings):
    odd = "é\0'\" 💥" * 40
    events = [
        *catalog(),
        item(odd, odd, [odd, *map(str, range(9))]),
        *(watch("heavy", f"i{n % 40}", n * 700, watch_s=n) for n in range(300)),
        watch(odd, odd),
        watch("only skips", "i1", watch_s=0),
        watch("before 1970", "i1") | {"timestamp": "1960-01-01T00:00:00Z"},
        *(watch("falling", f"i{n}", -(n // 2)) for n in range(6)),
        watch("forgotten", "i1"),
        forget("forgotten", 1),
        request("stranger"),
    ]
    InMemory(settings, make_store(settings)).feed(events, batch=3)
    expected = InMemory().feed(events).store.features()
    assert feast_features(settings.data_dir / "feast", [*expected, "forgotten", "stranger"]) == expected
    assert expected["falling"]["user_diversity"]["lifetime_watches"] == 6
    assert expected["only skips"]["user_intents"]["top_topics"] == []


def test_compare_and_set(settings):
    store, first, second = make_store(settings), new_version(), new_version()
    assert store.write(Writes(["a", "b"], [b"", b""], [b"one", b"two" * 9000]), first) == []
    assert store.write(Writes(["a", "b", "c"], [b"", first, first], [b"lost", b"new", b"lost"]), second) == ["a", "c"]
    assert store.read(["a", "b", "c"], [b"", first, first]) == [(first, b"one"), (second, b"new"), ABSENT]
    assert store.read(["a"], [first]) == [None]
    store.write_offsets({"topic:0": 2**60})
    assert make_store(settings).resume(["topic:0", "topic:1"]) == {"topic:0": 2**60}


def test_two_workers_that_hold_one_user_both_count(settings):
    one, other = (InMemory(settings, make_store(settings), source) for source in ("one", "other"))
    one.feed([watch("u", "a", 1), watch("u", "b", 2)], checkpoint=False)
    other.feed([watch("u", "c", 3), watch("u", "a", 1)])
    one.checkpoint()
    assert one.pipeline.conflicts == 1
    assert other.feed([watch("u", "d", 4)]).feed([request("u", 5)]).slates[-1]["sequence"] == 4


def test_expiry_removes_only_users_who_were_not_written_for_that_long(settings, monkeypatch):
    run = InMemory(settings, make_store(settings))
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time(): now - 7200)  # noqa: B008
        run.feed([watch(user, "i") for user in range(1500)])
    run.feed([watch(7, "j")])
    assert sum(len(run.store.expire(page, timedelta(hours=1))) for page in run.store.scan()) == 1499
    assert list(feast_features(settings.data_dir / "feast", map(str, range(20)))) == ["7"]
    assert [user for page in run.store.scan() for user in page] == ["7"]


@pytest.mark.parametrize(("damage", "message"), [(lambda s: s[:-8], "damaged"), (lambda s: b"\2" + s[1:], "upgrade")])
def test_a_state_that_cannot_be_read_stops_the_work(damage, message):
    run = InMemory().feed([watch("u", "i")])
    run.store.users["u"] = run.store.users["u"]._replace(state=damage(run.store.users["u"].state))
    with pytest.raises(SlatewiseError, match=message):
        InMemory(store=run.store, source="other").feed([watch("u", "j")])


def test_state_is_bounded_and_survives_smaller_settings():
    run = InMemory({"slates.on_watch": False}).feed([watch("u", n, n, playback_id=n) for n in range(3000)])
    assert len(run.store.users["u"].state) < 7000
    smaller = InMemory({"state.history": 5, "state.recent_events": 4}, run.store, "other")
    smaller.feed([request("u", 3000, item_ids=[2994, 2995, 2999]), watch("u", "x", 3000)])
    assert smaller.slates[0]["item_ids"] == ["2994"]
    assert np.frombuffer(run.store.users["u"].state, HEADER, 1)[["history", "lifetime_watches"]].item() == (5, 3001)

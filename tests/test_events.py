"""What events do to a user's features."""

import math

import pytest

from slatewise import replay
from tests.helpers import NO_TRAINING, T0, catalog, forget, item, request, watch

HALF_HOUR = 1800


def features(*events, items=None, user="u", **settings):
    views = replay([*(catalog() if items is None else items), *events], NO_TRAINING | settings).features[user]
    return {name: value for view in views.values() for name, value in view.items()}


def test_every_feature_of_a_small_history():
    items = [item("a", "ann", ["jazz", "live"], 100), item("b", "ann", ["jazz"], 10), item("c", "bob", ["rock"], 50)]
    found = features(
        watch("u", "c", 0, watch_s=50),
        watch("u", "a", 5000, watch_s=25),
        watch("u", "c", 5030, watch_s=2),
        watch("u", "b", 5060, watch_s=40),
        items=items,
    )
    assert (found.pop("top_topics"), found.pop("top_creators")) == (["jazz", "rock", "live"], ["ann", "bob"])
    assert sum(found.pop("top_creator_probabilities")) + found.pop("exploration") == pytest.approx(1)
    assert sum(found.pop("top_topic_probabilities")) == pytest.approx(1)
    assert sum(found.pop(f"{length}_visit") for length in ("short", "medium", "long")) == pytest.approx(1)
    assert found == pytest.approx(
        {
            "watch_count": 2,
            "skip_count": 1,
            "watch_seconds": 67,
            "distinct_topics": 2,
            "distinct_creators": 1,
            "completion_ratio": (0.25 + 0.04 + 1) / 3,
            "duration_s": 60,
            "gap_before_s": 5000,
            "last_event_ms": (T0 + 5060) * 1000,
            "score": 1.0,
            "lifetime_watches": 3,
            "sample_size": 3,
            "percentile": None,
            "topic_entropy": -sum(p * math.log(p) for p in (1.5 / 3, 0.5 / 3, 1 / 3)),
            "repeat_creator_ratio": 1 / 3,
            "model_version": "counts",
        }
    )


@pytest.mark.parametrize(
    ("duration", "fields", "consumed"),
    [
        (100, {}, 1),
        (100, {"watch_s": 7}, 1),
        (100, {"watch_s": 6.99}, 0),
        (5.123, {"watch_s": 5.123}, 1),
        (5, {"watch_s": 4.9}, 0),
        (0, {"watch_s": 0}, 0),
        (-3, {"watch_s": 6}, 0),
        (None, {"watch_s": 6}, 0),
        (100, {"watch_s": 1, "consumed": True}, 1),
        (100, {"watch_s": 99, "consumed": False}, 0),
        (100, {"watch_s": None, "consumed": None}, 1),
    ],
)
def test_what_counts_as_consumed(duration, fields, consumed):
    found = features(watch("u", "x", **fields), items=[item("x", duration=duration)])
    assert (found["lifetime_watches"], found["skip_count"]) == (consumed, 1 - consumed)


def test_the_consumed_rule_is_a_setting():
    assert features(watch("u", "i4", watch_s=20), **{"state.consumed_s": 30})["lifetime_watches"] == 0


@pytest.mark.parametrize(
    ("second", "count"),
    [
        (watch("u", "i1", 0), 1),
        (watch("u", "i1", 1), 2),
        (watch("u", "i2", 0), 2),
        (watch("u", "i1") | {"timestamp": T0 * 1000}, 1),
        (watch("u", "i1") | {"timestamp": "2023-11-14T23:13:20+01:00"}, 1),
        (watch("u", "i1") | {"timestamp": "2023-11-14 22:13:20"}, 1),
    ],
)
def test_a_rewatch_counts_twice_and_a_redelivery_once(second, count):
    assert features(watch("u", "i1", 0), watch("u", "i3", 0, watch_s=1), second)["lifetime_watches"] == count


def test_event_ids_decide_where_they_are_given():
    assert features(watch("u", "i1", 0, event_id=7), watch("u", "i2", 9, event_id="7"))["lifetime_watches"] == 1
    assert features(watch("u", "i1", event_id="a"), watch("u", "i1", event_id="b"))["lifetime_watches"] == 2
    assert features(*[watch("u", "i1", watch_s=1, event_id="a")] * 2)["skip_count"] == 1


def test_an_integer_id_is_its_digits():
    found = features(watch(7, 12, 0), watch("7", "12", 5), items=[item(12, 3, [4])], user="7")
    assert (found["lifetime_watches"], found["top_topics"], found["top_creators"]) == (2, ["4"], ["3"])


@pytest.mark.parametrize("order", [(2, 5, 30, 60), (60, 30, 2, 5), (5, 60, 60, 2)])
@pytest.mark.parametrize("step", [0, 10])
def test_heartbeats_are_one_watch_with_the_largest_time(order, step):
    beats = [watch("u", "x", n * step, watch_s=seconds, playback_id="p") for n, seconds in enumerate(order)]
    result = replay([item("x", duration=120), item("y"), *beats], NO_TRAINING)
    session = result.features["u"]["user_session"]
    assert (session["watch_count"], session["skip_count"], session["watch_seconds"]) == (1, 0, 60)
    assert session["completion_ratio"] == pytest.approx(0.5)
    assert len(result.slates) == 1


def test_a_heartbeat_of_a_long_closed_playback_does_not_count_again():
    others = [watch("u", "i2", n, playback_id=f"other-{n}") for n in range(50)]
    beat = watch("u", "i1", playback_id="p")
    assert features(beat, *others, beat | {"watch_s": 99})["lifetime_watches"] == 51


@pytest.mark.parametrize(("gap", "count"), [(HALF_HOUR, 2), (HALF_HOUR + 0.001, 1)])
def test_a_session_ends_after_more_than_the_gap(gap, count):
    assert features(watch("u", "i1", 0), watch("u", "i2", gap))["watch_count"] == count


def test_a_skip_keeps_a_session_open():
    events = watch("u", "i1", 0), watch("u", "i2", 1700, watch_s=1), watch("u", "i3", 3400)
    assert features(*events)["watch_count"] == 2


def test_a_late_watch_joins_the_history_and_never_moves_the_session_back():
    found = features(watch("u", "i1", 10_000), watch("u", "i2", 10_100), watch("u", "i3", 0), watch("u", "i4", 10_050))
    assert (found["watch_count"], found["lifetime_watches"], found["sample_size"]) == (3, 4, 4)
    assert (found["last_event_ms"], found["duration_s"]) == ((T0 + 10_100) * 1000, 100)


def test_the_score_is_over_the_last_200_consumed_watches():
    items = [item(n, topics=[f"old-{n}" if n < 100 else f"new-{n % 10}"]) for n in range(300)]
    found = features(*(watch("u", n, n) for n in range(300)), watch("u", 0, -5), items=items)
    assert (found["score"], found["sample_size"], found["lifetime_watches"]) == (10 / 200, 200, 301)


def test_a_watch_of_an_unknown_item_or_slate_is_counted():
    found = features(watch("u", "nobody knows", slate_id="nor this"), watch("u", "i1", 1))
    assert (found["lifetime_watches"], found["score"]) == (2, 0.5)


def test_an_item_that_arrives_after_its_watch_counts_from_the_next_event():
    assert features(watch("u", "x"), item("x", topics=["late"]), watch("u", "y", 1), items=[])["top_topics"] == ["late"]


def test_deleting_an_item_keeps_it_in_histories():
    events = watch("u", "i1"), {"type": "item", "item_id": "i1", "deleted": True}, watch("u", "i2", 1)
    assert features(*events)["distinct_topics"] == 2


def test_a_user_with_only_a_skip_has_empty_lists():
    found = features(watch("u", "i1", watch_s=0))
    assert (found["score"], found["top_topics"], found["top_creator_probabilities"]) == (0, [], [])


def test_a_request_changes_nothing():
    events = [*catalog(), watch("u", "i1")]
    assert (
        replay([*events, request("u", 9999), request("v")], NO_TRAINING).features
        == replay(events, NO_TRAINING).features
    )


def test_forget_erases_a_user_and_older_watches_do_not_bring_them_back():
    before = [*catalog(), watch("u", "i1", 0), watch("v", "i1", 0), forget("u", 10)]
    result = replay([*before, watch("u", "i1", 0), watch("u", "i2", 10), request("u", 11)], NO_TRAINING)
    assert list(result.features) == ["v"]
    assert (result.slates[-1].sequence, result.slates[-1].priors["topic"]) == (0, {})
    assert features(*before, watch("u", "i2", 11), forget("u", 10))["top_topics"] == ["t2"]


def test_an_event_far_ahead_is_a_dead_letter_and_does_not_freeze_the_user():
    result = replay([watch("u", "a") | {"timestamp": "2099-01-01T00:00:00Z"}, watch("u", "b")], NO_TRAINING)
    assert "more than a day ahead" in result.dead_letters[0].reason
    assert result.features["u"]["user_session"]["last_event_ms"] == T0 * 1000

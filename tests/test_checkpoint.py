"""Each event affects features exactly once, and each slate is delivered at least once."""

import random
from collections import Counter

import pytest

from slatewise.workers.assembly import make_memory_store
from slatewise.workers.batches import Chunk
from slatewise.workers.positions import Bounds, Start, choose_start
from tests.crash_simulation import STEPS, Rules, World, deal, make_events
from tests.helpers import catalog, request, watch
from tests.pipelines import NOW_MS, InMemory, encode

#: So few that only the offsets can tell a redelivery.
SHORT_MEMORY = {"state.recent_events": 2}


def check_schedule(seed, template, keyed=True, rules=None):
    """Returns the steps at which a worker crashed."""
    rng = random.Random(seed)
    events = make_events(rng)
    if not keyed:
        # Order is lost between partitions, so only distinct watches have one right outcome.
        events = [
            event for at, event in enumerate(events) if b"watch" in encode([event])[0] and event not in events[:at]
        ]
    clean = InMemory(SHORT_MEMORY).feed([*catalog(), *events])
    topic = deal(events, rng, keyed)
    world = World(template.engine, make_memory_store(template.settings), rng, topic, rules or Rules()).run()

    def identities(slates):
        return {(slate["user_id"], slate["slate_id"]) for slate in slates}

    def counts(store):
        return {user: views["user_diversity"]["lifetime_watches"] for user, views in store.features().items()}

    assert counts(world.store) == counts(clean.store)
    assert identities(world.slates()) == identities(clean.slates)
    assert {row for kind, row in world.delivered if kind == "log"} == set(clean.logs[0]["row_id"].to_pylist())
    assert sum(kind == "dead letter" for kind, _ in world.delivered) == len(clean.dead_letters)
    if keyed:
        assert world.store.features() == clean.store.features()
        assert all(slate in clean.slates for slate in world.slates())
    return world.crashes


@pytest.fixture(scope="module")
def template():
    return InMemory(SHORT_MEMORY).feed(catalog())


@pytest.mark.parametrize(("keyed", "schedules"), [(True, 1000), (False, 200)])
def test_any_schedule_of_crashes_ends_like_a_clean_replay(template, keyed, schedules):
    crashes = sum((check_schedule(seed, template, keyed) for seed in range(schedules)), Counter())
    assert min(crashes[step] for step in STEPS) >= 10


@pytest.mark.parametrize("rule", ["deliver_first", "compare", "notice_rollbacks", "trust_the_store"])
def test_the_simulation_fails_without_each_rule(template, rule):
    def check_many():
        for seed in range(300):
            check_schedule(seed, template, keyed=rule != "compare", rules=Rules(**{rule: False}))

    with pytest.raises(AssertionError):
        check_many()


@pytest.mark.parametrize(
    ("bounds", "stored", "start"),
    [
        (Bounds(0, 90, 50), 50, Start(50, 50, 0)),
        (Bounds(0, 90, 50), 70, Start(50, 50, 0)),  # the commit failed
        (Bounds(0, 90, 50), 30, Start(30, 50, 0)),  # the store lost writes
        (Bounds(10, 90, 50), None, Start(10, 50, 0)),  # the store was emptied
        (Bounds(60, 90, 50), 50, Start(60, 50, 10)),  # retention overtook us
        (Bounds(0, 20, 50), 50, Start(0, 0, 0)),  # the topic was recreated
        (Bounds(5, 90, None), None, Start(5, 0, 0)),
        (Bounds(5, 90, None, 80), None, Start(80, 80, 0)),  # kafka.start_from
        (Bounds(5, 90, 40, 80), 40, Start(40, 40, 0)),  # which applies only without an offset
        (Bounds(5, 90, None, 80), 40, Start(40, 40, 0)),  # Kafka forgot the group, and the store did not
    ],
)
def test_where_reading_starts(bounds, stored, start):
    assert choose_start(bounds, stored) == start


def test_a_recreated_topic_is_told_from_a_redelivery_by_its_stamps():
    run = InMemory(SHORT_MEMORY)

    def outcomes(item_id, stamp):
        chunk = Chunk("topic", encode([watch("u", item_id), request("u")])[::-1], [0, 1], [stamp, stamp])
        return [len(output.result.slates) for output in run.pipeline.process([chunk], NOW_MS)]

    assert (outcomes("a", stamp=100), outcomes("a", stamp=100), outcomes("b", stamp=200)) == ([2], [0], [2])


def test_the_cache_stays_bounded_and_a_changed_user_is_never_evicted():
    run = InMemory({"store.cache_users": 100, "slates.on_watch": False})
    run.feed([watch(user, "i") for user in range(300)], checkpoint=False)
    assert run.pipeline.is_full
    run.checkpoint()
    assert (run.pipeline.is_full, len(run.pipeline.recent_users(10**6)), len(run.store.users)) == (False, 100, 300)
    assert run.feed([watch(0, "j")]).store.features()["0"]["user_diversity"]["lifetime_watches"] == 2

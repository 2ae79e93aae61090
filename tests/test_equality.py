"""The same events give the same features and slates, however they are cut up."""

import random

import pytest

from slatewise.simulator import Simulator
from tests.helpers import forget, item, request
from tests.pipelines import InMemory


@pytest.fixture(scope="module")
def messy_messages():
    """The simulator's, with duplicates, late events, heartbeats, forgets and changes to items mixed in."""
    rng, simulator = random.Random(3), Simulator(seed=0, users=25)
    messages = []
    for event in simulator.run(days=4):
        messages.append(event)
        user, chance = event["user_id"], rng.random()
        if chance < 0.05:
            messages.append(rng.choice(messages))
        elif chance < 0.1 and event["type"] == "watch":
            messages += [event | {"playback_id": len(messages), "watch_s": seconds} for seconds in (1, 30, 9)]
        elif chance < 0.15:
            messages.append(request(user) | {"timestamp": event["timestamp"], "explain": True, "exclude": ["v1"]})
        elif chance < 0.18:
            messages.append(item(f"v{rng.randrange(1300)}", "new", ["jazz", "news"], 42, deleted=chance < 0.16))
        elif chance < 0.185:
            messages.append(forget(user) | {"timestamp": event["timestamp"]})
    return simulator.items, messages


@pytest.fixture(params=["counts", "models"])
def settings(request):
    return {} if request.param == "counts" else {"models.url": str(request.getfixturevalue("trained") / "models")}


@pytest.mark.parametrize("batch", [1, 7, 300])
def test_batch_size_changes_nothing(messy_messages, settings, batch):
    items, events = messy_messages
    whole = InMemory(settings).feed(items + events)
    cut = InMemory(settings | {"store.cache_users": 3}).feed(items).feed(events, batch)
    assert len(whole.slates) > 500
    assert {slate["source"] for slate in whole.slates} == {"request", "model" if settings else "catalog"}
    assert cut.slates == whole.slates
    assert cut.store.features() == whole.store.features()


def test_the_order_in_which_items_arrived_changes_nothing(messy_messages, settings):
    items, events = messy_messages
    shuffled = random.Random(1).sample(items, len(items))
    outdated = [entry | {"topics": ["stale"], "duration_s": 1, "creator_id": "gone"} for entry in shuffled[:400]]
    one, other = (
        InMemory(settings).feed(items + events),
        InMemory(settings).feed(outdated + shuffled, 37).feed(events),
    )
    assert other.slates == one.slates
    assert other.store.features() == one.store.features()

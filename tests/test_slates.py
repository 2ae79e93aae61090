"""What is on a slate."""

import json
import tracemalloc
from collections import Counter
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slatewise import replay
from slatewise.schema import message_schema
from tests.helpers import NO_TRAINING, T0, catalog, item, request, watch
from tests.pipelines import InMemory

IDS = [f"i{n}" for n in range(40)]


def last_slate(*events, items=None, **settings):
    settings = NO_TRAINING | {f"slates.{name}": value for name, value in settings.items()}
    return replay([*(catalog() if items is None else items), *events], settings).slates[-1]


def test_the_first_watch_gets_a_full_slate_from_the_catalogue():
    slate = last_slate(watch("u", "i1"))
    assert (slate.trigger, slate.source, slate.model_version, slate.sequence) == ("watch", "catalog", "counts", 1)
    assert len(set(slate.item_ids) - {"i1"}) == 10
    assert slate.timestamp.timestamp() == T0


def test_built_in_slates_lean_to_the_users_topics_and_creators_and_hold_others():
    items = [item(n, f"c{n % 200}", [f"t{n % 20}"]) for n in range(2000)]
    page = [int(n) for n in last_slate(*(watch("u", 20 * n + 3, n) for n in range(30)), items=items).item_ids]
    assert page[0] % 20 == 3
    assert 3 <= sum(n % 20 == 3 for n in page) <= 8


def test_a_small_or_empty_catalogue_gives_what_it_has():
    assert sorted(last_slate(watch("u", "i1"), items=catalog(4)).item_ids) == ["i0", "i2", "i3"]
    assert last_slate(request("u"), items=[]).item_ids == []
    assert len(last_slate(request("u", size=500), items=catalog(700)).item_ids) == 500


def test_only_consumed_watches_get_slates_and_only_if_asked():
    events = [*catalog(), watch("u", "i1"), watch("u", "i1"), watch("u", "i2", 1, watch_s=1), request("u", 2)]
    assert [slate.trigger for slate in replay(events, NO_TRAINING).slates] == ["watch", "request"]
    assert [slate.trigger for slate in replay(events, NO_TRAINING | {"slates.on_watch": False}).slates] == ["request"]


def test_an_item_just_watched_is_not_on_the_next_slate():
    events = watch("u", "i0"), watch("u", "ghost"), request("u", item_ids=["ghost", "i0", "i1"])
    assert last_slate(*events).item_ids == ["i1"]
    assert last_slate(*events, exclude_watched=False, gamma=0).item_ids == ["ghost", "i0", "i1"]


def test_excluding_some_then_all_candidates():
    assert last_slate(request("u", item_ids=IDS[:3], exclude=["i1"]), gamma=0).item_ids == ["i0", "i2"]
    assert last_slate(request("u", item_ids=IDS[:3], exclude=IDS)).item_ids == []
    assert sorted(last_slate(request("u", exclude=IDS[2:])).item_ids) == ["i0", "i1"]
    empty = last_slate(request("u", item_ids=[]))
    assert (empty.item_ids, empty.source, empty.error) == ([], "request", None)


def test_no_duplicate_or_deleted_item_is_shown():
    deletions = [{"type": "item", "item_id": name, "deleted": True} for name in ("i1", "never seen")]
    asked = request("u", item_ids=["i1", "x", "x", "i2", "never seen", "i2"])
    assert last_slate(*deletions, asked, gamma=0).item_ids == ["x", "i2"]
    assert "i1" not in last_slate(*deletions, request("u", size=40)).item_ids
    assert "i1" in last_slate(*deletions, item("i1"), request("u", size=40)).item_ids


@given(st.lists(st.text(min_size=1, max_size=6), min_size=1, max_size=8, unique=True))
def test_any_text_is_an_id(ids):
    run = InMemory({"slates.gamma": 0})
    run.feed([item(ids[0], ids[0], ids), watch(ids[0], ids[0]), request(ids[0], item_ids=ids)])
    assert run.slates[-1]["item_ids"] == ids[1:]
    assert set(run.slates[-1]["priors"]["topic"]) <= set(ids)


def test_gamma_zero_orders_by_score():
    asked = request("u", item_ids=["i0", "i4", "i8", "i1"], scores=[0.2, 0.9, 0.5, -1])
    assert last_slate(watch("u", "i5"), asked, gamma=0).item_ids == ["i4", "i8", "i0", "i1"]


def test_candidates_with_no_metadata_keep_their_order():
    assert last_slate(watch("u", "i1"), request("u", item_ids=list("abcde"))).item_ids == list("abcde")


@pytest.mark.parametrize("score", [0, 0.05, -3])
def test_equal_scores_give_a_mixed_page_that_says_what_it_was_built_from(score):
    by_topic = sorted(IDS, key=lambda name: int(name[1:]) % 4)
    slate = last_slate(request("u", item_ids=by_topic, scores=[score] * 40))
    assert (slate.source, slate.model_version) == ("request", "counts")
    assert len({int(name[1:]) % 4 for name in slate.item_ids}) == 4


def test_a_custom_family_spreads_the_page_over_an_attribute():
    items = [item(n, attributes={"language": "en" if n < 20 else ["fr", 7], "other": {}}) for n in range(30)]
    events = [*items, watch("u", 29), request("u", item_ids=list(range(29)), scores=[1 - n / 100 for n in range(29)])]
    plain, custom = (replay(events, NO_TRAINING | more).slates[-1] for more in ({}, {"intents.custom": ["language"]}))
    assert plain.item_ids == [str(n) for n in range(10)]
    assert 3 <= sum(int(n) >= 20 for n in custom.item_ids) <= 7
    assert custom.priors["language"].keys() == {"fr", "7"}


def test_visit_length_is_cut_at_the_terciles_or_as_set():
    items = [item(n, duration=seconds) for n, seconds in enumerate([5, 6, 60, 70, 900, 999])]
    events = [*items, request("u", item_ids=list(range(6)), explain=True)]

    def lengths(**settings):
        placements = replay(events, NO_TRAINING | {"slates.gamma": 0} | settings).slates[0].explanation
        return [placement.intents["visit_length"][0] for placement in placements]

    assert lengths() == ["short", "short", "medium", "medium", "long", "long"]
    assert lengths(**{"intents.length_cuts_s": [5, 900]}) == ["short", *["medium"] * 4, "long"]


def test_an_explanation_gives_each_items_rank_intents_and_beliefs():
    items = [
        item("a", "ann", ["jazz"]),
        item("b", "ann", ["jazz"]),
        item("c", "bob", ["rock"]),
        item("d", "ann", ["jazz"]),
    ]
    asked = request("u", item_ids=["c", "b", "a", "x"], scores=[0.9, 0.95, 1, 0.1], explain=True)
    slate = last_slate(watch("u", "d"), asked, items=items, satisfaction=0.5, gamma=0.01)
    a, b, c, x = slate.explanation
    assert [p.item_id for p in slate.explanation] == slate.item_ids == ["a", "b", "c", "x"]
    assert [p.original_rank for p in slate.explanation] == [1, 2, 3, 4]
    assert a.intents == {"exploration": ["familiar"], "creator": ["ann"], "topic": ["jazz"]}
    assert (c.intents["exploration"], c.intents["creator"], x.intents) == (["explore"], ["another"], {})
    assert a.beliefs["topic"]["jazz"] == pytest.approx(slate.priors["topic"]["jazz"] / (1.95 / 2.95 + 0.02), rel=1e-3)
    assert b.beliefs["topic"]["jazz"] == pytest.approx(a.beliefs["topic"]["jazz"] / 2)


def test_slate_ids_come_from_the_request_or_the_content():
    events = [
        request("u", request_id=5),
        request("u"),
        request("u"),
        request("u", size=3),
        watch("u", "a"),
        watch("v", "a"),
    ]
    ids = [slate.slate_id for slate in replay(events, NO_TRAINING).slates]
    assert (ids[0], ids[1], len(set(ids))) == ("5", ids[2], 5)
    assert [slate.slate_id for slate in replay([item("a"), *events[::-1]], NO_TRAINING).slates] == ids[::-1]


@pytest.mark.parametrize("context", [{"page": [1, None, "é"]}, 0, "", False, 10**30])
def test_context_is_echoed(context):
    assert last_slate(request("u", context=context)).context == context


def test_real_output_fits_the_published_schema():
    run = InMemory({"experiment.variants": {"a": {}}})
    run.feed(
        [*catalog(), watch("u", "i1"), request("u", explain=True, context={}, pins={"i3": 2}), request("u", size=-1)]
    )
    assert len(run.slates) == 3
    for slate in run.slates:
        jsonschema.validate(json.loads(json.dumps(slate)), message_schema("slate") | {"additionalProperties": False})


def one_creators_items():
    return [item(n, "star" if n < 20 else f"c{n}", [f"t{n // 5}"]) for n in range(40)]


def ruled(*events, **rules):
    asked = request("u", item_ids=list(range(40)))
    return [int(n) for n in last_slate(*events or [asked], items=one_creators_items(), gamma=0, **rules).item_ids]


def test_caps_per_creator_and_topic():
    assert ruled(max_per_creator=2) == [0, 1, *range(20, 28)]
    assert ruled(max_per_topic=2) == [0, 1, 5, 6, 10, 11, 15, 16, 20, 21]


def test_spacing():
    assert ruled(creator_spacing=2) == [0, 20, 21, 1, 22, 23, 2, 24, 25, 3]
    assert all(a // 5 != b // 5 for a, b in pairwise(ruled(topic_spacing=1)))


def test_rules_give_way_in_order_and_the_page_is_still_full():
    items = [item("first", "ann", ["jazz"]), item("ann", "ann", ["rock"]), item("jazz", "bob", ["jazz"])]

    def second(**rules):
        return last_slate(request("u", item_ids=["first", "ann", "jazz"]), items=items, gamma=0, **rules).item_ids[1:]

    assert second(creator_spacing=1, topic_spacing=1) == ["jazz", "ann"]
    assert second(creator_spacing=1, max_per_topic=1) == ["ann", "jazz"]
    assert second(max_per_creator=1, max_per_topic=1) == ["jazz", "ann"]


def test_pins_take_their_places_and_count_towards_the_rules():
    asked = request("u", item_ids=list(range(40)), pins={"19": 2, "1000": 10}, explain=True)
    assert ruled(asked, creator_spacing=1, max_per_creator=2) == [20, 19, 21, 0, 22, 23, 24, 25, 26, 1000]
    assert ruled(pins={"30": 1, "31": 1, "32": 99}) == [30, 31, *range(7), 32]
    assert ruled(request("u", item_ids=[1], pins={"30": 5})) == [1, 30]
    assert [p.pinned for p in last_slate(asked).explanation[:2]] == [None, True]


def test_a_pin_never_shows_what_must_not_be_shown():
    asked = request("u", item_ids=[1, 2], pins={"5": 1, "6": 1}, exclude=[6])
    assert ruled(watch("u", 5), asked) == [1, 2]


@given(st.integers(1, 3), st.integers(0, 3), st.integers(0, 2**16))
def test_rules_that_can_be_met_are_met(most, spacing, seed):
    run = InMemory({"slates.max_per_creator": most, "slates.creator_spacing": spacing})
    run.feed([*(item(n, n % 12, [n % 5]) for n in range(120)), watch("u", seed % 120), request("u", seed)])
    creators = [int(n) % 12 for n in run.slates[-1]["item_ids"]]
    assert max(Counter(creators).values()) <= most
    assert all(len(set(creators[at : at + spacing + 1])) == spacing + 1 for at in range(10 - spacing))


def test_variants_are_stable_stamped_and_applied():
    variants = {"control": {"gamma": 0, "share": 3}, "short": {"size": 2}}
    events = [*catalog(), *(request(user, item_ids=IDS) for user in range(400))]

    def dealt(**experiment):
        return replay(events, NO_TRAINING | {"slates.size": 5, "experiment": experiment}).slates

    slates = dealt(variants=variants)
    assert all(s.item_ids == IDS[:5] if s.variant == "control" else len(s.item_ids) == 2 for s in slates)
    assert 270 < sum(slate.variant == "control" for slate in slates) < 330
    assert dealt(variants=dict(reversed(variants.items()))) == slates
    assert dealt(variants=variants, name="next") != slates


def test_the_first_slate_of_a_large_catalogue_takes_little_memory():
    run, count = InMemory(), 20_000
    run.feed([*catalog(), watch("u", 1)])
    run.feed([item(f"more-{n}") for n in range(count)])
    tracemalloc.start()
    run.feed([watch("u", 2, 1)])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(run.slates) == 2
    assert peak < 400 * count


def test_slates_do_not_depend_on_how_the_catalogue_arrived():
    def slates(items, batch):
        run = InMemory()
        run.feed(items, batch=batch)
        run.feed([watch(user, user + 600) for user in range(30)])
        return [slate["item_ids"] for slate in run.slates]

    final = [item(n, n % 50, [n % 7]) for n in range(600, 2000)]
    earlier = [item(n, n % 9, [n % 5]) for n in range(1500)] + [item(n, deleted=True) for n in range(600)]
    at_once = slates(earlier + final, 10_000)
    assert all(len(ids) == 10 and min(map(int, ids)) >= 600 for ids in at_once)
    assert slates(earlier + final, 37) == at_once

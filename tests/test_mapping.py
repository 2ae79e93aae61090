import tomllib
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from slatewise.features.errors import DeadLetterError
from slatewise.features.mapping import Mapper, Mapping
from slatewise.features.messages import to_ms

WATCH = {"user_id": "u", "item_id": "i", "timestamp": 1_700_000_000}


def mapper(message_type="watch", **keys):
    return Mapper(Mapping(type=message_type, **keys)).apply


def test_nested_paths_and_units_with_other_fields_under_their_own_names():
    apply = mapper(fields={"user_id": "viewer.id", "watch_s": "play.ms"}, units={"watch_s": "ms"})
    watch = apply({**WATCH, "viewer": {"id": 7}, "play": {"ms": "12500"}, "type": "their own"})
    assert (watch.type, watch.user_id, watch.item_id, watch.watch_s) == ("watch", "7", "i", 12.5)


@pytest.mark.parametrize("time_ms", [5000, 1_700_000_000_123])
@pytest.mark.parametrize(("unit", "factor"), [("s", 0.001), ("ms", 1), ("us", 1000), ("ns", 10**6)])
@pytest.mark.parametrize("spell", [lambda number: number, str])
def test_a_timestamps_unit_holds_whatever_its_size(time_ms, unit, factor, spell):
    watch = mapper(units={"timestamp": unit})({**WATCH, "timestamp": spell(time_ms * factor)})
    assert to_ms(watch.timestamp) == time_ms


def test_an_iso_time_passes_a_unit_by():
    watch = mapper(units={"timestamp": "us"})({**WATCH, "timestamp": "2024-02-01T10:00:00Z"})
    assert watch.timestamp == datetime(2024, 2, 1, 10, tzinfo=UTC)


def test_a_path_over_a_list_gives_a_list_and_a_gap_is_refused():
    apply = mapper("request", fields={"item_ids": "ranked.id", "scores": "ranked.p", "exclude": "ranked.0.id"})
    request = apply({**WATCH, "ranked": [{"id": 1, "p": 0.5}, {"id": "b", "p": 0.25}]})
    assert (request.item_ids, request.scores, request.exclude) == (["1", "b"], [0.5, 0.25], ["1"])
    with pytest.raises(DeadLetterError, match=r"scores\[0\]") as refusal:
        apply({**WATCH, "ranked": [{"id": 1}, {"id": 2, "p": 0.5}]})
    assert (refusal.value.fields["type"], refusal.value.fields["user_id"]) == ("request", "u")


def test_attributes_separators_and_dotted_keys_as_toml_reads_them():
    toml = """
        type = "item"
        fields = { item_id = "video.id", topics = "tags", attributes.language = "meta.lang" }
        separators = { topics = "|", attributes.language = "," }
        filter.meta.public = true
    """
    record = {"video.id": 3, "tags": "a | b|", "attributes": {"x": 1}, "meta": {"lang": "de,fr", "public": True}}
    item = Mapper(Mapping(**tomllib.loads(toml))).apply(record)
    assert (item.item_id, item.topics) == ("3", ["a", "b"])
    assert item.attributes == {"x": 1, "language": ["de", "fr"]}


def test_without_a_type_each_record_names_its_own():
    assert mapper(None)({**WATCH, "type": "forget"}).type == "forget"
    with pytest.raises(DeadLetterError, match="type: the path 'type' is missing"):
        mapper(None)(WATCH)


@pytest.mark.parametrize(
    ("allowed", "value", "kept"),
    [("a", "a", True), ("a", "b", False), (["a", 3], "3", True), (True, 1, False), ("a", ["b", "a"], True)],
)
def test_filter(allowed, value, kept):
    assert (mapper(filter={"kind": allowed})({**WATCH, "kind": value}) is not None) == kept


def test_a_missing_field_is_named_with_the_paths_found_and_no_value():
    with pytest.raises(DeadLetterError) as refusal:
        mapper(fields={"user_id": "user.id"})({**WATCH, "viewer": {"id": "private"}, "tags": [{"n": None}]})
    assert str(refusal.value) == (
        "user_id: the path 'user.id' is missing; the record has: user_id, item_id, timestamp, viewer.id, tags.n (null)"
    )


def test_the_reason_stays_short_for_a_record_with_many_long_keys():
    with pytest.raises(DeadLetterError) as refusal:
        mapper()({f"{number}{'k' * 500}": 1 for number in range(1000)})
    assert len(str(refusal.value)) < 3000


def test_a_filters_path_must_be_seen_once_before_its_absence_is_passed_over():
    apply = mapper(filter={"kind": "play"})
    with pytest.raises(DeadLetterError, match="filter's path 'kind' is missing; the record has: user_id"):
        apply(WATCH)
    assert apply({"kind": "pause"}) is None
    assert apply(WATCH) is None


def test_a_filter_that_passes_nothing_says_so_once(caplog):
    apply = mapper(filter={"kind": "Play"})
    assert not any(apply({"kind": "play"}) for _ in range(300))
    assert [message.endswith("'kind' is never one of ['Play']") for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    "keys",
    [
        {"fields": {"userid": "a"}},
        {"fields": {"attributes.x": "a"}},
        {"units": {"watch_s": "days"}},
        {"units": {"user_id": "ms"}},
        {"separators": {"item_id": ","}},
        {"filter": {"kind": []}},
    ],
)
def test_mistakes_are_refused_with_the_settings(keys):
    with pytest.raises(ValidationError):
        Mapping(type="watch", **keys)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.fixed_dictionaries({"a": VALUES, "timestamp": VALUES, "watch_s": VALUES}))
def test_any_record_gives_a_message_or_a_dead_letter(record):
    apply = mapper(fields={"event_id": "a.b.0"}, units={"timestamp": "ns", "watch_s": "min"})
    try:
        outcome = apply(WATCH | record).type
    except DeadLetterError as error:
        outcome = error.kind
    assert outcome in ("watch", "invalid", "limit", "mapping")

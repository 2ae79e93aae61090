"""A user's features at one moment. Feast, the feature log and the intent model all take them from here."""

import math

import numpy as np

from slatewise.features.catalog_arrays import UNKNOWN, CatalogArrays
from slatewise.features.compiled import Array, Record, step
from slatewise.features.intents import CREATOR, FLAT, LAST, REACH, RECENT, SLOW, TOPIC, WIDEST_REACH
from slatewise.features.keys import add_key, clear_table
from slatewise.features.state import NEVER, UserState
from slatewise.features.tally import Tally

SESSION_FEATURES = (
    "watch_count",
    "skip_count",
    "watch_seconds",
    "distinct_topics",
    "distinct_creators",
    "completion_ratio",
    "duration_s",
    "gap_before_s",
    "last_event_ms",
)
DIVERSITY_FEATURES = ("score", "lifetime_watches", "sample_size", "percentile", "topic_entropy", "repeat_creator_ratio")
#: Inputs of the intent model that are logged, and not kept online.
CONTEXT_FEATURES = (
    "hour",
    "weekday",
    "idle_s",
    "since_consumed_s",
    "previous_gap_s",
    "age_s",
    "sessions",
    "lifetime_skips",
    "skip_streak",
    "last_completion",
    "last_watch_s",
    "mean_completion",
    "last_item_s",
    "history_topics",
    "history_creators",
    "rewatch_ratio",
    "repeat_last",
    "repeat_recent",
    "repeat_slow",
    "unseen_last",
    "unseen_recent",
    "unseen_slow",
    "unseen_share",
    "unseen_popularity",
    "watched_popularity",
    "mean_reach",
)
FEATURES = SESSION_FEATURES + DIVERSITY_FEATURES + CONTEXT_FEATURES
#: All are float64, so that a batch is also a matrix. NaN stands for "not defined yet".
PROFILE = np.dtype([(name, "f8") for name in FEATURES])
INTEGER_FEATURES = frozenset(
    {"watch_count", "skip_count", "distinct_topics", "distinct_creators", "last_event_ms"}
    | {"lifetime_watches", "sample_size"}
)

_HOUR_MS = 3600 * 1000
_EPOCH_WEEKDAY = 3


@step
def _seconds_since(then_ms: int, now_ms: int) -> float:
    return np.nan if then_ms == NEVER else (now_ms - then_ms) / 1000


@step
def _describe_session(header: Record, now_ms: int, is_open: bool, out: Record) -> None:
    out["last_event_ms"] = np.nan if header["last_event_ms"] == NEVER else header["last_event_ms"]
    out["idle_s"] = _seconds_since(header["last_event_ms"], now_ms)
    out["watch_count"] = header["session_watches"] * is_open
    out["skip_count"] = header["session_skips"] * is_open
    out["watch_seconds"] = max(header["session_seconds"], 0.0) * is_open
    out["duration_s"] = _seconds_since(header["session_start_ms"], header["last_event_ms"]) if is_open else 0.0
    out["gap_before_s"] = header["gap_before_s"] if is_open else out["idle_s"]
    completions = header["session_completions"] * is_open
    out["completion_ratio"] = header["session_completion_sum"] / completions if completions else np.nan


@step
def _describe_habits(state: UserState, now_ms: int, utc_offset_minutes: int, out: Record) -> None:
    header, length = state.header[0], state.header[0]["history"]
    local_hours = (now_ms + utc_offset_minutes * 60_000) / _HOUR_MS
    out["hour"], out["weekday"] = local_hours % 24, (local_hours // 24 + _EPOCH_WEEKDAY) % 7
    newest_ms = state.history[length - 1]["time_ms"] if length else NEVER
    out["since_consumed_s"] = _seconds_since(newest_ms, now_ms)
    out["previous_gap_s"] = _seconds_since(state.history[length - 2]["time_ms"] if length > 1 else NEVER, newest_ms)
    out["age_s"] = _seconds_since(header["first_event_ms"], now_ms)
    out["sessions"], out["skip_streak"] = header["sessions"], header["skip_streak"]
    out["lifetime_watches"], out["lifetime_skips"] = header["lifetime_watches"], header["lifetime_skips"]
    out["last_completion"], out["last_watch_s"] = header["last_completion"], header["last_watch_s"]
    out["mean_completion"] = header["mean_completion"]


@step
def _describe_tastes(tally: Tally, members: int, catalog: CatalogArrays, session_from: int, out: Record) -> None:
    topics = creators = session_topics = session_creators = unseen = 0
    entropy = unseen_last = unseen_recent = unseen_slow = creators_popularity = reach = 0.0
    for slot in range(members):
        member = tally.members[slot]
        if member["family"] == TOPIC:
            topics += 1
            session_topics += member["newest"] >= session_from
            share = tally.weights[slot, FLAT] / tally.totals[TOPIC, FLAT]
            entropy -= share * math.log(share)
        elif member["family"] == CREATOR:
            creators += 1
            session_creators += member["newest"] >= session_from
            # A creator with nothing left to watch cannot be returned to.
            left = max(catalog.intents[member["intent"]]["size"] - member["watches"], 0)
            unseen += left
            creators_popularity += catalog.intents[member["intent"]]["popularity"]
            unseen_last += left * tally.weights[slot, LAST]
            unseen_recent += left * tally.weights[slot, RECENT]
            unseen_slow += left * tally.weights[slot, SLOW]
        elif member["family"] == REACH:
            reach += (member["intent"] - WIDEST_REACH) * tally.weights[slot, RECENT] / tally.totals[REACH, RECENT]
    is_known = tally.totals[REACH, FLAT] > 0
    out["unseen_popularity"] = max(creators_popularity - tally.popularity[0], 0.0) if is_known else np.nan
    out["watched_popularity"], out["mean_reach"] = (tally.popularity[0], reach) if is_known else (np.nan, np.nan)
    out["history_topics"], out["history_creators"], out["topic_entropy"] = topics, creators, entropy
    out["distinct_topics"], out["distinct_creators"] = session_topics, session_creators
    out["unseen_last"], out["unseen_recent"], out["unseen_slow"] = unseen_last, unseen_recent, unseen_slow
    out["unseen_share"] = unseen / max(catalog.family_sizes[CREATOR], 1)
    totals, repeats = tally.totals, tally.repeats
    out["repeat_last"] = repeats[LAST] / totals[CREATOR, LAST] if creators else 0.0
    out["repeat_recent"] = repeats[RECENT] / totals[CREATOR, RECENT] if creators else 0.0
    out["repeat_slow"] = repeats[SLOW] / totals[CREATOR, SLOW] if creators else 0.0
    out["repeat_creator_ratio"] = repeats[FLAT] / totals[CREATOR, FLAT] if creators else 0.0


@step
def describe(
    state: UserState,
    now_ms: int,
    utc_offset_minutes: int,
    session_gap_ms: int,
    tally: Tally,
    members: int,
    catalog: CatalogArrays,
    last_row: int,
    key_table: Array,
    out: Record,
) -> None:
    """Fill the PROFILE record `out`. `tally` is of the state's history, whose newest item is at `last_row`."""
    header, length = state.header[0], state.header[0]["history"]
    is_open = now_ms - header["last_event_ms"] <= session_gap_ms
    session_from = length
    while is_open and session_from and state.history[session_from - 1]["time_ms"] >= header["session_start_ms"]:
        session_from -= 1
    _describe_session(header, now_ms, is_open, out)
    _describe_habits(state, now_ms, utc_offset_minutes, out)
    _describe_tastes(tally, members, catalog, session_from, out)

    mask, distinct_items = clear_table(key_table, 2 * length), 0
    for position in range(length):
        distinct_items += add_key(key_table, mask, state.history[position]["item"])
    out["score"] = min(out["history_topics"] / distinct_items, 1.0) if length else 0.0
    out["sample_size"] = length
    out["rewatch_ratio"] = 1 - distinct_items / length if length else 0.0
    out["percentile"] = np.nan  # only a model's manifest can tell
    last_item_s = 0.0 if last_row == UNKNOWN else catalog.items[last_row]["duration_s"]
    out["last_item_s"] = last_item_s if last_item_s > 0 else np.nan

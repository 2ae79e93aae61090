"""What one event does to a user's state: redelivery, duplicates, heartbeats, sessions and history."""

import math
from typing import NamedTuple

import numpy as np

from slatewise.features.compiled import Record, step
from slatewise.features.keys import NO_KEY
from slatewise.features.state import HISTORY, NEVER, OFFSETS, PLAYBACKS, RECENT, UserState, append, clear

#: Kinds of event. REFRESH changes nothing, and has the stored features computed again.
WATCH, REQUEST, FORGET, REFRESH = range(4)
#: Outcomes. From SKIPPED on, the event is a new moment in the user's life, and is logged.
IGNORED, REFRESHED, DUPLICATE, SKIPPED, CONSUMED, REQUESTED, FORGOTTEN = range(7)
OUTCOMES = ("ignored", "refreshed", "duplicate", "skipped", "consumed", "requested", "forgotten")

NOT_GIVEN = -(1 << 15)

EVENT = np.dtype(
    [
        ("kind", "i8"),
        ("user", "i8"),  # numbered within the batch
        ("time_ms", "i8"),
        ("key", "i8"),  # of the event's id, or else of its content
        ("playback", "i8"),
        ("from_slate", "i8"),
        ("watch_s", "f8"),  # NaN when not given
        ("consumed", "i8"),
        ("utc_offset_minutes", "i8"),
        ("source", "i8"),
        ("offset", "i8"),
        ("stamp", "i8"),  # the record's own timestamp
    ]
)

_COMPLETION_DECAY = 0.9


class Rules(NamedTuple):
    consumed_s: float
    session_gap_ms: int
    backfill: bool


@step
def _is_redelivered(state: UserState, event: Record) -> bool:
    """A recreated topic starts at offset 0 again, but with later stamps, so both must be old."""
    for i in range(state.header[0]["offsets"]):
        if state.offsets[i]["source"] == event["source"]:
            return bool(event["offset"] <= state.offsets[i]["offset"] and event["stamp"] <= state.offsets[i]["stamp"])
    return False


@step
def _advance_offset(state: UserState, event: Record) -> None:
    at = state.header[0]["offsets"] - 1
    while at >= 0 and state.offsets[at]["source"] != event["source"]:
        at -= 1
    if at < 0:
        at = append(state, OFFSETS)
        state.offsets[at]["source"], state.offsets[at]["stamp"] = event["source"], NEVER
    state.offsets[at]["offset"] = event["offset"]
    state.offsets[at]["stamp"] = max(state.offsets[at]["stamp"], event["stamp"])


@step
def _remember(state: UserState, key: int) -> bool:
    """Add a key to the recent events. Returns whether it is new."""
    seen = 0
    for i in range(state.header[0]["recent"]):
        seen += state.recent[np.uint64(i)] == key
    if not seen:
        state.recent[append(state, RECENT)] = key
    return not seen


@step
def _note_backfill(header: Record, time_ms: int, recent_events: int) -> None:
    """Keep a horizon: backfilled watches later than it are all among the recent events.

    The live stream may repeat more of the backfill than those can tell. Its watches up to the horizon are
    taken as repeats, and later ones are judged by their keys.
    """
    header["backfilled"] += 1
    if header["backfilled"] % max(recent_events // 4, 1) == 0:
        header["backfill_horizon_ms"] = header["backfill_mark_ms"]
        header["backfill_mark_ms"] = max(header["backfill_mark_ms"], time_ms)


@step
def _advance_session(header: Record, time_ms: int, session_gap_ms: int) -> None:
    if header["last_event_ms"] == NEVER:
        header["first_event_ms"] = time_ms
    if time_ms - header["last_event_ms"] > session_gap_ms:
        if header["sessions"]:
            header["gap_before_s"] = (time_ms - header["last_event_ms"]) / 1000
        header["sessions"] += 1
        header["session_start_ms"] = time_ms
        header["session_watches"] = header["session_skips"] = header["session_completions"] = 0
        header["session_seconds"] = header["session_completion_sum"] = 0.0
    header["first_event_ms"] = min(header["first_event_ms"], time_ms)
    header["last_event_ms"] = max(header["last_event_ms"], time_ms)


@step
def _count(header: Record, sign: int, in_session: bool, consumed: bool, watch_s: float, completion: float) -> None:
    """Add a watch to the counts, or with `sign` -1 take an earlier heartbeat's part back."""
    header["lifetime_watches"] += sign * consumed
    header["lifetime_skips"] += sign * (not consumed)
    if not in_session:
        return
    header["session_watches"] += sign * consumed
    header["session_skips"] += sign * (not consumed)
    if not math.isnan(watch_s):
        header["session_seconds"] += sign * watch_s
    if not math.isnan(completion):
        header["session_completions"] += sign
        header["session_completion_sum"] += sign * completion


@step
def _add_to_history(state: UserState, item: int, time_ms: int) -> None:
    history = state.history
    if state.header[0]["history"] == len(history) and time_ms < history[0]["time_ms"]:
        return
    at = append(state, HISTORY)
    while at > 0 and history[at - 1]["time_ms"] > time_ms:
        history[at]["item"], history[at]["time_ms"] = history[at - 1]["item"], history[at - 1]["time_ms"]
        at -= 1
    history[at]["item"], history[at]["time_ms"] = item, time_ms


@step
def _apply_watch(state: UserState, event: Record, item: int, duration_s: float, rules: Rules) -> int:
    header, time_ms, watch_s = state.header[0], event["time_ms"], event["watch_s"]
    if time_ms <= header["backfill_horizon_ms"] and not rules.backfill:
        return DUPLICATE
    if event["key"] != NO_KEY and not _remember(state, event["key"]):
        return DUPLICATE
    playback = header["playbacks"] - 1 if event["playback"] != NO_KEY else -1
    while playback >= 0 and state.playbacks[playback]["key"] != event["playback"]:
        playback -= 1
    if event["playback"] != NO_KEY and playback < 0 and not _remember(state, event["playback"]):
        return DUPLICATE  # a playback too old to amend

    enough_s = min(rules.consumed_s, duration_s) if duration_s > 0 else rules.consumed_s
    consumed = not (watch_s < enough_s) if event["consumed"] == NOT_GIVEN else event["consumed"] == 1
    was_consumed = False
    if playback >= 0:
        earlier = state.playbacks[playback]
        was_consumed = earlier["consumed"] == 1
        consumed |= was_consumed
        watch_s = np.fmax(watch_s, earlier["watch_s"])
        counted_here = earlier["session_start_ms"] == header["session_start_ms"]
        _count(header, -1, counted_here, was_consumed, earlier["watch_s"], earlier["completion"])
    completion = np.minimum(watch_s / duration_s, 1.0) if duration_s > 0 else np.nan

    _advance_session(header, time_ms, rules.session_gap_ms)
    in_session = time_ms >= header["session_start_ms"] or (
        playback >= 0 and state.playbacks[playback]["session_start_ms"] == header["session_start_ms"]
    )
    _count(header, 1, in_session, consumed, watch_s, completion)
    if time_ms == header["last_event_ms"]:
        header["skip_streak"] = 0 if consumed else header["skip_streak"] + (playback < 0)
        header["last_completion"], header["last_watch_s"] = completion, watch_s
        if event["utc_offset_minutes"] != NOT_GIVEN:
            header["utc_offset_minutes"] = event["utc_offset_minutes"]
    if playback < 0 and not math.isnan(completion):
        mean = completion if math.isnan(header["mean_completion"]) else header["mean_completion"]
        header["mean_completion"] = _COMPLETION_DECAY * mean + (1 - _COMPLETION_DECAY) * completion
    if event["playback"] != NO_KEY:
        entry = state.playbacks[playback if playback >= 0 else append(state, PLAYBACKS)]
        entry["key"], entry["consumed"] = event["playback"], consumed
        entry["watch_s"], entry["completion"] = watch_s, completion
        entry["session_start_ms"] = header["session_start_ms"] if in_session else NEVER
    if rules.backfill:
        _note_backfill(header, time_ms, len(state.recent))
    if was_consumed or not consumed:
        return SKIPPED
    _add_to_history(state, item, time_ms)
    return CONSUMED


@step
def apply_event(state: UserState, event: Record, item: int, duration_s: float, rules: Rules) -> int:
    """Apply one EVENT record, and return its outcome. `item` is the watched item's key."""
    header = state.header[0]
    if event["kind"] == REFRESH:
        return REFRESHED
    # Requests are skipped too: answered again, they would see the future.
    if _is_redelivered(state, event):
        return IGNORED
    if event["kind"] == REQUEST:
        return REQUESTED
    _advance_offset(state, event)
    if event["time_ms"] <= header["forgotten_ms"]:
        return DUPLICATE
    if event["kind"] == WATCH:
        return _apply_watch(state, event, item, duration_s, rules)
    offsets = header["offsets"]
    clear(state)
    header["offsets"], header["forgotten_ms"] = offsets, event["time_ms"]
    return FORGOTTEN

"""One user's bounded state, and its stored form.

Stored, it is little-endian 8-byte words: the header, then the used entries of each table, oldest first.
Changing a layout here needs a new STATE_FORMAT and a migration in `check_format`.
"""

from typing import NamedTuple

import numpy as np
from pydantic import Field

from slatewise.features.compiled import Array, step
from slatewise.features.config import Config
from slatewise.features.errors import SlatewiseError

STATE_FORMAT = 1
MAX_HISTORY = 1000
NEVER = -(1 << 62)

_OPEN_PLAYBACKS = 32
_SOURCES = 1024


class StateConfig(Config):
    history: int = Field(200, ge=1, le=MAX_HISTORY)
    """Consumed watches kept for each user."""
    recent_events: int = Field(256, ge=2, le=10_000)
    """Events kept for each user, to tell a duplicate."""
    consumed_s: float = Field(7, ge=0)
    """A shorter watch is a skip, unless it covers the whole item."""
    session_gap_s: float = Field(1800, gt=0, le=1e9)
    """A session ends after longer than this without a watch or skip."""


HEADER = np.dtype(
    [
        ("format", "<i8"),
        # The used length of each table.
        ("history", "<i8"),
        ("recent", "<i8"),
        ("playbacks", "<i8"),
        ("offsets", "<i8"),
        ("forgotten_ms", "<i8"),
        # See `_note_backfill` in events.py.
        ("backfill_horizon_ms", "<i8"),
        ("backfill_mark_ms", "<i8"),
        ("backfilled", "<i8"),
        ("first_event_ms", "<i8"),
        ("last_event_ms", "<i8"),
        ("utc_offset_minutes", "<i8"),
        ("session_start_ms", "<i8"),
        ("session_watches", "<i8"),
        ("session_skips", "<i8"),
        ("session_completions", "<i8"),
        ("session_completion_sum", "<f8"),
        ("session_seconds", "<f8"),
        ("gap_before_s", "<f8"),
        ("sessions", "<i8"),
        ("lifetime_watches", "<i8"),
        ("lifetime_skips", "<i8"),
        ("skip_streak", "<i8"),
        ("last_completion", "<f8"),
        ("last_watch_s", "<f8"),
        ("mean_completion", "<f8"),
    ]
)
WATCHED = np.dtype([("item", "<i8"), ("time_ms", "<i8")])
PLAYBACK = np.dtype(
    [("key", "<i8"), ("session_start_ms", "<i8"), ("consumed", "<i8"), ("watch_s", "<f8"), ("completion", "<f8")]
)
OFFSET = np.dtype([("source", "<i8"), ("offset", "<i8"), ("stamp", "<i8")])

#: The tables, in the order of their lengths in the header, and the words in one entry of each.
HISTORY, RECENT, PLAYBACKS, OFFSETS = range(4)
_WIDTHS = (2, 1, 5, 3)
HEADER_WORDS = HEADER.itemsize // 8
#: The most that one event can add: two recent keys, and an entry in each other table.
WORDS_PER_EVENT = sum(_WIDTHS) + 1


class UserState(NamedTuple):
    """Room to work on one user. The typed tables are views of `words`."""

    words: Array  # i8[...]
    starts: Array  # i8[4]: where each table begins in `words`
    capacities: Array  # i8[4]
    header: Array  # HEADER[1]
    history: Array  # WATCHED[capacity], by time
    recent: Array  # i8[capacity]: event keys
    playbacks: Array  # PLAYBACK[capacity]
    offsets: Array  # OFFSET[capacity]


def make_state(config: StateConfig) -> UserState:
    capacities = np.array([config.history, config.recent_events, _OPEN_PLAYBACKS, _SOURCES])
    bounds = HEADER_WORDS + np.append(0, np.cumsum(capacities * _WIDTHS))
    words = np.zeros(bounds[-1], np.int64)
    parts = zip(np.split(words, bounds[:-1]), (HEADER, WATCHED, np.dtype(np.int64), PLAYBACK, OFFSET), strict=True)
    return UserState(words, bounds[:-1], capacities, *(part.view(dtype) for part, dtype in parts))


def check_format(user_id: str, stored: bytes) -> bytes:
    """Refuse a state that compiled code could not read safely."""
    words = memoryview(stored)[: len(stored) // 8 * 8].cast("q")
    if len(words) and words[0] > STATE_FORMAT:
        raise SlatewiseError(f"the state of user {user_id!r} has format {words[0]}: upgrade Slatewise to read it")
    if len(words) >= HEADER_WORDS and words[0] == STATE_FORMAT and min(lengths := words[1:5]) >= 0:
        used = sum(length * width for length, width in zip(lengths, _WIDTHS, strict=True))
        if len(stored) == 8 * (HEADER_WORDS + used):
            return stored
    raise SlatewiseError(f"the stored state of user {user_id!r} is damaged")


def stored_offsets(stored: bytes) -> dict[int, int]:
    """Source key to the last offset applied from it."""
    count = int(np.frombuffer(stored, HEADER, 1)["offsets"][0])
    entries = np.frombuffer(stored[len(stored) - count * OFFSET.itemsize :], OFFSET)
    return dict(zip(entries["source"].tolist(), entries["offset"].tolist(), strict=True))


@step
def _copy(source: Array, source_at: int, target: Array, target_at: int, count: int) -> None:
    # Unsigned indices spare the check for negative ones, so that the loop is vectorised.
    for i in range(count):
        target[np.uint64(target_at + i)] = source[np.uint64(source_at + i)]


@step
def clear(state: UserState) -> None:
    for i in range(HEADER_WORDS):
        state.words[i] = 0
    header = state.header[0]
    header["format"] = STATE_FORMAT
    header["forgotten_ms"] = header["backfill_horizon_ms"] = header["backfill_mark_ms"] = NEVER
    header["first_event_ms"] = header["last_event_ms"] = header["session_start_ms"] = NEVER
    header["gap_before_s"] = header["last_completion"] = header["last_watch_s"] = np.nan
    header["mean_completion"] = np.nan


@step
def unpack(stored: Array, at: int, state: UserState) -> None:
    """Read the state that begins at `stored[at]`. A table that settings have shrunk keeps its newest entries."""
    _copy(stored, at, state.words, 0, HEADER_WORDS)
    at += HEADER_WORDS
    for table in range(len(_WIDTHS)):
        length = state.words[1 + table]
        kept = state.words[1 + table] = min(length, state.capacities[table])
        at += length * _WIDTHS[table]
        _copy(stored, at - kept * _WIDTHS[table], state.words, state.starts[table], kept * _WIDTHS[table])


@step
def pack(state: UserState, stored: Array, at: int) -> int:
    """Write the state from `stored[at]` on, and return where it ends."""
    _copy(state.words, 0, stored, at, HEADER_WORDS)
    at += HEADER_WORDS
    for table in range(len(_WIDTHS)):
        _copy(state.words, state.starts[table], stored, at, state.words[1 + table] * _WIDTHS[table])
        at += state.words[1 + table] * _WIDTHS[table]
    return at


@step
def append(state: UserState, table: int) -> int:
    """Make room at the end of a table, dropping its oldest entry if it is full. Returns the new index."""
    length, start, width = state.words[1 + table], state.starts[table], _WIDTHS[table]
    if length == state.capacities[table]:
        length -= 1
        _copy(state.words, start + width, state.words, start, length * width)
    state.words[1 + table] = length + 1
    return int(length)

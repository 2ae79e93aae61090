"""Apply a batch of events to users' states, and capture each user as they were after each event.

Models and slates then work on these moments in bulk, however many of them belong to one user.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slatewise.features.catalog import Catalog
from slatewise.features.catalog_arrays import UNKNOWN, CatalogArrays, catalog_share, find_row, intent_of
from slatewise.features.compiled import Array, step
from slatewise.features.events import (
    CONSUMED,
    DUPLICATE,
    IGNORED,
    NOT_GIVEN,
    REQUEST,
    REQUESTED,
    WATCH,
    Rules,
    apply_event,
)
from slatewise.features.intents import CATALOG_SHARE, CREATOR, EXPLORATION, HORIZONS, SLOW
from slatewise.features.keys import NO_KEY, scramble, table_mask
from slatewise.features.profile import PROFILE, describe
from slatewise.features.state import (
    HEADER_WORDS,
    WORDS_PER_EVENT,
    StateConfig,
    UserState,
    clear,
    make_state,
    pack,
    unpack,
)
from slatewise.features.tally import Tally, count_intents, make_tally, member_slot

#: What a label holds for each family: the watched intent's share of each horizon, and of the catalogue.
LABEL_SHARES = CATALOG_SHARE + 1


class Moments(NamedTuple):
    """Parallel to the events. Nothing but the outcome is set for an IGNORED event."""

    outcomes: Array  # i8[events]
    profiles: Array  # PROFILE[events]
    evidence: Array  # f4[events, families]: the decayed number of watches that have a value
    history_spans: Array  # i8[events, 2], into the next two
    history_keys: Array  # i8[...]
    history_rows: Array  # i4[...]
    # For a consumed watch: its intents, as seen from the history before it.
    label_keys: Array  # i8[events, families]; NO_KEY where it has no value
    label_shares: Array  # f4[events, families, LABEL_SHARES]
    explored: Array  # i1[events]: 1, 0, or -1 where the creator is unknown

    def take(self, events: Array) -> "Moments":
        histories = {"history_keys": self.history_keys, "history_rows": self.history_rows}
        taken = {name: part.take(events, axis=0) for name, part in self._asdict().items() if name not in histories}
        return Moments(**taken, **histories)


class Changes(NamedTuple):
    """Parallel to the users."""

    last_event: Array  # i8[users]: the event after which the user is stored, or -1 if unchanged
    has_events: Array  # bool[users]: false for a forgotten user
    starts: Array  # i8[users + 1], into `words`
    words: Array  # i8[...]: the changed users' new states


@step
def _tally_history(state: UserState, tally: Tally, catalog: CatalogArrays, moments: Moments, at: int) -> int:
    length = state.header[0]["history"]
    for position in range(length):
        key = moments.history_keys[at + position] = state.history[position]["item"]
        moments.history_rows[at + position] = find_row(catalog.table, catalog.table_rows, key)
    return count_intents(tally, catalog, moments.history_rows, at, at + length)


@step
def _label(tally: Tally, members: int, catalog: CatalogArrays, row: int, seed: int, moments: Moments, e: int) -> None:
    """Of an item's several intents in a family one is drawn, which gives their mean loss in expectation."""
    item = catalog.items[row]
    t = item["start"]
    while t < item["end"]:
        siblings = round(1 / catalog.tags[t]["share"])
        tag = catalog.tags[t + scramble(seed) % siblings]
        t += siblings
        family, intent = tag["family"], intent_of(tag, item, catalog.length_cuts)
        if intent == UNKNOWN:
            continue
        slot = member_slot(tally.members, members, catalog.intents, intent)
        if family == CREATOR:
            moments.explored[e] = slot < 0
        moments.label_keys[e, family] = catalog.intents[intent]["key"]
        moments.label_shares[e, family, CATALOG_SHARE] = catalog_share(catalog.intents, catalog.family_sizes, intent)
        for h in range(HORIZONS if slot >= 0 else 0):
            moments.label_shares[e, family, h] = tally.weights[slot, h] / tally.totals[family, h]


@step
def _apply_batch(
    events: Array,
    item_keys: Array,
    by_user: Array,
    stored: Array,
    stored_starts: Array,
    rules: Rules,
    catalog: CatalogArrays,
    state: UserState,
    tally: Tally,
    key_table: Array,
    moments: Moments,
    changes: Changes,
) -> None:
    """Users do not affect each other, so each is unpacked once, and their events are applied together."""
    header, next_event, history_end = state.header[0], 0, 0
    for user in range(len(changes.last_event)):
        if stored_starts[user] == stored_starts[user + 1]:
            clear(state)
        else:
            unpack(stored, stored_starts[user], state)
        history_at = history_end
        members = _tally_history(state, tally, catalog, moments, history_at)
        history_end = history_at + header["history"]
        while next_event < len(events) and events[by_user[next_event]]["user"] == user:
            e = by_user[next_event]
            event, next_event = events[e], next_event + 1
            row = find_row(catalog.table, catalog.table_rows, item_keys[e]) if event["kind"] == WATCH else UNKNOWN
            duration_s = 0.0 if row == UNKNOWN else catalog.items[row]["duration_s"]
            outcome = moments.outcomes[e] = apply_event(state, event, item_keys[e], duration_s, rules)
            if outcome == IGNORED:
                continue
            if outcome == CONSUMED and row != UNKNOWN:
                _label(tally, members, catalog, row, item_keys[e] ^ event["time_ms"], moments, e)
            if outcome >= CONSUMED and outcome != REQUESTED:
                history_at = history_end
                members = _tally_history(state, tally, catalog, moments, history_at)
                history_end = history_at + header["history"]
            moments.history_spans[e, 0], moments.history_spans[e, 1] = history_at, history_end

            now_ms, zone = header["last_event_ms"], header["utc_offset_minutes"]
            if event["kind"] == REQUEST:
                now_ms = max(now_ms, event["time_ms"])
                zone = zone if event["utc_offset_minutes"] == NOT_GIVEN else event["utc_offset_minutes"]
            elif outcome >= DUPLICATE or header["sessions"]:
                changes.last_event[user] = e
            last_row = moments.history_rows[history_end - 1] if header["history"] else UNKNOWN
            describe(
                state, now_ms, zone, rules.session_gap_ms, tally, members, catalog, last_row, key_table,
                moments.profiles[e],
            )  # fmt: skip
            for family in range(len(tally.totals)):
                moments.evidence[e, family] = tally.totals[CREATOR if family == EXPLORATION else family, SLOW]
        changes.has_events[user] = header["sessions"] > 0
        start = changes.starts[user]
        changes.starts[user + 1] = pack(state, changes.words, start) if changes.last_event[user] >= 0 else start


class Applier:
    def __init__(self, config: StateConfig, catalog: Catalog, backfill: bool = False) -> None:
        self._rules = Rules(float(config.consumed_s), round(config.session_gap_s * 1000), backfill)
        self._catalog = catalog
        self._state = make_state(config)
        self._key_table = np.zeros(table_mask(2 * config.history) + 1, np.int64)

    def apply(self, events: Array, item_keys: Array, states: Sequence[bytes]) -> tuple[Moments, Changes]:
        """`events` is EVENT[n] and `item_keys` i8[n]. A new user's state is empty."""
        count, users, families = len(events), len(states), len(self._catalog.families)
        stored = np.frombuffer(b"".join(states), np.int64)
        stored_starts = np.zeros(users + 1, np.int64)
        np.cumsum(np.fromiter(map(len, states), np.int64, users) // 8, out=stored_starts[1:])
        history_room = (count + users) * len(self._state.history)
        moments = Moments(
            np.empty(count, np.int64),
            np.zeros(count, PROFILE),
            np.zeros((count, families), np.float32),
            np.zeros((count, 2), np.int64),
            np.empty(history_room, np.int64),
            np.empty(history_room, np.int32),
            np.full((count, families), NO_KEY, np.int64),
            np.zeros((count, families, LABEL_SHARES), np.float32),
            np.full(count, -1, np.int8),
        )
        changes = Changes(
            np.full(users, -1, np.int64),
            np.empty(users, np.bool_),
            np.zeros(users + 1, np.int64),
            np.empty(len(stored) + users * HEADER_WORDS + count * WORDS_PER_EVENT, np.int64),
        )
        by_user = np.argsort(events["user"], kind="stable")
        _apply_batch(
            events, item_keys, by_user, stored, stored_starts, self._rules, self._catalog.arrays,
            self._state, make_tally(self._catalog), self._key_table, moments, changes,
        )  # fmt: skip
        return moments, changes

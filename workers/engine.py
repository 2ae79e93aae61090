"""The engine: a batch of events and their users' states in; slates, changed users and log rows out.

It does no I/O and reads no clock, so a replay and a live worker give the same results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slatewise.features.catalog import Catalog, Description
from slatewise.features.compiled import Array
from slatewise.features.events import CONSUMED, OUTCOMES, REQUESTED, SKIPPED, WATCH
from slatewise.features.intents import CREATOR, TOPIC, VISIT_LENGTH, IntentsConfig
from slatewise.features.keys import id_keys, text_key
from slatewise.features.log_rows import NOTE, LogPiece, make_piece
from slatewise.features.messages import Request
from slatewise.features.moments import Applier, Changes, Moments
from slatewise.features.profile import DIVERSITY_FEATURES, FEATURES, SESSION_FEATURES
from slatewise.features.state import StateConfig
from slatewise.features.views import LENGTH_PRIORS, LIVE_ROW
from slatewise.models.reranker import Orders, Reranked, Reranker
from slatewise.models.slate_config import Experiment
from slatewise.workers.batches import DeadLetter, Question
from slatewise.workers.slate_writer import OutgoingSlate, write_slates

_LIVE_PROFILE = len(SESSION_FEATURES + DIVERSITY_FEATURES)


class ChangedUser(NamedTuple):
    state: bytes
    features: bytes | None  # one LIVE_ROW, or None for a forgotten user
    model_version: str


@dataclass(frozen=True)
class Result:
    slates: list[OutgoingSlate]
    dead_letters: list[DeadLetter]
    changed: dict[str, ChangedUser]
    log: LogPiece | None
    outcome_counts: Array  # i8[OUTCOMES]
    #: For metrics and evaluation.
    moments: Moments
    reranked: Reranked


class Engine:
    def __init__(
        self,
        state: StateConfig,
        intents: IntentsConfig,
        experiment: Experiment,
        *,
        logs: bool,
        backfill: bool = False,
    ) -> None:
        self.catalog = Catalog(intents)
        self.reranker = Reranker(experiment, self.catalog)
        self._applier = Applier(state, self.catalog, backfill)
        self._logs = logs

    def add_items(self, items: Sequence[Description]) -> None:
        self.reranker.take_in(self.catalog.add(items))

    def run(
        self,
        user_ids: list[str],
        states: Sequence[bytes],
        events: Array,
        item_keys: Array,
        questions: Sequence[Question] = (),
        logged: Array | None = None,
    ) -> Result:
        """`events` is EVENT[n], `item_keys` i8[n] and `logged` bool[n]. A new user's state is empty."""
        moments, changes = self._applier.apply(events, item_keys, states)
        user_keys = id_keys(user_ids)[events["user"]]
        answered, slate_ids, orders = self._order_slates(questions, moments, user_ids, user_keys, events)
        reranked = self.reranker.rerank(moments, user_keys, orders, self._applier.make_tally())
        dead_letters: list[DeadLetter] = []
        slates = answered and write_slates(
            answered, slate_ids, orders.ids, moments, reranked, self.reranker, self.catalog, dead_letters
        )
        log = None
        if self._logs and logged is not None:
            notes = _note_events(events, user_keys, item_keys, moments, reranked, slate_ids)
            if len(rows := np.flatnonzero(logged & (moments.outcomes >= SKIPPED))):
                logged_users = [user_ids[user] for user in events["user"][rows].tolist()]
                log = make_piece(logged_users, self.reranker.model_version, notes.take(rows), moments, rows)
        changed = self._collect_changes(user_ids, changes, moments, reranked)
        counts = np.bincount(moments.outcomes, minlength=len(OUTCOMES))
        return Result(slates or [], dead_letters, changed, log, counts, moments, reranked)

    def _order_slates(
        self,
        questions: Sequence[Question],
        moments: Moments,
        user_ids: list[str],
        user_keys: Array,
        events: Array,
    ) -> tuple[list[Question], list[str], Orders]:
        """Every request gets a slate, and so does every consumed watch unless its variant says otherwise."""
        experiment, orders = self.reranker.experiment, self.reranker.new_orders()
        answered, slate_ids = [], []
        variants, users = experiment.assign(user_ids), events["user"].tolist()
        outcomes, keys = moments.outcomes.tolist(), user_keys.tolist()
        for question in questions:
            event, message = question.event, question.message
            variant = variants[users[event]]
            if outcomes[event] == REQUESTED or (
                outcomes[event] == CONSUMED and experiment.configs[variant].on_watch
            ):
                orders.add(event, variant, question.key, message if type(message) is Request else None)
                slate_ids.append(question.slate_id or f"{question.key ^ keys[event]:016x}")
                answered.append(question)
        return answered, slate_ids, orders

    def _collect_changes(
        self, user_ids: list[str], changes: Changes, moments: Moments, reranked: Reranked
    ) -> dict[str, ChangedUser]:
        users = np.flatnonzero(changes.last_event >= 0)
        if not len(users):
            return {}
        events = changes.last_event[users]
        rows, tops = np.empty(len(users), LIVE_ROW), reranked.composed.tops.take(events, axis=0)
        numbers = rows.view(np.float64).reshape(len(users), -1)
        numbers[:, :_LIVE_PROFILE] = moments.profiles.view(np.float64).reshape(-1, len(FEATURES))[
            events, :_LIVE_PROFILE
        ]
        _fill_priors(rows, reranked.heads.explore[events], tops)
        rows["top_topics"], rows["top_topic_probabilities"] = (
            tops["intent"][:, TOPIC],
            tops["probability"][:, TOPIC],
        )
        rows["top_creators"] = tops["intent"][:, CREATOR]
        rows["top_creator_probabilities"] = tops["probability"][:, CREATOR]
        states, starts = changes.words[: changes.starts[-1]].tobytes(), (8 * changes.starts).tolist()
        version, has_events = self.reranker.model_version, changes.has_events.tolist()
        return {
            user_ids[user]: ChangedUser(
                states[starts[user] : starts[user + 1]], row if has_events[user] else None, version
            )
            for user, row in zip(users.tolist(), rows.view(f"V{LIVE_ROW.itemsize}").tolist(), strict=True)
        }


def _fill_priors(rows: Array, explore: Array, tops: Array) -> None:
    rows["exploration"] = explore
    for length, name in enumerate(LENGTH_PRIORS):
        rows[name] = tops["probability"][:, VISIT_LENGTH, length]


def _note_events(
    events: Array,
    user_keys: Array,
    item_keys: Array,
    moments: Moments,
    reranked: Reranked,
    slate_ids: list[str],
) -> Array:
    notes = np.zeros(len(events), NOTE)
    # Heartbeats differ only in their times, so those are part of a row's identity.
    heartbeat = np.where(events["playback"], events["playback"] ^ events["watch_s"].view(np.int64), 0)
    notes["row_id"] = (user_keys ^ events["key"] ^ heartbeat) + events["time_ms"]
    notes["user_key"], notes["item_key"] = user_keys, item_keys * (events["kind"] == WATCH)
    notes["time_ms"], notes["from_slate"], notes["outcome"] = (
        events["time_ms"],
        events["from_slate"],
        moments.outcomes,
    )
    notes["slate_key"][reranked.jobs["event"]] = list(map(text_key, slate_ids))
    _fill_priors(notes, reranked.heads.explore, reranked.composed.tops)
    return notes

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
from slatewise.features.keys import text_key
from slatewise.features.log_rows import NOTE, LogPiece, make_piece
from slatewise.features.moments import Applier, Changes, Moments
from slatewise.features.profile import DIVERSITY_FEATURES, FEATURES, SESSION_FEATURES
from slatewise.features.state import StateConfig
from slatewise.features.views import LENGTH_PRIORS, LIVE_ROW
from slatewise.models.orders import Orders, Variants
from slatewise.models.reranker import Reranked
from slatewise.models.serving import Serving
from slatewise.models.slate_config import Experiment
from slatewise.workers.batches import Batch, DeadLetter, Question
from slatewise.workers.slate_writer import OutgoingSlate, SlateWriter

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
    # How it came about, for metrics and evaluation.
    batch: Batch
    moments: Moments
    reranked: Reranked

    @property
    def outcome_counts(self) -> Array:
        return np.bincount(self.moments.outcomes, minlength=len(OUTCOMES))


class Engine:
    def __init__(
        self, state: StateConfig, intents: IntentsConfig, experiment: Experiment, *, logs: bool, backfill: bool
    ) -> None:
        self.catalog = Catalog(intents)
        self.serving = Serving(self.catalog)
        self._applier = Applier(state, self.catalog, backfill)
        self._experiment, self._variants = experiment, Variants(experiment.configs, intents.families)
        self._writer = SlateWriter(self.catalog, experiment.names)
        self._logs = logs
        self.slates_on_watch = any(config.on_watch for config in experiment.configs)

    def add_items(self, items: Sequence[Description]) -> None:
        self.serving.take_in(self.catalog.add(items))

    def run(self, batch: Batch, states: Sequence[bytes]) -> Result:
        """`states` is parallel to the batch's users. A new user's is empty."""
        moments, changes = self._applier.apply(batch.events, batch.item_keys, states)
        heads = self.serving.predict(moments)
        answered, slate_ids, orders = self._order_slates(batch, moments)
        reranked = Reranked(self.catalog, self.serving, moments, heads, batch.user_keys, orders)
        slates, dead_letters = self._writer.write(answered, slate_ids, moments, reranked, self.serving.model_version)
        changed = self._collect_changes(batch.user_ids, changes, moments, reranked)
        log = self._log(batch, moments, reranked, slate_ids) if self._logs else None
        return Result(slates, dead_letters, changed, log, batch, moments, reranked)

    def _order_slates(self, batch: Batch, moments: Moments) -> tuple[list[Question], list[str], Orders]:
        """Every request gets a slate, and so does every consumed watch unless its variant says otherwise."""
        orders, configs = Orders(self._variants, self.serving.built_in_source), self._variants.configs
        answered, slate_ids = [], []
        variants, users = self._experiment.assign(batch.user_ids), batch.events["user"].tolist()
        outcomes, user_keys = moments.outcomes.tolist(), batch.user_keys.tolist()
        for question in batch.questions:
            event = question.event
            variant = variants[users[event]]
            if outcomes[event] == REQUESTED or (outcomes[event] == CONSUMED and configs[variant].on_watch):
                orders.add(event, variant, question.key, question.wish)
                slate_ids.append(question.slate_id or f"{question.key ^ user_keys[event]:016x}")
                answered.append(question)
        return answered, slate_ids, orders

    def _collect_changes(
        self, user_ids: list[str], changes: Changes, moments: Moments, reranked: Reranked
    ) -> dict[str, ChangedUser]:
        users = np.flatnonzero(changes.last_event >= 0)
        if not len(users):
            return {}
        events = changes.last_event[users]
        rows, tops = np.empty(len(users), LIVE_ROW), reranked.tops.take(events, axis=0)
        profiles = moments.profiles.view(np.float64).reshape(-1, len(FEATURES))
        rows.view(np.float64).reshape(len(users), -1)[:, :_LIVE_PROFILE] = profiles[events, :_LIVE_PROFILE]
        _fill_priors(rows, reranked.heads.explore[events], tops)
        for name, family in (("topic", TOPIC), ("creator", CREATOR)):
            rows[f"top_{name}s"] = tops["intent"][:, family]
            rows[f"top_{name}_probabilities"] = tops["probability"][:, family]
        states, starts = changes.words[: changes.starts[-1]].tobytes(), (8 * changes.starts).tolist()
        version, has_events = self.serving.model_version, changes.has_events.tolist()
        return {
            user_ids[user]: ChangedUser(
                states[starts[user] : starts[user + 1]], row if has_events[user] else None, version
            )
            for user, row in zip(users.tolist(), rows.view(f"V{LIVE_ROW.itemsize}").tolist(), strict=True)
        }

    def _log(self, batch: Batch, moments: Moments, reranked: Reranked, slate_ids: list[str]) -> LogPiece | None:
        if not len(rows := np.flatnonzero(batch.logged & (moments.outcomes >= SKIPPED))):
            return None
        events, notes = batch.events, np.zeros(len(batch.events), NOTE)
        # Heartbeats may differ in nothing but the seconds watched.
        heartbeat = np.where(events["playback"], events["playback"] ^ events["watch_s"].view(np.int64), 0)
        notes["row_id"] = (batch.user_keys ^ events["key"] ^ heartbeat) + events["time_ms"]
        notes["user_key"], notes["item_key"] = batch.user_keys, batch.item_keys * (events["kind"] == WATCH)
        notes["time_ms"], notes["from_slate"], notes["outcome"] = (
            events["time_ms"],
            events["from_slate"],
            moments.outcomes,
        )
        notes["slate_key"][reranked.jobs["event"]] = list(map(text_key, slate_ids))
        _fill_priors(notes, reranked.heads.explore, reranked.tops)
        user_ids = [batch.user_ids[user] for user in events["user"][rows].tolist()]
        return make_piece(user_ids, self.serving.model_version, notes.take(rows), moments, rows)


def _fill_priors(rows: Array, explore: Array, tops: Array) -> None:
    rows["exploration"] = explore
    for length, name in enumerate(LENGTH_PRIORS):
        rows[name] = tops["probability"][:, VISIT_LENGTH, length]

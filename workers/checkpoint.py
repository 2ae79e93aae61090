"""The engine joined to the store: a cache of users, and the checkpoint that makes their changes last.

This keeps the promise that each event affects features exactly once, and each slate is delivered at least
once. The worker, the replay and the crash simulation all run through it. docs/operations.md has the reasons.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa

from slatewise.features.errors import RewindError
from slatewise.features.events import FORGOTTEN
from slatewise.features.log_rows import LogPiece, to_table
from slatewise.features.state import check_format
from slatewise.features.store import Stored, UserStore, Writes, new_version
from slatewise.features.views import LIVE_ROW, LiveFeatures
from slatewise.workers.batches import MAX_BATCH_EVENTS, Batch, Chunk, DeadLetter, split_records
from slatewise.workers.engine import ChangedUser, Engine, Result

_MAX_PENDING_EVENTS = 500_000
_MAX_WRITE_ROUNDS = 50
_USERS_PER_WRITE = 4096


@dataclass(frozen=True)
class Output:
    """What to send. The next checkpoint waits for its delivery."""

    dead_letters: list[DeadLetter]
    result: Result | None = None


class Pipeline:
    def __init__(self, engine: Engine, store: UserStore, cache_users: int) -> None:
        self.engine, self.store = engine, store
        #: Whether other workers may be writing our users, so that cached ones must be checked before use.
        self.shares_users = False
        self.conflicts = 0
        #: Source to the offset of its next record.
        self.offsets: dict[str, int] = {}
        self._cache_users = cache_users
        self._loaded: OrderedDict[str, Stored] = OrderedDict()  # as in the store, least recently used first
        self._changed: dict[str, ChangedUser] = {}
        self._applied: list[Batch] = []  # since the last checkpoint, in case a user must be done again
        self._forgotten: set[str] = set()  # since the last checkpoint
        self._pending_events = 0
        self._log: list[LogPiece] = []

    def resume(self, sources: Sequence[str]) -> dict[str, int]:
        """Forget everything since the last checkpoint, and clean users too: the store may have gone back.

        Returns the offset below which the store holds each source, where it knows one.
        """
        self.offsets, self._changed, self._applied, self._log, self._pending_events = {}, {}, [], [], 0
        self._loaded.clear()
        self._forgotten.clear()
        return self.store.resume(sources)

    def process(self, chunks: Iterable[Chunk], arrival_ms: int) -> Iterator[Output]:
        """Apply records. Call `advance` once all of the output is on its way."""
        dead_letters: list[DeadLetter] = []
        check_user = self.store.naming.check_user_id if self.store.naming.entity_type != "string" else None
        for run in split_records(
            chunks, arrival_ms, self.engine.catalog, dead_letters, check_user, self.engine.slates_on_watch
        ):
            if isinstance(run, Batch):
                result = self._run(run)
                yield Output(result.dead_letters, result)
            else:
                self.engine.add_items(run)
        if dead_letters:
            yield Output(dead_letters)

    def advance(self, offsets: Mapping[str, int]) -> None:
        self.offsets |= offsets

    def refresh(self, user_ids: Sequence[str]) -> None:
        """Have these users' stored priors computed again, by the models that are served now."""
        for start in range(0, len(user_ids), MAX_BATCH_EVENTS):
            self._run(Batch.refresh(user_ids[start : start + MAX_BATCH_EVENTS]))

    def drop(self, user_ids: Iterable[str]) -> None:
        """Take users out of the cache. Call it right after a checkpoint, when none is changed."""
        for user_id in user_ids:
            self._loaded.pop(user_id, None)

    def recent_users(self, count: int) -> list[str]:
        return list(islice(reversed(self._loaded), count))

    @property
    def is_full(self) -> bool:
        """A changed user is never evicted, so a full cache calls for a checkpoint."""
        overflow = len(self._loaded) - self._cache_users
        return overflow > self._cache_users // 4 or self._pending_events > _MAX_PENDING_EVENTS

    def take_log(self) -> pa.Table | None:
        pieces, self._log = self._log, []
        return to_table(pieces, self.engine.catalog.families) if pieces else None

    @contextmanager
    def checkpoint(self) -> Iterator[pa.Table | None]:
        """In the body, deliver the feature log that this yields, and await all earlier output.

        Only then are the users written, and after them the offsets. Commit `offsets` afterwards. Process
        nothing meanwhile, and after any error call `resume`.
        """
        yield self.take_log()
        for _ in range(_MAX_WRITE_ROUNDS):
            if not (conflicts := self._write_users()):
                break
            self.conflicts += len(conflicts)
            self._apply_again(conflicts)
        else:
            raise RewindError("other workers keep changing the same users")
        self.store.write_offsets(self.offsets)
        self._applied, self._forgotten, self._pending_events = [], set(), 0
        for _ in range(len(self._loaded) - self._cache_users):
            self._loaded.popitem(last=False)

    def _run(self, batch: Batch) -> Result:
        result = self.engine.run(batch, self._load(batch.user_ids))
        if result.changed:
            self._changed |= result.changed
            self._applied.append(replace(batch, questions=()))
            forgotten = batch.events["user"][result.moments.outcomes == FORGOTTEN]
            self._forgotten.update(batch.user_ids[user] for user in forgotten.tolist())
        if result.log:
            self._log.append(result.log)
        self._pending_events += len(batch.events)
        return result

    def _load(self, user_ids: list[str]) -> list[bytes]:
        """Each user's current state, with one read for those that are missing or may be stale."""
        loaded, changed = self._loaded, self._changed
        fresh = changed if self.shares_users else loaded
        if wanted := [user_id for user_id in user_ids if user_id not in fresh]:
            known = [loaded[user_id].version if user_id in loaded else b"" for user_id in wanted]
            for user_id, stored in zip(wanted, self.store.read(wanted, known), strict=True):
                if stored is not None:
                    if stored.version:
                        check_format(user_id, stored.state)
                    loaded[user_id] = stored
        for user_id in user_ids:
            loaded.move_to_end(user_id)
        return self._states(user_ids)

    def _states(self, user_ids: list[str]) -> list[bytes]:
        return [(self._changed.get(user_id) or self._loaded[user_id]).state for user_id in user_ids]

    def _write_users(self) -> set[str]:
        """Write every changed user, and return those whom someone else changed first."""
        changed, self._changed = self._changed, {}
        # Only a write with no features erases the materialized ones, so a user who is back already needs one too.
        for user_id in self._forgotten & changed.keys():
            if changed[user_id].features and (stored := self._loaded[user_id]).version:
                self.store.write(Writes([user_id], [stored.version], [stored.state]), stored.version)
        version, conflicts = new_version(), set()
        active = [user_id for user_id, user in changed.items() if user.features]
        groups = [active[start : start + _USERS_PER_WRITE] for start in range(0, len(active), _USERS_PER_WRITE)]
        if len(active) < len(changed):
            groups.append([user_id for user_id, user in changed.items() if not user.features])
        for user_ids in groups:
            states, features, model_versions = zip(*map(changed.__getitem__, user_ids), strict=True)
            live = None
            if features[0]:
                rows = np.frombuffer(b"".join(features), LIVE_ROW)
                live = LiveFeatures(rows, model_versions, self.engine.catalog.intent_names)
            writes = Writes(user_ids, [self._loaded[user_id].version for user_id in user_ids], states, live)
            conflicts.update(self.store.write(writes, version))
            self._loaded.update(zip(user_ids, [Stored(version, state) for state in states], strict=True))
        for user_id in conflicts:
            del self._loaded[user_id]
        return conflicts

    def _apply_again(self, conflicts: set[str]) -> None:
        """Reload these users, and apply their events since the last checkpoint to what the store has now."""
        self._load(list(conflicts))
        for batch in self._applied:
            if (again := batch.changes_of(conflicts)).user_ids:
                self._changed |= self.engine.run(again, self._states(again.user_ids)).changed

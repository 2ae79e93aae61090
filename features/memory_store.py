"""A store that lasts as long as the process, for evaluation and for replays inside tests."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from slatewise.features.store import ABSENT, Naming, Stored, UserStore, Writes
from slatewise.features.views import LiveFeatures


class MemoryStore(UserStore):
    def __init__(self, naming: Naming) -> None:
        self.naming = naming
        self.users: dict[str, Stored] = {}
        self.offsets: dict[str, int] = {}
        self.rows: dict[str, tuple[LiveFeatures, int]] = {}

    def resume(self, sources: Sequence[str]) -> dict[str, int]:
        return {source: self.offsets[source] for source in sources if source in self.offsets}

    def read(self, user_ids: Sequence[str], known_versions: Sequence[bytes]) -> list[Stored | None]:
        found = [self.users.get(user_id, ABSENT) for user_id in user_ids]
        return [
            None if known and user.version == known else user for user, known in zip(found, known_versions, strict=True)
        ]

    def write(self, writes: Writes, version: bytes) -> list[str]:
        conflicts = []
        for row, (user_id, expected, state) in enumerate(zip(*writes[:3], strict=True)):
            if self.users.get(user_id, ABSENT).version != expected:
                conflicts.append(user_id)
                continue
            self.users.pop(user_id, None)
            self.rows.pop(user_id, None)
            if state:
                self.users[user_id] = Stored(version, state)
            if writes.features:
                self.rows[user_id] = writes.features, row
        return conflicts

    def write_offsets(self, offsets: Mapping[str, int]) -> None:
        self.offsets |= offsets

    def scan(self) -> Iterator[dict[str, bytes]]:
        yield {user_id: stored.version for user_id, stored in self.users.items()}

    def close(self) -> None:
        """There is nothing to close, and the contents stay readable."""

    def features(self) -> dict[str, dict[str, dict[str, Any]]]:
        """User to view to feature to value."""
        return {user_id: features.of_user(row) for user_id, (features, row) in self.rows.items()}

"""Replay events in this process, and get the slates and features back. Made for users' own tests."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson
from pydantic import BaseModel
from pydantic_core import to_json

from slatewise.features.messages import Slate
from slatewise.replaying import replay_settings
from slatewise.settings import make_settings
from slatewise.workers.assembly import make_memory_store
from slatewise.workers.engine import Result
from slatewise.workers.replay import DEAD_LETTERS_FILE, Replay
from slatewise.workers.settings import Settings

Record = Mapping[str, Any] | BaseModel | bytes


@dataclass(frozen=True)
class Refusal:
    """A dead letter."""

    line: int
    """The record's place, from 1."""
    reason: str


@dataclass(frozen=True)
class Replayed:
    slates: list[Slate]
    features: dict[str, dict[str, dict[str, Any]]]
    """User id to view to feature to value, as Feast would serve them."""
    dead_letters: list[Refusal]

    def slates_for(self, user_id: str) -> list[Slate]:
        return [slate for slate in self.slates if slate.user_id == user_id]


def replay(
    events: Iterable[Record] | str | os.PathLike[str],
    settings: Settings | Mapping[str, Any] | None = None,
    *,
    snapshot: str | os.PathLike[str] | None = None,
    models: Sequence[str] = (),
) -> Replayed:
    """Run messages, or the recording at a path, through the same engine as the worker's.

    `settings` may have dotted keys, such as `{"slates.gamma": 0}`. No settings file or variable is read, and
    no configured store is touched. `models` pins versions from `models.url`, and `snapshot` pins its own.
    """
    slates: list[Slate] = []

    def keep(result: Result) -> None:
        slates.extend(Slate.model_validate_json(slate.value) for slate in result.slates)

    with TemporaryDirectory(prefix="slatewise-") as folder:
        snapshot = Path(snapshot) if snapshot else None
        chosen = replay_settings(make_settings(settings), Path(folder), snapshot=snapshot, models=models)
        store = make_memory_store(chosen)
        with Replay(chosen, keep, store=store) as run:
            if snapshot:
                run.restore(snapshot)
            if isinstance(events, str | os.PathLike):
                run.play_file(Path(events))
            elif lines := [event if isinstance(event, bytes) else to_json(event) for event in events]:
                run.play("events", [(list(range(1, len(lines) + 1)), lines)])
        path = Path(folder, DEAD_LETTERS_FILE)
        entries = map(orjson.loads, path.read_bytes().splitlines() if path.exists() else ())
        return Replayed(slates, store.features(), [Refusal(entry["line"], entry["reason"]) for entry in entries])

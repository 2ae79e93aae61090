"""Snapshots: every user's state and the models being served, as JSON Lines, for a replay to start from."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Literal

import orjson
from pydantic import BaseModel

from slatewise.features.errors import SlatewiseError
from slatewise.features.state import check_format, stored_offsets
from slatewise.features.store import UserStore, Writes, new_version
from slatewise.models.files import Kind
from slatewise.workers.recordings import read_lines, write_lines


class SnapshotHeader(BaseModel):
    type: Literal["snapshot"]
    slatewise_format: Literal[1]
    models: dict[Kind, str]


def write_snapshot(
    path: Path, store: UserStore, models: dict[Kind, str], rename: Callable[[str], str]
) -> dict[str, dict[int, int]]:
    """Returns the offsets that each user's state already reflects, by source key."""
    applied = {}
    with write_lines(path) as file:
        file.write(
            SnapshotHeader(type="snapshot", slatewise_format=1, models=models).model_dump_json().encode() + b"\n"
        )
        for page in store.scan():
            user_ids = [user_id for user_id in page if user_id not in applied]  # a scan may repeat itself
            for user_id, stored in zip(user_ids, store.read(user_ids, [b""] * len(user_ids)), strict=True):
                if stored and stored.state:
                    applied[user_id] = stored_offsets(check_format(user_id, stored.state))
                    file.write(
                        orjson.dumps({"user_id": rename(user_id), "state": b64encode(stored.state).decode()}) + b"\n"
                    )
    return applied


def _open(path: Path) -> tuple[SnapshotHeader, Iterator[list[bytes]]]:
    batches = (lines for _, lines in read_lines(path))
    first = next(batches, [b""])
    try:
        return SnapshotHeader.model_validate_json(first[0]), chain([first[1:]], batches)
    except ValueError:
        raise SlatewiseError(f"{path} is not a snapshot that this release can read") from None


def snapshot_models(path: Path) -> dict[Kind, str]:
    return _open(path)[0].models


def restore_snapshot(path: Path, store: UserStore) -> list[str]:
    """Write the users' states into a store that does not have them, and return their ids. They have no features yet."""
    restored: list[str] = []
    for lines in _open(path)[1]:
        try:
            states = {entry["user_id"]: b64decode(entry["state"]) for entry in map(orjson.loads, lines)}
        except (ValueError, KeyError, TypeError):
            raise SlatewiseError(f"the snapshot {path} is damaged") from None
        writes = Writes(list(states), [b""] * len(states), [check_format(*user) for user in states.items()])
        if conflicts := store.write(writes, new_version()):
            raise SlatewiseError(f"the store already has the user {conflicts[0]!r}: use a new data directory")
        restored += states
    return restored

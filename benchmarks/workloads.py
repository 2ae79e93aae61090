"""Made-up input of any size: a skewed catalogue, users with tastes, and a ranker's candidates."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import orjson

from slatewise.features.compiled import Array
from slatewise.settings import make_settings
from slatewise.workers.assembly import make_memory_store
from slatewise.workers.replay import Replay

#: (key, value)
Record = tuple[bytes, bytes]
_START_MS = 1_735_689_600_000
_TASTES = 64


class Workload:
    def __init__(self, items: int = 10_000, topics: int = 50, seed: int = 0) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._size, self._clock_ms, self._requests = items, _START_MS, 0
        self._topics = (topics * rng.random((items, 3)) ** 2).astype(int)
        self._topics[np.arange(items), 0] = np.arange(items) % _TASTES * topics // _TASTES
        self._topic_counts = rng.integers(1, 4, items)

    def items(self) -> list[Record]:
        durations = self._rng.lognormal(4.5, 1, self._size).round(1).tolist()
        return _records(
            "item_id",
            (
                {
                    "type": "item",
                    "item_id": f"item-{n}",
                    "creator_id": f"creator-{n % max(self._size // 5, 1)}",
                    "topics": [f"topic-{topic}" for topic in topics[:count]],
                    "duration_s": durations[n],
                }
                for n, (topics, count) in enumerate(
                    zip(self._topics.tolist(), self._topic_counts.tolist(), strict=True)
                )
            ),
        )

    def watches(self, count: int, users: int, skip_share: float = 0.3) -> list[Record]:
        who = self._rng.integers(users, size=count)
        seconds = np.where(self._rng.random(count) < skip_share, 0.5, self._rng.uniform(8, 90, count)).round(1)
        columns = (who.tolist(), self._picks(who).tolist(), self._times(count), seconds.tolist())
        return _records(
            "user_id",
            (
                {
                    "type": "watch",
                    "user_id": f"user-{user}",
                    "item_id": f"item-{item}",
                    "timestamp": at,
                    "watch_s": watch_s,
                }
                for user, item, at, watch_s in zip(*columns, strict=True)
            ),
        )

    def requests(self, count: int, users: int, candidates: int = 100, explain: bool = False) -> list[Record]:
        who = self._rng.integers(users, size=count)
        # A stride that shares no factor with the catalogue's size keeps a request's candidates distinct.
        picks = (self._picks(who)[:, None] + 97 * np.arange(candidates)) % self._size
        scores = -np.sort(-self._rng.lognormal(-3, 0.4, picks.shape), axis=1).round(5)
        first, self._requests = self._requests, self._requests + count
        return _records(
            "user_id",
            (
                {"type": "request", "user_id": f"user-{user}", "timestamp": at, "request_id": str(first + n)}
                | {"item_ids": [f"item-{item}" for item in picks[n].tolist()], "scores": scores[n].tolist()}
                | ({"explain": True} if explain else {})
                for n, (user, at) in enumerate(zip(who.tolist(), self._times(count), strict=True))
            ),
        )

    def _picks(self, users: Array) -> Array:
        """Popular items more often, and half of the time from the user's own part of the catalogue."""
        ranks = (self._size * self._rng.random(len(users)) ** 3).astype(int)
        own = (ranks // _TASTES * _TASTES + users % _TASTES) % self._size
        return np.where(self._rng.random(len(users)) < 0.5, own, ranks)

    def _times(self, count: int) -> list[int]:
        self._clock_ms += 50 * count
        return list(range(self._clock_ms - 50 * count, self._clock_ms, 50))


def _records(key: str, messages: Iterable[dict[str, object]]) -> list[Record]:
    return [(str(message[key]).encode(), orjson.dumps(message)) for message in messages]


def write_recording(path: Path, records: Iterable[Record]) -> Path:
    with path.open("wb") as file:
        file.writelines(value + b"\n" for _, value in records)
    return path


def train_models(folder: Path, items: list[Record], watches: list[Record]) -> Path:
    """One model of each kind. The network does the same work whichever of its heads are served."""
    settings = make_settings({"data_dir": folder, "slates.on_watch": False, "training.min_examples": len(watches) // 4})
    if not (folder / "models").exists():
        settings = make_settings(settings, {"training.interval": 0, "training.candidates.enabled": False})
        folder.mkdir(parents=True, exist_ok=True)
        with Replay(settings, store=make_memory_store(settings)) as replay:
            replay.play_file(write_recording(folder / "history.jsonl", items + watches))
            replay.train("candidates")
            assert replay.loader.intent
            assert replay.loader.candidates
    return folder / "models"

"""The pipeline that a good engineer would assemble instead, as fast as its public APIs allow.

Quix Streams keeps each user's state, with orjson. At each of its checkpoints a sink runs our own network on
the whole batch, diversifies with pyversity's DPP, and pushes the changed users to Feast's Redis store.
It is spared some of our work: it has no changelog topic, no feature log, and validates nothing.

python -m benchmarks.peer BROKER FETCH_WAIT_MS REDIS_PORT FOLDER MODELS COMMIT_INTERVAL_S
"""

import gc
import math
import sys
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
import pyversity
import torch
from feast import Entity, FeatureStore, FeatureView, Field, FileSource, PushSource, RepoConfig, ValueType
from feast.types import Array, Float64, Int64, String
from quixstreams import Application
from quixstreams.models import TopicAdmin, TopicConfig
from quixstreams.sinks import BatchingSink

from benchmarks.rig import PARTITIONS
from slatewise.features.intents import BUILT_IN_FAMILIES, COMPONENTS
from slatewise.features.views import LIVE_VIEWS
from slatewise.models.dcn import INPUTS
from slatewise.settings import make_settings
from slatewise.workers.assembly import make_model_loader

_HISTORY, _RECENT, _SESSION_GAP_MS, _SIZE = 200, 256, 1_800_000, 10
_TYPES = {"int": Int64, "float": Float64, "string": String, "strings": Array(String), "floats": Array(Float64)}


class Items:
    def __init__(self, path: Path) -> None:
        items = [orjson.loads(line) for line in path.read_bytes().splitlines()]
        self.facts = {i["item_id"]: (i["creator_id"], sorted(set(i["topics"])), i["duration_s"]) for i in items}
        self.rows = {item_id: row for row, item_id in enumerate(self.facts)}
        columns = {topic: n for n, topic in enumerate({t for _, topics, _ in self.facts.values() for t in topics})}
        self.vectors = np.zeros((len(items), len(columns)), np.float32)
        for row, (_, topics, _) in enumerate(self.facts.values()):
            self.vectors[row, [columns[topic] for topic in topics]] = 1

    def update(self, event: dict[str, Any], state: Any) -> dict[str, Any]:
        """Counts are kept up to date as the history moves, so that no event has to walk it."""
        user = state.get("user") or {"history": [], "recent": [], "topics": {}, "creators": {}, "watches": 0, "last": 0}
        event["user"] = user
        if event["type"] != "watch" or (key := f"{event['item_id']}@{event['timestamp']}") in user["recent"]:
            return event
        user["recent"] = [*user["recent"][1 - _RECENT :], key]
        now, (creator, topics, duration) = event["timestamp"], self.facts[event["item_id"]]
        if now - user["last"] > _SESSION_GAP_MS:
            gap = (now - user["last"]) / 1000
            user["session"] = {"start": now, "gap": gap, "watches": 0, "skips": 0, "s": 0, "done": 0, "t": [], "c": []}
        session, user["last"] = user["session"], max(now, user["last"])
        session["s"] += event["watch_s"]
        session["done"] += min(event["watch_s"] / duration, 1) if duration else 0
        if event["watch_s"] < min(7, duration):
            session["skips"] += 1
        else:
            session["watches"] += 1
            session["t"], session["c"] = list({*session["t"], *topics}), list({*session["c"], creator})
            user["watches"] += 1
            user["history"].append(event["item_id"])
            self._count(user, event["item_id"], 1)
            if len(user["history"]) > _HISTORY:
                self._count(user, user["history"].pop(0), -1)
        state.set("user", user)
        return event

    def _count(self, user: dict[str, Any], item_id: str, step: int) -> None:
        creator, topics, _ = self.facts[item_id]
        for counts, names in ((user["topics"], topics), (user["creators"], (creator,))):
            for name in names:
                counts[name] = counts.get(name, 0) + step
                if not counts[name]:
                    del counts[name]


def numbers(user: dict[str, Any]) -> list[float]:
    """The features of the session and diversity views, in their order."""
    session, topics, size = user.get("session"), user["topics"], len(user["history"])
    if not session:
        return [0] * 15
    total, plays = sum(topics.values()), session["watches"] + session["skips"]
    return [
        *(
            session["watches"],
            session["skips"],
            session["s"],
            len(session["t"]),
            len(session["c"]),
            session["done"] / plays,
        ),
        *((user["last"] - session["start"]) / 1000, session["gap"], user["last"]),
        *(min(len(topics) / max(size, 1), 1), user["watches"], size, 0.5),
        -sum(count / total * math.log(count / total) for count in topics.values()),
        1 - len(user["creators"]) / max(size, 1),
    ]


def _top(counts: dict[str, int]) -> tuple[list[str], list[float]]:
    top, total = Counter(counts).most_common(5), sum(counts.values())
    return [name for name, _ in top], [count / total for _, count in top]


class Answerer:
    """Does a batch's work. With no models, the priors are constants."""

    def __init__(
        self, items: Items, store: FeatureStore, models: str | None, send: Callable[[bytes, str], object]
    ) -> None:
        self._items, self._store, self._send = items, store, send
        model = (
            models
            and make_model_loader(make_settings({"models.url": models, "models.pin_candidates": "catalog"})).intent
        )
        self._network, self._version = (model.network.float(), model.version) if model else (None, "none")

    def handle(self, events: list[dict[str, Any]]) -> None:
        if requests := [event for event in events if event["type"] == "request"]:
            self._answer(requests)
        if changed := {event["user_id"]: event["user"] for event in events if event["type"] == "watch"}:
            self._push(changed)

    def _predict(self, rows: list[list[float]]) -> tuple[list[float], list[list[float]]]:
        if not self._network:
            return [0.5] * len(rows), [[1 / 3] * 3] * len(rows)
        inputs = np.zeros((len(rows), len(INPUTS)), np.float32)
        inputs[:, :15] = np.log1p(np.array(rows, np.float32))
        with torch.inference_mode():
            anchors = torch.zeros(len(rows)), torch.zeros(len(rows), len(BUILT_IN_FAMILIES), COMPONENTS)
            explore, mixtures = self._network(torch.from_numpy(inputs), *anchors)
            return explore.sigmoid().tolist(), mixtures[:, 2, :3].softmax(dim=1).tolist()

    def _answer(self, requests: list[dict[str, Any]]) -> None:
        rows = [numbers(request["user"]) for request in requests]
        for request, row, explore in zip(requests, rows, self._predict(rows)[0], strict=True):
            ids, scores = request["item_ids"], np.array(request["scores"], np.float32)
            if not (watched := set(request["user"]["history"])).isdisjoint(ids):
                kept = [at for at, item_id in enumerate(ids) if item_id not in watched]
                ids, scores = [ids[at] for at in kept], scores[kept]
            vectors = self._items.vectors[list(map(self._items.rows.__getitem__, ids))]
            chosen = pyversity.diversify(vectors, scores, _SIZE, "dpp", 0.4 + 0.4 * explore).indices.tolist()
            slate = {
                "slate_id": request["request_id"],
                "user_id": request["user_id"],
                "timestamp": request["timestamp"],
            }
            slate |= {"item_ids": [ids[at] for at in chosen], "priors": {"explore": explore}, "diversity_score": row[9]}
            self._send(orjson.dumps(slate), request["user_id"])

    def _push(self, users: dict[str, dict[str, Any]]) -> None:
        rows = list(map(numbers, users.values()))
        table = [
            [*row, explore, *lengths, self._version, *_top(user["topics"]), *_top(user["creators"])]
            for row, user, explore, lengths in zip(rows, users.values(), *self._predict(rows), strict=True)
        ]
        frame = pd.DataFrame(table, columns=[name for features in LIVE_VIEWS.values() for name in features])
        self._store.push("users", frame.assign(user_id=list(users), event_timestamp=datetime.now(UTC)))


class Sink(BatchingSink):
    def __init__(self, app: Application, items: Items, store: FeatureStore, models: str) -> None:
        super().__init__()
        self._producer = app.get_producer()
        self._answerer = Answerer(items, store, models, partial(self._producer.produce, "slates"))
        self._events: list[dict[str, Any]] = []

    def write(self, batch: Any) -> None:
        self._events += [item.value for item in batch]

    def flush(self) -> None:
        """Quix writes partition by partition. One batch for them all is faster."""
        super().flush()
        events, self._events = self._events, []
        self._answerer.handle(events)
        self._producer.flush()


def make_store(folder: Path, online_store: dict[str, Any]) -> FeatureStore:
    """One view of all the features, since `push` pays for each view."""
    settings = {
        "project": "peer",
        "provider": "local",
        "registry": str(folder / "registry.db"),
        "online_store": online_store,
    }
    store = FeatureStore(config=RepoConfig(**settings, entity_key_serialization_version=3))
    user = Entity(name="user_id", value_type=ValueType.STRING)
    source = PushSource(
        name="users", batch_source=FileSource(path=str(folder / "none.parquet"), timestamp_field="event_timestamp")
    )
    schema = [
        Field(name=name, dtype=_TYPES[kind]) for features in LIVE_VIEWS.values() for name, kind in features.items()
    ]
    store.apply(
        [
            user,
            FeatureView(
                name="user", entities=[user], schema=[*schema, Field(name="user_id", dtype=String)], source=source
            ),
        ]
    )
    return store


def main(broker: str, fetch_wait_ms: str, redis_port: str, folder: str, models: str, commit_interval_s: str) -> None:
    items = Items(Path(folder, "items.jsonl"))
    store = make_store(
        Path(folder), {"type": "redis", "connection_string": f"127.0.0.1:{redis_port}", "skip_dedup": True}
    )
    # At start-up Quix asks for its topics' settings, which the mock broker cannot describe.
    described = TopicConfig(PARTITIONS, 1, {"retention.ms": "-1", "retention.bytes": "-1"})
    TopicAdmin.inspect_topics = lambda _, topic_names, **__: dict.fromkeys(topic_names, described)
    app = Application(
        broker,
        consumer_group="bench",
        auto_offset_reset="earliest",
        state_dir=Path(folder, "state"),
        auto_create_topics=False,
        use_changelog_topics=False,
        commit_interval=float(commit_interval_s),
        consumer_poll_timeout=min(float(commit_interval_s), 0.1),
        consumer_extra_config={"fetch.wait.max.ms": int(fetch_wait_ms), "fetch.queue.backoff.ms": 10},
        producer_extra_config={"linger.ms": 0 if float(commit_interval_s) < 0.1 else 20},
        loglevel="WARNING",
    )
    stream = app.dataframe(app.topic("events", value_deserializer="json"))
    stream.apply(items.update, stateful=True).sink(Sink(app, items, store, models))
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
    app.run()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Simulated viewers, whose hidden intents are known, for the demo and for tests."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from slatewise.features.compiled import Array
from slatewise.workers.recordings import write_lines

Message = dict[str, Any]

TOPICS = (
    "cooking",
    "football",
    "jazz",
    "travel",
    "science",
    "comedy",
    "gardening",
    "history",
    "gaming",
    "cycling",
    "cinema",
    "design",
)
_FORMS = (
    "basics",
    "diary",
    "deep dive",
    "in five minutes",
    "live",
    "questions answered",
    "behind the scenes",
    "review",
)
_START_S = 1_735_689_600  # 2025-01-01
_DAY_S = 86_400


@dataclass(frozen=True)
class Viewer:
    user_id: str
    tastes: Array  # f8[topics]: the chance that a visit is about each
    curiosity: float  # the logit of wanting a new creator, at the start of a session
    length_s: float  # the duration that they like best

    def explore_chance(self, watches_in_session: int) -> float:
        """Viewers tire of their usual creators as a session goes on."""
        return float(1 / (1 + np.exp(-self.curiosity - 0.15 * watches_in_session)))


class Simulator:
    def __init__(self, seed: int = 0, users: int = 300, items: int = 1200, creators: int = 150) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._creators = rng.integers(creators, size=items)
        main_topics = np.where(
            rng.random(items) < 0.8, self._creators % len(TOPICS), rng.integers(len(TOPICS), size=items)
        )
        side_topics = np.where(rng.random(items) < 0.3, rng.integers(len(TOPICS), size=items), main_topics)
        self._topics = (np.eye(len(TOPICS))[main_topics] + np.eye(len(TOPICS))[side_topics]) / 2
        self._durations_s = np.round(rng.lognormal(5, 0.9, items))
        self._appeal = rng.lognormal(0, 1, items)
        self._seen = np.zeros((users, items), bool)
        self._known_creators = np.zeros((users, creators), bool)
        self._clock_s = float(_START_S)
        self._requests = 0
        self.items: list[Message] = [
            {
                "type": "item",
                "item_id": f"v{item}",
                "creator_id": f"channel-{self._creators[item]}",
                "topics": list(dict.fromkeys([TOPICS[main_topics[item]], TOPICS[side_topics[item]]])),
                "duration_s": float(self._durations_s[item]),
                "title": f"{TOPICS[main_topics[item]].title()} {_FORMS[item % len(_FORMS)]} #{item}",
            }
            for item in range(items)
        ]
        self.viewers = [
            Viewer(
                f"viewer-{user}",
                rng.dirichlet([rng.choice([0.08, 0.3, 1.0])] * len(TOPICS)),
                rng.normal(-0.5, 1.5),
                rng.lognormal(5, 0.6),
            )
            for user in range(users)
        ]

    def run(
        self, days: float, *, requests: bool = True, visit_rate: Callable[[str], float] = lambda _: 1.0
    ) -> list[Message]:
        """The next days' events, in time order. `visit_rate` gives a user's visits a day."""
        events: list[Message] = []
        for user, viewer in enumerate(self.viewers):
            free_s = self._clock_s
            for start_s in (
                np.sort(self._rng.random(self._rng.poisson(days * visit_rate(viewer.user_id)))) * days * _DAY_S
            ):
                free_s = self._visit(user, max(self._clock_s + start_s, free_s), requests, events)
        events.sort(key=lambda event: event["timestamp"])
        self._clock_s = max(self._clock_s + days * _DAY_S, events[-1]["timestamp"] / 1000 if events else 0)
        return events

    def _visit(self, user: int, now_s: float, requests: bool, events: list[Message]) -> float:
        viewer, rng = self.viewers[user], self._rng
        fit = self._appeal * np.exp(-(np.log(self._durations_s / viewer.length_s) ** 2) / 2)
        topic = rng.choice(len(TOPICS), p=viewer.tastes)
        for step in range(rng.geometric(0.2)):
            head = {"user_id": viewer.user_id, "timestamp": round(now_s * 1000)}
            if requests and step % 3 == 0:
                events.append({"type": "request", **head, **self._rank(user)})
            if rng.random() < 0.35:
                topic = rng.choice(len(TOPICS), p=viewer.tastes)
            wants_new = rng.random() < viewer.explore_chance(step)
            suits = np.where(self._known_creators[user, self._creators] != wants_new, 1, 1e-3)
            chances = (fit * (self._topics[:, topic] + 0.002) * suits * np.where(self._seen[user], 1e-9, 1)).cumsum()
            is_skip = rng.random() < 0.2
            item = rng.integers(len(chances)) if is_skip else np.searchsorted(chances, rng.random() * chances[-1])
            watch_s = rng.uniform(0.5, 4) if is_skip else max(self._durations_s[item] * rng.uniform(0.3, 1), 8)
            now_s += min(watch_s, 1200) + 2
            watched = {"item_id": f"v{item}", "watch_s": round(float(watch_s), 1), "timestamp": round(now_s * 1000)}
            events.append({"type": "watch", **head, **watched})
            if not is_skip:
                self._seen[user, item] = self._known_creators[user, self._creators[item]] = True
            now_s += 1
        return now_s

    def _rank(self, user: int, count: int = 100) -> Message:
        """A ranker of the usual kind: it knows what is popular, and overplays the user's favourite topics."""
        liking = (self._topics[self._seen[user]].sum(axis=0) + 0.5) ** 1.5
        scores = (
            self._appeal**0.7
            * (self._topics @ liking)
            * self._rng.lognormal(0, 0.15, len(self._appeal))
            * ~self._seen[user]
        )
        best = np.argsort(-scores)[:count]
        self._requests += 1
        return {
            "request_id": f"request-{self._requests}",
            "item_ids": [f"v{item}" for item in best],
            "scores": np.round(np.sqrt(scores[best] / scores.sum()), 5).tolist(),
        }


def write_recording(path: Path, messages: list[Message]) -> Path:
    with write_lines(path) as file:
        file.writelines(orjson.dumps(message) + b"\n" for message in messages)
    return path

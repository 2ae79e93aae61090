"""Through Kafka and Redis, with the models on: Slatewise, the peer and the floor, on the same input."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.results import Figure, Target
from benchmarks.rig import PARTITIONS, Cost, Rig
from benchmarks.workloads import Record, Workload, train_models
from tests.servers import wait_for

_REQUESTING_USERS, _WATCHING_USERS = 2000, 100_000
#: The peer commits as often as we checkpoint. For latency it also gets these, and its best one counts.
_COMMIT_INTERVAL_S, _QUICK_COMMIT_INTERVALS_S = 0.5, (0.01, 0.04)
_LATENCY_S, _LATENCY_FETCH_WAIT_MS = 8, 2


def _figure(name: str, cost: Cost) -> Figure:
    redis_us = 1e6 * cost.redis_cpu_s / cost.count
    return Figure(
        name, f"{cost.rate:,.0f} per CPU-s; {cost.count / cost.wall_s:,.0f} per wall-s; Redis {redis_us:.1f} us each"
    )


class Live:
    def __init__(self, folder: Path, scale: float, seed: int) -> None:
        self._workload, self._scale = Workload(seed=seed), scale
        self._items, self._history = self._workload.items(), self._workload.watches(60_000, _REQUESTING_USERS)
        self._models = train_models(folder, self._items, self._history)

    def _rig(
        self,
        who: str,
        warm_up: list[Record],
        *,
        commit_s: float = _COMMIT_INTERVAL_S,
        workers: int = 1,
        fetch_wait_ms: int = 100,
    ) -> Rig:
        rig = Rig(self._items, fetch_wait_ms)
        try:
            for _ in range(workers):
                if who == "peer":
                    rig.start_peer(self._models, commit_s)
                elif who == "floor":
                    rig.start_floor()
                else:
                    rig.start_ours({"models.url": self._models, "slates.on_watch": who == "ours, on watch"})
            if workers > 1:
                wait_for(
                    lambda: rig.log().count(f"reading {PARTITIONS // workers} partitions") >= workers, 120, rig.log
                )
            rig.send(warm_up)
            rig.drain()
        except BaseException:
            rig.close()
            raise
        return rig

    def requests(self) -> Iterator[Figure | Target]:
        """100 candidates and 10 shown; then latency, and a slate for every watch."""
        warm_up = self._history + self._workload.requests(500, _REQUESTING_USERS)
        requests, costs = self._workload.requests(round(40_000 * self._scale), _REQUESTING_USERS), {}
        for who in ("peer", "ours", "floor"):
            with self._rig(who, warm_up) as rig:
                costs[who] = rig.measure(requests)
                assert rig.slates_sent() == 500 + len(requests)
            yield _figure(f"requests, {who}", costs[who])
        yield Target("requests: times the peer's rate", costs["ours"].rate / costs["peer"].rate, 5)
        yield from self._latency(warm_up, len(requests) / costs["peer"].wall_s / 2)

        watches = self._workload.watches(len(requests), _REQUESTING_USERS, skip_share=0)
        with self._rig("ours, on watch", warm_up) as rig:
            built_in = rig.measure(watches)
        yield _figure("a slate for every watch, ours", built_in)
        yield Target("a slate for every watch: share of our request rate", built_in.rate / costs["ours"].rate, 0.5)

    def _latency(self, warm_up: list[Record], per_s: float) -> Iterator[Figure | Target]:
        paced, p99s = self._workload.requests(round(per_s * _LATENCY_S), _REQUESTING_USERS), {"peer": np.inf}
        for who, commit_s in (
            ("ours", 0),
            ("floor", 0),
            *(("peer", interval) for interval in _QUICK_COMMIT_INTERVALS_S),
        ):
            with self._rig(who, warm_up, commit_s=commit_s, fetch_wait_ms=_LATENCY_FETCH_WAIT_MS) as rig:
                p50, p99 = np.percentile(rig.latencies_ms(paced, per_s), (50, 99))
            p99s[who] = min(p99, p99s.get(who, np.inf))
            name = f"{who} committing every {1000 * commit_s:.0f} ms" if commit_s else who
            yield Figure(f"at {per_s:,.0f} a second, {name}", f"p50 {p50:.1f} ms; p99 {p99:.1f} ms")
        yield Target("p99: the peer's best over ours", p99s["peer"] / p99s["ours"], 2)

    def watches(self) -> Iterator[Figure | Target]:
        """100,000 users and no slates; then the same with two workers."""
        warm_up = self._workload.watches(2000, _WATCHING_USERS)
        watches, costs = self._workload.watches(round(300_000 * self._scale), _WATCHING_USERS), {}
        for name, who, workers in (
            ("peer", "peer", 1),
            ("ours", "ours", 1),
            ("floor", "floor", 1),
            ("two of ours", "ours", 2),
        ):
            with self._rig(who, warm_up, workers=workers) as rig:
                costs[name] = rig.measure(watches)
                yield _figure(f"watches, {name}", costs[name])
        yield Target("watches: times the peer's rate", costs["ours"].rate / costs["peer"].rate, 5)
        yield Target(
            "two workers: share of one's rate per CPU-second", costs["two of ours"].rate / costs["ours"].rate, 1 / 1.1
        )

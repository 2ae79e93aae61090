"""How time and memory grow with input of awkward shapes, with users, and with training examples."""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.commands import NO_MODEL, timed
from benchmarks.results import Figure, Target
from benchmarks.rig import Rig
from benchmarks.workloads import Record, Workload, write_recording
from tests.servers import wait_for

_TRAIN = """
import sys
from slatewise.settings import make_settings
from slatewise.workers.assembly import make_memory_store
from slatewise.workers.replay import Replay
settings = make_settings({"data_dir": sys.argv[1], "training.window": 1_100_000})
with Replay(settings, store=make_memory_store(settings)) as replay:
    replay.train("intent")
print(replay.loader.intent.manifest.examples)
"""


def shapes(folder: Path, seed: int) -> Iterator[Figure | Target]:
    """Through `replay`, with a slate for every consumed watch, at two sizes."""
    inputs: dict[str, Callable[[int], tuple[Workload, Callable[[Workload], list[Record]]]]] = {
        "one very heavy user": lambda n: (Workload(seed=seed), lambda w: w.watches(10_000 * n, 1)),
        "mostly cold users": lambda n: (Workload(seed=seed), lambda w: w.watches(10_000 * n, 10**9)),
        "100,000 then a million items": lambda n: (
            Workload(100_000 * n, seed=seed),
            lambda w: w.watches(10_000 * n, 1000),
        ),
        "10,000 topics": lambda n: (Workload(50_000, 10_000, seed), lambda w: w.watches(10_000 * n, 1000)),
        "explain on": lambda n: (
            Workload(seed=seed),
            lambda w: w.watches(1000, 100) + w.requests(2000 * n, 100, explain=True),
        ),
    }
    write_recording(folder / "first.jsonl", Workload(1).items())
    for number, (name, make) in enumerate(inputs.items()):
        runs = []
        for scale in (1, 10):
            workload, events = make(scale)
            write_recording(folder / "shape.jsonl", workload.items() + events(workload))
            # The first replay registers with Feast, which is no part of the job's growth.
            timed("replay", "first.jsonl", "--data-dir", f"shape-{number}-{scale}", cwd=folder)
            runs.append(
                timed("replay", "shape.jsonl", "--data-dir", f"shape-{number}-{scale}", cwd=folder, settings=NO_MODEL)
            )
        yield Figure(name, f"{runs[0]}; at ten times the size, {runs[1]}")
        yield Target(f"{name}: 10 over the growth in time", 10 * runs[0].cpu_s / runs[1].cpu_s, 1)


def many_users(seed: int) -> Iterator[Figure | Target]:
    """A worker on Redis, through a million users who each watch once, and then restarted."""
    workload, memory_mb = Workload(seed=seed), []
    with Rig(workload.items()) as rig:
        rig.start_ours({"slates.on_watch": False})
        rig.send(workload.watches(1, 1))
        for _ in range(10):
            memory_mb.append(rig.measure(workload.watches(100_000, 10**12, skip_share=0)).memory_mb)
        yield Figure("peak memory, by 100,000 users", " ".join(f"{mb:.0f}" for mb in memory_mb) + " MB")
        yield Target("memory at 200,000 users over that at a million", memory_mb[1] / memory_mb[-1], 0.9)
        redis = rig.redis.client
        yield Figure(
            "Redis memory for a user with one watch",
            f"{redis.info('memory')['used_memory'] / redis.dbsize():,.0f} bytes",
        )

        rig.stop_workers()
        rig.send(workload.requests(1, 1))
        started_s = time.monotonic()
        rig.start_ours({})
        wait_for(lambda: "partitions" in rig.log(), 120, rig.log)
        assigned_s = time.monotonic()
        wait_for(rig.slates_sent)
        yield Figure(
            "restart",
            f"{assigned_s - started_s:.1f} s to its partitions; {time.monotonic() - assigned_s:.2f} s more to a slate",
        )
        yield Target("restart: 10 s over the time from launch to a slate", 10 / (time.monotonic() - started_s), 1)

        before = redis.info("memory")["used_memory"]
        rig.measure(workload.watches(50_000, 100))
        yield Figure(
            "Redis memory for a user with a full history",
            f"{(redis.info('memory')['used_memory'] - before) / 100:,.0f} bytes",
        )


def training(folder: Path, seed: int) -> Iterator[Figure | Target]:
    """The intent model from nothing, in a process of its own on one thread."""
    workload = Workload(seed=seed)
    write_recording(folder / "million.jsonl", workload.items() + workload.watches(1_100_000, 20_000, skip_share=0))
    timed("replay", "million.jsonl", "--data-dir", "million", "--no-slates", cwd=folder, settings=NO_MODEL)
    run = timed("-c", _TRAIN, "million", cwd=folder, program=sys.executable)
    assert int(run.printed) >= 1_000_000
    yield Figure(f"training on {int(run.printed):,} examples", str(run))
    yield Target("training: five minutes over its time", 300 / run.wall_s, 1)
    yield Target("training: 2 GB over its peak memory", 2000 / run.memory_mb, 1)

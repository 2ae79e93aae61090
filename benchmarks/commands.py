"""Every other way in, timed as users call it: whole processes, start-up included."""

import os
import subprocess
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from benchmarks.results import Figure, Target
from benchmarks.rig import Rig
from benchmarks.workloads import Record, Workload, write_recording
from tests.deployment import SLATEWISE, variables
from tests.servers import NoidaBroker

NO_MODEL = {"training.enabled": False}
_NEWLINE = b"\n"
_PUSHED_TOGETHER = 5000


class Run(NamedTuple):
    wall_s: float
    cpu_s: float
    memory_mb: float
    printed: str

    def __str__(self) -> str:
        return f"{self.wall_s:.2f} s; CPU {self.cpu_s:.2f} s; peak {self.memory_mb:,.0f} MB"


def timed(*arguments: object, cwd: Path, settings: Mapping[str, object] | None = None, program: str = SLATEWISE) -> Run:
    """With GNU time, since a direct child of this process would inherit our own peak memory."""
    command = ["/usr/bin/time", "-f", "%e %U %S %M", "-o", cwd / "usage", program, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=variables(settings or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    wall_s, user_s, system_s, peak_kb = map(float, (cwd / "usage").read_text().split())
    return Run(wall_s, user_s + system_s, peak_kb / 1024, done.stdout)


class _State(dict[str, Any]):
    set = dict.__setitem__


def _plain_loop(folder: Path, recording: Path) -> float:
    """The CPU time of orjson, pyversity and Feast's `push` in batches, less their start-up."""
    from benchmarks.peer import Answerer, Items, make_store

    folder.mkdir()
    items, states = Items(folder.parent / "items.jsonl"), dict[str, _State]()
    store, started_s = make_store(folder, {"type": "sqlite", "path": str(folder / "online.db")}), time.process_time()
    with recording.open("rb") as lines, (folder / "slates.jsonl").open("wb") as out:
        answerer = Answerer(items, store, None, lambda slate, _: out.write(slate + b"\n"))
        events = (event for event in map(orjson.loads, lines) if event["type"] != "item")
        while batch := list(islice(events, _PUSHED_TOGETHER)):
            answerer.handle([items.update(event, states.setdefault(event["user_id"], _State())) for event in batch])
    return time.process_time() - started_s


def replay_against_a_loop(folder: Path, seed: int) -> Iterator[Figure | Target]:
    """On SQLite, with no model. Our time includes starting up in a folder that is already a Feast repo."""
    workload = Workload(seed=seed)
    items = workload.items()
    write_recording(folder / "items.jsonl", items)
    inputs = {
        "watches": workload.watches(200_000, 20_000),
        "requests": workload.watches(20_000, 1000) + workload.requests(80_000, 1000),
    }
    for name, events in inputs.items():
        recording, settings = (
            write_recording(folder / f"{name}.jsonl", items + events),
            NO_MODEL | {"slates.on_watch": False},
        )
        timed("replay", "items.jsonl", "--data-dir", f"ours-{name}", cwd=folder)
        ours = timed(
            "replay", recording, "--data-dir", f"ours-{name}", "--out", "slates.jsonl", cwd=folder, settings=settings
        )
        loop_s = _plain_loop(folder / f"loop-{name}", recording)
        yield Figure(
            f"replay of {name}", f"ours {len(events) / ours.cpu_s:,.0f} per CPU-s; the loop {len(events) / loop_s:,.0f}"
        )
        yield Target(f"replay of {name}: times the loop's rate", loop_s / ours.cpu_s, 3)


def _write_table(path: Path, records: list[Record]) -> None:
    messages = [orjson.loads(value) for _, value in records]
    columns = [name for name in messages[0] if name != "type"]
    cells = (["|".join(m[name]) if name == "topics" else str(m[name]) for name in columns] for m in messages)
    path.write_text("\n".join(map(",".join, [columns, *cells])))


def every_command(folder: Path, seed: int) -> Iterator[Figure | Target]:
    yield Target("--help: 0.3 s over its time", 0.3 / min(timed("--help", cwd=folder).wall_s for _ in range(3)), 1)
    os.environ["NUMBA_CACHE_DIR"] = str(folder / "nothing-compiled")
    first = timed("demo", cwd=folder)
    del os.environ["NUMBA_CACHE_DIR"]
    yield Figure("demo, compiling its kernels", str(first))
    yield Target("demo: a minute over its time", 60 / first.wall_s, 1)
    for count in (20_000, 200_000):
        workload, work = Workload(count // 20, seed=seed), folder / f"commands-{count}"
        work.mkdir()
        _write_table(work / "items.csv", workload.items())
        _write_table(work / "watches.csv", workload.watches(count, count // 50))
        broker = NoidaBroker(work / "broker")
        settings = NO_MODEL | {"kafka.bootstrap_servers": broker.address}
        try:
            for command in (
                "import --watches watches.csv --items items.csv -o events.jsonl",
                "check events.jsonl",
                "replay events.jsonl --data-dir data --out slates.jsonl",
                "diff slates.jsonl slates.jsonl",
                "publish events.jsonl",
                "record -o recorded.jsonl",
                "inspect user-1 --data-dir data",
                f"evaluate events.jsonl --set training.enabled=true --samples {count // 20}",
            ):
                yield Figure(
                    f"{command.split()[0]}, {count:,} watches",
                    str(timed(*command.split(), cwd=work, settings=settings)),
                )
        finally:
            broker.close()


def one_recording(folder: Path, recording: Path | None) -> Iterator[Figure]:
    """A real recording, with a slate for every consumed watch: replayed, and through Kafka and Redis to a worker."""
    if not recording:
        yield Figure("passed over", "give --recording")
        return
    messages = [(orjson.loads(line), line) for line in recording.read_bytes().splitlines()]
    items = [(m["item_id"].encode(), line) for m, line in messages if m["type"] == "item"]
    events = [(m["user_id"].encode(), line) for m, line in messages if m["type"] != "item"]

    def rates(cpu_s: float, slates: int) -> str:
        return f"{len(events) / cpu_s:,.0f} events and {slates / cpu_s:,.0f} slates per CPU-s"

    for name, settings in (("no model", NO_MODEL), ("training as it goes", {})):
        run = timed(
            "replay", recording.resolve(), "--data-dir", name, "--out", "out.jsonl", cwd=folder, settings=settings
        )
        yield Figure(
            f"replay, {name}", f"{rates(run.cpu_s, (folder / 'out.jsonl').read_bytes().count(_NEWLINE))}; {run}"
        )
    for name, models in (("no model", "none"), ("both models", "training as it goes/models")):
        with Rig(items) as rig:
            rig.start_ours({"models.url": folder / models})
            rig.send(events[:1])
            cost = rig.measure(events[1:])
            yield Figure(f"worker, {name}", f"{rates(cost.cpu_s, rig.slates_sent())}; peak {cost.memory_mb:,.0f} MB")

"""Run the speed benchmarks, and exit 1 if a target is missed. docs/performance.md has the method."""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import argparse
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import commands, growth
from benchmarks.kernel import kernel
from benchmarks.live import Live
from benchmarks.results import Figure, Target


def main() -> int:
    parts: dict[str, Callable[[], Iterator[Figure | Target]]] = {
        "kernel": lambda: kernel(options.seed),
        "requests": lambda: live().requests(),
        "watches": lambda: live().watches(),
        "replay": lambda: commands.replay_against_a_loop(folder, options.seed),
        "commands": lambda: commands.every_command(folder, options.seed),
        "shapes": lambda: growth.shapes(folder, options.seed),
        "users": lambda: growth.many_users(options.seed),
        "recording": lambda: commands.one_recording(folder, options.recording),
        "training": lambda: growth.training(folder, options.seed),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--seed", type=int, default=1, help="of the input")
    parser.add_argument("--scale", type=float, default=1, help="on the number of events sent through Kafka")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep trained models between runs")
    parser.add_argument("--recording", type=Path, help="real input, for the part `recording`")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no such part: {min(unknown)}")

    missed = 0
    with TemporaryDirectory(prefix="slatewise-bench-") as scratch:
        folder = Path(scratch)
        live = cache(lambda: Live((options.keep or folder) / f"live-{options.seed}", options.scale, options.seed))
        for name in options.parts or parts:
            print(f"\n{name}", flush=True)
            for line in parts[name]():
                print(f"  {line}", flush=True)
                missed += isinstance(line, Target) and not line.is_met
    return int(missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())

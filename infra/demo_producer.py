"""Publish simulated viewing that ends now, to the Kafka that the SLATEWISE_ variables name."""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from slatewise.simulator import Simulator, write_recording


def main(
    days: Annotated[float, typer.Option(min=0.1, help="How much viewing to simulate.")],
    speed: Annotated[float, typer.Option(help="How many times faster than life to send it.")],
) -> None:
    simulator = Simulator()
    events, now_ms = simulator.run(days), round(time.time() * 1000)
    # With the same times and ids, a second run would be taken for duplicates of the first.
    shift_ms = now_ms - events[-1]["timestamp"]
    for event in events:
        event["timestamp"] += shift_ms
        if "request_id" in event:
            event["request_id"] += f"-{now_ms}"
    with TemporaryDirectory() as folder:
        recording = write_recording(Path(folder, "demo.jsonl"), simulator.items + events)
        publish = [sys.executable, "-m", "slatewise", "publish", str(recording), f"--speed={speed}"]
        raise typer.Exit(subprocess.call(publish))


if __name__ == "__main__":
    typer.run(main)

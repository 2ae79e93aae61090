"""The whole loop on simulated viewers: a recording, features in Feast, training, slates and a report."""

import shutil
from itertools import zip_longest
from pathlib import Path

from slatewise.evaluation import show_report, write_report
from slatewise.evaluation.report import ShownItem
from slatewise.evaluation.run import Evaluation, evaluation_settings
from slatewise.features.errors import SlatewiseError
from slatewise.settings import make_settings
from slatewise.simulator import Simulator, write_recording
from slatewise.terminal import progress_bar, say, show_table
from slatewise.workers.assembly import make_model_files, make_store

_DAYS = 8
_SAMPLES = 2500
_MARKER = ".slatewise-demo"


def _describe(item: ShownItem | None) -> str:
    return f"{item.title} [{', '.join(item.topics)}]{' *' if item.was_watched else ''}" if item else ""


def run_demo(folder: Path, seed: int) -> None:
    """The folder is the data directory. An earlier demo's results in it are replaced."""
    if (folder / _MARKER).exists():
        for name in ("feast", "models", "feature-log", "catalog"):
            shutil.rmtree(folder / name, ignore_errors=True)
    elif folder.exists() and any(folder.iterdir()):
        raise SlatewiseError(f"{folder} holds other files: give the demo a new folder with --out")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()

    simulator = Simulator(seed)
    recording = write_recording(folder / "recording.jsonl", simulator.items + simulator.run(_DAYS))
    say(f"Simulated {len(simulator.viewers)} viewers for {_DAYS} days, with a ranker that overplays their favourites.")
    say("Replaying them and training as it goes. The first run also compiles the kernels.")
    settings = evaluation_settings(make_settings(), folder)
    with progress_bar("replaying", 100) as progress:
        report = Evaluation(recording, settings, make_store(settings), _SAMPLES, compare_sources=False).run(progress)
    say(f"Trained and swapped in: {', '.join(make_model_files(settings).versions('intent'))}\n")

    example = report.examples[0]
    say(f"{example.user_id} last watched: {'; '.join(item.title for item in example.recent[:4])}")
    rows = [(place, *map(_describe, pair)) for place, pair in enumerate(zip_longest(example.before, example.after), 1)]
    show_table(
        "Their next slate (* they went on to watch it)", ("", "before: the ranker's order", "after: Slatewise"), rows
    )
    say()
    show_report(report, in_full=False)
    write_report(report, None, folder / "report.html")
    say(f"Next, look at a viewer in Feast: slatewise inspect {example.user_id} --data-dir {folder}")

"""The commands that run the engine with no broker."""

from pathlib import Path
from typing import Annotated

import typer

from slatewise.commands.options import (
    Broker,
    ConfigFile,
    DataDir,
    Overrides,
    Recording,
    settings_from,
    size_of,
    time_ms,
)


def replay_command(
    recording: Recording,
    data_dir: Annotated[
        Path | None,
        typer.Option(help="Keep the results here, and in the configured stores. Unset: a new temporary folder."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write the slates to this file.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 if any record is bad.")] = False,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Backfill the configured stores with the events up to this time.")
    ] = None,
    slates: Annotated[bool, typer.Option(help="Build slates after watches.")] = True,
    snapshot: Annotated[
        Path | None, typer.Option(help="Start from the users and models of `record --snapshot`.")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="VERSION", help="Serve this configured model, and train none."),
    ] = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
) -> None:
    """Run a recording through the engine: features into Feast, slates into a file."""
    import os
    from tempfile import mkdtemp

    from slatewise.replaying import finish_replay, replay_settings
    from slatewise.terminal import progress_bar, say
    from slatewise.workers.assembly import warm_up
    from slatewise.workers.recordings import write_lines
    from slatewise.workers.replay import Replay

    if not recording.exists():
        raise FileNotFoundError(2, "No such file or directory", str(recording))
    if out and (not slates or out.resolve() == recording.resolve()):
        raise typer.BadParameter("it cannot be the recording, or go with --no-slates", param_hint="--out")
    configured, until_ms = settings_from(config, overrides, data_dir), time_ms("--until", until)
    # A settings file may describe production, which a replay must not write to by accident.
    names_folder = (
        data_dir or os.environ.get("SLATEWISE_DATA_DIR") or any(o.startswith("data_dir=") for o in overrides or ())
    )
    scratch = None if names_folder or until else Path(mkdtemp(prefix="slatewise-"))
    settings = replay_settings(configured, scratch, slates=slates, snapshot=snapshot, models=models or ())
    say(f"Data directory: {settings.data_dir.resolve()}")
    if scratch and (configured.store.url or configured.feast.repo):
        say("The configured store is left alone. Give --data-dir or --until to write to it.")
    with write_lines(out or Path(os.devnull)) as file, progress_bar("replaying", size_of(recording)) as progress:
        replay = Replay(
            settings, lambda result: file.writelines(s.value + b"\n" for s in result.slates), until_ms=until_ms
        )
        with replay:
            warm_up(replay.engine)
            if snapshot:
                replay.restore(snapshot)
            replay.play_file(recording, progress)
    finish_replay(replay.summary, settings.data_dir, strict)


def inspect_command(
    user: Annotated[str, typer.Argument(help="The user's id.")],
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Ask for the slate at this time, not now.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the features and the slate as JSON.")] = False,
    data_dir: DataDir = None,
    broker: Broker = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
) -> None:
    """Show a user's session and priors, and the slate that they would get, with reasons. Changes nothing."""
    from slatewise.inspection import inspect_user, show_inspection

    inspection = inspect_user(settings_from(config, overrides, data_dir, broker), user, time_ms("--at", at))
    if as_json:
        print(inspection.model_dump_json(indent=2))
    else:
        show_inspection(inspection)


def evaluate_command(
    recording: Recording,
    json: Annotated[Path | None, typer.Option(help="Write every figure to this file.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a self-contained report page to this file.")] = None,
    samples: Annotated[int, typer.Option(min=100, help="About how many slates to judge.")] = 30_000,
    sources: Annotated[bool, typer.Option(help="Also compare candidate sources, which takes most of the time.")] = True,
    config: ConfigFile = None,
    overrides: Overrides = None,
) -> None:
    """Measure slates against the ranker's order, MMR and DPP, on a recording. Changes nothing."""
    from slatewise.evaluation import evaluate, show_report, write_report
    from slatewise.terminal import progress_bar

    settings = settings_from(config, overrides)
    with progress_bar("evaluating", 100) as progress:
        report = evaluate(recording, settings, samples=samples, compare_sources=sources, progress=progress)
    show_report(report)
    write_report(report, json, html)


def demo_command(
    folder: Annotated[
        Path, typer.Option("--out", "--data-dir", help="Where the recording, features and report go.")
    ] = Path("slatewise-demo"),
    seed: Annotated[int, typer.Option(min=0, help="Of the simulation.")] = 0,
) -> None:
    """Simulate viewers and run the whole loop, with no server: features, training, slates and a report."""
    from slatewise.demo import run_demo

    run_demo(folder, seed)

"""The `slatewise` command."""

import io
import os
import sys
from typing import Annotated

import typer

from slatewise.commands import files, kafka, models, offline, services
from slatewise.features.errors import SlatewiseError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_COMMANDS = {
    "On files": (
        offline.demo_command,
        files.import_command,
        files.check_command,
        offline.replay_command,
        offline.evaluate_command,
        files.diff_command,
        files.schema_command,
    ),
    "Services": (services.up_command, services.worker_command, services.trainer_command),
    "On Kafka": (
        kafka.topics_command,
        kafka.publish_command,
        kafka.tail_command,
        kafka.record_command,
        kafka.resend_command,
    ),
    "On the store": (offline.inspect_command,),
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(_command.__name__.removesuffix("_command"), rich_help_panel=_panel)(_command)
app.add_typer(models.app, name="models", rich_help_panel="On the store")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("slatewise"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Streaming features and intent-diversified slates, on Kafka and Feast."""


def main() -> None:
    # The matrices are small, so more threads would only spin. Scale out with more workers.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # ids and bars, on a terminal that lacks their characters
    try:
        app(prog_name="slatewise")
    except (SlatewiseError, OSError) as error:
        from slatewise.terminal import warn

        about_file = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        warn(f"error: {about_file or error}")
        raise SystemExit(1) from None

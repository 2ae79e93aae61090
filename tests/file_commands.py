"""Runs the commands that work on files, in this process."""

import json

import typer
from typer.testing import CliRunner

from slatewise.commands import files

_app = typer.Typer()
for _name in ("import", "check", "diff", "schema"):
    _app.command(_name)(getattr(files, f"{_name}_command"))


def run(*arguments):
    return CliRunner().invoke(_app, [str(argument) for argument in arguments], catch_exceptions=False)


def write_json_lines(path, records):
    """A record that is text is written as it is."""
    path.write_text("".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in records))
    return path

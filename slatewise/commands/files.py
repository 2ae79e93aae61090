"""The commands that work on files alone. Their imports wait until they run, to keep --help quick."""

from pathlib import Path
from typing import Annotated

import typer

from slatewise.commands.options import pairs, size_of

_READING = "When it cannot tell"


def _by_field(flag: str, entries: list[str] | None) -> dict[str, str]:
    by_field: dict[str, str] = {}
    for name, value in pairs(flag, entries):
        if by_field.setdefault(name, value) != value:
            advice = f"for one table only, write watches.{name} or items.{name}"
            raise typer.BadParameter(f"{name!r} is given twice; {advice}", param_hint=flag)
    return by_field


def _reading_option(metavar: str, text: str) -> object:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=_READING)


def import_command(
    watches: Annotated[Path, typer.Option(help="The watches: CSV, TSV, Parquet or JSON Lines.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The recording to write (.jsonl or .gz).")],
    items: Annotated[Path | None, typer.Option(help="The items, with creators, topics and lengths.")] = None,
    preset: Annotated[str | None, typer.Option(metavar="kuairand|movielens", help="A public data set.")] = None,
    columns: Annotated[
        list[str] | None, typer.Option("--map", metavar="FIELD=COLUMN", help="The column that holds a field.")
    ] = None,
    units: Annotated[
        list[str] | None, typer.Option("--unit", metavar="FIELD=UNIT", help="ns, us, ms, s, min or h.")
    ] = None,
    separators: Annotated[
        list[str] | None, typer.Option("--separator", metavar="FIELD=TEXT", help="What splits a list.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Keep only such rows of the watches.")
    ] = None,
    utc_offset_minutes: Annotated[int | None, typer.Option(help="The viewers' offset from UTC.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Write nothing if any row is bad.")] = False,
    rejects: Annotated[Path | None, typer.Option(help="List every bad row's line and cause here.")] = None,
    encoding: Annotated[str | None, _reading_option("NAME", "The text encoding, such as cp1251.")] = None,
    delimiter: Annotated[str | None, _reading_option("CHARACTER", "What separates cells, or 'tab'.")] = None,
    decimal: Annotated[str | None, _reading_option("point|comma", "The decimal mark.")] = None,
    date_order: Annotated[str | None, _reading_option("dmy|mdy", "How to read 01/02/2024.")] = None,
    date_format: Annotated[str | None, _reading_option("FORMAT", "A strptime format, or 'excel'.")] = None,
    timezone: Annotated[str | None, _reading_option("ZONE", "For times that name none. Default: UTC.")] = None,
) -> None:
    """Turn tables of watches and items into a recording."""
    from slatewise.importing import import_tables
    from slatewise.terminal import progress_bar, say, warn

    allowed: dict[str, list[str]] = {}
    for column, value in pairs("--only", only):
        allowed.setdefault(column, []).append(value)
    report = import_tables(
        watches,
        items,
        output,
        rejects=rejects,
        progress=progress_bar,
        preset=preset,
        columns=_by_field("--map", columns),
        units=_by_field("--unit", units),
        separators=_by_field("--separator", separators),
        only=allowed,
        utc_offset_minutes=utc_offset_minutes,
        strict=strict,
        encoding=encoding,
        delimiter="\t" if delimiter in ("tab", r"\t") else delimiter,
        decimal={".": "point", ",": "comma", None: None}.get(decimal, decimal),
        date_order=date_order,
        date_format=date_format,
        timezone=timezone,
    )
    tell = say if output.is_file() else warn  # the recording itself may be going to standard output
    tell("\n".join(report.understood))
    for warning in report.warnings:
        warn(f"Warning: {warning}")
    if report.bad_rows:
        listed = f"all are in {rejects}" if rejects else "--rejects FILE lists them all"
        warn("\n  ".join([f"Bad rows left out: {report.bad_rows:,} ({listed})", *report.bad_row_examples]))
    filtered = f"; --only passed over {report.filtered:,} rows" if only else ""
    tell(f"Wrote {report.items:,} items and {report.watches:,} watches to {output}{filtered}")


def check_command(
    recording: Annotated[Path, typer.Argument(help="The recording to look through.")],
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 for warnings too.")] = False,
) -> None:
    """Lint a recording: invalid lines, order, unknown items, duplicates, missing fields and units."""
    from slatewise.check import check_recording
    from slatewise.terminal import progress_bar, say

    with progress_bar("Checking", size_of(recording)) as progress:
        report = check_recording(recording, progress=progress if recording.is_file() else None)
    say(report.describe())
    if not report.passes(strict):
        raise typer.Exit(1)


def diff_command(
    a: Annotated[Path, typer.Argument(help="A file of slates, as `replay --out` writes.")],
    b: Annotated[Path, typer.Argument(help="The file to compare it with.")],
    items: Annotated[Path | None, typer.Option(help="A recording, to measure diversity by topics.")] = None,
    min_overlap: Annotated[
        float | None, typer.Option(min=0, max=1, help="Exit 0 if the mean overlap is at least this.")
    ] = None,
) -> None:
    """Compare two files of slates. Exits 0 if they are the same, 1 if they differ, and 2 if unreadable."""
    from slatewise.diff import diff_slates
    from slatewise.features.errors import SlatewiseError
    from slatewise.terminal import warn

    try:
        result = diff_slates(a, b, items)
    except SlatewiseError as error:
        warn(f"Error: {error}")
        raise typer.Exit(2) from None
    result.show(min_overlap)
    if not result.passes(min_overlap):
        raise typer.Exit(1)


def schema_command(
    message_type: Annotated[
        str | None, typer.Argument(metavar="[TYPE]", help="item, watch, request, forget or slate.")
    ] = None,
) -> None:
    """Print the JSON Schema of one type of message, or of them all."""
    import json

    from slatewise.schema import message_schema

    typer.echo(json.dumps(message_schema(message_type), indent=2))

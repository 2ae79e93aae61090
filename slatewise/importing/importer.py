"""The import: lay out each table, read its rows as messages, sort them, and write the recording."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from slatewise.features.errors import SlatewiseError
from slatewise.features.mapping import Mapping
from slatewise.features.messages import Item, Watch
from slatewise.importing.layout import Layout, lay_out
from slatewise.importing.ledger import ITEM_HASH_BYTES, KEY_BYTES, Ledger
from slatewise.importing.options import ImportOptions, Kind, for_table
from slatewise.importing.report import ImportReport, describe
from slatewise.importing.rows import PROGRESS_STEPS, RowReader
from slatewise.importing.sorting import sort_lines
from slatewise.workers.recordings import write_lines

#: Given a label and a total, opens a function that is told the amount done.
ProgressBar = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]

_LINES_BETWEEN_UPDATES = 50_000


def _no_progress(label: str, total: int | None) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda done: None)


def import_tables(
    watches: Path | str,
    items: Path | str | None,
    output: Path | str,
    *,
    rejects: Path | str | None = None,
    progress: ProgressBar = _no_progress,
    **options: Any,
) -> ImportReport:
    """Write a recording: the items, then the watches in time order. `options` are those of ImportOptions.

    Bad rows are left out, counted in the report, and listed in `rejects`. On an error, `output` is untouched.
    """
    paths: dict[Kind, Path] = {"item": Path(items)} if items else {}
    paths["watch"] = Path(watches)
    targets = [Path(target).resolve() for target in (output, rejects) if target]
    if len(set(targets)) < len(targets) or any(path.resolve() in targets for path in paths.values()):
        raise SlatewiseError("each output needs a file of its own, which is not one of the tables")
    try:
        settings = ImportOptions(**options)
        layouts = [lay_out(path, kind, settings) for kind, path in paths.items()]
        _check_flags(layouts, settings)
        readers = [RowReader(layout, settings) for layout in layouts]
    except ValidationError as error:
        problem = error.errors()[0]
        flag = f"--{problem['loc'][0]}: ".replace("_", "-") if problem["loc"] else ""
        raise SlatewiseError(flag + problem["msg"].removeprefix("Value error, ")) from None

    try:
        with ExitStack() as runs:
            with write_lines(Path(rejects)) if rejects else nullcontext() as rejects_file:
                ledger = Ledger(rejects_file)
                parts = {
                    layout.kind: sort_lines(_keyed_lines(layout, reader, ledger, progress), runs)
                    for layout, reader in zip(layouts, readers, strict=True)
                }
            ledger.conclude(layouts, settings.strict)
            lines = chain(_last_of_each_item(parts.get("item", iter(()))), parts["watch"])
            _write(lines, Path(output), ledger.report.items + ledger.report.watches, progress)
    except OSError as error:
        raise SlatewiseError(f"cannot write {error.filename or output}: {error.strerror or error}") from error
    return ledger.report


def _keyed_lines(layout: Layout, reader: RowReader, ledger: Ledger, progress: ProgressBar) -> Iterator[bytes]:
    ledger.report.understood += describe(layout)
    ledger.report.warnings += layout.doubts
    with progress(f"Reading the {layout.kind} table", PROGRESS_STEPS) as update:
        for line, outcome in reader.messages(update):
            if type(outcome) is Watch:
                entry = ledger.enter_watch(outcome)
            elif type(outcome) is Item:
                entry = ledger.enter_item(outcome, line)
            elif outcome is None:
                ledger.report.filtered += 1
                continue
            else:
                entry = str(outcome)
            if isinstance(entry, bytes):
                yield entry
            else:
                ledger.reject(layout.table.path, line, entry)


def _last_of_each_item(lines: Iterator[bytes]) -> Iterator[bytes]:
    for _, versions in groupby(lines, key=lambda line: line[:ITEM_HASH_BYTES]):
        yield from deque(versions, maxlen=1)


def _write(lines: Iterator[bytes], output: Path, total: int, progress: ProgressBar) -> None:
    written = 0
    with write_lines(output) as recording, progress("Writing", total) as update:
        while batch := [line[KEY_BYTES:] for line in islice(lines, _LINES_BETWEEN_UPDATES)]:
            recording.write(b"".join(batch))
            written += len(batch)
            update(written)


def _check_flags(layouts: list[Layout], options: ImportOptions) -> None:
    """A flag that has no effect is a mistake that would otherwise go unseen."""
    for layout in layouts:
        Mapping(type=layout.kind, units=layout.units)  # refuses a unit that its field does not take
    for flag, given in options.by_flag().items():
        for name, value in given.items():
            meant = [(field, each) for each in layouts for field in for_table({name: value}, each.kind)]
            if not meant:
                raise SlatewiseError(f"{flag} {name}={value} needs --items")
            if flag != "--map" and not any(field in each.columns for field, each in meant):
                raise SlatewiseError(f"{flag} {name}={value}: no column is read as that; give --map {name}=COLUMN")
            if flag == "--map" and value and not any(each.has_column(value) for _, each in meant):
                columns = ", ".join(column for _, each in meant for column in each.table.columns)
                raise SlatewiseError(f"{flag} {name}={value}: there is no such column, only: {columns}")

"""The import: lay out each table, read its rows as messages, sort them, and write the recording."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import islice
from pathlib import Path
from typing import IO, Any

import orjson
from pydantic import ValidationError
from xxhash import xxh3_64_intdigest

from slatewise.features.errors import SlatewiseError
from slatewise.features.mapping import Mapping
from slatewise.features.messages import MAX_AHEAD_MS, MAX_MESSAGE_BYTES, Item, Watch, from_ms, to_ms
from slatewise.importing.layout import Layout, lay_out
from slatewise.importing.options import ImportOptions, Kind, for_table
from slatewise.importing.report import BAD_ROWS_SHOWN, ImportReport, describe
from slatewise.importing.rows import PROGRESS_STEPS, RowReader
from slatewise.importing.sorting import sort_lines
from slatewise.plausibility import UnitSamples
from slatewise.workers.recordings import write_lines

#: Given a label and a total, opens a function that is told the amount done.
ProgressBar = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]

_KEY = b"%016x%016x"
_KEY_BYTES = 32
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
        with ExitStack() as files:
            with write_lines(Path(rejects)) if rejects else nullcontext() as rejects_file:
                run = _Import(progress, rejects_file)
                parts = [
                    sort_lines(run.keyed_lines(*pair), files) for pair in zip(layouts, readers, strict=True)
                ]
            run.conclude(layouts[-1], settings.strict)
            run.write(parts, files.enter_context(write_lines(Path(output))))
    except OSError as error:
        raise SlatewiseError(f"cannot write {output}: {error}") from error
    return run.report


def _check_flags(layouts: list[Layout], options: ImportOptions) -> None:
    """A flag that has no effect is a mistake that would otherwise go unseen."""
    for layout in layouts:
        Mapping(type=layout.kind, units=layout.units)
    for flag, given in (("map", options.columns), ("unit", options.units), ("separator", options.separators)):
        for name, value in given.items():
            fields = [
                (field, layout) for layout in layouts for field in for_table({name: value}, layout.kind)
            ]
            if flag == "map":
                used = any(field != "item_id" or layout.has_column(value) for field, layout in fields)
            else:
                used = any(field in layout.columns for field, layout in fields)
            if value and not used:
                problem = "no table has such a column" if fields else "it needs --items"
                columns = "".join(
                    f"; {each.table.path} has: {', '.join(each.table.columns)}" for each in layouts
                )
                raise SlatewiseError(f"--{flag} {name}={value}: {problem}{columns}")


class _Import:
    def __init__(self, progress: ProgressBar, rejects: IO[bytes] | None) -> None:
        self.report = ImportReport()
        self._progress, self._rejects = progress, rejects
        self._latest_ms = int(time.time() * 1000) + MAX_AHEAD_MS
        self._item_ids: set[str] = set()
        self._unknown_items = self._untimed = 0
        self._unknown_example = ""
        self._samples = UnitSamples()

    def keyed_lines(self, layout: Layout, reader: RowReader) -> Iterator[bytes]:
        """The table's messages as JSON, each after the key that it sorts by."""
        self.report.understood += describe(layout)
        self.report.warnings += layout.doubts
        with self._progress(f"Reading {layout.table.path.name}", PROGRESS_STEPS) as progress:
            for line, outcome in reader.messages(progress):
                if type(outcome) is Watch:
                    keyed = self._keyed_watch(outcome)
                elif type(outcome) is Item:
                    keyed = self._keyed_item(outcome, line)
                elif outcome is None:
                    self.report.filtered += 1
                    continue
                else:
                    keyed = str(outcome)
                if isinstance(keyed, bytes):
                    yield keyed
                else:
                    self._reject(layout.table.path, line, keyed)

    def _keyed_watch(self, watch: Watch) -> bytes | str:
        time_ms = to_ms(watch.timestamp)
        if not 0 <= time_ms <= self._latest_ms:
            when = "before 1970" if time_ms < 0 else "in the future"
            return f"the time {from_ms(time_ms):%Y-%m-%d} is {when}: check --unit or --date-format"
        self.report.watches += 1
        self._untimed += watch.watch_s is None and watch.consumed is None
        self._samples.add("watch_s", watch.watch_s)
        if watch.item_id not in self._item_ids:
            self._unknown_items += 1
            self._unknown_example = watch.item_id
        text = _to_json(watch)
        # Equal times go by a hash: row order would vary, and id order would be a pattern for a model to learn.
        return _KEY % (time_ms, xxh3_64_intdigest(text)) + text

    def _keyed_item(self, item: Item, line: int) -> bytes | str:
        try:
            text = _to_json(item)
        except orjson.JSONEncodeError as error:
            return f"attributes: {error}"
        if len(text) > MAX_MESSAGE_BYTES:
            return "the item is larger than a message's limit of 1 MiB"
        self.report.items += 1
        self._item_ids.add(item.item_id)
        self._samples.add("duration_s", item.duration_s)
        # Rows of one item keep their order, since the last replaces the others.
        return _KEY % (xxh3_64_intdigest(item.item_id.encode()), line) + text

    def _reject(self, path: Path, line: int, reason: str) -> None:
        self.report.bad_rows += 1
        if self.report.bad_rows <= BAD_ROWS_SHOWN:
            self.report.bad_row_examples.append(f"{path}, line {line}: {reason}")
        if self._rejects:
            self._rejects.write(orjson.dumps({"file": str(path), "line": line, "reason": reason}) + b"\n")

    def conclude(self, watches: Layout, strict: bool) -> None:
        """Refuse an import that has gone wrong as a whole, and warn of what looks wrong in the rest."""
        report, examples = self.report, "".join(f"\n  {text}" for text in self.report.bad_row_examples)
        if not report.watches:
            filtered = f" (--only passed over {report.filtered:,} rows)" if report.filtered else ""
            raise SlatewiseError(f"{watches.table.path} has no usable rows{filtered}{examples}")
        if strict and report.bad_rows:
            raise SlatewiseError(f"bad rows: {report.bad_rows:,}, so nothing was written{examples}")
        for name, problem in self._samples.doubts().items():
            report.warnings.append(f"{problem}; if so, give --unit {name}=UNIT")
        if repeats := report.items - len(self._item_ids):
            report.warnings.append(f"rows that repeat an item's id: {repeats:,}; the last of each counts")
        if report.items and self._unknown_items:
            report.warnings.append(
                f"watches of items that are not in the item table: {self._unknown_items:,}, "
                f"such as {self._unknown_example!r}; they still count"
            )
        if self._untimed and "watch_s" in watches.columns:
            report.warnings.append(f"watches with no watch time: {self._untimed:,}; they count as consumed")

    def write(self, parts: list[Iterator[bytes]], recording: IO[bytes]) -> None:
        written = 0
        with self._progress("Writing", self.report.items + self.report.watches) as progress:
            for part in parts:
                while batch := [line[_KEY_BYTES:] for line in islice(part, _LINES_BETWEEN_UPDATES)]:
                    recording.write(b"".join(batch))
                    written += len(batch)
                    progress(written)


def _to_json(message: Item | Watch) -> bytes:
    present = {name: value for name, value in vars(message).items() if value is not None}
    return orjson.dumps(present, option=orjson.OPT_UTC_Z | orjson.OPT_APPEND_NEWLINE)

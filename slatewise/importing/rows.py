"""From a table's rows to messages."""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from slatewise.features.errors import DeadLetterError, SlatewiseError
from slatewise.features.mapping import Mapper
from slatewise.features.messages import Incoming
from slatewise.features.paths import Record
from slatewise.importing.cells import make_reader
from slatewise.importing.conventions import AmbiguousError
from slatewise.importing.layout import ONLY, Layout, join_cells
from slatewise.importing.options import PRESETS, ImportOptions

PROGRESS_STEPS = 1000
_ROWS_BETWEEN_UPDATES = 10_000
_REQUIRED = {"watch": ("user_id", "item_id", "timestamp"), "item": ("item_id",)}
_brief = reprlib.Repr()
_brief.maxstring = 80


class RowReader:
    def __init__(self, layout: Layout, options: ImportOptions) -> None:
        self._layout = layout
        self._apply = Mapper(layout.mapping()).apply
        self._joined = [len(columns) for columns in layout.columns.values()]
        self._fields = list(layout.columns)
        self._readers = [
            make_reader(field, layout.units.get(field), options, layout.table.semicolons, partial(layout.cells, field))
            for field in self._fields
        ]
        # An empty cell is a value that the filter does not allow, and no sign of a misspelt column.
        self._defaults: Record = {field: "" for field in self._fields if field.startswith(ONLY)}
        offset = options.utc_offset_minutes
        if offset is None and options.preset:
            offset = PRESETS[options.preset].utc_offset_minutes
        self._defaults["utc_offset_minutes"] = offset

    def messages(self, progress: Callable[[int], None]) -> Iterator[tuple[int, Incoming | str | None]]:
        """Each row's line, with its message, the reason why it is bad, or None if it is filtered out."""
        table = self._layout.table
        columns = [column for columns in self._layout.columns.values() for column in columns]
        joins = len(columns) > len(self._fields)
        for line, cells in table.rows(columns):
            if line % _ROWS_BETWEEN_UPDATES == 0:
                progress(int(table.share_read() * PROGRESS_STEPS))
            if isinstance(cells, str):
                yield line, cells
            else:
                yield line, self._read(line, self._join(cells) if joins else cells)

    def _join(self, cells: Sequence[Any]) -> list[Any]:
        rest = iter(cells)
        return [join_cells([next(rest) for _ in range(count)]) for count in self._joined]

    def _read(self, line: int, cells: Sequence[Any]) -> Incoming | str | None:
        record, problem = self._defaults.copy(), None
        for field, read, cell in zip(self._fields, self._readers, cells, strict=False):
            if type(cell) is str:
                cell = cell.strip()
                if not cell:
                    continue
            elif cell is None:
                continue
            try:
                if (value := read(cell)) is not None:
                    record[field] = value
            except (ValueError, OverflowError, TypeError) as error:
                cause = str(error) if str(error).startswith("is ") else f"cannot be read: {error}"
                problem = problem or f"{self._name(field)}: {_brief.repr(cell)} {cause}"
            except AmbiguousError as error:
                path = self._layout.table.path
                raise SlatewiseError(f"{path}, line {line}: {self._name(field)}: {error}") from None
        try:
            message = self._apply(record)
        except DeadLetterError as error:
            empty = [field for field in _REQUIRED[self._layout.kind] if field not in record]
            return problem or (f"{self._name(empty[0])} is empty" if empty else str(error))
        return None if message is None else problem or message

    def _name(self, field: str) -> str:
        return " + ".join(self._layout.columns[field])

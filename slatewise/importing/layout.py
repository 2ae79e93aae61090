"""Which column holds which field, in what unit: from the flags, else the preset, else the names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slatewise.features.errors import SlatewiseError
from slatewise.features.mapping import MODELS, Mapping
from slatewise.importing.cells import written_list
from slatewise.importing.delimited import DelimitedTable
from slatewise.importing.json_lines import JsonLinesTable
from slatewise.importing.names import columns_named, count_recognised, unit_in_name, usual_columns
from slatewise.importing.options import KNOWN_FIELDS, PRESETS, SCOPES, ImportOptions, Kind, Preset, for_table
from slatewise.importing.tables import HeaderScore, Table
from slatewise.importing.text import TextFile

_LIST_SEPARATORS = "|;,"
_TIME_OF_DAY = re.compile(r"\s*\d\d?:\d\d")
#: The filter's columns get these keys in a record, so that they cannot pass for fields.
ONLY = "only:"


@dataclass(frozen=True)
class Layout:
    kind: Kind
    table: Table
    #: A field to its column, or to the columns whose cells are joined to give it.
    columns: dict[str, list[str]]
    units: dict[str, str]
    separators: dict[str, str]
    only: dict[str, list[str]]
    #: Choices that the user should look over.
    doubts: list[str]

    def cells(self, field: str) -> Iterator[Any]:
        return _cells(self.table, self.columns[field])

    def has_column(self, name: str) -> bool:
        return bool(_find(self.table, name, name, required=False))

    def mapping(self) -> Mapping:
        """From a record that is keyed by field."""
        return Mapping(
            type=self.kind,
            fields={field: field for field in self.columns if not field.startswith(ONLY)},
            # Timestamps arrive converted, since each cell may have a unit of its own.
            units={field: unit for field, unit in self.units.items() if field != "timestamp"},
            separators=self.separators,
            filter={ONLY + column: tuple(values) for column, values in self.only.items()},
        )


def join_cells(cells: Any) -> Any:
    return cells[0] if len(cells) == 1 else " ".join(str(cell) for cell in cells if cell is not None)


def _cells(table: Table, columns: list[str]) -> Iterator[Any]:
    return (join_cells(cells) for _, cells in table.rows(columns) if not isinstance(cells, str))


def lay_out(path: Path, kind: Kind, options: ImportOptions) -> Layout:
    preset = PRESETS[options.preset] if options.preset else Preset({})
    given, expected = for_table(options.columns, kind), for_table(preset.columns, kind)
    names = [part for name in (expected | given).values() for part in {name, *name.split("+")}]
    table = _open_table(path, options, lambda cells: count_recognised(cells, kind, names))

    columns: dict[str, list[str]] = {}
    doubts = list(table.doubts)
    for field, name in given.items():
        # Both tables have an item_id, and one flag need not fit both.
        shared = field == "item_id" and SCOPES[kind] + field not in options.columns
        if name and (found := _find(table, name, f"--map {field}={name}", required=not shared)):
            columns[field] = found
    for field in KNOWN_FIELDS[kind]:
        if field not in columns and given.get(field) != "":
            free = [name for name in table.columns if [name] not in columns.values()]
            found = columns_named(expected.get(field, ""), free) if options.preset else usual_columns(field, kind, free)
            columns |= _choose(table, kind, field, found, doubts)
    for field, about in MODELS[kind].model_fields.items():
        if about.is_required() and field not in ("type", *columns):
            raise _cannot_tell(table, kind, field, table.columns)
    if kind == "watch" and "timestamp" not in given:
        columns["timestamp"] = _with_date(table, columns["timestamp"])

    units = {field: unit for field, found in columns.items() if (unit := unit_in_name(found[0], field))}
    # A preset's units describe its own columns, and not one that a flag puts in their place.
    units |= {field: unit for field, unit in preset.units.items() if field in columns and field not in given}
    units |= for_table(options.units, kind)
    separators = for_table(preset.separators | options.separators, kind)
    if "topics" in columns and "topics" not in separators:
        separators["topics"] = _separator_in_use(_cells(table, columns["topics"]))
    separators = {field: separator for field, separator in separators.items() if separator}
    only = options.only if kind == "watch" else {}
    columns |= {ONLY + name: _find(table, name, f"--only {name}", required=True) for name in only}
    return Layout(kind, table, columns, units, separators, only, doubts)


def _open_table(path: Path, options: ImportOptions, header_score: HeaderScore) -> Table:
    if not (path.is_file() or path.is_dir()):
        raise SlatewiseError(f"cannot read {path}: {'it is a pipe or device' if path.exists() else 'no such file'}")
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & {".xlsx", ".xls", ".ods"}:
        raise SlatewiseError(f"{path} is a workbook: save the sheet as CSV")
    if suffixes & {".parquet", ".pq"} or path.is_dir():
        from slatewise.importing.parquet import ParquetTable

        return ParquetTable(path)
    text = TextFile(path, options.encoding)
    if suffixes & {".jsonl", ".ndjson", ".json"}:
        return JsonLinesTable(text)
    return DelimitedTable(text, options.delimiter, header_score)


def _find(table: Table, name: str, flag: str, required: bool) -> list[str]:
    for parts in ([name], name.split("+")):
        found = [columns_named(part, table.columns) for part in parts]
        if any(len(columns) > 1 for columns in found):
            raise SlatewiseError(f"{flag}: {table.path} has several columns of that name")
        if all(found):
            return [columns[0] for columns in found]
    if required:
        raise SlatewiseError(f"{flag}: {table.path} has no such column, only: {', '.join(table.columns)}")
    return []


def _choose(table: Table, kind: Kind, field: str, found: list[str], doubts: list[str]) -> dict[str, list[str]]:
    if len(found) > 1:
        if MODELS[kind].model_fields[field].is_required() or len(set(found)) < len(found):
            raise _cannot_tell(table, kind, field, found)
        found = sorted(found)  # whatever the columns' order
        doubts.append(f"{field} is read from {found[0]!r}; for the other, give --map {field}={found[1]}")
    return {field: found[:1]} if found else {}


def _cannot_tell(table: Table, kind: Kind, field: str, candidates: list[str]) -> SlatewiseError:
    scope = SCOPES[kind] if field == "item_id" else ""
    return SlatewiseError(
        f"cannot tell which column of {table.path} ({table.description}) is {field}: "
        f"give --map {scope}{field}=COLUMN, with one of: {', '.join(candidates)}"
    )


def _with_date(table: Table, time: list[str]) -> list[str]:
    """A time of day needs the column with its date."""
    first = next(_cells(table, time), "")
    return columns_named("date", table.columns)[:1] + time if _TIME_OF_DAY.match(str(first)) else time


def _separator_in_use(cells: Iterator[Any]) -> str:
    """The least likely to be part of a name, among those that the column has."""
    used: set[str] = set()
    for cell in cells:
        if isinstance(cell, str) and written_list(cell.strip()) is None:
            used.update(separator for separator in _LIST_SEPARATORS if separator in cell)
    return next((separator for separator in _LIST_SEPARATORS if separator in used), "")

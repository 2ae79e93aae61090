"""From a cell as it was typed to a value that a mapping takes. A reader raises ValueError for a bad one."""

import ast
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any

from pydantic_core import from_json

from slatewise.features.sources import as_json_values
from slatewise.features.units import NANOSECONDS, UNITS_BY_FIELD, Converter
from slatewise.importing.conventions import Convention
from slatewise.importing.names import UNIT_OF_WORD
from slatewise.importing.options import PRESETS, ImportOptions
from slatewise.importing.times import TimeReader

#: How databases and spreadsheets spell "no value". Only numbers and flags are read so: NA is a valid id.
_NO_VALUE = frozenset(["na", "n/a", "#n/a", "nan", "null", "none", r"\n", "-"])
_SPELLINGS = {
    name: (
        re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d+)?"),
        str.maketrans(mark, ".", groups),
    )
    for name, mark, groups in (("point", ".", ", '\u2019"), ("comma", ",", ". '\u2019"))
}
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_WITH_UNIT = re.compile(r"(.*\d)\s*([^\W\d]+)")
_EXACT_IN_A_FLOAT = 2**53


def number_readings(text: str) -> dict[str, float]:
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    return {
        name: float(text.translate(plain))
        for name, (pattern, plain) in _SPELLINGS.items()
        if pattern.fullmatch(text) and re.match(r"[-+]?[.,]?\d", text)
    }


class _NumberReader:
    def __init__(self, decimals: Convention[float], unit: str) -> None:
        self._decimals, self._unit = decimals, unit

    def read(self, cell: Any) -> Any:
        if type(cell) is str:
            return int(cell) if cell.isdecimal() else self._from_text(cell)
        if isinstance(cell, timedelta):
            return self._convert(cell.total_seconds(), "s")
        if type(cell) not in (int, float):
            raise ValueError("is not a number")
        return None if math.isnan(cell) else cell

    def _from_text(self, text: str) -> float | None:
        if (number := self._decimals.read(text)) is not None:
            return number
        if text.casefold() in _NO_VALUE:
            return None
        if clock := _CLOCK.fullmatch(text):
            seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
            return self._convert(seconds, "s")
        parts = _WITH_UNIT.fullmatch(text.casefold())
        if parts and parts[2] in UNIT_OF_WORD and (number := self._decimals.read(parts[1])) is not None:
            return self._convert(number, UNIT_OF_WORD[parts[2]])
        raise ValueError("is not a number" + (", nor hours:minutes:seconds" if ":" in text else ""))

    def _convert(self, number: float, unit: str) -> float:
        return number if unit == self._unit else number * NANOSECONDS[unit] / NANOSECONDS[self._unit]


def _read_id(cell: Any) -> Any:
    """Data frames turn a column of whole numbers into floats as soon as one is missing."""
    if type(cell) is float:
        if math.isnan(cell):
            return None
        return int(cell) if cell.is_integer() and abs(cell) < _EXACT_IN_A_FLOAT else cell
    return cell if type(cell) in (str, int) else as_json_values(cell)


def _read_flag(cell: Any) -> Any:
    if type(cell) is not str:
        return _read_id(cell)
    return None if cell.casefold() in _NO_VALUE else cell.removesuffix(".0")


def _read_title(cell: Any) -> Any:
    return unicodedata.normalize("NFC", cell) if type(cell) is str else _read_id(cell)


def written_list(text: str) -> list[Any] | None:
    """The list in a cell such as `["a", "b"]`, as JSON and data frames write them."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, list) else None


def _read_topics(no_topics: str | None, cell: Any) -> Any:
    cell = _read_title(cell)
    if type(cell) is str and (topics := written_list(cell)) is not None:
        cell = topics
    return None if cell in (no_topics, []) else cell


def make_reader(
    field: str, unit: str | None, options: ImportOptions, semicolons: bool, column: Callable[[], Iterable[Any]]
) -> Converter:
    """`column` reads all of the field's cells afresh."""
    if field in UNITS_BY_FIELD:

        def usual(text: str) -> str | None:
            return "point" if "." in text and not semicolons else None

        decimals = Convention(number_readings, column, "--decimal", options.decimal, usual)
        numbers = _NumberReader(decimals, unit or ("min" if field == "utc_offset_minutes" else "s"))
        return TimeReader(options, unit, numbers.read, column).read if field == "timestamp" else numbers.read
    if field == "topics":
        return partial(_read_topics, PRESETS[options.preset].no_topics if options.preset else None)
    if field == "attributes":
        return lambda cell: from_json(cell) if type(cell) is str else as_json_values(cell)
    if field in ("consumed", "deleted"):
        return _read_flag
    return _read_title if field == "title" else _read_id

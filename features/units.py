"""Conversions of one foreign value. What they cannot convert they pass on, for validation to refuse."""

from collections.abc import Callable
from typing import Any

from slatewise.features.messages import from_ms

Converter = Callable[[Any], Any]

NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9, "h": 3600 * 10**9}
_SPAN_UNITS = tuple(NANOSECONDS)
#: The fields that take a unit, and the units that each may be given in.
UNITS_BY_FIELD = {
    "timestamp": ("s", "ms", "us", "ns"),
    "watch_s": _SPAN_UNITS,
    "duration_s": _SPAN_UNITS,
    "utc_offset_minutes": _SPAN_UNITS,
}
#: A message reads an epoch time up to this as seconds, and a larger one as milliseconds.
LARGEST_EPOCH_SECONDS = 2 * 10**10


def as_number(value: Any) -> int | float | None:
    """A number, also from text: JSON made from Protobuf spells 64-bit integers that way."""
    kind = type(value)
    if kind is int or kind is float:
        return value  # type: ignore[no-any-return]
    if kind is str:
        try:
            return int(value) if value.isdecimal() else float(value)
        except ValueError:
            return None
    return None


def unit_converter(field: str, unit: str) -> Converter:
    given = NANOSECONDS[unit]
    wanted = NANOSECONDS["min" if field == "utc_offset_minutes" else "s"]

    def to_span(value: Any) -> Any:
        number = as_number(value)
        try:
            return value if number is None else number * given / wanted
        except OverflowError:
            return value

    def to_moment(value: Any) -> Any:
        if (number := as_number(value)) is None:
            return value
        try:
            time_ms = (round(number * given) + 500_000) // 1_000_000
            return time_ms if time_ms > LARGEST_EPOCH_SECONDS else from_ms(time_ms)
        except (OverflowError, ValueError):
            return value

    return to_moment if field == "timestamp" else to_span


def list_converter(separator: str | None) -> Converter:
    """Splits text on the separator. A lone value is a list of one."""

    def to_list(value: Any) -> Any:
        if isinstance(value, str):
            parts = value.split(separator) if separator else [value]
            return [stripped for part in parts if (stripped := part.strip())]
        return [value] if isinstance(value, int | float) else value

    return to_list

"""The cells of a timestamp column, each read for what it is: an epoch number, or a date in some spelling."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import Any

from dateutil import parser

from slatewise.features.messages import from_ms, to_ms
from slatewise.features.units import LARGEST_EPOCH_SECONDS, NANOSECONDS, UNITS_BY_FIELD, unit_converter
from slatewise.importing.conventions import AmbiguousError, Convention
from slatewise.importing.options import ImportOptions, for_table
from slatewise.plausibility import START_OF_1971_MS

_SPREADSHEET_DAY_ZERO = datetime(1899, 12, 30)
_NO_DATE = datetime(4, 1, 1)
#: In seconds these would be moments of 1970. A column that stays within one is more likely dates.
_DATES_AS_NUMBERS = {"excel": (32_874, 73_051), "%Y%m%d": (19_900_101, 21_000_101)}
_FROM_EPOCH: dict[str, Callable[[float], int | datetime]] = {
    unit: unit_converter("timestamp", unit) for unit in UNITS_BY_FIELD["timestamp"]
}
_ISO_DATE = re.compile(r"\d{4}-?\d\d-?\d\d(?!\d|\.)")
_YEAR_FIRST = re.compile(r"\d{4}\D")
_NUMBER = re.compile(r"[-+]?\d[\d,.\s']*([eE][-+]?\d+)?")
_WHOLE_PART = re.compile(r"\s*(\d{1,30})([.,]\d*)?\s*")
_ROUNDED_BY_SPREADSHEET = re.compile(r"\d[.,]\d{5}E\+1\d")
_DOTTED_DATE = re.compile(r"\d{1,4}\.\d\d?\.\d+")


def _zone_offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError  # CST and IST each name several zones
    return offset


@lru_cache(4096)
def date_readings(text: str) -> dict[str, datetime]:
    # dateutil takes GMT+1 to be west of Greenwich, as POSIX does and no export does.
    text = re.sub(r"(GMT|UTC)(?=[-+]\d)", "", text)
    try:
        dmy, mdy = (
            parser.parse(text, default=_NO_DATE, dayfirst=day_first, tzinfos=_zone_offset)
            for day_first in (not _YEAR_FIRST.match(text), False)
        )
    except (ValueError, ArithmeticError):
        return {}
    if dmy.year == _NO_DATE.year:
        return {}
    numbers = re.match(r"(\d\d?)[-./](\d\d?)[-./]", text)
    if dmy == mdy and numbers and dmy.day != dmy.month:  # only one order was possible
        return {"dmy" if int(numbers[1]) == dmy.day else "mdy": dmy}
    return {"dmy": dmy, "mdy": mdy}


class TimeReader:
    def __init__(
        self,
        options: ImportOptions,
        unit: str | None,
        read_number: Callable[[Any], Any],
        column: Callable[[], Iterable[Any]],
    ) -> None:
        self._format, self._zone = options.date_format, options.timezone or UTC
        self._read_number, self._column = read_number, column
        # A flag's unit is binding. One in the column's name yields to values that are plainly in another.
        self._unit, self._named_unit = for_table(options.units, "watch").get("timestamp"), unit
        self._least_plain = START_OF_1971_MS * NANOSECONDS["ms"] // NANOSECONDS[unit or "s"]
        self._dates = Convention(date_readings, column, "--date-order", options.date_order)
        self._small_numbers_checked = False

    def read(self, cell: Any) -> int | datetime | None:
        """A timestamp as a message takes it, to the millisecond."""
        if isinstance(cell, date):
            return self._in_utc(cell if isinstance(cell, datetime) else datetime(*cell.timetuple()[:3]))
        if self._format == "excel":
            return self._in_utc(_SPREADSHEET_DAY_ZERO + timedelta(days=self._read_number(cell)))
        if self._format:
            return self._in_utc(datetime.strptime(str(cell), self._format))
        if type(cell) is not str:
            return self._from_epoch(self._read_number(cell))
        if cell.isdecimal():
            return self._from_epoch(int(cell))
        if _ISO_DATE.match(cell):
            with suppress(ValueError):
                return self._in_utc(datetime.fromisoformat(cell))
        if not self._unit and _ROUNDED_BY_SPREADSHEET.fullmatch(cell):
            raise AmbiguousError(
                f"{cell!r} looks rounded by a spreadsheet: export the column with all its digits, "
                "or give --unit timestamp=UNIT to take it as it is"
            )
        if _NUMBER.fullmatch(cell) and not _DOTTED_DATE.fullmatch(cell):
            return self._from_epoch(self._read_number(cell))
        if moment := self._dates.read(cell):
            return self._in_utc(moment)
        raise ValueError(
            "is not a date that can be read: give --date-format, or --map timestamp=DATE+TIME if it takes two columns"
        )

    def _in_utc(self, moment: datetime) -> datetime:
        return from_ms(to_ms(moment if moment.tzinfo else moment.replace(tzinfo=self._zone)))

    def _from_epoch(self, number: float | None) -> int | datetime | None:
        if number is None:
            return None
        if self._unit is None and number < self._least_plain and not self._small_numbers_checked:
            self._small_numbers_checked = True
            self._judge_small_numbers(number)
        if self._unit:
            return _FROM_EPOCH[self._unit](number)
        largest = LARGEST_EPOCH_SECONDS
        for convert in _FROM_EPOCH.values():  # from seconds to nanoseconds
            if number <= largest:
                return convert(number)
            largest *= 1000
        raise ValueError("is too large for an epoch time")

    def _judge_small_numbers(self, number: float) -> None:
        """Their size does not tell their unit, so look at the whole column."""
        least = greatest = number
        for cell in self._column():
            if whole := _WHOLE_PART.fullmatch(str(cell)):
                least, greatest = min(least, int(whole[1])), max(greatest, int(whole[1]))
        if self._named_unit and greatest < self._least_plain:
            self._unit = self._named_unit
            return
        for date_format, (low, high) in _DATES_AS_NUMBERS.items():
            if low <= least and greatest < high:
                raise AmbiguousError(
                    f"{number} looks like a date written as a number: give --date-format {date_format}, "
                    "or --unit timestamp=s if it counts seconds"
                )

"""Spellings that regions read differently, such as 01/02/2024 and 1.234. They are never guessed."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class AmbiguousError(Exception):
    """A value that a flag must settle. It stops the import: skipping such rows would bias the rest."""


class Convention(Generic[T]):
    """Reads a column whose values may have two readings. Those with only one show which is in use."""

    def __init__(
        self,
        readings: Callable[[str], dict[str, T]],
        column: Callable[[], Iterable[Any]],
        flag: str,
        given: str | None,
        usual: Callable[[str], str | None] = lambda text: None,
    ) -> None:
        """`readings` gives a text's value under each convention that can read it, and `usual` the
        convention to take for it where the column shows none."""
        self._readings, self._column, self._flag, self._usual = readings, column, flag, usual
        self._given = given
        self._shown: set[str] = set()
        self._searched = False
        self._first_ambiguous: str | None = None

    def read(self, text: str) -> T | None:
        """The value, or None if there is no way to read the text."""
        readings = self._readings(text)
        if self._given:
            return readings.get(self._given)
        if len(readings) == 1:
            self._shown.update(readings)
        elif len(set(readings.values())) > 1:
            self._first_ambiguous = self._first_ambiguous or text
            return readings[self._settle(text)]
        if self._first_ambiguous and len(self._shown) > 1:
            raise self._ambiguous(self._first_ambiguous)
        return next(iter(readings.values()), None)

    def _settle(self, text: str) -> str:
        if not self._shown and not self._searched:
            self._searched = True
            every = (self._readings(cell.strip()) for cell in self._column() if isinstance(cell, str))
            self._shown.update(next((readings for readings in every if len(readings) == 1), ()))
        if len(self._shown) == 1:
            return next(iter(self._shown))
        if not self._shown and (usual := self._usual(text)):
            return usual
        raise self._ambiguous(text)

    def _ambiguous(self, text: str) -> AmbiguousError:
        choices = [f"{self._flag} {name} for {value}" for name, value in self._readings(text).items()]
        mixed = ", and the column mixes both" if self._shown else ""
        return AmbiguousError(f"{text!r} can be read in two ways{mixed}: give {', or '.join(choices)}")

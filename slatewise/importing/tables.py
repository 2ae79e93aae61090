"""What every format of table offers: named columns, and rows that can be read more than once."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

#: A row's line number, and its cells or the reason why it has none.
Row = tuple[int, Sequence[Any] | str]
#: Says how much a row's cells look like the header.
HeaderScore = Callable[[Sequence[str]], int]


class Table(Protocol):
    path: Path
    columns: list[str]
    description: str
    #: Guesses that the user should look over.
    doubts: Sequence[str]
    #: Whether the file's dialect is that of the regions that write decimal commas.
    semicolons: bool
    #: The share of the file that the latest `rows` has read.
    share_read: Callable[[], float]

    def rows(self, columns: Sequence[str]) -> Iterator[Row]: ...

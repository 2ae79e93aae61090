"""Parquet files as tables. On its own, because pyarrow is slow to import."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from slatewise.features.errors import SlatewiseError
from slatewise.importing.tables import Row

_BATCH_ROWS = 20_000


class ParquetTable:
    description = "Parquet"
    semicolons = False
    doubts: Sequence[str] = ()

    def __init__(self, path: Path) -> None:
        """`path` is a file, or a folder of parts as Spark and warehouses write them."""
        self.path = path
        self._parts = sorted(path.rglob("[!._]*.parquet")) if path.is_dir() else [path]
        self._rows_read = row_count = 0
        names: dict[str, None] = {}
        for part in self._parts:
            with _open(part) as file:
                names |= dict.fromkeys(_flat(file.schema_arrow.empty_table()).column_names)
                row_count += file.metadata.num_rows
        if not names:
            raise SlatewiseError(f"{path} holds no Parquet table")
        self.columns = list(names)
        self.share_read: Callable[[], float] = lambda: self._rows_read / max(row_count, 1)

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        first = 1
        for part in self._parts:
            with _open(part) as file:
                for batch in file.iter_batches(_BATCH_ROWS, columns=list(set(columns)), use_threads=False):
                    table = _flat(pa.table(batch))
                    yield from enumerate(zip(*(_cells(table, name) for name in columns), strict=True), first)
                    first += len(table)
                    self._rows_read = first - 1


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as stream:
            yield pq.ParquetFile(stream)
    except (OSError, OverflowError, pa.ArrowException) as error:
        raise SlatewiseError(f"cannot read {path} as Parquet: {error}") from error


def _flat(table: Any) -> Any:
    """The members of a struct become columns with dotted names."""
    while any(pa.types.is_struct(column.type) for column in table.schema):
        table = table.flatten()
    return table


def _cells(table: Any, name: str) -> list[Any]:
    if name not in table.column_names:  # a part from before the column was added
        return [None] * len(table)
    column = table[name]
    if pa.types.is_timestamp(column.type):  # Python's own times stop at microseconds
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    elif pa.types.is_binary(column.type) or pa.types.is_decimal(column.type):
        column = column.cast(pa.string())
    cells: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    return cells

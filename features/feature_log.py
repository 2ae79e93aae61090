"""The feature log as Parquet parts: Feast's offline store, and what the models train on.

A part never changes. One that takes the place of others names them in its footer, so that a crash between
writing it and removing them is mended by the next `tidy`. One process writes at a time: see `Folder.lease`.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from slatewise.features.compiled import Array
from slatewise.features.config import Config, Duration
from slatewise.features.events import CONSUMED, FORGOTTEN
from slatewise.features.folder import Folder
from slatewise.features.log_rows import check_log_format, empty_table
from slatewise.features.store import Naming

_PART_KEY = b"slatewise_part"
_LEDGER = "ledger.json"
#: Feast cannot query a folder with no part in it.
_EMPTY_PART = "empty.parquet"
_FULL_PART_ROWS = 200_000
_PARTS_TO_MERGE = 8
_DAY_S = 86_400


class FeatureLogConfig(Config):
    enabled: bool = True
    """Log each event's features. Training needs it."""
    url: str | None = None
    """A folder or fsspec URL for the Parquet parts. Unset: `<data_dir>/feature-log`."""
    retention: Duration = Field(timedelta(days=90), gt=timedelta(0))
    """Rows are removed this long after they were logged."""
    flush_interval: Duration = Field(timedelta(minutes=1), gt=timedelta(0))
    """How often the trainer moves the log from its topic into parts, and checks whether to train."""


class _Part(BaseModel):
    rows: int
    first_ms: int
    last_ms: int
    written_s: float
    replaces: list[str] = []


class Ledger(BaseModel):
    watches: int = 0
    """Consumed watches ever logged."""
    offsets: dict[str, int] = {}
    """Where to go on reading each partition of the log's topic."""
    forgotten: dict[int, tuple[int, float]] = {}
    """A user's key to the time up to which they are forgotten, and when that was noted."""


class FeatureLog:
    def __init__(self, folder: Folder, config: FeatureLogConfig, naming: Naming) -> None:
        self.folder = folder
        self._retention_s, self._naming = config.retention.total_seconds(), naming
        self._footers: dict[str, _Part] = {}

    def ledger(self) -> Ledger:
        return Ledger.model_validate_json(self.folder.read(_LEDGER) or b"{}")

    def append(self, table: pa.Table | None, offsets: dict[str, int] | None = None) -> int:
        """Add the rows that are not there yet, and erase forgotten users. Returns how many were added."""
        ledger, added = self.ledger(), 0
        if table is not None:
            table = self._without_repeats(self._forget(table, ledger))
            if added := len(table):
                self._write(self._for_feast(table), time.time())
                ledger.watches += int((table["outcome"].to_numpy() == CONSUMED).sum())
        oldest_s = time.time() - self._retention_s
        ledger.forgotten = {user: times for user, times in ledger.forgotten.items() if times[1] > oldest_s}
        ledger.offsets |= offsets or {}
        self.folder.write(_LEDGER, ledger.model_dump_json().encode())
        return added

    def tidy(self) -> None:
        """Remove parts past their retention, and merge small ones of the same day and size."""
        groups = defaultdict(list)
        for name, part in self._parts().items():
            if part.written_s < time.time() - self._retention_s:
                self.folder.remove(name)
            elif part.rows < _FULL_PART_ROWS:
                groups[part.written_s // _DAY_S, part.rows.bit_length() // 3].append(name)
        for names in groups.values():
            for start in range(0, len(names) - _PARTS_TO_MERGE + 1, _PARTS_TO_MERGE):
                merged = names[start : start + _PARTS_TO_MERGE]
                self._replace(merged, _distinct_rows(concat_tables([self._read(name) for name in merged])))
        if self.folder.read(_EMPTY_PART) is None:
            self.folder.write(_EMPTY_PART, _to_parquet(self._for_feast(empty_table())))

    def newest(self, rows: int, columns: Sequence[str], only_consumed: bool = False) -> pa.Table | None:
        """The latest rows by event time, oldest first. Columns that no part has are left out."""
        tables: list[pa.Table] = []
        times, order_by = np.empty(0, np.int64), ["created_timestamp", "row_id"]
        wanted = {*columns, *order_by, "time_ms", "outcome"}
        for name, part in sorted(self._parts().items(), key=lambda entry: -entry[1].last_ms):
            if (times > part.last_ms).sum() >= rows:
                break
            table = self._read(name, wanted)
            tables.append(table.filter(pc.field("outcome") == CONSUMED) if only_consumed else table)
            times = np.append(times, tables[-1]["time_ms"].to_numpy())
        if not len(times):
            return None
        table = concat_tables(tables)
        tables.clear()
        order = pc.sort_indices(table, [(name, "ascending") for name in ("time_ms", *order_by)]).to_numpy()
        order = order[_first_of_each(table["row_id"].to_numpy()[order])]
        # A column at a time, so that the table is never held twice.
        taken = {}
        for name in table.column_names:
            taken[name], table = table[name].take(order[-rows:]), table.drop_columns(name)
        pa.default_memory_pool().release_unused()
        return pa.table(taken)

    def _parts(self) -> dict[str, _Part]:
        parts = {}
        for name in self.folder.names(".parquet"):
            if name == _EMPTY_PART:
                continue
            if name not in self._footers:
                with self.folder.open(name) as file:
                    schema = pq.read_schema(file)
                check_log_format(schema, name)
                self._footers[name] = _Part.model_validate_json(schema.metadata[_PART_KEY])
            parts[name] = self._footers[name]
        for name in {name for part in parts.values() for name in part.replaces} & parts.keys():
            self.folder.remove(name)
            del parts[name]
        self._footers = dict(parts)
        return parts

    def _read(self, name: str, columns: set[str] | None = None) -> pa.Table:
        with self.folder.open(name) as file:
            part = pq.ParquetFile(file)
            return part.read(columns and sorted(columns & set(part.schema_arrow.names)), use_threads=False)

    def _write(self, table: pa.Table, written_s: float, replaces: Sequence[str] = ()) -> None:
        times = table["time_ms"].to_numpy()
        part = _Part(
            rows=len(table), first_ms=times.min(), last_ms=times.max(), written_s=written_s, replaces=list(replaces)
        )
        table = table.replace_schema_metadata(table.schema.metadata | {_PART_KEY: part.model_dump_json()})
        self.folder.write(f"part-{time.time_ns()}-{secrets.token_hex(4)}.parquet", _to_parquet(table))

    def _replace(self, names: Sequence[str], table: pa.Table) -> None:
        if len(table):
            self._write(table, max(self._footers[name].written_s for name in names), names)
        for name in names:
            self.folder.remove(name)

    def _for_feast(self, table: pa.Table) -> pa.Table:
        users = table["user_id"].cast(self._naming.entity_type)
        return table.set_column(table.schema.get_field_index("user_id"), self._naming.join_key, users)

    def _forget(self, table: pa.Table, ledger: Ledger) -> pa.Table:
        """A forget erases all that was logged before it, and what comes later if it is no newer."""
        users, times = table["user_key"].to_numpy(), table["time_ms"].to_numpy()
        is_forget = table["outcome"].to_numpy() == FORGOTTEN
        erased_before: dict[int, int] = {}
        for row in np.flatnonzero(is_forget).tolist():
            user, time_ms = int(users[row]), int(times[row])
            if user not in ledger.forgotten or time_ms > ledger.forgotten[user][0]:
                ledger.forgotten[user], erased_before[user] = (time_ms, time.time()), row
        keep = ~is_forget
        for row in np.flatnonzero(np.isin(users, list(ledger.forgotten))).tolist():
            user = int(users[row])
            keep[row] &= times[row] > ledger.forgotten[user][0] and row > erased_before.get(user, -1)
        for name in list(self._parts()) if erased_before else ():
            is_erased = np.isin(self._read(name, {"user_key"})["user_key"].to_numpy(), list(erased_before))
            if is_erased.any():
                self._replace([name], self._read(name).filter(~is_erased))
        return table if keep.all() else table.filter(keep)

    def _without_repeats(self, table: pa.Table) -> pa.Table:
        """A redelivered row has the same id and time, so only parts that span its time are looked at."""
        table = _distinct_rows(table)
        times, ids = table["time_ms"].to_numpy(), table["row_id"].to_numpy()
        is_new = np.ones(len(table), np.bool_)
        for name, part in self._parts().items():
            if (overlap := (times >= part.first_ms) & (times <= part.last_ms)).any():
                is_new[overlap] &= ~np.isin(ids[overlap], self._read(name, {"row_id"})["row_id"].to_numpy())
        return table if is_new.all() else table.filter(is_new)


def _first_of_each(ids: Array) -> Array:
    return np.sort(np.unique(ids, return_index=True)[1])


def _distinct_rows(table: pa.Table) -> pa.Table:
    first = _first_of_each(table["row_id"].to_numpy())
    return table if len(first) == len(table) else table.take(first)


def concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Custom families come and go with the settings, and their columns with them."""
    return pa.concat_tables(tables, promote_options="default")


def _to_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table, sink, compression="lz4", use_dictionary=["model_version"], write_statistics=["event_timestamp"]
    )
    return bytes(sink.getvalue().to_pybytes())

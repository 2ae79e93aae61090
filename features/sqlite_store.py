"""Feast's SQLite online store: a table for each view, and a row for each user and feature."""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from slatewise.features.errors import RewindError, SlatewiseError
from slatewise.features.store import ABSENT, Naming, Stored, UserStore, Writes
from slatewise.features.views import LIVE_VIEWS, LOGGED_VIEWS, STATE_VIEW, decode_bytes, encode_bytes

#: Under SQLite's limit on variables in one statement.
_PAGE = 900
_CACHE_KIB = 65_536


class SqliteStore(UserStore):
    def __init__(self, path: Path, naming: Naming, timeout_s: float) -> None:
        self.naming = naming
        self._path = path
        self._states, self._offsets = self._table(STATE_VIEW), self._table("slatewise_offsets")
        try:
            self._db = sqlite3.connect(path, timeout=timeout_s, isolation_level=None)
            # Without a write-ahead log, Feast's readers would wait for each checkpoint.
            self._db.executescript(
                f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;
                PRAGMA cache_size = -{_CACHE_KIB};
                CREATE TABLE IF NOT EXISTS {self._offsets} (source TEXT PRIMARY KEY, next_offset INTEGER)"""
            )
        except sqlite3.Error as error:
            raise SlatewiseError(f"cannot open the online store {path}: {error}") from error

    def resume(self, sources: Sequence[str]) -> dict[str, int]:
        # IMMEDIATE, so that a store that is locked for writing counts as away.
        with self._transaction("IMMEDIATE") as db:
            offsets = dict(db.execute(f"SELECT source, next_offset FROM {self._offsets}"))
        return {source: offsets[source] for source in sources if source in offsets}

    def read(self, user_ids: Sequence[str], known_versions: Sequence[bytes]) -> list[Stored | None]:
        keys = self.naming.entity_keys(user_ids)
        with self._transaction("DEFERRED"):
            versions = self._select("version", keys)
            pairs = zip(keys, known_versions, strict=True)
            states = self._select("state", [key for key, known in pairs if versions.get(key, known) != known])
        return [
            Stored(versions[key], states[key]) if key in states else None if key in versions else ABSENT for key in keys
        ]

    def write(self, writes: Writes, version: bytes) -> list[str]:
        keys = self.naming.entity_keys(writes.user_ids)
        with self._transaction("IMMEDIATE") as db:
            versions = self._select("version", keys)
            matches = [versions.get(key, b"") == expected for key, expected in zip(keys, writes.expected, strict=True)]
            # In key order, the writes walk each index once.
            rows = sorted((row for row, match in enumerate(matches) if match), key=keys.__getitem__)
            if writes.features:
                columns, seconds = iter(writes.features.columns()), writes.features.seconds.tolist()
                for view, features in LIVE_VIEWS.items():
                    self._upsert(view, {name: next(columns) for name in features}, keys, seconds, rows)
            else:
                tables = {name for (name,) in db.execute("SELECT '\"' || name || '\"' FROM sqlite_master")}
                for table in tables & set(map(self._table, [*LIVE_VIEWS, *LOGGED_VIEWS, STATE_VIEW])):
                    db.executemany(f"DELETE FROM {table} WHERE entity_key = ?", [(keys[row],) for row in rows])
            state = {"state": list(map(encode_bytes, writes.states)), "version": [encode_bytes(version)] * len(keys)}
            kept = [row for row in rows if writes.states[row]]
            self._upsert(STATE_VIEW, state, keys, [int(time.time())] * len(keys), kept)
        return [user_id for user_id, match in zip(writes.user_ids, matches, strict=True) if not match]

    def write_offsets(self, offsets: Mapping[str, int]) -> None:
        with self._transaction("IMMEDIATE") as db:
            db.executemany(
                f"""INSERT INTO {self._offsets} VALUES (?1, ?2)
                ON CONFLICT (source) DO UPDATE SET next_offset = ?2 WHERE next_offset != ?2""",
                offsets.items(),
            )

    def scan(self) -> Iterator[dict[str, bytes]]:
        after = b""
        while True:
            with self._transaction("DEFERRED") as db:
                page = db.execute(
                    f"""SELECT entity_key, value FROM {self._states}
                    WHERE entity_key > ? AND feature_name = 'version' ORDER BY entity_key LIMIT {_PAGE}""",
                    (after,),
                ).fetchall()
            if not page:
                return
            after = page[-1][0]
            yield {self.naming.user_id(key): decode_bytes(value) for key, value in page}

    def close(self) -> None:
        self._db.close()

    def _table(self, view: str) -> str:
        name = f"{self.naming.project}_{self.naming.prefix}{view}"
        return '"' + name.replace('"', '""') + '"'

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[sqlite3.Connection]:
        try:
            with self._db:
                self._db.execute(f"BEGIN {mode}")
                yield self._db
        except sqlite3.DatabaseError as error:
            raise RewindError(f"the online store {self._path} failed: {error}") from error

    def _select(self, feature: str, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        for start in range(0, len(keys), _PAGE):
            page = keys[start : start + _PAGE]
            query = f"""SELECT entity_key, value FROM {self._states}
                WHERE feature_name = '{feature}' AND entity_key IN ({",".join("?" * len(page))})"""
            found |= {key: decode_bytes(value) for key, value in self._db.execute(query, page)}
        return found

    def _upsert(
        self, view: str, columns: Mapping[str, Sequence[bytes]], keys: list[bytes], seconds: list[int], rows: list[int]
    ) -> None:
        """One statement a user, for all of a view's features."""
        values = ", ".join(f"(?1, '{name}', ?{number}, ?2)" for number, name in enumerate(columns, 3))
        table = list(zip(keys, seconds, *columns.values(), strict=True))
        self._db.executemany(
            f"""INSERT INTO {self._table(view)} (entity_key, feature_name, value, event_ts) VALUES {values}
            ON CONFLICT (entity_key, feature_name)
            DO UPDATE SET value = excluded.value, event_ts = excluded.event_ts""",
            map(table.__getitem__, rows),
        )

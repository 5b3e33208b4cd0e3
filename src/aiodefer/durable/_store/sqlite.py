"""The store for one host: a SQLite file in WAL mode.

A write transaction locks the whole file, so rows and keys need no locks of their own. Batches go
in and out as one JSON text: `sqlite3` gives up the GIL for each row, and beside a busy thread it
would wait 5 ms for each, with the file locked.
"""

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aiodefer.durable._rules.row import Micros, Row, RowState

from .base import (
    COLUMNS,
    IS_SUSPECT,
    ON_CONFLICT_UPDATE,
    PATIENCE,
    RejectedError,
    Store,
    StoreError,
)
from .migrations import SQLITE_MIGRATIONS

_EACH = "(SELECT value FROM json_each(?))"
_CLAIMABLE = f"""visible_at <= ? AND (name IN {_EACH} OR state = 'cancelled')
    AND (? OR NOT {IS_SUSPECT})"""
_UPSERT = f"""INSERT INTO aiodefer_jobs ({COLUMNS})
    SELECT {", ".join(f"json_extract(value, '$[{n}]')" for n in range(len(Row._fields)))}
    FROM json_each(?) WHERE true {ON_CONFLICT_UPDATE}"""

_REMEDIES = {
    sqlite3.SQLITE_BUSY: f"another connection held it for {PATIENCE:g} s; try again",
    sqlite3.SQLITE_NOTADB: "name a SQLite database, or a file that does not exist yet",
    sqlite3.SQLITE_CANTOPEN: "check that its directory exists and can be written",
}


def _to_json(values: Collection[object]) -> str:
    return json.dumps(list(values), ensure_ascii=False)


def _primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class SqliteStore(Store):
    migrations = SQLITE_MIGRATIONS
    clock_tick = 1000

    def __init__(self, path: Path, label: str) -> None:
        super().__init__(label)
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._in_use = threading.RLock()
        with _forking:
            _stores.add(self)

    def now(self) -> Micros:
        [(day,)] = self._execute("SELECT julianday('now') - julianday('1970-01-01')")
        return int(round(day * 86_400_000) * 1000)

    def reserve_ids(self, count: int) -> Sequence[int]:
        [(last_id,)] = self._execute("SELECT last_id FROM aiodefer_job_ids")
        self._execute("UPDATE aiodefer_job_ids SET last_id = ?", last_id + count)
        return range(last_id + 1, last_id + count + 1)

    def lock(self, ids: Collection[int], keys: Collection[str]) -> list[Row]:
        by_id = self._select(f"id IN {_EACH}", _to_json(ids)) if ids else []
        if not keys:
            return by_id
        return by_id + self._select(f"key IN {_EACH} AND state <> 'failed'", _to_json(keys))

    def lock_visible(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Row]:
        rows = self._select(
            f"{_CLAIMABLE} ORDER BY visible_at, id LIMIT ?", now, _to_json(names), suspects, limit
        )
        return sorted(rows, key=lambda row: (row.visible_at, row.id))

    def next_visible(
        self, names: Collection[str], horizon: Micros, *, suspects: bool
    ) -> Micros | None:
        found = self._execute(
            f"SELECT visible_at FROM aiodefer_jobs WHERE {_CLAIMABLE} ORDER BY visible_at LIMIT 1",
            *(horizon, _to_json(names), suspects),
        )
        return found[0][0] if found else None

    def write(self, rows: Collection[Row], deleted: Collection[int]) -> None:
        if deleted:
            self._execute(f"DELETE FROM aiodefer_jobs WHERE id IN {_EACH}", _to_json(deleted))
        if rows:
            self._execute(_UPSERT, _to_json(rows))

    def find(self, *, id: int | None = None, key: str | None = None) -> list[Row]:
        return sorted(self.lock([] if id is None else [id], [] if key is None else [key]))

    def soonest(self, states: Collection[RowState], limit: int) -> list[Row]:
        rows = self._select(
            f"state IN {_EACH} ORDER BY due_at, id LIMIT ?", _to_json(states), limit
        )
        return sorted(rows, key=lambda row: (row.due_at, row.id))

    def tally(self, now: Micros) -> list[tuple[RowState, int, int, Micros]]:
        return self._execute(
            "SELECT state, count(*), sum(due_at <= ?), min(due_at)"
            " FROM aiodefer_jobs GROUP BY state",
            now,
        )

    def announce(self, visible_at: Micros) -> None:
        """SQLite has no way to tell another process."""

    def watch(self, on_news: Callable[[Micros], None]) -> Callable[[], None]:
        return lambda: None

    def close(self) -> None:
        with self._in_use:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    @contextmanager
    def _session(self) -> Iterator[None]:
        with self._in_use:
            try:
                yield
            except sqlite3.Error as error:
                rejected = isinstance(error, sqlite3.IntegrityError | sqlite3.DataError)
                remedy = _REMEDIES.get(_primary_code(error), "check the file and its disk")
                raise (RejectedError if rejected else StoreError)(
                    f"cannot use the store at {self.label}: {error}; {remedy}"
                ) from None
            except OSError as error:
                raise StoreError(
                    f"cannot use the store at {self.label}: {error.strerror}; check the path and "
                    "its permissions"
                ) from None

    def _begin(self, *, write: bool) -> None:
        if self._connection is None:
            self._connect()
        self._execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def _connect(self) -> None:
        if not self.may_create and not self._path.exists():
            raise self._wrong_version(0)
        self._connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode={'rwc' if self.may_create else 'rw'}",
            uri=True,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,  # A fork closes it from the forking thread.
        )
        # In WAL mode anything less than FULL can lose a commit when the power fails.
        self._execute("PRAGMA synchronous = FULL")
        self._execute("PRAGMA fullfsync = ON")
        self._prepare_schema()
        if self.may_create:
            # Only now, because it writes to the file, and a newer store must stay untouched.
            self._execute("PRAGMA journal_mode = WAL")

    def _begin_migration(self) -> None:
        self._execute("BEGIN IMMEDIATE")

    def _has_schema(self) -> bool:
        return bool(self._execute("SELECT 1 FROM sqlite_master WHERE name = 'aiodefer_schema'"))

    def _record_version(self, version: int) -> None:
        self._execute("INSERT INTO aiodefer_schema VALUES (?)", version)

    def _select(self, condition: str, *parameters: object) -> list[Row]:
        [(rows,)] = self._execute(
            f"SELECT json_group_array(json_array({COLUMNS}))"
            f" FROM (SELECT * FROM aiodefer_jobs WHERE {condition})",
            *parameters,
        )
        return list(map(Row._make, json.loads(rows)))

    def _execute(self, sql: str, *parameters: object) -> list[Any]:
        # SQLite's own busy handler backs off to 100 ms, which lets busy writers starve a patient
        # one, and it is not called at all when two processes switch to WAL together.
        assert self._connection is not None
        give_up_at = time.monotonic() + PATIENCE
        while True:
            try:
                return self._connection.execute(sql, parameters).fetchall()
            except sqlite3.OperationalError as error:
                if _primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                    raise
            time.sleep(0.001)


# A child inherits SQLite's record of which locks it holds, but not the locks. Even a new
# connection there would trust that record and could lose commits, so none may be open at a fork.
_stores: weakref.WeakSet[SqliteStore] = weakref.WeakSet()
_paused: list[SqliteStore] = []
_forking = threading.RLock()


def _before_fork() -> None:
    _forking.acquire()
    for store in list(_stores):
        store._in_use.acquire()
        _paused.append(store)
        store.close()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._in_use.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

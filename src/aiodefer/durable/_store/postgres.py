"""The store for many hosts: PostgreSQL, through psycopg's blocking API.

psycopg's async API needs asyncio; this one serves every loop, from a thread.
"""

import json
import os
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg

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
from .migrations import POSTGRES_MIGRATIONS
from .postgres_listener import CHANNEL, Listener
from .postgres_server import Connection, Server

# A key may have no row to lock, so it has an advisory lock: (_LOCK_SPACE, its stripe). Stripes
# keep any number of batches within the server's lock table. Every version of aiodefer that
# shares a store must agree on these, so they are as frozen as the schema.
_LOCK_SPACE = 0x61696F64
_STRIPES = 4096
_MIGRATION_LOCK = -1

# A thread cannot be cancelled, so the server must end whatever takes too long. That includes a
# frozen worker's transaction, whose locks would otherwise stay.
_BEGIN = f"""BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '{PATIENCE:g}s';
    SET LOCAL statement_timeout = '{4 * PATIENCE:g}s';
    SET LOCAL idle_in_transaction_session_timeout = '{2 * PATIENCE:g}s';
    SET LOCAL jit = off"""
# A queue goes from empty to huge faster than its statistics do, so leave the planner no choice.
_BEGIN_WRITE = f"{_BEGIN}; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off"

# Lists travel as JSON, which the standard library writes far faster than psycopg writes arrays.
_TEXTS = "ARRAY(SELECT json_array_elements_text(%s::json))"
_NUMBERS = "ARRAY(SELECT json_array_elements_text(%s::json)::bigint)"
_IDS_OF_KEYS = """ARRAY(
    SELECT found.id FROM json_array_elements_text(%s::json) AS wanted, LATERAL (
        SELECT id FROM aiodefer_jobs
        WHERE left(key, 500) = left(wanted, 500) AND key = wanted AND state <> 'failed'
        OFFSET 0
    ) AS found)"""
_BY_IDS_AND_KEYS = f"id = ANY({_NUMBERS} || {_IDS_OF_KEYS}) ORDER BY id"
_CLAIMABLE = f"""visible_at <= %s::bigint AND (name = ANY({_TEXTS}) OR state = 'cancelled')
    AND (%s OR NOT {IS_SUSPECT}) ORDER BY visible_at, id"""
_UPSERT = f"""INSERT INTO aiodefer_jobs ({COLUMNS})
    SELECT {COLUMNS} FROM json_populate_recordset(NULL::aiodefer_jobs, %s::json)
    {ON_CONFLICT_UPDATE}"""

# A forked child shares these with its parent, so it may neither use them nor close them.
_inherited: list[Connection] = []


def _to_json(values: Collection[object]) -> str:
    return json.dumps(list(values), ensure_ascii=False)


class PostgresStore(Store):
    migrations = POSTGRES_MIGRATIONS

    def __init__(self, server: Server) -> None:
        super().__init__(server.label)
        self._server = server
        self._connection: Connection | None = None
        self._pid = os.getpid()

    def now(self) -> Micros:
        [(now,)] = self._execute("SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint")
        return int(now)

    def reserve_ids(self, count: int) -> Sequence[int]:
        ids = self._execute(
            "SELECT nextval('aiodefer_job_ids') FROM generate_series(1, %s::integer)", count
        )
        return sorted(id for (id,) in ids)

    def lock(self, ids: Collection[int], keys: Collection[str]) -> list[Row]:
        if keys:
            # A statement of its own, so that the next one sees what the last holder committed.
            self._execute(
                "SELECT pg_advisory_xact_lock(%s::integer, stripe::integer)"
                " FROM json_array_elements_text(%s::json) AS stripe",
                _LOCK_SPACE,
                _to_json(sorted({zlib.crc32(key.encode()) % _STRIPES for key in keys})),
            )
        elif not ids:
            return []
        return self._select(f"{_BY_IDS_AND_KEYS} FOR UPDATE", _to_json(ids), _to_json(keys))

    def lock_visible(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Row]:
        return self._select(
            f"{_CLAIMABLE} LIMIT %s::bigint FOR UPDATE SKIP LOCKED",
            *(now, _to_json(names), suspects, limit),
        )

    def next_visible(
        self, names: Collection[str], horizon: Micros, *, suspects: bool
    ) -> Micros | None:
        found = self._execute(
            f"SELECT visible_at FROM aiodefer_jobs WHERE {_CLAIMABLE} LIMIT 1",
            *(horizon, _to_json(names), suspects),
        )
        return found[0][0] if found else None

    def write(self, rows: Collection[Row], deleted: Collection[int]) -> None:
        if deleted:
            self._execute(
                f"DELETE FROM aiodefer_jobs WHERE id = ANY({_NUMBERS})", _to_json(deleted)
            )
        if rows:
            self._execute(_UPSERT, _to_json([row._asdict() for row in rows]))

    def find(self, *, id: int | None = None, key: str | None = None) -> list[Row]:
        ids, keys = [] if id is None else [id], [] if key is None else [key]
        return self._select(_BY_IDS_AND_KEYS, _to_json(ids), _to_json(keys))

    def soonest(self, states: Collection[RowState], limit: int) -> list[Row]:
        return self._select(
            f"state = ANY({_TEXTS}) ORDER BY due_at, id LIMIT %s::bigint", _to_json(states), limit
        )

    def tally(self, now: Micros) -> list[tuple[RowState, int, int, Micros]]:
        return self._execute(
            "SELECT state, count(*), count(*) FILTER (WHERE due_at <= %s), min(due_at)"
            " FROM aiodefer_jobs GROUP BY state",
            now,
        )

    def announce(self, visible_at: Micros) -> None:
        self._execute("SELECT pg_notify(%s, %s)", CHANNEL, str(visible_at))

    def watch(self, on_news: Callable[[Micros], None]) -> Callable[[], None]:
        return Listener(self._server, on_news).close

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            if self._pid == os.getpid():
                connection.close()
            else:
                _inherited.append(connection)

    @contextmanager
    def _session(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            rejected = isinstance(
                error, psycopg.DataError | psycopg.IntegrityError | psycopg.errors.RaiseException
            )
            raise (RejectedError if rejected else StoreError)(self._server.explain(error)) from None

    def _begin(self, *, write: bool) -> None:
        begin = _BEGIN_WRITE if write else _BEGIN
        if self._connection is not None and self._pid == os.getpid():
            try:
                self._execute(begin)
                return
            except psycopg.Error:
                pass  # It died while idle. Nothing has been written, so a new one is as good.
        self.close()
        self._connection, self._pid = self._server.connect(), os.getpid()
        self._check_encoding(self._connection.info.parameter_status("server_encoding"))
        self._prepare_schema()
        self._execute(begin)

    def _check_encoding(self, encoding: str | None) -> None:
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"the database at {self.label} has the encoding {encoding}, which cannot hold "
                "all text; use a database created with ENCODING 'UTF8'"
            )

    def _begin_migration(self) -> None:
        self._execute(f"{_BEGIN}; SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = 0")
        self._execute(
            "SELECT pg_advisory_xact_lock(%s::integer, %s::integer)", _LOCK_SPACE, _MIGRATION_LOCK
        )
        if self._has_schema():
            # Every transaction reads this table first, so this waits for them and holds them off.
            self._execute("LOCK TABLE aiodefer_schema")

    def _has_schema(self) -> bool:
        # Not `to_regclass`: its cache can miss a table created since this transaction began.
        return bool(
            self._execute(
                "SELECT 1 FROM pg_catalog.pg_tables"
                " WHERE tablename = 'aiodefer_schema' AND schemaname = ANY(current_schemas(false))"
            )
        )

    def _record_version(self, version: int) -> None:
        self._execute("INSERT INTO aiodefer_schema VALUES (%s)", version)

    def _select(self, condition: str, *parameters: object) -> list[Row]:
        rows = self._execute(f"SELECT {COLUMNS} FROM aiodefer_jobs WHERE {condition}", *parameters)
        return list(map(Row._make, rows))

    def _execute(self, sql: str, *parameters: object) -> list[Any]:
        assert self._connection is not None
        cursor = self._connection.execute(sql, parameters or None)
        return cursor.fetchall() if cursor.rownumber is not None else []

"""The store for many hosts: a connection to PostgreSQL, through psycopg's blocking API.

psycopg's async API needs asyncio; this one serves every loop, from a thread. Nothing may outlast
a transaction on the server's session, which a pooler hands from client to client.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

from aiodefer._policy.timescales import Micros

from .base import PATIENCE, VERSION, RejectedError, Store, StoreError
from .migrations import POSTGRES_MIGRATIONS
from .postgres_listener import Listener
from .postgres_server import Connection, Server
from .postgres_statements import LOCK_SPACE, MIGRATION_LOCK, PostgresStatements

# A thread cannot be cancelled, so the server must end whatever takes too long. That includes a
# frozen worker's transaction, whose locks would otherwise stay.
_BEGIN = f"""BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '{PATIENCE:g}s';
    SET LOCAL statement_timeout = '{4 * PATIENCE:g}s';
    SET LOCAL idle_in_transaction_session_timeout = '{2 * PATIENCE:g}s';
    SET LOCAL jit = off"""
# Every other value already waits for the disk, and some for more than `on` does.
_FLUSH = """SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') = 'off'"""
# A queue goes from empty to huge faster than its statistics do, so leave the planner no choice.
_BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off"
_VERSION_AND_OIDS = f"""SELECT ({VERSION}), 'aiodefer_jobs'::regclass::oid,
    (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())"""
# Each is one round trip.
_BEGIN_READ = f"{_BEGIN}; {_VERSION_AND_OIDS}"
_BEGIN_WRITE = f"{_BEGIN}; {_BY_INDEX}; {_FLUSH}; {_VERSION_AND_OIDS}"

# Besides SELECT on `aiodefer_schema`, without which no transaction begins.
_GRANTS = [
    *(("table", "aiodefer_jobs", each) for each in ("SELECT", "INSERT", "UPDATE", "DELETE")),
    ("sequence", "aiodefer_job_ids", "USAGE, UPDATE"),  # Either will do.
    ("function", "pg_advisory_xact_lock(integer, integer)", "EXECUTE"),
    ("function", "pg_notify(text, text)", "EXECUTE"),
]

# A forked child shares these with its parent, so it may neither use them nor close them.
_inherited: list[Connection] = []


class PostgresStore(Store):
    dialect = PostgresStatements
    migrations = POSTGRES_MIGRATIONS

    def __init__(self, server: Server) -> None:
        super().__init__(server.label)
        self._server = server
        self._connection: Connection | None = None
        self._pid = os.getpid()
        self._cluster: int | None = None
        # The cluster, table and database of the last write. A promoted standby has the same.
        self._identity: tuple[int | None, ...] | None = None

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

    def _begin(self, *, write: bool) -> tuple[int, bool]:
        [(version, *oids)] = self._execute_or_connect(_BEGIN_WRITE if write else _BEGIN_READ)
        if not write:
            return version, False
        earlier, self._identity = self._identity, (self._cluster, *oids)
        return version, earlier not in (None, self._identity)

    def _execute_or_connect(self, begin: str) -> list[Any]:
        if self._connection is not None and self._pid == os.getpid():
            try:
                return self._execute(begin)
            except psycopg.Error:
                # If it died while idle, nothing has been written, so a new one is as good.
                if not self._connection.closed:
                    raise
        self.close()
        self._connection, self._pid = self._server.connect(), os.getpid()
        self._check_encoding(self._connection.info.parameter_status("server_encoding"))
        # Two new clusters hand out the same oids. Some hosts withhold what tells them apart.
        if self._has_grant("function", "pg_control_system()", "EXECUTE"):
            [(self._cluster,)] = self._execute("SELECT system_identifier FROM pg_control_system()")
        self._migrate()
        return self._execute(begin)

    def _check_encoding(self, encoding: str | None) -> None:
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"the database at {self.label} has the encoding {encoding}, which cannot hold "
                "all text; use a database created with ENCODING 'UTF8'"
            )

    def _obstacle_to_writing(self) -> str | None:
        [(is_standby, is_read_only)] = self._execute(
            "SELECT pg_is_in_recovery(), current_setting('transaction_read_only')::boolean"
        )
        if is_standby:
            return "the server is a standby; name the primary in the URL, alone or as well"
        if is_read_only:
            return "its transactions are read-only; turn default_transaction_read_only off"
        missing = [
            f"GRANT {privilege.partition(',')[0]} ON {kind.upper()} {name}"
            for kind, name, privilege in _GRANTS
            if not self._has_grant(kind, name, privilege)
        ]
        return f"its role lacks privileges; it needs {' and '.join(missing)}" if missing else None

    def _has_grant(self, kind: str, name: str, privilege: str) -> bool:
        return bool(self._execute(f"SELECT has_{kind}_privilege('{name}', '{privilege}')")[0][0])

    def _begin_migration(self) -> None:
        self._execute(
            f"{_BEGIN}; SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = 0; {_FLUSH};"
            f" SELECT pg_advisory_xact_lock({LOCK_SPACE}, {MIGRATION_LOCK})"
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

    def _execute(self, sql: str, /, *parameters: object) -> list[Any]:
        """Without parameters, `sql` may be several statements. The rows are the last one's."""
        assert self._connection is not None
        cursor = self._connection.execute(sql, parameters or None)
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.rownumber is not None else []

"""The store for many hosts: a connection to PostgreSQL, through psycopg's blocking API.

psycopg's async API needs asyncio; this one serves every loop, from a thread. Nothing may outlast
a transaction on the server's session, which a pooler hands from client to client.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

from aiodefer._log import logger
from aiodefer._policy.timescales import Micros
from aiodefer.durable._store.base import (
    PATIENCE,
    STORE_ID,
    VERSION,
    Opening,
    RejectedError,
    Store,
    StoreError,
)
from aiodefer.durable._store.sql import Send, at_once

from .grants import missing_grants
from .listener import Listener
from .migrator import Migrator
from .outbox import settle_outbox
from .schema import POSTGRES
from .server import Connection, Server
from .statements import CHANNEL, PostgresStatements

# A thread cannot be cancelled, so the server must end whatever takes too long. That includes a
# frozen worker's transaction, whose locks would otherwise stay.
_BEGIN = f"""BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '{PATIENCE:g}s';
    SET LOCAL statement_timeout = '{4 * PATIENCE:g}s';
    SET LOCAL idle_in_transaction_session_timeout = '{2 * PATIENCE:g}s';
    SET LOCAL jit = off"""
# Every other value already waits for the disk, and some for more than `on` does.
_FLUSH = """CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""
# A queue goes from empty to huge faster than its statistics do, so leave the planner no choice.
_BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off"
# The planner has no statistics on our indexes' expressions, and would sort a whole task for a page.
_IN_ORDER = "SET LOCAL enable_sort = off"
# A store that was restored from a dump has its old id, but not these.
_OIDS = """'aiodefer_jobs'::regclass::oid,
    (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())"""

_HAS_REQUESTS = """(SELECT id FROM aiodefer_outbox ORDER BY id LIMIT 1) IS NOT NULL
    AND has_table_privilege('aiodefer_outbox', 'DELETE')
    AND NOT current_setting('transaction_read_only')::boolean"""
_TABLES_WAIT = 6 * PATIENCE
_INDEXES_WAIT = PATIENCE

# A forked child shares these with its parent, so it may neither use them nor close them.
_inherited: list[Connection] = []


class PostgresStore(Store):
    dialect = PostgresStatements
    database = "PostgreSQL"
    layout = POSTGRES
    address_parts = "the URL and the schema (schema=, or --schema)"

    def __init__(self, server: Server, schema: str | None, may_migrate: bool) -> None:
        label = server.label if schema is None else f"{server.label} (schema {schema})"
        super().__init__(label, may_migrate)
        self._server = server
        self._schema = schema
        self._begin_any = _BEGIN
        if schema is not None:
            self._begin_any += f'; SET LOCAL search_path = "{schema}"'
        self._connection: Connection | None = None
        self._cursor: psycopg.RawCursor[Any] | None = None  # One only: each is slow to make.
        self._pid = os.getpid()
        # The id and oids at the last write. A promoted standby has the same.
        self._identity: tuple[object, ...] | None = None
        self._lacks_indexes = False  # When it last connected.
        self._must_mention_indexes = True
        self._builder: threading.Thread | None = None

    def check(self) -> None:
        """Also have any missing indexes built, and wait a little for that."""
        self._must_mention_indexes = False
        super().check()
        if not self._lacks_indexes:
            return
        if self._builder is None or not self._builder.is_alive():
            own = PostgresStore(self._server, self._schema, may_migrate=True)
            self._builder = threading.Thread(
                target=own._build_indexes, name="aiodefer-upgrade", daemon=True
            )
            self._builder.start()
        with self._migrating():
            self._builder.join(_INDEXES_WAIT)
        if self._builder.is_alive():
            logger.warning(
                "Starting before the new indexes of the store at %s are built; that goes on in "
                "the background once older transactions have ended, and until then it is slower",
                self.label,
            )

    def watch(self, on_wake: Callable[[Micros], None]) -> Callable[[], None]:
        return Listener(self._server, on_wake).close

    def settle_outbox(self) -> bool:
        return settle_outbox(self)

    def close(self) -> None:
        connection, self._connection, self._cursor = self._connection, None, None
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

    def _begin(self, *, write: bool) -> Send:
        version, id, has_requests, *oids = self._begin_on_any_connection(write=write)
        is_replaced = write and self._identity not in (None, (id, *oids))
        if write:
            self._identity = (id, *oids)
        self._check_opening(Opening(version, id, is_replaced, has_requests))
        return at_once(self._execute)

    def _commit(self, wake_at: Micros | None) -> None:
        self._execute("COMMIT")
        if wake_at is not None:
            # Apart, since a commit that notifies keeps all others that do waiting for its flush.
            try:
                self._execute(f"SELECT pg_notify('{CHANNEL}', $1)", str(wake_at))
            except psycopg.Error as error:  # The commit stands, and polls will find its work.
                logger.warning("Could not notify the workers: %s", self._server.explain(error))

    def _begin_on_any_connection(self, *, write: bool) -> Any:
        if self._connection is not None and self._pid == os.getpid():
            try:
                return self._send_begin(write=write)
            except psycopg.Error:
                # If it died while idle, nothing has been written, so a new one is as good.
                if not self._connection.closed:
                    raise
        migrator = self._connect()
        with migrator.inspect() as catalog:
            needs_migrating = self._needs_migrating(self._execute, catalog.present)
        self._note_parts(catalog.present)
        self._lacks_indexes = False
        if needs_migrating:
            self._add_tables(migrator)
        return self._send_begin(write=write)

    def _add_tables(self, migrator: Migrator) -> None:
        with self._migrating():
            migrator.run(until=migrator.is_usable, patience=_TABLES_WAIT)
        with migrator.inspect() as catalog:
            self._lacks_indexes = not migrator.is_current(catalog.present)
        if self._lacks_indexes and self._must_mention_indexes:
            self._must_mention_indexes = False
            logger.warning(
                "The store at %s is slower until its new indexes are built, by the start of a "
                "scheduler or by `aiodefer migrate`",
                self.label,
            )

    def _build_indexes(self) -> None:
        try:
            with self._session():
                migrator = self._connect()
                # If the store is dropped meanwhile, it is not for this thread to make another.
                migrator.run(until=lambda found: not migrator.is_usable(found), patience=math.inf)
        except StoreError as error:
            logger.warning(
                "The new indexes are left to the next start, or to `aiodefer migrate`: %s",
                str(error),
            )
        finally:
            self.close()

    def _send_begin(self, *, write: bool) -> Any:
        """In one round trip."""
        begin = f"{self._begin_any}; {_BY_INDEX}" + ("" if write else f"; {_IN_ORDER}")
        added = "NULL, false" if self.is_from_first_release else f"({STORE_ID}), {_HAS_REQUESTS}"
        flush = _FLUSH if write else "NULL"
        return self._execute(f"{begin}; {VERSION}, {added}, {_OIDS}, {flush}")[0][:-1]

    def _connect(self) -> Migrator:
        self.close()
        self._connection, self._pid = self._server.connect(), os.getpid()
        self._cursor = psycopg.RawCursor(self._connection)
        self._check_encoding(self._connection.info.parameter_status("server_encoding"))
        return Migrator(
            self._execute,
            lambda present: self._is_current(self._execute, present),
            begin=f"{self._begin_any}; SELECT {_FLUSH}",
            schema=self._schema,
            label=self.label,
            backend_pid=self._connection.info.backend_pid,
        )

    def _migrate(self) -> bool:
        return self._connect().run(until=lambda _: False, patience=math.inf)

    def _script(self) -> list[str]:
        return self._connect().script()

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
        missing = missing_grants(self._execute)
        return f"its role lacks privileges; it needs {' and '.join(missing)}" if missing else None

    def _execute(self, sql: str, /, *parameters: object) -> list[Any]:
        """Without parameters, `sql` may be several statements. The rows are the last one's."""
        assert self._cursor is not None
        cursor = self._cursor.execute(sql, parameters or None)
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.rownumber is not None else []

"""The store for many hosts: a connection to PostgreSQL, through psycopg's blocking API.

psycopg's async API needs asyncio; this one serves every loop, from a thread. Nothing may outlast
a transaction on the server's session, which a pooler hands from client to client.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import psycopg
from psycopg import errors

from aiodefer._log import logger
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.turn import Turn, TurnReply
from aiodefer.durable._store.base import (
    PATIENCE,
    STORE_ID,
    VERSION,
    Opening,
    RejectedError,
    Store,
    StoreError,
)
from aiodefer.durable._store.sql import Send

from . import plain
from .grants import missing_grants
from .listener import Listener
from .migrator import Migrator
from .notify import Wake
from .outbox import settle_outbox
from .schema import POSTGRES
from .server import Connection, Server
from .settings import BEGIN, Settings
from .statements import PostgresStatements
from .wire import Pipeline, Statement, Wire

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
        self._settings = Settings(schema)
        self._wire: Wire | None = None  # Once the connection is ready for use.
        self._pipeline: Pipeline | None = None  # Of the transaction that is under way.
        self._connection: Connection | None = None
        self._cursor: psycopg.RawCursor[Any] | None = None  # One only: each is slow to make.
        self._pid = os.getpid()
        self._is_utf8 = False
        # The id and oids at the last write. A promoted standby has the same.
        self._identity: tuple[object, ...] | None = None
        self._lacks_indexes = False  # When it last connected.
        self._must_mention_indexes = True
        self._builder: threading.Thread | None = None

    def check(self) -> None:
        """Check the store, have any missing indexes built, and wait a little for the build."""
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

    def watch(self, on_wake: Callable[[Micros, str | None], None]) -> Callable[[], None]:
        return Listener(self._server, on_wake).close

    def settle_outbox(self) -> bool:
        return settle_outbox(self)

    def close(self) -> None:
        connection, self._connection, self._cursor = self._connection, None, None
        self._wire = self._pipeline = None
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

    def commit_at_once(self, changes: Sequence[Any]) -> list[Any] | None:
        if changes and all(map(plain.is_plain_save, changes)) and self._can_call_at_once():
            return plain.save_plain(self._call, changes)
        if not (changes and all(map(plain.is_plain_request, changes)) and self._can_call_at_once()):
            return None
        if (rows := plain.add_plain(self._call, changes)) is not None:
            self.on_wake(min(row.due_at for row in rows))
        return rows

    def take_turn_at_once(self, turn: Turn) -> TurnReply | None:
        if (
            turn.generation == self.generation
            and plain.is_plain_turn(turn)
            and self._can_call_at_once()
        ):
            return plain.take_plain_turn(self, self._call, turn)
        return None

    def _can_call_at_once(self) -> bool:
        """Whether a transaction may be sent as one call of a function.

        The connection must be alive: a call that fails may have committed, so none is sent again.
        """
        return (
            self._identity is not None
            and not self.context.lacks
            and self._is_connected()
            and self._is_utf8  # Or its text may be damaged, which JSON cannot carry.
        )

    def _is_connected(self) -> bool:
        wire = self._wire
        return wire is not None and self._pid == os.getpid() and not wire.has_been_ended()

    def _call(self, function: str, *arguments: object, wake: Wake | None = None) -> Any:
        """A whole transaction in one round trip. See `CallFunction`."""
        assert self._identity is not None
        values = " ".join(map(str, self._identity)), self.context.given_time(), *arguments
        marks = ", ".join(f"${number}" for number in range(1, len(values) + 1))
        call = Statement(f"SELECT {function}({marks})", *values)
        with self._session():
            try:
                self._exchange_and_commit(
                    [Statement(BEGIN), Statement(self._settings.for_writing), call], wake
                )
            except (errors.UndefinedTable, errors.UndefinedFunction):
                self.close()  # The store has gone, and nothing was done.
                return None
            except BaseException:
                self.close()
                raise
        assert call.rows is not None
        return call.rows[0][0]

    def _begin(self, *, write: bool) -> Send:
        if is_new := not self._is_connected():
            self._open()
        self._pipeline = Pipeline(
            partial(self._exchange_first, write=write, is_new=is_new), self._exchange
        )
        return self._pipeline

    def _exchange_first(self, statements: list[Statement], *, write: bool, is_new: bool) -> None:
        """Begin the transaction, and check its opening before any other answer is believed."""
        added = "NULL, false" if self.is_from_first_release else f"({STORE_ID}), {_HAS_REQUESTS}"
        opening = Statement(f"{VERSION}, {added}, {_OIDS}")
        settings = Statement(self._settings.for_writing if write else self._settings.for_reading)
        try:
            self._exchange([Statement(BEGIN), settings, opening, *statements])
        except psycopg.Error:
            if not is_new and self._connection is not None and self._connection.closed:
                # It died while idle. Nothing has been committed, so a new one is as good.
                pipeline = self._pipeline
                self._open()
                self._pipeline = pipeline
                return self._exchange_first(statements, write=write, is_new=True)
            if opening.rows:  # What it has found may be the cause.
                self._check_opening(self._to_opening(opening, write)._replace(has_requests=False))
            raise
        return self._check_opening(self._to_opening(opening, write))

    def _to_opening(self, statement: Statement, is_write: bool) -> Opening:
        assert statement.rows is not None
        [(version, id, has_requests, *oids)] = statement.rows
        is_replaced = is_write and self._identity not in (None, (id, *oids))
        if is_write:
            self._identity = (id, *oids)
        return Opening(version, id, is_replaced, has_requests)

    def _commit(self, wake_at: Micros | None, task: str | None) -> None:
        assert self._pipeline is not None
        if not self._pipeline.has_begun:
            self._pipeline.flush()  # No commit may travel with an opening that is still unchecked.
        wake = None if wake_at is None else Wake(wake_at, task=task)
        self._exchange_and_commit(self._pipeline.take_held(), wake)

    def _exchange(self, statements: list[Statement]) -> None:
        assert self._wire is not None
        self._wire.exchange(statements)

    def _exchange_and_commit(self, statements: list[Statement], wake: Wake | None) -> None:
        """Send the statements, the COMMIT and any NOTIFY, in one round trip.

        The NOTIFY comes last, or all others that notify would wait for this commit's flush.
        """
        commit = Statement("COMMIT")
        notify = [] if wake is None else [wake.to_statement(self.context, self._schema)]
        try:
            self._exchange([*statements, commit, *notify])
        except psycopg.Error as error:
            if commit.rows is None:
                raise
            # The commit stands, and polls will find its work.
            logger.warning("Could not notify the workers: %s", self._server.explain(error))
            self.close()

    def _open(self) -> None:
        migrator = self._connect()
        with migrator.inspect() as catalog:
            needs_migrating = self._needs_migrating(self._execute, catalog.present)
        self._note_parts(catalog.present)
        self._lacks_indexes = False
        if needs_migrating:
            self._add_tables(migrator)
        assert self._connection is not None
        self._wire = Wire(self._connection)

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

    def _connect(self) -> Migrator:
        self.close()
        self._connection, self._pid = self._server.connect(), os.getpid()
        self._cursor = psycopg.RawCursor(self._connection)
        encoding = self._connection.info.parameter_status("server_encoding")
        self._check_encoding(encoding)
        self._is_utf8 = encoding == "UTF8"
        return Migrator(
            self._execute,
            lambda present: self._is_current(self._execute, present),
            begin=f"{BEGIN}; {self._settings.for_migrating}",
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
        assert self._pipeline is not None
        self._pipeline.flush()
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

"""The store for many hosts: a connection to PostgreSQL, through psycopg's blocking API.

psycopg's async API needs asyncio; this one serves every loop, from a thread. Nothing may outlast
a transaction on the server's session, which a pooler hands from client to client.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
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
    RejectedError,
    Store,
    StoreError,
    UnsettledError,
)
from aiodefer.durable._store.statements import Statements

from . import plain
from .grants import missing_grants
from .listener import Listener
from .migrator import Migrator
from .outbox import settle_outbox
from .pipeline import BEGIN, Pipeline, Settings, Wake
from .schema import POSTGRES
from .server import Server
from .statements import PostgresStatements
from .wire import Statement, Wire

# A store that was restored from a dump has its old id, but not these.
_OIDS = """'aiodefer_jobs'::regclass::oid,
    (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())"""

_HAS_REQUESTS = """(SELECT id FROM aiodefer_outbox ORDER BY id LIMIT 1) IS NOT NULL
    AND has_table_privilege('aiodefer_outbox', 'DELETE')
    AND NOT current_setting('transaction_read_only')::boolean"""
_TABLES_WAIT = 6 * PATIENCE
_INDEXES_WAIT = PATIENCE


class PostgresStore(Store):
    database = "PostgreSQL"
    layout = POSTGRES
    address_parts = "the URL and the schema (schema=, or --schema)"

    def __init__(self, server: Server, schema: str | None, may_migrate: bool) -> None:
        label = server.label if schema is None else f"{server.label} (schema {schema})"
        super().__init__(label, may_migrate)
        self._server = server
        self._schema = schema
        self._settings = Settings(schema)
        self._wire: Wire | None = None
        # The id and oids at the last write. A promoted standby has the same.
        self._identity: tuple[object, ...] | None = None
        self._lacks_indexes = False  # When it last connected.
        self._must_mention_indexes = True
        self._builder: threading.Thread | None = None

    def watch(self, on_wake: Callable[[Micros, str | None], None]) -> Callable[[], None]:
        return Listener(self._server, on_wake).close

    def settle_outbox(self) -> bool:
        return settle_outbox(self)

    def close(self) -> None:
        wire, self._wire = self._wire, None
        if wire is not None:
            wire.close()

    @contextmanager
    def _session(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            rejected = isinstance(
                error, errors.DataError | errors.IntegrityError | errors.RaiseException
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
            and self._wire is not None
            and self._wire.is_alive()
            and self._wire.encoding == "UTF8"  # Or text may be damaged, which JSON cannot carry.
        )

    def _call(self, function: str, *arguments: object, wake: Wake | None = None) -> Any:
        """A whole transaction in one round trip. See `CallFunction`."""
        assert self._identity is not None
        assert self._wire is not None
        values = " ".join(map(str, self._identity)), self.context.given_time(), *arguments
        marks = ", ".join(f"${number}" for number in range(1, len(values) + 1))
        call = Statement(f"SELECT {function}({marks})", *values)
        statements = [Statement(BEGIN), Statement(self._settings.for_writing), call]
        with self._session():
            try:
                self._wire.commit(statements, self._to_notify(wake))
            except (errors.UndefinedTable, errors.UndefinedFunction):
                self.close()  # The store has gone, and nothing was done.
                return None
            except BaseException:
                self.close()
                raise
        assert call.rows is not None
        return call.rows[0][0]

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Statements]:
        if is_new := self._wire is None or not self._wire.is_alive():
            self._open()
        pipeline = Pipeline(partial(self._begin, write=write, is_new=is_new))
        statements = PostgresStatements(pipeline, self.context)
        yield statements
        at, task = statements.wake_at, statements.wake_for
        pipeline.commit(self._to_notify(None if at is None else Wake(at, task=task)))

    def _begin(self, statements: list[Statement], *, write: bool, is_new: bool) -> Wire:
        """Begin the transaction, and check its opening before any other answer is believed."""
        assert self._wire is not None
        added = "NULL, false" if self.is_from_first_release else f"({STORE_ID}), {_HAS_REQUESTS}"
        opening = Statement(f"{VERSION}, {added}, {_OIDS}")
        settings = Statement(self._settings.for_writing if write else self._settings.for_reading)
        try:
            self._wire.exchange([Statement(BEGIN), settings, opening, *statements])
        except psycopg.Error:
            if not is_new and self._wire.connection.closed:
                # It died while idle. Nothing has been committed, so a new one is as good.
                self._open()
                return self._begin(statements, write=write, is_new=True)
            if opening.rows:  # What it has found may be the cause.
                self._read_opening(opening, write=write)
            raise
        if self._read_opening(opening, write=write) and self.outbox == "unknown":
            raise UnsettledError
        return self._wire

    def _read_opening(self, opening: Statement, *, write: bool) -> bool:
        """Check the opening. Returns whether the outbox has requests that we could settle."""
        assert opening.rows is not None
        [(version, id, has_requests, *oids)] = opening.rows
        is_replaced = write and self._identity not in (None, (id, *oids))
        if write:
            self._identity = (id, *oids)
        self._check_opening(version, id, is_replaced=is_replaced)
        return bool(has_requests)

    def _to_notify(self, wake: Wake | None) -> Statement | None:
        return None if wake is None else wake.to_statement(self.context, self._schema)

    # Connecting and migrating.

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

    def _open(self) -> None:
        migrator = self._connect()
        with migrator.inspect() as catalog:
            needs_migrating = self._needs_migrating(self._execute, catalog.present)
        self._note_parts(catalog.present)
        self._lacks_indexes = False
        if not needs_migrating:
            return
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
            with self._session(), closing(self):
                migrator = self._connect()
                # If the store is dropped meanwhile, it is not for this thread to make another.
                migrator.run(until=lambda found: not migrator.is_usable(found), patience=math.inf)
        except StoreError as error:
            logger.warning(
                "The new indexes are left to the next start, or to `aiodefer migrate`: %s",
                str(error),
            )

    def _connect(self) -> Migrator:
        self.close()
        self._wire = Wire(self._server)
        if (encoding := self._wire.encoding) not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"the database at {self.label} has the encoding {encoding}, which cannot hold "
                "all text; use a database created with ENCODING 'UTF8'"
            )
        return Migrator(
            self._execute,
            lambda present: self._is_current(self._execute, present),
            begin=f"{BEGIN}; {self._settings.for_migrating}",
            schema=self._schema,
            label=self.label,
            backend_pid=self._wire.connection.info.backend_pid,
        )

    def _migrate(self) -> bool:
        return self._connect().run(until=lambda _: False, patience=math.inf)

    def _script(self) -> list[str]:
        return self._connect().script()

    def _obstacle_to_writing(self, statements: Statements) -> str | None:
        [(is_standby, is_read_only)] = statements.query(
            "SELECT pg_is_in_recovery(), current_setting('transaction_read_only')::boolean"
        )
        if is_standby:
            return "the server is a standby; name the primary in the URL, alone or as well"
        if is_read_only:
            return "its transactions are read-only; turn default_transaction_read_only off"
        missing = missing_grants(self._execute)
        return f"its role lacks privileges; it needs {' and '.join(missing)}" if missing else None

    def _execute(self, sql: str, /, *parameters: object) -> list[Any]:
        assert self._wire is not None
        return self._wire.execute(sql, parameters)

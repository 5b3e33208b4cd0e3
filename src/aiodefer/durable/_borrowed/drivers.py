"""The connections that callers can pass, each reduced to a way of running a statement.

No library is imported here: an object of one can exist only if its caller has imported it. Sync
drivers get coroutines too, which never suspend, so that all that lies above is written once.
"""

import sqlite3
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from aiodefer.durable._store.base import StoreError
from aiodefer.durable._store.sql import Execute

T = TypeVar("T")

# Stands for a parameter in PostgreSQL's statements. Unlike `%s` or `$1`, no name can contain it.
MARK = "\0"

_LIBRARIES = ("aiosqlite", "asyncpg", "django", "psycopg", "sqlalchemy", "sqlite3")
_SUPPORTED = (
    "pass a connection of psycopg 3, asyncpg or sqlite3, a Session or Connection of SQLAlchemy "
    "(sync or async, on one of those or aiosqlite), or Django's connection"
)
_BUSY = (
    "SQLite does not wait for the write lock in a transaction that has already read; begin yours "
    "with BEGIN IMMEDIATE (in Django, put 'transaction_mode': 'IMMEDIATE' in the database's "
    "OPTIONS), or if it did wait, raise the connection's timeout"
)
_UNBOUND = (
    "connection is a session with no single bind, so it cannot tell which database has the store; "
    "pass session.connection(bind_arguments={'mapper': SomeModel}), awaited if it is async"
)


@dataclass(repr=False)  # The driver's own repr may hold a password.
class Link:
    """A caller's connection.

    Args:
        raw: The driver's own object, whatever is wrapped around it.
        execute_async: For an async driver: runs one statement, and returns its rows.
        run_sync: For any other: calls a function with a sync way to do so.
        translate_errors: Entered around `run`, for a framework that must see its driver's errors.
    """

    raw: Any
    execute_async: Callable[..., Awaitable[list[Any]]] | None = None
    run_sync: Callable[[Callable[[Execute], Any]], Awaitable[Any]] | None = None
    translate_errors: AbstractContextManager[object] | None = None

    def __post_init__(self) -> None:
        raw = self.raw
        self.database: Literal["SQLite", "PostgreSQL"]
        if _is(raw, "sqlite3", "Connection") or _is(raw, "aiosqlite", "Connection"):
            self.database = "SQLite"
        elif _is(raw, "psycopg", "BaseConnection") or _is(raw, "asyncpg", "Connection"):
            self.database = "PostgreSQL"
        else:
            raise TypeError(f"connection runs on {_kind_of(raw)}, an unknown driver; {_SUPPORTED}")
        if _is(raw, "psycopg", "BaseConnection") and raw.pgconn.pipeline_status:
            raise ValueError(
                "connection is in pipeline mode, which holds back the answers that this call "
                "needs; make the call outside the pipeline() block, in the same transaction"
            )

    def is_in_transaction(self) -> bool:
        if self.database == "SQLite":
            return bool(self.raw.in_transaction)
        if _is(self.raw, "asyncpg", "Connection"):
            return bool(self.raw.is_in_transaction())
        return bool(self.raw.info.transaction_status.name != "IDLE")

    async def execute(self, sql: str, /, *parameters: object) -> list[Any]:
        if _is(self.raw, "asyncpg", "Connection"):
            first, *rest = sql.split(MARK)
            sql = first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))
        elif self.database == "PostgreSQL":
            sql = sql.replace("%", "%%").replace(MARK, "%s")
        if self.execute_async is None:
            return await self.run(lambda execute: execute(sql, *parameters))
        with _drivers_errors():
            return await self.execute_async(sql, *parameters)

    async def run(self, work: Callable[[Execute], T]) -> T:
        assert self.run_sync is not None
        with _drivers_errors(), self.translate_errors or nullcontext(), _text_as_str(self.raw):
            result: T = await self.run_sync(work)
        return result


async def to_link(connection: Any, *, is_blocking: bool) -> Link:
    adapter = next((each for each in _ADAPTERS if _is(connection, each[0], each[1])), None)
    if adapter is None:
        # Not its repr, which may hold a password.
        raise TypeError(f"connection cannot be {_kind_of(connection)}; {_SUPPORTED}")
    *_, is_sync, adapt = adapter
    if is_sync and not is_blocking:
        raise TypeError(
            f"connection is {_kind_of(connection)}, which would block the loop; pass an async "
            "one, or give this one to schedule_blocking or cancel_blocking"
        )
    if is_blocking and not is_sync:
        raise TypeError(
            f"connection is {_kind_of(connection)}, which a blocking call cannot await; write "
            "`await jobs.schedule(...)` or `await jobs.cancel(...)`"
        )
    with _drivers_errors():
        return await adapt(connection)


def _sync_link(raw: object, execute: Execute) -> Link:
    async def run(work: Callable[[Execute], T]) -> T:
        return work(execute)

    return Link(raw, run_sync=run)


async def _sqlite3(connection: sqlite3.Connection) -> Link:
    def execute(sql: str, /, *parameters: object) -> list[Any]:
        with closing(connection.cursor()) as cursor:
            cursor.row_factory = None
            return cursor.execute(sql, parameters).fetchall()

    return _sync_link(connection, execute)


# Cursors of our own making, so that the caller's factories play no part. They prepare nothing,
# which a pooler would mix up.


async def _psycopg(connection: Any) -> Link:
    def execute(sql: str, /, *parameters: object) -> list[Any]:
        psycopg = sys.modules["psycopg"]
        with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
            cursor.execute(sql, parameters, prepare=False)
            return list(cursor) if cursor.description else []

    return _sync_link(connection, execute)


async def _async_psycopg(connection: Any) -> Link:
    async def execute(sql: str, /, *parameters: object) -> list[Any]:
        psycopg = sys.modules["psycopg"]
        async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
            await cursor.execute(sql, parameters, prepare=False)
            return list(await cursor.fetchall()) if cursor.description else []

    return Link(connection, execute_async=execute)


async def _asyncpg(connection: Any) -> Link:
    return Link(connection, execute_async=connection.fetch)


async def _django(connection: Any) -> Link:
    connection.validate_thread_sharing()
    connection.validate_no_broken_transaction()
    connection.cursor().close()  # This connects, after the check of CONN_HEALTH_CHECKS.
    raw = connection.connection  # `atomic` begins its transaction there at once.
    link = await (_sqlite3 if isinstance(raw, sqlite3.Connection) else _psycopg)(raw)
    # Django replaces a dead connection only if it has seen an error on it.
    link.translate_errors = connection.wrap_database_errors
    return link


def _through_sqlalchemy(connection: Any, sql: str, /, *parameters: object) -> list[Any]:
    """Run statements through SQLAlchemy, which begins its transaction only at the first one."""
    try:
        # Either option would declare a cursor on the server, which only a plain SELECT can have.
        options = {"stream_results": False, "yield_per": None}
        result = connection.exec_driver_sql(sql, parameters, options)
    except Exception as error:
        original = getattr(error, "orig", None)
        if isinstance(original, sqlite3.Error) and not _is_busy(original):
            raise original from None  # SQLite's statements tell errors apart by their codes.
        raise
    return list(result) if result.returns_rows else []


async def _sqlalchemy(connection: Any) -> Link:
    raw = connection.connection.driver_connection
    return _sync_link(raw, partial(_through_sqlalchemy, connection))


async def _async_sqlalchemy(connection: Any) -> Link:
    async def run(work: Callable[[Execute], Any]) -> Any:
        return await connection.run_sync(lambda sync: work(partial(_through_sqlalchemy, sync)))

    return Link((await connection.get_raw_connection()).driver_connection, run_sync=run)


async def _session(session: Any) -> Link:
    return await _sqlalchemy(session.connection())


async def _async_session(session: Any) -> Link:
    return await _async_sqlalchemy(await session.connection())


# The module, the class, whether it is sync, and its adapter.
_ADAPTERS: list[tuple[str, str, bool, Callable[[Any], Awaitable[Link]]]] = [
    ("sqlite3", "Connection", True, _sqlite3),
    ("psycopg", "Connection", True, _psycopg),
    ("psycopg", "AsyncConnection", False, _async_psycopg),
    ("asyncpg", "Connection", False, _asyncpg),
    ("sqlalchemy.engine", "Connection", True, _sqlalchemy),
    ("sqlalchemy.orm", "Session", True, _session),
    ("sqlalchemy.orm", "scoped_session", True, _session),
    ("sqlalchemy.ext.asyncio", "AsyncConnection", False, _async_sqlalchemy),
    ("sqlalchemy.ext.asyncio", "AsyncSession", False, _async_session),
    ("sqlalchemy.ext.asyncio", "async_scoped_session", False, _async_session),
    ("django.utils.connection", "ConnectionProxy", True, _django),
    ("django.db.backends.base.base", "BaseDatabaseWrapper", True, _django),
]


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_busy(error: object) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _kind_of(value: object) -> str:
    return f"a {type(value).__module__}.{type(value).__qualname__}"


@contextmanager
def _text_as_str(raw: Any) -> Iterator[None]:
    """Set a `text_factory` aside for a moment, since SQLite's cursors have none of their own."""
    if (factory := getattr(raw, "text_factory", str)) is not str:
        raw.text_factory = str
    try:
        yield
    finally:
        if factory is not str:
            with suppress(ValueError):  # aiosqlite's, if the connection has been closed since.
                raw.text_factory = factory


@contextmanager
def _drivers_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        origins = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
        original = getattr(error, "orig", None) or error  # SQLAlchemy's text has the parameters.
        if _is(error, "django.db", "Error"):
            original = error.__cause__ or error
        if _is(error, "sqlalchemy.exc", "UnboundExecutionError"):
            raise ValueError(_UNBOUND) from error
        if is_busy := _is_busy(original):
            error.add_note(_BUSY)
        # These ask for the whole transaction again, and the caller knows them by their types.
        must_repeat = is_busy or str(getattr(original, "sqlstate", "")).startswith("40")
        if must_repeat or origins.isdisjoint(_LIBRARIES):
            raise
        reason = str(original).strip().partition("\n")[0]
        raise StoreError(
            f"cannot use the connection that was passed: {reason}; it must be open, be allowed to "
            "write to the store, and have no transaction that has failed"
        ) from error

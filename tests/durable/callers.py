"""A caller's connection for each driver, behind one interface."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio
import psycopg
import pytest

SQLITE = ["sqlite3", "sqlalchemy", "session", "async-sqlalchemy", "async-session", "django"]
POSTGRES = [
    *("psycopg", "async-psycopg", "asyncpg", "django", "sqlalchemy", "session"),
    *("async-sqlalchemy", "async-session", "async-sqlalchemy+asyncpg", "async-session+asyncpg"),
]
EVERY_DRIVER = [("sqlite", each) for each in SQLITE] + [("postgres", each) for each in POSTGRES]


class Caller:
    """Uses its library as an application would: `transaction()` nests by savepoints."""

    def __init__(self, connection, execute, begin, close):
        self.connection = connection
        self.execute = execute
        self.close = close
        self._begin = begin
        self._depth = 0

    @asynccontextmanager
    async def transaction(self, *, commit=True):
        self._depth += 1
        try:
            async with self._begin(self._depth > 1):
                yield
                if not commit:
                    raise Abandoned
        except Abandoned:
            pass
        finally:
            self._depth -= 1

    async def schedule(self, jobs, *args, **options):
        return await jobs.schedule(*args, connection=self.connection, **options)

    async def cancel(self, jobs, key):
        return await jobs.cancel(key, connection=self.connection)


class SyncCaller(Caller):
    """Lives in a thread of its own, as `sqlite3` and Django demand."""

    def __init__(self, call, connection, execute, begin, close):
        @asynccontextmanager
        async def begin_there(is_nested):
            block = await call(begin, is_nested)
            await call(block.__enter__)
            try:
                yield
            except BaseException as error:
                await call(block.__exit__, type(error), error, None)
                raise
            await call(block.__exit__, None, None, None)

        super().__init__(connection, partial(call, execute), begin_there, partial(call, close))
        self.call = call

    async def schedule(self, jobs, *args, **options):
        return await self.call(jobs.schedule_blocking, *args, connection=self.connection, **options)

    async def cancel(self, jobs, key):
        return await self.call(jobs.cancel_blocking, key, connection=self.connection)


class Abandoned(Exception):
    """Rolls a block back."""


@asynccontextmanager
async def connect(db, driver):
    async with AsyncExitStack() as stack:
        if driver.startswith("async"):
            caller = await _connect_async(db, driver, stack)
        else:
            thread = stack.enter_context(ThreadPoolExecutor(1))

            async def call(function, *args, **options):
                future = thread.submit(function, *args, **options)
                return await anyio.to_thread.run_sync(future.result)

            caller = SyncCaller(call, *await call(_connect_sync, db, driver))
        stack.push_async_callback(caller.close)
        yield caller


def _connect_sync(db, driver):
    if driver == "sqlite3":
        raw = sqlite3.connect(db.path, timeout=60)
        raw.row_factory = lambda cursor, row: {"not": "a tuple"}
        return raw, raw.execute, lambda is_nested: _Savepoint(raw) if is_nested else raw, raw.close
    if driver == "psycopg":
        raw = psycopg.connect(
            db.url, row_factory=psycopg.rows.dict_row, cursor_factory=psycopg.RawCursor
        )
        return raw, raw.execute, lambda _: raw.transaction(), raw.close
    if driver == "django":
        return _django(db)
    sqlalchemy = pytest.importorskip("sqlalchemy")
    engine = sqlalchemy.create_engine(**_engine_options(db), poolclass=sqlalchemy.NullPool)
    if driver == "session":
        return _sqlalchemy(pytest.importorskip("sqlalchemy.orm").Session(engine))
    return _sqlalchemy(engine.connect())


class _Savepoint:
    def __init__(self, raw):
        self.raw = raw

    def __enter__(self):
        self.raw.execute("SAVEPOINT mine")

    def __exit__(self, kind, *_):
        self.raw.execute("ROLLBACK TO mine" if kind else "RELEASE mine")


def _django(db):
    django = pytest.importorskip("django")
    from django.conf import settings
    from django.db import connection, connections, transaction

    if not settings.configured:
        settings.configure()
        django.setup()
    if db.kind == "sqlite":
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": db.path}
    else:
        options = psycopg.conninfo.conninfo_to_dict(db.url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
        database["OPTIONS"] = options
    connections["default"] = type(connections)({"default": database})["default"]

    def execute(sql):
        with connection.cursor() as cursor:
            cursor.execute(sql)

    return connection, execute, lambda _: transaction.atomic(), connection.close


def _sqlalchemy(it):
    from sqlalchemy import text

    def begin(is_nested):
        return it.begin_nested() if is_nested else it.begin()

    return it, lambda sql: it.execute(text(sql)), begin, it.close


async def _connect_async(db, driver, stack):
    if driver == "async-psycopg":
        raw = await psycopg.AsyncConnection.connect(db.url, row_factory=psycopg.rows.dict_row)
        return Caller(raw, raw.execute, lambda _: raw.transaction(), raw.close)
    if driver == "asyncpg":
        raw = await pytest.importorskip("asyncpg").connect(**asyncpg_options(db))
        await raw.set_type_codec("json", encoder=repr, decoder=len, schema="pg_catalog")
        return Caller(raw, raw.execute, lambda _: raw.transaction(), raw.close)
    alchemy = pytest.importorskip("sqlalchemy.ext.asyncio")
    if driver.endswith("+asyncpg"):
        options = {  # As PgBouncer needs.
            "url": "postgresql+asyncpg://?prepared_statement_cache_size=0",
            "connect_args": asyncpg_options(db) | {"prepared_statement_name_func": lambda: ""},
        }
    else:
        options = _engine_options(db, "sqlite+aiosqlite:")
    engine = alchemy.create_async_engine(**options)
    stack.push_async_callback(engine.dispose)
    it = alchemy.AsyncSession(engine) if "session" in driver else await engine.connect()
    return Caller(*_sqlalchemy(it))


def asyncpg_options(db):
    options = psycopg.conninfo.conninfo_to_dict(db.url)
    return {name: options.get(name) for name in ("host", "port", "user", "password")} | {
        "database": options.get("dbname"),
        "server_settings": {"search_path": db.schema} if db.schema else None,
        "statement_cache_size": 0,  # As PgBouncer needs.
    }


def _engine_options(db, sqlite_scheme="sqlite:"):
    if db.kind == "sqlite":
        return {"url": db.url.replace("sqlite:", sqlite_scheme)}
    url = db.url.replace("postgresql:", "postgresql+psycopg:")
    return {"url": url, "connect_args": {"prepare_threshold": None}}  # For PgBouncer.

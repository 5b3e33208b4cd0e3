"""`connection=`, with each driver: commits, rollbacks, savepoints and bad connections."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import AsyncExitStack, closing
from functools import partial

import psycopg
import pytest

from aiodefer import KeyConflictError
from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._store import thread

from . import released
from .callers import EVERY_DRIVER, POSTGRES, asyncpg_options, connect
from .databases import Postgres, Sqlite
from .support import ONE_LOOP, at, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]

each_driver = pytest.mark.parametrize(("db", "driver"), EVERY_DRIVER, indirect=["db"])


async def stored(jobs):
    return sorted(job.args[0] for job in await jobs.jobs())


@each_driver
async def test_a_change_shares_the_fate_of_its_transaction(db, driver, jobs, clock):
    note, runs = recorder(jobs, clock)
    async with connect(db, driver) as caller:
        # There is no store yet, and ours is the first statement.
        async with caller.transaction(commit=False):
            await caller.schedule(jobs, 5, note, "rolled back")
            await caller.schedule(jobs, 5, note, "rolled back", key="a")
        assert await stored(jobs) == []

        async with caller.transaction():
            plain = await caller.schedule(jobs, 5, note, "100% plain ü")
            keyed = await caller.schedule(jobs, 6, note, "keyed", key="it's :a %s $1")
            async with caller.transaction(commit=False):
                await caller.schedule(jobs, 5, note, "undone")
                await caller.schedule(jobs, 5, note, "undone", key="b")
                assert await caller.cancel(jobs, keyed.key)
            async with caller.transaction():
                nested = await caller.schedule(jobs, 7, note, "nested", key="b")
            with pytest.raises(KeyConflictError):
                await caller.schedule(jobs, 5, note, "refused", key="b")
            assert await stored(jobs) == []
        assert await jobs.jobs() == [plain, keyed, nested]
        assert plain.due_at == at(5)

        async with caller.transaction(commit=False):
            assert await caller.cancel(jobs, "b")
        assert await jobs.get("b") == nested
        async with caller.transaction():
            assert await caller.cancel(jobs, "b")
            assert not await caller.cancel(jobs, "b")

    async with jobs:
        await clock.advance(10)
    assert runs == [(5, "100% plain ü"), (6, "keyed")]


@each_driver
async def test_a_connection_that_cannot_be_used_is_refused(db, driver, jobs, clock):
    note, _ = recorder(jobs, clock)
    async with connect(db, driver) as caller:
        if driver.startswith("async"):
            with pytest.raises(TypeError, match="cannot await"):
                jobs.schedule_blocking(0, note, 1, connection=caller.connection)
        else:
            with pytest.raises(TypeError, match="schedule_blocking"):
                await jobs.schedule(0, note, 1, connection=caller.connection)
        if db.kind == "postgres":
            async with caller.transaction(commit=False):
                with pytest.raises(Exception, match="division by zero"):
                    await caller.execute("SELECT 1 / 0")
                with pytest.raises(StoreError, match="transaction is aborted"):
                    await caller.schedule(jobs, 0, note, 1)
        if "session" not in driver and driver != "django":  # Those connect again.
            await caller.close()
            with pytest.raises(StoreError, match="closed"):
                await caller.schedule(jobs, 0, note, 1)
    assert await stored(jobs) == []


@pytest.mark.parametrize("thing", ["postgresql://me:secret@host/db", 7, False, sqlite3.connect])
async def test_an_unknown_kind_of_object_is_refused(sqlite, clock, thing):
    jobs = DurableScheduler(sqlite.url)
    note, _ = recorder(jobs, clock)
    with pytest.raises(TypeError, match=r"connection cannot be .* psycopg 3") as caught:
        await jobs.schedule(0, note, connection=thing)
    assert "secret" not in str(caught.value)
    assert not sqlite.path.exists()


async def test_another_database_is_refused_and_its_transaction_goes_on(
    sqlite, cluster, pooled, clock, tmp_path
):
    on_file, on_server = DurableScheduler(sqlite.url), DurableScheduler(pooled.url)
    async with on_file:
        pass
    shutil.copy(sqlite.path, tmp_path / "copy.db")
    others = [(Sqlite(tmp_path / "copy.db"), "sqlite3"), (Postgres(cluster.url()), "psycopg")]
    for jobs in (on_file, on_server):
        note, _ = recorder(jobs, clock)
        for other, driver in others:
            async with connect(other, driver) as caller, caller.transaction():
                with pytest.raises(ValueError, match="cannot span two databases"):
                    await caller.schedule(jobs, 0, note, 1)
                await caller.execute("SELECT 1")
        assert await stored(jobs) == []
        await jobs.stop()


async def test_the_store_is_found_whatever_the_search_path(cluster, pooled, clock):
    name = psycopg.conninfo.conninfo_to_dict(pooled.url)["dbname"]
    pooled.execute('CREATE SCHEMA "50% :odd $1"')
    pooled.execute(f'ALTER DATABASE {name} SET search_path = "50% :odd $1"')
    direct = Postgres(cluster.url(name))
    for options in ({}, {"schema": "queue"}):
        async with DurableScheduler(direct.url, worker=False, **options) as jobs:
            note, _ = recorder(jobs, clock)
            for driver in ("session", "asyncpg"):
                async with connect(direct, driver) as caller, caller.transaction():
                    await caller.execute("SET search_path = public")
                    await caller.schedule(jobs, 0, note, driver)
                    await caller.schedule(jobs, 0, note, driver, key=driver)
            assert await stored(jobs) == ["asyncpg", "asyncpg", "session", "session"]


async def test_every_driver_works_through_pgbouncer(pooled, clock):
    drivers = POSTGRES
    async with DurableScheduler(pooled.url, worker=False) as jobs:
        note, _ = recorder(jobs, clock)
        for driver in drivers:
            async with connect(pooled, driver) as caller:
                for _ in range(7):  # Past the count at which psycopg would prepare a statement.
                    async with caller.transaction():
                        await caller.schedule(
                            jobs, 0, note, driver, key=driver, on_conflict="replace"
                        )
        assert await stored(jobs) == sorted(drivers)

    # Callers hold all of the pool, so a first call that needed a connection of its own would hang.
    async with DurableScheduler(pooled.url, worker=False) as jobs:
        async with AsyncExitStack() as stack:
            callers = [await stack.enter_async_context(connect(pooled, "psycopg")) for _ in "abc"]
            for caller in callers:
                await stack.enter_async_context(caller.transaction())
            for caller, driver in zip(callers, drivers, strict=False):
                assert await caller.cancel(jobs, driver)
        assert await stored(jobs) == sorted(drivers[3:])


async def test_a_first_call_that_finds_the_pooler_full_names_the_remedy(pooled, clock, monkeypatch):
    cold, warm = DurableScheduler(pooled.url), DurableScheduler(pooled.url)
    with closing(pooled.connect()) as connection:
        warm.cancel_blocking("warm-up", connection=connection)
    async with AsyncExitStack() as stack:
        for _ in range(3):
            caller = await stack.enter_async_context(connect(pooled, "psycopg"))
            await stack.enter_async_context(caller.transaction())
        with monkeypatch.context() as patch:
            patch.setattr(thread, "_CALL_TIMEOUT", 0.1)
            assert not await caller.cancel(warm, "k")
            with pytest.raises(StoreError, match=r"fill a pooler.*at boot"):
                await caller.cancel(cold, "k")
    for jobs in (cold, warm):
        await jobs.stop()


@pytest.mark.parametrize("key", [None, "k"])
async def test_a_store_that_has_become_newer_is_left_untouched(db, jobs, clock, key):
    note, _ = recorder(jobs, clock)
    async with connect(db, "async-sqlalchemy") as caller:
        async with caller.transaction():
            await caller.schedule(jobs, 0, note, 1)
        db.execute("INSERT INTO aiodefer_schema VALUES (2)")
        async with caller.transaction():
            for call in (
                lambda: caller.schedule(jobs, 0, note, 2, key=key),
                lambda: caller.cancel(jobs, "k"),
                lambda: jobs.schedule_many(
                    0, note, [(2,), (3,)], key=key and str, connection=caller.connection
                ),
            ):
                with pytest.raises(StoreError, match=r"version 2.*upgrade aiodefer"):
                    await call()
    assert db.count() == 1
    assert db.kind == "sqlite" or db.execute("TABLE aiodefer_outbox") == []


async def test_a_snapshot_that_is_older_than_the_store_can_write_to_it(postgres, clock):
    jobs = DurableScheduler(postgres.url)
    note, _ = recorder(jobs, clock)
    async with connect(postgres, "psycopg") as caller, caller.transaction():
        await caller.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        await caller.schedule(jobs, 0, note, 1)
        await caller.schedule(jobs, 0, note, 2, key="k")
    assert await stored(jobs) == [1, 2]


async def test_a_call_with_a_key_reads_no_other_keys(postgres, clock):
    released.restore(postgres)
    released.fill(postgres, 5000)
    jobs = DurableScheduler(postgres.url)
    note, _ = recorder(jobs, clock)
    await jobs.statistics()
    with closing(postgres.connect()) as connection:
        connection.execute(
            "BEGIN; INSERT INTO aiodefer_outbox SELECT -n, n, '' FROM generate_series(1, 5000) n;"
            " ANALYZE aiodefer_jobs, aiodefer_outbox"
        )
        jobs.schedule_blocking(0, note, key="key 9", on_conflict="replace", connection=connection)
        assert jobs.cancel_blocking("key 10", connection=connection)
        [(read,)] = connection.execute(
            "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
        )
    assert 0 < read < 50


@pytest.mark.parametrize("driver", ["sqlite3", "sqlalchemy", "async-sqlalchemy", "django"])
@pytest.mark.parametrize("factory", [bytes, lambda text: text.decode().upper()])
async def test_a_text_factory_plays_no_part_and_is_kept(sqlite, clock, driver, factory):
    jobs = DurableScheduler(sqlite.url)
    note, _ = recorder(jobs, clock)
    await jobs.schedule(0, note, "old", key="k")
    async with connect(sqlite, driver) as caller, caller.transaction():
        raw = caller.connection
        if driver == "async-sqlalchemy":
            raw = (await raw.get_raw_connection()).driver_connection
        elif driver != "sqlite3":
            raw = await caller.call(getattr, raw, "connection")
            raw = getattr(raw, "driver_connection", raw)
        raw.text_factory = factory
        await caller.schedule(jobs, 0, note, "new", key="k", on_conflict="replace")
        assert raw.text_factory is factory
    assert await stored(jobs) == ["new"]


async def test_a_pipeline_is_refused_by_name(postgres, clock):
    jobs = DurableScheduler(postgres.url)
    note, _ = recorder(jobs, clock)
    refused = partial(pytest.raises, ValueError, match="pipeline mode")
    with closing(postgres.connect()) as connection, connection.pipeline(), refused():
        jobs.schedule_blocking(0, note, 1, connection=connection)
    async with connect(postgres, "async-psycopg") as caller, caller.connection.pipeline():
        with refused():
            await caller.schedule(jobs, 0, note, 1)
    assert await stored(jobs) == []


async def test_what_stands_in_for_a_connection_is_taken_too(postgres, clock):
    asyncpg, orm = pytest.importorskip("asyncpg"), pytest.importorskip("sqlalchemy.orm")
    async with DurableScheduler(postgres.url, worker=False) as jobs:
        note, _ = recorder(jobs, clock)
        async with asyncpg.create_pool(min_size=1, **asyncpg_options(postgres)) as pool:
            with pytest.raises(TypeError, match=r"cannot be a asyncpg\.pool\.Pool"):
                await jobs.schedule(0, note, "pool", connection=pool)
            async with pool.acquire() as lent, lent.transaction():
                await jobs.schedule(0, note, "lent", key="a", connection=lent)
            with pytest.raises(StoreError, match="released"):
                await jobs.schedule(0, note, "given back", connection=lent)
        async with connect(postgres, "session") as caller, caller.transaction():
            caller.connection = orm.scoped_session(lambda session=caller.connection: session)
            await caller.schedule(jobs, 0, note, "scoped")
        assert await stored(jobs) == ["lent", "scoped"]


async def test_a_connection_that_commits_each_statement_stores_at_once(db, jobs, clock):
    note, _ = recorder(jobs, clock)
    with closing(db.connect()) as connection:
        job = jobs.schedule_blocking(5, note, 1, key="a", connection=connection)
        assert await jobs.get("a") == job
        assert jobs.cancel_blocking("a", connection=connection)
        assert await jobs.get("a") is None
    jobs.schedule_blocking(5, note, 1, key="a")
    assert [jobs.cancel_blocking("a"), jobs.cancel_blocking("a")] == [True, False]


@pytest.mark.parametrize("commit", [True, False])
async def test_on_sqlite_the_first_use_can_be_under_the_write_lock(sqlite, clock, commit):
    jobs = DurableScheduler(sqlite.url)
    note, _ = recorder(jobs, clock)
    sqlite.execute("CREATE TABLE orders (id)")
    async with connect(sqlite, "sqlite3") as caller, caller.transaction(commit=commit):
        await caller.execute("INSERT INTO orders VALUES (1)")
        await caller.schedule(jobs, 0, note, 1)
    assert await stored(jobs) == [1] * commit
    assert sqlite.execute("SELECT id FROM orders") == [(1,)] * commit


async def test_on_sqlite_no_store_is_made_without_leave_to_migrate(sqlite, clock):
    jobs = DurableScheduler(sqlite.url, migrate=False)
    note, _ = recorder(jobs, clock)
    async with connect(sqlite, "sqlite3") as caller, caller.transaction():
        with pytest.raises(StoreError, match="aiodefer migrate"):
            await caller.schedule(jobs, 0, note, 1)
    assert sqlite.layout() == []


@pytest.mark.parametrize(("driver", "library"), [("psycopg", "psycopg"), ("django", "django.db")])
async def test_a_failure_to_serialize_reaches_the_caller_as_it_is(postgres, clock, driver, library):
    async with DurableScheduler(postgres.url, worker=False) as jobs:
        note, _ = recorder(jobs, clock)
        postgres.execute(
            "CREATE FUNCTION clash() RETURNS trigger LANGUAGE plpgsql"
            " AS 'BEGIN RAISE serialization_failure; END';"
            "CREATE TRIGGER clash BEFORE INSERT ON aiodefer_jobs EXECUTE FUNCTION clash()"
        )
        async with connect(postgres, driver) as caller, caller.transaction(commit=False):
            with pytest.raises(sys.modules[library].OperationalError) as caught:
                await caller.schedule(jobs, 0, note, 1)
    original = caught.value.__cause__ if driver == "django" else caught.value
    assert isinstance(original, psycopg.errors.SerializationFailure)


@pytest.mark.parametrize(
    ("driver", "library"),
    [("sqlite3", "sqlite3"), ("django", "django.db"), ("async-session", "sqlalchemy.exc")],
)
async def test_on_sqlite_a_transaction_that_read_first_is_told_how_to_begin(
    sqlite, clock, driver, library
):
    jobs = DurableScheduler(sqlite.url)
    note, _ = recorder(jobs, clock)
    await jobs.schedule(5, note, "before")
    async with connect(sqlite, driver) as caller, caller.transaction(commit=False):
        await caller.execute("SAVEPOINT reading")  # sqlite3 begins no transaction for a read.
        await caller.execute("SELECT count(*) FROM aiodefer_jobs")
        await jobs.schedule(5, note, "beside")
        with pytest.raises(sys.modules[library].OperationalError, match="BEGIN IMMEDIATE"):
            await caller.schedule(jobs, 5, note, "refused")
    assert await stored(jobs) == ["before", "beside"]


@pytest.mark.parametrize("has_health_checks", [False, True])
async def test_django_replaces_a_connection_that_has_died(postgres, clock, has_health_checks):
    jobs = DurableScheduler(postgres.url)
    note, _ = recorder(jobs, clock)
    async with connect(postgres, "django") as caller:

        def connect_for_good():
            django = caller.connection
            django.settings_dict.update(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=has_health_checks)
            django.connect()
            return django.connection.info.backend_pid

        async def request():
            await caller.call(lambda: caller.connection.close_if_unusable_or_obsolete())
            await caller.schedule(jobs, 5, note, "stored")

        pid = await caller.call(connect_for_good)
        postgres.execute(f"SELECT pg_terminate_backend({pid})")
        await eventually(
            lambda: not postgres.execute(f"SELECT 1 FROM pg_stat_activity WHERE pid = {pid}")
        )
        if not has_health_checks:
            with pytest.raises(StoreError, match="must be open"):
                await request()
        await request()
    assert await stored(jobs) == ["stored"]


@pytest.mark.parametrize("driver", ["session", "async-session"])
async def test_a_session_with_several_binds_is_told_what_to_pass(sqlite, clock, driver):
    orm = pytest.importorskip("sqlalchemy.orm")

    class Base(orm.DeclarativeBase): ...

    class Order(Base):
        __tablename__ = "orders"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

    jobs = DurableScheduler(sqlite.url)
    note, _ = recorder(jobs, clock)
    async with connect(sqlite, driver) as caller:
        session = type(caller.connection)(binds={Base: caller.connection.bind})
        call = getattr(caller, "call", lambda method, **options: method(**options))
        caller.connection = session
        with pytest.raises(ValueError, match=r"session\.connection\(bind_arguments"):
            await caller.schedule(jobs, 5, note, "refused")
        caller.connection = await call(session.connection, bind_arguments={"mapper": Order})
        await caller.schedule(jobs, 5, note, "stored")
        await call(session.commit)
    assert await stored(jobs) == ["stored"]


@pytest.mark.parametrize("driver", ["sqlalchemy", "async-sqlalchemy+asyncpg"])
@pytest.mark.parametrize("options", [{"stream_results": True}, {"yield_per": 10}])
async def test_a_connection_that_streams_its_results_works(postgres, clock, driver, options):
    jobs = DurableScheduler(postgres.url)
    note, _ = recorder(jobs, clock)
    async with connect(postgres, driver) as caller, caller.transaction():
        getattr(caller.connection, "sync_connection", caller.connection).execution_options(
            **options
        )
        await caller.schedule(jobs, 5, note, "plain")
        await caller.schedule(jobs, 5, note, "keyed", key="a")
    assert await stored(jobs) == ["keyed", "plain"]


async def test_no_driver_is_imported_unless_it_is_passed(sqlite):
    program = f"""
import sqlite3, sys
from aiodefer.durable import DurableScheduler
connection = sqlite3.connect({str(sqlite.path)!r})
DurableScheduler({sqlite.url!r}).cancel_blocking("a", connection=connection)
print(*sys.modules.keys() & {{"aiosqlite", "asyncpg", "django", "psycopg", "sqlalchemy"}})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"

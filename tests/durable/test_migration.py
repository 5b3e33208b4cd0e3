"""Upgrading a store of 0.1 while it is used, upgraded by others, or the upgrade is killed."""

import logging
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import ExitStack, closing
from functools import partial

import anyio
import pytest

from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._store import thread
from aiodefer.durable._store.postgres import store as postgres_store
from aiodefer.durable._store.postgres.schema import POSTGRES
from aiodefer.durable._store.sqlite import store as sqlite_store
from aiodefer.durable._store.sqlite.schema import SQLITE

from . import released
from .callers import connect
from .databases import Postgres
from .support import ONE_LOOP, PATIENCE, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]

BIG = 30_000
INVALID = """SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE NOT indisvalid AND relnamespace = current_schema()::regnamespace"""
BUILDERS = """SELECT pid FROM pg_stat_progress_create_index
    WHERE relid = 'aiodefer_jobs'::regclass AND phase = 'waiting for old snapshots'"""
# As 0.1 writes, and with its patience.
OLD_WRITE = """BEGIN; SET LOCAL lock_timeout = '5s'; SELECT max(version) FROM aiodefer_schema;
    UPDATE aiodefer_jobs SET attempts = attempts WHERE id = 6; COMMIT"""


@pytest.fixture(autouse=True)
def starts_that_wait_for_their_indexes(monkeypatch):
    monkeypatch.setattr(postgres_store, "_INDEXES_WAIT", PATIENCE)


async def start_and_stop(db, **options):
    async with DurableScheduler(db.url, worker=False, **options):
        pass


async def old_store(db, count=BIG):
    """Returns the layout that it must come to have."""
    await start_and_stop(db)
    layout = db.layout()
    db.drop_tables()
    released.restore(db)
    released.fill(db, count)
    return layout


def is_whole(db, layout):
    return (
        db.layout() == layout
        and db.execute("SELECT migration FROM aiodefer_store") == [(2,)]
        and db.execute("SELECT version FROM aiodefer_schema") == [(1,)]
        and (db.kind == "sqlite" or db.execute(INVALID) == [])
    )


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "pooled"])
async def test_workers_that_start_together_upgrade_a_big_store_once(request, kind, caplog):
    db = request.getfixturevalue(kind)
    layout = await old_store(db)
    before = released.rows(db)
    caplog.set_level(logging.INFO)
    async with anyio.create_task_group() as group:
        for _ in range(8):
            group.start_soon(start_and_stop, db)
    assert is_whole(db, layout)
    assert released.rows(db) == before
    built = [record.args[0] for record in caplog.records if "Building" in record.msg]
    indexes = [index.name for index in POSTGRES.indexes if index.table == "aiodefer_jobs"]
    assert built == ([] if kind == "sqlite" else indexes)


async def test_an_upgrade_goes_on_from_wherever_it_is_killed(db):
    """Each try is killed one change later than the last, just after it has made that change."""
    program = """
        import os, re, signal, sys
        from itertools import count
        from aiodefer.durable._store.sqlite import store as sqlite
        from aiodefer.durable._store.url import to_store_factory

        sqlite._MIGRATION_HOLD = sqlite._MIGRATION_PAUSE = 0

        def migrate_and_die_after(changes):
            store = to_store_factory(sys.argv[1])()
            execute = store._execute

            def execute_and_die(sql, *parameters):
                nonlocal changes
                uncommitted = sql.removesuffix("; COMMIT")
                rows = execute(uncommitted, *parameters)
                changes -= bool(re.search("CREATE|ALTER|INSERT|UPDATE aiodefer", sql))
                if changes < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return rows if uncommitted == sql else execute("COMMIT")

            store._execute = execute_and_die
            store.migrate()

        for changes in count():
            if not (child := os.fork()):
                migrate_and_die_after(changes)
                os._exit(0)
            if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 0:
                break
            print(status, flush=True)
            input()
    """
    layout = await old_store(db, BIG if db.kind == "postgres" else 10)
    summary = "SELECT count(*), sum(due_at % 1000), max(state) FROM aiodefer_jobs"
    before, kills = db.execute(summary), 0
    command = [sys.executable, "-c", textwrap.dedent(program), db.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            assert int(line) == -signal.SIGKILL
            assert db.execute("SELECT max(version) FROM aiodefer_schema") == [(1,)]
            assert db.execute(summary) == before
            if db.kind == "postgres" and "build_began_at" in str(db.layout()):
                db.execute("UPDATE aiodefer_store SET build_began_at = now() - interval '1 min'")
            kills += 1
            process.stdin.write(b"\n")
            process.stdin.flush()
    assert process.returncode == 0
    assert kills > 3
    assert is_whole(db, layout)


async def test_a_slow_upgrade_of_a_file_lets_go_between_indexes(sqlite, monkeypatch):
    layout = await old_store(sqlite, 10)
    seen, connect = set(), sqlite_store.SqliteStore._connect

    def write_and_connect(store):
        with sqlite.locked():
            seen.add(len(sqlite.layout()))
        return connect(store)

    monkeypatch.setattr(sqlite_store, "_MIGRATION_HOLD", 0)
    monkeypatch.setattr(sqlite_store.SqliteStore, "_connect", write_and_connect)
    await start_and_stop(sqlite)
    assert is_whole(sqlite, layout)
    # Before, after the tables, and after each index.
    assert len(seen) == 2 + sum(index.table == "aiodefer_jobs" for index in SQLITE.indexes)


@pytest.mark.parametrize("victim", ["client", "server"])
async def test_a_build_that_is_killed_blocks_nobody_and_is_finished(postgres, workers, victim):
    layout = await old_store(postgres)
    with closing(postgres.connect()) as report:
        report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        process = workers.spawn(["-m", "aiodefer", "migrate", postgres.url])
        [(builder,)] = await eventually(lambda: postgres.execute(BUILDERS))
        postgres.execute(OLD_WRITE)
        process.kill()
        if victim == "server":
            postgres.execute(f"SELECT pg_terminate_backend({builder})")
            await eventually(lambda: not postgres.execute(BUILDERS))
        assert len(postgres.execute(INVALID)) == 1
        postgres.execute("UPDATE aiodefer_store SET build_began_at = now() - interval '1 min'")
        with pytest.raises(StoreError, match="aiodefer migrate"):
            await start_and_stop(postgres, migrate=False)
    await start_and_stop(postgres)
    assert is_whole(postgres, layout)


async def test_behind_a_long_transaction_an_upgrade_lets_others_pass(postgres, monkeypatch):
    layout = await old_store(postgres, 10)
    queued = "SELECT 1 FROM pg_locks WHERE relation = 'aiodefer_jobs'::regclass AND NOT granted"
    async with anyio.create_task_group() as group:
        with closing(postgres.connect()) as report:
            report.execute("BEGIN; SELECT count(*) FROM aiodefer_jobs")
            with monkeypatch.context() as patch:
                patch.setattr(postgres_store, "_TABLES_WAIT", 0)
                with pytest.raises(StoreError, match=r"long transaction.*aiodefer migrate"):
                    await start_and_stop(postgres)
            group.start_soon(start_and_stop, postgres)
            await eventually(lambda: postgres.execute(queued))
            postgres.execute(OLD_WRITE)
    assert is_whole(postgres, layout)


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg", "django", "session"])
async def test_no_call_waits_for_indexes_that_wait_for_its_caller(
    postgres, driver, monkeypatch, caplog
):
    monkeypatch.setattr(postgres_store, "_INDEXES_WAIT", 0)
    layout = await old_store(postgres)
    plain, joined, worker = (DurableScheduler(postgres.url) for _ in range(3))
    ran = []

    async def note(label: str):
        ran.append(label)

    for jobs in (plain, joined, worker):
        jobs.task("new")(note)
    with anyio.fail_after(PATIENCE / 2):
        async with connect(postgres, driver) as caller, caller.transaction():
            await caller.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            await caller.execute("SELECT 1")
            await plain.schedule(0, note, "plain")
            await caller.schedule(joined, 0, note, "joined", key="joined")
            assert postgres.execute(INVALID) == []
            assert caplog.text.count("slower until its new indexes are built") == 2
            async with worker:
                await eventually(lambda: ran and postgres.execute(BUILDERS))
            assert "Starting before the new indexes" in caplog.text
            # Nor does a newcomer wait for another's build.
            assert await DurableScheduler(postgres.url).get("key 8")
    await eventually(lambda: is_whole(postgres, layout))
    assert ran == ["plain"]
    assert await plain.get("joined")


async def test_a_build_that_fails_in_the_background_is_logged(postgres, monkeypatch, caplog):
    monkeypatch.setattr(postgres_store, "_INDEXES_WAIT", 0)
    await old_store(postgres)
    with closing(postgres.connect()) as report:
        report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        await start_and_stop(postgres)
        [(builder,)] = await eventually(lambda: postgres.execute(BUILDERS))
        postgres.execute(f"SELECT pg_terminate_backend({builder})")
        await eventually(lambda: "left to the next start" in caplog.text)


@pytest.mark.parametrize("is_blocking", [True, False])
async def test_a_wait_for_a_slow_upgrade_is_logged_and_ends(
    sqlite, monkeypatch, caplog, is_blocking
):
    may_go_on, migrate = threading.Event(), sqlite_store.SqliteStore._migrate
    monkeypatch.setattr(thread, "_CALL_TIMEOUT", 0.02)
    monkeypatch.setattr(
        sqlite_store.SqliteStore, "_migrate", lambda it: may_go_on.wait(PATIENCE) and migrate(it)
    )
    jobs = DurableScheduler(sqlite.url)

    async def has_waited():
        with pytest.raises(StoreError, match="has not answered"):
            jobs.cancel_blocking("k") if is_blocking else await jobs.cancel("k")
        return "s for its upgrade" in caplog.text

    await eventually(has_waited)
    may_go_on.set()
    await jobs.stop()


@pytest.mark.parametrize("timeout", ["statement_timeout", "transaction_timeout"])
async def test_a_role_s_timeout_does_not_end_a_build(postgres, timeout):
    if not postgres.execute(f"SELECT 1 FROM pg_settings WHERE name = '{timeout}'"):
        pytest.skip(f"this PostgreSQL has no {timeout}")
    layout = await old_store(postgres)
    impatient = Postgres(f"{postgres.url}%20-c{timeout}%3D500")
    waited = f"""SELECT 1 FROM pg_stat_activity
        WHERE pid IN ({BUILDERS}) AND now() - query_start > interval '0.6 s'"""
    async with anyio.create_task_group() as group:
        with closing(postgres.connect()) as report:
            report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            group.start_soon(start_and_stop, impatient)
            await eventually(lambda: postgres.execute(waited))
    assert is_whole(postgres, layout)


async def test_an_upgrade_adds_to_the_schema_where_the_store_is(postgres):
    layout = await old_store(postgres)
    postgres.execute(f"CREATE SCHEMA first_{postgres.schema}")
    url = postgres.url.replace("%3D", f"%3Dfirst_{postgres.schema},")
    async with DurableScheduler(url, worker=False):
        assert is_whole(postgres, layout)
    postgres.execute(f"DROP SCHEMA first_{postgres.schema} RESTRICT")


async def test_a_raised_version_is_not_upgraded(db):
    released.restore(db)
    db.execute("INSERT INTO aiodefer_schema VALUES (2)")
    before = db.layout()
    with pytest.raises(StoreError, match=r"version 2.*upgrade aiodefer"):
        await start_and_stop(db)
    assert db.layout() == before


async def test_without_migrate_nothing_is_made_or_changed(db, tmp_path):
    with pytest.raises(StoreError, match=r"no job store.*aiodefer migrate"):
        await start_and_stop(db, migrate=False)
    assert list(tmp_path.iterdir()) == db.layout() == []

    released.restore(db)
    before = db.layout(), released.rows(db)
    jobs = DurableScheduler(db.url, migrate=False)
    note = jobs.task("note")(lambda: None)
    for call in (jobs.start, jobs.jobs, lambda: jobs.schedule(60, note)):
        with pytest.raises(StoreError, match="aiodefer migrate"):
            await call()
    assert (db.layout(), released.rows(db)) == before

    await start_and_stop(db)
    async with jobs:
        assert (await jobs.schedule(60, note)).id == 8


async def test_a_store_that_0_1_has_made_again_is_another(db, caplog):
    """It knows nothing of the tables that it leaves, and one of them names the old store."""
    jobs = DurableScheduler(db.url, worker=False)
    note = jobs.task("note")(lambda: None)
    await jobs.schedule(60, note)
    await jobs.stop()
    layout, old_id = db.layout(), db.execute("SELECT id FROM aiodefer_store")
    for table in ("aiodefer_jobs", "aiodefer_schema", "aiodefer_job_ids"):
        db.execute(f"DROP TABLE IF EXISTS {table}")
    released.restore(db)
    await jobs.schedule(60, note)
    await jobs.stop()
    assert is_whole(db, layout)
    assert db.execute("SELECT id FROM aiodefer_store") != old_id
    assert caplog.text.count("was replaced") == 1


@pytest.mark.parametrize("kind", ["postgres", "pooled"])
async def test_each_schema_is_a_store_of_its_own(request, kind):
    db = request.getfixturevalue(kind)
    # A reserved word, and two names that differ only in case.
    names = ["user"] if kind == "pooled" else []
    names += [f"Shop_{db.schema}", f"shop_{db.schema}"]
    ran = []
    for name in names:
        jobs = DurableScheduler(db.url, schema=name, poll_interval=0.02)
        note = jobs.task("note")(lambda label, name=name: ran.append((name, label)))
        await jobs.schedule(3600, note, "later", key="k")
        await jobs.schedule(0, note, name)
        async with jobs:
            await eventually(lambda: (name, name) in ran)  # noqa: B023
    assert ran == [(name, name) for name in names]
    assert db.layout() == []
    for name in names:
        assert db.execute(f'SELECT id, key FROM "{name}".aiodefer_jobs') == [(1, "k")]
        db.execute(f'DROP SCHEMA "{name}" CASCADE')


async def test_workers_that_start_together_create_one_named_schema(pooled):
    async with anyio.create_task_group() as group:
        for _ in range(8):
            group.start_soon(partial(start_and_stop, pooled, schema="shop"))
    assert pooled.execute("SELECT migration FROM shop.aiodefer_store") == [(2,)]


async def test_a_big_store_in_a_named_schema_is_upgraded_through_a_pooler(pooled):
    await old_store(pooled)
    pooled.execute("ALTER SCHEMA public RENAME TO shop; CREATE SCHEMA public")
    with ExitStack() as stack:  # Fills the pool, so that each statement meets another session.
        for _ in range(3):
            connection = stack.enter_context(closing(pooled.connect()))
            connection.execute("BEGIN; SELECT 1")
            stack.callback(connection.execute, "COMMIT")
    await start_and_stop(pooled, schema="shop")
    await start_and_stop(pooled, schema="shop", migrate=False)
    assert pooled.layout() == []
    for _ in range(6):  # Twice round the pool.
        left = "SELECT name FROM pg_settings WHERE source = 'session' AND name ~ 'timeout|path'"
        assert pooled.execute(left) == []


@pytest.mark.parametrize(
    "schema",
    [
        *(f"a{odd}b" for odd in "\"' ;,.\0é"),
        *('"shop"', "shop\n", "$user", "", "1a", "pg_temp", "information_schema", "x" * 64),
    ],
)
async def test_an_odd_schema_name_is_refused_at_once(tmp_path, schema):
    with pytest.raises(ValueError, match="cannot name a store's schema; use up to 63"):
        DurableScheduler(f"postgresql:///db?host={tmp_path}", schema=schema)


async def test_other_misuse_of_the_options_is_explained(sqlite):
    with pytest.raises(ValueError, match="SQLite has none"):
        DurableScheduler(sqlite.url, schema="shop")
    with pytest.raises(TypeError, match="schema must be a str"):
        DurableScheduler(sqlite.url, schema=b"shop")
    with pytest.raises(TypeError, match="migrate is a flag"):
        DurableScheduler(sqlite.url, migrate="no")
    assert not sqlite.path.exists()

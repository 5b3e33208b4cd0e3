"""`aiodefer migrate`, the SQL that it prints, and what a role can do with the printed grants."""

import json
import shutil
import subprocess
import uuid

import anyio
import psycopg
import pytest

from aiodefer import Every
from aiodefer.durable import DurableScheduler, StoreError

from . import released
from .cluster import find_binaries
from .conftest import skip_for_want_of
from .databases import Postgres
from .support import recorder


def apply(db, script):
    """With the database's own shell."""
    if db.kind == "sqlite":
        command = [shutil.which("sqlite3"), "-bail", db.path]
    else:
        psql = shutil.which("psql") or shutil.which("psql", path=find_binaries())
        command = [psql, "--no-psqlrc", "--set=ON_ERROR_STOP=1", db.url]
    if command[0] is None:
        skip_for_want_of(
            f"the shell of {db.kind} is not installed: apt install postgresql-client sqlite3"
        )
    done = subprocess.run(command, input=script, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def can_start(url, **options):
    async def start():
        async with DurableScheduler(url, worker=False, **options):
            pass

    anyio.run(start)


@pytest.mark.parametrize("how", ["itself", "printed"])
@pytest.mark.parametrize("store", ["none", "old"])
def test_migrate_leaves_what_a_start_would(db, run, tmp_path, store, how):
    can_start(db.url)
    layout = db.layout()
    db.drop_tables()
    if store == "old":
        released.restore(db)
    before = db.layout(), store == "old" and released.rows(db)

    if how == "printed":
        status, script, _ = run("migrate", db.url, "--sql")
        assert (status, db.layout()) == (0, before[0])
        apply(db, script)
    else:
        assert "is now up to date" in run("migrate", db.url)[1]
    assert db.layout() == layout
    assert released.rows(db) == (before[1] or [])
    can_start(db.url, migrate=False)
    assert "was already up to date" in run("migrate", db.url)[1]
    assert "CREATE" not in run("migrate", db.url, "--sql")[1]


def test_printing_makes_no_file(sqlite, run):
    status, script, _ = run("migrate", sqlite.url, "--sql")
    assert (status, sqlite.path.exists()) == (0, False)
    apply(sqlite, script)
    can_start(sqlite.url, migrate=False)
    assert sqlite.execute("PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize("options", [[], ["--sql"]])
def test_migrate_refuses_a_raised_version(db, run, options):
    released.restore(db)
    db.execute("INSERT INTO aiodefer_schema VALUES (2)")
    before = db.layout()
    status, out, complaint = run("migrate", db.url, *options)
    assert (status, out, db.layout()) == (1, "", before)
    assert "upgrade aiodefer" in complaint


@pytest.fixture
def shop(cluster):
    """A database of its own, and a role that has no right in it but to log in, at `app_url`."""
    name, server = f"test_{uuid.uuid4().hex}", Postgres(cluster.url())
    server.execute(f"CREATE DATABASE {name}")
    server.execute(f'CREATE ROLE "App-{name}" LOGIN')
    db = Postgres(cluster.url(name))
    db.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    db.role, db.app_url = f'"App-{name}"', db.url.replace("postgres@", f"App-{name}@")
    yield db
    server.execute(f"DROP DATABASE {name} WITH (FORCE)")
    server.execute(f"DROP ROLE {db.role}")


def do_everything(url, clock, schema=None):
    jobs = DurableScheduler(url, clock=clock, schema=schema, migrate=False, history=100)
    note, runs = recorder(jobs, clock)
    jobs.scheduled(Every(10, times=1), name="tick")(lambda: runs.append("tick"))

    @jobs.task("double", keep_result=True)
    async def double(number: int) -> int:
        return 2 * number

    async def use():
        async with jobs:
            await jobs.schedule(60, note, "cancelled", key="a")
            await jobs.schedule_many(1, note, [("bulk",)])
            with psycopg.connect(url) as connection:
                assert jobs.cancel_blocking("a", connection=connection)
                jobs.schedule_blocking(2, note, "keyless", connection=connection)
                jobs.schedule_blocking(3, note, "keyed", key="b", connection=connection)
            job = await jobs.schedule(4, double, 21)
            await clock.advance(70)
            assert runs == [(1, "bulk"), (2, "keyless"), (3, "keyed"), "tick"]
            assert await jobs.result(job.id) == 42
            assert len(await jobs.history(name="note")) == 3
            await clock.advance(3600)
            assert await jobs.history() == []

    anyio.run(use)


@pytest.mark.parametrize("store", ["none", "old", "named"])
def test_a_role_with_only_the_printed_grants_can_do_all_but_migrate(
    shop, run, clock, caplog, store
):
    schema = "shop" if store == "named" else None
    option = ["--schema", schema] if schema else []
    if store == "old":
        released.restore(shop)
    status, _, complaint = run("migrate", shop.app_url, *option)
    assert status == 1
    assert "`aiodefer migrate --sql` prints" in complaint

    apply(shop, run("migrate", shop.app_url, "--sql", *option)[1])
    do_everything(shop.app_url, clock, schema)
    assert [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")] == []


@pytest.mark.parametrize("how", ["itself", "printed"])
@pytest.mark.parametrize("role", ["owner", "granted"])
def test_whoever_could_use_a_store_still_can_once_a_dba_has_upgraded_it(
    shop, run, clock, role, how
):
    if role == "owner":
        shop.execute(f"GRANT CREATE ON SCHEMA public TO {shop.role}")
        released.restore(Postgres(shop.app_url))
    else:
        released.restore(shop)
        shop.run_script(
            f"GRANT SELECT ON aiodefer_schema TO {shop.role};"
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON aiodefer_jobs TO {shop.role};"
            f"GRANT USAGE ON SEQUENCE aiodefer_job_ids TO {shop.role}"
        )
        assert run("delete", shop.app_url, 6)[0] == 0
        with pytest.raises(StoreError, match="only their owner can upgrade them"):
            can_start(shop.app_url)
    if how == "printed":
        apply(shop, run("migrate", shop.url, "--sql")[1])
    else:
        assert run("migrate", shop.url)[0] == 0
    do_everything(shop.app_url, clock)
    owners = shop.execute("SELECT DISTINCT tableowner FROM pg_tables WHERE tablename ~ 'aiodefer'")
    assert len(owners) == 1


def test_a_reader_lists_jobs_before_and_after_an_upgrade_and_gains_no_write(shop, run):
    released.restore(shop)
    shop.execute(f"GRANT SELECT ON aiodefer_schema, aiodefer_jobs TO {shop.role}")
    before = json.loads(run("jobs", shop.app_url, "--json")[1])
    assert run("migrate", shop.url)[0] == 0
    assert json.loads(run("jobs", shop.app_url, "--json")[1]) == before != []
    held = "SELECT DISTINCT privilege_type FROM information_schema.table_privileges"
    assert shop.execute(f"{held} WHERE grantee ~ '^App-'") == [("SELECT",)]

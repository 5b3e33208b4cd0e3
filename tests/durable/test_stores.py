"""URLs, passwords, and the schema."""

import logging
import traceback
from pathlib import Path
from urllib.parse import quote
from uuid import UUID

import anyio
import pytest

from aiodefer import AiodeferError, Cron, Debounce, Every
from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._store.postgres import PostgresStore
from aiodefer.durable._store.sqlite import SqliteStore

from .support import ONE_LOOP, elapsed, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]

DUMPS = Path(__file__).parent / "dumps"


async def test_three_slashes_are_relative_and_four_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relative = DurableScheduler("sqlite:///a b#%41.db")
    absolute = DurableScheduler(f"sqlite:///{tmp_path}/b.db")
    assert list(tmp_path.iterdir()) == []
    monkeypatch.chdir(tmp_path.parent)
    async with relative, absolute:
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a b#%41.db", "b.db"]


async def test_a_sqlite_store_is_in_wal_mode(sqlite):
    async with DurableScheduler(sqlite.url):
        assert sqlite.execute("PRAGMA journal_mode") == [("wal",)]


async def test_a_file_that_is_no_database_is_refused_untouched(sqlite):
    sqlite.path.write_text("Dear diary\n" * 100)
    with pytest.raises(StoreError, match="not a database") as caught:
        await DurableScheduler(sqlite.url).start()
    assert isinstance(caught.value, AiodeferError)
    assert sqlite.path.read_text() == "Dear diary\n" * 100


def all_that_shows(error):
    """Its traceback, and every error chained to it, suppressed or not."""
    if error is None:
        return ""
    text = "".join(traceback.format_exception(error)) + repr(error)
    return text + all_that_shows(error.__cause__) + all_that_shows(error.__context__)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("jobs.db", "scheme"),
        ("mysql://me:s3cret@localhost/db", "'mysql'"),
        ("sqlite://", "memory"),
        ("sqlite:///:memory:", "memory"),
        ("sqlite://me:s3cret@localhost/jobs.db", "no host"),
        ("sqlite:///jobs.db?password=s3cret", "no options"),
        ("postgresql://me:s3cret%zz@localhost/db", "percent-encode"),
        ("postgresql://me:x@s3cret@localhost/db", "percent-encode"),
        ("postgresql://me:5/s3cret@localhost/db", "percent-encode"),
        ("postgresql://me:s3cret/x?user=y@localhost/db", "percent-encode"),
        ("postgresql://me:s3cret@[::1/db", "percent-encode"),
        ("postgresql://localhost/db?password=x&s3cret", "percent-encode"),
        ("postgresql://localhost?password=s3cret@x", "percent-encode"),
    ],
)
async def test_a_bad_url_is_refused_without_being_repeated(url, words):
    with pytest.raises(ValueError, match=words) as caught:
        DurableScheduler(url)
    assert "s3cret" not in all_that_shows(caught.value)


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:{}@/db?host={}",
        "postgres://me@/db?password={}&host={}",
        "postgresql://me@/db?sslpassword={}&host={}",
    ],
)
async def test_a_password_shows_nowhere(tmp_path, caplog, form):
    caplog.set_level(logging.DEBUG)
    password = "s3cret"
    jobs = DurableScheduler(form.format(quote(f"{password}@/", safe=""), tmp_path))
    with pytest.raises(StoreError, match="postgresql://me@") as caught:
        await jobs.start()
    assert password not in all_that_shows(caught.value) + repr(jobs) + caplog.text


async def test_a_worker_s_log_of_an_outage_shows_no_password(cluster, caplog, clock):
    caplog.set_level(logging.DEBUG)
    async with DurableScheduler(f"{cluster.url()}&password=s3cret", clock=clock):
        cluster.stop()
        try:
            await clock.advance(1)
        finally:
            cluster.start()
    assert "waiting for its store" in caplog.text
    assert "s3cret" not in caplog.text


async def test_schedulers_that_start_together_create_one_schema(db, deploy):
    async def start_and_stop():
        async with deploy():
            pass

    async with anyio.create_task_group() as group:
        for _ in range(6):
            group.start_soon(start_and_stop)
    assert db.execute("SELECT version FROM aiodefer_schema") == [(1,)]


async def test_a_newer_schema_is_refused_untouched(db, deploy, jobs, clock):
    note, runs = recorder(jobs, clock)
    async with jobs:
        await jobs.schedule(1, note)
        db.execute("INSERT INTO aiodefer_schema VALUES (2)")
        before = db.layout(), db.execute("SELECT * FROM aiodefer_jobs")
        with pytest.raises(StoreError, match="version 2"):
            await jobs.schedule(1, note)
        await clock.advance(10)
    with pytest.raises(StoreError, match=r"version 2.*upgrade aiodefer"):
        await deploy().start()
    assert (db.layout(), db.execute("SELECT * FROM aiodefer_jobs")) == before
    assert runs == []


async def test_a_migration_is_applied_once_and_whole(db, deploy, monkeypatch):
    """As a later release would do it, which is the only way to have a second migration."""
    async with deploy():
        before = db.layout()
    store = SqliteStore if db.kind == "sqlite" else PostgresStore
    released, addition = store.migrations, "ALTER TABLE aiodefer_jobs ADD COLUMN priority integer"

    monkeypatch.setattr(store, "migrations", [*released, [addition, "SELECT no_such_column"]])
    with pytest.raises(StoreError, match="no_such_column"):
        await deploy().start()
    assert db.layout() == before

    monkeypatch.setattr(store, "migrations", [*released, [addition]])
    async with deploy(), deploy():
        assert db.execute("SELECT priority FROM aiodefer_jobs") == []
    assert db.execute("SELECT version FROM aiodefer_schema ORDER BY 1") == [(1,), (2,)]


async def test_a_store_of_version_1_opens_and_runs(db, jobs, clock):
    """The dumps hold one row of each kind, stored at START. They never change."""
    db.run_script((DUMPS / f"{db.kind}-1.sql").read_text())
    runs = []

    @jobs.task("expire")
    async def expire(order_id: UUID):
        runs.append((elapsed(clock), order_id.int))

    def series(name):
        return lambda: runs.append((elapsed(clock), name))

    jobs.scheduled(Cron("2 1 * * *", tz="Europe/Berlin"), name="nightly")(series("nightly"))
    jobs.scheduled(Every(1, first=0, times=1), name="spent")(series("spent"))
    clock.jump(5)
    async with jobs:
        await jobs.schedule(Debounce(20, max_wait=22), expire, UUID(int=5), key="debounced")
        await clock.advance(900)
        left = [(job.name, job.state, job.last_error) for job in await jobs.jobs()]
    assert runs == [(22, 5), (30, 1), (30, 2), (120, "nightly"), (900, 3)]
    assert left == [("broken", "failed", "OSError: no route"), ("nightly", "pending", None)]


async def test_a_new_store_has_the_layout_of_an_upgraded_one(db, deploy):
    async with deploy():
        fresh = db.layout()
    for table in ("aiodefer_jobs", "aiodefer_schema", "aiodefer_job_ids"):
        db.execute(f"DROP TABLE IF EXISTS {table}")
    db.run_script((DUMPS / f"{db.kind}-1.sql").read_text())
    async with deploy(worker=False):
        assert db.layout() == fresh

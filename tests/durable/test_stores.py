"""The schema, damaged rows, and a store that is replaced."""

import logging
import math
from itertools import product
from uuid import UUID

import anyio
import psycopg
import pytest

from aiodefer import Cron, Debounce, Every
from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._rules.row import Row
from aiodefer.testing import ManualClock

from . import released
from .support import ONE_LOOP, START, elapsed, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]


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


async def test_a_store_with_later_additions_is_used_as_it_is(db, deploy, jobs, clock):
    note, runs = recorder(jobs, clock)
    async with jobs:
        db.execute("ALTER TABLE aiodefer_jobs ADD COLUMN colour integer NOT NULL DEFAULT 7")
        db.execute("UPDATE aiodefer_store SET migration = migration + 1")
        before = db.layout(), db.execute("SELECT * FROM aiodefer_store")
        async with deploy(worker=False):
            await jobs.schedule(1, note)
            await clock.advance(1)
    assert runs == [(1,)]
    assert (db.layout(), db.execute("SELECT * FROM aiodefer_store")) == before


async def test_a_store_of_version_1_opens_and_runs(db, jobs, clock):
    """The dumps hold one row of each kind, stored at START. They never change."""
    released.restore(db)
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
    # Order 1 was replaced in mid-run, so the lapse of its lease does not start it again.
    assert runs == [(22, 5), (30, 2), (120, "nightly"), (900, 3)]
    assert left == [("broken", "failed", "OSError: no route"), ("nightly", "pending", None)]


async def test_a_new_store_has_the_layout_of_an_upgraded_one(db, deploy):
    async with deploy():
        fresh = db.layout()
    db.drop_tables()
    released.restore(db)
    async with deploy(worker=False):
        assert db.layout() == fresh


def generation(caplog):
    errors = [record for record in caplog.records if record.levelno == logging.ERROR]
    return sum("was replaced" in record.getMessage() for record in errors)


@pytest.mark.parametrize("refill", [0, 3])
async def test_a_store_that_is_made_again_is_reported_and_gets_its_series(
    db, deploy, jobs, clock, caplog, refill
):
    ticks = []
    jobs.scheduled(Every(10), name="tick")(lambda: ticks.append(elapsed(clock)))
    producer = deploy(worker=False, clock=ManualClock(START))  # Its clock wakes no worker.
    other, _ = recorder(producer, clock, "other")
    async with jobs:
        await clock.advance(10)
        db.drop_tables()
        async with producer:
            for _ in range(refill):
                await producer.schedule(3600, other)
        await clock.advance(25)
    assert generation(caplog) == 1
    assert len(ticks) == 3
    assert db.count() == refill + 1


async def test_a_store_with_another_id_is_another_whatever_else_is_alike(db, jobs, clock, caplog):
    note, _ = recorder(jobs, clock)
    await jobs.schedule(1, note)
    db.execute("UPDATE aiodefer_store SET id = 'another'")
    for _ in range(2):
        await jobs.schedule(1, note)
    await jobs.stop()
    assert generation(caplog) == 1


async def test_tables_restored_from_a_dump_are_another_store_despite_their_id(postgres, caplog):
    jobs = DurableScheduler(postgres.url, worker=False)
    note = jobs.task("note")(lambda: None)
    async with jobs:
        await jobs.schedule(1, note)
        postgres.run_script(
            "ALTER TABLE aiodefer_jobs RENAME TO lost;"
            "CREATE TABLE aiodefer_jobs (LIKE lost INCLUDING ALL)"
        )
        await jobs.schedule(1, note)
    assert generation(caplog) == 1


async def test_upkeep_is_no_replacement(db, jobs, clock, caplog):
    note, _ = recorder(jobs, clock)
    await jobs.schedule(1, note)
    db.execute("DELETE FROM aiodefer_jobs")
    db.execute("VACUUM" if db.kind == "sqlite" else "VACUUM FULL aiodefer_jobs")
    await jobs.schedule(1, note)
    for n in range(10):
        db.execute(f"CREATE TABLE theirs_{n} (id integer)")
    await jobs.stop()
    await jobs.schedule(1, note)
    await jobs.stop()
    assert caplog.records == []


DAMAGE = {
    "sqlite": ["CAST(x'5bff5d' AS text)", "x'ff00'", "'x'", "1.5", "-9e999", "9223372036854775807"],
    "postgres": ["'x'", "-9000000000000000000", "2147483647", "9223372036854775807"],
}


async def test_no_damaged_value_makes_a_statement_raise(db, deploy, clock):
    """Each value is put in each column that the database lets it into, in a row of its own."""
    jobs = deploy(worker=False)
    note, _ = recorder(jobs, clock)
    async with jobs:
        columns = [column for column in Row._fields if column != "id"]
        damaged = []
        for column, value in product(columns, DAMAGE[db.kind]):
            job = await jobs.schedule(0, note)
            try:
                db.execute(f"UPDATE aiodefer_jobs SET {column} = {value} WHERE id = {job.id}")
            except (psycopg.DataError, psycopg.errors.DatatypeMismatch):
                await jobs.delete(job.id)
            else:
                damaged.append(job.id)
        sound = await jobs.schedule(0, note, "sound")

        listed = {job.id: job for job in await jobs.jobs(limit=1000)}
        assert sorted(listed) == [*damaged, sound.id]
        assert listed[sound.id] == sound
        counts = await jobs.statistics()
        assert counts.pending == len(listed)
        assert math.isfinite(counts.lateness)

        worker = deploy()
        _, runs = recorder(worker, clock)
        async with worker:
            await clock.advance(1)
        assert runs.count((0, "sound")) == 1
        assert await jobs.jobs("failed")
        for job in await jobs.jobs(limit=1000):
            assert await jobs.delete(job.id)
    assert db.count() == 0

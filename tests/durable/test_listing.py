"""`jobs` by page and filter, `retry_all` and `delete_all`."""

import logging
import random
from contextlib import closing

import pytest

from aiodefer import Every, Limit
from aiodefer.durable import StoreError, _admin
from aiodefer.durable._rules.status import JobFilter
from aiodefer.durable._store.reads.jobs import list_rows
from aiodefer.durable._store.url import to_store_factory

from .support import ONE_LOOP, at, elapsed, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(_admin, "_IDS_PER_READ", 4)
    monkeypatch.setattr(_admin, "_JOBS_PER_COMMIT", 3)


def fragile(jobs, clock, name="fragile"):
    """A task that fails until the list that comes with it is emptied, and its successes."""
    outage, runs = ["down"], []

    @jobs.task(name)
    async def task(number):
        if outage:
            raise OSError(*outage)
        runs.append((elapsed(clock), number))

    return task, outage, runs


async def test_pages_hold_each_match_once_and_in_order(jobs, clock):
    long = "é" * 600  # Two names, and two tags, that an index cannot tell apart.
    tasks = [recorder(jobs, clock, name, takes=50)[0] for name in (long + "1", long + "2", "%")]
    tasks.append(fragile(jobs, clock)[0])
    tags, draw = [None, "", long + "1", long + "2"], random.Random(1).choice
    async with jobs:
        for number in range(60):
            await jobs.schedule(draw([0, 1, 5, 5, 9]), draw(tasks), number, tag=draw(tags))
        await clock.advance(1)
        everything = await jobs.jobs()
        assert len(everything) == 60
        assert {job.state for job in everything} == {"pending", "running", "failed"}
        assert everything == sorted(everything, key=lambda job: (job.due_at, job.id))

        for state in (None, "pending", "running", "failed"):
            for name in (None, long + "1", "fragile", "absent"):
                for tag in tags[:3]:
                    found, after = [], None
                    while page := await jobs.jobs(state, 7, name=name, tag=tag, after=after):
                        found, after = found + page, page[-1]
                    assert found == [
                        job
                        for job in everything
                        if state in (None, job.state)
                        and name in (None, job.name)
                        and tag in (None, job.tag)
                    ]


async def test_paging_ends_at_a_row_whose_time_is_damaged(db, jobs, clock):
    note, _ = recorder(jobs, clock)
    victim, other = await jobs.schedule(1, note), await jobs.schedule(2, note)
    db.execute(f"UPDATE aiodefer_jobs SET due_at = 9e18 WHERE id = {victim.id}")
    assert await jobs.jobs(limit=1) == [other]
    assert await jobs.jobs(limit=1, after=other) == []
    assert await jobs.delete_all(state="pending") == 2


def metered_page(db, wanted, after):
    """A page, and its work: PostgreSQL's rows read, or hundreds of SQLite's steps."""
    steps = []
    with closing(to_store_factory(db.url)()) as store, store.transaction(write=False) as statements:
        if db.kind == "sqlite":
            store._connection.set_progress_handler(lambda: steps.append(None), 100)
            return list_rows(statements, wanted, after, 10), len(steps)
        page = list_rows(statements, wanted, after, 10)
        [(work,)] = statements.query(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables"
            " WHERE relid = 'aiodefer_jobs'::regclass"
        )
    return page, work


@pytest.mark.parametrize("is_analyzed", [False, True])
async def test_a_page_costs_only_its_matches(db, jobs, clock, is_analyzed):
    (many, _), (few, _) = recorder(jobs, clock, "many"), recorder(jobs, clock, "few")
    await jobs.schedule_many(5, many, [()] * 20_000, tag="bulk")
    await jobs.schedule_many(9, few, [()] * 3, tag="rare")
    if is_analyzed:
        db.execute("ANALYZE aiodefer_jobs")
    middle = (int(at(5).timestamp()) * 10**6, 15_000)
    states = ("pending", "running", "failed")
    for wanted, after, count in [
        (JobFilter(states), None, 10),
        (JobFilter(states), middle, 10),
        (JobFilter(["failed"]), None, 0),
        (JobFilter(["running"], name="many"), None, 0),
        (JobFilter(states, name="few"), None, 3),
        (JobFilter(states, name="many"), middle, 10),
        (JobFilter(states, tag="rare"), None, 3),
        (JobFilter(states, name="many", tag="rare"), None, 0),
        (JobFilter(states, tag="bulk"), middle, 10),
        (JobFilter(states, key="k"), None, 0),
        (JobFilter(states, paused=True), None, 0),
        (JobFilter(states, paused=True, paused_tasks=["few"]), None, 3),
    ]:
        page, work = metered_page(db, wanted, after)
        assert len(page) == count
        assert work < 100, (wanted, after)


@pytest.mark.usefixtures("small_chunks")
async def test_retry_all_spreads_the_matches_over_time(jobs, clock):
    task, outage, runs = fragile(jobs, clock)
    other, *_ = fragile(jobs, clock, "other")
    async with jobs:
        await jobs.schedule_many(0, task, [(n,) for n in range(10)], tag="wanted")
        await jobs.schedule(0, task, 10)
        await jobs.schedule(0, other, 11, tag="wanted")
        await jobs.schedule(500, task, 12, tag="wanted")
        await clock.advance(7)
        outage.clear()
        assert await jobs.retry_all(name="fragile", tag="wanted", spread=20) == 10
        await clock.advance(100)
        assert runs == [(7 + 2 * n, n) for n in range(10)]
        assert [job.args for job in await jobs.jobs("failed")] == [(10,), (11,)]


@pytest.mark.usefixtures("small_chunks")
async def test_retry_all_tries_each_job_once_though_they_fail_again(jobs, clock, errors):
    task, *_ = fragile(jobs, clock)
    async with jobs:
        await jobs.schedule_many(0, task, [(n,) for n in range(20)])
        await clock.advance(1)
        assert await jobs.retry_all() == 20
        await clock.advance(0)
        assert len(errors) == 40


async def test_retry_all_leaves_a_job_whose_key_is_taken_and_says_so(jobs, clock, caplog):
    task, outage, runs = fragile(jobs, clock)
    async with jobs:
        for number, key in enumerate(["taken", "twice", "twice", None]):
            await jobs.schedule(0, task, number, key=key)
            await clock.advance(1)
        await jobs.schedule(900, task, 4, key="taken")
        outage.clear()
        assert await jobs.retry_all(spread=4) == 2
        await clock.advance(4)
        assert [number for _, number in runs] == [1, 3]
        assert [job.args for job in await jobs.jobs("failed")] == [(0,), (2,)]
    [warning] = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert "left 2 job(s) failed" in warning
    assert "'taken'" in warning


@pytest.mark.usefixtures("small_chunks")
async def test_delete_all_removes_the_matches_and_lets_those_behind_them_run(jobs, clock):
    note, runs = recorder(jobs, clock, limit=Limit("one", rate=1, per=10))
    async with jobs:
        await jobs.schedule(0, note, "first", tag="spam")
        await jobs.schedule_many(1, note, [("spam",)] * 8, tag="spam")
        await jobs.schedule(Every(500), note, "series", tag="spam")
        await jobs.schedule(500, note, "head", key="k", tag="spam")
        await jobs.schedule(2, note, "behind its limit")
        await jobs.schedule(3, note, "behind its key", key="k", on_conflict="queue")
        await clock.advance(5)
        assert await jobs.delete_all(state="failed", tag="spam") == 0
        assert await jobs.delete_all(state="pending", tag="spam") == 10
        await clock.advance(30)
        assert [label for _, label in runs] == ["first", "behind its limit", "behind its key"]
        assert await jobs.jobs() == []


async def test_delete_all_spares_a_job_that_was_retried_meanwhile(jobs, deploy, clock, monkeypatch):
    task, *_ = fragile(jobs, clock)
    async with jobs:
        spared, _ = await jobs.schedule(0, task, 1), await jobs.schedule(0, task, 2)
        await clock.advance(0)
    list_ids = _admin.Admin.ids_of

    async def list_then_retry(self, wanted):
        ids = await list_ids(self, wanted)
        await jobs.retry(spared.id)
        return ids

    monkeypatch.setattr(_admin.Admin, "ids_of", list_then_retry)
    assert await jobs.delete_all(state="failed") == 1
    assert [job.id for job in await jobs.jobs()] == [spared.id]


@pytest.mark.usefixtures("small_chunks")
async def test_a_store_that_fails_half_way_says_how_far_it_got(db, jobs, clock):
    task, *_ = fragile(jobs, clock)
    async with jobs:
        await jobs.schedule_many(0, task, [(n,) for n in range(6)], key=str)
        await clock.advance(0)
    if db.kind == "sqlite":
        db.refuse_key("4")
    else:
        db.execute("ALTER TABLE aiodefer_jobs ADD CHECK (key <> '4' OR state = 'failed')")
    with pytest.raises(StoreError, match="retry_all stopped after 3 of 6 job"):
        await jobs.retry_all()
    assert len(await jobs.jobs("pending")) == 3

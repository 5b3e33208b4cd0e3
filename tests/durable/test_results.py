"""Waiting for a stored job's end, and for what it returned."""

import itertools
import logging
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date

import anyio
import pytest

from aiodefer import Debounce, Every, JobCancelledError, JobExpiredError, Retry, current_run
from aiodefer.durable import DurableScheduler, JobFailedError, StoreError, _results
from aiodefer.durable._store.base import Store

from .support import ONE_LOOP, PATIENCE, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]

WITH_AND_WITHOUT_HISTORY = pytest.mark.parametrize("history", [86_400, None])


@dataclass
class Invoice:
    issued: date
    lines: tuple[int, ...]


INVOICE = Invoice(date(2030, 1, 2), (1, 2))


def invoicing(jobs):
    @jobs.task("invoice", keep_result=True)
    def invoice() -> Invoice:
        return INVOICE

    return invoice


@asynccontextmanager
async def awaiting(jobs, clock, id, **options):
    """Gives a list that gets the result, or the error's type."""
    ends = []

    async def wait(task_status):
        task_status.started()
        try:
            ends.append(await jobs.result(id, **options))
        except Exception as error:
            ends.append(type(error))

    async with anyio.create_task_group() as group:
        await group.start(wait)
        await clock.advance(0)
        yield ends
        group.cancel_scope.cancel()


@WITH_AND_WITHOUT_HISTORY
async def test_a_value_comes_back_as_its_annotation_says(deploy, clock, db, history):
    jobs, stranger = deploy(history=history), deploy(worker=False)
    invoice = invoicing(jobs)
    async with jobs:
        job = await jobs.schedule(0, invoice)
        assert await jobs.result(job.id) == INVOICE
        assert await stranger.result(job.id) == {"issued": "2030-01-02", "lines": [1, 2]}
        assert [run.result for run in await jobs.history()] == ([INVOICE] if history else [])

        await clock.advance((history or 3600) + 600)
        with pytest.raises(LookupError, match=str(job.id)):
            await jobs.result(job.id)


@pytest.mark.parametrize(*ONE_LOOP)
@WITH_AND_WITHOUT_HISTORY
async def test_each_end_reaches_a_waiter_in_another_scheduler(deploy, clock, history):
    jobs, waiter = deploy(history=history), deploy(worker=False)
    note, _ = recorder(jobs, clock, takes=2)

    @jobs.task("fail", retry=Retry(2, backoff=1))
    async def fail():
        raise OSError("no route")

    async def end_of(job, *steps):
        async with awaiting(waiter, clock, job.id) as ends:
            for step in steps:
                assert ends == []
                await step()
            await clock.advance(0)
            [end] = ends
            return end

    async def stall():
        clock.jump(5)

    def passing(seconds):
        return lambda: clock.advance(seconds)

    def cancel():
        return jobs.cancel("k")

    async with jobs:
        assert await end_of(await jobs.schedule(1, note), passing(2), passing(1)) is None
        assert await end_of(await jobs.schedule(1, note, key="k"), passing(3)) is None
        assert await end_of(await jobs.schedule(1, note, key="k"), cancel) is JobCancelledError
        assert await end_of(await jobs.schedule(1, note, max_lateness=1), stall) is JobExpiredError
        assert await end_of(await jobs.schedule(Every(5, times=2), note), passing(12)) is None
        series = await jobs.schedule(Every(5), note, key="k")
        assert await end_of(series, passing(8), cancel) is JobCancelledError

        burst = await jobs.schedule(Debounce(1), note, key="k")
        assert (
            await end_of(burst, lambda: jobs.schedule(Debounce(1), note, key="k"), passing(3))
            is None
        )
        # A run that a cancel came too late for goes on, and one that was deleted does not count.
        assert await end_of(await jobs.schedule(0, note, key="k"), cancel, passing(2)) is None
        deleted = await jobs.schedule(0, note)
        assert await end_of(deleted, lambda: jobs.delete(deleted.id)) is JobCancelledError
        await clock.advance(2)
        with pytest.raises(JobCancelledError if history else LookupError):
            await waiter.result(deleted.id)

        failing = await jobs.schedule(1, fail, key="k")
        assert await end_of(failing, passing(1), passing(5)) is JobFailedError
        with pytest.raises(JobFailedError, match="OSError: no route"):
            await waiter.result(failing.id)
    await jobs.retry(failing.id)
    assert await end_of(failing, cancel) is JobCancelledError


async def test_a_timeout_follows_the_clock_and_spares_the_job(jobs, clock):
    note, runs = recorder(jobs, clock)
    async with jobs:
        job = await jobs.schedule(100, note)
        with pytest.raises(TimeoutError, match="still pending"):
            await jobs.result(job.id, timeout=0)
        async with awaiting(jobs, clock, job.id, timeout=60) as ends:
            await clock.advance(59)
            assert ends == []
            await clock.advance(100)
            assert ends == [TimeoutError]
    assert runs == [(100,)]


async def test_a_job_can_wait_for_another_on_a_manual_clock(jobs, clock):
    invoice = invoicing(jobs)

    @jobs.task("year", keep_result=True)
    async def year() -> int:
        job = await jobs.schedule(60, invoice)
        return (await jobs.result(job.id)).issued.year

    async with jobs:
        job = await jobs.schedule(0, year)
        await clock.advance(60)
        assert await jobs.result(job.id, timeout=0) == 2030


async def test_many_wait_in_real_time_for_a_worker_elsewhere(db):
    producer = DurableScheduler(db.url, worker=False, poll_interval=0.05)
    worker = DurableScheduler(db.url)
    results = {}

    async def double(number: int) -> int:
        return 2 * number

    async def ask(number):
        job = await producer.schedule(0, double, number)
        with pytest.raises(TimeoutError):
            await producer.result(job.id, timeout=0.02)
        results[number] = None
        results[number] = await producer.result(job.id, timeout=PATIENCE)

    producer.task("double")(double)
    worker.task("double", keep_result=True)(double)
    async with producer, anyio.create_task_group() as group:
        for number in range(20):
            group.start_soon(ask, number)
        await eventually(lambda: len(results) == 20)
        async with worker:
            await eventually(lambda: None not in results.values())
    assert results == {number: 2 * number for number in range(20)}


@pytest.mark.parametrize(*ONE_LOOP)
@pytest.mark.parametrize(
    ("annotation", "value", "complaint"),
    [
        (int, "many", "does not fit"),
        (object, (1, 2), "would come back from JSON as [1, 2]"),
        (str, "x" * 2**20, "1 MiB"),
        ("Missing", 1, "cannot be resolved"),
        (logging.Logger, logging.root, "cannot store"),
    ],
    ids=lambda each: str(each)[:10],
)
async def test_a_value_that_cannot_be_stored_is_logged(
    sqlite, clock, caplog, annotation, value, complaint
):
    jobs = DurableScheduler(sqlite.url, clock=clock)

    @jobs.task("odd", keep_result=True, retry=Retry(3))
    async def odd() -> annotation:
        return value

    async with jobs:
        job = await jobs.schedule(0, odd)
        await clock.advance(3600)
        assert await jobs.result(job.id) is None

    assert [run.outcome for run in await jobs.history()] == ["succeeded"]
    [record] = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert complaint in record.getMessage()
    assert record.job_id == job.id


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_value_is_kept_only_if_asked_for(jobs):
    @jobs.task("token")
    async def token() -> str:
        return "a secret"

    async with jobs:
        assert await jobs.result((await jobs.schedule(0, token)).id) is None


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_value_that_no_longer_fits_is_still_listed(deploy):
    async with deploy() as old:
        job = await old.schedule(0, invoicing(old))
        await old.result(job.id)
    new = deploy()

    @new.task("invoice", keep_result=True)
    def invoice() -> int: ...

    with pytest.raises(TypeError, match="does not fit task 'invoice'"):
        await new.result(job.id)
    assert (await new.history())[0].result["lines"] == [1, 2]


@pytest.mark.parametrize(*ONE_LOOP)
async def test_bad_input_is_refused(jobs):
    for id in (1, -1, 2**70):
        with pytest.raises(LookupError):
            await jobs.result(id)
    with pytest.raises(TypeError, match="id must be an int"):
        await jobs.result("1")
    with pytest.raises(TypeError, match="timeout"):
        await jobs.result(1, timeout="soon")
    with pytest.raises(TypeError, match="keep_result"):
        jobs.task("t", keep_result="yes")(lambda: None)


async def test_a_job_cannot_wait_for_its_own_result(jobs, deploy, clock, errors):
    @jobs.task("vain")
    async def vain(is_through_another: bool):
        await (deploy() if is_through_another else jobs).result(current_run().stored_id)

    async with jobs:
        await jobs.schedule_many(0, vain, [(False,), (True,)])
        await clock.advance(0)
    assert [type(error) for _, error in errors] == [RuntimeError] * 2
    assert "cannot wait for its own result" in str(errors[0][1])


async def test_a_job_that_ends_before_its_mark_is_not_called_cancelled(deploy, clock, monkeypatch):
    worker, waiter = deploy(history=None), deploy(worker=False)
    note, runs = recorder(worker, clock)
    job, mark = await worker.schedule(0, note), _results.Results._mark

    async def run_then_mark(*arguments):
        async with worker:
            await eventually(lambda: runs)
        return await mark(*arguments)

    monkeypatch.setattr(_results.Results, "_mark", run_then_mark)
    monkeypatch.setattr(clock, "_follow", lambda follower: lambda: None)  # A stop would wait.
    with pytest.raises(LookupError):
        await waiter.result(job.id)


async def test_waiters_outlast_an_outage(db, caplog):
    jobs, results = DurableScheduler(db.url, poll_interval=0.02, history=None), []
    invoice = invoicing(jobs)
    await jobs.schedule_many(0, invoice, [()] * 5)

    async def ask(id):
        results.append(await jobs.result(id, timeout=PATIENCE))

    async with anyio.create_task_group() as group:
        for id in range(1, 6):
            group.start_soon(ask, id)
        await eventually(lambda: not db.execute("SELECT 1 FROM aiodefer_jobs WHERE NOT is_awaited"))
        with db.broken():
            await eventually(lambda: "go on waiting" in caplog.text)
            with pytest.raises(StoreError):
                await jobs.result(1)  # It has never reached the store, so it may never.
        async with jobs:
            await eventually(lambda: len(results) == 5)
    assert results == [INVOICE] * 5
    assert caplog.text.count("go on waiting") == 1


async def test_a_mark_that_fails_is_made_later(db, monkeypatch, caplog):
    jobs, apply = DurableScheduler(db.url, poll_interval=0.02), _results.MarkAwaited.apply
    job = await jobs.schedule(3600, invoicing(jobs))

    def fail_once(*_):
        monkeypatch.setattr(_results.MarkAwaited, "apply", apply)
        raise StoreError("it is locked")

    monkeypatch.setattr(_results.MarkAwaited, "apply", fail_once)
    async with anyio.create_task_group() as group:
        group.start_soon(jobs.result, job.id)
        await eventually(lambda: db.execute("SELECT 1 FROM aiodefer_jobs WHERE is_awaited"))
        group.cancel_scope.cancel()
    assert "it is locked" in caplog.text


@pytest.mark.parametrize("answered", range(3), ids=["look", "mark", "poll"])
async def test_a_timeout_holds_whichever_step_the_store_hangs_in(sqlite, monkeypatch, answered):
    transaction, steps, is_over = Store.transaction, itertools.count(), threading.Event()

    def hanging(store, *, write=True):
        if next(steps) >= answered:
            is_over.wait(PATIENCE)
        return transaction(store, write=write)

    monkeypatch.setattr(_results, "_LAST_LOOK", 0.05)
    async with DurableScheduler(sqlite.url, worker=False) as jobs:
        job = await jobs.schedule(3600, invoicing(jobs))
        monkeypatch.setattr(Store, "transaction", hanging)
        with anyio.move_on_after(PATIENCE / 4) as scope, pytest.raises(TimeoutError):
            await jobs.result(job.id, timeout=0.1)
        is_over.set()
    assert not scope.cancelled_caught


async def test_waiters_share_their_looks_and_their_polls(db, monkeypatch):
    jobs, ends = DurableScheduler(db.url, worker=False, poll_interval=0.01), []
    await jobs.schedule_many(3600, invoicing(jobs), [()] * 200)
    transaction, poll = Store.transaction, _results.live_ids
    may_read, reads, polls = threading.Event(), [], []

    def counted(store, *, write=True):
        may_read.wait(PATIENCE)
        reads.extend([None] * (not write))
        return transaction(store, write=write)

    async def ask(id):
        with pytest.raises(JobCancelledError):
            await jobs.result(id)
        ends.append(id)

    monkeypatch.setattr(Store, "transaction", counted)
    monkeypatch.setattr(_results, "live_ids", lambda of, ids: polls.append(1) or poll(of, ids))
    async with anyio.create_task_group() as group:
        for id in range(1, 201):
            group.start_soon(ask, id)
        await anyio.wait_all_tasks_blocked()
        may_read.set()
        await eventually(lambda: len(jobs._lifetime.results._waiters) == 200)
        assert len(reads) - len(polls) <= 3  # A poll may have begun, and not yet be counted.
        for count in (1, 100, 199, 200):  # The polls go on, whoever leaves.
            db.execute(f"DELETE FROM aiodefer_jobs WHERE id <= {count}")
            await eventually(lambda: len(ends) == count)  # noqa: B023

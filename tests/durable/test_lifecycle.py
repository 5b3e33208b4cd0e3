"""Starting and stopping."""

import asyncio
import sys
import threading

import anyio
import pytest

from aiodefer import Debounce, Retry
from aiodefer.durable import DurableScheduler

from .support import ONE_LOOP, at, elapsed, eventually, recorder

pytestmark = pytest.mark.anyio


async def test_stop_drains_then_releases_at_no_cost(jobs, clock, errors):
    events = []

    @jobs.task("work")
    async def work(seconds: int):
        try:
            await clock.sleep(seconds)
            events.append(("done", seconds))
        finally:
            events.append(("left", elapsed(clock)))

    async with jobs:
        await jobs.schedule(0, work, 1)
        await jobs.schedule(0, work, 60)
        await jobs.schedule(2, work, 2)
        await jobs.schedule(Debounce(3), work, 3, key="k")
        await clock.advance(0)
    assert (events, errors) == ([("done", 1), ("left", 1), ("left", 5)], [])
    left = [(job.args, job.state, job.attempts, job.due_at) for job in await jobs.jobs()]
    assert left == [((n,), "pending", 0, at(due)) for n, due in [(60, 0), (2, 2), (3, 3)]]


async def test_a_long_drain_keeps_renewing(deploy, clock):
    first, second = deploy(stop_timeout=None), deploy()
    note, runs = recorder(first, clock, takes=100)
    second.task("note")(note)
    async with first:
        await first.schedule(0, note)
        await clock.advance(0)
        async with second:
            await first.stop()
            assert (runs, elapsed(clock), await second.jobs()) == ([(0,)], 100, [])


async def test_a_failure_during_the_drain_is_reported(jobs, clock, errors):
    @jobs.task("bad")
    async def bad():
        await clock.sleep(2)
        raise OSError

    async with jobs:
        await jobs.schedule(0, bad)
        await clock.advance(0)
    assert [job.state for job, _ in errors] == ["failed"]


@pytest.mark.parametrize("how", ["exception", "cancellation"])
async def test_leaving_abruptly_interrupts_and_releases(jobs, clock, how):
    note, runs = recorder(jobs, clock, takes=2)

    async def serve(scope):
        async with jobs:
            await jobs.schedule(0, note)
            await clock.advance(0)
            if how == "exception":
                raise LookupError
            scope.cancel()
            await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        try:
            await serve(scope)
        except LookupError:
            assert how == "exception"
    assert scope.cancelled_caught == (how == "cancellation")
    assert (runs, elapsed(clock)) == ([(0,)], 0)
    assert [(job.state, job.attempts) for job in await jobs.jobs()] == [("pending", 0)]


async def test_a_cancellation_in_mid_drain_still_releases(db):
    jobs, has_begun = DurableScheduler(db.url, stop_timeout=None), anyio.Event()

    @jobs.task("endless")
    async def endless():
        has_begun.set()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        async with jobs:
            await jobs.schedule(0, endless)
            await has_begun.wait()
            scope.deadline = anyio.current_time() + 0.02
    assert scope.cancelled_caught
    assert [(job.state, job.attempts) for job in await jobs.jobs()] == [("pending", 0)]


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_stop_during_an_outage_returns_and_leaves_the_lease_to_lapse(
    db, jobs, clock, caplog
):
    note, runs = recorder(jobs, clock, takes=1)
    async with jobs:
        await jobs.schedule(0, note)
        await clock.advance(0)
        with db.broken():
            await jobs.stop()
            await eventually(lambda: "without recording the end of 1" in caplog.text)
    async with jobs:
        await clock.advance(60)
    assert runs == [(0,), (30,)]


async def test_a_cancelled_caller_s_job_is_still_stored_and_runs(db, jobs, clock):
    note, runs = recorder(jobs, clock)
    async with jobs:
        with db.locked(), anyio.move_on_after(0.01) as scope:
            await jobs.schedule(0, note)
        assert scope.cancelled_caught
        await eventually(lambda: runs)
    assert (runs, db.count()) == ([(0,)], 0)


async def test_a_thread_that_outlives_the_stop_keeps_its_lease_until_it_returns(db):
    jobs = DurableScheduler(db.url, stop_timeout=0)
    has_begun, may_return = threading.Event(), threading.Event()

    @jobs.task("stuck")
    def stuck():
        has_begun.set()
        may_return.wait(60)

    async with jobs:
        await jobs.schedule(0, stuck, key="k")
        await eventually(has_begun.is_set)
    assert (await jobs.get("k")).state == "running"
    may_return.set()
    await eventually(lambda: jobs.jobs("pending"))
    assert (await jobs.get("k")).attempts == 0


async def test_a_task_can_stop_its_own_scheduler(db):
    jobs, stopped = DurableScheduler(db.url), anyio.Event()

    @jobs.task("quit")
    async def quit():
        await jobs.stop()
        stopped.set()

    async with jobs:
        await jobs.schedule(0, quit)
        await stopped.wait()
    await eventually(lambda: db.count() == 0)


async def test_no_thread_outlives_a_stop(jobs, clock):
    before = set(threading.enumerate())
    async with jobs:
        assert await jobs.jobs() == []
    await eventually(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize(*ONE_LOOP)
async def test_start_and_stop_are_idempotent_and_work_from_any_task(jobs, clock):
    note, runs = recorder(jobs, clock)
    await jobs.stop()
    for _ in range(2):
        await asyncio.gather(jobs.start(), jobs.start())
        await jobs.schedule(1, note)
        await clock.advance(1)
        await asyncio.gather(jobs.stop(), jobs.stop())
    await jobs.schedule(1, note)
    await clock.advance(1)
    assert runs == [(1,), (2,)]


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_stop_ends_a_start_that_is_under_way(jobs, clock):
    note, runs = recorder(jobs, clock)
    await asyncio.gather(jobs.start(), jobs.stop())
    await jobs.schedule(0, note)
    await clock.advance(1)
    assert runs == []


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_start_waits_for_a_drain_which_a_later_stop_can_still_cut_short(db):
    jobs, has_begun = DurableScheduler(db.url, stop_timeout=None), asyncio.Event()

    @jobs.task("endless")
    async def endless():
        has_begun.set()
        await anyio.sleep_forever()

    await jobs.start()
    await jobs.schedule(0, endless)
    await has_begun.wait()
    drain, start = asyncio.create_task(jobs.stop()), asyncio.create_task(jobs.start())
    await asyncio.wait([start], timeout=0.1)
    assert not start.done()
    await asyncio.gather(jobs.stop("cancel"), drain, start)
    assert [job.state for job in await jobs.jobs()] == ["pending"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_exit_that_lands_in_a_run_is_a_lapse_and_no_failure(sqlite, backend, kind):
    jobs = DurableScheduler(sqlite.url)

    @jobs.task("hit")
    async def hit():
        raise kind  # As a signal's handler does, in whichever task is running.

    async def serve():
        async with jobs:
            await jobs.schedule(0, hit)
            await anyio.sleep_forever()

    with pytest.raises(kind):
        anyio.run(serve, backend=backend)
    at_rest = "SELECT state, lapses > 0 FROM aiodefer_jobs WHERE state <> 'running'"
    assert anyio.run(eventually, lambda: sqlite.execute(at_rest)) == [("pending", True)]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_exit_that_lands_in_the_worker_ends_the_program_and_leaves_no_lease(sqlite, backend):
    jobs = DurableScheduler(sqlite.url)

    @jobs.task("bad", retry=Retry(2, on=lambda error: sys.exit()))
    async def bad():
        raise OSError

    async def serve():
        async with jobs:
            await jobs.schedule(0, bad)
            await anyio.sleep_forever()

    with pytest.raises(SystemExit):
        anyio.run(serve, backend=backend)
    at_rest = "SELECT state FROM aiodefer_jobs WHERE state <> 'running'"
    assert anyio.run(eventually, lambda: sqlite.execute(at_rest)) == [("pending",)]


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_start_on_trio_points_to_async_with(sqlite):
    with pytest.raises(RuntimeError, match="async with"):
        await DurableScheduler(sqlite.url).start()
    assert not sqlite.path.exists()


def test_it_starts_again_on_another_loop(jobs, clock):
    note, runs = recorder(jobs, clock)

    async def serve():
        async with jobs:
            await clock.advance(10)

    for backend in ("asyncio", "trio", "asyncio"):
        jobs.schedule_blocking(5, note, backend)
        anyio.run(serve, backend=backend)
    assert runs == [(5, "asyncio"), (15, "trio"), (25, "asyncio")]


def test_a_loop_that_ends_without_a_stop_loses_nothing(db):
    jobs, started = DurableScheduler(db.url), []

    @jobs.task("long")
    async def long():
        started.append(True)
        await asyncio.sleep(600)

    async def forget_to_stop():
        await jobs.start()
        await jobs.schedule(0, long)
        await eventually(lambda: started)

    asyncio.run(forget_to_stop())
    [job] = asyncio.run(eventually(lambda: jobs.jobs("pending")))
    assert job.attempts == 0
    asyncio.run(jobs.stop())

"""Starting, restarting, and the ways in which a program ends."""

import asyncio
import gc
import threading

import anyio
import pytest
import pytest_asyncio

from aiodefer import JobCancelledError, Scheduler, SchedulerClosedError, StopReport

from .support import messages, noop, turns

LOOPS = [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})]
on_each_loop = pytest.mark.parametrize("loop", LOOPS, ids=["asyncio", "uvloop", "trio"])


def run(main, loop):
    return anyio.run(main, backend=loop[0], backend_options=loop[1])


@pytest.mark.anyio
async def test_early_jobs_wait_for_the_first_start(build, clock, log):
    scheduler = build()
    scheduler.schedule_threadsafe(1, log.note, "early")
    withdrawn = await scheduler.schedule(1, log.note, "withdrawn")
    future = withdrawn.future()
    withdrawn.cancel()
    assert isinstance(future.exception(0), JobCancelledError)
    await clock.advance(5)
    assert log.entries == []
    async with scheduler:
        await scheduler.join()
    assert log.entries == [(5, "early")]


@pytest.mark.anyio
async def test_stopping_before_a_start_reports_the_early_jobs(build):
    scheduler = build()
    job = await scheduler.schedule(0, noop)
    assert await scheduler.stop() == StopReport(dropped=(job,))
    with pytest.raises(SchedulerClosedError, match="start it again"):
        await scheduler.schedule(0, noop)


def test_discarding_early_jobs_warns():
    scheduler = Scheduler()
    job = scheduler.schedule_threadsafe(1, noop)
    with pytest.warns(RuntimeWarning, match="noop"):
        del scheduler
    assert job.state == "cancelled"


@pytest.mark.anyio
async def test_an_exception_cancels_and_comes_out_bare(build, clock, log):
    async def main():
        async with build() as scheduler:
            await scheduler.schedule(0, log.work, 1)
            await clock.advance(0)
            raise KeyError

    with pytest.raises(KeyError):
        await main()
    assert log.entries[-1] == (0, "work cancelled")


@pytest.mark.anyio
@pytest.mark.parametrize("is_draining", [False, True])
async def test_a_cancellation_cancels_and_still_waits_for_cleanup(log, is_draining):
    async def work():
        try:
            await turns()
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await turns()
            log.note_sync("cleaned up")

    with anyio.CancelScope() as scope:
        async with Scheduler(stop_timeout=None) as scheduler:
            job = await scheduler.schedule(0, work)
            if not is_draining:
                await anyio.sleep_forever()
    assert (scope.cancelled_caught, job.state, log.values) == (True, "cancelled", ["cleaned up"])


@pytest.mark.anyio
async def test_blocks_nest(build):
    async with build() as scheduler, scheduler:
        job = await scheduler.schedule(1, noop)
    assert job.state == "succeeded"


def test_a_scheduler_restarts_on_other_loops(build, log):
    async def main():
        async with scheduler:
            await scheduler.schedule(1, log.note_sync)

    scheduler = build()
    for loop in LOOPS:
        run(main, loop)
    assert (log.times, scheduler.statistics().succeeded) == ([1, 2, 3], 3)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", LOOPS[:2])
async def test_on_asyncio_any_task_may_start_and_stop(build, log):
    scheduler = build()
    await asyncio.gather(scheduler.start(), scheduler.start())
    await scheduler.schedule(1, log.note)
    await asyncio.gather(scheduler.stop(), scheduler.start())
    await scheduler.schedule(1, log.note)
    await asyncio.create_task(scheduler.stop())
    assert log.times == [1, 2]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_on_trio_start_points_to_async_with():
    with pytest.raises(RuntimeError, match="async with"):
        await Scheduler().start()


@pytest_asyncio.fixture
async def from_a_fixture():
    async with Scheduler() as scheduler:
        yield scheduler


@pytest.mark.asyncio
async def test_it_works_in_a_pytest_asyncio_fixture(from_a_fixture):
    job = await from_a_fixture.schedule(0, str.upper, "ran")
    assert await job.result() == "RAN"


@pytest.mark.parametrize("loop", LOOPS[:2])
@pytest.mark.parametrize("steps", range(5))
def test_a_loop_that_exits_without_a_stop_loses_nothing_silently(loop, steps, caplog):
    began, cleaned = [], []

    async def work():
        began.append(True)
        try:
            await asyncio.sleep(60)
        finally:
            await turns()
            cleaned.append(True)

    async def main():
        await scheduler.start()
        jobs = [await scheduler.schedule(delay, work) for delay in (0, 0, 900)]
        await turns(steps)
        return jobs

    scheduler = Scheduler()
    assert [job.state for job in run(main, loop)] == ["cancelled"] * 3
    assert (len(messages(caplog, "WARNING")), messages(caplog, "ERROR")) == (1, [])
    assert began == cleaned


@on_each_loop
@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("source", ["task", "inline", "listener", "on_error"])
def test_an_exit_on_the_loop_propagates(loop, kind, source):
    def leave(*args):
        raise kind

    async def leave_in_task():
        leave()

    async def main():
        async with scheduler:
            await scheduler.schedule(900, noop)
            if source == "listener":
                scheduler.add_listener(lambda event: event.kind == "started" and leave())
            callback = {"task": leave_in_task, "inline": leave}.get(source, lambda: 1 / 0)
            await scheduler.schedule(0, callback, inline=True)
            await anyio.sleep_forever()

    scheduler = Scheduler(on_error=leave)
    with pytest.raises(kind):
        run(main, loop)
    assert scheduler.jobs() == []


def test_a_program_without_a_loop_gets_one_in_a_thread():
    before = set(threading.enumerate())
    with Scheduler() as scheduler:
        assert scheduler.schedule_threadsafe(0, str.upper, "ran").future().result(30) == "RAN"
        drained = scheduler.schedule_threadsafe(0.01, noop)
    assert drained.state == "succeeded"
    left = set(threading.enumerate()) - before
    # From 4.17, anyio keeps its idle threads for the whole process.
    assert [t for t in left if not (t.daemon and t.name == "AnyIO worker thread")] == []


def test_leaving_the_block_waits_for_no_thread_that_stays(monkeypatch):
    stayed, join = [], threading.Thread.join

    def noting(thread, timeout=None):
        join(thread, timeout)
        if thread.is_alive():
            stayed.append(thread)

    monkeypatch.setattr(threading.Thread, "join", noting)
    with Scheduler() as scheduler:
        scheduler.schedule_threadsafe(0, str.upper, "ran").future().result(30)
    assert stayed == []


def test_an_exception_cancels_a_program_without_a_loop():
    scheduler = Scheduler()
    job = scheduler.schedule_threadsafe(4, noop)
    with pytest.raises(KeyError), scheduler:
        raise KeyError
    assert job.state == "cancelled"


def test_another_loop_may_use_a_threaded_scheduler():
    async def main():
        await (await scheduler.schedule(0, str)).result()  # Its context names the other loop.
        job = await scheduler.schedule(0, threading.current_thread, inline=True)
        await scheduler.join()
        await scheduler.stop()
        return await job.result()

    with Scheduler() as scheduler:
        assert run(main, LOOPS[2]).name == "aiodefer"


def test_the_thread_waits_for_a_run_that_called_stop():
    async def stopper():
        await scheduler.stop()
        stopped.set()
        await asyncio.sleep(0.05)
        return "finished"

    stopped = threading.Event()
    with Scheduler() as scheduler:
        job = scheduler.schedule_threadsafe(0, stopper)
        assert stopped.wait(30)
    assert job.future().result(0) == "finished"


@pytest.mark.anyio
async def test_a_plain_with_in_a_running_loop_points_to_async_with():
    with pytest.raises(RuntimeError, match="async with"), Scheduler():
        pass


def test_a_started_scheduler_that_nobody_holds_goes_on():
    async def main():
        scheduler = Scheduler()
        await scheduler.start()
        await turns()
        job = await scheduler.schedule(0.01, str.upper, "ran")
        del scheduler
        gc.collect()
        return await job.result()

    assert asyncio.run(main()) == "RAN"


@pytest.mark.anyio
async def test_an_early_cancellation_is_joined_at_once_and_heard_at_the_start(build):
    scheduler, heard = build(), []
    scheduler.add_listener(lambda event: heard.append((event.kind, event.job.args)))
    job = await scheduler.schedule(1, noop, "argument")
    job.cancel()
    await scheduler.join()
    async with scheduler:
        pass
    assert (heard, job.args) == ([("scheduled", ("argument",)), ("cancelled", ("argument",))], ())


def test_a_failed_start_leaves_it_stopped():
    def refuse(loop, coroutine, **options):
        raise KeyError

    async def main():
        scheduler, loop = Scheduler(), asyncio.get_running_loop()
        loop.set_task_factory(refuse)
        with pytest.raises(KeyError):
            await scheduler.start()
        loop.set_task_factory(None)
        async with scheduler:
            return await (await scheduler.schedule(0, str.upper, "ran")).result()

    assert asyncio.run(main()) == "RAN"

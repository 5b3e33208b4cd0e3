"""Scopes, and `cancel_all`."""

import asyncio
import threading
import time
import weakref
from contextlib import AsyncExitStack, suppress
from datetime import timedelta

import anyio
import pytest

from aiodefer import (
    Debounce,
    Every,
    JobState,
    KeyConflictError,
    Limit,
    Retry,
    Scheduler,
    SchedulerClosedError,
    Scope,
    Snooze,
)

from .support import Payload, is_balanced, is_collected, messages, noop, turns, until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def scheduler(clock, errors):
    """On the heap alone, since a scope touches no timer."""
    async with Scheduler(clock=clock, on_error=lambda job, error: errors.append(error)) as built:
        yield built
        await built.stop("cancel")
    assert is_balanced(built.statistics())


async def test_its_jobs_are_ordinary_jobs(scheduler, clock, log):
    other = await scheduler.schedule(9, noop)
    async with scheduler.scope() as scope:
        assert isinstance(scope, Scope)
        late = await scope.schedule(2, log.note, "late", tag="t", key="k")
        soon = scope.schedule_threadsafe(1, log.note_sync, "soon")
        assert scope.jobs() == [soon, late]
        assert scheduler.jobs() == [soon, late, other]
        assert [scheduler.get("k")] == scheduler.jobs(tag="t") == [late]
        await clock.advance(2)
        assert scope.jobs() == []
    assert log.entries == [(1, "soon"), (2, "late")]
    assert scheduler.jobs() == [other]


@pytest.mark.parametrize("raises", [False, True])
async def test_leaving_flushes_cancels_and_awaits(scheduler, clock, log, caplog, raises):
    with suppress(KeyError):
        async with scheduler.scope() as scope:
            await scope.schedule(0, log.work, 2)
            await clock.advance(0)
            await scope.schedule(Debounce(60), log.note, "debounce", key="save")
            await scope.schedule(clock.now() + timedelta(1), log.note, "flush", on_stop="flush")
            await scope.schedule(0, log.note, "due", on_stop="drop")
            cancelled = [
                await scope.schedule(1, log.note),
                await scope.schedule(clock.now() + timedelta(seconds=1), log.note),
                await scope.schedule(Debounce(1), log.note, key="dropped", on_stop="drop"),
                await scope.schedule(Every(1), log.note, on_stop="flush"),
                await scope.schedule(0, log.note),
                await scope.schedule(1, log.note, on_stop="flush"),
            ]
            assert cancelled[-1].pause()
            assert cancelled[-2].pause()
            if raises:
                raise KeyError
    assert sorted(log.entries) == [
        *((0, "debounce"), (0, "due"), (0, "flush"), (0, "work began")),
        (2, "work ended"),
    ]
    assert {job.state for job in cancelled} == {JobState.cancelled}
    assert (clock.monotonic(), scheduler.jobs(), messages(caplog, "WARNING")) == (2, [], [])


async def test_it_takes_no_more_even_from_its_own_runs(scheduler, clock, errors):
    async def chain():
        await clock.sleep(1)
        await scope.schedule(0, chain)

    async with scheduler.scope() as scope:
        await scope.schedule(0, chain)
        await clock.advance(2.5)
    assert [type(error) for error in errors] == [SchedulerClosedError]

    kept = await scheduler.schedule(5, noop, key="k")
    for on_conflict in "replace", "keep":
        with pytest.raises(SchedulerClosedError, match="scope has been left"):
            scope.schedule_threadsafe(0, noop, key="k", on_conflict=on_conflict)
    assert (scheduler.jobs(), scope.jobs()) == ([kept], [])


@pytest.mark.parametrize(("timeout", "seconds"), [(None, 5), (timedelta(seconds=2), 2), (0, 0)])
async def test_the_timeout_interrupts_and_one_warning_counts(
    scheduler, clock, log, caplog, timeout, seconds
):
    one = Limit("one", concurrency=1)
    async with scheduler.scope(timeout) as scope:
        jobs = [
            await scope.schedule(0, log.work, 60, name="slow", limit=one),
            await scope.schedule(0, noop, name="behind", limit=one),
            await scope.schedule(0, log.fail, name="flaky", retry=Retry(3), on_stop="flush"),
        ]
        await clock.advance(0)
    assert log.entries[-1] == (seconds, "work cancelled")
    assert clock.monotonic() == seconds
    assert {job.state for job in jobs} == {JobState.cancelled}
    [warning] = messages(caplog, "WARNING")
    assert "2 cancelled at its timeout, 1 awaiting a retry (['slow', 'behind', 'flaky'])" in warning


async def test_a_snoozed_job_is_only_not_yet_due(scheduler, clock, caplog):
    async def snooze():
        raise Snooze(1)

    async with scheduler.scope() as scope:
        job = await scope.schedule(0, snooze)
        await clock.advance(0)
    assert (job.state, messages(caplog, "WARNING")) == (JobState.cancelled, [])


@pytest.mark.parametrize(("seconds", "last"), [(3, (4, "work ended")), (60, (6, "work cancelled"))])
async def test_the_run_of_a_series_is_awaited(scheduler, clock, log, caplog, seconds, last):
    async with scheduler.scope() as scope:
        await scope.schedule(Every(1), log.work, seconds)
        await clock.advance(1)
    assert log.entries == [(1, "work began"), last]
    assert len(messages(caplog, "WARNING")) == (seconds == 60)


async def test_failures_go_to_on_error_without_further_retries(scheduler, clock, log, errors):
    async with scheduler.scope() as scope:
        await scope.schedule(0, log.fail, "running", 1, retry=Retry(3))
        await clock.advance(0)
        await scope.schedule(0, log.fail, "due", retry=Retry(3))
    assert log.values == ["running", "due"]
    assert [str(error) for error in errors] == ["due", "running"]
    assert scheduler.jobs() == []


async def test_the_blocks_exception_comes_out_as_it_is(scheduler, log):
    async def own(cancel):
        async with scheduler.scope() as scope:
            await scope.schedule(0, log.fail)
            cancel()
            raise error

    error = KeyError()
    for is_cancelled in False, True:
        with anyio.CancelScope() as outer, pytest.raises(KeyError) as caught:
            await own(outer.cancel if is_cancelled else lambda: None)
        assert caught.value is error


async def test_a_cancelled_owner_does_not_wait(scheduler, clock, log):
    with anyio.CancelScope() as outer:
        async with scheduler.scope() as scope:
            await scope.schedule(0, log.work, 60)
            await scope.schedule(Debounce(9), log.note, "flushed", key="k")
            later = await scope.schedule(1, noop)
            outer.cancel()
            await anyio.sleep_forever()
    assert outer.cancelled_caught
    assert (clock.monotonic(), later.state) == (0, JobState.cancelled)
    await clock.advance(60)
    assert sorted(log.entries) == [(0, "flushed"), (0, "work began"), (60, "work ended")]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("is_leaving", [False, True])
async def test_a_natively_cancelled_owner_does_not_wait(anyio_backend, is_leaving):
    async def own():
        async with scheduler.scope(600) as scope:
            await scope.schedule(0, release.wait)
            if not is_leaving:
                await anyio.sleep_forever()

    release = asyncio.Event()
    async with Scheduler() as scheduler:
        owner = asyncio.create_task(own())
        await until(lambda: scheduler.statistics().running)
        owner.cancel()
        await asyncio.wait([owner])
        assert owner.cancelled()
        [job] = scheduler.jobs()
        release.set()
        assert await job.result()


@pytest.mark.parametrize(
    ("when", "options"),
    [
        (9, {"on_conflict": "keep"}),
        (Every(9), {"on_conflict": "keep"}),
        (Every(9), {"on_conflict": "update"}),
        (Debounce(9), {}),
    ],
)
async def test_a_job_passes_to_the_latest_caller(scheduler, log, when, options):
    async def schedule(on):
        return await on.schedule(when, log.note, key="k", **options)

    job = await schedule(scheduler)
    async with scheduler.scope() as new:
        async with scheduler.scope() as old:
            assert await schedule(old) is job
            assert old.jobs() == [job]
            assert await schedule(new) is job
            assert (old.jobs(), new.jobs()) == ([], [job])
        assert await schedule(scheduler) is job
        assert new.jobs() == []
    assert (job.state, log.entries) == (JobState.pending, [])
    async with scheduler.scope() as last:
        await schedule(last)
    assert scheduler.jobs() == []


@pytest.mark.parametrize("on_conflict", ["keep", "update"])
async def test_a_declared_series_is_a_scopes_for_one_start_only(clock, on_conflict):
    scheduler = Scheduler(clock=clock)
    scheduler.scheduled(Every(9), key="k")(noop)
    async with scheduler, scheduler.scope() as scope:
        await scope.schedule(Every(9), noop, key="k", on_conflict=on_conflict)
    async with scheduler:
        assert [job.key for job in scheduler.jobs()] == ["k"]


@pytest.mark.parametrize(("seconds", "ends"), [(2, ["finished"]), (20, [])])
async def test_the_run_of_a_series_that_was_cancelled_earlier_is_awaited(
    scheduler, clock, caplog, seconds, ends
):
    ended = []

    async def beat():
        await clock.sleep(seconds)
        ended.append("finished")

    async with scheduler.scope(timeout=5) as scope:
        series = await scope.schedule(Every(60), beat)
        await clock.advance(60)
        assert series.cancel()
    assert ended == ends
    await clock.advance(60)
    assert ended == ends
    assert ("1 cancelled at its timeout" in caplog.text) == (not ends)


async def test_a_refused_call_moves_no_job(scheduler):
    async with scheduler.scope() as first, scheduler.scope() as second:
        job = await first.schedule(9, noop, key="k")
        with pytest.raises(KeyConflictError):
            await second.schedule(9, noop, key="k")
        assert (first.jobs(), second.jobs()) == ([job], [])


@pytest.mark.parametrize("how", ["cancel", "hand over", "resume", "stop"])
async def test_the_wait_ends_as_soon_as_no_job_is_left(how):
    async def own():
        async with scheduler.scope(600) as scope:
            await scope.schedule(0, noop, key="k")

    async with Scheduler() as scheduler:
        scheduler.pause()
        with anyio.fail_after(30):
            async with anyio.create_task_group() as group:
                group.start_soon(own)
                await turns()
                assert scheduler.get("k").state is JobState.pending
                if how == "cancel":
                    await anyio.to_thread.run_sync(scheduler.cancel, "k")
                elif how == "hand over":
                    await scheduler.schedule(0, noop, key="k", on_conflict="keep")
                elif how == "resume":
                    scheduler.resume()
                else:
                    await scheduler.stop("cancel")
        assert len(scheduler.jobs()) == (how == "hand over")


async def test_a_paused_scheduler_costs_the_timeout(scheduler, clock, caplog):
    scheduler.pause()
    async with scheduler.scope() as scope:
        job = await scope.schedule(0, noop)
    assert (clock.monotonic(), job.state) == (5, JobState.cancelled)
    assert len(messages(caplog, "WARNING")) == 1


async def test_the_real_timeout_is_never_early_and_cleanup_is_awaited():
    async def stuck():
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await turns()
            ended.append(time.perf_counter())

    ended = []
    async with Scheduler() as scheduler:
        async with scheduler.scope(0.02) as scope:
            await scope.schedule(0, stuck)
            await until(lambda: scheduler.statistics().running)
            await turns()
            left = time.perf_counter()
        assert ended[0] - left >= 0.02


@pytest.mark.parametrize("driver", ["result", "advance", "drain"])
async def test_owners_that_are_runs_each_keep_their_timeout(scheduler, clock, log, driver):
    async def own(timeout):
        async with scheduler.scope(timeout) as scope:
            await scope.schedule(0, log.work, 60, timeout)

    owners = [await scheduler.schedule(0, own, timeout) for timeout in (4, 2)]
    if driver == "advance":
        await clock.advance(100)
    elif driver == "drain":
        await scheduler.stop()
    for owner in owners:
        await owner.result()
    assert log.entries[2:] == [(2, "2 cancelled"), (4, "4 cancelled")]


@pytest.mark.parametrize("when", [1, Every(1)])
async def test_one_of_its_own_runs_may_leave_it(scheduler, clock, log, caplog, when):
    async def leave():
        await stack.aclose()
        await log.note("left")

    stack = AsyncExitStack()
    scope = await stack.enter_async_context(scheduler.scope())
    await scope.schedule(0, log.work, 2)
    await scope.schedule(when, leave)
    await clock.advance(9)
    assert log.entries[1:] == [(2, "work ended"), (2, "left")]
    assert messages(caplog, "WARNING") == []


async def test_it_keeps_no_ended_job(scheduler, clock):
    async def make():
        references.append(weakref.ref(payload := Payload()))
        return payload

    references = []
    async with scheduler.scope() as scope:
        await scope.schedule(0, make)
        await clock.advance(1)
        await scheduler.schedule(0, noop)
        await clock.advance(1)
        assert is_collected(references[0])


@pytest.mark.parametrize("stops", [False, True])
async def test_a_call_that_races_the_exit_is_refused_or_accounted_for(frequent_switches, stops):
    def produce(scope, jobs):
        with suppress(SchedulerClosedError):
            while len(jobs) < 500:
                jobs.append(scope.schedule_threadsafe(len(jobs) % 2 * 600, noop))

    for _ in range(5):
        jobs = []
        async with Scheduler(stop_timeout=30) as scheduler, anyio.create_task_group() as group:
            async with scheduler.scope() as scope:
                threads = [threading.Thread(target=produce, args=(scope, jobs)) for _ in range(3)]
                for thread in threads:
                    thread.start()
                await until(jobs.__len__)
                if stops:
                    group.start_soon(scheduler.stop, "cancel")
            assert scheduler.jobs() == []
            for thread in threads:
                thread.join()
            counts = scheduler.statistics()
            assert counts.succeeded + counts.cancelled == counts.scheduled == len(jobs)


async def test_misuse_is_refused(scheduler):
    with pytest.raises(ValueError, match="timeout cannot be negative"):
        scheduler.scope(-1)
    scope = scheduler.scope()
    with pytest.raises(RuntimeError, match="only inside its block"):
        await scope.schedule(0, noop)
    async with scope:
        job = await scope.schedule(1, noop)
        with pytest.raises(RuntimeError, match="only once"):
            await scope.__aenter__()
        assert scheduler.jobs() == [job]
    with pytest.raises(RuntimeError, match="only once"):
        await scope.__aenter__()


@pytest.mark.parametrize(
    ("interrupt", "count", "end"), [(False, 2, "ended"), (True, 3, "cancelled")]
)
async def test_cancel_all_does_what_cancel_does(scheduler, clock, log, interrupt, count, end):
    await scheduler.schedule(0, log.work, 5, "once", tag="t")
    await scheduler.schedule(Every(1), log.work, 5, "series", tag="t")
    await scheduler.schedule(9, log.note, tag="t")
    other = await scheduler.schedule(99, noop, tag="other")
    await clock.advance(1)
    assert scheduler.cancel_all("t", interrupt=interrupt) == count
    await clock.advance(20)
    assert sorted(log.values[2:]) == [f"once {end}", f"series {end}"]
    assert scheduler.cancel_all("t") == 0
    assert scheduler.jobs() == [other]


@pytest.mark.parametrize("tag", [None, []])
async def test_cancel_all_needs_a_tag(scheduler, tag):
    job = await scheduler.schedule(1, noop)
    with pytest.raises(TypeError, match="tag"):
        scheduler.cancel_all(tag)
    assert scheduler.jobs() == [job]

"""Both sides of those rows of docs/differences.md that the same calls can show."""

from contextlib import nullcontext
from contextvars import ContextVar

import pytest

from aiodefer import Debounce, Every, Limit, Retry, SchedulerClosedError, current_run

from ..durable.support import START

pytestmark = [pytest.mark.anyio, pytest.mark.rules_only]

request_id = ContextVar("request_id", default=None)


async def test_only_memory_keeps_the_callers_context(jobs, clock, log):
    async def look():
        await log.note(request_id.get())

    token = request_id.set("A")
    await jobs.schedule(1, look)
    request_id.reset(token)
    await clock.advance(1)
    assert log.values == [None if jobs.is_stored else "A"]


async def test_a_step_of_the_wall_clock_moves_a_delay_only_in_a_store(jobs, clock, log):
    await jobs.schedule(100, log.note)
    clock.step_wall(40)
    await clock.advance(100)
    assert log.times == [60 if jobs.is_stored else 100]


async def test_only_a_store_counts_threads_toward_max_concurrency(build, clock, log):
    async with build(max_concurrency=1) as jobs:
        await jobs.schedule(0, clock.sleep, 10)
        await jobs.schedule(1, log.note_sync)
        await clock.advance(10)
    assert log.times == [10 if jobs.is_stored else 1]


async def test_a_series_whose_last_run_fails(jobs, clock, log, errors):
    job = await jobs.schedule(Every(1, times=1), log.fail)
    await clock.advance(1)
    assert (job.key, len(errors)) == ("Log.fail" if jobs.is_stored else None, 1)
    assert (await jobs.statistics()).failed == (0 if jobs.is_stored else 1)


@pytest.mark.parametrize(("missed", "stored"), [("coalesce", [30]), ("all", [10, 20, 30])])
async def test_slots_that_pass_while_a_run_waits_for_its_key(jobs, clock, log, missed, stored):
    async def note_slot():
        await log.note((current_run().due_at - START).total_seconds())

    await jobs.schedule(0, clock.sleep, 35, key="k")
    await clock.advance(0)
    await jobs.schedule(Every(10, missed=missed), note_slot, key="k")
    await clock.advance(39)
    assert log.values == (stored if jobs.is_stored else [10])


async def test_a_slot_that_passes_while_a_retry_is_overdue(jobs, clock, log):
    retry = Retry(2, backoff=2, randomize=False)
    await jobs.schedule(Every(10, first=0, times=2), log.fail, None, 6, retry=retry)
    await clock.advance(7)
    clock.jump(10)
    await clock.advance(60)
    assert log.times == ([0, 17, 23, 31] if jobs.is_stored else [0, 17, 30, 38])


async def test_only_a_store_keeps_a_declared_series_phase_over_a_restart(build, clock, log):
    jobs = build()
    jobs.declare(Every(10), log.note)
    for _ in range(2):
        async with jobs:
            await clock.advance(15)
    assert log.times == ([10, 20, 30] if jobs.is_stored else [10, 25])


async def test_a_store_neither_flushes_nor_drops_nor_refuses_at_a_stop(jobs, log):
    soon = await jobs.schedule(Debounce(60), log.note, key="doc")
    late = await jobs.schedule(900, log.note)
    await jobs.stop()
    await jobs.expect_state(soon, "pending" if jobs.is_stored else "succeeded")
    await jobs.expect_state(late, "pending" if jobs.is_stored else "cancelled")
    with nullcontext() if jobs.is_stored else pytest.raises(SchedulerClosedError):
        await jobs.schedule(0, log.note)


async def test_only_in_a_store_does_a_wider_limit_overtake_a_narrower(jobs, clock, log):
    async def wider(seconds, name):
        await log.work(seconds, name)

    await jobs.schedule(0, log.work, 10, "first", limit=Limit("one", concurrency=1))
    await jobs.schedule(1, log.work, 1, "narrow", limit=Limit("one", concurrency=1))
    await jobs.schedule(2, wider, 1, "wider", limit=Limit("one", concurrency=2))
    await clock.advance(20)
    assert (10, "narrow began") in log.entries
    assert (2 if jobs.is_stored else 10, "wider began") in log.entries


async def test_slots_that_pass_while_a_series_is_paused_between_attempts(jobs, clock, log):
    async def work():
        await log.note()
        await clock.sleep(1)
        if len(log.times) == 1:
            raise OSError

    await jobs.schedule(Every(10, overlap="queue"), work, key="s", retry=Retry(2, backoff=[2]))
    await clock.advance(12)
    await jobs.steer("pause", "s")
    await clock.advance(20)
    await jobs.steer("resume", "s")
    await clock.advance(9)
    assert log.times == ([10, 32, 33, 40] if jobs.is_stored else [10, 32, 40])

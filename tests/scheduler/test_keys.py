"""Keys and debounce, where memory goes beyond what the conformance suite asks."""

import threading

import pytest

from aiodefer import Debounce, KeyConflictError, Retry

from .support import Payload, is_collected, noop

pytestmark = pytest.mark.anyio

STEADY = Retry(3, backoff=10, factor=1, randomize=False)


async def test_a_key_may_be_any_hashable_even_a_false_one(scheduler, clock):
    job = await scheduler.schedule(1, noop, key=0)
    with pytest.raises(KeyConflictError, match="on_conflict"):
        await scheduler.schedule(1, noop, key=0)
    assert scheduler.get(0) is job
    await clock.advance(1)
    assert (scheduler.get(0), scheduler.cancel(0)) == (None, False)
    assert await scheduler.schedule(1, noop, key=0) is not job


async def test_debounce_runs_once_with_the_latest_call(scheduler, clock, log):
    payload, reference = Payload.watched()
    job = await scheduler.schedule(Debounce(2), noop, payload, key="doc", name="first")
    del payload
    for edit in range(3):
        await clock.advance(1.5)
        assert await scheduler.schedule(Debounce(2), log.note_sync, edit, key="doc") is job
    assert is_collected(reference)
    await clock.advance(10)
    counts = scheduler.statistics()
    assert (log.entries, job.name) == ([(6.5, 2)], "Log.note_sync")
    assert (counts.scheduled, counts.rescheduled) == (1, 3)


async def test_max_wait_bounds_each_burst(scheduler, clock, log):
    for edit in range(12):
        job = await scheduler.schedule(Debounce(2, max_wait=4.5), log.note, edit, key="doc")
        job.reset()
        await clock.advance(1)
    await clock.advance(10)
    assert log.entries == [(4.5, 4), (9.5, 9), (13, 11)]


async def test_a_merge_moves_a_waiting_job_to_its_new_limit(build, clock, log):
    async with build(max_concurrency=1) as scheduler:
        await scheduler.schedule(0, clock.sleep, 100)
        await scheduler.schedule(Debounce(1), noop, key="doc")
        await clock.advance(2)
        await scheduler.schedule(Debounce(1), log.note_sync, key="doc")
        await clock.advance(100)
    assert log.times == [3]


async def test_the_reset_of_a_retry_is_not_bound_by_the_old_burst(scheduler, clock, log):
    job = await scheduler.schedule(Debounce(2, max_wait=3), log.fail, key="doc", retry=STEADY)
    await clock.advance(8)
    assert (job.reset(), job.remaining) == (True, 2)


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_a_finalizer_of_a_cancelled_call_holds_up_no_thread(scheduler, clock, is_replaced):
    class Watcher:
        def __del__(self):
            other = threading.Thread(target=scheduler.statistics)
            other.start()
            other.join(30)
            stuck.append(other.is_alive())

    stuck = []
    await scheduler.schedule(1, noop, Watcher(), key="k")
    if is_replaced:
        await scheduler.schedule(1, noop, key="k", on_conflict="replace")
    else:
        scheduler.cancel("k")
    await clock.advance(0)
    assert stuck == [False]

"""Memory follows live jobs, not past ones."""

import gc
import sys
import tracemalloc
from contextlib import contextmanager

import pytest

from aiodefer import Debounce, Every, Scheduler

from .support import Payload, is_collected, noop

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", [("asyncio", {"use_uvloop": True})], ids=["uvloop"]),
]


def blocks():
    gc.collect()
    return sys.getallocatedblocks()


@contextmanager
def tracing():
    tracemalloc.start()
    try:
        yield lambda: (gc.collect(), tracemalloc.get_traced_memory()[0])[1]
    finally:
        tracemalloc.stop()


async def test_cancelled_jobs_leave_nothing_behind_a_live_one(scheduler, clock):
    await scheduler.schedule(60, noop)
    payload, reference = Payload.watched()
    before = blocks()
    jobs = [await scheduler.schedule(3600, noop, payload) for _ in range(20_000)]
    assert blocks() - before > 20_000
    assert all(job.cancel() for job in jobs)
    del jobs, payload
    await clock.advance(0)
    assert is_collected(reference)
    assert blocks() - before < 1000


async def test_tables_shrink_back(scheduler, clock):
    await scheduler.schedule(60, noop, key="live")
    with tracing() as traced:
        for key in range(5000):
            await scheduler.schedule(3600, noop, key=key)
        peak = traced()
        assert all(scheduler.cancel(key) for key in range(5000))
        await clock.advance(0)
        assert traced() < peak / 30


async def test_merges_and_moves_do_not_accumulate(scheduler, clock):
    job = await scheduler.schedule(10_000, noop)
    before = blocks()
    for step in range(5000):
        await scheduler.schedule(Debounce(60), noop, key="doc")
        job.reschedule(10_000 - step / 10)
    await clock.advance(0)
    assert blocks() - before < 3000


async def test_a_long_series_stays_flat(clock):
    runs = 0

    def run():
        nonlocal runs
        runs += 1
        if runs % 10 == 0:
            raise OSError

    async with Scheduler(clock=clock, on_error=lambda job, error: None) as scheduler:
        await scheduler.schedule(Every(1, missed="all"), run, inline=True)
        for slots in 3000, 7000:  # The first stretch fills every buffer and cache.
            before = blocks()
            clock.jump(slots)
            await clock.advance(0)
        assert (runs, scheduler.statistics().failed_runs) == (10_000, 1000)
        assert blocks() - before < 350  # Half a block for each failure.


async def test_a_chain_of_jobs_does_not_keep_its_ancestors(scheduler, clock):
    async def link():
        await scheduler.schedule(Every(1), link, key="chain", on_conflict="replace")

    await link()
    await clock.advance(100)
    before = blocks()
    await clock.advance(3000)
    assert blocks() - before < 1000

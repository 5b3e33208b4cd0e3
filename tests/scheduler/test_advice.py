"""Common slips are told their real cause."""

import asyncio

import anyio
import pytest
import trio

from aiodefer import Scheduler
from aiodefer.testing import ManualClock

pytestmark = pytest.mark.anyio


async def send(*args):
    pass


@pytest.mark.parametrize("args", [(), (42,), (42, "welcome"), ("welcome",)])
async def test_a_forgotten_time_is_advised_a_delay_of_zero(args):
    async with Scheduler() as scheduler:
        with pytest.raises(TypeError, match=r"schedule\(0, send, "):
            await scheduler.schedule(send, *args)
        with pytest.raises(TypeError, match=r"schedule\(0, send, "):
            scheduler.schedule_threadsafe(send, *args)
        with pytest.raises(TypeError, match="callback must be callable, but is missing"):
            await scheduler.schedule(5)


@pytest.mark.parametrize(
    "call", [asyncio.create_task, lambda _: trio.current_time(), lambda _: anyio.current_time()]
)
async def test_a_thread_that_needs_the_loop_is_told_where_it_ran(call):
    async with Scheduler() as scheduler:
        job = await scheduler.schedule(0, call, None)
        with pytest.raises(RuntimeError, match=r"ran in a thread.*inline=True"):
            await job.result()


@pytest.mark.parametrize("slots", [2, 3])
@pytest.mark.parametrize("limit", ["max_concurrency", "max_threads"])
async def test_runs_that_fill_a_pool_to_await_it_are_warned_of(caplog, limit, slots):
    async def in_task():
        await (await scheduler.schedule(1, send)).result()

    def in_thread():
        scheduler.schedule_threadsafe(1, int).future().exception()

    async with Scheduler(clock=(clock := ManualClock()), **{limit: slots}) as scheduler:
        for _ in range(2):
            await scheduler.schedule(0, in_thread if limit == "max_threads" else in_task)
        await clock.advance(1)
        await scheduler.stop("cancel")
    assert caplog.text.count(f"The scheduler's {limit} of 2 is used up") == (slots == 2)

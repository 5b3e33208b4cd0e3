"""Where callbacks run, what they see, and how their errors are contained."""

import asyncio
import contextvars
import gc
import sys
import threading
from functools import partial
from unittest.mock import AsyncMock

import anyio
import pytest

from aiodefer import Retry, current_run

from .support import Gate, turns, until

pytestmark = pytest.mark.anyio

request_id = contextvars.ContextVar("request_id", default=None)


async def thread_of_coroutine():
    return threading.current_thread()


class AsyncCallable:
    async def __call__(self):
        return threading.current_thread()


@pytest.mark.parametrize(
    ("callback", "options", "is_on_loop"),
    [
        (thread_of_coroutine, {}, True),
        (partial(partial(thread_of_coroutine)), {}, True),
        (AsyncCallable(), {}, True),
        (AsyncMock(side_effect=threading.current_thread), {}, True),
        (lambda: thread_of_coroutine(), {}, True),
        (lambda: thread_of_coroutine(), {"inline": True}, True),
        (threading.current_thread, {}, False),
        (threading.current_thread, {"inline": True}, True),
    ],
)
async def test_where_a_callback_runs(scheduler, callback, options, is_on_loop):
    job = await scheduler.schedule(0, callback, **options)
    assert (await job.result() is threading.current_thread()) == is_on_loop


async def test_methods_of_loop_objects_take_no_thread(build):
    gate, event = Gate(), anyio.Event()
    send, receive = anyio.create_memory_object_stream(1)
    with send, receive:
        async with build(max_threads=1) as scheduler:
            await scheduler.schedule(0, gate)
            await scheduler.schedule(0, event.set)
            await scheduler.schedule(0, partial(send.send_nowait, "sent"))
            await event.wait()
            assert await receive.receive() == "sent"
            gate.open()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_task_can_be_cancelled_later(scheduler, clock):
    task = asyncio.create_task(asyncio.Event().wait())
    await scheduler.schedule(1, task.cancel)
    await clock.advance(1)
    assert task.cancelled()


async def test_each_limit_holds_on_its_own(build, clock, log):
    gate = Gate()
    async with build(max_concurrency=1, max_threads=1) as scheduler:
        await scheduler.schedule(0, gate)
        second_thread = await scheduler.schedule(0, log.note_sync, "thread")
        await scheduler.schedule(0, log.work, 5)
        second_task = await scheduler.schedule(0, log.note, "task")
        await scheduler.schedule(0, log.note_sync, "inline", inline=True)
        await until(lambda: len(log.values) == 2)
        assert sorted(log.values) == ["inline", "work began"]
        assert second_thread.state == second_task.state == "pending"
        gate.open()
        await clock.advance(5)
        assert log.entries[2:] == [(0, "thread"), (5, "work ended"), (5, "task")]


async def test_the_backlog_is_admitted_by_deadline(build, clock, log):
    async with build(max_concurrency=1) as scheduler:
        start = clock.now()
        await scheduler.schedule(0, clock.sleep, 10)
        await scheduler.schedule(3, log.note, 3)
        await scheduler.schedule(2, log.note, 2)
        await clock.advance(5)
        await scheduler.schedule(start, log.note, 0)
        await clock.advance(5)
        assert log.values == [0, 2, 3]


@pytest.mark.parametrize("inline", [False, True])
async def test_a_returned_awaitable_trades_its_thread_for_a_slot(build, clock, log, inline):
    async with build(max_concurrency=2, max_threads=1) as scheduler:
        delays = 0, 0, 0, 0.5
        jobs = [await scheduler.schedule(d, lambda: log.work(10), inline=inline) for d in delays]
        await clock.advance(1)
        jobs[3].cancel(interrupt=True)  # Its coroutine must be closed, or it would warn.
        await clock.advance(30)
        assert [time for time, value in log.entries if value == "work began"] == [0, 0, 10]


async def test_each_run_sees_a_copy_of_its_own_context(scheduler, clock):
    def swap():
        seen = request_id.get()
        request_id.set("changed")
        return seen

    async def swap_on_loop():
        return swap()

    async def handle(name):
        request_id.set(name)
        jobs[name] = [
            await scheduler.schedule(1, swap_on_loop),
            await scheduler.schedule(1, swap),
            await scheduler.schedule(1, swap, inline=True),
        ]
        request_id.set("too late")

    jobs, given = {}, contextvars.Context()
    given.run(request_id.set, "given")
    async with anyio.create_task_group() as group:
        for name in "ABC":
            group.start_soon(handle, name)
    jobs["given"] = [await scheduler.schedule(1, swap_on_loop, context=given) for _ in range(3)]
    await clock.advance(1)
    for name, each in jobs.items():
        assert [await job.result() for job in each] == [name] * 3
    assert given[request_id] == "given"


async def test_a_retry_does_not_see_what_the_last_attempt_set(scheduler, clock):
    seen = []

    async def attempt():
        seen.append(request_id.get())
        request_id.set("dirty")
        raise OSError

    await scheduler.schedule(0, attempt, retry=Retry(2))
    await clock.advance(5)
    assert seen == [None, None]


@pytest.mark.parametrize("inline", [False, True])
async def test_current_run_describes_the_attempt(scheduler, clock, inline):
    job = await scheduler.schedule(5, current_run, inline=inline)
    due_at = job.due_at
    clock.jump(7)
    run = await job.result()
    assert (run.job, run.attempt, run.due_at, run.cancel_requested) == (job, 1, due_at, False)
    with pytest.raises(RuntimeError, match="outside a run"):
        current_run()


async def test_a_job_outlives_its_cancelled_caller(scheduler, clock, log):
    with anyio.CancelScope() as request:
        request.cancel()
        await scheduler.schedule(1, log.work, 1)
        await anyio.sleep_forever()
    await clock.advance(5)
    assert log.values == ["work began", "work ended"]


async def test_a_run_that_nobody_holds_survives_collection(scheduler):
    async def wait_on_own_event():
        await anyio.Event().wait()

    await scheduler.schedule(0, wait_on_own_event)
    await turns()
    gc.collect()
    await turns()
    assert [job.state for job in scheduler.jobs()] == ["running"]


def throw(error):
    raise error


async def throw_on_loop(error):
    raise error


class Odd(BaseException):
    pass


@pytest.mark.parametrize("kind", [asyncio.CancelledError, StopIteration, GeneratorExit, Odd])
@pytest.mark.parametrize(
    ("callback", "inline"), [(throw_on_loop, None), (throw, True), (throw, False)]
)
async def test_a_strange_error_fails_its_job_alone(scheduler, clock, log, kind, callback, inline):
    neighbour = await scheduler.schedule(0, log.work, 5)
    job = await scheduler.schedule(1, callback, kind(), inline=inline)
    await clock.advance(5)
    with pytest.raises(RuntimeError) as raised:
        await job.result()
    assert isinstance(raised.value.__cause__, kind)
    assert neighbour.state == "succeeded"


async def test_sys_exit_in_a_thread_fails_its_job_alone(scheduler):
    job = await scheduler.schedule(0, sys.exit, 3)
    with pytest.raises(RuntimeError, match="SystemExit"):
        await job.result()


async def test_an_async_handler_holds_no_slot_and_sees_the_arguments(build, clock, log):
    async def on_error(job, error):
        await clock.sleep(10)
        log.note_sync((job.state, job.args, request_id.get()))

    async with build(on_error=on_error, max_concurrency=1) as scheduler:
        request_id.set("A")
        job = await scheduler.schedule(0, log.fail, "boom")
        await scheduler.schedule(1, log.note, "next")
        with pytest.raises(OSError, match="boom"):
            await job.result()
        await clock.advance(10)
        assert log.entries[1:] == [(1, "next"), (10, ("failed", ("boom",), "A"))]
        assert job.args == ()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_on_asyncio_a_run_is_cancelled_once(scheduler, clock, log):
    async def slow():
        try:
            await clock.sleep(60)
        finally:
            await log.work(0.5, "cleanup")

    job = await scheduler.schedule(0, slow, timeout=1)
    await clock.advance(1.2)
    job.cancel(interrupt=True)
    await scheduler.stop("cancel")
    assert log.entries == [(1, "cleanup began"), (1.5, "cleanup ended")]


async def test_an_error_in_the_cleanup_of_an_interrupt_is_logged(scheduler, clock, caplog):
    async def untidy():
        try:
            await clock.sleep(60)
        finally:
            raise KeyError("cleanup")

    job = await scheduler.schedule(0, untidy)
    await clock.advance(1)
    job.cancel(interrupt=True)
    await clock.advance(0)
    assert job.state == "cancelled"
    assert "KeyError: 'cleanup'" in caplog.text


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
async def test_a_thread_keeps_its_slot_and_key_past_its_outcome(build, clock, log, ending):
    gate, runs = Gate(), []

    def stubborn():
        runs.append(current_run())
        gate()

    async with build(max_threads=1) as scheduler:
        job = await scheduler.schedule(0, stubborn, key="k", timeout=10)
        await until(gate.entered.is_set)
        if ending == "failed":
            clock.jump(10)
        else:
            job.cancel(interrupt=True)
        await until(lambda: job.state == ending)
        await scheduler.schedule(0, log.note, "same key", key="k")
        await scheduler.schedule(0, log.note_sync, "same limit")
        await turns(30)
        assert (runs[0].cancel_requested, log.values) == (True, [])
        gate.open()
        await scheduler.join()
        assert sorted(log.values) == ["same key", "same limit"]

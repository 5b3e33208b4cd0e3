"""Ways to run a callback later in one process.

Each method takes a whole batch and loops over it in its library's own idiom, so that no contender
pays for an adapter per job. Leaving the `async with` discards what has not run.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

from aiodefer import Debounce, Scheduler

from ..harness.cases import require
from ..workloads import settle
from .structures import STRUCTURES


class Aiodefer:
    """A `Scheduler`, with its defaults unless the case names a timer structure."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    @classmethod
    @asynccontextmanager
    async def open(cls, **options) -> AsyncIterator["Aiodefer"]:
        async with Scheduler(**options) as scheduler:
            yield cls(scheduler)

    async def schedule(self, delays, callback) -> None:
        schedule = self.scheduler.schedule
        for delay in delays:
            await schedule(delay, callback)

    schedule_sync = schedule

    async def schedule_keyed(self, delays, keys, timeout, callback) -> None:
        schedule = self.scheduler.schedule
        for delay, key in zip(delays, keys, strict=True):
            await schedule(delay, callback, key=key, timeout=timeout)

    def schedule_from_thread(self, delays, callback) -> None:
        schedule = self.scheduler.schedule_threadsafe
        for delay in delays:
            schedule(delay, callback)

    async def make_handles(self, delays, callback) -> list:
        schedule = self.scheduler.schedule
        return [await schedule(delay, callback) for delay in delays]

    def reset(self, handles, indices, delay, callback) -> None:
        for index in indices:
            handles[index].reset()

    async def debounce(self, calls, wait, callback) -> None:
        schedule = self.scheduler.schedule
        for key, value in calls:
            await schedule(Debounce(wait), callback, key, value, key=key)


@asynccontextmanager
async def _open_with_listener() -> AsyncIterator[Aiodefer]:
    has_heard = False

    def listen(event) -> None:
        nonlocal has_heard
        has_heard = True

    async with Aiodefer.open() as contender:
        contender.scheduler.add_listener(listen)
        yield contender
    require(has_heard, "the listener heard nothing")


class CallLater:
    """The least that a correct program does: `call_later`, `create_task`, and a set of tasks."""

    def __init__(self) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._tasks = tasks = set()
        self._by_key = {}

        def spawn(callback, *args) -> None:
            task = loop.create_task(callback(*args))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

        self._spawn = spawn

    @classmethod
    @asynccontextmanager
    async def open(cls) -> AsyncIterator["CallLater"]:
        contender = cls()
        yield contender
        await settle()
        await asyncio.gather(*contender._tasks)

    async def schedule(self, delays, callback) -> None:
        call_later, spawn = self._loop.call_later, self._spawn
        for delay in delays:
            call_later(delay, spawn, callback)

    async def schedule_sync(self, delays, callback) -> None:
        call_later, spawn = self._loop.call_later, self._spawn
        for delay in delays:
            call_later(delay, spawn, asyncio.to_thread, callback)

    async def schedule_keyed(self, delays, keys, timeout, callback) -> None:
        call_later, fire, handles = self._loop.call_later, self._fire_timed, self._by_key
        for delay, key in zip(delays, keys, strict=True):
            if (handle := handles.get(key)) is not None:
                handle.cancel()
            handles[key] = call_later(delay, fire, callback, key, timeout)

    def _fire_timed(self, callback, key, timeout) -> None:
        del self._by_key[key]
        self._spawn(_run_with_timeout, timeout, callback)

    def schedule_from_thread(self, delays, callback) -> None:
        post = self._loop.call_soon_threadsafe
        call_later, spawn = self._loop.call_later, self._spawn
        for delay in delays:
            post(call_later, delay, spawn, callback)

    async def make_handles(self, delays, callback) -> list:
        call_later, spawn = self._loop.call_later, self._spawn
        return [call_later(delay, spawn, callback) for delay in delays]

    def reset(self, handles, indices, delay, callback) -> None:
        call_later, spawn = self._loop.call_later, self._spawn
        for index in indices:
            handles[index].cancel()
            handles[index] = call_later(delay, spawn, callback)

    async def debounce(self, calls, wait, callback) -> None:
        call_later, fire, handles = self._loop.call_later, self._fire, self._by_key
        for key, value in calls:
            if (handle := handles.get(key)) is not None:
                handle.cancel()
            handles[key] = call_later(wait, fire, callback, key, value)

    def _fire(self, callback, key, value) -> None:
        del self._by_key[key]
        self._spawn(callback, key, value)


class EagerCallLater(CallLater):
    """From Python 3.12 a task can start eagerly, and only one that suspends needs keeping."""

    def __init__(self) -> None:
        super().__init__()
        loop, tasks, make_task = self._loop, self._tasks, asyncio.Task

        def spawn(callback, *args) -> None:
            task = make_task(callback(*args), loop=loop, eager_start=True)
            if not task.done():
                tasks.add(task)
                task.add_done_callback(tasks.discard)

        self._spawn = spawn


async def _run_with_timeout(timeout: float, callback) -> None:
    async with asyncio.timeout(timeout):
        await callback()


async def _sleep_then_run(deadline: float, callback) -> None:
    # To a deadline, or the wait for the task's first step would be added to the delay.
    await asyncio.sleep(deadline - time.monotonic())
    await callback()


class SleepingTasks:
    """An asyncio task per job, kept in a set."""

    def __init__(self) -> None:
        self._tasks = set()

    @classmethod
    @asynccontextmanager
    async def open(cls) -> AsyncIterator["SleepingTasks"]:
        contender = cls()
        yield contender
        for task in contender._tasks:
            task.cancel()
        await settle()

    async def schedule(self, delays, callback) -> None:
        tasks, create_task = self._tasks, asyncio.get_running_loop().create_task
        for delay in delays:
            task = create_task(_sleep_then_run(time.monotonic() + delay, callback))
            tasks.add(task)
            task.add_done_callback(tasks.discard)


class TrioTasks:
    """A sleeping task per job in one nursery. Trio has no `call_later`, so this is its baseline."""

    def __init__(self, trio, nursery) -> None:
        self._trio, self._nursery = trio, nursery

    @classmethod
    @asynccontextmanager
    async def open(cls) -> AsyncIterator["TrioTasks"]:
        import trio

        async with trio.open_nursery() as nursery:
            yield cls(trio, nursery)
            nursery.cancel_scope.cancel()

    async def schedule(self, delays, callback) -> None:
        start_soon, now, run = self._nursery.start_soon, self._trio.current_time, self._run_at
        for delay in delays:
            start_soon(run, now() + delay, callback)

    async def _run_at(self, deadline: float, callback) -> None:
        await self._trio.sleep_until(deadline)
        await callback()


class Aiojobs:
    """A sleeping job each. The limit is lifted, or 100 sleepers would hold up all the rest."""

    def __init__(self, scheduler) -> None:
        self._scheduler = scheduler

    @classmethod
    @asynccontextmanager
    async def open(cls) -> AsyncIterator["Aiojobs"]:
        import aiojobs

        scheduler = aiojobs.Scheduler(limit=None, close_timeout=None)
        yield cls(scheduler)
        await scheduler.close()

    async def schedule(self, delays, callback) -> None:
        spawn = self._scheduler.spawn
        for delay in delays:
            await spawn(_sleep_then_run(time.monotonic() + delay, callback))


class APScheduler:
    """`AsyncIOScheduler` with date triggers and its memory store, set to run late jobs too."""

    def __init__(self, scheduler, date_trigger) -> None:
        self._scheduler, self._date_trigger = scheduler, date_trigger

    @classmethod
    @asynccontextmanager
    async def open(cls) -> AsyncIterator["APScheduler"]:
        from apscheduler.schedulers.asyncio import AsyncIOScheduler
        from apscheduler.triggers.date import DateTrigger

        scheduler = AsyncIOScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
        scheduler.start()
        yield cls(scheduler, DateTrigger)
        await settle()
        scheduler.shutdown()
        await settle()

    async def schedule(self, delays, callback) -> None:
        add_job, after = self._scheduler.add_job, self._after
        for delay in delays:
            add_job(callback, after(delay))

    async def schedule_keyed(self, delays, keys, timeout, callback) -> None:
        async def run_with_timeout() -> None:
            async with asyncio.timeout(timeout):
                await callback()

        add_job, after = self._scheduler.add_job, self._after
        for delay, key in zip(delays, keys, strict=True):
            add_job(run_with_timeout, after(delay), id=key)

    def _after(self, delay: float):
        return self._date_trigger(datetime.now(UTC) + timedelta(seconds=delay), UTC)


_OPENERS = {
    "aiodefer": Aiodefer.open,
    "listening": _open_with_listener,
    "call_later": CallLater.open,
    "eager": EagerCallLater.open,
    "sleeping-task": SleepingTasks.open,
    "trio-task": TrioTasks.open,
    "aiojobs": Aiojobs.open,
    "APScheduler": APScheduler.open,
}


def open_contender(name: str):
    """The name of a timer structure stands for a `Scheduler` on it."""
    if name in STRUCTURES:
        return Aiodefer.open(timers=STRUCTURES[name]())
    return _OPENERS[name]()

"""A worker's `lifespan`, and what its runs can ask for: `resource` and `current_jobs`."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol

import anyio
import pytest

from aiodefer import Scheduler
from aiodefer.durable import DurableScheduler, StoreError, current_jobs, resource

from .support import ONE_LOOP, eventually

pytestmark = pytest.mark.anyio


class Pool:
    pass


@pytest.fixture
def db(sqlite):
    """The store plays no part."""
    return sqlite


@pytest.fixture
def log():
    return []


@pytest.fixture
def opened(log):
    @asynccontextmanager
    async def opened():
        async with anyio.create_task_group():  # It must be left in the task that entered it.
            log.append("entered")
            await anyio.lowlevel.checkpoint()
            yield Pool()
            await anyio.lowlevel.checkpoint()
            log.append("left")

    return opened


async def test_it_surrounds_the_claims_and_the_drain_of_each_start(deploy, clock, opened, log):
    jobs = deploy(lifespan=opened)

    @jobs.task("work")
    async def work():
        log.append("began")
        await clock.sleep(3)
        log.append(type(resource(Pool)))

    for _ in range(2):
        await jobs.schedule(0, work)
        async with jobs:
            await clock.advance(0)
    async with deploy(lifespan=opened, worker=False):
        pass
    assert log == ["entered", "began", Pool, "left"] * 2


async def test_threads_middleware_and_on_error_find_the_resource(deploy, clock, opened):
    found = []

    def look(*_):
        found.append((resource(Pool), current_jobs()))

    @contextmanager
    def middleware(run):
        look()
        yield

    jobs = deploy(lifespan=opened, middleware=[middleware], on_error=look)
    await jobs.schedule(0, jobs.task("sync")(lambda: look() or 1 / 0))
    async with jobs:
        await clock.advance(0)
    assert found == [(found[0][0], jobs)] * 3


async def test_a_resource_that_cannot_be_given_says_what_to_do(deploy, clock, opened, errors):
    class Closable(Protocol):
        def close(self): ...

    for lifespan, kind in ((opened, int), (None, Pool), (opened, "Pool"), (opened, Closable)):
        async with deploy(lifespan=lifespan) as jobs:
            await jobs.schedule(0, jobs.task("ask")(lambda kind=kind: resource(kind)))
            await clock.advance(0)
    wrong, missing, no_class = (error for _, error in errors)
    assert "has yielded a Pool; ask for resource(Pool)" in str(wrong)
    assert "lifespan=" in str(missing)
    assert list(map(type, (wrong, missing, no_class))) == [RuntimeError, RuntimeError, TypeError]

    with pytest.raises(RuntimeError, match=r"resource\(Pool\) was called outside a stored run"):
        resource(Pool)
    async with Scheduler(on_error=lambda *_: None) as scheduler:
        with pytest.raises(RuntimeError, match="outside a stored run"):
            await (await scheduler.schedule(0, current_jobs)).result()


async def test_a_failure_to_enter_is_raised_and_nothing_is_claimed(deploy):
    @asynccontextmanager
    async def refused():
        raise OSError("no route")
        yield

    jobs = deploy(lifespan=refused)
    job = await jobs.schedule(0, jobs.task("work")(lambda: None))
    for _ in range(2):
        with pytest.raises(OSError, match="no route"):
            async with jobs:
                pass
    assert (await jobs.find(job.id), await jobs.workers()) == (job, [])


async def test_a_failure_to_leave_is_raised_once_the_worker_has_stopped(deploy):
    @asynccontextmanager
    async def stuck():
        yield
        raise OSError("cannot close")

    jobs = deploy(lifespan=stuck)
    for _ in range(2):
        with pytest.raises(OSError, match="cannot close"):
            async with jobs:
                pass
    await jobs.stop()


async def test_it_is_left_if_the_store_cannot_be_opened(tmp_path, opened, log):
    jobs = DurableScheduler(f"sqlite:///{tmp_path}/none.db", migrate=False, lifespan=opened)
    with pytest.raises(StoreError):
        async with jobs:
            pass
    assert log == ["entered", "left"]


async def test_what_is_no_context_manager_is_refused(deploy, opened):
    async def generator():
        yield

    async def coroutine(): ...

    for wrong in (generator, coroutine, opened(), 5):
        with pytest.raises(TypeError, match="async context manager"):
            deploy(lifespan=wrong)
    for wrong in (Pool, lambda: coroutine(), contextmanager(lambda: iter([1]))):
        with pytest.raises(TypeError, match="must give an async context manager"):
            async with deploy(lifespan=wrong):
                pass


async def test_a_start_that_is_cancelled_cancels_the_entering(deploy, log):
    @asynccontextmanager
    async def slow():
        try:
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            log.append("cancelled")
        yield

    with anyio.CancelScope() as scope:
        async with deploy(lifespan=slow):
            log.append("started")
    assert log == ["cancelled"]


@pytest.mark.parametrize("is_by_error", [True, False])
async def test_a_lifespan_that_dies_stops_the_worker_first_and_is_not_silent(
    deploy, clock, caplog, log, is_by_error
):
    must_fail = anyio.Event()

    async def fail(group):
        await must_fail.wait()
        if is_by_error:
            raise OSError("connection lost")
        group.cancel_scope.cancel()

    @asynccontextmanager
    async def fragile():
        async with anyio.create_task_group() as group:
            group.start_soon(fail, group)
            try:
                yield
            finally:
                log.append("closed")

    async def use():
        async with jobs:
            await clock.advance(0)
            must_fail.set()
            await eventually(lambda: "its worker has stopped" in caplog.text)
            assert await jobs.workers() == []

    async def work():
        try:
            await clock.sleep(100)
        finally:
            log.append("interrupted")

    jobs = deploy(lifespan=fragile)
    await jobs.schedule(0, jobs.task("work")(work))
    with pytest.RaisesGroup(OSError) if is_by_error else pytest.raises(RuntimeError):
        await use()
    assert log == ["interrupted", "closed"]
    assert [(job.state, job.attempts) for job in await jobs.jobs()] == [("pending", 0)]


async def test_a_task_of_the_lifespan_can_stop_the_worker(deploy, log):
    async def watchdog():
        await eventually(lambda: log)
        await jobs.stop()

    @asynccontextmanager
    async def watched():
        async with anyio.create_task_group() as group:
            group.start_soon(watchdog)
            yield
        log.append("left")

    async with deploy(lifespan=watched) as jobs:
        log.append("started")
        await eventually(lambda: "left" in log)


async def test_a_stop_cancels_the_entering(deploy, log):
    @asynccontextmanager
    async def slow():
        try:
            is_entering.set()
            await anyio.sleep_forever()
        finally:
            log.append("cancelled")
        yield

    async def stop():
        await is_entering.wait()
        await jobs.stop()
        log.append("stopped")

    jobs, is_entering = deploy(lifespan=slow), anyio.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(stop)
        async with jobs:
            assert await jobs.workers() == []
    assert log == ["cancelled", "stopped"]


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_cancelled_stop_cancels_a_lifespan_that_hangs(deploy, log):
    @asynccontextmanager
    async def hanging():
        yield
        try:
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            log.append("cancelled")

    async with deploy(lifespan=hanging) as jobs:
        with anyio.CancelScope() as scope:
            await jobs.stop()
    assert log == ["cancelled"]


async def test_a_lifespan_cannot_start_its_own_scheduler(deploy):
    jobs = deploy(lifespan=lambda: jobs)
    with pytest.raises(RuntimeError, match="cannot start its own DurableScheduler"):
        async with jobs:
            pass


@pytest.mark.parametrize(*ONE_LOOP)
async def test_starts_and_stops_in_many_tasks_enter_it_once_at_a_time(deploy, opened, log):
    jobs = deploy(lifespan=opened)
    await asyncio.gather(jobs.start(), jobs.start())
    await asyncio.gather(jobs.stop(), jobs.start(), jobs.start())
    await asyncio.gather(jobs.stop(), jobs.stop())
    assert log == ["entered", "left"] * 2

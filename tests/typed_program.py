"""A user's program, for type checkers only. They must refuse exactly the lines marked wrong."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import assert_type

from aiodefer import Job, JobProgress, Scheduler, current_run
from aiodefer.durable import DurableScheduler, Tasks, current_jobs, resource, steps
from aiodefer.integrations.fastapi import JobsDep
from aiodefer.testing import CapturedCall, capture, override


class Pool: ...


@asynccontextmanager
async def open_pool() -> AsyncIterator[Pool]:
    yield Pool()


tasks = Tasks()


@tasks.task("mail")
async def mail(user: int, *, locale: str = "en") -> bytes:
    assert_type(resource(Pool), Pool)
    assert_type(current_jobs(), DurableScheduler)
    current_run().report("half")  # wrong
    return b""


async def users() -> AsyncIterator[int]:
    yield 1


def measure(text: str) -> int:
    return len(text)


async def endpoint(jobs: JobsDep) -> None:
    assert_type(jobs, DurableScheduler)
    job = await jobs.schedule(0, partial(mail, locale="de"), 1)
    assert_type(job.progress, JobProgress | None)
    await jobs.schedule(0, partial(jobs.by_name("mail"), locale="de"), 1)
    await jobs.schedule(0, partial(mail, language="de"), 1)  # wrong
    await jobs.schedule(0, partial(mail, locale=5), 1)  # wrong
    await jobs.schedule(0, mail, "ann")  # wrong


async def in_steps() -> None:
    assert_type(await steps.run("a", mail, 1), bytes)
    assert_type(await steps.run("b", measure, "text"), int)
    assert_type(await steps.receive("c", list[int], timeout=5), list[int])
    assert_type(await steps.gather("d", mail, [(1,)]), list[bytes])
    rows = [("text",)]
    assert_type(
        await steps.gather("e", measure, rows, return_exceptions=True), list[int | Exception]
    )
    await steps.run("f", measure, 1)  # wrong
    await steps.gather("g", mail, rows)  # wrong


async def in_memory(scheduler: Scheduler) -> None:
    async with scheduler.scope() as scope:
        assert_type(await scope.schedule(1, mail, 1), Job[bytes])
        await scope.schedule(1, mail, "ann")  # wrong
    async with scheduler.map(mail, users()) as mailed:
        async for pair in mailed:
            assert_type(pair, tuple[int, Job[bytes]])
    async with scheduler.map(measure, ["text"], window=5) as measured:
        async for text, job in measured:
            assert_type(text, str)
            assert_type(await job.result(), int)


def in_a_test() -> None:
    jobs = DurableScheduler("sqlite:///jobs.db", tasks=[tasks], lifespan=open_pool)
    with capture(jobs) as calls, override(jobs, worker=True, lifespan=open_pool):
        assert_type(calls, list[CapturedCall])
    DurableScheduler("sqlite:///jobs.db", lifespan=Pool)  # wrong

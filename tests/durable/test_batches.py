"""The runs that one turn claims begin together."""

import asyncio
from contextlib import contextmanager

import pytest

from aiodefer import current_run

from .support import ONE_LOOP, at, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]


@contextmanager
def task_factory(factory):
    loop = asyncio.get_running_loop()
    loop.set_task_factory(factory)
    try:
        yield
    finally:
        loop.set_task_factory(None)


def name_of_run(coroutine):
    """The name of the job that a new task's coroutine is to run, if any."""
    attempt = coroutine.cr_frame.f_locals.get("attempt")
    return attempt and attempt.job.name


async def test_each_run_of_a_mixed_batch_keeps_its_place_and_its_own_options(jobs, clock, errors):
    seen = []

    async def note(number: int):
        run = current_run()
        seen.append((number, run.due_at, run.job.due_at, run.job.key))
        await clock.sleep(10)

    @jobs.task("timed", timeout=5)
    async def timed(number: int):
        await note(number)

    plain = jobs.task("plain")(note)
    for number, task in enumerate([plain, timed, plain, plain, timed]):
        await jobs.schedule(at(number - 9), task, number, key=f"k{number}")
    async with jobs:
        await clock.advance(10)

    assert seen == [(n, at(n - 9), at(n - 9), f"k{n}") for n in range(5)]
    assert sorted(job.key for job, error in errors if type(error) is TimeoutError) == ["k1", "k4"]


async def test_a_run_that_gets_no_task_fails_alone(jobs, clock, errors):
    note, runs = recorder(jobs, clock)
    refused, _ = recorder(jobs, clock, "refused")
    for number, task in enumerate([note, refused, note]):
        await jobs.schedule(at(1), task, number)

    def factory(loop, coroutine, **options):
        if name_of_run(coroutine) == "refused":
            raise OSError("no task for this one")
        return asyncio.Task(coroutine, loop=loop, **options)

    async with jobs:
        with task_factory(factory):
            await clock.advance(1)

    assert runs == [(1, 0), (1, 2)]
    assert [(job.name, type(error)) for job, error in errors] == [("refused", OSError)]


async def test_a_timeout_counts_from_the_start_of_its_own_run(jobs, clock, errors):
    blocking, _ = recorder(jobs, clock, "blocking")
    timed, runs = recorder(jobs, clock, "timed", takes=60, timeout=5)
    for task in (blocking, timed):
        await jobs.schedule(at(1), task)

    def factory(loop, coroutine, **options):
        """Blocks the loop as the run's first step does in an eager task, which 3.11 lacks."""
        if name_of_run(coroutine) == "blocking":
            clock.jump(3)
        return asyncio.Task(coroutine, loop=loop, **options)

    async with jobs:
        with task_factory(factory):
            await clock.advance(8.5)
        assert (runs, errors) == ([(4,)], [])
        await clock.advance(0.5)
        assert [(job.name, type(error)) for job, error in errors] == [("timed", TimeoutError)]

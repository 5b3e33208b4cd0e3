"""Whatever a callback raises, its attempt ends."""

import asyncio
import logging
from functools import partial
from tempfile import TemporaryDirectory

import anyio
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aiodefer import Retry, Scheduler, Snooze
from aiodefer.durable import DurableScheduler
from aiodefer.testing import ManualClock


class Odd(BaseException):
    pass


class Timeless(Snooze):
    def __init__(self):
        pass


def nested(error, depth=600):
    for _ in range(depth):
        error = BaseExceptionGroup("deep", [error])
    return error


def wide(error):
    return BaseExceptionGroup("wide", [error, *map(OSError, range(300))])


def cyclic(error):
    outer = BaseExceptionGroup("cyclic", [error])
    error.__cause__ = error.__context__ = outer.__cause__ = outer
    return outer


def chained(error):
    for _ in range(1100):
        cause, error = error, OSError("link")
        error.__cause__ = cause
    return error


def huge():
    return OSError("\0\ud800" * 200_000)


def broken(base, member, raised):
    def fail(self):
        raise raised

    is_method = member in ("__str__", "__repr__", "__bool__")
    kind = type("Broken", (base,), {member: fail if is_method else property(fail)})
    return kind("broken", [OSError()])


KINDS = [OSError, Odd, asyncio.CancelledError, GeneratorExit, StopIteration, Timeless, huge]
BROKEN = st.builds(
    partial,
    st.just(broken),
    st.sampled_from([RuntimeError, Odd, ExceptionGroup]),
    st.sampled_from(["__str__", "__repr__", "__bool__", "__notes__"]),
    st.sampled_from([ValueError, RecursionError, Odd]),
)


async def fail_in_memory(in_task, in_thread, retry):
    async with Scheduler(clock=(clock := ManualClock())) as scheduler:
        jobs = [
            await scheduler.schedule(0, callback, inline=inline, retry=retry)
            for callback, inline in [(in_task, None), (in_thread, False), (in_thread, True)]
        ]
        await clock.advance(5)
        assert [(job.state, job.callback) for job in jobs] == [("failed", None)] * 3


async def fail_in_a_store(in_task, in_thread, retry):
    with TemporaryDirectory() as directory:
        jobs = DurableScheduler(f"sqlite:///{directory}/jobs.db", clock=(clock := ManualClock()))
        for callback in in_task, in_thread:
            await jobs.schedule(0, jobs.task(callback.__name__, retry=retry)(callback))
        async with jobs:
            await clock.advance(5)
            assert [job.state for job in await jobs.jobs()] == ["failed"] * 2
            assert {run.outcome for run in await jobs.history()} == {"failed"}


@pytest.mark.parametrize("scenario", [fail_in_memory, fail_in_a_store])
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    make=st.sampled_from(KINDS) | BROKEN,
    wrappers=st.lists(st.sampled_from([nested, wide, cyclic, chained]), max_size=2),
    retry=st.sampled_from([None, Retry(2), Retry(2, on=OSError), Retry(2, on=format)]),
    backend=st.sampled_from(["asyncio", "trio"]),
)
@example(OSError, [nested, nested], Retry(2, on=OSError), "asyncio")
@example(Timeless, [], None, "asyncio")
@example(partial(broken, RuntimeError, "__str__", Odd), [], Retry(2), "trio")
@example(partial(broken, Odd, "__repr__", Odd), [], None, "asyncio")
@example(partial(broken, RuntimeError, "__notes__", Odd), [], None, "asyncio")
@example(partial(broken, ExceptionGroup, "exceptions", ValueError), [], None, "asyncio")
def test_whatever_a_callback_raises_ends_its_attempt(scenario, make, wrappers, retry, backend):
    def in_thread():
        error = make()
        for wrap in wrappers:
            error = wrap(error)
        raise error

    async def in_task():
        in_thread()

    anyio.run(scenario, in_task, in_thread, retry, backend=backend)


@pytest.mark.anyio
async def test_a_deep_group_is_judged_by_its_leaves(jobs, clock, errors):
    raised = [Snooze(1), OSError(), KeyError()]

    async def fail():
        raise nested(raised.pop(0))

    job = await jobs.schedule(0, fail, retry=Retry(5, on=OSError))
    await clock.advance(60)
    assert (raised, len(errors)) == ([], 1)
    await jobs.expect_state(job, "failed", ExceptionGroup)


@pytest.mark.anyio
async def test_a_failure_that_a_log_filter_chokes_on_is_still_logged(build, clock, log, caplog):
    def choke(record):
        if record.exc_info:
            raise RecursionError
        return True

    logging.getLogger("aiodefer").addFilter(choke)
    try:
        async with build(on_error=None) as jobs:
            job = await jobs.schedule(0, log.fail, "boom")
            await clock.advance(0)
    finally:
        logging.getLogger("aiodefer").removeFilter(choke)
    [record] = caplog.records
    assert record.job_id == job.id
    assert "OSError('boom'); logging it in full raised RecursionError" in record.getMessage()

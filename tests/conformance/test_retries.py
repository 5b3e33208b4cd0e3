"""Retries and timeouts."""

import asyncio
import threading

import anyio
import pytest

from aiodefer import Retry, current_run

from ..durable.support import at
from ..scheduler.support import messages

pytestmark = pytest.mark.anyio


async def test_waits_grow_to_the_cap_and_only_the_last_error_is_reported(jobs, clock, log, errors):
    retry = Retry(5, backoff=1, factor=3, max_backoff=10, randomize=False)
    job = await jobs.schedule(0, log.fail, key="k", retry=retry)
    await clock.advance(22)
    waiting = await jobs.get("k")
    assert (waiting.state, waiting.due_at, errors) == ("pending", at(23), [])
    await clock.advance(100)
    assert (log.times, len(errors), await jobs.get("k")) == ([0, 1, 4, 13, 23], 1, None)
    await jobs.expect_state(job, "failed", OSError)
    await jobs.expect_counts(runs=5, failed_runs=5, retries=4, failed=1)


@pytest.mark.parametrize(
    ("retry", "times"),
    [
        (Retry(6, factor=1e200, max_backoff=2, randomize=False), [0, 1, 3, 5, 7, 9]),
        (Retry(3, backoff=3600, randomize=False), [0, 3600, 10_800]),
    ],
    ids=["no overflow", "an hour"],
)
async def test_backoff(jobs, clock, log, retry, times):
    await jobs.schedule(0, log.fail, retry=retry)
    await clock.advance(times[-1] + 60)
    assert log.times == times


async def test_random_waits_come_from_the_upper_half(jobs, clock, log):
    for _ in range(30):
        await jobs.schedule(0, log.fail, retry=Retry(2, backoff=8))
    await clock.advance(0)
    due = {job.due_at for job in await jobs.live()}
    assert len(due) > 1
    assert at(4) <= min(due) <= max(due) <= at(8)


async def test_a_later_attempt_can_succeed_in_a_thread_that_knows_its_run(jobs, clock, errors):
    seen = []

    def flaky():
        run = current_run()
        seen.append((run.job.name, run.job.key, run.attempt, run.due_at))
        assert threading.current_thread() is not threading.main_thread()
        if run.attempt == 1:
            raise OSError
        return "second time"

    retry = Retry(3, backoff=5, randomize=False)
    job = await jobs.schedule(10, flaky, key="k", name="flaky", retry=retry)
    await clock.advance(60)
    assert (seen, errors) == ([("flaky", "k", 1, at(10)), ("flaky", "k", 2, at(15))], [])
    await jobs.expect_state(job, "succeeded")
    if not jobs.is_stored:
        assert await job.result() == "second time"


@pytest.mark.parametrize(
    ("on", "attempts"),
    [
        (OSError, 3),
        ((KeyError, OSError), 3),
        (KeyError, 1),
        (lambda e: e.args == ("x",), 3),
        (lambda e: False, 1),
    ],
)
async def test_on_chooses_what_is_retried(jobs, clock, log, errors, on, attempts):
    job = await jobs.schedule(0, log.fail, "x", retry=Retry(3, on=on))
    await clock.advance(60)
    assert (len(log.entries), len(errors)) == (attempts, 1)
    await jobs.expect_state(job, "failed", OSError)


@pytest.mark.parametrize(("kinds", "attempts"), [([OSError] * 2, 3), ([OSError, KeyError], 1)])
async def test_a_task_group_is_retried_if_each_of_its_errors_is(jobs, clock, log, kinds, attempts):

    async def throw(kind):
        raise kind

    async def fan_out():
        await log.note()
        async with anyio.create_task_group() as group:
            for kind in kinds:
                group.start_soon(throw, kind)

    await jobs.schedule(0, fan_out, retry=Retry(3, on=OSError))
    await clock.advance(60)
    assert len(log.entries) == attempts


@pytest.mark.parametrize("kind", [AttributeError, asyncio.CancelledError])
async def test_a_predicate_that_raises_fails_the_job_alone(jobs, clock, log, errors, caplog, kind):

    def predicate(error):
        raise kind

    job = await jobs.schedule(0, log.fail, "harmed", retry=Retry(3, on=predicate))
    await jobs.schedule(1, log.note, "unharmed")
    await clock.advance(60)
    assert (log.values, [type(error) for error in errors]) == (["harmed", "unharmed"], [OSError])
    assert "predicate" in messages(caplog, "ERROR")[0]
    await jobs.expect_state(job, "failed", OSError)


async def test_a_waiting_retry_holds_no_slot(build, clock, log):
    async with build(max_concurrency=1) as jobs:
        await jobs.schedule(0, log.fail, "a", retry=Retry(2, backoff=10, randomize=False))
        await jobs.schedule(1, log.note, "b")
        await clock.advance(10)
        assert log.entries == [(0, "a"), (1, "b"), (10, "a")]


@pytest.mark.parametrize("backoff", [0, 1])
async def test_each_attempt_has_its_own_timeout(jobs, clock, log, errors, backoff):
    retry = Retry(2, backoff=backoff, randomize=False)
    job = await jobs.schedule(0, log.work, 60, timeout=5, retry=retry)
    await clock.advance(60)
    assert log.times == [0, 5, 5 + backoff, 10 + backoff]
    assert [(type(error), "5 s" in str(error)) for error in errors] == [(TimeoutError, True)]
    await jobs.expect_state(job, "failed", TimeoutError)


async def test_a_timeout_counts_from_the_start_and_follows_cleanup(jobs, clock, log, errors):
    async def slow():
        try:
            await clock.sleep(60)
        finally:
            with anyio.CancelScope(shield=True):
                await clock.sleep(2)
            log.note_sync("cleaned up")

    job = await jobs.schedule(5, slow, timeout=10)
    quick = await jobs.schedule(5, log.work, 9.99, timeout=10)
    await clock.advance(16)
    await jobs.expect_state(job, "running")
    await jobs.expect_state(quick, "succeeded")
    await clock.advance(1)
    assert log.entries[-1] == (17, "cleaned up")
    assert [type(error) for error in errors] == [TimeoutError]
    await jobs.expect_state(job, "failed", TimeoutError)

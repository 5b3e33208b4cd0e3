"""How a failure is contained, and who hears of it."""

import asyncio
import logging
import sys

import pytest

from aiodefer import Every, Retry

pytestmark = pytest.mark.anyio


def throw(error):
    raise error


async def throw_on_loop(error):
    raise error


class Odd(BaseException):
    pass


def records(caplog, level):
    return [record for record in caplog.records if record.levelno == level]


def subject_of(record):
    return record.job_name, record.job_key, record.job_id, record.job_attempt


@pytest.mark.parametrize("kind", [asyncio.CancelledError, Odd])
async def test_a_strange_error_fails_its_job_alone(jobs, clock, log, errors, kind):
    async def on_loop():
        raise kind

    def in_thread():
        raise kind

    def leave():
        sys.exit(3)

    await jobs.schedule(0, log.work, 5)
    strange = [await jobs.schedule(n, f) for n, f in enumerate([on_loop, in_thread, leave], 1)]
    await clock.advance(5)
    assert log.values == ["work began", "work ended"]
    assert [type(error.__cause__) for error in errors] == [kind, kind, SystemExit]
    for job in strange:
        await jobs.expect_state(job, "failed", RuntimeError)


async def test_a_failure_is_logged_with_its_job_and_traceback_by_default(build, clock, log, caplog):
    async with build(on_error=None) as jobs:
        await jobs.schedule(0, log.note)  # So that no id is 1 by chance.
        job = await jobs.schedule(0, log.fail, "boom", name="mailer", key="k", retry=Retry(2))
        await clock.advance(5)
    [record] = records(caplog, logging.ERROR)
    assert "raise OSError(value)" in caplog.text
    assert f"job 'mailer' (key 'k', id {job.id}, attempt 2) failed" in record.getMessage()
    assert subject_of(record) == ("mailer", "k", job.id, 2)


async def test_an_expiry_is_logged_with_its_job(jobs, clock, log, caplog):
    job = await jobs.schedule(1, log.note, name="stale", key="k", max_lateness=1)
    clock.jump(5)
    await clock.advance(0)
    [record] = records(caplog, logging.WARNING)
    assert subject_of(record)[:3] == ("stale", "k", job.id)


@pytest.mark.parametrize("fail", [throw, throw_on_loop])
@pytest.mark.parametrize("kind", [KeyError, asyncio.CancelledError])
async def test_a_broken_handler_loses_neither_error(build, clock, log, caplog, fail, kind):
    async with build(on_error=lambda job, error: fail(kind("handler"))) as jobs:
        await jobs.schedule(0, log.fail, "boom")
        await jobs.schedule(1, log.note, "unharmed")
        await clock.advance(1)
    assert log.values == ["boom", "unharmed"]
    own, handlers = [record.exc_info[1] for record in caplog.records]
    assert (type(own), type(handlers.__cause__ or handlers)) == (OSError, kind)


async def test_an_async_handler_holds_no_slot_and_sees_the_job(build, clock, log):
    async def on_error(job, error):
        await clock.sleep(10)
        log.note_sync((job.name, job.key, job.state, job.args, error.args))

    async with build(on_error=on_error, max_concurrency=1) as jobs:
        await jobs.schedule(0, log.fail, "boom", name="mailer", key="k")
        await jobs.schedule(1, log.note, "next")
        await clock.advance(10)
    assert log.entries[1:] == [(1, "next"), (10, ("mailer", "k", "failed", ("boom",), ("boom",)))]


@pytest.mark.parametrize("when", [1, Every(1, times=1)], ids=["once", "series"])
async def test_the_key_is_free_when_the_last_failure_is_reported(build, clock, log, when):
    async def on_error(job, error):
        await jobs.schedule(1, log.note, "successor", key=job.key)

    async with build(on_error=on_error) as jobs:
        await jobs.schedule(when, log.fail, key="k")
        await clock.advance(2)
    assert log.entries[-1] == (2, "successor")


async def test_the_handler_sees_the_arguments_of_a_series_cancelled_in_mid_run(build, clock, log):
    async with build(on_error=lambda job, error: log.note_sync(job.args)) as jobs:
        await jobs.schedule(Every(10), log.fail, "boom", 5, key="k", retry=Retry(3))
        await clock.advance(12)
        assert await jobs.cancel("k") is True
        await clock.advance(60)
    assert log.entries == [(10, "boom"), (15, ("boom", 5))]

"""When one-shot jobs run, and when it is too late."""

from datetime import timedelta, timezone

import pytest

from aiodefer import Every, Retry

from ..durable.support import at
from ..scheduler.support import messages

pytestmark = [pytest.mark.anyio, pytest.mark.rules_only]


async def test_a_datetime_runs_at_that_instant_in_any_zone(jobs, clock, log):
    instant = at(60).astimezone(timezone(timedelta(hours=3)))
    job = await jobs.schedule(instant, log.note, max_lateness=0)
    assert (job.due_at, job.due_at.utcoffset()) == (instant, timedelta())
    if not jobs.is_stored:
        assert job.remaining == 60
    await clock.advance(120)
    assert log.times == [60]


async def test_a_past_datetime_runs_at_once_and_that_late(jobs, clock, log):
    await jobs.schedule(at(-60), log.note, "late")
    too_late = await jobs.schedule(at(-60), log.note, "too late", max_lateness=30)
    await clock.advance(0)
    assert log.entries == [(0, "late")]
    await jobs.expect_state(too_late, "expired")
    await jobs.expect_counts(expired=1, lateness_max=60)


async def test_a_stall_makes_a_job_late_not_lost(jobs, clock, log):
    await jobs.schedule(1, log.note)
    clock.jump(3)
    await clock.advance(0)
    assert log.times == [3]
    await jobs.expect_counts(succeeded=1, lateness_max=2)


async def test_a_job_past_max_lateness_is_dropped_counted_and_logged(build, clock, log, caplog):
    jobs = build()
    dropped = await jobs.schedule(10, log.note, "dropped", max_lateness=49, name="stale")
    await jobs.schedule(10, log.note, "just in time", max_lateness=50)
    clock.jump(60)
    async with jobs:
        await clock.advance(0)
        assert log.entries == [(60, "just in time")]
        await jobs.expect_state(dropped, "expired")
        await jobs.expect_counts(expired=1, succeeded=1, pending=0, running=0, failed=0)
    [warning] = messages(caplog, "WARNING")
    assert "'stale'" in warning
    assert "50.000 s late" in warning


async def test_waiting_for_a_slot_counts_as_lateness(build, clock, log):
    async with build(max_concurrency=1) as jobs:
        await jobs.schedule(0, clock.sleep, 10)
        job = await jobs.schedule(1, log.note, max_lateness=5)
        await clock.advance(10)
        assert log.entries == []
        await jobs.expect_state(job, "expired")


async def test_waiting_for_a_key_counts_as_lateness(jobs, clock, log):
    await jobs.schedule(0, clock.sleep, 10, key="k")
    await clock.advance(0)
    job = await jobs.schedule(1, log.note, key="k", max_lateness=5)
    await clock.advance(10)
    assert log.entries == []
    await jobs.expect_state(job, "expired")


@pytest.mark.parametrize("when", [0, Every(100, first=0)], ids=["once", "series"])
async def test_a_retry_past_max_lateness_leaves_its_error_in_the_log(
    jobs, clock, log, caplog, when
):
    await jobs.schedule(when, log.fail, "boom", retry=Retry(3), max_lateness=1)
    await clock.advance(0)
    clock.jump(10)
    await clock.advance(0)
    assert log.times == [0]
    assert "OSError: boom" in caplog.text

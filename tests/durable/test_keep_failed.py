"""`keep_failed`, and the writes that progress costs."""

import logging

import pytest

from aiodefer import JobProgress, current_run

from .support import ONE_LOOP

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]


def fail(number: int):
    raise OSError


@pytest.mark.parametrize("history", [None, 60])
async def test_jobs_that_have_long_been_failed_are_deleted(deploy, clock, caplog, history):
    caplog.set_level(logging.INFO, "aiodefer")
    jobs = deploy(keep_failed=1000, history=history)
    jobs.task("fail")(fail)
    await jobs.schedule_many(0, fail, zip(range(260)), key=str)
    await jobs.schedule(9000, fail, 0)
    async with jobs:
        await clock.advance(900)
        [retried] = await jobs.jobs("failed", 1)
        await jobs.retry(retried.id)
        await clock.advance(99)
        assert await jobs.count("failed") == 260
        await clock.advance(110)
        assert [job.id for job in await jobs.jobs("failed")] == [retried.id]
        assert "Deleted 259 stored job(s)" in caplog.text
        await clock.advance(1000)
        assert (await jobs.count("failed"), await jobs.count()) == (0, 1)


async def test_by_default_they_are_kept(jobs, clock):
    await jobs.schedule(0, jobs.task("fail")(fail), 1)
    async with jobs:
        await clock.advance(0)
        clock.jump(900 * 86_400)
        await clock.advance(0)
        assert await jobs.count("failed") == 1


@pytest.mark.parametrize("failed_at", ["NULL", "due_at - 1"])
async def test_a_job_that_an_older_release_failed_counts_from_when_it_is_seen(
    deploy, db, clock, failed_at
):
    jobs = deploy(keep_failed=1000)
    await jobs.schedule(0, jobs.task("fail")(fail), 1)
    db.execute(
        f"UPDATE aiodefer_jobs SET state = 'failed', visible_at = NULL, failed_at = {failed_at}"
    )
    clock.jump(5000)
    async with jobs:
        await clock.advance(0)
        await clock.advance(999)
        assert await jobs.count() == 1
        await clock.advance(110)
        assert await jobs.count() == 0


async def test_progress_is_written_once_in_each_poll_interval(deploy, clock):
    jobs, seen = deploy(poll_interval=10), []

    @jobs.task("count")
    async def count():
        for second in range(100):
            current_run().report(second)
            await clock.sleep(1)

    job = await jobs.schedule(0, count)
    async with jobs:
        await clock.advance(0.5)
        for _ in range(25):
            seen.append((await jobs.find(job.id)).progress.done)
            await clock.advance(1)
        await jobs.stop("cancel")
    assert len(set(seen)) == 3
    assert all(second - done <= 10 for second, done in enumerate(seen))


async def test_a_worker_that_has_lost_the_lease_writes_no_progress(jobs, db, clock):
    @jobs.task("count")
    async def count():
        for second in range(100):
            current_run().report(second)
            await clock.sleep(2)

    job = await jobs.schedule(0, count)
    async with jobs:
        await clock.advance(1)
        db.execute("UPDATE aiodefer_jobs SET token = token + 1")
        await clock.advance(15)
        assert (await jobs.find(job.id)).progress == JobProgress(0)
        db.execute("UPDATE aiodefer_jobs SET progress = '[-1'")
        assert (await jobs.find(job.id)).progress is None

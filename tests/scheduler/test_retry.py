import pytest

from aiodefer import JobCancelledError, Retry

pytestmark = pytest.mark.anyio


async def test_cancelling_a_running_job_ends_its_retries(scheduler, clock, log, errors):
    job = await scheduler.schedule(0, log.fail, "x", 5, retry=Retry(3))
    await clock.advance(1)
    assert job.cancel() is False
    await clock.advance(60)
    assert (log.times, job.state, len(errors)) == ([0], "failed", 1)


async def test_cancelling_a_waiting_retry_keeps_the_error_as_the_cause(scheduler, clock, log):
    job = await scheduler.schedule(0, log.fail, retry=Retry(3))
    await clock.advance(0)
    assert job.cancel() is True
    with pytest.raises(JobCancelledError) as raised:
        await job.result()
    assert isinstance(raised.value.__cause__, OSError)

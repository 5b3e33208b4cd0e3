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


@pytest.mark.parametrize("error", [None, OSError()], ids=["timeout", "error"])
async def test_an_interrupt_that_overtakes_a_failure_logs_only_what_was_raised(
    scheduler, clock, caplog, error
):
    async def work():
        if error is not None:
            raise error
        await clock.sleep(9)

    # The predicate runs where another thread's `cancel` can land: after the run, before its end.
    retry = Retry(on=lambda _: job.cancel(interrupt=True))
    job = await scheduler.schedule(0, work, timeout=1, retry=retry)
    await clock.advance(60)
    assert job.state == "cancelled"
    assert [record.exc_info[1] for record in caplog.records] == ([error] if error else [])

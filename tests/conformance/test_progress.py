"""`current_run().report`, and a job's `progress`."""

from fractions import Fraction
from functools import partial

import pytest

from aiodefer import Every, JobProgress, Retry, Snooze, current_run

pytestmark = pytest.mark.anyio


async def test_the_latest_report_wins_and_lasts_until_the_next(jobs, clock):
    async def export():
        for done in range(3):
            current_run().report(done, 10, "rows")
        await clock.sleep(100)
        current_run().report(Fraction(1, 2), message="x" * 300)
        await clock.sleep(100)

    await jobs.schedule(5, export, key="export")
    await jobs.schedule(5, clock.sleep, 900, key="other")
    assert (await jobs.get("export")).progress is None
    await clock.advance(99)
    assert (await jobs.get("export")).progress == JobProgress(2, 10, "rows")
    await clock.advance(7)
    assert (await jobs.get("export")).progress == JobProgress(0.5, None, "x" * 200)
    assert (await jobs.get("other")).progress is None


@pytest.mark.parametrize("ending", [OSError, partial(Snooze, 60)])
async def test_a_threads_report_outlasts_its_attempt(jobs, clock, ending):
    seen = []

    def export():
        seen.append(current_run().job.progress)
        for done in (1, 2):
            current_run().report(done, message="nul \0 and \ud800")
        raise ending()

    await jobs.schedule(0, export, key="export", retry=Retry(3, backoff=60, randomize=False))
    await clock.advance(0)
    expected = JobProgress(2, None, "nul \0 and \ud800")
    assert (await jobs.get("export")).progress == expected
    await clock.advance(60)
    assert seen == [None, expected]


async def test_a_series_starts_each_slot_with_none(jobs, clock):
    seen = []

    async def sweep():
        run = current_run()
        seen.append(run.job.progress and run.job.progress.done)
        await clock.sleep(2)
        run.report(len(seen))
        if run.attempt == 1:
            raise OSError

    retry = Retry(2, backoff=5, randomize=False)
    await jobs.schedule(Every(60), sweep, key="sweep", retry=retry)
    await clock.advance(119)
    assert (await jobs.get("sweep")).progress == JobProgress(2)
    await clock.advance(2)
    assert (await jobs.get("sweep")).progress is None
    await clock.advance(10)
    assert seen == [None, 1, None, 3]


async def test_a_bad_report_is_refused_and_changes_nothing(jobs, clock, errors):
    async def export():
        report = current_run().report
        report(1, 2)
        for bad in (float("nan"), float("inf"), -1, 10**400):
            with pytest.raises(ValueError, match="done must be finite and not negative"):
                report(bad)
            with pytest.raises(ValueError, match="total must be finite and not negative"):
                report(1, bad)
        for arguments in (("1",), (True,), (None,), (1, "2"), (1, 2, 3)):
            with pytest.raises(TypeError, match="must be a"):
                report(*arguments)
        await clock.sleep(10)

    await jobs.schedule(0, export, key="export")
    await clock.advance(5)
    assert (await jobs.get("export")).progress == JobProgress(1, 2)
    assert errors == []

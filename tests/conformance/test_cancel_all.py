"""`cancel_all`, which cancels by tag."""

import inspect

import pytest

from aiodefer import Every, Retry

pytestmark = pytest.mark.anyio


async def cancel_all(jobs, *args, **options):
    answer = jobs.scheduler.cancel_all(*args, **options)
    return await answer if inspect.isawaitable(answer) else answer


@pytest.mark.parametrize("interrupt", [False, True])
async def test_each_job_with_the_tag_gets_what_cancel_would_do(jobs, clock, interrupt):
    ends = []

    async def work(label):
        await clock.sleep(10)
        ends.append(label)
        raise OSError

    retry = Retry(5, backoff=1)
    await jobs.schedule(0, work, "running", tag="ann", retry=retry)
    await jobs.schedule(Every(60, first=0), work, "series", key="s", tag="ann", retry=retry)
    await jobs.schedule(50, work, "pending", key="shared", tag="ann")
    await jobs.schedule(50, work, "bob's", key="shared", on_conflict="queue", tag="bob")
    await clock.advance(1)

    assert await cancel_all(jobs, "ann", interrupt=interrupt) == 2 + interrupt
    assert await cancel_all(jobs, "nobody") == 0
    await clock.advance(200)
    assert sorted(ends) == (["bob's"] if interrupt else ["bob's", "running", "series"])
    assert await jobs.live() == []


async def test_no_tag_is_refused(jobs):
    await jobs.schedule(50, print)
    with pytest.raises(TypeError, match="None"):
        await cancel_all(jobs, None)
    assert len(await jobs.live()) == 1

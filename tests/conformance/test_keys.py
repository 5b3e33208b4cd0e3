"""Conflicts, cancelling, and the rule that runs of one key never overlap."""

import pytest

from aiodefer import Every, KeyConflictError, Retry

from ..durable.support import at

pytestmark = [pytest.mark.anyio, pytest.mark.rules_only]

STEADY = Retry(3, backoff=10, factor=1, randomize=False)


async def test_a_pending_key_conflicts_until_its_job_ends(jobs, clock, log):
    job = await jobs.schedule(1, log.note, "first", key="k")
    with pytest.raises(KeyConflictError, match=r"'k'.*on_conflict"):
        await jobs.schedule(1, log.note, "refused", key="k")
    assert await jobs.get("k") == job
    await clock.advance(1)
    assert (await jobs.get("k"), await jobs.cancel("k")) == (None, False)
    assert (await jobs.schedule(0, log.note, "second", key="k")).id != job.id
    await clock.advance(0)
    assert log.entries == [(1, "first"), (1, "second")]


async def test_replace_cancels_the_pending_job(jobs, clock, log):
    old = await jobs.schedule(1, log.note, "old", key="k")
    new = await jobs.schedule(2, log.note, "new", key="k", on_conflict="replace")
    assert await jobs.live() == [new] == [await jobs.get("k")]
    await clock.advance(5)
    assert log.entries == [(2, "new")]
    await jobs.expect_state(old, "cancelled")


async def test_keep_is_a_throttle(jobs, clock, log):
    answers = []
    for index in range(6):
        answers.append(await jobs.schedule(2.5, log.note, index, key="k", on_conflict="keep"))
        await clock.advance(1)
    assert log.entries == [(2.5, 0), (5.5, 3)]
    assert answers == [answers[0]] * 3 + [answers[3]] * 3


@pytest.mark.parametrize("on_conflict", ["error", "replace", "keep"])
async def test_a_new_job_waits_for_a_running_one(jobs, clock, log, on_conflict):
    await jobs.schedule(0, log.work, 10, key="k")
    await clock.advance(1)
    new = await jobs.schedule(0, log.note, "new", key="k", on_conflict=on_conflict)
    await jobs.schedule(1, log.note, "unrelated")
    assert await jobs.get("k") == new
    await clock.advance(20)
    assert log.entries[1:] == [(2, "unrelated"), (10, "work ended"), (10, "new")]


@pytest.mark.parametrize(
    ("on_conflict", "expected"),
    [
        ("error", [(0, "old"), (12, "old"), (24, "old"), (26, "new")]),
        ("replace", [(0, "old"), (2, "new")]),
    ],
    ids=["added", "replaced"],
)
async def test_only_replace_ends_the_running_jobs_retries(jobs, clock, log, on_conflict, expected):
    old = await jobs.schedule(0, log.fail, "old", 2, key="k", retry=STEADY)
    await clock.advance(1)
    await jobs.schedule(0, log.note, "new", key="k", on_conflict=on_conflict)
    await clock.advance(60)
    assert log.entries == expected
    await jobs.expect_state(old, "failed", OSError)


async def test_a_job_that_waits_for_its_key_holds_no_slot(build, clock, log):
    async with build(max_concurrency=2) as jobs:
        await jobs.schedule(0, clock.sleep, 10, key="k")
        await clock.advance(0)
        await jobs.schedule(0, log.note, "waiter", key="k")
        await jobs.schedule(1, log.note, "other")
        await clock.advance(10)
        assert log.entries == [(1, "other"), (10, "waiter")]


async def test_a_run_can_schedule_its_own_follow_up(jobs, clock, log):
    async def count_down(left: int):
        await log.note(left)
        if left:
            await jobs.schedule(60, count_down, left - 1, key="k")

    await jobs.schedule(60, count_down, 2, key="k")
    await clock.advance(900)
    assert log.entries == [(60, 2), (120, 1), (180, 0)]


async def test_a_running_series_conflicts_and_its_replacement_waits(jobs, clock, log):
    await jobs.schedule(Every(10), log.work, 5, key="k")
    await clock.advance(11)
    with pytest.raises(KeyConflictError):
        await jobs.schedule(0, log.note, key="k")
    await jobs.schedule(Every(100, first=0), log.note, "new", key="k", on_conflict="replace")
    await clock.advance(50)
    assert log.entries[1:] == [(15, "work ended"), (15, "new")]


async def test_cancelling_a_pending_job_wins_once(jobs, clock, log):
    assert await jobs.cancel("k") is False
    job = await jobs.schedule(at(5), log.note, key="k")
    assert [await jobs.cancel("k"), await jobs.cancel("k")] == [True, False]
    await clock.advance(60)
    assert log.entries == []
    await jobs.expect_state(job, "cancelled")


async def test_cancel_reaches_every_job_but_a_run_goes_on_without_retries(jobs, clock, log, errors):
    running = await jobs.schedule(0, log.fail, "running", 10, key="k", retry=STEADY)
    await clock.advance(1)
    waiting = await jobs.schedule(0, log.note, "waiting", key="k")
    assert await jobs.cancel("k") is False
    assert (await jobs.get("k")).state == "running"
    await jobs.expect_state(waiting, "cancelled")
    await clock.advance(900)
    assert (log.entries, len(errors)) == ([(0, "running")], 1)
    await jobs.expect_state(running, "failed", OSError)


async def test_cancelling_a_waiting_retry_frees_the_key(jobs, clock, log, errors):
    job = await jobs.schedule(0, log.fail, "old", key="k", retry=STEADY)
    await clock.advance(1)
    with pytest.raises(KeyConflictError):
        await jobs.schedule(0, log.note, "refused", key="k")
    assert await jobs.cancel("k") is True
    await jobs.schedule(0, log.note, "new", key="k")
    await clock.advance(60)
    assert (log.entries, errors) == ([(0, "old"), (1, "new")], [])
    await jobs.expect_state(job, "cancelled")


async def test_cancel_ends_a_running_series(jobs, clock, log):
    job = await jobs.schedule(Every(10), log.work, 5, key="k")
    await clock.advance(12)
    assert await jobs.cancel("k") is True
    assert await jobs.get("k") is None
    await clock.advance(60)
    assert log.entries == [(10, "work began"), (15, "work ended")]
    await jobs.expect_state(job, "cancelled")

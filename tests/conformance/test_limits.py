"""Who may start: limits, priorities and snoozes."""

import anyio
import pytest

from aiodefer import Debounce, Every, Limit, Retry, Snooze, current_run

from ..durable.support import at

pytestmark = pytest.mark.anyio

ONE = Limit("one", concurrency=1)


def starts(log):
    return [(time, value.split()[0]) for time, value in log.entries if value.endswith("began")]


def is_about(times, expected, per):
    """A rate may keep a job a fiftieth of its window too long, each time that it binds."""
    pairs = zip(times, expected, strict=True)
    return all(due <= time <= due * 1.02 + per / 50 for time, due in pairs)


async def test_concurrency_bounds_a_group_and_no_other(jobs, clock, log):
    limit = Limit("crawl", concurrency=2, by=lambda seconds, name: name[0])
    for name in "a1", "a2", "a3", "a4", "a5", "b1":
        await jobs.schedule(0, log.work, 10, name, limit=limit)
    await jobs.schedule(1, log.note, "free began")
    await clock.advance(5)
    await jobs.expect_counts(pending=3, running=3)
    await clock.advance(30)
    assert sorted(starts(log)) == [
        *[(0, "a1"), (0, "a2"), (0, "b1"), (1, "free")],
        *[(10, "a3"), (10, "a4"), (20, "a5")],
    ]


async def test_limits_of_one_name_share_a_budget_and_each_job_has_its_own_numbers(jobs, clock, log):
    async def wider(seconds, name):
        await log.work(seconds, name)

    await jobs.schedule(0, log.work, 10, "first", limit=ONE)
    await jobs.schedule(1, wider, 20, "wider", limit=Limit("one", concurrency=2))
    await jobs.schedule(2, log.work, 1, "narrow", limit=ONE)
    await clock.advance(30)
    assert starts(log) == [(0, "first"), (1, "wider"), (21, "narrow")]


async def test_a_rate_holds_in_any_window(jobs, clock, log):
    limit = Limit("api", rate=2, per=10)
    for delay in 0, 9, 9, 9, 9, 9:
        await jobs.schedule(delay, log.note, limit=limit)
    await clock.advance(40)
    assert is_about(log.times, [0, 9, 10, 19, 20, 29], per=10)
    assert all(b - a >= 10 for a, b in zip(log.times, log.times[2:], strict=False))


async def test_retries_count_toward_a_rate(jobs, clock, log):
    await jobs.schedule(0, log.fail, limit=Limit("api", rate=1, per=10), retry=Retry(3, backoff=0))
    await clock.advance(30)
    assert is_about(log.times, [0, 10, 20], per=10)


async def test_waiting_for_a_limit_uses_no_slot_and_no_timeout(build, clock, log, errors):
    async with build(max_concurrency=2) as jobs:
        for name in "abc":
            await jobs.schedule(0, log.work, 8, name, limit=ONE, timeout=10)
        await jobs.schedule(1, log.note, "free began")
        await clock.advance(30)
    assert (starts(log), errors) == ([(0, "a"), (1, "free"), (8, "b"), (16, "c")], [])


async def test_max_lateness_counts_the_wait(jobs, clock, log):
    await jobs.schedule(0, log.work, 10, "slow", limit=ONE)
    late = await jobs.schedule(1, log.work, 1, "late", limit=ONE, max_lateness=5)
    await jobs.schedule(2, log.work, 1, "patient", limit=ONE)
    await clock.advance(20)
    assert starts(log) == [(0, "slow"), (10, "patient")]
    await jobs.expect_state(late, "expired")


async def test_cancelling_the_next_in_a_group_lets_the_one_behind_it_go(jobs, clock, log):
    limit = Limit("api", rate=1, per=10)
    for name in "abc":
        await jobs.schedule(0, log.note, name, limit=limit, key=name)
    await clock.advance(1)
    assert await jobs.cancel("b")
    await clock.advance(20)
    assert log.values == ["a", "c"]
    assert is_about(log.times, [0, 10], per=10)


async def test_a_series_keeps_one_run_waiting_for_its_limit(jobs, clock, log):
    await jobs.schedule(0, log.work, 35, "hog", limit=ONE)
    await jobs.schedule(Every(10), log.note, "tick began", limit=ONE, key="s")
    await clock.advance(45)
    assert starts(log) == [(0, "hog"), (35, "tick"), (40, "tick")]


async def test_a_debounced_job_follows_its_last_call_to_another_group(jobs, clock, log):
    limit = Limit("crawl", concurrency=1, by=lambda seconds, name: name[0])
    await jobs.schedule(0, log.work, 60, "a1", limit=limit)
    await jobs.schedule(Debounce(1), log.work, 1, "a2", limit=limit, key="k")
    await clock.advance(5)
    await jobs.schedule(Debounce(1), log.work, 1, "b1", limit=limit, key="k")
    await clock.advance(60)
    assert starts(log) == [(0, "a1"), (6, "b1")]


@pytest.mark.parametrize("limit", [None, ONE])
async def test_priority_orders_what_waits_and_makes_nothing_early(build, clock, log, limit):
    async with build(max_concurrency=100 if limit else 1) as jobs:
        plans = [(0, 0, "hog"), (1, -5, "low"), (3, 0, "late"), (2, 0, "soon"), (4, 2, "high")]
        for delay, priority, name in [*plans, (4, 2, "twin"), (99, 5, "future")]:
            await jobs.schedule(delay, log.work, 10, name, limit=limit, priority=priority)
        await clock.advance(120)
    names = ["hog", "high", "twin", "soon", "late", "low", "future"]
    assert starts(log) == list(zip([0, 10, 20, 30, 40, 50, 99], names, strict=True))


async def test_of_jobs_that_fall_due_together_the_higher_gets_the_slot(build, clock, log):
    async with build(max_concurrency=1) as jobs:
        for priority in -1, 0, 1:
            await jobs.schedule(1, log.note, priority, priority=priority)
        await clock.advance(1)
    assert log.values == [1, 0, -1]


@pytest.mark.parametrize("is_wall", [False, True])
async def test_a_snooze_is_no_failure_and_keeps_its_key(jobs, clock, log, errors, is_wall):
    async def poll():
        log.note_sync(current_run().attempt)
        if len(log.entries) in (1, 3):
            raise Snooze(at(clock.monotonic() + 30) if is_wall else 30)
        if len(log.entries) == 2:
            raise OSError

    job = await jobs.schedule(0, poll, key="k", retry=Retry(2, randomize=False))
    await jobs.schedule(0, log.note, "behind", key="k", on_conflict="queue")
    await clock.advance(10)
    await jobs.expect_state(job, "pending")
    await clock.advance(60)
    assert log.entries == [(0, 1), (30, 1), (31, 2), (61, 2), (61, "behind")]
    assert errors == []
    await jobs.expect_counts(retries=1, failed_runs=1, succeeded=2)


@pytest.mark.parametrize("where", ["thread", "task group"])
async def test_a_snooze_works_from_anywhere(jobs, clock, log, errors, where):
    def in_thread():
        log.note_sync()
        if len(log.entries) == 1:
            raise Snooze(5)

    async def in_child():
        in_thread()

    async def in_group():
        async with anyio.create_task_group() as group:
            group.start_soon(in_child)

    await jobs.schedule(0, in_thread if where == "thread" else in_group)
    await clock.advance(10)
    assert (log.times, errors) == ([0, 5], [])


async def test_hold_limit_keeps_the_whole_group_back(jobs, clock, log):
    async def fetch(name):
        log.note_sync(name)
        if len(log.entries) == 1:
            raise Snooze(30, hold_limit=True)

    limit = Limit("crawl", concurrency=5, by=lambda name: name[0])
    for delay, name in enumerate(["a1", "a2", "b1"]):
        await jobs.schedule(delay, fetch, name, limit=limit)
    await clock.advance(40)
    assert sorted(log.entries) == [(0, "a1"), (2, "b1"), (30, "a1"), (30, "a2")]


@pytest.mark.parametrize("how", ["cancel", "replace"])
async def test_a_job_withdrawn_in_mid_run_does_not_snooze(jobs, clock, log, errors, how):
    async def poll():
        await log.work(5, "old")
        raise Snooze(1)

    job = await jobs.schedule(0, poll, key="k")
    await clock.advance(1)
    if how == "cancel":
        assert not await jobs.cancel("k")
    else:
        await jobs.schedule(0, log.note, "new began", key="k", on_conflict="replace")
    await clock.advance(30)
    assert (starts(log), errors) == ([(0, "old"), (5, "new")][: 1 + (how == "replace")], [])
    await jobs.expect_state(job, "cancelled")


async def test_a_snooze_in_a_series_is_one_run(jobs, clock, log):
    async def poll():
        log.note_sync(current_run().slot_at)
        if len(log.entries) == 1:
            raise Snooze(3)

    await jobs.schedule(Every(10, times=2), poll, key="s")
    await clock.advance(50)
    assert log.entries == [(10, at(10)), (13, at(10)), (20, at(20))]


async def test_a_negative_snooze_fails_its_job(jobs, clock, errors):
    async def poll():
        raise Snooze(-1)

    await jobs.schedule(0, poll)
    await clock.advance(1)
    [error] = errors
    assert isinstance(error, ValueError)
    assert "Snooze cannot be negative" in str(error)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"priority": 6}, ValueError, "from -5 to 5"),
        ({"priority": 1.5}, TypeError, "whole number"),
        ({"priority": True}, TypeError, "whole number"),
        ({"limit": 5}, TypeError, "Limit"),
        ({"limit": Limit("l", rate=1, by=lambda value: 1 / 0)}, ZeroDivisionError, "`by` of Limit"),
        ({"limit": Limit("l", rate=1, by=lambda value: [value])}, TypeError, "group"),
        ({"tag": ["a"]}, TypeError, "tag"),
    ],
)
async def test_bad_options_change_nothing(jobs, log, options, kind, words):
    kept = await jobs.schedule(60, log.note, "kept", key="k")
    with pytest.raises(kind, match=words):
        await jobs.schedule(0, log.fail, "refused", key="k", on_conflict="replace", **options)
    assert await jobs.live() == [kept]

"""Every and Cron: their slots, and what becomes of those that cannot run."""

from datetime import UTC, datetime, timedelta, timezone
from itertools import pairwise

import pytest

from aiodefer import Cron, Every, Retry, current_run
from aiodefer.testing import ManualClock

from ..durable.support import START, at
from ..scheduler.support import messages

pytestmark = [pytest.mark.anyio, pytest.mark.rules_only]

YEAR = 365 * 86_400

each_kind = pytest.mark.parametrize(
    "every_ten",
    [lambda **options: Every(10, **options), lambda **options: Cron("*/10 * * * * *", **options)],
    ids=["every", "cron"],
)


def starts(log):
    return [time for time, value in log.entries if value == "work began"]


def due():
    return (current_run().due_at - START).total_seconds()


@pytest.mark.parametrize(
    ("trigger", "takes", "expected"),
    [
        (Every(30), 7, [30, 60, 90]),
        (Every(30, first=0), 0, [0, 30, 60, 90]),
        (Every(30, first=at(5)), 3, [5, 35, 65, 95]),
        (Every(30, first=at(-65)), 0, [0, 25, 55, 85]),
        (Every(30, mode="delay"), 7, [30, 67]),
        (Every(5, mode="delay", until=at(21)), 3, [5, 13, 21]),
        (Every(10, times=3), 0, [10, 20, 30]),
        (Every(10, until=at(30)), 3, [10, 20, 30]),
        (Every(10, until=at(5)), 0, []),
        (Every(10, times=3), 25, [10, 40, 70]),
        (Every(10, times=3, missed="all"), 25, [10, 40, 70]),
        (Every(10, overlap="queue"), 25, [10, 35, 60, 85]),
        (Every(10, overlap="queue", until=at(30)), 25, [10, 35]),
        (Cron("*/30 * * * * *"), 3, [30, 60, 90]),
        (Cron("*/20 * * * * *"), 25, [20, 60, 100]),
        (Cron("*/5 * * * * *", until=at(10)), 3, [5, 10]),
        (Cron("1 1 * * *", tz="Europe/Berlin"), 0, [60]),
        (Cron("31 5 * * *", tz=timezone(timedelta(hours=5.5))), 0, [60]),
    ],
    ids=str,
)
async def test_slots(build, clock, log, trigger, takes, expected):
    async def work():
        await log.work(takes)

    jobs = build()
    jobs.declare(trigger, work)
    async with jobs:
        await clock.advance(100)
        await jobs.stop("cancel")
    assert starts(log) == expected


async def test_a_series_declared_while_running_is_armed_at_once(jobs, clock, log):
    jobs.declare(Every(10), log.note)
    await clock.advance(10)
    assert log.times == [10]


@each_kind
async def test_jitter_delays_each_run_but_no_slot(jobs, clock, log, every_ten):
    await jobs.schedule(every_ten(jitter=4), log.note)
    await clock.advance(205)
    delays = [time - 10 * slot for slot, time in enumerate(log.times, 1)]
    assert len(delays) == 20
    assert len(set(delays)) > 1
    assert all(0 <= delay <= 4.01 for delay in delays)  # A wheel rounds up.


async def test_the_queued_run_is_that_of_the_first_slot_that_had_to_wait(jobs, clock, log):

    async def work():
        await log.note(due())
        await clock.sleep(35 if due() == 10 else 0)

    await jobs.schedule(Every(10, overlap="queue"), work)
    await clock.advance(50)
    assert log.entries == [(10, 10), (45, 20), (50, 50)]


async def test_a_run_that_displaces_slots_is_warned_of_ever_more_rarely(jobs, clock, caplog):
    await jobs.schedule(Every(20), clock.sleep, 900, name="hung")
    # The third slot is displaced at 80, and the thirtieth at 620. A store notices as it renews.
    for time, warnings in (79, 0), (95, 1), (619, 1), (635, 2):
        await clock.advance(time - clock.monotonic())
        assert ["'hung'" in each for each in messages(caplog, "WARNING")] == [True] * warnings


@each_kind
@pytest.mark.parametrize(
    ("options", "slots", "skipped"),
    [
        ({}, [30, 40], 2),
        ({"missed": "all"}, [10, 20, 30, 40], 0),
        ({"missed": "all", "times": 2}, [10, 20], 0),
        ({"until": at(25)}, [20], 1),
    ],
    ids=["coalesce", "all", "times", "until"],
)
async def test_missed_slots(jobs, clock, log, every_ten, options, slots, skipped):
    async def work():
        await log.note(due())
        await clock.sleep(1)

    job = await jobs.schedule(every_ten(**options), work)
    await clock.advance(0)
    clock.jump(33)
    await clock.advance(10)
    assert (log.times[0], log.values) == (33, slots)
    await jobs.expect_state(job, "pending" if slots[-1] == 40 else "succeeded")
    await jobs.expect_counts(running=0, skipped=skipped)


async def test_a_slot_past_max_lateness_is_skipped_and_costs_no_run(jobs, clock, log):
    jobs.declare(Every(10, times=2), log.note, max_lateness=1)
    await clock.advance(0)
    clock.jump(15)
    await clock.advance(60)
    assert log.times == [20, 30]
    await jobs.expect_counts(pending=0, skipped=1)


async def test_a_run_that_is_too_late_to_start_displaces_no_slot(build, clock, log):
    async with build(max_concurrency=1) as jobs:
        await jobs.schedule(0, clock.sleep, 51)
        await jobs.schedule(Every(10), log.note, max_lateness=5)
        await clock.advance(55)
        assert log.times == [51]
        await jobs.expect_counts(pending=1, skipped=4)


@pytest.mark.parametrize(
    "trigger",
    [
        Every(10, until=at(0)),
        Every(86_400, first=at(-YEAR), until=at(-YEAR / 2)),
        Cron("0 0 * * *", until=at(-YEAR / 2)),
    ],
    ids=["no slot", "every", "cron"],
)
async def test_a_series_whose_until_has_passed_never_runs(jobs, clock, log, trigger, caplog):
    job = await jobs.schedule(trigger, log.note)
    await clock.advance(60)
    assert [f"expired: {trigger!r}" in message for message in caplog.messages] == [True]
    assert (log.entries, job.state) == ([], "expired")
    await jobs.expect_state(job, "expired")


async def test_a_failed_run_does_not_end_the_series(jobs, clock, log, errors):
    async def fail_first():
        return await (log.note(len(log.entries)) if log.entries else log.fail())

    job = await jobs.schedule(Every(1, times=3), fail_first)
    await clock.advance(10)
    assert (log.times, len(errors)) == ([1, 2, 3], 1)
    await jobs.expect_state(job, "succeeded")
    if not jobs.is_stored:
        assert (await job.result(), job.callback) == (2, None)


@pytest.mark.parametrize(
    ("mode", "expected"), [("rate", [10, 16, 22, 30, 36, 42]), ("delay", [10, 16, 22, 32, 38, 44])]
)
async def test_retries_belong_to_their_run(jobs, clock, log, errors, mode, expected):
    retry = Retry(3, backoff=6, factor=1, randomize=False)
    await jobs.schedule(Every(10, mode=mode, times=2), log.fail, retry=retry)
    await clock.advance(100)
    assert (log.times, len(errors)) == (expected, 2)


async def test_cron_repeats_nothing_when_the_wall_clock_goes_back(jobs, clock, log):
    await jobs.schedule(Cron("* * * * *"), log.note)
    await clock.advance(70)
    clock.step_wall(-30)
    await clock.advance(90)
    assert log.times == [60, 150]


@pytest.mark.parametrize(("day", "hours"), [((3, 27), [24, 23.5, 23.5]), ((10, 23), [24, 24, 25])])
async def test_a_nightly_job_runs_once_a_day_across_a_clock_change(build, day, hours):
    clock, runs = ManualClock(datetime(2026, *day, tzinfo=UTC)), []
    async with build(clock=clock) as jobs:
        await jobs.schedule(
            Cron("30 2 * * *", tz="Europe/Berlin"), lambda: runs.append(clock.now())
        )
        await clock.advance(timedelta(days=4))
    assert [(b - a) / timedelta(hours=1) for a, b in pairwise(runs)] == hours


async def test_a_series_recovers_from_a_clock_that_was_a_year_ahead(build, clock, log, caplog):
    jobs = build()
    jobs.declare(Cron("0 * * * *"), log.note)
    async with jobs:
        await clock.advance(0)
        clock.step_wall(YEAR)
        await clock.advance(20)
        clock.step_wall(-YEAR)
        if not jobs.is_stored:  # A store need notice only at a restart.
            await clock.advance(7200)
    if jobs.is_stored:
        async with jobs:
            await clock.advance(7200)
    assert log.times == [0, 3600, 7200]
    assert any("'series'" in each for each in messages(caplog, "WARNING"))

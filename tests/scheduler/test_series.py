"""Every and Cron, where memory goes beyond what the conformance suite asks."""

import pytest

from aiodefer import (
    Cron,
    Every,
    JobCancelledError,
    KeyConflictError,
    Retry,
    Scheduler,
    current_run,
)
from aiodefer.timers import TimerWheel

from .support import Gate, Payload, is_collected, noop, until

pytestmark = pytest.mark.anyio

YEAR = 365 * 86_400


def starts(log):
    return [time for time, value in log.entries if value == "work began"]


async def test_a_late_run_shifts_no_later_slot(scheduler, clock, log):
    await scheduler.schedule(Every(10), log.note)
    clock.jump(17)
    clock.step_wall(-3600)
    await clock.advance(13)
    assert log.times == [17, 20, 30]


async def test_tenths_do_not_drift(scheduler, clock, log):
    await scheduler.schedule(Every(0.1), log.note_sync, inline=True)
    await clock.advance(10)
    assert log.times == [round(n / 10, 6) for n in range(1, 101)]


@pytest.mark.parametrize(
    ("overlap", "expected", "skipped"),
    [("skip", [10, 40], 4), ("queue", [10, 35, 60], 2), ("allow", [10, 20, 30, 40, 50, 60], 0)],
)
async def test_overlap(scheduler, clock, log, overlap, expected, skipped):
    job = await scheduler.schedule(Every(10, overlap=overlap), log.work, 25)
    await clock.advance(62)
    counts = scheduler.statistics()
    assert (starts(log), counts.skipped) == (expected, skipped)
    assert (job.state, counts.running, counts.scheduled) == ("running", 1, 1)


async def test_a_starved_series_keeps_one_run_waiting(build, clock, log):
    async with build(max_concurrency=1) as scheduler:
        await scheduler.schedule(0, clock.sleep, 55)
        await scheduler.schedule(Every(10, overlap="allow"), log.note)
        await clock.advance(60)
        assert (log.times, scheduler.statistics().skipped) == ([55, 60], 4)


@pytest.mark.parametrize("trigger", [Every(1), Cron("* * * * * *")])
async def test_a_years_gap_coalesces_into_one_run(scheduler, clock, trigger):
    due = []
    await scheduler.schedule(trigger, lambda: due.append(current_run().due_at), inline=True)
    await clock.advance(0)
    clock.jump(YEAR)
    await clock.advance(0)
    assert (due, scheduler.statistics().skipped) == ([clock.now()], YEAR - 1)


@pytest.mark.parametrize("overlap", ["skip", "queue", "allow"])
@pytest.mark.parametrize(
    "kind", [lambda **o: Every(10, **o), lambda **o: Cron("*/10 * * * * *", **o)]
)
async def test_missed_slots_can_all_run_in_turn(scheduler, clock, log, kind, overlap):
    await scheduler.schedule(kind(missed="all", overlap=overlap), log.work, 1)
    await clock.advance(0)
    clock.jump(45)
    await clock.advance(10)
    assert (starts(log), scheduler.statistics().skipped) == ([45, 46, 47, 48, 50], 0)


async def test_the_last_run_gives_the_outcome_and_its_handler_the_arguments(build, clock, log):
    async def on_error(job, error):
        await clock.sleep(1)
        log.note_sync(job.args)

    async with build(on_error=on_error) as scheduler:
        job = await scheduler.schedule(Every(1, times=1), log.fail, "boom")
        await clock.advance(5)
        assert log.values == ["boom", ("boom",)]
        with pytest.raises(OSError, match="boom"):
            await job.result()


async def test_a_retry_may_tie_with_the_next_slot(scheduler, clock, log):
    retry = Retry(3, backoff=10, factor=1, randomize=False)
    await scheduler.schedule(Every(10, overlap="allow", times=3), log.fail, retry=retry, timeout=5)
    await clock.advance(100)
    assert log.times == [10, 20, 20, 30, 30, 30, 40, 40, 50]


@pytest.mark.parametrize(
    ("interrupt", "last"), [(False, (15, "work ended")), (True, (12, "work cancelled"))]
)
async def test_cancel_ends_a_running_series(scheduler, clock, log, interrupt, last):
    job = await scheduler.schedule(Every(10), log.work, 5)
    await clock.advance(12)
    assert job.cancel(interrupt=interrupt) is True
    await clock.advance(60)
    assert log.entries == [(10, "work began"), last]
    with pytest.raises(JobCancelledError):
        await job.result()


async def test_a_timed_out_thread_still_counts_as_the_last_run(build, clock):
    gate = Gate()
    async with build(max_threads=1) as scheduler:
        await scheduler.schedule(Every(10, first=0), gate, timeout=1)
        await until(gate.entered.is_set)
        clock.jump(1)
        await until(lambda: scheduler.statistics().failed_runs)
        clock.jump(9)
        await until(lambda: scheduler.statistics().skipped)
        gate.open()
        # `advance` gives a lingering thread little real time, so wait for its slot instead.
        await (await scheduler.schedule(0, int)).result()
        await clock.advance(10)
        assert scheduler.statistics().runs == 3  # Two of them are the series'.


async def test_a_series_cannot_be_moved_and_is_not_joined(scheduler):
    job = await scheduler.schedule(Every(10), noop)
    for move in job.reset, lambda: job.reschedule(1):
        with pytest.raises(TypeError, match="series"):
            move()
    await scheduler.join()


async def test_a_declared_series_is_armed_at_every_start(build, clock, log):
    scheduler = build()

    async def tick():
        await log.note()

    assert scheduler.scheduled(Every(10), key="tick")(tick) is tick
    assert scheduler.jobs() == []
    for _ in range(2):
        async with scheduler:
            await clock.advance(25)
    assert log.times == [10, 20, 35, 45]


async def test_a_conflict_over_a_declared_key_starts_nothing(build):
    scheduler = build()
    scheduler.scheduled(Every(1))(noop)
    scheduler.scheduled(Every(1), key="k")(noop)
    with pytest.raises(KeyConflictError):
        scheduler.scheduled(Every(2), key="k")(noop)
    job = await scheduler.schedule(1, noop, key="k")
    with pytest.raises(KeyConflictError):
        await scheduler.__aenter__()
    assert scheduler.jobs() == [job]
    job.cancel()
    async with scheduler:
        assert len(scheduler.jobs()) == 2


async def test_an_interrupted_series_lets_go_of_its_call(scheduler, clock):
    async def hold(payload):
        await clock.sleep(60)

    payload, reference = Payload.watched()
    job = await scheduler.schedule(Every(10, first=0), hold, payload)
    del payload
    await clock.advance(1)
    job.cancel(interrupt=True)
    await clock.advance(0)
    assert is_collected(reference)


async def test_a_series_as_fast_as_its_wheel_runs_on_every_tick(clock, log):
    async with Scheduler(clock=clock, timers=TimerWheel(resolution=1)) as scheduler:
        await scheduler.schedule(Every(1, first=1.001), log.note)
        clock.jump(0.002)  # So every wake is a little after its tick, as on a real loop.
        for _ in range(6):
            clock.jump(1)
            await clock.advance(0)
        assert (len(log.times), scheduler.statistics().skipped) == (5, 0)

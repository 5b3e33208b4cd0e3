"""When one-shot jobs run, and in what order."""

import random
from datetime import timedelta
from fractions import Fraction

import pytest

from aiodefer import Scheduler
from aiodefer.timers import HierarchicalTimerWheel, TimerWheel

from .support import noop, turns

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("delay", [60, 60.0, timedelta(minutes=1), Fraction(60)], ids=repr)
async def test_a_job_runs_at_its_deadline_and_not_before(scheduler, clock, log, delay):
    job = await scheduler.schedule(delay, log.note, "ran")
    await clock.advance(59.99)
    assert (log.entries, job.state) == ([], "pending")
    await clock.advance(0.01)
    assert (log.entries, job.state) == ([(60, "ran")], "succeeded")


async def test_schedule_never_runs_the_job_itself(scheduler, log):
    job = await scheduler.schedule(0, log.note_sync, inline=True)
    assert log.entries == []
    await job.result()
    assert log.times == [0]


async def test_schedule_never_suspends(scheduler):
    with pytest.raises(StopIteration) as finished:
        scheduler.schedule(1, noop).send(None)
    assert finished.value.value.state == "pending"


@pytest.mark.parametrize("from_afar", [False, True])
async def test_order_is_by_deadline_then_registration(scheduler, clock, log, from_afar):
    delays = random.Random(1).choices(range(20), k=1500)
    for index, delay in enumerate(delays):
        if from_afar and index % 10:
            scheduler.schedule_threadsafe(delay, log.note_sync, (delay, index), inline=True)
        else:
            await scheduler.schedule(delay, log.note_sync, (delay, index), inline=True)
    clock.jump(20)
    await clock.advance(0)
    assert log.values == sorted((delay, index) for index, delay in enumerate(delays))


async def test_a_postponed_job_keeps_its_place_after_a_stall(scheduler, clock, log):
    moved = await scheduler.schedule(1, log.note_sync, "moved", inline=True)
    await scheduler.schedule(3, log.note_sync, "last", inline=True)
    await scheduler.schedule(1.5, log.note_sync, "first", inline=True)
    moved.reschedule(2)
    clock.jump(5)
    await clock.advance(0)
    assert log.values == ["first", "moved", "last"]


async def test_a_job_due_now_is_not_behind_many_due_later(build, clock, log):
    async with build() as scheduler:
        for _ in range(20_000):
            scheduler.schedule_threadsafe(900, noop, on_stop="drop")
        await scheduler.schedule(0, log.note)
        await turns(8)
        assert log.times == [0]


async def test_equal_datetimes_run_in_order_of_registration(scheduler, clock, log):
    instant = clock.now() + timedelta(seconds=5)
    for index in range(600):
        await scheduler.schedule(instant, log.note_sync, index, inline=True)
    await clock.advance(5)
    assert log.values == list(range(600))


@pytest.mark.parametrize(("step", "wall_job_at"), [(-120, 220), (40, 60), (500, 0)])
async def test_a_wall_step_moves_only_wall_jobs(scheduler, clock, log, step, wall_job_at):
    await scheduler.schedule(clock.now() + timedelta(seconds=100), log.note, "wall")
    await scheduler.schedule(100, log.note, "monotonic")
    clock.step_wall(step)
    await clock.advance(300)
    assert {value: time for time, value in log.entries} == {"wall": wall_job_at, "monotonic": 100}


async def test_later_jobs_do_not_wake_the_dispatcher(scheduler, clock):
    await scheduler.schedule(10, noop)
    await clock.advance(0)
    wakeups = scheduler.statistics().wakeups
    for _ in range(50):
        await scheduler.schedule(20, noop)
        scheduler.schedule_threadsafe(20, noop).reset()
        await turns(2)
    assert scheduler.statistics().wakeups == wakeups


@pytest.mark.parametrize("wheel", [TimerWheel, HierarchicalTimerWheel])
async def test_a_coarse_wheel_rounds_up_and_keeps_the_order(clock, log, wheel):
    async with Scheduler(clock=clock, timers=wheel(resolution=2.0)) as scheduler:
        for delay in 3.9, 2.1, 2, 4.5:
            await scheduler.schedule(delay, log.note_sync, delay, inline=True)
        await clock.advance(4)
        assert log.entries == [(2, 2), (4, 2.1), (4, 3.9)]
        report = await scheduler.stop(timeout=1)  # Rounded up, the last would miss the drain.
    assert (log.values[-1], report.dropped) == (4.5, ())

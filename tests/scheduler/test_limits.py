"""Limits, priorities and pauses, where only memory has something to say."""

import asyncio
import pickle
import sys
import time
from contextlib import contextmanager
from datetime import timedelta

import anyio
import pytest

from aiodefer import Debounce, Every, KeyConflictError, Limit, Scheduler, Snooze, StopReport

from .support import Gate, messages, noop, turns, until
from .test_memory import blocks
from .test_processes import python

pytestmark = pytest.mark.anyio

ONE = Limit("one", concurrency=1)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({}, ValueError, "limits nothing"),
        ({"concurrency": 0}, ValueError, "at least 1"),
        ({"rate": 0.5}, TypeError, "rate=1, per=2"),
        ({"rate": 1, "per": 0}, ValueError, "more than zero"),
        ({"rate": 1, "by": "host"}, TypeError, "sync function"),
        ({"rate": 1, "by": noop}, TypeError, "sync function"),
    ],
)
def test_a_bad_limit_is_refused(options, kind, words):
    with pytest.raises(kind, match=words):
        Limit("crawl", **options)


def test_a_snooze_can_come_back_from_another_process():
    snooze = pickle.loads(pickle.dumps(Snooze(5, hold_limit=True)))
    assert (snooze.delay, snooze.hold_limit) == (5, True)


async def test_a_thread_keeps_its_place_in_its_group_until_it_returns(scheduler, clock, log):
    gate = Gate()
    stuck = await scheduler.schedule(0, gate, limit=ONE, timeout=1)
    waiting = await scheduler.schedule(0, log.note, limit=ONE)
    await until(gate.entered.is_set)
    clock.jump(1)
    await until(lambda: stuck.state == "failed")
    await turns(30)
    assert waiting.state == "pending"
    gate.open()
    await waiting.result()


async def test_a_flush_exceeds_no_limit(scheduler, log):
    limit = Limit("api", rate=1, per=2)
    jobs = [await scheduler.schedule(Debounce(60), log.note, key=n, limit=limit) for n in range(4)]
    assert await scheduler.stop() == StopReport(dropped=(jobs[3],))
    assert log.times == [0, 2, 4]


async def test_a_stop_drops_what_its_caller_keeps_from_a_group(scheduler):
    job = await scheduler.schedule(0, scheduler.stop, "drain", None, limit=ONE)
    blocked = await scheduler.schedule(0, noop, limit=ONE)
    assert await job.result() == StopReport(dropped=(blocked,))


@pytest.mark.parametrize("whole", [False, True])
async def test_a_stop_drops_and_reports_what_is_paused(scheduler, clock, log, caplog, whole):
    jobs = [await scheduler.schedule(when, log.note) for when in (0.5, Every(1))]
    for each in [scheduler] if whole else jobs:
        each.pause()
        assert (each.paused, "paused" in repr(each)) == (True, True)
    await clock.advance(0.75)
    assert await scheduler.stop(timeout=None) == StopReport(dropped=tuple(jobs))
    assert (log.entries, len(messages(caplog, "WARNING")), jobs[0].paused) == ([], 1, False)


async def test_a_pause_stops_no_timeout_and_no_run_that_awaits_a_slot(build, clock, log, errors):
    async with build(max_concurrency=1) as scheduler:
        await scheduler.schedule(0, clock.sleep, 60, timeout=5)
        await scheduler.schedule(1, lambda: log.note("continued"))
        await clock.advance(2)
        scheduler.pause()
        await clock.advance(10)
    assert (log.entries, [type(e) for e in errors]) == ([(5, "continued")], [TimeoutError])


async def test_a_paused_scheduler_does_not_poll():
    async with Scheduler() as scheduler:
        scheduler.pause()
        job = await scheduler.schedule(0, noop)
        await turns(200)
        assert scheduler.statistics().wakeups < 5
        scheduler.resume()
        await job.result()


async def test_an_urgent_job_does_not_wait_for_a_flood_to_be_read(scheduler, clock, log):
    for _ in range(2000):
        await scheduler.schedule(1, log.note_sync, "bulk", inline=True)
    await scheduler.schedule(2, log.note_sync, "urgent", inline=True, priority=1)
    clock.jump(2)
    await clock.advance(0)
    assert log.values[0] == "urgent"


@pytest.mark.parametrize("build", ["heap"], indirect=True)
async def test_idle_groups_and_tags_are_forgotten(scheduler, clock):
    async def crawl(hosts):
        for host in hosts:
            await scheduler.schedule(0, noop, host, limit=limit, tag=host)
        await clock.advance(11)

    limit = Limit("crawl", concurrency=1, rate=1, per=10, by=lambda host: host)
    await crawl(range(1100))
    before = blocks()
    await crawl(range(2000, 5000))
    assert blocks() - before < 1500


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_rate_counts_from_when_the_callback_is_called():
    async def stall():
        time.sleep(0.03)

    async def note():
        times.append(time.monotonic())

    times = []
    async with Scheduler(stop_timeout=None) as scheduler:
        await scheduler.schedule(0, stall)
        for _ in range(2):
            await scheduler.schedule(0, note, limit=Limit("api", rate=1, per=0.05))
        await asyncio.sleep(0)
    assert times[1] - times[0] > 0.045


async def test_middleware_is_left_if_a_run_is_cut_short_between_thread_and_task(build, clock, log):
    @contextmanager
    def middleware(run):
        try:
            yield
        finally:
            log.note_sync(run.job.name)

    async with build(max_concurrency=1, middleware=[middleware]) as scheduler:
        await scheduler.schedule(0, clock.sleep, 3, name="hog")
        job = await scheduler.schedule(1, lambda: noop(), name="cut short")
        await clock.advance(2)
        job.cancel(interrupt=True)
    assert log.entries == [(2, "cut short"), (3, "hog")]


async def test_a_job_shows_its_trigger(scheduler):
    whens = [5, Debounce(5), Every(5)]
    jobs = [await scheduler.schedule(when, noop, key=n) for n, when in enumerate(whens)]
    assert [job.trigger for job in jobs] == [None, *whens[1:]]


@pytest.mark.parametrize("pk", [2, []])
async def test_a_tag_or_group_whose_hash_changes_harms_nobody(scheduler, clock, pk):
    class Model:
        pk = 1

        def __hash__(self):
            return hash(self.pk)

    async def delete(model):
        await clock.sleep(1)
        model.pk = pk

    model, limit = Model(), Limit("rows", concurrency=1, by=lambda model: model)
    jobs = [await scheduler.schedule(0, delete, model, limit=limit, tag=model) for _ in range(3)]
    await clock.advance(3)
    assert [job.state for job in jobs] == ["succeeded"] * 3


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_thread_that_is_slow_to_begin_keeps_its_start_in_the_window():
    def note():
        times.append(time.monotonic())

    times, limit = [], Limit("api", rate=1, per=0.05)
    async with Scheduler(stop_timeout=None) as scheduler:
        await scheduler.schedule(0, note, limit=limit)
        await scheduler.schedule(0, time.sleep, 0.08, inline=True)
        await scheduler.schedule(0, note, limit=limit)
    assert times[1] - times[0] > 0.02


def test_a_run_abandoned_on_a_closed_loop_frees_its_place_in_its_group():
    assert python("""
        import asyncio, aiodefer
        from aiodefer.testing import ManualClock

        async def stubborn():
            try:
                await clock.sleep(60)
            finally:
                await clock.sleep(60)

        async def main():
            async with scheduler:
                await scheduler.schedule(0, stubborn, limit=limit)

        clock, limit = ManualClock(), aiodefer.Limit("one", concurrency=1)
        scheduler = aiodefer.Scheduler(clock=clock)
        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
        loop.close()
        with scheduler:
            scheduler.schedule_threadsafe(0, print, "ran", limit=limit)
    """) == ["ran"]


async def test_middleware_around_an_inline_callback_has_a_task_of_its_own(build, clock, log):
    @contextmanager
    def cancelling(run):
        with anyio.CancelScope() as scope:
            scope.cancel()
            yield

    async with build(middleware=[cancelling]) as scheduler:
        await scheduler.schedule(0, lambda: clock.sleep(60), inline=True)
        await scheduler.schedule(1, log.note_sync, inline=True)
    assert (log.times, scheduler.statistics().succeeded) == ([1], 2)


@pytest.mark.parametrize("way", ["between ticks", "datetime", "thread", "flush"])
async def test_priority_holds_however_jobs_arrive(build, clock, log, way):
    async with build(max_concurrency=1) as scheduler:
        when = {"between ticks": 0.0005, "datetime": clock.now(), "thread": 0}.get(way, 60)
        options = {"on_stop": "flush"}
        for priority in [-1] * (way in ("between ticks", "flush")) + [0] * 1500 + [1]:
            if way == "thread":
                scheduler.schedule_threadsafe(when, log.note, priority, priority=priority)
            else:
                await scheduler.schedule(when, log.note, priority, priority=priority, **options)
        if way != "flush":
            await clock.advance(1)
    assert log.values == sorted(log.values, reverse=True)


async def test_a_stop_lets_nothing_overtake_the_job_that_it_drops(scheduler, log):
    queue = {"key": "hook", "on_conflict": "queue"}
    jobs = [await scheduler.schedule(when, log.note, when, **queue) for when in (0, 900, 0, 1)]
    assert (await scheduler.stop(), log.values) == (StopReport(dropped=tuple(jobs[1:])), [0])


async def test_a_pause_takes_back_run_now(scheduler, clock, log):
    job = await scheduler.schedule(60, log.note)
    assert (job.pause(), job.run_now(), job.pause()) == (True, True, True)
    await clock.advance(100)
    assert log.entries == []


async def test_a_snooze_into_the_past_is_not_late(scheduler, clock, log):
    async def poll():
        if log.note_sync(len(log.entries)) == 0:
            raise Snooze(clock.now() - timedelta(hours=1))

    await scheduler.schedule(0, poll, max_lateness=5)
    await clock.advance(0)
    assert log.values == [0, 1]


def test_two_declared_series_cannot_queue_on_one_key():
    scheduler = Scheduler()
    scheduler.scheduled(Every(1), key="k")(noop)
    with pytest.raises(KeyConflictError):
        scheduler.scheduled(Every(2), key="k", on_conflict="queue")(noop)


def test_a_resume_from_another_thread_always_wakes_the_loop():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with Scheduler() as scheduler:
            for _ in range(500):
                scheduler.pause()
                future = scheduler.schedule_threadsafe(0, noop).future()
                time.sleep(0)
                scheduler.resume()
                future.result(20)
    finally:
        sys.setswitchinterval(interval)

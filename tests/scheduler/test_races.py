"""Threads, signal handlers and finalizers, with the interpreter switching as often as it can."""

import gc
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import anyio
import pytest

from aiodefer import Debounce, Scheduler, SchedulerClosedError

from .support import is_balanced, noop, turns, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("frequent_switches")]


async def in_threads(threads, function):
    def run():
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(function, range(threads)))

    return await anyio.to_thread.run_sync(run)


async def test_eight_threads_wake_a_dispatcher_that_sleeps_toward_an_hour():
    ran = []

    def register(thread):
        for index in range(1000):
            scheduler.schedule_threadsafe(0.001, ran.append, (thread, index), inline=True)

    async with Scheduler() as scheduler:
        await scheduler.schedule(3600, noop, on_stop="drop")
        await turns()
        await in_threads(8, register)
        await until(lambda: len(ran) >= 8000)
    assert sorted(ran) == [(thread, index) for thread in range(8) for index in range(1000)]


@pytest.mark.parametrize("mode", ["drain", "cancel"])
async def test_a_registration_that_races_a_stop_is_accounted_for_or_refused(mode):
    def register(thread):
        with suppress(SchedulerClosedError):
            for index in range(1000):
                delay = (0, 0.001, 900)[index % 3]
                accepted.append(scheduler.schedule_threadsafe(delay, noop))

    for _ in range(3):
        accepted = []
        async with Scheduler(stop_timeout=60) as scheduler, anyio.create_task_group() as group:
            group.start_soon(in_threads, 3, register)
            await until(lambda: len(accepted) > 100)  # noqa: B023
            report = await scheduler.stop(mode)
        counts, lost = scheduler.statistics(), report.dropped + report.interrupted
        assert Counter(lost) == Counter(job for job in accepted if job.state != "succeeded")
        assert (counts.scheduled, counts.cancelled) == (len(accepted), len(lost))
        assert counts.succeeded == len(accepted) - len(lost)


@pytest.mark.parametrize("move", ["cancel", "reschedule"])
async def test_the_answer_to_a_race_with_the_start_is_the_truth(move):
    ran = set()

    def race(thread):
        won = {}
        for index in range(500):
            job = scheduler.schedule_threadsafe(0, ran.add, (thread, index), inline=True)
            for _ in range(index % 50 * 20):
                pass
            won[thread, index] = job.cancel() if move == "cancel" else job.reschedule(900)
        return won

    async with Scheduler(stop_timeout=60) as scheduler:
        answers = await in_threads(3, race)
    assert ran == {name for won in answers for name, has_won in won.items() if not has_won}
    counts = scheduler.statistics()
    assert (counts.succeeded, counts.cancelled) == (len(ran), 1500 - len(ran))


async def test_debounced_edits_from_threads_never_overlap_and_the_last_is_kept():
    saving, saved, lock, edits = threading.Lock(), [], threading.Lock(), count()

    def save(edit):
        assert saving.acquire(blocking=False)
        saved.append(edit)
        saving.release()

    def edit(thread):
        for _ in range(400):
            with lock:
                scheduler.schedule_threadsafe(Debounce(0), save, next(edits), key="doc")

    async with Scheduler(stop_timeout=60) as scheduler:
        await in_threads(3, edit)
    assert (saved, saved[-1]) == (sorted(set(saved)), 1199)
    assert scheduler.statistics().failed == 0


class Meddler:
    """Schedules one job and cancels an earlier one, from wherever it is called."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.jobs, self.ran, self.cancelled = [], [], []
        self.names = count()
        self.calls = 0

    async def note(self, name):
        self.ran.append(name)

    def add(self):
        if (name := next(self.names)) % 2:
            job = self.scheduler.schedule_threadsafe(0, self.ran.append, name, inline=True)
        else:
            job = self.scheduler.schedule_threadsafe(0, self.note, name)
        self.jobs.append((name, job))

    def __call__(self):
        self.calls += 1
        with suppress(IndexError):
            name, job = self.jobs[-1 - self.calls % 20]
            if job.cancel():
                self.cancelled.append(name)
        self.add()

    async def churn(self):
        while self.calls < 500:
            for _ in range(5):
                self.add()
                # With no option, on the loop: the fast path.
                name = next(self.names)
                self.jobs.append((name, await self.scheduler.schedule(0, self.note, name)))
            await turns(2)

    def check(self):
        counts = self.scheduler.statistics()
        assert sorted(self.ran + self.cancelled) == list(range(counts.scheduled))
        assert (counts.succeeded, counts.cancelled) == (len(self.ran), len(self.cancelled))
        assert is_balanced(counts)
        assert self.cancelled


@pytest.mark.timeout(120, method="thread")  # The other method needs SIGALRM itself.
async def test_a_signal_handler_may_schedule_and_cancel():
    def handle(number, frame):
        meddler()
        if meddler.calls < 500:  # Armed only now, or on a slow machine the handlers would pile up.
            signal.setitimer(signal.ITIMER_REAL, 0.0005)

    async with Scheduler(stop_timeout=60) as scheduler:
        meddler = Meddler(scheduler)
        previous = signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.0005)
        try:
            await meddler.churn()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
    meddler.check()


async def test_a_finalizer_may_schedule_and_cancel():
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            if meddler.calls < 500:
                meddler()
                Garbage()

    thresholds = gc.get_threshold()
    async with Scheduler(stop_timeout=60) as scheduler:
        meddler = Meddler(scheduler)
        Garbage()
        gc.set_threshold(7)
        try:
            await meddler.churn()
        finally:
            gc.set_threshold(*thresholds)
    meddler.check()

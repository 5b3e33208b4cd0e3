"""Sync callbacks that follow one another through a few threads: no wake is lost, nothing hangs."""

import contextvars
import random
import threading
import time
from collections import Counter

import anyio
import pytest

from aiodefer import Scheduler, current_run

from .support import is_balanced, turns

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.usefixtures("frequent_switches"),
    pytest.mark.parametrize("max_threads", [1, 2, 3, 4]),
]

PATIENCE = 60  # Only ever waited out by a test that is about to fail.

owner = contextvars.ContextVar("owner", default=None)


class Work:
    """Callbacks that note their label, and how many of them were going at once."""

    def __init__(self):
        self.ran, self.peak = [], 0
        self._going = 0
        self._lock = threading.Lock()

    def __call__(self, label, is_stubborn=False):
        with self._lock:
            self.ran.append(label)
            self._going += 1
            self.peak = max(self.peak, self._going)
        try:
            time.sleep(0)
            give_up_at = time.monotonic() + PATIENCE
            while is_stubborn and not current_run().cancel_requested:
                assert time.monotonic() < give_up_at
                time.sleep(0.0005)
        finally:
            with self._lock:
                self._going -= 1
        return label


async def test_each_job_of_each_burst_runs_once_in_its_own_context(max_threads):
    def check_in(label):
        seen = owner.get(), current_run().job.id
        owner.set("left behind")
        work(label)
        return seen

    work, dice, labels = Work(), random.Random(max_threads), iter(range(10_000))
    async with Scheduler(max_threads=max_threads) as scheduler:
        for _ in range(20):
            burst = {}
            for _ in range(dice.choice([1, 2, max_threads + 1, 20])):
                owner.set(label := next(labels))
                burst[label] = await scheduler.schedule(0, check_in, label)
                await turns(dice.choice([0, 0, 1, 3]))
            with anyio.fail_after(PATIENCE):
                await scheduler.join()
            for label, job in burst.items():
                assert await job.result() == (label, job.id)
    assert (work.ran if max_threads == 1 else sorted(work.ran)) == list(range(next(labels)))
    assert work.peak <= max_threads


async def test_a_job_that_arrives_as_the_threads_go_idle_is_not_forgotten(max_threads):
    def one_after_another(caller):
        for index in range(60):
            future = scheduler.schedule_threadsafe(0, work, (caller, index)).future()
            assert future.result(PATIENCE) == (caller, index)

    work = Work()
    async with Scheduler(max_threads=max_threads) as scheduler, anyio.create_task_group() as group:
        for caller in range(2):
            group.start_soon(anyio.to_thread.run_sync, one_after_another, caller)
    assert len(work.ran) == scheduler.statistics().succeeded == 120


async def test_timeouts_interrupts_and_cancels_in_a_burst_hit_only_their_own_job(max_threads):
    work, dice, errors = Work(), random.Random(max_threads), []
    fates = dice.choices(["succeed", "time out", "interrupt", "cancel"], [6, 1, 1, 1], k=120)
    async with Scheduler(max_threads=max_threads, on_error=lambda _, e: errors.append(e)) as s:
        jobs = []
        for label, fate in enumerate(fates):
            options = {"timeout": 0.001} if fate == "time out" else {}
            is_stubborn = fate in ("time out", "interrupt")
            jobs.append(await s.schedule(0, work, label, is_stubborn, **options))
        with anyio.fail_after(PATIENCE):
            for label, (job, fate) in enumerate(zip(jobs, fates, strict=True)):
                if fate == "interrupt":
                    while label not in work.ran:
                        await anyio.sleep(0.0005)
                    assert job.cancel(interrupt=True)
                elif fate == "cancel" and not job.cancel():
                    fates[label] = "succeed"
            await s.join()
    states = {"succeed": "succeeded", "time out": "failed"}
    assert [job.state for job in jobs] == [states.get(fate, "cancelled") for fate in fates]
    assert [type(error) for error in errors] == [TimeoutError] * fates.count("time out")
    assert set(Counter(work.ran).values()) == {1}
    assert not [label for label in work.ran if fates[label] == "cancel"]
    assert work.peak <= max_threads


@pytest.mark.parametrize("mode", ["drain", "cancel"])
async def test_a_stop_in_mid_burst_accounts_for_every_job_and_a_restart_works(max_threads, mode):
    scheduler = Scheduler(max_threads=max_threads, stop_timeout=None)
    for head_start in 0, 1, 5, 15:
        work = Work()
        with anyio.fail_after(PATIENCE):
            async with scheduler:
                jobs = [await scheduler.schedule(0, work, label) for label in range(30)]
                for job in jobs[:head_start]:
                    await job.result()
                report = await scheduler.stop(mode)
        lost = report.dropped + report.interrupted
        assert Counter(lost) == Counter(job for job in jobs if job.state != "succeeded")
        assert mode == "cancel" or not lost
        assert len(work.ran) == len(set(work.ran)) >= len(jobs) - len(lost)
        assert not {jobs[label] for label in work.ran} & set(report.dropped)
        counts = scheduler.statistics()
        assert is_balanced(counts)
        assert (counts.pending, counts.running) == (0, 0)

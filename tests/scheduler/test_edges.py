"""Corners in which a job could be run wrongly, held for too long, or hold up the loop."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import anyio
import anyio.from_thread
import pytest

from aiodefer import Debounce, Every, Retry, Scheduler
from aiodefer.testing import ManualClock

from .support import noop, turns, until
from .test_processes import python

pytestmark = pytest.mark.anyio


async def test_a_job_cancelled_before_the_start_lets_go_though_another_follows_at_once(build):
    scheduler = build()
    scheduler.add_listener(lambda event: None)
    job = await scheduler.schedule(1, noop, "argument")
    job.cancel()
    async with scheduler:
        await scheduler.schedule(0, noop)
    assert (job.callback, job.args) == (None, ())


def count_calls(function):
    """A measure of work that does not depend on the machine."""
    calls = 0

    def on_event(frame, event, argument):
        nonlocal calls
        calls += 1
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        function()
    finally:
        sys.settrace(previous)
    return calls


def test_overlapping_runs_cost_the_same_however_many_there_are():
    async def pile_up(runs):
        clock = ManualClock()
        async with Scheduler(clock=clock, stop_timeout=0) as scheduler:
            trigger = Every(1, overlap="allow", times=runs)
            await scheduler.schedule(trigger, clock.sleep, 10**6, on_stop="drop")
            await clock.advance(runs)
            assert scheduler.statistics().runs == runs

    few, many = (count_calls(lambda n=n: asyncio.run(pile_up(n))) for n in (50, 500))
    assert many < 13 * few


def test_keyed_declarations_cost_the_same_however_many_there_are():
    def declare(count):
        scheduler = Scheduler()
        for key in range(count):
            scheduler.scheduled(Every(60), key=key)(noop)

    assert count_calls(lambda: declare(1000)) < 11 * count_calls(lambda: declare(100))


@pytest.mark.parametrize("is_in_thread", [False, True])
async def test_a_run_that_waits_for_another_job_has_settled(scheduler, clock, log, is_in_thread):
    async def parent():
        return await (await scheduler.schedule(10, log.note, "child")).result()

    def parent_in_thread():
        return scheduler.schedule_threadsafe(10, log.note, "child").future().result()

    job = await scheduler.schedule(1, parent_in_thread if is_in_thread else parent)
    await clock.advance(5)
    assert job.state == "running"
    await clock.advance(6)
    assert (job.state, log.entries) == ("succeeded", [(11, "child")])


async def test_a_portals_call_goes_to_a_thread(scheduler):
    async with anyio.from_thread.BlockingPortal() as portal:
        job = await scheduler.schedule(0, portal.call, threading.current_thread)
        assert await job.result() is threading.current_thread()


async def test_running_another_loop_goes_to_a_thread(scheduler):
    other = asyncio.new_event_loop()
    try:
        job = await scheduler.schedule(0, other.run_until_complete, asyncio.sleep(0, "ran"))
        assert await job.result() == "ran"
    finally:
        other.close()


@pytest.mark.parametrize("held_as", ["result", "error", "argument", "merged", "replaced"])
async def test_no_finalizer_runs_under_the_lock(build, clock, held_as):
    class Probe:
        def __del__(self):
            # Another thread would wait for the lock, and so for this finalizer.
            answers.append(pool.submit(scheduler.statistics).exception(20))

    async def produce():
        if held_as == "error":
            raise OSError(Probe())
        return Probe()

    answers = []
    with ThreadPoolExecutor(1) as pool:
        async with build(on_error=lambda job, error: None) as scheduler:
            if held_as in ("result", "error"):
                await scheduler.schedule(Every(1, times=3), produce, retry=Retry(1))
            elif held_as == "argument":
                (await scheduler.schedule(1, noop, Probe())).cancel()
                await scheduler.schedule(1, noop, Probe())
            else:
                when = Debounce(1) if held_as == "merged" else 1
                for options in {}, {}, {"name": "other"}:
                    if held_as == "replaced":
                        options["on_conflict"] = "replace"
                    await scheduler.schedule(when, noop, Probe(), key="k", **options)
            await clock.advance(3)
        gc.collect()
    assert len(answers) >= 2
    assert not any(answers)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_name_names_the_task(scheduler):
    async def own_name():
        return anyio.get_current_task().name

    assert await (await scheduler.schedule(0, own_name, name="deliver")).result() == "deliver"


async def test_an_option_of_the_trigger_is_sent_there(scheduler):
    with pytest.raises(TypeError, match=r"Every\(60, overlap="):
        await scheduler.schedule(Every(1), noop, overlap="allow")


@pytest.mark.parametrize("mode", ["drain", "cancel"])
async def test_a_stop_with_many_jobs_lets_the_loop_turn(scheduler, mode):
    async def watch():
        while True:
            seen.append(scheduler.statistics().cancelled)
            await turns(1)

    seen = [0]
    jobs = [await scheduler.schedule(9000 - n, noop, on_stop="drop") for n in range(6000)]
    async with anyio.create_task_group() as group:
        group.start_soon(watch)
        report = await scheduler.stop(mode)
        group.cancel_scope.cancel()
    assert report.dropped == tuple(reversed(jobs))
    assert max(b - a for a, b in pairwise([*seen, 6000])) <= 2048


def test_a_coarse_monotonic_clock_makes_nothing_early():
    assert python("""
        import time

        fine = time.monotonic
        time.monotonic = lambda: fine() // 0.0156 * 0.0156

        import asyncio, aiodefer

        async def note(due):
            early.append(fine() < due)

        async def main():
            async with aiodefer.Scheduler(stop_timeout=None) as scheduler:
                for _ in range(100):
                    await scheduler.schedule(0.02, note, fine() + 0.02)
                    time.sleep(0.001)
                    await asyncio.sleep(0)

        early = []
        asyncio.run(main())
        print(len(early), sum(early))
    """) == ["100", "0"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_exit_waits_for_a_thread_that_outlives_the_stop(backend):
    assert python(f"""
        import threading, time, anyio, aiodefer

        def stubborn():
            try:
                began.set()
                while threading.main_thread().is_alive():
                    time.sleep(0.01)
                time.sleep(0.1)
            finally:
                print("cleaned")

        async def main():
            async with aiodefer.Scheduler(stop_timeout=0) as scheduler:
                await scheduler.schedule(0, stubborn)
                await anyio.to_thread.run_sync(began.wait)

        began = threading.Event()
        anyio.run(main, backend={backend!r})
    """) == ["cleaned"]


def test_the_exit_waits_for_threads_whose_loop_ends_without_a_stop():
    output = python("""
        import asyncio, os, threading, time, aiodefer

        def stubborn(seconds):
            try:
                began.append(None)
                while threading.main_thread().is_alive():
                    time.sleep(0.01)
                time.sleep(seconds)
            finally:
                os.write(1, b"cleaned ")

        async def main():
            scheduler = aiodefer.Scheduler()
            await scheduler.start()
            for n in range(8):
                await scheduler.schedule(0, stubborn, n / 50)
            while len(began) < 8:
                await asyncio.sleep(0.01)

        began = []
        asyncio.run(main())
    """)
    assert output == ["cleaned"] * 8


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_signal_inside_a_wake_does_not_deadlock_with_a_threads_wake():
    def as_a_signal_handler(frame, event, argument):
        if frame.f_code.co_name == "wakeup_thread_and_signal_safe":  # It holds trio's lock.
            sys.setprofile(None)
            rival.start()
            rival.join(0.05)
            scheduler.schedule_threadsafe(0, noop)

    async with Scheduler() as scheduler:
        rival = threading.Thread(target=scheduler.schedule_threadsafe, args=[0, noop])
        await turns()
        sys.setprofile(as_a_signal_handler)
        await scheduler.schedule(datetime.now(UTC), noop)
        rival.join()
    assert scheduler.statistics().succeeded == 3


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_datetime_job_wakes_the_dispatcher_though_dead_ones_hide_it(scheduler, clock):
    near = [await scheduler.schedule(clock.now() + timedelta(seconds=1), noop) for _ in range(2500)]
    far = [await scheduler.schedule(clock.now() + timedelta(days=1), noop) for _ in range(2400)]
    assert all(job.cancel() for job in far)
    await clock.advance(1)
    assert near[-1].state == "succeeded"
    job = await scheduler.schedule(clock.now(), noop)
    await until(lambda: job.state == "succeeded")


def test_a_restart_does_not_ring_the_bell_of_a_closed_loop():
    assert python("""
        import asyncio, aiodefer

        async def main():
            async with scheduler:
                await scheduler.schedule(0, print, "ran")

        scheduler, loop = aiodefer.Scheduler(), asyncio.new_event_loop()
        loop.run_until_complete(scheduler.start())
        loop.run_until_complete(asyncio.sleep(0.01))
        loop.close()
        asyncio.run(main())
    """) == ["ran"]


@pytest.mark.parametrize("pk", [2, []])
async def test_a_key_whose_hash_changes_harms_nobody(scheduler, clock, log, pk):
    class Model:
        def __hash__(self):
            return hash(self.pk)

    model = Model()
    model.pk = 1
    await scheduler.schedule(1, log.note, "keyed", key=model)
    await scheduler.schedule(2, log.note, "other")
    model.pk = pk
    await clock.advance(2)
    assert log.values == ["keyed", "other"]


def test_a_fork_does_not_finalize_the_arguments_of_its_parents_jobs():
    assert python("""
        import gc, os, tempfile, warnings, aiodefer

        warnings.simplefilter("ignore")
        with aiodefer.Scheduler(stop_timeout=0) as scheduler:
            scheduler.schedule_threadsafe(900, print, file := tempfile.NamedTemporaryFile())
            path = file.name
            del file
            if not (pid := os.fork()):
                gc.collect()
                os._exit(0)
            os.waitpid(pid, 0)
            print(os.path.exists(path))
    """) == ["True"]

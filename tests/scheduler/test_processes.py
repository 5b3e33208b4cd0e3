"""What only a whole process can show: closed loops, forks, Ctrl-C and the interpreter's exit."""

import subprocess
import sys
import textwrap


def python(program, with_log=False):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return (done.stdout + done.stderr * with_log).split()


def test_a_scheduler_whose_loop_was_closed_refuses_jobs_and_restarts():
    assert python("""
        import asyncio, aiodefer

        scheduler = aiodefer.Scheduler()
        loop = asyncio.new_event_loop()
        loop.run_until_complete(scheduler.start())
        stranded = scheduler.schedule_threadsafe(0, asyncio.sleep, 60)
        while stranded.state != "running":
            loop.run_until_complete(asyncio.sleep(0.01))
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        try:
            asyncio.run(scheduler.schedule(0, print, "lost"))
        except aiodefer.SchedulerClosedError:
            print("refused")
        with scheduler:
            scheduler.schedule_threadsafe(0, print, stranded.state)
    """) == ["refused", "cancelled"]


def test_each_forked_child_gets_early_jobs_but_not_a_running_parents():
    assert python("""
        import os, aiodefer

        def in_child():
            if not (pid := os.fork()):
                assert job is None or not job.cancel()
                with scheduler:
                    scheduler.schedule_threadsafe(0.05, os.write, 1, b"child ")
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0

        scheduler, job = aiodefer.Scheduler(), None
        early = scheduler.schedule_threadsafe(0, os.write, 1, b"early ", inline=True)
        in_child()
        in_child()
        early.cancel()
        with scheduler:
            job = scheduler.schedule_threadsafe(900, os.write, 1, b"parent ", on_stop="flush")
            in_child()
    """) == ["early", "child", "early", "child", "child", "parent"]


def test_a_run_abandoned_on_a_closed_loop_frees_its_key():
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
                await scheduler.schedule(0, stubborn, key="k")

        clock = ManualClock()
        scheduler = aiodefer.Scheduler(clock=clock)
        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
        loop.close()
        with scheduler:
            scheduler.schedule_threadsafe(0, print, "ran", key="k")
    """) == ["ran"]


def test_a_process_that_exits_without_a_stop_names_what_it_loses():
    assert "(forgotten)." in python(
        """
        import asyncio, aiodefer

        scheduler = aiodefer.Scheduler()
        asyncio.new_event_loop().run_until_complete(scheduler.start())
        scheduler.schedule_threadsafe(900, print, name="forgotten")
        """,
        with_log=True,
    )


def test_ctrl_c_in_a_threads_drain_still_waits_for_cleanup():
    assert python("""
        import asyncio, signal, threading, aiodefer

        async def work():
            while "stopping" not in repr(scheduler):
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            try:
                await asyncio.sleep(60)
            finally:
                await asyncio.sleep(0.05)
                print("cleaned")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with aiodefer.Scheduler(stop_timeout=None) as scheduler:
                job = scheduler.schedule_threadsafe(0, work)
        except KeyboardInterrupt:
            print(job.state)
    """) == ["cleaned", "cancelled"]


def test_on_trio_ctrl_c_spares_the_dispatcher():
    assert python("""
        import signal, trio, aiodefer

        async def main():
            async with aiodefer.Scheduler() as scheduler:
                jobs.append(await scheduler.schedule(0, signal.raise_signal, 2, inline=True))
                jobs.append(await scheduler.schedule(900, print))
                await trio.sleep_forever()

        jobs = []
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            trio.run(main)
        except KeyboardInterrupt:
            print(*(job.state for job in jobs))
    """) == ["succeeded", "cancelled"]

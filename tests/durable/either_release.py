"""A program for 0.1 or for today's code: `python -m tests.durable.either_release ACTION`."""

import asyncio
import os
import sys
from pathlib import Path

import aiodefer
from aiodefer import Cron, Debounce, Every, Retry, current_run
from aiodefer.durable import DurableScheduler
from aiodefer.testing import ManualClock

from .service import declare_tasks, is_open, write
from .support import START, elapsed


async def produce(url, prefix):
    """Until it is told to stop: jobs without a key, and jobs whose keys all producers share."""
    async with DurableScheduler(url, worker=False) as jobs:
        tasks, n = declare_tasks(jobs), 0
        while not is_open("stop"):
            n += 1
            key = f"k{n % 3}" if n % 2 else None
            label = f"{key}:{prefix}{n}"
            job = await jobs.schedule(0, tasks.quick, label, key=key, on_conflict="keep")
            if job.args == (label,):
                write("stored", label)
            await asyncio.sleep(0.01)


def declare_every_kind(jobs, clock):
    def note(label):
        write("run", f"{label}@{elapsed(clock):g}#{current_run().attempt}")

    @jobs.task("plain")
    async def plain(label: str):
        note(label)

    @jobs.task("long")
    async def long(label: str):
        note(label)
        if elapsed(clock) == 0:
            await clock.sleep(3600)

    @jobs.task("flaky", retry=Retry(2, backoff=50))
    async def flaky(label: str):
        write("run", f"{label}#{current_run().attempt}")  # Its wait is random.
        if current_run().attempt == 1:
            raise OSError("first try")

    @jobs.task("broken")
    async def broken():
        raise OSError("no route")

    @jobs.scheduled(Cron("2 1 * * *", tz="Europe/Berlin"), name="nightly")
    async def nightly():
        note("nightly")

    @jobs.scheduled(Every(1, first=0, times=1), name="spent")
    async def spent():
        note("spent")

    return plain, long, flaky, broken


async def stock(url):
    """Leave a job in every state, and die."""
    clock = ManualClock(START)
    jobs = DurableScheduler(url, clock=clock, on_error=lambda job, error: None)
    plain, long, flaky, broken = declare_every_kind(jobs, clock)
    await jobs.start()
    await jobs.schedule(0, broken)
    await jobs.schedule(0, flaky, "flaky")
    for label in ("lapsed", "replaced", "deleted"):
        job = await jobs.schedule(0, long, label, key=label)
    await jobs.schedule(900, plain, "later", max_lateness=60)
    await jobs.schedule(1, plain, "expired", max_lateness=1)
    await jobs.schedule(Debounce(20), plain, "debounced", key="debounced")
    await jobs.schedule(Every(200, times=2), plain, "series", key="series")
    await clock.advance(0)
    await jobs.delete(job.id)
    await jobs.schedule(0, plain, "behind", key="replaced", on_conflict="replace")
    os._exit(0)


async def resume(url):
    """Run what `stock` has left."""
    clock = ManualClock(START)
    clock.jump(5)
    jobs = DurableScheduler(url, clock=clock)
    declare_every_kind(jobs, clock)
    async with jobs:
        await clock.advance(900)
        for job in await jobs.jobs():
            write("left", f"{job.name}:{job.state}")


def declare_lenient(jobs):
    @jobs.task("lenient")
    async def lenient(*args, **kwargs):
        write("run", f"{len(args)}:{','.join(kwargs)}")

    return lenient


async def work_briefly(url):
    """Try each due job with a task that takes any arguments, and list what is left."""
    clock = ManualClock(START)
    jobs = DurableScheduler(url, clock=clock, on_error=lambda job, error: None)
    declare_lenient(jobs)
    async with jobs:
        await clock.advance(5)
        for job in await jobs.jobs():
            repr(job).encode()
            write("left", job.state)


if __name__ == "__main__":
    assert Path(aiodefer.__file__).is_relative_to(os.environ["PYTHONPATH"])
    asyncio.run(globals()[sys.argv[1]](os.environ["URL"], *sys.argv[2:]))

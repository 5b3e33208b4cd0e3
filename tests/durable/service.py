"""The application of the tests' worker processes. The environment gives its settings."""

import os
import signal
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import anyio

from aiodefer import Every, SystemClock, current_run
from aiodefer.durable import DurableScheduler


def write(kind, label):
    with Path(os.environ["DIRECTORY"], "journal").open("a") as journal:
        journal.write(f"{kind} {label} {os.getpid()}\n")


def is_open(gate):
    """A test opens a gate for all processes, or for one."""
    names = [gate, f"{gate}-{os.getpid()}"]
    return any(Path(os.environ["DIRECTORY"], name).exists() for name in names)


def declare_tasks(jobs):
    @jobs.task("quick")
    async def quick(label: str):
        write("start", label)
        await anyio.sleep(0.001)
        write("end", label)

    @jobs.task("gated")
    async def gated(label: str, gate: str):
        write("start", label)
        while not is_open(gate):
            await anyio.sleep(0.01)
        write("end", label)

    @jobs.task("stubborn")
    def stubborn(label: str, gate: str):
        write("start", label)
        while not is_open(gate):
            time.sleep(0.01)
        write("end", label)

    @jobs.task("poison")
    async def poison():
        write("start", "poison")
        await anyio.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    return SimpleNamespace(quick=quick, gated=gated, stubborn=stubborn, poison=poison)


def skew_wall_clock(seconds):
    true_time, true_time_ns = time.time, time.time_ns
    time.time = lambda: true_time() + seconds
    time.time_ns = lambda: true_time_ns() + seconds * 10**9
    SystemClock.now = lambda self: datetime.now(UTC) + timedelta(seconds=seconds)


def build():
    if "SKEW" in os.environ:
        skew_wall_clock(int(os.environ["SKEW"]))
    jobs = DurableScheduler(
        os.environ["URL"],
        worker=False,  # The `worker` command overrides it.
        lease=float(os.environ.get("LEASE", 60)),
        poll_interval=float(os.environ.get("POLL", 0.05)),
        max_concurrency=int(os.environ.get("SLOTS", 100)),
        stop_timeout=float(os.environ.get("STOP_TIMEOUT", 60)),
    )
    declare_tasks(jobs)
    if "SERIES" in os.environ:
        times = None if os.environ["SERIES"] == "endless" else 10

        @jobs.scheduled(Every(0.1, times=times), name="tick")
        def tick():
            write("tick", current_run().due_at.isoformat())

    return jobs


if "DIRECTORY" in os.environ:
    jobs = build()

"""Instruments that every contender is measured with."""

import asyncio
import gc
import mmap
import os
import resource
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import anyio

from .harness.cases import require


class Stopwatch:
    """Runs from when it is made. CPU time is the whole process's: all threads, user and system."""

    def __init__(self) -> None:
        self._cpu, self._wall = time.process_time(), time.perf_counter()

    def cpu(self) -> float:
        return time.process_time() - self._cpu

    def wall(self) -> float:
        return time.perf_counter() - self._wall


class RunCounter:
    """Counts the runs of `job`, a coroutine function that does nothing else."""

    def __init__(self) -> None:
        self.runs = 0
        self._awaited = 0
        self._reached: anyio.Event | None = None

        # Not a method: each lookup would make a new object, and pending jobs would be charged it.
        async def job() -> None:
            self.runs += 1
            if self.runs == self._awaited:
                self._reached.set()

        self.job = job

    async def wait_for(self, runs: int) -> None:
        if self.runs < runs:
            self._awaited, self._reached = runs, anyio.Event()
            await self._reached.wait()

    def require(self, runs: int) -> None:
        require(self.runs == runs, f"{self.runs} jobs ran, where {runs} should have")


@dataclass
class Stall:
    longest: float = 0.0


@asynccontextmanager
async def watch_for_stalls() -> AsyncIterator[Stall]:
    """Time the longest wait of a task that asks for every turn of the loop."""
    stall, is_watching = Stall(), True

    async def take_every_turn(last_turn: float) -> None:
        while True:
            now = time.perf_counter()
            stall.longest, last_turn = max(stall.longest, now - last_turn), now
            if not is_watching:
                return
            await asyncio.sleep(0)

    bystander = asyncio.create_task(take_every_turn(time.perf_counter()))
    try:
        yield stall
    finally:
        is_watching = False
        await bystander


@contextmanager
def collector_off() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def resident_bytes() -> int:
    """The process's resident set, which unlike `tracemalloc` includes the allocator's waste."""
    if (statm := Path("/proc/self/statm")).exists():
        return int(statm.read_text().split()[1]) * mmap.PAGESIZE
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) * 1024


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def percentile(values: Sequence[float], percent: int) -> float:
    """By nearest rank, so always a value that was seen."""
    return sorted(values)[ceil(len(values) * percent / 100) - 1]


def cpu_per_call(function: Callable[..., object], arguments: Sequence[tuple]) -> tuple[float, list]:
    """Call `function` with each tuple. Return the CPU time per call, and the answers."""
    watch = Stopwatch()
    answers = [function(*each) for each in arguments]
    return watch.cpu() / len(arguments), answers

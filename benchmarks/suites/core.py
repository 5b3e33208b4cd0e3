"""What a one-shot job costs on a default `Scheduler`, against the bare loop and other libraries.

Callbacks only count themselves, and every contender learns of the last one through the same event.
The garbage collector is on. Timing begins once the contender has started, and where a case does
not say otherwise it ends once the contender has stopped, so that deferred clean-up is counted.
"""

import asyncio
import gc
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import count

from ..contenders.in_memory import open_contender
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..meters import RunCounter, Stopwatch, percentile, resident_bytes
from ..workloads import (
    HOUR,
    burst_delays,
    cancel_last,
    in_threads,
    in_turns,
    random_delays,
    settle,
    shuffled,
)
from .rows import CPU, CPU_PER_CALL, LATENESS, LOOPS, MEMORY, on_both_loops

WALL = Figure("Time per job", "µs")
EARLY = Figure("Jobs started early")

ALTERNATIVES = ("sleeping-task", "aiojobs", "APScheduler")
HAS_EAGER_TASKS = sys.version_info >= (3, 12)

_FROM_3_13 = sys.version_info >= (3, 13)


def _on_trio(figure: Figure, size: int) -> Row:
    return Row(figure, Entrant("aiodefer", size, "trio"), Entrant("trio-task", size, "trio"))


def _alternatives(figure: Figure, size: int) -> Iterator[Row]:
    for name in ALTERNATIVES:
        yield Row(figure, Entrant(name, size), Entrant("call_later", size))


def _against_eager(size: int) -> Iterator[Row]:
    if HAS_EAGER_TASKS:
        yield from on_both_loops(CPU, size, against="eager")


async def _run_batches(entrant: Entrant, counter: RunCounter, callback) -> Reading:
    async with open_contender(entrant.name) as contender:
        watch = Stopwatch()
        for done in range(0, entrant.size, 100):
            batch = min(100, entrant.size - done)
            await contender.schedule([0.001] * batch, callback)
            await counter.wait_for(done + batch)
    cpu = watch.cpu()
    counter.require(entrant.size)
    return {CPU: cpu / entrant.size}


@case(
    on_both_loops(CPU, 100_000, (0.85 if _FROM_3_13 else 1.1, 1.7)),
    _against_eager(100_000),
    [_on_trio(CPU, 10_000)],
)
async def batches(entrant: Entrant) -> Reading:
    """CPU to schedule and run jobs in batches of 100, each due in 1 ms.

    A batch is registered when the last job of the one before has run.
    """
    counter = RunCounter()
    return await _run_batches(entrant, counter, counter.job)


@case(on_both_loops(CPU, 30_000), _against_eager(30_000), is_opt_in=True)
async def suspending(entrant: Entrant) -> Reading:
    """As `batches`, with a callback that suspends once, which no eager start can finish."""
    counter = RunCounter()

    async def suspend_then_count() -> None:
        await asyncio.sleep(0)
        await counter.job()

    return await _run_batches(entrant, counter, suspend_then_count)


@case(
    Row(CPU, Entrant("listening", 30_000, on), Entrant("aiodefer", 30_000, on), Target("≤", 1.3))
    for on in LOOPS
)
async def listener(entrant: Entrant) -> Reading:
    """As `batches`, with a listener that only sets a flag, against a scheduler that has none."""
    counter = RunCounter()
    return await _run_batches(entrant, counter, counter.job)


@case(
    on_both_loops(CPU, 100_000, (0.5, 0.5) if _FROM_3_13 else (0.7, 0.9)),
    on_both_loops(CPU, 10_000),
    _against_eager(100_000),
    [_on_trio(CPU, 10_000)],
)
async def burst(entrant: Entrant) -> Reading:
    """CPU to schedule and run 100,000 jobs that are due within 0.5 s.

    All are registered in one turn of the loop, with random delays. A smaller workload has a
    window that is shorter in proportion.
    """
    delays, counter = burst_delays(entrant.size), RunCounter()
    async with open_contender(entrant.name) as contender:
        watch = Stopwatch()
        await contender.schedule(delays, counter.job)
        await counter.wait_for(entrant.size)
    cpu = watch.cpu()
    counter.require(entrant.size)
    return {CPU: cpu / entrant.size}


@case(on_both_loops(MEMORY, 100_000, (1.05, 0.55)), [_on_trio(MEMORY, 40_000)], rounds=1)
async def memory(entrant: Entrant) -> Reading:
    """Memory per pending job.

    The growth of the resident set over registering jobs that are due in one to two hours, after
    the loop has settled and garbage has been collected. The caller keeps no handles. One round
    is the default, since other load does not disturb this figure.
    """
    delays, counter = random_delays(entrant.size, HOUR, 2 * HOUR), RunCounter()
    async with open_contender(entrant.name) as contender:
        references, before = sys.getrefcount(counter.job), resident_bytes()
        await contender.schedule(delays, counter.job)
        await settle()
        gc.collect()
        growth = resident_bytes() - before
        held = sys.getrefcount(counter.job) - references
    require(held >= entrant.size, f"only {held} of {entrant.size} jobs were pending")
    counter.require(0)
    return {MEMORY: growth / entrant.size}


@case(on_both_loops(CPU_PER_CALL, 200_000, (0.3, 0.4)), is_opt_in=True)
async def reset(entrant: Entrant) -> Reading:
    """CPU of `Job.reset()`, against cancelling a handle and calling `call_later` again.

    10,000 timeouts of 0.5 s are each reset 20 times, 100 in a turn of the loop, and then left to
    fire. Timing ends when the first one does. So it includes the loop's purge of cancelled
    handles, and the scheduler's refiling of jobs whose old deadlines have come up.
    """
    timeout, sweeps = 0.5, 20
    indices, counter = shuffled(range(max(1, entrant.size // sweeps))), RunCounter()
    cpu = first_expiry = None

    async def expire() -> None:
        nonlocal cpu, first_expiry
        if cpu is None:
            cpu, first_expiry = watch.cpu(), time.monotonic()
        await counter.job()

    async with open_contender(entrant.name) as contender:
        handles = await contender.make_handles([timeout] * len(indices), expire)
        watch = Stopwatch()
        for _ in range(sweeps):
            last_sweep = time.monotonic()
            async for some in in_turns(indices):
                contender.reset(handles, some, timeout, expire)
        await counter.wait_for(len(indices))
    counter.require(len(indices))
    # uvloop's clock steps by the millisecond, so its timers can be a little early.
    require(first_expiry > last_sweep + timeout - 0.002, "a timeout fired in spite of its reset")
    return {CPU_PER_CALL: cpu / (sweeps * len(indices))}


@case(on_both_loops(CPU_PER_CALL, 50_000, (1.5, 2.0)))
async def cancel(entrant: Entrant) -> Reading:
    """CPU to cancel a pending job and be rid of it.

    All jobs are cancelled in random order, 100 in a turn of the loop, and the caller lets go of
    each handle. Purging and freeing them is counted; registering them is not.
    """
    counter = RunCounter()
    async with open_contender(entrant.name) as contender:
        references = sys.getrefcount(counter.job)
        delays = random_delays(entrant.size, HOUR, 2 * HOUR)
        handles = shuffled(await contender.make_handles(delays, counter.job))
        watch = Stopwatch()
        await cancel_last(handles, entrant.size)
        await settle()
        held = sys.getrefcount(counter.job) - references
    cpu = watch.cpu()
    require(not held, f"{held} cancelled jobs still held their callback")
    counter.require(0)
    return {CPU_PER_CALL: cpu / entrant.size}


def _none_early() -> Iterator[Row]:
    for loop in (*LOOPS, "trio"):
        yield Row(EARLY, Entrant("aiodefer", 1000, loop), target=Target("≤", 0, "value"))
    for loop in LOOPS:
        yield Row(EARLY, Entrant("call_later", 1000, loop))


@case(
    on_both_loops(LATENESS, 1000, (0.001, 0.001), of="excess"),
    [_on_trio(LATENESS, 1000)],
    _alternatives(LATENESS, 1000),
    _none_early(),
    is_opt_in=True,
)
async def lateness(entrant: Entrant) -> Reading:
    """Lateness of 1,000 jobs that are due at random over one second.

    From `time.monotonic()` just before the call, plus the delay, to the callback's first line.
    The second begins 0.2 s on, when all are registered. One early job fails aiodefer outright.
    """
    counter, latenesses = RunCounter(), []

    async def record(due: float) -> None:
        latenesses.append(time.monotonic() - due)
        await counter.job()

    span = entrant.size / 1000
    async with open_contender(entrant.name) as contender:
        for delay in random_delays(entrant.size, 0.2 * span, 1.2 * span):
            await contender.schedule([delay], partial(record, time.monotonic() + delay))
        await counter.wait_for(entrant.size)
    counter.require(entrant.size)
    early = sum(each < 0 for each in latenesses)
    require(entrant.name != "aiodefer" or not early, f"{early} jobs started early")
    return {LATENESS: percentile(latenesses, 99), EARLY: early}


@case(
    on_both_loops(CPU, 10_000, (1.2, 1.6)),
    [Row(CPU, Entrant("aiodefer", 10_000), Entrant("APScheduler", 10_000), Target("≤", 0.25))],
)
async def keyed(entrant: Entrant) -> Reading:
    """CPU of jobs that each have a key and a timeout, against a dict and `asyncio.timeout`.

    As `burst`, with 10,000 jobs. The baseline keeps each pending handle under its key. APScheduler
    takes the key as the job's id, and having no timeouts, uses `asyncio.timeout` too.
    """
    delays, counter = burst_delays(entrant.size), RunCounter()
    keys = [f"job:{number}" for number in range(entrant.size)]
    async with open_contender(entrant.name) as contender:
        watch = Stopwatch()
        await contender.schedule_keyed(delays, keys, 60, counter.job)
        await counter.wait_for(entrant.size)
    cpu = watch.cpu()
    counter.require(entrant.size)
    return {CPU: cpu / entrant.size}


@case(on_both_loops(CPU, 10_000, (1.0, 1.0)), on_both_loops(WALL, 10_000))
async def sync(entrant: Entrant) -> Reading:
    """Cost of sync callbacks, against `call_later` with a task that awaits `asyncio.to_thread`.

    As `burst`, with 10,000 jobs. Each side has its default number of threads.
    """
    delays, ordinals = burst_delays(entrant.size), count(1)
    loop, all_ran = asyncio.get_running_loop(), asyncio.Event()

    def job() -> None:
        if next(ordinals) == entrant.size:
            loop.call_soon_threadsafe(all_ran.set)

    async with open_contender(entrant.name) as contender:
        watch = Stopwatch()
        await contender.schedule_sync(delays, job)
        await all_ran.wait()
    reading = {CPU: watch.cpu() / entrant.size, WALL: watch.wall() / entrant.size}
    require(next(ordinals) == entrant.size + 1, "a job ran twice")
    return reading


@case(on_both_loops(CPU, 40_000), on_both_loops(WALL, 40_000), is_opt_in=True)
async def threads(entrant: Entrant) -> Reading:
    """Cost of jobs registered from 4 threads, against `call_soon_threadsafe` of `call_later`.

    Each thread registers its share as fast as it can, due in 1 ms, while the loop runs them.
    """
    counter = RunCounter()
    async with open_contender(entrant.name) as contender:
        watch = Stopwatch()
        await in_threads(
            lambda share: contender.schedule_from_thread([0.001] * share, counter.job), entrant.size
        )
        await counter.wait_for(entrant.size)
    reading = {CPU: watch.cpu() / entrant.size, WALL: watch.wall() / entrant.size}
    counter.require(entrant.size)
    return reading


@case(_alternatives(CPU, 10_000), is_opt_in=True)
async def other_batches(entrant: Entrant) -> Reading:
    """As `batches`, for other ways to run a job later. To save time, they get fewer jobs."""
    return await batches.measure(entrant)


@case(_alternatives(MEMORY, 40_000), rounds=1, is_opt_in=True)
async def other_memory(entrant: Entrant) -> Reading:
    """As `memory`, for other ways to run a job later. To save time, they get fewer jobs."""
    return await memory.measure(entrant)


CASES = [
    batches,
    suspending,
    burst,
    memory,
    cancel,
    sync,
    keyed,
    listener,
    reset,
    lateness,
    threads,
    other_batches,
    other_memory,
]

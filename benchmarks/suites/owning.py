"""What `map` and scopes cost."""

import asyncio
from contextlib import AsyncExitStack, nullcontext

from aiodefer import Scheduler

from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..meters import RunCounter, Stopwatch, collector_off, peak_memory, watch_for_stalls
from ..workloads import HOUR, in_turns, settle
from .rows import CPU

PEAK = Figure("Peak memory", "B")
STALL = Figure("Longest stall", "ms")
CPU_TO_LEAVE = Figure("CPU to leave", "µs")

NO_COLLECTOR = "no-collector"  # A variant.

WINDOW = 100
JOBS_PER_SCOPE = 5

_MAP = Entrant("aiodefer", 1_000_000)
_QUEUE = Entrant("queue-workers", 1_000_000)


async def _double(number: int) -> int:
    await asyncio.sleep(0)
    return 2 * number


async def _sum_by_map(scheduler: Scheduler, size: int) -> int:
    total = 0
    async with scheduler.map(_double, range(size), window=WINDOW) as finished:
        async for _, job in finished:
            total += await job.result()
    return total


async def _sum_by_workers(size: int) -> int:
    total, queue = 0, asyncio.Queue(WINDOW)

    async def work() -> None:
        nonlocal total
        while (number := await queue.get()) is not None:
            result = await _double(number)
            total += result

    async with asyncio.TaskGroup() as group:
        for _ in range(WINDOW):
            group.create_task(work())
        for number in range(size):
            await queue.put(number)
        for _ in range(WINDOW):
            await queue.put(None)
    return total


@case(
    [
        Row(PEAK, _MAP, Entrant("aiodefer", 100_000), Target("≤", 1.05)),
        Row(STALL, _MAP, _QUEUE, Target("≤", 0.02, "value")),
        Row(STALL, Entrant("aiodefer", 1_000_000, variant=NO_COLLECTOR)),
        Row(CPU, _MAP, _QUEUE),
    ],
    is_opt_in=True,
)
async def mapping(entrant: Entrant) -> Reading:
    """`map` over 1,000,000 items, against 100 worker tasks on an `asyncio.Queue`.

    The window is 100, the callback suspends once, and the collector is on, but for one variant that
    shows its share of the stall. The process's peak memory is held against that of a `map` over
    100,000 items. Timing begins once the scheduler has started.
    """
    async with Scheduler() as scheduler, watch_for_stalls() as stall:
        watch = Stopwatch()
        with collector_off() if entrant.variant == NO_COLLECTOR else nullcontext():
            if entrant.name == "aiodefer":
                total = await _sum_by_map(scheduler, entrant.size)
            else:
                total = await _sum_by_workers(entrant.size)
        cpu = watch.cpu()
    require(total == entrant.size * (entrant.size - 1), f"the results add up to {total}")
    return {PEAK: peak_memory(), STALL: stall.longest, CPU: cpu / entrant.size}


@case(
    [
        Row(
            CPU_TO_LEAVE,
            Entrant("aiodefer", 5000, backlog=100_000),
            Entrant("aiodefer", 5000),
            Target("≤", 1.5),
        )
    ]
)
async def leave_scope(entrant: Entrant) -> Reading:
    """CPU to leave a scope of 5 jobs beside 100,000 other scopes, against none.

    Each of the others has one job. All jobs are due in an hour, and the collector is off. Scopes
    are filled and left one at a time, and the time includes the turns in which the loop clears up.
    """
    counter, cpu = RunCounter(), 0.0
    with collector_off():
        async with Scheduler() as scheduler, AsyncExitStack() as others:
            async for some in in_turns(range(entrant.backlog)):
                for _ in some:
                    other = await others.enter_async_context(scheduler.scope())
                    await other.schedule(HOUR, counter.job)
            for _ in range(entrant.size):
                async with scheduler.scope() as scope:
                    for _ in range(JOBS_PER_SCOPE):
                        await scope.schedule(HOUR, counter.job)
                    watch = Stopwatch()
                await settle()
                cpu += watch.cpu()
            counts = scheduler.statistics()
    expected = entrant.size * JOBS_PER_SCOPE, entrant.backlog
    require((counts.cancelled, counts.pending) == expected, f"the scopes left {counts}")
    counter.require(0)
    return {CPU_TO_LEAVE: cpu / entrant.size}


CASES = [mapping, leave_scope]

"""How a `Scheduler` holds up under a million jobs, on the heap and on each wheel.

Unless a case says otherwise the loop is asyncio's and the garbage collector is on.
"""

import asyncio
import gc
import random
import time
from collections.abc import Iterator
from itertools import pairwise
from math import ceil

from ..contenders import is_ours
from ..contenders.in_memory import Aiodefer, open_contender
from ..contenders.structures import STRUCTURES, WHEELS, SkippingClock
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..meters import (
    RunCounter,
    Stopwatch,
    collector_off,
    percentile,
    resident_bytes,
    watch_for_stalls,
)
from ..workloads import (
    CALLS_PER_TURN,
    HOUR,
    burst_delays,
    cancel_last,
    in_threads,
    random_delays,
    settle,
    shuffled,
)
from .rows import CPU, LATENESS, MEDIAN_LATENESS, MEMORY, on_both_loops

MILLION = 1_000_000

STALL = Figure("Longest stall", "ms")
CANCEL_STALL = Figure("Stall while cancelling", "ms")
CASCADE_STALL = Figure("Stall while cascading", "ms")
STOP = Figure("Time to stop", "ms")
BUSY_TENTHS = Figure("Tenths of the flood in which jobs started")
LONGEST_PAUSE = Figure("Longest pause between starts", "ms")
EARLY_PEAK = Figure("Peak memory per live job, first tenth", "B")
PEAK = Figure("Peak memory per live job", "B")


async def _stall_while_cancelling(contender, handles: list) -> float:
    size = len(handles)
    cancelled = size * 9 // 10
    async with watch_for_stalls() as stall:
        await cancel_last(handles, cancelled)
        await asyncio.sleep(0.5 * size / MILLION)  # A purge that is put off must still be seen.
        await settle()
    if isinstance(contender, Aiodefer):
        counted = contender.scheduler.statistics().cancelled
        require(counted == cancelled, f"{counted} of {cancelled} jobs were cancelled")
    return stall.longest


@case(
    (
        Row(STALL, Entrant(name, MILLION), Entrant("call_later", MILLION), Target("≤", 0.1))
        for name in ("cancel", "stop")
    ),
    rounds=1,
    is_opt_in=True,
)
async def stalls(entrant: Entrant) -> Reading:
    """Longest stall while 90% of 1,000,000 jobs are cancelled, and while a stop drops them all.

    The scheduler has its default heap, and the collector is off. The jobs are cancelled in random
    order, 100 in a turn of the loop, and the caller lets go of each handle. The baseline of both
    rows is asyncio's own purge under that treatment. Before `stop("cancel")` the caller has no
    handles. It keeps the report until the watch is over, since freeing that is its own doing.
    """
    delays, counter = random_delays(entrant.size, HOUR, 2 * HOUR), RunCounter()
    with collector_off():
        async with open_contender("aiodefer" if is_ours(entrant) else entrant.name) as contender:
            if entrant.name == "stop":
                await contender.schedule(delays, counter.job)
                await settle()
                async with watch_for_stalls() as stall:
                    report = await contender.scheduler.stop("cancel")
                    await settle()
                longest, dropped = stall.longest, len(report.dropped)
                require(dropped == entrant.size, f"{dropped} of {entrant.size} jobs were dropped")
            else:
                handles = shuffled(await contender.make_handles(delays, counter.job))
                await settle()
                longest = await _stall_while_cancelling(contender, handles)
    counter.require(0)
    return {STALL: longest}


@case(
    (
        Row(STALL, Entrant(name, 100_000), Entrant("call_later", 100_000), Target("≤", 0.05))
        for name in STRUCTURES
    ),
    is_opt_in=True,
)
async def due_together(entrant: Entrant) -> Reading:
    """Longest stall of another task while 100,000 jobs fall due together, collector off.

    The jobs aim at one instant, and the loop gets no turn until it has passed. From then until the
    last has run, a task that does `await asyncio.sleep(0)` times its longest wait.
    """
    counter = RunCounter()
    with collector_off():
        async with open_contender(entrant.name) as contender:
            due = time.monotonic() + entrant.size * 10e-6
            delays = (max(0.0, due - time.monotonic()) for _ in range(entrant.size))
            await contender.schedule(delays, counter.job)
            time.sleep(max(0.0, due - time.monotonic()) + 0.002)
            async with watch_for_stalls() as stall:
                await counter.wait_for(entrant.size)
                await settle()
    counter.require(entrant.size)
    return {STALL: stall.longest}


def _against_a_tenth(figure: Figure, bound: float) -> Iterator[Row]:
    for name in STRUCTURES:
        yield Row(figure, Entrant(name, MILLION), Entrant(name, MILLION // 10), Target("≤", bound))


@case(
    _against_a_tenth(CPU, 1.5),
    _against_a_tenth(MEMORY, 1.1),
    _against_a_tenth(STOP, 15),
    (Row(CPU, Entrant(name, MILLION), Entrant("heap", MILLION)) for name in WHEELS),
    rounds=2,
    is_opt_in=True,
)
async def million(entrant: Entrant) -> Reading:
    """CPU, memory and `stop("cancel")` at 1,000,000 pending jobs, against a tenth as many.

    Nine tenths of the jobs are due in one to two hours, and the last tenth in a burst. CPU per job
    is the mean cost of registering one, plus the mean cost of running one of the burst. Memory is
    the growth of the resident set with all of them pending. Then a hundredth as many are started
    and sleep, the pending ones are made up to the full number, and the stop is timed.
    """
    size, soon, sleeping = entrant.size, ceil(entrant.size / 10), ceil(entrant.size / 100)
    far_delays, near_delays = random_delays(size, HOUR, 2 * HOUR), burst_delays(soon)
    delays, counter = far_delays[soon:] + near_delays, RunCounter()

    async def sleep() -> None:
        await counter.job()
        await asyncio.sleep(HOUR)

    async with open_contender(entrant.name) as contender:
        before, watch = resident_bytes(), Stopwatch()
        await contender.schedule(delays, counter.job)
        registering, growth = watch.cpu(), resident_bytes() - before
        watch = Stopwatch()
        await counter.wait_for(soon)
        running = watch.cpu()

        await contender.schedule([0] * sleeping, sleep)
        await counter.wait_for(soon + sleeping)
        await contender.schedule(far_delays[:soon], counter.job)
        watch = Stopwatch()
        report = await contender.scheduler.stop("cancel")
        stopping = watch.wall()
    counter.require(soon + sleeping)
    lost = len(report.dropped), len(report.interrupted), len(report.abandoned)
    require(lost == (size, sleeping, 0), f"the stop dropped, interrupted and abandoned {lost}")
    return {CPU: registering / size + running / soon, MEMORY: growth / size, STOP: stopping}


def _against_purge(figure: Figure, name: str, target: Target) -> Row:
    other_figure = None if figure is CANCEL_STALL else CANCEL_STALL
    return Row(figure, Entrant(name, MILLION), Entrant("call_later", MILLION), target, other_figure)


@case(
    [_against_purge(CANCEL_STALL, "heap", Target("≤", 0.1))],
    (_against_purge(CANCEL_STALL, name, Target("≤", 0.25)) for name in WHEELS),
    [_against_purge(CASCADE_STALL, "hierarchical", Target("≤", 0.25))],
    rounds=2,
    is_opt_in=True,
)
async def mass_cancel(entrant: Entrant) -> Reading:
    """Longest stall on each structure while 90% of 1,000,000 jobs are cancelled, or cascade.

    The cancelling and the baseline are those of `stalls`, and the collector is off.

    On the hierarchical wheel all the jobs wait in one upper slot. Before the cancelling, its clock
    skips to that slot, and the stall is timed until a job that is due then has run. The wheel's
    metrics must show that every job cascaded. The other structures have no cascades.
    """
    slot = 64**3 * 0.001  # The span of a slot on the wheel's fourth level.
    delays, counter = random_delays(entrant.size, 1.3 * slot, 1.7 * slot), RunCounter()
    reading = {}
    if cascades := entrant.name == "hierarchical":
        clock, wheel = SkippingClock(), STRUCTURES[entrant.name]()
        opening = Aiodefer.open(timers=wheel, clock=clock, max_pending=entrant.size + 2)
    else:
        opening = open_contender(entrant.name)

    with collector_off():
        async with opening as contender:
            handles = shuffled(await contender.make_handles(delays, counter.job))
            await settle()
            if cascades:
                async with watch_for_stalls() as stall:
                    # The first job wakes the scheduler, which cannot notice a skip. The second
                    # is due after the cascade, and so cannot run before it is over.
                    await contender.schedule([0], counter.job)
                    clock.skip(slot)
                    await contender.schedule([0], counter.job)
                    await counter.wait_for(2)
                require(wheel.metrics().cascades >= entrant.size, "not every job cascaded")
                reading[CASCADE_STALL] = stall.longest
            reading[CANCEL_STALL] = await _stall_while_cancelling(contender, handles)
    counter.require(2 if cascades else 0)
    return reading


@case(
    (
        Row(BUSY_TENTHS, Entrant("aiodefer", 200_000, loop), target=Target("≥", 10, "value"))
        for loop in ("asyncio", "uvloop")
    ),
    *(on_both_loops(each, 200_000) for each in (LONGEST_PAUSE, MEDIAN_LATENESS, LATENESS)),
    rounds=2,
    is_opt_in=True,
)
async def flood(entrant: Entrant) -> Reading:
    """Whether due jobs keep starting, and how late, while 4 threads register as fast as they can.

    The flood's own jobs are measured, each due in 1 ms, so their lateness includes the backlog.
    The flood lasts from the first registration to the last, and pauses are timed within it. The
    baseline is `call_soon_threadsafe` of `call_later`. One early job fails aiodefer outright.
    """
    counter, dues, starts, latenesses = RunCounter(), [], [], []

    def flood_share(share: int) -> None:
        for _ in range(share):
            dues.append(due := time.monotonic() + 0.001)

            async def record(due: float = due) -> None:
                starts.append(now := time.monotonic())
                latenesses.append(now - due)
                await counter.job()

            contender.schedule_from_thread([0.001], record)

    async with open_contender(entrant.name) as contender:
        await in_threads(flood_share, entrant.size)
        await counter.wait_for(entrant.size)
    counter.require(entrant.size)
    require(entrant.name != "aiodefer" or min(latenesses) >= 0, "a job started early")
    began, ended = min(dues), max(dues)
    during = [each for each in starts if began <= each < ended]
    return {
        BUSY_TENTHS: len({int(10 * (each - began) / (ended - began)) for each in during}),
        LONGEST_PAUSE: max(b - a for a, b in pairwise([began, *during, ended])),
        MEDIAN_LATENESS: percentile(latenesses, 50),
        LATENESS: percentile(latenesses, 99),
    }


def _stays_flat(name: str) -> Row:
    entrant = Entrant(name, 5 * MILLION)
    return Row(PEAK, entrant, entrant, Target("≤", 1.1), EARLY_PEAK)


@case(map(_stays_flat, STRUCTURES), rounds=1, is_opt_in=True)
async def churn(entrant: Entrant) -> Reading:
    """Memory over 5,000,000 schedule, reset and cancel operations, with 10,000 jobs live.

    Each step cancels a random job, schedules another for one to two hours on, and resets a random
    one, with a turn of the loop after 100 steps. Memory is the resident set above that of the
    empty scheduler, read at each turn. Its peak over the whole run is set against its peak over
    the first tenth. One round is the default, since other load does not disturb this figure.
    """
    live, turns = ceil(entrant.size / 500), ceil(entrant.size / 3 / CALLS_PER_TURN)
    delays, counter = random_delays(live, HOUR, 2 * HOUR), RunCounter()
    draw, peak, early_peak = random.Random(0).random, 0, 0
    async with open_contender(entrant.name) as contender:
        scheduler = contender.scheduler
        gc.collect()
        empty = resident_bytes()
        jobs = await contender.make_handles(delays, counter.job)
        for turn in range(turns):
            for _ in range(CALLS_PER_TURN):
                jobs[index := int(draw() * live)].cancel()
                jobs[index] = await scheduler.schedule(HOUR * (1 + draw()), counter.job)
                jobs[int(draw() * live)].reset()
            await asyncio.sleep(0)
            peak = max(peak, resident_bytes() - empty)
            if turn <= turns // 10:
                early_peak = peak
        counts = scheduler.statistics()
    found, steps = (counts.pending, counts.cancelled, counts.rescheduled), turns * CALLS_PER_TURN
    require(found == (live, steps, steps), f"pending, cancelled and reset jobs were {found}")
    counter.require(0)
    return {PEAK: peak / live, EARLY_PEAK: early_peak / live}


CASES = [stalls, due_together, million, mass_cancel, flood, churn]

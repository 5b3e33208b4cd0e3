"""What limits, pauses, priorities and queued keys cost in a store. The setting is `durable`'s."""

import asyncio
from functools import partial

from ..contenders.stored import new_database
from ..databases import finish_housekeeping, has_due_jobs, shared_cluster
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..meters import Stopwatch
from ..workloads import HOUR
from .durable import DRAIN_RATE, STORES

PARKING = Figure("Parking the backlog", "ms")
OVERTAKEN = Figure("Jobs claimed first")
STORING_ONE = Figure("Storing, for each job", "ms")
RUNNING_ONE = Figure("Running, for each job", "ms")

# Variants.
LIMITED, FULL_GROUP, PAUSED = "limited", "full-group", "paused-task"

_PATIENCE = 600
_SPARED, _NEXT_CLAIM = Target("≥", 0.8), Target("≤", 0, "value")

_draining = partial(Entrant, size=10_000, loop="uvloop")


def new_scheduler(url: str):
    from aiodefer.durable import DurableScheduler

    return DurableScheduler(url)


async def until(condition, pause: float = 0.005) -> None:
    async with asyncio.timeout(_PATIENCE):
        while not condition():
            await asyncio.sleep(pause)


@case(
    (
        Row(DRAIN_RATE, _draining(name, variant=LIMITED), _draining(name), Target("≥", 0.6))
        for name in STORES
    ),
    rounds=2,
    setting=shared_cluster,
)
async def limited_drain(entrant: Entrant) -> Reading:
    """How fast a worker drains 10,000 stored no-op jobs, under a limit that never binds.

    The limit has a concurrency and a rate, and the jobs are spread over ten groups. Timing runs
    from the worker's start to its stop. Each job must have run exactly once.
    """
    from aiodefer import Limit, Snooze

    limit = Limit("wide", concurrency=1000, rate=10**6, by=lambda n: n if n < 0 else n % 10)
    runs, reading = [], {}
    with new_database(entrant.name) as url:
        jobs = new_scheduler(url)

        @jobs.task("report", limit=limit if entrant.variant in (LIMITED, FULL_GROUP) else None)
        async def report(number: int) -> None:
            if number < 0:
                raise Snooze(HOUR, hold_limit=True)
            runs.append(number)

        @jobs.task("held")
        async def held(number: int) -> None:
            runs.append(number)

        if entrant.variant == PAUSED:
            await jobs.pause_task("held")
            await jobs.schedule_many(0, held, [(-1,)] * entrant.backlog)
        elif entrant.variant == FULL_GROUP:
            await jobs.schedule(0, report, -1)
            async with jobs:
                await until(lambda: not has_due_jobs(url), 0.1)
                await jobs.schedule_many(0, report, [(-1,)] * entrant.backlog)
                watch = Stopwatch()
                await until(lambda: not has_due_jobs(url), 0.1)
                reading[PARKING] = watch.wall()
        await jobs.schedule_many(0, report, zip(range(entrant.size)))
        finish_housekeeping(url)

        watch = Stopwatch()
        async with jobs:
            await until(lambda: len(runs) >= entrant.size)
        reading[DRAIN_RATE] = entrant.size / watch.wall()
    require(sorted(runs) == list(range(entrant.size)), "a job did not run exactly once")
    return reading


_blocked = partial(_draining, backlog=100_000)


@case(
    (
        Row(DRAIN_RATE, _blocked(name, variant=variant), _draining(name, variant=alone), _SPARED)
        for name in STORES
        for variant, alone in ((FULL_GROUP, LIMITED), (PAUSED, ""))
    ),
    (Row(PARKING, _blocked(name, variant=FULL_GROUP)) for name in STORES),
    rounds=2,
    is_opt_in=True,
    setting=shared_cluster,
)
async def drain_past_waiting(entrant: Entrant) -> Reading:
    """As `limited_drain`, while 100,000 older jobs wait for one group or for one paused task.

    That group is held by a snooze. Its jobs are parked beforehand, which is timed apart: jobs that
    are behind them in the order wait for that once.
    """
    return await limited_drain.measure(entrant)


@case(
    (Row(OVERTAKEN, Entrant(name, 100_000, "uvloop"), target=_NEXT_CLAIM) for name in STORES),
    rounds=1,
    is_opt_in=True,
    setting=shared_cluster,
)
async def urgent_stored_job(entrant: Entrant) -> Reading:
    """How many of 100,000 older due jobs are claimed between an urgent job's commit and its claim.

    The worker is full when the job is stored, and its runs then all end. So the count is exact.
    """
    runs, may_end = [], asyncio.Event()
    with new_database(entrant.name) as url:
        jobs = new_scheduler(url)

        @jobs.task("report")
        async def report(is_urgent: bool) -> None:
            runs.append(is_urgent)
            await may_end.wait()

        await jobs.schedule_many(0, report, [(False,)] * entrant.size)
        async with jobs:
            running = min(entrant.size, 100)
            await until(lambda: len(runs) == running)
            await jobs.schedule(0, report, True, priority=1)
            may_end.set()
            await until(lambda: True in runs)
    return {OVERTAKEN: runs.index(True) - running}


@case(
    (
        Row(figure, _draining(name), _draining(name, size=1000), Target("≤", 1.5))
        for name in STORES
        for figure in (STORING_ONE, RUNNING_ONE)
    ),
    rounds=1,
    is_opt_in=True,
    setting=shared_cluster,
)
async def stored_queue_of_a_key(entrant: Entrant) -> Reading:
    """The time for each of 10,000 stored jobs that are queued on one key, against 1,000.

    Each is stored by a call of its own. A worker then runs them, and they must keep their order.
    """
    runs = []
    with new_database(entrant.name) as url:
        jobs = new_scheduler(url)

        @jobs.task("report")
        async def report(number: int) -> None:
            runs.append(number)

        await jobs.statistics()  # Creates the store.
        watch = Stopwatch()
        for number in range(entrant.size):
            await jobs.schedule(0, report, number, key="key", on_conflict="queue")
        storing, watch = watch.wall(), Stopwatch()
        async with jobs:
            await until(lambda: len(runs) >= entrant.size)
        running = watch.wall()
    require(runs == list(range(entrant.size)), "the jobs did not run once each, in order")
    return {STORING_ONE: storing / entrant.size, RUNNING_ONE: running / entrant.size}


CASES = [limited_drain, drain_past_waiting, urgent_stored_job, stored_queue_of_a_key]

"""What limits, pauses and queued keys cost in memory, and what they cost other jobs."""

import asyncio
import gc
from collections import defaultdict

import aiodefer  # `--before` may name 0.1, which has no `Limit`.
from aiodefer import Scheduler

from ..harness.cases import Entrant, Reading, Row, Target, case, require
from ..meters import RunCounter, Stopwatch, resident_bytes
from ..workloads import HOUR, settle
from .rows import CPU, MEMORY

JOBS_PER_GROUP = 10


class _LimitedTasks:
    """What one writes by hand: a task for each job, with a limiter and a semaphore a group."""

    def __init__(self, concurrency: int, rate: int, per: float) -> None:
        from aiolimiter import AsyncLimiter

        self._groups = defaultdict(
            lambda: (asyncio.Semaphore(concurrency), AsyncLimiter(rate, per))
        )
        self._tasks = set()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info) -> None:
        for task in self._tasks:
            task.cancel()
        await settle()

    async def submit(self, callback, groups) -> None:
        for group in groups:
            task = asyncio.create_task(self._run(callback, group))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run(self, callback, group) -> None:
        semaphore, limiter = self._groups[group]
        async with semaphore, limiter:
            await callback(group)


class _LimitedJobs:
    def __init__(self, concurrency: int, rate: int, per: float) -> None:
        self._limit = aiodefer.Limit(
            "bench", concurrency=concurrency, rate=rate, per=per, by=lambda g: g
        )
        self._scheduler = Scheduler()

    async def __aenter__(self):
        await self._scheduler.start()
        return self

    async def __aexit__(self, *exc_info) -> None:
        for job in self._scheduler.jobs():
            job.cancel()
        await self._scheduler.stop()

    async def submit(self, callback, groups) -> None:
        schedule, limit = self._scheduler.schedule, self._limit
        for group in groups:
            await schedule(0, callback, group, limit=limit)


_CONTENDERS = {"aiodefer": _LimitedJobs, "aiolimiter": _LimitedTasks}


def _groups_of(size: int) -> list[int]:
    return list(range(max(1, size // JOBS_PER_GROUP))) * JOBS_PER_GROUP


def _against_aiolimiter(figure, bound: float) -> list[Row]:
    pair = Entrant("aiodefer", 100_000), Entrant("aiolimiter", 100_000)
    return [Row(figure, *pair, Target("≤", bound))]


@case(_against_aiolimiter(CPU, 1.0), rounds=1)
async def groups(entrant: Entrant) -> Reading:
    """CPU for 100,000 jobs over 10,000 groups, each group 2 at once and 5 a second.

    All are due at once, and each suspends once. Against a task per job that enters a semaphore
    and an `aiolimiter.AsyncLimiter` of its group.
    """
    counter, names = RunCounter(), _groups_of(entrant.size)

    async def job(group) -> None:
        await asyncio.sleep(0)
        await counter.job()

    async with _CONTENDERS[entrant.name](2, 5, 1.0) as contender:
        watch = Stopwatch()
        await contender.submit(job, names)
        await counter.wait_for(len(names))
        cpu = watch.cpu()
    counter.require(len(names))
    return {CPU: cpu / len(names)}


@case(_against_aiolimiter(MEMORY, 0.3), rounds=1)
async def groups_memory(entrant: Entrant) -> Reading:
    """Memory for the same jobs, once one of each group has run and the rest wait for its rate."""
    counter, names = RunCounter(), _groups_of(entrant.size)
    first = len(names) // JOBS_PER_GROUP

    async def job(group) -> None:
        await counter.job()

    async with _CONTENDERS[entrant.name](2, 1, HOUR) as contender:
        before = resident_bytes()
        await contender.submit(job, names)
        await counter.wait_for(first)
        for _ in range(len(names) // 100):  # Turns in which every job finds that it must wait.
            await asyncio.sleep(0)
        gc.collect()
        growth = resident_bytes() - before
    counter.require(first)
    return {MEMORY: growth / len(names)}


@case(
    (
        Row(
            CPU,
            Entrant("aiodefer", 20_000, backlog=100_000, variant=variant),
            Entrant("aiodefer", 20_000),
            Target("≤", 1 / 0.8),
        )
        for variant in ("one group", "paused")
    ),
    is_opt_in=True,
)
async def beside_a_backlog(entrant: Entrant) -> Reading:
    """CPU for limited jobs in batches of 100, beside 100,000 that are due but held, and alone.

    Those wait for one group, or are each paused. The target is 0.8 times the rate alone.
    """
    counter, held = RunCounter(), RunCounter()
    limit = aiodefer.Limit("bench", concurrency=2, by=lambda group: group)
    shut = aiodefer.Limit("shut", rate=1, per=HOUR)

    async def job(group) -> None:
        await counter.job()

    async with Scheduler() as scheduler:
        for _ in range(entrant.backlog):
            waiting = await scheduler.schedule(0, held.job, limit=shut, on_stop="drop")
            if entrant.variant == "paused":
                waiting.pause()
        await (await scheduler.schedule(0, asyncio.sleep, 0)).result()
        watch = Stopwatch()
        for done in range(0, entrant.size, 100):
            batch = min(100, entrant.size - done)
            for group in range(batch):
                await scheduler.schedule(0, job, group, limit=limit)
            await counter.wait_for(done + batch)
        cpu = watch.cpu()
        still_held = scheduler.statistics().pending
        await scheduler.stop("cancel")
    counter.require(entrant.size)
    require(still_held >= entrant.backlog - 1, "the backlog did not wait")
    return {CPU: cpu / entrant.size}


@case([Row(CPU, Entrant("aiodefer", 10_000), Entrant("aiodefer", 1000), Target("≤", 1.5))])
async def queued(entrant: Entrant) -> Reading:
    """CPU for each of 10,000 jobs that are queued on one key, against each of 1,000."""
    counter = RunCounter()
    async with Scheduler() as scheduler:
        watch = Stopwatch()
        for _ in range(entrant.size):
            await scheduler.schedule(0, counter.job, key="k", on_conflict="queue")
        await counter.wait_for(entrant.size)
        cpu = watch.cpu()
    counter.require(entrant.size)
    return {CPU: cpu / entrant.size}


CASES = [groups, groups_memory, beside_a_backlog, queued]

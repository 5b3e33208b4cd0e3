"""What calls of `result` cost each other. The setting is `durable`'s."""

import asyncio

from ..contenders.stored import new_database
from ..databases import shared_cluster
from ..harness.cases import Entrant, Reading, Row, Target, case, require
from ..meters import Stopwatch
from ..workloads import HOUR
from . import burdens, progress
from .durable import STORES
from .rows import CPU


def _beside(name: str, waiters: int) -> Entrant:
    return Entrant(name, 300, "uvloop", backlog=waiters)


@case(
    (Row(CPU, _beside(name, 10_000), _beside(name, 1000), Target("≤", 1.5)) for name in STORES),
    is_opt_in=True,
    setting=shared_cluster,
)
async def result_beside_waiters(entrant: Entrant) -> Reading:
    """The CPU for one `schedule` and its `result`, beside 10,000 other waiters against 1,000.

    The others wait for jobs that are an hour off, and their shared poll counts too. Each job takes
    20 ms, so that its waiter is polled for, and must give the right value.
    """
    from aiodefer.durable import DurableScheduler

    with new_database(entrant.name) as url:
        jobs = DurableScheduler(url)

        @jobs.task("double", keep_result=True)
        async def double(number: int) -> int:
            await asyncio.sleep(0.02 if number else 0)
            return 2 * number

        async def ask(number: int) -> int:
            return await jobs.result((await jobs.schedule(0, double, number)).id)

        await jobs.schedule_many(HOUR, double, [(0,)] * entrant.backlog)
        async with jobs, asyncio.TaskGroup() as group:
            far_off = await jobs.jobs(limit=entrant.backlog + 1)
            others = [group.create_task(jobs.result(job.id)) for job in far_off]
            await ask(0)  # It queues behind the others' first looks and marks.
            await asyncio.sleep(min(2, entrant.backlog / 500))  # Until they are no longer new.
            watch = Stopwatch()
            answers = [await ask(number) for number in range(entrant.size)]
            cpu = watch.cpu()
            waiting = sum(task.cancel() for task in others)
    require(waiting == entrant.backlog, f"only {waiting} others were still waiting")
    require(answers == [2 * number for number in range(entrant.size)], "a result was wrong")
    return {CPU: cpu / entrant.size}


CASES = [result_beside_waiters, *burdens.CASES, *progress.CASES]

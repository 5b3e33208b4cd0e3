"""What reports of progress cost a store. The setting is `durable`'s."""

import asyncio
import math

from ..contenders.stored import new_database
from ..databases import counting_updates, shared_cluster
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..meters import Stopwatch
from .durable import STORES

WRITES = Figure("Writes of progress")
WRITE_RATE = Figure("Writes of progress in each poll_interval")

_POLL_INTERVAL, _BURSTS = 0.1, 100


@case(
    (
        row
        for name in STORES
        for row in (
            Row(WRITES, Entrant(name, 100_000, "uvloop"), Entrant(name, 1, "uvloop")),
            Row(WRITE_RATE, Entrant(name, 100_000, "uvloop"), target=Target("≤", 1, "value")),
        )
    ),
    rounds=1,
    is_opt_in=True,
    setting=shared_cluster,
)
async def reporting(entrant: Entrant) -> Reading:
    """The writes for a stored job that reports 100,000 times, against one that reports once.

    Either lasts for about 20 times `poll_interval`. A trigger counts the updates of its row, and
    the claim is taken off. The store must come to show the last report.
    """
    from aiodefer import current_run
    from aiodefer.durable import DurableScheduler

    with new_database(entrant.name) as url:
        jobs = DurableScheduler(url, poll_interval=_POLL_INTERVAL)

        @jobs.task("count", keep_result=True)
        async def count() -> float:
            run, watch = current_run(), Stopwatch()
            for burst in range(_BURSTS):
                first, last = (entrant.size * each // _BURSTS for each in (burst, burst + 1))
                for done in range(first, last):
                    run.report(done + 1, entrant.size)
                await asyncio.sleep(0.02)
            while (await jobs.find(run.stored_id)).progress != run.job.progress:
                await asyncio.sleep(0.01)
            return watch.wall()

        job = await jobs.schedule(0, count)
        waiting = asyncio.create_task(jobs.result(job.id, timeout=60))
        await asyncio.sleep(0.2)  # It marks the row, which is no write of progress.
        with counting_updates(url) as updates:
            async with jobs:
                intervals = math.ceil(await waiting / _POLL_INTERVAL)
            writes = updates() - 1
    require(writes > 0, "no report was written")
    return {WRITES: writes, WRITE_RATE: writes / intervals}


CASES = [reporting]

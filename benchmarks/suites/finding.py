"""Asking about one job among a million, against the same among ten thousand."""

import statistics
import time
from collections.abc import Awaitable, Callable

import aiodefer
from aiodefer import Scheduler

from ..contenders.stored import new_database
from ..databases import add_old_runs, copy_only_job, finish_housekeeping, shared_cluster
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..workloads import HOUR

EXPLAIN = Figure("explain", "µs")
FIND = Figure("find", "µs")
FIND_ENDED = Figure("find, in the history", "µs")

_FIGURES = {
    "aiodefer": [EXPLAIN],
    "aiodefer-sqlite": [EXPLAIN, FIND, FIND_ENDED],
    "aiodefer-postgres": [EXPLAIN, FIND, FIND_ENDED],
}
_CALLS = 501


def _limit():
    return aiodefer.Limit("post", concurrency=1)  # Not at import: `--before` may name 0.1.


async def _nothing() -> None:
    pass


async def _median_time(ask: Callable[[], Awaitable[object]]) -> float:
    times = []
    for _ in range(_CALLS):
        began = time.perf_counter()
        await ask()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _require_reasons(waits) -> None:
    reasons = [wait.reason for wait in waits]
    require(reasons == ["time", "key"], f"the job waits for {reasons}")


async def _in_memory(size: int) -> Reading:
    async with Scheduler(max_pending=None) as scheduler:
        for number in range(size):
            await scheduler.schedule(HOUR + number / 1000, _nothing)
        limit = _limit()
        for _ in range(2):
            job = await scheduler.schedule(HOUR, _nothing, key=1, on_conflict="queue", limit=limit)

        async def explain():
            return job.explain()

        _require_reasons(await explain())
        reading = {EXPLAIN: await _median_time(explain)}
        await scheduler.stop("cancel")
    return reading


async def _in_store(entrant: Entrant) -> Reading:
    # Here, or every other case's processes would load it, and their collector walk it.
    from aiodefer.durable import DurableScheduler

    with new_database(entrant.name) as url:
        async with DurableScheduler(url, worker=False) as jobs:
            await jobs.schedule(HOUR, jobs.task("mail")(_nothing))
        copy_only_job(url, entrant.size - 1)
        # The worker keeps the old runs, so that no pruning goes on beside the measuring.
        worker = DurableScheduler(url, history=365 * 24 * HOUR)
        mail = worker.task("mail", limit=_limit())(_nothing)
        add_old_runs(url, "mail", entrant.size)
        finish_housekeeping(url)
        async with worker as jobs:
            ended = await jobs.schedule(0, mail)
            await jobs.result(ended.id)
            for _ in range(2):
                job = await jobs.schedule(HOUR, mail, key="1", on_conflict="queue")
            _require_reasons(await jobs.explain(job.id))
            states = [(await jobs.find(each.id)).state for each in (job, ended)]
            require(states == ["pending", "succeeded"], f"the jobs are {states}")
            return {
                EXPLAIN: await _median_time(lambda: jobs.explain(job.id)),
                FIND: await _median_time(lambda: jobs.find(job.id)),
                FIND_ENDED: await _median_time(lambda: jobs.find(ended.id)),
            }


@case(
    [
        Row(figure, Entrant(source, 1_000_000), Entrant(source, 10_000), Target("≤", 1.5))
        for source, figures in _FIGURES.items()
        for figure in figures
    ],
    rounds=1,
    setting=shared_cluster,
    is_opt_in=True,
)
async def finding(entrant: Entrant) -> Reading:
    """How long `explain` and `find` take, with a million jobs and runs against ten thousand.

    Each time is the median of 501 calls. The job that is explained has a limit, and waits for its
    time and its key.
    """
    if entrant.name == "aiodefer":
        return await _in_memory(entrant.size)
    return await _in_store(entrant)


CASES = [finding]

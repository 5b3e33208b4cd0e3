"""What a store costs its callers, and costs that must not grow. The setting is `durable`'s."""

import asyncio
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from ..contenders.stored import new_database, open_queue
from ..databases import (
    add_old_runs,
    copy_only_job,
    finish_housekeeping,
    hold_snapshot,
    shared_cluster,
    slow_down_flushes,
    vary_runs,
)
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..harness.running import PROJECT, run_on
from ..meters import Stopwatch
from ..workloads import HOUR
from .durable import DRAIN_RATE, POSTGRES, STORES
from .stored_limits import RUNNING_ONE, new_scheduler, until

ORDER = Figure("The example's `schedule`", "ms")
SCHEDULE = Figure("A keyed `schedule`", "ms")
CANCEL = Figure("A `cancel`", "ms")
SCHEDULE_MANY = Figure("A keyed `schedule_many` of 100", "ms")
COMMIT_RATE = Figure("Commit rate", "jobs/s")
PAGE = Figure("A page of history", "ms")
FAILURES_PAGE = Figure("A page of failures", "ms")
LONE_JOB = Figure("A lone job", "ms")

# Variants.
DUE, FAR_OFF, JOINED, SNAPSHOT = "due", "far-off", "-with-connection", "snapshot"

_PATIENCE = 120
_DAY = 24 * HOUR

_entrant = partial(Entrant, loop="uvloop")
_opt_in = partial(case, is_opt_in=True, setting=shared_cluster)


async def _median_time(call: Callable[[int], Awaitable[None]], count: int) -> float:
    """Await `call` with each number below `count`, one at a time."""
    durations = []
    for number in range(count):
        watch = Stopwatch()
        await call(number)
        durations.append(watch.wall())
    return statistics.median(durations)


_ordering = partial(_entrant, POSTGRES, 200, workers=4)


@_opt_in(
    (
        Row(figure, _ordering(backlog=500_000), _ordering(), Target("≤", 2))
        for figure in (ORDER, SCHEDULE, CANCEL, SCHEDULE_MANY)
    ),
    rounds=2,
)
async def calls_in_a_transaction(entrant: Entrant) -> Reading:
    """What a call with `connection` costs beside 500,000 keyed jobs, against an empty store.

    First examples/orders.py takes 200 orders, one at a time, under uvicorn with four workers, and
    its `schedule_blocking` is timed where it runs. Then, with no worker, each call is made on a
    psycopg connection, in a transaction of its own. Figures are medians, and leave the commit out.
    """
    with new_database(entrant.name) as url:
        jobs = new_scheduler(url)

        @jobs.task("expire-order")
        async def expire(number: int) -> None: ...

        await jobs.statistics()  # Creates the store.
        if entrant.backlog:
            await jobs.schedule(_DAY, expire, 0, key="order")
            copy_only_job(url, entrant.backlog - 1)
        finish_housekeeping(url)
        reading = {ORDER: await _time_orders(entrant, url, jobs)}
        orders = (await jobs.statistics()).pending - entrant.backlog
        require(orders == entrant.size, f"{orders} of {entrant.size} orders have a job")
        return reading | await _time_bare_calls(entrant.size, url, jobs, expire)


async def _time_orders(entrant: Entrant, url: str, jobs) -> float:
    import httpx

    with tempfile.TemporaryDirectory(prefix="aiodefer-bench-") as directory:
        socket, timings = Path(directory, "socket"), Path(directory, "timings")
        command = [sys.executable, "-m", "uvicorn", "benchmarks.timed_orders:app"]
        command += [f"--uds={socket}", f"--workers={entrant.workers}", "--log-level=warning"]
        settings = {"DATABASE_URL": url.replace(":", "+psycopg:", 1), "TIMINGS": str(timings)}
        server = subprocess.Popen(command, cwd=PROJECT, env=os.environ | settings)
        try:
            async with asyncio.timeout(_PATIENCE):
                while len(await jobs.workers()) < entrant.workers:
                    require(server.poll() is None, "uvicorn has ended")
                    await asyncio.sleep(0.2)
            await jobs.cancel("nightly-report")  # So that only orders are counted.
            transport = httpx.AsyncHTTPTransport(uds=str(socket))
            # A new connection for each order, so that any worker may get it.
            async with httpx.AsyncClient(
                transport=transport, headers={"Connection": "close"}
            ) as web:
                for _ in range(entrant.size):
                    (await web.post("http://localhost/orders")).raise_for_status()
        finally:
            server.terminate()
            server.wait()
        return statistics.median(map(float, timings.read_text().split()))


async def _time_bare_calls(count: int, url: str, jobs, task) -> Reading:
    import psycopg

    async def schedule(number: int) -> None:
        await jobs.schedule(_DAY, task, number, key=f"one:{number}", connection=connection)

    async def cancel(number: int) -> None:
        require(await jobs.cancel(f"one:{number}", connection=connection), "no job was cancelled")

    async def schedule_many(number: int) -> None:
        rows = zip(range(100 * number, 100 * (number + 1)))
        stored = await jobs.schedule_many(_DAY, task, rows, key=str, connection=connection)
        require(stored == 100, f"{stored} of 100 jobs were stored")

    reading = {}
    async with await psycopg.AsyncConnection.connect(url) as connection:
        for figure, call, times in (
            (SCHEDULE, schedule, count),
            (CANCEL, cancel, count),
            (SCHEDULE_MANY, schedule_many, count // 10 + 1),
        ):
            durations = []
            for number in range(times):
                async with connection.transaction():
                    watch = Stopwatch()
                    await call(number)
                    durations.append(watch.wall())
            reading[figure] = statistics.median(durations)
            await jobs.get("one:0")  # Settles the outbox, as a worker would.
    return reading


async def _commit_jobs(entrant: Entrant, url: str, barrier) -> float:
    """Be one of the clients. Return the time from their common start to the last one's end."""
    import psycopg

    from aiodefer.durable import DurableScheduler

    jobs = DurableScheduler(url, worker=False)
    delay = 0 if entrant.variant.startswith(DUE) else _DAY

    @jobs.task("report")
    async def report() -> None: ...

    async def commit_one() -> None:
        if entrant.variant.endswith(JOINED):
            async with connection.transaction():
                await jobs.schedule(delay, report, connection=connection)
        else:
            await jobs.schedule(delay, report)

    async with jobs, await psycopg.AsyncConnection.connect(url) as connection:
        await commit_one()
        barrier.wait(_PATIENCE)
        watch = Stopwatch()
        for _ in range(entrant.size):
            await commit_one()
        barrier.wait(_PATIENCE)
        return watch.wall()


_committing = partial(_entrant, POSTGRES, 50, workers=12)


@_opt_in(
    (
        Row(
            COMMIT_RATE,
            _committing(variant=DUE + way),
            _committing(variant=FAR_OFF + way),
            Target("≥", 0.7),
        )
        for way in (JOINED, "")
    ),
    rounds=2,
)
async def slow_flush(entrant: Entrant) -> Reading:
    """How fast 12 client processes commit jobs that are due now, against far off, on a slow disk.

    Each flush takes 30 ms more. Only a job that is due soon is announced to the workers, and a
    commit that holds a NOTIFY shares its flush with no other that does. Each client commits 50
    jobs, one at a time, after one to warm up. No worker runs, and the store must hold every job.
    """
    spawning = multiprocessing.get_context("spawn")
    with new_database(entrant.name) as url:
        jobs = new_scheduler(url)
        await jobs.statistics()  # Creates the store.
        slow_down_flushes(url)
        work = (entrant, url, spawning.Barrier(entrant.workers))
        others = [
            spawning.Process(target=run_on, args=(entrant.loop, _commit_jobs, *work), daemon=True)
            for _ in range(entrant.workers - 1)
        ]
        for process in others:
            process.start()
        duration = await _commit_jobs(*work)
        for process in others:
            process.join()
        stored = (await jobs.statistics()).pending - entrant.workers
    require(not any(process.exitcode for process in others), "a client failed")
    require(stored == entrant.workers * entrant.size, f"{stored} jobs were stored")
    return {COMMIT_RATE: stored / duration}


@_opt_in(
    (
        Row(RUNNING_ONE, _entrant(name, 10_000), _entrant(name, 1000), Target("≤", 1.5))
        for name in STORES
    ),
    rounds=2,
)
async def groups_fall_due(entrant: Entrant) -> Reading:
    """The time for each job when 10,000 groups of a limit have room again at once, against 1,000.

    Each group may start one job an hour, and has two. Once the first has run and the second is
    parked, a manual clock jumps an hour. Timing runs from then until every job has ended.
    """
    from aiodefer import Limit
    from aiodefer.durable import DurableScheduler
    from aiodefer.testing import ManualClock

    clock, runs, groups = ManualClock(), [], list(range(entrant.size))
    with new_database(entrant.name) as url:
        jobs = DurableScheduler(url, clock=clock)

        @jobs.task("report", limit=Limit("hourly", rate=1, per=HOUR, by=lambda group: group))
        async def report(group: int) -> None:
            runs.append(group)

        await jobs.schedule_many(0, report, zip(groups * 2))
        async with jobs:
            await clock.advance(1)
            require(sorted(runs) == groups, "not exactly one job of each group ran at first")
            finish_housekeeping(url)
            watch = Stopwatch()
            clock.jump(HOUR)
            await clock.advance(1)
            duration = watch.wall()
    require(sorted(runs) == sorted(groups * 2), "a job did not run exactly once")
    return {RUNNING_ONE: duration / entrant.size}


def _paging(name: str, tasks: int) -> Entrant:
    return _entrant(name, 100_000, variant=f"{tasks}-tasks")


@_opt_in(
    (
        Row(figure, _paging(name, 2000), _paging(name, 20), Target("≤", 1.5))
        for name in STORES
        for figure in (PAGE, FAILURES_PAGE)
    ),
    rounds=2,
)
async def history_of_many_tasks(entrant: Entrant) -> Reading:
    """The time for a page of `history()` when its 100,000 runs are of 2,000 tasks, against 20.

    Every seventh run has failed. Each figure is the median of 50 calls, and each page must be full.
    """

    async def read_page(outcome: str | None, total: int, _: int) -> None:
        page = await jobs.history(outcome=outcome)
        require(len(page) == min(100, total), f"a page has {len(page)} runs")

    with new_database(entrant.name) as url:
        jobs = new_scheduler(url)
        await jobs.statistics()  # Creates the store.
        add_old_runs(url, "report", entrant.size)
        vary_runs(url, tasks=int(entrant.variant.removesuffix("-tasks")), failing_every=7)
        finish_housekeeping(url)
        return {
            PAGE: await _median_time(partial(read_page, None, entrant.size), 50),
            FAILURES_PAGE: await _median_time(partial(read_page, "failed", entrant.size // 7), 50),
        }


_after_work = partial(_entrant, POSTGRES, 5000)


@_opt_in(
    (Row(each, _after_work(variant=SNAPSHOT), _after_work()) for each in (DRAIN_RATE, LONE_JOB)),
    rounds=1,
)
async def beside_a_snapshot(entrant: Entrant) -> Reading:
    """What a drain and a lone job cost once 50,000 jobs have run while a session holds a snapshot.

    The cost comes from the dead rows, so those jobs run at full speed, and a vacuum then removes
    what it may. A worker next drains 5,000 jobs. Then 50 are stored one at a time, each timed from
    the call to its task's first line. Each job must have run exactly once.
    """
    runs, has_run, earlier = [], asyncio.Event(), 10 * entrant.size

    def record(number: int) -> None:
        runs.append(number)
        has_run.set()

    async def drain(count: int) -> float:
        total = len(runs) + count
        await queue.fill(range(len(runs), total))
        finish_housekeeping(url)
        watch = Stopwatch()
        async with queue.working(record):
            await until(lambda: len(runs) >= total)
        return watch.wall()

    async def run_one(_: int) -> None:
        has_run.clear()
        await queue.enqueue(len(runs))
        await has_run.wait()

    with new_database(entrant.name) as url:
        async with open_queue(entrant.name, url) as queue:
            with hold_snapshot(url) if entrant.variant == SNAPSHOT else nullcontext():
                await drain(earlier)
                reading = {DRAIN_RATE: entrant.size / await drain(entrant.size)}
                async with queue.working(record):
                    reading[LONE_JOB] = await _median_time(run_one, 50)
    total = earlier + entrant.size + 50
    require(sorted(runs) == list(range(total)), "a job did not run exactly once")
    return reading


CASES = [
    calls_in_a_transaction,
    slow_flush,
    groups_fall_due,
    history_of_many_tasks,
    beside_a_snapshot,
]

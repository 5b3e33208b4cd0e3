"""Stored jobs, against PgQueuer and Procrastinate.

One PostgreSQL serves the whole run, on a Unix socket, with fsync on and otherwise its defaults.
Each entrant gets a new database. All run on uvloop, as PgQueuer's own command would.
"""

import asyncio
import multiprocessing
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from ..contenders.stored import new_database, open_queue
from ..databases import (
    across_network,
    add_old_runs,
    copy_only_job,
    count_runs,
    finish_housekeeping,
    rename_jobs,
    shared_cluster,
)
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..harness.running import run_on
from ..meters import Stopwatch, peak_memory, percentile
from ..workloads import HOUR, random_delays
from .rows import LATENESS, MEDIAN_LATENESS

DRAIN_RATE = Figure("Drain rate", "jobs/s")
ENQUEUE_RATE = Figure("Enqueue rate", "jobs/s")
PRUNING_RATE = Figure("Pruning rate", "runs/s")
PEAK_MEMORY = Figure("Peak memory", "B")
RENEWAL = Figure("Renewal of all", "ms")

POSTGRES, SQLITE = STORES = ("aiodefer-postgres", "aiodefer-sqlite")

# Variants.
NO_HISTORY, UNSERVED, OLD_RUNS, LARGE = "no-history", "unserved", "old-runs", "large"
REMOTE, KEYED, MANY_TASKS = "1-ms", "keyed", "20-tasks"

_OPTIONS = {NO_HISTORY: {"history": None}, KEYED: {"is_keyed": True}, MANY_TASKS: {"tasks": 20}}

_PATIENCE = 120

_entrant = partial(Entrant, loop="uvloop")
_draining = partial(_entrant, size=20_000)
_enqueuing = partial(_entrant, size=3000)
_filling = partial(_entrant, size=100_000)
_waiting = partial(_entrant, size=100)


@contextmanager
def route(entrant: Entrant, url: str) -> Iterator[str]:
    """The URL by which this entrant reaches the database: across the network, if it is remote."""
    if entrant.variant == REMOTE:
        with across_network(url) as relay:
            yield relay.url
    else:
        yield url


async def _until_all_have_run(runs) -> None:
    give_up_at = time.monotonic() + _PATIENCE
    while 0 in bytes(runs):
        require(time.monotonic() < give_up_at, f"{bytes(runs).count(0)} jobs never ran")
        await asyncio.sleep(0.005)


async def _work(entrant: Entrant, url: str, runs, barrier) -> float:
    """Be one of the workers. Return the time from their common start to the last one's stop."""

    def count_run(number: int) -> None:
        runs[number] += 1

    options = _OPTIONS.get(entrant.variant, {})
    async with open_queue(entrant.name, url, install=False, **options) as queue:
        barrier.wait(_PATIENCE)
        watch = Stopwatch()
        async with queue.working(count_run):
            await _until_all_have_run(runs)
        barrier.wait(_PATIENCE)
        return watch.wall()


async def _add_backlog(entrant: Entrant, url: str, queue) -> None:
    if entrant.variant == OLD_RUNS:
        add_old_runs(url, "report", entrant.backlog)
    elif entrant.variant == UNSERVED:
        await queue.enqueue(0)
        rename_jobs(url, "unserved")
        copy_only_job(url, entrant.backlog - 1, step=-1)
    elif entrant.backlog:
        await queue.enqueue(0, 24 * HOUR)
        copy_only_job(url, entrant.backlog - 1)


@case(
    [
        Row(DRAIN_RATE, _draining(POSTGRES), _draining("PgQueuer"), Target("≥", 1.4)),
        Row(DRAIN_RATE, _draining(POSTGRES, variant=NO_HISTORY), _draining("PgQueuer")),
        Row(
            DRAIN_RATE,
            _draining(POSTGRES, backlog=100_000, variant=UNSERVED),
            _draining(POSTGRES),
            Target("≥", 0.8),
        ),
        Row(DRAIN_RATE, _draining(SQLITE), _draining("PgQueuer")),
        Row(DRAIN_RATE, _draining("Procrastinate", size=500), _draining("PgQueuer")),
    ],
    rounds=2,
    setting=shared_cluster,
)
async def drain(entrant: Entrant) -> Reading:
    """How fast workers drain 20,000 due no-op jobs.

    The jobs are stored beforehand, and the database is then vacuumed, analyzed and checkpointed.
    Each worker is a process. Timing runs from their common start until every job has run and all
    have stopped gracefully, with the outcomes committed. Each job must have run exactly once, and
    the store must hold only the backlog. That is a day away; or, if `unserved`, it is due before
    the jobs and of a task that no worker knows. Procrastinate gets 500 jobs, to save time.
    """
    has_old_runs = entrant.variant == OLD_RUNS
    spawning = multiprocessing.get_context("spawn")
    runs, barrier = spawning.RawArray("B", entrant.size), spawning.Barrier(entrant.workers)
    with new_database(entrant.name) as url, route(entrant, url) as workers_url:
        async with open_queue(entrant.name, url, **_OPTIONS.get(entrant.variant, {})) as queue:
            await _add_backlog(entrant, url, queue)
            await queue.fill(range(entrant.size))
        finish_housekeeping(url)

        work = (entrant, workers_url, runs, barrier)
        others = [
            spawning.Process(target=run_on, args=(entrant.loop, _work, *work), daemon=True)
            for _ in range(entrant.workers - 1)
        ]
        for process in others:
            process.start()
        duration = await _work(*work)
        for process in others:
            process.join()
        async with open_queue(entrant.name, url, install=False) as queue:
            left = await queue.count()
        old_runs, new_runs = count_runs(url) if has_old_runs else (0, entrant.size)
    require(not any(process.exitcode for process in others), "a worker failed")
    require(set(runs) == {1}, "a job ran more than once")
    backlog = 0 if has_old_runs else entrant.backlog
    require(left == backlog, f"{left} rows are left, where {backlog} should be")
    reading = {DRAIN_RATE: entrant.size / duration}
    if has_old_runs:
        require(new_runs == entrant.size, f"{new_runs} of {entrant.size} runs are in the history")
        # A drain of a few turns can be over before the pruner's first deletion.
        require(old_runs < entrant.backlog or entrant.size < 1000, "nothing was pruned")
        reading[PRUNING_RATE] = (entrant.backlog - old_runs) / duration
    return reading


@case(
    (
        Row(DRAIN_RATE, _draining(name, backlog=1_000_000), _draining(name), Target("≥", 0.8))
        for name in STORES
    ),
    (
        Row(DRAIN_RATE, _draining(name, workers=workers), _draining(name))
        for name in STORES
        for workers in (2, 4)
    ),
    rounds=2,
    is_opt_in=True,
    setting=shared_cluster,
)
async def drain_at_scale(entrant: Entrant) -> Reading:
    """As `drain`, with a million rows that are not due, and with several workers."""
    return await drain.measure(entrant)


_pruning = partial(_draining, backlog=1_000_000, variant=OLD_RUNS)


@case(
    [
        Row(DRAIN_RATE, _pruning(POSTGRES), _draining(POSTGRES), Target("≥", 0.8)),
        Row(DRAIN_RATE, _pruning(SQLITE), _draining(SQLITE)),
    ],
    (Row(PRUNING_RATE, _pruning(name)) for name in STORES),
    rounds=2,
    is_opt_in=True,
    setting=shared_cluster,
)
async def drain_while_pruning(entrant: Entrant) -> Reading:
    """As `drain`, with a million runs in the history that are old enough to be pruned.

    The worker must have pruned some of them meanwhile, and recorded each run of its own.
    """
    return await drain.measure(entrant)


@case(
    [
        Row(RENEWAL, _waiting(POSTGRES, variant=LARGE), _waiting(POSTGRES), Target("≤", 2)),
        Row(RENEWAL, _waiting(SQLITE, variant=LARGE), _waiting(SQLITE)),
    ],
    rounds=1,
    is_opt_in=True,
    setting=shared_cluster,
)
async def renewal(entrant: Entrant) -> Reading:
    """How long a worker takes to renew 100 running jobs, whose arguments are 1 MB each or tiny.

    The figure is the median of nine such transactions, commit included. The arguments are random
    hex digits. Renewals are brought forward, so that a long lease need not be waited out.
    """
    from aiodefer.durable import DurableScheduler
    from aiodefer.durable._worker import leases, worker

    take_turn, durations, started, may_end = worker.take_turn, [], [], asyncio.Event()

    def timed_turn(store, turn):
        watch = Stopwatch()
        reply = take_turn(store, turn)
        if len(turn.renewals) == entrant.size and all(reply.renewed):
            durations.append(watch.wall())
        return reply

    async def hold(text: str) -> None:
        started.append(len(text))
        await may_end.wait()

    text = random.Random(0).randbytes(500_000 if entrant.variant == LARGE else 4).hex()
    with new_database(entrant.name) as url:
        jobs = DurableScheduler(url, lease=_PATIENCE)
        jobs.task("hold")(hold)
        await asyncio.gather(*(jobs.schedule(0, hold, text) for _ in range(entrant.size)))
        with (
            patch.object(worker, "take_turn", timed_turn),
            patch.object(leases, "_RENEW_AT", 0.03 / _PATIENCE),
        ):
            async with jobs, asyncio.timeout(_PATIENCE):
                while len(durations) < 9:
                    await asyncio.sleep(0.01)
                may_end.set()
    require(started == [len(text)] * entrant.size, "a job did not start exactly once")
    return {RENEWAL: statistics.median(durations[:9])}


@case(
    [
        Row(ENQUEUE_RATE, _filling(POSTGRES), _filling("PgQueuer"), Target("≥", 1)),
        Row(ENQUEUE_RATE, _filling(SQLITE), _filling("PgQueuer")),
    ],
    rounds=2,
    setting=shared_cluster,
)
async def enqueue_many(entrant: Entrant) -> Reading:
    """How fast one call stores 100,000 jobs: `schedule_many`, or PgQueuer's batch `enqueue`.

    No worker runs. Timing includes making the arguments. A hundred jobs are stored beforehand, and
    afterwards the store must hold every job.
    """
    with new_database(entrant.name) as url:
        async with open_queue(entrant.name, url) as queue:
            await queue.fill(range(100))
            watch = Stopwatch()
            await queue.fill(range(entrant.size))
            duration, peak = watch.wall(), peak_memory()
            stored = await queue.count() - 100
    require(stored == entrant.size, f"{stored} of {entrant.size} jobs were stored")
    return {ENQUEUE_RATE: entrant.size / duration, PEAK_MEMORY: peak}


@case(
    (
        Row(PEAK_MEMORY, _filling(name, size=1_000_000), _filling(name), Target("≤", 1.1))
        for name in STORES
    ),
    rounds=1,
    is_opt_in=True,
    setting=shared_cluster,
)
async def enqueue_a_million(entrant: Entrant) -> Reading:
    """As `enqueue_many`: the process's peak resident set for a million jobs, against 100,000."""
    return await enqueue_many.measure(entrant)


@case(
    [
        Row(ENQUEUE_RATE, _enqueuing(POSTGRES), _enqueuing("Procrastinate"), Target("≥", 3)),
        Row(ENQUEUE_RATE, _enqueuing(POSTGRES), _enqueuing("PgQueuer")),
        Row(ENQUEUE_RATE, _enqueuing(SQLITE), _enqueuing("Procrastinate")),
    ],
    is_opt_in=True,
    setting=shared_cluster,
)
async def enqueue(entrant: Entrant) -> Reading:
    """How fast 50 concurrent tasks store jobs, each awaiting the commit of one before the next.

    No worker runs. The competitors have pools of 10 connections. Fifty jobs are stored before the
    timing, to warm the connections up, and afterwards the store must hold every job.
    """
    producers = 50

    async def produce(numbers: range) -> None:
        for number in numbers:
            await queue.enqueue(number)

    async def store(count: int) -> None:
        await asyncio.gather(*(produce(range(n, count, producers)) for n in range(producers)))

    with new_database(entrant.name) as url:
        async with open_queue(entrant.name, url) as queue:
            await store(producers)
            watch = Stopwatch()
            await store(entrant.size)
            duration = watch.wall()
            stored = await queue.count() - producers
    require(stored == entrant.size, f"{stored} of {entrant.size} jobs were stored")
    return {ENQUEUE_RATE: entrant.size / duration}


@case(
    [
        Row(LATENESS, _waiting(POSTGRES), _waiting("PgQueuer"), Target("≤", 1)),
        Row(LATENESS, _waiting(SQLITE), _waiting("PgQueuer")),
    ],
    (Row(MEDIAN_LATENESS, _waiting(name), _waiting("PgQueuer")) for name in STORES),
    rounds=2,
    is_opt_in=True,
    setting=shared_cluster,
)
async def stored_lateness(entrant: Entrant) -> Reading:
    """Lateness of jobs that are stored a second ahead, on an otherwise idle worker.

    A producer with connections of its own stores 100 jobs, with random pauses of up to 40 ms.
    Lateness runs from the wall clock just before the call, plus the second, to the task's first
    line. No job may be early. PgQueuer sleeps at least 0.1 s between looks, by default.
    """
    runs, dues, latenesses = bytearray(entrant.size), {}, []

    def record(number: int) -> None:
        latenesses.append(time.time() - dues[number])
        runs[number] += 1

    with new_database(entrant.name) as url:
        async with (
            open_queue(entrant.name, url) as producer,
            open_queue(entrant.name, url, install=False) as consumer,
            consumer.working(record),
        ):
            for number, pause in enumerate(random_delays(entrant.size, 0, 0.04)):
                await asyncio.sleep(pause)
                dues[number] = time.time() + 1
                await producer.enqueue(number, 1)
            await _until_all_have_run(runs)
    require(set(runs) == {1}, "a job ran more than once")
    require(min(latenesses) >= 0, "a job started early")
    return {LATENESS: percentile(latenesses, 99), MEDIAN_LATENESS: percentile(latenesses, 50)}


CASES = [
    drain,
    drain_at_scale,
    drain_while_pruning,
    renewal,
    enqueue,
    enqueue_many,
    enqueue_a_million,
    stored_lateness,
]

"""Stored jobs, against PgQueuer and Procrastinate.

One PostgreSQL serves the whole run, on a Unix socket, with fsync on and otherwise its defaults.
Each entrant gets a new database. All run on uvloop, as PgQueuer's own command would.
"""

import asyncio
import multiprocessing
import time
from functools import partial

from ..contenders.stored import new_database, open_queue
from ..databases import copy_only_job, finish_housekeeping, shared_cluster
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..harness.running import run_on
from ..meters import Stopwatch, percentile
from ..workloads import HOUR, random_delays
from .rows import LATENESS, MEDIAN_LATENESS

DRAIN_RATE = Figure("Drain rate", "jobs/s")
ENQUEUE_RATE = Figure("Enqueue rate", "jobs/s")

POSTGRES, SQLITE = STORES = ("aiodefer-postgres", "aiodefer-sqlite")

_PATIENCE = 120

_entrant = partial(Entrant, loop="uvloop")
_draining = partial(_entrant, size=20_000)
_enqueuing = partial(_entrant, size=3000)
_waiting = partial(_entrant, size=100)


async def _until_all_have_run(runs) -> None:
    give_up_at = time.monotonic() + _PATIENCE
    while 0 in bytes(runs):
        require(time.monotonic() < give_up_at, f"{bytes(runs).count(0)} jobs never ran")
        await asyncio.sleep(0.005)


async def _work(name: str, url: str, runs, barrier) -> float:
    """Be one of the workers. Return the time from their common start to the last one's stop."""

    def count_run(number: int) -> None:
        runs[number] += 1

    async with open_queue(name, url, install=False) as queue:
        barrier.wait(_PATIENCE)
        watch = Stopwatch()
        async with queue.working(count_run):
            await _until_all_have_run(runs)
        barrier.wait(_PATIENCE)
        return watch.wall()


@case(
    [
        Row(DRAIN_RATE, _draining(POSTGRES), _draining("PgQueuer"), Target("≥", 1)),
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
    the store must hold only the rows that are not due, which are a day away. Procrastinate gets
    500 jobs, to save time.
    """
    spawning = multiprocessing.get_context("spawn")
    runs, barrier = spawning.RawArray("B", entrant.size), spawning.Barrier(entrant.workers)
    with new_database(entrant.name) as url:
        async with open_queue(entrant.name, url) as queue:
            if entrant.backlog:
                await queue.enqueue(0, 24 * HOUR)
                copy_only_job(url, entrant.backlog - 1)
            await queue.fill(range(entrant.size))
        finish_housekeeping(url)

        work = (entrant.name, url, runs, barrier)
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
    require(not any(process.exitcode for process in others), "a worker failed")
    require(set(runs) == {1}, "a job ran more than once")
    require(left == entrant.backlog, f"{left} rows are left, where {entrant.backlog} should be")
    return {DRAIN_RATE: entrant.size / duration}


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


@case(
    [
        Row(ENQUEUE_RATE, _enqueuing(POSTGRES), _enqueuing("Procrastinate"), Target("≥", 3)),
        Row(ENQUEUE_RATE, _enqueuing(POSTGRES), _enqueuing("PgQueuer")),
        Row(ENQUEUE_RATE, _enqueuing(SQLITE), _enqueuing("Procrastinate")),
    ],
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


CASES = [drain, drain_at_scale, enqueue, stored_lateness]

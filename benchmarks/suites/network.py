"""What a stored job costs when its database is across a network. The setting is `durable`'s.

A `1-ms` entrant reaches PostgreSQL through a relay on loopback, which holds every byte for a
millisecond each way. The relay also counts round trips and statements. SQLite's rows have no
targets: they are there for `--before`.
"""

import asyncio
import multiprocessing
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from statistics import median, median_high

from ..contenders.stored import new_database, open_queue
from ..databases import across_network, finish_housekeeping, shared_cluster
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..harness.running import run_on
from ..meters import Stopwatch
from ..workloads import HOUR, random_delays
from .durable import DRAIN_RATE, KEYED, MANY_TASKS, POSTGRES, REMOTE, SQLITE, drain, route
from .stored_limits import new_scheduler, until

LATENCY = Figure("From schedule to the task", "ms")
CALL = Figure("One schedule", "ms")
STATEMENTS = Figure("Statements for a lone job")
STORING = Figure("Round trips: schedule")
STORING_KEYED = Figure("Round trips: schedule with a key")
CLAIMING = Figure("Round trips: a plain turn that claims")
ENDING = Figure("Round trips: a plain turn that ends a run")
RETRYING = Figure("Round trips: a turn that stores a retry")

# A variant.
NEIGHBOURS = "neighbours"

# Jobs that are not measured, so that connections are open and statements are prepared.
_WARM_UP = 8
_PATIENCE = 60

_entrant = partial(Entrant, loop="uvloop")
_network_case = partial(case, is_opt_in=True, setting=shared_cluster)


def _against_pgqueuer(
    figure: Figure, size: int, targets: dict[str, Target], *, has_sqlite: bool = True
) -> Iterator[Row]:
    """The rows for each variant in `targets`. PgQueuer gets the same variant."""
    for variant, target in targets.items():
        entrant = partial(_entrant, size=size, variant=variant)
        yield Row(figure, entrant(POSTGRES), entrant("PgQueuer"), target)
        if has_sqlite and variant != REMOTE:
            yield Row(figure, entrant(SQLITE), entrant("PgQueuer"))


async def _work(name: str, url: str, options: dict, starts, pipe) -> None:
    """Be a worker until the pipe is closed, and note in `starts` when each job starts."""

    def note_start(number: int) -> None:
        starts[number] = time.monotonic()  # All processes share this clock.

    async with open_queue(name, url, install=False, **options) as queue, queue.working(note_start):
        pipe.send("ready")
        with suppress(EOFError):
            await asyncio.to_thread(pipe.recv)


@asynccontextmanager
async def _workers(entrant: Entrant, url: str, jobs: int, **options) -> AsyncIterator:
    """Run the entrant's workers, each in a process. Gives each job's start time, or 0 till then."""
    spawning = multiprocessing.get_context("spawn")
    starts, workers = spawning.RawArray("d", jobs), {}
    try:
        for _ in range(entrant.workers):
            near, far = spawning.Pipe()
            work = (entrant.loop, _work, entrant.name, url, options, starts, far)
            workers[near] = spawning.Process(target=run_on, args=work, daemon=True)
            workers[near].start()
            far.close()
        for pipe in workers:
            await asyncio.to_thread(pipe.recv)
        yield starts
    finally:
        for pipe in workers:
            pipe.close()
        for process in workers.values():
            process.join(_PATIENCE)
    require(all(process.exitcode == 0 for process in workers.values()), "a worker failed")


async def _until_quiet(relay, pause: float) -> None:
    """Wait until no client has sent a statement for that long."""
    seen = None
    while seen != relay.statements:
        seen = relay.statements
        await asyncio.sleep(pause)


@_network_case(
    _against_pgqueuer(
        LATENCY, 30, {REMOTE: Target("≤", 1.3), "": Target("≤", 1.3)}, has_sqlite=False
    )
)
async def latency(entrant: Entrant) -> Reading:
    """The median time from just before `schedule` to the task's first line, in another process.

    Jobs come one at a time, with pauses in which the worker falls idle. At 1 ms, both the producer
    and the worker are across the network. On SQLite this would measure only `poll_interval`.
    """
    count, latencies = _WARM_UP + entrant.size, []
    with new_database(entrant.name) as direct, route(entrant, direct) as url:
        async with open_queue(entrant.name, url) as queue, _workers(entrant, url, count) as starts:
            for number, pause in enumerate(random_delays(count, 0.04, 0.06)):
                began = time.monotonic()
                await queue.enqueue(number)
                await until(partial(starts.__getitem__, number), 0.02)
                latencies.append(starts[number] - began)
                await asyncio.sleep(pause)
    return {LATENCY: median(latencies[_WARM_UP:])}


@_network_case(_against_pgqueuer(CALL, 100, {REMOTE: Target("≤", 1.4), "": Target("≤", 1.6)}))
async def one_schedule(entrant: Entrant) -> Reading:
    """The median time of one `schedule`, commit included, with no other caller and no worker."""
    count, durations = _WARM_UP + entrant.size, []
    with new_database(entrant.name) as direct, route(entrant, direct) as url:
        async with open_queue(entrant.name, url) as queue:
            for number in range(count):
                watch = Stopwatch()
                await queue.enqueue(number)
                durations.append(watch.wall())
            stored = await queue.count()
    require(stored == count, f"{stored} of {count} jobs were stored")
    return {CALL: median(durations[_WARM_UP:])}


@_network_case(
    (
        Row(figure, _entrant(POSTGRES, 7), target=Target("≤", bound, "value"))
        for figure, bound in {
            STORING: 1,
            STORING_KEYED: 2,
            CLAIMING: 1,
            ENDING: 1,
            RETRYING: 4,
        }.items()
    ),
    rounds=1,
)
async def round_trips(entrant: Entrant) -> Reading:
    """The round trips of a `schedule` and of a worker's turn, as the relay counts them.

    The producer and the worker have a relay each. A claim is counted up to the task's first line,
    and an end from the task's last line until the worker is quiet. The worker does not poll, and
    the median leaves out its heartbeats and the preparing of statements.
    """
    from aiodefer import Retry
    from aiodefer.durable import DurableScheduler

    trips, started, may_end = defaultdict(list), asyncio.Queue(), asyncio.Semaphore(0)

    def build(url: str, **options):
        jobs = DurableScheduler(url, **options)

        @jobs.task("hold", retry=Retry(attempts=2, backoff=HOUR))
        async def hold(fails: bool) -> None:
            started.put_nowait(working.round_trips)
            await may_end.acquire()
            if fails:
                raise RuntimeError("to be retried")

        return jobs, hold

    async def store(figure: Figure, delay: float, *, fails: bool = False, **options) -> None:
        before = storing.round_trips
        await producer.schedule(delay, task, fails, **options)
        trips[figure].append(storing.round_trips - before)

    async def run_job(ending: Figure) -> None:
        before = working.round_trips
        await store(STORING, 0, fails=ending == RETRYING)
        trips[CLAIMING].append(await started.get() - before)
        await _until_quiet(working, 0.03)
        before = working.round_trips
        may_end.release()
        await until(lambda: working.round_trips > before)
        await _until_quiet(working, 0.03)
        trips[ending].append(working.round_trips - before)

    with (
        new_database(entrant.name) as url,
        across_network(url) as storing,
        across_network(url) as working,
    ):
        producer, task = build(storing.url, worker=False)
        async with producer, build(working.url, poll_interval=HOUR)[0], asyncio.timeout(_PATIENCE):
            await _until_quiet(working, 0.2)
            for ending in (ENDING, RETRYING):
                for _ in range(_WARM_UP + entrant.size):
                    await run_job(ending)
            for number in range(_WARM_UP + entrant.size):
                await store(STORING_KEYED, HOUR, key=str(number))
            pending = (await producer.statistics()).pending
    require(pending == 2 * (_WARM_UP + entrant.size), "a retry or a keyed job was not stored")
    return {figure: median_high(counts[_WARM_UP:]) for figure, counts in trips.items()}


_DRAIN_TARGETS = {
    REMOTE: Target("≥", 1.4),
    "": Target("≥", 1.4),
    KEYED: Target("≥", 1.1),
    MANY_TASKS: Target("≥", 1.25),
}


@_network_case(_against_pgqueuer(DRAIN_RATE, 10_000, _DRAIN_TARGETS), rounds=2)
async def drains(entrant: Entrant) -> Reading:
    """As `drain`, with 10,000 jobs: at 1 ms, local, each with a key, and shared among 20 tasks.

    PgQueuer's keys are its `dedupe_key`, and its tasks are entrypoints.
    """
    return await drain.measure(entrant)


_draining = partial(_entrant, size=10_000)


@_network_case(
    (
        Row(DRAIN_RATE, _draining(name, variant=NEIGHBOURS), _draining(name), target)
        for name, target in ((POSTGRES, Target("≥", 0.8)), (SQLITE, None))
    ),
    rounds=2,
)
async def drain_with_neighbours(entrant: Entrant) -> Reading:
    """How fast a worker drains plain jobs while its other tasks use a priority, a limit, a pause.

    Every 50 ms an urgent job is stored. The limit lets one job run at a time, for 50 ms, and 200
    older jobs wait for it. As many are paused. Timing runs from the worker's start until the last
    plain job has run.
    """
    from aiodefer import Limit

    runs, neighbours = [], set()

    async def report(number: int) -> None:
        runs.append(number)

    async def urgent() -> None:
        neighbours.add("urgent")

    async def limited() -> None:
        neighbours.add("limited")
        await asyncio.sleep(0.05)

    async def paused() -> None:
        neighbours.add("paused")

    async def store_urgent_jobs() -> None:
        while has_neighbours and len(runs) < entrant.size:
            await jobs.schedule(0, urgent, priority=1)
            await asyncio.sleep(0.05)

    has_neighbours = entrant.variant == NEIGHBOURS
    with new_database(entrant.name) as url:
        jobs = new_scheduler(url)
        jobs.task("report")(report)
        if has_neighbours:
            jobs.task("urgent")(urgent)
            jobs.task("limited", limit=Limit("narrow", concurrency=1))(limited)
            jobs.task("paused")(paused)
            await jobs.pause_task("paused")
            await jobs.schedule(0, urgent, priority=1)
            for task in (limited, paused):
                await jobs.schedule_many(0, task, [()] * 200)
        await jobs.schedule_many(0, report, zip(range(entrant.size)))
        finish_housekeeping(url)

        watch = Stopwatch()
        async with jobs, asyncio.TaskGroup() as group:
            group.create_task(store_urgent_jobs())
            await until(lambda: len(runs) >= entrant.size)
            duration = watch.wall()
    require(sorted(runs) == list(range(entrant.size)), "a job did not run exactly once")
    expected = {"urgent", "limited"} if has_neighbours else set()
    require(neighbours == expected, f"the neighbours that ran are {sorted(neighbours)}")
    return {DRAIN_RATE: entrant.size / duration}


@_network_case(
    [Row(STATEMENTS, _entrant(POSTGRES, 40, workers=8), _entrant(POSTGRES, 40), Target("≤", 2))],
    rounds=1,
)
async def lone_job(entrant: Entrant) -> Reading:
    """The statements that one job costs beside eight idle workers, against one.

    Each worker is a process, at 1 ms, with the default options. Jobs come one at a time, and the
    count includes their `schedule`. What the workers send in as long a time with no jobs, which is
    their polls and heartbeats, is taken off.
    """
    with new_database(entrant.name) as url, across_network(url) as relay:
        async with (
            open_queue(entrant.name, relay.url) as queue,
            _workers(entrant, relay.url, entrant.size) as starts,
        ):
            await _until_quiet(relay, 0.05)
            before, watch = relay.statements, Stopwatch()
            for number in range(entrant.size):
                await queue.enqueue(number)
                await until(partial(starts.__getitem__, number))
                await asyncio.sleep(0.08)
            busy, before = relay.statements - before, relay.statements
            await asyncio.sleep(watch.wall())
            idle = relay.statements - before
            left = await queue.count()
    require(left == 0, f"{left} jobs are left")
    return {STATEMENTS: (busy - idle) / entrant.size}


CASES = [latency, one_schedule, round_trips, drains, drain_with_neighbours, lone_job]

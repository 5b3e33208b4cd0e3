"""Work of several saved steps, against DBOS. The setting is `durable`'s.

`contenders.workflows` says how each side is set up. DBOS takes part twice, with `async` and with
`sync` workflows, and a target must be met against both. SQLite's rows have no targets.
"""

import asyncio
import gc
from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

from ..contenders.stored import new_database
from ..contenders.workflows import ASYNC, SYNC, open_workflows
from ..databases import (
    copy_only_sleeper,
    count_steps,
    finish_housekeeping,
    new_postgres_database,
    shared_cluster,
)
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..meters import Stopwatch, resident_bytes
from ..workloads import HOUR
from .durable import DRAIN_RATE, POSTGRES, SQLITE
from .stored_limits import new_scheduler, until

WORKFLOW_RATE = Figure("Workflow rate", "jobs/s")
DURATION = Figure("From start to result", "ms")
WORKER_MEMORY = Figure("The worker's memory", "B")
TIME_PER_JOB = Figure("Time for each job", "µs")
REPLAY_READS = Figure("Reads of steps: to replay them")
ALL_READS = Figure("Reads of steps: from waking to the end")
REPLAY = Figure("Replaying the saved steps", "ms")

# A variant.
PLAIN = "plain"

_PATIENCE = 240

_entrant = partial(Entrant, loop="uvloop")
_steps_case = partial(case, rounds=2, is_opt_in=True, setting=shared_cluster)


def _against_dbos(figure: Figure, size: int, target: Target) -> Iterator[Row]:
    for name, bound in ((POSTGRES, target), (SQLITE, None)):
        for variant in (SYNC, ASYNC):
            yield Row(figure, _entrant(name, size), _entrant("DBOS", size, variant=variant), bound)


def _on_stores(target: Target | None = None) -> tuple[tuple[str, Target | None], ...]:
    return (POSTGRES, target), (SQLITE, None)


async def _time_workflows(entrant: Entrant, count: int, length: int) -> float:
    """Time `count` workflows of `length` steps, after a few that warm the connections up."""
    runs, numbers = [], range(count)

    def note_step(number: int, index: int) -> None:
        runs.append((number, index))

    database = new_postgres_database() if entrant.name == "DBOS" else new_database(entrant.name)
    with database as url:
        async with (
            open_workflows(entrant.name, url, length, note_step, entrant.variant) as workflows,
            asyncio.timeout(_PATIENCE),
        ):
            await workflows.run(numbers[:20])
            runs.clear()
            watch = Stopwatch()
            ids = await workflows.run(numbers)
            duration = watch.wall()
            results = await workflows.results(ids)
    expected = [(number, index) for number in numbers for index in range(length)]
    require(sorted(runs) == expected, "a step did not run exactly once")
    require(results == [number + length for number in numbers], "a stored result is wrong")
    return duration


@_steps_case(_against_dbos(WORKFLOW_RATE, 1000, Target("≥", 3)))
async def many_workflows(entrant: Entrant) -> Reading:
    """How fast one process runs 1,000 workflows of five steps each.

    Each is started by a call of its own. Timing runs from the first such call until the last
    outcome is committed. Each step must have run exactly once, and each stored result be right.
    """
    return {WORKFLOW_RATE: entrant.size / await _time_workflows(entrant, entrant.size, 5)}


@_steps_case(_against_dbos(DURATION, 200, Target("≤", 1)))
async def long_workflow(entrant: Entrant) -> Reading:
    """How long one workflow of 200 steps in a row takes, timed and checked as `many_workflows`."""
    return {DURATION: await _time_workflows(entrant, 1, entrant.size)}


async def _until_idle(jobs, *, pending: int) -> None:
    """Wait until the store holds that many pending jobs, and none that is running."""
    async with asyncio.timeout(_PATIENCE):
        while (counts := await jobs.statistics()).running or counts.pending != pending:
            require(not counts.failed, "a job has failed")
            await asyncio.sleep(0.005)


_draining = partial(_entrant, size=20_000)


@_steps_case(
    Row(figure, _draining(name, backlog=100_000), _draining(name), bound)
    for figure, target in ((DRAIN_RATE, Target("≥", 0.9)), (WORKER_MEMORY, None))
    for name, bound in _on_stores(target)
)
async def sleepers(entrant: Entrant) -> Reading:
    """What 100,000 sleeping workflows cost a worker that drains 20,000 plain jobs, against none.

    One workflow runs a step and sleeps for a day, and its rows are copied in SQL. Timing runs from
    the worker's start until the last plain job has run, and its resident set is read then. One
    sleeper is woken afterwards, and must go on from its saved step. The others must sleep on.
    """
    from aiodefer.durable import steps

    runs, preparations, woken = [], [], []

    async def report(number: int) -> None:
        runs.append(number)

    async def prepare() -> str:
        preparations.append(None)
        return "prepared"

    async def sleeper() -> None:
        answer = await steps.run("prepare", prepare)
        await steps.sleep("rest", 24 * HOUR)
        woken.append(answer)

    def build():
        jobs = new_scheduler(url)
        jobs.task("report")(report)
        jobs.task("sleeper")(sleeper)
        return jobs

    async def wake(key: str, *, others: int) -> None:
        require(await jobs.run_now(key), f"{key} was not asleep")
        await _until_idle(jobs, pending=others)

    with new_database(entrant.name) as url:
        async with build() as jobs:
            await jobs.schedule(0, sleeper, key="sleeper")
            await until(lambda: preparations)
            await _until_idle(jobs, pending=1)
            if not entrant.backlog:
                await wake("sleeper", others=0)
        if entrant.backlog:
            copy_only_sleeper(url, entrant.backlog - 1)
        jobs = build()
        await jobs.schedule_many(0, report, zip(range(entrant.size)))
        finish_housekeeping(url)
        gc.collect()

        watch = Stopwatch()
        async with jobs:
            await until(lambda: len(runs) >= entrant.size)
            reading = {DRAIN_RATE: entrant.size / watch.wall(), WORKER_MEMORY: resident_bytes()}
            await _until_idle(jobs, pending=entrant.backlog)
            require(count_steps(url) == 2 * entrant.backlog, "the sleepers lack their steps")
            if entrant.backlog:
                key = "sleeper:1" if entrant.backlog > 1 else "sleeper"
                await wake(key, others=entrant.backlog - 1)
    require(sorted(runs) == list(range(entrant.size)), "a job did not run exactly once")
    require(woken == ["prepared"] and len(preparations) == 1, "a sleeper did not resume rightly")
    return reading


_gathering = partial(_entrant, size=10_000)


@_steps_case(
    (
        Row(DRAIN_RATE, _gathering(name), _gathering(name, variant=PLAIN), target)
        for name, target in _on_stores(Target("≥", 0.6))
    ),
    (
        Row(TIME_PER_JOB, _gathering(name, size=100_000), _gathering(name))
        for name, _ in _on_stores()
    ),
)
async def gather(entrant: Entrant) -> Reading:
    """How fast a `gather` of 10,000 children ends, against a drain of as many plain jobs.

    A gather is timed from the parent's first line until its outcome is committed, so that includes
    storing the children and reading their results. The `plain` jobs are stored beforehand, and are
    timed from the worker's start to its stop. If a gather is linear, a child takes as long among
    100,000 as among 10,000.
    """
    from aiodefer.durable import steps

    runs, watches, answers, numbers = [], [], [], range(entrant.size)

    async def double(number: int) -> int:
        runs.append(number)
        return 2 * number

    async def parent() -> None:
        watches.append(Stopwatch())
        answers.append(await steps.gather("double", double, zip(numbers)))

    with new_database(entrant.name) as url:
        jobs = new_scheduler(url)
        jobs.task("double")(double)
        jobs.task("parent")(parent)
        if is_plain := entrant.variant == PLAIN:
            await jobs.schedule_many(0, double, zip(numbers))
            finish_housekeeping(url)
            watches.append(Stopwatch())
        else:
            await jobs.schedule(0, parent)
        async with jobs:
            await until(lambda: len(runs) >= entrant.size if is_plain else answers)
        duration = watches[0].wall()
        counts = await jobs.statistics()
    require(sorted(runs) == list(numbers), "a job did not run exactly once")
    require(is_plain or answers == [[2 * n for n in numbers]], "the parent's results are wrong")
    require(not counts.pending + counts.running + counts.failed, "jobs are left")
    return {DRAIN_RATE: entrant.size / duration, TIME_PER_JOB: duration / entrant.size}


@_steps_case(
    (
        Row(figure, _entrant(name, 1000), target=bound)
        for figure, target in (
            (REPLAY_READS, Target("≤", 1, "value")),
            (ALL_READS, None),
            (REPLAY, None),
        )
        for name, bound in _on_stores(target)
    ),
    rounds=1,
)
async def resume(entrant: Entrant) -> Reading:
    """How many statements read `aiodefer_steps` when a job with 1,000 saved steps goes on.

    The job sleeps after its steps, and `run_now` wakes it. The replay runs from the task's first
    line to the last saved answer, and its one read loads all the job's steps. The wider count runs
    from before `run_now` until the job has ended. It adds the reads of the sleep's own row.
    """
    from aiodefer.durable import steps
    from aiodefer.durable._store.statements import Statements

    ask, reads, runs, replays, answers = Statements.ask, [], [], [], []

    def ask_and_note(statements, sql: str, /, **values):
        if "FROM aiodefer_steps" in sql.replace("DELETE FROM", ""):
            reads.append(sql)
        return ask(statements, sql, **values)

    async def double(number: int) -> int:
        runs.append(number)
        return 2 * number

    async def workflow() -> None:
        before, watch = len(reads), Stopwatch()
        doubles = [await steps.run(f"double-{n}", double, n) for n in range(entrant.size)]
        replays.append({REPLAY: watch.wall(), REPLAY_READS: len(reads) - before})
        await steps.sleep("rest", HOUR)
        answers.append(doubles)

    with new_database(entrant.name) as url, patch.object(Statements, "ask", ask_and_note):
        jobs = new_scheduler(url)
        jobs.task("workflow")(workflow)
        async with jobs:
            await jobs.schedule(0, workflow, key="workflow")
            await until(lambda: replays)
            await _until_idle(jobs, pending=1)
            reads.clear()
            require(await jobs.run_now("workflow"), "the job was not asleep")
            await _until_idle(jobs, pending=0)
    require(runs == list(range(entrant.size)), "a step did not run exactly once")
    require(answers == [[2 * number for number in runs]], "a saved answer is wrong")
    require(len(replays) == 2 and replays[1][REPLAY_READS], "the replay's reads were not seen")
    return {**replays[1], ALL_READS: len(reads)}


CASES = [many_workflows, long_workflow, sleepers, gather, resume]

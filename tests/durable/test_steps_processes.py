"""Workflows on real worker processes, which are killed and frozen.

AIODEFER_TEST_FAULTS sets how many kills and freezes there are. Each comes with five workflows, so
200 is the full size. With `-s`, a test prints its figures.
"""

import multiprocessing
import os
import random
import re
import signal
import time
import uuid
from collections import Counter, defaultdict

import anyio
import pytest

from aiodefer.durable import DurableScheduler, StoreError

from .databases import Postgres
from .support import ONE_LOOP, eventually
from .workflows import declare_workflow, expected_result, work

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]

FAULTS = int(os.environ.get("AIODEFER_TEST_FAULTS", 2))
PER_FAULT, WIDTH = 5, 2
LEASE, WORKERS = (1, 2) if FAULTS < 10 else (3, 4)


def start(workers, db, lease=60, step_seconds=0):
    """Fork a worker from a process that has done the imports, which take longer than its life."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["psycopg", "anyio._backends._asyncio", work.__module__])
    process = context.Process(target=work, args=(db.url, workers.directory, lease, step_seconds))
    process.start()
    workers.callback(kill, process)
    return process


def kill(process):
    process.kill()
    process.join()


def values(workers, kind):
    """All the values that the journal has for each label."""
    found = defaultdict(set)
    for line in workers.labels(kind):
        label, value = line.split("=")
        found[label].add(value)
    return found


def runners(workers, offset):
    """The process of each step that has run since the journal had this size."""
    with workers.journal.open("rb") as journal:
        journal.seek(offset)
        return [int(pid) for pid in re.findall(rb"ran \S+ (\d+)\n", journal.read())]


def check_journal(workers, numbers, width):
    results = values(workers, "result")
    for number in numbers:
        assert results[str(number)] == {expected_result(number, width)}, number
    for kind in ("answer", "child"):  # No step was saved twice, and no child stored twice.
        assert {label: each for label, each in values(workers, kind).items() if len(each) > 1} == {}


def leftovers(db):
    tables = ("aiodefer_jobs", "aiodefer_steps", "aiodefer_children")
    return [row for table in tables for row in db.execute(f"SELECT * FROM {table}")]


def deadlocks_since(cluster, offset):
    return (cluster.directory / "log").read_bytes()[offset:].count(b"deadlock detected")


async def insist(call, *args, **options):
    """A frozen worker may hold a lock for longer than a caller waits."""
    for _ in range(10):
        try:
            return await call(*args, **options)
        except StoreError:
            await anyio.sleep(0.1)
    return await call(*args, **options)


@pytest.mark.timeout(120 + 5 * FAULTS)
@pytest.mark.existing_store
@pytest.mark.parametrize("setup", ["sqlite", "postgres", "pooled"])
async def test_workflows_end_with_the_right_results_under_kills_and_freezes(
    request, workers, setup
):
    db, draw, figures = request.getfixturevalue(setup), random.Random(0), Counter()
    began_at, awake = time.monotonic(), {}

    def add_worker():
        process = start(workers, db, LEASE, step_seconds=0.05)
        awake[process.pid] = process

    async def busy_worker():
        """A worker that has just begun a step."""
        await eventually(lambda: has_at_most(8 * PER_FAULT))  # So the faults meet every stage.
        seen = workers.journal.stat().st_size
        for number in range(figures["workflows"], figures["workflows"] + PER_FAULT):
            await insist(jobs.schedule, 0, workflow, number, WIDTH, key=str(number))
            await insist(jobs.send, str(number), "bonus", -number)
        figures["workflows"] += PER_FAULT
        pids = await eventually(lambda: [pid for pid in runners(workers, seen) if pid in awake])
        await anyio.sleep(draw.uniform(0, 0.15))
        return awake.pop(pids[-1])

    async def freeze(process, seconds):
        os.kill(process.pid, signal.SIGSTOP)
        await anyio.sleep(seconds)
        os.kill(process.pid, signal.SIGCONT)
        awake[process.pid] = process

    async def has_at_most(count):
        """Retry the failed jobs, and say whether no more workflows than this are unfinished."""
        for job in await insist(jobs.jobs, state="failed"):
            has_lapsed = "lapsed 3 times" in job.last_error
            assert has_lapsed or "did not succeed" in job.last_error, job.last_error
            if await insist(jobs.retry, job.id):
                figures["retried after lapses" if has_lapsed else "retried for a child"] += 1
        return await insist(jobs.count, name="workflow") <= count

    async with DurableScheduler(db.url, worker=False) as jobs:
        workflow = declare_workflow(jobs)
        for _ in range(WORKERS):
            add_worker()
        async with anyio.create_task_group() as group:
            for fault in range(FAULTS):
                victim = await busy_worker()
                if fault % 2:
                    kill(victim)
                    add_worker()
                else:
                    group.start_soon(freeze, victim, draw.uniform(0.1, 1.4) * LEASE)
                figures["kills" if fault % 2 else "freezes"] += 1
        await eventually(lambda: has_at_most(0))
    assert all(process.is_alive() for process in awake.values())
    workers.close()

    check_journal(workers, range(FAULTS * PER_FAULT), WIDTH)
    assert leftovers(db) == []
    assert "unexpected error" not in workers.log()
    assert "deadlock" not in workers.log()
    figures["steps"] = len(values(workers, "answer"))
    figures["runs of steps"] = len(workers.events("ran"))
    figures["children"] = len(values(workers, "child"))
    print(setup, dict(figures), f"{time.monotonic() - began_at:.0f} s")


@pytest.mark.timeout(120 + 5 * FAULTS)
async def test_workers_that_end_children_of_the_same_parents_never_deadlock(cluster, workers):
    db = Postgres(cluster.url(), f"test_{uuid.uuid4().hex}")
    offset, width = (cluster.directory / "log").stat().st_size, 20
    async with DurableScheduler(db.url, worker=False) as jobs:
        workflow = declare_workflow(jobs)
        processes = [start(workers, db) for _ in range(3)]
        await eventually(lambda: len(workers.events("worker")) == len(processes))
        for first in range(0, max(1, FAULTS // 10) * 8, 8):
            await jobs.pause_task("part")
            numbers = range(first, first + 8)
            for number in numbers:
                await jobs.schedule(0, workflow, number, width, key=str(number))
            parts = "SELECT count(*) FROM aiodefer_jobs WHERE name = 'part'"
            await eventually(lambda: db.execute(parts) == [(8 * width,)])  # noqa: B023
            # Shuffled, so that each turn ends children of several parents, in any order.
            db.execute(
                "UPDATE aiodefer_jobs SET due_at = 1 + id * 7919 % 101,"
                " visible_at = 1 + id * 7919 % 101 WHERE name = 'part'"
            )
            await jobs.resume_task("part")
            for number in numbers:  # Callers lock the parents too, and then their children.
                await anyio.sleep(0.02)
                if number % 4:
                    assert await jobs.send(str(number), "bonus", -number)
                else:
                    await jobs.cancel(str(number))
            await eventually(lambda: db.count() == 0)
            check_journal(workers, [number for number in numbers if number % 4], width)
    workers.close()
    assert deadlocks_since(cluster, offset) == 0
    assert len({pid for _, _, pid in workers.events("child")}) > 1
    assert leftovers(db) == []
    db.drop()

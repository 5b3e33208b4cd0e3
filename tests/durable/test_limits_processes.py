"""Limits that real worker processes share."""

import random
from collections import Counter
from datetime import timedelta

import pytest

from aiodefer.durable import DurableScheduler

from .limited_service import CONCURRENCY, PER, RATE, declare_tasks
from .support import ONE_LOOP, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]


def start(workers, db, **settings):
    command = ["-m", "aiodefer", "worker", "tests.durable.limited_service:jobs"]
    return workers.spawn(command, URL=db.url, DIRECTORY=workers.directory, **settings)


@pytest.fixture(params=["sqlite", "postgres", "pooled"])
def store(request):
    return request.getfixturevalue(request.param)


async def test_four_workers_take_many_groups_at_once_and_exceed_no_limit(store, workers):
    hosts = [f"host-{number % 8}" for number in range(400)]
    random.Random(0).shuffle(hosts)  # So that batches meet the groups in different orders.
    for _ in range(4):
        start(workers, store)
    await workers.have_started(4)
    async with DurableScheduler(store.url, worker=False) as jobs:
        tasks = declare_tasks(jobs)
        await jobs.schedule_many(0, tasks.fetch, [(host, "gate") for host in hosts])
        await eventually(lambda: len(workers.events("start")) >= 8 * CONCURRENCY)
        await jobs.schedule_many(0, tasks.send, [()] * 30)
        workers.open_gate("gate")
        await eventually(lambda: store.count() == 0)
        starts = sorted(run.started_at for run in await jobs.history(name="send"))

    running = Counter()
    for kind, host, _ in workers.events():
        running[host] += 1 if kind == "start" else -1
        assert running[host] <= CONCURRENCY
    assert sorted(workers.labels("end")) == sorted(hosts)
    assert len({pid for *_, pid in workers.events()}) > 1
    assert len(starts) == 30
    assert min(b - a for a, b in zip(starts, starts[RATE:], strict=False)) >= timedelta(seconds=PER)
    assert "deadlock" not in workers.log()
    assert store.execute("SELECT * FROM aiodefer_waitlists") == []


async def test_a_killed_workers_places_come_back_when_its_leases_lapse(db, workers):
    async with DurableScheduler(db.url, worker=False) as jobs:
        tasks = declare_tasks(jobs)
        await jobs.schedule_many(0, tasks.fetch, [("host", "gate")] * 5)
        victim = start(workers, db, LEASE=3)
        await eventually(lambda: len(workers.events("start")) >= CONCURRENCY)
        victim.kill()
        victim.wait()
        [(lapse,)] = db.execute("SELECT min(visible_at) FROM aiodefer_jobs WHERE state = 'running'")
        workers.open_gate("gate")
        start(workers, db)
        await eventually(lambda: db.count() == 0)

    [(count, first)] = db.execute(
        "SELECT count(*), min(started_at) FROM aiodefer_runs WHERE outcome = 'succeeded'"
    )
    assert count == 5
    assert first >= lapse

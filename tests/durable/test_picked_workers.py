"""One worker is picked for a lone due job, and the others stand in for it. On the real clock."""

import threading
from contextlib import AsyncExitStack

import anyio
import psycopg
import pytest

from aiodefer.durable import DurableScheduler
from aiodefer.durable._store.turn.turn import take_turn
from aiodefer.durable._worker import driver, worker

from .support import ONE_LOOP, PATIENCE, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]

HOUR = 3600


class Fleet(AsyncExitStack):
    """Workers that never poll, and share only their database with each other and the producer."""

    def __init__(self, db, monkeypatch):
        super().__init__()
        self.db = db
        self.runs, self.turns = [], []  # The id of the worker, for each.
        self.heard = {}  # For each worker's driver, who was picked in each message.
        self.after_turn = lambda: None
        self.producer = DurableScheduler(db.url, worker=False)
        self._note = self.producer.task("note")(lambda: None)
        hear = driver.WorkerDriver._hear

        def spying_hear(listener, at, picked):
            hear(listener, at, picked)
            self.heard.setdefault(listener, []).append(picked)

        def spying_turn(store, turn):
            self.turns.append(turn.worker)
            reply = take_turn(store, turn)
            self.after_turn()
            return reply

        monkeypatch.setattr(driver.WorkerDriver, "_hear", spying_hear)
        monkeypatch.setattr(worker, "take_turn", spying_turn)

    async def add_worker(self, **options):
        """Start a worker, and give its scheduler and its id once it listens."""
        jobs, count = DurableScheduler(self.db.url, poll_interval=HOUR, **options), len(self.heard)

        @jobs.task("note")
        async def note():
            self.runs.append(id)

        await self.enter_async_context(jobs)
        self.push_async_callback(jobs.stop, "cancel")
        await eventually(lambda: len(self.heard) > count)
        id = list(self.heard)[-1].worker.heartbeat.worker_id
        return jobs, id

    def add_dead_workers(self):
        """Leave only dead workers to be picked, until the live ones next announce themselves."""
        self.db.execute(
            "INSERT INTO aiodefer_workers SELECT (json_populate_record(alive,"
            " json_build_object('id', 'dead' || n))).*"
            " FROM aiodefer_workers AS alive, generate_series(1, 2) AS n;"
            "DELETE FROM aiodefer_workers WHERE id NOT LIKE 'dead%'"
        )

    async def settle(self):
        await eventually(lambda: all(each.worker.is_idle() for each in self.heard))

    async def schedule(self):
        """Store a due job, and give the worker that was picked, once all have heard of that."""
        for picks in self.heard.values():
            picks.clear()
        await self.producer.schedule(0, self._note)
        await eventually(lambda: all(any(picks) for picks in self.heard.values()))
        [picked] = {pick for picks in self.heard.values() for pick in picks if pick}
        return picked


@pytest.fixture
async def fleet(postgres, monkeypatch):
    async with Fleet(postgres, monkeypatch) as fleet:
        await fleet.enter_async_context(fleet.producer)
        yield fleet


async def test_only_the_picked_worker_goes_to_the_store(fleet, monkeypatch):
    monkeypatch.setattr(driver, "_BACKUP", HOUR)
    for _ in range(3):
        await fleet.add_worker()
    await fleet.settle()
    for _ in range(2):  # A producer's first write goes by the general rules.
        fleet.turns.clear()
        picked = await fleet.schedule()
        await eventually(lambda: fleet.db.count() == 0)
        await fleet.settle()
        assert set(fleet.turns) == {picked} == {fleet.runs.pop()}


async def test_a_full_worker_passes_its_job_on(fleet, monkeypatch):
    monkeypatch.setattr(driver, "_BACKUP", HOUR)
    jobs, full = await fleet.add_worker(max_concurrency=1)
    is_full = anyio.Event()

    @jobs.task("endless")
    async def endless():
        is_full.set()
        await anyio.sleep_forever()

    await jobs.schedule(0, endless)
    await is_full.wait()
    _, free = await fleet.add_worker()

    picks = []
    while full not in picks:  # The pick is random.
        assert len(picks) < 50
        await fleet.settle()
        picks.append(await fleet.schedule())
        await eventually(lambda: fleet.db.count() == 1)
    assert fleet.runs == [free] * len(picks)


async def test_another_worker_stands_in_for_a_dead_one(fleet, monkeypatch):
    monkeypatch.setattr(driver, "_BACKUP", 0.05)
    _, alive = await fleet.add_worker()
    await fleet.settle()
    fleet.add_dead_workers()

    assert (await fleet.schedule()).startswith("dead")
    assert await eventually(lambda: fleet.runs) == [alive]


async def test_a_worker_that_hears_in_the_middle_of_a_turn_still_stands_in(fleet, monkeypatch):
    monkeypatch.setattr(driver, "_BACKUP", 0.3)
    _, alive = await fleet.add_worker()
    await fleet.settle()
    fleet.add_dead_workers()
    has_looked, may_answer = threading.Event(), threading.Event()

    def hold_the_answer():
        has_looked.set()
        may_answer.wait(PATIENCE)

    fleet.after_turn = hold_the_answer
    fleet.db.execute("NOTIFY aiodefer")
    await eventually(has_looked.is_set)
    try:
        assert (await fleet.schedule()).startswith("dead")
    finally:
        may_answer.set()
    assert await eventually(lambda: fleet.runs) == [alive]


async def test_a_locked_list_of_workers_does_not_hold_back_a_committed_job(postgres):
    jobs = DurableScheduler(postgres.url, worker=False)

    @jobs.task("idle")
    async def idle(): ...

    async with jobs:
        await jobs.schedule(0, idle)
        with psycopg.connect(postgres.url) as other:
            other.execute("LOCK aiodefer_workers")
            await jobs.schedule(0, idle)
        assert await jobs.count() == 2

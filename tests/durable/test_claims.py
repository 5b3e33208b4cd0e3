"""Which rows a claim takes, and what it reads."""

import pytest

from aiodefer.durable._store.statements import Statements
from aiodefer.durable._store.turn.turn import take_turn

from .support import ONE_LOOP, at, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]


async def test_the_oldest_jobs_go_first_whatever_their_tasks(deploy, clock):
    jobs, stranger, order = deploy(max_concurrency=3), deploy(worker=False), []
    unknown, _ = recorder(stranger, clock, "unknown")
    tasks = []
    for name in ("a", "x" * 600 + "b", "x" * 600 + "c"):

        @jobs.task(name)
        async def task(number: int):
            order.append(number)
            await clock.sleep(1)

        tasks.append(task)
    for number in reversed(range(12)):
        await jobs.schedule(at(number - 100), tasks[number * number // 7 % 3], number)
        await stranger.schedule(at(-200), unknown)
    async with jobs:
        await clock.advance(4)

    assert order == list(range(12))


async def test_a_backlog_does_not_hide_a_lapsed_lease(deploy, clock, db):
    jobs = deploy(max_concurrency=1)
    note, runs = recorder(jobs, clock, takes=1)
    await jobs.schedule(0, note, "lapsed")
    db.execute(
        "UPDATE aiodefer_jobs SET state = 'running', token = 1, attempts = 1,"
        " visible_at = due_at + 500000"
    )
    for delay in (0, 0, 0.6, 0.6):
        await jobs.schedule(delay, note, delay)
    async with jobs:
        await clock.advance(5)

    assert [label for _, label in runs] == [0, 0, "lapsed", 0.6, 0.6]


async def test_a_worker_reads_a_jobs_arguments_once(jobs, clock, errors, monkeypatch):
    read = []

    def spying_turn(store, turn):
        def ask(statements, sql, **values):
            read.extend(rows := original(statements, sql, **values)())
            return lambda: rows

        original = Statements.ask
        with monkeypatch.context() as patch:
            patch.setattr(Statements, "ask", ask)
            patch.setattr(store, "needs_rules", True)
            return take_turn(store, turn)

    @jobs.task("slow")
    async def slow(text: str):
        await clock.sleep(100)
        raise OSError

    monkeypatch.setattr("aiodefer.durable._worker.worker.take_turn", spying_turn)
    await jobs.schedule(0, slow, "payload", key="k")
    async with jobs:
        await clock.advance(100)

    assert str(read).count("payload") == 1
    [(failed, _)] = errors
    assert failed.args == (await jobs.jobs())[0].args == ("payload",)

"""What is remembered of each attempt, and for how long."""

import dataclasses
import logging
import os
from datetime import timedelta

import pytest

from aiodefer import Every, Retry
from aiodefer.durable import DurableScheduler, StoredRun

from .support import ONE_LOOP, at, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]

DAY = 86_400


def stored_runs(db):
    return db.execute("SELECT count(*) FROM aiodefer_runs")[0][0]


async def outcomes(jobs, **filters):
    return [(run.outcome, run.attempt) for run in reversed(await jobs.history(**filters))]


@pytest.mark.parametrize("key", [None, "order:1"])
async def test_a_run_is_described_without_its_arguments(jobs, clock, db, key):
    note, _ = recorder(jobs, clock, takes=2)
    job = await jobs.schedule(5, note, "a secret", key=key)
    clock.jump(6)
    async with jobs:
        await clock.advance(1)
        assert await jobs.history() == []
        await clock.advance(1)

    [run] = await jobs.history()
    assert run == StoredRun(
        job.id, "note", key, 1, "succeeded", at(5), at(6), at(8), run.worker, None, None, None
    )
    assert f":{os.getpid()}:" in run.worker
    assert "secret" not in str(db.execute("SELECT * FROM aiodefer_runs"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.outcome = "failed"


async def test_each_attempt_has_its_traceback_and_the_same_slot(jobs, clock):
    @jobs.task("charge", retry=Retry(2, backoff=10))
    async def charge():
        raise ValueError("declined \0\ud800" + "!" * 50_000) from KeyError("card")

    async with jobs:
        job = await jobs.schedule(5, charge)
        await clock.advance(100)
        await jobs.retry(job.id)
        await clock.advance(0)

    assert await outcomes(jobs) == [("failed", 1), ("failed", 2), ("failed", 1)]
    for run in await jobs.history():
        assert run.slot_at == at(5)
        assert run.error.startswith("ValueError: declined \\x00\\ud800")
        assert "KeyError: 'card'" in run.traceback
        assert "in charge" in run.traceback
        assert len(run.traceback) < 11_000


async def test_a_series_has_a_run_for_each_slot(jobs, clock):
    @jobs.scheduled(Every(10), name="sweep")
    async def sweep():
        if clock.now() == at(20):
            raise OSError

    async with jobs:
        await clock.advance(30)

    assert [(run.slot_at, run.outcome) for run in await jobs.history(key="sweep")] == [
        (at(30), "succeeded"),
        (at(20), "failed"),
        (at(10), "succeeded"),
    ]


async def test_expiry_and_interruption_are_runs(jobs, clock):
    note, _ = recorder(jobs, clock, takes=10)
    late = await jobs.schedule(0, note, max_lateness=1)
    slow = await jobs.schedule(0, note)
    clock.jump(5)
    async with jobs:
        await clock.advance(1)
        await jobs.stop("cancel")
    async with jobs:
        await clock.advance(10)

    assert await outcomes(jobs, id=late.id) == [("expired", 1)]
    assert await outcomes(jobs, id=slow.id) == [("interrupted", 1), ("succeeded", 1)]


async def test_a_lapse_is_recorded_by_whoever_finds_it(jobs, clock, db):
    note, _ = recorder(jobs, clock)
    await jobs.schedule(0, note)
    db.execute(
        "UPDATE aiodefer_jobs SET state = 'running', token = 1, attempts = 1, worker = 'dead',"
        " started_at = due_at, visible_at = due_at + 30000000"
    )
    async with jobs:
        await clock.advance(30)

    again, lapsed = await jobs.history()
    assert (lapsed.outcome, lapsed.attempt, lapsed.worker) == ("lapsed", 1, "dead")
    assert (lapsed.started_at, lapsed.ended_at) == (at(0), at(30))
    assert (again.outcome, again.attempt) == ("succeeded", 2)


@pytest.mark.parametrize("key", [None, "k"])
async def test_a_run_and_its_outcome_are_one_commit(deploy, clock, db, caplog, key):
    jobs = deploy(poll_interval=0.02)
    note, runs = recorder(jobs, clock)
    async with jobs:
        await clock.advance(0)
        await jobs.schedule(1, note, key=key)
        db.execute("ALTER TABLE aiodefer_runs RENAME COLUMN worker TO other")
        clock.jump(1)
        await eventually(lambda: "waiting for its store" in caplog.text)
        assert db.execute("SELECT state FROM aiodefer_jobs") == [("running",)]
        db.execute("ALTER TABLE aiodefer_runs RENAME COLUMN other TO worker")
        await eventually(lambda: db.count() == 0)

    assert len(runs) == stored_runs(db) == 1


async def test_filters_and_pages_agree_with_the_whole(jobs, clock):
    long = "é" * 600  # Longer than an index holds.
    names, keys = ["a'; --", "%s?", long + "x", long + "y"], [None, "k", long + "1", long + "2"]
    async with jobs:
        for name in names:

            @jobs.task(name)
            async def task(fails: bool):
                assert not fails

            for number in range(8):
                await jobs.schedule(
                    number // 4, task, number % 3 == 0, key=keys[number % 4] if number < 4 else None
                )
            await clock.advance(0)
        await clock.advance(1)

    whole = await jobs.history()
    assert len(whole) == 32
    assert [run.ended_at for run in whole] == [at(1)] * 16 + [at(0)] * 16
    for filters in [
        {},
        *({"name": name} for name in [*names, "other"]),
        *({"key": key} for key in keys[1:]),
        *({"outcome": outcome} for outcome in ("succeeded", "failed", "snoozed")),
        {"name": names[2], "outcome": "failed"},
        {"name": names[3], "key": keys[2]},
        {"id": whole[5].job_id},
        {"id": 2**70},
    ]:
        paged = []
        while page := await jobs.history(**filters, limit=5, after=paged[-1] if paged else None):
            assert len(page) <= 5
            paged += page
        wanted = {"job_id" if name == "id" else name: value for name, value in filters.items()}
        assert paged == [run for run in whole if wanted.items() <= dataclasses.asdict(run).items()]


async def test_old_runs_are_pruned_even_if_their_task_is_gone(deploy, clock, db, monkeypatch):
    monkeypatch.setattr("aiodefer.durable._store.pruning._PRUNING_BATCH", 2)
    async with deploy() as old:
        note, _ = recorder(old, clock)
        for delay in [0] * 7 + [DAY]:
            await old.schedule(delay, note)
        await clock.advance(DAY)
    async with deploy() as new:
        await clock.advance(6 * DAY - 1)
        assert stored_runs(db) == 8
        await clock.advance(600)
        assert [run.ended_at for run in await new.history()] == [at(DAY)]


async def test_a_busy_task_is_pruned_to_its_newest_runs(jobs, clock, monkeypatch):
    monkeypatch.setattr("aiodefer.durable._store.pruning.MAX_RUNS_OF_A_TASK", 5)
    monkeypatch.setattr("aiodefer.durable._store.pruning._PRUNING_BATCH", 2)
    monkeypatch.setattr("aiodefer.durable._worker.pruner._RUNS_BETWEEN_PASSES", 10)
    (busy, _), (rare, _) = recorder(jobs, clock, "busy"), recorder(jobs, clock, "rare")
    async with jobs:
        await jobs.schedule(0, rare)
        for delay in range(1, 11):
            await jobs.schedule(delay, busy)
        await clock.advance(10)

    assert [run.ended_at for run in await jobs.history()] == list(map(at, [10, 9, 8, 7, 6, 0]))


async def test_pruning_that_keeps_failing_is_logged(jobs, clock, caplog, monkeypatch):
    monkeypatch.setattr("aiodefer.durable._store.pruning._OLDEST_FIRST", "ORDER BY no_such_column")
    async with jobs:
        await clock.advance(0)
        await clock.advance(600)

    [record] = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert "could not be pruned" in record.getMessage()


async def test_without_history_nothing_is_written_and_nothing_pruned(deploy, clock, db):
    async with deploy() as keeper:
        await keeper.schedule(0, recorder(keeper, clock)[0])
        await clock.advance(0)
    async with deploy(history=None) as jobs:
        note, runs = recorder(jobs, clock)
        await jobs.schedule(0, note)
        await jobs.schedule(1, note, key="k")
        await clock.advance(30 * DAY)

    assert (len(runs), stored_runs(db)) == (2, 1)


async def test_bad_input_is_refused(sqlite):
    for history in (0, -1, timedelta()):
        with pytest.raises(ValueError, match="history"):
            DurableScheduler(sqlite.url, history=history)
    with pytest.raises(TypeError, match="history"):
        DurableScheduler(sqlite.url, history=True)
    jobs = DurableScheduler(sqlite.url)
    for name, value, error in [
        ("name", 1, TypeError),
        ("key", "\0", ValueError),
        ("id", "1", TypeError),
        ("outcome", "done", ValueError),
        ("limit", 0, ValueError),
        ("after", 5, TypeError),
    ]:
        with pytest.raises(error, match=name):
            await jobs.history(**{name: value})

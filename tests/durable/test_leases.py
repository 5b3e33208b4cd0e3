"""Leases and outages, within one process. test_processes.py kills and freezes real ones."""

import threading

import anyio
import pytest

from aiodefer import Every, Retry, current_run
from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._store.turn.turn import take_turn

from .support import ONE_LOOP, elapsed, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]


def orphan(db, lapses):
    """Leave every row as a worker would that died in mid-run, after `lapses` others had."""
    db.execute(
        f"UPDATE aiodefer_jobs SET state = 'running', token = {lapses + 1},"
        f" attempts = {lapses + 1}, lapses = {lapses}"
    )


async def test_a_delay_and_a_run_of_many_leases_make_one_run(deploy, clock):
    first, second = deploy(lease=10), deploy(lease=10)
    note, runs = recorder(first, clock, takes=45)
    second.task("note")(note)
    async with first, second:
        await first.schedule(100, note)
        await clock.advance(200)
        assert await first.jobs() == []
    assert runs == [(100,)]


async def test_a_job_that_falls_due_in_an_outage_runs_once_afterwards(db, jobs, clock, caplog):
    note, runs = recorder(jobs, clock)
    async with jobs:
        await jobs.schedule(10, note, "stored")
        with db.broken():
            with pytest.raises(StoreError, match="cannot use the store"):
                await jobs.schedule(0, note, "refused")
            await clock.advance(30)
        await clock.advance(0)
        await eventually(lambda: runs)
        await clock.advance(100)
    assert runs == [(30, "stored")]
    assert caplog.text.count("waiting for its store") == caplog.text.count("working again") == 1


async def test_an_outcome_is_recorded_once_the_store_is_back(db, jobs, clock):
    note, runs = recorder(jobs, clock, takes=5)
    async with jobs:
        await jobs.schedule(0, note)
        await clock.advance(0)
        with db.broken():
            await clock.advance(100)
        await eventually(lambda: db.count() == 0)
    assert runs == [(0,)]


async def test_a_failure_is_reported_even_if_the_answer_to_its_commit_is_lost(
    jobs, clock, errors, monkeypatch
):
    lost = []

    @jobs.task("bad")
    async def bad():
        raise OSError

    def cut_off_once(store, turn):
        reply = take_turn(store, turn)
        if turn.results and not lost:
            lost.append(reply)
            raise StoreError("the connection was cut")
        return reply

    monkeypatch.setattr("aiodefer.durable._worker.worker.take_turn", cut_off_once)
    async with jobs:
        await jobs.schedule(0, bad)
        await clock.advance(1)
    assert (len(lost), [job.state for job, _ in errors]) == (1, ["failed"])


def interruptible(jobs, clock):
    events = []

    @jobs.task("long")
    async def long():
        events.append(("start", elapsed(clock), current_run().attempt))
        try:
            await clock.sleep(1000)
        finally:
            events.append(("end", elapsed(clock)))

    return long, events


async def test_a_worker_that_cannot_renew_interrupts_the_run_in_time(db, jobs, clock, errors):
    long, events = interruptible(jobs, clock)
    async with jobs:
        await jobs.schedule(0, long)
        await clock.advance(0)
        with db.broken():
            await clock.advance(29)
        await eventually(lambda: len(events) == 3)
        assert events == [("start", 0, 1), ("end", 24), ("start", 29, 1)]
        await jobs.stop("cancel")
    assert errors == []


async def test_it_does_so_while_the_call_to_the_store_hangs(db, jobs, clock):
    long, events = interruptible(jobs, clock)
    async with jobs:
        await jobs.schedule(0, long)
        await clock.advance(0)
        with db.locked():
            clock.jump(11)
            await anyio.wait_all_tasks_blocked()
            clock.jump(14)
            await eventually(lambda: len(events) == 2)
        assert events == [("start", 0, 1), ("end", 25)]
        await jobs.stop("cancel")


async def test_a_task_that_keeps_stalling_the_loop_fails_in_the_end(jobs, clock, errors):
    @jobs.task("hog")
    async def hog():
        clock.jump(25)
        await clock.sleep(1)

    async with jobs:
        await jobs.schedule(0, hog)
        await clock.advance(100)
    [(job, error)] = errors
    assert (job.state, job.attempts) == ("failed", 3)
    assert "blocks the loop" in str(error)


@pytest.mark.parametrize("takes", [5, 1000], ids=["outcome", "renewal"])
async def test_a_write_with_an_old_token_changes_nothing(db, jobs, clock, caplog, takes):
    note, _ = recorder(jobs, clock, takes=takes)
    async with jobs:
        await jobs.schedule(0, note, key="k")
        await clock.advance(0)
        db.execute("UPDATE aiodefer_jobs SET token = token + 1")
        taken_over = db.execute("SELECT * FROM aiodefer_jobs")
        await clock.advance(11)
    assert db.execute("SELECT * FROM aiodefer_jobs") == taken_over
    assert ("is ignored" if takes == 5 else "another worker has taken it over") in caplog.text


async def test_a_lapse_uses_up_no_retry(db, jobs, clock, errors):
    attempts = []

    @jobs.task("bad", retry=Retry(2))
    async def bad():
        attempts.append(current_run().attempt)
        raise OSError

    await jobs.schedule(0, bad)
    orphan(db, lapses=0)
    async with jobs:
        await clock.advance(10)
    assert (attempts, len(errors)) == ([2, 3], 1)


async def test_jobs_on_their_last_lease_run_alone_and_take_turns_with_the_rest(db, jobs, clock):
    note, runs = recorder(jobs, clock, takes=5)
    for label in "abc":
        await jobs.schedule(0, note, label)
    orphan(db, lapses=1)
    for delay, label in [(0, "x"), (1, "y"), (6, "z")]:
        await jobs.schedule(delay, note, label)
    async with jobs:
        await clock.advance(30)
    assert sorted(runs) == [(0, "a"), (5, "x"), (5, "y"), (10, "b"), (15, "z"), (20, "c")]


async def test_a_last_lease_and_a_long_run_hold_each_other_up_for_one_lease(db, jobs, clock):
    note, runs = recorder(jobs, clock, takes=1000)
    await jobs.schedule(10, note, "suspect")
    orphan(db, lapses=1)
    await jobs.schedule(0, note, "before")
    await jobs.schedule(20, note, "after")
    async with jobs:
        await clock.advance(70)
        await jobs.schedule(1, note, "on time")
        await clock.advance(1)
        await jobs.stop("cancel")
    assert runs == [(0, "before"), (30, "suspect"), (60, "after"), (71, "on time")]


async def test_a_step_of_the_store_s_clock_does_not_start_a_worker_s_run_again(db, jobs, clock):
    note, runs = recorder(jobs, clock, takes=20)
    async with jobs:
        await jobs.schedule(0, note, key="k")
        await clock.advance(1)
        clock.step_wall(3600)
        await clock.advance(30)
    assert (runs, db.count()) == ([(0,)], 0)


async def test_a_claim_that_takes_most_of_its_lease_is_released_with_a_warning(
    jobs, clock, caplog, monkeypatch
):
    note, runs = recorder(jobs, clock)

    def slow_turn(store, turn):
        reply = take_turn(store, turn)
        if reply.claims and not elapsed(clock):
            clock.jump(25)
        return reply

    monkeypatch.setattr("aiodefer.durable._worker.worker.take_turn", slow_turn)
    async with jobs:
        await jobs.schedule(0, note)
        await clock.advance(0)
    assert runs == [(25,)]
    assert "raise lease" in caplog.text


async def test_three_lapses_fail_a_job_but_only_a_slot_of_a_series(db, jobs, clock, errors):
    note, runs = recorder(jobs, clock)
    await jobs.schedule(10, note, "once", key="k")
    await jobs.schedule(Every(10, times=2), note, "series")
    orphan(db, lapses=2)
    await jobs.schedule(15, note, "successor", key="k")
    async with jobs:
        await clock.advance(60)
        [failed] = await jobs.jobs()
    assert (failed.args, failed.state, failed.attempts) == (("once",), "failed", 3)
    assert ["lapsed 3 times" in str(error) for _, error in errors] == [True, True]
    assert runs == [(15, "successor"), (20, "series")]


async def test_any_worker_clears_a_deleted_job_whose_worker_died(db, deploy, clock):
    gone, jobs = deploy(), deploy()
    retired, _ = recorder(gone, clock, "retired")
    note, runs = recorder(jobs, clock)
    stored = await gone.schedule(30, retired, key="k")
    orphan(db, lapses=0)
    assert await jobs.delete(stored.id)
    await jobs.schedule(0, note, key="k")
    async with jobs:
        await clock.advance(60)
    assert (runs, db.count()) == ([(30,)], 0)


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_locked_file_makes_callers_wait_then_fail_and_workers_resume(sqlite, monkeypatch):
    jobs = DurableScheduler(sqlite.url, worker=False)
    worker = DurableScheduler(sqlite.url, poll_interval=0.05)
    ran = threading.Event()
    for each in (jobs, worker):
        each.task("note")(ran.set)
    async with jobs:
        await jobs.schedule(0, ran.set)
        with sqlite.locked(), monkeypatch.context() as patch:
            await worker.start()
            patch.setattr("aiodefer.durable._store.sqlite.store.PATIENCE", 0.2)
            with pytest.raises(StoreError, match="database is locked"):
                await jobs.schedule(0, ran.set)
            patch.undo()
            assert len(await jobs.jobs()) == 1  # Reading needs no lock.
            assert not ran.is_set()
        await eventually(ran.is_set)
        await worker.stop()
    assert sqlite.count() == 0

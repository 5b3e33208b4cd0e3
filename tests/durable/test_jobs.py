"""One-shot jobs: storing, running, failing and looking."""

import dataclasses
from datetime import timedelta

import anyio
import pytest

from aiodefer import JobCancelledError, JobState, Retry, current_run
from aiodefer.durable import DurableScheduler, StoredJob

from .support import at, elapsed, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]


async def test_jobs_run_at_their_time_and_leave_no_row(db, jobs, clock):
    note, runs = recorder(jobs, clock)
    async with jobs:
        stored = await jobs.schedule(900, note, "a", key="order:1")
        await jobs.schedule(timedelta(minutes=1), note, "b")
        await jobs.schedule(at(30.5), note, "c")
        await jobs.schedule(at(-5), note, "past")
        assert stored == StoredJob(
            stored.id, "note", "order:1", ("a",), "pending", at(900), 0, None
        )
        assert stored.state is JobState.pending
        with pytest.raises(dataclasses.FrozenInstanceError):
            stored.key = "other"

        await clock.advance(899.999)
        assert runs == [(0, "past"), (30.5, "c"), (60, "b")]
        assert await jobs.jobs() == [stored]
        await clock.advance(0.001)
        assert runs[-1] == (900, "a")
        assert db.count() == 0


async def test_a_job_survives_a_restart(deploy, clock):
    before, after = deploy(), deploy()
    note, early_runs = recorder(before, clock)
    _, runs = recorder(after, clock)
    async with before:
        await before.schedule(10, note, 1)
        await before.schedule(900, note, 2)
    await clock.advance(60)
    async with after:
        await clock.advance(900)
    assert (early_runs, runs) == ([], [(60, 1), (900, 2)])


async def test_by_the_database_s_clock_a_job_is_never_early(db):
    jobs = DurableScheduler(db.url, poll_interval=600)
    started = []

    @jobs.task("note")
    async def note():
        started.append(anyio.current_time())

    async with jobs:
        called_at = anyio.current_time()
        await jobs.schedule(0.1, note)
        await eventually(lambda: started)
    assert started[0] - called_at >= 0.099  # uvloop's clock moves in milliseconds.


async def test_a_job_out_of_attempts_is_kept_and_can_be_retried(jobs, clock, errors):
    times = []

    @jobs.task("flaky", retry=Retry(3, backoff=10, randomize=False))
    async def flaky(text: str):
        times.append(elapsed(clock))
        if len(times) <= 4:
            raise OSError(text)

    async with jobs:
        stored = await jobs.schedule(0, flaky, "no\0route", key="k")
        await clock.advance(5)
        waiting = await jobs.get("k")
        assert (waiting.state, waiting.attempts, waiting.due_at) == ("pending", 1, at(10))
        assert (errors, await jobs.retry(stored.id)) == ([], False)

        await clock.advance(95)
        [failed] = await jobs.jobs("failed")
        assert (failed.id, failed.attempts) == (stored.id, 3)
        assert failed.last_error == "OSError: no\\x00route"
        [(reported, error)] = errors
        assert (reported, error.args) == (failed, ("no\0route",))
        assert await jobs.get("k") is None

        assert await jobs.retry(stored.id)
        await clock.advance(100)
        assert times == [0, 10, 30, 100, 110]
        assert await jobs.jobs() == []


async def test_a_failure_is_committed_before_it_is_reported(deploy, clock):
    reports = []

    async def on_error(job, error):
        reports.append((job.attempts, job.last_error, await jobs.jobs() == [job]))
        assert await jobs.delete(job.id)

    jobs = deploy(on_error=on_error)

    @jobs.task("bad", retry=Retry(5, on=KeyError))
    async def bad():
        raise OSError

    async with jobs:
        await jobs.schedule(1, bad)
        await clock.advance(100)
    assert (reports, await jobs.jobs()) == ([(1, "OSError", True)], [])


async def test_a_job_is_claimed_only_when_a_slot_is_free(deploy, clock):
    jobs = deploy(max_concurrency=2)
    note, runs = recorder(jobs, clock, takes=10)
    async with jobs:
        for n in (5, 4, 3, 2, 1):
            await jobs.schedule(n, note, n)
        await clock.advance(6)
        counts = await jobs.statistics()
        assert (counts.running, counts.pending, counts.due, counts.lateness) == (2, 3, 3, 3)
        assert [job.args for job in await jobs.jobs(JobState.running)] == [(1,), (2,)]
        assert [job.args for job in await jobs.jobs("pending", limit=2)] == [(3,), (4,)]
        await clock.advance(60)
        assert (await jobs.statistics()).succeeded == 5
    assert runs == [(1, 1), (2, 2), (11, 3), (12, 4), (21, 5)]


async def test_delete_removes_a_job_and_its_id_is_never_used_again(jobs, clock):
    note, runs = recorder(jobs, clock)
    async with jobs:
        first = await jobs.schedule(10, note, 1)
        assert await jobs.delete(first.id)
        second = await jobs.schedule(10, note, 2)
        for id in (first.id, 0, -1, 2**80):
            assert not await jobs.delete(id)
            assert not await jobs.retry(id)
        await clock.advance(10)
    assert second.id > first.id
    assert runs == [(10, 2)]


async def test_old_and_new_deploys_take_only_the_tasks_they_know(deploy, clock):
    old, new = deploy(), deploy()
    shared, old_runs = recorder(old, clock, "shared")
    added, new_runs = recorder(new, clock, "added")
    async with old:
        await old.schedule(1, shared)
        await new.schedule(1, added, {"plain": [1]})
        await clock.advance(100)
        [kept] = await old.jobs()
        assert (kept.name, kept.state, kept.args) == ("added", "pending", ({"plain": [1]},))
        async with new:
            await clock.advance(0)
    assert (old_runs, new_runs) == ([(1,)], [(100, {"plain": [1]})])


async def test_a_process_that_is_no_worker_only_stores(deploy, clock):
    web, worker = deploy(worker=False), deploy()
    note, web_runs = recorder(web, clock)
    _, runs = recorder(worker, clock)
    async with web:
        await web.schedule(0, note, 1)
        await clock.advance(5)
        async with worker:
            await clock.advance(0)
            await anyio.to_thread.run_sync(web.schedule_blocking, 10, note, 2)
            await clock.advance(60)
    assert (web_runs, runs) == ([], [(5, 1), (15, 2)])


async def test_a_job_stored_in_mid_advance_for_another_scheduler_runs_on_time(deploy, clock):
    first, second = deploy(poll_interval=600), deploy(poll_interval=600)
    note, runs = recorder(second, clock)

    @first.task("hand-over")
    async def hand_over():
        await producer.schedule(0, note, "now")
        await producer.schedule(5, note, "soon")
        await producer.schedule(0, note, "after the key", key="k")
        await clock.sleep(20)

    producer = deploy(worker=False)
    producer.task("note")(note)
    async with first, second:
        await first.schedule(10, hand_over, key="k")
        await clock.advance(100)
    assert runs == [(10, "now"), (15, "soon"), (30, "after the key")]


async def test_a_run_that_interrupts_itself_fails_and_is_not_repeated(jobs, clock, errors):
    attempts = []

    @jobs.task("quitter", retry=Retry(3))
    async def quitter():
        attempts.append(current_run().attempt)
        if len(attempts) < 5:
            current_run().job.cancel(interrupt=True)
            await clock.sleep(1)

    async with jobs:
        await jobs.schedule(0, quitter)
        await clock.advance(60)
    assert attempts == [1]
    assert [(job.state, type(error)) for job, error in errors] == [("failed", JobCancelledError)]

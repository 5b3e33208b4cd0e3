"""Keys across workers, restarts and racing commits."""

import random
import threading

import anyio
import pytest

from aiodefer import Debounce, KeyConflictError, Retry, current_run
from aiodefer.durable import DurableScheduler, StoreError

from .support import ONE_LOOP, at, elapsed, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]


def failing(jobs, clock):
    """A task that takes 10 s, and fails each time if its argument is "bad"."""
    runs = []

    @jobs.task("work", retry=Retry(3, backoff=100, max_backoff=100, randomize=False))
    async def work(label: str):
        runs.append((elapsed(clock), label))
        await clock.sleep(10)
        if label == "bad":
            raise OSError

    return work, runs


@pytest.mark.parametrize(
    ("when", "on_conflict", "later"),
    [
        (1, "error", [(110, "bad"), (220, "bad"), (230, "good")]),
        (1, "replace", [(10, "good")]),
        (Debounce(1), "error", [(10, "good")]),
    ],
    ids=["added", "replaced", "debounced"],
)
async def test_a_new_job_waits_for_the_run_on_another_worker(
    deploy, clock, when, on_conflict, later
):
    first, second = deploy(max_concurrency=1), deploy()
    work, runs = failing(first, clock)
    second.task("work", retry=Retry(3, backoff=100, max_backoff=100, randomize=False))(work)
    async with first:
        await first.schedule(Debounce(0), work, "bad", key="k")
        await clock.advance(0)
        async with second:
            await second.schedule(when, work, "good", key="k", on_conflict=on_conflict)
            await second.schedule(2, work, "other key", key="other")
            await clock.advance(300)
    assert runs == [(0, "bad"), (2, "other key"), *later]


async def test_a_replaced_run_that_is_interrupted_is_not_repeated(jobs, clock):
    work, runs = failing(jobs, clock)
    async with jobs:
        await jobs.schedule(0, work, "old", key="k")
        await clock.advance(0)
        await jobs.schedule(at(-1), work, "new", key="k", on_conflict="replace")
        await jobs.stop("cancel")
    async with jobs:
        await clock.advance(30)
    assert runs == [(0, "old"), (0, "new")]


async def test_a_deleted_job_holds_its_key_until_its_run_ends(db, jobs, clock):
    work, runs = failing(jobs, clock)
    async with jobs:
        stored = await jobs.schedule(0, work, "bad", key="k")
        await clock.advance(1)
        assert await jobs.delete(stored.id)
        assert await jobs.jobs() == []
        await jobs.schedule(0, work, "good", key="k")
        await clock.advance(300)
    assert (runs, db.count()) == ([(0, "bad"), (10, "good")], 0)


async def test_a_thread_that_outlives_its_timeout_keeps_its_key(deploy, clock, errors):
    first, second = deploy(), deploy()
    may_return, has_begun = threading.Event(), threading.Event()
    note, runs = recorder(second, clock)

    @first.task("stuck", timeout=5)
    def stuck():
        has_begun.set()
        may_return.wait(60)

    async with first, second:
        await first.schedule(0, stuck, key="k")
        await eventually(has_begun.is_set)
        [running] = await first.jobs()
        await second.schedule(0, note, key="k")
        clock.jump(5)
        await clock.advance(100)
        assert runs == []
        may_return.set()
        await eventually(lambda: runs and errors)
    [(job, error)] = errors
    assert (job.id, job.attempts, type(error)) == (running.id, 1, TimeoutError)


async def test_a_failed_job_cannot_be_retried_onto_a_taken_key(jobs, clock):
    work, _ = failing(jobs, clock)
    async with jobs:
        failed = await jobs.schedule(0, work, "bad", key="k")
        await clock.advance(300)
        await jobs.schedule(60, work, "good", key="k")
        with pytest.raises(KeyConflictError, match="cannot be retried"):
            await jobs.retry(failed.id)
        assert [job.state for job in await jobs.jobs()] == ["failed", "pending"]


@pytest.mark.parametrize(*ONE_LOOP)
async def test_long_and_odd_keys_are_told_apart(jobs, clock):
    note, _ = recorder(jobs, clock)
    wide = "".join(map(chr, random.Random(1).sample(range(0x10000, 0x20000), 999)))
    keys = ["", "'; DROP TABLE aiodefer_jobs; --", '%s "\\ \n', "1", "01", wide + "a", wide + "b"]
    async with jobs:
        for key in keys:
            await jobs.schedule(10, note, key, key=key)
        for key in keys:
            assert (await jobs.get(key)).args == (key,)
            assert await jobs.cancel(key)


async def test_a_refused_call_in_a_merged_commit_fails_alone(db, jobs, clock):
    note, _ = recorder(jobs, clock)
    refusals = []

    async def schedule(key):
        try:
            await jobs.schedule(10, note, key=key)
        except (KeyConflictError, StoreError) as error:
            refusals.append(type(error))

    async with jobs:
        db.refuse_key("forbidden")
        for keys in (["a", "b", "b", "c"], ["d", "e", "forbidden", "f"]):
            async with anyio.create_task_group() as group:
                with db.locked():
                    for key in keys:
                        group.start_soon(schedule, key)
                    await anyio.wait_all_tasks_blocked()
        assert sorted(job.key for job in await jobs.jobs()) == list("abcdef")
    assert refusals == [KeyConflictError, StoreError]


@pytest.mark.parametrize(*ONE_LOOP)
async def test_of_racing_calls_for_a_key_exactly_one_wins(deploy, clock):
    keys, winners = [f"key {n}" for n in range(100)], []

    async def schedule(jobs, task, key):
        try:
            winners.append((await jobs.schedule(10, task, key=key)).key)
        except KeyConflictError:
            return

    async with anyio.create_task_group() as group:
        for seed in range(4):
            jobs = deploy()
            note, _ = recorder(jobs, clock)
            for key in random.Random(seed).sample(keys, len(keys)):
                group.start_soon(schedule, jobs, note, key)
    assert sorted(winners) == sorted(keys)


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_storm_of_changes_neither_deadlocks_nor_overlaps_a_key(db, caplog):
    running, overlaps, last_run = set(), [], {}
    keys = [f"key {n}" for n in range(12)]

    async def work(label: str):
        key = current_run().job.key
        if key in running:
            overlaps.append(key)
        running.add(key)
        await anyio.sleep(0.003)
        running.discard(key)
        last_run[key] = label

    async def meddle(jobs, seed):
        dice = random.Random(seed)
        for _ in range(30):
            key, when = dice.choice(keys), dice.choice([0, 0, Debounce(0), None])
            if when is None:
                await jobs.cancel(key)
            else:
                await jobs.schedule(when, work, "storm", key=key, on_conflict="replace")

    a, b, c = everyone = [DurableScheduler(db.url, poll_interval=0.02) for _ in range(3)]
    for jobs in everyone:
        jobs.task("work")(work)
    async with a, b, c:
        async with anyio.create_task_group() as group:
            for seed in range(24):
                group.start_soon(meddle, everyone[seed % 3], seed)
        for key in keys:
            await a.schedule(0, work, "last", key=key, on_conflict="replace")
        await eventually(lambda: db.count() == 0)
    assert (overlaps, last_run) == ([], dict.fromkeys(keys, "last"))
    assert "waiting for its store" not in caplog.text

"""An earlier release's real code and today's, on one store. It needs the git history."""

from functools import partial
from pathlib import Path

import anyio
import psycopg
import pytest

import aiodefer
from aiodefer.durable import DurableScheduler

from . import released
from .either_release import declare_lenient
from .service import declare_tasks
from .support import ONE_LOOP, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]

NEW = Path(aiodefer.__file__).parents[1]


@pytest.fixture(params=released.COMMITS)
def old(request, source_of):
    return source_of(request.param)


@pytest.fixture
def spawn(db, workers):
    def spawn(source, *arguments):
        command = ["-m", "tests.durable.either_release", *arguments]
        return workers.spawn(command, URL=db.url, DIRECTORY=workers.directory, PYTHONPATH=source)

    return spawn


async def succeeds(process, workers):
    assert await anyio.to_thread.run_sync(process.wait) == 0, workers.log()


@pytest.mark.parametrize("direction", ["upgrade", "rollback"])
async def test_jobs_in_every_state_pass_from_one_release_to_the_other(
    db, workers, old, spawn, direction
):
    first, second = (old, NEW) if direction == "upgrade" else (NEW, old)
    await succeeds(spawn(first, "stock"), workers)
    states = {state for (state,) in db.execute("SELECT state FROM aiodefer_jobs")}
    assert states == {"pending", "running", "failed", "cancelled", "finished"}
    assert ("snoozed_until" in str(db.layout())) == (first is NEW)

    workers.journal.write_text("")
    await succeeds(spawn(second, "resume"), workers)
    # 0.1 starts a replaced job again once its lease has lapsed.
    again = ["replaced@30#2"] if "release-0.1-" in str(second) else []
    assert sorted(workers.labels("run")) == sorted(
        [
            *again,
            "debounced@20#1",
            "lapsed@30#2",
            "behind@30#1",
            "flaky#2",
            "nightly@120#1",
            "series@200#1",
            "series@400#1",
            "later@900#1",
        ]
    )
    assert workers.labels("left") == ["broken:failed", "nightly:pending"]


async def test_the_command_uses_a_store_of_0_2_as_it_is(db, workers, source_of, spawn, run):
    await succeeds(spawn(source_of("0.2"), "stock"), workers)
    layout = db.layout()
    [(id, key)] = db.execute("SELECT id, key FROM aiodefer_jobs WHERE key = 'nightly'")
    for command in (
        ["stats"],
        ["jobs"],
        ["history", "--outcome", "failed"],
        ["show", id],
        ["pause", key],
        ["run-now", key],
        ["retry", "--all"],
        ["cancel", key, "--interrupt"],
    ):
        status, _, complaint = await anyio.to_thread.run_sync(run, command[0], db.url, *command[1:])
        assert (status, complaint) == (0, ""), command
    status, _, complaint = await anyio.to_thread.run_sync(run, "send", db.url, key, "go")
    assert (status, "takes no signals; run `aiodefer migrate`" in complaint) == (1, True)
    assert db.layout() == layout


async def test_an_upgrade_of_0_2_locks_one_table_at_a_time(postgres, workers, source_of):
    """A turn of 0.2 may hold `aiodefer_tasks`, and then ask for `aiodefer_jobs`."""
    migrate = ["-m", "aiodefer", "migrate", postgres.url]
    await succeeds(workers.spawn(migrate, PYTHONPATH=source_of("0.2")), workers)
    queued = "SELECT 1 FROM pg_locks WHERE relation = 'aiodefer_tasks'::regclass AND NOT granted"
    with psycopg.connect(postgres.url) as turn:
        turn.execute("TABLE aiodefer_tasks")
        upgrade = workers.spawn(migrate)
        await eventually(lambda: postgres.execute(queued))
        turn.execute("LOCK TABLE aiodefer_jobs IN ROW EXCLUSIVE MODE NOWAIT")
    await succeeds(upgrade, workers)


async def test_0_1_runs_what_callers_transactions_have_left_once_it_is_settled(
    postgres, workers, source_of, run
):
    jobs = DurableScheduler(postgres.url, worker=False)
    tasks = declare_tasks(jobs)
    await jobs.schedule_many(0, tasks.quick, [("bulk",)])
    with psycopg.connect(postgres.url) as connection:
        jobs.schedule_blocking(0, tasks.quick, "keyless", connection=connection)
        jobs.schedule_blocking(0, tasks.quick, "keyed", key="k", connection=connection)
        await jobs.stop()
    assert postgres.execute("SELECT key FROM aiodefer_outbox") == [("k",)]
    assert (await anyio.to_thread.run_sync(run, "jobs", postgres.url))[0] == 0
    workers.start(postgres, PYTHONPATH=source_of("0.1"))
    await eventually(lambda: postgres.count() == 0)
    assert sorted(workers.labels("end")) == ["bulk", "keyed", "keyless"]


async def test_a_rolling_deploy_and_its_rollback_lose_double_and_overlap_nothing(
    db, workers, old, spawn
):
    def start(source, prefix):
        worker = workers.start(db, PYTHONPATH=source, SERIES="endless", SLOTS=3)
        return worker, spawn(source, "produce", prefix)

    async def runs_jobs_of(worker, prefix):
        """From now on: some of that producer's, with and without a key, and slots of the series."""
        seen = len(workers.events())

        def has_run_each():
            own = [
                (what, label) for what, label, pid in workers.events()[seen:] if pid == worker.pid
            ]
            keys = {label[0] for what, label in own if what == "end" and f":{prefix}" in label}
            return keys == {"k", "N"} and any(what == "tick" for what, _ in own)

        await eventually(has_run_each)

    async def stop(worker, producer):
        worker.terminate()
        workers.open_gate(f"stop-{producer.pid}")
        await succeeds(worker, workers)
        await succeeds(producer, workers)

    before = start(old, "old")
    await runs_jobs_of(before[0], "old")
    assert "snoozed_until" not in str(db.layout())
    upgraded = start(NEW, "new")
    await runs_jobs_of(upgraded[0], "old")
    await runs_jobs_of(before[0], "new")
    await stop(*before)
    await runs_jobs_of(upgraded[0], "new")
    worker, producer = start(old, "back")
    await runs_jobs_of(worker, "new")
    await stop(*upgraded)
    await runs_jobs_of(worker, "back")
    workers.open_gate("stop")
    await succeeds(producer, workers)
    await eventually(lambda: db.count() == 1)  # The series.

    assert sorted(workers.labels("end")) == sorted(workers.labels("stored"))
    ticks = workers.labels("tick")
    twice = [event for event in workers.events("tick") if ticks.count(event[1]) > 1]
    assert twice == [], workers.log()
    for key in ("k0:", "k1:", "k2:"):
        steps = [
            what for what, label, _ in workers.events() if key in label and what in ("start", "end")
        ]
        assert steps == ["start", "end"] * (len(steps) // 2)
    assert "ERROR" not in workers.log()
    assert db.execute("SELECT version FROM aiodefer_schema") == [(1,)]


async def test_no_older_worker_runs_a_job_without_its_keywords(
    jobs, clock, workers, old, spawn, monkeypatch
):
    lenient = declare_lenient(jobs)
    await jobs.schedule(0, lenient, 1)
    job = await jobs.schedule(0, partial(lenient, locale="de"), 1)
    await succeeds(spawn(old, "work_briefly"), workers)
    assert workers.labels("run") == ["1:"]
    is_first_release = "release-0.1-" in str(old)
    assert workers.labels("left") == ["failed" if is_first_release else "pending"]

    assert (await jobs.find(job.id)).kwargs == {"locale": "de"}
    assert await jobs.retry(job.id) == is_first_release
    clock.jump(60)
    monkeypatch.setenv("DIRECTORY", str(workers.directory))
    async with jobs:
        await clock.advance(0)
    assert workers.labels("run") == ["1:", "1:locale"]

"""The commands that pause, hasten, filter, and work in bulk."""

import json

import anyio
import pytest

from aiodefer import Every

from . import released
from .support import ONE_LOOP, eventually, recorder

APP = """
import asyncio, os
from aiodefer.durable import DurableScheduler

jobs = DurableScheduler(os.environ["URL"], poll_interval=0.05, stop_timeout=0)

@jobs.task("mail", queue="mail")
async def mail():
    await asyncio.Event().wait()

@jobs.task("other")
async def other():
    pass
"""


@pytest.fixture
def listed(db, run):
    def listed(field, *options):
        return [each[field] for each in json.loads(run("jobs", db.url, "--json", *options)[1])]

    return listed


def work(jobs, clock, seconds):
    async def work():
        async with jobs:
            await clock.advance(seconds)

    anyio.run(work)


def test_pause_and_resume_a_key_or_a_task(db, run, jobs, clock):
    note, runs = recorder(jobs, clock)
    other, other_runs = recorder(jobs, clock, "other")
    jobs.schedule_blocking(1, note, key="k", tag="t\x1b", priority=2)
    jobs.schedule_blocking(2, other)
    assert run("pause", db.url, "k") == (0, "Paused 'k'.\n", "")
    assert run("pause", db.url, "--task", "other") == (0, "Paused the task 'other'.\n", "")
    assert "check the name" in run("pause", db.url, "--task", "ohter")[2]
    assert run("jobs", db.url, "--name", "note")[1].splitlines() == [
        "ID  STATE   DUE                   ATTEMPTS  NAME  KEY  PRIORITY  TAG    ARGS  LAST ERROR",
        r"1   paused  2030-01-01T00:00:01Z  0         note  k    2         t\x1b  []    -",
    ]
    work(jobs, clock, 5)
    assert (runs, other_runs) == ([], [])
    assert run("resume", db.url, "k")[0] == run("resume", db.url, "--task", "other")[0] == 0
    work(jobs, clock, 0)
    assert (runs, other_runs) == ([(5,)], [(5,)])
    for command in ("pause", "resume", "run-now"):
        status, _, complaint = run(command, db.url, "k")
        assert (status, "no pending or running job has the key 'k'" in complaint) == (1, True)


def test_a_command_says_if_a_tasks_pause_still_holds(db, run, jobs, clock):
    jobs.schedule_blocking(100, recorder(jobs, clock)[0], key="k")
    run("pause", db.url, "--task", "note")
    assert "'ntoe' was not paused" in run("resume", db.url, "--task", "ntoe")[1]
    for command in ("resume", "run-now"):
        status, _, warning = run(command, db.url, "k")
        assert (status, "Its task 'note' is paused" in warning) == (0, True)
    assert run("resume", db.url, "--task", "note") == (0, "Resumed the task 'note'.\n", "")
    assert run("resume", db.url, "k") == (0, "Resumed 'k'.\n", "")


def test_run_now(db, run, deploy):
    jobs, runs = deploy(clock=None), []
    jobs.schedule_blocking(Every(9000), jobs.task("note")(lambda: runs.append(1)), key="k")
    assert run("run-now", db.url, "k") == (0, "'k' is due now.\n", "")
    status, _, complaint = run("run-now", db.url, "k")
    assert (status, "already has a run that waits to start" in complaint) == (1, True)

    async def wait_for_it():
        async with jobs:
            await eventually(lambda: runs)

    anyio.run(wait_for_it)


def test_retry_and_delete_in_bulk(db, run, jobs, clock, listed):
    for name in ("a", "b"):
        task = jobs.task(name)(lambda: 1 / 0)
        for tag in ("x", "x", "y"):
            jobs.schedule_blocking(0, task, tag=tag)
    work(jobs, clock, 0)
    assert listed("id", "--name", "b", "--tag", "x") == [4, 5]
    retried = run("retry", db.url, "--all", "--name", "a", "--spread", 3000)
    assert retried == (0, "3 job(s) are pending again.\n", "")
    assert len(set(listed("due_at", "--state", "pending"))) == 3
    deleted = run("delete", db.url, "--all", "--state", "failed", "--tag", "x")
    assert deleted == (0, "Deleted 2 job(s).\n", "")
    assert sorted(listed("id")) == [1, 2, 3, 6]


def test_bad_usage_changes_nothing(sqlite, run):
    for command, *options, words in [
        ("retry", "either ID or --all"),
        ("retry", 1, "--all", "either ID or --all"),
        ("retry", "--spread", 0, 1, "--spread goes with --all"),
        ("delete", "--name", "a", 1, "--name goes with --all"),
        ("delete", "--all", "needs --state"),
        ("pause", "either KEY or --task"),
        ("resume", "--task", "a", "k", "either KEY or --task"),
    ]:
        status, _, complaint = run(command, sqlite.url, *options)
        assert (status, words in complaint) == (2, True), complaint
    assert not sqlite.path.exists()


def test_a_store_of_the_first_release_is_filtered_and_changed_as_it_is(db, run, listed):
    released.restore(db)
    layout, rows = db.layout(), released.rows(db)
    for command in (["pause", "k"], ["resume", "--task", "t"], ["run-now", "k"]):
        status, _, complaint = run(command[0], db.url, *command[1:])
        assert (status, "aiodefer migrate" in complaint) == (1, True)
    assert "aiodefer migrate" in run("cancel", db.url, "k", "--interrupt")[2]
    assert "aiodefer migrate" in run("send", db.url, "k", "go")[2]
    assert released.rows(db) == rows

    names = listed("name")
    assert listed("name", "--name", names[0]) == [names[0]] * names.count(names[0])
    assert listed("id", "--tag", "any") == []
    assert run("retry", db.url, "--all")[1] == "1 job(s) are pending again.\n"
    pending = len(listed("id", "--state", "pending"))
    assert run("delete", db.url, "--all", "--state", "pending")[1] == f"Deleted {pending} job(s).\n"
    assert db.layout() == layout


@pytest.mark.anyio
@pytest.mark.parametrize(*ONE_LOOP)
@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_narrowed_worker_and_an_interrupt(db, deploy, clock, workers, run, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    jobs = deploy(clock=None, worker=False)
    (mail, _), (other, _) = recorder(jobs, clock, "mail"), recorder(jobs, clock, "other")
    await jobs.schedule(0, other)
    await jobs.schedule_many(0, mail, [(), (), ()], key=iter("abc").__next__)

    def start(*options):
        main = (
            f"import os; os.chdir({str(tmp_path)!r}); import aiodefer.__main__ as m; exit(m.main())"
        )
        return workers.spawn(["-c", main, "worker", "app:jobs", *options], URL=db.url)

    async def runs_exactly(keys):
        return [job.key for job in await jobs.jobs("running")] == keys

    misspelt = start("--queue", "mial")
    start("--queue", "mail", "--concurrency", 2)
    await eventually(lambda: runs_exactly(["a", "b"]))
    cancelled = await anyio.to_thread.run_sync(run, "cancel", db.url, "a", "--interrupt")
    assert cancelled == (0, "Cancelled 'a'.\n", "")
    await eventually(lambda: runs_exactly(["b", "c"]))
    assert [job.name for job in await jobs.jobs("pending")] == ["other"]
    assert await eventually(misspelt.poll) == 1
    assert "no task is in the queue 'mial'" in workers.log()

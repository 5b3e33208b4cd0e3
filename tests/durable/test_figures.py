"""What an operator is told of tasks, series and workers, by the API and by `aiodefer stats`."""

import json
import os
import socket
from functools import partial
from importlib.metadata import version

import anyio
import pytest

from aiodefer import Every, Limit, Retry, current_run
from aiodefer.durable import DurableScheduler, TaskStatistics
from aiodefer.durable._store.reads.counts import read_figures

from .support import ONE_LOOP, at, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]


async def by_name(jobs):
    return {task.name: task for task in await jobs.tasks()}


async def details(jobs, limit=1000):
    return {task.name: task for task in (await jobs._admin.figures(limit)).tasks}


def declare(jobs, name="nightly", trigger=None, **options):
    jobs.scheduled(trigger or Every(100), name=name, **options)(lambda: None)
    return jobs


def orphan_warnings(caplog):
    return [each for each in caplog.records if "no live worker declares" in each.getMessage()]


async def test_each_task_has_its_figures(deploy, jobs, clock):
    slow, _ = recorder(jobs, clock, "slow", takes=500)
    producer = deploy(worker=False)
    unserved, _ = recorder(producer, clock, "unserved", priority=3)

    @jobs.task("broken")
    async def broken():
        raise ValueError

    assert await jobs.tasks() == []
    async with jobs:
        for delay in (0, 0, 900):
            await jobs.schedule(delay, slow)
        await jobs.schedule(0, broken)
        for delay in (5, 7, 900):
            await producer.schedule(delay, unserved)
        await jobs.pause_task("empty")
        await clock.advance(12)

        assert await producer.tasks() == [
            TaskStatistics("broken", failed=1, workers=1),
            TaskStatistics("empty", paused=True),
            TaskStatistics("slow", pending=1, running=2, workers=1),
            TaskStatistics("unserved", pending=3, due=2, lateness=7),
        ]
        await jobs.stop("cancel")


async def test_counts_stop_at_their_limit_and_lateness_does_not(jobs, clock):
    note, _ = recorder(jobs, clock)
    await jobs.schedule_many(1, note, [()] * 20, priority=5)
    await jobs.schedule(0, note, priority=-5)
    await clock.advance(9)
    task = (await details(jobs, limit=5))["note"]
    assert (task.pending, task.due, task.lateness) == (5, 5, 9)


async def test_names_that_differ_only_after_a_long_prefix(jobs, clock):
    names = ["x" * 500, "x" * 600 + "a", "x" * 600 + "b"]
    for count, name in enumerate(names, 1):
        await jobs.schedule_many(count, recorder(jobs, clock, name)[0], [()] * count)
    await clock.advance(5)
    assert [(t.name, t.pending, t.lateness) for t in await jobs.tasks()] == [
        (name, count, 5 - count) for count, name in enumerate(names, 1)
    ]


@pytest.mark.parametrize("retry", [None, Retry(3, backoff=[10])])
async def test_a_series_fails_from_the_end_of_a_slot_until_a_success(jobs, clock, retry):
    @jobs.scheduled(Every(100), name="nightly", retry=retry)
    async def nightly():
        await clock.sleep(4)
        if current_run().slot_at < at(300):
            raise ValueError("no disk")

    seen = {}
    async with jobs:
        for time in (102, 106, 150, 202, 206, 216, 250, 302, 306):
            await clock.advance((at(time) - clock.now()).total_seconds())
            seen[time] = (await by_name(jobs))["nightly"].failed
    first_end = 150 if retry else 106
    assert seen == {time: int(first_end <= time <= 302) for time in seen}


async def test_the_failing_series_of_one_task_do_not_hide_those_of_another(jobs, clock):
    for name, count in (("many", 3), ("nightly", 1)):
        task = jobs.task(name)(lambda: 1 / 0)
        for number in range(count):
            await jobs.schedule(Every(100), task, key=f"{name}:{number}")
    async with jobs:
        await clock.advance(101)
    assert [task.failing_series for task in (await details(jobs, limit=2)).values()] == [3, 1]


async def test_an_interruption_is_no_failure(jobs, clock):
    @jobs.scheduled(Every(100), name="nightly", max_lateness=5)
    async def nightly():
        await clock.sleep(50)

    async with jobs:
        await clock.advance(101)
        await jobs.stop("cancel")
    assert (await jobs.get("nightly")).last_error == "[interrupted]"
    assert (await by_name(jobs))["nightly"].failed == 0


async def test_work_that_waits_for_a_reason_is_not_late(jobs, clock):
    keyed, _ = recorder(jobs, clock, "keyed", takes=500)
    limited, _ = recorder(jobs, clock, "limited", limit=Limit("api", rate=1, per=500))
    held, _ = recorder(jobs, clock, "held")
    stopped, _ = recorder(jobs, clock, "stopped")

    @jobs.task("retried", retry=Retry(2, backoff=[500]))
    async def retried():
        raise ValueError

    async with jobs:
        await jobs.pause_task("stopped")
        for _ in range(2):
            await jobs.schedule(0, keyed, key="k", on_conflict="queue")
            await jobs.schedule(0, limited)
        await jobs.schedule(1, held, key="held")
        await jobs.pause("held")
        await jobs.schedule(0, stopped)
        await jobs.schedule(0, retried)
        await clock.advance(60)

        tasks = await details(jobs)
        assert {name: (t.lateness, t.due_paused, t.due_held) for name, t in tasks.items()} == {
            "keyed": (0, 0, 1),
            "limited": (0, 0, 1),
            "held": (0, 1, 0),
            "stopped": (0, 1, 0),
            "retried": (0, 0, 0),
        }
        assert tasks["keyed"].held_for == tasks["keyed"].running_for == 60
        await jobs.stop("cancel")

    await clock.advance(540)  # With no worker, the limit has room and the retry is due.
    tasks = await by_name(jobs)
    assert 90 <= tasks["limited"].lateness <= 100
    assert (tasks["retried"].lateness, tasks["held"].lateness) == (100, 0)


async def test_the_job_of_a_dead_worker_is_late_from_the_end_of_its_lease(db, jobs, clock):
    await jobs.schedule(0, recorder(jobs, clock)[0])
    db.execute("UPDATE aiodefer_jobs SET state = 'running', visible_at = due_at + 30000000")
    await clock.advance(29)
    assert await jobs.tasks() == [TaskStatistics("note", running=1)]
    await clock.advance(11)
    assert await jobs.tasks() == [TaskStatistics("note", running=1, lateness=10)]


async def test_damage_stops_no_figures(sqlite, clock):
    jobs = DurableScheduler(sqlite.url, clock=clock)
    note, _ = recorder(jobs, clock)
    async with jobs:
        await jobs.schedule_many(100, note, [()] * 4)
        sqlite.run_script("""
            UPDATE aiodefer_jobs SET name = CAST(x'ff' AS TEXT), due_at = 0 WHERE id = 1;
            UPDATE aiodefer_jobs SET name = x'ff', due_at = 0 WHERE id = 2;
            UPDATE aiodefer_jobs SET due_at = -9e18, visible_at = 'soon' WHERE id = 3;
            UPDATE aiodefer_workers SET tasks = '7', series = '['""")
        assert sum(task.pending for task in await jobs.tasks()) == 4
        assert [worker.tasks for worker in await jobs.workers()] == [()]


async def test_a_worker_is_listed_from_its_start_to_its_stop(deploy, clock):
    jobs, producer = deploy(queues=["mail"]), deploy(worker=False)
    send, _ = recorder(jobs, clock, "send", queue="mail", takes=5000)
    recorder(jobs, clock, "resize")
    async with producer, jobs:
        [worker] = await producer.workers()
        assert (worker.host, worker.pid) == (socket.gethostname(), os.getpid())
        assert (worker.version, worker.tasks) == (version("aiodefer"), ("send",))
        assert (worker.running, worker.started_at, worker.seen_at) == (0, at(0), at(0))

        await clock.advance(86400)
        recorder(jobs, clock, "bounce", queue="mail")
        await jobs.schedule(0, send)
        await clock.advance(0)
        [later] = await producer.workers()
        assert (later.id, later.tasks, later.running) == (worker.id, ("bounce", "send"), 1)
        assert (later.started_at, later.seen_at) == (at(0), at(86400))

        await jobs.stop("cancel")
        assert await producer.workers() == []
        assert [run.worker for run in await producer.history()] == [worker.id]


async def test_a_dead_worker_ages_out_and_is_forgotten(db, deploy, jobs, clock):
    async with jobs:
        db.execute("CREATE TABLE kept AS SELECT * FROM aiodefer_workers")
    db.execute("INSERT INTO aiodefer_workers SELECT * FROM kept")
    await clock.advance(29)
    assert len(await jobs.workers()) == 1
    await clock.advance(1)
    assert await jobs.workers() == []
    await clock.advance(4000)
    async with deploy():
        assert db.execute("SELECT count(*) FROM aiodefer_workers") == [(1,)]


async def test_an_idle_worker_stays_listed_between_long_polls(sqlite):
    async with DurableScheduler(sqlite.url, lease=3, poll_interval=3600) as jobs:
        [first] = await jobs.workers()

        async def has_announced_again():
            return any(each.seen_at > first.seen_at for each in await jobs.workers())

        await eventually(has_announced_again)


async def test_a_worker_that_cannot_announce_itself_says_so_and_works_on(sqlite, clock, caplog):
    jobs = DurableScheduler(sqlite.url, clock=clock)
    note, runs = recorder(jobs, clock)
    await jobs.schedule(45, note)
    sqlite.execute(
        "CREATE TRIGGER refuse BEFORE INSERT ON aiodefer_workers"
        " BEGIN SELECT raise(ABORT, 'refused by a rule'); END"
    )
    async with jobs:
        for _ in range(5):
            await clock.advance(10)
    [record] = caplog.records
    assert "cannot announce itself" in record.getMessage()
    assert runs == [(45,)]


async def test_two_starts_at_once_list_one_worker(jobs, clock):
    async def start_and_wait():
        async with jobs:
            started.append(None)
            await done.wait()

    started, done = [], anyio.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(start_and_wait)
        group.start_soon(start_and_wait)
        await eventually(lambda: len(started) == 2)
        await clock.advance(0)
        listed = await jobs.workers()
        done.set()
    assert len(listed) == 1


async def test_a_worker_announces_itself_to_a_new_store(db, jobs, clock):
    async with declare(jobs):
        db.drop_tables()
        await eventually(partial(jobs.get, "nightly"))
        await clock.advance(0)
        assert len(await jobs.workers()) == 1
        assert db.execute("SELECT name FROM aiodefer_tasks") == [("nightly",)]


async def test_a_start_warns_of_a_series_that_is_no_longer_declared(deploy, clock, caplog):
    async with declare(declare(deploy()), "gone"):
        pass
    new = deploy()
    recorder(new, clock, "nightly")
    async with new:
        [record] = orphan_warnings(caplog)
        assert (record.levelname, record.job_name) == ("WARNING", "nightly")
        assert "await jobs.cancel('nightly')" in record.getMessage()
        await clock.advance(250)
        assert len(orphan_warnings(caplog)) == 1
        assert len(await new.history(name="nightly")) == 2
        assert (await by_name(new))["gone"] == TaskStatistics("gone", pending=1, due=1)
    # With no worker at all, nothing says that the code has dropped it.
    assert (await by_name(new))["gone"].lateness == 150


async def test_in_a_rolling_deploy_it_warns_once_the_old_worker_has_gone(deploy, clock, caplog):
    new = deploy()
    recorder(new, clock, "nightly")
    async with declare(deploy()) as old, new:
        await clock.advance(20)
        assert orphan_warnings(caplog) == []
        await old.stop()
        await clock.advance(20)
        assert len(orphan_warnings(caplog)) == 1


async def test_a_series_that_a_call_has_stored_is_no_orphan(deploy, clock, caplog):
    async with declare(deploy()):
        pass
    new = deploy()
    nightly, _ = recorder(new, clock, "nightly")
    await new.schedule(Every(100), nightly, on_conflict="replace")
    async with new:
        assert (await details(new))["nightly"].orphans == 0
    assert orphan_warnings(caplog) == []


async def test_a_series_in_a_queue_that_nobody_serves_is_late(deploy, clock):
    jobs = declare(deploy(queues=["default"]), queue="reports")
    recorder(jobs, clock)
    async with jobs:
        await clock.advance(130)
        assert (await by_name(jobs))["nightly"] == TaskStatistics("nightly", 1, 1, lateness=30)


async def test_the_work_of_a_count_does_not_grow_with_the_store(sqlite, clock):
    jobs = DurableScheduler(sqlite.url, clock=clock)
    note, _ = recorder(jobs, clock)

    def count_steps(store):
        steps = []
        store.check()
        store._connection.set_progress_handler(lambda: steps.append(None), 100)
        store.read(partial(read_figures, limit=50))
        store.close()
        return len(steps)

    work = []
    for count in (100, 3000):
        await jobs.schedule_many(0, note, [()] * count)
        await jobs.schedule_many(Every(9), note, [(n,) for n in range(count // 5)], key=_new_key)
        sqlite.execute("UPDATE aiodefer_jobs SET state = 'failed', visible_at = NULL WHERE id % 2")
        work.append(await jobs._lifetime.reader.call(count_steps))
    assert 0 < work[1] <= 1.5 * work[0]


def _new_key(_):
    return os.urandom(8).hex()


@pytest.mark.parametrize(*ONE_LOOP)
class TestTheCommand:
    """It follows the database's clock, so these jobs are stored in the past."""

    @pytest.fixture
    def stats(self, db, run):
        return partial(anyio.to_thread.run_sync, run, "stats", db.url)

    async def test_it_lists_apart_what_is_not_late(self, db, stats):
        async with declare(DurableScheduler(db.url), "gone"):
            pass
        jobs = DurableScheduler(db.url)
        note = jobs.task("note")(lambda: None)

        @jobs.scheduled(Every(3600), name="nightly")
        def nightly():
            raise ValueError("no\x1b disk")

        async def has_failed():
            return (await by_name(jobs))["nightly"].failed

        await jobs.pause_task("note")
        await jobs.schedule(0, note)
        async with jobs:
            age(db, "name <> 'nightly'")
            await jobs.run_now("nightly")
            await eventually(has_failed)
            status, out, err = await stats("--max-lateness", 600)
            _, as_json, _ = await stats("--json")
            [worker] = await jobs.workers()

        assert (status, err) == (0, "")
        tasks, workers, failing, orphans, paused = (
            [line.split() for line in part.splitlines()] for part in out.split("\n\n")
        )
        assert tasks[1:] == [
            ["gone", "1", "1", "0", "0", "0.0", "0", "-"],
            ["nightly", "1", "0", "0", "1", "0.0", "1", "-"],
            ["note", "1", "1", "0", "0", "0.0", "1", "yes"],
        ]
        assert workers[2][0] == worker.id
        assert failing[2][-3:] == ["ValueError:", "no\\x1b", "disk"]
        assert (orphans[2][1], paused[2]) == ("gone", ["note", "1"])
        figures = json.loads(as_json)
        assert [task["failed"] for task in figures["tasks"]] == [0, 1, 0]
        assert [each["key"] for each in figures["orphans"]] == ["gone"]
        assert (figures["lateness"], figures["workers"][0]["tasks"]) == (0, ["nightly", "note"])

    async def test_a_backlog_that_no_worker_serves_fails_the_check(self, db, stats):
        async with declare(DurableScheduler(db.url)):
            pass
        age(db, "true")
        status, out, err = await stats("--max-lateness", 600)
        assert status == 1
        assert "No worker is live" in out
        assert "more than 600 s late: 'nightly' by " in err
        assert (await stats("--max-lateness", 10**6))[0] == (await stats())[0] == 0

    @pytest.mark.existing_store(False)
    async def test_what_it_cannot_judge_fails_the_check(self, stats):
        status, _, err = await stats("--max-lateness", 600)
        assert (status, "no job store" in err) == (1, True)
        for bad in ("nan", "-1"):
            status, _, err = await stats("--max-lateness", bad)
            assert (status, "--max-lateness" in err) == (1, True)


def age(db, condition):
    """Make these jobs due a day sooner."""
    earlier = ", ".join(f"{each} = {each} - 86400000000" for each in ("due_at", "visible_at"))
    db.execute(f"UPDATE aiodefer_jobs SET {earlier} WHERE {condition}")

"""Real worker processes: killed, frozen, skewed, forked, and cut off from their database."""

import signal
import textwrap
import uuid
from collections import Counter

import anyio
import pytest

from aiodefer import Debounce
from aiodefer.durable import DurableScheduler, StoreError

from .databases import Postgres
from .service import declare_tasks
from .support import ONE_LOOP, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]

# Makes every lease lapse now, so that the tests can use leases that no busy machine outlasts.
EXPIRE_LEASES = "UPDATE aiodefer_jobs SET visible_at = 0 WHERE state = 'running'"


@pytest.fixture
async def jobs(db):
    async with DurableScheduler(db.url, worker=False) as jobs:
        yield jobs


@pytest.fixture
def tasks(jobs):
    return declare_tasks(jobs)


async def test_four_workers_create_one_store_and_run_everything_once(db, workers):
    for skew in (0, 0, 3600, -3600):
        workers.start(db, SERIES=1, SKEW=skew, SLOTS=5)
    await workers.have_started(4)
    async with DurableScheduler(db.url, worker=False) as jobs:
        tasks = declare_tasks(jobs)
        later = await jobs.schedule(1800, tasks.quick, "in half an hour")
        for n in range(100):
            await jobs.schedule(0.05, tasks.quick, str(n))
        await eventually(lambda: len(workers.events("end")) >= 100)
        await eventually(lambda: len(workers.events("tick")) >= 10)
        await eventually(lambda: db.count() == 2)  # With the trace of the series.
        assert await jobs.jobs() == [later]
    assert sorted(workers.labels("start")) == sorted(map(str, range(100)))
    assert len(workers.labels("tick")) == len(set(workers.labels("tick"))) == 10


async def test_no_job_is_lost_when_a_worker_is_killed_in_mid_run(db, workers, jobs, tasks):
    for n in range(30):
        await jobs.schedule(0, tasks.gated, str(n), "gate", key=f"key {n}" if n % 2 else None)
    victim = workers.start(db, LEASE=2, SLOTS=10)
    await eventually(lambda: len(workers.events("start")) >= 10)
    victim.kill()
    victim.wait()
    workers.open_gate("gate")
    workers.start(db)
    await eventually(lambda: db.count() == 0)
    assert sorted(workers.labels("end")) == sorted(map(str, range(30)))


async def test_the_late_write_of_a_frozen_worker_changes_nothing(db, workers, jobs, tasks):
    await jobs.schedule(0, tasks.stubborn, "job", "gate", key="k")
    frozen = workers.start(db, LEASE=600)
    await eventually(lambda: workers.events("start"))
    with db.locked():  # So that it is not caught holding a lock.
        frozen.send_signal(signal.SIGSTOP)
    db.execute(EXPIRE_LEASES)
    heir = workers.start(db, LEASE=600)
    await eventually(lambda: len(workers.events("start")) == 2)
    taken_over = db.execute("SELECT * FROM aiodefer_jobs")

    workers.open_gate(f"gate-{frozen.pid}")
    frozen.send_signal(signal.SIGCONT)
    await eventually(lambda: "its outcome (succeeded) is ignored" in workers.log())
    assert db.execute("SELECT * FROM aiodefer_jobs") == taken_over

    workers.open_gate("gate")
    await eventually(lambda: db.count() == 0)
    assert [pid for _, _, pid in workers.events("end")] == [frozen.pid, heir.pid]


async def test_a_job_that_kills_its_workers_fails_alone(db, workers, jobs, tasks):
    await jobs.schedule(0, tasks.gated, "before", "gate")
    await jobs.schedule(0, tasks.poison)
    await jobs.schedule(0, tasks.gated, "after", "gate")
    for death in range(3):
        worker = workers.start(db)
        if death == 2:
            await eventually(lambda: workers.labels("start").count("before") == 3)
            workers.open_gate("gate")
        assert await anyio.to_thread.run_sync(worker.wait) == -signal.SIGKILL
        db.execute(EXPIRE_LEASES)
    survivor = workers.start(db)
    await eventually(lambda: db.count() == 1)
    [failed] = await eventually(lambda: jobs.jobs("failed"))
    assert (failed.name, failed.attempts) == ("poison", 3)
    assert workers.labels("start").count("poison") == 3
    assert sorted(workers.labels("end")) == ["after", "before"]
    assert survivor.poll() is None


async def test_a_job_replaced_or_debounced_in_mid_run_waits_for_that_run(db, workers, jobs, tasks):
    calls = {"replaced": 0, "debounced": Debounce(0)}
    for key, when in calls.items():
        await jobs.schedule(when, tasks.gated, f"{key}-1", "gate", key=key)
    workers.start(db, SLOTS=2)
    await eventually(lambda: len(workers.events("start")) == 2)
    workers.start(db)
    for n in (2, 3):
        for key, when in calls.items():
            await jobs.schedule(when, tasks.quick, f"{key}-{n}", key=key, on_conflict="replace")
    await jobs.schedule(0, tasks.quick, "bystander")
    await eventually(lambda: "bystander" in workers.labels("end"))
    workers.open_gate("gate")
    await eventually(lambda: db.count() == 0)
    for key in calls:
        story = [f"{what} {label[-1]}" for what, label, _ in workers.events() if key in label]
        assert story == ["start 1", "end 1", "start 3", "end 3"]


async def test_sigterm_drains_and_then_releases(db, workers, jobs, tasks):
    await jobs.schedule(0, tasks.gated, "finishes", "gate")
    patient = workers.start(db, SLOTS=1)
    await eventually(lambda: workers.events("start"))
    await jobs.schedule(0, tasks.stubborn, "lingers", "late-gate")
    hasty = workers.start(db, STOP_TIMEOUT=0)
    await eventually(lambda: len(workers.events("start")) == 2)
    patient.terminate()
    hasty.terminate()
    await eventually(lambda: workers.log().count("Draining") == 2 and "Still" in workers.log())
    assert "Draining: waiting for job 'gated' (id 1, attempt 1)" in workers.log()
    assert "Still waiting for job 'stubborn' (id 2, attempt 1)" in workers.log()
    assert "Stopped" not in workers.log()
    workers.open_gate("gate")
    workers.open_gate("late-gate")
    assert [await anyio.to_thread.run_sync(each.wait) for each in (patient, hasty)] == [0, 0]
    assert workers.log().count("Stopped") == 2
    [left] = await jobs.jobs()
    assert (left.args[0], left.state, left.attempts) == ("lingers", "pending", 0)


async def test_a_scheduler_that_was_in_use_at_a_fork_works_on_both_sides(db, workers):
    program = """
        import asyncio, os, sys
        from aiodefer.durable import DurableScheduler

        jobs = DurableScheduler(sys.argv[1], worker=False)
        note = jobs.task("note")(lambda who: None)

        async def serve(who):
            async with jobs:
                for _ in range(20):
                    await jobs.schedule(60, note, who)

        jobs.schedule_blocking(60, note, "before")
        child = os.fork()
        asyncio.run(serve("parent" if child else "child"))
        if child:
            assert os.waitpid(child, 0)[1] == 0
            jobs.schedule_blocking(60, note, "after")
    """
    process = workers.spawn(["-c", textwrap.dedent(program), db.url])
    assert await anyio.to_thread.run_sync(process.wait) == 0, workers.log()
    stored = Counter(job.args[0] for job in await DurableScheduler(db.url).jobs())
    assert stored == {"before": 1, "parent": 20, "child": 20, "after": 1}


async def test_postgres_tells_a_worker_of_new_jobs_even_after_a_restart(cluster, workers):
    db = Postgres(cluster.url(), f"test_{uuid.uuid4().hex}")
    workers.start(db, POLL=3600)
    await workers.have_started(1)
    accepted, refusals = [], []

    async def keep_scheduling():
        while True:
            label = uuid.uuid4().hex
            try:
                await jobs.schedule(0, tasks.quick, label)
                accepted.append(label)
            except StoreError as error:
                refusals.append(error)
            await anyio.sleep(0.005)

    async with DurableScheduler(db.url, worker=False) as jobs:
        tasks = declare_tasks(jobs)
        async with anyio.create_task_group() as group:
            for _ in range(4):
                group.start_soon(keep_scheduling)
            await eventually(lambda: len(workers.events("end")) > 50)
            await anyio.to_thread.run_sync(cluster.stop)
            try:
                await eventually(lambda: refusals)
            finally:
                await anyio.to_thread.run_sync(cluster.start)
            before_restart = len(accepted)
            await eventually(lambda: len(accepted) > before_restart + 50)
            group.cancel_scope.cancel()
        # A claim whose commit was cut off may have been made, and then has to lapse.
        with db.locked():
            db.execute(EXPIRE_LEASES)
        await jobs.schedule(0, tasks.quick, "last")
        await eventually(lambda: set(workers.labels("end")) >= {*accepted, "last"})

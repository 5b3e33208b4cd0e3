"""Steps, in a store that an earlier release's real workers share. It needs the git history."""

import pytest

from aiodefer.durable import DurableScheduler, steps

from . import released
from .service import declare_tasks
from .support import ONE_LOOP, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]


@pytest.mark.parametrize("release", released.COMMITS)
async def test_an_older_worker_runs_plain_jobs_and_never_a_child(
    db, workers, source_of, release, monkeypatch
):
    monkeypatch.setattr("aiodefer.durable._worker.pruner.AUDIT_INTERVAL", 0.1)
    errors, ran, answers = [], [], []
    options = {"poll_interval": 0.05, "on_error": lambda job, error: errors.append(error)}
    # This worker leaves the children alone, so the older one is sure to meet them.
    jobs = DurableScheduler(db.url, queues=["parents"], **options)
    quick = declare_tasks(jobs).quick
    newer = DurableScheduler(db.url, **options)

    @newer.task("quick")
    async def run_child(label: str):
        ran.append(label)

    @jobs.task("parent", queue="parents")
    async def parent():
        await steps.run("first", ran.append, "first")
        await steps.sleep("rest", 0.05)
        answers.append(await steps.receive("go"))
        answers.append(await steps.gather("all", quick, [("child-1",), ("child-2",)]))

    async def share(prefix):
        for n in range(4):
            await jobs.schedule(0, quick, f"{prefix}-{n}", key=f"{prefix}-{n}" if n % 2 else None)
        await eventually(lambda: sum(prefix in label for label in workers.labels("end")) == 4)

    async def has_met_both_children():
        children = await jobs.jobs(name="quick")
        return len(children) == 2 and all(job.last_error for job in children) and children

    async with jobs:
        old = workers.start(db, PYTHONPATH=source_of(release))
        job = await jobs.schedule(0, parent, key="k")
        await share("before")
        assert await jobs.send("k", "go", "signal")
        children = await eventually(has_met_both_children)
        await share("after")
        old.terminate()
        await eventually(lambda: old.poll() is not None)

        states = [(await jobs.find(child.id)).state for child in children]
        assert states == ["failed" if release == "0.1" else "pending"] * 2
        if release == "0.1":
            [group] = await eventually(lambda: errors)
            assert len(group.exceptions) == 2
            assert await jobs.retry(job.id)
        async with newer:
            await eventually(lambda: db.count() == 0)

    assert old.returncode == 0, workers.log()
    assert [label for label in workers.labels("start") if "child" in label] == []
    assert len(workers.labels("start")) == 8
    assert sorted(ran) == ["child-1", "child-2", "first"]
    assert answers[-2:] == ["signal", [None, None]]
    assert len(errors) == (release == "0.1")
    for table in ("aiodefer_steps", "aiodefer_children"):
        assert db.execute(f"SELECT * FROM {table}") == []

"""Asking a store about one job: `find`, `explain`, `count` and `aiodefer show`."""

import json
from datetime import timedelta

import anyio
import pytest

from aiodefer import Cron, Every, Limit, Retry, Snooze, Wait, current_run

from .support import ONE_LOOP, at, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]


@pytest.fixture
def show(run, db):
    async def show(*arguments):
        return await anyio.to_thread.run_sync(run, "show", db.url, *arguments)

    return show


def failing(jobs, **options):
    @jobs.task("broken", **options)
    async def broken(*args):
        raise OSError("down")

    return broken


async def test_find_follows_a_job_to_its_end(jobs, clock):
    note, _ = recorder(jobs, clock, takes=10)
    broken = failing(jobs)
    async with jobs:
        job = await jobs.schedule(5, note, "a", key="k", tag="t")
        failed = await jobs.schedule(0, broken, "b")
        cancelled = await jobs.schedule(5, note, key="unrun")
        interrupted = await jobs.schedule(5, note, key="cut")
        assert await jobs.find(job.id) == job
        await jobs.cancel("unrun")
        await clock.advance(6)
        assert (await jobs.find(job.id)).state == "running"
        await jobs.cancel("cut", interrupt=True)
        assert (await jobs.find(interrupted.id)).state == "cancelled"
        await clock.advance(20)

        found = await jobs.find(job.id)
        assert (found.state, found.name, found.key, found.args) == ("succeeded", "note", "k", ())
        found = await jobs.find(failed.id)
        assert (found.state, found.args, found.last_error) == ("failed", ("b",), "OSError: down")
        assert (await jobs.find(interrupted.id)).state == "cancelled"
        for each in job, failed, interrupted:
            assert await jobs.explain(each.id) == ()
        for id in cancelled.id, 999, -1, 10**30:
            assert await jobs.find(id) is None
            for ask in jobs.explain, jobs.result:
                with pytest.raises(LookupError, match="no job with the id"):
                    await ask(id)


async def test_find_knows_an_expired_job_and_a_series_that_has_run_out(jobs, clock):
    note, _ = recorder(jobs, clock)
    async with jobs:
        late = await jobs.schedule(at(-100), note, max_lateness=1)
        series = await jobs.schedule(Every(1, times=2), note)
        await clock.advance(5)
        assert [(await jobs.find(job.id)).state for job in (late, series)] == [
            "expired",
            "succeeded",
        ]
        assert await jobs.explain(series.id) == ()


async def test_count_is_the_length_of_the_listing(jobs, clock):
    note, _ = recorder(jobs, clock, takes=10)
    broken = failing(jobs)
    async with jobs:
        await jobs.schedule_many(100, note, [()] * 120, tag="many")
        for tag in "many", "few", None:
            await jobs.schedule(0, note, tag=tag, key=f"running {tag}")
            await jobs.schedule(0, broken, tag=tag)
        await clock.advance(1)
        await jobs.delete((await jobs.get("running few")).id)
        assert await jobs.count() == 125
        for state in None, "pending", "running", "failed", "cancelled", "succeeded":
            for name in None, "note", "broken", "other":
                for tag in None, "many", "few":
                    listed = await jobs.jobs(state, 1000, name=name, tag=tag)
                    assert await jobs.count(state, name=name, tag=tag) == len(listed)
        await jobs.stop("cancel")


async def test_a_series_shows_its_trigger_where_that_can_be_known(jobs, deploy):
    class Custom(Cron):
        def next_after(self, instant):
            return super().next_after(instant)

    nightly, custom = Cron("0 3 * * *", tz="Europe/Oslo"), Custom("0 * * * *")
    jobs.scheduled(nightly, name="nightly")(lambda: None)
    jobs.scheduled(custom, name="custom")(lambda: None)
    once = jobs.task("once")(lambda: None)
    async with jobs, deploy(worker=False) as reader:
        await jobs.schedule(5, once)
        expected = {"nightly": nightly, "custom": custom, "once": None}
        assert {job.name: job.trigger for job in await jobs.jobs()} == expected
        found = [await reader.find(job.id) for job in await reader.jobs()]
        assert {job.name: job.trigger for job in found} == expected | {"custom": None}


async def test_a_worker_announces_its_capacity(deploy, clock, db):
    jobs = deploy(max_concurrency=7)
    recorder(jobs, clock)
    async with jobs:
        assert [worker.max_concurrency for worker in await jobs.workers()] == [7]
        db.execute("UPDATE aiodefer_workers SET max_concurrency = NULL")
        assert [worker.max_concurrency for worker in await jobs.workers()] == [None]


async def test_a_task_that_is_declared_during_an_announcement_is_announced_too(jobs, clock, db):
    async with jobs:
        await clock.advance(0)
        with db.locked():
            for name in "first", "second":
                recorder(jobs, clock, name)
                with anyio.move_on_after(0.05):  # The worker wakes, and waits for the lock.
                    await clock.advance(0.001)
                    await anyio.sleep_forever()

        async def has_announced_both():
            return [worker.tasks for worker in await jobs.workers()] == [("first", "second")]

        await eventually(has_announced_both)


def forget_what_0_2_does_not_write(db):
    db.execute("UPDATE aiodefer_jobs SET snoozed_until = NULL")
    db.execute("UPDATE aiodefer_tasks SET task_limit = NULL")
    db.execute("UPDATE aiodefer_workers SET max_concurrency = NULL")


async def test_rows_of_0_2_get_the_best_answer_that_their_columns_allow(jobs, deploy, clock, db):
    note, _ = recorder(jobs, clock, takes=100, limit=Limit("one", concurrency=1))
    broken = failing(jobs, retry=Retry(2, backoff=[50]))

    @jobs.task("snooze", retry=Retry(2, backoff=[0]))
    async def snooze(fails_first: bool = False):
        raise OSError("down") if fails_first and current_run().attempt == 1 else Snooze(at(60))

    async with jobs, deploy(worker=False) as reader:
        await jobs.schedule(0, note)
        expected = [
            (await jobs.schedule(0, note), Wait("limit")),
            (await jobs.schedule(70, note), Wait("time", at(70))),
            (await jobs.schedule(0, broken), Wait("retry", at(50))),
            (await jobs.schedule(0, snooze), Wait("snooze", at(60))),
            (await jobs.schedule(Every(1), snooze), Wait("snooze", at(60))),
            (later := await jobs.schedule(0, snooze, True), Wait("retry", at(60))),
        ]
        await clock.advance(2)
        assert await reader.explain(later.id) == (Wait("snooze", at(60)),)
        forget_what_0_2_does_not_write(db)
        for job, wait in expected:
            assert await reader.explain(job.id) == (wait,)
        await jobs.stop("cancel")


async def test_an_idle_worker_of_0_2_is_not_called_busy(jobs, clock, db):
    note, _ = recorder(jobs, clock)
    async with jobs:
        job = await jobs.schedule(100, note)
        await clock.advance(0.25)
        forget_what_0_2_does_not_write(db)
        # Due, before the worker's next look.
        db.execute("UPDATE aiodefer_jobs SET due_at = 1, visible_at = 1")
        assert await jobs.explain(job.id) == ()
        await jobs.stop("cancel")


async def test_the_next_try_at_an_unreadable_job_is_never_in_the_past(jobs, deploy, clock, db):
    @jobs.task("count")
    async def count(number: int):
        pass

    async with jobs:
        job = await jobs.schedule(1, count, 1)
        db.execute("UPDATE aiodefer_jobs SET args = '[[]]'")
        await clock.advance(1.25)
        [wait] = await jobs.explain(job.id)
        assert (wait.reason, wait.until > clock.now()) == ("unreadable", True)
    await clock.advance(timedelta(hours=1))
    async with deploy(worker=False) as reader:
        assert await reader.explain(job.id) == (Wait("unreadable"), Wait("unserved"))


async def test_a_limit_that_a_deploy_removes_is_no_reason_any_more(deploy, clock):
    @(old := deploy()).task("note", limit=Limit("one", concurrency=1))
    async def hold():
        raise Snooze(at(500), hold_limit=True)

    async with old:
        job = await old.schedule(0, hold)
        await clock.advance(1)
        assert [wait.reason for wait in await old.explain(job.id)] == ["snooze", "hold"]
    recorder(new := deploy(), clock)
    async with new:
        assert await new.explain(job.id) == (Wait("snooze", at(500)),)


async def test_bad_input_is_refused(jobs, clock):
    note, _ = recorder(jobs, clock)
    async with jobs:
        job = await jobs.schedule(5, note)
        for ask in jobs.find, jobs.explain:
            for id in job, str(job.id), True, 1.0, None:
                with pytest.raises(TypeError, match="id must be an int"):
                    await ask(id)
        with pytest.raises(ValueError, match="waiting"):
            await jobs.count("waiting")
        for option in "name", "tag":
            with pytest.raises(TypeError, match=option):
                await jobs.count(**{option: 5})


async def test_show_prints_a_job_why_it_waits_and_its_attempts(jobs, clock, show):
    broken = failing(jobs, retry=Retry(2, backoff=[timedelta(days=3000)]))
    async with jobs:
        job = await jobs.schedule(0, broken, "blå", key="k\x1b[2J", tag="t")
        await clock.advance(1)
        await jobs.pause(job.key)
    waits = Wait("pause"), Wait("retry", at(3000 * 86_400))

    status, text, _ = await show(job.id)
    assert status == 0
    assert "\x1b" not in text
    for words in "broken", '["blå"]', "OSError: down", "newest first", *map(str, waits):
        assert words in text

    story = json.loads((await show(job.id, "--json"))[1])
    assert (story["job"]["id"], story["job"]["key"]) == (job.id, job.key)
    assert story["waits"][:2] == [
        {"reason": "pause", "until": None, "job_id": None, "limit": None},
        {"reason": "retry", "until": waits[1].until.isoformat(), "job_id": None, "limit": None},
    ]
    assert [attempt["outcome"] for attempt in story["attempts"]] == ["failed"]


async def test_show_prints_a_series_and_an_ended_job_and_refuses_other_ids(jobs, clock, show):
    note, _ = recorder(jobs, clock)
    async with jobs:
        series = await jobs.schedule(Every(60), note)
        ended = await jobs.schedule(0, note)
        await clock.advance(1)
    assert repr(Every(60)) in (await show(series.id))[1]
    assert json.loads((await show(series.id, "--json"))[1])["job"]["trigger"] == repr(Every(60))
    _, text, _ = await show(ended.id)
    assert "State:      succeeded" in text
    assert "Why it waits" not in text
    for id, status, words in (999, 1, "no job"), (10**30, 1, "no job"), ("note", 2, "note"):
        answer = await show(id)
        assert answer[:2] == (status, "")
        assert words in answer[2]

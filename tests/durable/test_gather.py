"""`steps.gather`: a job's children."""

import itertools
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial

import pytest

from aiodefer import Every, JobCancelledError, JobProgress, Limit, Retry, Wait
from aiodefer.durable import DurableScheduler, JobFailedError, StepFailedError, steps
from aiodefer.testing import ManualClock

from .support import ONE_LOOP, START, elapsed

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]
one_loop = pytest.mark.parametrize(*ONE_LOOP)


@pytest.fixture
async def jobs(deploy):
    async with deploy(lease=3600) as jobs:
        yield jobs
        await jobs.stop("cancel")


@pytest.fixture
def runs():
    return []


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def child(jobs, clock, runs, broken):
    @jobs.task("child", priority=1)
    async def child(seconds: int, *, month: int = 1) -> date:
        runs.append(seconds)
        await clock.sleep(seconds)
        if seconds in broken:
            raise OSError(f"no {seconds}")
        return date(2030, month, seconds)

    return child


@pytest.fixture
def answers():
    return []


@pytest.fixture
def parent(jobs, child, answers):
    @jobs.task("parent")
    async def parent(rows: list[int], return_exceptions: bool = False):
        days = await steps.gather("all", child, zip(rows), return_exceptions=return_exceptions)
        answers.append([each.day if isinstance(each, date) else type(each) for each in days])

    return parent


def leftovers(db):
    tables = ("aiodefer_jobs", "aiodefer_steps", "aiodefer_children")
    return [row for table in tables for row in db.execute(f"SELECT * FROM {table}")]


async def children(jobs):
    return {job.args[0]: job for job in await jobs.jobs(name="child")}


@pytest.mark.parametrize("history", [None, 1000])
async def test_the_parent_gets_the_results_in_the_order_of_the_rows(
    deploy, db, clock, history, monkeypatch
):
    # Two children start together, and trio would let either begin first.
    monkeypatch.setattr("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", False)
    monkeypatch.setattr("trio._core._run._r.random", lambda: 0)
    jobs, starts, answers = deploy(history=history, max_concurrency=2), [], []

    @jobs.task("child", priority=1, limit=Limit("odd", concurrency=1, by=lambda day: day % 2))
    async def child(day: int, *, month: int) -> date:
        starts.append((elapsed(clock), day))
        await clock.sleep(day)
        return date(2030, month, day)

    @jobs.task("parent")
    async def parent():
        assert await steps.gather("none", child, []) == []
        rows = [(9,), (2,), (3,)] if not starts else None  # They are fixed at the first call.
        answers.append(await steps.gather("all", partial(child, month=5), rows))
        await steps.sleep("after", 1)

    async with jobs:
        job = await jobs.schedule(0, parent, tag="ann", key="k")
        await clock.advance(5)
        assert await jobs.explain(job.id) == (Wait("children"),)
        assert (await jobs.find(job.id)).progress == JobProgress(1, 3, "all")
        assert {(each.tag, each.priority) for each in await jobs.jobs(name="child")} == {("ann", 1)}
        assert not await jobs.run_now("k")
        await clock.advance(7)
        step = (await jobs.steps(job.id))[1]
        assert (step.state, step.result) == ("succeeded", [f"2030-05-0{n}" for n in (9, 2, 3)])
        await clock.advance(1)
    assert starts == [(0, 9), (0, 2), (9, 3)]
    assert answers == [[date(2030, 5, day) for day in (9, 2, 3)]] * 2
    assert leftovers(db) == []


@one_loop
async def test_it_wakes_however_its_children_end(jobs, db, clock, parent, broken, answers):
    broken.add(2)
    await jobs.schedule(0, parent, [1, 2, 7, 20], True)
    await clock.advance(3)
    found = await children(jobs)
    await jobs.delete(found[2].id)  # It has failed, and its parent still learns why.
    await jobs.delete(found[20].id)
    await clock.advance(16)
    assert answers == []  # A child that is removed in mid-run ends when that run does.
    await clock.advance(1)
    assert answers == [[1, JobFailedError, 7, JobCancelledError]]
    assert leftovers(db) == []


@one_loop
async def test_a_child_that_is_deleted_expires_or_lapses_unrun_wakes_it(
    jobs, db, clock, parent, answers
):
    await jobs.pause_task("child")
    await jobs.schedule(0, parent, [1, 2, 3], True)
    await clock.advance(1)
    found = await children(jobs)
    db.execute(f"UPDATE aiodefer_jobs SET max_lateness = 0 WHERE id = {found[1].id}")
    db.execute(
        f"UPDATE aiodefer_jobs SET token = 3, attempts = 3, lapses = 3 WHERE id = {found[2].id}"
    )
    await jobs.delete(found[3].id)
    await jobs.resume_task("child")
    await clock.advance(0)
    assert [each.__name__ for each in answers[0]] == [
        "JobExpiredError",
        "JobFailedError",
        "JobCancelledError",
    ]


@one_loop
@pytest.mark.parametrize("how", ["retry", "retry_all"])
async def test_a_retry_runs_only_the_children_that_did_not_succeed(
    jobs, db, clock, parent, broken, runs, answers, errors, how
):
    broken.add(2)
    job = await jobs.schedule(0, parent, [1, 2, 9])
    await clock.advance(5)
    found = await children(jobs)
    await jobs.delete(found[9].id)
    await clock.advance(5)
    group = errors[-1][1]
    assert [type(each) for each in group.exceptions] == [JobFailedError, JobCancelledError]
    assert f"job {found[2].id} ('child') has failed: OSError: no 2" in str(group.exceptions[0])

    broken.clear()
    runs.clear()
    await (jobs.retry(job.id) if how == "retry" else jobs.retry_all())
    await clock.advance(1)
    assert (await children(jobs))[2].id == found[2].id
    assert (await jobs.find(job.id)).progress == JobProgress(1, 3, "all")
    await clock.advance(9)
    assert (sorted(runs), answers, leftovers(db)) == ([2, 9], [[1, 2, 9]], [])


@one_loop
async def test_a_child_that_is_retried_by_hand_is_waited_for(jobs, clock, parent, broken, answers):
    broken.add(5)
    await jobs.schedule(0, parent, [5, 8])
    await clock.advance(6)
    broken.clear()
    assert await jobs.retry_all() == 1
    await clock.advance(5)
    assert answers == [[5, 8]]


@one_loop
async def test_a_caught_answer_is_saved(jobs, clock, child, broken, answers):
    @jobs.task("catcher")
    async def catcher():
        try:
            await steps.gather("all", child, [(1,)])
        except* JobFailedError as group:
            answers.append(str(group.exceptions[0]))
        await steps.sleep("after", 10)

    broken.add(1)
    await jobs.schedule(0, catcher)
    await clock.advance(2)
    broken.clear()
    await jobs.retry_all()
    await clock.advance(20)
    assert len(answers) == 2
    assert answers[0] == answers[1]


@one_loop
async def test_children_have_retries_and_steps_and_go_with_their_parent(
    jobs, db, clock, parent, runs
):
    tries = []

    @jobs.task("middle", retry=Retry(2, backoff=1))
    async def middle(rows: list[int]):
        tries.append(rows)
        if len(tries) == 1:
            raise OSError
        await steps.gather("below", parent, [(rows,)])

    @jobs.task("top")
    async def top():
        await steps.gather("below", middle, [([20, 21],)])

    await jobs.schedule(0, top, key="k")
    await clock.advance(5)
    assert (runs, await jobs.count()) == ([20, 21], 5)
    assert await jobs.cancel("k")
    assert [job.state for job in await jobs.jobs()] == ["running"] * 2
    await clock.advance(30)
    assert leftovers(db) == []


@one_loop
async def test_a_job_that_was_cancelled_stores_no_child(jobs, db, clock, child, runs):
    @jobs.task("late")
    async def late():
        await clock.sleep(2)
        await steps.gather("all", child, [(1,)])

    await jobs.schedule(0, late, key="k")
    await clock.advance(1)
    await jobs.cancel("k")
    await clock.advance(5)
    assert (runs, leftovers(db)) == ([], [])


@one_loop
async def test_children_that_end_while_the_parent_is_leaving_wake_it(jobs, clock, child, answers):
    @jobs.task("slow")
    async def slow():
        try:
            answers.append(await steps.gather("all", child, [(1,)]))
        finally:
            await clock.sleep(0 if answers else 5)

    await jobs.schedule(0, slow)
    await clock.advance(5)
    assert answers == [[date(2030, 1, 1)]]


@one_loop
async def test_each_slot_of_a_series_has_its_own_children(jobs, clock, parent, runs, answers):
    await jobs.schedule(Every(60, times=2), parent, [1, 2])
    await clock.advance(130)
    assert (runs, answers) == ([1, 2] * 2, [[1, 2]] * 2)


@one_loop
async def test_what_vanishes_behind_its_back_is_found_within_a_minute(
    jobs, db, clock, parent, answers
):
    await jobs.pause_task("child")
    await jobs.schedule(0, parent, [1, 2], True)
    gone = await jobs.schedule(0, parent, [3])
    await clock.advance(1)
    found = await children(jobs)
    db.execute(f"DELETE FROM aiodefer_jobs WHERE id IN ({found[1].id}, {gone.id})")
    db.execute(
        f"UPDATE aiodefer_jobs SET state = 'failed', visible_at = NULL WHERE id = {found[2].id}"
    )
    await clock.advance(60)
    assert answers == [[JobCancelledError, JobFailedError]]
    assert await jobs.delete_all(state="failed") == 1
    assert leftovers(db) == []


@one_loop
async def test_a_child_whose_result_cannot_be_stored_fails(jobs, clock, errors):
    child = jobs.task("child", retry=Retry(5))(lambda: (1, 2))

    @jobs.task("parent")
    async def parent():
        await steps.gather("all", child, [()])

    await jobs.schedule(0, parent)
    await clock.advance(0)
    assert [job.name for job, _ in errors] == ["child", "parent"]
    assert "cannot be stored for its parent" in str(errors[1][1].exceptions[0])


@one_loop
@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([("",)] * 100_001, "has 100,001"),
        ([("",), "ab"], "each row must be a tuple"),
        ([("",), (5,)], "do not fit"),
        ([("x" * 2**20,)], "1 MiB"),
        (itertools.repeat(("x" * 1_000_000,)), "64 MiB"),
    ],
    ids=range(5),
)
async def test_bad_rows_fail_the_job_and_store_no_child(jobs, clock, errors, rows, words):
    @jobs.task("child")
    async def child(text: str): ...

    @jobs.task("parent", retry=Retry(5))
    async def parent():
        await steps.gather("all", child, rows)

    await jobs.schedule(0, parent)
    await clock.advance(0)
    assert words in str(errors[0][1])
    assert await jobs.count() == 1


@one_loop
@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_the_functions_agree_with_the_rules_on_steps_and_children(db, functions):
    async def play():
        clock, seen = ManualClock(START), []
        jobs = DurableScheduler(db.url, clock=clock, lease=3600, on_error=lambda *_: None)

        @jobs.task("child")
        async def child(seconds: int) -> str:
            await clock.sleep(seconds)
            return f"é{seconds}"

        @jobs.task("parent")
        async def parent(rows: list[int]):
            with suppress(StepFailedError):
                await steps.run("fails", divmod, 1, 0)
            await steps.run("waits", child, 1)
            await steps.gather("é, 1", child, zip(rows), return_exceptions=True)
            await steps.sleep("after", 3)

        first = await jobs.schedule(0, parent, [1, 1, 2, 3, 4, 6], key="k")
        db.execute("UPDATE aiodefer_jobs SET token = 1, attempts = 1, lapses = 1")
        async with jobs:
            for second in range(12):
                if second == 3:
                    await jobs.delete(first.id + 4)
                await clock.advance(1)
                seen += [replace(job, id=job.id - first.id) for job in await jobs.jobs()]
                seen += [(step.state, step.started_at) for step in await jobs.steps(first.id)]
                seen += db.execute("SELECT number, token, error FROM aiodefer_steps ORDER BY 1")
                seen += db.execute("SELECT outcome, value FROM aiodefer_children ORDER BY child_id")
        return seen

    fast = await play()
    assert [step.name for step in functions.added if hasattr(step, "digest")] == ["fails", "waits"]
    assert [row.args[-3:] for row in functions.ended if row.parent_id] == [
        ",1]",
        ",1]",
        ",2]",
        ",4]",
    ]
    functions.is_on = False
    assert await play() == fast

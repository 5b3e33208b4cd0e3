"""Rows that are damaged or unreadable, and errors in the worker itself: each costs one job."""

import asyncio
import logging

import pytest

from aiodefer import Every, Retry, current_run

from .support import ONE_LOOP, at, elapsed, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]

TIMES = ["due_at", "visible_at", "max_lateness", "first_call_at", "slot_at"]
NUMBERS = [*TIMES, "token", "attempts", "lapses", "runs"]
TEXTS = ["name", "key", "args", "state", "last_error", "series"]
FLAGS = ["may_retry", "is_behind"]


def damages(db):
    """Assignments that leave a row as no version writes it, as far as the database allows."""
    if db.kind == "sqlite":
        anywhere = ["CAST(x'5bff5d' AS TEXT)", "x'00ff'"]
        numbers, texts = ["-9e18", "9223372036854775807", "1.5", "9e999"], ["''", "'{'"]
        return [
            *(f"{column} = {value}" for column in NUMBERS + FLAGS for value in numbers + anywhere),
            *(f"{column} = {value}" for column in TEXTS for value in texts + anywhere),
            "id = -id",
        ]
    wide = [column for column in NUMBERS if column != "lapses"]
    return [
        *(f"{column} = {value}" for column in wide for value in ("-9e18", 2**63 - 1)),
        *(f"{column} = {value}" for column in TEXTS for value in ("''", "'{'")),
        "may_retry = false",  # Either value of is_behind is a plausible one.
        *(f"lapses = {value}, state = 'running'" for value in (-1, 2**31 - 1)),
        "id = -id",
    ]


# Nothing tells these from what a caller or a task might have given, so the job just runs.
PLAUSIBLE = [f"{column} = {text}" for column in ("key", "last_error") for text in ("''", "'{'")]


@pytest.mark.parametrize("when", [10, Every(10, times=1)], ids=["one-shot", "series"])
async def test_damage_to_any_column_costs_that_job_alone(db, jobs, clock, when):
    note, runs = recorder(jobs, clock)
    async with jobs:
        for damage in damages(db):
            runs.clear()
            await jobs.schedule(10, note, "before")
            victim = await jobs.schedule(when, note, "victim", key="k")
            await jobs.schedule(10, note, "after")
            db.execute(f"UPDATE aiodefer_jobs SET {damage} WHERE id = {victim.id}")
            assert len(await jobs.jobs()) == 3, damage
            await jobs.statistics()

            await clock.advance(10)
            labels = {label for _, label in runs}
            if damage in [*PLAUSIBLE, "id = -id"]:
                assert labels == {"before", "victim", "after"}, damage
            else:
                assert labels == {"before", "after"}, damage
                [left] = await jobs.jobs()
                assert (left.id, await jobs.delete(left.id)) == (victim.id, True), damage
            assert db.count() == 0, damage


async def test_a_damaged_row_fails_aloud_and_frees_its_key(db, jobs, clock, errors, caplog):
    note, runs = recorder(jobs, clock)
    victim = await jobs.schedule(10, note, "victim", key="k")
    # As a worker leaves it that died with it, while the key's next job came.
    db.execute("UPDATE aiodefer_jobs SET state = 'running', due_at = -9e18")
    await jobs.schedule(0, note, "next", key="k")
    async with jobs:
        await clock.advance(10)
        [failed] = await jobs.jobs("failed")
        assert failed.last_error.startswith("[damaged] due_at is -9")
        assert ([job for job, _ in errors], runs) == ([failed], [(10, "next")])
        [record] = [each for each in caplog.records if each.levelno == logging.ERROR]
        assert (record.job_id, record.job_key) == (victim.id, "k")

        assert await jobs.retry(victim.id)
        await clock.advance(0)
    assert runs == [(10, "next"), (10, "victim")]


async def test_a_change_to_its_key_does_not_make_a_damaged_row_run_early(db, jobs, clock):
    note, runs = recorder(jobs, clock)
    async with jobs:
        await jobs.schedule(1000, note, key="k")
        db.execute("UPDATE aiodefer_jobs SET due_at = -9e18")
        await jobs.schedule(1000, note, key="k", on_conflict="keep")
        await clock.advance(10)
        assert (runs, [job.state for job in await jobs.jobs()]) == ([], ["failed"])


def two_deploys(deploy):
    old, new, greeted = deploy(), deploy(), []

    @old.task("greet")
    async def old_greet(name: str):
        greeted.append(name)

    @new.task("greet")
    async def greet(name: str, language: str = "en"):
        greeted.append((name, language, current_run().attempt, current_run().due_at))

    return old, new, greet, greeted


@pytest.mark.parametrize("when", [10, Every(3000, first=10, times=1)], ids=["one-shot", "series"])
async def test_an_old_worker_leaves_a_row_to_a_newer_one(deploy, clock, errors, caplog, when):
    old, new, greet, greeted = two_deploys(deploy)
    await new.schedule(when, greet, "Ada", "fr")
    async with old:
        await clock.advance(40)
        [waiting] = await old.jobs()
    assert (waiting.state, waiting.attempts, waiting.due_at) == ("pending", 0, at(10))
    # At 10, 11, 12, 14, 18 and 26.
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 6
    assert "too many positional arguments" in caplog.text
    async with new:
        await clock.advance(60)
    assert (greeted, errors) == ([("Ada", "fr", 1, at(10))], [])


async def test_the_hour_counts_from_the_first_try_and_across_restarts(deploy, clock, errors):
    old, new, greet, _ = two_deploys(deploy)
    await new.schedule(0, greet, "Ada", "fr")
    for away, state in [(86_400, "pending"), (3500, "pending"), (100, "failed")]:
        clock.jump(away)
        async with old:
            await clock.advance(0)
        assert [job.state for job in await old.jobs()] == [state]
    [(job, error)] = errors
    assert (job.attempts, job.last_error) == (0, f"TypeError: {error}")


async def test_a_predicate_that_raises_a_cancellation_fails_its_job(jobs, clock, errors, caplog):
    def predicate(error):
        raise asyncio.CancelledError

    @jobs.task("bad", retry=Retry(3, on=predicate))
    async def bad():
        raise OSError

    note, runs = recorder(jobs, clock)
    async with jobs:
        await jobs.schedule(1, bad)
        await jobs.schedule(2, note)
        await clock.advance(100)
    assert (runs, [job.attempts for job, _ in errors]) == ([(2,)], [1])
    assert "retry predicate" in caplog.text


async def test_the_worker_outlasts_an_error_of_its_own_and_keeps_no_idle_lease(
    db, jobs, clock, caplog, monkeypatch
):
    note, runs = recorder(jobs, clock, takes=1)

    def broken(*arguments):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr("aiodefer.durable._worker.worker.judge", broken)
    async with jobs:
        await jobs.schedule(0, note, "hit")
        await jobs.schedule(5, note, "later")
        await clock.advance(10)
        await eventually(lambda: db.count() == 0)
    assert sorted(label for _, label in runs) == ["hit", "hit", "later"]
    assert elapsed(clock) == 10
    assert [record.exc_info[0] for record in caplog.records] == [MemoryError]


async def test_last_error_has_the_causes(jobs, clock, errors):
    @jobs.task("bad")
    async def bad():
        refused = ConnectionError("refused")
        refused.__cause__ = OSError(111)
        raise LookupError("x" * 5000) from ExceptionGroup("both", [refused, KeyError("k")])

    async with jobs:
        await jobs.schedule(0, bad)
        await clock.advance(0)
    [(job, _)] = errors
    assert len(job.last_error) <= 2000
    assert job.last_error.startswith("LookupError: xxx")
    assert job.last_error.endswith(
        "; caused by ExceptionGroup: both (2 sub-exceptions); with ConnectionError: refused"
        "; caused by OSError: 111; with KeyError: 'k'"
    )

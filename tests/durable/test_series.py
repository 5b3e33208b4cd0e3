"""Stored series: across workers, restarts and new declarations."""

import time
from contextlib import AsyncExitStack
from datetime import timedelta

import pytest

from aiodefer import Calendar, Cron, Every, KeyConflictError, Retry, current_run
from aiodefer.durable._store.transactions import commit_changes

from .support import ONE_LOOP, START, at, elapsed, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.rules_only]


def declare(jobs, clock, trigger, *, takes=0, runs=None, **options):
    runs = [] if runs is None else runs

    @jobs.scheduled(trigger, name="series", **options)
    async def series():
        runs.append(elapsed(clock))
        if takes:
            await clock.sleep(takes)

    return runs


async def test_four_workers_run_each_slot_once(db, deploy, clock):
    runs = []
    async with AsyncExitStack() as stack:
        for _ in range(4):
            jobs = deploy()
            declare(jobs, clock, Cron("* * * * *"), takes=0.001, runs=runs)
            await stack.enter_async_context(jobs)
        await clock.advance(601)
    assert runs == list(range(60, 601, 60))
    assert db.count() == 1


@pytest.mark.parametrize(*ONE_LOOP)
@pytest.mark.parametrize("kind", [Every, Cron])
@pytest.mark.parametrize(
    ("options", "slots"),
    [
        ({}, [180, 240]),
        ({"missed": "all"}, [60, 120, 180, 240]),
        ({"missed": "all", "times": 2}, [60, 120]),
        ({"until": at(150)}, [120]),
    ],
    ids=str,
)
async def test_slots_missed_while_no_worker_was_up(jobs, clock, kind, options, slots):
    seen = []

    @jobs.scheduled(kind(60 if kind is Every else "* * * * *", **options))
    async def series():
        seen.append((current_run().due_at - START).total_seconds())
        await clock.sleep(1)

    async with jobs:
        pass
    clock.jump(200)
    async with jobs:
        await clock.advance(50)
    assert seen == slots


async def test_declaring_it_again_unchanged_keeps_an_overdue_run(db, deploy, clock):
    before, after = deploy(), deploy()
    declare(before, clock, Every(60))
    runs = declare(after, clock, Every(timedelta(minutes=1)))
    async with before:
        stored = await before.get("series")
    clock.jump(65)
    async with after:
        await clock.advance(60)
        assert (await after.get("series")).id == stored.id
    assert (runs, db.count()) == ([65, 120], 1)


async def test_the_last_worker_to_start_sets_a_changed_trigger(db, deploy, clock):
    old, new, web = deploy(), deploy(), deploy(worker=False)
    runs = declare(old, clock, Every(10), takes=8)
    declare(new, clock, Every(30, first=0), takes=8, runs=runs)
    declare(web, clock, Every(1), runs=runs)
    async with old:
        await clock.advance(11)
        async with new, web:
            await clock.advance(70)
    assert (runs, db.count()) == ([10, 18, 41, 71], 1)


async def test_cancel_ends_a_series_until_it_is_next_declared(db, jobs, clock):
    runs = declare(jobs, clock, Every(10), takes=5)
    async with jobs:
        await clock.advance(12)
        assert await jobs.cancel("series")
        assert await jobs.get("series") is None
        await clock.advance(88)
        assert db.count() == 0
    async with jobs:
        await clock.advance(16)
    assert runs == [10, 110]


async def test_a_series_that_has_run_out_is_not_restarted_by_a_late_worker(jobs, clock):
    runs = declare(jobs, clock, Every(10, times=2))
    for _ in range(2):
        async with jobs:
            await clock.advance(100)
            assert await jobs.jobs() == []
    assert runs == [10, 20]
    assert not await jobs.cancel("series")
    async with jobs:
        await clock.advance(100)
    assert runs == [10, 20, 210, 220]


async def test_a_failed_run_does_not_end_a_series(jobs, clock, errors):
    runs = []

    @jobs.scheduled(Every(10, times=3), name="s", retry=Retry(2, backoff=3, randomize=False))
    async def series():
        runs.append((elapsed(clock), current_run().attempt))
        if elapsed(clock) < 20:
            raise OSError("down")

    async with jobs:
        await clock.advance(15)
        assert (await jobs.get("s")).last_error == "OSError: down"
        await clock.advance(10)
        assert (await jobs.get("s")).last_error is None
        await clock.advance(100)
    assert runs == [(10, 1), (13, 2), (20, 1), (30, 1)]
    assert [(job.name, job.attempts) for job, _ in errors] == [("s", 2)]


async def test_schedule_takes_a_series_with_arguments(db, jobs, clock):
    note, runs = recorder(jobs, clock)
    async with jobs:
        assert (await jobs.schedule(Every(40), note, "a")).key == "note"
        with pytest.raises(KeyConflictError):
            await jobs.schedule(Every(40), note, "again")
        await jobs.schedule(Every(30, times=2), note, "b", key="user:7")
        spent = await jobs.schedule(Every(30, until=at(1)), note, "c", key="user:8")
        await clock.advance(100)
    assert spent.state == "expired"
    assert (runs, db.count()) == ([(30, "b"), (40, "a"), (60, "b"), (80, "a")], 1)


async def test_a_declared_series_with_no_slot_is_reported_once(jobs, clock, caplog):
    declare(jobs, clock, Every(30, until=at(1)))
    for _ in range(2):
        async with jobs:
            await clock.advance(60)
    assert ["has no slot left" in message for message in caplog.messages] == [True]


async def test_a_calendar_that_had_no_slot_at_first_begins_once_it_has(jobs, clock):
    slots = []
    calendar = Calendar(lambda moment: next((each for each in slots if each > moment), None))
    runs = declare(jobs, clock, calendar)
    for _ in range(2):
        async with jobs:
            await clock.advance(60)
        slots.append(at(90))
    assert runs == [90]


@pytest.mark.parametrize(("divisor", "end"), [(1, "succeeded"), (0, "failed")])
async def test_a_listener_sees_a_series_end_as_its_last_run_did(jobs, clock, divisor, end):
    heard = []
    jobs.add_listener(lambda event: heard.append((event.kind, event.job.state)))

    @jobs.task("divide")
    async def divide():
        return 1 / divisor

    async with jobs:
        await jobs.schedule(Every(10, times=2), divide)
        await clock.advance(60)
    assert heard[1::2] == [(end, "pending"), (end, end)]


async def test_a_function_in_place_of_a_name_is_not_to_be_converted(jobs, clock):
    note, _ = recorder(jobs, clock)
    for call in (jobs.pause_task, jobs.jobs, jobs.history, jobs.retry_all):
        with pytest.raises(TypeError, match="pass the name that it was registered under"):
            await call(name=note)


async def test_a_series_can_be_declared_after_the_start(jobs, clock, monkeypatch):
    def slow_commit(*arguments):
        time.sleep(0.05)
        return commit_changes(*arguments)

    monkeypatch.setattr("aiodefer.durable._store.thread.commit_changes", slow_commit)
    async with jobs:
        await clock.advance(0)
        runs = declare(jobs, clock, Every(10))
        await clock.advance(20)
    assert runs == [10, 20]


async def test_a_series_whose_trigger_is_unreadable_fails_alone(db, jobs, clock, errors):
    declare(jobs, clock, Cron("* * * * *", tz="Europe/Berlin"))
    note, runs = recorder(jobs, clock)
    async with jobs:
        db.execute("UPDATE aiodefer_jobs SET series = replace(series, 'Berlin', 'Atlantis')")
        await jobs.schedule(60, note)
        await clock.advance(60)
        clock.jump(3600)
        await clock.advance(0)
        [failed] = await jobs.jobs()
    assert (failed.state, runs, len(errors)) == ("failed", [(60,)], 1)
    assert "Europe/Atlantis" in failed.last_error

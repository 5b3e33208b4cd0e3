"""Common slips with stored jobs are told their real cause."""

import asyncio
import functools
import os
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import anyio
import pytest
from pydantic import BaseModel, Field, SecretStr

from aiodefer.durable import DurableScheduler, _results

from .support import ONE_LOOP, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]

REPEATED = datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))


@pytest.fixture
def db(sqlite):
    return sqlite


class Login(BaseModel):
    password: SecretStr


class Draft(BaseModel):
    text: str = Field("", exclude=True)


@dataclass
class Visit:
    times: list[datetime]


def with_session(function):
    @functools.wraps(function)
    async def wrapper(*args):
        return await function("session", *args)

    return wrapper


async def test_a_decorator_that_supplies_an_argument_is_named(jobs):
    @jobs.task("wrapped")
    @with_session
    async def wrapped(session: str, order: int, copies: int = 1):
        return session, order

    @jobs.task("plain", keep_result=True)
    async def plain(order: int) -> tuple[str, int]:
        return await wrapped(order)

    for args in [(7,), (7, 2)]:
        with pytest.raises(TypeError, match=r"decorator with_session supplies.*plain function"):
            await jobs.schedule(0, wrapped, *args)
    async with jobs:
        assert await jobs.result((await jobs.schedule(0, plain, 7)).id) == ("session", 7)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Login(password="hunter2"), "SecretStr as asterisks"),
        (REPEATED, r"clock change.*astimezone\(UTC\)"),
        (Visit([REPEATED.astimezone(UTC), REPEATED]), "clock change"),
        (Draft(text="lost"), "excluded field"),
    ],
)
async def test_a_value_that_changes_is_told_the_cause(jobs, caplog, value, cause):
    @jobs.task("keep", keep_result=True)
    async def keep(given: type(value) | None) -> type(value):
        return value

    with pytest.raises(TypeError, match=cause) as raised:
        await jobs.schedule(0, keep, value)
    async with jobs:
        await jobs.result((await jobs.schedule(0, keep, None)).id)
    assert str(raised.value).partition("; ")[2] in caplog.text
    assert "annotate" not in caplog.text
    assert "hunter2" not in caplog.text


async def test_an_id_is_not_taken_for_a_key(jobs, clock):
    note, _ = recorder(jobs, clock)
    job = await jobs.schedule(60, note)
    calls = [jobs.cancel, jobs.cancel_blocking, jobs.get, jobs.pause, jobs.resume, jobs.run_now]
    for call in [*calls, lambda key: jobs.history(key=key)]:
        for wrong in job.id, job:
            with pytest.raises(TypeError, match=r"take an id are find\(id\), delete\(id\)"):
                await call(wrong)
    with pytest.raises(TypeError, match=r"convert it with str\(\)"):
        await jobs.schedule(60, note, key=42)


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        *((name, "on the task") for name in ("retry", "timeout", "limit", "queue", "keep_result")),
        ("jitter", "on the trigger"),
        ("order", "by position"),
    ],
)
async def test_a_misplaced_option_is_told_where_it_goes(jobs, clock, option, advice):
    note, _ = recorder(jobs, clock)
    for call in jobs.schedule, jobs.schedule_blocking, jobs.schedule_many:
        with pytest.raises(TypeError, match=f"{option}.*{advice}"):
            await call(0, note, [()], **{option: 1})
    assert await jobs.jobs() == []


@pytest.mark.parametrize("args", [(), (42, "welcome")])
async def test_a_forgotten_time_is_advised_a_delay_of_zero(jobs, clock, args):
    note, _ = recorder(jobs, clock)
    for call in jobs.schedule, jobs.schedule_blocking:
        with pytest.raises(TypeError, match=r"schedule\(0, \S*note, "):
            await call(note, *args)


async def test_a_sync_task_that_needs_the_loop_is_not_advised_inline(jobs, clock):
    async with jobs:
        await jobs.schedule(0, jobs.task("spawn")(lambda: asyncio.create_task(None)))
        await clock.advance(0)
    [run] = await jobs.history()
    assert run.traceback.endswith("which has no event loop; make it an `async def`.\n")


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_worker_whose_tasks_were_never_imported_warns(db, workers, tmp_path):
    (tmp_path / "app.py").write_text(
        f"from aiodefer.durable import DurableScheduler\njobs = DurableScheduler({db.url!r})"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    workers.spawn(["-m", "aiodefer", "worker", "app:jobs"], PYTHONPATH=path)
    await workers.have_started(1)
    assert "WARNING app:jobs has no tasks" in workers.log()
    assert "never imported" in workers.log()


@pytest.mark.parametrize("slots", [2, 3])
async def test_tasks_that_fill_a_worker_to_await_it_are_warned_of(deploy, clock, caplog, slots):
    jobs = deploy(max_concurrency=slots)
    child, runs = recorder(jobs, clock)

    @jobs.task("parent")
    async def parent():
        await jobs.result((await jobs.schedule(1, child)).id)

    await jobs.schedule_many(0, parent, [()] * 2)
    async with jobs:
        await clock.advance(30)
        await jobs.stop("cancel")
    assert (len(runs), caplog.text.count("max_concurrency of 2 is used up")) == {
        2: (0, 1),
        3: (2, 0),
    }[slots]


async def test_a_new_waiter_is_polled_for_without_the_others(db, clock, monkeypatch):
    jobs = DurableScheduler(db.url, worker=False, poll_interval=600)
    await jobs.schedule_many(3600, recorder(jobs, clock)[0], [()] * 2)
    polls, live_ids = [], _results.live_ids
    monkeypatch.setattr(
        _results, "live_ids", lambda store, ids: polls.append(ids) or live_ids(store, ids)
    )
    async with anyio.create_task_group() as group:
        group.start_soon(jobs.result, 1)
        await eventually(lambda: polls)
        newcomers = jobs._lifetime.results._newcomers
        newcomers.update(dict.fromkeys(newcomers, 0))  # As if it had waited for a whole interval.
        group.start_soon(jobs.result, 2)
        await eventually(lambda: any(2 in ids for ids in polls))
        group.cancel_scope.cancel()
    assert {1, 2} not in polls

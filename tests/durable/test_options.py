"""What limits, priorities, tags and queues accept, and that a refusal changes nothing."""

from contextlib import asynccontextmanager

import pytest

from aiodefer import Every, Limit
from aiodefer.durable import DurableScheduler

from .support import ONE_LOOP, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]


@pytest.fixture
def db(sqlite):
    return sqlite


@asynccontextmanager
async def async_middleware(run):
    yield


async def test_bad_settings_are_refused():
    for options, kind, words in [
        ({"queues": "mail"}, TypeError, r"queues=\['mail'\]"),
        ({"queues": []}, ValueError, "would run nothing"),
        ({"queues": [1]}, TypeError, "must be a str"),
        ({"middleware": [async_middleware]}, TypeError, "sync context manager"),
    ]:
        with pytest.raises(kind, match=words):
            DurableScheduler("sqlite:///unused.db", **options)


async def test_a_bad_declaration_registers_nothing(jobs):
    for options, kind, words in [
        ({"limit": 5}, TypeError, "must be a Limit"),
        ({"priority": 6}, ValueError, "-5 to 5"),
        ({"priority": None}, TypeError, "whole number"),
        ({"queue": ""}, ValueError, "cannot be empty"),
        ({"queue": None}, TypeError, "must be a str"),
    ]:
        with pytest.raises(kind, match=words):
            jobs.task("name", **options)(lambda: None)
        with pytest.raises(kind, match=words):
            jobs.scheduled(Every(1), name="name", **options)(lambda: None)
    with pytest.raises(TypeError, match="argument"):
        jobs.scheduled(Every(1), limit=Limit("l", rate=1, by=lambda url: url))(lambda: None)
    assert "0 task(s)" in repr(jobs)


async def test_a_bad_call_changes_nothing(jobs, clock):
    note, _ = recorder(jobs, clock, limit=Limit("l", concurrency=1, by=lambda groups: groups[0]))
    job = await jobs.schedule(5, note, ["a"], key="k")
    for call, kind, words in [
        (lambda: jobs.schedule(0, note, ["a"], priority=-6), ValueError, "-5 to 5"),
        (lambda: jobs.schedule(0, note, ["a"], priority=True), TypeError, "whole number"),
        (lambda: jobs.schedule(0, note, ["a"], tag=7), TypeError, "tag must be a str"),
        (lambda: jobs.schedule(0, note, ["a"], tag="\0"), ValueError, "NUL"),
        (lambda: jobs.schedule(0, note, [], key="k", on_conflict="replace"), IndexError, "range"),
        (lambda: jobs.schedule(0, note, [1.5]), TypeError, "1.5"),
        (lambda: jobs.schedule_many(0, note, [(["a"],)], tag=7), TypeError, "tag must be a str"),
        (lambda: jobs.cancel("k", interrupt="yes"), TypeError, "is a flag"),
        (lambda: jobs.pause(job.id), TypeError, "key must be a str"),
        (lambda: jobs.resume(None), TypeError, "key must be a str"),
        (lambda: jobs.run_now(job), TypeError, "key must be a str"),
        (lambda: jobs.pause_task(note), TypeError, "name must be a str"),
        (lambda: jobs.jobs(name=note), TypeError, "name must be a str"),
        (lambda: jobs.jobs(after=job.id), TypeError, "page before"),
        (lambda: jobs.retry_all(spread=-1), ValueError, "negative"),
        (lambda: jobs.delete_all(state=None), ValueError, "choose one of"),
        (lambda: jobs.delete_all(state="pending", tag=7), TypeError, "tag must be a str"),
    ]:
        with pytest.raises(kind, match=words):
            await call()
    assert await jobs.jobs() == [job]


async def test_a_call_has_its_tasks_priority_unless_it_gives_one(jobs, clock):
    note, _ = recorder(jobs, clock, priority=3)
    await jobs.schedule(1, note)
    await jobs.schedule(2, note, priority=0, tag="a")
    jobs.schedule_blocking(3, note, priority=-5, tag="b")
    await jobs.schedule_many(4, note, [()])
    await jobs.schedule_many(5, note, [()], key=lambda: "k", priority=5, tag="c")
    found = [(job.priority, job.tag) for job in await jobs.jobs()]
    assert found == [(3, None), (0, "a"), (-5, "b"), (3, None), (5, "c")]


@pytest.mark.parametrize("key", [None, lambda host, page: f"{host}/{page}"], ids=["bare", "keyed"])
async def test_each_row_of_many_has_its_own_group(jobs, clock, key):
    limit = Limit("host", concurrency=1, by=lambda host, page: host)
    note, runs = recorder(jobs, clock, takes=10, limit=limit)
    rows = [("a", 1), ("a", 2), (7, 1), (0.5, 1), ("never", 1)]
    with pytest.raises(TypeError, match="index 3, and 3 earlier"):
        await jobs.schedule_many(0, note, rows, key=key)
    async with jobs:
        await clock.advance(20)
    assert set(runs) == {(0, "a", 1), (0, 7, 1), (10, "a", 2)}


async def test_a_worker_warns_of_a_queue_that_has_no_task(deploy, clock, caplog):
    jobs = deploy(queues=["mail", "mial"])
    recorder(jobs, clock, queue="mail")
    async with jobs:
        assert "serves ['mial'], but has no task there" in caplog.text

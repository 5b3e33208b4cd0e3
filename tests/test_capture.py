"""`capture`, and what `override` can replace besides the clock and the store."""

from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial

import pytest

from aiodefer import Debounce, Every, Scheduler
from aiodefer.durable import DurableScheduler, resource
from aiodefer.testing import CapturedCall, ManualClock, capture, override

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def production():
    raise AssertionError("a test has opened the real resources")
    yield


@pytest.fixture
def jobs(tmp_path):
    yield DurableScheduler(f"sqlite:///{tmp_path}/real.db", lifespan=production)
    assert not list(tmp_path.glob("real*"))


@pytest.fixture
def mail(jobs):
    @jobs.task("mail")
    async def mail(user: int, *, locale: str = "en"):
        raise AssertionError("a captured job has run")

    return mail


async def test_each_call_is_listed_and_nothing_is_stored_or_run(jobs, mail):
    hour, burst, every = timedelta(hours=1), Debounce(5), Every(60)
    with capture(jobs) as calls:
        await jobs.start()
        async with jobs:
            jobs.scheduled(every, name="declared")(lambda: None)
            first = await jobs.schedule(hour, partial(mail, locale="de"), 1, tag="t", connection=5)
            second = jobs.schedule_blocking(burst, mail, 2, key="k")
            await jobs.schedule(every, mail, 3)
            assert await jobs.schedule_many(0, mail, [(4,), (5,)], connection=5) == 2
            assert await jobs.schedule_many(0, mail, [(6,)], key=str) == 1
            assert await jobs.cancel("k") is jobs.cancel_blocking("j", connection=5) is True
            assert await jobs.cancel_all("t") == 1
        await jobs.stop()

    assert (first.name, first.state, first.kwargs) == ("mail", "pending", {"locale": "de"})
    assert first.id < second.id
    assert calls == [
        CapturedCall("schedule", hour, "mail", (1,), {"locale": "de"}, None, "t"),
        CapturedCall("schedule", burst, "mail", (2,), key="k"),
        CapturedCall("schedule", every, "mail", (3,), key="mail"),
        CapturedCall("schedule", 0, "mail", (4,)),
        CapturedCall("schedule", 0, "mail", (5,)),
        CapturedCall("schedule", 0, "mail", (6,), key="6"),
        CapturedCall("cancel", key="k"),
        CapturedCall("cancel", key="j"),
        CapturedCall("cancel_all", tag="t"),
    ]


async def test_arguments_are_checked_as_ever(jobs, mail):
    with capture(jobs) as calls:
        with pytest.raises(TypeError, match="do not fit"):
            await jobs.schedule(0, mail, "ann")
        with pytest.raises(TypeError, match="key must be a str"):
            await jobs.cancel(5)
        with pytest.raises(TypeError, match="needs a tag"):
            await jobs.cancel_all(None)
    assert calls == []


async def test_any_other_call_of_the_store_names_capture(jobs):
    by_id = (jobs.find, jobs.explain, jobs.result, jobs.retry, jobs.delete)
    by_text = (jobs.get, jobs.pause, jobs.resume, jobs.run_now, jobs.pause_task)
    bare = (jobs.jobs, jobs.count, jobs.history, jobs.statistics, jobs.tasks, jobs.retry_all)
    with capture(jobs), override(jobs, clock=ManualClock()):
        for call in (*(partial(f, 1) for f in by_id), *(partial(f, "k") for f in by_text), *bare):
            with pytest.raises(RuntimeError, match=r"capture\(\)"):
                await call()


async def test_only_a_durable_scheduler_at_rest_can_be_captured(jobs, tmp_path):
    with pytest.raises(TypeError, match="capture takes a DurableScheduler"), capture(Scheduler()):
        pass
    with override(jobs, url=f"sqlite:///{tmp_path}/test.db", lifespan=None):
        async with jobs:
            with pytest.raises(RuntimeError, match=r"capture\(\) cannot"), capture(jobs):
                pass


async def test_override_makes_a_worker_with_other_resources(tmp_path):
    @asynccontextmanager
    async def fake():
        yield ["fake"]

    clock, found = ManualClock(), []
    jobs = DurableScheduler(f"sqlite:///{tmp_path}/jobs.db", worker=False, lifespan=production)
    ask = jobs.task("ask")(lambda: found.extend(resource(list[str])))
    with override(jobs, clock=clock, worker=True, lifespan=fake):
        async with jobs:
            await jobs.schedule(5, ask)
            await clock.advance(5)
    assert found == ["fake"]
    async with jobs:
        assert await jobs.workers() == []

    for target, wrong in (
        (jobs, {"worker": 1}),
        (jobs, {"lifespan": 1}),
        (Scheduler(), {"worker": True}),
    ):
        with pytest.raises(TypeError), override(target, **wrong):
            pass

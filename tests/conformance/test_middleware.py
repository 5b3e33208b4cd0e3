"""What surrounds a run: middleware, its slot, and its events."""

import contextvars
import threading
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest

from aiodefer import Every, Retry, Snooze, current_run

from ..durable.support import at

pytestmark = pytest.mark.anyio

label = contextvars.ContextVar("label", default=None)


def noting(name, seen):
    @contextmanager
    def middleware(run):
        assert run is current_run()
        token = label.set(name)
        seen.append((f"enter {name}", threading.get_ident()))
        try:
            yield
        except OSError as error:
            seen.append((f"{name} saw {error}", threading.get_ident()))
            raise
        finally:
            label.reset(token)

    return middleware


@pytest.mark.parametrize("kind", ["task", "thread", "awaitable"])
async def test_middleware_surrounds_the_callback_where_that_runs(build, clock, errors, kind):
    def in_thread():
        seen.append((f"call in {label.get()}", threading.get_ident()))
        raise OSError("boom")

    async def in_task():
        in_thread()

    def returns_awaitable():
        return in_task()

    seen = []
    callback = {"task": in_task, "thread": in_thread, "awaitable": returns_awaitable}[kind]
    async with build(middleware=[noting("a", seen), noting("b", seen)]) as jobs:
        await jobs.schedule(0, callback)
        await clock.advance(0)
    steps, threads = zip(*seen, strict=True)
    assert steps == ("enter a", "enter b", "call in b", "b saw boom", "a saw boom")
    on_loop = {"task": [True] * 5, "thread": [False] * 5, "awaitable": [False] * 2 + [True] * 3}
    assert [thread == threading.get_ident() for thread in threads] == on_loop[kind]
    assert [str(error) for error in errors] == ["boom"]


async def test_middleware_that_raises_fails_that_attempt(build, clock, log, errors):
    @contextmanager
    def flaky(run):
        if run.attempt == 1:
            raise KeyError
        yield

    async with build(middleware=[flaky]) as jobs:
        await jobs.schedule(0, log.note, retry=Retry(2, randomize=False))
        await clock.advance(5)
    assert (log.times, errors) == ([1], [])


async def test_middleware_may_suppress_an_error(build, clock, log, errors):
    async with build(middleware=[lambda run: suppress(OSError)]) as jobs:
        await jobs.schedule(0, log.fail)
        await clock.advance(0)
        await jobs.expect_counts(succeeded=1)
    assert errors == []


@asynccontextmanager
async def async_middleware(run):
    yield


def undecorated(run):
    yield


@pytest.mark.parametrize(
    "given", [[async_middleware], [undecorated], [suppress(OSError)], [5], print]
)
async def test_what_cannot_be_middleware_is_refused(build, given):
    with pytest.raises(TypeError, match="middleware"):
        build(middleware=given)


async def test_hidden_async_middleware_fails_clearly(build, clock, log, errors):
    async with build(middleware=[lambda run: async_middleware(run)]) as jobs:
        await jobs.schedule(0, log.note)
        await clock.advance(0)
    assert (log.entries, ["sync context manager" in str(error) for error in errors]) == ([], [True])


@pytest.mark.parametrize("when", [10, Every(10, jitter=3, times=1)])
async def test_the_slot_and_the_id_are_the_same_on_every_attempt(jobs, clock, when):
    async def flaky():
        run = current_run()
        seen.append((run.slot_at, run.stored_id))
        assert run.job.trigger == (None if when == 10 else when)
        raise OSError

    seen = []
    job = await jobs.schedule(when, flaky, retry=Retry(3), key="k")
    await clock.advance(60)
    assert seen == [(at(10), job.id if jobs.is_stored else None)] * 3


async def test_the_events_of_an_attempt_carry_its_run_and_duration(jobs, clock):
    async def work():
        await clock.sleep(2)
        if outcomes:
            raise outcomes.pop(0)

    def listen(event):
        if event.run is not None:
            heard.append((event.kind, event.job.id, event.run.attempt, event.duration))

    heard, outcomes = [], [Snooze(1), OSError()]
    jobs.scheduler.add_listener(listen)
    job = await jobs.schedule(0, work, retry=Retry(2))
    await clock.advance(30)
    assert heard == [
        ("started", job.id, 1, None),
        ("snoozed", job.id, 1, pytest.approx(2)),
        ("started", job.id, 1, None),
        ("retrying", job.id, 1, pytest.approx(2)),
        ("started", job.id, 2, None),
        ("succeeded", job.id, 2, pytest.approx(2)),
    ]

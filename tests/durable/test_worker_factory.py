"""`aiodefer worker` with a function that builds the scheduler. Also that function's module."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import pytest

from aiodefer.durable import DurableScheduler, Tasks, resource

from .service import write

tasks = Tasks()


@tasks.task("use")
async def use():
    write("used", resource(asyncio.AbstractEventLoop) is asyncio.get_running_loop())
    signal.raise_signal(signal.SIGTERM)


def build(loop=None):
    @asynccontextmanager
    async def opened():
        yield loop or asyncio.get_running_loop()
        write("closed", True)

    return DurableScheduler(os.environ["URL"], tasks=[tasks], lifespan=opened, worker=False)


async def build_on_the_loop():
    return build(asyncio.get_running_loop())


def build_doomed():
    async def fail():
        await asyncio.sleep(0.2)
        raise OSError("connection lost")

    @asynccontextmanager
    async def opened():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
            yield

    return DurableScheduler(os.environ["URL"], tasks=[tasks], lifespan=opened)


def build_stuck():
    @asynccontextmanager
    async def opened():
        signal.raise_signal(signal.SIGTERM)
        await asyncio.Event().wait()
        yield

    return DurableScheduler(os.environ["URL"], tasks=[tasks], lifespan=opened)


def needs_settings(settings): ...


def returns_nothing(): ...


@pytest.fixture
def work(run, sqlite, workers, monkeypatch):
    monkeypatch.setenv("URL", sqlite.url)
    monkeypatch.setenv("DIRECTORY", str(workers.directory))
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    return lambda name: run("worker", f"{__name__}:{name}")


@pytest.mark.parametrize("factory", ["build", "build_on_the_loop"])
def test_the_worker_runs_what_a_factory_returns(work, workers, factory):
    build().schedule_blocking(0, use)
    assert work(factory)[0] == 0
    assert [event[:2] for event in workers.events()] == [("used", "True"), ("closed", "True")]


def test_a_signal_ends_a_worker_whose_lifespan_is_still_entering(work):
    assert work("build_stuck")[0] == 0


def test_the_worker_exits_when_its_lifespan_dies(work):
    with pytest.RaisesGroup(OSError):
        work("build_doomed")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("needs_settings", "must take no arguments"),
        ("returns_nothing", "gives a NoneType, not a DurableScheduler"),
        ("tasks", "gives a Tasks, not a DurableScheduler"),
    ],
)
def test_a_bad_factory_is_explained(work, target, words):
    status, _, complaint = work(target)
    assert status == 1
    assert words in complaint

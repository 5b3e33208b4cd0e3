"""What memory and the stores share. docs/differences.md lists what they do not."""

import pytest

from aiodefer.testing import ManualClock

from ..durable.conftest import functions, postgres, sqlite  # noqa: F401
from ..durable.support import START
from ..scheduler.support import TIMERS, Log
from .backends import Memory, Stored


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def log(clock):
    return Log(clock)


@pytest.fixture
def errors():
    """What `on_error` was given."""
    return []


@pytest.fixture(params=[*TIMERS, "sqlite", "postgres"])
def build(request, clock, errors, caplog):
    """Builds backends on the manual clock: in memory on each timer structure, and on each store."""
    request.applymarker(pytest.mark.existing_store)
    db = None if request.param in TIMERS else request.getfixturevalue(request.param)
    in_memory = []

    def build(**options):
        options = {"clock": clock, "on_error": lambda job, error: errors.append(error)} | options
        if db is not None:
            return Stored(db, **options)
        in_memory.append(Memory(timers=TIMERS[request.param](), **options))
        return in_memory[-1]

    yield build
    for backend in in_memory:
        backend.audit()
    assert not [r for r in caplog.get_records("call") if "dispatcher failed" in r.getMessage()]


@pytest.fixture
async def jobs(build):
    async with build() as jobs:
        yield jobs
        await jobs.stop("cancel")

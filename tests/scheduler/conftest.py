import sys

import pytest

from aiodefer import Scheduler
from aiodefer.testing import ManualClock

from .support import TIMERS, Log, is_balanced


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def log(clock):
    return Log(clock)


@pytest.fixture
def errors():
    """What `on_error` was given."""
    return []


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture(params=TIMERS)
def build(request, clock, errors, caplog):
    """Builds schedulers on the manual clock, on each timer structure, and audits them after."""
    built = []

    def build(**options):
        options.setdefault("on_error", lambda job, error: errors.append(error))
        built.append(Scheduler(clock=clock, timers=TIMERS[request.param](), **options))
        return built[-1]

    yield build
    for scheduler in built:
        counts = scheduler.statistics()
        assert is_balanced(counts)
        assert (counts.pending, counts.running, scheduler.jobs()) == (0, 0, [])
    assert not [r for r in caplog.get_records("call") if "dispatcher failed" in r.getMessage()]


@pytest.fixture
async def scheduler(build):
    async with build() as scheduler:
        yield scheduler
        await scheduler.stop("cancel")

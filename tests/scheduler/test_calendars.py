"""What only memory shows of a trigger that is code: its job, its events, and the lock."""

from datetime import UTC, datetime, timedelta
from threading import Thread
from zoneinfo import ZoneInfo

import pytest

from aiodefer import Calendar, Every, Scheduler
from aiodefer.testing import ManualClock

pytestmark = pytest.mark.anyio


async def nothing():
    pass


async def fail():
    raise OSError


async def test_the_job_fails_with_the_error_of_its_trigger(caplog):
    events = []
    async with Scheduler(clock=ManualClock()) as scheduler:
        scheduler.add_listener(lambda event: events.append((event.kind, type(event.error))))
        job = await scheduler.schedule(Calendar(lambda moment: 1 / 0), nothing, key="k")
        with pytest.raises(ZeroDivisionError):
            await job.result()
        assert (job.state, scheduler.get("k")) == ("failed", None)
    assert events[-1] == ("failed", ZeroDivisionError)
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


async def test_a_last_run_that_fails_does_not_hide_the_failure_of_the_trigger():
    clock, errors = ManualClock(), []
    slots = {clock.now(): clock.now() + timedelta(seconds=1)}
    async with Scheduler(clock=clock, on_error=lambda job, e: errors.append(type(e))) as scheduler:
        await scheduler.schedule(Calendar(slots.__getitem__), fail)
        await clock.advance(5)
    assert errors == [OSError, KeyError]


async def test_skip_is_never_called_under_the_lock():
    clock, was_blocked = ManualClock(), []

    def skip(slot):
        other = Thread(target=scheduler.cancel, args=["held"])
        other.start()
        other.join(10)
        was_blocked.append(other.is_alive())

    async with Scheduler(clock=clock, on_error=lambda job, error: None) as scheduler:
        await scheduler.schedule(Every(1, mode="delay", skip=skip, times=3), fail)
        await clock.advance(5)
    assert set(was_blocked) == {False}


async def test_every_shows_skip_its_exact_slot_in_the_zone_of_its_start():
    clock, seen = ManualClock(datetime(2026, 1, 1, 0, 0, 0, 123_457, tzinfo=UTC)), []
    start = datetime(1996, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))
    async with Scheduler(clock=clock) as scheduler:
        await scheduler.schedule(Every(86_400, start=start, skip=seen.append, times=1), nothing)
        clock.step_wall(-0.01)
        await clock.advance(86_400)
    assert [slot.isoformat() for slot in seen] == [f"2026-01-0{n}T00:00:00+09:00" for n in (2, 3)]


def test_first_cannot_go_with_start():
    with pytest.raises(ValueError, match="cannot go with start"):
        Every(1, first=0, start=datetime(2026, 1, 1, tzinfo=UTC))

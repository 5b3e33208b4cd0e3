"""Triggers that run the user's code: how long it may take, where it runs, and when it changes."""

import threading
from datetime import timedelta
from itertools import chain, count, repeat

import pytest

from aiodefer import Calendar, Cron, Every, Scheduler
from aiodefer._policy import patience
from aiodefer.durable._rules import series
from aiodefer.testing import ManualClock

from .test_slots import DAY, HOUR, START, YEAR, at, claim, micros, stored


def test_a_pause_of_the_process_does_not_end_a_search(monkeypatch):
    monkeypatch.setattr(patience, "monotonic", chain(repeat(0, 100), repeat(60)).__next__)
    assert Cron("* * * * *", skip=lambda slot: slot.day == 1).next_after(START) == at(DAY)


def test_a_slow_function_is_not_asked_for_each_missed_slot(monkeypatch):
    hourly, asked = Cron("@hourly"), []
    calendar = Calendar(lambda moment: asked.append(moment) or hourly.next_after(moment))
    monkeypatch.setattr(patience, "monotonic", lambda: len(asked) * 0.01)
    assert claim(stored(calendar), calendar, YEAR + 1).slot_at == micros(YEAR)
    assert len(asked) < 100


def test_halving_leaves_no_missed_slot_of_a_function_that_adds(monkeypatch):
    monkeypatch.setattr(patience, "monotonic", count().__next__)
    calendar = Calendar(lambda moment: moment + timedelta(hours=1))
    for now in range(YEAR, 9 * YEAR, YEAR // 3 + 777):
        assert micros(now - HOUR) < claim(stored(calendar), calendar, now).slot_at <= micros(now)


def test_a_skip_that_gives_a_coroutine_is_told_so():
    async def is_holiday(slot):
        return False

    with pytest.raises(TypeError, match="nothing awaits"):
        Cron("@daily", skip=lambda slot: is_holiday(slot)).next_after(START)


@pytest.mark.parametrize(
    "function",
    [
        lambda moment: moment + timedelta(days=1),
        lambda moment: moment.replace(microsecond=0) + timedelta(days=1),
        lambda moment: (moment + timedelta(1)).replace(hour=9, minute=0, second=0, microsecond=0),
    ],
)
@pytest.mark.parametrize("until", [None, at(DAY + 9 * HOUR)])
def test_a_restart_does_not_put_off_a_function_that_adds(function, until):
    calendar = Calendar(function, until=until)
    row = stored(calendar)
    for now in 1, DAY - 1:
        assert series.recheck(row, calendar, micros(now)) is row


@pytest.mark.parametrize(("now", "slot"), [(1, DAY), (DAY - HOUR, 2 * DAY)])
def test_a_holiday_that_is_taken_back_has_its_slot_unless_that_may_have_run(now, slot):
    row = stored(Cron("@daily", skip=lambda slot: slot == at(DAY)))
    mended = Cron("@daily", skip=lambda slot: False)
    assert series.recheck(row, mended, micros(now)).slot_at == micros(slot)


@pytest.mark.anyio
async def test_triggers_are_compared_outside_the_lock():
    scheduler, was_free = Scheduler(clock=ManualClock()), []

    class Holidays:
        def __call__(self, slot):
            return False

        def __eq__(self, other):
            if not isinstance(other, Holidays):
                return NotImplemented
            thread = threading.Thread(target=scheduler.statistics)
            thread.start()
            thread.join(5)
            was_free.append(not thread.is_alive())
            return True

        __hash__ = None

    async def work():
        pass

    options = {"key": "k", "on_conflict": "update"}
    job = await scheduler.schedule(Every(10, skip=Holidays()), work, **options)
    for _ in range(2):
        scheduler.scheduled(Every(10, skip=Holidays()), **options)(work)
    async with scheduler:
        assert await scheduler.schedule(Every(10, skip=Holidays()), work, **options) is job
    assert set(was_free) == {True}


@pytest.mark.anyio
async def test_an_update_meets_the_series_that_took_the_key_as_it_compared():
    rivals = []

    class Meddling(Every):
        def __eq__(self, other):
            if not rivals:
                scheduler.cancel("k")
                scheduler.scheduled(Every(20), key="k")(work)
                rivals.append(scheduler.get("k"))
            return other.period == 10

        __hash__ = None

    async def work():
        pass

    async with Scheduler(clock=ManualClock()) as scheduler:
        await scheduler.schedule(Every(10), work, key="k")
        job = await scheduler.schedule(Meddling(10), work, key="k", on_conflict="update")
        assert (scheduler.jobs(), rivals[0].state) == ([job], "cancelled")

"""Cursors over the slots of a series."""

import math
from abc import ABC, abstractmethod
from datetime import UTC, datetime, timedelta

from aiodefer._checks import to_seconds
from aiodefer._clock import Calendar, Clock

from .cron.trigger import Cron
from .every import Every
from .recurring import Recurring

# A datetime cannot tell apart two times that are closer than this.
_HALF_A_MICROSECOND = 5e-7
_SHORTEST_PERIOD = 1e-9


class Slots(ABC):
    """Points at one slot of a series. `lag` is how long after each slot its run is due."""

    @abstractmethod
    def due(self, lag: float) -> float | datetime | None:
        """When the run of this slot is due, monotonic or wall. None if there is no slot."""

    @abstractmethod
    def step(self) -> None:
        """Move to the next slot."""

    @abstractmethod
    def is_behind(self, lag: float) -> bool:
        """Whether the next slot has passed as well."""

    @abstractmethod
    def catch_up(self, lag: float) -> int:
        """Move to the latest slot that has passed, and return how many were left behind."""

    def resume(self) -> None:  # noqa: B027
        """Note that no run is unfinished."""

    def is_spent(self) -> bool:
        """Whether there will never be another slot."""
        return self.due(0) is None


class _RateSlots(Slots):
    def __init__(self, every: Every, clock: Clock, calendar: Calendar) -> None:
        self._clock = clock
        self._calendar = calendar
        self._until = every.until
        self._period = max(every.period, _SHORTEST_PERIOD)
        self._index = 0
        if isinstance(every.first, datetime):
            to_seconds(max(every.first - clock.now(), timedelta()), "the time until first")
            self._first = calendar.to_monotonic(every.first)
        else:
            self._first = clock.monotonic() + (every.period if every.first is None else every.first)

    def _slot(self, index: int) -> float:
        # From the first slot, not the last, so that rounding never adds up.
        return self._first + index * self._period

    def _end(self) -> float:
        if self._until is None:
            return math.inf
        return self._calendar.to_monotonic(self._until) + _HALF_A_MICROSECOND

    def _horizon(self, lag: float) -> float:
        return min(self._clock.monotonic() - lag, self._end())

    def due(self, lag: float) -> float | None:
        slot = self._slot(self._index)
        return slot + lag if slot <= self._end() else None

    def step(self) -> None:
        self._index += 1

    def is_behind(self, lag: float) -> bool:
        return self._slot(self._index + 1) <= self._horizon(lag)

    def catch_up(self, lag: float) -> int:
        horizon = self._horizon(lag)
        latest = round((horizon - self._first) / self._period)
        if self._slot(latest) > horizon:
            latest -= 1
        skipped = max(0, latest - self._index)
        self._index += skipped
        return skipped


class _DelaySlots(_RateSlots):
    """The next slot is unknown until the last run ends, so none is ever missed."""

    def due(self, lag: float) -> float | None:
        return None if self._index else super().due(lag)

    def is_behind(self, lag: float) -> bool:
        return False

    def catch_up(self, lag: float) -> int:
        return 0

    def resume(self) -> None:
        if self._index:
            self._first = self._clock.monotonic() + self._period
            self._index = 0

    def is_spent(self) -> bool:
        if self._index:
            return self._clock.monotonic() + self._period > self._end()
        return super().is_spent()


class _CronSlots(Slots):
    def __init__(self, cron: Cron, clock: Clock) -> None:
        self._cron = cron
        self._clock = clock
        self._slot = self._after(clock.now())

    def _after(self, instant: datetime) -> datetime | None:
        try:
            slot = self._cron.next_after(instant).astimezone(UTC)
        except (ValueError, OverflowError):  # The calendar has run out.
            return None
        return slot if self._cron.until is None or slot <= self._cron.until else None

    def _horizon(self, lag: float) -> datetime:
        now = self._clock.now().astimezone(UTC) - timedelta(seconds=lag)
        return now if self._cron.until is None else min(now, self._cron.until)

    def due(self, lag: float) -> datetime | None:
        return self._slot and self._slot + timedelta(seconds=lag)

    def step(self) -> None:
        # After the slot, not after now, so that a wall clock set back repeats nothing.
        self._slot = self._slot and self._after(self._slot)

    def is_behind(self, lag: float) -> bool:
        following = self._slot and self._after(self._slot)
        return following is not None and following <= self._horizon(lag)

    def catch_up(self, lag: float) -> int:
        if self._slot is None or (horizon := self._horizon(lag)) <= self._slot:
            return 0
        skipped, self._slot = self._cron._slots_passed(self._slot, horizon)
        return skipped


def slots_of(trigger: Recurring, clock: Clock, calendar: Calendar) -> Slots:
    """A cursor at the first slot of a series that starts now."""
    if isinstance(trigger, Cron):
        return _CronSlots(trigger, clock)
    assert isinstance(trigger, Every)
    return (_RateSlots if trigger.mode == "rate" else _DelaySlots)(trigger, clock, calendar)

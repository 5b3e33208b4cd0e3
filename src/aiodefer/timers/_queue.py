"""Timers in seconds, for programs that own their loop."""

from datetime import UTC, datetime
from math import inf, ulp
from typing import Generic

from aiodefer._checks import Duration, show, to_moment
from aiodefer._clock import Clock, WallAnchor, to_clock

from ._compaction import Compaction
from ._heap import TimerHeap
from ._table import TimerTable, V
from ._timeline import TimerStructure

_LANDMARK = datetime(2000, 1, 1, tzinfo=UTC)
# Datetimes count whole microseconds, so a lag below this cannot make one early.
_HARMLESS_LAG = 0.5e-6
# A sleep this short may move no clock at all, so asking for one could make the caller spin.
_NEGLIGIBLE_WAIT = 1e-10


class DeadlineQueue(Generic[V]):
    """Values that come due in time. Sleep for `next_in()`, then `poll()`. For one thread.

    Args:
        timers: A `TimerHeap` (the default) or an empty wheel. This becomes its only owner.
        clock: Where the time comes from; by default the system.
    """

    def __init__(self, timers: TimerStructure | None = None, clock: Clock | None = None) -> None:
        if timers is None:
            timers = TimerHeap()
        elif not isinstance(timers, TimerStructure):
            raise TypeError(
                "timers must be a TimerHeap, a TimerWheel or a HierarchicalTimerWheel, "
                f"not {show(timers)}; write, for example, timers=TimerWheel()"
            )
        self._structure = timers
        self._clock = to_clock(clock)
        self._anchor = WallAnchor(self._clock)
        # The timers that were given a datetime, and where the anchor that they were armed by
        # puts `_LANDMARK`. If that moves, so must they.
        self._instants: dict[int, datetime] = {}
        self._compaction = Compaction()
        self._landmark_at: float | None = None
        # Claimed last, so that a refused call leaves the structure free.
        self._timeline = timers._claim(self._clock.monotonic())
        self._table: TimerTable[V] = TimerTable(self._timeline)

    def schedule(self, when: Duration | datetime, value: V) -> int:
        """Hand `value` back after a delay, or at an aware datetime. Return the timer's id."""
        moment = to_moment(when, "when")
        timer_id = self._table.add(self._deadline_of(moment), value)
        if isinstance(moment, datetime):
            self._instants[timer_id] = moment
        return timer_id

    def cancel(self, timer_id: int) -> bool:
        """Remove a timer and let go of its value. False if no such timer is pending."""
        if (timer := self._table.remove(timer_id)) is None:
            return False
        self._forget_instant(timer_id)
        # A heap holds on to a dead timer for a while.
        del timer.value
        return True

    def reschedule(self, timer_id: int, when: Duration | datetime) -> bool:
        """Give a timer a new deadline, under the same id. False if no such timer is pending."""
        moment = to_moment(when, "when")
        if not self._table.move(timer_id, self._deadline_of(moment)):
            return False
        if isinstance(moment, datetime):
            self._instants[timer_id] = moment
        else:
            self._forget_instant(timer_id)
        return True

    def poll(self) -> list[V]:
        """Remove and return the values that are due, by deadline and then by registration."""
        values = []
        for timer_id, value in self._table.expire(_past_noise(self._now())):
            self._forget_instant(timer_id)
            values.append(value)
        return values

    def next_in(self) -> float | None:
        """The seconds until `poll` has work, 0 if it has some now, or None if nothing is pending.

        On a wheel that work may be a cascade, so `poll` may still return nothing.
        """
        now = self._now()
        deadline = -inf
        while deadline == -inf:  # A heap is still clearing dead timers off its top.
            deadline = self._timeline.next_deadline()
        if deadline == inf:
            return None
        return deadline - now if deadline > _past_noise(now) else 0.0

    def __repr__(self) -> str:
        return f"DeadlineQueue(timers={self._structure!r}, clock={self._clock!r})"

    def _now(self) -> float:
        """The monotonic time, by which no timer is due ahead of its datetime."""
        now = self._clock.monotonic()
        if self._instants:
            self._follow_wall_clock(now)
        return now

    def _deadline_of(self, moment: float | datetime) -> float:
        now = self._clock.monotonic()
        if isinstance(moment, datetime):
            self._follow_wall_clock(now)
            return self._anchor.to_monotonic(moment)
        return now + moment

    def _follow_wall_clock(self, now: float) -> None:
        if self._anchor.to_monotonic(self._clock.now()) < now - _HARMLESS_LAG:
            # The wall clock fell behind by too little for the anchor to notice.
            self._anchor = WallAnchor(self._clock)
        landmark_at = self._anchor.to_monotonic(_LANDMARK)
        if landmark_at != self._landmark_at:
            self._landmark_at = landmark_at
            for timer_id, instant in self._instants.items():
                self._table.move(timer_id, self._anchor.to_monotonic(instant))

    def _forget_instant(self, timer_id: int) -> None:
        if timer_id in self._instants:
            self._instants = self._compaction.remove(self._instants, timer_id)


def _past_noise(now: float) -> float:
    """`now`, plus the error of a float sum: a deadline of 0.1 + 0.2 is due at 0.3."""
    return now + 2 * ulp(now) + _NEGLIGIBLE_WAIT

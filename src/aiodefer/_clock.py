"""Where the time comes from."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from typing import Protocol, runtime_checkable

from ._checks import show


@runtime_checkable
class Clock(Protocol):
    """A source of time. Both methods may be called from any thread."""

    def monotonic(self) -> float:
        """Seconds since some fixed moment. Never goes back."""

    def now(self) -> datetime:
        """The wall clock's time, aware. May step either way."""


class SystemClock:
    """The operating system's clocks: the default `Clock`."""

    # Not the loop's clock: uvloop's moves in whole milliseconds, and trio's has a random offset.
    # Nor `time.monotonic`, which moves in steps of 16 ms on Windows before Python 3.13, so that
    # a delay could end early. Everywhere else the two are the same clock.
    monotonic = staticmethod(time.perf_counter)

    def now(self) -> datetime:
        """The time now, in UTC."""
        return datetime.now(UTC)

    def __repr__(self) -> str:
        return "SystemClock()"


def to_clock(clock: object) -> Clock:
    """The clock that a `clock=` argument asks for."""
    if clock is None:
        return SystemClock()
    if isinstance(clock, type) or not isinstance(clock, Clock):
        raise TypeError(
            f"clock must be an object with monotonic() and now(), not {show(clock)}; "
            "pass SystemClock() or aiodefer.testing.ManualClock()"
        )
    return clock


class WallAnchor:
    """Translates between a clock's monotonic and wall times.

    Two clocks cannot be read at one instant, so a fresh pair of readings would give a slightly
    different answer each time, and put equal datetimes out of order. One pair is kept instead,
    until the wall clock steps away from it.
    """

    _TOLERANCE = 0.001

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._anchor: tuple[float, datetime] | None = None

    def to_wall(self, deadline: float) -> datetime:
        monotonic, wall = self._current_anchor()
        return wall + timedelta(seconds=deadline - monotonic)

    def to_monotonic(self, instant: datetime) -> float:
        monotonic, wall = self._current_anchor()
        return monotonic + (instant - wall).total_seconds()

    def _current_anchor(self) -> tuple[float, datetime]:
        before = self.clock.monotonic()
        wall = self.clock.now()
        after = self.clock.monotonic()
        if (anchor := self._anchor) is not None:
            expected = anchor[0] + (wall - anchor[1]).total_seconds()
            if before - self._TOLERANCE <= expected <= after + self._TOLERANCE:
                return anchor
        # `after` errs on the late side, so that no translated deadline is early.
        self._anchor = anchor = (after, wall.astimezone(UTC))
        return anchor


class Follower(Protocol):
    """Something that waits on a `VirtualClock`. The clock may call it from any thread."""

    def poke(self) -> None:
        """The time has changed. Count as not idle from now until you have acted on that."""

    def is_idle(self) -> bool:
        """Whether it has acted on all that it knows of, runs in progress aside."""

    def next_deadline(self) -> float:
        """While idle: the monotonic time at which it next has work, or infinity."""

    def active_runs(self) -> Collection["Activity"]:
        """The runs in progress, which the clock waits for unless they sleep on it."""

    def blocked_runs(self) -> Collection["Activity"]:
        """The runs, its own or another's, that wait for one of its jobs to end."""


class Activity(Protocol):
    """A run, as a `VirtualClock` sees it. Its repr names it."""

    @property
    def is_lingering(self) -> bool:
        """Whether it is a thread that has outlived its timeout or interrupt."""


class VirtualClock(ABC):
    """A clock that moves only when told to, so that waiting real seconds for it is pointless."""

    @abstractmethod
    def _follow(self, follower: Follower) -> Callable[[], object]:
        """Keep `follower` in step until the returned function is called."""

    @abstractmethod
    async def _run_until(self, done: Callable[[], bool], limit: float) -> None:
        """Move from deadline to deadline until `done()`, or the monotonic time `limit`."""

"""The two ways in which a series counts time: wall microseconds, and monotonic seconds."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from aiodefer._clock import WallAnchor

# Whole microseconds since 1970, so that slots add up exactly.
Micros: TypeAlias = int

SECOND: Micros = 1_000_000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def seconds_to_micros(seconds: float) -> Micros:
    return round(seconds * SECOND)


def to_micros(instant: datetime) -> Micros:
    return (instant - _EPOCH) // _MICROSECOND


END_OF_TIME = to_micros(datetime.max.replace(tzinfo=UTC))


def to_datetime(micros: Micros) -> datetime:
    return _EPOCH + min(micros, END_OF_TIME) * _MICROSECOND


class WallScale:
    """For every stored series, and for those in memory that follow the wall clock."""

    shortest_period = 1
    length_of = staticmethod(seconds_to_micros)
    time_of = staticmethod(to_micros)

    def __init__(self, now: Callable[[], Micros]) -> None:
        self.now = now

    def instant_of(self, time: float) -> datetime:
        return to_datetime(int(time))

    def end_at(self, until: datetime | None) -> Micros:
        """The last time that is not after `until`."""
        return END_OF_TIME if until is None else to_micros(until)

    # A time as the scheduler takes it: here an instant, and otherwise monotonic seconds.
    to_deadline = instant_of


class MonotonicScale:
    shortest_period = 1e-9

    def __init__(self, now: Callable[[], float], anchor: WallAnchor) -> None:
        self.now = now
        self._anchor = anchor

    def length_of(self, seconds: float) -> float:
        return seconds

    def time_of(self, instant: datetime) -> float:
        return self._anchor.to_monotonic(instant)

    def instant_of(self, time: float) -> datetime:
        return self._anchor.to_wall(time)

    def end_at(self, until: datetime | None) -> float:
        # A datetime cannot tell apart two times that are within half a microsecond.
        return float("inf") if until is None else self.time_of(until) + 5e-7

    def to_deadline(self, time: float) -> float:
        return time


# A clock whose times are plain numbers.
Timescale: TypeAlias = WallScale | MonotonicScale


def soonest(times: Iterable[Micros | None]) -> Micros | None:
    """The least of these times or delays, passing over each None. None if there is no other."""
    return min((time for time in times if time is not None), default=None)

"""Where the ticks of a wheel fall in time."""

from math import ceil, floor
from typing import TypeAlias

# Several times the relative error that a few float operations can add up to.
_NOISE = 2.0**-49


class TickGrid:
    """For a wheel on its own, whose times are ticks already. Ints stay exact at any size."""

    round_up = round_down = time_of = staticmethod(int)


class SecondsGrid:
    """A tick every `resolution` seconds from `origin`. Earlier times belong to tick 0.

    A time within float noise of a tick counts as on it. Otherwise a deadline of 0.1 + 0.2 would
    slip to the fourth tick of 0.1, and a wake at 0.3 would miss the third.
    """

    __slots__ = ("_early_origin", "_fast_rate", "_late_origin", "_origin", "_rate", "_slow_rate")

    def __init__(self, origin: float, resolution: float) -> None:
        self._origin = origin
        self._early_origin = origin - abs(origin) * _NOISE
        self._late_origin = origin + abs(origin) * _NOISE
        self._rate = 1 / resolution
        self._slow_rate = self._rate * (1 - _NOISE)
        self._fast_rate = self._rate * (1 + _NOISE)

    def round_up(self, deadline: float, /) -> int:
        """The first tick that is not before `deadline`."""
        elapsed = deadline - self._late_origin
        return ceil(elapsed * self._slow_rate) if elapsed > 0.0 else 0

    def round_down(self, now: float, /) -> int:
        """The last tick that is not after `now`."""
        elapsed = now - self._early_origin
        return floor(elapsed * self._fast_rate) if elapsed > 0.0 else 0

    def time_of(self, tick: int, /) -> float:
        """A time that rounds down to at least `tick`."""
        # Dividing keeps decimal ticks decimal: 3 / 10.0 is 0.3, and 3 * 0.1 is not.
        return self._origin + tick / self._rate


# Translates between times and ticks. Both roundings keep times in order.
Grid: TypeAlias = TickGrid | SecondsGrid

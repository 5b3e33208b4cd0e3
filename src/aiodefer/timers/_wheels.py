"""The wheels as users see them: on their own in ticks, or handed to one owner."""

import copy
from fractions import Fraction
from typing import Any, Generic, NoReturn, Self

from aiodefer._checks import MAX_SECONDS, Duration, check_count, show, to_seconds
from aiodefer._errors import DelayTooLongError

from ._grid import SecondsGrid, TickGrid
from ._hashed import HashedTimeline
from ._hierarchical import SLOTS_PER_LEVEL, HierarchicalTimeline
from ._metrics import Tally, TimerMetrics
from ._slots import WheelTimeline
from ._table import TimerTable, V
from ._timeline import Timeline, TimerStructure

_MAX_SLOTS = 2**20
_MIN_RESOLUTION = 1e-9


class Wheel(TimerStructure, Generic[V]):
    """The methods of both wheels."""

    def __init__(self, resolution: Duration, kind: type[WheelTimeline[Any]], slots: int) -> None:
        self._kind, self._slots = kind, slots
        self._resolution = _check_resolution(resolution)
        # In decimal, so that exactly ten years of 0.1 s ticks are not refused for float noise.
        self._max_ticks = int(MAX_SECONDS) // Fraction(repr(self._resolution))
        self._tally = Tally()
        self._timeline = kind(TickGrid(), self._tally, slots)
        self._table: TimerTable[V] = TimerTable(self._timeline)
        self._owner: str | None = None

    def schedule(self, ticks: int, value: V) -> int:
        """Hand `value` back in exactly `ticks` ticks; 0 means the next. Return the timer's id.

        Raises:
            DelayTooLongError: `ticks` times the resolution is over ten years.
        """
        if self._owner:
            self._refuse("schedule")
        return self._table.add(self._tick_after(ticks), value)

    def cancel(self, timer_id: int) -> bool:
        """Remove a timer and let go of its value. False if no such timer is pending."""
        if self._owner:
            self._refuse("cancel")
        return self._table.remove(timer_id) is not None

    def reschedule(self, timer_id: int, ticks: int) -> bool:
        """Move a timer to `ticks` ticks from now. False if no such timer is pending.

        It keeps its id, and so its place among the timers of a tick.
        """
        if self._owner:
            self._refuse("reschedule")
        moved = self._table.move(timer_id, self._tick_after(ticks))
        self._tally.rescheduled += moved
        return moved

    def tick(self) -> list[V]:
        """Move on by one tick, and return the values that fire, in order of registration."""
        if self._owner:
            self._refuse("tick")
        return self.advance(1)

    def advance(self, ticks: int) -> list[V]:
        """Return what that many calls of `tick` would, without visiting the empty ticks."""
        if self._owner:
            self._refuse("advance")
        _check_ticks(ticks)
        return [value for _, value in self._table.expire(self._timeline.cursor + ticks)]

    def drain(self) -> list[V]:
        """Remove every timer, and return the values in firing order. No tick passes."""
        if self._owner:
            self._refuse("drain")
        return self._table.drain()

    def metrics(self) -> TimerMetrics:
        """What the wheel has done so far, on its own or for its owner."""
        return self._tally.snapshot()

    def __len__(self) -> int:
        """The number of pending timers."""
        return self._tally.pending()

    def _claim(self, now: float) -> Timeline[Any]:
        self._check_free()
        self._timeline = self._kind(SecondsGrid(now, self._resolution), self._tally, self._slots)
        self._table = TimerTable(self._timeline)
        self._owner = "a scheduler or queue"
        return self._timeline

    def _claim_twin(self, owner: str) -> Self:
        """Give up every method that changes the wheel to a twin, which shares its state."""
        self._check_free()
        twin = copy.copy(self)
        self._owner = owner
        return twin

    def _check_free(self) -> None:
        if self._owner:
            raise ValueError(
                f"{self!r} already serves {self._owner}, and can have only one owner; "
                "give each its own"
            )
        if pending := len(self):
            raise ValueError(
                f"{self!r} holds {pending} timer(s), but must be empty when it gets an owner; "
                "drain() it first, or pass a new wheel"
            )

    def _refuse(self, method: str) -> NoReturn:
        raise RuntimeError(
            f"cannot call {method}() on {self!r}: it serves {self._owner}, and only its owner "
            "may change it; go through the owner, or use another wheel"
        )

    def _tick_after(self, ticks: int) -> int:
        if type(ticks) is not int or ticks < 0:
            _check_ticks(ticks)
        if ticks > self._max_ticks:
            raise DelayTooLongError(
                f"ticks must be at most {self._max_ticks}, which is 10 years at a resolution of "
                f"{self._resolution} s, but is {show(ticks)}; pass a delay, not a timestamp"
            )
        return self._timeline.cursor + (ticks or 1)


class TimerWheel(Wheel[V]):
    """A hashed timer wheel: one ring of slots, where a long delay waits for its round.

    Use it on its own, in ticks and from one thread, or pass it as `timers=`. It is at its best
    when most delays fit into one round, `slots * resolution`.

    Args:
        slots: The size of the ring, at most 2**20. Rounded up to a power of two.
        resolution: The length of a tick.
    """

    def __init__(self, slots: int = 512, resolution: Duration = 1.0) -> None:
        if check_count(slots, "slots") > _MAX_SLOTS:
            raise ValueError(
                f"slots must be at most 2**20 ({_MAX_SLOTS}), not {show(slots)}; use fewer, "
                "since longer delays wait for their round, or use a HierarchicalTimerWheel"
            )
        super().__init__(resolution, HashedTimeline, 1 << (slots - 1).bit_length())

    def __repr__(self) -> str:
        return f"TimerWheel(slots={self._slots}, resolution={self._resolution})"


class HierarchicalTimerWheel(Wheel[V]):
    """A timer wheel of cascading levels, which holds short and long delays equally well.

    Use it on its own, in ticks and from one thread, or pass it as `timers=`.

    Args:
        resolution: The length of a tick.
    """

    def __init__(self, resolution: Duration = 0.001) -> None:
        super().__init__(resolution, HierarchicalTimeline, SLOTS_PER_LEVEL)

    def __repr__(self) -> str:
        return f"HierarchicalTimerWheel(resolution={self._resolution})"


def _check_resolution(resolution: object) -> float:
    seconds = to_seconds(resolution, "resolution", positive=True)
    if seconds < _MIN_RESOLUTION:
        raise ValueError(
            f"resolution must be at least a nanosecond, not {show(resolution)}; "
            "pass a longer one, or use a TimerHeap for exact deadlines"
        )
    return seconds


def _check_ticks(ticks: object) -> None:
    if isinstance(ticks, bool) or not isinstance(ticks, int):
        raise TypeError(
            f"ticks must be a whole number, not {show(ticks)}; pass an int, such as "
            "math.ceil(seconds / resolution), or use a DeadlineQueue to work in seconds"
        )
    if ticks < 0:
        raise ValueError(
            f"ticks cannot be negative, but is {show(ticks)}; "
            "if it is computed, clamp it with max(0, ticks)"
        )

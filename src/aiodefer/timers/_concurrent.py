"""A wheel behind a lock."""

from collections.abc import Callable
from typing import Generic, TypeVar, TypeVarTuple

from aiodefer._checks import show
from aiodefer._lock import new_lock

from ._metrics import TimerMetrics
from ._table import V
from ._wheels import Wheel

R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class ConcurrentTimerWheel(Generic[V]):
    """The methods of a wheel, from any thread. Each call is atomic.

    Do not change it from a signal handler or from `__del__`. Those can interrupt another call on
    the same thread, and then get a `RuntimeError`.

    Args:
        wheel: An empty `TimerWheel` or `HierarchicalTimerWheel`. This becomes its only owner.
    """

    def __init__(self, wheel: Wheel[V]) -> None:
        if not isinstance(wheel, Wheel):
            raise TypeError(
                f"wheel must be a TimerWheel or a HierarchicalTimerWheel, not {show(wheel)}; "
                "write, for example, ConcurrentTimerWheel(TimerWheel())"
            )
        # Re-entrant, so that a call from within a call can be refused and does not deadlock.
        self._lock = new_lock()
        self._is_changing = False
        self._wheel = wheel._claim_twin("a ConcurrentTimerWheel")

    def schedule(self, ticks: int, value: V) -> int:
        """Hand `value` back in exactly `ticks` ticks; 0 means the next. Return the timer's id."""
        return self._change(self._wheel.schedule, ticks, value)

    def cancel(self, timer_id: int) -> bool:
        """Remove a timer. True means that no thread has been or will be handed its value."""
        # The timer outlives the change, in case its value has a finalizer that calls back.
        return self._change(self._wheel._table.remove, timer_id) is not None

    def reschedule(self, timer_id: int, ticks: int) -> bool:
        """Move a timer to `ticks` ticks from now. False if no such timer is pending."""
        return self._change(self._wheel.reschedule, timer_id, ticks)

    def tick(self) -> list[V]:
        """Move on by one tick, and return the values that fire, in order of registration."""
        return self._change(self._wheel.tick)

    def advance(self, ticks: int) -> list[V]:
        """Return what that many calls of `tick` would, without visiting the empty ticks."""
        return self._change(self._wheel.advance, ticks)

    def drain(self) -> list[V]:
        """Remove every timer, and return the values in firing order. No tick passes."""
        return self._change(self._wheel.drain)

    def metrics(self) -> TimerMetrics:
        """What the wheel has done so far."""
        with self._lock:
            return self._wheel.metrics()

    def __len__(self) -> int:
        """The number of pending timers."""
        with self._lock:
            return len(self._wheel)

    def __repr__(self) -> str:
        return f"ConcurrentTimerWheel({self._wheel!r})"

    def _change(self, method: Callable[[*Ts], R], *args: *Ts) -> R:
        with self._lock:
            if self._is_changing:
                raise RuntimeError(
                    f"cannot change {self!r} from a finalizer or a signal handler that has "
                    "interrupted another call on it; put the request in a deque, and make the "
                    "call from ordinary code"
                )
            try:
                self._is_changing = True
                return method(*args)
            finally:
                self._is_changing = False

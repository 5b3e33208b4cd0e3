"""Timers that users know by id: the part that wheels on their own and queues have in common."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from ._compaction import Compaction
from ._timeline import Timeline, Timer, disarm

V = TypeVar("V")


class ValueTimer(Timer, Generic[V]):
    """A timer that carries a user's value."""

    __slots__ = ("value",)

    def __init__(self, value: V) -> None:
        self.value = value


class TimerTable(Generic[V]):
    """Values on a timeline. Ids count up from 1, so an id also serves as its timer's order."""

    __slots__ = ("_compaction", "_last_id", "_timeline", "_timers")

    def __init__(self, timeline: Timeline[ValueTimer[V]]) -> None:
        self._timeline = timeline
        self._timers: dict[int, ValueTimer[V]] = {}
        self._compaction = Compaction()
        self._last_id = 0

    def add(self, deadline: float, value: V) -> int:
        self._last_id = timer_id = self._last_id + 1
        self._timers[timer_id] = timer = ValueTimer(value)
        self._timeline.arm(timer, deadline, timer_id)
        return timer_id

    def remove(self, timer_id: int) -> ValueTimer[V] | None:
        if (timer := self._disarm(timer_id)) is not None:
            self._timers = self._compaction.remove(self._timers, timer_id)
        return timer

    def move(self, timer_id: int, deadline: float) -> bool:
        if (timer := self._disarm(timer_id)) is None:
            return False
        self._timeline.arm(timer, deadline, timer_id)
        return True

    def expire(self, now: float) -> Iterator[tuple[int, V]]:
        """Remove every timer that is due, and yield its id and value, in order."""
        timeline = self._timeline
        while True:
            while (entry := timeline.pop_due(now)) is not None:
                timer_id, timer = entry[1], entry[2]
                self._timers = self._compaction.remove(self._timers, timer_id)
                yield timer_id, timer.value
            if timeline.next_deadline() > now:
                return

    def drain(self) -> list[V]:
        """Remove every timer, and return the values in the order that they would have fired."""
        entries = sorted(filter(None, (timer._entry for timer in self._timers.values())))
        self._timeline.clear()
        self._timers.clear()
        return [entry[2].value for entry in entries]

    def _disarm(self, timer_id: int) -> ValueTimer[V] | None:
        # True equals 1, but is more likely the answer of `reschedule`, mistaken for a new id.
        if timer_id is True or (timer := self._timers.get(timer_id)) is None:
            return None
        disarm(timer)
        return timer

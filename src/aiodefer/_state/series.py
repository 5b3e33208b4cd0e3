"""Which slots of a series become runs.

A series job waits only for its next slot. Each slot that is to run becomes an occurrence, which
meets limits, keys, timeouts and retries exactly as a one-shot job does.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Generic, NamedTuple, TypeVar

from aiodefer._policy import JobProgress, Recurring
from aiodefer._policy.slots import Slots

from .states import EXPIRED

T = TypeVar("T")


class TakenSlot(NamedTuple):
    """What became of a slot that was due. Both times are None if it gets no run."""

    due: float | datetime | None
    slot: float | datetime | None  # That time, but for jitter.
    skipped: int


class Series(Generic[T]):
    """The progress of one series, whose occurrences are of type `T`.

    The table keeps the occurrences and their counts, under its lock. The slots are the loop's,
    and move without the lock, since a trigger may be the user's code.
    """

    def __init__(self, trigger: Recurring, slots: Slots) -> None:
        self.trigger = trigger
        self.occurrences: dict[T, None] = {}  # The unfinished ones, eldest first.
        self.unstarted: T | None = None  # The one that has had no attempt yet.
        self.extra: T | None = None  # Likewise, one that `run_now` asked for.
        self.is_run_asked = False  # Until the loop has made that one.
        self.resumed_at: float | None = None  # Until the loop has skipped the slots before it.
        self.running = 0
        self.lingering = 0  # Threads that have outlived their attempt.
        self.reporting = 0  # Calls of `on_error` that have yet to return.
        self.displaced = 0  # Slots skipped because of the run that is now unfinished.
        self.final_state = EXPIRED  # What the job becomes if it ends now.
        self.is_closed = False  # A stop allows no more slots.
        self.has_lost_a_run = False  # A stop dropped one that was due, or its retry.
        self.is_like: dict[int, bool] = {}  # By a job's id: whether that has an equal trigger.
        self.progress: JobProgress | None = None
        self.slots = slots
        self._jitter = trigger._draw_jitter()
        self._runs = 0
        self._is_catching_up = False

    def next_due(self) -> float | datetime | None:
        """When to call `take_slot`. None if that depends on a run's end, or is never."""
        if self.is_closed or self._is_used_up():
            return None
        if not self.is_busy():
            self.slots.resume()
        elif self._is_catching_up:
            return None
        return self.slots.due(self._jitter)

    def take_slot(self, past_tick: float) -> TakenSlot:
        """Decide on the slot that is due.

        On a wheel, a slot in the `past_tick` seconds since the last tick is not yet due.
        """
        trigger, skipped = self.trigger, 0
        is_one_waiting = self.unstarted is not None or self.extra is not None
        if trigger.missed == "coalesce":
            skipped = self.slots.catch_up(self._jitter + max(0.0, past_tick - 1e-9))
        else:
            # Missed slots stay in the cursor, and leave it one at a time, as runs end.
            self._is_catching_up = self.slots.is_behind(self._jitter) or (
                is_one_waiting and trigger.overlap == "allow"
            )
            if self._is_catching_up and self.is_busy():
                return TakenSlot(None, None, 0)

        due, slot = self.slots.due(self._jitter), self.slots.due(0)
        self.slots.step()
        self._jitter = trigger._draw_jitter()
        if trigger._skips_slot(is_busy=self.is_busy(), is_one_waiting=is_one_waiting):
            self.displaced += skipped + 1
            return TakenSlot(None, None, skipped + 1)
        self.displaced = 0
        return TakenSlot(due, slot, skipped)

    def skip_slots(self, age: float, has_come: Callable[[float | datetime | None], bool]) -> int:
        """Pass over the slots that were due `age` seconds ago. Returns how many."""
        lag = self._jitter + age
        if self.is_closed or self._is_used_up() or not has_come(self.slots.due(lag)):
            return 0
        skipped = 1 + self.slots.catch_up(lag)
        self.slots.step()
        self._is_catching_up = False
        return skipped

    def close(self) -> int:
        """Allow no more slots. Returns how many missed ones will now never run."""
        self.is_closed = True
        if not self._is_catching_up or self._is_used_up():
            return 0
        return 1 + self.slots.catch_up(self._jitter)

    def add(self, occurrence: T, *, is_extra: bool) -> None:
        self.occurrences[occurrence] = None
        if is_extra:
            self.extra = occurrence
        else:
            self.unstarted = occurrence

    def note_start(self, occurrence: T) -> None:
        self.running += 1
        self._runs += occurrence is self.unstarted
        if occurrence is self.unstarted or occurrence is self.extra:
            self.progress = None
        self._stop_waiting(occurrence)

    def remove(self, occurrence: T) -> None:
        self.occurrences.pop(occurrence, None)
        self._stop_waiting(occurrence)

    def next_in_turn(self) -> T | None:
        """The one occurrence that may start, if they take turns."""
        if self.trigger.overlap == "allow" or self.lingering:
            return None
        return next(iter(self.occurrences), None)

    def may_start(self, occurrence: T) -> bool:
        return self.trigger.overlap == "allow" or occurrence is self.next_in_turn()

    def has_run_its_course(self) -> bool:
        """Whether every run that its trigger asks for is over."""
        return self._is_idle() and (
            self._is_used_up() or (self.slots.is_spent() and self.slots.error is None)
        )

    def trigger_error(self) -> BaseException | None:
        """Why its next slot could not be found, once the runs of the earlier ones are over."""
        return self.slots.error if self._is_idle() and self.slots.is_spent() else None

    def _is_idle(self) -> bool:
        return not (self.occurrences or self.is_run_asked or self.has_lost_a_run)

    def _stop_waiting(self, occurrence: T) -> None:
        if occurrence is self.unstarted:
            self.unstarted = None
        elif occurrence is self.extra:
            self.extra = None

    def _is_used_up(self) -> bool:
        return self.trigger._is_used_up(self._runs + (self.unstarted is not None))

    def is_busy(self) -> bool:
        return bool(self.occurrences or self.lingering)

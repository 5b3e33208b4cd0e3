"""Which slots of a series become runs.

A series job waits only for its next slot. Each slot that is to run becomes an `Occurrence`, which
meets limits, keys, timeouts and retries exactly as a one-shot job does.
"""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Any

from ._policy import Recurring
from ._policy.slots import Slots
from ._work import EXPIRED, PENDING, Tiebreaker, Work

if TYPE_CHECKING:
    from ._job import Job


class Occurrence(Work, Tiebreaker):
    """One slot's run, with its retries. Users see only its job."""

    __slots__ = ("_serial", "job", "series")

    def __init__(
        self, job: Job[Any], series: Series, deadline: float, instant: datetime | None
    ) -> None:
        self.job = job
        self.series = series
        self._serial = next(self._serials)
        self._id = job._id
        self._state = PENDING
        self._callback = job._callback
        self._args = job._args
        self._context = job._context
        self._options = job._options
        self._deadline = deadline
        self._instant = instant
        self._entry = None
        self._run = None


class Series:
    """The progress of one series. Pure, and guarded by the ledger's lock."""

    def __init__(self, trigger: Recurring, slots: Slots) -> None:
        self.trigger = trigger
        self.occurrences: list[Occurrence] = []  # The unfinished ones, eldest first.
        self.running = 0
        self.lingering = 0  # Threads that have outlived their attempt.
        self.reporting = 0  # Calls of `on_error` that have yet to return.
        self.final_state = EXPIRED  # What the job becomes if it ends now.
        self.is_closed = False  # A stop allows no more slots.
        self.has_lost_a_run = False  # A stop dropped one that was due, or its retry.
        self._slots = slots
        self._jitter = trigger._draw_jitter()
        self._runs_made = 0
        self._is_catching_up = False

    def next_due(self) -> float | datetime | None:
        """When to call `take_slot`. None if that depends on a run's end, or is never."""
        if self.is_closed or self._runs_made == self.trigger.times:
            return None
        if not self._is_busy():
            self._slots.resume()
        elif self._is_catching_up:
            return None
        return self._slots.due(self._jitter)

    def take_slot(self, past_tick: float) -> tuple[float | datetime | None, int]:
        """Decide on the slot that is due: its run's time if it gets one, and the slots skipped.

        On a wheel, a slot in the `past_tick` seconds since the last tick is not yet due.
        """
        trigger, skipped = self.trigger, 0
        is_one_waiting = any(each._run is None for each in self.occurrences)
        if trigger.missed == "coalesce":
            skipped = self._slots.catch_up(self._jitter + max(0.0, past_tick - 1e-9))
        else:
            # Missed slots stay in the cursor, and leave it one at a time, as runs end.
            self._is_catching_up = self._slots.is_behind(self._jitter) or (
                is_one_waiting and trigger.overlap == "allow"
            )
            if self._is_catching_up and self._is_busy():
                return None, 0

        due = self._slots.due(self._jitter)
        self._slots.step()
        self._jitter = trigger._draw_jitter()
        if is_one_waiting or (trigger.overlap == "skip" and self._is_busy()):
            return None, skipped + 1
        self._runs_made += due is not None
        return due, skipped

    def may_start(self, occurrence: Occurrence) -> bool:
        if self.trigger.overlap == "allow":
            return True
        return occurrence is self.occurrences[0] and not self.lingering

    def remove(self, occurrence: Occurrence) -> None:
        """Forget an occurrence that has finished, or never will."""
        self.occurrences.remove(occurrence)
        if occurrence._run is None:
            self._runs_made -= 1  # `times` counts runs, and this one never started.
        occurrence._state = EXPIRED
        # A context that the callback handed on still leads here, by way of its `Run`.
        occurrence._run = None
        occurrence._let_go()

    def close(self) -> int:
        """Allow no more slots. Returns how many missed ones will now never run."""
        self.is_closed = True
        if not self._is_catching_up or self._runs_made == self.trigger.times:
            return 0
        return 1 + self._slots.catch_up(self._jitter)

    def has_run_its_course(self) -> bool:
        """Whether every run that its trigger asks for is over."""
        if self.occurrences or self.has_lost_a_run:
            return False
        return self._runs_made == self.trigger.times or self._slots.is_spent()

    def _is_busy(self) -> bool:
        return bool(self.occurrences or self.lingering)

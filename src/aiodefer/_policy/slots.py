"""A cursor over the slots of a series: the same for any trigger, in memory and in a store."""

import math
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Self, TypeVar

from aiodefer._callbacks import is_fatal
from aiodefer._checks import to_seconds
from aiodefer._clock import Clock, WallAnchor
from aiodefer._log import Subject, logger

from .recurring import Recurring
from .timescales import MonotonicScale, Timescale, WallScale, to_micros

T = TypeVar("T")

# A wall clock set back by up to this many seconds repeats no slot. Beyond that, it was wrong.
LONGEST_CLOCK_STEP = 3 * 3600


class Slots:
    """Points at one slot of a series. `lag` is how many seconds after each slot its run is due.

    A trigger may be the user's code. If that fails, no further slot is found, and
    `error` says why.
    """

    _slot: float | None

    def __init__(self, trigger: Recurring, scale: Timescale, slot: float | None) -> None:
        self._trigger = trigger
        self._scale = scale
        self.now = scale.now
        self.error: BaseException | None = None
        self._start_at(slot)

    @classmethod
    def begin(cls, trigger: Recurring, scale: Timescale) -> Self:
        """At the first slot of a series that starts now."""
        slots, now = cls(trigger, scale, None), scale.now()
        # Slots before the registration count as missed only for a series that is not yet over.
        if now <= scale.end_at(trigger.until):
            slots._start_at(slots._ask(trigger._first_slot, now))
        return slots

    @property
    def slot(self) -> float | None:
        """On the timescale. None if there is no slot, or none until a run ends."""
        return self._slot if self._slot is not None and self._slot <= self._end() else None

    def due(self, lag: float) -> float | datetime | None:
        """When the run of this slot is due, monotonic or wall. None if there is no slot."""
        slot, scale = self.slot, self._scale
        return None if slot is None else scale.to_deadline(slot + scale.length_of(lag))

    def step(self) -> None:
        """Move to the next slot."""
        if (slot := self._slot) is not None:
            self._previous = slot
            self._awaits_run = self._trigger._counts_from_run_end
            # After the slot, not after now, so that a wall clock set back repeats nothing.
            self._slot = None if self._awaits_run else self._after(slot)

    def revise(self) -> None:
        """Move from a stored slot that is yet to come to the one that the user's code gives now."""
        assert self._slot is not None
        found = self._after(self._slot - 1)
        if found is not None and self._after(found - 1) != found:
            return  # It adds to the time that it is given, and so has no slots to compare with.
        # One that is sooner than this may have run already, if the clock was set back.
        soonest = self._scale.now() + self._scale.length_of(LONGEST_CLOCK_STEP)
        if self._trigger._follows_wall_clock and soonest < self._slot:
            added = self._after(soonest)
            found = added if added is not None and added < self._slot else found
        if self.error is None:
            self._slot = found

    def is_behind(self, lag: float) -> bool:
        """Whether the next slot has passed as well."""
        if self._slot is None or self._trigger._counts_from_run_end:
            return False
        following = self._after(self._slot)
        return following is not None and following <= self._horizon(lag)

    def catch_up(self, lag: float) -> int:
        """Move to the latest slot that has passed, and return how many were left behind."""
        slot, horizon = self._slot, self._horizon(lag)
        if slot is None or horizon <= slot or self._trigger._counts_from_run_end:
            return 0
        passed = self._ask(self._trigger._count_slots, self._origin, slot, horizon)
        skipped, self._slot = passed or (0, slot)
        return skipped

    def resume(self) -> None:
        """Note that no run is unfinished."""
        if self._awaits_run:
            self._start_at(self._ask(self._trigger._upcoming_slot, self._scale.now()))

    def is_spent(self) -> bool:
        """Whether there will never be another slot. It runs none of the user's code."""
        if not self._awaits_run:
            return self.slot is None
        return self._trigger._earliest_restart(self._scale, self._scale.now()) > self._end()

    def rebase(self) -> float:
        """Come back from where a wrong clock led. Returns how many seconds that was, or 0."""
        # Cheap, for it is asked at every look at the clock.
        if self._previous <= self._scale.now() + self._scale.length_of(LONGEST_CLOCK_STEP):
            return 0.0
        return self.pull_back()

    def pull_back(self) -> float:
        """As `rebase`, for a series that is known to have run, though not when."""
        trigger, scale, slot = self._trigger, self._scale, self._slot
        now, margin = scale.now(), scale.length_of(LONGEST_CLOCK_STEP)
        proper = self._ask(trigger._upcoming_slot, now)
        # A step of one second, back over a daily slot, puts `proper` a whole day before `slot`.
        excusable = self._ask(trigger._upcoming_slot, now + margin)
        if slot is None or proper is None or excusable is None:
            return 0.0
        if slot <= max(proper + margin, excusable):
            return 0.0
        self._start_at(proper)
        self._previous = now
        return (slot - proper) / scale.length_of(1)

    def _start_at(self, slot: float | None) -> None:
        self._slot = slot
        self._origin = slot or 0
        self._previous = -math.inf
        self._awaits_run = False

    def _after(self, slot: float) -> float | None:
        return self._ask(self._trigger._slot_after, self._origin, slot, self._end())

    def _ask(self, question: Callable[..., T], *times: float) -> T | None:
        """The trigger's answer, or None once it has failed. The slot at the cursor still stands."""
        if self.error is None:
            try:
                return question(self._scale, *times)
            except BaseException as error:
                if is_fatal(error):
                    raise
                self.error = error
        return None

    def _end(self) -> float:
        return self._scale.end_at(self._trigger.until)

    def _horizon(self, lag: float) -> float:
        return min(self._scale.now() - self._scale.length_of(lag), self._end())


def slots_of(trigger: Recurring, clock: Clock, anchor: WallAnchor) -> Slots:
    """A cursor at the first slot of a series that starts now, in memory."""
    if trigger._follows_wall_clock:
        return Slots.begin(trigger, WallScale(lambda: to_micros(clock.now())))
    slots = Slots.begin(trigger, MonotonicScale(clock.monotonic, anchor))
    wait = max(0, slots._origin - clock.monotonic())
    to_seconds(timedelta(seconds=wait), f"the time until {'start' if trigger.start else 'first'}")
    return slots


def warn_of_displaced(subject: Subject, before: int, after: int) -> None:
    """Warn if the count of slots that one run has displaced has just reached 3, 30, 300..."""
    threshold = 3
    while threshold <= before:
        threshold *= 10
    if after >= threshold:
        logger.warning(
            "one run of %s has displaced %d slots of its series so far; "
            "if it hangs, give it a timeout, and if it is slow, a longer period",
            subject,
            after,
        )


def warn_of_rebase(subject: Subject, seconds: float) -> None:
    logger.warning(
        "the next slot of %s lay %s beyond where its trigger puts it, so the clock must have "
        "been ahead; the series goes on from now",
        subject,
        timedelta(seconds=round(seconds)),
    )

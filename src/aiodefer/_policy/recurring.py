"""The options of a series, and all that a trigger must answer."""

import random
from abc import abstractmethod
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypedDict

from aiodefer._checks import Duration, check_choice, check_count, to_seconds, to_utc

from .timescales import Timescale

Overlap: TypeAlias = Literal["skip", "queue", "allow"]
Missed: TypeAlias = Literal["coalesce", "all"]

# It has no state for forked workers to share, and leaves the program's seeded stream alone.
entropy = random.SystemRandom()


class SeriesOptions(TypedDict, total=False):
    jitter: Duration
    times: int | None
    until: datetime | None
    overlap: Overlap
    missed: Missed


def set_fields(frozen: object, **values: object) -> None:
    """Fill in a frozen dataclass from its own `__init__`."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


@dataclass(frozen=True, init=False, repr=False)
class Recurring:
    """A trigger that makes a series: one job with many runs.

    A kind of trigger says where its slots lie, and how it is stored. `Slots` does the rest. Times
    are numbers on `scale`; `origin` is any slot, and None means that no slot is left.
    """

    # In memory. A stored series always does.
    _follows_wall_clock: ClassVar[bool] = True

    jitter: float = 0.0
    times: int | None = None
    until: datetime | None = None
    overlap: Overlap = "skip"
    missed: Missed = "coalesce"

    @abstractmethod
    def _slot_after(self, scale: Timescale, origin: float, moment: float) -> float | None:
        """The first slot strictly later than `moment`."""

    @abstractmethod
    def _count_slots(
        self, scale: Timescale, origin: float, slot: float, moment: float
    ) -> tuple[int, float]:
        """How many slots follow `slot` up to and at `moment`, and the latest, or else `slot`."""

    @abstractmethod
    def _to_stored(self) -> dict[str, object]:
        """Its own fields, for JSON. The first names its kind."""

    @classmethod
    @abstractmethod
    def _from_stored(cls, value: Any, fields: dict[str, Any]) -> Self:
        """The trigger with this `value` in its first field, and these other `fields`."""

    def _first_slot(self, scale: Timescale, now: float) -> float | None:
        """Where a new series begins. That may be in the past."""
        return self._upcoming_slot(scale, now)

    def _upcoming_slot(self, scale: Timescale, now: float) -> float | None:
        """Where a series that has run goes on, if its earlier slots are no guide."""
        return self._slot_after(scale, now, now)

    @property
    def _counts_from_run_end(self) -> bool:
        """Whether the next slot is unknown until the last run ends, so that none is missed."""
        return False

    def _skips_slot(self, *, is_busy: bool, is_one_waiting: bool) -> bool:
        """Whether a slot gets no run, if an earlier run is unfinished, or has not even started."""
        return is_one_waiting or (is_busy and self.overlap == "skip")

    def _is_used_up(self, runs: int) -> bool:
        return self.times is not None and runs >= self.times

    def _set_series_options(self, options: SeriesOptions) -> None:
        for name in options:
            if name not in SeriesOptions.__annotations__:
                raise TypeError(
                    f"{type(self).__name__} has no option {name!r}; the options of a series are "
                    f"{', '.join(SeriesOptions.__annotations__)}, and a job's go to schedule()"
                )
        times, until = options.get("times"), options.get("until")
        set_fields(
            self,
            jitter=to_seconds(options.get("jitter", 0), "jitter"),
            times=None if times is None else check_count(times, "times"),
            until=None if until is None else to_utc(until, "until"),
            overlap=options.get("overlap", "skip"),
            missed=options.get("missed", "coalesce"),
        )
        check_choice(self.overlap, "overlap", ("skip", "queue", "allow"))
        check_choice(self.missed, "missed", ("coalesce", "all"))

    def _draw_jitter(self) -> float:
        return entropy.uniform(0, self.jitter) if self.jitter else 0.0

    def _describe(self, *arguments: str) -> str:
        """A repr with these arguments first, then the series options that were changed."""
        changed = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(Recurring)
            if getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join([*arguments, *changed])})"

"""What `Every` and `Cron` have in common."""

import random
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Literal, TypeAlias, TypedDict

from aiodefer._checks import Duration, check_choice, check_count, to_seconds, to_utc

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
    """A trigger that makes a series: one job with many runs."""

    jitter: float = 0.0
    times: int | None = None
    until: datetime | None = None
    overlap: Overlap = "skip"
    missed: Missed = "coalesce"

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

"""A series with a fixed period."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Literal, Self, Unpack

from aiodefer._checks import Duration, check_choice, to_moment, to_seconds

from .recurring import Recurring, SeriesOptions, set_fields
from .timescales import Timescale


@dataclass(frozen=True, init=False, repr=False)
class Every(Recurring):
    """Run again and again, on the monotonic clock.

    Args:
        period: The time between runs.
        first: A delay or an aware datetime for the first slot. By default, one period from now.
        mode: `"rate"` puts slot n at first + n * period, so it never drifts. `"delay"` waits a
            period after each run ends.
        jitter: Adds up to this long to each run, without shifting later slots.
        times: Ends the series after this many runs.
        until: Ends the series after the last slot at or before this aware datetime.
        overlap: For a slot that finds the last run unfinished: `"skip"` it, `"queue"` one run,
            or `"allow"` both at once.
        missed: When several slots have passed: `"coalesce"` them into one run, or run `"all"`.
    """

    _follows_wall_clock: ClassVar[bool] = False

    period: float = 0.0
    first: float | datetime | None = None
    mode: Literal["rate", "delay"] = "rate"

    def __init__(
        self,
        period: Duration,
        *,
        first: Duration | datetime | None = None,
        mode: Literal["rate", "delay"] = "rate",
        **series: Unpack[SeriesOptions],
    ) -> None:
        check_choice(mode, "mode", ("rate", "delay"))
        set_fields(
            self,
            period=to_seconds(period, "period", positive=True),
            first=None if first is None else to_moment(first, "first"),
            mode=mode,
        )
        self._set_series_options(series)

    def __repr__(self) -> str:
        arguments = [repr(self.period)]
        if self.first is not None:
            arguments.append(f"first={self.first!r}")
        if self.mode != "rate":
            arguments.append(f"mode={self.mode!r}")
        return self._describe(*arguments)

    @property
    def _counts_from_run_end(self) -> bool:
        return self.mode == "delay"

    def _first_slot(self, scale: Timescale, now: float) -> float:
        if isinstance(self.first, datetime):
            return scale.time_of(self.first)
        return now + (self._period_on(scale) if self.first is None else scale.length_of(self.first))

    def _upcoming_slot(self, scale: Timescale, now: float) -> float:
        if isinstance(self.first, datetime) and self.mode == "rate":
            first = scale.time_of(self.first)
            return max(first, self._slot_after(scale, first, now))
        return now + self._period_on(scale)

    def _slot_after(self, scale: Timescale, origin: float, moment: float) -> float:
        period = self._period_on(scale)
        return origin + (_index_at(origin, period, moment) + 1) * period

    def _count_slots(
        self, scale: Timescale, origin: float, slot: float, moment: float
    ) -> tuple[int, float]:
        period = self._period_on(scale)
        latest = _index_at(origin, period, moment)
        return latest - _index_at(origin, period, slot), origin + latest * period

    def _period_on(self, scale: Timescale) -> float:
        return max(scale.length_of(self.period), scale.shortest_period)

    def _to_stored(self) -> dict[str, object]:
        return {"every": self.period, "first": self.first, "mode": self.mode}

    @classmethod
    def _from_stored(cls, value: Any, fields: dict[str, Any]) -> Self:
        return cls(value, **fields)


def _index_at(origin: float, period: float, moment: float) -> int:
    """The number of the last slot at or before `moment`.

    Slots are counted from the origin, not from each other, so that rounding never adds up.
    """
    index = int((moment - origin) // period)
    # With floats, the division and the sum may round to different sides of `moment`.
    while origin + index * period > moment:
        index -= 1
    while origin + (index + 1) * period <= moment:
        index += 1
    return index

"""A series with a fixed period."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, Literal, Self, Unpack

from aiodefer._checks import Duration, check_choice, show, to_moment, to_seconds

from .periods import PERIOD_FORMS, read_period
from .recurring import Recurring, SeriesOptions, set_fields, show_changed
from .timescales import Timescale

_LAST_DAY = datetime(9999, 12, 30, tzinfo=UTC)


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
        start: An aware datetime. The slots are start + n * period, but unlike with `first`, those
            that are past at the registration were not missed.
        skip: Removes each slot for which it returns True. It is given the slot in the zone of
            `start`, or else in UTC.
    """

    _kind: ClassVar[str] = "every"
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
        if self.first is not None and self.start is not None:
            raise ValueError(
                f"first={show(first)} cannot go with start={self.start.isoformat()}, because each "
                "fixes the slots; keep start, unless a time that has passed is to run at once"
            )

    def __repr__(self) -> str:
        return self._describe(repr(self.period), *show_changed(self, first=None, mode="rate"))

    @property
    def _counts_from_run_end(self) -> bool:
        return self.mode == "delay"

    def _first_slot(self, scale: Timescale, now: float) -> float | None:
        if isinstance(self.first, datetime):
            slot = scale.time_of(self.first)
        elif self.first is not None:
            slot = now + scale.length_of(self.first)
        else:
            return self._upcoming_slot(scale, now)
        return self._kept_from(scale, slot, slot, scale.end_at(self.until))

    def _upcoming_slot(self, scale: Timescale, now: float) -> float | None:
        slot = self._earliest_restart(scale, now)
        return self._kept_from(scale, slot, slot, scale.end_at(self.until))

    def _earliest_restart(self, scale: Timescale, now: float) -> float:
        if self.start is not None and now < (start := scale.time_of(self.start)):
            return start
        anchor = self.start or self.first
        if isinstance(anchor, datetime) and self.mode == "rate":
            origin = scale.time_of(anchor)
            return max(origin, self._multiple_after(scale, origin, now))
        return now + self._period_on(scale)

    def _slot_after(
        self, scale: Timescale, origin: float, moment: float, end: float
    ) -> float | None:
        return self._kept_from(scale, origin, self._multiple_after(scale, origin, moment), end)

    def _count_slots(
        self, scale: Timescale, origin: float, slot: float, moment: float
    ) -> tuple[int, float]:
        if self.skip is not None:
            return super()._count_slots(scale, origin, slot, moment)
        period = self._period_on(scale)
        latest = _index_at(origin, period, moment)
        return latest - _index_at(origin, period, slot), origin + latest * period

    def _multiple_after(self, scale: Timescale, origin: float, moment: float) -> float:
        period = self._period_on(scale)
        return origin + (_index_at(origin, period, moment) + 1) * period

    def _kept_from(self, scale: Timescale, origin: float, slot: float, end: float) -> float | None:
        """The first slot at or after `slot` that `skip` leaves."""
        if self.skip is None:
            return slot
        last = scale.time_of(_LAST_DAY)
        for _ in self._patience():
            if slot > min(end, last) or not self._removes(self._instant_of(scale, slot)):
                break
            slot = self._multiple_after(scale, origin, slot)
        return slot if slot <= last else None

    def _instant_of(self, scale: Timescale, slot: float) -> datetime:
        instant, anchor = scale.instant_of(slot), self.start or self.first
        if isinstance(anchor, datetime) and self.mode == "rate" and self.period >= 1:
            # Two clocks never quite agree, and a slot at midnight must not get the day before.
            period = timedelta(seconds=self.period)
            error = (instant - anchor + period / 2) % period - period / 2
            if abs(error) < timedelta(seconds=1):
                instant -= error
        return instant.astimezone(self._zone_of_start)

    def _period_on(self, scale: Timescale) -> float:
        return max(scale.length_of(self.period), scale.shortest_period)

    def _to_stored(self) -> dict[str, object]:
        return {"every": self.period, "first": self.first, "mode": self.mode}

    @classmethod
    def _from_stored(cls, value: Any, fields: dict[str, Any]) -> Self:
        return cls(value, **fields)

    def _to_text(self) -> str | None:
        text = f"{self.period!r}s".replace(".0s", "s")
        is_plain = self.first is None and self.mode == "rate"
        return text if is_plain and read_period(text) == self.period else None

    @classmethod
    def _from_text(cls, text: str) -> Self:
        if (period := read_period(text)) is None:
            raise ValueError(f"{show(text)} is not a period; write it as {PERIOD_FORMS}")
        return cls(period)

    @classmethod
    def _from_fields(cls, written: Mapping[str, Any]) -> Self:
        # As an argument of a stored job, 0.1 wrote it as the dataclass that it is.
        renamed = {"every" if name == "period" else name: each for name, each in written.items()}
        return super()._from_fields(renamed)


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

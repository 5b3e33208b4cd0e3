"""A series that follows the calendar."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import Any, Self, Unpack
from zoneinfo import ZoneInfo

from aiodefer._checks import show, to_utc
from aiodefer._errors import CronError
from aiodefer._policy.recurring import Recurring, SeriesOptions, set_fields
from aiodefer._policy.timescales import Timescale, to_datetime, to_micros

from .pattern import Pattern
from .syntax import parse, tidy
from .timetable import END_OF_CALENDAR, Timetable, from_instant, to_instant
from .zone import dump_zone, load_zone, to_zone

# Every date falls on every weekday in these years, and every zone is down to its standing rule.
_TRIAL_START = to_instant(datetime(2101, 1, 1, tzinfo=UTC))
_TRIAL_END = to_instant(datetime(2129, 1, 1, tzinfo=UTC))


@dataclass(frozen=True, init=False, repr=False)
class Cron(Recurring):
    """Run at the times of a cron expression, on the wall clock.

    The dialect is Debian's: 0 and 7 are Sunday, and a day matches by its day-of-month or by its
    day-of-week, unless either starts with `*`; then both must match. Also understood are `L`,
    `LW`, `FRIL`, `FRI#2`, `?`, ranges that wrap (`FRI-MON`), and `@daily` and its kin.

    A fixed time that a clock change skips runs once, right after the gap. One that it repeats
    runs once, the first time. An hour or minute that starts with `*` follows real time.

    Args:
        expression: Minute, hour, day-of-month, month and day-of-week, with an optional seconds
            field in front.
        tz: The zone whose clocks it follows: an IANA name or a `tzinfo`.
        jitter: Adds up to this long to each run, without shifting later slots.
        times: Ends the series after this many runs.
        until: Ends the series after the last slot at or before this aware datetime.
        overlap: For a slot that finds the last run unfinished: `"skip"` it, `"queue"` one run,
            or `"allow"` both at once.
        missed: When several slots have passed: `"coalesce"` them into one run, or run `"all"`.

    Raises:
        CronError: The expression or the zone is bad, or the time never comes.
    """

    expression: str = ""
    tz: tzinfo = field(default=UTC, hash=False)  # dateutil's zones cannot be hashed.
    _timetable: Timetable = field(init=False, compare=False)

    def __init__(
        self, expression: str, *, tz: str | tzinfo = "UTC", **series: Unpack[SeriesOptions]
    ) -> None:
        expression = tidy(expression)
        pattern, zone = parse(expression), to_zone(tz)
        set_fields(self, expression=expression, tz=zone, _timetable=Timetable(pattern, zone))
        self._set_series_options(series)
        self._check_that_it_comes(pattern)

    def __repr__(self) -> str:
        if self.tz is UTC:
            return self._describe(repr(self.expression))
        name = self.tz.key if isinstance(self.tz, ZoneInfo) else None
        return self._describe(repr(self.expression), f"tz={name or self.tz!r}")

    def next_after(self, moment: datetime, /) -> datetime:
        """The first slot strictly later than the aware `moment`, in `tz`.

        Only the expression and the zone count here, not `jitter`, `times` or `until`. Python
        compares datetimes of one zone by their wall time, so convert the results to UTC before
        you compare or subtract them across a clock change.

        Raises:
            ValueError: `moment` is naive, or no slot is left before the year 10000.
        """
        start = to_instant(to_utc(moment, "the argument of next_after")) + 1
        slot = self._timetable.first_slot(start, END_OF_CALENDAR)
        if slot is None:
            raise ValueError(
                f"{self!r} has no slot after {moment.isoformat()}: the calendar ends with the "
                "year 9999; pass an earlier time"
            )
        return from_instant(slot).astimezone(self.tz)

    def _slot_after(self, scale: Timescale, origin: float, moment: float) -> float | None:
        try:
            return to_micros(self.next_after(to_datetime(int(moment))))
        except (ValueError, OverflowError):  # The calendar has run out.
            return None

    def _count_slots(
        self, scale: Timescale, origin: float, slot: float, moment: float
    ) -> tuple[int, float]:
        count, latest = self._slots_passed(to_datetime(int(slot)), to_datetime(int(moment)))
        return count, to_micros(latest)

    def _to_stored(self) -> dict[str, object]:
        return {"cron": self.expression, "tz": dump_zone(self.tz)}

    @classmethod
    def _from_stored(cls, value: Any, fields: dict[str, Any]) -> Self:
        return cls(value, tz=load_zone(fields.pop("tz")), **fields)

    def _slots_passed(self, slot: datetime, now: datetime) -> tuple[int, datetime]:
        """How many slots lie after `slot` and at or before `now`, and the latest of them.

        The latest is in UTC, and is `slot` if there are none.
        """
        count, latest = self._timetable.tally(to_instant(slot) + 1, to_instant(now) + 1)
        return count, slot.astimezone(UTC) if latest is None else from_instant(latest)

    def _check_that_it_comes(self, pattern: Pattern) -> None:
        if pattern.first_from(_TRIAL_START) is None:
            day, month, weekday = self.expression.split()[-3:]
            on_weekday = "" if weekday in ("*", "?") else f" on day-of-week {show(weekday)}"
            raise CronError(
                f"bad cron expression {show(self.expression)}: day-of-month {show(day)} never "
                f"comes in month {show(month)}{on_weekday}; choose a date that exists "
                "(L is the last day of any month)"
            )
        if self._timetable.first_slot(_TRIAL_START, _TRIAL_END) is None:
            hour = self.expression.split()[-4]
            raise CronError(
                f"bad cron expression {show(self.expression)}: hour {show(hour)} never comes on "
                f"those days, because the clocks of {self.tz} skip it; choose another hour, or "
                "a fixed minute, which runs right after the gap"
            )

"""A series that follows the calendar."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import Any, ClassVar, Self, Unpack

from aiodefer._checks import check_choice, show
from aiodefer._errors import CronError
from aiodefer._log import logger
from aiodefer._policy.recurring import SeriesOptions, set_fields, show_changed
from aiodefer._policy.timescales import Timescale, to_datetime, to_micros
from aiodefer._policy.wall import NoSlotLeftError, WallTrigger

from .advice import doubt_about, explain
from .dialects import DIALECTS, DialectName
from .pattern import Pattern
from .syntax import fields_of, parse, tidy, unwrap
from .timetable import END_OF_CALENDAR, Timetable, from_instant, to_instant, to_local
from .zone import dump_zone, load_zone, show_zone, to_zone

# Every date falls on every weekday in these years, and every zone is down to its standing rule.
_TRIAL_START = to_instant(datetime(2101, 1, 1, tzinfo=UTC))
_TRIAL_END = to_instant(datetime(2129, 1, 1, tzinfo=UTC))


@dataclass(frozen=True, init=False, repr=False)
class Cron(WallTrigger):
    """Run at the times of a cron expression, on the wall clock.

    By default the dialect is Debian's: 0 and 7 are Sunday, and a day matches by its day-of-month
    or by its day-of-week, unless either starts with `*`; then both must match. Also understood are
    `L`, `LW`, `FRIL`, `FRI#2`, `?`, ranges that wrap (`FRI-MON`), and `@daily` and its kin.

    A fixed time that a clock change skips runs once, right after the gap. One that it repeats
    runs once, the first time. An hour or minute that starts with `*` follows real time.

    Args:
        expression: Minute, hour, day-of-month, month and day-of-week, with an optional seconds
            field in front.
        tz: The zone whose clocks it follows: an IANA name or a `tzinfo`.
        dialect: Read the expression as `"quartz"`, `"spring"` or `"aws"` does. Without one, a
            WARNING is logged if it may well be meant otherwise; `"unix"` says that it is not.
        series: The options of a series, as for `Every`. `skip` is given the slot in `tz`.

    Raises:
        CronError: The expression or the zone is bad, or the time never comes.
    """

    _kind: ClassVar[str] = "cron"

    expression: str = ""
    tz: tzinfo = field(default=UTC, hash=False)  # dateutil's zones cannot be hashed.
    dialect: DialectName | None = field(default=None, compare=False)
    _read_as: DialectName = field(default="unix", init=False)
    _timetable: Timetable = field(init=False, compare=False)

    def __init__(
        self,
        expression: str,
        *,
        tz: str | tzinfo = "UTC",
        dialect: DialectName | None = None,
        **series: Unpack[SeriesOptions],
    ) -> None:
        if dialect is not None:
            check_choice(dialect, "dialect", DIALECTS)
        expression, zone, dialect = unwrap(tidy(expression), to_zone(tz), dialect)
        read_as = dialect or "unix"
        try:
            pattern = parse(expression, DIALECTS[read_as])
        except CronError as error:
            problem = explain(error, expression, DIALECTS[read_as])
            raise CronError(f"bad cron expression {show(expression)}: {problem}") from None
        set_fields(self, expression=expression, tz=zone, dialect=dialect, _read_as=read_as)
        set_fields(self, _timetable=Timetable(pattern, zone))
        self._set_series_options(series)
        self._check_that_it_comes(pattern)
        if dialect is None and (doubt := doubt_about(expression)):
            logger.warning("in the cron expression %s, %s", show(expression), doubt)

    def __repr__(self) -> str:
        zone = [] if self.tz is UTC else [f"tz={show_zone(self.tz)}"]
        return self._describe(repr(self.expression), *zone, *show_changed(self, dialect=None))

    def next_after(self, moment: datetime, /) -> datetime:
        """The first slot strictly later than the aware `moment`, in `tz`.

        It obeys `start` and `skip`, but not `jitter`, `times` or `until`. Python compares
        datetimes of one zone by their wall time, so convert the results to UTC before you compare
        or subtract them across a clock change. If a subclass overrides this, its series follow.

        Raises:
            ValueError: `moment` is naive, or no slot is left.
        """
        slot = super().next_after(moment)
        if slot is None:
            raise NoSlotLeftError(
                f"{self!r} has no slot after {moment.isoformat()}: its years are over, or the "
                "calendar ends with the year 9999; pass an earlier time"
            )
        return slot

    def _match_after(self, moment: datetime) -> datetime | None:
        return to_local(
            self._timetable.first_slot(to_instant(moment) + 1, END_OF_CALENDAR), self.tz
        )

    def _count_slots(
        self, scale: Timescale, origin: float, slot: float, moment: float
    ) -> tuple[int, float]:
        if self._code is not None:
            return super()._count_slots(scale, origin, slot, moment)
        count, latest = self._slots_passed(to_datetime(int(slot)), to_datetime(int(moment)))
        return count, to_micros(latest)

    def _to_stored(self) -> dict[str, object]:
        stored: dict[str, object] = {"cron": self.expression, "tz": dump_zone(self.tz)}
        return stored if self._read_as == "unix" else stored | {"dialect": self._read_as}

    @classmethod
    def _from_stored(cls, value: Any, fields: dict[str, Any]) -> Self:
        # Named, so that the warning is not repeated to each process that reads it.
        dialect = fields.pop("dialect", None)
        cron = cls(value, tz=load_zone(fields.pop("tz")), dialect=dialect or "unix", **fields)
        set_fields(cron, dialect=dialect)
        return cron

    def _to_text(self) -> str | None:
        zone = dump_zone(self.tz)
        if self._read_as != "unix" or not isinstance(zone, str):
            return None
        return self.expression if zone == "UTC" else f"CRON_TZ={zone} {self.expression}"

    @classmethod
    def _from_text(cls, text: str) -> Self:
        return cls(text)

    def _slots_passed(self, slot: datetime, now: datetime) -> tuple[int, datetime]:
        """How many slots lie after `slot` and at or before `now`, and the latest of them.

        The latest is in UTC, and is `slot` if there are none.
        """
        count, latest = self._timetable.tally(to_instant(slot) + 1, to_instant(now) + 1)
        return count, slot.astimezone(UTC) if latest is None else from_instant(latest)

    def _check_that_it_comes(self, pattern: Pattern) -> None:
        fields = fields_of(self.expression, DIALECTS[self._read_as])
        has_years = fields.year != "*"
        if pattern.first_from(0 if has_years else _TRIAL_START) is None:
            day, month, weekday = fields.day, fields.month, fields.weekday
            on_weekday = "" if weekday in ("*", "?") else f" on day-of-week {show(weekday)}"
            in_years = f" in year {show(fields.year)}" if has_years else ""
            raise CronError(
                f"bad cron expression {show(self.expression)}: day-of-month {show(day)} never "
                f"comes in month {show(month)}{on_weekday}{in_years}; choose a date that exists "
                "(L is the last day of any month)"
            )
        if not has_years and self._timetable.first_slot(_TRIAL_START, _TRIAL_END) is None:
            hour = fields.hour
            raise CronError(
                f"bad cron expression {show(self.expression)}: hour {show(hour)} never comes on "
                f"those days, because the clocks of {self.tz} skip it; choose another hour, or "
                "a fixed minute, which runs right after the gap"
            )

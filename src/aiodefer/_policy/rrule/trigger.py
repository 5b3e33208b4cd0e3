"""A series that follows a recurrence rule."""

from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from importlib import import_module
from typing import Any, ClassVar, Self, Unpack

from aiodefer._checks import show
from aiodefer._errors import missing_extra
from aiodefer._policy.cron.timetable import from_instant, to_instant, to_local
from aiodefer._policy.cron.zone import dump_zone, load_zone, show_zone, to_zone
from aiodefer._policy.recurring import SeriesOptions, set_fields
from aiodefer._policy.timescales import Timescale, to_datetime, to_micros
from aiodefer._policy.wall import WallTrigger

from .instants import Instants
from .recurrence import Recurrence
from .zones import FileZone


@dataclass(frozen=True, init=False, repr=False)
class RRule(WallTrigger):
    """Run at the times of a recurrence rule (RFC 5545), on the wall clock. Needs `aiodefer[rrule]`.

    A fixed time that a clock change skips runs once, right after the gap. One that it repeats
    runs once, the first time.

    Args:
        text: A rule such as `FREQ=WEEKLY;INTERVAL=2;BYDAY=MO`, or lines of `DTSTART`, `RRULE`,
            `RDATE` and `EXDATE`, or an exported event with its moved and cancelled occurrences.
        tz: The zone whose clocks it follows. By default that of `DTSTART`, or else of the
            calendar, or else of `start`. It also stands in for a `TZID` that nothing defines.
        series: The options of a series, as for `Every`. If the text has no `DTSTART`, `start`
            stands for it, and so gives the phase and the time of day.

    Raises:
        ValueError: The text or the zone is bad, there is no start, or the time never comes.
    """

    _kind: ClassVar[str] = "rrule"

    text: str = ""
    tz: tzinfo = field(default=UTC, hash=False)  # dateutil's zones cannot be hashed.
    _instants: Instants = field(init=False, compare=False)

    def __init__(
        self, text: str, *, tz: str | tzinfo | None = None, **series: Unpack[SeriesOptions]
    ) -> None:
        for module, library in ("dateutil.rrule", "python-dateutil"), ("icalendar", "icalendar"):
            try:
                import_module(module)
            except ImportError as error:
                raise missing_extra("RRule", library, "rrule") from error
        if not isinstance(text, str):
            raise TypeError(
                f"a rule must be a str, not {show(text)}; write, for example, 'FREQ=DAILY;BYHOUR=9'"
            )
        self._set_series_options(series)
        zone = None if tz is None else to_zone(tz)
        try:
            recurrence = Recurrence(text, has_tz=zone is not None)
            start = recurrence.start or self.start
            if start is None:
                raise ValueError(
                    "it needs a start, which gives its phase and its time of day; pass start= an "
                    "aware datetime, or add a line such as DTSTART:20300107T090000Z"
                )
            zone = zone or recurrence.zone or (self.start.tzinfo if self.start else None)
            if zone is None:
                raise ValueError(
                    "its DTSTART names no time zone; pass tz=, or write it as in "
                    "DTSTART;TZID=Europe/Berlin:20300107T090000"
                )
            instants = Instants(recurrence, _on_the_wall(start, to_zone(zone)), zone)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"bad rule {show(text)}: {error}") from None
        set_fields(self, text=recurrence.text, tz=zone, _instants=instants)

    def __repr__(self) -> str:
        if isinstance(self.tz, FileZone) and self._to_text():
            return self._describe(repr(self.text))
        return self._describe(repr(self.text), f"tz={show_zone(self.tz)}")

    def _match_after(self, moment: datetime) -> datetime | None:
        return to_local(self._instants.first_slot(to_instant(moment) + 1), self.tz)

    def _count_slots(
        self, scale: Timescale, origin: float, slot: float, moment: float
    ) -> tuple[int, float]:
        if self._code is not None or not self._instants.can_tally:
            return super()._count_slots(scale, origin, slot, moment)
        start, end = (to_instant(to_datetime(int(each))) + 1 for each in (slot, moment))
        count, latest = self._instants.tally(start, end)
        return count, slot if latest is None else to_micros(from_instant(latest))

    def _to_stored(self) -> dict[str, object]:
        zone = {"defined": self.tz.definition} if isinstance(self.tz, FileZone) else None
        return {"rrule": self.text, "tz": zone or dump_zone(self.tz)}

    @classmethod
    def _from_stored(cls, value: Any, fields: dict[str, Any]) -> Self:
        stored = fields.pop("tz")
        zone = FileZone(stored["defined"]) if isinstance(stored, dict) else load_zone(stored)
        if (start := fields.get("start")) is not None:
            fields["start"] = _in_zone(start, zone)
        rule = cls(value, tz=zone, **fields)
        if rule.text != value:
            Recurrence(value)  # Raises, if `tz` has stood in for a zone that this host lacks.
        return rule

    def _to_text(self) -> str | None:
        return self.text if Recurrence(self.text).zone == self.tz else None

    @classmethod
    def _from_text(cls, text: str) -> Self:
        return cls(text)


def _on_the_wall(start: date, zone: tzinfo) -> datetime:
    """What the clocks of `zone` show at `start`, rounded up to a second."""
    if not isinstance(start, datetime):
        return datetime.combine(start, time.min)
    if start.tzinfo is not None:
        start = _in_zone(start, zone).replace(tzinfo=None)
    return start + timedelta(microseconds=-start.microsecond % 1_000_000)


def _in_zone(moment: datetime, zone: tzinfo) -> datetime:
    # A time in a gap keeps its reading, which a conversion would move, for every day to come.
    same_reading = moment.replace(tzinfo=zone)
    return (
        same_reading if same_reading.utcoffset() == moment.utcoffset() else moment.astimezone(zone)
    )

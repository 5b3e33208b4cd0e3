"""What the lines of a text say about when a series runs, and their one spelling for a store."""

from datetime import UTC, date, datetime, tzinfo

from aiodefer._checks import show

from .lines import Property, read_export, split_line
from .rule import Rule, read_rule, read_time
from .zones import FileZone, find_zone, read_zone, write_zone

_MAX_BYTES = 100_000
_MAX_RULES = 10


class Recurrence:
    """Each time is a date, or a datetime that is naive if its line named no zone.

    With `has_tz`, the caller has a zone for naive times, so an unknown TZID is left out.
    """

    def __init__(self, text: str, *, has_tz: bool = False) -> None:
        if (size := len(text.encode(errors="replace"))) > _MAX_BYTES:
            raise ValueError(
                f"it has {size:,} bytes, and may have 100 kB; keep only its DTSTART, RRULE, RDATE "
                "and EXDATE lines, and leave a long list of dates to skip="
            )
        self._export = read_export(text)
        self._has_tz = has_tz
        self._zones: dict[str, tzinfo | None] = {}
        self.start: date | None = None
        self.zone: tzinfo | None = None  # That of DTSTART, or else the calendar's.
        self.rules: list[Rule] = []
        self.added: list[date] = []
        self.removed: list[date] = []
        self.moved: list[date] = []  # New times, which nothing removes.
        self.text = self._add_all()
        if self.start and self._export.zone_name and not (self.zone or has_tz):
            self.zone = self._find_zone(self._export.zone_name)

    def _add_all(self) -> str:
        """Take in every line, and return the one spelling of them all, which reads back."""
        lines = [self._add(line) for line in self._export.when]
        if not self.rules and not self.added:
            raise ValueError("it has no RRULE or RDATE; write, for example, FREQ=WEEKLY;BYDAY=MO")
        if len(self.rules) > _MAX_RULES:
            raise ValueError(
                f"it has over {_MAX_RULES} RRULE lines; give some a series of their own"
            )
        if changes := self._add_changes():
            # Version 0.2 refuses several events, as it does the name of a file's own zone.
            lines = [f"BEGIN:VEVENT\n{each}\nEND:VEVENT" for each in ("\n".join(lines), *changes)]
        own = {str(zone): zone for zone in self._zones.values() if isinstance(zone, FileZone)}
        used = sorted(name for name in own if any(name in line for line in lines))
        lines += [write_zone(name, own[name].definition) for name in used]
        return "\n".join(lines) if len(lines) > 1 else lines[0].removeprefix("RRULE:")

    def _add(self, text: str) -> str:
        """Take in one line of the series, and return its spelling."""
        line = split_line(text)
        if line.name == "RRULE":
            value = "".join(line.value.upper().split())
            self.rules.append(read_rule(value))
            return f"RRULE:{value.strip(';')}"
        if line.name == "EXRULE":
            raise ValueError("RFC 5545 has dropped EXRULE; use EXDATE, or pass skip=")
        if line.name not in ("DTSTART", "RDATE", "EXDATE"):
            raise ValueError(f"{show(text)} is no DTSTART, RRULE, RDATE or EXDATE line; remove it")
        times, spelling = self._read_times(line)
        if line.name != "DTSTART":
            (self.added if line.name == "RDATE" else self.removed).extend(times)
        elif self.start is None and len(times) == 1:
            self.start = start = times[0]
            self.zone = start.tzinfo if isinstance(start, datetime) else self._zone_of(line)
        else:
            raise ValueError("DTSTART is given twice; keep one")
        return spelling

    def _add_changes(self) -> list[str]:
        """Take in the occurrences that were moved or cancelled, and return their spellings."""
        spellings = []
        is_all_day = type(self.start) is date
        latest = {
            self._read_times(split_line(event["RECURRENCE-ID"]))[0][0]: event
            for event in sorted(self._export.changes, key=_revision_of)
        }
        for old, event in latest.items():
            if is_all_day and isinstance(old, datetime) and old.tzinfo is not UTC:
                old = old.date()  # Outlook names a day by its midnight.
            if split_line(event.get("STATUS", "STATUS:")).value.upper() == "CANCELLED":
                change = "STATUS:CANCELLED"
            elif "DTSTART" in event:
                (new, *_), change = self._read_times(split_line(event["DTSTART"]))
                if new == old:
                    continue
                self.moved.append(new)
            else:
                continue
            self.removed.append(old)
            spellings.append(f"{self._read_times(split_line(event['RECURRENCE-ID']))[1]}\n{change}")
        return sorted(spellings)

    def _read_times(self, line: Property) -> tuple[list[date], str]:
        """The times in `line`, and its spelling. Of a period, only the beginning counts."""
        zone, value = self._zone_of(line), "".join(line.value.upper().split())
        times = [read_time(line.name, item.partition("/")[0]) for item in value.split(",")]
        times = [
            each.replace(tzinfo=zone) if isinstance(each, datetime) and not each.tzinfo else each
            for each in times
        ]
        return times, f"{line.name}{'' if zone is None else f';TZID={zone}'}:{value}"

    def _zone_of(self, line: Property) -> tzinfo | None:
        for key in line.parameters:
            if key == "RANGE":
                raise ValueError(
                    "a RANGE changes many occurrences at once; end the rule there with UNTIL, "
                    "and give the later ones a series of their own"
                )
            if key not in ("TZID", "VALUE") and not key.startswith("X-"):
                raise ValueError(
                    f"{line.name} has no parameter {show(key)}; it takes TZID and VALUE"
                )
        if (name := line.parameters.get("TZID")) is None:
            return None
        if name not in self._zones:
            self._zones[name] = self._find_zone(name.strip())
        return self._zones[name]

    def _find_zone(self, name: str) -> tzinfo | None:
        """A known name comes before the file's definition, which may be out of date."""
        try:
            return find_zone(name)
        except ValueError as error:
            if (lines := self._export.zones.get(name.lower())) is not None:
                return read_zone(name, lines)
            if self._has_tz:
                return None
            raise ValueError(f"{error}. No VTIMEZONE defines it, so tz= may stand in") from None


def _revision_of(event: dict[str, str]) -> int:
    number = event.get("SEQUENCE", "").partition(":")[2].strip()
    return int(number) if number.isdecimal() else 0

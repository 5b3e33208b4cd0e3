"""The time zone that a TZID stands for: one that is known by name, or one that a file defines."""

import functools
import io
import re
import zlib
import zoneinfo
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from importlib import import_module

from aiodefer._checks import show
from aiodefer._policy.cron.zone import to_zone

from .rule import read_rule

# The rest of a VTIMEZONE, such as its names and comments, has no say in its offsets.
_DEFINING = re.compile(r"(BEGIN|END|DTSTART|RRULE|RDATE|TZOFFSETFROM|TZOFFSETTO)(?:;[^:]*)?:(.*)")


@dataclass(frozen=True)
class FileZone(tzinfo):
    """The zone of a VTIMEZONE. Unlike dateutil's own, it can be compared and written down."""

    definition: str  # The STANDARD and DAYLIGHT blocks.

    def __str__(self) -> str:
        """The TZID under which it is stored, whatever the file called it."""
        return f"Own-{zlib.crc32(self.definition.encode()):08X}"

    def utcoffset(self, moment: datetime | None) -> timedelta | None:
        return None if moment is None else _load(self.definition).utcoffset(moment)

    def dst(self, moment: datetime | None) -> timedelta | None:
        return None if moment is None else _load(self.definition).dst(moment)

    def tzname(self, moment: datetime | None) -> None:
        return None

    def fromutc(self, moment: datetime) -> datetime:
        return moment.replace(tzinfo=UTC).astimezone(_load(self.definition)).replace(tzinfo=self)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return FileZone, (self.definition,)


def write_zone(name: str, definition: str) -> str:
    return f"BEGIN:VTIMEZONE\nTZID:{name}\n{definition}\nEND:VTIMEZONE"


def read_zone(name: str, lines: list[str]) -> FileZone:
    """The zone that the lines inside a VTIMEZONE define."""
    matches = (_DEFINING.fullmatch("".join(line.upper().split())) for line in lines)
    zone = FileZone("\n".join(f"{match[1]}:{match[2]}" for match in matches if match))
    try:
        zone.utcoffset(datetime.min)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"the VTIMEZONE {show(name)} cannot be read ({error}); remove it, and pass tz="
        ) from None
    return zone


def find_zone(name: str) -> tzinfo:
    """The zone with this IANA name, or with this name in Windows."""
    if " " in name:
        name = _from_windows(name)
    elif name in (name.lower(), name.upper()) and name.upper() != "UTC":
        name = _spellings().get(name.lower(), name)
    return to_zone(name)


@functools.lru_cache(maxsize=64)
def _load(definition: str) -> tzinfo:
    from dateutil.tz import tzical

    definition = re.sub("(?<=RRULE:).*", lambda rule: _for_dateutil(rule[0]), definition)
    zone: tzinfo | None = tzical(io.StringIO(write_zone("file", definition))).get()
    assert zone is not None
    return zone


def _for_dateutil(text: str) -> str:
    """A zone's rule, checked, since dateutil walks through all of its changes for each offset."""
    rule = read_rule(text)
    if rule.freq != "YEARLY" or max(map(len, (rule.byhour, rule.byminute, rule.bysecond))) > 1:
        raise ValueError(f"{show(text)} is no yearly change of the clocks")
    if rule.until is not None and rule.until.year < datetime.max.year:
        # dateutil takes UNTIL for local time, and east of Greenwich would miss the last change.
        text = re.sub("UNTIL=[^;]*", f"UNTIL={rule.until + timedelta(1):%Y%m%d}T235959", text)
    return text.strip(";")


def _from_windows(name: str) -> str:
    """The IANA name for one that Outlook writes, such as `W. Europe Standard Time`."""
    remedy = "put an IANA name such as Europe/Berlin in its place"
    try:
        names: dict[str, str] = import_module("tzlocal.windows_tz").win_tz
    except ImportError:
        names, remedy = {}, f"{remedy}, or install tzlocal, which knows the names of Windows"
    for windows, iana in names.items():
        if windows.lower() == name.lower():
            return iana
    raise ValueError(f"TZID {show(name)} is not a known time zone; {remedy}")


@functools.cache
def _spellings() -> dict[str, str]:
    return {zone.lower(): zone for zone in zoneinfo.available_timezones()}

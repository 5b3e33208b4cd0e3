"""Reading the lines that calendar programs export, down to those that say when."""

import functools
import re
import zoneinfo
from dataclasses import dataclass, field
from datetime import date, datetime, tzinfo
from importlib import import_module

from aiodefer._checks import show
from aiodefer._policy.cron.zone import to_zone
from aiodefer._policy.pasting import unpaste

from .rule import PARTS, Rule, read_rule, read_time

_MAX_BYTES = 100_000
_MAX_RULES = 10

_WHEN = "DTSTART|RRULE|RDATE|EXDATE|EXRULE"
_OTHERS = (
    "BEGIN|END|ATTACH|ATTENDEE|CALSCALE|CATEGORIES|CLASS|COMMENT|CONTACT|CREATED|DESCRIPTION|"
    "DTEND|DTSTAMP|DUE|DURATION|GEO|LAST-MODIFIED|LOCATION|METHOD|ORGANIZER|PRIORITY|PRODID|"
    "SEQUENCE|STATUS|SUMMARY|TRANSP|UID|URL|VERSION|X-[A-Z0-9-]{1,60}"
)
_PROPERTY = re.compile(rf"\s*+({_WHEN}|{_OTHERS})[:;]", re.IGNORECASE)
_BARE_RULE = re.compile(rf"({'|'.join(PARTS)})\s*=", re.IGNORECASE)
# A setting has one line, and so has something else between its lines.
_JOINT = re.compile(rf"(?:\\r)?\\n|(?<=\S)(?:[ \t]++|;)(?=(?:{_WHEN})[:;])", re.IGNORECASE)
_LINE = re.compile(r'([^:;]*+)((?:"[^"]*+"|[^:"])*+):(.*)')
_ANY_PROPERTY = re.compile(r"\s*+([A-Z][A-Z0-9-]*+[:;]|FREQ=)", re.IGNORECASE)
_NO_PROSE = re.compile(rf"\s*+({_WHEN}|END|{'|'.join(PARTS)})\s*+[:;=]", re.IGNORECASE)
_EVENTS = ("VEVENT", "VTODO", "VJOURNAL")


@dataclass
class Recurrence:
    """Each time is a date, or a datetime that is naive if its line named no zone."""

    lines: list[str] = field(default_factory=list)  # In one spelling, which reads back.
    start: date | None = None
    rules: list[Rule] = field(default_factory=list)
    added: list[date] = field(default_factory=list)
    removed: list[date] = field(default_factory=list)

    @property
    def zone(self) -> tzinfo | None:
        return self.start.tzinfo if isinstance(self.start, datetime) else None


def looks_like_rule(text: str) -> bool:
    return re.search(rf"FREQ\s?=|({_WHEN})[:;]|BEGIN:V", text, re.IGNORECASE) is not None


def read_lines(text: str) -> Recurrence:
    if (size := len(text.encode(errors="replace"))) > _MAX_BYTES:
        raise ValueError(
            f"it has {size:,} bytes, and may have 100 kB; keep only its DTSTART, RRULE, RDATE and "
            "EXDATE lines, and leave a long list of dates to skip="
        )
    recurrence = Recurrence()
    for line in _of_the_event(_unfold(text)):
        _add(recurrence, line)
    if not recurrence.rules and not recurrence.added:
        raise ValueError("it has no RRULE or RDATE; write, for example, FREQ=WEEKLY;BYDAY=MO")
    if len(recurrence.rules) > _MAX_RULES:
        raise ValueError(f"it has over {_MAX_RULES} RRULE lines; give some a series of their own")
    if len(recurrence.lines) == 1:
        recurrence.lines[0] = recurrence.lines[0].removeprefix("RRULE:")
    return recurrence


def _unfold(text: str) -> list[str]:
    margin = text[: _indent_of(text)].rpartition("\n")[2]
    text = margin + unpaste(text)
    if "BEGIN:V" not in text.upper() or len(text.splitlines()) == 1:
        text = _JOINT.sub("\n", text)
    lines: list[list[str]] = []
    for line in re.split(r"[\r\n]+", text):
        if lines and line[:1].isspace() and _continues(lines[-1][0], line):
            lines[-1].append(line[1:])
        else:
            lines.append([line])
    return [line for pieces in lines if (line := "".join(pieces).strip())]


def _continues(head: str, line: str) -> bool:
    """Whether `line` is folded, and not just indented, as in a string in Python code."""
    head = head[:200]
    if _indent_of(line) <= _indent_of(head) or head.lstrip().upper().startswith("BEGIN:"):
        return not _ANY_PROPERTY.match(line)
    # A description may be folded just before words such as "Begin: 5pm".
    return not (_PROPERTY.match(line) and (_NO_PROSE.match(head) or not head.strip()))


def _indent_of(line: str) -> int:
    return len(line) - len(line.lstrip())


def _of_the_event(lines: list[str]) -> list[str]:
    """Those that say when. A zone's definition has such lines too, which are not the event's."""
    kept, inside, events = [], [], 0
    for line in lines:
        name, _, value = (part.strip().upper() for part in line.partition(":"))
        known = _PROPERTY.match(line)
        if name == "BEGIN":
            inside.append(value)
            events += value in _EVENTS
        elif name == "END":
            del inside[-1:]
        elif inside and inside[-1] not in (*_EVENTS, "VCALENDAR"):
            continue
        elif re.match(_WHEN, name) or not (inside or known):
            kept.append(line)
    if events > 1:
        raise ValueError(
            f"it has {events} events; keep one, and write a date that was moved as an EXDATE "
            "and an RDATE"
        )
    return kept


def _add(recurrence: Recurrence, line: str) -> None:
    if _BARE_RULE.match(line) or (":" not in line and "=" in line and not _PROPERTY.match(line)):
        line = f"RRULE:{line}"
    match = _LINE.fullmatch(line)
    name = match[1].strip().upper() if match else ""
    if name == "EXRULE":
        raise ValueError("RFC 5545 has dropped EXRULE; use EXDATE, or pass skip=")
    if match is None or not re.fullmatch(_WHEN, name):
        raise ValueError(f"{show(line)} is no DTSTART, RRULE, RDATE or EXDATE line; remove it")
    value = "".join(match[3].upper().split())
    if name == "RRULE":
        recurrence.rules.append(read_rule(value))
        recurrence.lines.append(f"RRULE:{value.strip(';')}")
        return
    zone = _read_parameters(name, match[2])
    # Of a period, the beginning.
    times = [read_time(name, item.partition("/")[0]) for item in value.split(",")]
    times = [
        each.replace(tzinfo=zone) if isinstance(each, datetime) and not each.tzinfo else each
        for each in times
    ]
    recurrence.lines.append(f"{name}{'' if zone is None else f';TZID={zone}'}:{value}")
    if name != "DTSTART":
        (recurrence.added if name == "RDATE" else recurrence.removed).extend(times)
    elif recurrence.start is None and len(times) == 1:
        recurrence.start = times[0]
    else:
        raise ValueError("DTSTART is given twice; keep one")


def _read_parameters(name: str, text: str) -> tzinfo | None:
    zone = None
    for parameter in filter(None, text.split(";")):
        key, _, value = (part.strip().strip('"') for part in parameter.partition("="))
        if key.upper() == "TZID":
            zone = _find_zone(value)
        elif key.upper() != "VALUE" and not key.upper().startswith("X-"):
            raise ValueError(f"{name} has no parameter {show(key)}; it takes TZID and VALUE")
    return zone


def _find_zone(name: str) -> tzinfo:
    if " " in name:
        name = _from_windows(name)
    elif name in (name.lower(), name.upper()) and name.upper() != "UTC":
        name = _spellings().get(name.lower(), name)
    return to_zone(name)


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

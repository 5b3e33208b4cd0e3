"""Text as it is exported or pasted, as lines that are sorted by event and by zone.

icalendar splits each line. Its reader of whole files is no use here: it respells rules, whose
stored text must stay as it is, and it shares each file's zones with the whole process, by name.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from aiodefer._checks import show
from aiodefer._policy.pasting import unpaste

from .rule import PARTS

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
_ANY_PROPERTY = re.compile(r"\s*+([A-Z][A-Z0-9-]*+[:;]|FREQ=)", re.IGNORECASE)
_NO_PROSE = re.compile(rf"\s*+({_WHEN}|END|{'|'.join(PARTS)})\s*+[:;=]", re.IGNORECASE)
_EVENTS = ("VEVENT", "VTODO", "VJOURNAL")


class Property(NamedTuple):
    name: str
    parameters: dict[str, str]
    value: str


@dataclass
class Export:
    """The lines of a text. Those outside any component count as the series' own."""

    when: list[str] = field(default_factory=list)  # The series' lines that say when.
    changes: list[dict[str, str]] = field(default_factory=list)  # Lines by name, for each event.
    zones: dict[str, list[str]] = field(default_factory=dict)  # By TZID, in lower case.
    zone_name: str | None = None  # The calendar's X-WR-TIMEZONE.


def looks_like_rule(text: str) -> bool:
    return re.search(rf"FREQ\s?=|({_WHEN})[:;]|BEGIN:V", text, re.IGNORECASE) is not None


def split_line(line: str) -> Property:
    from icalendar.parser import Contentline

    if _BARE_RULE.match(line) or (":" not in line and "=" in line and not _PROPERTY.match(line)):
        return Property("RRULE", {}, line)
    # icalendar refuses stray spaces, and a semicolon that no parameter follows.
    head, colon, rest = " ".join(line.split()).partition(":")
    tidy = re.sub(" ?= ?", "=", re.sub(" ?;[ ;]*", ";", head)).strip("; ") + colon + rest
    try:
        name, parameters, value = Contentline(tidy).parts()  # type: ignore[no-untyped-call]
    except ValueError:
        raise ValueError(
            f"{show(line)} is no DTSTART, RRULE, RDATE or EXDATE line; correct it, or remove it"
        ) from None
    texts = {key: ",".join(v) if isinstance(v, list) else v for key, v in parameters.items()}
    return Property(name.upper(), texts, value.strip())


def read_export(text: str) -> Export:
    export = Export()
    inside: list[str] = []
    events: list[dict[str, str]] = []
    when: list[tuple[dict[str, str] | None, str]] = []  # Each line, after its event.
    zone: list[str] = []
    for line in _unfold(text):
        name = re.split("[:;]", line, maxsplit=1)[0].strip().upper()
        value = line.partition(":")[2].strip()
        if inside[-1:] == ["VTIMEZONE"] and name == "TZID":
            export.zones[split_line(line).value.strip('"').lower()] = zone
        elif "VTIMEZONE" in inside and value.upper() != "VTIMEZONE":
            zone.append(line)
        if name == "BEGIN":
            inside.append(value.upper())
            if inside[-1] == "VTIMEZONE":
                zone = []
            elif inside[-1] in _EVENTS:
                events.append({})
        elif name == "END":
            del inside[-1:]
        elif name == "X-WR-TIMEZONE":
            export.zone_name = split_line(line).value
        elif not inside or inside[-1] in (*_EVENTS, "VCALENDAR"):
            event = events[-1] if inside and inside[-1] in _EVENTS else None
            if event is not None:
                event[name] = line
            if re.match(_WHEN, name) or not (inside or _PROPERTY.match(line)):
                when.append((event, line))
    if len(events) > 1:
        export.changes = [event for event in events if "RECURRENCE-ID" in event]
        uids = {event.get("UID", "").partition(":")[2].strip() for event in events}
        if len(uids) > 1 or len(events) - len(export.changes) != 1:
            raise ValueError(
                f"it has {len(events)} events, which are not one series and its changes; keep one "
                "event, and those that have its UID and a RECURRENCE-ID"
            )
    export.when = [
        line for event, line in when if not (export.changes and "RECURRENCE-ID" in (event or ()))
    ]
    return export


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

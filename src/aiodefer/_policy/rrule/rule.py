"""The parts of one rule, as in `FREQ=WEEKLY;BYDAY=MO`, and what is wrong with a bad one."""

import difflib
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from aiodefer._checks import show

WEEKDAYS = ("MO", "TU", "WE", "TH", "FR", "SA", "SU")
FREQUENCIES = ("YEARLY", "MONTHLY", "WEEKLY", "DAILY", "HOURLY", "MINUTELY", "SECONDLY")

# The least and the greatest number of each list. One that goes below zero has no zero.
_LISTS = {
    "BYSECOND": (0, 59),
    "BYMINUTE": (0, 59),
    "BYHOUR": (0, 23),
    "BYMONTHDAY": (-31, 31),
    "BYYEARDAY": (-366, 366),
    "BYWEEKNO": (-53, 53),
    "BYMONTH": (1, 12),
    "BYSETPOS": (-366, 366),
}
PARTS = ("FREQ", "INTERVAL", "COUNT", "UNTIL", "WKST", "BYDAY", *_LISTS)


@dataclass(frozen=True)
class Rule:
    freq: str
    interval: int = 1
    count: int | None = None
    until: date | None = None  # Or a datetime, which is naive unless it is in UTC.
    wkst: int = 0
    byday: tuple[tuple[int, int], ...] = ()  # A weekday, and which of them, or 0 for each.
    bysecond: tuple[int, ...] = ()
    byminute: tuple[int, ...] = ()
    byhour: tuple[int, ...] = ()
    bymonthday: tuple[int, ...] = ()
    byyearday: tuple[int, ...] = ()
    byweekno: tuple[int, ...] = ()
    bymonth: tuple[int, ...] = ()
    bysetpos: tuple[int, ...] = ()


def read_rule(text: str) -> Rule:
    """`text` is in capitals, and has no spaces."""
    parts: dict[str, Any] = {}
    for part in filter(None, text.split(";")):
        name, _, value = part.partition("=")
        if name not in PARTS:
            near = difflib.get_close_matches(name[:20], PARTS, 1)
            remedy = f"did you mean {near[0]}?" if near else f"the parts are {', '.join(PARTS)}"
            raise ValueError(f"{show(name)} is not a part of a rule; {remedy}")
        if name.lower() in parts:
            raise ValueError(f"{name} is given twice; keep one, with commas between its values")
        parts[name.lower()] = _read_part(name, value)
    if "freq" not in parts:
        raise ValueError("it has no FREQ; write, for example, FREQ=WEEKLY;BYDAY=MO")
    rule = Rule(**parts)
    _check_together(rule)
    return rule


def read_time(name: str, text: str) -> date:
    """A date, or a datetime that is naive unless it is in UTC."""
    match = re.fullmatch(r"([0-9]{8})(T[0-9]{6}Z?)?", text.replace("-", "").replace(":", ""))
    with suppress(ValueError):
        if match and (moment := datetime.fromisoformat(match[0])).year > 1:
            return moment if match[2] else moment.date()
    raise ValueError(
        f"{name} cannot be {show(text)}; write a date that exists, as in 20300131, "
        "20300131T090000 or, in UTC, 20300131T090000Z"
    )


def _read_part(name: str, value: str) -> object:
    if name == "FREQ":
        return FREQUENCIES[_choose(name, value, FREQUENCIES)]
    if name == "WKST":
        return _choose(name, value, WEEKDAYS)
    if name == "UNTIL":
        return read_time(name, value)
    if name == "BYDAY":
        return tuple(sorted({_read_weekday(item) for item in value.split(",")}))
    if name in _LISTS:
        return tuple(sorted({_read_number(name, item, *_LISTS[name]) for item in value.split(",")}))
    return _read_number(name, value, 1, 2**31 - 1)


def _choose(name: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise ValueError(f"{name} cannot be {show(value)}; choose one of {', '.join(choices)}")
    return choices.index(value)


def _read_number(name: str, text: str, low: int, high: int) -> int:
    if re.fullmatch(r"[+-]?[0-9]{1,10}", text):
        number = int(text)
        if low <= number <= high and (number or low == 0):
            return number
    from_end = f", or -1 to {low} to count from the end" if low < 0 else ""
    raise ValueError(f"{name} cannot hold {show(text)}; use {min(abs(low), 1)} to {high}{from_end}")


def _read_weekday(text: str) -> tuple[int, int]:
    if text[-2:] not in WEEKDAYS or not re.fullmatch(r"([+-]?[0-9]+)?", text[:-2]):
        raise ValueError(
            f"BYDAY cannot hold {show(text)}; use {', '.join(WEEKDAYS)}, or 2FR for the second "
            "Friday and -1FR for the last"
        )
    return WEEKDAYS.index(text[-2:]), _read_number("BYDAY", text[:-2], -53, 53) if text[:-2] else 0


def _check_together(rule: Rule) -> None:
    if rule.count is not None and rule.until is not None:
        raise ValueError("COUNT cannot go with UNTIL; keep one, and pass times= or until= as well")
    if rule.byweekno and rule.freq != "YEARLY":
        raise ValueError(f"BYWEEKNO cannot go with FREQ={rule.freq}; it needs FREQ=YEARLY")
    for weekday, nth in rule.byday:
        day = f"BYDAY={nth}{WEEKDAYS[weekday]}"
        if nth and rule.freq not in ("MONTHLY", "YEARLY"):
            raise ValueError(
                f"{day} counts within a month or a year, so it cannot go with FREQ={rule.freq}; "
                "use FREQ=MONTHLY, or else INTERVAL to leave weeks out"
            )
        if abs(nth) > 5 and (rule.freq == "MONTHLY" or rule.bymonth):
            raise ValueError(f"{day} never comes, since a month has five at most; use 1 to 5")

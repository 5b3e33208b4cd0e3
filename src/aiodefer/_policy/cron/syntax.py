"""Reading a cron expression, and saying what is wrong with a bad one.

cronsim has no macros, `?` or wrapping ranges, and its errors omit the value. So every field is
read here, and cronsim gets the date fields in their plainest spelling.
"""

import re
from dataclasses import dataclass

from aiodefer._checks import show
from aiodefer._errors import CronError

from .pattern import Pattern

_MAX_LENGTH = 1000

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}

# Web pages and word processors add invisible marks, and turn hyphens into dashes.
_PASTED = str.maketrans(
    "\u2010\u2011\u2012\u2013\u2014\u2212", "------", "\u200b\u200e\u200f\u2060\ufeff"
)


@dataclass(frozen=True)
class _Field:
    name: str
    low: int
    high: int
    cycle: int
    advice: str
    names: tuple[str, ...] = ()

    def refusal(self, text: str, problem: str) -> CronError:
        return CronError(f"the {self.name} field cannot hold {show(text)}: {problem}")

    def values(self, text: str) -> tuple[int, ...]:
        """What a list of numbers, names, ranges and steps stands for, in order."""
        return tuple(sorted({value for term in self.terms(text) for value in self._expand(term)}))

    def terms(self, text: str) -> list[str]:
        terms = text.split(",")
        if "" in terms:
            raise self.refusal(text, "a list has an empty item; remove the comma or space")
        return terms

    def value(self, word: str, term: str) -> int:
        if _is_number(word) and self.low <= int(word) <= self.high:
            return int(word)
        for value, name in enumerate(self.names, self.low):
            if word.upper() in (name, name[:3]):
                return value
        raise self.refusal(term, f"use * or {self.advice}")

    def _expand(self, term: str) -> list[int]:
        span, slash, step = term.partition("/")
        if slash and not (_is_number(step) and int(step) > 0):
            raise self.refusal(term, "a step is a whole number of at least 1, as in */5")
        if span == "*":
            first, last = self.low, self.high
        elif "-" in span:
            first, last = (self.value(word, term) for word in span.split("-", 1))
        else:
            first = self.value(span, term)
            last = self.high if slash else first
        if last < first:
            last += self.cycle
        steps = range(first, last + 1, int(step) if slash else 1)
        return [self.low + (value - self.low) % self.cycle for value in steps]


_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_WEEKDAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"

_SECOND = _Field("second", 0, 59, 60, "0-59")
_MINUTE = _Field("minute", 0, 59, 60, "0-59")
_HOUR = _Field("hour", 0, 23, 24, "0-23")
_DAY = _Field("day-of-month", 1, 31, 31, "1-31, L (the last day) or LW (the last weekday)")
_MONTH = _Field("month", 1, 12, 12, "1-12 or JAN-DEC", tuple(_MONTHS.split()))
_WEEKDAY = _Field(
    "day-of-week",
    0,
    7,
    7,
    "0-7 or SUN-SAT, FRI#2 (the second Friday) or FRIL (the last)",
    tuple(_WEEKDAYS.split()),
)


def tidy(expression: object) -> str:
    """`expression` without the debris of pasting, and with one space between its fields."""
    if not isinstance(expression, str):
        raise CronError(
            f"a cron expression must be a str, not {show(expression)}; "
            "write, for example, '30 2 * * *'"
        )
    if len(expression) > _MAX_LENGTH:
        raise CronError(
            f"a cron expression may have {_MAX_LENGTH:,} characters, but {show(expression)} has "
            f"{len(expression):,}; shorten its lists with ranges and steps"
        )
    return " ".join(expression.translate(_PASTED).split())


def parse(expression: str) -> Pattern:
    """The pattern that a tidy `expression` stands for."""
    words = expression.split()
    try:
        if expression.startswith("@"):
            words = _expand_macro(words)
        _check_shape(words)
        return _read_fields(words)
    except CronError as error:
        raise CronError(f"bad cron expression {show(expression)}: {error}") from None


def _expand_macro(words: list[str]) -> list[str]:
    macro = words[0].lower()
    if macro == "@reboot":
        raise CronError("@reboot names no time; to run once at the start, use schedule(0, ...)")
    if macro == "@every":
        raise CronError("@every names a period, not a time; use Every(seconds)")
    if macro not in _MACROS:
        raise CronError(f"{show(words[0])} is not a macro; choose one of {', '.join(_MACROS)}")
    if len(words) > 1:
        raise _command_refusal(words, 1)
    return _MACROS[macro].split()


def _check_shape(words: list[str]) -> None:
    """Refuse the wrong number of fields, and what other programs put before or after them."""
    if words and words[0].upper().startswith(("TZ=", "CRON_TZ=")):
        zone = words[0].partition("=")[2]
        raise CronError(f"a time zone is not a field; remove it and pass tz={show(zone)}")
    if _ends_with_year(words):
        raise CronError(
            f"the year field {show(words[-1])} is not supported; remove it, "
            "and pass until= if the series should end"
        )
    if len(words) > 5 and _is_schedule(words[:5]) and not _starts_like_weekday(words[5]):
        raise _command_refusal(words, 5)
    if len(words) > 6 and _is_schedule(words[:6]) and not _starts_like_weekday(words[6]):
        raise _command_refusal(words, 6)
    if len(words) not in (5, 6):
        raise CronError(
            f"it needs 5 fields, but has {len(words)}; write minute, hour, day-of-month, month "
            "and day-of-week, as in '30 2 * * *', with an optional seconds field in front"
        )


def _ends_with_year(words: list[str]) -> bool:
    if len(words) == 7 and _starts_like_weekday(words[5]):  # Quartz
        return re.fullmatch(r"(\*|[0-9]{4})[0-9,/-]*", words[6]) is not None
    if len(words) == 6:  # AWS, which has no seconds
        return re.fullmatch(r"[0-9]{4}[0-9,/-]*", words[5]) is not None or words[4:] == ["?", "*"]
    return False


def _starts_like_weekday(word: str) -> bool:
    names = "|".join(f"{name}|{name[:3]}" for name in _WEEKDAY.names)
    return re.match(rf"[0-9*?,-]|L$|({names})L?\b", word, re.IGNORECASE) is not None


def _is_schedule(words: list[str]) -> bool:
    try:
        _read_fields(words)
    except CronError:
        return False
    return True


def _command_refusal(words: list[str], fields: int) -> CronError:
    # A sixth and last word may just as well be a misspelt weekday.
    doubt = " is no day-of-week (0-7 or SUN-SAT), and" if fields == 5 and len(words) == 6 else ""
    return CronError(
        f"{show(' '.join(words[fields:]))}{doubt} looks like a crontab command; keep only "
        f"{show(' '.join(words[:fields]))}, and pass the work to schedule() as a callback"
    )


def _read_fields(words: list[str]) -> Pattern:
    second, minute, hour, day, month, weekday = words if len(words) == 6 else ["0", *words]
    return Pattern(
        seconds=_SECOND.values(second),
        minutes=_MINUTE.values(minute),
        hours=_HOUR.values(hour),
        dates=f"{_respell(_DAY, day)} {_respell(_MONTH, month)} {_respell(_WEEKDAY, weekday)}",
        fixed_time=not (minute.startswith("*") or hour.startswith("*")),
    )


def _respell(field: _Field, text: str) -> str:
    """A date field as cronsim reads it."""
    if text == "?" and field is not _MONTH:
        return "*"
    return ",".join(_respell_term(field, term) for term in field.terms(text))


def _respell_term(field: _Field, term: str) -> str:
    if field is _DAY and term.upper() in ("L", "LW"):
        return term.upper()
    if field is _WEEKDAY and "#" in term:
        weekday, _, nth = term.partition("#")
        if nth not in ("1", "2", "3", "4", "5"):
            raise field.refusal(term, "# takes 1-5, as in FRI#2; the last Friday is FRIL")
        return f"{field.value(weekday, term)}#{nth}"
    if field is _WEEKDAY and term.endswith(("L", "l")):
        return f"{field.value(term[:-1], term)}L"
    values = field.values(term)
    # A leading star must stay: it decides whether both day fields have to match, or either.
    return term if term.startswith("*") else ",".join(map(str, values))


def _is_number(word: str) -> bool:
    return word.isascii() and word.isdigit()

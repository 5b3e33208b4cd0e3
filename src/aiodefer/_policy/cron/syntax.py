"""Reading a cron expression.

cronsim has no macros, `?` or wrapping ranges, and its errors omit the value. So every field is
read here, and cronsim gets the date fields in their plainest spelling.
"""

import re
from datetime import UTC, tzinfo

from aiodefer._checks import show
from aiodefer._errors import CronError
from aiodefer._policy.pasting import unpaste

from .dates import MonthDay, QuartzDates, UnixDates, WeekDay
from .dialects import UNIX, Dialect, DialectName, Fields
from .fields import HOUR, MINUTE, MONTH, MONTH_DAY, SECOND, WEEKDAY, YEAR, Field
from .pattern import Pattern
from .zone import show_zone, to_zone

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
    return " ".join(unpaste(expression).split())


def unwrap(
    text: str, zone: tzinfo, dialect: DialectName | None
) -> tuple[str, tzinfo, DialectName | None]:
    """The fields of a tidy `text`, and its zone and dialect, which it may name itself."""
    if match := re.fullmatch(r"(?:CRON_)?TZ ?= ?(\S+) ?(.*)", text, re.IGNORECASE):
        named = to_zone(unpaste(match[1]))
        if zone is not UTC and show_zone(zone) != show_zone(named):
            raise CronError(
                f"bad cron expression {show(text)}: it names the zone {show_zone(named)}, but tz "
                f"is {show_zone(zone)}; remove one of them"
            )
        text, zone = unpaste(match[2]), named
    if match := re.fullmatch(r"cron ?\((.*)\)", text, re.IGNORECASE):
        if dialect not in (None, "aws"):
            raise CronError(
                f"bad cron expression {show(text)}: cron(...) is how AWS writes one, but dialect "
                f"is {dialect!r}; remove one of them"
            )
        return match[1].strip(), zone, "aws"
    words = text.split()
    has_year = len(words) == 7 and re.fullmatch(r"(\*|[0-9]{4})[0-9,/-]*", words[6])
    if dialect is None and has_year and starts_like_weekday(words[5]):
        return text, zone, "quartz"
    return text, zone, dialect


def fields_of(expression: str, dialect: Dialect) -> Fields:
    words = expression.split()
    if expression.startswith("@"):
        words = _expand_macro(words)
        if not dialect.has_macros:
            raise CronError(f"{dialect.title} has no macros; leave dialect out")
        return UNIX.name_fields(words)
    return dialect.name_fields(words)


def parse(expression: str, dialect: Dialect) -> Pattern:
    """The pattern that an unwrapped `expression` stands for."""
    fields = fields_of(expression, dialect)
    return Pattern(
        seconds=SECOND.values(fields.second),
        minutes=MINUTE.values(fields.minute),
        hours=HOUR.values(fields.hour),
        dates=_unix_dates(fields) if dialect is UNIX else _quartz_dates(fields, dialect),
        fixed_time=not (fields.minute.startswith("*") or fields.hour.startswith("*")),
    )


def read_weekdays(text: str, dialect: Dialect) -> frozenset[WeekDay]:
    field, days = dialect.weekday, set()
    for term in field.terms("*" if text == "?" else text):
        word, sign, nth = term.partition("#")
        if sign and nth not in ("1", "2", "3", "4", "5"):
            raise field.refusal(term, "# takes 1-5, as in FRI#2; the last Friday is FRIL")
        if sign:
            values, place = [field.value(word, term)], int(nth)
        elif term.upper() == "L" and field.low == 1:
            values, place = [field.high], 0
        elif term.endswith(("L", "l")):
            values, place = [field.value(term[:-1], term)], -1
        else:
            values, place = list(field.values(term)), 0
        days |= {WeekDay((value - field.low) % 7, place) for value in values}
    return frozenset(days)


def read_month_days(text: str) -> frozenset[MonthDay]:
    days = set()
    for term in MONTH_DAY.terms("*" if text == "?" else text):
        if match := re.fullmatch(r"L(?:-([0-9]+))?(W?)", term, re.IGNORECASE):
            if (offset := int(match[1] or 0)) > 30:
                raise MONTH_DAY.refusal(term, "L-n goes back 30 days at most")
            days.add(MonthDay(-offset, bool(match[2])))
        elif term.endswith(("W", "w")):
            days.add(MonthDay(MONTH_DAY.value(term[:-1], term), is_nearest_weekday=True))
        else:
            days |= {MonthDay(value) for value in MONTH_DAY.values(term)}
    return frozenset(days)


def starts_like_weekday(word: str) -> bool:
    names = "|".join(f"{name}|{name[:3]}" for name in WEEKDAY.names)
    return re.match(rf"[0-9*?,-]|L$|({names})L?\b", word, re.IGNORECASE) is not None


def describe_command(words: list[str], fields: int) -> str:
    # A sixth and last word may just as well be a misspelt weekday.
    doubt = " is no day-of-week (0-7 or SUN-SAT), and" if fields == 5 and len(words) == 6 else ""
    return (
        f"{show(' '.join(words[fields:]))}{doubt} looks like a crontab command; keep only "
        f"{show(' '.join(words[:fields]))}, and pass the work to schedule() as a callback"
    )


def _expand_macro(words: list[str]) -> list[str]:
    macro = words[0].lower()
    if macro == "@reboot":
        raise CronError("@reboot names no time; to run once at the start, use schedule(0, ...)")
    if macro == "@every":
        raise CronError("@every names a period, not a time; use Every(seconds), or parse_trigger()")
    if macro not in _MACROS:
        raise CronError(f"{show(words[0])} is not a macro; choose one of {', '.join(_MACROS)}")
    if len(words) > 1:
        raise CronError(describe_command(words, 1))
    return _MACROS[macro].split()


def _quartz_dates(fields: Fields, dialect: Dialect) -> QuartzDates:
    dates = QuartzDates(
        days=read_month_days(fields.day),
        months=MONTH.values(fields.month),
        weekdays=read_weekdays(fields.weekday, dialect),
        years=None if fields.year == "*" else YEAR.values(fields.year),
    )
    if dialect.needs_question_mark and (fields.day == "?") == (fields.weekday == "?"):
        raise CronError(
            f"{dialect.title} needs ? in exactly one of day-of-month and day-of-week, but they "
            f"are {show(fields.day)} and {show(fields.weekday)}; put it in the one to ignore"
        )
    return dates


def _unix_dates(fields: Fields) -> UnixDates:
    day, month = _respell(MONTH_DAY, fields.day), _respell(MONTH, fields.month)
    return UnixDates(f"{day} {month} {_respell(WEEKDAY, fields.weekday)}")


def _respell(field: Field, text: str) -> str:
    """A date field as cronsim reads it."""
    if text == "?" and field is not MONTH:
        return "*"
    return ",".join(_respell_term(field, term) for term in field.terms(text))


def _respell_term(field: Field, term: str) -> str:
    if field is MONTH_DAY and term.upper() in ("L", "LW"):
        return term.upper()
    if field is WEEKDAY and ("#" in term or term.endswith(("L", "l"))):
        [(number, nth)] = read_weekdays(term, UNIX)
        return f"{number}#{nth}" if nth > 0 else f"{number}L"
    values = field.values(term)
    # A leading star must stay: it decides whether both day fields have to match, or either.
    return term if term.startswith("*") else ",".join(map(str, values))

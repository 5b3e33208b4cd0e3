"""What the author of an expression may have meant: for a refusal, and for a warning."""

import re

from aiodefer._checks import show
from aiodefer._errors import CronError

from .dates import WeekDay
from .dialects import AWS, QUARTZ, SPRING, UNIX, Dialect, Fields
from .fields import HOUR, MINUTE, MONTH, MONTH_DAY, SECOND, WEEKDAY
from .syntax import describe_command, parse, read_weekdays, starts_like_weekday

_ORDINALS = {-1: "the last ", 0: ""} | {
    nth: f"the {word} " for nth, word in enumerate(("1st", "2nd", "3rd", "4th", "5th"), 1)
}


def explain(error: CronError, expression: str, dialect: Dialect) -> str:
    """Why `expression` is refused, since the first field that fails may not be to blame."""
    words = expression.split()
    if dialect is not UNIX or expression.startswith("@"):
        return str(error)
    if _reads_as(AWS, words):
        return (
            f"it has no seconds and ends with the year field {show(words[-1])}, as AWS writes "
            'them; pass dialect="aws", or write cron(...) around it'
        )
    if len(words) == 6 and re.fullmatch(r"[0-9]{4}[0-9,/-]*", words[5]):
        return (
            f'the year field {show(words[-1])} needs dialect="aws", and ? in a day field; '
            "or remove it, and pass until= if the series should end"
        )
    for count in 5, 6:
        has_more = words[count:] and not starts_like_weekday(words[count])
        if has_more and _reads_as(UNIX, words[:count]):
            return describe_command(words, count)
    for other in QUARTZ, SPRING:
        if _reads_as(other, words):
            return f'{error}; if it was written for {other.title}, pass dialect="{other.name}"'
    if len(words) == 5 and _reads_as(SPRING, ["0", *words]):
        return f'{error}; for nW and L-n, put a seconds field in front and pass dialect="spring"'
    if len(words) == 6 and _reads_as(UNIX, seconds_first := [words[5], *words[:5]]):
        return (
            f"{error}; if the seconds come last, as in croniter, move them to the front: "
            f"{show(' '.join(seconds_first))}"
        )
    return str(error)


def doubt_about(expression: str) -> str | None:
    """For one that is good in the Unix dialect: why its times may not be those that were meant."""
    if expression.startswith("@"):
        return None
    words = expression.split()
    fields = UNIX.name_fields(words)
    doubts = _long_steps(fields)
    for other in QUARTZ, SPRING:
        if fields.weekday not in ("*", "?") and _reads_as(other, words):
            doubts += _differences(fields, other)
    if not doubts:
        return None
    return f'{"; ".join(doubts)}; to keep it as it is without this warning, pass dialect="unix"'


def _long_steps(fields: Fields) -> list[str]:
    doubts = []
    kinds = MINUTE, HOUR, MONTH_DAY, MONTH, WEEKDAY, SECOND
    for field, text in zip(kinds, fields, strict=False):
        for term in text.split(","):
            if int(term.partition("/")[2] or 0) > field.cycle:
                doubts.append(
                    f"the step of {show(term)} is longer than its field, so it means just "
                    f"{field.name} {field.values(term)[0]}; for a fixed period, use Every"
                )
    return doubts


def _differences(fields: Fields, other: Dialect) -> list[str]:
    remedy = f'if it was written for that, pass dialect="{other.name}"'
    here, there = read_weekdays(fields.weekday, UNIX), read_weekdays(fields.weekday, other)
    if here != there:
        return [
            f"day-of-week {show(fields.weekday)} means {_list(here)} here, but {_list(there)} in "
            f"{other.title}; {remedy}"
        ]
    if fields.day.startswith(("*", "?")) or fields.weekday.startswith("*"):
        return []
    return [
        f"a day needs to match only one of day-of-month {show(fields.day)} and day-of-week "
        f"{show(fields.weekday)} here, but both in {other.title}; {remedy}"
    ]


def _list(weekdays: frozenset[WeekDay]) -> str:
    days = sorted(weekdays)
    names = [_ORDINALS[day.nth] + WEEKDAY.names[day.number].title() for day in days]
    is_span = len(days) > 2 and days == [WeekDay(days[0].number + n) for n in range(len(days))]
    return f"{names[0]} to {names[-1]}" if is_span else ", ".join(names)


def _reads_as(dialect: Dialect, words: list[str]) -> bool:
    try:
        parse(" ".join(words), dialect)
    except CronError:
        return False
    return True

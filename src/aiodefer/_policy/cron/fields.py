"""One field of a cron expression: its numbers, names, lists, ranges and steps."""

import re
from dataclasses import dataclass

from aiodefer._checks import show
from aiodefer._errors import CronError


@dataclass(frozen=True)
class Field:
    name: str
    low: int
    high: int
    cycle: int  # After how many values it starts again; 0 if it never does.
    advice: str
    names: tuple[str, ...] = ()
    star_from: int = 0  # How far above `low` a star begins.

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
        if is_number(word) and self.low <= int(word) <= self.high:
            return int(word)
        for value, name in enumerate(self.names, self.low):
            if word.upper() in (name, name[:3]):
                return value
        if re.fullmatch(r"H(\(.*)?", word):
            raise self.refusal(
                term,
                "H is Jenkins' way to spread jobs by a hash of their names; put a number or * "
                "in its place, and pass jitter= to spread the runs",
            )
        raise self.refusal(term, f"use * or {self.advice}")

    def _expand(self, term: str) -> list[int]:
        span, slash, step = term.partition("/")
        if slash and not (is_number(step) and int(step) > 0):
            raise self.refusal(term, "a step is a whole number of at least 1, as in */5")
        if span == "*":
            first, last = self.low + self.star_from, self.high
        elif "-" in span:
            first, last = (self.value(word, term) for word in span.split("-", 1))
        else:
            first = self.value(span, term)
            if self.star_from and first == self.low and not is_number(span):
                first = self.high  # Where a star begins on Monday, SUN is 7.
            last = self.high if slash else first
        if last < first and not self.cycle:
            raise self.refusal(term, "a range runs from the earlier to the later")
        if last < first:
            last += self.cycle
        steps = range(first, last + 1, int(step) if slash else 1)
        return [self.low + (value - self.low) % (self.cycle or last) for value in steps]


_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_WEEKDAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"

SECOND = Field("second", 0, 59, 60, "0-59")
MINUTE = Field("minute", 0, 59, 60, "0-59")
HOUR = Field("hour", 0, 23, 24, "0-23")
MONTH_DAY = Field("day-of-month", 1, 31, 31, "1-31, L (the last day) or LW (the last weekday)")
MONTH = Field("month", 1, 12, 12, "1-12 or JAN-DEC", tuple(_MONTHS.split()))
WEEKDAY = Field(
    "day-of-week",
    0,
    7,
    7,
    "0-7 or SUN-SAT, FRI#2 (the second Friday) or FRIL (the last)",
    tuple(_WEEKDAYS.split()),
)


YEAR = Field("year", 1970, 2199, 0, "1970-2199")


def is_number(word: str) -> bool:
    return word.isascii() and word.isdigit()

"""Which dates match the date fields of an expression. A day is a number, from 0 for 0001-01-01."""

from calendar import SATURDAY, SUNDAY, monthrange
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from cronsim import CronSim, CronSimError

CALENDAR_DAYS = date.max.toordinal()

# The rarest date, 29 February on a given weekday, can take 40. cronsim gives up after as many.
_SEARCH_YEARS = 50


class MonthDay(NamedTuple):
    number: int  # From 1; or from 0, for the last day, downwards.
    is_nearest_weekday: bool = False


class WeekDay(NamedTuple):
    number: int  # From 0 for Sunday.
    nth: int = 0  # In its month: 0 for each, and -1 for the last.


@dataclass(frozen=True)
class UnixDates:
    """Debian's rule, by which a match in either day field may be enough."""

    fields: str  # Day-of-month, month and day-of-week, as cronsim reads them.

    def first_from(self, day: int) -> int | None:
        return day if self.fields == "* * *" else _ask_cronsim(self.fields, day)


@dataclass(frozen=True)
class QuartzDates:
    """The rule of Quartz and its heirs, which cronsim lacks: every field must match."""

    days: frozenset[MonthDay]
    months: tuple[int, ...]
    weekdays: frozenset[WeekDay]
    years: tuple[int, ...] | None

    @lru_cache(maxsize=1024)  # noqa: B019  # Equal dates share their answers.
    def first_from(self, day: int) -> int | None:
        start = date.fromordinal(day + 1)
        for year in self.years or range(start.year, min(start.year + _SEARCH_YEARS, 10_000)):
            for month in self.months:
                if (year, month) >= (start.year, start.month):
                    for number in self.days_in(year, month):
                        if (found := date(year, month, number)) >= start:
                            return found.toordinal() - 1
        return None

    def days_in(self, year: int, month: int) -> list[int]:
        first, length = monthrange(year, month)
        days = set()
        for number, is_nearest_weekday in self.days:
            day = number if number > 0 else length + number
            if not 1 <= day <= length:
                continue
            if is_nearest_weekday and (first + day - 1) % 7 == SATURDAY:
                day += 2 if day == 1 else -1
            elif is_nearest_weekday and (first + day - 1) % 7 == SUNDAY:
                day += -2 if day == length else 1
            places = 0, (day + 6) // 7, -1 if day + 7 > length else 0
            if any(((first + day) % 7, nth) in self.weekdays for nth in places):
                days.add(day)
        return sorted(days)


# A series asks about the same day at each of its slots, and cronsim parses anew for each question.
@lru_cache(maxsize=1024)
def _ask_cronsim(fields: str, day: int) -> int | None:
    try:
        found = next(CronSim(f"* * {fields}", datetime.min + timedelta(days=day)))
    except (CronSimError, StopIteration, OverflowError):
        return None  # No month is that long, the fields never agree, or the calendar has ended.
    return (found - datetime.min).days

"""Which readings of a wall clock match one rule. Readings and days are numbers, as for cron.

Left to itself, dateutil walks from the start of a rule, and to the year 9999 if nothing matches.
So it is asked only which dates of one year pass the rule's BY parts. INTERVAL, BYSETPOS, the
numbers of weeks and the times of day are arithmetic, which can begin at any year, and can count a
day's slots at once.
"""

from bisect import bisect_left, bisect_right
from calendar import isleap
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, tzinfo
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from aiodefer._policy.cron.dates import CALENDAR_DAYS
from aiodefer._policy.cron.pattern import DAY
from aiodefer._policy.cron.timetable import Timetable

from .rule import Rule

# The calendar repeats itself after this many years, so a search ends there.
SEARCH_YEARS = 400

UNITS = {"HOURLY": 3600, "MINUTELY": 60, "SECONDLY": 1}
_YEARS_KEPT = 4


def to_reading(moment: datetime) -> int:
    return (moment.toordinal() - 1) * DAY + moment.hour * 3600 + moment.minute * 60 + moment.second


class _Year(NamedTuple):
    days: list[int]
    times: list[Sequence[int]]  # Of each of those days, in order.


class _Countdown(NamedTuple):
    """How far COUNT has been followed."""

    year: int  # The first that is not yet counted.
    left: int
    last: int | None = None  # The reading that uses it up.


class RulePattern:
    """Any thread may ask. What it remembers is replaced whole, so a race only repeats work."""

    def __init__(self, rule: Rule, start: datetime, zone: tzinfo) -> None:
        self._zone = zone
        self._rule = rule = _with_defaults(rule, start)
        self._start = to_reading(start)
        self._unit = UNITS.get(rule.freq, DAY)
        self._first_period = self._period_of(self._start // DAY)
        self._offsets = self._times_in_unit(start)
        self._countdown = _Countdown(start.year, rule.count or 0)
        self._years: dict[int, _Year] = {}
        self._phases: dict[int, Sequence[int]] = {}
        # As for a cron expression with a wildcard. COUNT could not hold in a repeated hour.
        is_named = rule.byhour and (rule.byminute or rule.freq == "HOURLY")
        self.fixed_time = bool(self._unit * rule.interval > 3600 or is_named or rule.count)

    def first_from(self, wall: int) -> int | None:
        wall = max(wall, self._start)
        today = wall // DAY
        if today >= CALENDAR_DAYS or wall > (self._countdown.last or wall):
            return None
        this_year = _year_of(today)
        for number in range(this_year, min(this_year + SEARCH_YEARS, date.max.year) + 1):
            days, times = self._year(number)
            for index in range(bisect_left(days, today), len(days)):
                midnight = days[index] * DAY
                if wall <= midnight + times[index][-1]:
                    found = midnight + times[index][bisect_left(times[index], wall - midnight)]
                    return found if found <= self._last_through(number) else None
        return None

    def tally(self, after: int, through: int) -> tuple[int, int]:
        day, time = divmod(after, DAY)
        if not (times := self._times_of(day)):
            return 0, after
        passed = bisect_right(times, min(through, self._last_through(_year_of(day))) - day * DAY)
        count = passed - bisect_right(times, time)
        return (count, day * DAY + times[passed - 1]) if count > 0 else (0, after)

    def _times_of(self, day: int) -> Sequence[int]:
        if not 0 <= day < CALENDAR_DAYS:
            return ()
        days, times = self._year(_year_of(day))
        index = bisect_left(days, day)
        return times[index] if days[index : index + 1] == [day] else ()

    def _last_through(self, number: int) -> int:
        """The last reading that COUNT allows, as far as that matters up to the year `number`.

        The years since the start are counted once, by the day.
        """
        countdown = self._countdown
        while countdown.left and countdown.year <= number:
            left, last = countdown.left, None
            merged = self._merged_in(countdown.year)
            for day, times in zip(*self._year(countdown.year), strict=True):
                if day in merged:
                    times = [time for time in times if time not in merged[day]]
                if left <= len(times):
                    left, last = 0, day * DAY + times[left - 1]
                    break
                left -= len(times)
            self._countdown = countdown = _Countdown(countdown.year + 1, left, last)
        return CALENDAR_DAYS * DAY if countdown.last is None else countdown.last

    def _merged_in(self, number: int) -> dict[int, set[int]]:
        """By day, the times that COUNT passes over: all that a clock change skips share a slot."""
        merged: dict[int, set[int]] = {}
        year = _first_day_of(number) * DAY, _first_day_of(number + 1) * DAY
        for begins, ends in Timetable(self, self._zone).gaps(*year):
            days = range(begins // DAY, ends // DAY + 1)
            readings = (day * DAY + time for day in days for time in self._times_of(day))
            for reading in [each for each in readings if begins <= each <= ends][1:]:
                merged.setdefault(reading // DAY, set()).add(reading % DAY)
        return merged

    def _year(self, number: int) -> _Year:
        if (year := self._years.get(number)) is None:
            first_day, time = divmod(self._start, DAY)
            begins, ends = max(first_day, _first_day_of(number)), _first_day_of(number + 1)
            year = _Year([], [])
            for day, times in self._matches_around(number):
                if day == first_day:
                    times = times[bisect_left(times, time) :]
                if times and begins <= day < ends:
                    year.days.append(day)
                    year.times.append(times)
            kept = list(self._years.items())[1 - _YEARS_KEPT :]
            self._years = dict([*kept, (number, year)])
        return year

    def _matches_around(self, number: int) -> list[tuple[int, Sequence[int]]]:
        rule, days = self._rule, _dates_in(self._rule, number)
        if self._unit < DAY:
            return [(day, self._times_on(day)) for day in days]
        if rule.freq == "WEEKLY" and rule.bysetpos:
            # A week may span two years. The first is whole too, where dateutil would cut it short.
            days = _dates_in(rule, number - 1)[-6:] + days + _dates_in(rule, number + 1)[:6]
        elif rule.byweekno and rule.bysetpos:
            # A year of weeks reaches into the calendar years on both sides.
            days = [day for year in range(number - 2, number + 3) for day in _dates_in(rule, year)]
        if rule.interval > 1:
            first, interval = self._first_period, rule.interval
            days = [day for day in days if (self._period_of(day) - first) % interval == 0]
        if not rule.bysetpos:
            return [(day, self._offsets) for day in days]
        matches: list[tuple[int, Sequence[int]]] = []
        each_day, chosen = len(self._offsets), {}
        for _, group in groupby(days, self._period_of):
            period = list(group)
            if len(period) not in chosen:
                places = _choose(rule.bysetpos, len(period) * each_day)
                chosen[len(period)] = [
                    (index, [self._offsets[place % each_day] for place in on_day])
                    for index, on_day in groupby(places, lambda place: place // each_day)
                ]
            matches += [(period[index], times) for index, times in chosen[len(period)]]
        return matches

    def _period_of(self, day: int) -> int:
        if self._rule.freq == "YEARLY":
            return _week_of(day, self._rule.wkst)[0] if self._rule.byweekno else _year_of(day)
        if self._rule.freq == "MONTHLY":
            when = date.fromordinal(day + 1)
            return when.year * 12 + when.month
        return (day - self._rule.wkst) // 7 if self._rule.freq == "WEEKLY" else day

    def _times_in_unit(self, start: datetime) -> Sequence[int]:
        """The seconds from the beginning of a day, hour or minute that matches to its slots."""
        rule, unit = self._rule, self._unit
        hours = (rule.byhour or [start.hour]) if unit > 3600 else [0]
        minutes = (rule.byminute or [start.minute]) if unit > 60 else [0]
        seconds = (rule.bysecond or [start.second]) if unit > 1 else [0]
        times = [h * 3600 + m * 60 + s for h in hours for m in minutes for s in seconds]
        if rule.bysetpos and unit < DAY:
            return [times[place] for place in _choose(rule.bysetpos, len(times))]
        return times

    def _times_on(self, day: int) -> Sequence[int]:
        """For a frequency below a day, whose INTERVAL may give each day another phase."""
        rule, unit = self._rule, self._unit
        step = unit * rule.interval
        phase = (self._start - self._start % unit - day * DAY) % step
        if phase >= DAY:
            return ()
        if (times := self._phases.get(phase)) is None:
            times = range(phase, DAY, step)
            for wanted, size in (rule.byhour, 3600), (rule.byminute, 60), (rule.bysecond, 1):
                if wanted and size >= unit:
                    allowed = set(wanted)
                    times = [time for time in times if time // size % 60 in allowed]
            if self._offsets != [0]:
                times = [time + offset for time in times for offset in self._offsets]
            self._phases[phase] = times
        return times


def _with_defaults(rule: Rule, start: datetime) -> Rule:
    """A rule that names no days takes them from its start."""
    if rule.byweekno or rule.byyearday or rule.bymonthday or rule.byday:
        return rule
    if rule.freq == "YEARLY":
        return replace(rule, bymonth=rule.bymonth or (start.month,), bymonthday=(start.day,))
    if rule.freq == "MONTHLY":
        return replace(rule, bymonthday=(start.day,))
    return replace(rule, byday=((start.weekday(), 0),)) if rule.freq == "WEEKLY" else rule


def _choose(positions: tuple[int, ...], size: int) -> list[int]:
    return sorted({(each - (each > 0)) % size for each in positions if abs(each) <= size})


def _year_of(day: int) -> int:
    return date.fromordinal(day + 1).year


def _first_day_of(year: int) -> int:
    return CALENDAR_DAYS if year > date.max.year else date(year, 1, 1).toordinal() - 1


def _week_of(day: int, wkst: int) -> tuple[int, int, int]:
    """The year that has most of the week of `day`, and the week's number from each end of it."""
    middle = day - (day - wkst) % 7 + 3
    year = _year_of(min(max(middle, 0), CALENDAR_DAYS - 1))
    return year, (middle - _first_day_of(year)) // 7 + 1, (middle - _first_day_of(year + 1)) // 7


def _calendar_of(year: int) -> tuple[int, bool]:
    """Equal for years with the same dates on the same weekdays."""
    return _first_day_of(year) % 7, isleap(year)


_MODEL_YEARS = {_calendar_of(year): year for year in range(2001, 2029)}


def _dates_in(rule: Rule, year: int) -> list[int]:
    if not date.min.year <= year <= date.max.year:
        return []
    first = _first_day_of(year)
    days = [first + offset for offset in _ask_dateutil(rule, _MODEL_YEARS[_calendar_of(year)])]
    if weeks := set(rule.byweekno):  # dateutil misnumbers some weeks that span two years.
        return [day for day in days if not weeks.isdisjoint(_week_of(day, rule.wkst)[1:])]
    return days


@lru_cache(maxsize=1024)
def _ask_dateutil(rule: Rule, year: int) -> tuple[int, ...]:
    """The dates of `year` that pass the rule's BY parts but BYWEEKNO, in days since its first."""
    from dateutil import rrule

    first, found = datetime(year, 1, 1), set()
    weekdays = rule.byday or tuple((weekday, 0) for weekday in range(7))
    # Asked for MO and 1FR at once, it would give the days that are both.
    for _, some in groupby(sorted(weekdays, key=lambda day: not day[1]), lambda day: not day[1]):
        dates = rrule.rrule(
            rrule.YEARLY,
            dtstart=first,
            interval=date.max.year,  # There is no second year.
            bymonth=rule.bymonth or (range(1, 13) if rule.freq == "MONTHLY" else None),
            bymonthday=rule.bymonthday or None,
            byyearday=rule.byyearday or None,
            byweekday=[rrule.weekday(weekday, nth or None) for weekday, nth in some],
        )
        found |= {(each - first).days for each in dates}
    return tuple(sorted(found))

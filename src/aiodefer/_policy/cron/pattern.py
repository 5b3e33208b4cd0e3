"""Which readings of a wall clock match an expression. Time zones play no part here.

A reading is a whole number of seconds since 0001-01-01 00:00, so that arithmetic on it cannot
overflow at either end of the calendar.
"""

from bisect import bisect_left
from dataclasses import dataclass

from .dates import CALENDAR_DAYS, QuartzDates, UnixDates

DAY = 86_400


@dataclass(frozen=True)
class Pattern:
    """The same times of day, on each of a set of dates."""

    hours: tuple[int, ...]
    minutes: tuple[int, ...]
    seconds: tuple[int, ...]
    dates: UnixDates | QuartzDates
    fixed_time: bool  # Neither the hour nor the minute is a wildcard.

    def first_from(self, wall: int) -> int | None:
        """The first match at or after `wall`, or None if no date is left for one."""
        today, time = divmod(wall, DAY)
        index = self._times_before(time)
        if index == len(self.hours) * len(self.minutes) * len(self.seconds):
            today, index = today + 1, 0
        day = self._first_day_from(today)
        if day is None:
            return None
        return day * DAY + self._time_at(index if day == today else 0)

    def tally(self, after: int, through: int) -> tuple[int, int]:
        """How many matches follow `after` on its day, up to `through`, and the last of them.

        With none, the last is `after`.
        """
        day, time = divmod(after, DAY)
        passed = self._times_before(through - day * DAY + 1)
        count = passed - self._times_before(time + 1)
        if count == 0 or self._first_day_from(day) != day:
            return 0, after
        return count, day * DAY + self._time_at(passed - 1)

    def _first_day_from(self, day: int) -> int | None:
        return self.dates.first_from(max(day, 0)) if day < CALENDAR_DAYS else None

    # A day's matches, in order, are numbers of three digits: hour, minute and second. So they can
    # be counted and indexed without a list, which could have 86,400 entries.

    def _times_before(self, time: int) -> int:
        hour, minute, second = time // 3600, time // 60 % 60, time % 60
        count = bisect_left(self.hours, hour) * len(self.minutes) * len(self.seconds)
        if hour in self.hours:
            count += bisect_left(self.minutes, minute) * len(self.seconds)
            if minute in self.minutes:
                count += bisect_left(self.seconds, second)
        return count

    def _time_at(self, index: int) -> int:
        index, second = divmod(index, len(self.seconds))
        hour, minute = divmod(index, len(self.minutes))
        return self.hours[hour] * 3600 + self.minutes[minute] * 60 + self.seconds[second]

"""The slots of a whole recurrence in a zone: those of its rules, with dates added and removed."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from datetime import date, datetime, time, tzinfo

from aiodefer._policy.cron.pattern import DAY
from aiodefer._policy.cron.timetable import END_OF_CALENDAR, Timetable

from .pattern import SEARCH_YEARS, UNITS, RulePattern, to_reading
from .recurrence import Recurrence

_SEARCH = SEARCH_YEARS * 366 * DAY


@dataclass
class _OneReading:
    reading: int
    fixed_time = True

    def first_from(self, wall: int) -> int | None:
        return self.reading if wall <= self.reading else None

    def tally(self, after: int, through: int) -> tuple[int, int]:
        return 0, after


class Instants:
    """Answers as a `Timetable` does. `start` is the naive time at which the rules begin."""

    def __init__(self, recurrence: Recurrence, start: datetime, zone: tzinfo) -> None:
        self._zone = zone
        self._rules: list[tuple[Timetable, int]] = []  # Each with the instant after its UNTIL.
        for rule in recurrence.rules:
            if type(recurrence.start) is date and rule.freq not in UNITS:
                # RFC 5545 ignores these parts in a series of whole days.
                rule = replace(rule, byhour=(), byminute=(), bysecond=())
            pattern, earliest = RulePattern(rule, start, zone), max(0, to_reading(start) - DAY)
            timetable, horizon = Timetable(pattern, zone), min(earliest + _SEARCH, END_OF_CALENDAR)
            # The pattern first, since a timetable would repeat its fruitless search.
            if pattern.first_from(0) is None or timetable.first_slot(earliest, horizon) is None:
                raise ValueError(
                    f"no time in the {SEARCH_YEARS} years from {start.isoformat()} matches it; "
                    "choose dates that exist, and BY parts that its INTERVAL can reach"
                )
            end = END_OF_CALENDAR if rule.until is None else self._span_of(rule.until)[1]
            self._rules.append((timetable, min(end, END_OF_CALENDAR)))
        # `start` cannot tell which pass through a repeated hour a DTSTART in UTC means.
        first = recurrence.start or start
        self._begins = self._instant_of(first, time.min)
        added = recurrence.added if recurrence.rules else [first, *recurrence.added]
        self._removed: list[tuple[int, int]] = []  # In order, and none touches the next.
        for begins, ends in sorted(map(self._span_of, recurrence.removed)):
            if self._removed and begins <= self._removed[-1][1]:
                begins, earlier_end = self._removed.pop()
                ends = max(ends, earlier_end)
            self._removed.append((begins, ends))
        instants = {self._instant_of(each, start.time()) for each in added}
        moved = {self._instant_of(each, start.time()) for each in recurrence.moved}
        self._added = sorted({each for each in instants if self._gap_end(each) is None} | moved)

    @property
    def can_tally(self) -> bool:
        """Two rules may share slots, which could only be found one by one."""
        return len(self._rules) <= 1

    def first_slot(self, start: int) -> int | None:
        slots = [self._first_of_rule(*rule, max(start, self._begins)) for rule in self._rules]
        index = bisect_left(self._added, start)
        slots += self._added[index : index + 1]
        return min((slot for slot in slots if slot is not None), default=None)

    def tally(self, start: int, end: int) -> tuple[int, int | None]:
        latest = self._added[bisect_left(self._added, start) : bisect_left(self._added, end)]
        count = len(latest)
        # The rule is counted between the gaps, and between the dates that are counted already.
        gaps = sorted([*self._removed, *((each, each + 1) for each in latest), (end, end)])
        start = max(start, self._begins)
        for timetable, rule_end in self._rules:
            for begins, ends in gaps:
                more, last = timetable.tally(start, min(begins, end, rule_end))
                count, start = count + more, max(start, ends)
                latest += [] if last is None else [last]
        return count, max(latest, default=None)

    def _first_of_rule(self, timetable: Timetable, end: int, start: int) -> int | None:
        while (slot := timetable.first_slot(start, min(end, start + _SEARCH))) is not None:
            if (gap_end := self._gap_end(slot)) is None:
                break
            start = gap_end
        return slot

    def _gap_end(self, instant: int) -> int | None:
        """Where the EXDATE that covers `instant` ends, if one does."""
        index = bisect_left(self._removed, (instant + 1,))
        return (
            self._removed[index - 1][1] if index and instant < self._removed[index - 1][1] else None
        )

    def _span_of(self, when: date) -> tuple[int, int]:
        """A date stands for all of its day, and a time for its second."""
        begins = self._instant_of(when, time.min)
        if isinstance(when, datetime):
            return begins, begins + 1
        return begins, _first_reached(when.toordinal() * DAY, self._zone)

    def _instant_of(self, when: date, time_of_day: time) -> int:
        if not isinstance(when, datetime):
            when = datetime.combine(when, time_of_day)
        return _first_reached(to_reading(when), when.tzinfo or self._zone)


def _first_reached(reading: int, zone: tzinfo) -> int:
    """The instant of a fixed time, by the rule that gives a slot its instant."""
    timetable = Timetable(_OneReading(reading), zone)
    found = timetable.first_slot(max(0, reading - DAY), END_OF_CALENDAR)
    return END_OF_CALENDAR if found is None else found

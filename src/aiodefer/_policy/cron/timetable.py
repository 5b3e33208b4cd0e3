"""When a zone's clocks show a pattern, through their changes.

The rule is Debian's. A wildcard hour or minute follows real time: there is a slot whenever the
clock shows a match. A fixed time has its slot when the clock first reaches or passes it: right
after a gap, and on the first pass through a repeated hour.

Instants, like readings of the wall clock, are whole seconds since 0001-01-01 00:00, but in UTC.
A zone is only ever asked for its offset at an instant. That has one answer, whereas libraries
disagree on what a skipped or repeated reading means. As in all of the IANA database, changes are
taken to be more than a day apart, and to move the clock by a day at most.
"""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Protocol

from .dates import CALENDAR_DAYS
from .pattern import DAY

END_OF_CALENDAR = CALENDAR_DAYS * DAY

_ORIGIN = datetime.min.replace(tzinfo=UTC)


def to_instant(moment: datetime) -> int:
    """The aware `moment`, rounded down to its second."""
    elapsed = moment - _ORIGIN
    return elapsed.days * DAY + elapsed.seconds


def from_instant(instant: int) -> datetime:
    return _ORIGIN + timedelta(0, instant)


def to_local(instant: int | None, zone: tzinfo) -> datetime | None:
    """None for None, and for a date that is off the calendar in `zone`."""
    try:
        return None if instant is None else from_instant(instant).astimezone(zone)
    except OverflowError:
        return None


class Readings(Protocol):
    """A set of readings of the wall clock. `Pattern` says what each member means."""

    @property
    def fixed_time(self) -> bool: ...

    def first_from(self, wall: int) -> int | None: ...

    def tally(self, after: int, through: int) -> tuple[int, int]: ...


class Timetable:
    """The slots of a pattern in a zone. A span of instants includes its start but not its end."""

    def __init__(self, pattern: Readings, zone: tzinfo) -> None:
        self._pattern = pattern
        self._zone = zone
        constant = zone.utcoffset(None)
        self._constant_offset = None if constant is None else int(constant.total_seconds())

    def first_slot(self, start: int, end: int) -> int | None:
        while start < end:
            offset = self._offset_at(start)
            wall = self._pattern.first_from(
                self._first_unreached(start) if self._pattern.fixed_time else start + offset
            )
            # The slot, unless the offset changes first. One that fell in a gap is due at once.
            slot = end if wall is None else max(start, wall - offset)
            horizon = min(slot, start + DAY)
            if self._offset_at(horizon) != offset:
                start = self._change_between(start, horizon)
            elif horizon < slot:
                # A change that is far from both ends can neither repeat a match nor skip one.
                start = max(horizon, slot - 2 * DAY)
            else:
                return slot if slot < end else None
        return None

    def tally(self, start: int, end: int) -> tuple[int, int | None]:
        """How many slots the span holds, and the last of them. The cost is per day, not slot."""
        count, latest = 0, None
        while (slot := self.first_slot(start, end)) is not None:
            offset = self._offset_at(slot)
            midnight = slot + DAY - (slot + offset) % DAY
            start = min(midnight, end)
            if self._offset_at(start) != offset:
                start = self._change_between(slot, start)
            more, wall = self._pattern.tally(slot + offset, start - 1 + offset)
            count, latest = count + 1 + more, wall - offset
        return count, latest

    def gaps(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """For each jump forward in or near the span: the readings that it goes from and to."""
        week = 7 * DAY  # No zone has put its clocks forward and back again within one.
        for before in range(start - DAY, end + DAY, week):
            old, new = self._offset_at(before), self._offset_at(before + week)
            if old < new:
                change = self._change_between(before, before + week)
                yield change + old, change + new

    def _first_unreached(self, instant: int) -> int:
        """The reading after the highest that the clock showed before `instant`."""
        offset = self._offset_at(instant - 1)
        put_back = self._offset_at(instant - DAY) - offset
        if put_back > 0 and self._offset_at(instant - put_back) != offset:
            return self._change_between(instant - put_back, instant - 1) + offset + put_back
        return instant + offset

    def _change_between(self, before: int, after: int) -> int:
        """The first instant with the new offset, given one instant on each side of a change."""
        old = self._offset_at(before)
        instants = range(before, after)
        return before + bisect_left(instants, True, key=lambda at: self._offset_at(at) != old)

    def _offset_at(self, instant: int) -> int:
        if self._constant_offset is not None:
            return self._constant_offset
        if not DAY <= instant <= END_OF_CALENDAR - DAY:
            # The local date may be off the calendar.
            instant = DAY if instant < DAY else END_OF_CALENDAR - DAY
        offset = from_instant(instant).astimezone(self._zone).utcoffset()
        assert offset is not None
        return offset.days * DAY + offset.seconds

"""Triggers whose slots are instants on the wall clock: the base of all but `Every`."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import ClassVar, TypeAlias, Unpack

from aiodefer._callbacks import discard, name_of
from aiodefer._checks import show, to_utc

from .recurring import Recurring, SeriesOptions, check_function, set_fields, show_code
from .timescales import END_OF_TIME, Timescale, to_datetime, to_micros

NextAfter: TypeAlias = Callable[[datetime], datetime | None]


class NoSlotLeftError(ValueError):
    """How `Cron.next_after` says what the other triggers say with None."""


@dataclass(frozen=True, init=False, repr=False)
class WallTrigger(Recurring):
    def next_after(self, moment: datetime, /) -> datetime | None:
        """The first slot strictly later than the aware `moment`, or None if there is none.

        It obeys `start` and `skip`, but not `jitter`, `times` or `until`. The slot is in the
        trigger's zone. Python compares datetimes of one zone by their wall time, so convert the
        results to UTC before you compare or subtract them across a clock change.
        """
        moment = to_utc(moment, "the argument of next_after")
        return self._search(self._match_after, moment, END_OF_TIME)

    @abstractmethod
    def _match_after(self, moment: datetime) -> datetime | None:
        """`next_after`, before `start` and `skip` have their say."""

    @property
    def _has_own_next_after(self) -> bool:
        kind = next(kind for kind in type(self).__mro__ if "next_after" in vars(kind))
        return not kind.__module__.startswith("aiodefer.")

    @property
    def _code(self) -> str | None:
        return type(self).__qualname__ if self._has_own_next_after else super()._code

    def _slot_after(
        self, scale: Timescale, origin: float, moment: float, end: float
    ) -> float | None:
        find = self._ask_subclass if self._has_own_next_after else self._match_after
        slot = self._search(find, to_datetime(int(moment)), end)
        return None if slot is None else to_micros(slot)

    def _search(self, find: NextAfter, moment: datetime, end: float) -> datetime | None:
        if self.start is not None and to_micros(moment) < to_micros(self.start):
            moment = self.start.astimezone(UTC) - timedelta.resolution
        slot = find(moment)
        if self.skip is None:
            return slot
        for _ in self._patience():
            if slot is None or to_micros(slot) > end or not self._removes(slot):
                break
            slot = find(slot.astimezone(UTC))
        return slot

    def _ask_subclass(self, moment: datetime) -> datetime | None:
        try:
            return _check_answer(self.next_after, moment, self.next_after(moment))
        except NoSlotLeftError:
            return None


@dataclass(frozen=True, init=False, repr=False)
class Calendar(WallTrigger):
    """Run at the times that a function gives, on the wall clock.

    Args:
        next_after: Takes an aware datetime, in the zone of `start` or else in UTC, and returns
            the first slot strictly later than that, or None to end the series. It may be asked
            about any time, more than once and from any thread, so it must be quick and keep no
            state. If it raises, or gives no later time, the series fails.
        series: The options of a series, as for `Every`.
    """

    _kind: ClassVar[str] = "calendar"

    function: NextAfter = field(default=None, hash=False)  # type: ignore[assignment]

    def __init__(self, next_after: NextAfter, **series: Unpack[SeriesOptions]) -> None:
        example = "lambda moment: moment + timedelta(hours=1)"
        check_function(next_after, "next_after", "an aware datetime", example)
        set_fields(self, function=next_after)
        self._set_series_options(series)

    def __repr__(self) -> str:
        return self._describe(show_code(self.function))

    def _match_after(self, moment: datetime) -> datetime | None:
        moment = moment.astimezone(self._zone_of_start)
        return _check_answer(self.function, moment, self.function(moment))

    @property
    def _code(self) -> str:
        return name_of(self.function)

    def _to_stored(self) -> dict[str, object]:
        return {"calendar": self._code}


def _check_answer(function: object, moment: datetime, answer: object) -> datetime | None:
    if answer is None:
        return None
    if not isinstance(answer, datetime) or answer.utcoffset() is None:
        discard(answer)
        raise (ValueError if isinstance(answer, datetime) else TypeError)(
            f"{name_of(function)} must return an aware datetime, but gave {show(answer)} for "
            f"{moment.isoformat()}; give the time a zone, or return None to end the series"
        )
    if to_micros(answer) <= to_micros(moment):
        raise ValueError(
            f"{name_of(function)} must return a later time than it is given, but gave "
            f"{answer.isoformat()} for {moment.isoformat()}; return None to end the series"
        )
    return answer

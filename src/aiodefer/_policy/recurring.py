"""The options of a series, and all that a trigger must answer."""

import inspect
import random
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime, tzinfo
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypedDict

from aiodefer._callbacks import discard, name_of
from aiodefer._checks import Duration, check_choice, check_count, show, to_seconds, to_utc

from .model_fields import core_schema, keep_setting_as_text
from .patience import tries
from .timescales import Timescale

Overlap: TypeAlias = Literal["skip", "queue", "allow"]
Missed: TypeAlias = Literal["coalesce", "all"]

_FIRST_OPTIONS = ("jitter", "times", "until", "overlap", "missed")
_INSTANTS = ("first", "until", "start")

# It has no state for forked workers to share, and leaves the program's seeded stream alone.
entropy = random.SystemRandom()


class SeriesOptions(TypedDict, total=False):
    jitter: Duration
    times: int | None
    until: datetime | None
    overlap: Overlap
    missed: Missed
    start: datetime | None
    skip: Callable[[datetime], object] | None


def set_fields(frozen: object, **values: object) -> None:
    """Fill in a frozen dataclass from its own `__init__`."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def check_function(value: object, name: str, argument: str, example: str) -> None:
    if not callable(value) or inspect.iscoroutinefunction(value):
        raise TypeError(
            f"{name} must be a sync function of {argument}, not {show(value)}; "
            f"write, for example, {example}"
        )


def show_code(value: object) -> str:
    """A repr that reads back: a class, or a function that has a name, is written as that name."""
    if isinstance(value, tuple):
        return f"({', '.join(map(show_code, value))}{',' * (len(value) == 1)})"
    if isinstance(value, type) or inspect.isfunction(value) or inspect.isbuiltin(value):
        name = value.__qualname__.rpartition("<locals>.")[2]
        if name != "<lambda>":
            return name
    return repr(value)


def show_changed(value: object, **defaults: object) -> list[str]:
    """For a repr: as keyword arguments, the attributes of `value` that differ from `defaults`."""
    changed = (name for name, default in defaults.items() if getattr(value, name) != default)
    return [f"{name}={show_code(getattr(value, name))}" for name in changed]


@dataclass(frozen=True, init=False, repr=False)
class Recurring:
    """A trigger that makes a series: one job with many runs.

    A kind of trigger says where its slots lie, and how it is stored. `Slots` does the rest. Times
    are numbers on `scale`; `origin` is any slot, and None means that no slot is left.
    """

    _kind: ClassVar[str]  # The name of its first stored field.
    # In memory. A stored series always does.
    _follows_wall_clock: ClassVar[bool] = True

    jitter: float = 0.0
    times: int | None = None
    until: datetime | None = None
    overlap: Overlap = "skip"
    missed: Missed = "coalesce"
    start: datetime | None = None  # In its own zone, which may be the trigger's.
    skip: Callable[[datetime], object] | None = field(default=None, hash=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        keep_setting_as_text(handler)
        return core_schema(cls._from_setting, cls._to_setting)

    @abstractmethod
    def _slot_after(
        self, scale: Timescale, origin: float, moment: float, end: float
    ) -> float | None:
        """The first slot strictly later than `moment`. If that is after `end`, any such time."""

    def _count_slots(
        self, scale: Timescale, origin: float, slot: float, moment: float
    ) -> tuple[int, float]:
        """How many slots follow `slot` up to and at `moment`, and the latest, or else `slot`.

        This way asks for each in turn, which is all that the user's code allows. Where that would
        stall the loop, the latest is found by halving, and the count falls short.
        """
        count, end, patience = 0, moment, tries(0.05)
        asked = slot
        while True:
            # A function that adds to the time it is given may have a slot where halving saw none.
            limit = moment if asked == slot else end
            following = self._slot_after(scale, origin, asked, limit)
            if following is not None and following <= limit:
                count, slot, end = count + 1, following, max(end, following)
            elif asked == slot:
                return count, slot
            else:
                end = asked
            is_patient = next(patience, False) is None
            asked = slot if is_patient else slot + (end - slot) // 2

    @abstractmethod
    def _to_stored(self) -> dict[str, object]:
        """Its own fields, of which the first is named `_kind`."""

    @classmethod
    def _from_stored(cls, value: Any, fields: dict[str, Any]) -> Self:
        """The trigger with this `value` in its first field, and these other `fields`."""
        raise ValueError(f"a {cls.__name__} is code, which no text can stand for")

    def _to_text(self) -> str | None:
        """What a setting would say for it, leaving its options aside."""
        return None

    @classmethod
    def _from_text(cls, text: str) -> Self:
        raise ValueError(f"a {cls.__name__} cannot be read from text; build it in your code")

    @property
    def _code(self) -> str | None:
        """The name of the user's code that decides its slots, if there is any."""
        return None if self.skip is None else name_of(self.skip)

    def _to_fields(self) -> dict[str, object]:
        """All that can be written down. An option that 0.1 lacks is there only if it is used."""
        written = self._to_stored() | {name: getattr(self, name) for name in _FIRST_OPTIONS}
        later = {"start": self.start, "code": self._code}
        written |= {name: value for name, value in later.items() if value is not None}
        return {
            name: value.isoformat() if isinstance(value, datetime) else value
            for name, value in written.items()
        }

    @classmethod
    def _from_fields(cls, written: Mapping[str, Any]) -> Self:
        if "code" in written:
            raise ValueError(
                f"the trigger depends on the code {show(written['code'])}, which only a program "
                "that declares the series has"
            )
        values = {
            name: datetime.fromisoformat(value)
            if name in _INSTANTS and isinstance(value, str)
            else value
            for name, value in written.items()
        }
        return cls._from_stored(values.pop(cls._kind), values)

    @classmethod
    def _from_setting(cls, value: object) -> Self:
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            return cls._from_text(value)
        if isinstance(value, Mapping):
            with suppress(KeyError, TypeError):  # pydantic reports a ValueError only.
                return cls._from_fields(value)
        raise ValueError(f"{show(value)} is no {cls.__name__}; pass one, or its text")

    def _to_setting(self) -> object:
        written, text = self._to_fields(), self._to_text()
        has_options = any(getattr(self, each.name) != each.default for each in fields(Recurring))
        return written if text is None or has_options or self._code else text

    def _first_slot(self, scale: Timescale, now: float) -> float | None:
        """Where a new series begins. That may be in the past."""
        return self._upcoming_slot(scale, now)

    def _upcoming_slot(self, scale: Timescale, now: float) -> float | None:
        """Where a series that has run goes on, if its earlier slots are no guide."""
        return self._slot_after(scale, now, now, scale.end_at(self.until))

    def _earliest_restart(self, scale: Timescale, now: float) -> float:
        """No `_upcoming_slot` is sooner than this. It runs none of the user's code."""
        return now

    @property
    def _zone_of_start(self) -> tzinfo:
        return UTC if self.start is None or self.start.tzinfo is None else self.start.tzinfo

    def _removes(self, slot: datetime) -> bool:
        answer = self.skip is not None and self.skip(slot)
        if type(answer) is not bool and inspect.isawaitable(answer):
            discard(answer)
            raise TypeError(
                f"skip must return True or False, but {name_of(self.skip)} gave {show(answer)}, "
                "which nothing awaits; load what it needs beforehand"
            )
        return bool(answer)

    def _patience(self) -> Iterator[None]:
        """Yields for each slot that `skip` may be asked about in one search, and then gives up."""
        count = 0
        for count, _ in enumerate(tries(0.75), 1):  # noqa: B007
            yield
        raise ValueError(
            f"the search for a slot of {self!r} gave up, because skip removed {count:,} in a row; "
            "it must return True only for slots to remove, and a long gap is better left to the "
            "trigger itself"
        )

    @property
    def _counts_from_run_end(self) -> bool:
        """Whether the next slot is unknown until the last run ends, so that none is missed."""
        return False

    def _skips_slot(self, *, is_busy: bool, is_one_waiting: bool) -> bool:
        """Whether a slot gets no run, if an earlier run is unfinished, or has not even started."""
        return is_one_waiting or (is_busy and self.overlap == "skip")

    def _is_used_up(self, runs: int) -> bool:
        return self.times is not None and runs >= self.times

    def _set_series_options(self, options: SeriesOptions) -> None:
        for name in options:
            if name not in SeriesOptions.__annotations__:
                raise TypeError(
                    f"{type(self).__name__} has no option {name!r}; the options of a series are "
                    f"{', '.join(SeriesOptions.__annotations__)}, and a job's go to schedule()"
                )
        times, until = options.get("times"), options.get("until")
        start, skip = options.get("start"), options.get("skip")
        if start is not None:
            to_utc(start, "start")
        if skip is not None:
            example = "skip=lambda slot: slot.date() in holidays"
            check_function(skip, "skip", "an aware datetime", example)
        set_fields(
            self,
            jitter=to_seconds(options.get("jitter", 0), "jitter"),
            times=None if times is None else check_count(times, "times"),
            until=None if until is None else to_utc(until, "until"),
            overlap=options.get("overlap", "skip"),
            missed=options.get("missed", "coalesce"),
            start=start,
            skip=skip,
        )
        check_choice(self.overlap, "overlap", ("skip", "queue", "allow"))
        check_choice(self.missed, "missed", ("coalesce", "all"))

    def _draw_jitter(self) -> float:
        return entropy.uniform(0, self.jitter) if self.jitter else 0.0

    def _describe(self, *arguments: str) -> str:
        """A repr with these arguments first, then the series options that were changed."""
        changed = show_changed(self, **{each.name: each.default for each in fields(Recurring)})
        return f"{type(self).__name__}({', '.join([*arguments, *changed])})"

"""What a scheduler or a queue asks of a timer structure."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import Any, Generic, Protocol, TypeAlias, TypeVar


class Timer:
    """Something that can wait for a deadline, in one place at a time. Wheels hash it."""

    __slots__ = ("_entry", "_shelf")

    _entry: "Entry[Any] | None"
    _shelf: "Shelf"  # Where that entry is.


class TiedTimer(Timer):
    """A timer that may share its deadline and its order with another. The elder goes first."""

    __slots__ = ()

    _serials = count()
    _serial: int

    def __init__(self) -> None:
        self._entry = None
        self._serial = next(self._serials)  # type: ignore[misc]  # The subclass has the slot.

    def __lt__(self, other: object) -> bool:
        return not isinstance(other, TiedTimer) or self._serial < other._serial

    def __gt__(self, other: object) -> bool:
        return isinstance(other, TiedTimer) and self._serial > other._serial


T = TypeVar("T", bound=Timer)


class Shelf(Protocol):
    """The place where an entry is kept: a heap, or one slot of a wheel."""

    def forget(self, entry: "Entry[Any]") -> None:
        """Note that `entry` is dead. Its timer has already let go of it."""


# (deadline, order, timer), and whatever else its shelf needs. A tuple, because tuples compare in C.
# An entry is alive for as long as it is its timer's `_entry`.
Entry: TypeAlias = tuple[float, int, T, *tuple[Any, ...]]


def disarm(timer: Timer) -> None:
    """Take `timer` out of wherever it waits, if anywhere."""
    if (entry := timer._entry) is not None:
        timer._entry = None
        timer._shelf.forget(entry)


class Timeline(ABC, Generic[T]):
    """Timers, handed back by deadline and then by order. For one thread.

    A timeline never reads a clock: it is told the time, in seconds that never go back.
    """

    __slots__ = ()

    @abstractmethod
    def arm(self, timer: T, deadline: float, order: int) -> None:
        """Add `timer`, which waits nowhere. The deadline may have passed."""

    @abstractmethod
    def pop_due(self, now: float) -> Entry[T] | None:
        """Disarm the first timer that is due, and return its entry.

        One call does a bounded amount of work, so None may also mean "not yet sorted out".
        In that case `next_deadline()` is not after `now`.
        """

    @abstractmethod
    def next_deadline(self) -> float:
        """When to call `pop_due` next; infinity if nothing is armed.

        If this is not after the time last told, no armed timer has an earlier deadline.
        """

    @abstractmethod
    def new_sibling(self) -> "Timeline[T]":
        """Another, empty one that rounds deadlines as this one does."""

    def last_tick(self, now: float) -> float:
        """The latest deadline that is due at `now`."""
        return now

    @abstractmethod
    def clear_in_steps(self) -> Iterator[None]:
        """Disarm every timer, yielding after each bounded step. Arm none until it has ended."""

    def clear(self) -> None:
        for _ in self.clear_in_steps():
            pass


class TimerStructure(ABC):
    """What `timers=` accepts: a structure that can serve one owner as its timeline."""

    @abstractmethod
    def _claim(self, now: float) -> Timeline[Any]:
        """Become a timeline that starts at `now`, or refuse because of another owner."""

"""The default timer structure: a binary heap with lazy deletion."""

from collections.abc import Iterator
from heapq import heappop, heappush
from math import inf
from typing import Any

from ._timeline import Entry, T, Timeline, TimerStructure

# Below this many dead entries, a purge would cost more than they do.
_MIN_DEAD_TO_PURGE = 64
# Each this many deaths take a purge one step on, so that it ends long before the next is due.
_DEATHS_PER_STEP = 64
_ENTRIES_PER_STEP = 1024


class HeapTimeline(Timeline[T]):
    """An exact timeline. Dead entries stay until they surface, or outnumber the living.

    Then they are purged in steps, since a rebuild of a million entries would stall the loop for
    half a second. The heap is set aside, and its living entries move to a new one from its far
    end, which leaves it a heap.
    """

    __slots__ = ("_aside", "_dead", "_entries", "size")

    def __init__(self) -> None:
        self._entries: list[Entry[T]] = []
        self._aside: list[Entry[T]] = []
        self._dead = 0
        self.size = 0  # Of the living.

    def arm(self, timer: T, deadline: float, order: int) -> None:
        timer._entry = entry = (deadline, order, timer)
        timer._shelf = self
        self.size += 1
        heappush(self._entries, entry)

    def forget(self, entry: Entry[Any]) -> None:
        self.size -= 1
        self._dead = dead = self._dead + 1
        if not self.size and dead <= _ENTRIES_PER_STEP:
            self._entries, self._aside, self._dead = [], [], 0
        elif self._aside:
            if not dead % _DEATHS_PER_STEP:
                self._purge_some()
        elif dead > self.size and dead >= _MIN_DEAD_TO_PURGE:
            self._entries, self._aside = [], self._entries
            self._purge_some()

    def pop_due(self, now: float) -> Entry[T] | None:
        if (self._dead or self._aside) and not self._surface():
            return None
        entries = self._entries
        if entries and entries[0][0] <= now:
            entry = heappop(entries)
            entry[2]._entry = None
            self.size -= 1
            return entry
        return None

    def next_deadline(self) -> float:
        if (self._dead or self._aside) and not self._surface():
            return -inf
        return self._entries[0][0] if self._entries else inf

    def new_sibling(self) -> Timeline[T]:
        return HeapTimeline()

    def first(self) -> Entry[T] | None:
        """The entry that is next, left in place. As for `pop_due`, None may mean "not yet"."""
        return self._entries[0] if self._surface() and self._entries else None

    def might_be_first(self, timer: T) -> bool:
        return (first := self.first()) is None or first[2] is timer

    def clear_in_steps(self) -> Iterator[None]:
        while entries := self._entries or self._aside:
            for entry in entries[-_ENTRIES_PER_STEP:]:
                if entry[2]._entry is entry:
                    entry[2]._entry = None
                    self.size -= 1
                else:
                    self._dead -= 1
            del entries[-_ENTRIES_PER_STEP:]
            if entries:
                yield

    def _purge_some(self) -> None:
        some, entries = self._aside[-_ENTRIES_PER_STEP:], self._entries
        living = [entry for entry in some if entry[2]._entry is entry]
        for entry in living:
            heappush(entries, entry)
        self._dead -= len(some) - len(living)
        del self._aside[-_ENTRIES_PER_STEP:]

    def _surface(self) -> bool:
        """Bring the first living entry to the top. False if too many dead ones hide it."""
        entries, aside = self._entries, self._aside
        for _ in range(_ENTRIES_PER_STEP):
            if aside and (not entries or aside[0] < entries[0]):
                heappush(entries, heappop(aside))
            if not entries or entries[0][2]._entry is entries[0]:
                return True
            heappop(entries)
            self._dead -= 1
        return False


class TimerHeap(TimerStructure):
    """A binary heap: exact deadlines, at O(log n) each. The default for `timers=`."""

    def __init__(self) -> None:
        self._claimed = False

    def _claim(self, now: float) -> Timeline[Any]:
        if self._claimed:
            raise ValueError(
                f"{self!r} already serves another scheduler or queue, and can have only one "
                "owner; give each its own"
            )
        self._claimed = True
        return HeapTimeline()

    def __repr__(self) -> str:
        return "TimerHeap()"

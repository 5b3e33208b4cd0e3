"""How a wheel stores entries: in pages, so small that nothing done to one stalls a loop.

One dict per slot would be simpler, but with a million entries it takes tens of milliseconds
just to grow, and far longer to sort.
"""

from collections.abc import Callable
from heapq import heappop, heappush, heapreplace
from math import inf
from typing import Any, Generic, TypeAlias

from ._metrics import Tally
from ._timeline import Entry, T

PAGE_SIZE = 256

PagedEntry: TypeAlias = tuple[float, int, T, "Page[T]"]


class Page(Generic[T]):
    """Up to `PAGE_SIZE` entries, all of them alive."""

    __slots__ = ("_holes", "_tally", "earliest", "entries", "is_sorted", "on_empty", "slot")

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._holes = 0
        self.entries: dict[T, PagedEntry[T]] = {}
        # Sorted means latest first, because only the end of a dict is cheap to pop.
        self.is_sorted = False
        # The rest matters only while the page is in a slot.
        self.slot = 0
        self.earliest: float = inf  # No entry is due before this tick.
        self.on_empty: Callable[[Page[T]], None] | None = None

    def forget(self, entry: Entry[Any]) -> None:
        self._tally.disarmed += 1
        self.remove(entry[2])

    def remove(self, timer: T) -> None:
        entries = self.entries
        del entries[timer]
        self._holes += 1
        if self._holes > 3 * len(entries):
            # A dict keeps its size when it loses items; a copy does not.
            self.entries = dict(entries)
            self._holes = 0
            if not entries and self.on_empty is not None:
                self.on_empty(self)

    def sort(self) -> None:
        if not self.is_sorted and len(self.entries) > 1:
            self.entries = {each[2]: each for each in sorted(self.entries.values(), reverse=True)}
            self._holes = 0
        self.is_sorted = True

    def first(self) -> PagedEntry[T]:
        """The earliest entry of a sorted page."""
        return next(reversed(self.entries.values()))

    def last(self) -> PagedEntry[T]:
        """The latest entry of a sorted page."""
        return next(iter(self.entries.values()))

    def disarm_all(self) -> None:
        for timer in self.entries:
            timer._entry = None
        self.entries.clear()

    def __lt__(self, other: "Page[T]") -> bool:
        # Reached when a timer's dead entry ties with its new one. Either may go first.
        return False


class Lineup(Generic[T]):
    """The entries whose tick has come, in order: a lazy merge of sorted pages."""

    __slots__ = ("_arrivals", "_heads", "_tally")

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        # A heap with one entry for each sorted page: its first, or a dead one that used to be.
        self._heads: list[PagedEntry[T]] = []
        self._arrivals: Page[T] | None = None

    def __bool__(self) -> bool:
        return self._arrivals is not None or bool(self._heads)

    def add(self, timer: T, deadline: float, order: int) -> None:
        if (page := self._arrivals) is None:
            page = self._arrivals = Page(self._tally)
        page.entries[timer] = timer._entry = (deadline, order, timer, page)
        timer._shelf = page
        # Arrivals pay for their own sorting, so that no flood of them can starve `pop`.
        if len(page.entries) >= PAGE_SIZE:
            self._arrivals = None
            self.add_page(page)

    def add_page(self, page: Page[T]) -> None:
        if page.entries:
            page.sort()
            heappush(self._heads, page.first())

    def first(self) -> Entry[T] | None:
        """The earliest entry. None if there is none, or if too many dead ones hide it."""
        if (arrivals := self._arrivals) is not None:
            self._arrivals = None
            self.add_page(arrivals)
        heads = self._heads
        skipped = 0
        while heads and skipped < PAGE_SIZE:
            head = heads[0]
            if head[2]._entry is head:
                return head
            self._replace_head(head[3])
            skipped += 1
        return None

    def pop_first(self) -> None:
        """Disarm the entry that `first` has just returned."""
        page = self._heads[0][3]
        timer, _ = page.entries.popitem()
        timer._entry = None
        self._replace_head(page)

    def pages(self) -> list[Page[T]]:
        pages = [head[3] for head in self._heads]
        return pages if self._arrivals is None else [*pages, self._arrivals]

    def _replace_head(self, page: Page[T]) -> None:
        if page.entries:
            heapreplace(self._heads, page.first())
        else:
            heappop(self._heads)

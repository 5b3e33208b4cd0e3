"""What the two wheels share: slots, and a cursor that jumps from one occupied slot to the next.

An entry whose tick is after the cursor waits in a slot, unsorted. When the cursor reaches a
slot, its pages are swept, a few per call: what is due joins the lineup, and the rest waits on.
The lineup is served only between sweeps, and the cursor moves only when the lineup is empty.
So the first entry of the lineup is the first of the whole wheel.
"""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from math import inf

from ._grid import Grid
from ._heap import HeapTimeline
from ._metrics import Tally
from ._pages import PAGE_SIZE, Lineup, Page
from ._timeline import Entry, T, Timeline

# Work is counted in entries. Handling a page at all costs about as much as a few of them.
_WORK_PER_CALL = PAGE_SIZE
_WORK_PER_PAGE = 8
_PAGES_PER_CLEARING_STEP = 32


class _RoundedHeap(HeapTimeline[T]):
    """Each timer is due on the tick on which it would be in a wheel."""

    __slots__ = ("_grid",)

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self._grid = grid

    def pop_due(self, now: float) -> Entry[T] | None:
        return super().pop_due(now) if self.next_deadline() <= now else None

    def next_deadline(self) -> float:
        deadline = super().next_deadline()
        if deadline in (inf, -inf):
            return deadline
        return max(deadline, self._grid.time_of(self._grid.round_up(deadline)))

    def last_tick(self, now: float) -> float:
        return min(now, self._grid.time_of(self._grid.round_down(now)))


class WheelTimeline(Timeline[T]):
    """A timeline in ticks. A subclass decides which slot holds which tick."""

    __slots__ = ("_filling", "_grid", "_lineup", "_now", "_slots", "_tally", "_unswept", "cursor")

    def __init__(self, grid: Grid, tally: Tally, slots: int) -> None:
        self._grid = grid
        self._tally = tally
        self._now = grid.time_of(0)
        self.cursor = 0
        self._reset(slots)

    def arm(self, timer: T, deadline: float, order: int) -> None:
        self._tally.armed += 1
        self._place(timer, deadline, order)

    def pop_due(self, now: float) -> Entry[T] | None:
        if now > self._now:
            self._now = now
        lineup = self._lineup
        if self._unswept or (entry := lineup.first()) is None:
            self._turn()
            if self._unswept or (entry := lineup.first()) is None:
                return None
        # Ticks forgive float noise. This comparison does not, so nothing is ever early.
        if entry[0] > now:
            return None
        lineup.pop_first()
        self._tally.fired += 1
        return entry

    def next_deadline(self) -> float:
        entry = self._lineup.first()
        if entry is None and self._lineup:
            return -inf
        first = inf if entry is None else entry[0]
        if self._unswept:
            return min(first, self._time_before(self.cursor))
        if entry is not None or (tick := self._next_tick()) is None:
            return first
        if tick <= self._grid.round_down(self._now):
            return self._time_before(tick)
        return self._grid.time_of(tick)

    def last_tick(self, now: float) -> float:
        return min(now, self._grid.time_of(self._grid.round_down(now)))

    def new_sibling(self) -> Timeline[T]:
        return _RoundedHeap(self._grid)

    def clear_in_steps(self) -> Iterator[None]:
        pages = [*self._lineup.pages(), *chain.from_iterable(filter(None, self._slots))]
        for number, page in enumerate(pages, 1):
            page.disarm_all()
            if not number % _PAGES_PER_CLEARING_STEP:
                yield
        self._tally.drained += self._tally.pending()
        self._reset(len(self._slots))

    def _reset(self, slots: int) -> None:
        # For each slot: its pages, as an ordered set, and the one that takes new entries.
        self._slots: list[dict[Page[T], None] | None] = [None] * slots
        self._filling: list[Page[T] | None] = [None] * slots
        self._unswept: list[Page[T]] = []
        self._lineup: Lineup[T] = Lineup(self._tally)

    def _place(self, timer: T, deadline: float, order: int) -> None:
        tick = self._grid.round_up(deadline)
        if tick <= self.cursor:
            self._lineup.add(timer, deadline, order)
            return
        slot = self._slot_of(tick)
        page = self._filling[slot]
        if page is None or len(page.entries) >= PAGE_SIZE:
            page = self._filling[slot] = Page(self._tally)
            self._attach(page, slot)
        page.entries[timer] = timer._entry = (deadline, order, timer, page)
        timer._shelf = page
        page.is_sorted = False
        if tick < page.earliest:
            page.earliest = tick
            self._mark(slot, tick)

    def _turn(self) -> None:
        """Move on until something is due, or the cursor has caught up, or it is time to pause."""
        work = 0
        while True:
            while self._unswept:
                if work >= _WORK_PER_CALL:
                    return
                page = self._unswept.pop()
                work += _WORK_PER_PAGE
                if page.entries:
                    work += self._sweep(page)
            if self._lineup:
                return
            reached = self._grid.round_down(self._now)
            tick = self._next_tick()
            if tick is None or tick > reached:
                self._move_cursor(reached)
                return
            slot = self._slot_of(tick)
            self._move_cursor(tick)
            self._unswept.extend(self._slots[slot] or ())
            self._unmark(slot)

    def _time_before(self, tick: int) -> float:
        """A time that has passed, and that no deadline of `tick` or a later one precedes."""
        return min(self._grid.time_of(tick - 1), self._now)

    def _move_cursor(self, tick: int) -> None:
        self._tally.ticks += tick - self.cursor
        self.cursor = tick

    def _attach(self, page: Page[T], slot: int) -> None:
        if (pages := self._slots[slot]) is None:
            pages = self._slots[slot] = {}
        pages[page] = None
        page.slot = slot
        page.on_empty = self._detach

    def _detach(self, page: Page[T]) -> None:
        slot = page.slot
        pages = self._slots[slot]
        assert pages is not None
        del pages[page]
        page.on_empty = None
        if self._filling[slot] is page:
            self._filling[slot] = None
        if not pages:
            self._slots[slot] = None
            self._unmark(slot)

    @abstractmethod
    def _slot_of(self, tick: int) -> int:
        """Where to keep an entry for `tick`, which is after the cursor."""

    @abstractmethod
    def _mark(self, slot: int, tick: int) -> None:
        """Note that `slot` holds an entry for `tick`."""

    @abstractmethod
    def _unmark(self, slot: int) -> None:
        """Undo every mark on `slot`."""

    @abstractmethod
    def _next_tick(self) -> int | None:
        """When the first marked slot must be swept. The tick is one that belongs in that slot."""

    @abstractmethod
    def _sweep(self, page: Page[T]) -> int:
        """Line up what is due in `page`, and mark where the rest waits. Return the work done."""

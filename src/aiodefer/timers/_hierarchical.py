"""The hierarchical wheel: levels of slots, each level 64 times coarser than the one below."""

from ._pages import Page
from ._slots import WheelTimeline
from ._timeline import T

_BITS = 6
SLOTS_PER_LEVEL = 1 << _BITS


class HierarchicalTimeline(WheelTimeline[T]):
    """Written in base 64, a tick waits at the highest digit where it differs from the cursor.

    That digit's place is the level, and its value the slot within the level. With the levels laid
    end to end, a lower slot is then always an earlier one, and one bitmap finds the next.
    """

    __slots__ = ("_occupied",)

    def _reset(self, slots: int) -> None:
        super()._reset(slots)
        self._occupied = 0

    def _slot_of(self, tick: int) -> int:
        level = ((tick ^ self.cursor).bit_length() - 1) // _BITS
        slot = level * SLOTS_PER_LEVEL + (tick >> level * _BITS) % SLOTS_PER_LEVEL
        while slot >= len(self._slots):
            self._slots += [None] * SLOTS_PER_LEVEL
            self._filling += [None] * SLOTS_PER_LEVEL
        return slot

    def _mark(self, slot: int, tick: int) -> None:
        self._occupied |= 1 << slot

    def _unmark(self, slot: int) -> None:
        self._occupied &= ~(1 << slot)

    def _next_tick(self) -> int | None:
        if not self._occupied:
            return None
        lowest_bit = self._occupied & -self._occupied
        level, digit = divmod(lowest_bit.bit_length() - 1, SLOTS_PER_LEVEL)
        higher_digits = self.cursor >> (level + 1) * _BITS
        return (higher_digits * SLOTS_PER_LEVEL + digit) << level * _BITS

    def _sweep(self, page: Page[T]) -> int:
        work = len(page.entries)
        self._detach(page)
        if page.slot < SLOTS_PER_LEVEL:
            self._lineup.add_page(page)
        else:
            self._tally.cascades += work
            self._cascade(page)
        return work

    def _cascade(self, page: Page[T]) -> None:
        deadlines = [entry[0] for entry in page.entries.values()]
        first = self._grid.round_up(min(deadlines))
        last = self._grid.round_up(max(deadlines))
        if first > self.cursor and (slot := self._slot_of(first)) == self._slot_of(last):
            # Timers that were armed together are often due together, and can move as one.
            self._attach(page, slot)
            self._mark(slot, first)
            return
        for deadline, order, timer, _ in page.entries.values():
            self._place(timer, deadline, order)
        # Entries refer to their page, so left there they would wait for the garbage collector.
        page.entries.clear()

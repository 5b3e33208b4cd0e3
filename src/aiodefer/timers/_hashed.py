"""The hashed wheel: one ring of slots, each shared by the ticks of every round."""

from math import inf

from ._pages import Page
from ._slots import WheelTimeline
from ._timeline import T


class HashedTimeline(WheelTimeline[T]):
    """Tick `t` waits in slot `t % slots`, where `slots` is a power of two.

    A bitmap of occupied slots would cost a wake in every round. Instead a tournament tree finds
    the earliest tick of any round: leaf `slots + s` holds that of slot `s`, and node `n` the
    lesser of nodes `2n` and `2n + 1`. Its depth does not depend on the number of timers.
    """

    __slots__ = ("_earliest", "_size")

    def _reset(self, slots: int) -> None:
        super()._reset(slots)
        self._size = slots
        self._earliest: list[float] = [inf] * (2 * slots)

    def _slot_of(self, tick: int) -> int:
        return tick % self._size

    def _mark(self, slot: int, tick: float) -> None:
        tree = self._earliest
        node = self._size + slot
        while node and tick < tree[node]:
            tree[node] = tick
            node //= 2

    def _unmark(self, slot: int) -> None:
        tree = self._earliest
        node = self._size + slot
        if (removed := tree[node]) == inf:
            return
        # Replay the matches that the removed tick had won.
        winner = inf
        while node and tree[node] == removed:
            tree[node] = winner
            if (rival := tree[node ^ 1]) < winner:
                winner = rival
            node //= 2

    def _next_tick(self) -> int | None:
        tick = self._earliest[1]
        return None if tick == inf else int(tick)

    def _sweep(self, page: Page[T]) -> int:
        if page.earliest > self.cursor:
            self._mark(page.slot, page.earliest)
            return 0
        work = len(page.entries)
        round_up = self._grid.round_up
        # A page stays sorted until it is added to, so later rounds are not scanned again.
        page.sort()
        if round_up(page.last()[0]) <= self.cursor:
            self._detach(page)
            self._lineup.add_page(page)
            return work
        while True:
            deadline, order, timer, _ = page.first()
            if (tick := round_up(deadline)) > self.cursor:
                page.earliest = tick
                self._mark(page.slot, tick)
                return work
            page.remove(timer)
            self._lineup.add(timer, deadline, order)

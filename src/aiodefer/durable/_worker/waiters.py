"""The tasks of this process that wait for the end of a stored job."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock

from aiodefer._clock import Activity, Clock, VirtualClock
from aiodefer._options import Keeper
from aiodefer._runtime import Signal, call_on_loops, new_host
from aiodefer._state.attempt import CURRENT_ATTEMPT
from aiodefer.durable._rules.row import Row


class ResultWaiter:
    """One call of `result`. A virtual clock waits for it, and does not leap past its timeout."""

    def __init__(self, id: int, deadline: float) -> None:
        self.id = id
        self.deadline = deadline
        self.host = new_host()
        self.signal = Signal()
        self.must_look = True
        self.is_asleep = False
        self.has_slept = False  # So its job had not ended when it first looked.
        self.is_unmarked = False  # The store refused its mark, so it tries again after each poll.
        self._attempt = CURRENT_ATTEMPT.get()

    def poke(self) -> None:
        self.must_look = True
        self.signal.set()

    async def sleep(self, seconds: float) -> None:
        """Wait for a poke, for at most this many real seconds."""
        self.is_asleep = self.has_slept = True
        await self.signal.wait_for(seconds)
        self.is_asleep = False
        self.signal = Signal()  # A poke that set only the old one has left its flag.

    def is_own_run(self, row: Row) -> bool:
        """Whether the waiter is inside the very attempt that this row is claimed for."""
        attempt = self._attempt
        if attempt is None or attempt.is_over or (keeper := attempt.options.keeper) is None:
            return False
        return row.is_leased and keeper.subject == row.subject

    def is_idle(self) -> bool:
        return self.is_asleep and not self.must_look

    def next_deadline(self) -> float:
        return self.deadline

    def active_runs(self) -> Collection[Activity]:
        return ()

    def blocked_runs(self) -> Collection[Activity]:
        return () if self._attempt is None else (self._attempt,)


class _WaiterIndex:
    """Waiters by a key, so that finding a few costs the same beside any number. For any thread."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = RLock()  # The collector may close an abandoned waiter while this is held.
        self._waiters: dict[object, set[ResultWaiter]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiters)

    def find(self, key: object) -> Collection[ResultWaiter]:
        return tuple(self._waiters.get(key, ()))

    @contextmanager
    def holding(self, key: object, waiter: ResultWaiter) -> Iterator[None]:
        with self._lock:
            (waiters := self._waiters.setdefault(key, set())).add(waiter)
        try:
            yield
        finally:
            with self._lock:
                waiters.discard(waiter)
                if not waiters:
                    self._waiters.pop(key, None)


# A job's end is told to every scheduler's waiters: a virtual clock would not wait for their polls.
# A waiter for the same id in another store only looks in vain.
_by_id = _WaiterIndex()
_by_keeper = _WaiterIndex()


@contextmanager
def waiting_for(id: int, deadline: float, clock: Clock | None) -> Iterator[ResultWaiter]:
    waiter = ResultWaiter(id, deadline)
    with ExitStack() as stack:
        stack.enter_context(_by_id.holding(id, waiter))
        if (attempt := CURRENT_ATTEMPT.get()) is not None:
            stack.enter_context(_by_keeper.holding(attempt.options.keeper, waiter))
        if isinstance(clock, VirtualClock):
            stack.callback(clock._follow(waiter))
        yield waiter


def notify_waiters(ids: Iterable[int]) -> None:
    """Have the waiters for these jobs look at the store. From any thread."""
    if _by_id and (waiters := [waiter for id in ids for waiter in _by_id.find(id)]):
        for waiter in waiters:
            waiter.must_look = True
        call_on_loops((waiter.host, waiter.poke) for waiter in waiters)


def is_awaiting_result(keeper: Keeper) -> bool:
    """Whether the stored run that `keeper` stands for is waiting in `result`."""
    return any(waiter.has_slept for waiter in _by_keeper.find(keeper))


if hasattr(os, "register_at_fork"):
    # Their loops are the parent's, and so are the pipes that would wake them.
    os.register_at_fork(after_in_child=_by_id.clear)
    os.register_at_fork(after_in_child=_by_keeper.clear)

"""The tasks of this process that wait for the end of a stored job."""

import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from math import inf
from threading import RLock

import anyio
import anyio.lowlevel

from aiodefer._clock import Activity, Clock, VirtualClock
from aiodefer._options import Keeper
from aiodefer._runtime import Signal
from aiodefer._state.attempt import CURRENT_ATTEMPT
from aiodefer.durable._rules.row import Row

# It doubles, up to `poll_interval`.
_FIRST_PAUSE = 0.01
# A poller that is this late is replaced, since its loop may be blocked or closed.
_STALL = 5.0


class ResultWaiter:
    """It follows a virtual clock, which would otherwise leap past its timeout or its job's end."""

    def __init__(self, id: int, deadline: float) -> None:
        self.id = id
        self.deadline = deadline
        self.signal = Signal()
        self.must_look = True
        self.is_asleep = False
        self.is_unmarked = False  # The store refused its mark, so it tries again after each poll.
        self._attempt = CURRENT_ATTEMPT.get()

    def poke(self) -> None:
        self.must_look = True
        self.signal.set()

    async def sleep(self, seconds: float) -> None:
        """For this long at most, in real time."""
        self.is_asleep = True
        await self.signal.wait_for(seconds)
        self.is_asleep = False
        self.signal = Signal()  # A poke that set only the old one has left its flag.

    def is_own_run(self, row: Row) -> bool:
        """Whether it waits inside the very attempt that this row is claimed for."""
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


class ResultWaiters:
    """The waiters of one scheduler. Any thread may use it."""

    def __init__(self) -> None:
        self.own: set[ResultWaiter] = set()

    @contextmanager
    def join(self, id: int, deadline: float, clock: Clock | None) -> Iterator[ResultWaiter]:
        waiter = ResultWaiter(id, deadline)
        with ExitStack() as stack:
            self.own.add(waiter)
            stack.callback(self.own.discard, waiter)
            stack.enter_context(_by_id.holding(id, waiter))
            if (attempt := CURRENT_ATTEMPT.get()) is not None:
                stack.enter_context(_by_keeper.holding(attempt.options.keeper, waiter))
            if isinstance(clock, VirtualClock):
                stack.callback(clock._follow(waiter))
            yield waiter

    def notify(self, ids: Iterable[int]) -> None:
        """These jobs may have ended."""
        for id in ids:
            for waiter in _by_id.find(id):
                waiter.poke()


def is_awaiting_result(keeper: Keeper) -> bool:
    """Whether the stored run that `keeper` stands for is asleep in `result`."""
    return any(waiter.is_idle() for waiter in _by_keeper.find(keeper))


class Polling:
    """One waiter at a time polls for all, while the others sleep. Any thread may use it.

    Each `interval` one poll is for every waiter. The quicker ones between are for newcomers alone.
    Its times are on the real clock, which other processes follow.
    """

    def __init__(
        self,
        interval: float,
        waiters: ResultWaiters,
        poll: Callable[[Collection[ResultWaiter]], Awaitable[None]],
    ) -> None:
        self._waiters = waiters
        self._interval = interval
        self._poll = poll
        self._pause = interval
        self._poll_at = inf
        self._poll_all_at = -inf
        self._newcomers: dict[ResultWaiter, float] = {}  # With when each ceases to be one.
        self._poller: ResultWaiter | None = None
        self._is_in_flight = False
        # By loop. Only a loop's deputy wakes to see whether the poller has stalled or left.
        self._deputies: dict[object, ResultWaiter] = {}
        self._sleepers: dict[object, set[ResultWaiter]] = {}

    def hurry(self, newcomer: ResultWaiter) -> None:
        """Poll soon and often, since most jobs that are awaited end soon."""
        self._newcomers[newcomer] = time.monotonic() + self._interval
        self._pause = min(_FIRST_PAUSE, self._interval)
        if not self._is_in_flight:
            self._poll_at = min(self._poll_at, time.monotonic() + self._pause)
            self._poller = newcomer

    async def wait(self, waiter: ResultWaiter, time_left: Callable[[], float]) -> None:
        """Until its job may have ended, or its time is up."""
        loop = anyio.lowlevel.current_token()
        try:
            while not waiter.must_look and (left := time_left()) > 0:
                # First, or a poller could leave with nobody to wake.
                self._sleepers.setdefault(loop, set()).add(waiter)
                is_deputy = self._deputies.setdefault(loop, waiter) is waiter
                until_poll = self._poll_at - time.monotonic()
                if self._poller is None or until_poll < -_STALL:
                    self._poller = waiter
                if self._poller is not waiter:
                    await waiter.sleep(
                        min(max(until_poll, 0) + _STALL, left) if is_deputy else left
                    )
                elif until_poll > 0:
                    await waiter.sleep(min(until_poll, left))
                else:
                    await self._poll_once(left)
        finally:
            self._leave(waiter, loop)

    def _leave(self, waiter: ResultWaiter, loop: object) -> None:
        """Wake whoever must take over from `waiter`, as its loop's deputy or as the poller."""
        self._newcomers.pop(waiter, None)
        (sleepers := self._sleepers.get(loop, set())).discard(waiter)
        if self._deputies.get(loop) in (waiter, None):
            self._deputies.pop(loop, None)
            if sleepers:
                sleepers.pop().signal.set()
            else:
                self._sleepers.pop(loop, None)
        if self._poller in (waiter, None):
            self._poller = None
            for deputy in self._deputies.copy().values():
                deputy.signal.set()

    async def _poll_once(self, time_left: float) -> None:
        now = time.monotonic()
        self._is_in_flight, self._poll_at = True, now
        try:
            for waiter, new_until in self._newcomers.copy().items():
                if new_until <= now:
                    self._newcomers.pop(waiter, None)
            with anyio.move_on_after(time_left):
                if self._poll_all_at <= now:
                    await self._poll(self._waiters.own.copy())
                    self._poll_all_at = time.monotonic() + self._interval
                elif self._newcomers:
                    await self._poll(self._newcomers.copy())
        finally:
            self._is_in_flight = False
            self._poll_at = min(time.monotonic() + self._pause, max(self._poll_all_at, now))
            self._pause = min(2 * self._pause, self._interval)


if hasattr(os, "register_at_fork"):
    # Their loops are the parent's, and so are the pipes that would wake them.
    os.register_at_fork(after_in_child=_by_id.clear)
    os.register_at_fork(after_in_child=_by_keeper.clear)

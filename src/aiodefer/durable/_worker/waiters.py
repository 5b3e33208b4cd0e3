"""The tasks of this process that wait for the end of a stored job."""

import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from typing import ClassVar

from aiodefer._clock import Activity, Clock, VirtualClock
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


class ResultWaiters:
    """Those of one scheduler. Any thread may use it."""

    # A job's end is told to every scheduler's: a virtual clock would not wait for their polls.
    # A waiter for the same id in another store only looks in vain.
    _in_process: ClassVar[set[ResultWaiter]] = set()

    def __init__(self) -> None:
        self._own: set[ResultWaiter] = set()

    @contextmanager
    def join(self, id: int, deadline: float, clock: Clock | None) -> Iterator[ResultWaiter]:
        waiter = ResultWaiter(id, deadline)
        with ExitStack() as stack:
            for waiters in (self._own, self._in_process):
                waiters.add(waiter)
                stack.callback(waiters.discard, waiter)
            if isinstance(clock, VirtualClock):
                stack.callback(clock._follow(waiter))
            yield waiter

    def ids(self) -> set[int]:
        return {waiter.id for waiter in self._own.copy()}

    def unmarked_ids(self) -> set[int]:
        return {waiter.id for waiter in self._own.copy() if waiter.is_unmarked}

    def notify(self, ids: Iterable[int]) -> None:
        """These jobs may have ended."""
        if self._in_process:
            ended = set(ids)
            for waiter in self._in_process.copy():
                if waiter.id in ended:
                    waiter.poke()


class Polling:
    """One waiter at a time polls for all, while the others sleep. Any thread may use it.

    Its times are on the real clock, which other processes follow.
    """

    def __init__(self, interval: float, poll: Callable[[ResultWaiter], Awaitable[None]]) -> None:
        self._interval = interval
        self._poll = poll
        self._pause = interval
        self._poll_at = inf
        self._poller: ResultWaiter | None = None
        self._is_in_flight = False
        self._others: set[ResultWaiter] = set()

    def hurry(self, newcomer: ResultWaiter) -> None:
        """Poll soon and often, since most jobs that are awaited end soon."""
        self._pause = min(_FIRST_PAUSE, self._interval)
        if not self._is_in_flight:
            self._poll_at = min(self._poll_at, time.monotonic() + self._pause)
            self._poller = newcomer

    async def wait(self, waiter: ResultWaiter, time_left: Callable[[], float]) -> None:
        """Until its job may have ended, or its time is up."""
        try:
            while not waiter.must_look and (left := time_left()) > 0:
                self._others.add(waiter)  # First, or a poller could leave with nobody to wake.
                until_poll = self._poll_at - time.monotonic()
                if self._poller is None or until_poll < -_STALL:
                    self._poller = waiter
                if self._poller is not waiter:
                    await waiter.sleep(min(max(until_poll, 0) + _STALL, left))
                elif until_poll > 0:
                    await waiter.sleep(min(until_poll, left))
                else:
                    await self._poll_once(waiter)
        finally:
            self._others.discard(waiter)
            if self._poller in (waiter, None):
                self._poller = None
                with suppress(KeyError):
                    self._others.pop().signal.set()

    async def _poll_once(self, waiter: ResultWaiter) -> None:
        self._is_in_flight, self._poll_at = True, time.monotonic()
        try:
            await self._poll(waiter)
        finally:
            self._is_in_flight, self._poll_at = False, time.monotonic() + self._pause
            self._pause = min(2 * self._pause, self._interval)


if hasattr(os, "register_at_fork"):
    # Their loops are the parent's, and so are the pipes that would wake them.
    os.register_at_fork(after_in_child=ResultWaiters._in_process.clear)

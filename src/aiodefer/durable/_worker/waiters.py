"""The tasks of this process that wait for the end of a stored job."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import ClassVar

from aiodefer._clock import Activity, Clock, VirtualClock
from aiodefer._runtime import Signal
from aiodefer._state.attempt import CURRENT_ATTEMPT


class ResultWaiter:
    """It follows a virtual clock, which would otherwise leap past its timeout or its job's end."""

    def __init__(self, id: int, deadline: float) -> None:
        self.id = id
        self.deadline = deadline
        self.signal = Signal()
        self.must_look = True
        self.is_asleep = False
        self._attempt = CURRENT_ATTEMPT.get()

    def poke(self) -> None:
        self.must_look = True
        self.signal.set()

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

    def notify(self, ids: Iterable[int]) -> None:
        """These jobs may have ended."""
        if self._in_process:
            ended = set(ids)
            for waiter in self._in_process.copy():
                if waiter.id in ended:
                    waiter.poke()


if hasattr(os, "register_at_fork"):
    # Their loops are the parent's, and so are the pipes that would wake them.
    os.register_at_fork(after_in_child=ResultWaiters._in_process.clear)

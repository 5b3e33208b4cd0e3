"""The tasks of this process that wait for the end of a stored job."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from aiodefer._clock import Activity, Clock, VirtualClock
from aiodefer._runtime import Signal


class ResultWaiter:
    """It follows a virtual clock, which would otherwise leap past its timeout or its job's end."""

    def __init__(self, id: int, deadline: float) -> None:
        self.id = id
        self.deadline = deadline
        self.signal = Signal()
        self.must_look = True
        self.is_asleep = False

    def poke(self) -> None:
        self.must_look = True
        self.signal.set()

    def is_idle(self) -> bool:
        return self.is_asleep and not self.must_look

    def next_deadline(self) -> float:
        return self.deadline

    def active_runs(self) -> Collection[Activity]:
        return ()


class ResultWaiters:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._waiters: set[ResultWaiter] = set()

    @contextmanager
    def join(self, id: int, deadline: float, clock: Clock | None) -> Iterator[ResultWaiter]:
        with ExitStack() as stack:
            self._waiters.add(waiter := ResultWaiter(id, deadline))
            stack.callback(self._waiters.discard, waiter)
            if isinstance(clock, VirtualClock):
                stack.callback(clock._follow(waiter))
            yield waiter

    def __bool__(self) -> bool:
        return bool(self._waiters)

    def ids(self) -> set[int]:
        return {waiter.id for waiter in self._waiters.copy()}

    def notify(self, ids: Collection[int]) -> None:
        """These jobs may have ended."""
        for waiter in self._waiters.copy():
            if waiter.id in ids:
                waiter.poke()

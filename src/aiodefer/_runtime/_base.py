"""The little that aiodefer needs from an event loop."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from math import inf
from threading import get_ident
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio

A = TypeVar("A")
TaskFunction: TypeAlias = Callable[[A], Coroutine[Any, Any, None]]
MainFunction: TypeAlias = Callable[[], Coroutine[Any, Any, None]]
# A loop's way to have it call a function, from any thread. RuntimeError once it has closed.
CallSoon: TypeAlias = Callable[[Callable[[], None]], object]


class Task(Protocol):
    def cancel(self) -> object: ...


class BaseSignal(ABC):
    """A one-shot event that is awaited on the loop that made it, and set from any thread."""

    def __init__(self, event: asyncio.Event | anyio.Event, call_soon: CallSoon) -> None:
        self._event = event
        self._call_soon = call_soon
        self._thread = get_ident()
        self._is_on_its_way = False

    def set(self) -> None:
        """Wake the waiter. Not for signal handlers and finalizers, which need `set_soon`."""
        if get_ident() != self._thread:
            self.set_soon()
            return
        self._is_on_its_way = True
        try:
            self._event.set()
        except RuntimeError:
            return  # The loop has closed, and the waiter with it.

    def set_soon(self) -> None:
        """Wake the waiter through the loop's wakeup pipe, which is safe anywhere."""
        # Only once: unread wakes fill that pipe, and then the program loses real signals.
        if not self._is_on_its_way:
            with suppress(RuntimeError):  # The loop has closed.
                self._call_soon(self._event.set)
            self._is_on_its_way = True  # Last, or a Ctrl-C here would block every later wake.

    def wait(self) -> Awaitable[None]:
        return self.wait_for(inf)

    @abstractmethod
    def set_within(self, seconds: float) -> None:
        """On the loop: end the wait that is in progress after this long, rather than when due."""

    @abstractmethod
    async def wait_for(self, seconds: float) -> None:
        """Wait for about this long at most. Loops wake early too, so check your own clock."""


class Host(ABC):
    """One background task, and the tasks that it spawns.

    Cancelling the task that opened it reaches neither: whoever opens a host also winds it down.
    """

    def __init__(self, call_soon: CallSoon) -> None:
        self._call_soon = call_soon
        self.thread = get_ident()
        self.is_dead: Callable[[], bool] = lambda: False  # Its loop closed from under its tasks.

    @abstractmethod
    async def open(self, main: MainFunction, on_exit: Callable[[], None]) -> None:
        """Start `main`, without suspending. `on_exit` follows its end."""

    async def close(self) -> None:  # noqa: B027
        """Undo `open`, in the same task, if this runtime insists on that."""

    @abstractmethod
    def spawn(self, function: TaskFunction[A], argument: A, context: Context, name: str) -> Task:
        """Run `function(argument)`, which must not raise, in a task. It may begin at once.

        The caller keeps the task, and `main` does not return before it has ended.
        """

    def cancel(self, task: Task) -> None:
        """Cancel a spawned task in the runtime's own way."""
        task.cancel()

    @abstractmethod
    def propagate(self, error: BaseException) -> None:
        """Raise a `KeyboardInterrupt` or `SystemExit` as if from an ordinary task."""

    def call_soon(self, function: Callable[[], None]) -> None:
        """Call `function` on the loop, unless that has closed. From any thread."""
        with suppress(RuntimeError):
            self._call_soon(function)

    def if_cancelled_early(self, task: Task, function: Callable[[], None]) -> None:  # noqa: B027
        """Call `function` if `task` is cancelled before its first step, and so never has one."""

    def is_unwinding(self) -> bool:
        """Whether the loop is cancelling all its tasks, ours among them, in order to exit."""
        return False

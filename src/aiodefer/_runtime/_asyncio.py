"""asyncio and uvloop, natively: a task in anyio's group costs four times as much."""

import asyncio
import math
import sys
from collections.abc import Callable
from contextvars import Context
from typing import cast

from ._base import A, BaseSignal, Host, MainFunction, Task, TaskFunction

_HAS_EAGER_TASKS = sys.version_info >= (3, 12)
_Task: Callable[..., Task] = asyncio.Task

# The loop holds its tasks only weakly, and the user may drop a running scheduler.
_hosts: set[asyncio.Task[None]] = set()


class AsyncioSignal(BaseSignal):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        super().__init__(asyncio.Event(), self._loop.call_soon_threadsafe)

    def set_within(self, seconds: float) -> None:
        # By way of the loop even if at once: Ctrl-C inside `Event.set` loses the waiter for good.
        earlier = self._timer
        if seconds <= 0:
            self._timer = self._loop.call_soon(self._event.set)
        else:
            # uvloop rounds a shorter timeout down to nothing, and the caller would spin.
            self._timer = self._loop.call_later(max(seconds, 0.001), self._event.set)
        if earlier is not None:
            earlier.cancel()

    async def wait_for(self, seconds: float) -> None:
        if seconds != math.inf:
            self.set_within(max(seconds, 0.001))
        try:
            await self._event.wait()
        finally:
            if self._timer is not None:
                self._timer.cancel()


class AsyncioHost(Host):
    """The background task belongs to no other, so any task may start or stop it.

    `asyncio.TaskGroup` would add a callback, and so a turn of the loop, to each task. Whoever
    spawns here hears of each task's end anyway.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        super().__init__(self._loop.call_soon_threadsafe)
        self._task: asyncio.Task[None] | None = None
        self._is_propagating = False
        self.is_dead = self._loop.is_closed

    async def open(self, main: MainFunction, on_exit: Callable[[], None]) -> None:
        coroutine = main()
        try:
            self._task = self._loop.create_task(coroutine, name="aiodefer", context=Context())
        except BaseException:
            coroutine.close()
            raise
        self._task.add_done_callback(_hosts.discard, context=Context())
        # A callback, because a task that is cancelled before its first step runs no `finally`.
        self._task.add_done_callback(lambda _: on_exit(), context=Context())
        _hosts.add(self._task)

    def spawn(self, function: TaskFunction[A], argument: A, context: Context, name: str) -> Task:
        loop, coroutine = self._loop, function(argument)
        try:
            if loop.get_task_factory() is not None:
                return loop.create_task(coroutine, name=name, context=context)
            if _HAS_EAGER_TASKS:
                # Most callbacks then end without ever entering the loop's queue.
                return _Task(coroutine, loop=loop, name=name, context=context, eager_start=True)
            return _Task(coroutine, loop=loop, name=name, context=context)
        except BaseException:
            coroutine.close()
            raise

    def cancel(self, task: Task) -> None:
        # A second cancellation would cut short the cleanup that the first one began.
        if not (self.is_unwinding() and cast("asyncio.Task[None]", task).cancelling()):
            task.cancel()

    def if_cancelled_early(self, task: Task, function: Callable[[], None]) -> None:
        future = cast("asyncio.Task[None]", task)
        future.add_done_callback(lambda _: function() if future.cancelled() else None)

    def propagate(self, error: BaseException) -> None:
        # Once: a second exception would cut short the loop's own cleanup.
        def reraise() -> None:
            self._is_propagating = False
            raise error

        if not self._is_propagating:
            self._is_propagating = True
            self._loop.call_soon(reraise)

    def is_unwinding(self) -> bool:
        return self._task is not None and self._task.cancelling() > 0

"""How to wait, wake and spawn, on whichever event loop is running."""

import asyncio
import sys
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import partial

from ._asyncio import AsyncioHost, AsyncioSignal
from ._base import BaseSignal as BaseSignal
from ._base import Host as Host
from ._base import Task as Task


def trio_task() -> object | None:
    """The running trio task, if there is one. Never imports trio."""
    if (trio := sys.modules.get("trio")) is None:
        return None
    try:
        task: object = trio.lowlevel.current_task()
    except (RuntimeError, AttributeError):  # The latter, if another thread is importing it.
        return None
    return task


def is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return trio_task() is not None
    return True


def Signal() -> BaseSignal:
    """A new signal for the running loop."""
    if trio_task() is None:
        return AsyncioSignal()
    from ._trio import TrioSignal

    return TrioSignal()


class Latch:
    """An event that is set once, from any thread, and that tasks on any loop can wait for."""

    def __init__(self) -> None:
        self.is_set = False
        self._signals: list[BaseSignal] = []

    def set(self) -> None:
        self.is_set = True
        for signal in self._signals.copy():
            signal.set()

    async def wait(self) -> None:
        self._signals.append(signal := Signal())  # Before the look, or a `set` could miss it.
        try:
            if not self.is_set:
                await signal.wait()
        finally:
            self._signals.remove(signal)


def new_host() -> Host:
    """A new host for the running loop."""
    if trio_task() is None:
        return AsyncioHost()
    from ._trio import TrioHost

    return TrioHost()


async def adopt_context(context: Context) -> None:
    """Go on in the very context that the calling task was spawned with. trio gave it a copy."""
    if trio_task() is not None:
        import trio

        trio.lowlevel.current_task().context = context
        await trio.lowlevel.cancel_shielded_checkpoint()


def call_on_loops(calls: Iterable[tuple[Host, Callable[[], None]]]) -> None:
    """Call each function on its host's loop, from any thread, with one wake for each loop.

    A few hundred wakes would fill a loop's pipe, and the program would then lose signals.
    """
    hosts: dict[int, Host] = {}
    functions: dict[int, list[Callable[[], None]]] = {}
    for host, function in calls:
        hosts[host.thread] = host  # The newest: an older one's loop may have closed since.
        functions.setdefault(host.thread, []).append(function)
    for thread, host in hosts.items():
        host.call_soon(partial(_call_each, functions[thread]))


def _call_each(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()

"""How to wait, wake and spawn, on whichever event loop is running."""

import asyncio
import sys
from contextvars import Context

from ._asyncio import AsyncioHost, AsyncioSignal
from ._base import BaseSignal, Host, Task

__all__ = [
    "BaseSignal",
    "Host",
    "Signal",
    "Task",
    "adopt_context",
    "is_loop_running",
    "new_host",
    "trio_task",
]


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

"""Calling a step's function, a sync one in a thread."""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import anyio.to_thread

from aiodefer._callbacks import THREAD, Place
from aiodefer._runtime import Latch


async def call_function(
    call: Callable[[], Any], place: Place, limiter: anyio.CapacityLimiter
) -> Any:
    value = await _call_in_thread(call, limiter) if place is THREAD else call()
    return await value if inspect.isawaitable(value) else value


async def _call_in_thread(function: Callable[[], Any], limiter: anyio.CapacityLimiter) -> Any:
    """A cancellation waits for the thread, so the job keeps its lease and its key till then."""
    is_decided, has_returned = threading.Lock(), Latch()

    def call() -> Any:
        try:
            return function() if is_decided.acquire(blocking=False) else None
        finally:
            has_returned.set()

    try:
        return await anyio.to_thread.run_sync(call, limiter=limiter)
    except anyio.get_cancelled_exc_class():
        # anyio waits by itself, but not through a cancellation that comes from asyncio.
        if not is_decided.acquire(blocking=False):
            with suppress(anyio.get_cancelled_exc_class()), anyio.CancelScope(shield=True):
                await has_returned.wait()
        raise

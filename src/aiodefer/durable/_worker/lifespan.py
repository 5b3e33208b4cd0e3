"""The task that holds a worker's lifespan open, since `start` and `stop` may be in two others."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import anyio

from aiodefer._callbacks import discard, name_of
from aiodefer._checks import show
from aiodefer._log import logger
from aiodefer._runtime import Latch, new_host

from .settings import Lifespan

_REMEDY = "write an `async def` that yields once, under @contextlib.asynccontextmanager"


def check_lifespan(lifespan: Lifespan | None) -> Lifespan | None:
    if lifespan is None:
        return None
    is_called = isinstance(lifespan, AbstractAsyncContextManager)
    if is_called or not callable(lifespan):
        raise TypeError(
            "lifespan must be a function that gives an async context manager at each start, not "
            f"{show(lifespan)}; {'pass the function itself, uncalled' if is_called else _REMEDY}"
        )
    if inspect.isasyncgenfunction(lifespan) or inspect.iscoroutinefunction(lifespan):
        raise _not_a_manager(lifespan)
    return lifespan


class LifespanTask:
    """Enters a lifespan and leaves it, once.

    Attributes:
        resource: What the lifespan has yielded.
        is_lost: Whether it has ended before `leave`, as when a task of its own group has raised.
    """

    def __init__(self, lifespan: Lifespan) -> None:
        self.resource: object = None
        self.is_lost = False
        self._on_lost: Callable[[], None] = lambda: None
        self._is_awaited = True  # Whether a caller will get its error.
        self._lifespan = lifespan
        self._host = new_host()
        self._scope = anyio.CancelScope()
        self._task_id: int | None = None
        self._has_entered = False
        self._error: Exception | None = None
        self._has_answered, self._must_leave, self._has_left = Latch(), Latch(), Latch()

    async def enter(self) -> None:
        """Enter the lifespan, or raise its error. Either way, `leave` and `close` must follow."""
        await self._host.open(self._hold, self._note_exit)
        try:
            await self._has_answered.wait()
        except BaseException:
            if not self._has_entered:
                self._scope.cancel()
            raise
        if self._has_left.is_set:
            error, self._error = self._error, None
            raise error or RuntimeError(f"the lifespan {name_of(self._lifespan)} was cancelled")

    async def leave(self) -> None:
        """Leave the lifespan, and raise its error to one caller. It may be called again."""
        self._must_leave.set()
        try:
            with anyio.CancelScope(shield=True):
                await self.until_left()
        except BaseException:  # asyncio's own cancellation, which no shield holds off.
            self._is_awaited = False
            raise
        error, self._error = self._error, None
        if error is not None:
            raise error

    async def until_left(self) -> None:
        if not self._host.is_dead():
            await self._has_left.wait()

    def when_lost(self, function: Callable[[], None]) -> None:
        self._on_lost = function
        if self.is_lost:
            function()

    async def close(self) -> None:
        """After `leave`. On trio, in the task that called `enter`."""
        await self._host.close()

    def check_caller(self) -> None:
        """Refuse a start or a stop from the lifespan's own task, which would wait for itself."""
        if not self._has_left.is_set and anyio.get_current_task().id == self._task_id:
            raise RuntimeError(
                f"the lifespan {name_of(self._lifespan)} starts or stops its own DurableScheduler; "
                "open only what the tasks use in it, and start the scheduler elsewhere"
            )

    async def _hold(self) -> None:
        self._task_id = anyio.get_current_task().id
        try:
            with self._scope:
                manager = self._lifespan()
                if not isinstance(manager, AbstractAsyncContextManager):
                    discard(manager)
                    raise _not_a_manager(self._lifespan)
                async with manager as self.resource:
                    await self._stay_inside()
        except Exception as error:
            self._error = error
            if self.is_lost or not self._is_awaited:
                logger.error(
                    "The lifespan %s has failed, and its worker claims no more jobs",
                    name_of(self._lifespan),
                    exc_info=error,
                )

    async def _stay_inside(self) -> None:
        self._has_entered = True
        self._has_answered.set()
        try:
            await self._must_leave.wait()
        except BaseException:
            self.is_lost = True
            self._on_lost()
            raise

    def _note_exit(self) -> None:
        self._has_left.set()
        self._has_answered.set()


def _not_a_manager(lifespan: object) -> TypeError:
    return TypeError(
        f"the lifespan {name_of(lifespan)} must give an async context manager; {_REMEDY}"
    )

"""The task that holds a worker's lifespan open, since `start` and `stop` may be in two others."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar

import anyio

from aiodefer._callbacks import discard, name_of
from aiodefer._checks import show
from aiodefer._log import logger
from aiodefer._loop.session import GRACE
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
        on_lost: Awaited then, before the lifespan closes what the runs use.
    """

    def __init__(self, lifespan: Lifespan) -> None:
        self.resource: object = None
        self.is_lost = False
        self.on_lost: Callable[[], Awaitable[None]] | None = None
        self._lifespan = lifespan
        self._name = name_of(lifespan)
        self._host = new_host()
        self._scope = anyio.CancelScope()
        self._has_entered = False
        self._is_awaited = True  # Whether a caller will get its error.
        self._error: Exception | None = None
        self._has_answered, self._must_leave, self._has_left = Latch(), Latch(), Latch()

    async def enter(self) -> bool:
        """Enter the lifespan, or raise its error. False if it was cancelled.

        In any case, `leave` and `close` must follow.
        """
        await self._host.open(self._hold, self._note_exit)
        try:
            await self._has_answered.wait()
        except BaseException:
            self._cancel_unless_entered()
            raise
        self._raise_error()
        return not self._has_left.is_set

    def cancel_entering(self) -> None:
        """From any thread."""
        self._host.call_soon(self._cancel_unless_entered)

    async def leave(self) -> None:
        """Leave the lifespan, and raise its error to one caller. It may be called again.

        If the caller is cancelled, so is the lifespan, once it has had a moment to close.
        """
        self._must_leave.set()
        self._is_awaited = not self.is_around_caller()
        try:
            await self.until_left()
        except anyio.get_cancelled_exc_class():
            self._is_awaited = False
            with anyio.move_on_after(GRACE, shield=True):
                await self.until_left()
            self._host.call_soon(self._scope.cancel)
            raise
        self._raise_error()

    async def until_left(self) -> None:
        if not (self._host.is_dead() or self.is_around_caller()):
            await self._has_left.wait()

    async def close(self) -> None:
        """After `leave`. On trio, in the task that called `enter`."""
        await self._host.close()

    def is_around_caller(self) -> bool:
        """Whether the caller is the lifespan or one of its tasks, and so must not wait for it."""
        return _CURRENT.get() is self and not self._has_left.is_set

    def _cancel_unless_entered(self) -> None:
        if not self._has_entered:
            self._scope.cancel()

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    async def _hold(self) -> None:
        _CURRENT.set(self)
        try:
            with self._scope:
                manager = self._lifespan()
                if not isinstance(manager, AbstractAsyncContextManager):
                    discard(manager)
                    raise _not_a_manager(self._lifespan)
                async with manager as self.resource:
                    await self._stay_inside()
            if self.is_lost:
                raise RuntimeError(f"the lifespan {self._name} has cancelled its own `yield`")
        except Exception as error:
            self._error = error if self._is_awaited else None
            if self.is_lost or not self._is_awaited:
                text = "The lifespan %s has failed, and its worker has stopped"
                logger.error(text, self._name, exc_info=error)

    async def _stay_inside(self) -> None:
        self._has_entered = True
        self._has_answered.set()
        try:
            await self._must_leave.wait()
        except anyio.get_cancelled_exc_class():
            self.is_lost = not self._scope.cancel_called
            if self.on_lost is not None:
                with anyio.CancelScope(shield=True):
                    await self.on_lost()
            raise

    def _note_exit(self) -> None:
        self._has_left.set()
        self._has_answered.set()


_CURRENT: ContextVar[LifespanTask | None] = ContextVar("aiodefer.lifespan", default=None)


def _not_a_manager(lifespan: object) -> TypeError:
    return TypeError(
        f"the lifespan {name_of(lifespan)} must give an async context manager; {_REMEDY}"
    )

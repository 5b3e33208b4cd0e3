"""The user's context managers, around a callback and in its own task or thread."""

import inspect
from collections.abc import Awaitable, Callable, Generator, Iterable
from contextlib import AbstractContextManager, ExitStack
from contextvars import Context
from typing import Any, TypeAlias

from aiodefer._callbacks import Discardable, discard, name_of
from aiodefer._checks import show
from aiodefer._log import logger
from aiodefer._runtime import adopt_context
from aiodefer._state.attempt import Attempt
from aiodefer._state.run import Run, run_of

Middleware: TypeAlias = Callable[[Run], AbstractContextManager[object]]


def check_middleware(given: Iterable[Middleware]) -> tuple[Middleware, ...]:
    if callable(given) or isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(
            f"middleware must be a list, not {show(given)}; write middleware=[first, second]"
        )
    middleware = tuple(given)
    for each in middleware:
        is_manager = hasattr(type(each), "__enter__") or hasattr(type(each), "__aenter__")
        if is_manager or not callable(each):
            raise TypeError(
                f"middleware must be a function from a Run to a context manager, not {show(each)}; "
                "pass the function itself, uncalled"
            )
        function = inspect.unwrap(each)
        if (
            inspect.isasyncgenfunction(function)
            or inspect.iscoroutinefunction(function)
            or inspect.isgeneratorfunction(each)
            or (isinstance(each, type) and not hasattr(each, "__enter__"))
        ):
            raise _not_a_sync_manager(each)
    return middleware


async def await_within(middleware: tuple[Middleware, ...], attempt: Attempt) -> object:
    work = attempt.work
    assert callable(work._callback)
    with ExitStack() as stack:
        _enter(stack, middleware, attempt)
        value = work._callback(*work._args)  # It may be inline, and so sync.
        return await value if inspect.isawaitable(value) else value
    return None  # One of them has suppressed an error.


def call_within(
    middleware: tuple[Middleware, ...],
    attempt: Attempt,
    context: Context,
    callback: Callable[..., Any],
    *args: object,
) -> object:
    """For a sync callback. If it returns an awaitable, they stay entered until that is done."""
    with ExitStack() as stack:
        _enter(stack, middleware, attempt)
        value = callback(*args)
        return _Remainder(stack.pop_all(), context, value) if inspect.isawaitable(value) else value
    return None


class _Remainder(Discardable):
    def __init__(self, stack: ExitStack, context: Context, awaitable: Awaitable[Any]) -> None:
        self._stack = stack
        self._context = context
        self._awaitable = awaitable

    def __await__(self) -> Generator[Any, None, object]:
        return self._finish().__await__()

    async def _finish(self) -> object:
        await adopt_context(self._context)  # They may reset a variable that they have set in it.
        with self._stack:
            return await self._awaitable
        return None

    def close(self) -> None:
        discard(self._awaitable)
        try:
            self._context.run(self._stack.close)
        except Exception:
            logger.exception("middleware failed as it left a run that had been cut short")


def _enter(stack: ExitStack, middleware: tuple[Middleware, ...], attempt: Attempt) -> None:
    run = run_of(attempt)
    for each in middleware:
        if not hasattr(manager := each(run), "__enter__"):
            discard(manager)
            raise _not_a_sync_manager(each)
        stack.enter_context(manager)


def _not_a_sync_manager(middleware: object) -> TypeError:
    return TypeError(
        f"the middleware {name_of(middleware)} must give a sync context manager, since it also "
        "surrounds callbacks in threads; write a plain `def` under @contextlib.contextmanager"
    )

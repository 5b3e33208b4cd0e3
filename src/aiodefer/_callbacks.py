"""What a callback is called, and where it runs."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextvars import Context
from enum import StrEnum
from functools import partial
from inspect import CO_COROUTINE
from types import BuiltinMethodType, CoroutineType, FunctionType, MethodType
from typing import Any

from ._checks import show


class Place(StrEnum):
    TASK = "a coroutine, in a task of its own"
    THREAD = "a sync callback, in a worker thread"
    INLINE = "a sync callback, on the loop"


TASK, THREAD, INLINE = Place

# Their objects are not thread-safe, and their sync methods do not block.
_LOOP_LIBRARIES = frozenset({"asyncio", "_asyncio", "anyio", "trio", "uvloop"})
# Except those whose purpose is to wait for a loop, such as `BlockingPortal.call`.
_BLOCKING_MODULES = frozenset({"anyio.from_thread", "asyncio.runners"})
_BLOCKING_METHODS = frozenset({"run_forever", "run_until_complete"})

_EXITS = (KeyboardInterrupt, SystemExit)


class _Missing:
    def __repr__(self) -> str:
        return "missing"


# The default of a callback, so that `schedule(function)` is told of the time that it lacks.
MISSING: Any = _Missing()


def place_of(callback: object, inline: bool | None) -> Place:
    """Where `callback` runs. Refuses what could never do its work."""
    # Most callbacks are plain `async def`, and `inspect` takes ten times as long to say so.
    function = callback.__func__ if type(callback) is MethodType else callback
    if type(function) is FunctionType and function.__code__.co_flags & CO_COROUTINE:
        return TASK
    if not callable(callback):
        if inspect.iscoroutine(callback):
            name = callback.__qualname__
            raise TypeError(
                f"the callback must be a function, but {name}(...) was already called and is a "
                f"coroutine object; pass it uncalled, as in schedule(delay, {name}, *args)"
            )
        raise TypeError(
            f"the callback must be callable, but is {show(callback)}; pass the function itself, "
            "then its arguments, as in schedule(delay, function, *args)"
        )
    target: object = callback
    while isinstance(target, partial):
        target = target.func
    is_routine = isinstance(target, FunctionType | MethodType | BuiltinMethodType)
    code = target if is_routine else type(target).__call__
    if inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(code):
        return TASK
    if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
        raise TypeError(
            f"the callback {name_of(callback)} is a generator function, so calling it runs none "
            "of its body; pass a function that iterates over it"
        )
    if inline is None:
        inline = is_routine and _belongs_on_the_loop(target)
    return INLINE if inline else THREAD


def _belongs_on_the_loop(method: Any) -> bool:
    modules = [str(kind.__module__) for kind in type(getattr(method, "__self__", None)).__mro__]
    return (
        any(module.partition(".")[0] in _LOOP_LIBRARIES for module in modules)
        and _BLOCKING_MODULES.isdisjoint(modules)
        and getattr(method, "__name__", None) not in _BLOCKING_METHODS
    )


def advise_time_first(function: object, second: object, args: tuple[object, ...] | None) -> str:
    """The remedy for `schedule(function, second, *args)`."""
    name = name_of(function)
    if args or second is MISSING or isinstance(second, str):
        return f"the time comes first: schedule(0, {name}, *args) runs it now"
    return (
        f"the time comes first: schedule({show(second)}, {name}) if that is the time, or "
        f"schedule(0, {name}, {show(second)}) if it is an argument"
    )


def name_of(callback: Any) -> str:
    """The qualified name of `callback`, which may be that name already. Cannot raise."""
    try:
        name: str = callback.__qualname__ + ""  # It fails unless that is text.
        return name
    except Exception:
        if isinstance(callback, partial):
            return name_of(callback.func)
        return callback if type(callback) is str else type(callback).__qualname__


class Discardable(ABC):
    """An awaitable of our own that, like a coroutine, must be closed if it is not awaited."""

    @abstractmethod
    def close(self) -> None: ...


def discard(value: object) -> None:
    """Close a coroutine that will never be awaited, so that it does not warn."""
    if isinstance(value, CoroutineType | Discardable):
        value.close()


def forget_async_library(context: Context) -> None:
    """`anyio.run` notes its back end in the context, which would mislead another thread."""
    if context and (sniffio := sys.modules.get("sniffio")):
        library = getattr(sniffio, "current_async_library_cvar", None)
        if library is not None and context.get(library) is not None:
            context.run(library.set, None)


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The errors in a group of any depth, in order and once each, or else `error` alone."""
    unvisited, seen = [error], set()
    while unvisited:
        if id(each := unvisited.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, BaseExceptionGroup):
            unvisited.extend(reversed(each.exceptions))
        else:
            yield each


def is_fatal(error: BaseException) -> bool:
    """Whether `error` asks the whole program to exit."""
    return isinstance(fatal_part(error), _EXITS)


def fatal_part(error: BaseException) -> BaseException:
    """The first `KeyboardInterrupt` or `SystemExit` in `error`, or else `error` itself."""
    return next((each for each in leaves(error) if isinstance(each, _EXITS)), error)


def contain(error: BaseException, name: str) -> Exception:
    """`error`, wrapped if raising it in a waiter would look like that waiter's own end."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"job {name!r} raised {show(error)}")
    wrapped.__cause__ = error
    return wrapped


def check_on_error(on_error: object) -> None:
    if on_error is not None and not callable(on_error):
        raise TypeError(
            f"on_error must be callable, not {show(on_error)}; pass a function of (job, error)"
        )

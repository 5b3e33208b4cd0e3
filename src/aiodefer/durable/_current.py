"""What a stored run can ask of the worker that runs it."""

from typing import TypeVar, cast, get_origin

from aiodefer._callbacks import name_of
from aiodefer._checks import show
from aiodefer._loop.attempts import current_home

from ._lifetime import Home
from ._scheduler import DurableScheduler

T = TypeVar("T")


def current_jobs() -> DurableScheduler:
    """The `DurableScheduler` that runs the calling task, on the loop or in a thread.

    Raises:
        RuntimeError: The caller is no part of a stored run.
    """
    return cast(DurableScheduler, _find_home("current_jobs()").jobs)


def resource(kind: type[T], /) -> T:
    """What the worker's `lifespan` has yielded, for a stored run. It must be a `kind`.

    Raises:
        RuntimeError: The caller is no part of a stored run, or there is no such resource.
    """
    if not isinstance(origin := get_origin(kind) or kind, type):
        raise TypeError(
            f"resource takes a class, not {show(kind)}; pass the type of what the lifespan yields"
        )
    name = name_of(origin)
    if (lifespan := _find_home(f"resource({name})").lifespan) is None:
        raise RuntimeError(
            f"resource({name}) needs a lifespan, and this worker has none; pass "
            f"DurableScheduler(..., lifespan=f), where f is an async context manager function "
            f"that yields the {name}"
        )
    if not _may_be(lifespan.resource, origin):
        found = name_of(type(lifespan.resource))
        raise RuntimeError(
            f"resource({name}) cannot be given, because the lifespan has yielded a {found}; ask "
            f"for resource({found}), or yield a {name}. For several resources, yield one "
            "dataclass that holds them all"
        )
    return cast(T, lifespan.resource)


def _find_home(call: str) -> Home:
    if not isinstance(home := current_home(), Home):
        raise RuntimeError(
            f"{call} was called outside a stored run; call it from a task that a "
            "DurableScheduler's worker runs. In a test, run the task under testing.override"
        )
    return home


def _may_be(value: object, kind: type) -> bool:
    try:
        return isinstance(value, kind)
    except TypeError:  # A TypedDict or a Protocol, which only a type checker can judge.
        return True

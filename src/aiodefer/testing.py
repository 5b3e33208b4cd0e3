"""Test doubles: a clock that never sleeps, and ways to give a module's scheduler other parts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

from ._checks import show
from ._clock import Clock, to_clock
from ._manual_clock import ManualClock
from ._scheduler import Scheduler

__all__ = ["CapturedCall", "ManualClock", "capture", "override"]

_Lifespan: TypeAlias = Callable[[], AbstractAsyncContextManager[object]]


@dataclass(frozen=True, slots=True)
class CapturedCall:
    """A job that would have been stored under `capture`, or a cancellation or a signal.

    Attributes:
        method: `"schedule"` for each job, however it was scheduled; or `"cancel"`, `"cancel_all"`
            or `"send"`.
        when: A job's time or trigger, as it was passed.
        name: The name of a job's task, or of a signal.
        args: A job's positional arguments, with those of a `partial`. For a signal, its value.
        kwargs: A job's keyword arguments.
    """

    method: Literal["schedule", "cancel", "cancel_all", "send"]
    when: Any = None
    name: str | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    key: str | None = None
    tag: str | None = None


@runtime_checkable
class _HasStore(Protocol):
    """A `DurableScheduler`, which needs an extra and so cannot be imported here."""

    def _capturing(self) -> AbstractContextManager[list[CapturedCall]]: ...

    def _using(
        self,
        clock: Clock | None,
        url: object,
        worker: bool | EllipsisType,
        lifespan: _Lifespan | EllipsisType | None,
    ) -> AbstractContextManager[None]: ...


@contextmanager
def capture(jobs: _HasStore, /) -> Iterator[list[CapturedCall]]:
    """Have a `DurableScheduler` list its calls for the block, touch no database and run nothing.

    `start` and `stop` do nothing. The calls that store jobs check their arguments as ever, and
    return a made-up `StoredJob`. `cancel`, `cancel_all` and `send` answer as if they had found one.

    Raises:
        RuntimeError: The scheduler is running, or another call in the block needs the store.
    """
    if not isinstance(jobs, _HasStore) or isinstance(jobs, type):
        raise TypeError(
            f"capture takes a DurableScheduler, not {show(jobs)}; a Scheduler needs no stand-in, "
            "so give it a ManualClock and look at its jobs()"
        )
    with jobs._capturing() as calls:
        yield calls


@contextmanager
def override(
    scheduler: Scheduler | _HasStore,
    /,
    *,
    clock: Clock | None = None,
    url: object = None,
    worker: bool | EllipsisType = ...,
    lifespan: _Lifespan | EllipsisType | None = ...,
) -> Iterator[None]:
    """Give a `Scheduler` another clock for the block, or a `DurableScheduler` other parts too.

    It keeps its tasks, declared series, listeners and settings. Start and stop it inside the block.

    Args:
        url: A `DurableScheduler`'s store, which is created even if it has `migrate=False`.
        worker: Whether a `DurableScheduler` runs its jobs.
        lifespan: In place of a `DurableScheduler`'s own. None takes that away.

    Raises:
        RuntimeError: It is running at either end of the block.
    """
    if isinstance(scheduler, _HasStore) and not isinstance(scheduler, type):
        with scheduler._using(clock, url, worker, lifespan):
            yield
    elif not isinstance(scheduler, Scheduler):
        raise TypeError(
            f"override takes a Scheduler or a DurableScheduler, not {show(scheduler)}; pass the "
            "object that your module has built"
        )
    elif url is not None or worker is not ... or lifespan is not ...:
        raise TypeError(
            "a Scheduler has no store, so it takes no url, worker or lifespan; pass only clock="
        )
    elif clock is None:
        yield
    else:
        with scheduler._lifecycle.using_clock(to_clock(clock)):
            yield

"""What a `DurableScheduler` was told about running jobs."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeAlias

from aiodefer._checks import show
from aiodefer._clock import Clock
from aiodefer._loop.middleware import Middleware
from aiodefer.durable._checks import check_queue

Lifespan: TypeAlias = Callable[[], AbstractAsyncContextManager[object]]


@dataclass(frozen=True)
class WorkerSettings:
    """The arguments of the same names, checked. Durations are in seconds."""

    is_worker: bool
    lease: float
    max_concurrency: int
    poll_interval: float
    clock: Clock | None
    history: float | None
    queues: frozenset[str] | None
    middleware: tuple[Middleware, ...]
    lifespan: Lifespan | None
    keep_failed: float | None


def to_queues(given: Iterable[str]) -> frozenset[str]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(
            f"queues must be a list of names, not {show(given)}; write, for example, "
            "queues=['mail']"
        )
    if not (queues := frozenset(map(check_queue, given))):
        raise ValueError(
            "queues is empty, so this worker would run nothing; pass None for all queues, or "
            "worker=False for none"
        )
    return queues

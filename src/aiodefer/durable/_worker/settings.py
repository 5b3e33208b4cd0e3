"""What a `DurableScheduler` was told about running jobs."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeAlias

from aiodefer._clock import Clock
from aiodefer._loop.middleware import Middleware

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

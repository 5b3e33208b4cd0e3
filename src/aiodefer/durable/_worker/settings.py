"""What a `DurableScheduler` was told about running jobs."""

from dataclasses import dataclass

from aiodefer._clock import Clock
from aiodefer._loop.middleware import Middleware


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

"""The checks on a `DurableScheduler`'s arguments."""

from collections.abc import Iterable

from aiodefer._callbacks import place_of
from aiodefer._checks import Duration, check_count, show, to_seconds
from aiodefer._clock import Clock, to_clock
from aiodefer._loop.middleware import Middleware, check_middleware

from ._store.sqlite import SqliteStore
from ._store.url import StoreFactory, to_store_factory
from ._tasks import check_queue
from ._worker.reports import OnStoredError
from ._worker.worker import WorkerSettings


def to_settings(
    lease: Duration,
    max_concurrency: int,
    poll_interval: Duration,
    clock: Clock | None,
    history: Duration | None,
    queues: Iterable[str] | None,
    middleware: Iterable[Middleware],
) -> WorkerSettings:
    return WorkerSettings(
        lease=to_seconds(lease, "lease", positive=True),
        max_concurrency=check_count(max_concurrency, "max_concurrency"),
        poll_interval=to_seconds(poll_interval, "poll_interval", positive=True),
        clock=None if clock is None else to_clock(clock),
        history=None if history is None else to_seconds(history, "history", positive=True),
        queues=None if queues is None else _to_queues(queues),
        middleware=check_middleware(middleware),
    )


def check_on_error(on_error: OnStoredError | None) -> OnStoredError | None:
    if on_error is not None:
        if not callable(on_error):
            raise TypeError(
                f"on_error must be callable, not {show(on_error)}; pass a function of (job, error)"
            )
        place_of(on_error, None)  # Refuses what could never run.
    return on_error


def to_timeout(value: object, name: str) -> float | None:
    return None if value is None else to_seconds(value, name)


def to_test_store(url: object, schema: str | None) -> StoreFactory:
    """A store that stands in for a scheduler's own. It is created whatever `migrate` was."""
    new_store = to_store_factory(url)
    if isinstance(new_store(), SqliteStore):
        return new_store
    return to_store_factory(url, schema=schema)


def _to_queues(given: Iterable[str]) -> frozenset[str]:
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

"""Looking at live jobs, and at what they wait for. Nothing here changes one."""

from collections.abc import Hashable
from itertools import islice
from typing import Any, NamedTuple

from aiodefer._policy import Limit

from .attempt import attempts_of
from .deadlines import to_monotonic
from .job import Failure, Job
from .series import Series
from .table import JobTable
from .waits import key_holder


class Inspection(NamedTuple):
    """A live job at one moment. Times are monotonic."""

    attempts: int  # For a series, those of its unfinished run.
    priority: int
    error: Exception | None  # Of its latest attempt that ended.
    key_holder: Job[Any] | None  # Another job, which has its key or is before it in line.
    limit: Limit | None
    group: Hashable


def inspect_job(table: JobTable, job: Job[Any]) -> Inspection:
    with table.lock:
        options = job._options
        numbers = [work._attempt.number for work in job._works() if work._attempt is not None]
        return Inspection(
            attempts=max(numbers, default=0),
            priority=options.priority,
            error=last_error(job),
            key_holder=key_holder(job),
            limit=options.limit,
            group=options.group,
        )


def last_error(job: Job[Any]) -> Exception | None:
    return outcome.error if type(outcome := job._outcome) is Failure else None


def due_time(table: JobTable, job: Job[Any]) -> float:
    return to_monotonic(job._next_deadline(), table.anchor)


def running_since(job: Job[Any]) -> float | None:
    return min((attempt.started_at for attempt in attempts_of(job)), default=None)


def is_series(job: Job[Any]) -> bool:
    return type(job._timing) is Series


def next_slot(table: JobTable, job: Job[Any]) -> tuple[float | None, int]:
    """When a series' next slot is due, if that is known, and how many runs it has started."""
    series = job._timing
    assert type(series) is Series
    with table.lock:
        is_unknown = series.is_closed or (series.trigger._counts_from_run_end and series.is_busy())
        return None if is_unknown else to_monotonic(job._deadline, table.anchor), series._runs


def newest_series(table: JobTable, limit: int) -> list[Job[Any]]:
    with table.lock:
        return [job for job in islice(table.series.walk(), limit) if not job._has_ended()]

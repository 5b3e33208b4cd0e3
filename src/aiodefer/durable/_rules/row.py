"""A job as the store holds it, and the snapshot that users see."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, TypeAlias

from aiodefer._work import JobState

# Stored times are whole microseconds since 1970, so that slots add up exactly.
Micros: TypeAlias = int

# Besides the three that users know, two states leave a trace of a job that is over:
#   cancelled  it was removed during a run, and holds its key until that run has ended
#   finished   a series has run out, and declaring it again unchanged must not restart it
RowState: TypeAlias = Literal["pending", "running", "failed", "cancelled", "finished"]

MAX_LAPSES = 3

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def span(seconds: float) -> Micros:
    return round(seconds * 1_000_000)


def to_micros(instant: datetime) -> Micros:
    return (instant - _EPOCH) // _MICROSECOND


END_OF_TIME = to_micros(datetime.max.replace(tzinfo=UTC))


def to_datetime(micros: Micros) -> datetime:
    return _EPOCH + min(micros, END_OF_TIME) * _MICROSECOND


class Row(NamedTuple):
    """One row of `aiodefer_jobs`. docs/durable.md describes the columns."""

    id: int
    name: str
    key: str | None
    args: str
    state: RowState
    due_at: Micros
    visible_at: Micros | None = None
    token: int = 0
    attempts: int = 0
    lapses: int = 0
    may_retry: bool = True
    last_error: str | None = None
    max_lateness: Micros | None = None
    first_call_at: Micros | None = None
    series: str | None = None
    slot_at: Micros | None = None
    runs: int = 0
    is_behind: bool = False

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def is_leased(self) -> bool:
        return self.state in ("running", "cancelled")

    @property
    def is_suspect(self) -> bool:
        """Whether one more lapse fails it. It may be what has been killing its workers."""
        return self.lapses == MAX_LAPSES - 1

    @property
    def lapses_if_claimed(self) -> int:
        """A running row can be claimed only because its lease has lapsed."""
        return self.lapses + (self.state == "running")


@dataclass(frozen=True, slots=True)
class StoredJob:
    """A stored job, as it was when it was read.

    Attributes:
        id: Unique in its store, and never used again.
        name: The name of its task.
        key: Its key, if it has one.
        args: Its arguments, restored to their annotated types. They are plain JSON values if
            this process does not know the task, or if they no longer fit it.
        state: `pending`, `running` or `failed`; or `expired` for a series that had no slot left
            when it was scheduled.
        due_at: When its current or next attempt is due, in UTC.
        attempts: How many attempts have begun. For a series, those of the current slot.
        last_error: The type and message of the last failure.
    """

    id: int
    name: str
    key: str | None
    args: tuple[Any, ...]
    state: JobState
    due_at: datetime
    attempts: int
    last_error: str | None

    @classmethod
    def _from_row(cls, row: Row, args: tuple[Any, ...]) -> "StoredJob":
        state = JobState("expired" if row.state == "finished" else row.state)
        due_at = to_datetime(row.due_at)
        return cls(row.id, row.name, row.key, args, state, due_at, row.attempts, row.last_error)


@dataclass(frozen=True, slots=True)
class StoreStatistics:
    """What a store holds now, and what this process has seen leave it. May gain members.

    Attributes:
        pending: Jobs that wait for their time, a worker, their key or a retry.
        running: Jobs under a lease, lapsed or not.
        failed: Jobs that are kept after their last attempt.
        due: Those of the pending whose time has come.
        lateness: For how many seconds the oldest of them has been due.
        succeeded: Runs that this `DurableScheduler` has completed.
        expired: Runs that it has dropped for their `max_lateness`.
    """

    pending: int
    running: int
    failed: int
    due: int
    lateness: float
    succeeded: int
    expired: int

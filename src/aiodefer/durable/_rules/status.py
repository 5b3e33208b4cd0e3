"""Where a stored job stands, why it waits, and whether a reader asks for it. Free of I/O.

A row's condition is spread over its columns, since older releases read and write them too. This
file is the one place that decodes it. `STATUS` in `_store/sql.py` is the twin of `status_of`, for
counting, and a test holds the two together.
"""

from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from aiodefer._policy import Limit, Recurring
from aiodefer._policy.timescales import END_OF_TIME, Micros, seconds_to_micros, to_datetime
from aiodefer._policy.wait import Wait, list_waits

from .limits import SharedBudget
from .notes import Notes
from .row import Row, RowState

# The order of a listing: a job's due time, then its id.
JobPosition: TypeAlias = tuple[Micros, int]


class Status(StrEnum):
    """What a row's own columns say of its job. The first that applies is the row's status."""

    FINISHED = "finished"  # A series that has run out.
    FAILED = "failed"
    REMOVED = "removed"  # Cancelled or deleted in mid-run, and that run still holds the key.
    LAPSED = "lapsed"  # Running under a lease that has ended, so any worker may take it over.
    RUNNING = "running"
    NOT_DUE = "not due"
    PAUSED = "paused"
    PARKED = "parked"  # A claim found its limit's group full, and put it on a waitlist.
    BEHIND_KEY = "behind key"
    UNREADABLE = "unreadable"  # Hidden until the next try at reading it.
    READY = "ready"


DUE = (Status.PAUSED, Status.PARKED, Status.BEHIND_KEY, Status.UNREADABLE, Status.READY)
PENDING = (Status.NOT_DUE, *DUE)
RUNNING = (Status.RUNNING, Status.LAPSED)


def status_of(row: Row, now: Micros) -> Status:
    if row.state in ("finished", "failed"):
        return Status(row.state)
    if row.state == "cancelled":
        return Status.REMOVED
    if row.state == "running":
        return Status.LAPSED if (row.visible_at or 0) <= now else Status.RUNNING
    if row.due_at > now:
        return Status.NOT_DUE
    if row.awaits_resume:
        return Status.PAUSED
    if row.visible_at is None:
        return Status.BEHIND_KEY if row.budget is None else Status.PARKED
    return Status.UNREADABLE if row.visible_at > now else Status.READY


def is_snoozed(row: Row, trigger: Recurring | None) -> bool:
    """Whether the row's last attempt raised `Snooze`, or left at a wait.

    Older releases leave no mark of a snooze. For their rows only a first attempt's can be told: it
    has moved the due time further than any jitter, or with no error to show for it.
    """
    if row.snoozed_until == row.due_at:
        return True
    if row.attempts or row.is_extra_run:
        return False
    if trigger is not None:
        return row.due_at - row.slot > seconds_to_micros(trigger.jitter)
    return row.series is None and row.last_error is None and row.due_at > row.slot


def has_begun_slot(row: Row, trigger: Recurring | None) -> bool:
    """Whether the row's next attempt goes on with a slot, which it keeps however late it is."""
    return bool(row.attempts) or row.has_steps or is_snoozed(row, trigger)


class Surroundings(NamedTuple):
    """What else in the store bears on one job.

    Attributes:
        key_ends: The rows at the ends of the job's key, eldest first.
        limit: Its task's limit, unless it has none or no worker has announced it.
        budget: Its group's use of that limit.
        is_served: Whether a live worker claims its task.
        has_room: Whether such a worker is known to have room.
    """

    now: Micros
    is_task_paused: bool
    key_ends: Sequence[Row]
    limit: Limit | None
    budget: SharedBudget | None
    is_served: bool
    has_room: bool


def waits_of(row: Row, trigger: Recurring | None, around: Surroundings) -> tuple[Wait, ...]:
    """Every reason why the job has not started."""
    status = status_of(row, around.now)
    if status not in PENDING:
        return ()
    if around.limit is not None and around.budget is not None:
        of_limit = around.budget.waits(around.limit, is_due=status in DUE)
    else:  # Only an older worker knows the limit, and it has parked the job.
        of_limit = [Wait("limit")] if status is Status.PARKED else []
    holder = key_holder(around.key_ends)
    return list_waits(
        is_paused=row.awaits_resume or around.is_task_paused,
        own=_own_waits(row, trigger, status, around.now),
        key_holder=None if holder is None or holder.id == row.id else holder.id,
        of_limit=of_limit,
        is_served=around.is_served,
        has_room=around.has_room,
    )


def key_holder(rows: Sequence[Row]) -> Row | None:
    """Of one key's rows, eldest first: the one that is running, or else is the next to run."""
    leased = next((row for row in rows if row.is_leased), None)
    return leased or next((row for row in rows if row.state == "pending"), None)


def _own_waits(row: Row, trigger: Recurring | None, status: Status, now: Micros) -> Iterator[Wait]:
    if status is Status.NOT_DUE:
        until = to_datetime(row.due_at)
        if row.waits_for is not None:
            yield Wait(row.waits_for, until if row.due_at < END_OF_TIME else None)
        elif is_snoozed(row, trigger):
            yield Wait("snooze", until)
        else:
            yield Wait("retry" if row.attempts > row.lapses else "time", until)
    if status is Status.UNREADABLE or Notes.of(row).unreadable_since is not None:
        next_try = row.visible_at or now
        yield Wait("unreadable", to_datetime(next_try) if next_try > now else None)


class JobFilter(NamedTuple):
    """The jobs that match every member that is set.

    Attributes:
        paused: Only paused jobs, and those of `paused_tasks`.
    """

    states: Collection[RowState]
    name: str | None = None
    tag: str | None = None
    key: str | None = None
    paused: bool = False
    paused_tasks: Collection[str] = ()

    def accepts(self, row: Row) -> bool:
        return (
            row.state in self.states
            and self.name in (None, row.name)
            and self.tag in (None, row.tag)
            and self.key in (None, row.key)
            and (not self.paused or row.is_paused or row.name in self.paused_tasks)
        )


class JobDetails(NamedTuple):
    """A stored job's row, and what that means at one moment.

    Attributes:
        trigger: None for a one-shot job, and for code that this process lacks.
        limit: The task's limit, as its workers have announced it.
    """

    row: Row
    status: Status
    waits: tuple[Wait, ...]
    trigger: Recurring | None
    limit: Limit | None
    is_task_paused: bool

    @property
    def expires_at(self) -> Micros | None:
        """When a waiting one-shot job becomes too late to start, if it has a `max_lateness`."""
        row = self.row
        if row.max_lateness is None or row.state != "pending" or row.series is not None:
            return None
        has_begun = row.has_steps or Notes.of(row).was_interrupted
        return None if has_begun else row.due_at + row.max_lateness

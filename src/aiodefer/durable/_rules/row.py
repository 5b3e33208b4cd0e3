"""A job as the store holds it, and the snapshot that users see."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from aiodefer._checks import MAX_SECONDS, show
from aiodefer._log import Subject
from aiodefer._policy import JobProgress, Recurring
from aiodefer._policy.limit import MAX_PRIORITY
from aiodefer._policy.timescales import (
    END_OF_TIME,
    Micros,
    seconds_to_micros,
    to_datetime,
    to_micros,
)
from aiodefer._state.states import JobState

from .payloads import Arguments, load_progress

# Two states are the trace of a job that is over:
#   cancelled  it was removed during a run, and holds its key until that run has ended
#   finished   a series has run out, and declaring it again unchanged must not restart it
RowState: TypeAlias = Literal["pending", "running", "failed", "cancelled", "finished"]
# The states of the jobs that `jobs()` lists by default, and that can be changed.
LISTED_STATES: tuple[RowState, ...] = ("pending", "running", "failed")

WaitsFor: TypeAlias = Literal["sleep", "signal", "children"]

MAX_LAPSES = 3
# Ids from here up are never drawn. They are damage, or stand in for one that is yet to be drawn.
MAX_ID = 2**62

START_OF_TIME = to_micros(datetime.min.replace(tzinfo=UTC))

# Arguments can be a mebibyte, so this stands in for arguments that have not changed.
SAME_ARGS = ""

# The columns that say what a job calls.
_CALL = ("name", "args", "limit_group")

# How `last_error` begins in a row that must fail. Unlike the damage, it survives a write.
DAMAGED = "[damaged] "


class Row(NamedTuple):
    """One row of `aiodefer_jobs`. docs/schema.md describes the columns."""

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
    worker: str | None = None
    started_at: Micros | None = None
    is_awaited: bool = False
    priority: int = 0
    tag: str | None = None
    trace: str | None = None
    limit_group: str | None = None
    budget: str | None = None
    is_paused: bool = False
    run_now_at: Micros | None = None
    must_interrupt: bool = False
    snoozed_until: Micros | None = None
    failed_at: Micros | None = None
    progress: str | None = None
    has_steps: bool = False
    has_signals: bool = False
    waits_for: WaitsFor | None = None
    waits_on: str | None = None
    next_call: str | None = None
    parent_id: int | None = None
    parent_step: str | None = None

    @property
    def slot(self) -> Micros:
        """A series' slot, or when a one-shot job was due for its first attempt."""
        return self.due_at if self.slot_at is None else self.slot_at

    @property
    def is_extra_run(self) -> bool:
        """Whether the row stands for a run that `run_now` has added to its series."""
        return self.run_now_at is not None and self.series is not None

    @property
    def slot_of_run(self) -> Micros:
        return self.run_now_at if self.run_now_at is not None and self.series else self.slot

    @property
    def awaits_resume(self) -> bool:
        """Whether a pause keeps the job from starting. `run_now` allows one attempt."""
        if not self.is_paused:
            return False
        is_retry = self.series is not None and self.attempts > self.lapses_if_claimed
        return self.run_now_at != self.due_at or is_retry

    @property
    def subject(self) -> Subject:
        return Subject(self.name, self.key, self.id, self.attempts or None)

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def is_leased(self) -> bool:
        return self.state in ("running", "cancelled")

    @property
    def is_withdrawn(self) -> bool:
        """Whether the job was cancelled, replaced or deleted in mid-run, never to start again."""
        return self.state == "cancelled" or not self.may_retry

    @property
    def has_step_rows(self) -> bool:
        return self.has_steps or self.has_signals

    def with_call_of(self, other: "Row") -> "Row":
        """The row of a series with the other's call for this slot, and its own afterwards."""
        own, theirs = ({name: getattr(row, name) for name in _CALL} for row in (self, other))
        return self._replace(**theirs, next_call=None if own == theirs else json.dumps(own))

    def after_slot(self) -> "Row":
        """The row of a series without the steps of its slot, and with any call that has waited."""
        call = json.loads(self.next_call or "{}")
        return self._replace(
            has_steps=False,
            has_signals=False,
            waits_for=None,
            waits_on=None,
            next_call=None,
            **call,
        )

    def as_one_shot(self) -> "Row":
        """The row of a series as a job that ends with its present slot."""
        return self._replace(series=None, is_behind=False, run_now_at=None, next_call=None)

    @property
    def is_damaged(self) -> bool:
        return self.last_error is not None and self.last_error.startswith(DAMAGED)

    @property
    def is_suspect(self) -> bool:
        """Whether one more lapse fails the job, which may be what has been killing its workers."""
        return self.lapses == MAX_LAPSES - 1

    @property
    def lapses_if_claimed(self) -> int:
        """The lapses that a claim would record. To claim a running row is to find a lapse."""
        return self.lapses + (self.state == "running")


# Far enough inside each column's type that no rule's arithmetic can overflow it.
_TIMES = range(START_OF_TIME, END_OF_TIME + seconds_to_micros(2 * MAX_SECONDS))
_COUNTS = range(2**62)
_RANGES = {
    **dict.fromkeys(("id", "parent_id"), range(-(2**63), 2**63)),
    **dict.fromkeys(("due_at", "visible_at", "first_call_at", "slot_at", "started_at"), _TIMES),
    **dict.fromkeys(("token", "attempts", "runs", "max_lateness"), _COUNTS),
    "lapses": range(2**30),
    "priority": range(-MAX_PRIORITY, MAX_PRIORITY + 1),
    **dict.fromkeys(("run_now_at", "snoozed_until", "failed_at"), _TIMES),
}
_FLAGS = {name for name, default in Row._field_defaults.items() if isinstance(default, bool)}
_CHOICES = {"state": get_args(RowState), "waits_for": get_args(WaitsFor)}
# For each column: its name, its range if it holds a number, and whether it may be null.
_COLUMNS = [
    (name, _RANGES.get(name), name == "key" or Row._field_defaults.get(name, ...) is None)
    for name in Row._fields
]


def row_from_columns(values: Sequence[object]) -> Row:
    """The row with these raw values, in the order of `Row._fields`. Never raises.

    A value that aiodefer cannot have written gets a harmless stand-in, and the row `is_damaged`.
    Text that is not UTF-8 may be given as bytes, or with surrogate escapes.
    """
    fields: list[Any] = list(values)
    problems = []
    for index, (name, numbers, is_optional) in enumerate(_COLUMNS[: len(fields)]):
        value = fields[index]
        if value is None:
            is_sound = is_optional
        elif numbers is not None:
            is_sound = type(value) is int and value in numbers
        elif name in _FLAGS:
            is_sound, fields[index] = value in (0, 1), value != 0
        elif name in _CHOICES:
            is_sound = value in _CHOICES[name]
        else:
            is_sound = type(value) is str and to_storable(value) == value
        if not is_sound:
            problems.append(f"{name} is {show(value)}")
            fields[index] = _stand_in(name, value)
    row = Row(*fields)
    if row.is_leased and row.visible_at is None:
        problems.append("its lease has no end")
        row = row._replace(visible_at=0)
    if not (row.may_retry or row.token):
        problems.append("it is withdrawn in mid-run, but has never been claimed")
    if row.series is not None and row.slot_at is None and row.state != "finished":
        problems.append("its series has no slot")
    return row._replace(last_error=DAMAGED + ", ".join(problems)) if problems else row


def _stand_in(name: str, value: object) -> object:
    if name == "state":
        return "pending"
    if name in ("id", "due_at", "visible_at"):
        return 0
    if name in _RANGES or name in _FLAGS or name in _CHOICES:
        return Row._field_defaults[name]
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return to_storable(str(value))


def to_storable(text: str) -> str:
    """`text`, with what a database cannot hold escaped: NULs and lone surrogates."""
    text = text.replace("\0", "\\x00")
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True, slots=True)
class StoredJob:
    """A stored job, as it was when it was read.

    Attributes:
        id: Unique in its store, and never used again.
        name: The name of its task.
        key: Its key, if it has one.
        args: Its positional arguments, restored to their annotated types. They are plain JSON
            values if this process does not know the task, or if they no longer fit it.
        state: `pending`, `running` or `failed`; `cancelled` while the run of a removed job goes on;
            or `expired` for a series that had no slot left when it was scheduled.
        due_at: When its current or next attempt is due, in UTC. The last instant of the year 9999
            while it waits for children, or for a signal with no timeout.
        attempts: How many attempts have begun. For a series, those of the current slot.
        last_error: The type and message of the last failure, and of its causes.
        tag: Its tag, if it has one.
        priority: From -5 to 5. The higher goes first.
        paused: Whether `pause` holds it. A paused task does not show here.
        trigger: A series' trigger. None for a one-shot job, and for code that this process lacks.
        kwargs: Its keyword arguments, restored as `args` are.
        progress: What its run last reported. It can be `poll_interval` old.
    """

    id: int
    name: str
    key: str | None
    args: tuple[Any, ...]
    state: JobState
    due_at: datetime
    attempts: int
    last_error: str | None
    tag: str | None = None
    priority: int = 0
    paused: bool = False
    trigger: Recurring | None = field(default=None, hash=False)
    kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    progress: JobProgress | None = field(default=None, hash=False)

    def _subject(self) -> Subject:
        return Subject(self.name, self.key, self.id, self.attempts or None)

    @classmethod
    def _from_row(cls, row: Row, arguments: Arguments, trigger: Recurring | None) -> "StoredJob":
        return cls(
            id=row.id,
            name=row.name,
            key=row.key,
            args=arguments.args,
            state=JobState("expired" if row.state == "finished" else row.state),
            due_at=to_datetime(row.due_at),
            attempts=row.attempts,
            last_error=row.last_error,
            tag=row.tag,
            priority=row.priority,
            paused=row.is_paused and row.is_live,
            trigger=trigger,
            kwargs=arguments.kwargs,
            progress=load_progress(row.progress),
        )


@dataclass(frozen=True, slots=True)
class StoreStatistics:
    """What a store holds now, and what this process has seen leave it. May gain members.

    Attributes:
        pending: Jobs that wait for their time, a worker, their key or a retry.
        running: Jobs under a lease, lapsed or not.
        failed: Jobs that are kept after their last attempt.
        due: The pending jobs whose time has come.
        lateness: For how many seconds the oldest due job has been due.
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

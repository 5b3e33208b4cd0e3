"""One attempt at a job, from its admission to its end."""

from __future__ import annotations

from contextvars import Context, ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from aiodefer._log import Subject
from aiodefer.timers._timeline import Entry, Timer

from .deadlines import to_wall
from .job import Job, Occurrence, OwnedOptions, Owner, Work


@dataclass(slots=True, init=False, repr=False, eq=False)
class Attempt(Timer):
    """One attempt at some work, or one call of `on_error`. As a timer, it awaits its timeout.

    It is admitted, and later `is_over`. The other flags are requests that reach it on the way.
    Any of them may be set together, none is ever cleared, and an interrupt outranks a timeout.
    """

    _entry: Entry[Any] | None
    job: Job[Any]
    work: Work
    options: OwnedOptions  # As they were when it was admitted.
    number: int
    next_number: int  # Set if its work is pending again.
    deadline: float
    started_at: float
    known_slot_at: datetime | None
    executor: Executor
    is_over: bool
    is_in_thread: bool  # Its callback is. That can outlast the attempt.
    is_last: bool  # No retry may follow.
    is_interrupted: bool
    is_stopping: bool  # It awaits `stop`, which therefore cannot wait for it.

    # The executor's own, some of types that it alone knows.
    is_timed_out: bool
    is_in_task: bool  # From its task's first step to its last.
    context: Context | None
    task: Any
    pool: Any
    run: Any  # What `current_run()` has handed out.

    def may_begin(self) -> bool:
        """Asked last thing before the callback. If not, the attempt has been interrupted."""
        options = self.options
        if not options.is_plain:
            if options.keeper is not None and not options.keeper.may_begin():
                self.job.cancel(interrupt=True)
            if options.limit is not None:
                options.owner.note_begin(self)
        return not self.is_interrupted

    @property
    def slot_at(self) -> datetime:
        # Kept and handed on, since the wall clock may step between two attempts.
        if self.known_slot_at is None:
            keeper, work = self.options.keeper, self.work
            slot = work.slot if type(work) is Occurrence else self.deadline
            kept = None if keeper is None else keeper.describe().slot_at
            self.known_slot_at = kept or to_wall(slot, self.options.owner.anchor)
        return self.known_slot_at

    @property
    def is_lingering(self) -> bool:
        return self.is_over and self.is_in_thread

    @property
    def subject(self) -> Subject:
        return self.job._subject(self.number)

    def __repr__(self) -> str:
        return f"<Run {self.number} of job {self.job._id} {self.job.name!r}>"


class Executor:
    """Whatever carries out an attempt. By itself it runs nothing, so has nothing to cut short."""

    def interrupt(self, attempt: Attempt) -> None:
        """Cut it short. From any thread."""


def new_attempt(job: Job[Any], work: Work, now: float, executor: Executor) -> Attempt:
    """A function, since an `__init__` costs twice as much."""
    attempt = Attempt()
    attempt.job = job
    attempt.work = work
    attempt.deadline = work._deadline
    attempt.executor = executor
    attempt.options = work._options
    attempt.started_at = now
    if (previous := work._attempt) is None:
        attempt.number, attempt.known_slot_at = 1, None
    else:
        attempt.number, attempt.known_slot_at = previous.next_number, previous.known_slot_at
    attempt._entry = attempt.task = attempt.pool = attempt.context = attempt.run = None
    attempt.is_over = attempt.is_in_thread = attempt.is_in_task = attempt.is_last = False
    attempt.is_interrupted = attempt.is_stopping = attempt.is_timed_out = False
    return attempt


def stand_in_for(failed: Attempt) -> Attempt:
    """An attempt that looks like `failed`, but is not over: for the call of its `on_error`."""
    attempt = new_attempt(failed.job, failed.work, failed.started_at, failed.executor)
    attempt.number, attempt.deadline = failed.number, failed.deadline
    attempt.known_slot_at = failed.slot_at
    return attempt


CURRENT_ATTEMPT: ContextVar[Attempt | None] = ContextVar("aiodefer.current_run", default=None)


def calling_attempt(owner: Owner) -> Attempt | None:
    """The unfinished attempt of this table that the caller is part of, if any."""
    attempt = CURRENT_ATTEMPT.get()
    if attempt is None or attempt.is_over or attempt.job._options.owner is not owner:
        return None
    return attempt


def attempts_of(job: Job[Any]) -> list[Attempt]:
    """Those that are in progress."""
    latest = (work._attempt for work in job._works())
    return [attempt for attempt in latest if attempt is not None and not attempt.is_over]

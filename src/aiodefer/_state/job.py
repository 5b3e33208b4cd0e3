"""A job, and the occurrences of its series.

These are data, which this package alone changes. `Job` is also the user's handle, so its fields are
underscored, and its methods ask its `Owner`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from contextvars import Context
from datetime import datetime
from itertools import count
from types import TracebackType
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, cast

from aiodefer._callbacks import name_of
from aiodefer._checks import Duration, to_moment
from aiodefer._clock import WallAnchor
from aiodefer._errors import JobCancelledError, JobExpiredError
from aiodefer._log import Subject
from aiodefer._options import Options
from aiodefer._policy import Debounce, JobProgress, Recurring, Wait
from aiodefer.timers._timeline import TiedTimer, Timer

from .deadlines import WallDeadline, to_monotonic, to_wall
from .series import Series
from .states import CANCELLED, EXPIRED, PENDING, RUNNING, JobState

T_co = TypeVar("T_co", covariant=True)

# Its trigger, or else its last delay if it has had one.
Timing: TypeAlias = "float | Debounce | Series[Occurrence] | None"

_next_id = count(1).__next__


class Owner(Protocol):
    """What a job asks of its table."""

    @property
    def anchor(self) -> WallAnchor: ...

    def cancel(self, job: Job[Any], interrupt: bool) -> bool: ...

    def reschedule(self, job: Job[Any], moment: float | datetime) -> bool: ...

    def reset(self, job: Job[Any]) -> bool: ...

    def pause(self, job: Job[Any]) -> bool: ...

    def resume(self, job: Job[Any]) -> bool: ...

    def run_now(self, job: Job[Any]) -> bool: ...

    def is_paused(self, job: Job[Any]) -> bool: ...

    def explain(self, job: Job[Any]) -> tuple[Wait, ...]: ...

    def note_begin(self, attempt: Any) -> None: ...

    def report(self, attempt: Any, progress: JobProgress) -> None: ...

    def wait_for(self, job: Job[Any]) -> Awaitable[None]: ...

    def future_of(self, job: Job[Any]) -> Future[Any]: ...


class OwnedOptions(Options):
    """Options, and the table of their jobs: a slot for that in each job would cost more."""

    __slots__ = ("line", "owner", "progress", "roster")

    owner: Owner
    line: Any  # Of its key, once it has joined one. A key's hash may change while its job waits.
    progress: JobProgress | None  # Of a one-shot job. Once it is set, no other job shares these.
    roster: Any  # The `Roster` of the scope or map that owns its job, or None.


class Work(Timer):
    """One call of a callback, with its retries: a one-shot job, or one run of a series."""

    __slots__ = (
        "_args",
        "_attempt",
        "_callback",
        "_context",
        "_deadline",
        "_id",
        "_options",
        "_state",
    )

    _id: int
    _state: JobState
    _callback: Callable[..., Any] | str  # Once it has been let go, only its name is left.
    _args: tuple[Any, ...]
    _context: Context | None  # None stands for an empty one, and saves its 64 bytes.
    _options: OwnedOptions
    _deadline: float
    _attempt: Any  # The latest `Attempt`, or None.

    def _let_go(self) -> object:
        """Give up the user's objects. They are returned, so that the caller says when they die."""
        call = self._callback, self._args, self._context
        self._callback = name_of(self._callback)
        self._args = ()
        self._context = self._attempt = None
        return call


class Failure(NamedTuple):
    """An error, with the traceback that it had before any waiter raised it again."""

    error: Exception
    traceback: TracebackType | None


class Job(Work, Generic[T_co]):
    """A scheduled callback, or a whole series of runs of one. Made by `Scheduler.schedule`.

    The job goes on whether or not you keep this handle. Its plain methods work from any thread.
    """

    __slots__ = ("_next", "_outcome", "_previous", "_timing")

    _timing: Timing
    _outcome: object
    _next: Job[Any] | None  # Its neighbours in a ring, until it is retired.
    _previous: Job[Any] | None

    @property
    def id(self) -> int:
        """A number that no other job in this process has. Later jobs have larger ones."""
        return self._id

    @property
    def name(self) -> str:
        """The `name` option, or else the callback's qualified name."""
        if (name := self._options.name) is not None:
            return name
        return name_of(self._callback)

    @property
    def key(self) -> Hashable | None:
        """The `key` option."""
        options = self._options
        return options.key if options.keeper is None else options.keeper.subject.key

    @property
    def tag(self) -> Hashable | None:
        """The `tag` option."""
        options = self._options
        return options.tag if options.keeper is None else options.keeper.describe().tag

    @property
    def trigger(self) -> Debounce | Recurring | None:
        """Its `Debounce`, or the trigger of its series. None for a delay or a datetime."""
        if (keeper := self._options.keeper) is not None:
            return keeper.describe().trigger
        timing = self._timing
        if type(timing) is Series:
            return timing.trigger
        return timing if type(timing) is Debounce else None

    @property
    def paused(self) -> bool:
        """Whether `pause` holds it. A pause of its whole scheduler does not show here."""
        return self._options.owner.is_paused(self)

    @property
    def progress(self) -> JobProgress | None:
        """What its run last passed to `current_run().report`. A series forgets it at each slot."""
        if (keeper := self._options.keeper) is not None:
            return keeper.describe().progress
        return self._timing.progress if type(self._timing) is Series else self._options.progress

    @property
    def state(self) -> JobState:
        """Where the job is in its life."""
        return self._state

    @property
    def callback(self) -> Callable[..., Any] | None:
        """What it calls. None once it has ended, unless a stop reported it."""
        callback = self._callback
        return None if isinstance(callback, str) else callback

    @property
    def args(self) -> tuple[Any, ...]:
        """The callback's arguments. Let go together with the callback."""
        return self._args

    @property
    def due_at(self) -> datetime:
        """When its next run is due, or else when its last one was, in UTC."""
        if (keeper := self._options.keeper) is not None:
            return keeper.describe().due_at
        return to_wall(self._next_deadline(), self._options.owner.anchor)

    @property
    def remaining(self) -> float:
        """Seconds until `due_at`. Zero once that has passed, or the job has ended."""
        clock, deadline = self._options.owner.anchor.clock, self._next_deadline()
        if self._has_ended() or (self._state is RUNNING and type(self._timing) is not Series):
            return 0.0
        if type(deadline) is WallDeadline:
            return max(0.0, (deadline.instant - clock.now()).total_seconds())
        return max(0.0, deadline - clock.monotonic())

    def explain(self) -> tuple[Wait, ...]:
        """Every reason why the job has not started, as things stand now.

        There is none for a job that is running, has ended, or is about to start.
        """
        return self._options.owner.explain(self)

    def cancel(self, *, interrupt: bool = False) -> bool:
        """Cancel the job, and say who won the race.

        True means that the job is now cancelled and no attempt will start. A one-shot job that
        is running answers False and goes on, without further retries, unless `interrupt` is
        set: that cancels the run as well. A series ends either way.

        For a job without a key, this also works in a signal handler and in `__del__`.
        """
        return self._options.owner.cancel(self, interrupt)

    def reschedule(self, when: Duration | datetime) -> bool:
        """Move the job to a delay from now, or to an aware datetime. False unless it is pending.

        Raises:
            TypeError: The job is a series.
        """
        self._refuse_series("rescheduled")
        return self._options.owner.reschedule(self, to_moment(when, "when"))

    def reset(self) -> bool:
        """Start its last delay again, from now, as for an idle timeout. False unless pending.

        Raises:
            TypeError: The job has had no delay, or is a series.
        """
        return self._options.owner.reset(self)

    def pause(self) -> bool:
        """Start no run of it until `resume`. A run in progress goes on. False if it has ended."""
        return self._options.owner.pause(self)

    def resume(self) -> bool:
        """End a pause. False if it has ended.

        A one-shot job that has fallen due runs. A series skips the slots that have passed.
        """
        return self._options.owner.resume(self)

    def run_now(self) -> bool:
        """Make it due now, even if it is paused. False if it has ended, or a run is unfinished.

        A series gets one more run, which moves no slot and does not count toward `times`.
        """
        return self._options.owner.run_now(self)

    async def result(self) -> T_co:
        """Wait for the job to end, and return what its callback returned.

        Any number of tasks may wait, at any time. Cancelling one of them spares the job.

        Raises:
            JobCancelledError: The job was cancelled.
            JobExpiredError: The job expired.
            Exception: Whatever the callback raised.
        """
        if not self._has_ended():
            await self._options.owner.wait_for(self)
        if (error := self._error) is not None:
            raise error
        return cast(T_co, self._outcome)

    def future(self) -> Future[T_co]:
        """The outcome of `result()`, for threads. The future cannot be cancelled."""
        return self._options.owner.future_of(self)

    def __repr__(self) -> str:
        key = "" if self.key is None else f" key={self.key!r}"
        due = f" in {self.remaining:.3f}s" if self._state is PENDING else ""
        paused = ", paused" if self.paused else ""
        return f"<Job {self._id} {self.name!r}{key} {self._state}{due}{paused}>"

    @property
    def _error(self) -> Exception | None:
        """What `result()` raises, once the job has ended."""
        last = None
        if type(outcome := self._outcome) is Failure:
            last = outcome.error.with_traceback(outcome.traceback)
        error: Exception
        if self._state is CANCELLED:
            error = JobCancelledError(f"job {self.name!r} was cancelled")
        elif self._state is EXPIRED:
            error = JobExpiredError(f"job {self.name!r} expired before it could run")
        else:
            return last
        error.__cause__ = last
        return error

    def _has_ended(self) -> bool:
        state = self._state
        return state is not PENDING and state is not RUNNING

    def _subject(self, attempt: int | None = None) -> Subject:
        keeper = self._options.keeper
        return Subject(self.name, self.key, self._id, attempt) if keeper is None else keeper.subject

    def _works(self) -> tuple[Work, ...]:
        """Whatever may have an attempt for this job: itself, or the occurrences of its series."""
        return tuple(self._timing.occurrences.copy()) if type(self._timing) is Series else (self,)

    def _next_deadline(self) -> float:
        if type(self._timing) is Series:
            for work in self._works():
                if work._state is PENDING:
                    return work._deadline
        return self._deadline

    def _sort_key(self) -> tuple[float, int]:
        return to_monotonic(self._next_deadline(), self._options.owner.anchor), self._id

    def _refuse_series(self, verb: str) -> None:
        if type(self._timing) is Series:
            raise TypeError(
                f"job {self.name!r} follows {self._timing.trigger!r}, and a series cannot be "
                f"{verb}; schedule it again with a key and on_conflict='replace'"
            )


def new_job(
    callback: Callable[..., Any],
    args: tuple[Any, ...],
    context: Context | None,
    options: OwnedOptions,
    timing: Timing,
    deadline: float,
) -> Job[Any]:
    """A job that is in no table yet. A function, since an `__init__` costs twice as much."""
    job: Job[Any] = Job()
    job._id = _next_id()
    job._state = PENDING
    job._callback = callback
    job._args = args
    job._context = context or None
    job._options = options
    job._timing = timing
    job._deadline = deadline
    job._entry = job._attempt = job._outcome = job._next = job._previous = None
    return job


class Occurrence(Work, TiedTimer):
    """One slot's run, with its retries. Users see only its job."""

    __slots__ = ("_serial", "job", "series", "slot")

    def __init__(
        self, job: Job[Any], series: Series[Occurrence], deadline: float, slot: float
    ) -> None:
        super().__init__()
        self.job = job
        self.series = series
        self.slot = slot  # Its deadline, but for jitter.
        self._id = job._id
        self._state = PENDING
        self._deadline = deadline
        self._attempt = None
        self.take_call()

    def take_call(self) -> None:
        """Follow its job, whose call `on_conflict="update"` can change."""
        job = self.job
        self._callback, self._args = job._callback, job._args
        self._context, self._options = job._context, job._options


def job_of(work: Work) -> Job[Any]:
    return work.job if type(work) is Occurrence else work  # type: ignore[return-value]


def on_stop_of(work: Work) -> str:
    """The `on_stop` rule that applies to `work`: its option, or else its trigger's default."""
    if not isinstance(work, Job) or type(work._timing) is Series:
        return "drop"
    return work._options.on_stop or ("flush" if type(work._timing) is Debounce else "wait")

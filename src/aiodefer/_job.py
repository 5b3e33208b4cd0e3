"""The handle that `schedule` returns."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextvars import Context
from datetime import datetime
from itertools import count
from math import inf
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from ._callbacks import name_of
from ._checks import Duration, to_moment
from ._errors import JobCancelledError, JobExpiredError
from ._policy import Debounce
from ._run import calling_run
from ._series import Series
from ._work import CANCELLED, EXPIRED, OPEN, PENDING, RUNNING, Failure, JobState, Work

if TYPE_CHECKING:
    from ._ledger import Ledger
    from ._options import Options

T_co = TypeVar("T_co", covariant=True)

_next_id = count(1).__next__


class Job(Work, Generic[T_co]):
    """A scheduled callback, or a whole series of runs of one. Made by `Scheduler.schedule`.

    The job goes on whether or not you keep this handle. Its plain methods work from any thread.
    """

    __slots__ = ("_outcome", "_when")

    _when: float | Debounce | Series | None  # Its trigger, or else its last delay if it had one.
    _outcome: object

    @property
    def id(self) -> int:
        """A number that no other job in this process has. Later jobs have larger ones."""
        return self._id

    @property
    def name(self) -> str:
        """The `name` option, or else the callback's qualified name."""
        if (name := self._options.name) is not None:
            return name
        callback = self._callback
        return callback if isinstance(callback, str) else name_of(callback)

    @property
    def key(self) -> Hashable | None:
        """The `key` option."""
        return self._options.key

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
        with self._ledger.lock:
            work = self._next_work()
            return work._instant or self._ledger.calendar.to_wall(work._deadline)

    @property
    def remaining(self) -> float:
        """Seconds until `due_at`. Zero once that has passed, or the job has ended."""
        clock = self._ledger.clock
        with self._ledger.lock:
            work = self._next_work()
            if self._has_ended() or (self._state is RUNNING and type(self._when) is not Series):
                return 0.0
            if work._instant is not None:
                return max(0.0, (work._instant - clock.now()).total_seconds())
            return max(0.0, work._deadline - clock.monotonic())

    def cancel(self, *, interrupt: bool = False) -> bool:
        """Cancel the job, and say who won the race.

        True means that the job is now cancelled and no attempt will start. A one-shot job that
        is running answers False and goes on, without further retries, unless `interrupt` is
        set: that cancels the run as well. A series ends either way.

        For a job without a key, this also works in a signal handler and in `__del__`.
        """
        return self._options.ledger.cancel(self, interrupt=interrupt)

    def reschedule(self, when: Duration | datetime) -> bool:
        """Move the job to a delay from now, or to an aware datetime. False unless it is pending.

        Raises:
            TypeError: The job is a series.
        """
        self._refuse_series("rescheduled")
        moment = to_moment(when, "when")
        ledger = self._ledger
        with ledger.lock:
            if self._state is not PENDING:
                return False
            if isinstance(moment, datetime):
                ledger.retime(self, inf, moment)
            else:
                ledger.retime(self, ledger.monotonic() + moment, None)
                if type(self._when) is not Debounce:
                    self._when = moment
            return True

    def reset(self) -> bool:
        """Start its last delay again, from now, as for an idle timeout. False unless pending.

        Raises:
            TypeError: The job has had no delay, or is a series.
        """
        ledger = self._options.ledger
        try:
            ledger.lock.acquire()  # Half the cost of `with`; servers reset on every message.
            delay = self._when
            if type(delay) is float or type(delay) is int:
                deadline = ledger.monotonic() + delay
            else:
                deadline = self._deadline_of_another_call()
            if self._state is not PENDING:
                return False
            if deadline >= self._deadline and self._instant is None and ledger.phase is OPEN:
                self._deadline = deadline  # What `retime` does for a postponement.
                ledger.tally.rescheduled += 1
            else:
                ledger.retime(self, deadline, None)
            return True
        finally:
            try:  # noqa: SIM105
                ledger.lock.release()
            except RuntimeError:  # Ctrl-C came while it waited for the lock.
                pass

    async def result(self) -> T_co:
        """Wait for the job to end, and return what its callback returned.

        Any number of tasks may wait, at any time. Cancelling one of them spares the job.

        Raises:
            JobCancelledError: The job was cancelled.
            JobExpiredError: The job expired.
            Exception: Whatever the callback raised.
        """
        if not self._has_ended():
            run = calling_run(self._ledger)
            if run is not None and run._job is self:
                raise RuntimeError(
                    f"job {self.name!r} cannot wait for its own result, which would never come; "
                    "await it from outside the job"
                )
            await self._ledger.waiters.wait(self, self._has_ended)
        if (error := self._error) is not None:
            raise error
        return cast(T_co, self._outcome)

    def future(self) -> Future[T_co]:
        """The outcome of `result()`, for threads. The future cannot be cancelled."""
        return self._ledger.waiters.future(self)

    def __repr__(self) -> str:
        key = "" if self.key is None else f" key={self.key!r}"
        due = f" in {self.remaining:.3f}s" if self._state is PENDING else ""
        return f"<Job {self._id} {self.name!r}{key} {self._state}{due}>"

    @property
    def _ledger(self) -> Ledger:
        return self._options.ledger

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

    def _works(self) -> tuple[Work, ...]:
        """Whatever may have a run for this job: itself, or the occurrences of its series."""
        return tuple(self._when.occurrences) if type(self._when) is Series else (self,)

    def _next_work(self) -> Work:
        if type(self._when) is Series:
            waiting = (work for work in self._works() if work._state is PENDING)
            return next(waiting, self)
        return self

    def _sort_key(self) -> tuple[float, int]:
        work = self._next_work()
        deadline, instant = work._deadline, work._instant
        if deadline == inf and instant is not None:
            deadline = self._ledger.calendar.to_monotonic(instant)
        return deadline, self._id

    def _refuse_series(self, verb: str) -> None:
        if type(self._when) is Series:
            raise TypeError(
                f"job {self.name!r} follows {self._when.trigger!r}, and a series cannot be "
                f"{verb}; schedule it again with a key and on_conflict='replace'"
            )

    def _deadline_of_another_call(self) -> float:
        self._refuse_series("reset")
        if type(self._when) is not Debounce:
            raise TypeError(
                f"job {self.name!r} was scheduled for a datetime, so it has no delay to start "
                "again; use job.reschedule(delay)"
            )
        now = self._ledger.monotonic()
        line = self._ledger.keys.get(self.key)
        if line is None or self._run is not None:  # Its burst is over.
            return self._when._deadline(now, now)
        return self._when._deadline(line.first_call, now)


def new_job(
    callback: Callable[..., Any],
    args: tuple[Any, ...],
    context: Context,
    options: Options,
    when: float | Debounce | Series | None,
    deadline: float,
    instant: datetime | None,
) -> Job[Any]:
    """A function, because a call of it takes half as long as a call of an `__init__`."""
    job: Job[Any] = Job()
    job._id = _next_id()
    job._state = PENDING
    job._callback = callback
    job._args = args
    job._context = context or None
    job._options = options
    job._when = when
    job._deadline = deadline
    job._instant = instant
    job._entry = job._run = job._outcome = None
    return job

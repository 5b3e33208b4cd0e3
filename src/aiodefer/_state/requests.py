"""The changes that callers ask of a job, from any thread: to move, pause or cancel it."""

from collections.abc import Awaitable, Hashable
from concurrent.futures import Future
from copy import copy
from datetime import datetime
from math import inf
from typing import Any

from aiodefer._clock import WallAnchor
from aiodefer._policy import Debounce, JobProgress, Wait

from .attempt import Attempt, attempts_of, calling_attempt
from .deadlines import WallDeadline, to_monotonic
from .indexes import Keys, Tags
from .job import Job
from .series import Series
from .states import (
    CANCELLED,
    HELD,
    ONE_ATTEMPT,
    OPEN,
    PENDING,
    RUNNING,
)
from .table import JobTable
from .waits import explain_job


class Requests:
    """The `Owner` of a table's jobs."""

    def __init__(self, table: JobTable) -> None:
        self._table = table

    @property
    def anchor(self) -> WallAnchor:
        return self._table.anchor

    def explain(self, job: Job[Any]) -> tuple[Wait, ...]:
        return explain_job(self._table, job)

    # Changes of time.

    def reschedule(self, job: Job[Any], moment: float | datetime) -> bool:
        table = self._table
        with table.lock:
            if job._state is not PENDING:
                return False
            if isinstance(moment, datetime):
                self.retime(job, WallDeadline(moment))
            else:
                timing = job._timing if type(job._timing) is Debounce else moment
                self.retime(job, table.monotonic() + moment)
                job._timing = timing
            return True

    def reset(self, job: Job[Any]) -> bool:
        table = self._table
        with table.lock:
            delay = job._timing
            if type(delay) is float or type(delay) is int:
                deadline = table.monotonic() + delay
            else:
                deadline = self._deadline_of_another_call(job)
            if job._state is not PENDING:
                return False
            self.retime(job, deadline)
            return True

    def retime(self, job: Job[Any], deadline: float) -> None:
        """Needs the lock."""
        table = self._table
        # A postponed job stays where it is. The dispatcher notices when the old time comes,
        # which is soon enough except for a drain.
        if not job._deadline <= deadline < inf or table.phase is not OPEN:
            table.inbox.post(job, table.needed_by(deadline))
        job._deadline = deadline
        table.counters.rescheduled += 1

    def _deadline_of_another_call(self, job: Job[Any]) -> float:
        table = self._table
        job._refuse_series("reset")
        if type(job._timing) is not Debounce:
            raise TypeError(
                f"job {job.name!r} was scheduled for a datetime, so it has no delay to start "
                "again; use job.reschedule(delay)"
            )
        now = table.monotonic()
        return job._timing._deadline(now if job._attempt else job._options.line.first_call, now)

    # Pausing. The dispatcher takes its mail under the lock, so a job can be posted before it is
    # changed, and then needs no mending.

    def pause(self, job: Job[Any]) -> bool:
        table = self._table
        with table.lock:
            table.inbox.post(job)
            if (state := job._state) is not PENDING and state is not RUNNING:
                return False
            table.paused[job] = HELD
            return True

    def resume(self, job: Job[Any]) -> bool:
        table = self._table
        with table.lock:
            if job in table.paused:
                for work in {job, *job._works()}:
                    table.inbox.post(work)
                if type(job._timing) is Series:
                    job._timing.resumed_at = table.monotonic()
                table.paused.pop(job, None)
            return not job._has_ended()

    def run_now(self, job: Job[Any]) -> bool:
        table, series = self._table, job._timing
        with table.lock:
            now = table.monotonic()
            table.inbox.post(job)
            if job._state is not PENDING:
                return False
            if type(series) is Series:
                if series.is_run_asked or series.is_closed or series.is_busy():
                    return False
                series.is_run_asked = True
            elif job in table.paused or to_monotonic(job._deadline, table.anchor) > now:
                job._deadline = now  # Otherwise it is due already, and keeps its place.
            if job in table.paused:
                table.paused[job] = ONE_ATTEMPT
            return True

    def is_paused(self, job: Job[Any]) -> bool:
        return job in self._table.paused

    def pause_all(self, is_paused: bool) -> None:
        with self._table.lock:
            self._table.is_paused = is_paused
            self._table.inbox.ring()

    def note_begin(self, attempt: Attempt) -> None:
        """Count a start when its callback is called, which on a busy loop is after admission."""
        with self._table.lock:
            self._table.groups.begin(attempt, self._table.monotonic())

    def report(self, attempt: Attempt, progress: JobProgress) -> None:
        """Keep a run's report, unless the run is over and only its thread goes on."""
        job = attempt.job
        with self._table.lock:
            if attempt.is_over:
                return
            if (keeper := job._options.keeper) is not None:
                keeper.note_progress(progress)
            elif type(job._timing) is Series:
                job._timing.progress = progress
            else:
                if job._options.progress is None:
                    job._options = copy(job._options)
                job._options.progress = progress

    # Cancelling.

    def cancel(self, job: Job[Any], interrupt: bool) -> bool:
        table = self._table
        with table.lock:
            released = self.withdraw(job, interrupt)
        if not table.inbox.is_open:
            self.follow_up_without_loop()
        return released is not None

    def cancel_each(self, index: Keys | Tags, name: Hashable, interrupt: bool) -> list[bool]:
        """`cancel` the jobs of one key or one tag, all at once."""
        with self._table.lock:
            released = [self.withdraw(job, interrupt) for job in index.jobs_of(name)]
        self.follow_up_without_loop()
        return [each is not None for each in released]

    def follow_up_without_loop(self) -> None:
        """Do a dispatcher's part for the cancellations that found none."""
        table = self._table
        while table.inbox.cancellations:
            with table.lock:
                if table.inbox.is_open or not table.inbox.cancellations:
                    return
                job = table.inbox.cancellations[0]
                if is_unheard := bool(table.events.listeners) and job._next is not None:
                    table.unheard.append(job)
            table.interrupt_attempts(job)
            table.retire(job, keep_call=is_unheard or job._next is None)
            with table.lock:  # Only now, so that after a Ctrl-C the next caller does it again.
                if table.inbox.cancellations and table.inbox.cancellations[0] is job:
                    table.inbox.cancellations.popleft()

    def withdraw(self, job: Job[Any], interrupt: bool) -> object | None:
        """Needs the lock. None if the job was not cancelled, or else what it released."""
        table = self._table
        may_be_quiet = type(job._timing) is not Series and job._options.limit is None
        if job._options.roster in table.waiters.signals:
            may_be_quiet = False  # Its scope or map is waiting, and has to hear of this.
        try:
            if may_be_quiet and (released := table.end_quietly(job, PENDING, CANCELLED)):
                if not job._options.is_plain:
                    table.leave_indexes(job)
                table.inbox.post_cancellation(job, False)  # The loop need not even wake.
                return released
            was_pending = table.move(job, PENDING, CANCELLED, "cancelled")
            if not (was_pending or self._withdraw_running(job, interrupt)):
                return None
            table.inbox.post_cancellation(job, True)
        except BaseException:
            self.mend(job)
            raise
        return ()

    def _withdraw_running(self, job: Job[Any], interrupt: bool) -> bool:
        if job._state is not RUNNING:
            return False
        attempts = attempts_of(job)
        for attempt in attempts:
            attempt.is_last = True
        if not (interrupt or type(job._timing) is Series):
            return False
        if not self._table.move(job, RUNNING, CANCELLED, "cancelled"):
            return False
        for attempt in attempts:
            attempt.is_interrupted |= interrupt
        return True

    def mend(self, job: Job[Any]) -> None:
        """Finish whatever change of `job` an exception has cut short."""
        table = self._table
        with table.lock:
            if job._state is PENDING and job._next is not None:
                table.post(job)
            elif job._state in (PENDING, CANCELLED):
                table.leave_indexes(job)
            if job._state is CANCELLED:
                table.inbox.post_cancellation(job, True)

    # Waiting.

    def wait_for(self, job: Job[Any]) -> Awaitable[None]:
        if (caller := calling_attempt(self)) is not None and caller.job is job:
            raise RuntimeError(
                f"job {job.name!r} cannot wait for its own result, which would never come; "
                "await it from outside the job"
            )
        return self._table.waiters.wait(job, job._has_ended)

    def future_of(self, job: Job[Any]) -> Future[Any]:
        return self._table.waiters.future(job)

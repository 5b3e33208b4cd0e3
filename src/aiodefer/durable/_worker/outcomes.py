"""Whether a claim may run, what its run came to, and who is told."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from aiodefer._callbacks import THREAD, contain, is_fatal
from aiodefer._errors import JobCancelledError, SchedulerClosedError
from aiodefer._job import Job
from aiodefer._scheduler import Scheduler
from aiodefer._work import OPEN, JobState
from aiodefer.durable._rules.claims import Outcome, Verdict, describe
from aiodefer.durable._rules.row import MAX_LAPSES, Micros, Row, StoredJob, span
from aiodefer.durable._rules.series import trigger_of
from aiodefer.durable._tasks import Task, Tasks

from .leases import Lease

ErrorHandler: TypeAlias = Callable[[StoredJob, Exception], object]

logger = logging.getLogger("aiodefer")


def admit(claim: Row, tasks: Tasks, now: Micros) -> tuple[Task, tuple[Any, ...]] | Verdict:
    """What to call for `claim`, or else why nothing is called."""
    if claim.state == "cancelled":
        return Verdict(claim, Outcome.RELEASED)  # Its worker died before it could clear the row.
    task = tasks.by_name[claim.name]
    try:
        if claim.series is not None:
            trigger_of(claim)
        args = task.codec.decode(claim.args)
    except Exception as error:
        return Verdict(claim, Outcome.UNREADABLE, error, describe(error))
    if claim.lapses >= MAX_LAPSES:
        lapsed = RuntimeError(
            f"its lease lapsed {MAX_LAPSES} times, so it may be killing or freezing its workers; "
            "look for crashes, memory limits and code that blocks the loop, then retry it"
        )
        return Verdict(claim, Outcome.FAILED, lapsed, describe(lapsed))
    if claim.max_lateness is not None and now - claim.due_at > claim.max_lateness:
        return Verdict(claim, Outcome.EXPIRED)
    return task, args


def judge(lease: Lease, task: Task, job: Job[Any]) -> Verdict:
    """The verdict on a claim, now that the `job` which ran it has ended."""
    claim = lease.claim
    if job.state is JobState.succeeded:
        return Verdict(claim, Outcome.SUCCEEDED)
    if job.state is not JobState.failed or (error := job._error) is None:
        if not lease.is_given_up and job._ledger.phase is OPEN:
            # Neither the worker nor a stop did this. Released, it would do the same for ever.
            error = JobCancelledError(
                "the run was interrupted through current_run().job, which stands for one attempt; "
                "to end a stored job, call `await jobs.cancel(key)` and return"
            )
            return Verdict(claim, Outcome.FAILED, error, describe(error))
        # Without the lapse, a task that blocks the loop for most of a lease would run for ever.
        return Verdict(claim, Outcome.LAPSED if lease.was_neglected else Outcome.RELEASED)
    if _has_ended_the_program(job, error):
        return Verdict(claim, Outcome.LAPSED)  # Ctrl-C lands in whichever task is running.
    # An attempt that died with its worker is repeated, and uses up none of the retries.
    attempt, retry_in = claim.attempts - claim.lapses, None
    try:
        if task.retry is not None and task.retry._allows(attempt, error):
            retry_in = task.retry._wait_after(attempt)
    except Exception:
        logger.exception("The retry predicate of task %r raised, so it gets no retry", task.name)
    return Verdict(claim, Outcome.FAILED, error, describe(error), retry_in)


def _has_ended_the_program(job: Job[Any], error: Exception) -> bool:
    """Whether `error` is the core's wrapper around an exit that was raised on the loop."""
    cause = error.__cause__
    return (
        cause is not None
        and is_fatal(cause)
        and job._options.place is not THREAD
        and error.args == contain(cause, job.name).args
    )


class Reporter:
    """Counts, logs and calls `on_error`, once the store has taken a verdict."""

    def __init__(self, tasks: Tasks, on_error: ErrorHandler | None) -> None:
        self.succeeded = 0
        self.expired = 0
        self.on_error = on_error
        self._tasks = tasks

    def report(self, verdict: Verdict, row: Row | None, now: Micros, handlers: Scheduler) -> None:
        """`row` is as the verdict left it, or None if the verdict was fenced out."""
        claim, outcome, error = verdict.claim, verdict.outcome, verdict.error
        if row is None:
            if outcome not in (Outcome.RELEASED, Outcome.LAPSED):
                logger.warning(
                    "%s was no longer this worker's when it ended, so its outcome (%s) is ignored",
                    *(label(claim), outcome.name.lower()),
                    exc_info=error,
                )
        elif outcome is Outcome.SUCCEEDED:
            self.succeeded += 1
        elif outcome is Outcome.RELEASED and row.state == "pending":
            logger.info("%s was released, and will run again", label(claim))
        elif outcome is Outcome.EXPIRED:
            self.expired += 1
            logger.warning(
                "%s was dropped: it was %.3f s late, which is more than its max_lateness",
                *(label(claim), (now - claim.due_at) / span(1)),
            )
        elif error is not None:
            if row.state == "pending" and row.attempts == claim.attempts:
                logger.info("%s will be retried after %s", label(claim), verdict.last_error)
            else:
                self._report_failure(claim, row, error, handlers)

    def _report_failure(self, claim: Row, row: Row, error: Exception, handlers: Scheduler) -> None:
        if self.on_error is not None:
            # The run that failed: the row of a series has moved on to its next slot by now.
            failed = claim._replace(
                state="pending" if row.state == "pending" else "failed", last_error=row.last_error
            )
            with suppress(SchedulerClosedError):
                job = self._tasks.snapshot(failed)
                handlers.schedule_threadsafe(0, self.on_error, job, error, inline=True)
                return
        logger.error("%s failed", label(claim), exc_info=error)


def label(row: Row) -> str:
    return f"Stored job {row.id} {row.name!r}"

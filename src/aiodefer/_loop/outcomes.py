"""What becomes of work that has not succeeded: another attempt, a report, or a line in the log."""

from dataclasses import dataclass
from datetime import datetime

from aiodefer._callbacks import contain, fatal_part, is_fatal
from aiodefer._checks import show
from aiodefer._log import logger
from aiodefer._policy.retry import wait_before_retry
from aiodefer._policy.snooze import snooze_in
from aiodefer._runtime import Host
from aiodefer._state.attempt import Attempt, Executor, new_attempt
from aiodefer._state.deadlines import WallDeadline
from aiodefer._state.job import Failure, Job, Work, job_of
from aiodefer._state.progress import Progress
from aiodefer._state.states import CLOSED, PENDING
from aiodefer._state.table import JobTable

from .error_handlers import ErrorHandlers, OnError


@dataclass(eq=False)
class Outcomes:
    _table: JobTable
    _progress: Progress
    _host: Host
    _handlers: ErrorHandlers
    _on_error: OnError | None

    def record_failure(self, attempt: Attempt, raised: BaseException | None) -> None:
        """End an attempt that raised, timed out or was interrupted."""
        if is_exit := raised is not None and is_fatal(raised):
            self._host.propagate(fatal_part(raised))
        if attempt.is_interrupted:
            self._progress.abandon(attempt)
            log_late_error(attempt, raised)
            return
        if attempt.is_timed_out or raised is None:
            error: Exception = _timeout_error(attempt, raised)
        else:
            error = contain(raised, attempt.job.name)
        keeper, subject = attempt.options.keeper, attempt.subject
        if keeper is not None:
            keeper.note_failure(error, is_exit=is_exit)
        elif (snooze := snooze_in(error)) is not None:
            delay, table = snooze.delay, self._table
            if isinstance(delay, datetime):
                deadline: float = WallDeadline(max(delay, table.clock.now()))  # It is not late.
            else:
                deadline = table.monotonic() + delay
            self._progress.snooze(attempt, deadline, hold_limit=snooze.hold_limit)
            return
        wait = None if is_exit else self._wait_before_retry(attempt, error)

        state = self._progress.fail(attempt, error, wait)
        self._table.events.deliver()
        if state is None:
            log_late_error(attempt, raised)  # An interrupt has come after all, and outranks it.
        elif state is PENDING:
            logger.info("%s will be retried after %s", subject, show(error))
        elif _is_reported_elsewhere(attempt) or (is_exit and not attempt.is_timed_out):
            self._progress.note_reported(attempt)
        else:
            self._handlers.report(self._on_error, attempt, attempt.job, error)
        if keeper is not None and attempt.is_lingering:
            logger.warning(
                "%s has passed its timeout of %g s, but a thread cannot be stopped, so it keeps "
                "its lease and its key until it returns; have it check cancel_requested",
                subject,
                attempt.options.timeout,
            )

    def fail_series(self, job: Job[object], raised: BaseException) -> None:
        """End a series whose trigger has failed. To `on_error`, the search was an attempt."""
        error, now = contain(raised, job.name), self._table.monotonic()
        attempt = new_attempt(job, job, now, Executor())
        attempt.deadline, attempt.is_over = now, True
        if self._progress.fail_series(attempt, error):
            self._table.events.deliver()
            self._handlers.report(self._on_error, attempt, job, error)

    def expire_if_late(self, work: Work) -> bool:
        """Drop pending work that is past its `max_lateness`. False if it is not."""
        job = job_of(work)
        previous, failure = work._attempt, job._outcome
        if (lateness := self._progress.expire(work)) is None:
            return False
        logger.warning(
            "%s was dropped: it was %.3f s late, and max_lateness is %g s",
            job._subject(1 if previous is None else previous.next_number),
            lateness,
            work._options.max_lateness,
            exc_info=failure.error if previous is not None and type(failure) is Failure else None,
        )
        self._table.events.deliver()
        if work is job:
            self._table.retire(job)
        return True

    def _wait_before_retry(self, attempt: Attempt, error: Exception) -> float | None:
        if attempt.is_last or self._table.phase is CLOSED:
            return None
        try:
            retry = attempt.options.retry
            return wait_before_retry(retry, attempt.number, error, attempt.subject)
        except BaseException as exit:
            self._host.propagate(fatal_part(exit))
            return None


def _is_reported_elsewhere(attempt: Attempt) -> bool:
    """Whether the attempt's failure is for its keeper to report, or for a map's consumer to see."""
    roster = attempt.options.roster
    return attempt.options.keeper is not None or (roster is not None and roster.ended is not None)


def _timeout_error(attempt: Attempt, cause: BaseException | None) -> TimeoutError:
    timeout = attempt.options.timeout
    error = TimeoutError(
        f"job {attempt.job.name!r} did not finish within its timeout of {timeout:g} s"
    )
    error.__cause__ = cause  # Its traceback shows where the callback had got to.
    return error


def log_late_error(attempt: Attempt, error: BaseException | None) -> None:
    """For an error that comes when the attempt has its outcome already. From any thread."""
    if isinstance(error, Exception) and snooze_in(error) is None:
        logger.error("%s raised after it was cut short", attempt.subject, exc_info=error)

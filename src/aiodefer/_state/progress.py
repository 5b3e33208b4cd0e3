"""The changes that the loop makes: an attempt ends, a series takes a slot, a stop cancels."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any

from aiodefer.timers._timeline import disarm

from .admission import lateness_past_limit
from .attempt import Attempt, attempts_of
from .deadlines import WallDeadline, to_monotonic
from .events import EventKind, new_event
from .job import Failure, Job, Occurrence, Work
from .series import Series
from .states import (
    CANCELLED,
    CLOSED,
    DRAINING,
    EXPIRED,
    FAILED,
    PENDING,
    RUNNING,
    SUCCEEDED,
    JobState,
)
from .table import JobTable

# A year's suspend may skip millions of slots. The statistics count them all.
_MAX_SKIP_EVENTS = 1000


class Progress:
    """For one session, and its loop's thread."""

    def __init__(self, table: JobTable) -> None:
        self._table = table
        self._is_closed = False

    def pin(self, work: Work, awaited: float, monotonic: float) -> bool:
        """Give a wall deadline its monotonic time. False if `work` no longer has that deadline."""
        assert type(awaited) is WallDeadline
        pinned = WallDeadline(awaited.instant, monotonic)
        with self._table.lock:
            if work._deadline is not awaited:
                return False
            work._deadline = pinned
            return True

    # Work that will not run.

    def expire(self, work: Work) -> float | None:
        """Drop pending work that is past its `max_lateness`. Returns its lateness, if it was."""
        table = self._table
        with table.lock:
            if (lateness := lateness_past_limit(work, table.monotonic())) is None:
                return None
            if isinstance(work, Job):
                return lateness if table.move(work, PENDING, EXPIRED, "expired") else None
        assert type(work) is Occurrence
        self.skip_occurrence(work, is_too_late=True)
        return lateness

    def cancel_for_stop(self, job: Job[Any], *, running_too: bool) -> list[Attempt] | None:
        """Returns the attempts that are to be interrupted, or None if the job is spared."""
        table = self._table
        with table.lock:
            if table.move(job, PENDING, CANCELLED, "cancelled"):
                return []
            attempts = attempts_of(job) if running_too else []
            others = [attempt for attempt in attempts if not attempt.is_stopping]
            if not running_too or (attempts != others and type(job._timing) is not Series):
                return None
            if not table.move(job, RUNNING, CANCELLED, "cancelled"):
                return None
            for attempt in others:
                attempt.is_interrupted = True
            return others

    def follow_up(self, cancelled: Iterable[Job[Any]], *, keep_call: bool = False) -> None:
        """Do the loop's part in the cancellation of these jobs."""
        table = self._table
        for job in cancelled:
            disarm(job)
            if job._next is None:
                continue  # It was retired on the spot.
            if type(job._timing) is Series:
                with table.lock:
                    pending = [each for each in job._timing.occurrences if each._state is PENDING]
                    _released = [self._remove_occurrence(each) for each in pending]
            if job._attempt is not None or type(job._timing) is Series:
                table.interrupt_attempts(job)
            if table.events.undelivered:
                table.events.deliver()
            if keep_call:
                table.retire(job, keep_call=True)
            else:
                self.retire_if_done(job)

    # The end of an attempt.

    def succeed(self, attempt: Attempt, value: object) -> None:
        table, job = self._table, attempt.job
        if attempt.work is not job:
            self._succeed_in_series(attempt, value)
            return
        with table.lock:
            _failure, job._outcome = job._outcome, value
            if (keeper := job._options.keeper) is not None:
                keeper.note_success(value)
            is_unindexed = job._options.is_plain or keeper is not None
            if is_unindexed and (_released := table.end_quietly(job, RUNNING, SUCCEEDED)):
                attempt.is_over = True
                if keeper is not None:
                    keeper.note_vacated()
                return
            has_won = table.move(job, RUNNING, SUCCEEDED, None)
            table.close_attempt(attempt)
            if not has_won:
                return
            if table.events.listeners:
                table.record_end("succeeded", attempt)
            else:
                _released = table.release(job)
                if not (table.waiters.signals or table.waiters.futures):
                    return
        table.events.deliver()
        table.retire(job)

    def fail(self, attempt: Attempt, error: Exception, wait: float | None) -> JobState | None:
        """Pending if it is retried after `wait`, else failed. None if a `cancel` has won.

        After a failure, the caller must see to `note_reported`.
        """
        table, job, work = self._table, attempt.job, attempt.work
        with table.lock:
            _released = job._outcome, work._callback, work._args, work._context
            job._outcome = Failure(error, error.__traceback__)
            deadline = None if wait is None else table.monotonic() + wait
            if (state := self._put_back(attempt, deadline, attempt.number + 1, FAILED)) is None:
                return None
            if type(work) is Occurrence:
                work.series.final_state = FAILED
                work.series.reporting += state is FAILED
                if state is FAILED and work.series.has_run_its_course():
                    # Now, so that `on_error` finds the key free, as for a one-shot job.
                    table.move(job, PENDING, FAILED, None)
            table.counters.failed_runs += 1
            table.counters.retries += state is PENDING
            table.record_end("retrying" if state is PENDING else "failed", attempt, error)
            return state

    def snooze(self, attempt: Attempt, deadline: float, *, hold_limit: bool) -> None:
        table, job, work = self._table, attempt.job, attempt.work
        with table.lock:
            _released = work._callback, work._args, work._context
            if hold_limit and (group := table.groups.holders.get(attempt)) is not None:
                group.budget.hold(to_monotonic(deadline, table.anchor))
            table.record_end("snoozed", attempt)
            attempt.is_last |= self._is_closed  # It called `stop`, and nothing would run it again.
            has_ended = self._put_back(attempt, deadline, attempt.number, CANCELLED) is CANCELLED
        table.events.deliver()
        if has_ended:
            self.retire_if_done(job)

    def _put_back(
        self, attempt: Attempt, deadline: float | None, next_number: int, otherwise: JobState
    ) -> JobState | None:
        """Close `attempt`, and make its work pending until `deadline` if it may go again.

        Returns the state that this gave the work, or None if a `cancel` had ended it.
        """
        table, job, work = self._table, attempt.job, attempt.work
        kind: EventKind | None = "cancelled" if otherwise is CANCELLED else None
        if (roster := job._options.roster) is not None and roster.is_closed:
            attempt.is_last = True
        goes_again = deadline is not None and not attempt.is_last
        attempt.next_number, attempt.known_slot_at = next_number, attempt.slot_at
        if type(work) is Occurrence:
            goes_again = goes_again and not job._has_ended()
            self._leave_running(work, is_over=not goes_again)
        elif goes_again and table.move(job, RUNNING, PENDING, None):
            # Again: a signal handler may have cancelled before the move.
            goes_again = not (attempt.is_last and table.move(job, PENDING, otherwise, kind))
        elif goes_again or not table.move(job, RUNNING, otherwise, kind):
            table.close_attempt(attempt)
            return None
        table.close_attempt(attempt)
        if not goes_again or deadline is None:
            return otherwise
        work._deadline = deadline
        table.post(work)
        return PENDING

    def abandon(self, attempt: Attempt) -> None:
        """Close an interrupted attempt. Whoever interrupted it has ended its job."""
        table = self._table
        with table.lock:
            table.close_attempt(attempt)
            if type(attempt.work) is Occurrence:
                _released = self._remove_occurrence(attempt.work)
        if type(attempt.work) is Occurrence:
            self.retire_if_done(attempt.job)

    def note_reported(self, attempt: Attempt) -> None:
        """`on_error` or the log has had the failure of `attempt`."""
        if type(series := attempt.job._timing) is Series:
            series.reporting -= 1
        self.retire_if_done(attempt.job)

    def retire_if_done(self, job: Job[Any]) -> None:
        """A series that has ended keeps its call for as long as a run may yet be reported."""
        if not job._has_ended():
            return
        if type(series := job._timing) is Series and (series.occurrences or series.reporting):
            self._table.waiters.notify_ended(job)
        else:
            self._table.retire(job)

    # Its thread. These two are called from there.

    def enter_thread(self, attempt: Attempt) -> bool:
        """From a worker thread, before the callback. False if the attempt was cut short first."""
        with self._table.lock:
            attempt.is_in_thread = not (attempt.is_over or attempt.is_interrupted)
            return attempt.is_in_thread

    def leave_thread(self, attempt: Attempt) -> bool:
        """From a worker thread, after the callback. False if it has outlived the attempt."""
        table = self._table
        with table.lock:
            attempt.is_in_thread = False
            if not attempt.is_over:
                return True
            table.lingering.discard(attempt)
            table.vacate(attempt)
            if type(attempt.work) is Occurrence:
                attempt.work.series.lingering -= 1
                table.post(attempt.job)
        table.inbox.ring()
        return False

    # Series.

    def add_occurrence(self, job: Job[Any], deadline: float, slot: float) -> Work | None:
        """None if the series has ended."""
        series = job._timing
        assert type(series) is Series
        with self._table.lock:
            if job._has_ended():
                return None
            series.add(occurrence := Occurrence(job, series, deadline, slot), is_extra=False)
            return occurrence

    def take_requests(self, job: Job[Any]) -> tuple[Work | None, float | None]:
        """What callers have asked of a series: the run for `run_now`, and when it was resumed."""
        series, extra = job._timing, None
        assert type(series) is Series
        with self._table.lock:
            if series.is_run_asked and not job._has_ended():
                now = self._table.monotonic()
                series.add(extra := Occurrence(job, series, now, now), is_extra=True)
            resumed_at, series.resumed_at, series.is_run_asked = series.resumed_at, None, False
        return extra, resumed_at

    def skip_slots(self, job: Job[Any], slots: int, *, is_too_late: bool = False) -> None:
        table = self._table
        with table.lock:
            if not job._has_ended():
                table.counters.skipped += slots
                if table.events.listeners:
                    count = min(slots, _MAX_SKIP_EVENTS)
                    events = [new_event("skipped", job) for _ in range(count)]
                    if is_too_late:
                        events[0].__dict__["_is_too_late"] = True
                    table.events.undelivered += events

    def skip_occurrence(self, occurrence: Occurrence, *, is_too_late: bool = False) -> None:
        with self._table.lock:
            _released = self._remove_occurrence(occurrence)
            self.skip_slots(occurrence.job, 1, is_too_late=is_too_late)

    def await_slot(self, job: Job[Any], deadline: float) -> None:
        with self._table.lock:
            job._deadline = deadline

    def drop_occurrence(self, occurrence: Occurrence) -> None:
        with self._table.lock:
            occurrence.series.has_lost_a_run = True
            _released = self._remove_occurrence(occurrence)

    def end_series(self, job: Job[Any], final: JobState) -> bool:
        table = self._table
        with table.lock:
            return table.move(job, PENDING, final, "expired" if final is EXPIRED else None)

    def fail_series(self, attempt: Attempt, error: Exception) -> bool:
        """For want of a next slot. If it ends the job, the caller must see to `note_reported`."""
        table, job = self._table, attempt.job
        assert type(job._timing) is Series
        with table.lock:
            if not table.move(job, PENDING, FAILED, None):
                return False
            _released, job._outcome = job._outcome, Failure(error, error.__traceback__)
            job._timing.reporting += 1
            table.record_end("failed", attempt, error)
            return True

    def _succeed_in_series(self, attempt: Attempt, value: object) -> None:
        table, job, occurrence = self._table, attempt.job, attempt.work
        assert type(occurrence) is Occurrence
        with table.lock:
            _last_outcome, job._outcome = job._outcome, value
            table.close_attempt(attempt)
            occurrence.series.final_state = SUCCEEDED
            _released = self._leave_running(occurrence, is_over=True)
            table.record_end("succeeded", attempt)
        table.events.deliver()
        self.retire_if_done(job)

    def _leave_running(self, occurrence: Occurrence, *, is_over: bool) -> object:
        series = occurrence.series
        series.running -= 1
        if not series.running:
            self._table.move(occurrence.job, RUNNING, PENDING, None)
        if is_over:
            return self._remove_occurrence(occurrence)
        occurrence._state = PENDING
        occurrence.take_call()
        return None

    def _remove_occurrence(self, occurrence: Occurrence) -> object:
        disarm(occurrence)
        occurrence.series.remove(occurrence)
        occurrence._state = EXPIRED
        self._table.post(occurrence.job)
        # A context that the callback handed on still leads here, by way of its attempt.
        return occurrence._let_go()

    # The stop.

    def begin_stop(self, *, drain: bool) -> None:
        """From any thread."""
        table = self._table
        with table.lock:
            if table.phase is not CLOSED and not self._is_closed:  # Or it is another's turn.
                table.phase = DRAINING if drain else CLOSED

    def close(self, being_reported: Collection[Job[Any]]) -> None:
        """Leave the table without a dispatcher, and with nothing left for one to do."""
        table = self._table
        with table.lock:
            self._is_closed, table.inbox.is_open = True, False
            table.pools = {}
            _released, table.inbox.arrivals = table.inbox.arrivals, []
            cancelled = table.inbox.take_cancellations(len(table.inbox.cancellations))
        self.follow_up(cancelled)
        with table.lock:
            table.inbox.groups.clear()
            table.groups.forget_idle(table.monotonic())
        # An exit can be raised in the loop's own bookkeeping, anywhere after a job's end.
        for jobs in table.walk_in_steps():
            ended = [job for job in jobs if job._has_ended()]
            with table.lock:
                for job in ended:
                    table.leave_indexes(job)
            self.follow_up(job for job in ended if job not in being_reported)
        table.waiters.notify_all_ended()
        table.waiters.notify(table)

    def note_task_end(self) -> None:
        """The stop may be waiting for a task that has just ended."""
        self._table.inbox.ring_from_loop()
        self._table.waiters.notify(self)

    def wait_until(self, condition: Callable[[], bool]) -> Awaitable[None]:
        """It is checked whenever a task ends, once a stop has begun."""
        return self._table.waiters.wait(self, condition)

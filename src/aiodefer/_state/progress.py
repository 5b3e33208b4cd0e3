"""The changes that the loop makes: an attempt starts and ends, a series takes a slot."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from enum import Enum
from typing import Any

from aiodefer.timers._timeline import Entry, disarm

from .deadlines import WallDeadline
from .events import new_event
from .job import (
    Attempt,
    Executor,
    Failure,
    Job,
    Occurrence,
    OwnedOptions,
    Work,
    new_attempt,
)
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
# Rounding between the two clocks is no lateness.
_ROUNDING = 1e-6


class Obstacle(Enum):
    """Why work that fell due has not started."""

    GONE = "it is no longer pending, or nothing may start"
    MOVED = "it has another deadline now, or other options"
    TURN = "it waits for its key or its series, in no timer; whoever frees that posts it"
    LATE = "it is past its max_lateness"
    ROOM = "its pool is full"


class Progress:
    """For one session, and its loop's thread."""

    def __init__(self, table: JobTable) -> None:
        self._table = table
        self._is_closed = False

    # Before an attempt.

    def pin(self, work: Work, awaited: float, monotonic: float) -> bool:
        """Give a wall deadline its monotonic time. False if `work` no longer has that deadline."""
        assert type(awaited) is WallDeadline
        pinned = WallDeadline(awaited.instant, monotonic)
        with self._table.lock:
            if work._deadline is not awaited:
                return False
            work._deadline = pinned
            return True

    def start(
        self, work: Work, deadline: float, options: OwnedOptions, has_room: bool, executor: Executor
    ) -> Attempt | Obstacle:
        """Admit an attempt at `work`, which fell due at `deadline`, if nothing is in its way.

        `has_room` is about the pool of `options`, which a debounce may have replaced since.
        """
        table = self._table
        job: Job[Any] = work.job if type(work) is Occurrence else work  # type: ignore[assignment]
        with table.lock:
            if work._state is not PENDING or table.phase is CLOSED:
                return Obstacle.GONE
            if work._deadline != deadline or work._options is not options:
                return Obstacle.MOVED
            line = None
            if type(work) is Occurrence and (job._has_ended() or not work.series.may_start(work)):
                return Obstacle.TURN
            if options.key is not None:
                line = table.keys.lines[options.key]
                if line.holder is not None or line.jobs[0] is not job:
                    return Obstacle.TURN
            limit = options.max_lateness
            if limit is not None and table.monotonic() - deadline > limit + _ROUNDING:
                return Obstacle.LATE
            if not has_room:
                return Obstacle.ROOM
            if not (attempts := self.start_all([(deadline, 0, work)], executor)):
                return Obstacle.GONE  # A signal handler has just cancelled it.
            if line is not None:
                line.holder = attempts[0]
            return attempts[0]

    def start_all(self, due: Iterable[Entry[Work]], executor: Executor) -> list[Attempt]:
        """Admit work that nothing can hold back, unless it has been cancelled or moved."""
        table, attempts = self._table, []
        counts, counters, events = table.counts, table.counters, table.events
        with table.lock:
            if table.phase is CLOSED:
                return []
            now, lateness = table.monotonic(), counters.lateness.unsorted
            for entry in due:
                job = work = entry[2]
                if type(work) is Occurrence:
                    job = work.job
                attempt = new_attempt(job, work, executor)  # type: ignore[arg-type]
                # As in `move`, there is no call between the test and the counters.
                if work._state is not PENDING or attempt.deadline != entry[0]:
                    continue
                if job._state is PENDING:
                    job._state = RUNNING
                    counts[PENDING] -= 1
                    counts[RUNNING] += 1
                elif job._state is not RUNNING:
                    continue
                work._attempt = attempt
                if job is not work:
                    work._state = RUNNING
                    work.series.note_start(work)  # type: ignore[attr-defined]
                attempts.append(attempt)
                lateness.append(now - entry[0])
            counters.runs += len(attempts)
            if events.listeners:
                events.undelivered += [new_event("started", each.job) for each in attempts]
        return attempts

    def expire(self, work: Work) -> float | None:
        """Drop pending work that is past its `max_lateness`. Returns its lateness, if it was."""
        table = self._table
        with table.lock:
            limit, lateness = work._options.max_lateness, table.monotonic() - work._deadline
            if limit is None or lateness <= limit + _ROUNDING:
                return None
            if isinstance(work, Job):
                return lateness if table.move(work, PENDING, EXPIRED, "expired") else None
            assert type(work) is Occurrence
            _released = self._remove_occurrence(work)
            self._count_skipped(work.job, 1)
            return lateness

    def cancel_for_stop(self, job: Job[Any], *, running_too: bool) -> list[Attempt] | None:
        """Returns the attempts that are to be interrupted, or None if the job is spared."""
        table = self._table
        with table.lock:
            if table.move(job, PENDING, CANCELLED, "cancelled"):
                return []
            attempts = job._attempts() if running_too else []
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

    # Its end.

    def succeed(self, attempt: Attempt, value: object) -> None:
        table, job = self._table, attempt.job
        if attempt.work is not job:
            self._succeed_in_series(attempt, value)
            return
        with table.lock:
            _failure, job._outcome = job._outcome, value
            has_won = table.move(job, RUNNING, SUCCEEDED, "succeeded")
            if job._options.is_plain:
                attempt.is_over = True  # It holds nothing.
            else:
                if (keeper := job._options.keeper) is not None:
                    keeper.note_success(value)
                table.close_attempt(attempt)
            if not has_won:
                return
            if not table.events.listeners:
                _released = table.release(job)
                if not (table.waiters.signals or table.waiters.futures):
                    return
        table.events.deliver()
        table.retire(job)

    def fail(self, attempt: Attempt, error: Exception, wait: float | None) -> JobState | None:
        """Pending if it is retried after `wait`, else failed. None if a `cancel` has won.

        After a failure, the caller must see to `note_reported`.
        """
        table = self._table
        job, work = attempt.job, attempt.work
        with table.lock:
            _released, job._outcome = job._outcome, Failure(error, error.__traceback__)
            may_retry = wait is not None and not attempt.is_last
            if type(work) is Occurrence:
                table.close_attempt(attempt)
                may_retry = may_retry and not job._has_ended()
                _released = _released, self._pause_series(work, FAILED, is_over=not may_retry)
                if not may_retry:
                    work.series.reporting += 1
                    if work.series.has_run_its_course():
                        # Now, so that `on_error` finds the key free, as for a one-shot job.
                        table.move(job, PENDING, FAILED, None)
            elif may_retry and table.move(job, RUNNING, PENDING, None):
                table.close_attempt(attempt)
                # Again: a signal handler may have cancelled before the move.
                if attempt.is_last and table.move(job, PENDING, FAILED, None):
                    may_retry = False
            elif table.move(job, RUNNING, FAILED, None):
                table.close_attempt(attempt)
                may_retry = False
            else:
                table.close_attempt(attempt)
                return None
            table.counters.failed_runs += 1
            table.record("retrying" if may_retry else "failed", job, error)
            if may_retry and wait is not None:
                work._deadline = table.monotonic() + wait
                table.counters.retries += 1
                table.post(work)
            return PENDING if may_retry else FAILED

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

    def add_occurrence(self, job: Job[Any], deadline: float | None, skipped: int) -> Work | None:
        """Enter what the series decided on a slot: a run at `deadline`, and slots not run."""
        assert type(job._timing) is Series
        with self._table.lock:
            if job._has_ended():
                return None
            self._count_skipped(job, skipped)
            if deadline is None:
                return None
            job._timing.add(occurrence := Occurrence(job, job._timing, deadline))
            return occurrence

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

    def _succeed_in_series(self, attempt: Attempt, value: object) -> None:
        table, job, occurrence = self._table, attempt.job, attempt.work
        assert type(occurrence) is Occurrence
        with table.lock:
            _last_outcome, job._outcome = job._outcome, value
            table.close_attempt(attempt)
            _released = self._pause_series(occurrence, SUCCEEDED, is_over=True)
            table.record("succeeded", job)
        table.events.deliver()
        self.retire_if_done(job)

    def _pause_series(self, occurrence: Occurrence, outcome: JobState, *, is_over: bool) -> object:
        series = occurrence.series
        series.final_state = outcome
        series.running -= 1
        if not series.running:
            self._table.move(occurrence.job, RUNNING, PENDING, None)
        if is_over:
            return self._remove_occurrence(occurrence)
        occurrence._state = PENDING
        return None

    def _remove_occurrence(self, occurrence: Occurrence) -> object:
        disarm(occurrence)
        occurrence.series.remove(occurrence)
        occurrence._state = EXPIRED
        self._table.post(occurrence.job)
        # A context that the callback handed on still leads here, by way of its attempt.
        return occurrence._let_go()

    def _count_skipped(self, job: Job[Any], slots: int) -> None:
        table = self._table
        table.counters.skipped += slots
        for _ in range(min(slots, _MAX_SKIP_EVENTS)):
            table.record("skipped", job)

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
            _released, table.inbox.arrivals = table.inbox.arrivals, []
            cancelled = table.inbox.take_cancellations(len(table.inbox.cancellations))
        self.follow_up(cancelled)
        # An exit can be raised in the loop's own bookkeeping, between a job's end and `retire`.
        for jobs in table.walk_in_steps():
            self.follow_up(job for job in jobs if job._has_ended() and job not in being_reported)

    def note_task_end(self) -> None:
        """The stop may be waiting for a task that has just ended."""
        self._table.inbox.ring_from_loop()
        self._table.waiters.notify(self)

    def wait_until(self, condition: Callable[[], bool]) -> Awaitable[None]:
        """It is checked whenever a task ends, once a stop has begun."""
        return self._table.waiters.wait(self, condition)

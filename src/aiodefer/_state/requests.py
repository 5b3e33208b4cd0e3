"""The changes that callers ask for, from any thread: to add a job, to move it, to cancel it."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import Future
from contextvars import Context
from datetime import datetime
from math import inf
from typing import Any, TypeAlias

from aiodefer._errors import SchedulerClosedError, SchedulerFullError
from aiodefer._policy import Debounce
from aiodefer._policy.conflict import key_conflict, newest_rival, resolve_conflict

from .deadlines import WallDeadline
from .job import (
    Job,
    OwnedOptions,
    calling_attempt,
)
from .keys import standing_of
from .series import Series
from .states import (
    CANCELLED,
    DRAINING,
    OPEN,
    PENDING,
    RUNNING,
)
from .table import JobTable

File: TypeAlias = Callable[[Job[Any]], None]


class Requests:
    """The `Owner` of a table's jobs."""

    def __init__(self, table: JobTable, max_pending: float) -> None:
        self.clock = table.clock
        self.anchor = table.anchor
        self._table = table
        self._max_pending = max_pending

    # Registration. Every check comes before the first change, so a refusal changes nothing.

    def add(self, job: Job[Any], file: File | None, always_fits: bool = False) -> Job[Any]:
        """Accept `job`. Returns it, or the job of its key that stands for it instead.

        On the loop, `file` puts it in a timer at once. Otherwise it is posted.
        """
        table = self._table
        try:
            with table.lock:
                if table.phase is not OPEN:
                    self._check_follow_up(job)
                if job._options.key is not None:
                    standing_in, _released = self._join_line(job, always_fits)
                    if standing_in is not job:
                        return standing_in
                elif table.counts[PENDING] >= self._max_pending and not always_fits:
                    raise self._full(job)
                table.enter(job)
                if file is None:
                    table.post(job)
                    return job
            file(job)
        except BaseException:
            self._mend(job)
            raise
        return job

    def merge(
        self,
        key: Hashable,
        trigger: Debounce,
        callback: Callable[..., Any],
        args: tuple[Any, ...],
        context: Context | None,
        options: OwnedOptions | None,
    ) -> Job[Any] | None:
        """Merge a call into the pending `Debounce` job of its key. None if there is none.

        With no `options`, only into a job that has the same: a coroutine, and nothing but its key.
        That is the usual call in a burst, which then need not build a job or its options.
        """
        table = self._table
        with table.lock:
            if (line := table.keys.lines.get(key)) is None or not line.jobs:
                return None
            job = line.jobs[-1]
            if job._state is not PENDING or type(job._timing) is not Debounce:
                return None
            if options is None:
                if not job._options.is_key_alone or table.phase is not OPEN:
                    return None
            elif options.place is not job._options.place:
                table.inbox.post(job)  # It may be waiting for the wrong pool.
            now = table.monotonic()
            if job._attempt is not None:  # It waits for a retry: this call begins a new burst.
                line.first_call, job._attempt, job._outcome = now, None, None
            self._retime(job, trigger._deadline(line.first_call, now))
            _released = job._callback, job._args, job._context
            job._callback = callback
            job._args = args
            job._context = context or None
            job._timing = trigger
            if options is not None:
                job._options = options
        return job

    def open(self, declared: Sequence[Job[Any]]) -> None:
        """Gain a dispatcher, and these series. Changes nothing if one of their keys is taken."""
        table = self._table
        with table.lock:
            for job in declared:
                rival = newest_rival(table.keys.jobs_of(job.key), standing_of)
                if rival is not None and job._options.on_conflict == "error":
                    raise key_conflict(job.key, repr(rival))
            table.phase = OPEN
            table.inbox.is_open = True
            holders = table.keys.holders()
            for job in table.walk():
                table.post(job)
            for job in declared:
                self.add(job, None, True)
        for attempt in holders:
            if attempt.is_interrupted:
                attempt.executor.interrupt(attempt)  # If its loop has closed, this frees its key.

    def _join_line(self, job: Job[Any], always_fits: bool) -> tuple[Job[Any], object]:
        """Returns `job` or the one that stands for it, and what the others have released."""
        table, options, timing = self._table, job._options, job._timing
        released: list[object] = []
        withdrawn: Sequence[Job[Any]] = ()
        is_debounce = type(timing) is Debounce
        if (line := table.keys.lines.get(options.key)) is not None:
            merge_into, kept, withdrawn, _ = resolve_conflict(
                options.key, options.on_conflict, is_debounce, line.jobs, standing_of, repr
            )
            if kept is not None:
                return kept, None
            if (old := merge_into) is not None:
                assert type(timing) is Debounce
                assert callable(job._callback)
                released += old._callback, old._args, old._context, old._options, old._outcome
                self.merge(options.key, timing, job._callback, job._args, job._context, options)
                return old, released
        if table.counts[PENDING] >= self._max_pending and not (always_fits or withdrawn):
            raise self._full(job)
        for other in withdrawn:
            released.append(self._withdraw(other, False))
        table.keys.join(options.key, job, table.monotonic() if is_debounce else None)
        return job, released

    def _check_follow_up(self, job: Job[Any]) -> None:
        if self._table.phase is not DRAINING:
            state = "is stopping or has stopped; start it again first, or schedule sooner"
        elif calling_attempt(self) is None or type(job._timing) is Series:
            state = (
                "is draining, and accepts only one-shot follow-ups from its own runs; "
                "stop whatever schedules jobs before you stop the scheduler"
            )
        else:
            return
        raise SchedulerClosedError(f"cannot schedule {job.name!r}: the scheduler {state}")

    def _full(self, job: Job[Any]) -> SchedulerFullError:
        return SchedulerFullError(
            f"cannot schedule {job.name!r}: the scheduler has reached max_pending="
            f"{self._max_pending}; try again when some jobs have run, or raise that limit"
        )

    # Changes of time.

    def reschedule(self, job: Job[Any], moment: float | datetime) -> bool:
        table = self._table
        with table.lock:
            if job._state is not PENDING:
                return False
            if isinstance(moment, datetime):
                self._retime(job, WallDeadline(moment))
            else:
                timing = job._timing if type(job._timing) is Debounce else moment
                self._retime(job, table.monotonic() + moment)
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
            self._retime(job, deadline)
            return True

    def _retime(self, job: Job[Any], deadline: float) -> None:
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
        now, line = table.monotonic(), table.keys.lines.get(job._options.key)
        is_burst_over = line is None or job._attempt is not None
        return job._timing._deadline(now if is_burst_over else line.first_call, now)  # type: ignore[union-attr]

    # Cancelling.

    def cancel(self, job: Job[Any], interrupt: bool) -> bool:
        table = self._table
        with table.lock:
            released = self._withdraw(job, interrupt)
        if not table.inbox.is_open:
            self.follow_up_without_loop()
        return released is not None

    def cancel_key(self, key: Hashable) -> bool:
        table = self._table
        with table.lock:
            released = [self._withdraw(job, False) for job in table.keys.jobs_of(key)]
        self.follow_up_without_loop()
        return bool(released) and None not in released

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

    def _withdraw(self, job: Job[Any], interrupt: bool) -> object | None:
        """The decision in `cancel`. None if the job was not cancelled, else what it released."""
        table = self._table
        waiters = table.waiters
        try:
            if not table.move(job, PENDING, CANCELLED, "cancelled"):
                if not self._withdraw_running(job, interrupt):
                    return None
            elif not (
                table.events.listeners
                or type(job._timing) is Series
                or table.phase is not OPEN
                or (waiters.signals and (job in waiters.signals or table in waiters.signals))
                or job in waiters.futures
            ):
                # Nobody has to be told, so the loop need not even wake.
                table.inbox.post_cancellation(job, False)
                return table.release(job)
            table.inbox.post_cancellation(job, True)
        except BaseException:
            self._mend(job)
            raise
        return ()

    def _withdraw_running(self, job: Job[Any], interrupt: bool) -> bool:
        if job._state is not RUNNING:
            return False
        attempts = job._attempts()
        for attempt in attempts:
            attempt.is_last = True
        if not (interrupt or type(job._timing) is Series):
            return False
        if not self._table.move(job, RUNNING, CANCELLED, "cancelled"):
            return False
        for attempt in attempts:
            attempt.is_interrupted |= interrupt
        return True

    def _mend(self, job: Job[Any]) -> None:
        """Finish whatever change of `job` an exception has cut short."""
        table = self._table
        with table.lock:
            if job._state is PENDING and job._next is not None:
                table.post(job)
            elif job._options.key is not None and job._state in (PENDING, CANCELLED):
                table.leave_line(job)
            if job._state is CANCELLED:
                table.inbox.post_cancellation(job, True)

    # Waiting.

    def wait_for(self, job: Job[Any]) -> Awaitable[None]:
        return self._table.waiters.wait(job, job._has_ended)

    def future_of(self, job: Job[Any]) -> Future[Any]:
        return self._table.waiters.future(job)

    async def join(self) -> None:
        table = self._table
        self.follow_up_without_loop()
        await table.waiters.wait(table, table.is_joinable)

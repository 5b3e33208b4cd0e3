"""Whether a registration is accepted, and what it does to the other jobs of its key."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from math import inf
from numbers import Real
from typing import Any, TypeAlias

from ._callbacks import name_of
from ._checks import MAX_SECONDS, Duration, show, to_moment
from ._errors import KeyConflictError, SchedulerClosedError, SchedulerFullError
from ._job import Job, new_job
from ._keys import Line
from ._ledger import Ledger
from ._options import JobOptions, Options
from ._policy import Cron, Debounce, Every, Recurring
from ._policy.slots import slots_of
from ._run import calling_run
from ._series import Series
from ._work import DRAINING, OPEN, PENDING

When: TypeAlias = Duration | datetime | Debounce | Every | Cron
File: TypeAlias = Callable[[Job[Any]], None]


class Intake:
    """Every check comes before the first change, so a refused call changes nothing."""

    def __init__(self, ledger: Ledger, max_pending: float) -> None:
        self._ledger = ledger
        self._max_pending = max_pending

    def register(
        self,
        when: When,
        callback: Callable[..., Any],
        args: tuple[Any, ...],
        given: JobOptions,
        file: File,
    ) -> Job[Any]:
        """Accept a call of `schedule`. `file` hands a new job to the dispatcher."""
        ledger = self._ledger
        if type(when) is Debounce:
            return self._debounce(when, callback, args, ledger.options_for(callback, given), file)
        checked = _check_when(when, callback)
        job = self.build(checked, callback, args, ledger.options_for(callback, given))
        return self.accept(job, file)

    def build(
        self,
        when: float | datetime | Recurring,
        callback: Callable[..., Any],
        args: tuple[Any, ...],
        options: Options,
    ) -> Job[Any]:
        """A job that the ledger does not know of yet."""
        ledger = self._ledger
        trigger: float | Series | None
        due: float | datetime
        if isinstance(when, Recurring):
            _check_series(when, options)
            if options is ledger.plain_task:
                options = ledger.adopt(Options(options.place))
            trigger = Series(when, slots_of(when, ledger.clock, ledger.calendar))
            first = trigger.next_due()
            due = ledger.monotonic() if first is None else first
        elif isinstance(when, datetime):
            trigger, due = None, when
        else:
            trigger, due = when, ledger.monotonic() + when
        deadline, instant = (inf, due) if isinstance(due, datetime) else (due, None)
        context = options.take_context()
        return new_job(callback, args, context, options, trigger, deadline, instant)

    def accept(self, job: Job[Any], file: File, *, always_fits: bool = False) -> Job[Any]:
        """Enter `job` in the books. Returns it, or the job of its key that was kept instead."""
        ledger, options = self._ledger, job._options
        tally = ledger.tally
        key = options.key if options.loan is None else None  # A loan's key is only a label.
        with ledger.lock:
            if ledger.phase is not OPEN:
                self._check_follow_up(job)
            replaced: Sequence[Job[Any]] = ()
            if key is not None and (line := ledger.keys.get(key)) is not None:
                if (rivals := self.rivals(key)) and options.on_conflict == "keep":
                    return rivals[-1]
                if rivals and options.on_conflict == "error":
                    raise conflict(key, repr(rivals[-1]))
                replaced = [other for other in line.jobs if _replaces(job, other)]
            if tally.pending >= self._max_pending and not (always_fits or replaced):
                raise self._full(job)

            for other in replaced:
                # For a running one-shot job, this only ends its retries.
                ledger.withdraw(other, interrupt=False)
            if key is not None:
                ledger.keys.join(key, job)
            tally.scheduled += 1
            tally.pending += 1
            if type(job._when) is not Series:
                ledger.unfinished += 1
            ledger.live.add(job)
            if ledger.events.listeners:
                ledger.events.record("scheduled", job)
                ledger.mailbox.ring()
        file(job)
        return job

    def rivals(self, key: object) -> list[Job[Any]]:
        """The jobs that a new one with this key conflicts with. Needs the lock."""
        if (line := self._ledger.keys.get(key)) is None:
            return []
        return [job for job in line.jobs if job._state is PENDING or type(job._when) is Series]

    def _debounce(
        self,
        when: Debounce,
        callback: Callable[..., Any],
        args: tuple[Any, ...],
        options: Options,
        file: File,
    ) -> Job[Any]:
        ledger = self._ledger
        if options.key is None:
            raise ValueError(
                f"{when!r} needs a key, to tell which calls belong together; pass key=..., "
                "such as the id of the thing that changed"
            )
        context = options.take_context()
        with ledger.lock:
            now = ledger.monotonic()
            line = ledger.keys.get(options.key)
            job = None if line is None else _pending_debounce(line)
            if line is None or job is None:
                deadline = when._deadline(now, now)
                fresh = new_job(callback, args, context, options, when, deadline, None)
                job = self.accept(fresh, _file_later)
                if job is not fresh:
                    return job
                if (line := ledger.keys.get(options.key)) is not None:
                    line.first_call = now
            else:
                if ledger.phase is not OPEN:
                    self._check_follow_up(job)
                if job._run is not None:  # It waits for a retry: this call begins a new burst.
                    job._run = job._outcome = None
                    line.first_call = now
                # The old call outlives the lock, so that no finalizer of it runs under the lock.
                _replaced = job._callback, job._args, job._context
                has_moved = options.place is not job._options.place
                job._callback, job._args, job._context = callback, args, context
                job._options, job._when = options, when
                ledger.retime(job, when._deadline(line.first_call, now), None)
                if not has_moved:  # Otherwise it may be waiting under the wrong limit.
                    return job
        file(job)
        return job

    def _check_follow_up(self, job: Job[Any]) -> None:
        ledger = self._ledger
        if ledger.phase is not DRAINING:
            state = "is stopping or has stopped; start it again first, or schedule sooner"
        elif calling_run(ledger) is None or type(job._when) is Series:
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


def _file_later(job: Job[Any]) -> None:
    """For a caller that holds the lock, and files the job itself once it has let go."""


def _replaces(job: Job[Any], other: Job[Any]) -> bool:
    return job._options.on_conflict == "replace" or (
        type(job._when) is Debounce and type(other._when) is Debounce
    )


def _pending_debounce(line: Line) -> Job[Any] | None:
    # Only the newest: merging into an older one would let an earlier call run after this one.
    if line.jobs and (job := line.jobs[-1])._state is PENDING and type(job._when) is Debounce:
        return job
    return None


def _check_when(when: object, callback: object) -> float | datetime | Recurring:
    if (type(when) is float or type(when) is int) and 0 <= when <= MAX_SECONDS:
        return when
    if isinstance(when, Recurring):
        return when
    if isinstance(when, datetime | timedelta | Real) and not isinstance(when, bool):
        return to_moment(when, "when")
    if isinstance(when, type):
        remedy = f"build one first, as in {when.__name__}(...)"
    elif callable(when):
        remedy = f"the time comes first: schedule({show(callback)}, {name_of(when)}, *args)"
    elif isinstance(when, str):
        remedy = "convert the text first, with float(), datetime.fromisoformat() or Cron()"
    else:
        remedy = "write, for example, schedule(90, callback, *args)"
    raise TypeError(
        "when must be a number of seconds, a timedelta, an aware datetime, Debounce, Every or "
        f"Cron, not {show(when)}; {remedy}"
    )


def _check_series(trigger: Recurring, options: Options) -> None:
    if trigger.overlap == "allow" and options.key is not None:
        raise ValueError(
            f"overlap='allow' cannot go with key={show(options.key)}, because runs that share a "
            "key never overlap; drop the key, or choose overlap='queue'"
        )


def conflict(key: object, holder: str) -> KeyConflictError:
    return KeyConflictError(
        f"key {show(key)} already belongs to {holder}, and a key has one waiting job at a time; "
        "pass on_conflict='replace' or 'keep', or choose another key"
    )

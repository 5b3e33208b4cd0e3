"""Accepting a job, from any thread, and what that does to the other jobs of its key."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import Context
from typing import Any, TypeAlias

from aiodefer._errors import SchedulerClosedError, SchedulerFullError
from aiodefer._policy import Debounce
from aiodefer._policy.conflict import Resolution, Standing, resolve_conflict

from .attempt import calling_attempt
from .job import Job, Occurrence, OwnedOptions
from .requests import Requests
from .roster import hand_over
from .series import Series
from .states import (
    DRAINING,
    HELD,
    OPEN,
    PENDING,
)
from .table import JobTable

File: TypeAlias = Callable[[Job[Any]], None]


_NO_CONFLICT: Resolution[Job[Any]] = Resolution()


class _UncomparedError(Exception):
    """Comparing triggers can run the user's code, so the lock is left for it, and taken again."""

    def __init__(self, holder: Job[Any]) -> None:
        self.holder = holder


def _compare_triggers(job: Job[Any], holder: Job[Any]) -> None:
    if type(series := job._timing) is Series:
        series.is_like[holder._id] = bool(holder.trigger == series.trigger)


def _has_same_trigger(job: Job[Any], holder: Job[Any]) -> bool:
    if type(series := job._timing) is not Series:
        return False
    if holder._id not in series.is_like:
        raise _UncomparedError(holder)
    return series.is_like[holder._id]


def _standing_of(job: Job[Any]) -> Standing:
    if type(job._timing) is Series:
        return Standing.SERIES
    if type(job._timing) is Debounce:
        return Standing.PENDING_DEBOUNCE if job._state is PENDING else Standing.RUNNING_DEBOUNCE
    return Standing.PENDING if job._state is PENDING else Standing.RUNNING


class Registration:
    """Every check comes before the first change, so a refusal changes nothing."""

    def __init__(self, table: JobTable, requests: Requests, max_pending: float) -> None:
        self._table = table
        self._requests = requests
        self._max_pending = max_pending

    def add(self, job: Job[Any], file: File | None, always_fits: bool = False) -> Job[Any]:
        """Accept `job`. Returns it, or the job of its key that stands for it instead.

        On the loop, `file` puts it in a timer at once. Otherwise it is posted.
        """
        table = self._table
        try:
            with table.lock:
                if table.phase is not OPEN:
                    self._check_follow_up(job)
                if not job._options.is_plain:
                    standing_in, _released = self._enter_indexes(job, always_fits)
                    if standing_in is not job:
                        return standing_in
                elif table.counts[PENDING] >= self._max_pending and not always_fits:
                    raise self._full(job)
                if job._options.is_plain and not table.events.listeners:
                    table.one_shots.add(job)  # All that `enter` would do.
                    table.counts[PENDING] += 1
                else:
                    table.enter(job)
                if file is None:
                    table.post(job)
                    return job
            file(job)
        except _UncomparedError as error:
            holder = error.holder
        except BaseException:
            self._requests.mend(job)
            raise
        else:
            return job
        _compare_triggers(job, holder)
        return self.add(job, file, always_fits)

    def merge_alike(
        self,
        key: Hashable,
        trigger: Debounce,
        callback: Callable[..., Any],
        args: tuple[Any, ...],
        context: Context,
    ) -> Job[Any] | None:
        """The usual call in a burst, without the cost of building a job and its options.

        For a coroutine with no option but its key. None, with nothing changed, unless that key has
        a pending `Debounce` job which is the same in this.
        """
        table = self._table
        with table.lock:
            try:
                job = table.keys.lines[key].jobs[-1]
            except (LookupError, TypeError):  # For a key that cannot be hashed, `add` says why.
                return None
            if (
                job._state is not PENDING
                or type(job._timing) is not Debounce
                or not job._options.is_key_alone
                or table.phase is not OPEN
            ):
                return None
            _released = self._merge(job, trigger, callback, args, context)
        return job

    def open(self, declared: Sequence[Job[Any]]) -> None:
        """Gain a dispatcher, and these series. Changes nothing if one of their keys is taken."""
        table = self._table
        self._compare_ahead(declared)
        with table.lock:
            for job in declared:
                if job._options.on_conflict != "update":  # That refuses nothing.
                    self._resolve(job)
            table.phase = OPEN
            table.inbox.is_open = True
            table.inbox.wake_up()  # The last dispatcher's loop may have closed while it slept.
            holders = [*table.keys.holders(), *table.groups.holders]
            for job in table.walk():
                table.post(job)
            for job in declared:
                self.add(job, None, True)
        for attempt in holders:
            if attempt.is_interrupted:
                attempt.executor.interrupt(
                    attempt
                )  # If its loop has closed, this frees its places.

    def _compare_ahead(self, declared: Sequence[Job[Any]]) -> None:
        """For `open`, which cannot leave the lock between two of them."""
        earlier: dict[Hashable, list[Job[Any]]] = {}
        for job in declared:
            if (key := job._options.key) is not None:
                if job._options.on_conflict == "update":
                    for holder in self._table.newest_with_key(key), *earlier.get(key, ()):
                        if holder is not None:
                            _compare_triggers(job, holder)
                earlier.setdefault(key, []).append(job)

    def _enter_indexes(self, job: Job[Any], always_fits: bool) -> tuple[Job[Any], object]:
        """Returns `job` or the one that stands for it, and what the others have released."""
        table, options, timing = self._table, job._options, job._timing
        if (roster := options.roster) is not None:
            roster.check_open(job)
        merge_into, kept, withdrawn, updated, passes_on_pause = self._resolve(job)
        if kept is not None:
            hand_over(kept, roster)
            return kept, None
        if (old := merge_into or updated) is not None:
            hand_over(old, roster)
            replaced = old._callback, old._args, old._context, old._options, old._outcome
            self._change_options(old, options)
            if type(timing) is Debounce:
                self._merge(old, timing, job._callback, job._args, job._context)
            else:
                self._update(old, job)
            return old, replaced
        if table.counts[PENDING] >= self._max_pending and not (always_fits or withdrawn):
            raise self._full(job)
        if type(timing) is Series and passes_on_pause in table.paused:
            table.paused[job] = HELD
        released = [self._requests.withdraw(other, False) for other in withdrawn]
        if options.key is not None:
            first_call = table.monotonic() if type(timing) is Debounce else None
            table.keys.join(options.key, job, first_call)
        if options.tag is not None:
            table.tags.add(options.tag, job)
        if roster is not None:
            roster.jobs[job] = None
        return job, released

    def _resolve(self, job: Job[Any]) -> Resolution[Job[Any]]:
        options = job._options
        if options.key is None or (line := self._table.keys.lines.get(options.key)) is None:
            return _NO_CONFLICT
        return resolve_conflict(
            *(options.key, options.on_conflict, type(job._timing) is Debounce),
            *(line.jobs, _standing_of, repr),
            lambda holder: _has_same_trigger(job, holder),
        )

    def _merge(
        self,
        job: Job[Any],
        trigger: Debounce,
        callback: Callable[..., Any] | str,
        args: tuple[Any, ...],
        context: Context | None,
    ) -> object:
        released = job._callback, job._args, job._context, job._outcome
        line, now = job._options.line, self._table.monotonic()
        if job._attempt is not None:  # It waits for a retry: this call begins a new burst.
            line.first_call, job._attempt, job._outcome = now, None, None
            job._options.progress = None
        self._requests.retime(job, trigger._deadline(line.first_call, now))
        job._callback = callback
        job._args = args
        job._context = context or None
        job._timing = trigger
        return released

    def _update(self, job: Job[Any], new: Job[Any]) -> None:
        """Give a series the call of `new`, for every attempt that is yet to start."""
        job._callback, job._args, job._context = new._callback, new._args, new._context
        for work in job._works():
            if type(work) is Occurrence and work._state is PENDING:
                self._table.inbox.post(work)
                work.take_call()

    def _change_options(self, job: Job[Any], new: OwnedOptions) -> None:
        table, old = self._table, job._options
        if old.limit is not None or (old.place, old.priority) != (new.place, new.priority):
            table.inbox.post(job)  # It may be waiting in the wrong place.
        if new.tag is not None:
            table.tags.add(new.tag, job)
        new.line, job._options = old.line, new
        if old.tag is not None and old.tag != new.tag:
            table.tags.remove(old.tag, job)

    def _check_follow_up(self, job: Job[Any]) -> None:
        if self._table.phase is not DRAINING:
            state = "is stopping or has stopped; start it again first, or schedule sooner"
        elif calling_attempt(self._requests) is None or type(job._timing) is Series:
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

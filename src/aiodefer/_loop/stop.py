"""What becomes of each job at a stop."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum
from math import inf
from typing import Any

from aiodefer._callbacks import TASK, THREAD
from aiodefer._checks import MAX_SECONDS, printable
from aiodefer._log import logger
from aiodefer._state.attempt import Attempt
from aiodefer._state.deadlines import awaited_instant, to_monotonic
from aiodefer._state.job import Job, Occurrence, Work, job_of, on_stop_of
from aiodefer._state.progress import Progress
from aiodefer._state.series import Series
from aiodefer._state.states import PENDING
from aiodefer._state.table import JobTable

from .runner import Runner

_NAMES_IN_WARNING = 5
_ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class StopReport:
    """The jobs that a stop cancelled. They keep their callback and arguments, for you to store.

    Attributes:
        dropped: Jobs whose next run never started.
        interrupted: Jobs whose run was cut short.
        abandoned: Those of the interrupted that were still running when `stop` returned.
    """

    dropped: tuple[Job[Any], ...] = ()
    interrupted: tuple[Job[Any], ...] = ()
    abandoned: tuple[Job[Any], ...] = ()


class Fate(Enum):
    ON_TIME = "it waits for its time, as ever"
    FLUSHED = "it runs now"
    DROPPED = "it will not run"


class Stop:
    """The rules of one stop, and the record of its losses."""

    def __init__(self, table: JobTable, progress: Progress, runner: Runner) -> None:
        self._table = table
        self._progress = progress
        self._runner = runner
        self._dropped: list[Job[Any]] = []
        self._interrupted: dict[Job[Any], list[Attempt]] = {}
        self._losses = 0  # The dropped jobs that did not ask for it, and the first of their names.
        self._lost_names: dict[str, None] = {}
        self.deadline = inf  # When a drain gives up.
        self.is_cancelling = False

    def urgency_of(self, work: Work) -> float:
        """An order in which what runs now comes first, and each kind by its deadline."""
        due = to_monotonic(work._deadline, self._table.anchor)
        if not self.is_cancelling and (
            due <= self._table.monotonic() or on_stop_of(work) == "flush"
        ):
            return due - MAX_SECONDS  # Into the past, without changing their order.
        return due

    def apply_rules(self, work: Work) -> Fate:
        """Decide on pending work, and drop it if the rules say so."""
        if self.is_cancelling:
            self.cancel(job_of(work))
            return Fate.DROPPED
        if self._table.is_paused or self._table.is_held(job_of(work)):
            self.drop(work)
            return Fate.DROPPED
        clock = self._table.clock
        due = deadline = work._deadline
        if (instant := awaited_instant(deadline)) is not None:
            due = (instant - clock.now()).total_seconds() + clock.monotonic()
        if due <= clock.monotonic() + _ROUNDING:
            return Fate.ON_TIME
        rule = "wait" if work._attempt is not None else on_stop_of(work)
        if rule == "flush":
            if instant is not None:
                self._progress.pin(work, deadline, due)
            return Fate.FLUSHED
        if rule == "wait" and due <= self.deadline + _ROUNDING:
            return Fate.ON_TIME
        self.drop(work)
        return Fate.DROPPED

    def drop(self, work: Work) -> None:
        """Give up on `work`, if it is pending."""
        if isinstance(work, Job):
            behind = self._table.queued_behind(work)
            self.cancel(work, running_too=False)
            if work._has_ended():
                for job in behind:  # They were promised not to overtake it.
                    self.cancel(job, running_too=False)
        elif type(work) is Occurrence:
            self._progress.drop_occurrence(work)

    def cancel(self, job: Job[Any], *, running_too: bool = True) -> None:
        """Drop or interrupt `job`, but spare an attempt that awaits `stop`."""
        if (attempts := self._progress.cancel_for_stop(job, running_too=running_too)) is None:
            return
        if attempts:
            self._interrupted[job] = attempts
        else:
            self._dropped.append(job)
            if _is_a_loss(job):
                self._losses += 1
                if len(self._lost_names) <= _NAMES_IN_WARNING:
                    self._lost_names[job.name] = None
        self._progress.follow_up((job,), keep_call=True)

    def interrupt_all(self) -> None:
        attempts = sorted(self._runner.attempts, key=lambda each: (each.deadline, each.job._id))
        for attempt in attempts:
            if (keeper := attempt.options.keeper) is not None and not attempt.is_interrupted:
                keeper.note_stop()
            if not attempt.job._has_ended():
                self.cancel(attempt.job)
            # A series that was cancelled earlier may have left an attempt going.
            if not (attempt.is_stopping or attempt.is_interrupted or attempt.is_over):
                self._interrupted.setdefault(attempt.job, []).append(attempt)
                self._runner.interrupt(attempt)

    def drop_what_stoppers_block(self) -> None:
        """An attempt that awaits `stop` keeps its key and its places until the stop is over."""
        runner = self._runner
        stoppers = [attempt for attempt in runner.attempts if attempt.is_stopping]
        lines = {each.options.line for each in stoppers} - {None}
        series = {each.job for each in stoppers if type(each.work) is Occurrence}
        full = {
            place
            for place, pool in ((TASK, runner.task_pool), (THREAD, runner.thread_pool))
            if sum(each.pool is pool for each in stoppers) >= pool.limit
        }
        limited = [each.options for each in stoppers]
        places = Counter((each.limit.name, each.group) for each in limited if each.limit)
        if not (lines or series or full or places):
            return
        for job in self._table.live_jobs():
            options, limit = job._options, job._options.limit
            is_shut = limit and places[limit.name, options.group] >= (limit.concurrency or inf)
            if job in series or options.line in lines or options.place in full or is_shut:
                for work in job._works():
                    if work._state is PENDING:
                        self.drop(work)
        if TASK in full:
            for attempt in list(runner.continuations):
                self.cancel(attempt.job)

    def report(self) -> StopReport:
        """The losses so far. Warns about them too, unless every one was asked for."""
        abandoned = [
            job
            for job, attempts in self._interrupted.items()
            if any(not each.is_over or each.is_lingering for each in attempts)
        ]
        interrupted = [job for job in self._interrupted if job._options.on_stop != "drop"]
        if self._losses or interrupted:
            names = [*dict.fromkeys(job.name for job in interrupted) | self._lost_names]
            logger.warning(
                "the scheduler stopped with work undone: %d dropped, %d interrupted, %d of those "
                "still running (%s%s). To lose less, drain with a longer stop_timeout, set "
                "on_stop='flush', or store the jobs of the StopReport; set on_stop='drop' on jobs "
                "that may be lost",
                self._losses,
                len(interrupted),
                len(abandoned),
                printable(", ".join(names[:_NAMES_IN_WARNING])),
                " and more" if len(names) > _NAMES_IN_WARNING else "",
            )
        return StopReport(
            dropped=tuple(self._dropped),
            interrupted=tuple(self._interrupted),
            abandoned=tuple(abandoned),
        )


def _is_a_loss(job: Job[Any]) -> bool:
    if type(series := job._timing) is Series:
        return series.has_lost_a_run or any(each._state is PENDING for each in series.occurrences)
    return on_stop_of(job) != "drop"

"""What becomes of each job at a stop."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from math import inf
from typing import Any

from ._callbacks import TASK, THREAD
from ._checks import MAX_SECONDS
from ._events import logger
from ._job import Job
from ._ledger import Ledger
from ._policy import Debounce
from ._run import Run
from ._runner import Runner
from ._series import Occurrence, Series
from ._work import CANCELLED, PENDING, RUNNING, JobState, Work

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


class Shutdown:
    """The stop table, and the record of its losses. For the loop's thread."""

    def __init__(self, ledger: Ledger, runner: Runner) -> None:
        self._ledger = ledger
        self._runner = runner
        self.deadline = inf  # When a drain gives up.
        self._dropped: list[Job[Any]] = []
        self._interrupted: dict[Job[Any], list[Run]] = {}
        self._lost: list[Job[Any]] = []  # The dropped jobs that did not ask for it.

    def agenda(self) -> list[tuple[float, int, Job[Any]]]:
        """Every live job, keyed so that those which run now come first, each kind by deadline."""
        with self._ledger.lock:
            jobs = self._ledger.live.copy()
        now, agenda = self._ledger.monotonic(), []
        for job in jobs:
            due, order = job._sort_key()
            if due <= now or _on_stop(job) == "flush":
                due -= MAX_SECONDS  # Into the past, without changing their order.
            agenda.append((due, order, job))
        return agenda

    def apply_rules(self, work: Work) -> Fate:
        """Apply the rules of a drain to pending work, dropping it if they say so."""
        ledger = self._ledger
        with ledger.lock:
            due = self._due(work)
            if due <= ledger.monotonic() + _ROUNDING:
                return Fate.ON_TIME
            rule = "wait" if work._run is not None else _on_stop(work)
            if rule == "flush":
                work._deadline = due
                return Fate.FLUSHED
            if rule == "wait" and due <= self.deadline + _ROUNDING:
                return Fate.ON_TIME
        self.drop(work)
        return Fate.DROPPED

    def drop(self, work: Work) -> None:
        ledger = self._ledger
        if type(work) is Occurrence:
            with ledger.lock:
                work.series.has_lost_a_run = True
                ledger.discard_occurrence(work)
                ledger.post(work.job)
        elif isinstance(work, Job):
            self._cancel(work, PENDING)

    def drop_what_stoppers_block(self) -> None:
        """A run that awaits `stop` keeps its key and its slot until the stop is over."""
        runner = self._runner
        stoppers = [run for run in runner.runs if run._is_stopping]
        lines = {run._line for run in stoppers if run._line is not None}
        series = {run._job for run in stoppers if type(run._work) is Occurrence}
        full = {
            place
            for place, lane in ((TASK, runner.tasks), (THREAD, runner.threads))
            if sum(run._lane is lane for run in stoppers) >= lane.limit
        }
        if not (lines or series or full):
            return
        for job in self._ledger.snapshot():
            if (
                job in series
                or (job.key is not None and self._ledger.keys.get(job.key) in lines)
                or job._options.place in full
            ):
                for work in job._works():
                    if work._state is PENDING:
                        self.drop(work)
        if TASK in full:
            for run in list(runner.queued):
                self._cancel(run._job, RUNNING)

    def cancel_everything(self) -> None:
        """Drop all that is pending, and interrupt all that runs, sparing runs that await `stop`."""
        for job in self._ledger.snapshot():
            if not self._cancel(job, PENDING):
                self._cancel(job, RUNNING)
        # A series that was cancelled earlier may have left a run going.
        for run in sorted(self._runner.runs, key=lambda run: run._job._id):
            if not run._is_stopping and not run._is_interrupted:
                self._interrupted.setdefault(run._job, []).append(run)
                self._runner.interrupt(run)

    def report(self) -> StopReport:
        """The losses so far. Warns about them too, unless every one was asked for."""
        abandoned = [
            job
            for job, runs in self._interrupted.items()
            if any(not run._is_over or run._is_lingering for run in runs)
        ]
        # A job on loan goes back to its owner, so it is no loss.
        dropped = [job for job in self._lost if job._options.loan is None]
        interrupted = [
            job
            for job in self._interrupted
            if job._options.loan is None and job._options.on_stop != "drop"
        ]
        if dropped or interrupted:
            logger.warning(
                "the scheduler stopped with work undone: %d dropped, %d interrupted, %d of those "
                "still running (%s). To lose less, drain with a longer stop_timeout, set "
                "on_stop='flush', or store the jobs of the StopReport; set on_stop='drop' on jobs "
                "that may be lost",
                len(dropped),
                len(interrupted),
                len(abandoned),
                _first_names([*interrupted, *dropped]),
            )
        return StopReport(
            dropped=tuple(self._dropped),
            interrupted=tuple(self._interrupted),
            abandoned=tuple(abandoned),
        )

    def _cancel(self, job: Job[Any], state: JobState) -> bool:
        ledger = self._ledger
        with ledger.lock:
            runs = []
            if state is RUNNING:
                runs = [
                    run
                    for work in job._works()
                    if (run := work._run) is not None and not run._is_over and not run._is_stopping
                ]
                if not runs and type(job._when) is not Series:
                    return False
            if not ledger.end(job, state, CANCELLED):
                return False
            ledger.events.record("cancelled", job)
            for run in runs:
                run._is_interrupted = True
        if runs:
            self._interrupted[job] = runs
        else:
            self._dropped.append(job)
            if _is_a_loss(job):
                self._lost.append(job)
        ledger.wrap_up(job, keep_call=True)
        return True

    def _due(self, work: Work) -> float:
        if work._deadline == inf and work._instant is not None:
            clock = self._ledger.clock
            return (work._instant - clock.now()).total_seconds() + clock.monotonic()
        return work._deadline


def _on_stop(work: Work) -> str:
    if not isinstance(work, Job) or type(work._when) is Series:
        return "drop"
    return work._options.on_stop or ("flush" if type(work._when) is Debounce else "wait")


def _is_a_loss(job: Job[Any]) -> bool:
    if type(series := job._when) is Series:
        return series.has_lost_a_run or any(each._state is PENDING for each in series.occurrences)
    return _on_stop(job) != "drop"


def _first_names(jobs: Iterable[Job[Any]]) -> str:
    names: dict[str, None] = {}
    for job in jobs:
        names[job.name] = None
        if len(names) > _NAMES_IN_WARNING:
            return ", ".join([*names][:-1]) + " and more"
    return ", ".join(names)

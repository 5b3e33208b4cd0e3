"""The live jobs that one scope or map owns, and what becomes of them when it is left."""

from collections import deque
from copy import copy
from typing import Any

import anyio

from aiodefer._clock import VirtualClock
from aiodefer._errors import SchedulerClosedError

from .attempt import Attempt, attempts_of, calling_attempt
from .job import Job, on_stop_of
from .requests import Requests
from .series import Series
from .states import PENDING
from .table import JobTable

_SHORTEST_WAIT = 0.001  # uvloop rounds a shorter one down to nothing, and the caller would spin.


class Roster:
    """An index of the table, like its tags: a job enters and leaves it under the table's lock.

    Whoever waits on a roster is woken when one of its jobs or their attempts ends. Once it is
    closed, it accepts no job, and its jobs get no retry.
    """

    __slots__ = ("_requests", "_runs", "ended", "is_closed", "jobs", "table", "was_opened")

    def __init__(self, table: JobTable, requests: Requests, *, keeps_ended: bool = False) -> None:
        self.table = table
        self._requests = requests
        self.jobs: dict[Job[Any], None] = {}
        # For a map: the jobs that have ended, until its consumer takes them.
        self.ended: deque[Job[Any]] | None = deque() if keeps_ended else None
        self.was_opened = self.is_closed = False
        self._runs: list[
            Attempt
        ] = []  # Those that were in progress when their jobs were cancelled.

    def open(self, kind: str) -> None:
        if self.was_opened:
            raise RuntimeError(f"a {kind} can be entered only once; call scheduler.{kind} again")
        self.was_opened = True

    def check_open(self, job: Job[Any]) -> None:
        if not self.was_opened:
            raise RuntimeError(
                f"cannot schedule {job.name!r}: a scope takes jobs only inside its block; write "
                "`async with scheduler.scope() as scope:` first"
            )
        if self.is_closed:
            raise SchedulerClosedError(
                f"cannot schedule {job.name!r}: the block of its scope has been left; schedule it "
                "inside the block, or on the scheduler if it is to outlive the scope"
            )

    def remove(self, job: Job[Any]) -> None:
        """Needs the lock."""
        if job in self.jobs:
            del self.jobs[job]
            if self.ended is not None and job._has_ended():
                self.ended.append(job)
            if type(job._timing) is Series and job._has_ended() and not self.is_closed:
                self._runs = [run for run in self._runs if not run.is_over] + attempts_of(job)

    def live_jobs(self) -> list[Job[Any]]:
        """Soonest first."""
        with self.table.lock:
            jobs = list(self.jobs.copy())
        return sorted(jobs, key=Job._sort_key)

    def close(self) -> list[Job[Any]]:
        """Flush or cancel each job that is neither due nor running, and cancel every series.

        Returns the cancelled jobs that were awaiting a retry.
        """
        retrying, released = [], []
        with self.table.lock:
            self.is_closed = True
            for job in self.jobs.copy():
                if _awaits_retry(job):
                    retrying.append(job)
                elif type(job._timing) is not Series and self._spare(job):
                    continue
                self._runs += attempts_of(job)
                released.append(self._requests.withdraw(job, False))
            # A run that leaves its own scope can neither wait for itself nor be cut short by it.
            if (caller := calling_attempt(self._requests)) is not None:
                self.jobs.pop(caller.job, None)
                self._runs = [run for run in self._runs if run is not caller]
        self._requests.follow_up_without_loop()
        return retrying

    def _spare(self, job: Job[Any]) -> bool:
        """Flush a one-shot job if it asks for that. True if it is then due, or is running."""
        if job._state is not PENDING:
            return True
        if self.table.is_held(job):
            return False
        if job._attempt is None and on_stop_of(job) == "flush":
            return self._requests.run_now(job)
        return not job.remaining

    def interrupt(self) -> list[Job[Any]]:
        """Close, and cancel and interrupt all that is left. Returns the jobs that this cost."""
        with self.table.lock:
            self.is_closed = True
            series_runs = [run for run in self._runs if not run.is_over]
            jobs = list(self.jobs.copy())
            self._runs = series_runs + [run for job in jobs for run in attempts_of(job)]
            _released = [self._requests.withdraw(job, True) for job in jobs]
        self._requests.follow_up_without_loop()
        for run in series_runs:
            run.executor.interrupt(run)
        return list(dict.fromkeys(jobs + [run.job for run in series_runs]))

    def is_idle(self) -> bool:
        return not self.jobs and all(run.is_over for run in self._runs)

    async def wait_until_idle(self, seconds: float) -> None:
        """Wait for at most this long by the scheduler's clock, and drive a virtual one on."""
        clock, waiters = self.table.clock, self.table.waiters
        deadline = clock.monotonic() + seconds
        if not isinstance(clock, VirtualClock):
            while not self.is_idle() and (left := deadline - clock.monotonic()) > 0:
                with anyio.move_on_after(max(left, _SHORTEST_WAIT)):
                    await waiters.wait(self, self.is_idle)
        elif not self.is_idle():
            with waiters.blocked_until(self, self.is_idle):
                await clock._run_until(self.is_idle, deadline)


def hand_over(job: Job[Any], roster: Roster | None) -> None:
    """Pass a job that has a key to another scope, or to none. Needs the lock."""
    if (old := job._options.roster) is roster:
        return
    if type(job._timing) is Series:  # A declared one shares its options with those of later starts.
        job._options = copy(job._options)
    options = job._options
    if roster is not None:
        roster.jobs[job] = None
    # The shortcut for `is_key_alone` merges a call into a job without looking at its roster.
    options.roster, options.is_key_alone = roster, False
    if old is not None:
        old.remove(job)
        old.table.waiters.notify(old)


def _awaits_retry(job: Job[Any]) -> bool:
    latest = (work._attempt for work in job._works() if work._state is PENDING)
    return any(each is not None and each.next_number > each.number for each in latest)

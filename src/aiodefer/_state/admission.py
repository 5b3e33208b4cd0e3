"""Whether work that has fallen due may start, and its start. For the loop's thread."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

from aiodefer.timers._timeline import Entry

from .attempt import Attempt, Executor, new_attempt
from .events import new_attempt_event
from .groups import Group, Pool
from .job import Job, Occurrence, OwnedOptions, Work, job_of
from .states import (
    CLOSED,
    HELD,
    OPEN,
    PENDING,
    RUNNING,
)
from .table import JobTable

# Rounding between the two clocks is no lateness.
_ROUNDING = 1e-6


class Obstacle(Enum):
    """Why work that fell due has not started, unless that is its `Group`."""

    GONE = "it is no longer pending, or nothing may start"
    CHANGED = "it has been paused, or has another deadline or other options: it must be filed again"
    TURN = "it waits for its key or its series, in no timer; whoever frees that posts it"
    LATE = "it is past its max_lateness"
    ROOM = "its pool is full"


def admit(
    table: JobTable,
    work: Work,
    deadline: float,
    options: OwnedOptions,
    executor: Executor,
    pool: Pool,
    is_next_in_line: bool,
) -> Attempt | Obstacle | Group:
    """Admit an attempt at `work`, which fell due at `deadline`, if nothing is in its way.

    `pool` is that of `options`, which another thread may have replaced since.
    """
    job = job_of(work)
    has_room = pool.has_room() and (is_next_in_line or not pool.backlog.size)
    with table.lock:
        if work._state is not PENDING or table.phase is CLOSED:
            return Obstacle.GONE
        if work._deadline != deadline or work._options is not options:
            return Obstacle.CHANGED
        if table.is_paused or (table.paused and table.is_held(job)):
            return Obstacle.CHANGED
        if type(work) is Occurrence and (job._has_ended() or not work.series.may_start(work)):
            return Obstacle.TURN
        line, group = options.line, None
        if line is not None and (line.holder is not None or line.jobs[0] is not job):
            return Obstacle.TURN
        if options.max_lateness is not None and lateness_past_limit(work, table.monotonic()):
            return Obstacle.LATE
        if (limit := options.limit) is not None:
            group = table.groups.of(options)
            is_open = group.budget.opens_at(limit) <= table.monotonic()
            if not (is_open and has_room and (is_next_in_line or not group.backlog.size)):
                return group
        elif not has_room:
            return Obstacle.ROOM

        attempts = admit_all(table, [(deadline, 0, work)], executor)
        if not attempts:
            if group is not None:
                table.inbox.post_group(group.key, is_urgent=False)
            return Obstacle.CHANGED  # By a signal handler, just now.
        if line is not None:
            line.holder = attempts[0]
        if group is not None:
            table.groups.admit(group, attempts[0])
        return attempts[0]


def admit_all(table: JobTable, due: Iterable[Entry[Work]], executor: Executor) -> list[Attempt]:
    """Admit work that no key or limit holds back, unless it was cancelled, moved or paused."""
    attempts = []
    counts, counters, paused = table.counts, table.counters, table.paused
    with table.lock:
        if table.phase is CLOSED or table.is_paused:
            return []
        now, lateness = table.monotonic(), counters.lateness.unsorted
        for entry in due:
            work = entry[2]
            job: Any = work.job if type(work) is Occurrence else work
            attempt = new_attempt(job, work, now, executor)
            # As in `move`, there is no call between the test and the counters.
            if work._state is not PENDING or attempt.deadline != entry[0]:
                continue
            if paused and job in paused:
                if paused[job] is HELD:
                    continue
                paused[job] = HELD
            if job._state is PENDING:
                job._state = RUNNING
                counts[PENDING] -= 1
                counts[RUNNING] += 1
            elif job._state is not RUNNING:
                continue
            work._attempt = attempt
            if job is not work:
                work._state = RUNNING
                job._timing.note_start(work)
            attempts.append(attempt)
            lateness.append(now - entry[0])
        counters.runs += len(attempts)
        if table.events.listeners:
            events = [new_attempt_event("started", each, None) for each in attempts]
            table.events.undelivered += events
    return attempts


def admit_kept(table: JobTable, jobs: Iterable[Job[Any]], executor: Executor) -> list[Attempt]:
    """Accept and admit in one step jobs that have keepers, unless a stop has begun."""
    attempts = []
    with table.lock:
        if table.phase is not OPEN:
            return []
        now = table.monotonic()
        for job in jobs:
            attempts.append(attempt := new_attempt(job, job, now, executor))
            table.one_shots.add(job)
            job._attempt, job._state = attempt, RUNNING
            table.counts[RUNNING] += 1
    return attempts


def lateness_past_limit(work: Work, now: float) -> float | None:
    """How late `work` is, if that is more than its `max_lateness`."""
    limit, lateness = work._options.max_lateness, now - work._deadline
    return lateness if limit is not None and lateness > limit + _ROUNDING else None

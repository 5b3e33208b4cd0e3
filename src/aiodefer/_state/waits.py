"""Gathering the facts of why a job in memory has not started. Nothing here changes a job."""

from collections.abc import Iterable
from math import inf
from typing import Any

from aiodefer._policy.wait import Wait, WaitReason, limit_waits, list_waits

from .deadlines import to_monotonic, to_wall
from .job import Job, Work
from .series import Series
from .states import CLOSED, PENDING
from .table import JobTable


def explain_job(table: JobTable, job: Job[Any]) -> tuple[Wait, ...]:
    with table.lock:
        if job._state is not PENDING:
            return ()
        options, now = job._options, table.monotonic()
        # A series waits for its eldest unfinished run, or else for its next slot.
        work = next((each for each in job._works() if each._state is PENDING), job)
        is_run_asked = type(job._timing) is Series and job._timing.is_run_asked
        is_due = is_run_asked or to_monotonic(work._deadline, table.anchor) <= now
        of_limit: Iterable[Wait] = ()
        limit = options.limit
        if limit is not None and (group := table.groups.by_key.get((limit.name, options.group))):
            if group.first_limit and work._entry is not None and work._shelf is group.backlog:
                # No job overtakes another of its group, whose limit may be narrower.
                limit = max(limit, group.first_limit, key=group.budget.opens_at)
            of_limit = limit_waits(limit, group.budget, now, table.anchor.to_wall, is_due=is_due)
        holder, pool = key_holder(job), table.pools.get(options.place)
        return list_waits(
            is_paused=table.is_paused or table.is_held(job),
            own=() if is_due else [_wait_for_deadline(table, work)],
            key_holder=None if holder is None else holder.id,
            of_limit=of_limit,
            is_served=table.inbox.is_open and table.phase is not CLOSED,
            has_room=pool is None or pool.has_room(),
        )


def limit_opened_at(table: JobTable, job: Job[Any]) -> float:
    """The monotonic time until which a rate or a hold has kept the group of `job` shut."""
    options = job._options
    with table.lock:
        if (limit := options.limit) is None:
            return -inf
        group = table.groups.by_key.get((limit.name, options.group))
        return -inf if group is None else group.budget.opens_at(limit)


def key_holder(job: Job[Any]) -> Job[Any] | None:
    """Another job, which has the key of `job` or is first in line for it. Needs the lock."""
    if (line := job._options.line) is None:
        return None
    holder = line.holder.job if line.holder is not None else next(iter(line.jobs), None)
    return None if holder is job else holder


def _wait_for_deadline(table: JobTable, work: Work) -> Wait:
    reason: WaitReason = "time"
    if (last := work._attempt) is not None:
        # A snooze uses up no attempt.
        reason = "snooze" if last.next_number == last.number else "retry"
    return Wait(reason, to_wall(work._deadline, table.anchor))

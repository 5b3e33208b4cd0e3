"""Reads a `Scheduler` for the pages. It has no index by name or time, so most reads are scans."""

import os
import weakref
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from math import inf
from operator import itemgetter
from typing import Any, TypeAlias, cast

import anyio.lowlevel

from aiodefer._checks import show
from aiodefer._policy import Recurring
from aiodefer._policy.timescales import END_OF_TIME, SECOND, Micros, seconds_to_micros, to_micros
from aiodefer._scheduler import Scheduler
from aiodefer._state import inspection
from aiodefer._state.job import Job
from aiodefer._state.states import FAILED, PENDING, RUNNING
from aiodefer._state.table import JobTable
from aiodefer._state.waits import limit_opened_at

from ._arguments import show_arguments
from ._recorder import Record, Recorder, summarize, to_text
from ._scans import Steps, Visit
from ._source import Source
from ._views import (
    DAY,
    MAX_SERIES,
    PAGE_SIZE,
    TIMELINE_CELL,
    Cursor,
    JobCounts,
    JobView,
    RunCounts,
    RunSelection,
    Selection,
    SeriesView,
    Situation,
    TaskView,
)

_Soonest: TypeAlias = list[tuple[Cursor, Job[Any]]]

_NEVER = 1e12  # In seconds. It fits a cursor, as infinity does not.
_BRIEF_ARGS, _WHOLE_ARGS = 100, 5000  # In characters.


class MemorySource(Source):
    id = "memory"
    title = "In memory"

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler
        self._table = scheduler._table
        self.recorder = Recorder(self._table)
        weakref.finalize(self, scheduler.add_listener(self.recorder.hear))

    @property
    def label(self) -> str:
        return f"the Scheduler of process {os.getpid()}"

    async def now(self) -> Micros:
        return to_micros(self._table.clock.now())

    async def situation(self, visit: Visit) -> Situation:
        now = await self.now()
        census = await self.scans.read(visit, "census", JobCounts(), self._count)
        counts = JobCounts({name: replace(task) for name, task in census.items()})
        for name, (jobs, last_at) in self.recorder.failed().items():
            counts[name].failed, counts[name].is_failure_old = jobs, now - last_at > DAY
        for name, runs in self.recorder.expired(now - DAY).items():
            counts[name].expired = runs
        for job in self.recorder.failing_series():
            name = to_text(job.name) or ""
            if job.state is FAILED:  # It ran out later than its last run, which no event tells.
                if any(now - at <= DAY for _, at in self.recorder.outcomes(job.id)):
                    counts[name].ended_series += 1
            elif name in counts and counts[name].failing is None and not job._has_ended():
                counts[name].failing = self._view(job)
        return Situation(
            now=now,
            tasks=list(counts.values()),
            is_paused=self.scheduler.paused,
            phase=self.scheduler._lifecycle.describe(),
            lingering=len(self._table.lingering),
        )

    async def _count(self, census: JobCounts) -> Steps:
        table = self._table
        now, wall = table.monotonic(), await self.now()
        horizon = now + DAY / SECOND
        with closing(self._table.walk_in_steps()) as steps:
            for some in steps:
                for job in some:
                    if (state := job.state) is not PENDING and state is not RUNNING:
                        continue
                    counts = census.of(to_text(job.name) or "")
                    is_series, is_paused = inspection.is_series(job), job in table.paused
                    counts.paused += is_paused
                    counts.failing_series += is_series and _is_failing(job)
                    if state is RUNNING:
                        counts.running += 1
                        if (since := inspection.running_since(job)) is not None:
                            length = seconds_to_micros(now - since)
                            counts.running_for = max(counts.running_for, length)
                        continue
                    counts.pending += 1
                    if (due := inspection.due_time(table, job)) <= now:
                        _count_due(counts, table, job, due, now)
                    elif due <= horizon and not is_series and not is_paused:
                        counts.timeline[(wall + seconds_to_micros(due - now)) // TIMELINE_CELL] += 1
                yield len(some)

    async def activity(self, visit: Visit, width: Micros, cells: int) -> RunCounts:
        activity = RunCounts(await self.now(), width, cells)
        self.recorder.fill(activity)
        return activity

    async def jobs(
        self, visit: Visit, wanted: Selection, after: Cursor | None
    ) -> tuple[list[JobView], Cursor | None]:
        is_past_line = wanted.key is not None and after is not None and after[0] > 0
        if wanted.state == "failed" or is_past_line:
            return self._failed_jobs(wanted, after, PAGE_SIZE)
        found: _Soonest = []
        fill = partial(self._find_soonest, wanted, after or ())
        found = await self.scans.read(visit, (wanted, after), found, fill)
        found, views = found.copy(), []
        for _, job in found[:PAGE_SIZE]:
            if accepts(wanted, job):
                views.append(self._view(job))
                await anyio.lowlevel.checkpoint()  # An argument's `repr` may have been slow.
        has_more = len(found) > PAGE_SIZE
        visit.is_partial |= has_more and not views  # All that a long scan found have ended since.
        if wanted.key is not None and wanted.state is None and not has_more:
            failed, following = self._failed_jobs(wanted, None, PAGE_SIZE - len(views))
            return views + failed, following
        return views, found[PAGE_SIZE - 1][0] if has_more else None

    async def _find_soonest(self, wanted: Selection, after: Cursor, found: _Soonest) -> Steps:
        with closing(self._table.walk_in_steps()) as steps:
            for some in steps:
                entries = ((self._place(wanted, job), job) for job in some if accepts(wanted, job))
                later = [entry for entry in entries if entry[0] > after]
                found[:] = sorted([*found, *later], key=itemgetter(0))[: PAGE_SIZE + 1]
                yield len(some)

    def _place(self, wanted: Selection, job: Job[Any]) -> Cursor:
        """Where a live job stands in a list: by its due time, or among a key's jobs by its id."""
        due = inspection.due_time(self._table, job) if wanted.key is None else 0
        return seconds_to_micros(min(due, _NEVER)), job.id

    def _failed_jobs(
        self, wanted: Selection, after: Cursor | None, limit: int
    ) -> tuple[list[JobView], Cursor | None]:
        """The remembered failed jobs, newest first. A cursor is 1 and the next record's serial."""
        _, name, tag, key, _ = wanted
        failed = self.recorder.records(is_final=True, outcome="failed", name=name, tag=tag, key=key)
        found = [each for each in failed if after is None or (1, *each.position) <= after]
        following = (1, *found[limit].position) if len(found) > limit else None
        return [_ended_job(record, "failed") for record in found[:limit]], following

    async def job(self, visit: Visit, id: int) -> JobView | None:
        last = next(iter(self.recorder.records(job_id=id)), None)
        if self.recorder.recall(id) is None:
            if last is not None and last.is_final:
                return _ended_job(last, "cancelled" if last.outcome == "snoozed" else last.outcome)
            await self.jobs(visit, Selection(id=id), None)
        if (job := self.recorder.recall(id)) is not None and job._has_ended():
            return last and _ended_job(last, job.state.value)
        return None if job is None else self._view(job, is_whole=True)

    async def runs(self, wanted: RunSelection, after: Cursor | None, limit: int) -> list[Record]:
        outcome, name, key, id = wanted
        found = self.recorder.records(outcome=outcome, name=name, key=key, job_id=id)
        return [each for each in found if after is None or each.position < after][:limit]

    async def series(self) -> list[SeriesView]:
        views = []
        jobs = *self.recorder.failing_series(), *inspection.newest_series(self._table, MAX_SERIES)
        for index, job in enumerate(list(dict.fromkeys(jobs))[:MAX_SERIES]):
            if index % PAGE_SIZE == 0:
                await anyio.lowlevel.checkpoint()
            if job._has_ended():
                continue
            slot, runs = inspection.next_slot(self._table, job)
            view = SeriesView(
                job=self._view(job),
                trigger=cast(Recurring, job.trigger),
                slot_at=self._to_wall(slot),
                runs=runs,
                is_failing=_is_failing(job),
            )
            views.append(view)
        return views

    async def outcomes(self, series: Sequence[JobView]) -> list[list[tuple[str, Micros]]]:
        return [self.recorder.outcomes(job.id) for job in series]

    def _view(self, job: Job[Any], *, is_whole: bool = False) -> JobView:
        table, state = self._table, job.state
        self.recorder.remember(job)
        seen = inspection.inspect_job(table, job)
        if seen.key_holder is not None:
            self.recorder.remember(seen.key_holder)
        between, length = ("\n", _WHOLE_ARGS) if is_whole else (", ", _BRIEF_ARGS)
        return JobView(
            id=job.id,
            name=to_text(job.name) or "",
            key=to_text(job.key),
            tag=to_text(job.tag),
            state=state.value,
            args=show_arguments(job.args, between, length),
            due_at=self._to_wall(inspection.due_time(table, job)),
            attempts=seen.attempts,
            error=None if seen.error is None else summarize(seen.error),
            priority=seen.priority,
            trigger=None if job.trigger is None else show(job.trigger),
            is_paused=job.paused,
            started_at=self._to_wall(inspection.running_since(job)),
            waits=job.explain(),
            is_task_paused=self.scheduler.paused,
            limit=seen.limit,
            group=to_text(seen.group),
            expires_at=expires_at(job),
            progress=job.progress,
        )

    def _to_wall(self, time: float | None) -> Micros | None:
        if time is None or time == inf:
            return None
        try:
            return to_micros(self._table.anchor.to_wall(time))
        except OverflowError:  # Rounding, at the last instant that a datetime can hold.
            return END_OF_TIME


def accepts(wanted: Selection, job: Job[Any]) -> bool:
    state, name, tag, key, id = wanted
    return (
        (id is None or job.id == id)
        and (job.state is PENDING or job.state is RUNNING)
        and (state is None or (job.paused if state == "paused" else job.state == state))
        and (name is None or to_text(job.name) == name)
        and (tag is None or to_text(job.tag) == tag)
        and (key is None or to_text(job.key) == key)
    )


def expires_at(job: Job[Any]) -> Micros | None:
    """When a waiting one-shot job becomes too late to start, if it has a `max_lateness`."""
    lateness = job._options.max_lateness
    if lateness is None or job.state is not PENDING or inspection.is_series(job):
        return None
    return min(to_micros(job.due_at) + seconds_to_micros(lateness), END_OF_TIME)


def _count_due(counts: TaskView, table: JobTable, job: Job[Any], due: float, now: float) -> None:
    """Count a due job by why it waits, as a store does."""
    reasons = {wait.reason for wait in job.explain()}
    counts.due += 1
    if reasons <= {"capacity", "unserved"}:
        counts.due_ready += 1
        since = min(max(due, limit_opened_at(table, job)), now)
        counts.lateness = max(counts.lateness, seconds_to_micros(now - since))
    elif "pause" not in reasons:
        counts.held_for = max(counts.held_for, seconds_to_micros(now - due))


def _is_failing(job: Job[Any]) -> bool:
    return inspection.last_error(job) is not None


def _ended_job(last: Record, state: str) -> JobView:
    return JobView(
        id=last.job_id,
        name=last.name,
        key=last.key,
        tag=last.tag,
        state=state,
        due_at=last.started_at,
        attempts=last.attempt,
        error=last.error,
        is_kept=False,
    )

"""A `Scheduler` as a source. It has no index by name or time, so most answers are scans."""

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
from aiodefer._state.states import PENDING, RUNNING

from ._arguments import show_arguments
from ._recorder import Record, Recorder, summarize, to_text
from ._scans import Steps, Visit
from ._source import Source
from ._text import in_thread
from ._views import (
    MAX_SERIES,
    PAGE_SIZE,
    TIMELINE_CELL,
    TIMELINE_CELLS,
    Cursor,
    JobCounts,
    JobView,
    RunCounts,
    RunSelection,
    RunView,
    Selection,
    SeriesView,
    Situation,
    TaskCounts,
    TaskView,
)

_Soonest: TypeAlias = list[tuple[Cursor, Job[Any]]]

_NEVER = 1e12  # In seconds. It fits a cursor, as infinity does not.
# For how long a failure is a problem.
_RECENT = seconds_to_micros(3600)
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
        tasks = {name: TaskView(name=name, counts=each) for name, each in census.tasks.items()}
        for name, (failed, last_at) in self.recorder.failed().items():
            counts = replace(census.tasks.get(name) or TaskCounts(), failed=failed)
            tasks[name] = TaskView(name=name, counts=counts, is_failure_old=now - last_at > _RECENT)
        return Situation(
            now=now,
            tasks=list(tasks.values()),
            is_paused=self.scheduler.paused,
            phase=self.scheduler._lifecycle.describe(),
            lingering=len(self._table.lingering),
        )

    async def _count(self, census: JobCounts) -> Steps:
        table = self._table
        now, wall = table.monotonic(), await self.now()
        horizon = now + TIMELINE_CELL * TIMELINE_CELLS / SECOND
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
                            counts.running_for = max(
                                counts.running_for, seconds_to_micros(now - since)
                            )
                        continue
                    counts.pending += 1
                    if is_paused:
                        continue
                    if (due := inspection.due_time(table, job)) <= now:
                        counts.due += 1
                        if inspection.is_held_back(table, job):
                            counts.held += 1
                            counts.held_for = max(counts.held_for, seconds_to_micros(now - due))
                        else:
                            counts.lateness = max(counts.lateness, seconds_to_micros(now - due))
                    elif due < horizon and not is_series:
                        counts.timeline[(wall + seconds_to_micros(due - now)) // TIMELINE_CELL] += 1
                yield len(some)

    async def activity(self, visit: Visit, width: Micros, cells: int) -> RunCounts:
        activity = RunCounts(await self.now(), width, cells)
        self.recorder.fill(activity)
        return activity

    async def jobs(
        self, visit: Visit, wanted: Selection, after: Cursor | None
    ) -> tuple[list[JobView], Cursor | None]:
        if wanted.state == "failed":
            return self._failed_jobs(wanted, after)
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
        return views, found[PAGE_SIZE - 1][0] if has_more else None

    async def _find_soonest(self, wanted: Selection, after: Cursor, found: _Soonest) -> Steps:
        with closing(self._table.walk_in_steps()) as steps:
            for some in steps:
                entries = (
                    (
                        (
                            seconds_to_micros(min(inspection.due_time(self._table, job), _NEVER)),
                            job.id,
                        ),
                        job,
                    )
                    for job in some
                    if accepts(wanted, job)
                )
                later = [entry for entry in entries if entry[0] > after]
                found[:] = sorted([*found, *later], key=itemgetter(0))[: PAGE_SIZE + 1]
                yield len(some)

    def _failed_jobs(
        self, wanted: Selection, after: Cursor | None
    ) -> tuple[list[JobView], Cursor | None]:
        found = [
            record
            for record in self.recorder.records()
            if record.is_final
            and record.outcome == "failed"
            and wanted.name in (None, record.name)
            and wanted.tag in (None, record.tag)
            and wanted.key in (None, record.key)
            and (after is None or (record.serial,) < after)
        ]
        following = (found[PAGE_SIZE - 1].serial,) if len(found) > PAGE_SIZE else None
        return list(map(_ended_job, found[:PAGE_SIZE])), following

    async def job(self, visit: Visit, id: int) -> JobView | None:
        if self.recorder.recall(id) is None:
            last = next((each for each in self.recorder.records() if each.job_id == id), None)
            if last is not None and last.is_final:
                return _ended_job(last)
            await self.jobs(visit, Selection(id=id), None)
        job = self.recorder.recall(id)
        return None if job is None or job._has_ended() else self._view(job, is_whole=True)

    async def runs(self, wanted: RunSelection, after: Cursor | None, limit: int) -> list[RunView]:
        found = [
            record
            for record in self.recorder.records()
            if wanted.outcome in (None, record.outcome)
            and wanted.name in (None, record.name)
            and wanted.key in (None, record.key)
            and wanted.id in (None, record.job_id)
            and (after is None or (record.serial,) < after)
        ]
        is_whole = wanted.id is not None
        # A traceback reads its lines from their files.
        return await in_thread(
            lambda: [record.to_view(with_traceback=is_whole) for record in found[:limit]]
        )

    async def series(self) -> list[SeriesView]:
        views = []
        jobs = *self.recorder.failing_series(), *inspection.newest_series(self._table, MAX_SERIES)
        for index, job in enumerate(list(dict.fromkeys(jobs))[:MAX_SERIES]):
            if index % PAGE_SIZE == 0:
                await anyio.lowlevel.checkpoint()
            if job._has_ended():
                continue
            slot, runs = inspection.next_slot(self._table, job)
            views.append(
                SeriesView(
                    job=self._view(job),
                    trigger=cast(Recurring, job.trigger),
                    slot_at=self._to_wall(slot),
                    runs=runs,
                    is_failing=_is_failing(job),
                )
            )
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


def _is_failing(job: Job[Any]) -> bool:
    return inspection.last_error(job) is not None


def _ended_job(last: Record) -> JobView:
    return JobView(
        id=last.job_id,
        name=last.name,
        key=last.key,
        tag=last.tag,
        state="cancelled" if last.outcome == "snoozed" else last.outcome,
        args=None,
        due_at=last.ended_at - seconds_to_micros(last.duration),
        attempts=last.attempt,
        error=last.error,
        is_kept=False,
    )

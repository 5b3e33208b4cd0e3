"""A `Scheduler` as a source of jobs. It has no index by name or time, so most reads are scans."""

import os
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from math import inf
from operator import itemgetter, methodcaller
from typing import Any, Literal, TypeAlias, cast

import anyio.lowlevel

from aiodefer._checks import show
from aiodefer._policy import Recurring
from aiodefer._policy.timescales import END_OF_TIME, SECOND, Micros, seconds_to_micros, to_micros
from aiodefer._scheduler import Scheduler
from aiodefer._state import inspection
from aiodefer._state.admission import lateness_past_limit
from aiodefer._state.job import Job
from aiodefer._state.states import FAILED, PENDING, RUNNING
from aiodefer._state.table import JobTable
from aiodefer._state.waits import limit_opened_at

from ._arguments import show_arguments
from ._recorder import Record, Recorder, summarize, to_text
from ._scans import Steps, Visit, to_set
from ._source import Action, BaseSource, states_for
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
_CHANGES_PER_STEP = 100
_CHANGES: dict[Action, Callable[[Job[Any]], bool]] = {
    "cancel": methodcaller("cancel", interrupt=True),
    "pause": methodcaller("pause"),
    "resume": methodcaller("resume"),
    "run": methodcaller("run_now"),
}


class MemorySource(BaseSource):
    id: Literal["memory"] = "memory"
    title = "In memory"

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler
        self._table = scheduler._table
        self._recorder = Recorder(self._table)
        weakref.finalize(self, scheduler.add_listener(self._recorder.hear))

    @property
    def label(self) -> str:
        """Where the jobs are. It holds no password."""
        return f"the Scheduler of process {os.getpid()}"

    async def now(self) -> Micros:
        return to_micros(self._table.clock.now())

    async def situation(self, visit: Visit) -> Situation:
        now = await self.now()
        census = await self.scans.read(visit, "census", JobCounts(), self._count)
        counts = JobCounts({name: replace(task) for name, task in census.items()})
        for name, (jobs, last_at) in self._recorder.failed().items():
            counts[name].failed, counts[name].is_failure_old = jobs, now - last_at > DAY
        for name, runs in self._recorder.expired(now - DAY).items():
            counts[name].expired = runs
        for job in self._recorder.failing_series():
            name = to_text(job.name) or ""
            if job.state is FAILED:  # It ran out later than its last run, which no event tells.
                if any(now - at <= DAY for _, at in self._recorder.outcomes(job.id)):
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

    async def activity(self, visit: Visit, empty: RunCounts) -> RunCounts:
        self._recorder.fill(empty)
        return empty

    async def jobs(
        self, visit: Visit, wanted: Selection, after: Cursor | None
    ) -> tuple[list[JobView], Cursor | None]:
        """A page of jobs, and where the next begins. A key's jobs are in their order in line."""
        is_past_line = wanted.key is not None and after is not None and after[0] > 0
        if wanted.state == "failed" or is_past_line:
            return self._failed_jobs(wanted, after, PAGE_SIZE)
        fill = partial(self._find_soonest, wanted, after or ())
        found: _Soonest = await self.scans.read(visit, (wanted, after), [], fill)
        found, views = found.copy(), []
        for _, job in found[:PAGE_SIZE]:
            if _accepts(wanted, job):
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
                entries = ((self._place(wanted, job), job) for job in some if _accepts(wanted, job))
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
        failed = self._recorder.records(
            is_final=True, outcome="failed", name=name, tag=tag, key=key
        )
        found = [each for each in failed if after is None or (1, *each.position) <= after]
        following = (1, *found[limit].position) if len(found) > limit else None
        return [_ended_job(record, "failed") for record in found[:limit]], following

    async def job(self, visit: Visit, id: int) -> JobView | None:
        last = next(iter(self._recorder.records(job_id=id)), None)
        if self._recorder.recall(id) is None:
            if last is not None and last.is_final:
                return _ended_job(last, "cancelled" if last.outcome == "snoozed" else last.outcome)
            await self.jobs(visit, Selection(id=id), None)
        if (job := self._recorder.recall(id)) is not None and job._has_ended():
            return last and _ended_job(last, job.state.value)
        return None if job is None else self._view(job, is_whole=True)

    async def runs(self, wanted: RunSelection, after: Cursor | None, limit: int) -> list[Record]:
        """The runs that match, newest first."""
        outcome, name, key, id = wanted
        found = self._recorder.records(outcome=outcome, name=name, key=key, job_id=id)
        return [each for each in found if after is None or each.position < after][:limit]

    async def series(self) -> list[SeriesView]:
        """Up to `MAX_SERIES` series. The failing and orphaned are the last to be left out."""
        views = []
        jobs = *self._recorder.failing_series(), *inspection.newest_series(self._table, MAX_SERIES)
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
        """For each series, how its latest runs ended and when, newest first."""
        return [self._recorder.outcomes(job.id) for job in series]

    async def matches(self, action: Action, wanted: Selection) -> Sequence[int]:
        """The ids of all the wanted jobs that the action would change."""
        async with aclosing(self._select(wanted)) as jobs:
            return [
                job.id
                async for job in jobs
                if job.state in states_for(action, is_paused=job.paused)
            ]

    async def change(self, action: Action, ids: Sequence[int], wanted: Selection) -> int:
        """Act on the jobs with these ids that are still as wanted, and return how many changed."""
        chosen = await to_set(ids)
        changed = seen = 0
        async with aclosing(self._select(wanted)) as jobs:
            async for job in jobs:
                if job.id in chosen:
                    changed += _CHANGES[action](job)
                    if (seen := seen + 1) % _CHANGES_PER_STEP == 0:
                        await anyio.lowlevel.checkpoint()
        return changed

    async def set_paused(self, name: str | None, *, is_paused: bool) -> None:
        (self.scheduler.pause if is_paused else self.scheduler.resume)()

    async def count_too_late(self, wanted: Selection, *, is_paused: bool) -> tuple[int, bool]:
        """Count the jobs that a resume would drop, and say whether some jobs went unchecked."""
        count, now = 0, self._table.monotonic()
        async with aclosing(self._select(wanted)) as jobs:
            async for job in jobs:
                if _expires_at(job) is not None and job.paused == is_paused:
                    count += lateness_past_limit(job, now) is not None
        return count, False

    async def _select(self, wanted: Selection) -> AsyncGenerator[Job[Any], None]:
        if wanted.id is not None and (known := self._recorder.recall(wanted.id)) is not None:
            if _accepts(wanted, known):
                yield known
            return
        with closing(self._table.walk_in_steps()) as steps:
            for some in steps:
                for job in some:
                    if _accepts(wanted, job):
                        yield job
                await anyio.lowlevel.checkpoint()

    def _view(self, job: Job[Any], *, is_whole: bool = False) -> JobView:
        table, state = self._table, job.state
        self._recorder.remember(job)
        seen = inspection.inspect_job(table, job)
        if seen.key_holder is not None:
            self._recorder.remember(seen.key_holder)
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
            expires_at=_expires_at(job),
            progress=job.progress,
        )

    def _to_wall(self, time: float | None) -> Micros | None:
        if time is None or time == inf:
            return None
        try:
            return to_micros(self._table.anchor.to_wall(time))
        except OverflowError:  # Rounding, at the last instant that a datetime can hold.
            return END_OF_TIME


def _accepts(wanted: Selection, job: Job[Any]) -> bool:
    state, name, tag, key, id = wanted
    return (
        (id is None or job.id == id)
        and (job.state is PENDING or job.state is RUNNING)
        and (state is None or (job.paused if state == "paused" else job.state == state))
        and (name is None or to_text(job.name) == name)
        and (tag is None or to_text(job.tag) == tag)
        and (key is None or to_text(job.key) == key)
    )


def _expires_at(job: Job[Any]) -> Micros | None:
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

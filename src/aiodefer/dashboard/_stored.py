"""A store as a source of jobs. Reads go on the scheduler's reading thread, in short turns."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Literal

from aiodefer._checks import show
from aiodefer._policy.timescales import END_OF_TIME, Micros, seconds_to_micros, to_micros
from aiodefer.durable import DurableScheduler
from aiodefer.durable._admin import (
    ALL_STATES,
    DUE,
    LISTED_STATES,
    PENDING,
    RUNNING,
    JobDetails,
    JobFilter,
    RowState,
    RunFilter,
    RunRow,
    Status,
    TaskFigures,
    TimeSpans,
    load_progress,
    place_in_line,
    split_header,
)

from ._scans import Steps, Visit, without
from ._source import MAX_CHECKED, Action, BaseSource, states_for
from ._views import (
    DAY,
    MAX_SERIES,
    OUTCOMES_OF_A_SERIES,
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
    fill_in,
)

# Counts below this are read afresh for each page. Larger ones come from a scan.
_COUNT_LIMIT = 1000
# In seconds. A page must soon say that the database has frozen.
_PATIENCE = 10.0
_UNKNOWN_TRIGGER = "A trigger that this process lacks"


class StoredSource(BaseSource):
    id: Literal["store"] = "store"
    title = "Stored"

    def __init__(self, jobs: DurableScheduler) -> None:
        super().__init__()
        self.admin = jobs._admin.with_patience(_PATIENCE)

    @property
    def label(self) -> str:
        return self.admin.label

    async def now(self) -> Micros:
        return await self.admin.now()

    async def situation(self, visit: Visit) -> Situation:
        figures = await self.admin.figures(_COUNT_LIMIT)
        now = to_micros(figures.now)
        census = await self.scans.read(visit, "census", JobCounts(), partial(self._count, now))
        failing = await self.admin.failing_series(MAX_SERIES)
        failing_of = Counter(job.row.name for job in failing)
        one_failing = {job.row.name: _to_view(job) for job in failing}
        expired, ended = await self.admin.count_losses(now - DAY)
        orphan_due_at = {note.name: to_micros(note.due_at) for note in figures.orphans}
        declared_at = await self.admin.last_declared() if figures.orphans else {}
        jobless = {*expired, *ended} - {task.name for task in figures.tasks}
        tasks = []
        for task in *figures.tasks, *map(TaskFigures, jobless):
            scanned = census.get(task.name) or TaskView(task.name)
            failed = _beyond_limit(task.failed, scanned.failed + task.failing_series)
            view = fill_in(
                TaskView,
                task,
                pending=_beyond_limit(task.pending, scanned.pending),
                due=_beyond_limit(task.due, scanned.due),
                failed=failed - task.failing_series,
                paused=scanned.paused,
                failing_series=max(task.failing_series, failing_of[task.name]),
                is_ready_cut=task.due >= _COUNT_LIMIT,
                expired=expired.get(task.name, 0),
                ended_series=ended.get(task.name, 0),
                lateness=seconds_to_micros(task.lateness),
                held_for=seconds_to_micros(task.held_for),
                running_for=seconds_to_micros(task.running_for),
                timeline=scanned.timeline,
                is_paused=task.paused,
                orphan_due_at=orphan_due_at.get(task.name),
                declared_at=declared_at.get(task.name),
                failing=one_failing.get(task.name),
            )
            tasks.append(view)
        slowed_by = None if figures.old_snapshot is None else str(figures.old_snapshot)
        return Situation(now=now, tasks=tasks, slowed_by=slowed_by)

    async def _count(self, now: Micros, census: JobCounts) -> Steps:
        first_cell, after = now // TIMELINE_CELL, -(2**63)
        spans = TimeSpans(first_cell * TIMELINE_CELL, TIMELINE_CELL, DAY // TIMELINE_CELL)
        while tallies := await self.admin.tally_step(after, now, spans):
            for name, status, is_paused, cell, jobs, last_id in tallies:
                after, counts = max(after, last_id), census.of(name)
                counts.failed += jobs * (status is Status.FAILED)
                counts.paused += jobs * bool(is_paused and status in (*PENDING, *RUNNING))
                counts.pending += jobs * (status in PENDING)
                counts.due += jobs * (status in DUE)
                if status is Status.NOT_DUE and cell is not None and not is_paused:
                    counts.timeline[first_cell + cell] += jobs
            yield sum(tally.jobs for tally in tallies)

    async def activity(self, visit: Visit, empty: RunCounts) -> RunCounts:
        return await self.scans.read(visit, ("activity", empty.width), empty, self._count_runs)

    async def _count_runs(self, activity: RunCounts) -> Steps:
        spans = TimeSpans(activity.start, activity.width, len(activity.runs))
        before = spans.end
        while before > spans.start:
            cells, before = await self.admin.tally_runs(spans, before)
            for cell in cells:
                activity.add(*cell)
            yield sum(runs for _, runs, _ in cells)

    async def jobs(
        self, visit: Visit, wanted: Selection, after: Cursor | None
    ) -> tuple[list[JobView], Cursor | None]:
        position = (after[0], after[1]) if after is not None and len(after) == 2 else None
        listed = _to_filter(wanted, ALL_STATES)
        if listed.paused:  # The list has the jobs of a paused task too, but its buttons spare them.
            listed = listed._replace(paused_tasks=await self.admin.paused_tasks())
        found = await self.admin.page_in_detail(listed, position, PAGE_SIZE + 1)
        last = found[PAGE_SIZE - 1].row if len(found) > PAGE_SIZE else None
        following = last and ((last.due_at, last.id) if wanted.key is None else place_in_line(last))
        return list(map(_to_view, found[:PAGE_SIZE])), following

    async def job(self, visit: Visit, id: int) -> JobView | None:
        job = await self.admin.details(id)
        if job is not None and job.status is not Status.FINISHED:
            return _to_view(job, is_whole=True)
        if (ended := await self.admin.find(id)) is None:
            return None
        return JobView(
            id=id,
            name=ended.name,
            key=ended.key,
            tag=ended.tag,
            state=ended.state.value,
            due_at=to_micros(ended.due_at),
            attempts=ended.attempts,
            error=ended.last_error,
            is_kept=False,
        )

    async def children(self, job: JobView, limit: int) -> list[JobView]:
        """Some of the job's children that have not succeeded, the failed ones first."""
        found = await self.admin.children(job.id, limit) if job.has_steps else []
        return list(map(_to_view, found))

    async def runs(self, wanted: RunSelection, after: Cursor | None, limit: int) -> list[RunRow]:
        position = after if after is not None and len(after) == 3 else None
        run_filter = RunFilter(wanted.name, wanted.key, wanted.id, wanted.outcome, position)
        return await self.admin.runs(run_filter, limit)

    async def series(self) -> list[SeriesView]:
        found, orphans, failing = await self.admin.series(MAX_SERIES)
        return [
            SeriesView(
                job=_to_view(job),
                trigger=job.trigger,
                slot_at=None if job.status is Status.FAILED else job.row.slot_at,
                runs=job.row.runs,
                is_failing=job.status is Status.FAILED or job.row.id in failing,
                is_orphan=job.row.id in orphans,
            )
            for job in found
        ]

    async def outcomes(self, series: Sequence[JobView]) -> list[list[tuple[str, Micros]]]:
        keys = [job.key or job.name for job in series]
        return await self.admin.last_outcomes(keys, OUTCOMES_OF_A_SERIES)

    async def matches(self, action: Action, wanted: Selection) -> Sequence[int]:
        listed = _to_filter(wanted)
        if wanted.id is not None:
            job = await self.admin.details(wanted.id, "none")
            if job is None or not listed.accepts(row := job.row):
                return []
            if action == "run" and row.waits_for in ("signal", "children"):
                return []
            return [row.id] if row.state in states_for(action, is_paused=row.is_paused) else []
        states = states_for(action, is_paused=action == "resume")
        listed = listed._replace(states=[each for each in listed.states if each in states])
        paused = listed._replace(paused=True)
        ids = await self.admin.ids_of(paused if action == "resume" else listed)
        return await without(ids, await self.admin.ids_of(paused)) if action == "pause" else ids

    async def change(self, action: Action, ids: Sequence[int], wanted: Selection) -> int:
        if action == "retry" and wanted.id is not None:
            return int(bool(ids) and await self.admin.change_one("retry", wanted.id))
        change = "remove" if action == "cancel" else action
        return await self.admin.change_many(change, ids, _to_filter(wanted))

    async def set_paused(self, name: str | None, *, is_paused: bool) -> None:
        if name is not None:
            await self.admin.set_paused(name, is_paused=is_paused)

    async def count_too_late(self, wanted: Selection, *, is_paused: bool) -> tuple[int, bool]:
        now = await self.admin.now()
        if wanted.id is None:
            listed = _to_filter(wanted)
            listed = listed._replace(states=["pending"], paused=is_paused)
            jobs = await self.admin.page_in_detail(listed, None, MAX_CHECKED + 1)
        else:
            jobs = [job] if (job := await self.admin.details(wanted.id, "none")) else []
        deadlines = (job.expires_at for job in jobs if job.row.is_paused == is_paused)
        count = sum(each is not None and each < now for each in deadlines)
        return count, len(jobs) > MAX_CHECKED and jobs[-1].row.due_at < now


def _to_filter(wanted: Selection, states: Sequence[RowState] = LISTED_STATES) -> JobFilter:
    """The store's filter for the wanted jobs, by default for those that can be changed."""
    is_paused = wanted.state == "paused"
    if wanted.state is not None:
        chosen = ("pending", "running") if is_paused else (wanted.state,)
        states = [each for each in states if each in chosen]
    return JobFilter(states, wanted.name, wanted.tag, wanted.key, is_paused)


def _to_view(job: JobDetails, *, is_whole: bool = False) -> JobView:
    row = job.row
    is_endless = row.waits_for is not None and row.due_at >= END_OF_TIME
    return fill_in(
        JobView,
        row,
        job,
        args=_show_args(row.args, is_whole=is_whole),
        due_at=None if is_endless else row.due_at,
        waits_without_end=is_endless,
        error=row.last_error,
        trigger=row.series and (_UNKNOWN_TRIGGER if job.trigger is None else show(job.trigger)),
        started_at=row.started_at if row.is_leased else None,
        worker=row.worker if row.is_leased else None,
        has_lapsed=job.status is Status.LAPSED,
        group=row.limit_group,
        expires_at=job.expires_at and min(job.expires_at, END_OF_TIME),
        progress=load_progress(row.progress),
    )


def _show_args(args: str, *, is_whole: bool) -> str:
    """Format a job's stored arguments. A preview may have been cut short, and so be no JSON."""
    indent, between = (2, "\n") if is_whole else (None, ", ")
    keywords, text = split_header(args)
    try:
        shown = [
            json.dumps(each, indent=indent, ensure_ascii=False) for each in json.loads(text)[:]
        ]
        for index, keyword in enumerate(keywords, -len(keywords)):
            shown[index] = f"{keyword}={shown[index]}"
    except (ValueError, TypeError, LookupError, RecursionError):
        return text.removeprefix("[")
    return between.join(shown)


def _beyond_limit(counted: int, scanned: int) -> int:
    return counted if counted < _COUNT_LIMIT else max(counted, scanned)

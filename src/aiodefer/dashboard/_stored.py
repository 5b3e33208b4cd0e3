"""A store as a source. Its reads share the `DurableScheduler`'s reading thread, in short turns."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from aiodefer._clock import Clock
from aiodefer._policy.timescales import Micros, span, to_micros
from aiodefer.durable import DurableScheduler
from aiodefer.durable._inventory import to_filter
from aiodefer.durable._rules.requests import Change, Revive
from aiodefer.durable._rules.row import Row, RowState, to_storable
from aiodefer.durable._rules.rowset import RowSet
from aiodefer.durable._rules.steering import Pause, Resume, RunNow
from aiodefer.durable._store import survey
from aiodefer.durable._store.base import Store
from aiodefer.durable._store.figures import failing_ids, read_figures
from aiodefer.durable._store.history import RunFilter, list_runs
from aiodefer.durable._store.listing import JobFilter, JobPosition, list_positions
from aiodefer.durable._store.queries import find_row
from aiodefer.durable._store.statements import Statements
from aiodefer.durable._store.survey import BEFORE_ALL_IDS, ROWS_PER_STEP, TimeSpans
from aiodefer.durable._store.transactions import read_now
from aiodefer.durable._store.workers import find_orphans, list_workers

from ._scans import Steps, Visit
from ._source import Source
from ._stored_rows import RowViewer, known_trigger, to_run_view
from ._views import (
    MAX_SERIES,
    OUTCOMES_OF_A_SERIES,
    PAGE_SIZE,
    TIMELINE_CELL,
    TIMELINE_CELLS,
    Action,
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
    WorkerView,
)

T = TypeVar("T")

# Counts below this are read afresh for each page. Larger ones come from a scan.
_COUNT_LIMIT = 1000
# In seconds. A page must soon say that the database has frozen.
_PATIENCE = 10.0
# Before any time that a job can be due at.
_IN_TURN = -(2**62)
_CHANGEABLE: tuple[RowState, ...] = ("pending", "running", "failed")
_ALL_STATES: tuple[RowState, ...] = (*_CHANGEABLE, "cancelled")


@dataclass(frozen=True, kw_only=True)
class _Remove(Change[bool]):
    """Ends one job, and cuts its run short, unless it has ceased to match since it was chosen."""

    id: int
    wanted: Selection

    def apply(self, rows: RowSet) -> bool:
        if (row := rows.get(self.id)) is None or not _accepts(self.wanted, _CHANGEABLE, row):
            return False
        rows.interrupt(row)
        return True


_CHANGES: dict[Action, Callable[..., Change[bool]]] = {
    "retry": Revive,
    "pause": Pause,
    "resume": Resume,
    "run": RunNow,
}


class StoredSource(Source):
    id = "store"
    title = "Stored"

    def __init__(self, jobs: DurableScheduler) -> None:
        super().__init__()
        self._jobs = jobs

    @property
    def label(self) -> str:
        return self._jobs._lifetime.reader.store.label

    @property
    def _clock(self) -> Clock | None:
        return self._jobs._lifetime.settings.clock

    async def _read(self, work: Callable[[Store], T]) -> T:
        return await self._jobs._lifetime.reader.call(work, _PATIENCE)

    async def _query(self, work: Callable[[Statements], T]) -> T:
        def in_transaction(store: Store) -> T:
            with store.transaction(write=False) as statements:
                return work(statements)

        return await self._read(in_transaction)

    async def now(self) -> Micros:
        return await self._query(partial(read_now, clock=self._clock))

    async def situation(self, visit: Visit) -> Situation:
        figures = await self._read(partial(read_figures, clock=self._clock, limit=_COUNT_LIMIT))
        now = to_micros(figures.now)
        census = await self.scans.read(visit, "census", JobCounts(), partial(self._count, now))
        tasks = []
        for task in figures.tasks:
            scanned = census.tasks.get(task.name) or TaskCounts()
            counts = TaskCounts(
                pending=_beyond_limit(task.pending, scanned.pending),
                due=_beyond_limit(task.due, scanned.due),
                running=task.running,
                failed=_beyond_limit(task.failed, scanned.failed + task.failing_series)
                - task.failing_series,
                paused=scanned.paused,
                failing_series=task.failing_series,
                lapsed=task.lapsed,
                held=task.due_held,
                lateness=span(task.lateness),
                held_for=span(task.held_for),
                running_for=span(task.running_for),
                timeline=scanned.timeline,
            )
            tasks.append(
                TaskView(
                    name=task.name,
                    counts=counts,
                    is_paused=task.paused,
                    workers=task.workers,
                    orphans=task.orphans,
                )
            )
        return Situation(now=now, tasks=tasks)

    async def _count(self, now: Micros, census: JobCounts) -> Steps:
        first_cell, after = now // TIMELINE_CELL, BEFORE_ALL_IDS
        grid = TimeSpans(first_cell * TIMELINE_CELL, TIMELINE_CELL, TIMELINE_CELLS)
        while tallies := await self._read(
            partial(survey.tally_jobs, after_id=after, now=now, grid=grid)
        ):
            for name, state, is_paused, is_due, cell, jobs, last_id in tallies:
                after, counts = max(after, last_id), census.of(to_storable(str(name)))
                counts.failed += jobs * (state == "failed")
                counts.paused += jobs * bool(is_paused and state in ("pending", "running"))
                if state == "pending":
                    counts.pending += jobs
                    counts.due += jobs * bool(is_due)
                    if cell is not None and not is_paused:
                        counts.timeline[first_cell + cell] += jobs
            yield sum(tally.jobs for tally in tallies)

    async def activity(self, visit: Visit, width: Micros, cells: int) -> RunCounts:
        empty = RunCounts(await self.now(), width, cells)
        return await self.scans.read(visit, ("activity", width), empty, self._count_runs)

    async def _count_runs(self, activity: RunCounts) -> Steps:
        grid = TimeSpans(activity.start, activity.width, len(activity.runs))
        for name in await self._read(survey.names_with_runs):
            before = grid.end
            while before > grid.start:
                step = partial(survey.tally_runs, name=name, grid=grid, before=before)
                cells, before = await self._read(step)
                for cell in cells:
                    activity.add(*cell)
                yield sum(runs for _, runs, _ in cells)

    async def jobs(
        self, visit: Visit, wanted: Selection, after: Cursor | None
    ) -> tuple[list[JobView], Cursor | None]:
        found: list[JobPosition] = []
        position = (after[0], after[1]) if after is not None and len(after) == 2 else None
        fill = partial(self._find, wanted, _ALL_STATES, position, PAGE_SIZE + 1)
        found = (await self.scans.read(visit, (wanted, after), found, fill))[: PAGE_SIZE + 1]
        ids, accepts = [id for _, id in found[:PAGE_SIZE]], partial(_accepts, wanted, _ALL_STATES)
        views = await self._views(
            lambda statements: [*filter(accepts, survey.preview_rows(statements, ids))]
        )
        has_more = len(found) > PAGE_SIZE and type(found[PAGE_SIZE - 1][0]) is int
        return [view for _, view in views], found[PAGE_SIZE - 1] if has_more else None

    async def _find(
        self,
        wanted: Selection,
        states: Sequence[RowState],
        after: JobPosition | None,
        limit: float,
        found: list[JobPosition],
    ) -> Steps:
        """Soonest first. A key's live jobs come before all, in turn, at the time `_IN_TURN`."""
        listed, key, is_paused = _to_filter(wanted, states), wanted.key, wanted.state == "paused"

        async def sift(page: list[JobPosition]) -> list[JobPosition]:
            ids = [id for _, id in page]
            kept = set(
                await self._read(partial(survey.sift_ids, ids=ids, key=key, is_paused=is_paused))
            )
            return [position for position in page if position[1] in kept]

        if key is not None:
            after = after or (_IN_TURN, BEFORE_ALL_IDS)
            while after[0] == _IN_TURN and len(found) < limit:
                read = partial(
                    survey.ids_of_key,
                    key=key,
                    wanted=listed,
                    after_id=after[1],
                    limit=ROWS_PER_STEP,
                )
                if not (page := [(_IN_TURN, id) for id in await self._query(read)]):
                    break
                found += await sift(page)
                after = page[-1]
                yield len(page)
            after = None if after[0] == _IN_TURN else after
            listed = listed._replace(states=[each for each in listed.states if each == "failed"])

        must_sift = key is not None or is_paused
        size = ROWS_PER_STEP if must_sift else int(min(limit, ROWS_PER_STEP))
        while len(found) < limit:
            page = await self._read(partial(list_positions, wanted=listed, after=after, limit=size))
            found += await sift(page) if must_sift else page
            if len(page) < size or type(page[-1][0]) is not int:  # Damage, which sorts last.
                return
            after = page[-1]
            yield len(page)

    async def job(self, visit: Visit, id: int) -> JobView | None:
        views = await self._views(
            lambda statements: [row for row in statements.find(id=id) if row.state != "finished"],
            is_whole=True,
        )
        return views[0][1] if views else None

    async def runs(self, wanted: RunSelection, after: Cursor | None, limit: int) -> list[RunView]:
        position = after if after is not None and len(after) == 3 else None
        run_filter = RunFilter(wanted.name, wanted.key, wanted.id, wanted.outcome, position)
        runs = await self._read(lambda store: list_runs(store, run_filter, limit))
        return list(map(to_run_view, runs))

    async def series(self) -> list[SeriesView]:
        orphans: set[int] = set()
        failing: set[int] = set()

        def select(statements: Statements) -> list[Row]:
            now = read_now(statements, self._clock)
            orphans.update(row.id for row in find_orphans(statements, now))
            failing.update(failing_ids(statements, MAX_SERIES))
            troubled = survey.preview_rows(statements, [*sorted(orphans), *sorted(failing)])
            rows = {row.id: row for row in (*troubled, *survey.series_rows(statements, MAX_SERIES))}
            return list(rows.values())[:MAX_SERIES]

        return [
            SeriesView(
                job=view,
                trigger=known_trigger(row, self._jobs._tasks),
                slot_at=row.slot_at if row.state != "failed" else None,
                runs=row.runs,
                is_failing=row.state == "failed" or row.id in failing,
                is_orphan=row.id in orphans,
            )
            for row, view in await self._views(select)
        ]

    async def outcomes(self, series: Sequence[JobView]) -> list[list[tuple[str, Micros]]]:
        def read(statements: Statements) -> list[list[tuple[str, Micros]]]:
            statements.avoid_sorting()
            keys = (job.key or job.name for job in series)
            return [survey.last_outcomes(statements, key, OUTCOMES_OF_A_SERIES) for key in keys]

        return await self._query(read)

    async def workers(self) -> list[WorkerView]:
        return [
            WorkerView(
                id=each.id,
                host=each.host,
                pid=each.pid,
                version=each.version,
                tasks=each.tasks,
                running=each.running,
                started_at=to_micros(each.started_at),
                seen_at=to_micros(each.seen_at),
            )
            for each in await self._read(partial(list_workers, clock=self._clock))
        ]

    async def matches(self, wanted: Selection) -> Sequence[int]:
        if (id := wanted.id) is not None:
            row = await self._read(lambda store: find_row(store, id))
            return [id] if row is not None and _accepts(wanted, _CHANGEABLE, row) else []
        ids = array("q")
        found: list[JobPosition] = []
        async for _ in self._find(wanted, _CHANGEABLE, None, float("inf"), found):
            ids.extend(id for _, id in found)
            found.clear()
        ids.extend(id for _, id in found)
        return ids

    async def change(self, action: Action, ids: Sequence[int], wanted: Selection) -> int:
        inventory = self._jobs._inventory
        if action == "retry" and wanted.id is not None:
            return len(ids) and await self._jobs.retry(wanted.id)  # It says why it refuses.
        kind = partial(_Remove, wanted=wanted) if action == "cancel" else _CHANGES[action]
        return await inventory.change_ids(
            action, array("q", ids), lambda id, key, _: kind(id=id, key=key)
        )

    async def set_paused(self, name: str | None, *, is_paused: bool) -> None:
        if name is not None:
            await (self._jobs.pause_task if is_paused else self._jobs.resume_task)(name)

    async def _views(
        self, select: Callable[[Statements], list[Row]], *, is_whole: bool = False
    ) -> list[tuple[Row, JobView]]:
        served = {name for worker in await self.workers() for name in worker.tasks}

        def read(statements: Statements) -> list[tuple[Row, JobView]]:
            now = read_now(statements, self._clock)
            viewer = RowViewer(statements, now, self._jobs._tasks, served)
            return [(row, viewer.view(row, is_whole=is_whole)) for row in select(statements)]

        return await self._query(read)


def _to_filter(wanted: Selection, states: Sequence[RowState]) -> JobFilter:
    if wanted.state is not None:
        chosen = ("pending", "running") if wanted.state == "paused" else (wanted.state,)
        states = [each for each in states if each in chosen]
    return to_filter(states, wanted.name, wanted.tag)


def _accepts(wanted: Selection, states: Sequence[RowState], row: Row) -> bool:
    return _to_filter(wanted, states).accepts(row) and (row.is_paused or wanted.state != "paused")


def _beyond_limit(counted: int, scanned: int) -> int:
    return counted if counted < _COUNT_LIMIT else max(counted, scanned)

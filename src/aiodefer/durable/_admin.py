"""The one door for whoever reads or repairs a store: the dashboard, the command and the metrics.

They use nothing else of `durable/` that is private, so each question has one answer for all of
them. `DurableScheduler`'s own methods go through here too.
"""

from array import array
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Concatenate, Literal, ParamSpec, TypeAlias, TypeVar

from aiodefer._checks import check_choice, show
from aiodefer._clock import Clock, to_clock
from aiodefer._errors import KeyConflictError
from aiodefer._log import Subject, logger
from aiodefer._policy.timescales import Micros
from aiodefer._state.states import JobState

from ._checks import check_text
from ._lifetime import Lifetime
from ._rules.figures import SeriesNote, StoreFigures, TaskFigures, WorkerInfo
from ._rules.payloads import load_progress, split_header
from ._rules.requests import Change, EditJob, cancel, delete, revive
from ._rules.row import LISTED_STATES, Row, RowState, StoredJob
from ._rules.runs import RunFilter, RunRow
from ._rules.status import DUE, PENDING, RUNNING, JobDetails, JobFilter, JobPosition, Status
from ._rules.steering import Pause, Resume, RunNow
from ._steps.row import StepRow
from ._steps.tables import read_steps
from ._store.base import PATIENCE, Store, StoreError
from ._store.reads import counts, jobs, series, workers
from ._store.reads.counts import TimeSpans
from ._store.reads.details import describe_jobs
from ._store.reads.jobs import place_in_line
from ._store.reads.runs import count_losses, last_outcomes, list_runs, tally_runs
from ._store.reads.steps import latest_steps, some_children
from ._store.sql import MAX_INTEGER
from ._store.statements import Args, Statements
from ._store.thread import Call
from ._store.transactions import commit_changes, set_task_paused
from ._tasks import TaskRegistry

__all__ = [
    "ALL_STATES",
    "DUE",
    "LISTED_STATES",
    "PATIENCE",
    "PENDING",
    "RUNNING",
    "Admin",
    "JobDetails",
    "JobFilter",
    "RowState",
    "RunFilter",
    "RunRow",
    "SeriesNote",
    "Status",
    "StoreFigures",
    "TaskFigures",
    "TimeSpans",
    "load_progress",
    "place_in_line",
    "split_header",
    "to_filter",
]

P = ParamSpec("P")
T = TypeVar("T")

# `remove` is `delete`, and `interrupt` is `cancel`, but each also cuts a run short.
Action: TypeAlias = Literal[
    "retry", "delete", "remove", "cancel", "interrupt", "pause", "resume", "run"
]


ALL_STATES: tuple[RowState, ...] = (*LISTED_STATES, "cancelled")

_STEERING: dict[Action, Callable[..., Change[bool]]] = {
    "pause": Pause,
    "resume": Resume,
    "run": RunNow,
}
_ENDINGS: dict[Action, Callable[..., bool]] = {
    "delete": partial(delete, interrupt=False),
    "remove": partial(delete, interrupt=True),
    "cancel": partial(cancel, interrupt=False),
    "interrupt": partial(cancel, interrupt=True),
}
_IDS_PER_READ = 10_000
_JOBS_PER_COMMIT = 250  # Each may take a lock, and a worker's turn may be waiting.


def _reading(
    work: Callable[Concatenate[Statements, P], T],
) -> Callable[Concatenate["Admin", P], Coroutine[Any, Any, T]]:
    """Make a method of `Admin` that runs `work` in one reading transaction."""
    return lambda admin, /, *args, **kwargs: admin._read(work, *args, **kwargs)


@dataclass(frozen=True)
class Admin:
    """Lists, counts, explains and changes the jobs of one scheduler's store.

    Args:
        _patience: After so many seconds a read raises `StoreError`. By default it waits as long as
            any other call.
    """

    _lifetime: Callable[[], Lifetime]  # Asked each time, since a test may override the store.
    _tasks: TaskRegistry
    _patience: float | None = None

    # The questions that one function of `reads` answers.
    statistics = _reading(counts.count_all)
    figures = _reading(counts.read_figures)
    tally_step = _reading(counts.tally_step)
    count = _reading(jobs.count_rows)
    latest_steps = _reading(latest_steps)
    children = _reading(some_children)
    last_declared = _reading(workers.last_declared)
    runs = _reading(list_runs)
    count_losses = _reading(count_losses)
    last_outcomes = _reading(last_outcomes)
    tally_runs = _reading(tally_runs)

    def with_patience(self, seconds: float) -> "Admin":
        return Admin(self._lifetime, self._tasks, seconds)

    # The store as a whole.

    @property
    def label(self) -> str:
        """Where the store is. It holds no password."""
        return self._lifetime().reader.store.label

    @property
    def clock(self) -> Clock:
        """The clock of this process's worker."""
        return to_clock(self._lifetime().settings.clock)

    def accept_old_store(self) -> None:
        """Before any other call: use the store as it is, even if it lacks a migration."""
        lifetime = self._lifetime()
        lifetime.reader.store.is_for_command = lifetime.writer.store.is_for_command = True

    def lacks(self, table: str) -> bool:
        """Once started: whether the store is too old to have this table."""
        return table in self._lifetime().writer.store.context.lacks

    def migrate(self) -> bool:
        """Create or upgrade the store, blocking until it is done. False if there was no need."""
        return self._lifetime().new_store().migrate()

    def migration_script(self) -> str:
        return self._lifetime().new_store().migration_script()

    async def now(self) -> Micros:
        return await self._read(lambda statements: statements.now()())

    def figures_later(self, on_done: Callable[[Callable[[], StoreFigures]], None]) -> None:
        """From any thread. `on_done` gets a function that returns the figures or raises."""
        call: Call[StoreFigures] = Call(
            lambda store: store.read(counts.read_figures), lambda: on_done(call.result)
        )
        self._lifetime().reader.submit(call)

    async def workers(self) -> list[WorkerInfo]:
        return await self._read(lambda each: workers.live_workers(each, each.now()()))

    async def paused_tasks(self) -> set[str]:
        return await self._read(lambda statements: statements.paused_tasks()())

    # Jobs.

    async def page(
        self, wanted: JobFilter, after: JobPosition | None, limit: int
    ) -> list[StoredJob]:
        rows = await self._read(jobs.list_rows, wanted, after, limit)
        return list(map(self._tasks.snapshot, rows))

    async def page_in_detail(
        self, wanted: JobFilter, after: JobPosition | None, limit: int
    ) -> list[JobDetails]:
        """As `page`, with only the beginning of each job's arguments.

        The jobs of one key come in their order in line, and `after` is then a `place_in_line`.
        """
        read = jobs.list_rows if wanted.key is None else jobs.list_key_rows
        return await self._read(
            lambda each: describe_jobs(each, read(each, wanted, after, limit, "preview"))
        )

    async def ids_of(self, wanted: JobFilter) -> "array[int]":
        """The ids of all the jobs that match, read in short steps."""
        ids = array("q")
        after: JobPosition | None = None
        while True:
            page = await self._read(jobs.list_positions, wanted, after, _IDS_PER_READ)
            ids.extend(id for _, id in page)
            if len(page) < _IDS_PER_READ or type(page[-1][0]) is not int:  # Damage, at the end.
                return ids
            after = page[-1]

    async def get(self, key: str) -> StoredJob | None:
        """The newest live job with this key."""
        ends = await self._read(lambda statements: statements.ends_of_keys([key])())
        return next((self._tasks.snapshot(row) for row in reversed(ends) if row.is_live), None)

    async def find(self, id: int) -> StoredJob | None:
        """The job with this id, or what the history knows of it."""
        lookup = (await self._read(jobs.look_up, [id], "all"))[id]
        row, run = lookup
        if row is not None and row.state != "finished":
            return self._tasks.snapshot(row)
        if (state := lookup.ending()) is None:
            return None
        if row is not None:
            return replace(self._tasks.snapshot(row), state=state)
        assert run is not None
        return run.to_job(state)

    async def details(self, id: int, args: Args = "all") -> JobDetails | None:
        """All that can be told of the job with this id, while it has a row."""
        found = await self._read(lambda each: describe_jobs(each, each.with_ids([id], args)()))
        return found[0] if found else None

    async def steps(self, id: int) -> list[StepRow]:
        """A job's steps, in the order in which they were reached."""
        return await self._read(read_steps, id) if abs(id) <= MAX_INTEGER else []

    async def series(self, limit: int) -> tuple[list[JobDetails], set[int], set[int]]:
        """Some series, the troubled first, and the ids of the orphaned and of the failing ones."""

        def read(statements: Statements) -> tuple[list[JobDetails], set[int], set[int]]:
            orphans = workers.find_orphans(statements, statements.now()())
            failing = series.failing_series(statements, limit, by_attempt=True)
            rows = {
                r.id: r for r in (*orphans, *failing, *series.soonest_series(statements, limit))
            }
            details = describe_jobs(statements, list(rows.values())[:limit])
            return details, {row.id for row in orphans}, {row.id for row in failing}

        return await self._read(read)

    async def failing_series(self, limit: int) -> list[JobDetails]:
        """The first of the live series whose last attempt failed."""
        read = partial(series.failing_series, limit=limit, by_attempt=True)
        return await self._read(lambda each: describe_jobs(each, read(each)))

    # Changes.

    async def set_paused(self, name: str, *, is_paused: bool) -> None:
        check_text(name, "a task's name")
        await self._lifetime().writer.call(partial(set_task_paused, name=name, is_paused=is_paused))

    async def change_one(self, action: Action, id: int) -> bool:
        """Act on one job. Raises if a retry finds its key taken."""
        [answer] = await self._change(action, [id], JobFilter(LISTED_STATES), {id: 0}) or [False]
        if isinstance(answer, KeyConflictError):
            raise answer
        return answer

    async def change_many(
        self, action: Action, ids: Sequence[int], wanted: JobFilter, spread: float = 0
    ) -> int:
        """Act on those of these jobs that still match, a chunk at a time, and return how many.

        Args:
            spread: Retried jobs fall due evenly over so many seconds.
        """
        changed, refusals = 0, []
        for start in range(0, len(ids), _JOBS_PER_COMMIT):
            chunk = ids[start : start + _JOBS_PER_COMMIT]
            delays = {id: spread * index / len(ids) for index, id in enumerate(chunk, start)}
            try:
                answers = await self._change(action, chunk, wanted, delays)
            except StoreError as error:
                call = "cancel_all" if action == "interrupt" else f"{action}_all"
                stopped = f"{call} stopped after {changed} of {len(ids)} job(s)"
                error.args = (f"{stopped}: {error}",)
                raise
            changed += answers.count(True)
            refusals += [str(each) for each in answers if isinstance(each, KeyConflictError)]
        if refusals:
            logger.warning(
                "retry_all left %d job(s) failed, whose keys are taken. The first: %s",
                len(refusals),
                refusals[0],
            )
        return changed

    async def _change(
        self, action: Action, ids: Sequence[int], wanted: JobFilter, delays: dict[int, float]
    ) -> list[bool | KeyConflictError]:
        def to_change(row: Row) -> Change[Any]:
            job: dict[str, Any] = {"id": row.id, "key": row.key, "parent_id": row.parent_id}
            if action in _STEERING:
                return _STEERING[action](**job)
            edit = partial(revive, delay=delays[row.id]) if action == "retry" else _ENDINGS[action]
            return EditJob(**job, edit=edit, wanted=wanted, may_end_job=True)

        def commit(store: Store) -> list[bool | KeyConflictError]:
            # A change locks its job's key first, and so must know it.
            rows = {row.id: row for row in store.read_jobs(ids) if wanted.accepts(row)}
            return commit_changes(store, [to_change(rows[id]) for id in ids if id in rows])

        return await self._lifetime().writer.call(commit)

    # This process's worker, for `aiodefer worker`.

    @property
    def queues(self) -> set[str]:
        """The queues of the tasks that this process knows."""
        return self._tasks.queues()

    def become_worker(self, queues: Collection[str] | None, max_concurrency: int | None) -> None:
        """Run jobs from the next start on, with these in place of the scheduler's own settings."""
        lifetime = self._lifetime()
        lifetime.settings = replace(
            lifetime.settings,
            is_worker=True,
            queues=lifetime.settings.queues if queues is None else frozenset(queues),
            max_concurrency=max_concurrency or lifetime.settings.max_concurrency,
        )

    @property
    def has_lost_lifespan(self) -> bool:
        """Whether the worker's lifespan has ended before the stop, and stopped the worker."""
        return self._lifetime().has_lost_lifespan()

    def running(self) -> list[Subject]:
        """The jobs whose tasks have not returned in this process, even after a stop."""
        return [claim.subject for claim in self._lifetime().running()]

    async def _read(
        self, work: Callable[Concatenate[Statements, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._lifetime().reader.call(
            lambda store: store.read(lambda each: work(each, *args, **kwargs)), self._patience
        )


def to_filter(states: Collection[RowState], name: str | None, tag: str | None) -> JobFilter:
    """Check a caller's name and tag."""
    for text, what in ((name, "name"), (tag, "tag")):
        if text is not None:
            check_text(text, what)
    return JobFilter(states, name, tag)


def to_states(state: JobState | str | None) -> Collection[RowState]:
    """The rows' states that `jobs(state)` lists."""
    if state is None:
        return LISTED_STATES
    check_choice(state, "state", [each.value for each in JobState])
    return [each for each in ALL_STATES if each == state]


def check_after(after: T | None, kind: type[T]) -> T | None:
    """Check the type of `after`, the last item of the page before."""
    if after is not None and not isinstance(after, kind):
        raise TypeError(
            f"after must be a {kind.__name__}, not {show(after)}; pass the last one of the page "
            "before"
        )
    return after

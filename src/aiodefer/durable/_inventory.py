"""Finding the jobs that are stored, and changing them by key, id, task or filter."""

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from aiodefer._checks import Duration, check_choice, check_count, show, to_seconds
from aiodefer._errors import KeyConflictError
from aiodefer._log import logger
from aiodefer._policy.timescales import to_micros
from aiodefer._state.states import JobState

from ._history import check_id
from ._lifetime import Lifetime
from ._rules.figures import MAX_COUNT, StoreFigures, WorkerInfo
from ._rules.requests import Change, Delete, Revive
from ._rules.row import RowState, StoredJob
from ._rules.rowset import RowSet
from ._store.base import Store, StoreError
from ._store.figures import read_figures
from ._store.listing import JobFilter, JobPosition, list_positions, list_rows
from ._store.paused_tasks import paused_names, set_task_paused
from ._store.queries import find_keys, find_row, newest_live_row
from ._store.transactions import commit_changes
from ._store.workers import list_workers
from ._tasks import TaskRegistry, check_sought_key, check_text

_LISTED_STATES: tuple[RowState, ...] = ("pending", "running", "failed")
_IDS_PER_READ = 10_000
_JOBS_PER_COMMIT = 250  # Each may take a lock, and a worker's turn may be waiting.

# From a job's id and key, and how far along the list it is (from 0 to 1), to its change.
_ToChange: TypeAlias = Callable[[int, str | None, float], Change[bool]]


@dataclass(frozen=True, kw_only=True)
class _ReviveLater(Revive):
    delay: float

    def apply(self, rows: RowSet) -> bool:
        is_revived = super().apply(rows)
        if is_revived and (row := rows.get(self.id)) is not None and row.series is None:
            rows.put(row._replace(due_at=rows.after(self.delay)))
        return is_revived


@dataclass(frozen=True, kw_only=True)
class _DeleteIfStill(Delete):
    """Spares a job that has started, or been retried, since it was listed."""

    wanted: JobFilter

    def apply(self, rows: RowSet) -> bool:
        row = rows.get(self.id)
        return row is not None and self.wanted.accepts(row) and super().apply(rows)


class Inventory:
    def __init__(self, lifetime: Lifetime, tasks: TaskRegistry) -> None:
        self._lifetime = lifetime
        self._tasks = tasks
        self._read, self._write = lifetime.reader.call, lifetime.writer.call

    async def get(self, key: str) -> StoredJob | None:
        check_sought_key(key)
        row = await self._read(lambda store: newest_live_row(store, key))
        return None if row is None else self._tasks.snapshot(row)

    async def page(self, wanted: JobFilter, limit: int, after: StoredJob | None) -> list[StoredJob]:
        check_count(limit, "limit")
        if after is not None and not isinstance(after, StoredJob):
            raise TypeError(
                f"after must be a StoredJob, not {show(after)}; pass the last one of the page "
                "before"
            )
        position = None if after is None else (to_micros(after.due_at), after.id)
        rows = await self._read(lambda store: list_rows(store, wanted, position, limit))
        return list(map(self._tasks.snapshot, rows))

    async def figures(self, limit: int = MAX_COUNT) -> StoreFigures:
        clock = self._lifetime.settings.clock
        return await self._read(lambda store: read_figures(store, clock, limit))

    async def workers(self) -> list[WorkerInfo]:
        return await self._read(lambda store: list_workers(store, self._lifetime.settings.clock))

    async def paused_tasks(self) -> set[str]:
        def read(store: Store) -> set[str]:
            with store.transaction(write=False) as statements:
                return paused_names(statements)

        return await self._read(read)

    async def change_key(self, kind: type[Change[bool]], key: str) -> bool:
        check_sought_key(key)
        return await self._write(kind(key=key))

    async def change_id(self, kind: type[Revive | Delete], id: int) -> bool:
        check_id(id)
        row = await self._read(lambda store: find_row(store, id))
        return row is not None and await self._write(kind(id=id, key=row.key))

    async def set_paused(self, name: str, *, is_paused: bool) -> None:
        check_text(name, "a task's name")
        lifetime = self._lifetime

        def commit(store: Store) -> None:
            set_task_paused(store, lifetime.settings.clock, name, is_paused)
            if not is_paused:
                lifetime.hear(0)

        await self._write(commit)

    async def retry_all(self, name: str | None, tag: str | None, spread: Duration) -> int:
        wanted, seconds = to_filter(["failed"], name, tag), to_seconds(spread, "spread")
        return await self.change_ids(
            "retry_all",
            await self.ids_of(wanted),
            lambda id, key, share: _ReviveLater(id=id, key=key, delay=share * seconds),
        )

    async def delete_all(self, state: JobState | str, name: str | None, tag: str | None) -> int:
        check_choice(state, "state", _LISTED_STATES)
        wanted = to_filter(to_states(state), name, tag)
        return await self.change_ids(
            "delete_all",
            await self.ids_of(wanted),
            lambda id, key, _: _DeleteIfStill(id=id, key=key, wanted=wanted),
        )

    async def change_ids(self, call: str, ids: "array[int]", to_change: _ToChange) -> int:
        """All ids are listed first, so that it ends however fast jobs are added or fail again."""
        changed = refused = 0
        refusal = None
        for start in range(0, len(ids), _JOBS_PER_COMMIT):
            try:
                answers = await self._write(partial(self._commit_chunk, ids, start, to_change))
            except StoreError as error:
                error.args = (f"{call} stopped after {changed} of {len(ids)} job(s): {error}",)
                raise
            changed += answers.count(True)
            for answer in answers:
                if isinstance(answer, KeyConflictError):
                    refusal, refused = refusal or answer, refused + 1
        if refused:
            logger.warning(
                "%s left %d job(s) failed, whose keys are taken. The first: %s",
                *(call, refused, refusal),
            )
        return changed

    async def ids_of(self, wanted: JobFilter) -> "array[int]":
        ids = array("q")
        after: JobPosition | None = None
        while True:
            read = partial(list_positions, wanted=wanted, after=after, limit=_IDS_PER_READ)
            page = await self._read(read)
            ids.extend(id for _, id in page)
            if len(page) < _IDS_PER_READ or isinstance(page[-1][0], str):  # Damage, at the end.
                return ids
            after = page[-1]

    def _commit_chunk(
        self, ids: "array[int]", start: int, to_change: _ToChange, store: Store
    ) -> list[bool | KeyConflictError]:
        chunk = ids[start : start + _JOBS_PER_COMMIT]
        keys = find_keys(store, chunk)
        changes = [
            to_change(id, keys[id], index / len(ids))
            for index, id in enumerate(chunk, start)
            if id in keys
        ]
        answers, news = commit_changes(store, self._lifetime.settings.clock, changes)
        if news is not None:
            self._lifetime.hear(news)
        return answers


def to_states(state: JobState | str | None) -> Collection[RowState]:
    """The rows' states that `jobs(state)` lists."""
    if state is None:
        return _LISTED_STATES
    check_choice(state, "state", [each.value for each in JobState])
    known: tuple[RowState, ...] = (*_LISTED_STATES, "cancelled")
    return [each for each in known if each == state]


def to_filter(states: Collection[RowState], name: str | None, tag: str | None) -> JobFilter:
    for text, what in ((name, "name"), (tag, "tag")):
        if text is not None:
            check_text(text, what)
    return JobFilter(states, name, tag)

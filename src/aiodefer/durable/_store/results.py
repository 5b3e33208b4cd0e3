"""What `result` reads, for any number of waiters at once, in SQL that both dialects share."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from aiodefer.durable._rules.row import Row, row_from_columns
from aiodefer.durable._rules.runs import RunRow

from .base import Store, StoreError
from .statements import MAX_INTEGER, RUN_COLUMNS

_LAST_RUN = f"""SELECT {RUN_COLUMNS} FROM aiodefer_runs WHERE job_id = ?
    ORDER BY token DESC, ended_at DESC LIMIT 1"""


class Sighting(NamedTuple):
    row: Row | None  # Without its arguments.
    last_run: RunRow | None  # Only of a job that has ended.


class _Batch:
    def __init__(self, *ids: int) -> None:
        self.ids = set(ids)
        self.has_begun = False
        self.answer: dict[int, Sighting] | StoreError | None = None


class SharedReads:
    """The looks that queue up on a store's thread share one transaction. For any thread."""

    def __init__(self) -> None:
        self._next = _Batch()

    def look_for(self, id: int) -> Callable[[Store], Sighting]:
        """Work whose answer is read after this call."""
        batch = self._next
        batch.ids.add(id)
        if batch.has_begun:  # Asked second, so an id that came too late is never taken as read.
            batch = _Batch(id)
        return partial(self._read, batch, id)

    def _read(self, batch: _Batch, id: int, store: Store) -> Sighting:
        if batch.answer is None:
            if self._next is batch:
                self._next = _Batch()
            batch.has_begun = True
            try:
                batch.answer = _find(store, batch.ids.copy())
            except StoreError as error:  # Or each in turn would wait for a store that is down.
                batch.answer = StoreError(*error.args)
        if isinstance(batch.answer, StoreError):
            raise StoreError(*batch.answer.args)
        return batch.answer[id]


def live_ids(store: Store, ids: Collection[int]) -> set[int]:
    """Those of these jobs that have not ended."""
    with store.transaction(write=False) as statements:
        found = statements.query(
            "SELECT id FROM aiodefer_jobs WHERE state NOT IN ('failed', 'cancelled', 'finished')"
            f" AND {_has_id(ids)}"
        )
    return {id for (id,) in found}


def _find(store: Store, ids: Collection[int]) -> dict[int, Sighting]:
    sightings = {}
    with store.transaction(write=False) as statements:
        # The rows first: once one is gone, the run that ended it has been committed too.
        columns = ", ".join("''" if each == "args" else each for each in statements.fields)
        found = statements.query(f"SELECT {columns} FROM aiodefer_jobs WHERE {_has_id(ids)}")
        rows = {row.id: row for row in map(row_from_columns, found)}
        for id in ids:
            row = rows.get(id)
            may_have_ended = abs(id) <= MAX_INTEGER and not (row and row.is_live)
            runs = statements.query(_LAST_RUN, id) if may_have_ended else []
            sightings[id] = Sighting(row, next(map(RunRow._make, runs), None))
    return sightings


def _has_id(ids: Collection[int]) -> str:
    return f"id IN ({', '.join(f'{id:d}' for id in ids if abs(id) <= MAX_INTEGER) or 'NULL'})"

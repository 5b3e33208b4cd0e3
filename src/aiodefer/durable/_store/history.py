"""Reading and pruning `aiodefer_runs`, in SQL that both dialects share.

Each index of that table costs every job some time, so none orders all of it. The index by name
serves instead, one name after another.
"""

import time
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from aiodefer._policy.timescales import Micros, span
from aiodefer.durable._rules.runs import RunPosition, RunRow

from .base import Store
from .budgets import forget_idle_budgets
from .statements import MAX_INTEGER, RUN_COLUMNS, Statements

MAX_RUNS_OF_A_TASK = 100_000
# How long the end of a job is kept for `result`, by a worker that keeps no history.
UNLISTED_FOR = span(3600)

_PRUNING_BATCH = 2000
_PRUNING_STEP = 0.003  # After this many seconds, a transaction begins no further batch.

_POSITION = "(ended_at, job_id, token)"
_OLDEST_FIRST = "ORDER BY ended_at, job_id, token"
_NEWEST_FIRST = "ORDER BY ended_at DESC, job_id DESC, token DESC"
_BEFORE_ALL: RunPosition = (-MAX_INTEGER, 0, 0)


class Condition(NamedTuple):
    sql: str
    parameters: tuple[object, ...] = ()

    def also(self, sql: str, *parameters: object) -> "Condition":
        return Condition(f"{self.sql} AND {sql}", (*self.parameters, *parameters))


_LISTED, _UNLISTED = Condition("is_listed"), Condition("NOT is_listed")


class RunFilter(NamedTuple):
    name: str | None
    key: str | None
    id: int | None
    outcome: str | None
    after: RunPosition | None


def list_runs(store: Store, wanted: RunFilter, limit: int) -> list[RunRow]:
    """The newest runs that match."""
    if wanted.id is not None and abs(wanted.id) > MAX_INTEGER:
        return []
    with store.transaction(write=False) as statements:
        where = _LISTED
        if wanted.after is not None:
            where = where.also(f"{_POSITION} < (?, ?, ?)", *wanted.after)
        if wanted.outcome is not None:
            where = where.also("outcome = ?", wanted.outcome)
            if wanted.outcome != "succeeded":
                where = where.also("outcome <> 'succeeded'")  # As their own index is defined.
        if wanted.id is not None:
            where = where.also("job_id = ?", wanted.id)
        if wanted.key is not None:
            where = _with_prefix(statements, where, "key", wanted.key).also("key = ?", wanted.key)
        if wanted.name is not None:
            where = where.also("name || '' = ?", wanted.name)  # No index may take this one.

        if wanted.id is None:
            statements.avoid_sorting()
        if wanted.id is not None or wanted.key is not None:
            return _select_runs(statements, where, _NEWEST_FIRST, limit)
        page: list[RunRow] = []
        for name in _names(statements) if wanted.name is None else [wanted.name]:
            of_name = _with_prefix(statements, where, "name", name)
            if len(page) == limit:
                of_name = of_name.also(f"{_POSITION} > (?, ?, ?)", *page[-1].position)
            page += _select_runs(statements, of_name, _NEWEST_FIRST, limit)
            page = sorted(page, key=lambda run: run.position, reverse=True)[:limit]
        return page


class Pruning:
    """One pass over idle budgets and the history, in transactions that no turn waits long for.

    Workers need not agree on who prunes: they delete in one order, so one waits for the other.

    Args:
        history: How long runs are kept. With None, listed runs are other workers' business.
        names: Only these tasks. By default all, since a task may have no worker any more.
    """

    def __init__(
        self, now: Micros, history: Micros | None, names: Collection[str] | None = None
    ) -> None:
        self._old = None if history is None else (now - history, -MAX_INTEGER, 0)
        self._names = names
        self._idle_before = now if names is None else None
        # Each is some runs, and the last position to delete: None for whichever caps their number.
        self._ranges: deque[tuple[Condition, RunPosition | None]] = deque()
        self._ranges.append((_UNLISTED, (now - UNLISTED_FOR, -MAX_INTEGER, 0)))
        # Deleted rows stay in an index until a vacuum, and must not be walked for each batch.
        self._reached = _BEFORE_ALL

    def step(self, store: Store) -> bool:
        """Whether there is more to do. If it raises, this pass cannot go on."""
        if self._idle_before is not None:
            with store.transaction() as statements:
                if not forget_idle_budgets(statements, self._idle_before, _PRUNING_BATCH):
                    self._idle_before = None
            return True
        with store.transaction() as statements:
            pause_at = time.monotonic() + _PRUNING_STEP
            if (old := self._old) is not None:
                self._old = None
                for name in _names(statements) if self._names is None else self._names:
                    of_name = _with_prefix(statements, _LISTED, "name", name)
                    self._ranges += [(of_name, old), (of_name, None)]
            self._delete_batch(statements)
            while self._ranges and time.monotonic() < pause_at:
                self._delete_batch(statements)
        return bool(self._ranges)

    def _delete_batch(self, statements: Statements) -> None:
        runs, last = self._ranges.popleft()
        last = last or _position_at(statements, runs, _NEWEST_FIRST, MAX_RUNS_OF_A_TASK)
        if last is None:
            return
        rest = runs.also(f"{_POSITION} > (?, ?, ?)", *self._reached)
        up_to = f"{_POSITION} <= (?, ?, ?)"
        edge = _position_at(statements, rest.also(up_to, *last), _OLDEST_FIRST, _PRUNING_BATCH - 1)
        batch = rest.also(up_to, *edge or last)
        statements.query(f"DELETE FROM aiodefer_runs WHERE {batch.sql}", *batch.parameters)
        self._reached = edge or _BEFORE_ALL
        if edge is not None:
            self._ranges.appendleft((runs, last))


def _names(statements: Statements) -> list[str]:
    """The tasks that have listed runs, as indexed, at one probe each."""
    name = statements.indexed("name")
    first = f"SELECT {name} FROM aiodefer_runs WHERE is_listed {{}} ORDER BY 1 LIMIT 1"
    found = statements.query(
        f"WITH RECURSIVE names (found) AS (SELECT ({first.format('')}) UNION ALL"
        f" SELECT ({first.format(f'AND {name} > found')}) FROM names WHERE found IS NOT NULL)"
        " SELECT found FROM names WHERE found IS NOT NULL"
    )
    return [each for (each,) in found]


def _with_prefix(statements: Statements, where: Condition, column: str, text: str) -> Condition:
    return where.also(f"{statements.indexed(column)} = {statements.indexed('?')}", text)


def _select_runs(statements: Statements, where: Condition, order: str, limit: int) -> list[RunRow]:
    rows = _select(statements, RUN_COLUMNS, where, f"{order} LIMIT {min(limit, MAX_INTEGER):d}")
    return list(map(RunRow._make, rows))


def _position_at(
    statements: Statements, where: Condition, order: str, offset: int
) -> RunPosition | None:
    found = _select(statements, _POSITION[1:-1], where, f"{order} LIMIT 1 OFFSET {offset:d}")
    return next(iter(found), None)


def _select(statements: Statements, columns: str, where: Condition, rest: str) -> list[Any]:
    sql = f"SELECT {columns} FROM aiodefer_runs WHERE {where.sql} {rest}"
    return statements.query(sql, *where.parameters)

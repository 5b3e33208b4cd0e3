"""Deleting what a store no longer needs: idle budgets, old failed jobs, and old runs."""

import time
from collections import deque
from collections.abc import Collection

from aiodefer._log import logger
from aiodefer._policy.timescales import Micros, seconds_to_micros
from aiodefer.durable._rules.requests import DeleteIfOld
from aiodefer.durable._rules.runs import RunPosition

from .base import Store
from .reads.jobs import task_names
from .sql import MAX_INTEGER
from .statements import Statements
from .transactions import commit_changes
from .turn.limits import forget_idle_budgets

MAX_RUNS_OF_A_TASK = 100_000
# How long the end of a job is kept for `result`, by a worker that keeps no history.
UNLISTED_FOR = seconds_to_micros(3600)

_PRUNING_BATCH = 2000
_FAILED_BATCH = 250  # Each may take a lock.
_PRUNING_STEP = 0.003  # After this many seconds, a transaction begins no further batch.

_OLDEST_FIRST = "ORDER BY ended_at, job_id, token"
_NEWEST_FIRST = "ORDER BY ended_at DESC, job_id DESC, token DESC"
_IN_BOUNDS = """(ended_at, job_id, token) > (:after_end, :after_id, :after_token)
    AND (ended_at, job_id, token) <= (:last_end, :last_id, :last_token)"""
_BOUNDS = ("after_end", "after_id", "after_token", "last_end", "last_id", "last_token")
_BEFORE_ALL: RunPosition = (-MAX_INTEGER, 0, 0)


class Pruning:
    """One pass over all of those, in transactions that no turn waits long for.

    Workers need not agree on who prunes: they delete in one order, so one waits for the other.

    Args:
        history: How long runs are kept. With None, listed runs are other workers' business.
        keep_failed: How long failed jobs are kept. With None, for ever.
        names: Only these tasks. By default all, since a task may have no worker any more.
    """

    def __init__(
        self,
        now: Micros,
        history: Micros | None,
        keep_failed: Micros | None = None,
        names: Collection[str] | None = None,
    ) -> None:
        self._old = None if history is None else (now - history, -MAX_INTEGER, 0)
        self._names = names
        self._failed_before = None if keep_failed is None else now - keep_failed
        self._failed_deleted = 0
        self._idle_before = now if names is None else None
        # Each is a task, or None for the unlisted runs, and the last position to delete. With no
        # position, it is whichever caps the number of the task's runs.
        self._ranges: deque[tuple[str | None, RunPosition | None]] = deque()
        self._ranges.append((None, (now - UNLISTED_FOR, -MAX_INTEGER, 0)))
        # Deleted rows stay in an index until a vacuum, and must not be walked for each batch.
        self._reached = _BEFORE_ALL

    def step(self, store: Store) -> bool:
        """Take one step, and say whether there is more to do. After an error the pass is over."""
        if self._idle_before is not None:
            with store.transaction() as statements:
                if not forget_idle_budgets(statements, self._idle_before, _PRUNING_BATCH):
                    self._idle_before = None
            return True
        if self._failed_before is not None:
            self._delete_failed(store, self._failed_before)
            return True
        with store.transaction() as statements:
            pause_at = time.monotonic() + _PRUNING_STEP
            if (old := self._old) is not None:
                self._old = None
                for name in _names(statements) if self._names is None else self._names:
                    self._ranges += [(name, old), (name, None)]
            self._delete_batch(statements)
            while self._ranges and time.monotonic() < pause_at:
                self._delete_batch(statements)
        return bool(self._ranges)

    def _delete_failed(self, store: Store, cutoff: Micros) -> None:
        with store.transaction(write=False) as statements:
            found = statements.select(
                "state = 'failed' AND coalesce(failed_at, 0) < :cutoff"
                f" ORDER BY coalesce(failed_at, 0), id LIMIT {_FAILED_BATCH}",
                "none",
                cutoff=cutoff,
            )()
        if found:
            changes = [DeleteIfOld(id=row.id, key=row.key, cutoff=cutoff) for row in found]
            self._failed_deleted += sum(commit_changes(store, changes))
        if len(found) < _FAILED_BATCH:
            self._failed_before = None
            if self._failed_deleted:
                logger.info(
                    "Deleted %d stored job(s) that had been failed for longer than keep_failed",
                    self._failed_deleted,
                )

    def _delete_batch(self, statements: Statements) -> None:
        name, last = self._ranges.popleft()
        runs = "FROM aiodefer_runs WHERE NOT is_listed"
        if name is not None:
            of_task = f"{statements.indexed('name')} = {statements.indexed(':name')}"
            runs = f"FROM aiodefer_runs WHERE is_listed AND {of_task}"

        def position_at(rest: str, offset: int, **bounds: int) -> RunPosition | None:
            select = f"SELECT ended_at, job_id, token {runs} {rest} LIMIT 1 OFFSET :offset"
            return next(iter(statements.query(select, name=name, offset=offset, **bounds)), None)

        def up_to(position: RunPosition) -> dict[str, int]:
            return dict(zip(_BOUNDS, (*self._reached, *position), strict=True))

        if (last := last or position_at(_NEWEST_FIRST, MAX_RUNS_OF_A_TASK)) is None:
            return
        edge = position_at(f"AND {_IN_BOUNDS} {_OLDEST_FIRST}", _PRUNING_BATCH - 1, **up_to(last))
        statements.query(f"DELETE {runs} AND {_IN_BOUNDS}", name=name, **up_to(edge or last))
        self._reached = edge or _BEFORE_ALL
        if edge is not None:
            self._ranges.appendleft((name, last))


def _names(statements: Statements) -> list[str]:
    """The tasks that have listed runs, as they are indexed."""
    names = task_names(statements.indexed("name"), "FROM aiodefer_runs WHERE is_listed")
    found = statements.query(f"{names} SELECT found FROM names WHERE found IS NOT NULL")
    return [each for (each,) in found]

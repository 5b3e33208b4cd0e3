"""Deleting what a store no longer needs: idle budgets, old failed jobs, and old runs."""

import time
from collections import deque
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

from aiodefer._log import logger
from aiodefer._policy.timescales import Micros, seconds_to_micros
from aiodefer.durable._rules.requests import delete_if_old
from aiodefer.durable._rules.runs import RunPosition

from .base import Store
from .reads.jobs import task_names
from .sql import MAX_INTEGER
from .statements import Statements
from .transactions import edit_jobs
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
_FAILED = f"""state = 'failed' AND coalesce(failed_at, 0) < :cutoff
    ORDER BY coalesce(failed_at, 0), id LIMIT {_FAILED_BATCH}"""


def prune(
    store: Store, now: Micros, history: Micros | None, keep_failed: Micros | None
) -> Iterator[None]:
    """One pass over all of those. It yields between transactions that no turn waits long for.

    Workers need not agree on who prunes: they delete in one order, so one waits for the other.

    Args:
        keep_failed: How long failed jobs are kept. With None, for ever.
    """
    has_more = True
    while has_more:
        with store.transaction() as statements:
            has_more = forget_idle_budgets(statements, now, _PRUNING_BATCH)
        yield
    if keep_failed is not None:
        yield from _delete_failed(store, now - keep_failed)
    # Every task, since one may have no worker any more.
    yield from prune_runs(store, now, history, () if history is None else store.read(_names))


def _delete_failed(store: Store, cutoff: Micros) -> Iterator[None]:
    deleted, has_more = 0, True
    while has_more:
        found = store.read(lambda statements: statements.select(_FAILED, "none", cutoff=cutoff)())
        deleted += sum(edit_jobs(store, found, partial(delete_if_old, cutoff=cutoff)))
        has_more = len(found) == _FAILED_BATCH
        if deleted and not has_more:
            text = "Deleted %d stored job(s) that had been failed for longer than keep_failed"
            logger.info(text, deleted)
        yield


def prune_runs(
    store: Store, now: Micros, history: Micros | None, names: Collection[str]
) -> Iterator[None]:
    """Delete the old unlisted runs, and the old runs of these tasks. It yields as `prune` does.

    Args:
        history: How long runs are kept. With None, listed runs are other workers' business.
    """
    ranges = deque([_Range(None, (now - UNLISTED_FOR, -MAX_INTEGER, 0))])
    if history is not None:
        for name in names:
            ranges += [_Range(name, (now - history, -MAX_INTEGER, 0)), _Range(name, None)]
    while ranges:
        with store.transaction() as statements:
            pause_at = time.monotonic() + _PRUNING_STEP
            while ranges:
                ranges.extendleft(_delete_batch(statements, ranges.popleft()))
                if time.monotonic() >= pause_at:
                    break
        if ranges:
            yield


class _Range(NamedTuple):
    """Some runs to delete."""

    name: str | None  # None stands for the unlisted runs.
    last: RunPosition | None  # None stands for whichever caps the number of the task's runs.
    # Deleted rows stay in an index until a vacuum, and must not be walked for each batch.
    after: RunPosition = (-MAX_INTEGER, 0, 0)


def _delete_batch(statements: Statements, wanted: _Range) -> list[_Range]:
    """Delete the oldest runs of a range, and return what is left of it."""
    name, last, after = wanted
    runs = "FROM aiodefer_runs WHERE NOT is_listed"
    if name is not None:
        of_task = f"{statements.indexed('name')} = {statements.indexed(':name')}"
        runs = f"FROM aiodefer_runs WHERE is_listed AND {of_task}"

    def position_at(rest: str, offset: int, **bounds: int) -> RunPosition | None:
        select = f"SELECT ended_at, job_id, token {runs} {rest} LIMIT 1 OFFSET :offset"
        return next(iter(statements.query(select, name=name, offset=offset, **bounds)), None)

    def up_to(position: RunPosition) -> dict[str, int]:
        return dict(zip(_BOUNDS, (*after, *position), strict=True))

    if (last := last or position_at(_NEWEST_FIRST, MAX_RUNS_OF_A_TASK)) is None:
        return []
    edge = position_at(f"AND {_IN_BOUNDS} {_OLDEST_FIRST}", _PRUNING_BATCH - 1, **up_to(last))
    statements.query(f"DELETE {runs} AND {_IN_BOUNDS}", name=name, **up_to(edge or last))
    return [] if edge is None else [_Range(name, last, edge)]


def _names(statements: Statements) -> list[str]:
    """The tasks that have listed runs, as they are indexed."""
    names = task_names(statements.indexed("name"), "FROM aiodefer_runs WHERE is_listed")
    found = statements.query(f"{names} SELECT found FROM names WHERE found IS NOT NULL")
    return [each for (each,) in found]

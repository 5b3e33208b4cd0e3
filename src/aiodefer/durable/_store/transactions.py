"""The transactions that write: a batch of callers' changes, and a worker's start."""

from collections.abc import Sequence
from typing import Any

from aiodefer._clock import Clock
from aiodefer._errors import KeyConflictError
from aiodefer._log import logger
from aiodefer._policy.slots import warn_of_rebase
from aiodefer._policy.timescales import Micros, span, to_micros
from aiodefer.durable._rules.requests import Change, Rebase, rebased
from aiodefer.durable._rules.rowset import RowSet

from .base import Store
from .statements import Statements

_REBASE_BATCH = 500


def read_now(statements: Statements, clock: Clock | None) -> Micros:
    """The database's time, unless a clock was given to replace it."""
    return statements.now() if clock is None else to_micros(clock.now())


def commit_changes(
    store: Store, clock: Clock | None, changes: Sequence[Change[Any]]
) -> tuple[list[Any], Micros | None]:
    """Returns the result or refusal of each change, and when the earliest new work is due."""
    with store.transaction() as statements:
        results, news, rows = apply_changes(statements, clock, changes)
    log_warnings(rows)
    return results, news


def apply_changes(
    statements: Statements,
    clock: Clock | None,
    changes: Sequence[Change[Any]],
    more_ids: Sequence[int] = (),
) -> tuple[list[Any], Micros | None, RowSet]:
    """`commit_changes` inside a transaction. The rows are for `log_warnings`, if that commits.

    Args:
        more_ids: Of rows that the changes must see, though they may be at neither end of a key.
    """
    keys = {key for change in changes for key in change.keys}
    ids = {change.id for change in changes if change.id is not None}.union(more_ids)
    new_rows = sum(change.new_rows for change in changes)
    whole_keys = {key for change in changes for key in change.whole_keys}
    locked = statements.lock(ids, keys, whole_keys=whole_keys)
    spare_ids = statements.reserve_ids(new_rows) if new_rows else ()
    now, tick = read_now(statements, clock), tick_of(statements, clock)
    rows = RowSet(locked, keys, now, tick, spare_ids, statements.declared)
    results: list[Any] = []
    for change in changes:
        try:
            results.append(change.apply(rows))
        except KeyConflictError as refusal:
            results.append(refusal.with_traceback(None))
    return results, write_rows(statements, rows), rows


def rebase_series(store: Store, clock: Clock | None) -> None:
    """Bring back the series that a clock which was far ahead has left in the future."""
    while True:
        with store.transaction(write=False) as statements:
            now = read_now(statements, clock)
            furthest = statements.furthest_series(now, _REBASE_BATCH)
        stranded = [row for row in furthest if rebased(row, now, store.declared) is not row]
        if not stranded:
            return
        shifts, _ = commit_changes(store, clock, [Rebase(id=r.id, key=r.key) for r in stranded])
        for row, shift in zip(stranded, shifts, strict=True):
            if shift:
                warn_of_rebase(row.subject, shift / span(1))
        if not any(shifts):
            return


def tick_of(statements: Statements, clock: Clock | None) -> Micros:
    return statements.clock_tick if clock is None else 0


def write_rows(statements: Statements, rows: RowSet) -> Micros | None:
    writes = rows.close()
    statements.write(writes.rows, writes.deleted)
    if writes.visible_at is not None:
        statements.announce(writes.visible_at)
    return writes.visible_at


def log_warnings(rows: RowSet) -> None:
    for row, text in rows.warnings:
        logger.warning("stored %s %s", row.subject, text, extra=row.subject.extra)

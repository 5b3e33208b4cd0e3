"""The transactions that write callers' changes, and those of a worker's start."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from aiodefer._errors import KeyConflictError
from aiodefer._policy.slots import warn_of_rebase
from aiodefer._policy.timescales import SECOND
from aiodefer.durable._rules.limits import task_digest
from aiodefer.durable._rules.requests import Change, EditJob, Enqueue, pull_back, rebased
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.rowset import RowSet
from aiodefer.durable._steps.tables import cancel_children, load_steps, write_rows

from .base import Store
from .sql import known
from .statements import Statements

_REBASE_BATCH = 500


def commit_changes(store: Store, changes: Sequence[Change[Any]]) -> list[Any]:
    """Apply these changes in one commit, and return the result or the refusal of each."""
    if (results := store.commit_at_once(changes)) is not None:
        return results
    with store.transaction() as statements:
        return apply_changes(statements, changes)


def edit_jobs(
    store: Store, jobs: Sequence[Row], edit: Callable[[RowSet, Row], object]
) -> list[Any]:
    """Lock these jobs, and apply `edit` to each as it is then, in one commit."""
    changes = [EditJob(id=row.id, key=row.key, edit=edit) for row in jobs]
    return commit_changes(store, changes) if changes else []


def apply_changes(
    statements: Statements, changes: Sequence[Change[Any]], more_ids: Collection[int] = ()
) -> list[Any]:
    """Apply these changes as `commit_changes` does, inside a transaction that is open.

    Args:
        more_ids: The ids of further rows to lock, which may be at neither end of a key.
    """
    keys = {key for change in changes for key in change.keys}
    named = (id for change in changes for id in (change.id, change.parent_id))
    ids = {id for id in named if id is not None}.union(more_ids)
    new_rows = sum(change.new_rows for change in changes)
    whole_keys = {key for change in changes for key in change.whole_keys}
    needs_arguments = any(change.needs_arguments for change in changes)
    locked = statements.lock(ids, keys, whole_keys, "all" if needs_arguments else "small")
    spare_ids = statements.new_ids(new_rows) if new_rows else known(())
    now = statements.now()
    rows = RowSet(locked(), keys, now(), statements.tick, spare_ids(), statements.context.declared)
    load_steps(statements, rows, (key for each in changes for key in each.wanted_steps(rows)))
    results: list[Any] = []
    for change in changes:
        try:
            results.append(change.apply(rows))
        except KeyConflictError as refusal:
            results.append(refusal.with_traceback(None))
    writes = write_rows(statements, rows)
    cancel_children(statements, rows.cleared)
    is_one_job = len(writes.opened) == 1 and not writes.must_wake_all
    statements.wake_workers(writes.wake_at, writes.opened[0].name if is_one_job else None)
    return results


def insert_copies(
    statements: Statements, request: Enqueue, payloads: Sequence[str], groups: Sequence[str | None]
) -> None:
    """Store keyless jobs that differ only in their arguments and groups, with one INSERT.

    Such jobs touch no other row, so the rules are asked once, and the database makes the copies.
    """
    original = request.to_original(statements.tick)
    statements.insert_copies(original, payloads, groups)
    statements.wake_workers(original.due_at)


def set_task_paused(store: Store, name: str, *, is_paused: bool) -> None:
    """Pause or resume a task. No job's row is written: claims only leave the task's name out."""
    with store.transaction() as statements:
        now, digest = statements.now()(), task_digest(name)
        if is_paused:
            statements.ask(
                "INSERT INTO aiodefer_tasks (digest, name, paused_at) VALUES (:digest, :name, :now)"
                " ON CONFLICT (digest) DO UPDATE"
                " SET paused_at = coalesce(aiodefer_tasks.paused_at, excluded.paused_at)",
                digest=digest,
                name=name,
                now=now,
            )
        else:
            resume = "UPDATE aiodefer_tasks SET paused_at = NULL WHERE digest = :digest"
            statements.ask(resume, digest=digest)
            statements.wake_workers(now)


def rebase_series(store: Store) -> None:
    """Bring back the series that a clock which was far ahead has left in the future."""
    declared = store.context.declared
    while True:
        with store.transaction(write=False) as statements:
            now = statements.now()()
            furthest = statements.select(
                "series IS NOT NULL AND state = 'pending' AND runs > 0 AND slot_at > :now"
                f" ORDER BY slot_at DESC LIMIT {_REBASE_BATCH}",
                now=now,
            )()
        stranded = [row for row in furthest if rebased(row, now, declared) is not row]
        if not stranded:
            return
        shifts = edit_jobs(store, stranded, pull_back)
        for row, shift in zip(stranded, shifts, strict=True):
            if shift:
                warn_of_rebase(row.subject, shift / SECOND)
        if not any(shifts):
            return

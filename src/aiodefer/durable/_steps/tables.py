"""The SQL for steps, which every transaction that writes jobs goes through."""

from collections.abc import Collection, Iterable

from aiodefer.durable._rules.requests import StepKey
from aiodefer.durable._rules.rowset import RowSet, Writes
from aiodefer.durable._store.statements import Statements

from .row import ChildEnd, StepRow
from .rules import tell_parents

STEP_COLUMNS = ", ".join(StepRow._fields)


def _replacing(columns: tuple[str, ...]) -> str:
    """What makes an INSERT replace the row that has the same first two columns."""
    changes = ", ".join(f"{each} = excluded.{each}" for each in columns[2:])
    return f"ON CONFLICT ({columns[0]}, {columns[1]}) DO UPDATE SET {changes}"


def read_steps(statements: Statements, job_id: int) -> list[StepRow]:
    """A job's steps, in the order in which they were first reached, with one statement."""
    if "aiodefer_steps" in statements.context.lacks:
        return []
    of_job = "FROM aiodefer_steps WHERE job_id = :id AND kind NOT IN ('signal', 'plan')"
    found = statements.ask_many(STEP_COLUMNS, f"SELECT {STEP_COLUMNS} {of_job}", id=job_id)
    return sorted(map(StepRow._make, found()), key=lambda step: step.number)


def load_steps(statements: Statements, rows: RowSet, wanted: Iterable[StepKey]) -> None:
    """Read these steps into `rows.steps`. Their jobs must be locked."""
    if keys := set(wanted):
        found = statements.query(
            f"SELECT {STEP_COLUMNS} FROM aiodefer_steps"
            f" WHERE job_id {statements.in_numbers(':ids')}"
            f" AND digest {statements.in_texts(':digests')}",
            ids={id for id, _ in keys},
            digests={digest for _, digest in keys},
        )
        rows.steps.update(((step.job_id, step.digest), step) for step in map(StepRow._make, found))


def write_rows(statements: Statements, rows: RowSet) -> Writes:
    """Write all that has changed in `rows`: the jobs, their steps and the ends of children."""
    ends = tell_parents(rows)
    writes = rows.close()
    statements.write(writes.added, writes.updated, writes.deleted)
    statements.warnings += rows.warnings
    statements.insert("aiodefer_children", ChildEnd._fields, ends, _replacing(ChildEnd._fields))
    if rows.changed_steps:
        saved = [rows.steps[key] for key in rows.changed_steps if key in rows.steps]
        statements.insert("aiodefer_steps", StepRow._fields, saved, _replacing(StepRow._fields))
        for id, digest in rows.changed_steps - rows.steps.keys():
            drop = "DELETE FROM aiodefer_steps WHERE job_id = :id AND digest = :digest"
            statements.ask(drop, id=id, digest=digest)
    if rows.cleared:
        _warn_of_unreceived(statements, rows)
        delete_steps(statements, list(rows.cleared))
    return writes


def _warn_of_unreceived(statements: Statements, rows: RowSet) -> None:
    if ids := [id for id, row in rows.cleared.items() if row.has_signals]:
        for id, name in statements.query(
            f"SELECT job_id, name FROM aiodefer_steps WHERE job_id {statements.in_numbers(':ids')}"
            " AND kind = 'signal'",
            ids=ids,
        ):
            text = f"has ended without receiving its signal {name!r}"
            statements.warnings.append((rows.cleared[id], text))


def delete_steps(statements: Statements, job_ids: Collection[int]) -> None:
    ids = statements.in_numbers(":ids")
    statements.ask(f"DELETE FROM aiodefer_steps WHERE job_id {ids}", ids=job_ids)
    statements.ask(f"DELETE FROM aiodefer_children WHERE parent_id {ids}", ids=job_ids)


def cancel_children(statements: Statements, parent_ids: Collection[int]) -> set[int]:
    """Cancel and disown the children of these jobs, and theirs in turn. Returns their ids.

    To wait for a child's lock would break the order of locks, so a locked one is left to the audit.
    """
    parents, changed = list(parent_ids), set[int]()
    while parents:
        children = (
            "SELECT id, state = 'pending' AND NOT (has_steps OR has_signals) AS is_bare"
            f" FROM aiodefer_jobs WHERE parent_id {statements.in_numbers(':parents')}"
            f" AND parent_id IS NOT NULL {statements.skip_locked}"
        )
        # There may be 100,000. Most have never begun, and all that a rule would do is delete them.
        found = statements.ask_many("id, is_bare", children, parents=parents)()
        changed.update(id for id, _ in found)
        statements.write((), deleted=[id for id, is_bare in found if is_bare])
        others = statements.with_ids([id for id, is_bare in found if not is_bare], "none")()
        rows = RowSet(others, (), statements.now()() if others else 0, tick=0)
        for child in others:
            child = rows.put(child._replace(parent_id=None, parent_step=None))
            if child.is_live:
                rows.withdraw(child)
        write_rows(statements, rows)
        parents = list(rows.cleared)
    return changed

"""A bounded look at a job's steps and its children, of which there may be very many."""

from aiodefer.durable._rules.status import JobDetails
from aiodefer.durable._steps.row import StepRow
from aiodefer.durable._store.statements import Statements

from .counts import ROWS_PER_STEP
from .details import describe_jobs

_BEGINNINGS = ", ".join(
    f"substr({each}, 1, 1200)" if each in ("name", "value", "error") else each
    for each in StepRow._fields
)


def latest_steps(statements: Statements, id: int, offset: int, limit: int) -> list[StepRow]:
    """A page of a job's steps, the latest first, with only the beginning of each text."""
    page = """SELECT digest FROM aiodefer_steps WHERE job_id = :id
        AND kind NOT IN ('signal', 'plan') ORDER BY number DESC LIMIT :limit OFFSET :offset"""
    select = f"SELECT {_BEGINNINGS} FROM aiodefer_steps WHERE job_id = :id AND digest IN ({page})"
    found = statements.query(f"{select} ORDER BY number DESC", id=id, offset=offset, limit=limit)
    return list(map(StepRow._make, found))


def some_children(statements: Statements, id: int, limit: int) -> list[JobDetails]:
    """Of the first `ROWS_PER_STEP` children that have a row: the failed, the running, the rest."""
    found = statements.query(
        f"SELECT id, state FROM {statements.jobs_by('children')}"
        f" WHERE parent_id = :id AND parent_id IS NOT NULL LIMIT {ROWS_PER_STEP}",
        id=id,
    )
    places = {child: (state != "failed", state != "running", child) for child, state in found}
    rows = statements.with_ids(sorted(places, key=places.__getitem__)[:limit], "preview")()
    return describe_jobs(statements, sorted(rows, key=lambda row: places[row.id]))

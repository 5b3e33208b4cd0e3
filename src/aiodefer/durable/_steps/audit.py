"""Mends what was done to parents and children without the other's lock, or behind our back.

That is the work of an older release, of a DELETE by hand, or of a lapse that ended a child.
"""

from collections.abc import Iterator

from aiodefer._log import logger
from aiodefer.durable._store.base import Store
from aiodefer.durable._store.sql import MAX_INTEGER
from aiodefer.durable._store.statements import Statements
from aiodefer.durable._store.transactions import edit_jobs

from .rules import wake_parent
from .tables import cancel_children, delete_steps

# In seconds. With two audits in each minute, no parent waits for longer than one.
AUDIT_INTERVAL = 30.0
_BATCH = 250
_STEP_ROWS_PER_AUDIT = 1000

_STRANDED = f"""SELECT job_id, (
        SELECT waits_for = 'children' AND (
            SELECT 1 FROM aiodefer_jobs AS child WHERE child.parent_id = parent.id
            AND child.parent_id IS NOT NULL AND child.parent_step = parent.waits_on
            AND child.state || '' <> 'failed' LIMIT 1) IS NULL
        FROM aiodefer_jobs AS parent WHERE id = job_id
    ) FROM aiodefer_steps WHERE kind = 'gather' AND state = 'waiting' AND job_id > :after
    ORDER BY job_id LIMIT {_BATCH}"""
_NEXT_PARENT = """SELECT parent_id FROM aiodefer_jobs
    WHERE parent_id IS NOT NULL AND parent_id > {} ORDER BY parent_id LIMIT 1"""
_PARENTS = f"""WITH RECURSIVE parents (found) AS (
        SELECT ({_NEXT_PARENT.format(":after")}) UNION ALL
        SELECT ({_NEXT_PARENT.format("found")}) FROM parents WHERE found IS NOT NULL
    ) SELECT found, (SELECT has_steps FROM aiodefer_jobs WHERE id = found)
    FROM parents WHERE found IS NOT NULL LIMIT {_BATCH}"""
_OWNERS = f"""SELECT job_id, (SELECT 1 FROM aiodefer_jobs WHERE id = job_id) FROM (
        SELECT DISTINCT job_id FROM (
            SELECT job_id FROM aiodefer_steps WHERE job_id > :after
            ORDER BY job_id LIMIT {_STEP_ROWS_PER_AUDIT}) AS found
    ) AS owners"""


class Audit:
    """One worker's audits. Each looks at every parent, and at the next part of the steps."""

    def __init__(self) -> None:
        self._last_owner = -MAX_INTEGER

    def run(self, store: Store) -> Iterator[None]:
        """One audit, which yields between its transactions."""
        after_waiting = after_parent = -MAX_INTEGER
        is_first = True
        while True:
            with store.transaction(write=False) as statements:
                asked = (
                    statements.ask(_STRANDED, after=after_waiting),
                    statements.ask(_PARENTS, after=after_parent),
                )
                ownerless = self._find_ownerless(statements) if is_first else []
                waiting, parents = (each() for each in asked)
            stranded = [id for id, is_stranded in waiting if is_stranded]
            edit_jobs(store, store.read_jobs(stranded), wake_parent)
            _clean_up(store, [id for id, has_steps in parents if not has_steps], ownerless)
            if len(waiting) < _BATCH and len(parents) < _BATCH:
                return
            after_waiting = max((id for id, _ in waiting), default=MAX_INTEGER)
            after_parent = max((id for id, _ in parents), default=MAX_INTEGER)
            is_first = False
            yield

    def _find_ownerless(self, statements: Statements) -> list[int]:
        """Some jobs that have gone and left steps. Those are only waste, so there is no hurry."""
        for after in (self._last_owner, -MAX_INTEGER):
            if (owners := statements.query(_OWNERS, after=after)) or after == -MAX_INTEGER:
                break
        self._last_owner = max((id for id, _ in owners), default=-MAX_INTEGER)
        return [id for id, exists in owners if not exists]


def _clean_up(store: Store, gone_parents: list[int], ownerless: list[int]) -> None:
    if gone_parents or ownerless:
        with store.transaction() as statements:
            delete_steps(statements, ownerless)
            children = cancel_children(statements, gone_parents)
        logger.info(
            "Cancelled %d stored job(s) whose parents had gone, and deleted the steps of %d job(s) "
            "that had gone",
            len(children),
            len(ownerless),
        )

"""What a worker's start does for parked rows: limits may have changed, or waitlists been lost."""

from collections.abc import Sequence

from aiodefer._clock import Clock
from aiodefer._log import logger
from aiodefer.durable._rules.limits import task_digest
from aiodefer.durable._rules.requests import Unpark

from . import budgets
from .base import Store
from .queries import find_keys
from .transactions import commit_changes, read_now

_ROWS_PER_COMMIT = 250


def prepare_waitlists(store: Store, clock: Clock | None, names: Sequence[str]) -> None:
    with store.transaction(write=False) as statements:
        has_waitlists = statements.survey().has_waitlists
        stranded = budgets.stranded_ids(statements)
        # A turn drops only those of its own tasks, and any waitlist makes every turn slower.
        emptied = budgets.budgets_of_empty_waitlists(statements)
    for start in range(0, len(emptied), _ROWS_PER_COMMIT):
        with store.transaction() as statements:
            budgets.delete_empty_waitlists(statements, emptied[start : start + _ROWS_PER_COMMIT])
    if has_waitlists:
        with store.transaction() as statements:
            budgets.delete_damaged_waitlists(statements)
            tasks = list(map(task_digest, names))
            budgets.reopen_waitlists(statements, tasks, read_now(statements, clock))
    for start in range(0, len(stranded), _ROWS_PER_COMMIT):
        keys = find_keys(store, stranded[start : start + _ROWS_PER_COMMIT])
        commit_changes(store, clock, [Unpark(id=id, key=key) for id, key in keys.items()])
    if stranded:
        logger.warning(
            "%d stored job(s) were waiting for a limit on a waitlist that is damaged or gone, "
            "and can now be claimed again",
            len(stranded),
        )

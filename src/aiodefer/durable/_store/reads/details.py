"""Gathering what bears on some jobs, to tell where each stands and why it waits."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.limits import SharedBudget, budget_digest
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.series import known_trigger
from aiodefer.durable._rules.status import JobDetails, Surroundings, status_of, waits_of
from aiodefer.durable._store.statements import Statements
from aiodefer.durable._store.turn.limits import load_budgets

from .workers import announced_limits, live_workers


def describe_jobs(statements: Statements, rows: Sequence[Row]) -> list[JobDetails]:
    pending = [row for row in rows if row.state == "pending"]
    paused = statements.paused_tasks()
    ends = statements.ends_of_keys({row.key for row in pending if row.key is not None}, "none")
    limits = announced_limits(statements)
    digests = {
        row.id: budget_digest(limits[row.name], row.limit_group)
        for row in pending
        if row.name in limits
    }
    budgets, now = read_budgets(statements, set(digests.values()))
    workers = live_workers(statements, now)
    served = {name for worker in workers for name in worker.tasks}
    # A worker of 0.2 does not announce its capacity, so only an idle one is known to have room.
    roomy = [each for each in workers if each.running < (each.max_concurrency or 1)]
    with_room = {name for worker in roomy for name in worker.tasks}
    of_key: dict[str | None, list[Row]] = defaultdict(list)
    for row in ends():
        of_key[row.key].append(row)

    def describe(row: Row) -> JobDetails:
        trigger = known_trigger(row, statements.context.declared)
        around = Surroundings(
            now=now,
            is_task_paused=row.name in paused(),
            key_ends=of_key[row.key],
            limit=limits.get(row.name),
            budget=budgets.get(digests.get(row.id, "")),
            is_served=row.name in served,
            has_room=row.name in with_room,
        )
        waits = waits_of(row, trigger, around)
        return JobDetails(
            row, status_of(row, now), waits, trigger, around.limit, around.is_task_paused
        )

    return list(map(describe, rows))


def read_budgets(
    statements: Statements, digests: Collection[str]
) -> tuple[dict[str, SharedBudget], Micros]:
    """These budgets as a claim would find them, without their locks, and the time."""
    if not digests:
        return {}, statements.now()()
    return load_budgets(statements, list(digests), statements.budgets(digests))

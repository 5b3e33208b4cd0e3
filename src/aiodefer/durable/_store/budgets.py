"""The SQL of limits, which both dialects share. `_rules/limits.py` explains the scheme.

A transaction locks all its budgets in one call, in order, after each key and row that it may have
to wait for. A budget's lock also covers its waitlists, and the parking of their rows.
"""

from collections.abc import Collection, Mapping

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.limits import BudgetRow, Rank, SharedBudget, Waitlist

from .statements import Statements, to_json

_WAITLISTS = f"SELECT {', '.join(Waitlist._fields)} FROM aiodefer_waitlists"
_HEADS = "ORDER BY priority DESC, due_at, job_id"


def load_budgets(
    statements: Statements, rows: Collection[BudgetRow], now: Micros
) -> dict[str, SharedBudget]:
    """Count the places in use, in a statement that begins after the locks were taken."""
    # The `+ 0` keeps the planner off the indexes of `visible_at`.
    found = statements.query(
        "SELECT budget, count(*), CAST(min(visible_at) AS bigint) FROM aiodefer_jobs"
        f" WHERE budget {statements.in_texts} AND state <> 'pending' AND visible_at + 0 > ?"
        " GROUP BY budget",
        *(to_json([row.digest for row in rows]), now),
    )
    in_use = {digest: (running, first_lapse) for digest, running, first_lapse in found}
    return {row.digest: SharedBudget(row, *in_use.get(row.digest, (0, None)), now) for row in rows}


def due_waitlists(
    statements: Statements, tasks: Collection[str], now: Micros, limit: int
) -> list[Waitlist]:
    found = statements.query(
        f"{_WAITLISTS} WHERE task {statements.in_texts} AND visible_at <= ? {_HEADS} LIMIT ?",
        *(to_json(tasks), now, limit),
    )
    return list(map(Waitlist._make, found))


def waitlists_of(statements: Statements, budgets: Collection[str]) -> list[Waitlist]:
    found = statements.query(f"{_WAITLISTS} WHERE budget {statements.in_texts}", to_json(budgets))
    return list(map(Waitlist._make, found))


def next_waitlist(statements: Statements, tasks: Collection[str], horizon: Micros) -> Micros | None:
    [(time,)] = statements.query(
        "SELECT min(visible_at) FROM aiodefer_waitlists"
        f" WHERE task {statements.in_texts} AND visible_at <= ?",
        *(to_json(tasks), horizon),
    )
    return None if time is None else int(time)


def first_parked(
    statements: Statements, counts: Mapping[str, int], limit: int, *, suspects: bool
) -> list[tuple[Rank, str]]:
    """The first `limit` of the first so many rows of each waitlist, with that list's digest."""
    found = []
    for count in set(counts.values()) - {0}:
        digests = [digest for digest, each in counts.items() if each == count]
        found += statements.first_parked(digests, count, limit, suspects=suspects)
    return sorted(((-priority, due_at, id), digest) for priority, due_at, id, digest in found)


def unpark(statements: Statements, waitlist: str, limit: int) -> None:
    statements.query(
        "UPDATE aiodefer_jobs SET budget = NULL, visible_at = due_at WHERE id"
        + statements.in_unlocked(
            "SELECT id FROM aiodefer_jobs WHERE budget = ? AND state || '' = 'pending'"
            " AND visible_at IS NULL"
            f" ORDER BY {statements.parked_order} LIMIT {limit:d}"
        ),
        waitlist,
    )


def write_waitlists(
    statements: Statements, changed: Collection[Waitlist], emptied: Collection[str]
) -> None:
    if changed:
        statements.upsert("aiodefer_waitlists", Waitlist._fields, changed)
    if emptied:
        statements.query(
            f"DELETE FROM aiodefer_waitlists WHERE digest {statements.in_texts}", to_json(emptied)
        )


def reopen_waitlists(statements: Statements, tasks: Collection[str], now: Micros) -> None:
    """Have them judged again, by limits that may have changed. In a transaction of its own."""
    statements.query(
        "UPDATE aiodefer_waitlists SET visible_at = ? WHERE digest"
        + statements.in_unlocked(
            "SELECT digest FROM aiodefer_waitlists"
            f" WHERE task {statements.in_texts} AND visible_at > ?"
        ),
        *(now, to_json(tasks), now),
    )


def forget_idle_budgets(statements: Statements, now: Micros, limit: int) -> bool:
    """Whether there may be more. In a transaction that will wait for no lock."""
    idle = f"SELECT digest FROM aiodefer_budgets WHERE idle_at < ? LIMIT {limit:d}"
    [(count,)] = statements.query(f"SELECT count(*) FROM ({idle}) AS idle", now)
    if count:
        statements.query(
            f"DELETE FROM aiodefer_budgets WHERE digest {statements.in_unlocked(idle)}", now
        )
    return bool(count == limit)

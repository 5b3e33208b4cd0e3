"""The SQL of limits, which both dialects share. `_rules/limits.py` explains the scheme.

A transaction locks all its budgets in one call, in order, after each key and row that it may have
to wait for. A budget's lock also covers its waitlists, and the parking of their rows.
"""

from collections.abc import Collection, Mapping
from typing import Any

from aiodefer._log import logger
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.limits import BudgetRow, Rank, SharedBudget, Waitlist

from .statements import Statements, to_json

# Claims pass over any other waitlist, and a worker's start frees its rows. A BLOB sorts after text.
_IS_SOUND = " AND ".join(
    f"length({column}) = {length} AND ltrim({column}, '0123456789abcdef') = ''"
    f" AND coalesce({column}, '') < 'g'"
    for column, length in (("digest", 32), ("budget", 32), ("task", 64))
)
_SOUND_WAITLISTS = f"FROM aiodefer_waitlists WHERE {_IS_SOUND}"
# These two are never joined: with stale statistics, PostgreSQL would scan one for each row.
_LISTED = f"SELECT digest {_SOUND_WAITLISTS}"
_PARKED = """FROM aiodefer_jobs
    WHERE budget IS NOT NULL AND state || '' = 'pending' AND visible_at + 0 IS NULL"""
_COLUMNS = ", ".join(Waitlist._fields)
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
    loaded = {r.digest: SharedBudget(r, *in_use.get(r.digest, (0, None)), now) for r in rows}
    if damaged := [digest for digest, budget in loaded.items() if budget.is_damaged]:
        logger.warning(
            "The rows %s of aiodefer_budgets are damaged, so those groups' recent starts and holds "
            "are forgotten",
            damaged,
        )
    return loaded


def due_waitlists(
    statements: Statements, tasks: Collection[str], now: Micros, limit: int
) -> list[Waitlist]:
    found = _first_sound(statements, _COLUMNS, tasks, now, f"{_HEADS} LIMIT {limit:d}")
    return list(map(Waitlist.from_columns, found))


def waitlists_of(statements: Statements, budgets: Collection[str]) -> list[Waitlist]:
    found = statements.query(
        f"SELECT {_COLUMNS} {_SOUND_WAITLISTS} AND budget {statements.in_texts}", to_json(budgets)
    )
    return list(map(Waitlist.from_columns, found))


def next_waitlist(statements: Statements, tasks: Collection[str], horizon: Micros) -> Micros | None:
    time = "CAST(visible_at AS bigint)"
    found = _first_sound(statements, time, tasks, horizon, "ORDER BY visible_at LIMIT 1")
    return int(found[0][0]) if found else None


def _first_sound(
    statements: Statements, columns: str, tasks: Collection[str], by: Micros, first: str
) -> list[Any]:
    """Of the waitlists that are due `by` then. To test them all would cost more than the sort."""
    due = f"task {statements.in_texts} AND visible_at <= ? {first}"
    found = statements.query(
        f"SELECT {_IS_SOUND}, {columns} FROM (SELECT * FROM aiodefer_waitlists WHERE {due}) AS due",
        *(to_json(tasks), by),
    )
    if all(row[0] for row in found):
        return [row[1:] for row in found]
    return statements.query(f"SELECT {columns} {_SOUND_WAITLISTS} AND {due}", to_json(tasks), by)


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


def delete_damaged_waitlists(statements: Statements) -> None:
    damaged = f"SELECT digest FROM aiodefer_waitlists WHERE NOT ({_IS_SOUND})"
    statements.query(
        f"DELETE FROM aiodefer_waitlists WHERE digest {statements.in_unlocked(damaged)}"
    )


def budgets_of_empty_waitlists(statements: Statements) -> list[str]:
    empty = {each for (each,) in statements.query(f"{_LISTED} EXCEPT SELECT budget {_PARKED}")}
    found = statements.query(f"SELECT digest, budget {_SOUND_WAITLISTS}") if empty else []
    return list({budget for digest, budget in found if digest in empty})


def delete_empty_waitlists(statements: Statements, budgets: Collection[str]) -> None:
    statements.lock_budgets(sorted(budgets))
    each_one = {each.digest: 1 for each in waitlists_of(statements, budgets)}
    heads = first_parked(statements, each_one, len(each_one), suspects=True)
    write_waitlists(statements, (), each_one.keys() - {digest for _, digest in heads})


def stranded_ids(statements: Statements) -> list[int]:
    """The parked rows that are on no sound waitlist."""
    lost = {each for (each,) in statements.query(f"SELECT budget {_PARKED} EXCEPT {_LISTED}")}
    found = statements.query(f"SELECT id, budget {_PARKED}") if lost else []
    return [id for id, waitlist in found if waitlist in lost]


def forget_idle_budgets(statements: Statements, now: Micros, limit: int) -> bool:
    """Whether there may be more. In a transaction that will wait for no lock."""
    idle = f"SELECT digest FROM aiodefer_budgets WHERE idle_at < ? LIMIT {limit:d}"
    [(count,)] = statements.query(f"SELECT count(*) FROM ({idle}) AS idle", now)
    if count:
        statements.query(
            f"DELETE FROM aiodefer_budgets WHERE digest {statements.in_unlocked(idle)}", now
        )
    return bool(count == limit)

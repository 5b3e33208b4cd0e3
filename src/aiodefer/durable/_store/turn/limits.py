"""The SQL of limits, which both databases share. `_rules/limits.py` explains the scheme.

A transaction locks all its budgets in one call, in order, after each key and row that it may have
to wait for. A budget's lock also covers its waitlists, and the parking of their rows.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from aiodefer._log import logger
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.groups import GroupWrites, LockedGroups
from aiodefer.durable._rules.limits import BudgetRow, SharedBudget, Waitlist, task_digest
from aiodefer.durable._rules.requests import judge_afresh
from aiodefer.durable._rules.starts import Starts
from aiodefer.durable._rules.turn import Turn
from aiodefer.durable._store.base import Store
from aiodefer.durable._store.sql import IS_UNLEASED, PAUSED_TASKS, Answer, as_text, known
from aiodefer.durable._store.statements import Statements
from aiodefer.durable._store.transactions import edit_jobs

# How many rows or waitlists one turn may move, beyond those that it has met.
_SWEEP = 2000
_ROWS_PER_COMMIT = 250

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
_BY_FIRST_JOB = "ORDER BY priority DESC, due_at, job_id LIMIT :room"
# A due waitlist is marked as open by a copy of its time, which any later change of that outdates.
# Open ones have an index in the order of their first jobs, so no turn has to sort them all.
_IS_NEWLY_DUE = "nullif(visible_at, opened_at) <="


def load_budgets(
    statements: Statements, digests: Sequence[str], rows: Answer[list[BudgetRow]]
) -> tuple[dict[str, SharedBudget], Micros]:
    """Count the places in use in the budgets that `rows` gives, and return them with the time."""
    time = statements.now()
    # The `+ 0` keeps the planner off the indexes of `visible_at`.
    counts = statements.ask(
        "SELECT budget, count(*), CAST(min(visible_at) AS bigint) FROM aiodefer_jobs"
        f" WHERE budget {statements.in_texts(':digests')} AND state <> 'pending'"
        f" AND visible_at + 0 > {statements.now_sql} GROUP BY budget",
        digests=digests,
        now=statements.context.given_time(),
    )
    now = time()
    # A lease that was counted must not seem to have lapsed, even if the clock has stepped back.
    in_use = {digest: (running, max(lapse, now + 1)) for digest, running, lapse in counts()}
    return {r.digest: SharedBudget(r, *in_use.get(r.digest, (0, None)), now) for r in rows()}, now


def budgets_of_due_waitlists(statements: Statements, turn: Turn) -> Answer[list[str]]:
    """The budget of each of the first due waitlists, as many as the turn has room for."""
    if not turn.room:
        return known([])
    now, tasks = statements.now_sql, _unpaused(statements)
    first_open = statements.for_each(
        f"({tasks}) AS own",
        "aiodefer_waitlists",
        "digest",
        f"{_SOUND_WAITLISTS} AND task = value AND opened_at = visible_at"
        f" AND visible_at + 0 <= {now} {_BY_FIRST_JOB}",
    )
    found = statements.ask(
        f"SELECT budget FROM (SELECT budget, priority, due_at, job_id {_SOUND_WAITLISTS}"
        f" AND task {statements.among(tasks)} AND {_IS_NEWLY_DUE} {now} UNION ALL"
        f" SELECT budget, priority, due_at, job_id {first_open}) AS due {_BY_FIRST_JOB}",
        tasks=list(map(task_digest, turn.names)),
        now=statements.context.given_time(),
        room=turn.room,
    )
    return lambda: [budget for (budget,) in found()]


def mark_open(statements: Statements, turn: Turn, now: Micros) -> None:
    """It takes no budget's lock, so the transaction must wait for no lock after this."""
    due = f"""SELECT digest FROM aiodefer_waitlists
        WHERE task {statements.in_texts(":tasks")} AND {_IS_NEWLY_DUE} :now LIMIT {10 * _SWEEP}"""
    statements.ask(
        "UPDATE aiodefer_waitlists SET opened_at = visible_at"
        f" WHERE digest {statements.among(f'{due} {statements.skip_locked}')}",
        tasks=list(map(task_digest, turn.names)),
        now=now,
    )


def next_waitlist(statements: Statements, turn: Turn, horizon: Micros) -> Answer[Micros | None]:
    """When the next of the turn's waitlists is due, unless that is after `horizon`."""
    found = statements.ask(
        f"SELECT CAST(min((SELECT visible_at {_SOUND_WAITLISTS} AND task = value"
        " AND visible_at <= :horizon ORDER BY visible_at LIMIT 1)) AS bigint)"
        f" FROM ({_unpaused(statements)}) AS own",
        tasks=list(map(task_digest, turn.names)),
        horizon=horizon,
    )
    return lambda: found()[0][0]


def _unpaused(statements: Statements) -> str:
    return f"{statements.each(':tasks')} EXCEPT SELECT digest {PAUSED_TASKS}"


def waitlists_of(statements: Statements, budgets: Collection[str]) -> Answer[list[Waitlist]]:
    found = statements.ask(
        f"SELECT {', '.join(Waitlist._fields)} {_SOUND_WAITLISTS}"
        f" AND budget {statements.in_texts(':budgets')}",
        budgets=budgets,
    )
    return lambda: list(map(Waitlist.from_columns, found()))


def in_full_groups(
    statements: Statements, groups: LockedGroups, starts: Starts, now: Micros
) -> dict[int, str]:
    """The waitlist for each of the next due jobs whose group this turn has found full."""
    last, full = [*starts.parked][-1], set(starts.parked.values())
    since = statements.waits_until
    found = statements.ask_many(
        "id, limit_group",
        f"SELECT id, limit_group FROM {statements.jobs_by('waiting')}"
        f" WHERE {statements.listed_name} = {statements.indexed(':name')} AND name = :name"
        f" AND priority = :priority AND {since} <= :now AND {IS_UNLEASED}"
        f" ORDER BY {since}, id LIMIT {_SWEEP}",
        name=last.name,
        priority=last.priority,
        now=now,
    )
    waitlists = (
        (id, groups.waitlist_of(last.name, each and as_text(each))) for id, each in found()
    )
    return {id: each for id, each in waitlists if each is not None and each in full}


def park(statements: Statements, waitlists: Mapping[int, str], now: Micros) -> None:
    """Put each job on its waitlist, unless another has locked it, or it is no longer due."""
    still_due = f"""SELECT id FROM aiodefer_jobs WHERE id {statements.in_numbers(":ids")}
        AND state || '' = 'pending' AND visible_at + 0 <= :now"""
    pairs = iter(waitlists.items())
    while some := dict(islice(pairs, 200)):  # SQLite searches the whole object for each job.
        statements.ask(
            f"UPDATE aiodefer_jobs SET visible_at = NULL, budget = {statements.lookup_by_id(':of')}"
            f" WHERE id {statements.among(f'{still_due} {statements.skip_locked}')}",
            of=some,
            ids=list(some),
            now=now,
        )


def unpark(statements: Statements, waitlist: str) -> None:
    first = f"""SELECT id FROM aiodefer_jobs WHERE budget = :waitlist AND state || '' = 'pending'
        AND visible_at IS NULL ORDER BY {statements.parked_order} LIMIT {_SWEEP}"""
    statements.ask(
        "UPDATE aiodefer_jobs SET budget = NULL, visible_at = due_at"
        f" WHERE id {statements.among(f'{first} {statements.skip_locked}')}",
        waitlist=waitlist,
    )


def write_groups(statements: Statements, writes: GroupWrites) -> None:
    statements.upsert("aiodefer_budgets", BudgetRow._fields, writes.budgets)
    statements.upsert("aiodefer_waitlists", Waitlist._fields, writes.waitlists)
    _delete_waitlists(statements, writes.emptied)


def _delete_waitlists(statements: Statements, digests: Collection[str]) -> None:
    if digests:
        delete = f"DELETE FROM aiodefer_waitlists WHERE digest {statements.in_texts(':digests')}"
        statements.ask(delete, digests=digests)


def forget_idle_budgets(statements: Statements, now: Micros, limit: int) -> bool:
    """Whether there may be more. Call it in a transaction that will wait for no lock."""
    # A budget with a waitlist still knows since when that waitlist's jobs are late.
    idle = (
        "SELECT digest FROM aiodefer_budgets AS own WHERE idle_at < :now AND (SELECT 1"
        " FROM aiodefer_waitlists WHERE budget = own.digest LIMIT 1) IS NULL LIMIT :limit"
    )
    [(count,)] = statements.query(f"SELECT count(*) FROM ({idle}) AS idle", now=now, limit=limit)
    if count:
        among = statements.among(f"{idle} {statements.skip_locked}")
        statements.ask(f"DELETE FROM aiodefer_budgets WHERE digest {among}", now=now, limit=limit)
    return bool(count == limit)


def prepare_waitlists(store: Store, names: Sequence[str]) -> None:
    """What a worker's start does for parked jobs: limits may have changed, or waitlists be lost."""
    with store.transaction(write=False) as statements:
        find_parked = statements.ask(f"SELECT DISTINCT budget {_PARKED}")
        find_listed = statements.ask(f"SELECT digest, budget {_SOUND_WAITLISTS}")
        has_waitlists = statements.query("SELECT 1 FROM aiodefer_waitlists LIMIT 1")
        parked, listed = {each for (each,) in find_parked()}, find_listed()
        stranded = []
        # Asked again in one statement, which cannot miss a waitlist that has just been made.
        if parked.difference(digest for digest, _ in listed):
            lost = {
                each for (each,) in statements.query(f"SELECT budget {_PARKED} EXCEPT {_LISTED}")
            }
            found = statements.query(f"SELECT id, budget {_PARKED}")
            stranded = [id for id, waitlist in found if waitlist in lost]
    # A turn drops only the empty waitlists of its own tasks.
    emptied = sorted({budget for digest, budget in listed if digest not in parked})
    for start in range(0, len(emptied), _ROWS_PER_COMMIT):
        _delete_empty_waitlists(store, emptied[start : start + _ROWS_PER_COMMIT])
    if has_waitlists:
        _reopen_waitlists(store, names)
    for start in range(0, len(stranded), _ROWS_PER_COMMIT):
        edit_jobs(store, store.read_jobs(stranded[start : start + _ROWS_PER_COMMIT]), judge_afresh)
    if stranded:
        logger.warning(
            "%d stored job(s) were waiting for a limit on a waitlist that is damaged or gone, "
            "and can now be claimed again",
            len(stranded),
        )


def _delete_empty_waitlists(store: Store, budgets: Sequence[str]) -> None:
    with store.transaction() as statements:
        statements.lock_budgets(budgets)
        one_each = {each.digest: 1 for each in waitlists_of(statements, budgets)()}
        in_use = {digest for _, digest in statements.first_parked(one_each)()}
        _delete_waitlists(statements, one_each.keys() - in_use)


def _reopen_waitlists(store: Store, names: Sequence[str]) -> None:
    """Drop the damaged waitlists, and have these tasks' judged again, by the limits of today."""
    with store.transaction() as statements:
        damaged = f"SELECT digest FROM aiodefer_waitlists WHERE NOT ({_IS_SOUND})"
        closed = f"""SELECT digest FROM aiodefer_waitlists
            WHERE task {statements.in_texts(":tasks")} AND visible_at > :now"""
        statements.ask(
            "DELETE FROM aiodefer_waitlists"
            f" WHERE digest {statements.among(f'{damaged} {statements.skip_locked}')}"
        )
        statements.ask(
            "UPDATE aiodefer_waitlists SET visible_at = :now"
            f" WHERE digest {statements.among(f'{closed} {statements.skip_locked}')}",
            tasks=list(map(task_digest, names)),
            now=statements.now()(),
        )

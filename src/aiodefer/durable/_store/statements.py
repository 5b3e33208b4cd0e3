"""What a database must do inside a transaction: lock, read and write rows, many at a time.

The rules about jobs are elsewhere, and so is the connection: a statement neither opens, commits
nor closes anything. Any column may hold anything, so no statement that reads may raise for a value.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, get_args

from aiodefer._policy.limit import MAX_PRIORITY
from aiodefer._policy.stored import NONE_DECLARED, Declared
from aiodefer._policy.timescales import END_OF_TIME, Micros
from aiodefer.durable._rules.claims import ClaimResult, NewJob
from aiodefer.durable._rules.limits import BudgetRow
from aiodefer.durable._rules.row import MAX_LAPSES, START_OF_TIME, Row, RowState, to_storable
from aiodefer.durable._rules.runs import RunRow

MAX_INTEGER = 2**63 - 1

RUN_COLUMNS = ", ".join(RunRow._fields)

IS_LEASED = "state IN ('running', 'cancelled')"
IS_UNLEASED = "state NOT IN ('running', 'cancelled')"

# The expressions of two of PostgreSQL's indexes. No other can serve them, whatever the statistics.
WAITS_UNTIL = f"CASE WHEN {IS_UNLEASED} THEN visible_at END"
LEASED_UNTIL = f"CASE WHEN {IS_LEASED} THEN visible_at END"

OTHER_PRIORITIES = [each for each in range(-MAX_PRIORITY, MAX_PRIORITY + 1) if each]

# The rows that a `NewJob` can stand for, and its columns. Any damage must fail the test.
IS_NEW = f"""state = 'pending' AND token = 0 AND attempts = 0 AND lapses = 0 AND runs = 0
    AND may_retry = true AND is_behind = false AND is_awaited IN (true, false)
    AND last_error IS NULL AND series IS NULL AND slot_at IS NULL
    AND is_paused = false AND must_interrupt = false AND run_now_at IS NULL AND budget IS NULL
    AND due_at = visible_at AND due_at >= {START_OF_TIME}
    AND coalesce(max_lateness, 0) BETWEEN 0 AND {END_OF_TIME}
    AND coalesce(first_call_at, 0) BETWEEN 0 AND {END_OF_TIME}"""
NEW_COLUMNS = ", ".join(NewJob._fields)

# The `RUN_COLUMNS` of a plain success, from its job's row, `ended_at` and `is_listed`.
PLAIN_RUN = """ended_at, id, token, name, NULL, attempts, 'succeeded', coalesce(slot_at, due_at),
    started_at, worker, NULL, NULL, NULL, state = 'running', is_listed"""

# `Row.is_suspect`, counting the lapse that a claim of this row would discover.
IS_SUSPECT = f"lapses = {MAX_LAPSES - 1} - CASE state WHEN 'running' THEN 1 ELSE 0 END"

# A damaged state reads as in `row_from_columns`.
STATE = f"CASE WHEN state IN {get_args(RowState)} THEN state ELSE 'pending' END"


class Survey(NamedTuple):
    """What a claim must know first. In most stores all but the time is empty."""

    now: Micros
    paused_tasks: Collection[str]  # Their digests.
    priorities: Sequence[int]  # Those that any row has, and 0. The highest is first.
    has_waitlists: bool


class Execute(Protocol):
    """Runs one statement in a transaction that someone else has begun, and returns its rows."""

    def __call__(self, sql: str, /, *parameters: object) -> list[Any]: ...


def to_json(values: Collection[object]) -> str:
    return json.dumps(list(values), ensure_ascii=False)


def to_text(stored: bytes) -> str:
    """Decode a column so that invalid UTF-8 is left for `row_from_columns` to find."""
    return stored.decode(errors="surrogateescape")


def on_conflict_replace(columns: Sequence[str]) -> str:
    changes = ", ".join(f"{each} = excluded.{each}" for each in columns[1:])
    return f"ON CONFLICT ({columns[0]}) DO UPDATE SET {changes}"


def on_conflict_update(fields: Sequence[str]) -> str:
    special = {
        "args": "coalesce(nullif(excluded.args, ''), aiodefer_jobs.args)",  # `SAME_ARGS`
        "is_awaited": "excluded.is_awaited OR aiodefer_jobs.is_awaited",
    }
    changes = (
        f"{each} = {special.get(each, f'excluded.{each}')}"
        for each in fields
        if each not in ("id", "key")
    )
    return f"ON CONFLICT (id) DO UPDATE SET {', '.join(changes)}"


class Statements(ABC):
    """The SQL of one dialect."""

    # How far behind the true time `now()` can be.
    clock_tick: ClassVar[Micros] = 0
    # The columns that it reads and writes: the first so many of a `Row`.
    fields: ClassVar[tuple[str, ...]] = Row._fields

    # SQL: the time; what follows a column to find it in a JSON list; the order of a waitlist.
    now_sql: ClassVar[str]
    in_texts: ClassVar[str]
    in_numbers: ClassVar[str]
    parked_order: ClassVar[str]

    def __init__(self, execute: Execute, declared: Declared = NONE_DECLARED) -> None:
        self._execute = execute
        self.declared = declared  # For the rules that are applied to the rows that it reads.

    @abstractmethod
    def query(self, sql: str, *parameters: object) -> list[Any]:
        """Run SQL that suits both dialects, with `?` for each parameter."""

    @abstractmethod
    def indexed(self, text: str) -> str:
        """The expression for as much of a name or a key as an index holds."""

    @abstractmethod
    def avoid_sorting(self) -> None:
        """For the rest of the transaction, take rows in an index's order wherever one has it."""

    @abstractmethod
    def in_unlocked(self, select: str) -> str:
        """What follows a column to find it in `select`, less the rows that others have locked."""

    def now(self) -> Micros:
        """The time by the database's clock."""
        [(now,)] = self._execute(f"SELECT {self.now_sql}")
        return int(now)

    def survey(self) -> Survey:
        # Each of these is one probe of an index, and only a find costs another statement.
        [(now, has_paused, has_priorities, has_waitlists)] = self._execute(
            f"""SELECT {self.now_sql},
            (SELECT 1 FROM aiodefer_tasks WHERE paused_at IS NOT NULL LIMIT 1),
            (SELECT 1 FROM aiodefer_jobs WHERE nullif(priority, 0) IS NOT NULL
                ORDER BY nullif(priority, 0) LIMIT 1),
            (SELECT 1 FROM aiodefer_waitlists ORDER BY digest LIMIT 1)"""
        )
        paused, priorities = set(), [0]
        if has_paused:
            found = self._execute("SELECT digest FROM aiodefer_tasks WHERE paused_at IS NOT NULL")
            paused = {digest for (digest,) in found}
        if has_priorities:
            found = self._execute(
                f"WITH known (level) AS (VALUES {', '.join(f'({n})' for n in OTHER_PRIORITIES)})"
                " SELECT level FROM known WHERE (SELECT 1 FROM aiodefer_jobs"
                " WHERE nullif(priority, 0) = level"
                " AND nullif(priority, 0) IS NOT NULL LIMIT 1) = 1"
            )
            priorities = sorted([0, *(level for (level,) in found)], reverse=True)
        return Survey(int(now), paused, priorities, bool(has_waitlists))

    @abstractmethod
    def reserve_ids(self, count: int) -> Sequence[int]:
        """Ascending ids that no job has ever had."""

    @abstractmethod
    def lock(
        self,
        ids: Collection[int],
        keys: Collection[str],
        *,
        whole_keys: Collection[str] | None = None,
        args: bool = True,
    ) -> list[Row]:
        """Lock these keys, then the rows with these ids and the unfailed rows with these keys.

        Only this, `end_plain` and `lock_budgets` wait for other transactions, each taking its
        locks in one order. So a transaction that begins with one of the first two, and makes at
        most one call of the last, cannot be part of a deadlock.

        Args:
            whole_keys: Of the other keys, only the rows at the ends are needed. By default all.
            args: False leaves the arguments unread, with `SAME_ARGS` in their place.
        """

    @abstractmethod
    def end_plain(self, results: Sequence[ClaimResult], now: Micros, *, listed: bool) -> set[int]:
        """As `settle`, for results that are all `is_plain`. Returns the ids that were held."""

    def to_interrupt(self, ids: Collection[int]) -> set[int]:
        """Those of these jobs whose runs must be cut short."""
        found = self.query(
            f"SELECT id FROM aiodefer_jobs WHERE id {self.in_numbers} AND must_interrupt = true",
            to_json(ids),
        )
        return {id for (id,) in found}

    def lock_waiting(
        self, names: Collection[str], priority: int, now: Micros, limit: int, *, suspects: bool
    ) -> list[NewJob | Row]:
        """Lock the unleased rows of these tasks that have been visible for longest, in any order.

        It passes over any that are locked.
        """
        jobs: list[NewJob | Row] = []
        others = []
        for found in self._lock_waiting(names, priority, now, limit, suspects=suspects):
            job = NewJob._make(found[1:])
            if found[0] and _is_sound(f"{job.args}{job.key}{job.tag}{job.trace}{job.limit_group}"):
                jobs.append(job)
            else:
                others.append(job.id)
        return [*jobs, *self.lock(others, ())]

    @abstractmethod
    def _lock_waiting(
        self, names: Collection[str], priority: int, now: Micros, limit: int, *, suspects: bool
    ) -> list[Any]:
        """For each row, whether it `IS_NEW`, and then its `NEW_COLUMNS`."""

    @abstractmethod
    def lock_lapsed(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Row]:
        """As `lock_waiting`, for lapsed leases. Those of `cancelled` rows may be any task's."""

    @abstractmethod
    def claim_plain(
        self,
        ids: Collection[int],
        now: Micros,
        lease: Micros,
        worker: str,
        budgets: Mapping[int, str | None],
    ) -> None:
        """Make these locked rows their `plain_claims`."""

    @abstractmethod
    def next_visible(
        self, names: Collection[str], priorities: Sequence[int], horizon: Micros, *, suspects: bool
    ) -> Micros | None:
        """When the next row becomes claimable, unless that is after `horizon`."""

    @abstractmethod
    def lock_budgets(self, digests: Sequence[str]) -> list[BudgetRow]:
        """Lock them in this order, whether or not they have rows yet."""

    @abstractmethod
    def peek_waiting(
        self, name: str, priority: int, now: Micros, limit: int
    ) -> list[tuple[int, str | None]]:
        """The id and the group of the rows that `lock_waiting` would find, with no locks."""

    @abstractmethod
    def park(self, waitlists: Mapping[int, str], now: Micros) -> None:
        """Put each row on its waitlist, unless another has locked it, or it is no longer due."""

    @abstractmethod
    def first_parked(
        self, waitlists: Collection[str], each: int, limit: int, *, suspects: bool
    ) -> list[Any]:
        """The priority, due time, id and waitlist of the first rows, at most `each` of a list."""

    def lock_parked(self, ids: Collection[int]) -> list[Row]:
        """It passes over any that are locked, or no longer parked."""
        # No index but the primary key may serve this.
        select = f"""SELECT id FROM aiodefer_jobs WHERE id IN ({", ".join(f"{id:d}" for id in ids)})
            AND state || '' = 'pending' AND visible_at IS NULL AND length(budget) > 0"""
        return self._select(f"id {self.in_unlocked(select)}") if ids else []

    @abstractmethod
    def upsert(self, table: str, columns: Sequence[str], rows: Collection[Sequence[Any]]) -> None:
        """For a table whose first column is its primary key."""

    @abstractmethod
    def write(self, rows: Collection[Row], deleted: Collection[int]) -> None:
        """Insert or update `rows`, and delete the rows with the other ids."""

    @abstractmethod
    def write_runs(self, runs: Collection[RunRow]) -> None:
        """Add to the history."""

    @abstractmethod
    def find(self, *, id: int | None = None, key: str | None = None) -> list[Row]:
        """The row with this id, or the unfailed rows at the ends of this key, oldest first."""

    @abstractmethod
    def announce(self, visible_at: Micros) -> None:
        """At commit, tell those who `watch` the store that a job becomes claimable at this time."""

    @abstractmethod
    def _select(self, condition: str, *parameters: object, args: bool = True) -> list[Row]:
        """The rows that meet `condition`, not always in its order."""

    def _columns(self, *, args: bool) -> str:
        return ", ".join(each if args or each != "args" else "'' AS args" for each in self.fields)

    def furthest_series(self, after: Micros, limit: int) -> list[Row]:
        """The pending series that have run, and whose next slots are furthest beyond `after`."""
        return self._select(
            f"series IS NOT NULL AND state = 'pending' AND runs > 0 AND slot_at > {after:d}"
            f" ORDER BY slot_at DESC LIMIT {limit:d}"
        )

    def tally(self, now: Micros) -> list[tuple[RowState, int, int, Micros]]:
        """For each state: its rows, how many of them are due, and the earliest due time."""
        sound = f"CASE WHEN due_at BETWEEN {START_OF_TIME} AND {END_OF_TIME} THEN due_at END"
        return self._execute(
            f"SELECT {STATE}, count(*), count(CASE WHEN due_at <= {now:d} THEN 1 END),"
            f" CAST(coalesce(min({sound}), {now:d}) AS bigint) FROM aiodefer_jobs GROUP BY 1"
        )


def _is_sound(text: str) -> bool:
    return (text.isascii() and "\0" not in text) or to_storable(text) == text

"""What a database must do inside a transaction: lock, read and write rows, many at a time.

The rules about jobs are elsewhere, and so is the connection: a statement neither opens, commits
nor closes anything. Any column may hold anything, so no statement that reads may raise for a value.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Literal, TypeAlias

from aiodefer._clock import Clock
from aiodefer._policy.stored import Declared
from aiodefer._policy.timescales import Micros, to_micros
from aiodefer.durable._rules.claims import Candidate, ClaimResult, NewJob
from aiodefer.durable._rules.limits import BudgetRow, Rank
from aiodefer.durable._rules.row import Row, row_from_columns, to_storable
from aiodefer.durable._rules.runs import RunRow
from aiodefer.durable._rules.turn import Turn

from .sql import MAX_INTEGER, PAUSED_TASKS, SMALL_ARGS, Answer, Send, bind, known

# How much of the arguments to read. `small` leaves `SAME_ARGS` in large ones and in leased rows.
Args: TypeAlias = Literal["all", "small", "preview", "none"]


@dataclass
class StoreContext:
    """What a store's transactions need to know of their process.

    Attributes:
        clock: Replaces the database's clock.
        declared: The triggers that are code, for the rules that are applied to rows.
        lacks: The parts that an old store is without. Only the command accepts such a store.
    """

    clock: Clock | None = None
    declared: Declared = field(default_factory=dict)
    lacks: Collection[str] = ()

    def given_time(self) -> Micros | None:
        return None if self.clock is None else to_micros(self.clock.now())


class Statements(ABC):
    """One database's SQL, for one transaction.

    Attributes:
        wake_at: When workers should look at the store, once this transaction has committed.
        wake_for: If that is for a single job, its task. One worker is then enough.
        warnings: To be logged then. Each text continues a sentence about its row.
    """

    mark: ClassVar[str]  # Stands for a parameter.
    clock_tick: ClassVar[Micros] = 0  # How far behind the true time the database's clock can be.

    # SQL that the shared statements are made of. Each is spelled as an index has it.
    clock_sql: ClassVar[str]
    args_size: ClassVar[str]
    listed_name: ClassVar[str]
    listed_state: ClassVar[str]
    is_leased: ClassVar[str]
    waits_until: ClassVar[str]
    parked_order: ClassVar[str]
    # Ends a SELECT that locks its rows, and passes over those that others have locked.
    skip_locked: ClassVar[str] = ""
    # Together these match the jobs after the position (:after_due, :after_id).
    after_position: ClassVar[Sequence[str]]
    # From `names (found)`, the indexed names of tasks: each of those with the task's whole name.
    whole_names: ClassVar[str]

    def __init__(self, send: Send, context: StoreContext) -> None:
        self.context = context
        self.wake_at: Micros | None = None
        self.wake_for: str | None = None
        self.warnings: list[tuple[Row, str]] = []
        self._send = send

    def ask(self, sql: str, /, **values: object) -> Answer[list[Any]]:
        """Send a statement, or hold it back until the next answer is needed."""
        text, parameters = bind(sql, self.mark, values)
        return self._send(text, *parameters)

    def query(self, sql: str, /, **values: object) -> list[Any]:
        return self.ask(sql, **values)()

    def wake_workers(self, at: Micros | None, task: str | None = None) -> None:
        """`task` is given if this is for a single job of that task."""
        if at is not None:
            self.wake_for = task if self.wake_at is None else None
            self.wake_at = at if self.wake_at is None else min(at, self.wake_at)

    # The time.

    @property
    def tick(self) -> Micros:
        return self.clock_tick if self.context.clock is None else 0

    @property
    def now_sql(self) -> str:
        """SQL for the time. Its `:now` is the context's `given_time`."""
        return f"(SELECT coalesce(:now, {self.clock_sql}))"

    def now(self) -> Answer[Micros]:
        """The time by the database's clock, or by the clock that was given in its place."""
        if (given := self.context.given_time()) is not None:
            return known(given)
        found = self.ask(f"SELECT {self.clock_sql}")
        return lambda: int(found()[0][0])

    # Pieces of SQL.

    @abstractmethod
    def indexed(self, text: str) -> str:
        """The expression for as much of a name, a key or a tag as an index holds."""

    def has_text(self, column: str, value: str) -> str:
        """A condition that a name, a key or a tag equals `value`, which its index can serve."""
        return f"{self.indexed(column)} = {self.indexed(value)} AND {column} = {value}"

    @abstractmethod
    def each(self, values: str, kind: Literal["text", "bigint"] = "text") -> str:
        """A SELECT of each `value` in a JSON list."""

    @abstractmethod
    def among(self, select: str) -> str:
        """What follows a column, for its index to find it among the rows of `select`."""

    def in_texts(self, values: str) -> str:
        return self.among(self.each(values))

    def in_numbers(self, values: str) -> str:
        return self.among(self.each(values, "bigint"))

    @abstractmethod
    def for_each(self, outer: str, table: str, key: str, rest: str) -> str:
        """A FROM clause: for each row of `outer`, as `part`, the rows of `table` that `rest` picks.

        Args:
            key: The table's primary key.
            rest: A SELECT from that table, from its FROM on.
        """

    def jobs_by(self, index: str) -> str:
        """The table of jobs, held to one of its indexes where the database can do that."""
        return "aiodefer_jobs"

    def column(self, table: str, name: str) -> str:
        """A column, or a null in its place if the store is too old to have it."""
        return "NULL" if f"{table}.{name}" in self.context.lacks else name

    @property
    def fields(self) -> tuple[str, ...]:
        """The columns of `aiodefer_jobs` that this store has: the first so many of a `Row`."""
        if not (lacks := self.context.lacks):
            return Row._fields
        return tuple(each for each in Row._fields if f"aiodefer_jobs.{each}" not in lacks)

    def columns(self, args: Args = "all") -> str:
        return _columns(self.fields, args, self.args_size)

    def allow_scans(self) -> None:  # noqa: B027
        """For the rest of the transaction, let the database read whole tables if that is faster."""

    # Reading.

    def select(self, condition: str, args: Args = "all", /, **values: object) -> Answer[list[Row]]:
        """The jobs that meet `condition`, not always in its order."""
        select = f"SELECT {self.columns(args)} FROM aiodefer_jobs WHERE {condition}"
        found = self.ask_many(self.columns(), select, **values)
        return lambda: list(map(row_from_columns, found()))

    def ask_many(self, columns: str, select: str, /, **values: object) -> Answer[list[Any]]:
        """Send a SELECT of these columns that may find many rows, as `ask` does."""
        return self.ask(select, **values)

    def with_ids(self, ids: Collection[int], args: Args = "all") -> Answer[list[Row]]:
        ids = [id for id in ids if abs(id) <= MAX_INTEGER]  # A caller may ask for any number.
        return self.select(f"id {self.in_numbers(':ids')}", args, ids=ids) if ids else known([])

    @abstractmethod
    def ends_of_keys(self, keys: Collection[str], args: Args = "all") -> Answer[list[Row]]:
        """The unfailed rows at the ends of these keys, eldest first."""

    def paused_tasks(self, column: Literal["name", "digest"] = "name") -> Answer[set[str]]:
        found = self.ask(f"SELECT {column} {PAUSED_TASKS}")
        return lambda: {each for (each,) in found()}

    def budgets(self, digests: Collection[str]) -> Answer[list[BudgetRow]]:
        """These budgets, whether or not they have rows yet."""
        columns = ", ".join(BudgetRow._fields)
        select = f"SELECT {columns} FROM aiodefer_budgets WHERE digest {self.in_texts(':digests')}"
        found = self.ask_many(columns, select, digests=digests)

        def rows() -> list[BudgetRow]:
            stored = {each[0]: each for each in found()}
            return [BudgetRow(*stored.get(digest, [digest])) for digest in digests]

        return rows

    def old_snapshot(self) -> Answer[list[Any]]:
        """The members of an `OldSnapshot`, if the database has one."""
        return known([])

    # Locking.

    @abstractmethod
    def lock(
        self, ids: Collection[int], keys: Collection[str], whole_keys: Collection[str], args: Args
    ) -> Answer[list[Row]]:
        """Lock these keys, then the rows with these ids and the unfailed rows with these keys.

        Only this, `end_plain` and `lock_budgets` wait for other transactions, each taking its
        locks in one order. So a transaction that begins with one of the first two, and makes at
        most one call of the last, cannot be part of a deadlock.

        Args:
            whole_keys: Of the other keys, only the rows at the ends are needed.
        """

    @abstractmethod
    def lock_due(self, turn: Turn) -> Answer[list[Candidate]]:
        """Lock the first claimable rows of the turn's unpaused tasks, and the first lapsed leases.

        Rows that are locked are passed over. The lease of a `cancelled` row may be any task's.
        """

    @abstractmethod
    def next_visible(self, turn: Turn, horizon: Micros) -> Answer[Micros | None]:
        """When `lock_due` would next find a row, unless that is after `horizon`."""

    @abstractmethod
    def lock_budgets(self, digests: Sequence[str]) -> Answer[list[BudgetRow]]:
        """Lock these budgets in this order, whether or not they have rows yet."""

    @abstractmethod
    def first_parked(
        self, counts: Mapping[str, int], *, suspects: bool = True
    ) -> Answer[list[tuple[Rank, str]]]:
        """The first so many jobs of each waitlist, each with that waitlist's digest."""

    @abstractmethod
    def lock_parked(self, counts: Mapping[str, int], turn: Turn) -> Answer[list[Row]]:
        """Lock as many of the `first_parked` as the turn has room for, passing over locked rows."""

    # Writing.

    @abstractmethod
    def new_ids(self, count: int) -> Answer[Sequence[int]]:
        """Ascending ids that no job and no run has, even if the store's counter was set back."""

    @abstractmethod
    def rows_of(self, table: str, columns: Sequence[str]) -> str:
        """A SELECT of these columns of a table, from the value `:rows` that `pack` has made."""

    @abstractmethod
    def pack(self, columns: Sequence[str], rows: Collection[Sequence[Any]]) -> object: ...

    def insert(
        self, table: str, columns: Sequence[str], rows: Collection[Sequence[Any]], then: str = ""
    ) -> None:
        """Insert rows into a table. `then` says what to do on a conflict."""
        if rows:
            select = self.rows_of(table, columns)
            self.ask(
                f"INSERT INTO {table} ({', '.join(columns)}) {select} WHERE true {then}",
                rows=self.pack(columns, rows),
            )

    def upsert(self, table: str, columns: Sequence[str], rows: Collection[Sequence[Any]]) -> None:
        """Insert or update rows of a table whose primary key is the first of `columns`."""
        self.insert(table, columns, rows, _on_conflict(tuple(columns)))

    def write(
        self, added: Collection[Row], updated: Collection[Row] = (), deleted: Collection[int] = ()
    ) -> None:
        """Store what has changed. A new row whose id is taken is an error, and replaces no row."""
        if deleted:
            self.ask(f"DELETE FROM aiodefer_jobs WHERE id {self.in_numbers(':ids')}", ids=deleted)
        self.insert("aiodefer_jobs", self.fields, added)
        self.upsert("aiodefer_jobs", self.fields, updated)

    def write_runs(self, runs: Collection[RunRow]) -> None:
        self.insert("aiodefer_runs", RunRow._fields, runs, "ON CONFLICT DO NOTHING")

    @abstractmethod
    def insert_copies(
        self, original: Row, payloads: Sequence[str], groups: Sequence[str | None]
    ) -> Answer[Sequence[int]]:
        """Store a keyless job for each payload, in the matching one of any `groups`. Gives ids."""

    @abstractmethod
    def end_plain(self, results: Sequence[ClaimResult], *, listed: bool) -> Answer[set[int]]:
        """Record results that are all `is_plain`, and give the ids of the jobs that ended.

        A job that has steps or signals is passed over.
        """

    @abstractmethod
    def lookup_by_id(self, values: str) -> str:
        """An expression that looks up a row's text in a JSON object, by the row's id."""

    def claim_plain(self, claims: Sequence[Row]) -> None:
        """Write some of one turn's claims that `plain_claim` has made."""
        if claims:
            self.ask(
                "UPDATE aiodefer_jobs SET state = 'running', token = 1, attempts = 1,"
                " visible_at = :lease_end, started_at = :now, worker = :worker,"
                f" budget = {self.lookup_by_id(':budgets')} WHERE id {self.in_numbers(':ids')}",
                lease_end=claims[0].visible_at,
                now=claims[0].started_at,
                worker=claims[0].worker,
                budgets={claim.id: claim.budget for claim in claims if claim.budget} or None,
                ids=[claim.id for claim in claims],
            )


def to_new_job(values: Sequence[Any]) -> NewJob | None:
    """The job with these members, unless its text is damaged."""
    job = NewJob._make(values)
    text = f"{job.args}{job.key}{job.tag}{job.trace}{job.limit_group}{job.parent_step}"
    return job if _is_sound(text) else None


def _is_sound(text: str) -> bool:
    return (text.isascii() and "\0" not in text) or to_storable(text) == text


@cache
def _columns(fields: tuple[str, ...], args: Args, size: str) -> str:
    read = {
        "all": "args",
        "small": f"CASE WHEN state = 'pending' AND {size} <= {SMALL_ARGS} THEN args ELSE '' END",
        "preview": "substr(args, 1, 400)",
        "none": "''",
    }[args]
    return ", ".join(
        f"{read} AS args" if each == "args" and args != "all" else each for each in fields
    )


@cache
def _on_conflict(columns: tuple[str, ...]) -> str:
    special = {
        "args": "coalesce(nullif(excluded.args, ''), aiodefer_jobs.args)",  # `SAME_ARGS`
        "is_awaited": "excluded.is_awaited OR aiodefer_jobs.is_awaited",
    }
    changes = (
        f"{each} = {special.get(each, f'excluded.{each}')}" for each in columns[1:] if each != "key"
    )
    return f"ON CONFLICT ({columns[0]}) DO UPDATE SET {', '.join(changes)}"

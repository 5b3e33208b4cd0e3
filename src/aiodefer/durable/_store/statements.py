"""What a database must do inside a transaction: lock, read and write rows, many at a time.

The rules about jobs are elsewhere, and so is the connection: a statement neither opens, commits
nor closes anything. Any column may hold anything, so no statement that reads may raise for a value.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Protocol, get_args

from aiodefer._policy.timescales import END_OF_TIME, Micros
from aiodefer.durable._rules.row import MAX_LAPSES, START_OF_TIME, Row, RowState

COLUMNS = ", ".join(Row._fields)

# The empty text is `SAME_ARGS`.
ON_CONFLICT_UPDATE = "ON CONFLICT (id) DO UPDATE SET " + ", ".join(
    "args = coalesce(nullif(excluded.args, ''), aiodefer_jobs.args)"
    if column == "args"
    else f"{column} = excluded.{column}"
    for column in Row._fields
    if column not in ("id", "key")
)

# `Row.is_suspect`, counting the lapse that a claim of this row would discover.
IS_SUSPECT = f"lapses = {MAX_LAPSES - 1} - CASE state WHEN 'running' THEN 1 ELSE 0 END"

# A damaged state reads as in `row_from_columns`.
STATE = f"CASE WHEN state IN {get_args(RowState)} THEN state ELSE 'pending' END"


class Execute(Protocol):
    """Runs one statement in a transaction that someone else has begun, and returns its rows."""

    def __call__(self, sql: str, /, *parameters: object) -> list[Any]: ...


def to_json(values: Collection[object]) -> str:
    return json.dumps(list(values), ensure_ascii=False)


def to_text(stored: bytes) -> str:
    """Decode a column so that invalid UTF-8 is left for `row_from_columns` to find."""
    return stored.decode(errors="surrogateescape")


class Statements(ABC):
    """The SQL of one dialect."""

    # How far behind the true time `now()` can be.
    clock_tick: ClassVar[Micros] = 0

    def __init__(self, execute: Execute) -> None:
        self._execute = execute

    @abstractmethod
    def now(self) -> Micros:
        """The time by the database's clock."""

    @abstractmethod
    def reserve_ids(self, count: int) -> Sequence[int]:
        """Ascending ids that no job has ever had."""

    @abstractmethod
    def lock(self, ids: Collection[int], keys: Collection[str]) -> list[Row]:
        """Lock these keys, then the rows with these ids and the unfailed rows with these keys.

        It is the only call that waits for other transactions, and it takes its locks in one
        order. So a transaction that makes it first, and once, cannot be part of a deadlock.
        """

    @abstractmethod
    def lock_visible(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Row]:
        """Lock the rows that have been claimable for longest, passing over any that are locked.

        Those are the visible rows of these tasks, and the `cancelled` rows of any task.
        """

    @abstractmethod
    def next_visible(
        self, names: Collection[str], horizon: Micros, *, suspects: bool
    ) -> Micros | None:
        """When the next row becomes claimable, unless that is after `horizon`."""

    @abstractmethod
    def write(self, rows: Collection[Row], deleted: Collection[int]) -> None:
        """Insert or update `rows`, and delete the rows with the other ids."""

    @abstractmethod
    def find(self, *, id: int | None = None, key: str | None = None) -> list[Row]:
        """The row with this id, or the unfailed rows with this key, oldest first."""

    @abstractmethod
    def soonest(self, states: Collection[RowState], limit: int) -> list[Row]:
        """The first rows in these states, by due time."""

    @abstractmethod
    def announce(self, visible_at: Micros) -> None:
        """At commit, tell those who `watch` the store that a job becomes claimable at this time."""

    @abstractmethod
    def _select(self, condition: str, *parameters: object) -> list[Row]:
        """The rows that meet `condition`, not always in its order."""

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

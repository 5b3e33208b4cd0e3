"""The dashboard's reads. None looks at more than a step's worth of rows, however many there are.

Whatever needs all the rows takes many steps, each a transaction of its own, so that other reads
pass between them.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from aiodefer._policy.timescales import END_OF_TIME, Micros
from aiodefer.durable._rules.row import START_OF_TIME, Row, row_from_columns

from .base import Store
from .history import Condition, _names, _with_prefix
from .listing import JobFilter
from .statements import MAX_INTEGER, STATE, Statements

ROWS_PER_STEP = 2000
BEFORE_ALL_IDS = -MAX_INTEGER

_PREVIEW_LENGTH = 400


class TimeSpans(NamedTuple):
    """Equal spans of time."""

    start: Micros
    width: Micros
    cells: int

    @property
    def end(self) -> Micros:
        return self.start + self.width * self.cells

    def cell_of(self, column: str) -> str:
        return f"CAST(({column} - {self.start:d}) / {self.width:d} AS bigint)"


class JobTally(NamedTuple):
    """Some jobs that are alike."""

    name: object
    state: str
    is_paused: bool
    is_due: bool
    cell: int | None  # Where in the grid they are due, if they are one-shot and that is to come.
    jobs: int
    last_id: int


def tally_jobs(store: Store, after_id: int, now: Micros, grid: TimeSpans) -> list[JobTally]:
    """The next step's jobs, by id."""
    is_coming = f"series IS NULL AND due_at > {now:d} AND due_at < {grid.end:d}"
    with store.transaction(write=False) as statements:
        found = statements.query(
            f"SELECT name, {STATE}, is_paused = true, due_at <= {now:d},"
            f" CASE WHEN {is_coming} THEN {grid.cell_of('due_at')} END, count(*), max(id)"
            " FROM (SELECT id, name, state, is_paused, series, due_at FROM aiodefer_jobs"
            f" WHERE id > {after_id:d} ORDER BY id LIMIT {ROWS_PER_STEP}) AS step"
            " GROUP BY 1, 2, 3, 4, 5"
        )
    return list(map(JobTally._make, found))


def names_with_runs(store: Store) -> list[str]:
    with store.transaction(write=False) as statements:
        return _names(statements)


def tally_runs(
    store: Store, name: str, grid: TimeSpans, before: Micros
) -> tuple[list[tuple[int, int, int]], Micros]:
    """One step back from `before`: each cell with its runs and failures, and where it stopped."""
    with store.transaction(write=False) as statements:
        statements.avoid_sorting()
        where = _with_prefix(statements, Condition("is_listed"), "name", name)
        runs = f"FROM aiodefer_runs WHERE {where.sql} AND ended_at < {before:d} AND ended_at >="
        edge = statements.query(
            f"SELECT CAST(ended_at AS bigint) {runs} {grid.start:d}"
            f" ORDER BY aiodefer_runs.ended_at DESC LIMIT 1 OFFSET {ROWS_PER_STEP}",
            *where.parameters,
        )
        reached = edge[0][0] if edge else grid.start
        cells = statements.query(
            f"SELECT {grid.cell_of('ended_at')}, count(*),"
            f" count(CASE WHEN outcome IN ('failed', 'lapsed') THEN 1 END) {runs} {reached:d}"
            " GROUP BY 1",
            *where.parameters,
        )
    return cells, reached


def preview_rows(statements: Statements, ids: Sequence[int]) -> list[Row]:
    """The rows with these ids, in that order, with only the beginning of their arguments."""
    rows = {row.id: row for row in _previews(statements, f"id IN ({_listed(ids)})")}
    return [rows[id] for id in ids if id in rows]


def series_rows(statements: Statements, limit: int) -> list[Row]:
    """The series whose slots are soonest."""
    return _previews(
        statements,
        "series IS NOT NULL AND state NOT IN ('finished', 'cancelled')"
        f" ORDER BY slot_at LIMIT {limit:d}",
    )


def last_outcomes(statements: Statements, key: str, limit: int) -> list[tuple[str, Micros]]:
    """How a key's latest runs ended, and when."""
    where = _with_prefix(statements, Condition("is_listed"), "key", key).also("key = ?", key)
    return statements.query(
        f"SELECT outcome, ended_at FROM aiodefer_runs WHERE {where.sql}"
        f" AND ended_at BETWEEN {START_OF_TIME} AND {END_OF_TIME}"
        f" ORDER BY ended_at DESC LIMIT {limit:d}",
        *where.parameters,
    )


def ids_of_key(
    statements: Statements, key: str, wanted: JobFilter, after_id: int, limit: int
) -> list[int]:
    """A key's unfailed jobs, in the order of their turns."""
    where = _with_prefix(statements, _matching(wanted), "key", key).also("key = ?", key)
    found = statements.query(
        f"SELECT id FROM aiodefer_jobs WHERE {where.sql} AND state <> 'failed'"
        f" AND id > {after_id:d} ORDER BY id LIMIT {limit:d}",
        *where.parameters,
    )
    return [id for (id,) in found]


def sift_ids(store: Store, ids: Sequence[int], key: str | None, *, is_paused: bool) -> list[int]:
    """Those of `ids` that have this key, or are paused. No index finds them among the rest."""
    where = Condition(f"id IN ({_listed(ids)})")
    if key is not None:
        where = where.also("key || '' = ?", key)
    if is_paused:
        where = where.also("is_paused = true")
    with store.transaction(write=False) as statements:
        sql = f"SELECT id FROM aiodefer_jobs WHERE {where.sql}"
        found = {id for (id,) in statements.query(sql, *where.parameters)}
    return [id for id in ids if id in found]


def _matching(wanted: JobFilter) -> Condition:
    where = Condition(f"{STATE} IN ({', '.join(map(repr, wanted.states))})")
    for column, text in (("name", wanted.name), ("tag", wanted.tag)):
        if text is not None:
            where = where.also(f"{column} || '' = ?", text)  # No index may take these.
    return where


def _previews(statements: Statements, condition: str) -> list[Row]:
    preview = f"substr(args, 1, {_PREVIEW_LENGTH})"
    columns = ", ".join(preview if each == "args" else each for each in statements.fields)
    found = statements.query(f"SELECT {columns} FROM aiodefer_jobs WHERE {condition}")
    return list(map(row_from_columns, found))


def _listed(ids: Collection[int]) -> str:
    return ", ".join(f"{id:d}" for id in ids) or "NULL"

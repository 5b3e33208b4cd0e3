"""SQLite's SQL.

A write transaction locks the whole file, so rows and keys need no locks of their own. Batches go
in and out as one JSON text: `sqlite3` gives up the GIL for each row, and beside a busy thread it
would wait 5 ms for each, with the file locked.
"""

import json
import sqlite3
from collections.abc import Collection, Sequence
from typing import Any

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.claims import ClaimResult
from aiodefer.durable._rules.row import Row, RowState, row_from_columns
from aiodefer.durable._rules.runs import RunRow

from .statements import (
    IS_LEASED,
    IS_NEW,
    IS_SUSPECT,
    NEW_COLUMNS,
    PLAIN_RUN,
    RUN_COLUMNS,
    STATE,
    Statements,
    on_conflict_update,
    to_json,
)

_EACH = "(SELECT value FROM json_each(?))"
# These take the tasks' names, a time, whether suspects count, and a limit.
_WAITING = f"""SELECT job.visible_at AS since, job.id AS wanted
    FROM json_each(?1) AS task CROSS JOIN aiodefer_jobs AS job WHERE job.id IN (
        SELECT id FROM aiodefer_jobs INDEXED BY aiodefer_jobs_waiting
        WHERE name = task.value AND priority = 0 AND state NOT IN ('running', 'cancelled')
        AND visible_at <= ?2 AND (?3 OR NOT {IS_SUSPECT}) ORDER BY visible_at, id LIMIT ?4
    ) ORDER BY 1, 2 LIMIT ?4"""
_LAPSED = f"""SELECT visible_at AS since, id AS wanted
    FROM aiodefer_jobs INDEXED BY aiodefer_jobs_leased
    WHERE {IS_LEASED} AND visible_at <= ?2 AND (?3 OR NOT {IS_SUSPECT})
    AND (name IN (SELECT value FROM json_each(?1)) OR state = 'cancelled') ORDER BY 1, 2 LIMIT ?4"""
_HAS_RIGHT_TYPES = """typeof(due_at) = 'integer' AND typeof(args) = 'text' AND typeof(key) <> 'blob'
    AND typeof(max_lateness) <> 'real' AND typeof(first_call_at) <> 'real'"""
_WAITING_ROWS = f"""SELECT {IS_NEW} AND {_HAS_RIGHT_TYPES} AS is_new, {NEW_COLUMNS}
    FROM ({_WAITING}) CROSS JOIN aiodefer_jobs ON id = wanted"""
_INSERT_RUNS = f"INSERT OR IGNORE INTO aiodefer_runs ({RUN_COLUMNS})"
_HELD = f"""FROM (
        SELECT json_extract(value, '$[0]') AS wanted, json_extract(value, '$[1]') AS held,
            json_extract(value, '$[2]') AS ended_at, ?2 AS is_listed FROM json_each(?1)
    ) CROSS JOIN aiodefer_jobs ON id = wanted WHERE token = held AND {IS_LEASED}"""


def _unpack(count: int) -> str:
    columns = ", ".join(f"json_extract(value, '$[{n}]')" for n in range(count))
    return f"SELECT {columns} FROM json_each(?)"


class SqliteStatements(Statements):
    clock_tick = 1000

    def query(self, sql: str, *parameters: object) -> list[Any]:
        return self._execute(sql, *parameters)

    def indexed(self, text: str) -> str:
        return text

    def avoid_sorting(self) -> None:
        """SQLite's planner does that already."""

    def now(self) -> Micros:
        [(day,)] = self._execute("SELECT julianday('now') - julianday('1970-01-01')")
        return int(round(day * 86_400_000) * 1000)

    def reserve_ids(self, count: int) -> Sequence[int]:
        [(last_id,)] = self._execute("SELECT last_id FROM aiodefer_job_ids")
        self._execute("UPDATE aiodefer_job_ids SET last_id = ?", last_id + count)
        return range(last_id + 1, last_id + count + 1)

    def lock(self, ids: Collection[int], keys: Collection[str], *, args: bool = True) -> list[Row]:
        rows = self._select(f"id IN {_EACH}", to_json(ids), args=args) if ids else []
        if keys:
            rows += self._select(f"key IN {_EACH} AND state <> 'failed'", to_json(keys), args=args)
        return rows

    def end_plain(self, results: Sequence[ClaimResult], now: Micros, *, listed: bool) -> set[int]:
        ends = to_json(
            [
                (r.claim.id, r.claim.token, now if r.ended_at is None else r.ended_at)
                for r in results
            ]
        )
        self._execute(
            f"{_INSERT_RUNS} SELECT {PLAIN_RUN} {_HELD}"
            " AND (is_listed OR (is_awaited AND state = 'running'))",
            *(ends, listed),
        )
        [(ids,)] = self._execute(f"SELECT json_group_array(id) {_HELD}", ends, listed)
        self._execute(f"DELETE FROM aiodefer_jobs WHERE id IN {_EACH}", ids)
        return set(json.loads(ids))

    def _lock_waiting(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Any]:
        columns = f"is_new, {NEW_COLUMNS}"
        return self._fetch(columns, _WAITING_ROWS, to_json(names), now, suspects, limit)

    def lock_lapsed(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Row]:
        return self._select(
            f"id IN (SELECT wanted FROM ({_LAPSED}))", to_json(names), now, suspects, limit
        )

    def claim_plain(self, ids: Collection[int], now: Micros, lease: Micros, worker: str) -> None:
        self._execute(
            "UPDATE aiodefer_jobs SET state = 'running', token = 1, attempts = 1,"
            f" visible_at = ?, started_at = ?, worker = ? WHERE id IN {_EACH}",
            *(now + lease, now, worker, to_json(ids)),
        )

    def next_visible(
        self, names: Collection[str], horizon: Micros, *, suspects: bool
    ) -> Micros | None:
        found = self._execute(
            f"SELECT CAST(min(since) AS integer)"
            f" FROM (SELECT since FROM ({_WAITING}) UNION ALL SELECT since FROM ({_LAPSED}))",
            *(to_json(names), horizon, suspects, 1),
        )
        return found[0][0] if found else None

    def write(self, rows: Collection[Row], deleted: Collection[int]) -> None:
        if deleted:
            self._execute(f"DELETE FROM aiodefer_jobs WHERE id IN {_EACH}", to_json(deleted))
        if rows:
            self._execute(
                f"INSERT INTO aiodefer_jobs ({self._columns(args=True)})"
                f" {_unpack(len(self.fields))} WHERE true {on_conflict_update(self.fields)}",
                to_json(rows),
            )

    def write_runs(self, runs: Collection[RunRow]) -> None:
        self._execute(f"{_INSERT_RUNS} {_unpack(len(RunRow._fields))}", to_json(runs))

    def find(self, *, id: int | None = None, key: str | None = None) -> list[Row]:
        rows = self.lock([] if id is None else [id], [] if key is None else [key])
        return sorted(rows, key=lambda row: row.id)

    def soonest(self, states: Collection[RowState], limit: int) -> list[Row]:
        rows = self._select(
            f"{STATE} IN {_EACH} ORDER BY due_at, id LIMIT ?", to_json(states), limit
        )
        return sorted(rows, key=lambda row: (row.due_at, row.id))

    def announce(self, visible_at: Micros) -> None:
        """SQLite has no way to tell another process."""

    def _select(self, condition: str, *parameters: object, args: bool = True) -> list[Row]:
        select = f"SELECT {self._columns(args=args)} FROM aiodefer_jobs WHERE {condition}"
        rows = self._fetch(self._columns(args=True), select, *parameters)
        return list(map(row_from_columns, rows))

    def _fetch(self, columns: str, select: str, *parameters: object) -> list[Any]:
        try:
            [(text,)] = self._execute(
                f"SELECT json_group_array(json_array({columns})) FROM ({select})", *parameters
            )
            return list(json.loads(text))
        except (sqlite3.OperationalError, json.JSONDecodeError) as error:
            # JSON cannot hold a BLOB or an infinity. Other errors may have ended the transaction.
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) != sqlite3.SQLITE_ERROR:
                raise
            return self._execute(select, *parameters)

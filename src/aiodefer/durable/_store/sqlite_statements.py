"""SQLite's SQL.

A write transaction locks the whole file, so rows and keys need no locks of their own. Batches go
in and out as one JSON text: `sqlite3` gives up the GIL for each row, and beside a busy thread it
would wait 5 ms for each, with the file locked.

No parameter is numbered, since `sqlite3` of Python 3.12.0 to 3.12.3 warns of those.
"""

import json
import sqlite3
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.claims import ClaimResult
from aiodefer.durable._rules.limits import BudgetRow
from aiodefer.durable._rules.row import Row, row_from_columns
from aiodefer.durable._rules.rowset import FIRST_OF_KEY, LAST_OF_KEY
from aiodefer.durable._rules.runs import RunRow

from .statements import (
    IS_LEASED,
    IS_NEW,
    IS_SUSPECT,
    NEW_COLUMNS,
    PLAIN_RUN,
    RUN_COLUMNS,
    Statements,
    on_conflict_replace,
    on_conflict_update,
    to_json,
)

_EACH = "(SELECT value FROM json_each(?))"
_ENDS_OF_KEYS = """SELECT job.id FROM json_each(?) AS wanted CROSS JOIN aiodefer_jobs AS job
    WHERE job.id IN (
        SELECT id FROM aiodefer_jobs INDEXED BY aiodefer_jobs_key
        WHERE key = wanted.value AND state <> 'failed' ORDER BY id {}
    )"""
_FIRST_OF_KEYS = _ENDS_OF_KEYS.format(f"LIMIT {FIRST_OF_KEY}")
_LAST_OF_KEYS = _ENDS_OF_KEYS.format(f"DESC LIMIT {LAST_OF_KEY}")
# It takes `_waiting_parameters`.
_WAITING = f"""SELECT job.visible_at AS since, job.id AS wanted
    FROM json_each(?) AS task CROSS JOIN json_each(?) AS level CROSS JOIN aiodefer_jobs AS job
    WHERE job.id IN (
        SELECT id FROM aiodefer_jobs INDEXED BY aiodefer_jobs_waiting
        WHERE name = task.value AND priority = level.value AND state NOT IN ('running', 'cancelled')
        AND visible_at <= ? AND (? OR NOT {IS_SUSPECT}) ORDER BY visible_at, id LIMIT ?
    ) ORDER BY 1, 2 LIMIT ?"""
_FIRST_PARKED = f"""SELECT CAST(job.priority AS integer) AS priority,
        CAST(job.due_at AS integer) AS due_at, job.id AS id, job.budget AS budget
    FROM json_each(?) AS waitlist CROSS JOIN aiodefer_jobs AS job WHERE job.id IN (
        SELECT id FROM aiodefer_jobs INDEXED BY aiodefer_jobs_budget
        WHERE budget = waitlist.value AND state = 'pending' AND visible_at IS NULL
        AND (? OR NOT {IS_SUSPECT})
        ORDER BY priority DESC, due_at, id LIMIT ?
    ) ORDER BY 1 DESC, 2, 3 LIMIT ?"""
# It takes a time, whether suspects count, the tasks' names, and a limit.
_LAPSED = f"""SELECT visible_at AS since, id AS wanted
    FROM aiodefer_jobs INDEXED BY aiodefer_jobs_leased
    WHERE {IS_LEASED} AND visible_at <= ? AND (? OR NOT {IS_SUSPECT})
    AND (name IN (SELECT value FROM json_each(?)) OR state = 'cancelled') ORDER BY 1, 2 LIMIT ?"""
_HAS_RIGHT_TYPES = """typeof(due_at) = 'integer' AND typeof(args) = 'text' AND typeof(key) <> 'blob'
    AND typeof(max_lateness) <> 'real' AND typeof(first_call_at) <> 'real'
    AND 'blob' NOT IN (typeof(tag), typeof(trace), typeof(limit_group))"""
_WAITING_ROWS = f"""SELECT {IS_NEW} AND {_HAS_RIGHT_TYPES} AS is_new, {NEW_COLUMNS}
    FROM ({_WAITING}) CROSS JOIN aiodefer_jobs ON id = wanted"""
_INSERT_RUNS = f"INSERT OR IGNORE INTO aiodefer_runs ({RUN_COLUMNS})"
_HELD = f"""FROM (
        SELECT json_extract(value, '$[0]') AS wanted, json_extract(value, '$[1]') AS held,
            json_extract(value, '$[2]') AS ended_at, ? AS is_listed FROM json_each(?)
    ) CROSS JOIN aiodefer_jobs ON id = wanted WHERE token = held AND {IS_LEASED}"""


def _waiting_parameters(
    names: Collection[str], priorities: Sequence[int], by: Micros, limit: int, *, suspects: bool
) -> tuple[object, ...]:
    return to_json(names), to_json(priorities), by, suspects, limit, limit


def _unpack(count: int) -> str:
    columns = ", ".join(f"json_extract(value, '$[{n}]')" for n in range(count))
    return f"SELECT {columns} FROM json_each(?)"


class SqliteStatements(Statements):
    clock_tick = 1000
    now_sql = "round((julianday('now') - julianday('1970-01-01')) * 86400000) * 1000"
    in_texts = in_numbers = f"IN {_EACH}"
    parked_order = "state, priority DESC, due_at, id"

    def query(self, sql: str, *parameters: object) -> list[Any]:
        return self._execute(sql, *parameters)

    def indexed(self, text: str) -> str:
        return text

    def avoid_sorting(self) -> None:
        """SQLite's planner does that already."""

    def in_unlocked(self, select: str) -> str:
        return f" IN ({select})"

    def reserve_ids(self, count: int) -> Sequence[int]:
        [(last_id,)] = self._execute("SELECT last_id FROM aiodefer_job_ids")
        self._execute("UPDATE aiodefer_job_ids SET last_id = ?", last_id + count)
        return range(last_id + 1, last_id + count + 1)

    def lock(
        self,
        ids: Collection[int],
        keys: Collection[str],
        *,
        whole_keys: Collection[str] | None = None,
        args: bool = True,
    ) -> list[Row]:
        rows = self._select(f"id IN {_EACH}", to_json(ids), args=args) if ids else []
        if whole := keys if whole_keys is None else whole_keys:
            rows += self._select(f"key IN {_EACH} AND state <> 'failed'", to_json(whole), args=args)
        if len(keys) > len(whole):
            others = to_json([key for key in keys if key not in whole])
            ends = f"id IN ({_FIRST_OF_KEYS} UNION ALL {_LAST_OF_KEYS})"
            rows += self._select(ends, others, others, args=args)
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
            listed,
            ends,
        )
        [(ids,)] = self._execute(f"SELECT json_group_array(id) {_HELD}", listed, ends)
        self._execute(f"DELETE FROM aiodefer_jobs WHERE id IN {_EACH}", ids)
        return set(json.loads(ids))

    def _lock_waiting(
        self, names: Collection[str], priority: int, now: Micros, limit: int, *, suspects: bool
    ) -> list[Any]:
        parameters = _waiting_parameters(names, [priority], now, limit, suspects=suspects)
        return self._fetch(f"is_new, {NEW_COLUMNS}", _WAITING_ROWS, *parameters)

    def lock_lapsed(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Row]:
        return self._select(
            f"id IN (SELECT wanted FROM ({_LAPSED}))", now, suspects, to_json(names), limit
        )

    def claim_plain(
        self,
        ids: Collection[int],
        now: Micros,
        lease: Micros,
        worker: str,
        budgets: Mapping[int, str | None],
    ) -> None:
        self._execute(
            "UPDATE aiodefer_jobs SET state = 'running', token = 1, attempts = 1, visible_at = ?,"
            " started_at = ?, worker = ?, budget = json_extract(?, '$.\"' || id || '\"')"
            f" WHERE id IN {_EACH}",
            *(now + lease, now, worker, json.dumps(budgets) if budgets else None, to_json(ids)),
        )

    def next_visible(
        self, names: Collection[str], priorities: Sequence[int], horizon: Micros, *, suspects: bool
    ) -> Micros | None:
        found = self._execute(
            f"SELECT CAST(min(since) AS integer)"
            f" FROM (SELECT since FROM ({_WAITING}) UNION ALL SELECT since FROM ({_LAPSED}))",
            *_waiting_parameters(names, priorities, horizon, 1, suspects=suspects),
            horizon,
            suspects,
            to_json(names),
            1,
        )
        return found[0][0] if found else None

    def lock_budgets(self, digests: Sequence[str]) -> list[BudgetRow]:
        columns = ", ".join(BudgetRow._fields)
        select = f"SELECT {columns} FROM aiodefer_budgets WHERE digest IN {_EACH}"
        found = {each[0]: each for each in self._fetch(columns, select, to_json(digests))}
        return [BudgetRow(*found.get(digest, [digest])) for digest in digests]

    def peek_waiting(
        self, name: str, priority: int, now: Micros, limit: int
    ) -> list[tuple[int, str | None]]:
        select = f"""SELECT id, limit_group FROM ({_WAITING}) CROSS JOIN aiodefer_jobs
            ON id = wanted WHERE typeof(limit_group) <> 'blob'"""
        parameters = _waiting_parameters([name], [priority], now, limit, suspects=True)
        return self._fetch("id, limit_group", select, *parameters)

    def park(self, waitlists: Mapping[int, str], now: Micros) -> None:
        ids: dict[str, list[int]] = {}
        for id, waitlist in waitlists.items():
            ids.setdefault(waitlist, []).append(id)
        for waitlist, its_ids in ids.items():
            self._execute(
                f"UPDATE aiodefer_jobs SET visible_at = NULL, budget = ? WHERE id IN {_EACH}"
                " AND +state = 'pending' AND +visible_at <= ?",
                *(waitlist, to_json(its_ids), now),
            )

    def first_parked(
        self, waitlists: Collection[str], each: int, limit: int, *, suspects: bool
    ) -> list[Any]:
        parameters = to_json(waitlists), suspects, each, limit
        return self._fetch("priority, due_at, id, budget", _FIRST_PARKED, *parameters)

    def upsert(self, table: str, columns: Sequence[str], rows: Collection[Sequence[Any]]) -> None:
        self._execute(
            f"INSERT INTO {table} ({', '.join(columns)}) {_unpack(len(columns))}"
            f" WHERE true {on_conflict_replace(columns)}",
            to_json(rows),
        )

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
        rows = self.lock([] if id is None else [id], [] if key is None else [key], whole_keys=())
        return sorted(rows, key=lambda row: row.id)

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

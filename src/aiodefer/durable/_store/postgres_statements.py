"""PostgreSQL's SQL."""

import json
import zlib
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
    LEASED_UNTIL,
    NEW_COLUMNS,
    PLAIN_RUN,
    RUN_COLUMNS,
    WAITS_UNTIL,
    Statements,
    on_conflict_replace,
    on_conflict_update,
    to_json,
)

# A key may have no row to lock, so it has an advisory lock: (LOCK_SPACE, its stripe). Stripes
# keep any number of batches within the server's lock table. Every version of aiodefer that
# shares a store must agree on these, so they are as frozen as the schema.
LOCK_SPACE = 0x61696F64
_STRIPES = 4096
MIGRATION_LOCK = -1
CHANNEL = "aiodefer"

# Lists travel as JSON, which the standard library writes far faster than psycopg writes arrays.
_TEXTS = "ARRAY(SELECT json_array_elements_text(%s::json))"
_NUMBERS = "ARRAY(SELECT json_array_elements_text(%s::json)::bigint)"
_IDS_OF_KEYS = """ARRAY(
    SELECT found.id FROM json_array_elements_text(%s::json) AS wanted, LATERAL (
        SELECT id FROM aiodefer_jobs
        WHERE left(key, 500) = left(wanted, 500) AND key = wanted AND state <> 'failed'
        OFFSET 0
    ) AS found)"""
_ENDS = FIRST_OF_KEY + LAST_OF_KEY
_INDEXED_BYTES = 500


def ends_of_keys(table: str, keys: str) -> str:
    """SQL for an array of the ids at the ends of each key. `keys` gives them, as `wanted`.

    A bound on one side only leaves the planner no index but the one that has a key's rows in order.
    That index cannot tell long keys apart, so they are read whole.
    """
    unfailed = f"SELECT id FROM {table} WHERE key IS NOT NULL AND state <> 'failed' AND"
    of_key = f"{unfailed} left(key, 500) = left(wanted, 500) AND key = wanted"
    return f"""ARRAY(SELECT unnest(CASE
            WHEN cardinality(few) <= {_ENDS} THEN few
            WHEN octet_length(wanted) >= {_INDEXED_BYTES} THEN ARRAY({of_key})
            ELSE ARRAY({unfailed} left(key, 500) >= wanted
                    ORDER BY left(key, 500), id LIMIT {FIRST_OF_KEY})
                || ARRAY({unfailed} left(key, 500) <= wanted
                    ORDER BY left(key, 500) DESC, id DESC LIMIT {LAST_OF_KEY})
        END) FROM {keys},
        LATERAL (SELECT ARRAY({of_key} LIMIT {_ENDS + 1}) AS few OFFSET 0) AS probe)"""


_ENDS_OF_KEYS = ends_of_keys("aiodefer_jobs", "json_array_elements_text(%s::json) AS wanted")

_BY_THEN = f"""{WAITS_UNTIL} <= %s::bigint AND (%s OR NOT {IS_SUSPECT})
    ORDER BY {WAITS_UNTIL}, id"""
_DUE = f"priority = %s::smallint AND {_BY_THEN}"
_OF_TASK = 'FROM aiodefer_jobs WHERE left(name, 500) COLLATE "C" = left({0}, 500) AND name = {0}'
_WAITING = f"{_OF_TASK.format('task')} AND {_DUE}"
_LAPSED = f"""{LEASED_UNTIL} <= %s::bigint AND (%s OR NOT {IS_SUSPECT})
    AND (name = ANY({_TEXTS}) OR state = 'cancelled') ORDER BY {LEASED_UNTIL}"""
_TASKS = "json_array_elements_text(%s::json) AS task"
_LOCK_OF_ONE_TASK = f"""SELECT {IS_NEW}, {NEW_COLUMNS} {_OF_TASK.format("%s::text")} AND {_DUE}
    LIMIT %s::bigint FOR UPDATE SKIP LOCKED"""
# First how many of the oldest rows each task has, so that no more are locked than are claimed.
_LOCK_OF_TASKS = f"""SELECT due.* FROM (
        SELECT task, count(*) AS share FROM (
            SELECT task FROM {_TASKS},
                LATERAL (SELECT visible_at, id {_WAITING} LIMIT %s::bigint) AS due
            ORDER BY visible_at, id LIMIT %s::bigint
        ) AS oldest GROUP BY task
    ) AS shares,
    LATERAL (SELECT {IS_NEW}, {NEW_COLUMNS} {_WAITING} LIMIT share FOR UPDATE SKIP LOCKED) AS due"""
_NEXT_VISIBLE = f"""SELECT least(
    (SELECT min(visible_at) FROM {_TASKS}, unnest(%s::smallint[]) AS level, LATERAL (
        SELECT visible_at {_OF_TASK.format("task")} AND priority = level AND {_BY_THEN} LIMIT 1
    ) AS due),
    (SELECT visible_at FROM aiodefer_jobs WHERE {_LAPSED} LIMIT 1))"""
_PARKED_ORDER = 'state COLLATE "C", priority DESC, due_at, id'
_FIRST_PARKED = f"""SELECT parked.* FROM json_array_elements_text(%s::json) AS waitlist, LATERAL (
        SELECT priority, due_at, id, budget FROM aiodefer_jobs
        WHERE budget = waitlist AND state || '' = 'pending' AND visible_at IS NULL
        AND (%s OR NOT {IS_SUSPECT}) ORDER BY {_PARKED_ORDER} LIMIT %s::bigint
    ) AS parked ORDER BY 1 DESC, 2, 3 LIMIT %s::bigint"""
# With no join, the primary key gives the rows in order of id, which is the order of all locks.
_END_PLAIN = f"""WITH ended AS (
        DELETE FROM aiodefer_jobs WHERE id = ANY(%s::bigint[]) AND {IS_LEASED} AND token = {{token}}
        RETURNING id, token, name, attempts, slot_at, due_at, started_at, worker, state, is_awaited,
            {{ended_at}} AS ended_at, %s AS is_listed
    ), recorded AS (
        INSERT INTO aiodefer_runs ({RUN_COLUMNS}) SELECT {PLAIN_RUN} FROM ended
        WHERE is_listed OR (is_awaited AND state = 'running')
    ) SELECT coalesce(json_agg(id), '[]') FROM ended"""


def _to_array(numbers: Collection[int]) -> str:
    return f"{{{to_json(numbers)[1:-1]}}}"


def _by_id(ids: str, numbers: list[int]) -> tuple[str, tuple[object, ...]]:
    """SQL and parameters for a row's own one of `numbers`, which follow the array `ids`."""
    if len(set(numbers)) == 1:
        return "%s::bigint", (numbers[0],)
    return "(%s::bigint[])[array_position(%s::bigint[], id)]", (_to_array(numbers), ids)


class PostgresStatements(Statements):
    now_sql = "(extract(epoch FROM clock_timestamp()) * 1e6)::bigint"
    in_texts = f"= ANY({_TEXTS})".replace("%s", "?")
    in_numbers = f"= ANY({_NUMBERS})".replace("%s", "?")
    parked_order = _PARKED_ORDER

    def query(self, sql: str, *parameters: object) -> list[Any]:
        return self._execute(sql.replace("?", "%s"), *parameters)

    def indexed(self, text: str) -> str:
        return f"left({text}, 500)"

    def avoid_sorting(self) -> None:
        # The planner has no statistics on those prefixes, and would sort a whole task for a page.
        self._execute("SET LOCAL enable_sort = off")

    def in_unlocked(self, select: str) -> str:
        return f" = ANY(ARRAY({select} FOR UPDATE SKIP LOCKED))"

    def reserve_ids(self, count: int) -> Sequence[int]:
        ids = self._execute(
            "SELECT nextval('aiodefer_job_ids') FROM generate_series(1, %s::integer)", count
        )
        return sorted(id for (id,) in ids)

    def lock(
        self,
        ids: Collection[int],
        keys: Collection[str],
        *,
        whole_keys: Collection[str] | None = None,
        args: bool = True,
    ) -> list[Row]:
        if keys:
            # A statement of its own, so that the next one sees what the last holder committed.
            self._execute(
                "SELECT pg_advisory_xact_lock(%s::integer, stripe::integer)"
                " FROM json_array_elements_text(%s::json) AS stripe",
                LOCK_SPACE,
                to_json(sorted({zlib.crc32(key.encode()) % _STRIPES for key in keys})),
            )
        elif not ids:
            return []
        whole = keys if whole_keys is None else whole_keys
        wanted: dict[str, Collection[object]] = {
            _NUMBERS: ids,
            _IDS_OF_KEYS: whole,
            _ENDS_OF_KEYS: [key for key in keys if key not in whole],
        }
        arrays = {sql: to_json(values) for sql, values in wanted.items() if values}
        return self._select(
            f"id = ANY({' || '.join(arrays)}) ORDER BY id FOR UPDATE", *arrays.values(), args=args
        )

    def end_plain(self, results: Sequence[ClaimResult], now: Micros, *, listed: bool) -> set[int]:
        ids = _to_array([result.claim.id for result in results])
        token, tokens = _by_id(ids, [result.claim.token for result in results])
        ended_at, ends = _by_id(ids, [now if r.ended_at is None else r.ended_at for r in results])
        sql = _END_PLAIN.format(token=token, ended_at=ended_at)
        [(held,)] = self._execute(sql, ids, *tokens, *ends, listed)
        return set(held)

    def _lock_waiting(
        self, names: Collection[str], priority: int, now: Micros, limit: int, *, suspects: bool
    ) -> list[Any]:
        due = priority, now, suspects
        if len(names) == 1:
            return self._execute(_LOCK_OF_ONE_TASK, *names, *names, *due, limit)
        return self._execute(_LOCK_OF_TASKS, to_json(names), *due, limit, limit, *due)

    def lock_lapsed(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Row]:
        return self._select(
            f"{_LAPSED} LIMIT %s::bigint FOR UPDATE SKIP LOCKED",
            *(now, suspects, to_json(names), limit),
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
            "UPDATE aiodefer_jobs SET state = 'running', token = 1, attempts = 1, visible_at = %s,"
            " started_at = %s, worker = %s, budget = %s::jsonb ->> id::text"
            " WHERE id = ANY(%s::bigint[])",
            *(now + lease, now, worker, json.dumps(budgets) if budgets else None, _to_array(ids)),
        )

    def next_visible(
        self, names: Collection[str], priorities: Sequence[int], horizon: Micros, *, suspects: bool
    ) -> Micros | None:
        tasks, due = to_json(names), (horizon, suspects)
        found = self._execute(_NEXT_VISIBLE, tasks, _to_array(priorities), *due, *due, tasks)
        return found[0][0] if found else None

    def lock_budgets(self, digests: Sequence[str]) -> list[BudgetRow]:
        found = self._execute(
            "INSERT INTO aiodefer_budgets (digest, starts, per, idle_at)"
            " SELECT json_array_elements_text(%s::json), '[]', 0, 0 ON CONFLICT (digest)"
            f" DO UPDATE SET per = aiodefer_budgets.per RETURNING {', '.join(BudgetRow._fields)}",
            to_json(digests),
        )
        return list(map(BudgetRow._make, found))

    def peek_waiting(
        self, name: str, priority: int, now: Micros, limit: int
    ) -> list[tuple[int, str | None]]:
        return self._execute(
            f"SELECT id, limit_group {_OF_TASK.format('%s::text')} AND {_DUE} LIMIT %s::bigint",
            *(name, name, priority, now, True, limit),
        )

    def park(self, waitlists: Mapping[int, str], now: Micros) -> None:
        still_due = """SELECT id FROM aiodefer_jobs
            WHERE id = ANY(%s::bigint[]) AND state || '' = 'pending' AND visible_at + 0 <= %s"""
        self._execute(
            "UPDATE aiodefer_jobs SET visible_at = NULL, budget = %s::jsonb ->> id::text"
            f" WHERE id {self.in_unlocked(still_due)}",
            *(json.dumps(waitlists), _to_array(waitlists), now),
        )

    def first_parked(
        self, waitlists: Collection[str], each: int, limit: int, *, suspects: bool
    ) -> list[Any]:
        return self._execute(_FIRST_PARKED, to_json(waitlists), suspects, each, limit)

    def upsert(self, table: str, columns: Sequence[str], rows: Collection[Sequence[Any]]) -> None:
        listed = ", ".join(columns)
        self._execute(
            f"INSERT INTO {table} ({listed}) SELECT {listed}"
            f" FROM json_populate_recordset(NULL::{table}, %s::json)"
            f" {on_conflict_replace(columns)}",
            to_json([dict(zip(columns, row, strict=True)) for row in rows]),
        )

    def write(self, rows: Collection[Row], deleted: Collection[int]) -> None:
        if deleted:
            self._execute(f"DELETE FROM aiodefer_jobs WHERE id = ANY({_NUMBERS})", to_json(deleted))
        if rows:
            columns = self._columns(args=True)
            self._execute(
                f"INSERT INTO aiodefer_jobs ({columns}) SELECT {columns}"
                " FROM json_populate_recordset(NULL::aiodefer_jobs, %s::json)"
                f" {on_conflict_update(self.fields)}",
                to_json([row._asdict() for row in rows]),
            )

    def write_runs(self, runs: Collection[RunRow]) -> None:
        self._execute(
            f"INSERT INTO aiodefer_runs ({RUN_COLUMNS}) SELECT {RUN_COLUMNS}"
            " FROM json_populate_recordset(NULL::aiodefer_runs, %s::json) ON CONFLICT DO NOTHING",
            to_json([run._asdict() for run in runs]),
        )

    def find(self, *, id: int | None = None, key: str | None = None) -> list[Row]:
        ids, keys = [] if id is None else [id], [] if key is None else [key]
        found = f"id = ANY({_NUMBERS} || {_ENDS_OF_KEYS}) ORDER BY id"
        return self._select(found, to_json(ids), to_json(keys))

    def announce(self, visible_at: Micros) -> None:
        self._execute("SELECT pg_notify(%s, %s)", CHANNEL, str(visible_at))

    def _select(self, condition: str, *parameters: object, args: bool = True) -> list[Row]:
        select = f"SELECT {self._columns(args=args)} FROM aiodefer_jobs WHERE {condition}"
        return list(map(row_from_columns, self._execute(select, *parameters)))

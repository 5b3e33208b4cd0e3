"""SQLite's SQL.

A write transaction locks the whole file, so rows and keys need no locks of their own. Batches go
in and out as one JSON text: `sqlite3` gives up the GIL for each row, and beside a busy thread it
would wait 5 ms for each, with the file locked.
"""

import json
import sqlite3
from collections.abc import Collection, Sequence

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.row import Row, RowState, row_from_columns

from .statements import COLUMNS, IS_SUSPECT, ON_CONFLICT_UPDATE, STATE, Statements, to_json

_EACH = "(SELECT value FROM json_each(?))"
_CLAIMABLE = f"""visible_at <= ? AND (name IN {_EACH} OR state = 'cancelled')
    AND (? OR NOT {IS_SUSPECT}) ORDER BY visible_at, id"""
_UPSERT = f"""INSERT INTO aiodefer_jobs ({COLUMNS})
    SELECT {", ".join(f"json_extract(value, '$[{n}]')" for n in range(len(Row._fields)))}
    FROM json_each(?) WHERE true {ON_CONFLICT_UPDATE}"""


class SqliteStatements(Statements):
    clock_tick = 1000

    def now(self) -> Micros:
        [(day,)] = self._execute("SELECT julianday('now') - julianday('1970-01-01')")
        return int(round(day * 86_400_000) * 1000)

    def reserve_ids(self, count: int) -> Sequence[int]:
        [(last_id,)] = self._execute("SELECT last_id FROM aiodefer_job_ids")
        self._execute("UPDATE aiodefer_job_ids SET last_id = ?", last_id + count)
        return range(last_id + 1, last_id + count + 1)

    def lock(self, ids: Collection[int], keys: Collection[str]) -> list[Row]:
        by_id = self._select(f"id IN {_EACH}", to_json(ids)) if ids else []
        if not keys:
            return by_id
        return by_id + self._select(f"key IN {_EACH} AND state <> 'failed'", to_json(keys))

    def lock_visible(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Row]:
        rows = self._select(f"{_CLAIMABLE} LIMIT ?", now, to_json(names), suspects, limit)
        return sorted(rows, key=lambda row: (row.visible_at, row.id))

    def next_visible(
        self, names: Collection[str], horizon: Micros, *, suspects: bool
    ) -> Micros | None:
        found = self._execute(
            f"SELECT CAST(visible_at AS integer) FROM aiodefer_jobs WHERE {_CLAIMABLE} LIMIT 1",
            *(horizon, to_json(names), suspects),
        )
        return found[0][0] if found else None

    def write(self, rows: Collection[Row], deleted: Collection[int]) -> None:
        if deleted:
            self._execute(f"DELETE FROM aiodefer_jobs WHERE id IN {_EACH}", to_json(deleted))
        if rows:
            self._execute(_UPSERT, to_json(rows))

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

    def _select(self, condition: str, *parameters: object) -> list[Row]:
        select = f"SELECT {COLUMNS} FROM aiodefer_jobs WHERE {condition}"
        try:
            [(text,)] = self._execute(
                f"SELECT json_group_array(json_array({COLUMNS})) FROM ({select})", *parameters
            )
            rows = json.loads(text)
        except (sqlite3.OperationalError, json.JSONDecodeError) as error:
            # JSON cannot hold a BLOB or an infinity. Other errors may have ended the transaction.
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) != sqlite3.SQLITE_ERROR:
                raise
            rows = self._execute(select, *parameters)
        return list(map(row_from_columns, rows))

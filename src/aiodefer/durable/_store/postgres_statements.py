"""PostgreSQL's SQL."""

import zlib
from collections.abc import Collection, Sequence

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.row import Row, RowState, row_from_columns

from .statements import COLUMNS, IS_SUSPECT, ON_CONFLICT_UPDATE, STATE, Statements, to_json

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
_BY_IDS_AND_KEYS = f"id = ANY({_NUMBERS} || {_IDS_OF_KEYS}) ORDER BY id"
_CLAIMABLE = f"""visible_at <= %s::bigint AND (name = ANY({_TEXTS}) OR state = 'cancelled')
    AND (%s OR NOT {IS_SUSPECT}) ORDER BY visible_at, id"""
_UPSERT = f"""INSERT INTO aiodefer_jobs ({COLUMNS})
    SELECT {COLUMNS} FROM json_populate_recordset(NULL::aiodefer_jobs, %s::json)
    {ON_CONFLICT_UPDATE}"""


class PostgresStatements(Statements):
    def now(self) -> Micros:
        [(now,)] = self._execute("SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint")
        return int(now)

    def reserve_ids(self, count: int) -> Sequence[int]:
        ids = self._execute(
            "SELECT nextval('aiodefer_job_ids') FROM generate_series(1, %s::integer)", count
        )
        return sorted(id for (id,) in ids)

    def lock(self, ids: Collection[int], keys: Collection[str]) -> list[Row]:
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
        return self._select(f"{_BY_IDS_AND_KEYS} FOR UPDATE", to_json(ids), to_json(keys))

    def lock_visible(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Row]:
        return self._select(
            f"{_CLAIMABLE} LIMIT %s::bigint FOR UPDATE SKIP LOCKED",
            *(now, to_json(names), suspects, limit),
        )

    def next_visible(
        self, names: Collection[str], horizon: Micros, *, suspects: bool
    ) -> Micros | None:
        found = self._execute(
            f"SELECT visible_at FROM aiodefer_jobs WHERE {_CLAIMABLE} LIMIT 1",
            *(horizon, to_json(names), suspects),
        )
        return found[0][0] if found else None

    def write(self, rows: Collection[Row], deleted: Collection[int]) -> None:
        if deleted:
            self._execute(f"DELETE FROM aiodefer_jobs WHERE id = ANY({_NUMBERS})", to_json(deleted))
        if rows:
            self._execute(_UPSERT, to_json([row._asdict() for row in rows]))

    def find(self, *, id: int | None = None, key: str | None = None) -> list[Row]:
        ids, keys = [] if id is None else [id], [] if key is None else [key]
        return self._select(_BY_IDS_AND_KEYS, to_json(ids), to_json(keys))

    def soonest(self, states: Collection[RowState], limit: int) -> list[Row]:
        return self._select(
            f"{STATE} = ANY({_TEXTS}) ORDER BY due_at, id LIMIT %s::bigint", to_json(states), limit
        )

    def announce(self, visible_at: Micros) -> None:
        self._execute("SELECT pg_notify(%s, %s)", CHANNEL, str(visible_at))

    def _select(self, condition: str, *parameters: object) -> list[Row]:
        rows = self._execute(f"SELECT {COLUMNS} FROM aiodefer_jobs WHERE {condition}", *parameters)
        return list(map(row_from_columns, rows))

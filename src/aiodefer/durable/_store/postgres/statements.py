"""PostgreSQL's SQL. What is not here is in `functions.sql`."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any, Literal

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.claims import Candidate, ClaimResult, NewJob
from aiodefer.durable._rules.limits import BudgetRow, Rank
from aiodefer.durable._rules.row import Row, row_from_columns
from aiodefer.durable._rules.turn import Turn
from aiodefer.durable._store.sql import (
    IS_LEASED,
    IS_NEW,
    IS_SUSPECT,
    IS_UNLEASED,
    Answer,
    known,
)
from aiodefer.durable._store.statements import Args, Statements, to_new_job

# A key may have no row to lock, so it has an advisory lock: (LOCK_SPACE, its stripe). Stripes
# keep any number of batches within the server's lock table. Every version of aiodefer that
# shares a store must agree on these, so they are as frozen as the schema.
LOCK_SPACE = 0x61696F64
_STRIPES = 4096
MIGRATION_LOCK, OUTBOX_LOCK, NOTIFY_LOCK = -1, -9, -10
CHANNEL = "aiodefer"

# A snapshot is worth a warning from this age, or if that is hidden, after so many transactions.
_OLD_SECONDS, _OLD_TRANSACTIONS = 60, 10_000
_OLD_SNAPSHOT = """SELECT pid, seconds, transactions FROM (
        SELECT pid, extract(epoch FROM now() - xact_start)::float AS seconds,
            greatest(age(backend_xmin), age(backend_xid)) AS transactions
        FROM pg_catalog.pg_stat_activity WHERE datname = current_database() AND usesysid IS NOT NULL
        AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
    ) AS sessions WHERE transactions > 0
    AND coalesce(seconds >= :seconds, transactions >= :transactions) ORDER BY 3 DESC LIMIT 1"""

_ROWS_OF_KEYS = """ARRAY(
    SELECT found.id FROM json_array_elements_text({}::json) AS wanted, LATERAL (
        SELECT id FROM aiodefer_jobs
        WHERE left(key, 500) = left(wanted, 500) AND key = wanted AND state <> 'failed'
        OFFSET 0
    ) AS found)"""
_ENDS_OF_KEYS = """ARRAY(
    SELECT unnest(aiodefer_ends_of_key_v1(wanted)) FROM json_array_elements_text(:keys::json)
    AS wanted)"""
_PARKED_ORDER = 'state COLLATE "C", priority DESC, due_at, id'
_FIRST_PARKED = f"""FROM json_each_text(:counts::json) AS waitlist (digest, count), LATERAL (
        SELECT priority, due_at, id, budget FROM aiodefer_jobs
        WHERE budget = waitlist.digest AND state || '' = 'pending' AND visible_at IS NULL
        AND (:suspects OR NOT {IS_SUSPECT}) ORDER BY {_PARKED_ORDER} LIMIT count::bigint
    ) AS parked"""
_SHARED = ", ".join(each for each in Row._fields if each not in ("id", "args", "limit_group"))
# Each `@` stands for the store's schema and a dot, or for nothing.
INSERT_COPIES = f"""INSERT INTO @aiodefer_jobs (id, args, limit_group, {_SHARED})
    SELECT new_id, payload, coalesce(own_group, limit_group), {_SHARED}
    FROM json_populate_record(NULL::@aiodefer_jobs, :original::text::json), ROWS FROM (
        unnest(@aiodefer_new_ids_v1(json_array_length(:payloads::text::json), :path::text, false)),
        json_array_elements_text(:payloads::text::json),
        json_array_elements_text(:groups::text::json)
    ) AS copies (new_id, payload, own_group)"""

_new_columns_of = itemgetter(*map(Row._fields.index, NewJob._fields))


def to_array(numbers: Collection[object]) -> str:
    """An array of numbers as text, which is written far faster than psycopg writes a list."""
    return f"{{{','.join(map(str, numbers))}}}"


def to_end_arrays(results: Sequence[ClaimResult]) -> tuple[str, str, str]:
    """The ids, tokens and times of these runs' ends, in order of id, for `aiodefer_end_v1`."""
    by_id = sorted(results, key=attrgetter("claim.id"))
    return (
        to_array([result.claim.id for result in by_id]),
        to_array([result.claim.token for result in by_id]),
        to_array([result.ended_at for result in by_id]),
    )


def stripes_of(keys: Collection[str]) -> str:
    """The advisory locks of these keys, as an array, in the order of locking."""
    return to_array(sorted({zlib.crc32(key.encode()) % _STRIPES for key in keys}))


class PostgresStatements(Statements):
    mark = "$"
    clock_sql = "(extract(epoch FROM clock_timestamp()) * 1e6)::bigint"
    args_size = "octet_length(args)"
    listed_name, listed_state = 'left(name, 500) COLLATE "C"', 'state COLLATE "C"'
    # No other index can serve these two expressions, whatever the statistics.
    is_leased = f"CASE WHEN {IS_LEASED} THEN visible_at END IS NOT NULL"
    waits_until = f"CASE WHEN {IS_UNLEASED} THEN visible_at END"
    parked_order = _PARKED_ORDER
    skip_locked = "FOR UPDATE SKIP LOCKED"
    after_position = ("(due_at, id) > (:after_due, :after_id)",)
    whole_names = f"""SELECT found, found FROM names WHERE length(found) < 500
        UNION ALL SELECT found, name FROM names, LATERAL (
            SELECT DISTINCT name FROM aiodefer_jobs WHERE {listed_name} = found AND {IS_UNLEASED}
        ) AS long WHERE length(found) = 500"""

    def indexed(self, text: str) -> str:
        return f"left({text}, 500)"

    def each(self, values: str, kind: Literal["text", "bigint"] = "text") -> str:
        return f"SELECT json_array_elements_text({values}::json)::{kind} AS value"

    def among(self, select: str) -> str:
        return f"= ANY(ARRAY({select}))"

    def for_each(self, outer: str, table: str, key: str, rest: str) -> str:
        return f"FROM {outer} CROSS JOIN LATERAL (SELECT * {rest}) AS part"

    def allow_scans(self) -> None:
        self.ask(
            "SELECT set_config('enable_seqscan', 'on', true),"
            " set_config('enable_bitmapscan', 'on', true), set_config('enable_sort', 'on', true)"
        )

    @property
    def _ends_of_keys(self) -> str:
        is_old = "aiodefer_ends_of_key_v1" in self.context.lacks
        return _ROWS_OF_KEYS.format(":keys") if is_old else _ENDS_OF_KEYS

    def ends_of_keys(self, keys: Collection[str], args: Args = "all") -> Answer[list[Row]]:
        of_keys = f"id = ANY({self._ends_of_keys}) ORDER BY id"
        return self.select(of_keys, args, keys=keys) if keys else known([])

    def old_snapshot(self) -> Answer[list[Any]]:
        return self.ask(_OLD_SNAPSHOT, seconds=_OLD_SECONDS, transactions=_OLD_TRANSACTIONS)

    def lock(
        self, ids: Collection[int], keys: Collection[str], whole_keys: Collection[str], args: Args
    ) -> Answer[list[Row]]:
        if keys:
            # A statement of its own, so that the next one sees what the last holder committed.
            self.ask(
                f"SELECT count(pg_advisory_xact_lock({LOCK_SPACE}, stripe))"
                " FROM unnest(:stripes::integer[]) AS stripe",
                stripes=stripes_of(keys),
            )
        others = [key for key in keys if key not in whole_keys]
        wanted: dict[str, Collection[object]] = {
            ":ids::bigint[]": ids,
            _ROWS_OF_KEYS.format(":whole"): whole_keys,
            self._ends_of_keys: others,
        }
        if not (arrays := " || ".join(sql for sql, values in wanted.items() if values)):
            return known([])
        in_order = f"id = ANY({arrays}) ORDER BY id FOR UPDATE"
        return self.select(in_order, args, ids=to_array(ids), whole=whole_keys, keys=others)

    def lock_due(self, turn: Turn) -> Answer[list[Candidate]]:
        locked = f"""WITH due AS (
                SELECT aiodefer_unpaused_v1(:names::json) AS names, {self.now_sql} AS horizon)
            SELECT unnest(aiodefer_lock_waiting_v1(names, horizon, :room, :suspects)
                || aiodefer_lock_lapsed_v1(names, horizon, :room, :suspects)) FROM due"""
        # The functions see later commits than this statement does. FOR UPDATE reads those too.
        found = self.ask(
            f"SELECT {self.columns('small')}, {IS_NEW} FROM aiodefer_jobs"
            f" WHERE id {self.among(locked)} FOR UPDATE",
            names=turn.names,
            now=self.context.given_time(),
            room=turn.room,
            suspects=turn.suspects,
        )
        return lambda: list(map(_to_candidate, found()))

    def next_visible(self, turn: Turn, horizon: Micros) -> Answer[Micros | None]:
        found = self.ask(
            "SELECT aiodefer_next_visible_v1(aiodefer_unpaused_v1(:names::json), :by, :suspects)",
            names=turn.names,
            by=horizon,
            suspects=turn.suspects,
        )
        return lambda: found()[0][0]

    def lock_budgets(self, digests: Sequence[str]) -> Answer[list[BudgetRow]]:
        found = self.ask(
            "INSERT INTO aiodefer_budgets (digest, starts, per, idle_at)"
            " SELECT json_array_elements_text(:digests::json), '[]', 0, 0 ON CONFLICT (digest)"
            f" DO UPDATE SET per = aiodefer_budgets.per RETURNING {', '.join(BudgetRow._fields)}",
            digests=digests,
        )
        return lambda: list(map(BudgetRow._make, found()))

    def first_parked(
        self, counts: Mapping[str, int], *, suspects: bool = True
    ) -> Answer[list[tuple[Rank, str]]]:
        found = self.ask(f"SELECT parked.* {_FIRST_PARKED}", counts=counts, suspects=suspects)
        return lambda: [((-priority, due_at, id), list) for priority, due_at, id, list in found()]

    def lock_parked(self, counts: Mapping[str, int], turn: Turn) -> Answer[list[Row]]:
        first = f"SELECT id {_FIRST_PARKED} ORDER BY priority DESC, due_at, id LIMIT :room"
        # No index but the primary key may serve this.
        return self.select(
            f"id {self.among(first)} AND state || '' = 'pending' AND visible_at IS NULL"
            " AND length(budget) > 0 FOR UPDATE SKIP LOCKED",
            "small",
            counts=counts,
            suspects=turn.suspects,
            room=turn.room,
        )

    def new_ids(self, count: int) -> Answer[Sequence[int]]:
        sql = "SELECT unnest(aiodefer_new_ids_v1(:count, current_setting('search_path'), false))"
        if "aiodefer_new_ids_v1" in self.context.lacks:
            sql = "SELECT nextval('aiodefer_job_ids') FROM generate_series(1, :count)"
        found = self.ask(sql, count=count)
        return lambda: sorted(id for (id,) in found())

    def rows_of(self, table: str, columns: Sequence[str]) -> str:
        listed = ", ".join(columns)
        return f"SELECT {listed} FROM json_populate_recordset(NULL::{table}, :rows::json)"

    def pack(self, columns: Sequence[str], rows: Collection[Sequence[Any]]) -> object:
        return [dict(zip(columns, row, strict=False)) for row in rows]

    def insert_copies(
        self, original: Row, payloads: Sequence[str], groups: Sequence[str | None]
    ) -> Answer[Sequence[int]]:
        sql = INSERT_COPIES.replace("@", "").replace(":path", "current_setting('search_path')")
        found = self.ask(
            f"WITH new AS ({sql} RETURNING id) SELECT json_agg(id ORDER BY id) FROM new",
            original=original._asdict(),
            payloads=payloads,
            groups=groups,
        )
        return lambda: found()[0][0]

    def end_plain(self, results: Sequence[ClaimResult], *, listed: bool) -> Answer[set[int]]:
        ids, tokens, ends = to_end_arrays(results)
        found = self.ask(
            "SELECT unnest(aiodefer_end_v1(:ids, :tokens, :ends, :is_listed))",
            ids=ids,
            tokens=tokens,
            ends=ends,
            is_listed=listed,
        )
        return lambda: {id for (id,) in found()}

    def lookup_by_id(self, values: str) -> str:
        return f"{values}::jsonb ->> id::text"


def _to_candidate(values: Sequence[Any]) -> Candidate:
    """From a row's columns, and whether the row `IS_NEW`."""
    job = to_new_job(_new_columns_of(values)) if values[-1] else None
    return job if job is not None and job.args else row_from_columns(values[:-1])

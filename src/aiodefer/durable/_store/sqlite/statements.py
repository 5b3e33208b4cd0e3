"""SQLite's SQL.

A write transaction locks the whole file, so rows and keys need no locks of their own. Batches go
in and out as one JSON text: `sqlite3` gives up the GIL for each row, and beside a busy thread it
would wait 5 ms for each, with the file locked.
"""

import json
import sqlite3
from collections.abc import Collection, Mapping, Sequence
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, Literal

from aiodefer._log import logger
from aiodefer._policy.limit import MAX_PRIORITY
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.claims import Candidate, ClaimResult, NewJob
from aiodefer.durable._rules.limits import BudgetRow, Rank
from aiodefer.durable._rules.row import MAX_ID, Row
from aiodefer.durable._rules.rowset import FIRST_OF_KEY, LAST_OF_KEY
from aiodefer.durable._rules.turn import Turn
from aiodefer.durable._store.sql import (
    IS_LEASED,
    IS_NEW,
    IS_SUSPECT,
    IS_UNLEASED,
    RUN_COLUMNS,
    SMALL_ARGS,
    Answer,
    known,
)
from aiodefer.durable._store.statements import Args, Statements, to_new_job

_ARGS_SIZE = "length(CAST(args AS blob))"
_ONE_END = """SELECT job.id FROM json_each(:keys) AS wanted CROSS JOIN aiodefer_jobs AS job
    WHERE job.id IN (
        SELECT id FROM aiodefer_jobs INDEXED BY aiodefer_jobs_key
        WHERE key = wanted.value AND state <> 'failed' ORDER BY id {}
    )"""
_ENDS_OF_KEYS = (
    f"{_ONE_END.format(f'LIMIT {FIRST_OF_KEY}')}"
    f" UNION ALL {_ONE_END.format(f'DESC LIMIT {LAST_OF_KEY}')}"
)
_OTHER_PRIORITIES = [each for each in range(-MAX_PRIORITY, MAX_PRIORITY + 1) if each]
_PRIORITIES = f"""SELECT value FROM json_each('{_OTHER_PRIORITIES}') WHERE EXISTS (
    SELECT 1 FROM aiodefer_jobs
    WHERE nullif(priority, 0) = value AND nullif(priority, 0) IS NOT NULL)"""
_WAITING = f"""SELECT job.visible_at AS since, job.id AS wanted
    FROM json_each(:names) AS task CROSS JOIN json_each(:priorities) AS level
    CROSS JOIN aiodefer_jobs AS job WHERE job.id IN (
        SELECT id FROM aiodefer_jobs INDEXED BY aiodefer_jobs_waiting
        WHERE name = task.value AND priority = level.value AND {IS_UNLEASED}
        AND visible_at <= :by AND (:suspects OR NOT {IS_SUSPECT})
        ORDER BY visible_at, id LIMIT :limit
    ) ORDER BY 1, 2 LIMIT :limit"""
_LAPSED = f"""SELECT visible_at AS since, id AS wanted
    FROM aiodefer_jobs INDEXED BY aiodefer_jobs_leased
    WHERE {IS_LEASED} AND visible_at <= :by AND (:suspects OR NOT {IS_SUSPECT})
    AND (name IN (SELECT value FROM json_each(:names)) OR state = 'cancelled')
    ORDER BY 1, 2 LIMIT :limit"""
_IS_NEW = f"""{IS_NEW} AND typeof(due_at) = 'integer' AND typeof(args) = 'text'
    AND typeof(max_lateness) <> 'real' AND typeof(first_call_at) <> 'real'
    AND typeof(parent_id) IN ('null', 'integer') AND typeof(parent_step) <> 'blob'
    AND 'blob' NOT IN (typeof(key), typeof(tag), typeof(trace), typeof(limit_group))"""
_IF_SMALL = f"CASE WHEN {_ARGS_SIZE} <= {SMALL_ARGS} THEN args ELSE '' END AS args"
_NEW_COLUMNS = ", ".join(NewJob._fields)
_WAITING_ROWS = f"""SELECT {_IS_NEW} AS is_new, {_NEW_COLUMNS.replace("args", _IF_SMALL)}
    FROM ({_WAITING}) CROSS JOIN aiodefer_jobs ON id = wanted"""
_FIRST_PARKED = f"""SELECT CAST(job.priority AS integer) AS priority,
        CAST(job.due_at AS integer) AS due_at, job.id AS id, job.budget AS budget
    FROM json_each(:waitlists) AS waitlist CROSS JOIN aiodefer_jobs AS job WHERE job.id IN (
        SELECT id FROM aiodefer_jobs INDEXED BY aiodefer_jobs_budget
        WHERE budget = waitlist.value AND state = 'pending' AND visible_at IS NULL
        AND (:suspects OR NOT {IS_SUSPECT})
        ORDER BY priority DESC, due_at, id LIMIT :count
    )"""
_STILL_LEASED = f"""FROM (
        SELECT json_extract(value, '$[0]') AS wanted, json_extract(value, '$[1]') AS claimed,
            json_extract(value, '$[2]') AS ended_at FROM json_each(:ends)
    ) CROSS JOIN aiodefer_jobs ON id = wanted WHERE token = claimed AND {IS_LEASED}
    AND NOT (has_steps OR has_signals)"""
# The `RUN_COLUMNS` of a plain success, from its job's row and `ended_at`.
_PLAIN_RUN = """ended_at, id, token, name, NULL, attempts, 'succeeded', coalesce(slot_at, due_at),
    started_at, worker, NULL, NULL, NULL, state = 'running', :is_listed"""
_LAST_IDS = f"""SELECT last_id, max(
    coalesce((SELECT max(id) FROM aiodefer_jobs WHERE id < {MAX_ID}), 0),
    coalesce((SELECT max(job_id) FROM aiodefer_runs WHERE job_id < {MAX_ID}), 0)
) FROM aiodefer_job_ids"""
_SHARED = [column for column in Row._fields if column not in ("id", "args", "limit_group")]
_COPY = f"""INSERT INTO aiodefer_jobs (id, args, limit_group, {", ".join(_SHARED)})
    SELECT :first_id + key, {{}}, {", ".join(f":{each}" for each in _SHARED)}
    FROM json_each(:copies)"""


class SqliteStatements(Statements):
    mark = "?"  # `sqlite3` of Python 3.12.0 to 3.12.3 warns of numbered ones.
    clock_tick = 1000
    clock_sql = "round((julianday('now') - julianday('1970-01-01')) * 86400000) * 1000"
    args_size = _ARGS_SIZE
    listed_name, listed_state = "name", "state"
    is_leased, waits_until = IS_LEASED, "visible_at"
    parked_order = "state, priority DESC, due_at, id"
    # Given a pair, SQLite would walk all the jobs that are due at that time.
    after_position = ("due_at = :after_due AND id > :after_id", "due_at > :after_due")
    whole_names = "SELECT found, found FROM names WHERE found IS NOT NULL"

    def indexed(self, text: str) -> str:
        return text

    def each(self, values: str, kind: Literal["text", "bigint"] = "text") -> str:
        return f"SELECT value FROM json_each({values})"

    def among(self, select: str) -> str:
        return f"IN ({select})"

    def for_each(self, outer: str, table: str, key: str, rest: str) -> str:
        return f"FROM {outer} CROSS JOIN {table} AS part WHERE part.{key} IN (SELECT {key} {rest})"

    def jobs_by(self, index: str) -> str:
        name = f"aiodefer_jobs_{index}"
        return "aiodefer_jobs" + ("" if name in self.context.lacks else f" INDEXED BY {name}")

    def ask_many(self, columns: str, select: str, /, **values: object) -> Answer[list[Any]]:
        as_json = f"SELECT json_group_array(json_array({columns})) FROM ({select})"
        try:
            return known(json.loads(self.query(as_json, **values)[0][0]))
        except (sqlite3.OperationalError, json.JSONDecodeError) as error:
            # JSON cannot hold a BLOB or an infinity. Other errors may have ended the transaction.
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) != sqlite3.SQLITE_ERROR:
                raise
            return self.ask(select, **values)

    def ends_of_keys(self, keys: Collection[str], args: Args = "all") -> Answer[list[Row]]:
        rows = self.select(f"id IN ({_ENDS_OF_KEYS})", args, keys=keys)() if keys else []
        return known(sorted(rows, key=attrgetter("id")))

    def lock(
        self, ids: Collection[int], keys: Collection[str], whole_keys: Collection[str], args: Args
    ) -> Answer[list[Row]]:
        rows = self.ends_of_keys([key for key in keys if key not in whole_keys], args)()
        if whole_keys:
            of_keys = f"key {self.in_texts(':keys')} AND state <> 'failed'"
            rows += self.select(of_keys, args, keys=whole_keys)()
        return known(rows + self.with_ids(set(ids) - {row.id for row in rows}, args)())

    def lock_due(self, turn: Turn) -> Answer[list[Candidate]]:
        due = self._due_by(turn, self.now()())
        jobs: list[Candidate] = []
        others = [id for _, id in self.query(_LAPSED, **due, limit=turn.room)]
        room = turn.room
        for priority in self._priorities:
            values = due | {"priorities": [priority], "limit": room}
            found = self.ask_many(f"is_new, {_NEW_COLUMNS}", _WAITING_ROWS, **values)()
            for row in found:
                if row[0] and (job := to_new_job(row[1:])) is not None and job.args:
                    jobs.append(job)
                else:
                    others.append(row[2])
            if not (room := room - len(found)):
                break
        return known([*jobs, *self.with_ids(others, "small")()])

    def next_visible(self, turn: Turn, horizon: Micros) -> Answer[Micros | None]:
        [(time,)] = self.query(
            "SELECT CAST(min(since) AS integer)"
            f" FROM (SELECT since FROM ({_WAITING}) UNION ALL SELECT since FROM ({_LAPSED}))",
            **self._due_by(turn, horizon),
            priorities=self._priorities,
            limit=1,
        )
        return known(time)

    def _due_by(self, turn: Turn, time: Micros) -> dict[str, object]:
        paused = self.paused_tasks()()
        names = [name for name in turn.names if name not in paused]
        return {"names": names, "by": time, "suspects": turn.suspects}

    @cached_property
    def _priorities(self) -> list[int]:
        """The priorities that any job has, and 0. The highest is first."""
        return sorted([0, *(level for (level,) in self.query(_PRIORITIES))], reverse=True)

    def lock_budgets(self, digests: Sequence[str]) -> Answer[list[BudgetRow]]:
        return self.budgets(digests)

    def first_parked(
        self, counts: Mapping[str, int], *, suspects: bool = True
    ) -> Answer[list[tuple[Rank, str]]]:
        found = []
        for count in set(counts.values()) - {0}:  # A LIMIT cannot differ from row to row.
            waitlists = [digest for digest, each in counts.items() if each == count]
            values = {"waitlists": waitlists, "count": count, "suspects": suspects}
            found += self.ask_many("priority, due_at, id, budget", _FIRST_PARKED, **values)()
        return known([((-priority, due_at, id), digest) for priority, due_at, id, digest in found])

    def lock_parked(self, counts: Mapping[str, int], turn: Turn) -> Answer[list[Row]]:
        first = sorted(self.first_parked(counts, suspects=turn.suspects)())[: turn.room]
        return self.with_ids([id for (_, _, id), _ in first], "small")

    def new_ids(self, count: int) -> Answer[Sequence[int]]:
        [(last_id, highest)] = self.query(_LAST_IDS)
        if last_id < highest:
            logger.warning("The counter in aiodefer_job_ids was set back, and has been moved on")
            last_id = highest
        self.ask("UPDATE aiodefer_job_ids SET last_id = :last_id", last_id=last_id + count)
        return known(range(last_id + 1, last_id + count + 1))

    def rows_of(self, table: str, columns: Sequence[str]) -> str:
        return _unpack(len(columns))

    def pack(self, columns: Sequence[str], rows: Collection[Sequence[Any]]) -> object:
        return rows

    def insert_copies(
        self, original: Row, payloads: Sequence[str], groups: Sequence[str | None]
    ) -> Answer[Sequence[int]]:
        own, copies = "value, :limit_group", list[object](payloads)
        if groups:
            own = "json_extract(value, '$[0]'), json_extract(value, '$[1]')"
            copies = list(zip(payloads, groups, strict=True))
        ids = self.new_ids(len(payloads))
        self.ask(_COPY.format(own), **original._asdict(), first_id=ids()[0], copies=copies)
        return ids

    def end_plain(self, results: Sequence[ClaimResult], *, listed: bool) -> Answer[set[int]]:
        ends = json.dumps([(each.claim.id, each.claim.token, each.ended_at) for each in results])
        self.ask(
            f"INSERT OR IGNORE INTO aiodefer_runs ({RUN_COLUMNS}) SELECT {_PLAIN_RUN}"
            f" {_STILL_LEASED} AND (:is_listed OR (is_awaited AND state = 'running'))",
            ends=ends,
            is_listed=listed,
        )
        [(ids,)] = self.query(f"SELECT json_group_array(id) {_STILL_LEASED}", ends=ends)
        self.ask(f"DELETE FROM aiodefer_jobs WHERE id {self.in_numbers(':ids')}", ids=ids)
        return known(set(json.loads(ids)))

    def lookup_by_id(self, values: str) -> str:
        return f"""json_extract({values}, '$."' || id || '"')"""


@cache
def _unpack(count: int) -> str:
    columns = ", ".join(f"json_extract(value, '$[{n}]')" for n in range(count))
    return f"SELECT {columns} FROM json_each(:rows)"

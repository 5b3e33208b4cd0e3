"""Which workers are alive, what they claim and declare, and what nobody declares now."""

import json
from collections import Counter
from collections.abc import Collection

from aiodefer._policy.limit import Limit
from aiodefer._policy.timescales import END_OF_TIME, Micros, to_datetime
from aiodefer.durable._rules.figures import WorkerInfo
from aiodefer.durable._rules.limits import load_limit
from aiodefer.durable._rules.row import Row
from aiodefer.durable._store.sql import as_text, is_time
from aiodefer.durable._store.statements import Statements

_LIVE = f"FROM aiodefer_workers WHERE expires_at > :now AND expires_at <= {END_OF_TIME}"


def live_workers(statements: Statements, now: Micros) -> list[WorkerInfo]:
    """The eldest is first."""
    capacity = statements.column("aiodefer_workers", "max_concurrency")
    found = statements.ask(
        f"SELECT id, host, pid, version, tasks, started_at, seen_at, CAST({capacity} AS bigint)"
        f" {_LIVE} AND {is_time('started_at')} AND {is_time('seen_at')} ORDER BY started_at, id",
        now=now,
    )
    leased = f"SELECT worker, count(*) FROM aiodefer_jobs WHERE {statements.is_leased}"
    leases = Counter(dict(statements.query(f"{leased} GROUP BY worker")))
    return [
        WorkerInfo(
            id=as_text(id),
            host=as_text(host),
            pid=pid,
            version=as_text(version),
            tasks=_to_names(tasks),
            running=leases[id],
            started_at=to_datetime(int(started_at)),
            seen_at=to_datetime(int(seen_at)),
            max_concurrency=max_concurrency,
        )
        for id, host, pid, version, tasks, started_at, seen_at, max_concurrency in found()
    ]


def announced_limits(statements: Statements) -> dict[str, Limit]:
    """The limit of each task that has one, as a worker last announced it."""
    column = statements.column("aiodefer_tasks", "task_limit")
    found = statements.query(
        f"SELECT name, {column} FROM aiodefer_tasks WHERE {column} IS NOT NULL"
    )
    return {name: limit for name, text in found if (limit := load_limit(text)) is not None}


def declared_rows(statements: Statements, *, besides: Collection[str]) -> list[Row]:
    """The live series that a worker once declared, by name."""
    marks = statements.query(
        "SELECT name, CAST(declared_id AS bigint) FROM aiodefer_tasks WHERE declared_id IS NOT NULL"
    )
    rows = statements.with_ids([id for name, id in marks if name not in besides], "preview")()
    return sorted((row for row in rows if row.is_live), key=lambda row: row.name)


def find_orphans(statements: Statements, now: Micros) -> list[Row]:
    """The series that no live worker declares any more.

    With no live worker there are none, or an outage would pass for a change to the code.
    """
    live = statements.query(f"SELECT series {_LIVE}", now=now)
    declared = {name for (series,) in live for name in _to_names(series)}
    return declared_rows(statements, besides=declared) if live else []


def last_declared(statements: Statements) -> dict[str, Micros]:
    """For each series' name, when a worker that declares it was last seen, be it alive or dead."""
    found = statements.query(
        "SELECT series, CAST(seen_at AS bigint) FROM aiodefer_workers"
        f" WHERE {is_time('seen_at')} ORDER BY 2"
    )
    return {name: seen_at for series, seen_at in found for name in _to_names(series)}


def _to_names(text: str) -> tuple[str, ...]:
    try:
        return tuple(map(as_text, json.loads(text)))
    except (TypeError, ValueError):
        return ()

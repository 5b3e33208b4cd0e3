"""`aiodefer_workers`: who is alive, what they claim and declare, and what nobody declares now."""

import json
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from aiodefer._clock import Clock
from aiodefer._policy.timescales import END_OF_TIME, Micros, span, to_datetime
from aiodefer.durable._rules.figures import WorkerInfo
from aiodefer.durable._rules.limits import task_digest
from aiodefer.durable._rules.row import START_OF_TIME, Row, to_storable

from .base import Store
from .indexes import JobIndexes
from .statements import Statements, to_json
from .transactions import read_now

# So long that no worker which is only stalled is writing its row while another deletes it.
_FORGET_AFTER = span(3600)


class Announcement(NamedTuple):
    id: str
    host: str
    pid: int
    version: str
    tasks: Collection[str]
    series: Collection[str]
    running: int
    started_at: Micros
    lasts: Micros


def announce_worker(statements: Statements, worker: Announcement, now: Micros) -> None:
    statements.query(
        "INSERT INTO aiodefer_workers"
        " (id, host, pid, version, tasks, series, running, started_at, seen_at, expires_at)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET"
        " tasks = excluded.tasks, series = excluded.series, running = excluded.running,"
        " seen_at = excluded.seen_at, expires_at = excluded.expires_at",
        *(worker.id, worker.host, worker.pid, worker.version),
        *(to_json(sorted(worker.tasks)), to_json(sorted(worker.series)), worker.running),
        *(worker.started_at, now, now + worker.lasts),
    )


def remove_worker(store: Store, id: str) -> None:
    with store.transaction() as statements:
        statements.query("DELETE FROM aiodefer_workers WHERE id = ?", id)


def forget_dead_workers(statements: Statements, now: Micros) -> None:
    statements.query("DELETE FROM aiodefer_workers WHERE expires_at < ?", now - _FORGET_AFTER)


def mark_declared(statements: Statements, names: Collection[str], now: Micros) -> None:
    """Note which row each declaration has. A series that a call stores later is another row."""
    for name in sorted(names):  # Every worker takes these locks in one order.
        if ids := [row.id for row in statements.find(key=name) if row.is_live and row.series]:
            statements.query(
                "INSERT INTO aiodefer_tasks (digest, name, declared_at, declared_id)"
                " VALUES (?, ?, ?, ?) ON CONFLICT (digest) DO UPDATE"
                " SET declared_at = excluded.declared_at, declared_id = excluded.declared_id",
                *(task_digest(name), name, now, ids[-1]),
            )


def declared_rows(statements: Statements, *, besides: Collection[str]) -> list[Row]:
    """The live series that a worker once declared, by name."""
    marks = statements.query(
        "SELECT name, declared_id FROM aiodefer_tasks WHERE declared_id IS NOT NULL"
        " AND EXISTS (SELECT 1 FROM aiodefer_jobs WHERE id = declared_id)"
    )
    rows = [row for name, id in marks if name not in besides for row in statements.find(id=id)]
    return sorted((row for row in rows if row.is_live), key=lambda row: row.name)


def find_orphans(statements: Statements, now: Micros) -> list[Row]:
    """With no live worker there are none, or an outage would pass for a change to the code."""
    live = statements.query(f"SELECT series FROM aiodefer_workers WHERE {_is_live(now)}")
    declared = {name for (series,) in live for name in _to_names(series)}
    return declared_rows(statements, besides=declared) if live else []


def list_workers(store: Store, clock: Clock | None) -> list[WorkerInfo]:
    with store.transaction(write=False) as statements:
        return live_workers(statements, JobIndexes(statements), read_now(statements, clock))


def live_workers(statements: Statements, indexes: JobIndexes, now: Micros) -> list[WorkerInfo]:
    """The eldest first."""
    found = statements.query(
        "SELECT id, host, pid, version, tasks, started_at, seen_at FROM aiodefer_workers"
        f" WHERE {_is_live(now)} AND {is_time('started_at')} AND {is_time('seen_at')}"
        " ORDER BY started_at, id"
    )
    held = statements.query(
        f"SELECT worker, count(*) FROM aiodefer_jobs WHERE {indexes.is_leased} GROUP BY worker"
    )
    leases = Counter(dict(held))
    return [
        WorkerInfo(
            *(as_text(id), as_text(host), pid, as_text(version), _to_names(tasks)),
            *(leases[id], to_datetime(int(started_at)), to_datetime(int(seen_at))),
        )
        for id, host, pid, version, tasks, started_at, seen_at in found
    ]


def is_time(column: str) -> str:
    """False for what damage has left there."""
    return f"{column} BETWEEN {START_OF_TIME:d} AND {END_OF_TIME:d}"


def as_text(value: object) -> str:
    """Whatever damage has left in a column of text."""
    return to_storable(str(value))


def _is_live(now: Micros) -> str:
    return f"expires_at BETWEEN {now + 1:d} AND {END_OF_TIME:d}"


def _to_names(text: str) -> tuple[str, ...]:
    try:
        return tuple(map(as_text, json.loads(text)))
    except (TypeError, ValueError):
        return ()

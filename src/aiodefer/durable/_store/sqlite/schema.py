"""SQLite's parts: the shared ones, respelled, and its own. What has been released never changes."""

import re

from aiodefer.durable._store.layout import Index, Layout
from aiodefer.durable._store.schema import COLUMNS, CREATE_JOBS, INDEXES, TABLES

# A pattern in PostgreSQL's spelling, and what SQLite has in its place.
_SPELLINGS = {
    r"\b(smallint|integer|bigint|boolean)\b": "INTEGER",
    r'\btext\b( COLLATE "C")?': "TEXT",
    r"DEFAULT false": "DEFAULT 0",
    r"left\((\w+), 500\)": r"\1",  # An index entry can be of any length.
    r" WITH \(autovacuum.*": "",
}
# The indexes that differ by more than spelling, mostly because each ends with the id unasked.
_OWN_INDEXES = {
    "aiodefer_jobs_waiting": "(name, priority, visible_at)"
    " WHERE visible_at IS NOT NULL AND state NOT IN ('running', 'cancelled')",
    "aiodefer_jobs_leased": "(visible_at) WHERE state IN ('running', 'cancelled')",
    "aiodefer_jobs_listed": "(name, state, due_at) WHERE state NOT IN ('running', 'cancelled')",
    "aiodefer_jobs_tag": "(tag, due_at) WHERE tag IS NOT NULL",
    "aiodefer_jobs_budget": "(budget, state, priority DESC, due_at) WHERE budget IS NOT NULL",
    "aiodefer_jobs_paused": "(due_at) WHERE is_paused",
}
_NEEDLESS_INDEXES = ("aiodefer_jobs_key_order", "aiodefer_outbox_key")


def _respell(sql: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        sql = re.sub(pattern, replacement, sql)
    return sql


SQLITE = Layout(
    first_release=[
        "CREATE TABLE aiodefer_schema (version INTEGER PRIMARY KEY)",
        # SQLite hands a deleted rowid out again, and a late write would then hit another job.
        "CREATE TABLE aiodefer_job_ids (last_id INTEGER NOT NULL)",
        "INSERT INTO aiodefer_job_ids VALUES (0)",
        _respell(CREATE_JOBS),
        "CREATE INDEX aiodefer_jobs_visible ON aiodefer_jobs (visible_at)"
        " WHERE visible_at IS NOT NULL",
        "CREATE INDEX aiodefer_jobs_key ON aiodefer_jobs (key)"
        " WHERE key IS NOT NULL AND state <> 'failed'",
        "INSERT INTO aiodefer_schema VALUES (1)",
    ],
    new_id="lower(hex(randomblob(16)))",
    tables={
        "aiodefer_store": "(id TEXT PRIMARY KEY, migration INTEGER NOT NULL)",
        **{name: _respell(body) for name, body in TABLES.items()},
    },
    columns=[column._replace(type=_respell(column.type)) for column in COLUMNS],
    indexes=[
        Index(name, _OWN_INDEXES.get(name) or _respell(body))
        for name, body in INDEXES
        if name not in _NEEDLESS_INDEXES
    ],
)

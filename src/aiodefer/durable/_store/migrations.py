"""The numbered migrations. A released one never changes: append the next to both lists.

A pending job is visible from its due time, and a running one from the end of its lease. So one
index on `visible_at` finds new work and lapsed leases alike, and never reaches far-off rows.
"""

SQLITE_MIGRATIONS = [
    [
        "CREATE TABLE aiodefer_schema (version INTEGER PRIMARY KEY)",
        # SQLite hands a deleted rowid out again, and a late write would then hit another job.
        "CREATE TABLE aiodefer_job_ids (last_id INTEGER NOT NULL)",
        "INSERT INTO aiodefer_job_ids VALUES (0)",
        """CREATE TABLE aiodefer_jobs (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    key TEXT,
    args TEXT NOT NULL,
    state TEXT NOT NULL,
    due_at INTEGER NOT NULL,
    visible_at INTEGER,
    token INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    lapses INTEGER NOT NULL,
    may_retry INTEGER NOT NULL,
    last_error TEXT,
    max_lateness INTEGER,
    first_call_at INTEGER,
    series TEXT,
    slot_at INTEGER,
    runs INTEGER NOT NULL,
    is_behind INTEGER NOT NULL
)""",
        "CREATE INDEX aiodefer_jobs_visible ON aiodefer_jobs (visible_at)"
        " WHERE visible_at IS NOT NULL",
        "CREATE INDEX aiodefer_jobs_key ON aiodefer_jobs (key)"
        " WHERE key IS NOT NULL AND state <> 'failed'",
    ],
]

POSTGRES_MIGRATIONS = [
    [
        "CREATE TABLE aiodefer_schema (version integer PRIMARY KEY)",
        # Vacuum by the number of dead rows, not their share: a million far-off jobs must not
        # let the front of the index fill with finished ones.
        """CREATE TABLE aiodefer_jobs (
    id bigint PRIMARY KEY,
    name text NOT NULL,
    key text COLLATE "C",
    args text NOT NULL,
    state text NOT NULL,
    due_at bigint NOT NULL,
    visible_at bigint,
    token bigint NOT NULL,
    attempts bigint NOT NULL,
    lapses integer NOT NULL,
    may_retry boolean NOT NULL,
    last_error text,
    max_lateness bigint,
    first_call_at bigint,
    series text,
    slot_at bigint,
    runs bigint NOT NULL,
    is_behind boolean NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000)""",
        "CREATE SEQUENCE aiodefer_job_ids OWNED BY aiodefer_jobs.id",
        "CREATE INDEX aiodefer_jobs_visible ON aiodefer_jobs (visible_at, id)"
        " WHERE visible_at IS NOT NULL",
        # A whole key can be 4,000 bytes, which is more than an index entry holds.
        "CREATE INDEX aiodefer_jobs_key ON aiodefer_jobs (left(key, 500))"
        " WHERE key IS NOT NULL AND state <> 'failed'",
    ],
]

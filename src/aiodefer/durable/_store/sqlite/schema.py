"""SQLite's tables. What has been released never changes: append, and raise `MIGRATION`.

A pending job is visible from its due time, and a running one from the end of its lease. 0.1 finds
both by one index on `visible_at`. Later releases have one for each, and keep that one for 0.1.
"""

from aiodefer.durable._store.layout import Column, Index, Layout, Table

_PRIORITY = "nullif(priority, 0)"

SQLITE = Layout(
    first_release=[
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
        "INSERT INTO aiodefer_schema VALUES (1)",
    ],
    new_id="lower(hex(randomblob(16)))",
    tables=[
        Table("aiodefer_store", "(id TEXT PRIMARY KEY, migration INTEGER NOT NULL)"),
        Table(
            "aiodefer_runs",
            """(
    job_id INTEGER NOT NULL,
    token INTEGER NOT NULL,
    ended_at INTEGER NOT NULL,
    started_at INTEGER,
    slot_at INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    is_final INTEGER NOT NULL,
    is_listed INTEGER NOT NULL,
    name TEXT NOT NULL,
    key TEXT,
    outcome TEXT NOT NULL,
    worker TEXT,
    error TEXT,
    traceback TEXT,
    result TEXT,
    PRIMARY KEY (job_id, token, ended_at)
)""",
        ),
        Table(
            "aiodefer_tasks",
            """(
    digest TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    paused_at INTEGER,
    declared_at INTEGER,
    declared_id INTEGER
)""",
        ),
        Table(
            "aiodefer_budgets",
            """(
    digest TEXT PRIMARY KEY,
    starts TEXT NOT NULL,
    per INTEGER NOT NULL,
    held_until INTEGER,
    idle_at INTEGER NOT NULL
)""",
        ),
        Table(
            "aiodefer_waitlists",
            """(
    digest TEXT PRIMARY KEY,
    budget TEXT NOT NULL,
    task TEXT NOT NULL,
    limit_group TEXT,
    visible_at INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    due_at INTEGER NOT NULL,
    job_id INTEGER NOT NULL
)""",
        ),
        Table(
            "aiodefer_workers",
            """(
    id TEXT PRIMARY KEY,
    host TEXT NOT NULL,
    pid INTEGER NOT NULL,
    version TEXT NOT NULL,
    tasks TEXT NOT NULL,
    series TEXT NOT NULL,
    running INTEGER NOT NULL,
    started_at INTEGER NOT NULL,
    seen_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
)""",
        ),
        Table(
            "aiodefer_steps",
            """(
    job_id INTEGER NOT NULL,
    digest TEXT NOT NULL,
    name TEXT NOT NULL,
    kind TEXT NOT NULL,
    state TEXT NOT NULL,
    number INTEGER NOT NULL,
    token INTEGER NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at INTEGER,
    until INTEGER,
    plan_size INTEGER NOT NULL,
    error TEXT,
    value TEXT,
    PRIMARY KEY (job_id, digest)
)""",
        ),
        Table(
            "aiodefer_children",
            """(
    parent_id INTEGER NOT NULL,
    child_id INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    value TEXT,
    PRIMARY KEY (parent_id, child_id)
)""",
        ),
    ],
    columns=[
        Column("worker", "TEXT"),
        Column("started_at", "INTEGER"),
        Column("is_awaited", "INTEGER NOT NULL DEFAULT 0"),
        Column("priority", "INTEGER NOT NULL DEFAULT 0"),
        Column("tag", "TEXT"),
        Column("trace", "TEXT"),
        Column("limit_group", "TEXT"),
        Column("budget", "TEXT"),
        Column("is_paused", "INTEGER NOT NULL DEFAULT 0"),
        Column("run_now_at", "INTEGER"),
        Column("must_interrupt", "INTEGER NOT NULL DEFAULT 0"),
        Column("snoozed_until", "INTEGER"),
        Column("failed_at", "INTEGER"),
        Column("progress", "TEXT"),
        Column("has_steps", "INTEGER NOT NULL DEFAULT 0"),
        Column("has_signals", "INTEGER NOT NULL DEFAULT 0"),
        Column("waits_for", "TEXT"),
        Column("waits_on", "TEXT"),
        Column("next_call", "TEXT"),
        Column("parent_id", "INTEGER"),
        Column("parent_step", "TEXT"),
        Column("task_limit", "TEXT", "aiodefer_tasks"),
        Column("opened_at", "INTEGER", "aiodefer_waitlists"),
        Column("max_concurrency", "INTEGER", "aiodefer_workers"),
    ],
    indexes=[
        Index(
            "aiodefer_jobs_waiting",
            "(name, priority, visible_at)"
            " WHERE visible_at IS NOT NULL AND state NOT IN ('running', 'cancelled')",
        ),
        Index("aiodefer_jobs_leased", "(visible_at) WHERE state IN ('running', 'cancelled')"),
        Index(
            "aiodefer_jobs_listed",
            "(name, state, due_at) WHERE state NOT IN ('running', 'cancelled')",
        ),
        Index("aiodefer_jobs_tag", "(tag, due_at) WHERE tag IS NOT NULL"),
        Index("aiodefer_jobs_priority", f"({_PRIORITY}) WHERE {_PRIORITY} IS NOT NULL"),
        Index("aiodefer_jobs_series", "(slot_at) WHERE series IS NOT NULL"),
        Index("aiodefer_jobs_failing", "(id) WHERE series IS NOT NULL AND last_error IS NOT NULL"),
        Index(
            "aiodefer_jobs_budget",
            "(budget, state, priority DESC, due_at) WHERE budget IS NOT NULL",
        ),
        Index("aiodefer_runs_name", "(name, ended_at, job_id, token) WHERE is_listed"),
        Index("aiodefer_runs_key", "(key, ended_at, job_id, token) WHERE key IS NOT NULL"),
        Index(
            "aiodefer_runs_outcome",
            "(outcome, name, ended_at, job_id, token) WHERE is_listed AND outcome <> 'succeeded'",
        ),
        Index("aiodefer_runs_unlisted", "(ended_at) WHERE NOT is_listed"),
        Index("aiodefer_budgets_idle", "(idle_at)"),
        Index("aiodefer_waitlists_budget", "(budget)"),
        Index("aiodefer_waitlists_task", "(task, visible_at)"),
        Index("aiodefer_jobs_failed_key", "(key) WHERE key IS NOT NULL AND state = 'failed'"),
        Index("aiodefer_jobs_failed", "(coalesce(failed_at, 0), id) WHERE state = 'failed'"),
        Index("aiodefer_jobs_children", "(parent_id) WHERE parent_id IS NOT NULL"),
        Index("aiodefer_steps_gathers", "(job_id) WHERE kind = 'gather' AND state = 'waiting'"),
        Index("aiodefer_jobs_paused", "(due_at) WHERE is_paused"),
        Index("aiodefer_runs_ended", "(ended_at, job_id, token) WHERE is_listed"),
        Index(
            "aiodefer_runs_troubled",
            "(outcome, ended_at, job_id, token) WHERE is_listed AND outcome <> 'succeeded'",
        ),
        Index("aiodefer_waitlists_closed", "(task, nullif(visible_at, opened_at))"),
        Index(
            "aiodefer_waitlists_open",
            "(task, priority DESC, due_at, job_id) WHERE opened_at = visible_at",
        ),
    ],
)

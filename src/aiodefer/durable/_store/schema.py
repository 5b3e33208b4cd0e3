"""The tables, columns and indexes, as PostgreSQL spells them. SQLite's are derived from these.

What has been released never changes: append, and raise `MIGRATION`.

A pending job is visible from its due time, and a running one from the end of its lease. 0.1 finds
both by one index on `visible_at`. Later releases have one for each, and keep that one for 0.1.
"""

from .layout import Column, Index

# Queries repeat these exactly. They keep PostgreSQL's planner off `aiodefer_jobs_visible`.
_WAITING = "(CASE WHEN state NOT IN ('running', 'cancelled') THEN visible_at END)"
_LEASED = "(CASE WHEN state IN ('running', 'cancelled') THEN visible_at END)"
_PRIORITY = "nullif(priority, 0)"

# As 0.1 made it. Vacuum by the number of dead rows, not their share: a million far-off jobs must
# not let the front of the index fill with finished ones.
CREATE_JOBS = """CREATE TABLE aiodefer_jobs (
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
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000)"""

TABLES = {
    "aiodefer_runs": """(
    job_id bigint NOT NULL,
    token bigint NOT NULL,
    ended_at bigint NOT NULL,
    started_at bigint,
    slot_at bigint NOT NULL,
    attempt bigint NOT NULL,
    is_final boolean NOT NULL,
    is_listed boolean NOT NULL,
    name text COLLATE "C" NOT NULL,
    key text COLLATE "C",
    outcome text COLLATE "C" NOT NULL,
    worker text,
    error text,
    traceback text,
    result text,
    PRIMARY KEY (job_id, token, ended_at)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 50000)""",
    "aiodefer_tasks": """(
    digest text COLLATE "C" PRIMARY KEY,
    name text NOT NULL,
    paused_at bigint,
    declared_at bigint,
    declared_id bigint
)""",
    "aiodefer_budgets": """(
    digest text COLLATE "C" PRIMARY KEY,
    starts text NOT NULL,
    per bigint NOT NULL,
    held_until bigint,
    idle_at bigint NOT NULL
)""",
    "aiodefer_waitlists": """(
    digest text COLLATE "C" PRIMARY KEY,
    budget text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL,
    limit_group text,
    visible_at bigint NOT NULL,
    priority smallint NOT NULL,
    due_at bigint NOT NULL,
    job_id bigint NOT NULL
)""",
    "aiodefer_workers": """(
    id text COLLATE "C" PRIMARY KEY,
    host text NOT NULL,
    pid bigint NOT NULL,
    version text NOT NULL,
    tasks text NOT NULL,
    series text NOT NULL,
    running bigint NOT NULL,
    started_at bigint NOT NULL,
    seen_at bigint NOT NULL,
    expires_at bigint NOT NULL
)""",
    "aiodefer_steps": """(
    job_id bigint NOT NULL,
    digest text COLLATE "C" NOT NULL,
    name text NOT NULL,
    kind text NOT NULL,
    state text NOT NULL,
    number bigint NOT NULL,
    token bigint NOT NULL,
    started_at bigint NOT NULL,
    ended_at bigint,
    until bigint,
    plan_size bigint NOT NULL,
    error text,
    value text,
    PRIMARY KEY (job_id, digest)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000)""",
    "aiodefer_children": """(
    parent_id bigint NOT NULL,
    child_id bigint NOT NULL,
    outcome text NOT NULL,
    value text,
    PRIMARY KEY (parent_id, child_id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000)""",
}

COLUMNS = [
    Column("worker", "text"),
    Column("started_at", "bigint"),
    Column("is_awaited", "boolean NOT NULL DEFAULT false"),
    Column("priority", "smallint NOT NULL DEFAULT 0"),
    Column("tag", 'text COLLATE "C"'),
    Column("trace", "text"),
    Column("limit_group", "text"),
    Column("budget", 'text COLLATE "C"'),
    Column("is_paused", "boolean NOT NULL DEFAULT false"),
    Column("run_now_at", "bigint"),
    Column("must_interrupt", "boolean NOT NULL DEFAULT false"),
    Column("snoozed_until", "bigint"),
    Column("failed_at", "bigint"),
    Column("progress", "text"),
    Column("has_steps", "boolean NOT NULL DEFAULT false"),
    Column("has_signals", "boolean NOT NULL DEFAULT false"),
    Column("waits_for", "text"),
    Column("waits_on", "text"),
    Column("next_call", "text"),
    Column("parent_id", "bigint"),
    Column("parent_step", "text"),
    Column("task_limit", "text", "aiodefer_tasks"),
    Column("opened_at", "bigint", "aiodefer_waitlists"),
    Column("max_concurrency", "bigint", "aiodefer_workers"),
]

INDEXES = [
    Index(
        "aiodefer_jobs_waiting",
        f'((left(name, 500) COLLATE "C"), priority, {_WAITING}, id) WHERE {_WAITING} IS NOT NULL',
    ),
    Index("aiodefer_jobs_leased", f"({_LEASED}) WHERE {_LEASED} IS NOT NULL"),
    Index(
        "aiodefer_jobs_listed",
        '((left(name, 500) COLLATE "C"), (state COLLATE "C"), due_at, id)'
        " WHERE state NOT IN ('running', 'cancelled')",
    ),
    Index("aiodefer_jobs_tag", "(left(tag, 500), due_at, id) WHERE tag IS NOT NULL"),
    Index(
        "aiodefer_jobs_key_order",
        "(left(key, 500), id) WHERE key IS NOT NULL AND state <> 'failed'",
    ),
    Index("aiodefer_jobs_priority", f"({_PRIORITY}) WHERE {_PRIORITY} IS NOT NULL"),
    Index("aiodefer_jobs_series", "(slot_at) WHERE series IS NOT NULL"),
    Index("aiodefer_jobs_failing", "(id) WHERE series IS NOT NULL AND last_error IS NOT NULL"),
    Index(
        "aiodefer_jobs_budget",
        '(budget, (state COLLATE "C"), priority DESC, due_at, id) WHERE budget IS NOT NULL',
    ),
    Index("aiodefer_outbox_key", "(left(key, 500))"),
    Index("aiodefer_runs_name", "(left(name, 500), ended_at, job_id, token) WHERE is_listed"),
    Index("aiodefer_runs_key", "(left(key, 500), ended_at, job_id, token) WHERE key IS NOT NULL"),
    Index(
        "aiodefer_runs_outcome",
        "(outcome, left(name, 500), ended_at, job_id, token)"
        " WHERE is_listed AND outcome <> 'succeeded'",
    ),
    Index("aiodefer_runs_unlisted", "(ended_at) WHERE NOT is_listed"),
    Index("aiodefer_budgets_idle", "(idle_at)"),
    Index("aiodefer_waitlists_budget", "(budget)"),
    Index("aiodefer_waitlists_task", "(task, visible_at)"),
    Index(
        "aiodefer_jobs_failed_key",
        "(left(key, 500)) WHERE key IS NOT NULL AND state = 'failed'",
    ),
    Index("aiodefer_jobs_failed", "(coalesce(failed_at, 0), id) WHERE state = 'failed'"),
    Index("aiodefer_jobs_children", "(parent_id) WHERE parent_id IS NOT NULL"),
    Index("aiodefer_steps_gathers", "(job_id) WHERE kind = 'gather' AND state = 'waiting'"),
    Index("aiodefer_jobs_paused", "(due_at, id) WHERE is_paused"),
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
]

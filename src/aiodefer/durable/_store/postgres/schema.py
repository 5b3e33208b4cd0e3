"""PostgreSQL's parts: the shared ones, and its own. What has been released never changes."""

import re
from importlib.resources import files

from aiodefer.durable._store.layout import Layout
from aiodefer.durable._store.schema import COLUMNS, CREATE_JOBS, INDEXES, TABLES

_FUNCTIONS = re.finditer(
    r"^CREATE FUNCTION (\w+).*?\$\$(?=;$)",
    files(__package__).joinpath("functions.sql").read_text("utf-8"),
    re.MULTILINE | re.DOTALL,
)

POSTGRES = Layout(
    first_release=[
        "CREATE TABLE aiodefer_schema (version integer PRIMARY KEY)",
        CREATE_JOBS,
        "CREATE SEQUENCE aiodefer_job_ids OWNED BY aiodefer_jobs.id",
        "CREATE INDEX aiodefer_jobs_visible ON aiodefer_jobs (visible_at, id)"
        " WHERE visible_at IS NOT NULL",
        # A whole key can be 4,000 bytes, which is more than an index entry holds.
        "CREATE INDEX aiodefer_jobs_key ON aiodefer_jobs (left(key, 500))"
        " WHERE key IS NOT NULL AND state <> 'failed'",
        "INSERT INTO aiodefer_schema VALUES (1)",
    ],
    new_id="left(encode(sha256(concat(random(), clock_timestamp())::bytea), 'hex'), 32)",
    tables={
        "aiodefer_store": (
            "(id text PRIMARY KEY, migration integer NOT NULL, build_began_at timestamptz)"
        ),
        "aiodefer_outbox": (
            '(id bigint PRIMARY KEY, key text COLLATE "C" NOT NULL, request text NOT NULL)\n'
            "WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000)"
        ),
        **TABLES,
    },
    columns=COLUMNS,
    indexes=INDEXES,
    functions={found[1]: found[0] for found in _FUNCTIONS},
)

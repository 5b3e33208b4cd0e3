"""Finding the series among the jobs."""

from aiodefer.durable._rules.row import Row
from aiodefer.durable._store.statements import Statements

# Whether a live series' last attempt failed, even if a retry is to come.
HAS_FAILED = """series IS NOT NULL AND last_error IS NOT NULL AND last_error <> '[interrupted]'
    AND state IN ('pending', 'running')"""
# Whether a series' last slot failed. `last_error` is that of the last attempt. Once a slot has had
# one, only the history can tell how the slot before it ended. Without that, a series that retries
# would seem to keep recovering.
IS_FAILING = f"""{HAS_FAILED}
    AND (attempts = CASE state WHEN 'running' THEN 1 ELSE 0 END OR 'failed' = (
        SELECT outcome FROM aiodefer_runs AS run WHERE job_id = aiodefer_jobs.id
        AND run.slot_at <> coalesce(aiodefer_jobs.run_now_at, aiodefer_jobs.slot_at)
        ORDER BY job_id DESC, run.token DESC LIMIT 1))"""


def failing_series(statements: Statements, limit: int, *, by_attempt: bool = False) -> list[Row]:
    """The first of the series whose last slot failed, or with `by_attempt` their last attempt."""
    # An attempt that has left at a wait did not fail, though its row keeps any earlier error.
    is_awake = f"{statements.column('aiodefer_jobs', 'waits_for')} IS NULL"
    condition = f"{HAS_FAILED} AND ({is_awake} OR {IS_FAILING})" if by_attempt else IS_FAILING
    return statements.select(f"{condition} ORDER BY id LIMIT :limit", "preview", limit=limit)()


def soonest_series(statements: Statements, limit: int) -> list[Row]:
    """The series whose slots are soonest."""
    return statements.select(
        "series IS NOT NULL AND state NOT IN ('finished', 'cancelled')"
        " ORDER BY slot_at LIMIT :limit",
        "preview",
        limit=limit,
    )()

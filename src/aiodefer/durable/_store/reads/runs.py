"""Reading the history."""

from collections.abc import Sequence

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.runs import RunFilter, RunRow
from aiodefer.durable._store.sql import MAX_INTEGER, RUN_COLUMNS, as_text, is_time
from aiodefer.durable._store.statements import Statements

from .counts import ROWS_PER_STEP, TimeSpans

_NEWEST_FIRST = "DESC, job_id DESC, token DESC LIMIT :limit"


def list_runs(statements: Statements, wanted: RunFilter, limit: int) -> list[RunRow]:
    """The newest runs that match."""
    if wanted.id is not None and abs(wanted.id) > MAX_INTEGER:
        return []
    values = wanted._asdict() | {"limit": min(limit, MAX_INTEGER)}
    # No index can take these but the one that is chosen below.
    given = [each for each in ("name", "key", "outcome") if values[each] is not None]
    where = ["is_listed", *(f"{each} || '' = :{each}" for each in given)]
    ended_at = "ended_at"
    if wanted.id is not None:
        where.append("job_id = :id")
        ended_at = "ended_at + 0"
    elif wanted.key is not None:
        where.append(statements.has_text("key", ":key"))
    else:
        if wanted.name is not None:
            where.append(statements.has_text("name", ":name"))
        if wanted.outcome not in (None, "succeeded"):
            where.append("outcome = :outcome AND outcome <> 'succeeded'")
    if wanted.after is not None:
        where.append(f"({ended_at}, job_id, token) < (:ended_at, :job_id, :token)")
        values |= zip(("ended_at", "job_id", "token"), wanted.after, strict=True)
    select = f"SELECT {RUN_COLUMNS} FROM aiodefer_runs WHERE {' AND '.join(where)}"
    found = statements.query(f"{select} ORDER BY {ended_at} {_NEWEST_FIRST}", **values)
    return list(map(RunRow._make, found))


def last_outcomes(
    statements: Statements, keys: Sequence[str], limit: int
) -> list[list[tuple[str, Micros]]]:
    """For each key, how its latest runs ended and when, newest first."""
    select = f"""SELECT outcome, ended_at FROM aiodefer_runs
        WHERE is_listed AND {statements.has_text("key", ":key")} AND {is_time("ended_at + 0")}
        ORDER BY ended_at DESC LIMIT :limit"""
    return [found() for found in [statements.ask(select, key=key, limit=limit) for key in keys]]


def count_losses(statements: Statements, since: Micros) -> tuple[dict[str, int], dict[str, int]]:
    """By task: how many runs have expired, and how many series have ended with a failed run.

    Neither leaves a failed job behind. Only the newest `ROWS_PER_STEP` of each outcome are read.
    """

    def count(outcome: str, condition: str) -> dict[str, int]:
        found = statements.query(
            f"""SELECT name, count(*) FROM (SELECT name, job_id, slot_at, is_final
                FROM aiodefer_runs WHERE is_listed AND outcome = :outcome
                AND outcome <> 'succeeded' AND ended_at >= :since
                ORDER BY ended_at {_NEWEST_FIRST}) AS lost WHERE {condition} GROUP BY name""",
            outcome=outcome,
            since=since,
            limit=ROWS_PER_STEP,
        )
        return {as_text(name): runs for name, runs in found}

    # Once its row has gone, only a second slot tells a series from a failed job that was deleted.
    ended_a_series = """is_final AND coalesce(
        (SELECT state = 'finished' FROM aiodefer_jobs WHERE id = lost.job_id),
        (SELECT true FROM aiodefer_runs AS run
            WHERE run.job_id = lost.job_id AND run.slot_at <> lost.slot_at LIMIT 1))"""
    return count("expired", "true"), count("failed", ended_a_series)


def tally_runs(
    statements: Statements, spans: TimeSpans, before: Micros
) -> tuple[list[tuple[int, int, int]], Micros]:
    """Count one step back from `before`: each span's runs and failures, and where it stopped."""
    runs = "FROM aiodefer_runs WHERE is_listed AND ended_at < :before AND ended_at >= :since"
    edge = statements.query(
        f"SELECT CAST(ended_at AS bigint) {runs}"
        " ORDER BY aiodefer_runs.ended_at DESC LIMIT 1 OFFSET :step",
        before=before,
        since=spans.start,
        step=ROWS_PER_STEP,
    )
    reached = edge[0][0] if edge else spans.start
    cells = statements.query(
        "SELECT CAST((ended_at - :start) / :width AS bigint), count(*),"
        f" count(CASE WHEN outcome = 'failed' THEN 1 END) {runs} GROUP BY 1",
        before=before,
        since=reached,
        start=spans.start,
        width=spans.width,
    )
    return cells, reached

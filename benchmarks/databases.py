"""Throwaway databases for the durable cases, with commits that reach the disk."""

import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

# How a run hands its cluster down to the entrants' processes.
_CLUSTER = "AIODEFER_BENCH_CLUSTER"

_SQLITE = "sqlite:///"


@contextmanager
def shared_cluster() -> Iterator[None]:
    """Start one PostgreSQL for this process and its children, unless there is one already."""
    with ExitStack() as stack:
        if _CLUSTER not in os.environ:
            from tests.durable.cluster import Cluster

            # Without PostgreSQL, only the entrants that need it fail.
            with suppress(FileNotFoundError):
                os.environ[_CLUSTER] = stack.enter_context(Cluster(fsync=True)).url()
                stack.callback(os.environ.pop, _CLUSTER)
                print(f"\nPostgreSQL {_server_version()}, SQLite {sqlite3.sqlite_version}.")
        yield


@contextmanager
def new_sqlite_database() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="aiodefer-bench-") as directory:
        yield f"{_SQLITE}{Path(directory, 'jobs.db')}"


@contextmanager
def new_postgres_database() -> Iterator[str]:
    if (cluster := os.environ.get(_CLUSTER)) is None:
        raise FileNotFoundError("PostgreSQL's initdb and postgres are not installed")
    name = f"bench_{os.getpid()}"
    with _connect(cluster) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield f"postgresql://{urlsplit(cluster).netloc}/{name}?{urlsplit(cluster).query}"
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def across_network(url: str):
    """A relay to this PostgreSQL database that takes 1 ms each way. Connect to its `url`."""
    from tests.durable.relay import Relay

    return Relay(url, delay=0.001)


def copy_only_job(url: str, copies: int, *, step: int = 1000) -> None:
    """Copy the one row of an aiodefer store, each copy due `step` microseconds after the last.

    Storing a million jobs through the API would take longer than all the measuring. The copies
    get negative ids, so that they are older than any job to come and collide with none. If the
    row has a key, each copy has one of its own.
    """
    with _connect(url) as connection:
        columns = connection.execute("SELECT * FROM aiodefer_jobs").description
        changed = {name: f"{name} + n * {step}" for name in ("due_at", "visible_at")}
        changed["id"] = f"n - {copies + 1}"
        changed["key"] = "key || ':' || n"
        values = ", ".join(changed.get(column[0], column[0]) for column in columns)
        connection.execute(
            f"{_numbers(copies)} INSERT INTO aiodefer_jobs"
            f" SELECT {values} FROM aiodefer_jobs, numbers WHERE n <= {copies}"
        )


def copy_only_sleeper(url: str, copies: int) -> None:
    """As `copy_only_job`, for a job in a `steps.sleep`. Each copy gets the job's steps too."""
    step = 1000
    copy_only_job(url, copies, step=step)
    with _connect(url) as connection:
        columns = connection.execute("SELECT * FROM aiodefer_steps").description
        changed = {"job_id": f"n - {copies + 1}", "until": f"until + n * {step}"}
        values = ", ".join(changed.get(column[0], column[0]) for column in columns)
        connection.execute(
            f"{_numbers(copies)} INSERT INTO aiodefer_steps"
            f" SELECT {values} FROM aiodefer_steps, numbers WHERE n <= {copies}"
        )


def count_steps(url: str) -> int:
    with _connect(url) as connection:
        return connection.execute("SELECT count(*) FROM aiodefer_steps").fetchone()[0]


def rename_jobs(url: str, name: str) -> None:
    with _connect(url) as connection:
        connection.execute(f"UPDATE aiodefer_jobs SET name = '{name}'")


def has_due_jobs(url: str) -> bool:
    """Whether any job is running, or could be claimed, within the next ten minutes."""
    soon = int((time.time() + 600) * 1e6)
    with _connect(url) as connection:
        select = f"SELECT min(visible_at) < {soon} FROM aiodefer_jobs WHERE visible_at IS NOT NULL"
        return bool(connection.execute(select).fetchone()[0])


def add_old_runs(url: str, name: str, count: int) -> None:
    """Give a task a history that is a month old, a millisecond between runs."""
    time_of_run = f"{int((time.time() - 30 * 86_400) * 1e6)} + n * 1000"
    with _connect(url) as connection:
        connection.execute(
            f"{_numbers(count)} INSERT INTO aiodefer_runs (job_id, token, attempt, name, outcome,"
            " worker, is_final, is_listed, slot_at, started_at, ended_at)"
            f" SELECT n - {count + 1}, 1, 1, '{name}', 'succeeded', 'host:12345:abcdef', true,"
            f" true, {time_of_run}, {time_of_run}, {time_of_run} FROM numbers"
        )


def vary_runs(url: str, *, tasks: int, failing_every: int) -> None:
    """Deal the runs of `add_old_runs` out among that many tasks, and have some of them fail."""
    with _connect(url) as connection:
        connection.execute(
            f"UPDATE aiodefer_runs SET name = name || (job_id % {tasks}),"
            f" outcome = CASE job_id % {failing_every} WHEN 0 THEN 'failed' ELSE outcome END"
        )


def count_runs(url: str) -> tuple[int, int]:
    """How many runs `add_old_runs` has left in the history, and how many others it holds."""
    with _connect(url) as connection:
        old, total = connection.execute(
            "SELECT count(CASE WHEN job_id < 0 THEN 1 END), count(*) FROM aiodefer_runs"
        ).fetchone()
    return old, total - old


@contextmanager
def counting_updates(url: str) -> Iterator[Callable[[], int]]:
    """Gives a function that says how many updates the rows of `aiodefer_jobs` have had since."""
    count, trigger = "UPDATE updates SET n = n + 1;", "CREATE TRIGGER counter AFTER UPDATE"
    with _connect(url) as connection:
        connection.execute("CREATE TABLE updates AS SELECT 0 AS n")
        if url.startswith(_SQLITE):
            connection.execute(f"{trigger} ON aiodefer_jobs BEGIN {count} END")
        else:
            connection.execute(
                "CREATE FUNCTION count_update() RETURNS trigger LANGUAGE plpgsql"
                f" AS $$ BEGIN {count} RETURN NULL; END $$;"
                f" {trigger} ON aiodefer_jobs FOR EACH ROW EXECUTE FUNCTION count_update()"
            )
        yield lambda: connection.execute("SELECT n FROM updates").fetchone()[0]


def _numbers(count: int) -> str:
    return (
        "WITH RECURSIVE numbers (n) AS (SELECT CAST(1 AS bigint)"
        f" UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})"
    )


def finish_housekeeping(url: str) -> None:
    """Do now what filling a database would otherwise leave to happen under the stopwatch."""
    with _connect(url) as connection:
        if url.startswith(_SQLITE):
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        else:
            connection.execute("VACUUM ANALYZE")
            connection.execute("CHECKPOINT")


def slow_down_flushes(url: str) -> None:
    """Add 30 ms to each flush, for new connections to this PostgreSQL database."""
    with _connect(url) as connection:
        for setting in ("commit_delay = 30000", "commit_siblings = 0"):
            connection.execute(f"ALTER DATABASE {connection.info.dbname} SET {setting}")


@contextmanager
def hold_snapshot(url: str) -> Iterator[None]:
    """Keep PostgreSQL's vacuum from removing any row that dies meanwhile, as a dump does."""
    with _connect(url) as connection:
        connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        yield


def _connect(url: str):
    if url.startswith(_SQLITE):
        return closing(sqlite3.connect(url.removeprefix(_SQLITE), isolation_level=None))
    import psycopg

    return psycopg.connect(url, autocommit=True)


def _server_version() -> str:
    with _connect(os.environ[_CLUSTER]) as connection:
        return connection.info.parameter_status("server_version").split()[0]

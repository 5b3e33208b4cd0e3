"""A store beside other work: it overwrites nothing, and burdens neither callers nor itself."""

import sqlite3
from contextlib import closing

import anyio
import psycopg
import pytest

from aiodefer import Limit
from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._rules.turn import MAX_TURN_BYTES
from aiodefer.durable._store.postgres import statements as postgres_statements
from aiodefer.durable._store.sqlite.store import SqliteStore
from aiodefer.durable._store.turn.turn import take_turn

from .support import ONE_LOOP, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]

SETTINGS = "SELECT name, setting FROM pg_settings WHERE name !~ '^plpgsql'"
NOTIFY_LOCKS = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid::integer = -10"


def set_ids_back(db):
    restart = "ALTER SEQUENCE aiodefer_job_ids RESTART"
    db.execute("UPDATE aiodefer_job_ids SET last_id = 0" if db.kind == "sqlite" else restart)


@pytest.mark.parametrize("way", ["own", "many", "caller's", "caller's, with a key"])
@pytest.mark.parametrize("have_run", [False, True])
async def test_ids_that_were_set_back_are_moved_on(db, jobs, clock, caplog, way, have_run):
    note, _ = recorder(jobs, clock)
    for number in range(3):
        await jobs.schedule(0 if have_run else 60, note, number)
    async with jobs:
        await clock.advance(1)
    before = await jobs.jobs()
    set_ids_back(db)
    for number in range(2):
        if way == "own":
            await jobs.schedule(90, note, "new")
        elif way == "many":
            await jobs.schedule_many(90, note, [("new",)])
        else:
            with closing(db.connect()) as connection:
                key = f"k{number}" if "key" in way else None
                jobs.schedule_blocking(90, note, "new", key=key, connection=connection)
    *old, first, second = await jobs.jobs()
    assert (old, first.args, second.args) == (before, ("new",), ("new",))
    assert 3 < first.id < second.id
    assert "caller" in way or "was set back" in caplog.text


async def test_a_serializable_caller_gets_no_id_that_is_in_use(postgres, clock):
    jobs = DurableScheduler(postgres.url, clock=clock)
    note, _ = recorder(jobs, clock)
    await jobs.schedule_many(60, note, [()] * 3)
    set_ids_back(postgres)
    with psycopg.connect(postgres.url) as connection:
        connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        job = jobs.schedule_blocking(60, note, key="k", connection=connection)
    assert (await jobs.find(job.id)).key == "k"


async def test_a_role_that_cannot_move_the_ids_on_is_told_how(postgres, clock):
    owner, role = DurableScheduler(postgres.url, clock=clock), f"role_{postgres.schema}"
    await owner.schedule_many(60, recorder(owner, clock)[0], [()] * 3)
    postgres.execute(
        f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA {postgres.schema} TO {role};"
        f"GRANT ALL ON ALL TABLES IN SCHEMA {postgres.schema} TO {role};"
        f"GRANT USAGE ON aiodefer_job_ids TO {role}"
    )
    jobs = DurableScheduler(f"{postgres.url}%20-crole%3D{role}", clock=clock)
    note, _ = recorder(jobs, clock)
    set_ids_back(postgres)
    with pytest.raises(StoreError, match=r"set back.*SELECT setval") as refusal:
        await jobs.schedule(60, note)
    postgres.execute(str(refusal.value).partition("run ")[2].partition(";")[0])
    assert (await jobs.schedule(60, note)).id == 4
    postgres.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


async def test_a_turn_is_bounded_in_bytes_and_keeps_every_lease(jobs, clock, monkeypatch, caplog):
    sizes, renewals, text = [], [], "x" * 400_000

    def slow_turn(store, turn):
        reply = take_turn(store, turn)
        sizes.append(sum(len(result.value or "") for result in turn.results))
        sizes.append(sum(len(claim.args) for claim in reply.claims))
        renewals.extend(reply.renewed)
        if turn.results:
            clock.jump(8)  # So that the results which wait would outlast their leases.
        return reply

    @jobs.task("echo", keep_result=True)
    async def echo(text: str) -> str:
        await clock.sleep(1)
        return text

    monkeypatch.setattr("aiodefer.durable._worker.worker.take_turn", slow_turn)
    await jobs.schedule_many(0, echo, [(text,)] * 25)
    async with jobs:
        await clock.advance(2)
        assert [run.outcome for run in await jobs.history()] == ["succeeded"] * 25
    assert MAX_TURN_BYTES / 2 < max(sizes) <= MAX_TURN_BYTES + len(text) + 4
    assert renewals
    assert all(renewals)
    assert caplog.records == []


async def test_one_open_transaction_notifies_and_the_others_are_heard_too(postgres):
    producer = DurableScheduler(postgres.url, worker=False)
    worker, ran = DurableScheduler(postgres.url, poll_interval=3600), []
    note = producer.task("note")(worker.task("note")(lambda label: ran.append(label)))
    async with worker, producer:
        await eventually(
            lambda: postgres.execute("SELECT 1 FROM pg_stat_activity WHERE query ~ '^LIS'")
        )
        with psycopg.connect(postgres.url) as first:
            producer.schedule_blocking(0, note, "first", connection=first)
            for key in (None, "k"):
                with psycopg.connect(postgres.url) as other:
                    producer.schedule_blocking(0, note, key, key=key, connection=other)
                    await anyio.sleep(0.02)
                    assert key not in ran
                    assert other.execute(NOTIFY_LOCKS).fetchall() == [(first.info.backend_pid,)]
                await eventually(lambda: key in ran)  # noqa: B023
        await eventually(lambda: "first" in ran)


@pytest.mark.parametrize("key", [None, "order"])
async def test_serializable_callers_with_unrelated_keys_both_commit(postgres, clock, key):
    jobs = DurableScheduler(postgres.url, clock=clock)
    note, _ = recorder(jobs, clock)
    await jobs.schedule_many(60, note, zip(range(50)), key=str)
    postgres.execute("VACUUM ANALYZE aiodefer_outbox, aiodefer_jobs")
    with psycopg.connect(postgres.url) as one, psycopg.connect(postgres.url) as other:
        for number, connection in enumerate((one, other)):
            connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            jobs.schedule_blocking(60, note, key=key and f"{key}:{number}", connection=connection)
    assert await jobs.count() == 52


async def test_a_callers_settings_are_as_they_were(postgres, clock):
    jobs = DurableScheduler(postgres.url, clock=clock)
    note, _ = recorder(jobs, clock)
    with psycopg.connect(postgres.url) as connection:
        connection.execute("SET LOCAL search_path = public")
        before = connection.execute(SETTINGS).fetchall()
        for key in (None, "k"):
            jobs.schedule_blocking(0, note, key=key, connection=connection)
        assert connection.execute(SETTINGS).fetchall() == before


async def test_stats_names_a_session_whose_snapshot_is_old(postgres, run, monkeypatch):
    jobs = DurableScheduler(postgres.url)
    note = jobs.task("note")(lambda: None)
    with closing(postgres.connect()) as report:
        report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        await jobs.schedule(60, note)
        assert "snapshot" not in (await anyio.to_thread.run_sync(run, "stats", postgres.url))[1]
        monkeypatch.setattr(postgres_statements, "_OLD_SECONDS", 0)
        _, out, _ = await anyio.to_thread.run_sync(run, "stats", postgres.url)
        assert f"pid {report.info.backend_pid} holds a snapshot that is" in out


@pytest.fixture
def steps(monkeypatch):
    """Grows with the work that SQLite does for any store."""
    steps, connect = [], SqliteStore._connect

    def connect_and_count(store):
        inode = connect(store)
        store._connection.set_progress_handler(lambda: steps.append(None), 100)
        return inode

    monkeypatch.setattr(SqliteStore, "_connect", connect_and_count)
    return steps


async def test_the_work_for_a_group_does_not_grow_with_their_number(tmp_path, clock, steps):
    work = []
    for groups in (100, 800):
        jobs = DurableScheduler(tmp_path / f"{groups}.db", clock=clock, max_concurrency=10)
        note, runs = recorder(jobs, clock, limit=Limit("api", rate=1, per=100, by=int))
        await jobs.schedule_many(0, note, [*zip(range(groups))] * 2)
        async with jobs:
            await clock.advance(99)
            steps.clear()
            await clock.advance(2)
            work.append(len(steps) / groups)
        assert [group for _, group in runs] == [*range(groups)] * 2
    assert work[1] < 1.3 * work[0]


async def test_the_work_for_a_page_of_history_does_not_grow_with_the_tasks(sqlite, steps):
    jobs, work = DurableScheduler(sqlite.url), []
    await jobs.history()
    for tasks in (20, 2000):
        with closing(sqlite3.connect(sqlite.path)) as connection, connection:
            connection.executemany(
                "INSERT INTO aiodefer_runs (job_id, token, ended_at, slot_at, attempt, is_final,"
                " is_listed, name, outcome) VALUES (?, ?, ?, 0, 1, 1, 1, ?, 'failed')",
                [(n, tasks, n, f"task {n % tasks}") for n in range(2000)],
            )
        steps.clear()
        assert len(await jobs.history()) == len(await jobs.history(outcome="failed")) == 100
        work.append(len(steps))
    assert 0 < work[1] <= 1.2 * work[0]

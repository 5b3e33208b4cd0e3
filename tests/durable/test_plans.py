"""Every statement that PostgreSQL gets: its plan in a large store, and its fixed text."""

import json
import re
import uuid
from contextlib import closing
from datetime import timedelta

import anyio
import pytest

from aiodefer import Debounce, Every, Limit, Retry, Snooze
from aiodefer.durable import DurableScheduler, steps
from aiodefer.durable._admin import JobFilter, TimeSpans
from aiodefer.durable._steps.audit import _STEP_ROWS_PER_AUDIT
from aiodefer.durable._store.sqlite.store import SqliteStore
from aiodefer.testing import ManualClock

from .databases import Postgres, Sqlite
from .support import START

ROWS, SCALE = 20_000, 50  # So many rows, with the statistics of a million.
LARGE = [
    f"aiodefer_{each}" for each in ("jobs", "runs", "budgets", "waitlists", "steps", "children")
]
JIT_ABOVE_COST = 100_000
# `statistics()` says that it reads every row, and a worker's start checks each waitlist once.
MAY_SCAN = r"FROM aiodefer_jobs GROUP BY 1$|^SELECT digest, budget FROM aiodefer_waitlists"

FILL = f"""
INSERT INTO aiodefer_jobs (id, name, key, args, state, due_at, visible_at, token, attempts, lapses,
    may_retry, runs, is_behind, tag)
SELECT -n, 'other' || n % 5, 'key' || n, '[]', 'pending', 4e15 + n, 4e15 + n, 0, 0, 0, true, 0,
    false, 'tag' || n % 1000 FROM generate_series(1, {ROWS}) AS n;
INSERT INTO aiodefer_runs (job_id, token, ended_at, slot_at, attempt, is_final, is_listed, name,
    key, outcome)
SELECT -n, 1, 4e15 + n, 0, 1, true, true, 'other' || n % 500, 'key' || n, 'succeeded'
FROM generate_series(1, {ROWS}) AS n;
INSERT INTO aiodefer_budgets SELECT md5(n::text), '[]', 0, NULL, 4e15
FROM generate_series(1, {ROWS}) AS n;
UPDATE aiodefer_jobs SET has_steps = true WHERE id >= -{ROWS // 4};
UPDATE aiodefer_jobs SET waits_for = 'children', waits_on = 'step' WHERE id >= -400;
UPDATE aiodefer_jobs SET parent_id = id % 400 - 1, parent_step = 'step' WHERE id < -{ROWS // 2};
INSERT INTO aiodefer_steps (job_id, digest, name, kind, state, number, token, started_at, plan_size)
SELECT -1 - n % {ROWS // 4}, md5(n::text), 'step', CASE WHEN n < 400 THEN 'gather' ELSE 'run' END,
    CASE WHEN n < 400 THEN 'waiting' ELSE 'succeeded' END, n, 1, 0, 0
FROM generate_series(1, {ROWS}) AS n;
INSERT INTO aiodefer_children SELECT -1 - n % 400, -n, 'succeeded', 'null'
FROM generate_series(1, {ROWS}) AS n;
ALTER TABLE aiodefer_steps SET (autovacuum_enabled = false);
ALTER TABLE aiodefer_children SET (autovacuum_enabled = false);
ALTER TABLE aiodefer_jobs SET (autovacuum_enabled = false);
ALTER TABLE aiodefer_runs SET (autovacuum_enabled = false);
ANALYZE;
UPDATE pg_class SET reltuples = reltuples * {SCALE} WHERE relname ~ '^aiodefer';
"""


async def use_everything(db, seed):
    """Make each kind of call, with values that all depend on `seed`."""
    clock = ManualClock(START + timedelta(days=seed))
    options = {"lease": 20 + seed, "max_concurrency": 3 + seed, "on_error": lambda *_: None}
    jobs = DurableScheduler(db.url, clock=clock, history=500 + seed, **options)
    key, tag, count = f"key {seed}", f"tag {seed}", 30 + seed
    limit = Limit(f"limit {seed}", rate=1, per=seed, by=lambda number: number % 10)
    plain = jobs.task(f"plain {seed}")(lambda *_: None)
    limited = jobs.task(f"limited {seed}", limit=limit, priority=seed)(lambda number: None)
    broken = jobs.task(f"broken {seed}", retry=Retry(2))(lambda: 1 / 0)
    jobs.scheduled(Every(9 + seed), name=f"series {seed}")(lambda: 1 / 0)

    @jobs.task(f"slow {seed}", keep_result=True)
    async def slow(seconds: int) -> int:
        await clock.sleep(seconds)
        if seconds == 1:
            raise Snooze(900)
        return seconds

    async with jobs:
        await jobs.schedule_many(seed, limited, zip(range(count)), tag=tag)
        await jobs.schedule_many(seed, plain, [(str(seed) * 9000,)] * 3)
        await jobs.schedule_many(0, plain, [()] * count, key=lambda: key, on_conflict="queue")
        await jobs.schedule(Debounce(seed), plain, key=f"burst {seed}")
        await jobs.schedule(seed, plain, key=key, on_conflict="replace")
        failing = await jobs.schedule(0, broken)
        kept, snoozed, _ = [await jobs.schedule(0, slow, n, key=f"{n}") for n in (40, 1, 99)]
        with closing(db.connect()) as connection:
            jobs.schedule_blocking(seed, plain, connection=connection)
            jobs.schedule_blocking(seed, plain, key=f"theirs {seed}", connection=connection)
            jobs.cancel_blocking(f"theirs {seed}", connection=connection)
        await clock.advance(seed + 0.5)
        for call in (jobs.pause, jobs.run_now, jobs.resume, jobs.get):
            await call(f"series {seed}")
        await jobs.pause_task(f"plain {seed}")
        await jobs.resume_task(f"plain {seed}")
        page = await jobs.jobs(limit=seed)
        for wanted in ({}, {"tag": tag}, {"name": f"limited {seed}"}, {"state": "failed"}):
            await jobs.jobs(**wanted, limit=seed, after=page[0])
            if wanted:  # To count every job is to read every job.
                await jobs.count(**wanted)
        admin, now = jobs._admin, await jobs._admin.now()
        for wanted in (JobFilter(["pending"], key=key), JobFilter(["pending"], paused=True)):
            await admin.page_in_detail(wanted, None, count)
        await admin.page_in_detail(JobFilter(["pending"], tag=tag), None, count)
        await admin.figures(count)
        await admin.series(count)
        await admin.failing_series(count)
        await admin.count_losses(now)
        await admin.last_declared()
        await admin.children(kept.id, count)
        await admin.latest_steps(kept.id, seed, count)
        await admin.tally_step(seed, now, TimeSpans(now, seed, count))
        await admin.tally_runs(TimeSpans(now - 10**7, 10**6, count), now)
        await admin.last_outcomes([key], count)
        await jobs.statistics()
        await jobs.workers()
        await jobs.explain(snoozed.id)
        await jobs.cancel("99", interrupt=True)
        await clock.advance(60)
        assert await jobs.result(kept.id) == 40
        await jobs.find(kept.id)
        [run] = await jobs.history(limit=1)
        for wanted in ({"id": kept.id}, {"key": key}, {"name": f"slow {seed}"}, {}):
            await jobs.history(**wanted, limit=seed, after=run)
            await jobs.history(**wanted, limit=seed, outcome="failed")
        assert await jobs.retry(failing.id)
        await jobs.retry_all(spread=seed)
        await jobs.delete_all(state="pending", tag=tag)
        await jobs.delete(snoozed.id)
        await jobs.cancel(f"series {seed}")
        await clock.advance(1000)
        await jobs.delete_all(state="failed")
    await use_steps(db, seed, clock)


async def use_steps(db, seed, clock):
    jobs = DurableScheduler(db.url, clock=clock, on_error=lambda *_: None)
    keys, broken = [f"flow {seed} {n}" for n in range(4)], {1}

    @jobs.task(f"child {seed}")
    async def child(number: int) -> int:
        await steps.sleep(f"rest {seed}", number)
        if number in broken:
            raise OSError
        return number

    @jobs.task(f"parent {seed}", keep_result=True)
    async def parent(seconds: int) -> list[int]:
        await steps.run(f"run {seed}", lambda: seed)
        await steps.receive(f"early {seed}")
        await steps.receive(f"late {seed}", timeout=100 + seed)
        return await steps.gather(f"all {seed}", child, zip([1, *[seconds] * seed]))

    async with jobs:
        done, _, gone, stranded = [
            await jobs.schedule(0, parent, 2 if key == keys[0] else 900, key=key) for key in keys
        ]
        for key in keys:
            await jobs.send(key, f"early {seed}", seed)
        await clock.advance(1)
        with closing(db.connect()) as connection:
            jobs.send_blocking(keys[0], f"unwanted {seed}", seed, connection=connection)
        for key in keys:
            await jobs.send(key, f"late {seed}", seed)
        await clock.advance(5)
        assert len(await jobs.steps(done.id)) == 4
        await jobs.explain(stranded.id)
        broken.clear()
        assert await jobs.retry(done.id)
        assert await jobs.cancel(keys[1])
        # Work for the audit. These statements have no value in their text either.
        with closing(db.connect()) as connection:
            mark = "?" if db.kind == "sqlite" else "%s"
            connection.execute(f"DELETE FROM aiodefer_jobs WHERE id = {mark}", [gone.id])
            connection.execute(f"DELETE FROM aiodefer_jobs WHERE parent_id = {mark}", [stranded.id])
        for _ in range(6):
            await clock.advance(30)
        assert await jobs.result(done.id) == [1, *[2] * seed]
        assert (await jobs.find(stranded.id)).state == "failed"
        await jobs.delete_all(state="failed")
        assert await jobs.count(name=f"child {seed}") == 0


@pytest.fixture(scope="module")
def plans(cluster):
    """What the server has logged of each statement, functions' too, for each of two seeds."""
    server, name = Postgres(cluster.url()), f"test_{uuid.uuid4().hex}"
    server.execute(f"CREATE DATABASE {name}")
    db, log, found = Postgres(cluster.url(name)), cluster.directory / "log", []
    anyio.run(DurableScheduler(db.url).workers)
    db.execute(FILL)
    settings = "min_duration=0 format=json analyze=on timing=off nested_statements=on settings=on"
    for setting in settings.split():
        server.execute(f"ALTER DATABASE {name} SET auto_explain.log_{setting}")
    server.execute(f"ALTER DATABASE {name} SET session_preload_libraries = auto_explain")
    for seed in (2, 3):
        start = log.stat().st_size
        anyio.run(use_everything, db, seed)
        text = log.read_bytes()[start:].decode()
        found.append(
            [json.loads(each) for each in re.findall(r"plan:\n(\t\{.*?\n\t\})", text, re.S)]
        )
    server.execute(f"DROP DATABASE {name} WITH (FORCE)")
    return found


def nodes_of(plan):
    yield plan
    for child in plan.get("Plans", ()):
        yield from nodes_of(child)


def test_no_statement_reads_a_large_table_whole_or_starts_the_jit(plans):
    faults = set()
    for each in plans[0]:
        text, plan = each["Query Text"], each["Plan"]
        if plan["Total Cost"] > JIT_ABOVE_COST and each["Settings"].get("jit") != "off":
            faults.add(("JIT", text))
        # An audit reads the next part of the steps, which is as long however many there are.
        most = _STEP_ROWS_PER_AUDIT if text.endswith("AS owners") else ROWS / 5
        for node in nodes_of(plan):
            read = node["Actual Rows"] + node.get("Rows Removed by Filter", 0)
            is_scan = node["Node Type"] == "Seq Scan" or read * node["Actual Loops"] > most
            if is_scan and node.get("Relation Name") in LARGE and not re.search(MAY_SCAN, text):
                faults.add((f"{node['Node Type']} {node.get('Index Name')}", text))
    assert len({each["Query Text"] for each in plans[0]}) > 80
    assert faults == set()


def values_in(texts, other_texts):
    """Pairs of statements that differ only in their numbers or quoted text."""
    by_shape = {}
    for text in {*texts, *other_texts}:
        by_shape.setdefault(re.sub(r"(?<![\w$])-?\d+(, -?\d+)*", "0", text), set()).add(text)
    varying = [same for same in by_shape.values() if same - {*texts} and same - {*other_texts}]
    return varying + [text for text in texts if re.search(r"'[^']*[a-z] 2[^']*'", text)]


def test_no_text_that_postgres_gets_holds_a_value(plans):
    assert values_in(*({each["Query Text"] for each in logged} for logged in plans)) == []


def test_no_text_that_sqlite_gets_holds_a_value(tmp_path, monkeypatch):
    texts, execute = [], SqliteStore._execute

    def noting(store, sql, *parameters):
        texts[-1].add(sql)
        return execute(store, sql, *parameters)

    monkeypatch.setattr(SqliteStore, "_execute", noting)
    for seed in (2, 3):
        texts.append(set())
        anyio.run(use_everything, Sqlite(tmp_path / f"{seed}.db"), seed)
    assert len(texts[0]) > 80
    # Python 3.12.0 to 3.12.3 take `?1` for a named parameter, and warn at each use.
    assert [text for text in texts[0] if re.search(r"\?\d", text)] == []
    assert values_in(*texts) == []
    assert values_in({"LIMIT 2"}, {"LIMIT 3"}) != []

"""What only a store has to get right about limits, priorities, queued keys and steering."""

import time
from collections import Counter
from itertools import product

import anyio
import pytest

from aiodefer import Every, Limit, Snooze, current_run
from aiodefer.durable import DurableScheduler, JobFailedError
from aiodefer.durable._rules.limits import budget_digest
from aiodefer.durable._rules.rowset import RowSet
from aiodefer.durable._store.statements import Statements

from ..scheduler.support import Gate
from .support import ONE_LOOP, PATIENCE, at, elapsed, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]

ONE = Limit("one", concurrency=1)
HOURLY = Limit("hourly", rate=1, per=3600)


def count_parked(db):
    condition = "state = 'pending' AND budget IS NOT NULL AND visible_at IS NULL"
    return db.execute(f"SELECT count(*) FROM aiodefer_jobs WHERE {condition}")[0][0]


async def test_a_full_group_is_parked_and_delays_no_other(deploy, clock, db):
    jobs = deploy(max_concurrency=2)
    note, runs = recorder(jobs, clock, limit=Limit("host", rate=1, per=60, by=lambda host: host))
    await jobs.schedule_many(0, note, [("busy",)] * 2500 + [("quiet",)])
    async with jobs:
        await clock.advance(0)
        assert count_parked(db) == 2499
        await clock.advance(60)

    assert runs == [(0, "busy"), (0, "quiet"), (60, "busy")]


@pytest.mark.parametrize("limit", [None, Limit("renamed", rate=9), Limit("hourly", rate=9)])
async def test_a_deploy_that_eases_a_limit_frees_its_jobs_at_once(deploy, clock, limit):
    old, new = deploy(), deploy()
    note, _ = recorder(old, clock, limit=HOURLY)
    _, runs = recorder(new, clock, limit=limit)
    await old.schedule_many(0, note, zip(range(4)))
    async with old:
        await clock.advance(1)
    async with new:
        await clock.advance(0)

    assert runs == [(1, 1), (1, 2), (1, 3)]


async def test_rows_from_before_the_limit_are_one_group(deploy, clock):
    old, new = deploy(worker=False), deploy()
    note, _ = recorder(old, clock)
    _, runs = recorder(new, clock, takes=1, limit=Limit("host", concurrency=1, by=str))
    await old.schedule_many(0, note, zip("ab"))
    async with new:
        await clock.advance(2)

    assert runs == [(0, "a"), (1, "b")]


async def test_a_limit_can_lose_its_by_and_get_it_back(deploy, clock):
    plain, grouped = deploy(), deploy()
    ungrouped, _ = recorder(plain, clock, limit=Limit("host", rate=1, per=10))
    note, runs = recorder(grouped, clock, limit=Limit("host", rate=1, per=10, by=str))
    await grouped.schedule_many(0, note, zip("ab"))
    async with plain:
        await clock.advance(1)
    await plain.schedule_many(0, ungrouped, zip("cd"))
    async with grouped:
        with anyio.fail_after(PATIENCE):
            await clock.advance(20)

    assert runs == [(1, "b"), (10, "c"), (20, "d")]


async def test_workers_of_different_queues_share_a_group_in_order(deploy, clock):
    workers, runs = [deploy(queues=["a"]), deploy(queues=["b"])], []
    for jobs in workers:
        tasks = {}
        for name in "ab":

            @jobs.task(name, limit=ONE, queue=name)
            async def task(number: int):
                runs.append((elapsed(clock), number))
                await clock.sleep(10)

            tasks[name] = task
    async with workers[0], workers[1]:
        for number, name in enumerate("aabab"):
            await jobs.schedule(0, tasks[name], number)
            await clock.advance(0)
        await clock.advance(50)

    assert runs == [(0, 0), (10, 1), (20, 2), (30, 3), (40, 4)]


async def test_jobs_that_no_worker_serves_do_not_stall_their_group(deploy, clock):
    gone, jobs = deploy(), deploy()
    lost, _ = recorder(gone, clock, "lost", limit=ONE)
    note, runs = recorder(jobs, clock, takes=10, limit=ONE)
    async with jobs:
        await jobs.schedule(0, note, 0)
        await clock.advance(1)
        async with gone:
            await gone.schedule(0, lost)
            await clock.advance(1)
        await jobs.schedule_many(0, note, [(1,), (2,)])
        await clock.advance(40)

    assert runs == [(0, 0), (12, 1), (22, 2)]


async def test_a_lapsed_job_waits_its_turn_in_a_full_group(jobs, clock, db):
    note, runs = recorder(jobs, clock, takes=10, limit=ONE)
    await jobs.schedule(0, note, "lapsed", key="k")
    db.execute(
        "UPDATE aiodefer_jobs SET state = 'running', token = 1, attempts = 1,"
        " visible_at = due_at + 1000000"
    )
    await jobs.schedule(0, note, "other")
    async with jobs:
        await clock.advance(20)

    assert runs == [(0, "other"), (10, "lapsed")]
    ends = [(run.outcome, run.attempt) for run in await jobs.history(key="k")]
    assert ends == [("succeeded", 2), ("lapsed", 1)]


async def test_an_idle_group_is_forgotten_and_a_held_one_is_not(jobs, clock, db):
    @jobs.task("fetch", limit=Limit("host", rate=5, by=str))
    async def fetch(host: str):
        if host == "angry":
            raise Snooze(at(5000), hold_limit=True)

    await jobs.schedule_many(0, fetch, [("calm",), ("angry",)])
    async with jobs:
        await clock.advance(1000)
        await clock.advance(0)
        assert len(db.execute("SELECT * FROM aiodefer_budgets")) == 1

    assert [run.outcome for run in await jobs.history()] == ["snoozed", "succeeded"]


async def test_a_start_forgets_the_waitlist_of_a_task_that_is_gone(deploy, clock, db):
    old, new = deploy(), deploy()
    for name in ("deleted", "kept"):
        note, runs = recorder(old, clock, name, limit=HOURLY)
        await old.schedule_many(0, note, zip("ab"))
    async with old:
        await clock.advance(0)
    assert await new.delete_all(state="pending", name="deleted") == 1
    async with new:
        assert len(db.execute("SELECT * FROM aiodefer_waitlists")) == 1
    async with old:
        await clock.advance(7200)

    assert runs == [(3600, "a"), (7200, "b")]


async def test_a_thread_keeps_its_place_past_its_timeout(deploy, clock, db):
    jobs, gate = deploy(), Gate()
    jobs.task("stuck", limit=ONE, timeout=1)(stuck := lambda: gate())
    note, runs = recorder(jobs, clock, limit=ONE)
    async with jobs:
        await jobs.schedule(0, stuck)
        await eventually(gate.entered.is_set)
        clock.jump(2)
        await jobs.schedule(0, note)
        await eventually(lambda: count_parked(db) == 1)
        assert runs == []
        gate.open()
        await eventually(lambda: runs)


async def test_a_stored_job_follows_its_task_to_another_queue(deploy, clock):
    old, left, joined = deploy(worker=False), deploy(queues=["mail"]), deploy(queues=["bulk"])
    note, _ = recorder(old, clock, queue="mail")
    recorder(left, clock, "other", queue="mail")
    _, left_runs = recorder(left, clock, queue="bulk")
    _, runs = recorder(joined, clock, queue="bulk")
    await old.schedule(0, note)
    for jobs in (left, joined):
        async with jobs:
            await clock.advance(5)

    assert (left_runs, runs) == ([], [(5,)])


async def test_the_pause_of_a_task_lasts_through_a_restart_and_a_declaration(deploy, clock):
    runs = []

    async def tick():
        runs.append(elapsed(clock))

    await deploy(worker=False).pause_task("tick")
    for period in (10, 20):
        jobs = deploy()
        jobs.scheduled(Every(period), name="tick")(tick)
        async with jobs:
            await clock.advance(50)
    async with jobs:
        await jobs.resume_task("tick")
        await clock.advance(10)

    assert runs == [100, 110]


async def test_a_pause_holds_a_row_that_an_older_release_has_made_visible(jobs, clock, db):
    note, runs = recorder(jobs, clock)
    await jobs.schedule(0, note, key="k")
    await jobs.pause("k")
    db.execute("UPDATE aiodefer_jobs SET visible_at = due_at")
    async with jobs:
        await clock.advance(5)
        await jobs.resume("k")
        await clock.advance(0)

    assert runs == [(5,)]


async def test_an_urgent_job_is_in_the_next_claim(deploy, clock):
    jobs = deploy(max_concurrency=2)
    bulk, runs = recorder(jobs, clock, "bulk", takes=1)
    other, urgent_runs = recorder(jobs, clock, "other", takes=1)
    await jobs.schedule_many(0, bulk, zip(range(50)))
    async with jobs:
        await clock.advance(0.5)
        await jobs.schedule(0, other, priority=1)
        await clock.advance(0.5)
        await jobs.stop("cancel")

    assert urgent_runs == [(1,)]
    assert runs == [(0, 0), (0, 1), (1, 2)]


@pytest.mark.parametrize("key", ["k", "k" * 600])
async def test_a_long_queue_keeps_its_order_and_is_read_at_its_ends(jobs, clock, monkeypatch, key):
    note, runs = recorder(jobs, clock, takes=1)
    for neighbour in (key[:-1], key + "k"):
        await jobs.schedule(1000, note, key=neighbour)
    await jobs.schedule_many(0, note, zip(range(19)), key=lambda _: key, on_conflict="queue")
    sizes, close = [], RowSet.close
    monkeypatch.setattr(
        RowSet, "close", lambda rows: sizes.append(len(rows._before)) or close(rows)
    )
    await jobs.schedule(0, note, 19, key=key, on_conflict="queue")
    async with jobs:
        await clock.advance(9.5)
        assert max(sizes) == 5 or len(key) > 500
        assert await jobs.cancel(key) is False
        await clock.advance(20)

    assert runs == [(number, number) for number in range(10)]
    assert len(await jobs.jobs()) == 2


async def test_an_extra_run_keeps_its_slot_through_a_release(deploy, clock):
    slots = []
    for jobs in (first := deploy(), deploy()):

        @jobs.scheduled(Every(100, first=100, times=1), name="tick")
        async def tick():
            slots.append(current_run().slot_at)
            await clock.sleep(5)

    async with first:
        await clock.advance(10)
        assert await first.run_now("tick")
        await clock.advance(1)
        await first.stop("cancel")
    async with jobs:
        await clock.advance(300)

    assert slots == [at(10), at(10), at(100)]


async def test_an_interrupt_reaches_a_full_worker_with_no_news(sqlite):
    jobs = DurableScheduler(sqlite.url, max_concurrency=1, poll_interval=0.05, lease=3600)
    began = []

    @jobs.task("wait")
    def wait():
        began.append(True)
        while not current_run().cancel_requested:
            time.sleep(0.01)

    async with jobs, DurableScheduler(sqlite.url, worker=False) as other:
        await jobs.schedule(0, wait, key="k")
        await eventually(lambda: began)
        assert await other.cancel("k", interrupt=True)
        await eventually(lambda: sqlite.count() == 0)


async def test_a_run_that_cancel_let_go_on_is_kept_as_failed_if_cut_short(deploy, clock, caplog):
    first, second = deploy(), deploy()
    note, _ = recorder(first, clock, takes=10)
    _, runs = recorder(second, clock)
    async with first:
        job = await first.schedule(0, note, key="k")
        await clock.advance(1)
        assert await first.cancel("k") is False
        await first.stop("cancel")
    async with second:
        await clock.advance(100)
        with pytest.raises(JobFailedError, match="cancelled in mid-run"):
            await second.result(job.id)

    assert runs == []
    assert "is kept as failed" in caplog.text


async def test_a_pause_lasts_through_a_declaration_with_another_trigger(deploy, clock):
    runs = []

    async def tick():
        runs.append(elapsed(clock))

    old, changed, renamed = deploy(), deploy(), deploy()
    old.scheduled(Every(10), name="tick")(tick)
    changed.scheduled(Every(20), name="tick")(tick)
    renamed.scheduled(Every(30), name="tock")(renamed.scheduled(Every(30), name="tick")(tick))
    async with old:
        await old.pause("tick")
    for jobs in (changed, renamed):
        async with jobs:
            await clock.advance(100)
    async with renamed:
        assert await renamed.resume("tock")
        await clock.advance(30)

    assert runs == [220]


async def test_a_pause_ends_with_a_job_that_fails(jobs, clock):
    runs = []

    @jobs.task("work")
    async def work():
        runs.append(elapsed(clock))
        await clock.sleep(2)
        raise OSError

    async with jobs:
        await jobs.schedule(0, work, key="k")
        await clock.advance(1)
        await jobs.pause("k")
        await clock.advance(4)
        assert [job.paused for job in await jobs.jobs("failed")] == [False]
        assert await jobs.retry_all() == 1
        await clock.advance(5)

    assert runs == [0, 5]


async def test_get_and_run_now_read_only_the_ends_of_a_queue(jobs, clock, monkeypatch):
    note, _ = recorder(jobs, clock)
    await jobs.schedule_many(9, note, zip(range(20)), key=lambda _: "k", on_conflict="queue")
    sizes = []

    def select(*args, original=Statements.select, **values):
        sizes.append(len(rows := original(*args, **values)()))
        return lambda: rows

    monkeypatch.setattr(Statements, "select", select)

    assert (await jobs.get("k")).args == (19,)
    assert await jobs.run_now("k")
    assert max(sizes) == 5
    assert [job.args for job in await jobs.jobs() if job.due_at == at(0)] == [(0,)]


def damages_to_limits(db):
    """Statements that lack only the digest of a group."""
    numbers, texts = ["-9e18", "9223372036854775807"], ["''", "'{'"]
    if db.kind == "sqlite":
        anywhere = ["CAST(x'5bff5d' AS TEXT)", "x'00ff'"]
        numbers, texts = [*numbers, "1.5", "9e999", "-9e999", *anywhere], texts + anywhere
    starts = ["7", "[[NaN, 1]]", "[[1, 1e999]]", "[[1e999, 1]]", f"[[{10**400}, 1]]", "[" * 5000]
    starts.append(f"[[{2 * 10**17}, 1]]")  # By a clock that was far ahead.
    values = {
        "budgets": dict.fromkeys(["per", "held_until", "idle_at"], numbers)
        | {"digest": texts, "starts": texts + [f"'{each}'" for each in starts]},
        "waitlists": dict.fromkeys(["visible_at", "due_at", "job_id"], numbers)
        | dict.fromkeys(["digest", "budget", "task", "limit_group"], texts)
        | {"priority": numbers if db.kind == "sqlite" else ["-32768"]},
    }
    group = {"budgets": "digest", "waitlists": "budget"}
    return [
        f"UPDATE aiodefer_{table} SET {column} = {value} WHERE {group[table]}"
        for table, columns in values.items()
        for column, each in columns.items()
        for value in each
    ] + ["DELETE FROM aiodefer_waitlists WHERE budget"]


async def test_damage_to_the_state_of_limits_stops_no_worker_and_strands_no_job(jobs, clock, db):
    limit = Limit("host", rate=1, per=1, by=lambda group, _: group)
    note, runs = recorder(jobs, clock, limit=limit)
    damages = damages_to_limits(db)  # Each is done to a group of its own.
    groups = range(len(damages))
    with anyio.fail_after(PATIENCE):
        async with jobs:
            await jobs.schedule_many(0, note, product(groups, "ab"), key="{}{}".format)
            await clock.advance(0)
            assert count_parked(db) == len(damages)
            digests = (budget_digest(limit, str(group)) for group in groups)
            db.run_script(";".join(map("{} = '{}'".format, damages, digests)))
            await jobs.schedule_many(0, note, product(groups, "c"))
            await clock.advance(4)
        counts = Counter(damages[group] for _, group, _ in runs)
        assert all(counts[each] == 3 for each in damages if "aiodefer_budgets" in each)
        async with jobs:  # Without its waitlist, a parked job waits for a worker's start.
            await clock.advance(4)

    assert Counter(damages[group] for _, group, _ in runs) == dict.fromkeys(damages, 3)
    assert db.execute("SELECT 1 FROM aiodefer_waitlists") == []

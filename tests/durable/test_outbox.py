"""Keys inside callers' transactions, which on PostgreSQL are settled after the commit."""

import json
import logging

import pytest

from aiodefer import Cron, Debounce, Every, KeyConflictError, Retry
from aiodefer.durable import DurableScheduler
from aiodefer.durable._store.pruning import prune

from .callers import connect
from .support import ONE_LOOP, at, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]

on_postgres = pytest.mark.parametrize("db", ["postgres"], indirect=True)
one_loop = pytest.mark.parametrize(*ONE_LOOP)

QUEUE = {"key": "a", "on_conflict": "queue"}


@pytest.fixture
async def caller(db):
    async with connect(db, "sqlite3" if db.kind == "sqlite" else "psycopg") as caller:
        yield caller


@pytest.fixture
async def other(db):
    async with connect(db, "psycopg") as other:
        yield other


async def test_a_transaction_sees_its_own_requests(jobs, clock, caller):
    note, runs = recorder(jobs, clock)
    async with caller.transaction():
        await caller.schedule(jobs, 0, note, "cancelled", key="a")
        assert await caller.cancel(jobs, "a")
        first = await caller.schedule(jobs, at(1), note, "kept", key="b")
        assert await caller.schedule(jobs, 0, note, "ignored", key="b", on_conflict="keep") == first
        await caller.schedule(jobs, 0, note, "replaced", key="c")
        last = await caller.schedule(jobs, 2, note, "last", key="c", on_conflict="replace")
        await caller.schedule(jobs, 0, note, "too late", key="d", max_lateness=0.25)
    await clock.advance(0.5)
    async with jobs:
        await clock.advance(0)
        assert await jobs.jobs() == [first, last]
        await clock.advance(5)
    assert runs == [(1, "kept"), (2, "last")]


@one_loop
async def test_a_series_with_no_slot_expires_and_replaces_as_any_other(jobs, clock, caller):
    note, _ = recorder(jobs, clock)
    await jobs.schedule(Every(30), note, key="a")
    async with caller.transaction():
        spent = Every(30, until=at(1))
        job = await caller.schedule(jobs, spent, note, key="a", on_conflict="replace")
    assert (job.state, await jobs.jobs()) == ("expired", [])


async def test_delays_bursts_and_series_count_from_the_call(jobs, clock, caller):
    note, runs = recorder(jobs, clock)
    async with caller.transaction():
        await caller.schedule(jobs, 10, note, "plain")
        await caller.schedule(jobs, 11, note, "keyed", key="a")
        await caller.schedule(jobs, Every(12, times=2), note, "every")
        await caller.schedule(jobs, Every(60, first=13, times=1), note, "first", key="first")
        await caller.schedule(jobs, Cron("* * * * *", times=1), note, "cron", key="cron")
        ids = set()
        for call in range(3):
            for key, trigger in ("burst", Debounce(7)), ("capped", Debounce(7, max_wait=8)):
                ids.add((await caller.schedule(jobs, trigger, note, key, call, key=key)).id)
            await clock.advance(1)
        await clock.advance(3)
    assert len(ids) == 2
    async with jobs:
        await clock.advance(100)
    assert runs == [
        *[(8, "capped", 2), (9, "burst", 2), (10, "plain"), (11, "keyed"), (12, "every")],
        *[(13, "first"), (24, "every"), (60, "cron")],
    ]


@one_loop
@pytest.mark.parametrize("key", [None, "a"])
async def test_a_worker_hears_of_a_commit_without_polling(db, clock, caller, key):
    jobs = DurableScheduler(db.url, poll_interval=3600)
    note, runs = recorder(jobs, clock)
    async with jobs:
        for count in (1, 2):  # The first may be found as the worker starts to listen.
            async with caller.transaction():
                await caller.schedule(jobs, 0, note, key=key)
            await eventually(lambda: len(runs) == count and not db.count())  # noqa: B023


@one_loop
async def test_the_returned_id_leads_to_the_result(jobs, caller):
    @jobs.task("double", keep_result=True)
    async def double(number: int) -> int:
        return 2 * number

    async with caller.transaction():
        plain = await caller.schedule(jobs, 0, double, 1)
        keyed = await caller.schedule(jobs, 0, double, 2, key="a")
    async with jobs:
        assert [await jobs.result(plain.id), await jobs.result(keyed.id)] == [2, 4]


@on_postgres
@one_loop
async def test_every_call_sees_what_was_committed(jobs, clock, caller):
    note, _ = recorder(jobs, clock)

    async def commit(key):
        async with caller.transaction():
            return await caller.schedule(jobs, 5, note, key=key)

    assert await commit("get") == await jobs.get("get")
    assert await commit("jobs") in await jobs.jobs()
    await commit("statistics")
    assert (await jobs.statistics()).pending == 3
    assert await jobs.delete((await commit("delete")).id)
    assert await jobs.cancel((await commit("cancel")).key)
    await commit("schedule")
    with pytest.raises(KeyConflictError):
        await jobs.schedule(5, note, key="schedule")
    await commit("many")
    with pytest.raises(KeyConflictError):
        await jobs.schedule_many(5, note, [("many",)], key=str)


@on_postgres
async def test_an_open_transaction_delays_nobody_even_on_its_key(jobs, clock, caller, other):
    note, runs = recorder(jobs, clock)
    async with jobs:
        await jobs.schedule(1, note, "before", key="a")
        async with caller.transaction():
            assert await caller.cancel(jobs, "a")
            await caller.schedule(jobs, 0, note, "slow", key="a")
            await caller.schedule(jobs, 0, note, "slow and plain")
            await clock.advance(1)
            await jobs.schedule(1, note, "beside", key="a")
            await clock.advance(1)
            async with other.transaction():
                await other.schedule(jobs, 1, note, "other", key="a")
            await clock.advance(1)
            assert runs == [(1, "before"), (2, "beside"), (3, "other")]
        await clock.advance(0)
    assert sorted(runs[3:]) == [(3, "slow"), (3, "slow and plain")]


@on_postgres
@one_loop
async def test_a_conflict_that_arises_later_fails_the_new_job(jobs, clock, caller, caplog):
    note, runs = recorder(jobs, clock)
    async with caller.transaction():
        loser = await caller.schedule(jobs, 1, note, "loser", key="a")
        winner = await jobs.schedule(2, note, "winner", key="a")
    [failed] = await jobs.jobs("failed")
    assert (failed.id, failed.args) == (loser.id, ("loser",))
    assert failed.last_error.startswith("KeyConflictError")
    assert f"with id {winner.id}" in failed.last_error
    assert "key was taken before its commit" in caplog.text
    async with jobs:
        await clock.advance(3)
        assert await jobs.retry(loser.id)
        await clock.advance(0)
    assert runs == [(2, "winner"), (3, "loser")]


@on_postgres
@one_loop
async def test_a_job_that_was_overtaken_takes_its_place_behind(jobs, clock, caller):
    runs = []

    @jobs.task("flaky", retry=Retry(2, backoff=1, randomize=False))
    async def flaky(label: str):
        runs.append(label)
        await clock.sleep(1)
        if len(runs) == 1:
            raise OSError

    async with jobs:
        async with caller.transaction():
            await caller.schedule(jobs, 0, flaky, "called first", key="a")
            await jobs.schedule(0, flaky, "committed first", key="a")
            await clock.advance(0)
        assert (await jobs.get("a")).args == ("called first",)
        await clock.advance(10)
    assert runs == ["committed first", "committed first", "called first"]


@on_postgres
@one_loop
@pytest.mark.parametrize(("before", "after"), [(0, 1), (0, 8), (8, 1), (8, 8)])
async def test_a_queued_job_that_commits_late_keeps_its_id_and_its_place(
    db, jobs, clock, caller, before, after
):
    note, runs = recorder(jobs, clock, takes=1)
    queued = [await jobs.schedule(0, note, n, **QUEUE) for n in range(before)]
    async with caller.transaction():
        queued += [await caller.schedule(jobs, 0, note, before + n, **QUEUE) for n in range(4)]
        queued += [await jobs.schedule(0, note, before + 4 + n, **QUEUE) for n in range(after)]
    assert await jobs.jobs() == queued
    visible = db.execute("SELECT id FROM aiodefer_jobs WHERE visible_at IS NOT NULL")
    assert visible == [(queued[0].id,)]
    async with jobs:
        await clock.advance(len(queued))
    assert runs == [(n, n) for n in range(len(queued))]


@on_postgres
@one_loop
async def test_a_job_that_had_to_go_to_the_back_is_not_passed_by_its_callers_next(
    jobs, clock, caller, other
):
    note, runs = recorder(jobs, clock, takes=1)
    async with jobs:
        async with other.transaction():
            async with caller.transaction():
                await caller.schedule(jobs, 0, note, "first", **QUEUE)
                for _ in range(5):
                    await jobs.schedule(0, note, "beside", **QUEUE)
                await clock.advance(0)
                await caller.schedule(jobs, 0, note, "second", **QUEUE)
                await other.schedule(jobs, 0, note, "third", **QUEUE)
            for _ in range(3):  # So that the first two are at neither end of the key.
                await jobs.schedule(0, note, "beside", **QUEUE)
        await clock.advance(20)
    assert [label for _, label in runs if label != "beside"] == ["first", "second", "third"]


@on_postgres
@one_loop
async def test_a_series_that_commits_late_still_comes_last(jobs, clock, caller):
    note, _ = recorder(jobs, clock)
    async with caller.transaction():
        await caller.schedule(jobs, Every(5), note, "series", **QUEUE)
        await jobs.schedule(0, note, "once", **QUEUE)
    assert (await jobs.get("a")).args == ("series",)


@one_loop
@pytest.mark.parametrize("on_conflict", ["update", "replace"])
async def test_two_series_without_keys_are_warned_of(jobs, clock, caller, caplog, on_conflict):
    note, _ = recorder(jobs, clock)
    for seconds in (5, 5, 6):
        await jobs.schedule(Every(seconds), note, "ann", on_conflict=on_conflict)
        await jobs.schedule(Every(5), note, seconds, key="own", on_conflict=on_conflict)
    assert caplog.text == ""
    await jobs.schedule(Every(6), note, "bob", on_conflict=on_conflict)
    async with caller.transaction():
        await caller.schedule(jobs, Every(7), note, "eve", on_conflict=on_conflict)
    assert (await jobs.get("note")).args == ("eve",)
    assert caplog.text.count("give each a key") == 2


@on_postgres
@one_loop
async def test_an_overtaken_call_cuts_no_wait_short(jobs, clock, caller):
    note, _ = recorder(jobs, clock)
    async with caller.transaction():
        await caller.schedule(jobs, Debounce(10), note, key="a")
        await clock.advance(4)
        later = await jobs.schedule(Debounce(10), note, key="a")
        await clock.advance(1)
    assert await jobs.jobs() == [later]


@on_postgres
@one_loop
async def test_nothing_is_claimed_until_a_long_outbox_is_settled(db, jobs, clock):
    note, runs = recorder(jobs, clock)
    async with jobs, connect(db, "async-psycopg") as caller:
        async with caller.transaction():
            await caller.schedule(jobs, 0, note, "cancelled", key="a")
            rows = ((number,) for number in range(1100))
            await jobs.schedule_many(60, note, rows, key=str, connection=caller.connection)
            await caller.cancel(jobs, "a")
            await caller.schedule(jobs, 0, note, "last", key="b")
        await clock.advance(0)
        assert runs == [(0, "last")]
        assert (await jobs.statistics()).pending == 1100


def request(**changes):
    sound = {"name": "note", "args": "[]", "when": 0, "series": None, "on_conflict": "error"}
    return json.dumps({"schedule": sound | {"max_lateness": None} | changes})


DAMAGED = [
    *("", "{", "[]", "{}", '{"explode": {}}', '{"cancel": {"id": "x"}}', '{"schedule": 1}'),
    *(request(when=each) for each in ("soon", "2030-01-01", 1e300, None, {"wait": -1})),
    *(request(name=None), request(args=[]), request(name="\0"), request(series="{}")),
    *(request(on_conflict="merge"), request(max_lateness="1"), request(called_at="now")),
    request(unheard_of=1),
]


@on_postgres
@one_loop
async def test_a_damaged_or_refused_entry_stops_nothing(db, jobs, clock, caller, caplog):
    note, runs = recorder(jobs, clock)
    async with jobs:
        db.refuse_key("refused")
        async with caller.transaction():
            await caller.schedule(jobs, 1, note, "before", key="a")
            for text in [*DAMAGED, request(args='["by hand"]', when=2)]:
                await caller.call(
                    caller.connection.execute,
                    "INSERT INTO aiodefer_outbox VALUES (nextval('aiodefer_job_ids'), 'b', $1)",
                    [text],
                )
            await caller.schedule(jobs, 1, note, "refused", key="refused")
            await caller.schedule(jobs, 3, note, "after", key="b", on_conflict="keep")
            await caller.schedule(jobs, 3, note, "after", key="c")
        await clock.advance(5)
        *damaged, refused = await jobs.jobs("failed")
    assert runs == [(1, "before"), (2, "by hand"), (3, "after")]
    assert [job.args for job in damaged] == [("b", text) for text in DAMAGED]
    assert "violates check constraint" in refused.last_error
    assert [each.levelno for each in caplog.records] == [logging.WARNING] * (len(DAMAGED) + 1)
    assert db.execute("SELECT * FROM aiodefer_outbox") == []


@on_postgres
@one_loop
async def test_a_committed_request_does_not_end_a_pass_of_pruning(db, clock, other, monkeypatch):
    jobs = DurableScheduler(db.url, clock=clock, history=10)
    note, _ = recorder(jobs, clock)

    def prune_beside_a_request(*args):
        jobs.schedule_blocking(3600, note, key="a", on_conflict="keep", connection=other.connection)
        other.connection.commit()
        yield from prune(*args)

    monkeypatch.setattr("aiodefer.durable._worker.pruner.prune", prune_beside_a_request)
    async with jobs:
        await jobs.schedule(0, note)
        await clock.advance(5)
        assert len(await jobs.history()) == 1
        await clock.advance(30)
        assert await jobs.history() == []

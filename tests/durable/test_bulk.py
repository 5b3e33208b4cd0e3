"""`schedule_many`."""

import itertools

import anyio
import pytest

from aiodefer import Debounce, Every, KeyConflictError
from aiodefer.durable import StoreError, _bulk
from aiodefer.durable._borrowed.drivers import Link

from .callers import EVERY_DRIVER, connect
from .support import ONE_LOOP, at, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_bulk, "_MAX_COPIES", 10)
    monkeypatch.setattr(_bulk, "_MAX_KEYS", 10)


@pytest.fixture
def count(jobs):
    @jobs.task("count")
    async def count(number: int):
        pass

    return count


def numbers(stop):
    return ((number,) for number in range(stop))


@pytest.mark.parametrize("key", [None, lambda number, text: f"row:{number}"])
async def test_each_row_becomes_the_job_that_schedule_would_store(db, deploy, clock, key):
    jobs = deploy(max_concurrency=1)
    note, runs = recorder(jobs, clock)
    rows = [(number, 'ü "\\ %s \0') for number in range(25)]
    assert await jobs.schedule_many(5, note, [], key=key) == 0
    assert await jobs.schedule_many(5, note, iter(rows), key=key) == 25
    await jobs.schedule(5, note, *rows[0])
    first, *_, single = db.execute("SELECT * FROM aiodefer_jobs ORDER BY id")
    assert (first[1], first[3:]) == (single[1], single[3:])
    async with jobs:
        await clock.advance(5)
    assert runs == [(5, *row) for row in [*rows, rows[0]]]


async def test_it_streams_and_lets_other_commits_pass(db, jobs, clock, count):
    seen = []

    def rows():
        for number in range(36):
            if number % 10 == 5:
                seen.append(db.count())
                jobs.schedule_blocking(at(9), count, -1)
                clock.jump(1)
            yield (number,)

    assert await jobs.schedule_many(9, count, rows()) == 36
    assert seen == [0, 11, 22, 33]
    assert {job.due_at for job in await jobs.jobs()} == {at(9)}


async def test_slow_rows_leave_the_loop_its_turns(jobs, count, monkeypatch):
    monkeypatch.setattr(_bulk, "_SLICE", -1)
    turns, seen = [], []

    async def take_turns():
        while True:
            turns.append(None)
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as group:
        group.start_soon(take_turns)
        await jobs.schedule_many(0, count, (seen.append(len(turns)) or row for row in numbers(9)))
        group.cancel_scope.cancel()
    assert len(set(seen)) > 3


async def test_keys_follow_the_rules_of_schedule(jobs, count):
    def key(number):
        return str(number % 4)

    async def held():
        return sorted(job.args[0] for job in await jobs.jobs())

    assert await jobs.schedule_many(1, count, numbers(25), key=key, on_conflict="keep") == 4
    assert await held() == [0, 1, 2, 3]
    assert await jobs.schedule_many(1, count, numbers(25), key=key, on_conflict="replace") == 25
    assert await held() == [21, 22, 23, 24]
    await jobs.schedule_many(Debounce(1), count, numbers(12), key=key, on_conflict="replace")
    assert await held() == [8, 9, 10, 11]
    assert await jobs.schedule_many(Debounce(1), count, numbers(25), key=lambda _: "burst") == 1
    assert await jobs.schedule_many(Every(7), count, numbers(2), key=lambda n: f"every:{n}") == 2
    assert (await jobs.get("every:1")).due_at == at(7)


def broken_source():
    yield from numbers(13)
    raise OSError(5, "the source has failed")


@pytest.mark.parametrize(
    ("rows", "key", "kind"),
    [
        (lambda: [*numbers(13), ("text",), (14,)], None, TypeError),
        (lambda: [*numbers(13), 13], None, TypeError),
        (lambda: [*numbers(13), "1"], None, TypeError),
        (lambda: numbers(20), lambda number: str(number) if number < 13 else None, TypeError),
        (lambda: [*numbers(15), ("text",)], lambda number: str(number % 13), KeyConflictError),
        (broken_source, None, OSError),
    ],
)
@pytest.mark.parametrize(*ONE_LOOP)
async def test_an_error_names_its_row_and_what_is_stored(db, jobs, count, rows, key, kind):
    with pytest.raises(kind, match="row at index 13, and 13 earlier job"):
        await jobs.schedule_many(0, count, rows(), key=key)
    assert db.count() == 13


async def test_a_chunk_that_the_database_refuses_is_named(db, jobs, count):
    await jobs.statistics()
    db.refuse_key("13")
    with pytest.raises(StoreError, match="indexes 10 to 19, and 10 earlier job"):
        await jobs.schedule_many(0, count, numbers(30), key=str)
    assert db.count() == 10


async def test_bad_arguments_store_nothing(jobs, count):
    with pytest.raises(TypeError, match="key must be a function"):
        await jobs.schedule_many(0, count, numbers(1), key="a")
    with pytest.raises(TypeError, match="rows must be an iterable"):
        await jobs.schedule_many(0, count, 5)
    with pytest.raises(ValueError, match="needs a key"):
        await jobs.schedule_many(Debounce(1), count, numbers(1))
    assert await jobs.jobs() == []


@pytest.mark.parametrize(*ONE_LOOP)
@pytest.mark.parametrize(
    ("db", "driver"), [each for each in EVERY_DRIVER if "async" in each[1]], indirect=["db"]
)
async def test_with_a_connection_it_is_all_or_nothing(db, driver, jobs, count):
    async with connect(db, driver) as caller:

        async def many(rows, **options):
            return await jobs.schedule_many(5, count, rows, connection=caller.connection, **options)

        async with caller.transaction(commit=False):
            assert await many(numbers(25)) == await many(numbers(25), key=str) == 25
        async with caller.transaction():
            assert await many(numbers(15)) == 15
            with pytest.raises(TypeError, match="index 25, and no job is stored"):
                await many([*numbers(25), ("text",)])
            with pytest.raises(KeyConflictError, match="index 23, and no job is stored"):
                await many(numbers(25), key=lambda number: str(number % 23))
            assert await many(numbers(25), key=lambda n: str(n % 12), on_conflict="keep") == 12
    assert sorted(job.args for job in await jobs.jobs()) == sorted([*numbers(15), *numbers(12)])


@pytest.mark.parametrize(*ONE_LOOP)
@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_a_cancelled_call_or_a_missing_transaction_stores_nothing(db, jobs, count):
    def rows(scope):
        yield from numbers(25)
        scope.cancel()
        yield from numbers(25)

    async with connect(db, "asyncpg") as caller:
        with pytest.raises(ValueError, match="begin a transaction"):
            await jobs.schedule_many(0, count, numbers(1), connection=caller.connection)
        async with caller.transaction():
            with anyio.CancelScope() as scope:
                await jobs.schedule_many(0, count, rows(scope), connection=caller.connection)
            assert scope.cancelled_caught
            await caller.schedule(jobs, 0, count, -1)
    assert [job.args for job in await jobs.jobs()] == [(-1,)]


@pytest.mark.parametrize(*ONE_LOOP)
@pytest.mark.parametrize("key", [None, str])
async def test_whichever_answer_a_cancellation_cuts_off_no_row_is_stored(
    db, jobs, count, monkeypatch, key
):
    execute = Link.execute

    async def execute_then_cancel(*arguments):
        rows = await execute(*arguments)
        if next(statements) == last:
            scope.cancel()
            await anyio.lowlevel.checkpoint()
        return rows

    async with connect(db, "async-sqlalchemy") as caller:
        for last in itertools.count():
            statements = itertools.count()
            async with caller.transaction():
                # An earlier call's savepoint has the same name.
                await jobs.schedule_many(0, count, [(-1,)], connection=caller.connection)
                with monkeypatch.context() as patch, anyio.CancelScope() as scope:
                    patch.setattr(Link, "execute", execute_then_cancel)
                    await jobs.schedule_many(
                        0, count, numbers(2), key=key, connection=caller.connection
                    )
            if not scope.cancelled_caught:
                break
            assert [job.args for job in await jobs.jobs()] == [(-1,)] * (last + 1)
    assert 0 < last == len(await jobs.jobs()) - 3

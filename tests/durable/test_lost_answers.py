"""A write is committed, and its sender hears only of an error."""

from contextlib import closing

import pytest

from aiodefer import Every, Retry
from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._store.transactions import commit_changes
from aiodefer.durable._store.turn.turn import take_turn

from .functions import new_job, new_turn, open_store, success
from .support import ONE_LOOP, eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
def lose_each_first_answer(monkeypatch):
    lost = set()

    def cut_off(store, turn):
        claims = {(result.claim.id, result.claim.token) for result in turn.results}
        reply = take_turn(store, turn)
        if claims - lost:
            lost.update(claims)
            raise StoreError("the connection was cut")
        return reply

    monkeypatch.setattr("aiodefer.durable._worker.worker.take_turn", cut_off)


@pytest.mark.usefixtures("lose_each_first_answer")
async def test_each_outcome_is_reported_once(db, jobs, functions, clock, errors, caplog):
    @jobs.task("good")
    async def good():
        pass

    @jobs.task("bad", retry=Retry(2, backoff=5))
    async def bad():
        raise OSError

    async with jobs:
        await jobs.schedule(1, good)
        await jobs.schedule(3, good, key="k")
        await jobs.schedule(Every(100, first=5), bad, key="series")
        for _ in range(20):
            await clock.advance(1)
        assert (await jobs.statistics()).succeeded == 2
    assert [job.key for job, _ in errors] == ["series"]
    assert len(await jobs.history()) == 4
    assert "ignored" not in caplog.text
    assert db.kind == "sqlite" or {row.key for row in functions.ended} == {None, "k"}


@pytest.mark.usefixtures("lose_each_first_answer")
async def test_without_a_history_the_log_admits_that_it_cannot_tell(deploy, clock, caplog):
    async with deploy(history=None) as jobs:
        await jobs.schedule(1, jobs.task("good")(lambda: None))
        await clock.advance(1)
    assert "or that was already recorded" in caplog.text


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_schedule_in_one_call_is_not_sent_again(relayed, functions):
    async with DurableScheduler(relayed.relay.url, schema=relayed.schema, worker=False) as jobs:
        note = jobs.task("note")(lambda label: None)
        for label in ("first", "second"):
            await jobs.schedule(60, note, label)
        assert functions.added[-1].args == '["second"]'

        relayed.relay.lose_next_answer()
        with pytest.raises(StoreError):
            await jobs.schedule(60, note, "lost")
        await jobs.schedule(60, note, "last")
        assert [job.args[0] for job in await jobs.jobs()] == ["first", "second", "lost", "last"]


def test_a_turn_in_one_call_is_applied_once_though_it_is_sent_again(relayed, functions, clock):
    jobs = "SELECT id, state, attempts FROM aiodefer_jobs ORDER BY id"
    with closing(open_store(relayed.relay.url, clock, relayed.schema)) as store:
        commit_changes(store, [new_job()] * 4)
        [claim] = take_turn(store, new_turn(room=1)).claims
        turn = new_turn(room=1, results=[success(claim, clock)])

        relayed.relay.lose_next_answer()
        with pytest.raises(StoreError):
            take_turn(store, turn)
        assert relayed.execute(jobs) == [(2, "running", 1), (3, "pending", 0), (4, "pending", 0)]

        # The first repeat has to connect, and so goes by the general rules. The second does not.
        replies = [take_turn(store, turn._replace(room=room)) for room in (0, 1)]
    assert [reply.recorded[0].id for reply in replies] == [1, 1]
    assert [row.id for row in functions.claimed] == [1, 3]
    assert relayed.execute(jobs) == [(2, "running", 1), (3, "running", 1), (4, "pending", 0)]
    assert relayed.execute("SELECT job_id, outcome FROM aiodefer_runs") == [(1, "succeeded")]


def test_a_repeated_result_is_recognised_though_the_outbox_has_filled(
    postgres, functions, clock, monkeypatch
):
    def fill_the_outbox_and_read(*, write):
        postgres.execute("INSERT INTO aiodefer_outbox VALUES (9, 'k', '{}')")
        return transaction(write=write)

    with closing(open_store(postgres.url, clock)) as store:
        commit_changes(store, [new_job()] * 2)
        [claim] = take_turn(store, new_turn(room=1)).claims
        turn = new_turn(results=[success(claim, clock)])
        take_turn(store, turn)  # Its answer is lost.

        transaction = store.transaction
        monkeypatch.setattr(store, "transaction", fill_the_outbox_and_read)
        reply = take_turn(store, turn._replace(room=1))
    assert [row and row.id for row in reply.recorded] == [1]
    assert [row.id for row in reply.claims] == [2]
    assert [row.id for row in functions.claimed] == [1, 2]
    assert postgres.execute("SELECT id FROM aiodefer_outbox") == [(9,)]


@pytest.mark.parametrize(*ONE_LOOP)
async def test_a_connection_that_died_while_idle_is_replaced(postgres, functions, clock, caplog):
    sessions = f"FROM pg_stat_activity WHERE application_name = '{postgres.schema}'"

    async def end_the_connection():
        assert postgres.execute(f"SELECT pg_terminate_backend(pid) {sessions}") == [(True,)]
        await eventually(lambda: not postgres.execute(f"SELECT 1 {sessions}"))

    with closing(open_store(f"{postgres.url}&application_name={postgres.schema}", clock)) as store:
        await end_the_connection()
        for _ in range(2):
            commit_changes(store, [new_job()])
        await end_the_connection()
        claims = [take_turn(store, new_turn(room=1)).claims[0] for _ in range(2)]

    assert [claim.id for claim in claims] == [1, 2]
    assert postgres.count() == 2
    assert functions.added[-1].id == functions.claimed[-1].id == 2
    assert caplog.text == ""

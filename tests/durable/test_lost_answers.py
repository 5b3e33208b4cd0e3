"""A turn is committed, and its worker hears only of an error."""

import pytest

from aiodefer import Every, Retry
from aiodefer.durable import StoreError
from aiodefer.durable._store.turn.turn import take_turn

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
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


async def test_each_outcome_is_reported_once(jobs, clock, errors, caplog):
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


async def test_without_a_history_the_log_admits_that_it_cannot_tell(deploy, clock, caplog):
    async with deploy(history=None) as jobs:
        await jobs.schedule(1, jobs.task("good")(lambda: None))
        await clock.advance(1)
    assert "or that was already recorded" in caplog.text

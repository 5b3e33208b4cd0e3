"""What holds between a claim and its callback, and when the callback will not end."""

import threading

import pytest

from .support import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]


async def test_a_claim_does_not_begin_once_its_lease_may_be_over(deploy, clock, db):
    jobs, tokens = deploy(lease=10), []

    @jobs.task("note")
    async def note(key: str):
        tokens.extend(db.execute(f"SELECT token FROM aiodefer_jobs WHERE key = '{key}'")[0])
        if len(tokens) == 1:
            clock.jump(20)  # It has blocked the loop for two leases.

    for key in "ab":
        await jobs.schedule(0, note, key, key=key)
    async with jobs:
        await clock.advance(1)
        assert db.count() == 0
    assert tokens == [1, 2]  # The second job ran only under a new claim.


async def test_a_thread_that_hangs_past_its_timeout_is_named(jobs, clock, caplog, errors):
    entered, freed = threading.Event(), threading.Event()

    @jobs.task("hang", timeout=1)
    def hang():
        entered.set()
        freed.wait(60)

    async with jobs:
        stored = await jobs.schedule(0, hang, key="k")
        await eventually(entered.is_set)
        clock.jump(1)
        [record] = await eventually(lambda: [r for r in caplog.records if "timeout" in r.message])
        assert (record.levelname, record.job_id, record.job_key) == ("WARNING", stored.id, "k")
        freed.set()
        await eventually(lambda: errors)
    assert isinstance(errors[0][1], TimeoutError)

"""A run that has lost its lease, and does not know it yet."""

import pytest

from aiodefer.durable import steps

from .support import ONE_LOOP

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]


async def test_it_repeats_no_saved_step_once_another_worker_has_ended_the_job(
    db, deploy, clock, caplog
):
    first, second, charges, pauses = deploy(lease=600), deploy(lease=600), [], [0, 10, 0]

    @first.task("order")
    async def order():
        await clock.sleep(pauses.pop(0))
        await steps.run("charge", charges.append, "charged")
        await steps.sleep("rest", 1)

    second.task("order")(order)
    async with first:
        await first.schedule(0, order)
        await clock.advance(2)  # Its second call has begun, and has yet to read its steps.
        db.execute("UPDATE aiodefer_jobs SET worker = NULL, token = token + 1, visible_at = 0")
        async with second:
            await clock.advance(0)
            assert db.count() == 0
            await clock.advance(10)
    assert charges == ["charged"]
    assert "is no longer this worker's" in caplog.text

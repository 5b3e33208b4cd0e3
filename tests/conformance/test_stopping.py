"""What a stop does to the runs in progress."""

import anyio
import pytest

pytestmark = pytest.mark.anyio


async def test_a_drain_lets_the_short_run_end_and_interrupts_the_long_one(jobs, clock, log, errors):
    short = await jobs.schedule(0, log.work, 1, "short")
    long = await jobs.schedule(0, log.work, 60, "long")
    await clock.advance(0)
    await jobs.stop(timeout=5)
    assert (log.entries[2:], errors) == ([(1, "short ended"), (5, "long cancelled")], [])
    await jobs.expect_state(short, "succeeded")
    await jobs.expect_state(long, "pending" if jobs.is_stored else "cancelled")


async def test_a_drain_ends_with_its_last_run(jobs, clock, log):
    await jobs.schedule(0, log.work, 2)
    await clock.advance(0)
    async with anyio.create_task_group() as group:
        for _ in range(2):
            group.start_soon(jobs.stop)
    assert (log.entries[-1], clock.monotonic()) == ((2, "work ended"), 2)


@pytest.mark.parametrize("caller", ["a run", "on_error"])
async def test_a_stop_from_within_does_not_wait_for_itself(build, clock, log, caller):
    async def stop(*ignored):
        await jobs.stop(timeout=None)
        stopped.set()

    stopped = anyio.Event()
    async with build(on_error=stop) as jobs:
        neighbour = await jobs.schedule(0, log.work, 3)
        await jobs.schedule(1, stop if caller == "a run" else log.fail)
        await clock.advance(0)
        clock.jump(1)
        await stopped.wait()
    assert log.entries[-1] == (3, "work ended")
    await jobs.expect_state(neighbour, "succeeded")

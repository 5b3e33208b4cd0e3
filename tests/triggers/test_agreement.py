"""Memory decides at each slot, and a store after the run. They must come to the same runs."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from aiodefer import Cron, Every, Retry, Scheduler, current_run
from aiodefer.durable import DurableScheduler
from aiodefer.testing import ManualClock

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

START = datetime(2030, 1, 1, tzinfo=UTC)


async def play(build, seed):
    """When each attempt of a random series began, and when it was due."""
    draw, clock, attempts = random.Random(seed), ManualClock(START), []
    options = {
        "overlap": draw.choice(["skip", "queue", "queue"]),
        "missed": draw.choice(["coalesce", "all"]),
        "times": draw.choice([None, None, 3]),
        "until": draw.choice([None, None, START + timedelta(seconds=70)]),
    }
    trigger = draw.choice(
        [
            Every(10, **options),
            Every(10, mode="delay", **options),
            Cron("*/10 * * * * *", **options),
        ]
    )
    max_lateness, stall = draw.choice([None, 4.5, 14.5]), draw.choice([0, 0, 33.4])

    async def work():
        due = (current_run().due_at - START).total_seconds()
        attempts.append((round(clock.monotonic(), 2), round(due, 2)))
        # Odd lengths, so that no run ends just as a slot comes.
        await clock.sleep(draw.choice([0.13, 6.31, 12.17, 35.23]))
        if draw.random() < 0.2:
            raise OSError

    jobs = build(clock=clock, on_error=lambda job, error: None)
    retry = Retry(2, backoff=13.07, randomize=False)
    jobs.scheduled(trigger, name="series", retry=retry, max_lateness=max_lateness)(work)
    async with jobs:
        await clock.advance(0)
        clock.jump(stall)
        await clock.advance(130)
        await jobs.stop("cancel")
    return attempts


@pytest.mark.parametrize("seed", range(60))
async def test_a_stored_series_runs_as_it_would_in_memory(tmp_path, seed):
    def build_stored(**options):
        url = f"sqlite:///{tmp_path}/jobs.db"
        return DurableScheduler(url, lease=3000, poll_interval=1000, **options)

    expected = await play(Scheduler, seed)
    assert expected
    assert await play(build_stored, seed) == expected

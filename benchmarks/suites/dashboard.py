"""The dashboard's pages with a million jobs and runs, against themselves with ten thousand."""

import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

from aiodefer import Cron, Scheduler
from aiodefer.testing import ManualClock

from ..contenders.stored import new_database
from ..databases import add_old_runs, copy_only_job, finish_housekeeping, shared_cluster
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..meters import watch_for_stalls
from ..workloads import HOUR

# Each page's address, and words that it must hold.
_PAGES = {
    "Overview": ("", "nightly"),
    "Jobs": ("jobs", "mail"),
    "Jobs of a task": ("jobs?state=pending&name=mail", "mail"),
    "Jobs of a key": ("jobs?key=nightly", "Cron("),
    "A job": ("job?id={id}", "Why it is waiting"),
    "Runs": ("runs", "succeeded"),
    "Series": ("series", "Cron("),
    "Workers": ("workers", "Workers · aiodefer"),
}
FIGURES = {page: Figure(page, "ms") for page in _PAGES}
FIRST_LOOK = Figure("Overview, first look", "ms")
STALL = Figure("Longest stall of the loop", "ms")

_SOURCES = ("aiodefer", "aiodefer-sqlite", "aiodefer-postgres")
_LOOKS = 7


async def _nothing() -> None:
    pass


@asynccontextmanager
async def _filled(entrant: Entrant) -> AsyncIterator[tuple]:
    """A client of the dashboard, a job's id, and how long each response took to be sent."""
    # Here, or every other case's processes would load them, and their collector walk them.
    import httpx

    from aiodefer.dashboard import dashboard
    from aiodefer.durable import DurableScheduler

    times: list[float] = []

    def client_of(scheduler) -> httpx.AsyncClient:
        app = dashboard(scheduler, authorize=lambda request: True, read_only=False)

        async def timed(scope, receive, send) -> None:
            async def note_end(message) -> None:
                await send(message)
                if message["type"] == "http.response.body":
                    times.append(time.perf_counter() - began)

            began = time.perf_counter()
            await app(scope, receive, note_end)

        return httpx.AsyncClient(transport=httpx.ASGITransport(timed), base_url="http://bench")

    async with client_of(Scheduler()) as client:
        await client.get("")  # Or compiling the templates would flatter the first look's ratio.

    nightly = Cron("0 3 * * *")
    if entrant.name == "aiodefer":
        async with Scheduler(max_pending=None) as scheduler:
            for number in range(entrant.size):
                await scheduler.schedule(HOUR + number / 1000, _nothing, name="mail")
            job = await scheduler.schedule(nightly, _nothing, name="nightly", key="nightly")
            async with client_of(scheduler) as client:
                for _ in range(min(entrant.size, 2000)):  # More than it remembers.
                    await scheduler.schedule(0, _nothing)
                await (await scheduler.schedule(0, _nothing)).result()
                yield client, job.id, times
            await scheduler.stop("cancel")
        return
    with new_database(entrant.name) as url:
        # Half a day after the old runs, so that all of them are in the charts.
        clock = ManualClock(datetime.now(UTC) - timedelta(days=29.5))
        async with DurableScheduler(url, worker=False, clock=clock) as jobs:
            await jobs.schedule(HOUR, jobs.task("mail")(_nothing))
            copy_only_job(url, entrant.size - 1)
            add_old_runs(url, "mail", entrant.size)
            finish_housekeeping(url)
            job = await jobs.schedule(nightly, jobs.task("nightly")(lambda: None))
            async with client_of(jobs) as client:
                yield client, job.id, times


@case(
    [
        Row(figure, Entrant(source, 1_000_000), Entrant(source, 10_000), target)
        for source in _SOURCES
        for figure, target in [
            *((each, Target("≤", 3)) for each in (FIRST_LOOK, *FIGURES.values())),
            (STALL, None),
        ]
    ],
    rounds=1,
    setting=shared_cluster,
    is_opt_in=True,
)
async def pages(entrant: Entrant) -> Reading:
    """How long the dashboard's pages take, with a million jobs and runs against ten thousand.

    A page's time is the median of seven looks, up to the end of its response. The first look at
    the overview finds nothing counted yet. The stall is the longest that the loop was held up by
    two more pages that are new to it, or by the counting that goes on after them.
    """
    reading = {}
    async with _filled(entrant) as (client, id, times):
        await client.get("")
        reading[FIRST_LOOK] = times[-1]
        for page, (address, words) in _PAGES.items():
            for _ in range(_LOOKS):
                response = await client.get(address.format(id=id))
            require(
                response.is_success and words in response.text, f"{page} does not say {words!r}"
            )
            require("Still counting" not in response.text, f"{page} never finished counting")
            reading[FIGURES[page]] = statistics.median(times[-_LOOKS:])
        async with watch_for_stalls() as stall:
            for address in ("?span=hour", "jobs?state=pending"):
                await client.get(address)
        reading[STALL] = stall.longest
    return reading


CASES = [pages]

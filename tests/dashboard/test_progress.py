"""A job's progress and its keywords, on the pages and in the command."""

import json
from functools import partial

import anyio
import pytest

from aiodefer import current_run

from ..durable.conftest import run  # noqa: F401
from .support import HOSTILE, Page

pytestmark = pytest.mark.anyio


async def test_progress_is_drawn_as_a_bar(site, clock):
    async def export(total: int | None):
        current_run().report(1500, total, HOSTILE)
        await clock.sleep(900)

    if site.is_stored:
        site.scheduler.task("export")(export)
    job, *_ = [await site.scheduler.schedule(1, export, total) for total in (6000, 1000, None, 0)]
    await clock.advance(700)
    listing = Page(await site.client.get("/jobs"))
    bars = [{"max": "6000", "value": "1500"}, {"max": "1000", "value": "1000"}]
    assert listing.all("progress") == bars
    assert f"1,500: {HOSTILE}" in listing.text
    page = Page(await site.client.get("/job", params={"id": job.id}))
    assert page.all("progress") == bars[:1]
    assert f"1,500 of 6,000: {HOSTILE}" in page.text


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_keywords_and_progress_are_shown(site, sqlite, clock, run):  # noqa: F811
    @site.scheduler.task("export")
    async def export(user: int, *, kind: str):
        current_run().report(3, 4, "\x1b[2J")
        await clock.sleep(900)

    job = await site.scheduler.schedule(0, partial(export, kind="tar"), 7)
    await clock.advance(1)
    assert '7, kind="tar"' in Page(await site.client.get("/jobs")).text
    _, shown, _ = await anyio.to_thread.run_sync(run, "show", sqlite.url, job.id)
    assert 'Arguments:  [7] {"kind": "tar"}\nProgress:   3 of 4: \\x1b[2J\n' in shown
    _, shown, _ = await anyio.to_thread.run_sync(run, "show", sqlite.url, job.id, "--json")
    assert json.loads(shown)["job"]["progress"] == {"done": 3, "total": 4, "message": "\x1b[2J"}

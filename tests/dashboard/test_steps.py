"""Steps, waits and children, on the pages, in the command and in the metrics."""

import json
from datetime import UTC, datetime
from functools import partial

import anyio
import pytest

from aiodefer import Every, Retry
from aiodefer.durable import DurableScheduler, steps
from aiodefer.integrations.prometheus import SchedulerCollector

from ..durable.conftest import run  # noqa: F401
from .support import HOSTILE

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def command(request, kind, clock, run, monkeypatch):  # noqa: F811
    on_clock = partial(DurableScheduler, clock=clock)
    monkeypatch.setattr("aiodefer._cli.commands.DurableScheduler", on_clock)
    url = request.getfixturevalue(kind).url
    return lambda name, *more: anyio.to_thread.run_sync(run, name, url, *more)


async def echo(text: str) -> str:
    return text


async def refuse(text: str) -> None:
    raise ValueError(text)


async def start(site, function, when=0, **options):
    site.scheduler.task(function.__name__, **options)(function)
    job = await site.scheduler.schedule(when, function, key="k")
    await site.clock.advance(1)
    return job


def links(page):
    return {each["href"] for each in page.all("a")}


async def test_a_jobs_page_has_its_steps_and_run_now_ends_only_a_sleep(site, command):
    async def order():
        await steps.run(HOSTILE, echo, "<b>\x1b" + "x" * 100_000)
        with pytest.raises(Exception, match="has failed"):
            await steps.run("charge", refuse, HOSTILE)
        with pytest.raises(TimeoutError):
            await steps.receive("coupon", timeout=0)
        await steps.sleep("cool off", 7201)
        await steps.receive("approval", timeout=3 * 86_400 + 1)

    job = await start(site, order)
    page = await site.open("job", id=job.id)
    assert f'{HOSTILE} run succeeded "<b>\\u001bxxx' in page.text
    assert f"charge run failed ValueError: {HOSTILE}" in page.text
    assert "coupon receive timed out" in page.text
    assert "cool off sleep waiting Ends in 2 h, at 2030-01-01 02:00:01 1 s so far" in page.text
    assert (page.all("b"), len(page.all("script")), "x" * 200 in page.text) == ([], 1, False)
    assert "Sleeps at a step, and wakes in 2 h" in (await site.open("jobs")).text

    question = await site.press(page, "Run now")
    assert "Its sleep ends now" in question.text
    await site.press(question, "destroy")
    await site.clock.advance(1)
    for page in (await site.open("job", id=job.id), await site.open("jobs", name="order")):
        assert "Waits for a signal, and times out in 3 d" in page.text
        assert "Run now" not in page.text
    assert "There is nothing to run" in (await site.open("confirm", do="run", id=job.id)).text
    assert "children" not in (await site.open("confirm", do="cancel", id=job.id)).text
    status, _, complaint = await command("run-now", "k")
    assert (status, "give it one with send" in complaint) == (1, True)

    _, shown, _ = await command("show", job.id)
    assert "Steps, in order:" in shown
    assert ["cool", "off", "sleep", "succeeded"] in [x.split()[:4] for x in shown.splitlines()]
    assert ("\x1b" in shown, "x" * 100 in shown) == (False, False)
    story = json.loads((await command("show", job.id, "--json"))[1])
    states = [each["state"] for each in story["steps"]]
    assert states == ["succeeded", "failed", "expired", "succeeded", "waiting"]
    assert story["steps"][0]["result"] == "<b>\x1b" + "x" * 100_000


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_many_steps_come_a_page_at_a_time(site, command):
    async def count():
        for number in range(101):
            await steps.run(f"n{number}.", echo, "")
        await steps.receive("end")

    page = await site.open("job", id=(job := await start(site, count)).id)
    seen = []
    while True:
        seen.append([n for n in range(101) if f"n{n}. run" in page.text])
        if page.next is None:
            break
        page = await site.open(page.next)
    assert seen == [list(range(52, 101)), list(range(2, 52)), [0, 1]]
    assert "The last 100 of 102 steps" in (await command("show", job.id))[1]


async def test_parent_and_children_link_to_each_other(site, command):
    @site.scheduler.task("child")
    async def child(number: int):
        if number == 23:
            raise ValueError(HOSTILE)
        if number:
            await steps.receive("go")

    async def parent():
        await steps.gather("all", child, [(n,) for n in range(24)])

    job = await start(site, parent)
    [failed] = await site.scheduler.jobs(state="failed")
    page = await site.open("job", id=job.id)
    assert (len(page.ids), page.ids[0]) == (20, failed.id)
    assert page.all("progress") == [{"max": "24", "value": "2"}]
    for words in ("Waits for its children", "Only 20 are here", f"ValueError: {HOSTILE}"):
        assert words in page.text
    assert "Run now" not in page.text
    assert f"Parent parent #{job.id}" in (await site.open("job", id=failed.id)).text
    assert f"job?id={job.id}" in links(await site.open("jobs", name="child"))
    assert "waits for its children" in (await command("run-now", "k"))[2]
    assert "children of theirs are cancelled" in (await site.open("confirm", name="parent")).text

    question = await site.press(await site.open("jobs", name="parent"), "Cancel: job")
    assert "Its children are cancelled too." in question.text
    await site.press(question, "destroy")
    assert await site.scheduler.count("pending") == 0


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("when", [0, Every(600, first=0)], ids=["once", "series"])
@pytest.mark.parametrize("wait", ["signal", "sleep"])
async def test_the_end_of_time_is_never_shown(site, command, when, wait):
    async def patient():
        if wait == "sleep":
            await steps.sleep("for ever", datetime.max.replace(tzinfo=UTC))
        await steps.receive("go")

    job = await start(site, patient, when)
    addresses = ["", "jobs", "series", "runs", f"job?id={job.id}", f"confirm?id={job.id}"]
    pages = [await site.open(each) for each in addresses]
    texts = [page.text for page in pages]
    texts += [(await command(*each))[1] for each in (["jobs"], ["stats"], ["show", job.id])]
    assert {page.status for page in pages} == {200}
    assert [each for each in texts if "9999-" in each or "in 2,9" in each] == []
    assert "Nothing falls due in the next 24 hours" in texts[0]
    assert ("after this run" in texts[2]) == bool(when)


async def test_a_series_that_sleeps_in_its_slot_is_in_no_trouble(site, command):
    collector = SchedulerCollector(site.scheduler, by_name=True)

    async def hourly():
        if site.is_broken:
            site.is_broken = False
            raise ValueError("at first")
        await steps.sleep("long", 30 * 3600)

    await start(site, hourly, Every(3600, first=0), retry=Retry(2, backoff=[1]))
    await site.clock.advance(2 * 3600)
    overview, series = await site.open(), await site.open("series")
    for words in ("All is well", "2 runs", "1 failed", "Nothing falls due"):
        assert words in overview.text
    assert ("waiting" in series.text, "failing" in series.text) == (True, False)
    assert {"class": "idle", "title": "suspended"} in series.all("span")
    assert "at first" not in (await site.open("jobs")).text
    status, shown, _ = await command("stats", "--max-lateness", 1)
    assert (status, "failed" in shown) == (0, False)
    metrics = await anyio.to_thread.run_sync(lambda: list(collector.collect()))
    values = {each.name: each.value for metric in metrics for each in metric.samples}
    for name in ("jobs_failed", "series_failing", "lateness_seconds", "running_seconds"):
        assert values[f"aiodefer_task_{name}"] == 0


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_wait_is_no_lateness_in_the_metrics(site):
    collector = SchedulerCollector(site.scheduler, by_name=True)

    async def nap():
        await steps.sleep("nap", 100)

    await start(site, nap)
    await site.clock.advance(100)
    values = {each.name: each.value for metric in collector.collect() for each in metric.samples}
    assert values["aiodefer_task_run_lateness_seconds_count"] == 2
    assert values["aiodefer_task_run_lateness_seconds_sum"] < 1


async def test_send(site, command):
    async def approve():
        site.ran.append([await steps.receive("first"), await steps.receive("second")])

    await start(site, approve)
    for text in ("yes", "{'by': 1}", "NaN", "1e999", "", "[" * 100_000):
        status, _, complaint = await command("send", "k", "first", text)
        assert (status, "is not JSON" in complaint, len(complaint) < 500) == (1, True, True)
    assert "no pending or running job" in (await command("send", "other", "first"))[2]
    assert await command("send", "k", "second") == (0, "Sent 'second' to 'k'.\n", "")
    status, _, complaint = await command("send", "k", "second", "2")
    assert (status, "did not take the signal 'second'" in complaint) == (1, True)
    assert (await command("send", "k", "first", '{"by": "\\u001b\'"}'))[0] == 0
    await site.clock.advance(601)
    assert site.ran == [[{"by": "\x1b'"}, None]]

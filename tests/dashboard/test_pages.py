"""What the pages say, in memory and on both stores."""

import gc
import weakref
from datetime import datetime, timedelta

import pytest

from aiodefer import Calendar, Cron, Every, Scheduler
from aiodefer.dashboard import _scans, dashboard
from aiodefer.durable import DurableScheduler

from .support import Page, Site, client_of

pytestmark = pytest.mark.anyio

stores = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
in_memory = pytest.mark.parametrize("kind", ["memory"])


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"], indirect=True)
async def test_each_page_says_what_it_is_for_while_it_is_empty(site):
    assert "All is well" in (await site.open()).text
    assert "No jobs" in (await site.open("jobs")).text
    assert "No runs yet" in (await site.open("runs")).text
    assert "Declare one with" in (await site.open("series")).text
    assert "process" in (await site.open("workers")).text
    missing = await site.open("job", id=10**9)
    assert (missing.status, "There is no such job" in missing.text) == (404, True)


async def test_the_overview_begins_with_what_is_wrong(site):
    await site.add(0, "broken", "once")
    await site.add(0, "slow")
    await site.add(Every(600), "broken", key="nightly")
    await site.add(0, "crawl", "a")
    await site.add(0, "crawl", "a")
    await site.press(await site.open("job", id=(await site.add(9000, "mail")).id), "Pause")
    await site.clock.advance(1000)
    problems, rest = (await site.open()).text.split(" Tasks ")
    expected = [
        "The series broken failed its last run",
        "1 job of broken failed for good",
        "slow has been running for 16 min",
        "crawl has waited 16 min for a key or a limit",
        "1 job of mail is paused",
    ]
    places = [problems.index(each) for each in expected]
    assert places == sorted(places)
    assert "4 runs" in rest
    assert "4 failed" in rest


@in_memory
async def test_a_backlog_is_late_unless_it_is_paused(kind, clock):
    site = Site(Scheduler(clock=clock, max_concurrency=1), clock)
    async with site.scheduler, site.client:
        await site.add(0, "slow")
        job = await site.add(1, "mail")
        await clock.advance(121)
        assert "mail is 2 min behind" in (await site.open()).text
        assert "Waits for a free slot" in (await site.open("job", id=job.id)).text
        site.scheduler.pause()
        text = (await site.open()).text
        assert "The scheduler is paused" in text
        assert "min behind" not in text
        await site.scheduler.stop("cancel")


@stores
async def test_work_that_no_worker_would_do_is_shown(request, kind, clock):
    url = request.getfixturevalue(kind).url
    old, new = DurableScheduler(url, clock=clock), DurableScheduler(url, clock=clock)

    @old.scheduled(Every(86_400), name="removed")
    async def removed(): ...

    @old.task("export")
    async def export(): ...

    async with old:
        pass
    job = await old.schedule(0, export)
    await clock.advance(300)
    site = Site(new, clock)
    async with site.client:
        assert "No worker is alive" in (await site.open("workers")).text
        async with new:
            text = (await site.open()).text
            assert "No worker serves export 1 job has been due for 5 min" in text
            assert "No live worker declares the series removed" in text
            assert "No worker serves removed" not in text
            assert "orphan" in (await site.open("series")).text
            assert "No worker serves its task" in (await site.open("job", id=job.id)).text
            assert "mail" in (await site.open("workers")).text


async def test_a_job_says_why_it_waits(site):
    holder = await site.add(0, "slow", key="k")
    await site.add(0, "crawl", "host-a")
    waiting = {
        "Due in 59 min": await site.add(3600, "mail"),
        "Retries in 9 s": await site.add(0, "broken"),
        f"Its key is held by job {holder.id}, which is running": await site.add(
            0, "mail", key="k", on_conflict="queue"
        ),
        "Its limit polite (1 at once) is used up for": await site.add(0, "crawl", "host-a"),
    }
    await site.clock.advance(1)
    for reason, job in waiting.items():
        assert f"Why it is waiting {reason}" in (await site.open("job", id=job.id)).text
    assert "Why it is waiting" not in (await site.open("job", id=holder.id)).text


async def test_a_job_shows_its_arguments_attempts_and_tracebacks(site):
    failing, good = await site.add(0, "broken", "parcel 7"), await site.add(0, "mail")
    await site.clock.advance(1)
    assert "parcel 7" in (await site.open("job", id=failing.id)).text.partition("Arguments")[2][:15]
    await site.clock.advance(20)
    text = (await site.open("job", id=failing.id)).text
    assert text.index("Attempt 2") < text.index("Attempt 1")
    assert text.count("in break_down raise ValueError") == 2
    assert "succeeded Attempt 1" in (await site.open("job", id=good.id)).text
    assert (await site.open("runs", outcome="failed")).text.count("no good: parcel 7") == 2
    assert "no good" not in (await site.open("runs", name="mail")).text


@in_memory
async def test_only_as_much_of_an_argument_is_read_as_is_shown(site):
    class Part:
        looks = 0

        def __repr__(self):
            Part.looks += 1
            return "part"

    class Broken:
        def __repr__(self):
            raise ValueError

    cycle = []
    cycle.append(cycle)
    url = f"postgresql://app:{'secret' * 20}@db/{'x' * 200}"
    args = url, Broken(), (set(),), cycle, {"file": b"x" * 9}, dict.fromkeys(range(50_000), Part())
    job = await site.scheduler.schedule(999, print, *args)
    assert "secret" not in (await site.open("jobs")).text
    text = (await site.open("job", id=job.id)).text
    assert "secret" not in text
    assert "<Broken> (set(),) [[[[[[[[…]]]]]]]] {'file': b'xxxxxxxxx'} {0: part, 1: part," in text
    assert 100 < Part.looks < 1000


async def test_filters_narrow_the_jobs(site):
    failed = await site.add(0, "broken", key="a", tag="x")
    await site.clock.advance(20)
    running = await site.add(0, "slow", key="a")
    tagged, plain = await site.add(50, "mail", tag="x"), await site.add(60, "mail", key="b")
    await site.press(await site.open("job", id=plain.id), "Pause")
    await site.clock.advance(1)

    async def listed(**query):
        return (await site.open("jobs", **query)).ids

    kept = [failed.id] * site.is_stored
    assert await listed() == [*kept, running.id, tagged.id, plain.id]
    assert await listed(state="failed") == await listed(state="failed", key="a") == [failed.id]
    assert await listed(state="running") == [running.id]
    assert await listed(state="paused") == await listed(key="b") == [plain.id]
    assert await listed(name="mail") == [tagged.id, plain.id]
    assert await listed(tag="x") == [*kept, tagged.id]
    assert await listed(key="a") == [running.id, failed.id]
    assert await listed(key="a", name="mail") == await listed(state="failed", key="b") == []


@pytest.mark.parametrize("query", ["jobs", "jobs?key=k", "jobs?tag=t"])
async def test_pages_hold_each_job_once(site, query):
    added = [await site.add(60, "mail", key="k", tag="t", on_conflict="queue") for _ in range(53)]
    first = await site.open(query)
    second = await site.open(first.next)
    assert (len(first.ids), second.next) == (50, None)
    assert first.ids + second.ids == [job.id for job in added]


async def test_a_series_shows_its_last_outcomes_and_its_next_times(site):
    await site.add(Cron("0 * * * *"), "broken", key="hourly")
    hour = (site.clock.now().hour + 3) % 24
    await site.clock.advance(3700)
    site.is_broken = False
    assert "failing" in (await site.open("series")).text
    await site.clock.advance(3600)
    page = await site.open("series")
    assert "failing" not in page.text
    labels = [each.get("aria-label") for each in page.all("a")]
    assert "Last runs, newest first: succeeded, failed, failed" in labels
    hours = [int(each["datetime"][11:13]) for each in page.all("time")]
    assert hours == [hour, (hour + 1) % 24, (hour + 2) % 24]


async def test_a_series_that_waits_to_retry_gives_that_as_its_next_time(site):
    await site.add(Every(600), "broken", key="s")
    start = site.clock.now()

    async def next_times():
        times = (await site.open("series")).all("time")
        return [(datetime.fromisoformat(each["datetime"]) - start).seconds for each in times]

    assert await next_times() == [600, 1200, 1800]
    await site.clock.advance(601)
    assert await next_times() == [610, 1200, 1800]


async def test_failing_series_are_listed_however_many_others_there_are(site, monkeypatch):
    for module in ("_pages", "_memory", "_stored"):
        monkeypatch.setattr(f"aiodefer.dashboard.{module}.MAX_SERIES", 3)
    monkeypatch.setattr("aiodefer.durable._store.reads.counts._MAX_NOTES", 1)
    failing = []
    for key in "abcdefgh":  # Neither the oldest, the newest nor the soonest.
        if key in "de":
            failing.append(await site.add(Every(9000, first=0), "broken", key=key))
        else:
            await site.add(Every(500), "mail", key=key)
    await site.clock.advance(20)
    page = await site.open("series")
    assert (page.ids[:2], len(page.ids)) == ([job.id for job in failing], 3)
    assert page.text.count(" failing ") == 2
    assert "only 3 of the series" in (await site.open()).text


@stores
async def test_a_retried_job_names_the_later_run_that_holds_its_key(site):
    failed = await site.add(0, "broken", key="k")
    await site.clock.advance(20)
    holder = await site.add(0, "slow", key="k")
    await site.clock.advance(1)
    await site.scheduler.cancel("k")
    await site.scheduler.retry(failed.id)
    assert f"Its key is held by job {holder.id}" in (await site.open("job", id=failed.id)).text


async def test_the_timeline_counts_jobs_and_slots_of_the_next_day(site):
    await site.add(Every(7200, first=100), "slow", key="a")
    await site.add(Every(1, times=5000), "broken", key="b")
    for delay in (100, 50_000, 90_000):
        await site.add(delay, "mail")
    labels = {each["aria-label"] for each in (await site.open()).all("svg")}
    assert {"12 runs due", "5,000 runs due", "2 runs due"} <= labels


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
async def test_looking_ahead_at_a_calendar_that_will_fail_harms_nothing(site):
    end = site.clock.now() + timedelta(hours=5)

    def hourly(moment):
        if moment >= end:
            raise LookupError("the rota is not written yet")
        return moment + timedelta(hours=1)

    @site.scheduler.scheduled(Calendar(hourly), name="rota")
    async def rota():
        site.ran.append("rota")

    await site.clock.advance(1)
    assert len((await site.open("series")).all("time")) == 3
    assert "5 runs due" in {each["aria-label"] for each in (await site.open()).all("svg")}
    await site.clock.advance(7200)
    assert site.ran == ["rota"] * 2


@stores
async def test_a_run_whose_worker_is_gone_is_stuck(request, kind, clock):
    database = request.getfixturevalue(kind)
    site = Site(DurableScheduler(database.url, clock=clock, worker=False), clock)
    async with site.scheduler, site.client:
        job = await site.add(0, "mail")
        database.execute("UPDATE aiodefer_jobs SET state = 'running', token = 1, attempts = 1")
        await clock.advance(1)
        text = (await site.open()).text
        assert "1 run of mail lost its worker" in text
        assert "No worker serves mail 1 job has been due" in text
        assert "stopped renewing its lease" in (await site.open("job", id=job.id)).text


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"], indirect=True)
async def test_a_long_count_says_so_and_ends_after_the_response(site, monkeypatch):
    monkeypatch.setattr(_scans, "WORK_PER_REQUEST", 1000)
    await site.add_many(90_000, "mail", 4321)
    first = (await site.open()).text
    assert "Still counting" in first
    assert "All is well" not in first
    second = (await site.open()).text
    assert "Still counting" not in second
    assert "mail 4,321" in second


@stores
async def test_the_charts_count_each_run_once_over_many_steps(site, monkeypatch):
    monkeypatch.setattr("aiodefer.durable._store.reads.counts.ROWS_PER_STEP", 3)
    for delay in (0, 10, 4000, 4001):
        await site.add_many(delay, "mail", 5)
    await site.add(0, "broken")
    await site.clock.advance(5000)
    day, hour = (await site.open()).text, (await site.open(span="hour")).text
    assert ("22 runs" in day, "2 failed" in day) == (True, True)
    assert ("10 runs" in hour, "0 failed" in hour) == (True, True)


async def test_one_overview_has_the_problems_of_both(sqlite, clock):
    scheduler, jobs = Scheduler(clock=clock), DurableScheduler(sqlite.url, clock=clock)
    await jobs.pause_task("export")
    async with client_of(dashboard(scheduler, jobs, authorize=lambda request: True)) as client:
        for address in ("", "?in=memory"):
            text = Page(await client.get(address)).text
            assert "The task export is paused" in text
            assert "The scheduler is not started" in text
    await jobs.stop()


@in_memory
async def test_it_keeps_no_argument_or_result_alive(site):
    class Parcel:
        pass

    async def forward(parcel):
        return parcel

    async def drop(parcel):
        raise ValueError

    parcels = weakref.WeakSet()
    for callback in (forward, drop):
        parcels.add(parcel := Parcel())
        await site.scheduler.schedule(5, callback, parcel)
    del parcel
    assert len((await site.open("jobs")).ids) == 2
    await site.clock.advance(10)
    gc.collect()
    assert not parcels


async def test_a_discarded_dashboard_stops_listening():
    scheduler = Scheduler()
    app = dashboard(scheduler, authorize=lambda request: True)
    assert scheduler._table.events.listeners
    del app
    gc.collect()
    assert not scheduler._table.events.listeners

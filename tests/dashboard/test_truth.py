"""No page says what it does not know, in memory or on either store."""

import threading
from dataclasses import replace
from datetime import timedelta

import anyio
import pytest

from aiodefer import Calendar, Every, Limit, Retry, Scheduler, Snooze
from aiodefer.dashboard import _recorder, _scans, _source
from aiodefer.durable import DurableScheduler, StoreError
from aiodefer.durable._admin import Admin
from aiodefer.durable._rules.figures import OldSnapshot

from .support import Site

pytestmark = pytest.mark.anyio

stores = pytest.mark.parametrize("kind", ["sqlite", "postgres"])
one_store = pytest.mark.parametrize("kind", ["sqlite"])
in_memory = pytest.mark.parametrize("kind", ["memory"])


def declare(site, function, **options):
    """Make `function` a task that `site.add` knows by its name."""
    site._tasks[function.__name__] = function, options
    if site.is_stored:
        site.scheduler.task(function.__name__, **options)(function)


def reasons(page):
    return [attrs["data-reason"] for _, attrs in page.elements if "data-reason" in attrs]


def address(page, part):
    return next(each["href"] for each in page.all("a") if part in each["href"])


def runs_of(page):
    return [row for row in page.all("tr") if row.get("id", "").startswith("run-")]


async def pause_all(site, name):
    if site.is_stored:
        await site.scheduler.pause_task(name)
    else:
        site.scheduler.pause()


async def test_a_snooze_and_its_hold_are_named(site):
    async def polite():
        site.ran.append("try")
        if len(site.ran) == 1:
            raise ValueError("an old error")
        raise Snooze(600, hold_limit=True)

    declare(site, polite, retry=Retry(3, backoff=[1]), limit=Limit("api", concurrency=1))
    snoozed = await site.add(0, "polite")
    await site.clock.advance(2)
    held = await site.add(0, "polite")
    await site.clock.advance(1)
    listed = await site.open("jobs")
    assert reasons(listed) == ["hold", "snooze", "hold"]
    assert "an old error" not in listed.text
    assert "It snoozed, and is due in 9 min" in (await site.open("job", id=snoozed.id)).text
    assert "A snooze holds its limit api (1 at once)" in (await site.open("job", id=held.id)).text


@one_store
async def test_a_key_holder_is_described_as_on_its_own_page(kind, sqlite, clock):
    site = Site(DurableScheduler(sqlite.url, clock=clock, worker=False), clock)
    async with site.scheduler, site.client:
        await site.add(0, "mail", key="k")
        sqlite.execute("UPDATE aiodefer_jobs SET state = 'running', token = 1, attempts = 1")
        behind = await site.add(0, "mail", key="k", on_conflict="queue")
        await clock.advance(1)
        assert "which has lost its worker" in (await site.open("job", id=behind.id)).text


@in_memory
async def test_a_key_holder_that_timed_out_in_its_thread_has_failed(kind):
    release, timed_out = threading.Event(), anyio.Event()
    site = Site(Scheduler(on_error=lambda job, error: timed_out.set()), None)
    async with site.scheduler, site.client:
        try:
            await site.scheduler.schedule(0, release.wait, 10, key="k", timeout=0.1)
            behind = await site.add(0, "mail", key="k", on_conflict="queue")
            await timed_out.wait()
            text = (await site.open("job", id=behind.id)).text
        finally:
            release.set()
    assert "which has failed, but whose run has not returned" in text


@one_store
async def test_an_unreadable_job_does_not_wait_for_a_free_worker(site, sqlite):
    job = await site.add(5, "mail")
    sqlite.execute("UPDATE aiodefer_jobs SET args = '[1, 2, 3]'")
    await site.clock.advance(5.1)
    page = await site.open("job", id=job.id)
    assert reasons(page) == ["unreadable"]
    assert "A worker could not read it" in page.text
    assert "A worker could not read 1 job of mail" in (await site.open()).text


async def test_a_failing_series_says_what_will_happen(site):
    await site.add(Every(3600, first=0), "broken", key="s")
    await site.clock.advance(1)
    assert "broken failed its last run It is tried again in 9 s" in (await site.open()).text
    await site.clock.advance(20)
    assert "Its next run is due in 59 min" in (await site.open()).text
    await pause_all(site, "broken")
    assert "does not run again until it is resumed" in (await site.open()).text


@pytest.mark.parametrize(("key", "times"), [("broken", 1), ("other", 2)])
async def test_a_series_that_failed_its_last_slot_is_a_problem_for_a_day(site, key, times):
    await site.add(Every(60, times=times), "broken", key=key)
    await site.clock.advance(8 * 3600)
    line = "series broken ended with a failed run" if site.is_stored else "broken failed for good"
    assert line in (await site.open()).text
    await site.clock.advance(17 * 3600)
    assert "All is well" in (await site.open()).text


async def test_expired_jobs_and_slots_are_a_problem(site):
    async def stale(): ...

    declare(site, stale)
    await pause_all(site, "stale")
    for _ in range(3):
        await site.add(1, "stale", max_lateness=5)
    await site.add(Every(86_400, first=1), "stale", key="nightly", max_lateness=5)
    await site.clock.advance(60)
    if site.is_stored:
        await site.scheduler.resume_task("stale")
    else:
        site.scheduler.resume()
    await site.clock.advance(1)
    page = await site.open()
    assert "4 runs of stale expired without starting" in page.text
    assert len(runs_of(await site.open(address(page, "outcome=expired")))) == 4


@stores
async def test_an_orphan_may_only_have_lost_its_worker(request, kind, clock):
    database = request.getfixturevalue(kind)
    old = DurableScheduler(database.url, clock=clock)

    @old.scheduled(Every(60), name="report")
    async def report(): ...

    async with old:
        pass
    now = int(clock.now().timestamp() * 1e6)
    database.execute(
        "INSERT INTO aiodefer_workers (id, host, pid, version, tasks, series, running, started_at,"
        " seen_at, expires_at)"
        f""" VALUES ('w', 'h', 1, '0', '[]', '["report"]', 0, 0, {now}, {now})"""
    )
    await clock.advance(300)
    site = Site(DurableScheduler(database.url, clock=clock), clock)
    async with site.scheduler, site.client:
        text = (await site.open()).text
    assert "may be down: it was last seen 5 min ago. A run has been due for 4 min" in text


@pytest.fixture
async def narrow(request, kind, clock):
    """A site whose worker runs one job at a time."""
    options = {"clock": clock, "max_concurrency": 1}
    if kind == "memory":
        site = Site(Scheduler(**options), clock)
    else:
        url = request.getfixturevalue(kind).url
        site = Site(DurableScheduler(url, lease=3600, poll_interval=600, **options), clock)
    async with site.scheduler, site.client:
        yield site
        await site.scheduler.stop("cancel")


async def test_paused_jobs_are_not_among_the_late(narrow):
    await narrow.add(0, "slow")
    await narrow.add_many(10, "mail", 2)
    paused = await narrow.add(5, "mail", key="k")
    await narrow.scheduler.pause("k") if narrow.is_stored else paused.pause()
    await narrow.clock.advance(130)
    assert "mail is 2 min behind 2 jobs are due" in (await narrow.open()).text
    assert reasons(await narrow.open("jobs")) == ["pause", "capacity", "capacity"]


async def test_a_shut_limit_is_named_although_the_worker_is_full(narrow):
    await narrow.add(0, "crawl", "host")
    job = await narrow.add(10, "crawl", "host")
    await narrow.clock.advance(1000)
    page = await narrow.open("job", id=job.id)
    assert reasons(page) == ["limit"]
    assert "Its limit polite (1 at once) is used up for" in page.text
    overview = (await narrow.open()).text
    assert "crawl has waited 16 min for a key or a limit" in overview
    assert "jobs are due" not in overview
    assert "job is due" not in overview


@pytest.mark.parametrize(("minutes", "wait"), [(5, "4 min 50 s"), (30, "29 min")])
async def test_a_job_whose_limit_has_reopened_is_late_only_since_then(narrow, minutes, wait):
    async def polite(): ...

    declare(narrow, polite, limit=Limit("api", rate=1, per=60 * minutes))
    await narrow.add(0, "polite")
    job = await narrow.add(1, "polite")
    await narrow.add(2, "slow")
    await narrow.clock.advance(10)
    page = await narrow.open("job", id=job.id)
    assert f"is used up. There is room in {wait}" in page.text
    await narrow.clock.advance(60 * minutes + 120)
    page = await narrow.open("job", id=job.id)
    assert reasons(page) == ["capacity"]
    assert "used up" not in page.text
    overview = (await narrow.open()).text
    assert "polite is 2 min 10 s behind 1 job is due" in overview
    assert "for a key or a limit" not in overview


@stores
async def test_a_failing_series_without_a_worker_is_promised_no_run(request, kind, clock):
    database = request.getfixturevalue(kind)
    old = Site(DurableScheduler(database.url, clock=clock, on_error=lambda job, error: None), clock)
    async with old.scheduler, old.client:
        await old.add(Every(3600, first=0), "broken", key="s")
        await clock.advance(20)
    site = Site(DurableScheduler(database.url, clock=clock, worker=False), clock)
    async with site.scheduler, site.client:
        text = (await site.open()).text
        assert "failed its last run It does not run again until a worker serves it" in text
        database.execute("UPDATE aiodefer_jobs SET state = 'running', attempts = 1, visible_at = 1")
        assert "failed its last run Its latest run has lost its worker" in (await site.open()).text


async def test_a_count_from_before_a_change_is_not_shown_after_it():
    scans, visit = _scans.Scans(), _scans.Visit()

    async def count_across_a_change(result):
        scans.forget()
        yield _scans.WORK_PER_REQUEST + 1

    async def count(result):
        yield 1

    await scans.read(visit, "census", "old", count_across_a_change)
    assert await scans.read(visit, "census", "new", count) == "new"
    await visit.close()


async def test_a_day_is_a_whole_day(site):
    await site.clock.advance(1500 - site.clock.now().timestamp() % 1800 + 1800)
    await site.add(0, "mail")
    await site.clock.advance(86_400 - 60)
    await site.add(86_400 - 300, "slow")
    await site.add(86_400 + 60, "slow")
    await site.add(Every(86_400, first=86_400 - 300), "crawl", "a", key="daily")
    page = await site.open()
    labels = [each["aria-label"] for each in page.all("svg")]
    assert labels[0].startswith("1 runs in the last day")
    assert labels.count("1 run due") == 2


@one_store
async def test_what_this_process_cannot_know_is_not_made_up(kind, sqlite, clock):
    worker = DurableScheduler(sqlite.url, clock=clock, history=None, poll_interval=600)

    @worker.scheduled(Calendar(lambda moment: moment + timedelta(hours=1)), name="rota")
    async def rota(): ...

    async with worker:
        await clock.advance(3700)
    site = Site(DurableScheduler(sqlite.url, clock=clock, worker=False), clock)
    async with site.scheduler, site.client:
        overview, series = (await site.open()).text, (await site.open("series")).text
    assert "whose times after the next are not known" in overview
    assert "history=None are not known" in overview
    assert "0 runs" not in overview
    assert "A trigger that this process lacks" in series
    assert "Not known" in series


async def test_a_number_opens_the_list_that_it_counts(site):
    await site.add(0, "broken")
    await site.clock.advance(7200)
    for key in "ab":
        await site.add(Every(9000, first=0), "broken", key=key)
    await site.add(Every(9000), "broken", key="untried")
    await site.clock.advance(20)
    page = await site.open(span="hour")
    assert "1 + 2 series" in page.text
    assert len((await site.open(address(page, "state=failed"))).ids) == 1
    assert len((await site.open(address(page, "failing="))).ids) == 2
    assert "4 failed" in page.text
    assert len(runs_of(await site.open(address(page, "outcome=failed&since")))) == 4


async def test_every_run_has_an_address(site):
    job = await site.add(Every(60, first=0), "broken", "long ago", key="s")
    await site.clock.advance(1)
    site.is_broken = False
    await site.clock.advance(1500)
    assert "in break_down" not in (await site.open("job", id=job.id)).text
    page = await site.open(address(await site.open("runs", outcome="failed"), "run="))
    assert "in break_down raise ValueError" in page.text
    assert "open" in page.all("details")[1]


@in_memory
async def test_a_success_is_remembered_as_long_as_the_failures_before_it(site):
    job = await site.add(0, "broken")
    await site.clock.advance(1)
    site.is_broken = False
    await site.add_many(20, "mail", _recorder.MAX_RUNS)
    await site.clock.advance(30)
    assert f"#{job.id} succeeded" in (await site.open("job", id=job.id)).text


async def test_a_search_by_key_finds_every_job_of_the_key(site):
    failed = await site.add(0, "broken", key="k")
    await site.clock.advance(20)
    line = [await site.add(900 - n, "mail", key="k", on_conflict="queue") for n in range(50)]
    first = await site.open("jobs", key="k ")
    second = await site.open(first.next)
    assert (first.ids, second.ids, second.next) == ([job.id for job in line], [failed.id], None)
    assert len(runs_of(await site.open(address(first, "runs?key=")))) == 2
    assert len(runs_of(await site.open("runs", key=" k"))) == 2


async def test_long_texts_keep_their_ends_and_an_ended_job_says_how(site):
    job = await site.add(5, "mail", key="x" * 100 + "-north")
    assert "x-north" in (await site.open("jobs")).text
    failing = await site.add(0, "broken", "y" * 30_000 + " the end")
    await site.clock.advance(20)
    text = (await site.open("job", id=job.id)).text
    assert f"#{job.id} succeeded" in text
    assert "x-north" in text
    if not site.is_stored:
        assert "y the end" in (await site.open("job", id=failing.id)).text


@one_store
async def test_filters_and_lists_leave_nothing_out(site):
    for number in range(25):
        site.scheduler.task(f"task-{number:02}")(lambda: None)
    job = await site.add(60, "mail")
    await site.scheduler.pause_task("mail")
    await site.clock.advance(1)
    assert (await site.open("jobs", state="paused")).ids == [job.id]
    assert "task-24" in (await site.open("workers")).text
    assert {"type": "hidden", "name": "id", "value": "7"} in (await site.open("runs", id=7)).all(
        "input"
    )
    assert "No more tasks" in (await site.open(offset=500)).text
    assert "No more series" in (await site.open("series", offset=500)).text
    assert "No more runs" in (await site.open("runs", after="1_1_1")).text
    assert (await site.open("runs", since=2**62)).status == 400


@one_store
async def test_workers_are_not_given_up_just_after_an_outage(kind, sqlite, clock, monkeypatch):
    async def fail(*args):
        raise StoreError("the database is down")

    site = Site(DurableScheduler(sqlite.url, clock=clock, worker=False), clock)
    async with site.scheduler, site.client:
        await site.add(60, "mail")
        with monkeypatch.context() as outage:
            outage.setattr(Admin, "_read", fail)
            assert (await site.open("jobs")).status == 503
        text = (await site.open()).text
        assert "have not reported since the store came back" in text
        assert "No worker serves" not in text
        assert "No worker has reported yet" in (await site.open("workers")).text
        monkeypatch.setattr(_source, "_RECOVERY", 0)
        assert "No worker serves mail" in (await site.open()).text


@one_store
async def test_an_old_snapshot_is_a_problem(site, monkeypatch):
    read = Admin.figures

    async def figures(admin, limit):
        return replace(await read(admin, limit), old_snapshot=OldSnapshot(4711, 900, 250_000))

    monkeypatch.setattr(Admin, "figures", figures)
    text = (await site.open()).text
    assert "An open transaction slows the store The database session with pid 4711" in text

"""Why a job waits: every reader gives the same answer, for each condition alone and in pairs."""

import json
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import anyio
import pytest

from aiodefer import Every, Limit, Retry, Snooze, Wait
from aiodefer.dashboard import dashboard
from aiodefer.durable import DurableScheduler
from aiodefer.integrations.prometheus import SchedulerCollector

from ..dashboard.support import Page, client_of
from ..durable.conftest import run  # noqa: F401
from ..durable.support import ONE_LOOP, at

pytestmark = [pytest.mark.anyio, pytest.mark.rules_only]

LATER = 1000
ROOM = 40
ORDER = "pause time retry snooze unreadable key hold limit unserved capacity".split()  # noqa: SIM905
NOT_DUE = {"time", "retry", "snooze"}
AFTER_A_CLAIM = {"retry", "snooze", "unreadable"}
OF_LIMIT = {"hold", "concurrency", "rate"}


def alone_and_in_pairs(conditions):
    for chosen in (*combinations(conditions, 1), *combinations(conditions, 2)):
        own = (NOT_DUE | AFTER_A_CLAIM) & set(chosen)
        # A job has one reason of its own, and one that has been claimed is first in its line.
        if len(own) < 2 and not ("key" in chosen and own & AFTER_A_CLAIM):
            yield set(chosen)


@dataclass
class Subject:
    """A job with a task, a key and a limit of its own, all named after its conditions."""

    conditions: set
    job: object = None
    key_holder: int | None = None
    next_try: object = None

    @property
    def name(self):
        return "+".join(sorted(self.conditions)) or "plain"

    @property
    def is_due(self):
        return not self.conditions & NOT_DUE

    def expected(self, *, is_all_paused=False, is_served=True):
        conditions, name = self.conditions, self.name
        waits = [Wait(each, at(LATER)) for each in conditions & NOT_DUE]
        if "pause" in conditions or is_all_paused:
            waits.append(Wait("pause"))
        if "unreadable" in conditions:
            waits.append(Wait("unreadable", self.next_try))
        if "key" in conditions:
            waits.append(Wait("key", job_id=self.key_holder))
        if "hold" in conditions:
            waits.append(Wait("hold", at(2 * LATER), limit=name))
        if self.is_due and "concurrency" in conditions:
            waits.append(Wait("limit", limit=name))
        elif self.is_due and "rate" in conditions:
            waits.append(Wait("limit", at(LATER + 0.25), limit=name))
        if not is_served:
            waits.append(Wait("unserved"))
        return sorted(waits, key=lambda wait: ORDER.index(wait.reason)) or [Wait("capacity")]

    async def schedule(self, jobs):
        conditions = self.conditions

        async def call(number: int):
            raise Snooze(at(LATER)) if "snooze" in conditions else OSError("down")

        options = {"name": self.name, "key": self.name, "on_conflict": "queue"}
        if conditions & OF_LIMIT:
            concurrency = 1 if "concurrency" in conditions else ROOM
            rate = 1 if "rate" in conditions else ROOM
            options["limit"] = Limit(self.name, concurrency=concurrency, rate=rate, per=LATER)
        when = at(LATER) if "time" in conditions else 0.125
        retry = Retry(2, backoff=[LATER - 0.125])
        self.job = await jobs.schedule(when, call, 1, retry=retry, **options)
        if "unreadable" in conditions:
            jobs.db.execute(f"UPDATE aiodefer_jobs SET args = '[[]]' WHERE id = {self.job.id}")

    async def obstruct(self, jobs, clock):
        """Schedule the other jobs that take its key, or fill or hold its group."""

        async def occupy():
            await clock.sleep(LATER)

        async def hold():
            raise Snooze(at(2 * LATER), hold_limit=True)

        wide = Limit(self.name, rate=ROOM, per=LATER)
        if "key" in self.conditions:
            self.key_holder = (await jobs.schedule(0.125, occupy, key=self.name)).id
        if self.conditions & {"concurrency", "rate"}:
            await jobs.schedule(0.125, occupy, limit=wide)
        if "hold" in self.conditions:
            await jobs.schedule(0.125, hold, limit=wide)


async def arrange(jobs, clock, subjects):
    claimed = [each for each in subjects if each.conditions & AFTER_A_CLAIM]
    for subject in claimed:
        await subject.schedule(jobs)
    await clock.advance(0.125)
    for subject in subjects:
        await subject.obstruct(jobs, clock)
    await clock.advance(0.125)
    for subject in subjects:
        if subject not in claimed:
            await subject.schedule(jobs)
        # Nobody tries a paused job again.
        if subject.conditions & {"unreadable", "pause"} == {"unreadable"}:
            row = f"FROM aiodefer_jobs WHERE id = {subject.job.id}"
            [(micros,)] = jobs.db.execute(f"SELECT visible_at {row}")
            subject.next_try = at(micros / 1e6 - at(0).timestamp())
        if "pause" in subject.conditions:
            assert await jobs.steer("pause", subject.name)
    await clock.advance(0.25)


async def metrics_of(scheduler):
    """From a thread, since on the loop a scrape does not wait for a store."""
    families = await anyio.to_thread.run_sync(lambda: list(SchedulerCollector(scheduler).collect()))
    samples = [sample for family in families for sample in family.samples]
    return {(each.name, each.labels.get("task")): each.value for each in samples}


def check_page(page, waits):
    shown = [attrs["data-reason"] for _, attrs in page.elements if "data-reason" in attrs]
    assert shown == [wait.reason for wait in waits]


async def check_memory(scheduler, expected):
    for subject, waits in expected:
        assert list(await anyio.to_thread.run_sync(subject.job.explain)) == waits, subject.name
        assert scheduler.jobs(name=subject.name) == [subject.job]
    pending = [job for job in scheduler.jobs() if job.state == "pending"]
    assert [job for job in scheduler.jobs() if job.explain()] == pending
    assert scheduler.statistics().pending == len(pending)
    assert (await metrics_of(scheduler))["aiodefer_jobs_pending", None] == len(pending)


async def check_store(reader, stats, expected):
    tasks = {task.name: task for task in await reader.tasks()}
    printed = {task["name"]: task for task in stats["tasks"]}
    metrics = await metrics_of(reader)
    for subject, waits in expected:
        name, reasons = subject.name, {wait.reason for wait in waits}
        assert list(await reader.explain(subject.job.id)) == waits, name
        assert await reader.count("pending", name=name) == 1
        for figure, value in {"pending": 1, "due": subject.is_due, "running": 0}.items():
            assert getattr(tasks[name], figure) == printed[name][figure] == value, name
            assert metrics[f"aiodefer_task_jobs_{figure}", name] == value, name
        if not subject.is_due:
            counted_as = []
        elif "pause" in reasons:
            counted_as = ["due_paused"]
        elif "unreadable" in reasons:
            counted_as = ["due_unreadable"]
        else:
            counted_as = ["due_held" if reasons & {"key", "hold", "limit"} else "due_ready"]
        parts = [part for part, count in printed[name].items() if part[:4] == "due_" and count]
        assert parts == counted_as, name
        lateness = tasks[name].lateness
        assert (lateness > 0) == (counted_as == ["due_ready"]), name
        assert printed[name]["lateness"] == lateness
        assert metrics["aiodefer_task_lateness_seconds", name] == lateness
    pending = (await reader.statistics()).pending
    assert await reader.count("pending") == sum(task.pending for task in tasks.values()) == pending


@pytest.fixture
def check(clock, run, monkeypatch):  # noqa: F811
    """Compares all readers with the subjects' conditions. A store's reader knows no task."""
    on_clock = partial(DurableScheduler, clock=clock)
    monkeypatch.setattr("aiodefer._cli.commands.DurableScheduler", on_clock)

    async def check_pages(scheduler, expected):
        async with client_of(dashboard(scheduler, authorize=lambda request: True)) as client:
            for subject, waits in expected:
                check_page(Page(await client.get(f"job?id={subject.job.id}")), waits)

    async def check(jobs, subjects, **situation):
        expected = [(subject, subject.expected(**situation)) for subject in subjects]
        if not jobs.is_stored:
            await check_memory(jobs.scheduler, expected)
            await check_pages(jobs.scheduler, expected)
            return
        _, stats, _ = await anyio.to_thread.run_sync(run, "stats", jobs.db.url, "--json")
        async with on_clock(jobs.db.url, worker=False) as reader:
            await check_store(reader, json.loads(stats), expected)
            await check_pages(reader, expected)

    return check


@pytest.mark.parametrize(*ONE_LOOP)
@pytest.mark.parametrize("build", ["heap", "sqlite", "postgres"], indirect=True)
async def test_all_readers_agree_on_each_condition_alone_and_in_pairs(build, clock, log, check):
    async with build(max_concurrency=ROOM) as jobs:
        conditions = ["pause", "time", "retry", "snooze", "key", "hold", "concurrency", "rate"]
        conditions += ["unreadable"] * jobs.is_stored
        subjects = [Subject(each) for each in alone_and_in_pairs(conditions)]
        await arrange(jobs, clock, subjects)

        # With no room left, only a job that nothing else holds back waits for capacity.
        for _ in range(ROOM - (await jobs.statistics()).running):
            await jobs.schedule(0, log.work, LATER)
        subjects.append(plain := Subject(set()))
        await plain.schedule(jobs)
        await clock.advance(0.25)
        await check(jobs, subjects)

        await jobs.pause_all()
        if jobs.is_stored:
            for subject in subjects:
                await jobs.scheduler.pause_task(subject.name)
        await check(jobs, subjects, is_all_paused=True)
        await jobs.stop("cancel")


@pytest.mark.parametrize(*ONE_LOOP)
@pytest.mark.parametrize("build", ["heap", "sqlite", "postgres"], indirect=True)
async def test_all_readers_agree_on_jobs_that_nothing_serves(build, clock, check):
    jobs = build()
    if jobs.is_stored:
        jobs = build(worker=False)
        await jobs.scheduler.start()
    subjects = [Subject(each) for each in (set(), *alone_and_in_pairs(["pause", "time", "key"]))]
    await arrange(jobs, clock, subjects)
    await check(jobs, subjects, is_served=False)
    await jobs.stop("cancel")


async def explain(jobs, job):
    if not jobs.is_stored:
        return job.explain()
    return await jobs.scheduler.explain(job.id)


async def test_a_series_waits_for_its_slot_its_retry_and_its_snooze(jobs, clock):
    endings = [OSError("down"), Snooze(7), None]

    async def tick():
        await clock.sleep(1)
        if (ending := endings.pop(0)) is not None:
            raise ending

    job = await jobs.schedule(Every(100), tick, retry=Retry(2, backoff=[5]))
    await clock.advance(0)  # The worker announces the new task.
    assert await explain(jobs, job) == (Wait("time", at(100)),)
    await clock.advance(100.5)
    assert await explain(jobs, job) == ()
    for seconds, reason, until in (1, "retry", 106), (6, "snooze", 114), (10, "time", 200):
        await clock.advance(seconds)
        assert await explain(jobs, job) == (Wait(reason, at(until)),)


async def test_key_names_the_holder_and_an_ended_job_waits_for_nothing(jobs, clock, log):
    first, second, third = [
        await jobs.schedule(0, log.work, 10, key="k", on_conflict="queue") for _ in range(3)
    ]
    await clock.advance(1)
    assert await explain(jobs, third) == (Wait("key", job_id=first.id),)
    await clock.advance(10)
    assert await explain(jobs, third) == (Wait("key", job_id=second.id),)
    assert await explain(jobs, first) == await explain(jobs, second) == ()


async def test_the_run_that_run_now_allows_a_paused_job_waits_only_for_room(build, clock, log):
    async with build(max_concurrency=1) as jobs:
        await jobs.schedule(0, log.work, 10)
        once = await jobs.schedule(LATER, log.note, key="once")
        series = await jobs.schedule(Every(LATER), log.note, key="series")
        await clock.advance(1)
        for job in once, series:
            assert await jobs.steer("pause", job.key)
            assert await jobs.steer("run_now", job.key)
            assert await explain(jobs, job) == (Wait("capacity"),)
        await jobs.stop("cancel")


@pytest.mark.parametrize("build", ["heap"], indirect=True)
async def test_in_memory_a_job_waits_for_the_narrower_limit_of_one_ahead_of_it(jobs, clock, log):
    for concurrency in 1, 1, 5:
        job = await jobs.schedule(0, log.work, 10, limit=Limit("shared", concurrency=concurrency))
    await clock.advance(1)
    assert job.explain() == (Wait("limit", limit="shared"),)

"""`Tasks`, keywords through `partial`, and `by_name`."""

import gc
import weakref
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from functools import partial

import pytest

from aiodefer import Debounce, Every, Limit
from aiodefer.durable import DurableScheduler, Tasks

from .support import ONE_LOOP, elapsed

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize(*ONE_LOOP)]


@dataclass
class Style:
    color: str


@pytest.fixture
def tasks():
    return Tasks()


@pytest.fixture
def calls():
    return []


@pytest.fixture
def mail(tasks, calls):
    @tasks.task("mail", priority=2)
    async def mail(user: int, day: date | None = None, *, style: Style | None = None, **on: date):
        calls.append((user, day, style, on))

    return mail


async def test_any_number_of_schedulers_take_a_set_and_its_later_tasks(deploy, clock, tasks):
    runs = []
    tasks.scheduled(Every(10, times=1), name="early")(lambda: runs.append("early"))
    web, worker = deploy(tasks=[tasks, tasks], worker=False), deploy(tasks=(tasks, Tasks()))
    async with worker:
        later = tasks.task("later")(lambda: runs.append("later"))
        tasks.scheduled(Every(20, times=1), name="late")(lambda: runs.append("late"))
        await web.schedule(15, later)
        await clock.advance(30)
    assert runs == ["early", "later", "late"]


async def test_a_set_keeps_no_scheduler_alive(tasks):
    scheduler = weakref.ref(DurableScheduler("sqlite:///unused.db", tasks=[tasks]))
    gc.collect()
    assert scheduler() is None


async def test_one_name_for_two_functions_names_both_and_changes_nothing(tasks):
    def first(): ...

    def second(): ...

    both = r"'x' already belongs to \S*first \(in tests\S+\).*\S*second \(in tests"
    other = Tasks()
    jobs = DurableScheduler("sqlite:///unused.db", tasks=[tasks])
    jobs.task("x")(first)
    with pytest.raises(ValueError, match=both):
        tasks.task("x")(second)
    assert repr(tasks) == "<Tasks []>"
    tasks = Tasks()
    tasks.task("x")(first)
    other.task("x")(second)
    with pytest.raises(ValueError, match=both):
        DurableScheduler("sqlite:///unused.db", tasks=[tasks, other])
    for wrong in (tasks, [first], "tasks", None):
        with pytest.raises(TypeError, match="tasks must be a list of Tasks"):
            DurableScheduler("sqlite:///unused.db", tasks=wrong)


async def test_each_way_to_store_a_job_takes_keywords(deploy, db, clock, tasks, mail, calls):
    jobs, day, style = deploy(tasks=[tasks]), date(2030, 5, 1), Style("red")
    styled = partial(mail, style=style, sent=day)
    job = await jobs.schedule(1, styled, 1, day)
    assert (job.args, job.kwargs) == ((1, day), {"style": style, "sent": day})
    assert await jobs.find(job.id) == job
    assert hash(job)
    unknown = await deploy().find(job.id)
    assert unknown.kwargs == {"style": {"color": "red"}, "sent": "2030-05-01"}

    jobs.schedule_blocking(2, partial(styled, 2), day)
    await jobs.schedule_many(3, styled, [(3, day)])
    await jobs.schedule_many(4, partial(styled, 4), [(day,)], key=lambda day: str(day))
    await jobs.schedule(Debounce(5), partial(styled, user=5, day=day), key="burst")
    await jobs.schedule(Every(6, times=1), styled, 6, day)
    with closing(db.connect()) as connection:
        jobs.schedule_blocking(7, styled, 7, day, key="theirs", connection=connection)
        connection.commit()
    async with jobs:
        await clock.advance(7)
    assert calls == [(user, day, style, {"sent": day}) for user in range(1, 8)]


async def test_a_call_with_no_keyword_is_stored_as_a_plain_list(deploy, db, tasks, mail):
    job = await deploy(tasks=[tasks]).schedule(1, partial(mail, 1), None)
    assert (job.args, job.kwargs) == ((1, None), {})
    assert db.execute("SELECT args FROM aiodefer_jobs") == [("[1,null]",)]


async def test_a_wrong_keyword_is_refused(deploy, tasks, mail):
    jobs = deploy(tasks=[tasks])
    bare = jobs.task("bare")(lambda user, note=None: None)
    for task, complaint in (
        (partial(bare, locale="de"), "keyword.s. 'locale'.*unexpected keyword"),
        (partial(mail, user=2), "multiple values for argument 'user'"),
        (partial(mail, style="red"), "style"),
        (partial(mail, sent="soon"), "valid date"),
        (partial(bare, note=(1, 2)), "argument 'note' .* would come back"),
    ):
        with pytest.raises(TypeError, match=complaint):
            await jobs.schedule(0, task, 1)
    with pytest.raises(TypeError, match=r"partial\(task, style=...\)"):
        await jobs.schedule(0, mail, 1, style=None)
    with pytest.raises(ValueError, match="print is not a registered task"):
        await jobs.schedule(0, partial(print, end=""))
    assert await jobs.count() == 0


async def test_a_registered_partial_is_its_own_task(jobs, clock):
    runs = []

    def greet(word: str, name: str, mark: str = "."):
        runs.append(f"{word} {name}{mark}")

    jobs.task("greet")(greet)
    hello = jobs.task("hello")(partial(greet, "hello"))
    stored = [await jobs.schedule(1, hello, "ann")]
    stored += [await jobs.schedule(2, partial(hello, mark="!"), "bob")]
    assert [(job.name, job.args) for job in stored] == [("hello", ("ann",)), ("hello", ("bob",))]
    async with jobs:
        await clock.advance(2)
    assert runs == ["hello ann.", "hello bob!"]


async def test_a_limit_groups_by_the_arguments_after_the_partial(deploy, clock):
    jobs, starts = deploy(), []

    @jobs.task("fetch", limit=Limit("hosts", rate=1, per=10, by=lambda host: host))
    async def fetch(scheme: str, host: str, *, tries: int = 1):
        starts.append((elapsed(clock), host))

    await jobs.schedule_many(0, partial(fetch, "https", tries=2), zip("aab"))
    for host in "cd":  # This process lacks the task, and so its `by`.
        await deploy().schedule(0, jobs.by_name("fetch"), "https", host)
    async with jobs:
        await clock.advance(30)
    assert sorted(starts) == [(0, "a"), (0, "b"), (0, "c"), (10, "a"), (10, "d")]


async def test_a_task_that_is_not_imported_is_scheduled_by_name(deploy, clock, tasks, mail, calls):
    web, worker = deploy(worker=False), deploy(tasks=[tasks])
    stand_in, day = web.by_name("mail"), date(2030, 5, 1)
    job = await web.schedule(1, partial(stand_in, style={"color": "red"}), 1, "2030-05-01")
    assert (job.name, job.priority) == ("mail", 0)
    assert await web.schedule_many(2, stand_in, [(2,)], priority=1) == 1
    known = await worker.schedule(3, worker.by_name("mail"), 3, day)
    assert (known.priority, known.args) == (2, (3, day))

    for value in (day, (1, 2), float("nan"), {1: 2}, b"x", Style("red")):
        with pytest.raises(TypeError, match="must be plain JSON"):
            await web.schedule(0, stand_in, value)
    with pytest.raises(TypeError, match="cannot be called with 0 positional"):
        await worker.schedule(0, worker.by_name("mail"))
    with pytest.raises(TypeError, match="pass it uncalled"):
        stand_in(1)
    with pytest.raises(TypeError, match=r"by_name\('mail'\)"):
        await web.schedule(0, "mail")
    with pytest.raises(ValueError, match="cannot be empty"):
        web.by_name("")
    async with worker:
        await clock.advance(3)
    assert calls == [(1, day, Style("red"), {}), (2, None, None, {}), (3, day, None, {})]


async def test_a_damaged_header_fails_its_job_alone(deploy, db, clock, tasks, mail, calls, errors):
    jobs = deploy(tasks=[tasks])
    for user, damage in enumerate(['["style"', "[1]", '["a", "b", "c"]', '["style"]']):
        job = await jobs.schedule(0, partial(mail, style=None), user)
        changed = f"""replace(args, '["style"]', '{damage}')"""
        db.execute(f"UPDATE aiodefer_jobs SET args = {changed} WHERE id = {job.id}")
    async with jobs:
        await clock.advance(0)
        clock.jump(3700)
        await clock.advance(0)
    assert [user for user, *_ in calls] == [3]
    assert len(await jobs.jobs("failed")) == len(errors) == 3

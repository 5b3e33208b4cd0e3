"""`steps.run`, `sleep` and `receive`, and `send`. test_gather.py has `gather`."""

import asyncio
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial

import anyio
import pytest

from aiodefer import (
    Debounce,
    Every,
    JobCancelledError,
    KeyConflictError,
    Limit,
    Retry,
    Scheduler,
    Snooze,
    Wait,
    current_run,
)
from aiodefer.durable import StepFailedError, StoredStep, steps
from aiodefer.testing import CapturedCall, capture

from .support import ONE_LOOP, at, elapsed, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store]
one_loop = pytest.mark.parametrize(*ONE_LOOP)

DAY = 86_400
AGAIN = Retry(3, backoff=10, factor=1, randomize=False)


@dataclass
class Payment:
    cents: int
    day: date


@pytest.fixture
def log():
    return []


@pytest.fixture
def note(log):
    async def note(label: object) -> int:
        log.append(label)
        return len(log)

    return note


@pytest.fixture
async def jobs(deploy):
    async with deploy(history=999 * DAY) as jobs:
        yield jobs
        await jobs.stop("cancel")


def step_rows(db):
    return db.execute("SELECT name FROM aiodefer_steps")


async def outcomes(jobs, job):
    return [run.outcome for run in reversed(await jobs.history(id=job.id))]


async def test_three_weeks_of_steps(jobs, db, clock, log, note, errors):
    events = []
    jobs.add_listener(lambda event: events.append(event.kind))

    def charge(cents: int) -> Payment:
        log.append(threading.current_thread() is threading.main_thread())
        return Payment(cents, date(2030, 1, 8))

    @jobs.task("trial", keep_result=True, timeout=60, limit=Limit("one", concurrency=1))
    async def trial() -> list[Payment]:
        await steps.run("welcome", note, "welcome")
        await steps.sleep("week", timedelta(days=7))
        charged = await steps.run("charge", charge, 900)
        paid = await steps.receive("paid", Payment, timeout=30 * DAY)
        await steps.sleep("end", at(21 * DAY))
        return [charged, paid]

    job = await jobs.schedule(0, trial, key="ann", max_lateness=1)
    other = await jobs.schedule(1, trial)
    await clock.advance(DAY)
    assert await jobs.explain(job.id) == (Wait("sleep", at(7 * DAY)),)
    assert await jobs.steps(job.id) == [
        StoredStep("welcome", "run", "succeeded", at(0), at(0), 1),
        StoredStep("week", "sleep", "waiting", at(0), None, None),
    ]
    assert await jobs.delete(other.id)
    clock.jump(7 * DAY)
    await clock.advance(0)
    assert await jobs.explain(job.id) == (Wait("signal", at(38 * DAY)),)
    assert await jobs.send("ann", "paid", {"cents": 5, "day": "2030-01-09"})
    await clock.advance(13 * DAY - 1)
    assert (await jobs.find(job.id)).state == "pending"
    await clock.advance(1)

    assert await jobs.result(job.id) == [
        Payment(900, date(2030, 1, 8)),
        Payment(5, date(2030, 1, 9)),
    ]
    assert log == ["welcome", "welcome", False]
    assert await outcomes(jobs, job) == ["suspended"] * 3 + ["succeeded"]
    assert {run.attempt for run in await jobs.history()} == {1}
    assert events[-4:] == ["started", "suspended", "started", "succeeded"]
    assert (await jobs.steps(job.id), step_rows(db), errors) == ([], [], [])


async def test_steps_are_known_by_name_and_run_side_by_side(jobs, clock, log):
    names, answers = ["a", "b", "c"], {}

    async def slow(name: str) -> str:
        await clock.sleep(10)
        log.append(name)
        return name.upper()

    async def take(name):
        answers[name] = await steps.run(name, slow, name)

    @jobs.task("work")
    async def work():
        answers.clear()
        async with anyio.create_task_group() as group:
            for name in names:
                group.start_soon(take, name)
        await steps.sleep("pause", 100)

    await jobs.schedule(0, work)
    await clock.advance(10)
    await eventually(partial(jobs.count, "pending"))
    names[:] = ["new", "c", "a"]  # A deploy adds, removes and reorders.
    await clock.advance(100)
    await eventually(lambda: "a" in answers)
    await clock.advance(10)
    await eventually(lambda: "new" in answers)
    assert sorted(log) == ["a", "b", "c", "new"]
    assert answers == {"a": "A", "c": "C", "new": "NEW"}


@one_loop
async def test_a_caught_failure_takes_the_same_branch_at_every_call(jobs, clock, log):
    def decline():
        log.append("ran")
        raise OSError("card declined")

    @jobs.task("work", retry=AGAIN)
    async def work():
        try:
            await steps.run("charge", decline)
        except StepFailedError as error:
            log.append((str(error), type(error.__cause__)))
        await steps.sleep("pause", 5)
        if current_run().attempt == 1:
            raise KeyError

    await jobs.schedule(0, work)
    await clock.advance(60)
    text = "step 'charge' has failed: OSError: card declined"
    assert log == ["ran", (text, OSError), (text, type(None)), (text, type(None))]


@pytest.mark.parametrize("how", ["alone", "group", "cause", "nested", "snooze"])
async def test_an_attempt_that_ends_with_a_failure_forgets_it(jobs, clock, log, note, errors, how):
    async def flaky():
        log.append("flaky")
        raise OSError("no route")

    @jobs.task("work", retry=Retry(2, backoff=10, on=(OSError, KeyError, ExceptionGroup)))
    async def work():
        await steps.run("first", note, "first")
        if how == "group":
            async with anyio.create_task_group() as group:
                group.start_soon(steps.run, "flaky", flaky)
        if how == "nested":
            await steps.run("outer", steps.run, "flaky", flaky)
        try:
            await steps.run("flaky", flaky)
        except StepFailedError as error:
            if how == "snooze" and len(log) == 2:
                raise Snooze(5) from error
            if how == "cause":
                raise KeyError from error
            raise

    job = await jobs.schedule(0, work)
    await clock.advance(60)
    assert log == ["first"] + ["flaky"] * (3 if how == "snooze" else 2)
    [(_, error)] = errors
    original = error.exceptions[0] if how == "group" else error
    assert type(original) is (KeyError if how == "cause" else OSError)
    assert (await jobs.history())[0].error.startswith(type(error).__name__)
    assert [step.name for step in await jobs.steps(job.id)] == ["first"]

    log.clear()
    await jobs.retry(job.id)
    await clock.advance(0)
    assert log == ["flaky"]


@one_loop
async def test_a_snooze_and_a_timeout_pass_through_a_step_unsaved(jobs, clock, log):
    async def wayward() -> int:
        log.append(elapsed(clock))
        if len(log) == 1:
            raise Snooze(5)
        await clock.sleep(100 if len(log) == 2 else 0)
        return 7

    @jobs.task("work", retry=AGAIN, timeout=20, keep_result=True)
    async def work() -> int:
        return await steps.run("wayward", wayward)

    job = await jobs.schedule(0, work)
    await clock.advance(60)
    assert (log, await jobs.result(job.id)) == ([0, 5, 35], 7)


async def test_an_interrupted_step_keeps_its_key_until_its_thread_returns(jobs, clock, log, note):
    may_return = threading.Event()

    def block():
        log.append("began")
        may_return.wait(60)
        log.append("returned")

    @jobs.task("work")
    async def work():
        await steps.run("block", block)

    await jobs.schedule(0, work, key="k")
    await eventually(lambda: log)
    await jobs.cancel("k", interrupt=True)
    await jobs.schedule(0, jobs.task("note")(note), "next", key="k")
    await anyio.sleep(0.05)
    may_return.set()
    await clock.advance(0)
    assert log == ["began", "returned", "next"]


async def test_a_wait_passes_through_except_finally_and_groups(jobs, clock, log, note, errors):
    @jobs.task("work")
    async def work():
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(steps.sleep, "pause", 10)
        except Exception:
            log.append("caught")
        finally:
            log.append("finally")
            await steps.run("cleanup", note, "cleanup")

    job = await jobs.schedule(0, work)
    await clock.advance(10)
    assert log == ["finally", "finally", "cleanup"]
    assert (await outcomes(jobs, job), errors) == (["suspended", "succeeded"], [])


async def nothing() -> None: ...


async def twice():
    await steps.run("a", nothing)
    with suppress(Exception):
        await steps.run("a", nothing)


async def another_kind():
    await (steps.sleep("a", 0.5) if current_run().due_at == at(0) else steps.run("a", nothing))


async def swallowing():
    with suppress(BaseException):
        await steps.sleep("a", 10)


async def together(*calls):
    async with anyio.create_task_group() as group:
        for call in calls:
            group.start_soon(call)


def huge() -> str:
    return "x" * 2**20


def large() -> str:
    return "x" * 1_000_000


async def too_much():
    for number in range(70):
        await steps.run(str(number), large)


SLEEP, RECEIVE = partial(steps.sleep, "s", 10), partial(steps.receive, "r")
RUN = partial(steps.run, "a", anyio.sleep, 0.01)


@one_loop
@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (twice, "'a' is used twice"),
        (another_kind, "'a' was saved as a sleep, and is now a run"),
        (swallowing, "swallowed"),
        (partial(together, SLEEP, RECEIVE), "'s' and 'r' are in progress together"),
        (partial(together, SLEEP, RUN), "'s' and 'a' are in progress together"),
        (partial(together, RUN, SLEEP), "'a' and 's' are in progress together"),
        (partial(steps.run, "a", SLEEP), "'a' and 's' are in progress together"),
        (partial(steps.run, "a", lambda: (1, 2)), "result of step 'a' cannot be stored"),
        (partial(steps.run, "a", huge), "1,048,580 bytes"),
        (too_much, "68,000,136 bytes"),
    ],
)
async def test_a_misuse_fails_the_job_at_once(jobs, clock, errors, misuse, words):
    @jobs.task("work", retry=AGAIN)
    async def work():
        await misuse()

    job = await jobs.schedule(0, work)
    await eventually(lambda: jobs.history(id=job.id))
    await clock.advance(1)
    [(failed, error)] = errors
    assert (failed.state, failed.attempts) == ("failed", 1)
    assert words in str(error)


@one_loop
async def test_a_job_has_at_most_ten_thousand_steps(jobs, db, clock, errors):
    @jobs.task("work")
    async def work():
        await steps.sleep("pause", 10)
        for name in "ab":
            await steps.run(name, time.time)

    job = await jobs.schedule(0, work)
    await clock.advance(0)
    db.execute(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers"
        " WHERE n < 9998) INSERT INTO aiodefer_steps (job_id, digest, name, kind, state, number,"
        " token, started_at, plan_size)"
        f" SELECT {job.id}, n, n, 'sleep', 'succeeded', 0, 1, 0, 0 FROM numbers"
    )
    await clock.advance(10)
    assert "'b' would be number 10,001" in str(errors[0][1])


@one_loop
async def test_bad_arguments_and_wrong_places_are_explained(jobs, clock, errors):
    leaked = []

    @jobs.task("work")
    async def work():
        for call, kind in (
            (partial(steps.run, 1, nothing), TypeError),
            (partial(steps.run, "a", None), TypeError),
            (partial(steps.sleep, "a", -1), ValueError),
            (partial(steps.sleep, "a", at(0).replace(tzinfo=None)), ValueError),
            (partial(steps.receive, "a", 5), TypeError),
            (partial(steps.receive, "a", timeout="soon"), TypeError),
        ):
            with pytest.raises(kind):
                await call()
        leaked.append(asyncio.create_task(outlive()))

    async def outlive():
        await eventually(lambda: len(leaked) > 1)
        await steps.run("late", nothing)

    await jobs.schedule(0, work)
    await clock.advance(0)
    leaked.append(None)
    with pytest.raises(RuntimeError, match="has ended"):
        await leaked[0]
    assert errors == []
    await jobs.schedule(0, jobs.task("sync")(lambda: asyncio.run(steps.sleep("a", 1))))
    await clock.advance(0)
    assert "only in an async task" in str(errors[0][1])
    async with Scheduler(on_error=lambda *_: None) as scheduler:
        with pytest.raises(RuntimeError, match="in memory a plain `await`"):
            await (await scheduler.schedule(0, steps.sleep, "a", 1)).result()
    for arguments, kind in (
        ((1, "a"), TypeError),
        (("k", 1), TypeError),
        (("k", "a", object()), TypeError),
    ):
        with pytest.raises(kind):
            await jobs.send(*arguments)
    with pytest.raises(ValueError, match="1 MiB"):
        await jobs.send("k", "a", huge())


@one_loop
async def test_a_result_that_no_longer_decodes_makes_the_job_unreadable(jobs, clock, log):
    def old() -> str:
        return "text"

    def new() -> int: ...

    @jobs.task("work")
    async def work():
        log.append(await steps.run("a", functions[0]))
        await steps.sleep("pause", 10)

    functions = [old]
    job = await jobs.schedule(0, work)
    await clock.advance(0)
    functions[0] = new
    await clock.advance(10)
    assert [wait.reason for wait in await jobs.explain(job.id)] == ["unreadable"]
    functions[0] = old
    await clock.advance(2)
    assert (log, await outcomes(jobs, job)) == (["text"] * 2, ["suspended", "succeeded"])


@one_loop
async def test_a_worker_that_has_lost_its_lease_saves_nothing_and_ends(
    jobs, db, clock, log, caplog
):
    def lose():
        db.execute("UPDATE aiodefer_jobs SET token = token + 1")

    @jobs.task("work")
    async def work():
        with suppress(Exception):
            await steps.run("lose", lose)
        log.append("went on")

    await jobs.schedule(0, work)
    await clock.advance(0)
    assert (log, step_rows(db)) == ([], [])
    assert "is no longer this worker's" in caplog.text


@one_loop
async def test_a_newly_saved_step_forgives_earlier_lapses(jobs, db, clock, note, errors):
    @jobs.task("work", retry=Retry(2, backoff=10))
    async def work():
        await steps.run("a", note, "a")
        raise OSError

    job = await jobs.schedule(5, work)
    db.execute("UPDATE aiodefer_jobs SET token = 2, attempts = 2, lapses = 2")
    await clock.advance(5)
    assert (db.execute("SELECT state, lapses FROM aiodefer_jobs"), errors) == ([("pending", 0)], [])
    await clock.advance(30)
    assert await outcomes(jobs, job) == ["failed", "failed"]


@one_loop
async def test_a_failure_from_an_earlier_call_passes_the_filter_of_a_retry(
    jobs, clock, log, errors
):
    def flaky():
        log.append("ran")
        if len(log) == 1:
            raise OSError

    @jobs.task("work", retry=Retry(2, backoff=1, on=OSError))
    async def work():
        try:
            await steps.run("flaky", flaky)
        except StepFailedError:
            await steps.sleep("pause", 5)
            raise

    await jobs.schedule(0, work)
    await clock.advance(10)
    assert (log, errors) == (["ran"] * 2, [])


@one_loop
async def test_the_time_of_a_saved_wait_is_not_looked_at_again(jobs, clock, errors):
    @jobs.task("work")
    async def work():
        await steps.sleep("a", at(5) - clock.now())
        with suppress(TimeoutError):
            await steps.receive("b", timeout=at(10) - clock.now())
        await steps.sleep("c", 10)

    job = await jobs.schedule(0, work)
    await clock.advance(20)
    assert ((await outcomes(jobs, job))[-1], errors) == ("succeeded", [])


@one_loop
async def test_each_step_is_restored_by_its_own_annotation(jobs, clock, log):
    @dataclass
    class Refund:
        cents: int
        day: date

    def pay() -> Payment | Refund:
        return Payment(1, date.min)

    def refund() -> Refund | Payment:
        return Refund(1, date.min)

    @jobs.task("work")
    async def work():
        log.extend([type(await steps.run(f.__name__, f)) for f in (pay, refund, dict)])

    await jobs.schedule(0, work)
    await clock.advance(0)
    assert log == [Payment, Refund, dict]


@one_loop
@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_a_step_that_the_database_refuses_fails_its_job(jobs, db, clock, errors):
    db.execute("ALTER TABLE aiodefer_steps ADD CHECK (name <> 'a')")
    await jobs.schedule(0, jobs.task("work", retry=AGAIN)(partial(steps.run, "a", nothing)))
    await clock.advance(0)
    assert "check constraint" in str(errors[0][1])


# Signals.


@pytest.fixture
def listen(jobs, clock, log):
    @jobs.task("listen")
    async def listen(timeout: float | None = None):
        try:
            answer = await steps.receive("go", int, timeout=timeout)
        except (TimeoutError, TypeError) as error:
            answer = type(error)
        log.append((elapsed(clock), answer))
        await steps.sleep("after", 100)

    return listen


@one_loop
async def test_the_first_signal_counts_whether_or_not_the_job_waits_yet(jobs, clock, listen, log):
    assert not await jobs.send("early", "go", 1)
    early = await jobs.schedule(10, listen, key="early")
    late = await jobs.schedule(0, listen, key="late")
    await jobs.schedule(0, listen, key="late", on_conflict="queue")
    assert [await jobs.send("early", "go", value) for value in (1, 2)] == [True, False]
    await clock.advance(20)
    assert await jobs.explain(late.id) == (Wait("signal"),)
    assert not await jobs.run_now("late")
    assert [jobs.send_blocking("late", "go", value) for value in ("x", 4)] == [True, False]
    assert not await jobs.send("early", "go", 5)
    await clock.advance(100)
    assert log == [(10, 1), (20, TypeError), (110, 1), (120, TypeError)]
    assert await outcomes(jobs, early) == ["suspended", "succeeded"]


@one_loop
@pytest.mark.parametrize(("sent_at", "answer"), [(9.999, 1), (10, TimeoutError)])
async def test_a_signal_and_a_timeout_are_decided_once(jobs, clock, listen, log, sent_at, answer):
    await jobs.schedule(0, listen, 10, key="k")
    await clock.advance(0)
    await jobs.pause_task("listen")
    await clock.advance(sent_at)
    assert await jobs.send("k", "go", 1) == (answer == 1)
    await clock.advance(50)
    await jobs.resume_task("listen")
    await clock.advance(1)
    assert not await jobs.send("k", "go", 2)
    await clock.advance(200)
    assert [each for _, each in log] == [answer, answer]


@one_loop
async def test_a_signal_is_not_missed_while_the_task_is_leaving(jobs, clock, log):
    @jobs.task("work")
    async def work():
        try:
            log.append(await steps.receive("go"))
        finally:
            await jobs.send("k", "go", {"a": [1]})

    await jobs.schedule(0, work, key="k")
    await clock.advance(0)
    assert log == [{"a": [1]}]


@one_loop
@pytest.mark.parametrize("beside", [None, "a keyed job"])
async def test_a_signal_that_is_never_received_goes_with_a_warning(jobs, db, clock, caplog, beside):
    sleep = jobs.task("sleep")(clock.sleep)
    job = await jobs.schedule(0, sleep, 5, key="k")
    await jobs.schedule(0, sleep, 5, key=beside)
    await clock.advance(1)
    assert await jobs.send("k", "go")
    await clock.advance(5)
    assert "has ended without receiving its signal 'go'" in caplog.text
    assert "no longer" not in caplog.text
    assert (step_rows(db), await outcomes(jobs, job)) == ([], ["succeeded"])
    assert (await jobs.statistics()).succeeded == 2


@one_loop
async def test_a_signal_in_a_transaction_is_sent_only_by_its_commit(jobs, db, clock, listen, log):
    await jobs.schedule(0, listen, key="k")
    await clock.advance(0)
    with closing(db.connect()) as connection:
        connection.execute("BEGIN")
        assert jobs.send_blocking("k", "go", 1, connection=connection)
        connection.execute("ROLLBACK")
        connection.execute("BEGIN")
        assert not jobs.send_blocking("new", "go", 0, connection=connection)
        jobs.schedule_blocking(1, listen, key="new", connection=connection)
        for key, value in (("k", 2), ("new", 3)):
            assert jobs.send_blocking(key, "go", value, connection=connection)
            assert not jobs.send_blocking(key, "go", 4, connection=connection)
        connection.execute("COMMIT")
        await clock.advance(0)
        await clock.advance(1)
        assert not jobs.send_blocking("k", "go", 5, connection=connection)
    assert log == [(0, 2), (1, 3)]


@one_loop
@pytest.mark.parametrize("db", ["postgres"], indirect=True)
@pytest.mark.parametrize("first", ["timeout", "signal", "end"])
async def test_a_provisional_signal_that_is_too_late_is_dropped_aloud(
    jobs, db, clock, listen, log, caplog, first
):
    await jobs.schedule(0, listen, 10, key="k")
    await clock.advance(0)
    with closing(db.connect()) as connection, connection.transaction():
        assert jobs.send_blocking("k", "go", 1, connection=connection)
        if first == "signal":
            assert await jobs.send("k", "go", 2)
        if first == "end":
            await jobs.schedule(0, listen, 10, key="k", on_conflict="replace")
        await clock.advance(10 if first == "timeout" else 0)
    await clock.advance(20)
    assert "has not got the signal 'go'" in caplog.text
    assert [each for _, each in log] == [2 if first == "signal" else TimeoutError]


@one_loop
async def test_a_signal_is_captured(deploy):
    with capture(jobs := deploy()) as calls:
        assert await jobs.send("k", "paid", 5) is jobs.send_blocking("j", "go") is True
    assert calls[0] == CapturedCall("send", name="paid", args=(5,), key="k")


# Keys, steering and series.


@pytest.fixture
def nap(jobs, clock, note):
    @jobs.task("nap")
    async def nap(label: str = ""):
        await steps.run("before", note, f"{label}<{elapsed(clock):g}")
        await clock.sleep(2)
        await steps.sleep("nap", 98)
        await steps.run("after", note, f"{label}>{elapsed(clock):g}")

    return nap


@one_loop
async def test_run_now_ends_a_sleep(jobs, clock, nap, log):
    await jobs.schedule(0, nap, "a", key="once")
    await jobs.schedule(Every(500, first=0), nap, "b", key="series")
    await clock.advance(10)
    assert [await jobs.run_now(key) for key in ("once", "series")] == [True, True]
    await clock.advance(400)
    assert sorted(log) == ["a<0", "a>12", "b<0", "b>12"]


@one_loop
@pytest.mark.parametrize("moment", [1, 50])
async def test_a_job_with_a_step_keeps_its_key_and_its_arguments(jobs, clock, nap, log, moment):
    job = await jobs.schedule(Debounce(1), nap, "a", key="k")
    await clock.advance(1 + moment)
    with pytest.raises(KeyConflictError):
        await jobs.schedule(0, nap, "error", key="k")
    assert (await jobs.schedule(0, nap, "kept", key="k", on_conflict="keep")).id == job.id
    for label in "bc":
        assert (await jobs.schedule(Debounce(1), nap, label, key="k")).id != job.id
    await clock.advance(300)
    assert log == ["a<1", "a>103", "c<103", "c>205"]


@one_loop
async def test_a_job_that_is_cancelled_in_mid_run_ends_at_its_next_wait(jobs, db, clock, nap, log):
    job = await jobs.schedule(0, nap, key="k")
    await clock.advance(1)
    assert not await jobs.cancel("k")
    assert not await jobs.send("k", "go")
    await clock.advance(200)
    with pytest.raises(JobCancelledError):
        await jobs.result(job.id)
    assert (log, step_rows(db)) == (["<0"], [])


@one_loop
async def test_a_series_has_steps_for_each_slot_and_is_updated_from_the_next(jobs, clock, nap, log):
    every = Every(60, times=3)
    await jobs.schedule(every, nap, "a", key="k")
    await clock.advance(70)
    await jobs.schedule(every, nap, "b", key="k", on_conflict="update")
    await clock.advance(220)
    assert log == ["a<60", "a>162", "b<180", "b>282"]


@one_loop
async def test_an_update_before_the_first_step_leaves_the_slot_its_arguments(jobs, db, clock, log):
    @jobs.task("work")
    async def work(label: str):
        await clock.sleep(2)
        await steps.sleep("nap", 10)
        log.append(label)
        raise OSError

    await jobs.schedule(Every(60), work, "a")
    await clock.advance(61)
    await jobs.schedule(Every(60), work, "b", on_conflict="update")
    await clock.advance(100)
    assert (log, step_rows(db)) == (["a", "b"], [])


@one_loop
@pytest.mark.parametrize("change", ["update", "declare", "rename"])
async def test_a_slot_with_steps_is_finished_when_its_series_changes(
    deploy, clock, log, note, change
):
    async def work():
        await steps.run("charge", note, f"charge {elapsed(clock):g}")
        await steps.sleep("nap", 30)
        await steps.run("ship", note, f"ship {elapsed(clock):g}")

    old, new = deploy(), deploy()
    old.scheduled(Every(100), name="old")(work)
    async with old:
        await clock.advance(110)
    if change == "declare":
        new.scheduled(Every(90), name="old")(work)
    else:
        new.task("old")(work)
    if change == "update":
        await new.schedule(Every(90), work, on_conflict="update")
    if change == "rename":
        new.scheduled(Every(100), name="new")(work)
    async with new:
        await clock.advance(130)
        assert await new.count() == 1
    assert log == ["charge 100", "ship 130", "charge 200", "ship 230"]

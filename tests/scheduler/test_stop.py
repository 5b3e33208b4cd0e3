"""The stop table, row by row."""

from datetime import timedelta

import anyio
import pytest

from aiodefer import Debounce, Every, JobCancelledError, Retry, SchedulerClosedError, StopReport

from .support import Gate, Payload, all_tasks, is_collected, messages, noop, turns, until

pytestmark = pytest.mark.anyio


async def test_a_drain_finishes_what_it_can_and_names_the_rest(scheduler, clock, log, caplog):
    await scheduler.schedule(0, log.work, 1, "short")
    long = await scheduler.schedule(0, log.work, 60, "long", name="export")
    await clock.advance(0)
    report = await scheduler.stop()
    assert log.entries[2:] == [(1, "short ended"), (5, "long cancelled")]
    assert report == StopReport(interrupted=(long,))
    assert (long.state, long.callback, long.args) == ("cancelled", log.work, (60, "long"))
    [warning] = messages(caplog, "WARNING")
    assert all(part in warning for part in ("1 interrupted", "export", "stop_timeout"))


@pytest.mark.parametrize("is_wall", [False, True])
async def test_a_drain_applies_on_stop(scheduler, clock, log, is_wall):
    def after(seconds):
        return clock.now() + timedelta(seconds=seconds) if is_wall else seconds

    note = {"inline": True}
    await scheduler.schedule(after(5), log.note_sync, "at the timeout", **note)
    await scheduler.schedule(after(2), log.note_sync, "in time", **note)
    await scheduler.schedule(after(900), log.note_sync, "flushed last", on_stop="flush", **note)
    await scheduler.schedule(Debounce(60), log.note_sync, "flushed", key="doc", **note)
    await scheduler.schedule(after(0), log.note_sync, "due", on_stop="drop", **note)
    too_far = await scheduler.schedule(after(5.01), noop)
    unwanted = await scheduler.schedule(after(1), noop, on_stop="drop")
    report = await scheduler.stop()
    assert log.entries == [
        (0, "due"),
        (0, "flushed"),
        (0, "flushed last"),
        (2, "in time"),
        (5, "at the timeout"),
    ]
    assert report == StopReport(dropped=(unwanted, too_far))


async def test_a_stop_with_nothing_to_wait_for_takes_no_time(scheduler, clock):
    job = await scheduler.schedule(900, noop)
    await scheduler.schedule(0, noop)
    await turns(2)
    await scheduler.stop()
    assert clock.monotonic() == 0
    with pytest.raises(JobCancelledError):
        await job.result()


async def test_expendable_jobs_are_dropped_without_a_warning(scheduler, caplog):
    jobs = [
        await scheduler.schedule(1, noop, on_stop="drop"),
        await scheduler.schedule(Every(2), noop, on_stop="flush"),
    ]
    assert (await scheduler.stop()).dropped == tuple(jobs)
    assert messages(caplog, "WARNING") == []


async def test_the_warning_stays_short(scheduler, caplog):
    for index in range(100):
        await scheduler.schedule(900, noop, name=f"job-{index}")
    await scheduler.stop()
    [warning] = messages(caplog, "WARNING")
    assert "100 dropped" in warning
    assert "job-4 and more" in warning


async def test_a_name_cannot_forge_a_line_of_the_warning(scheduler, caplog):
    await scheduler.schedule(60, noop, name="a\nERROR \x1b[2J\ud800")
    await scheduler.stop()
    [warning] = messages(caplog, "WARNING")
    assert r"(a\nERROR \x1b[2J\ud800)" in warning


async def test_cancel_drops_and_interrupts_everything(build, clock, log):
    async with build(max_concurrency=1) as scheduler:
        running = await scheduler.schedule(0, log.work, 1)
        queued = await scheduler.schedule(0, noop)
        debounced = await scheduler.schedule(Debounce(1), noop, key="doc")
        await clock.advance(0)
        report = await scheduler.stop("cancel")
    assert report == StopReport(dropped=(queued, debounced), interrupted=(running,))
    assert log.entries[-1] == (0, "work cancelled")


async def test_a_backlog_drains_until_the_timeout(build, clock, log):
    async with build(max_concurrency=1) as scheduler:
        jobs = [await scheduler.schedule(0, log.work, 2) for _ in range(4)]
        report = await scheduler.stop()
    assert report == StopReport(dropped=(jobs[3],), interrupted=(jobs[2],))


async def test_no_timeout_drains_all_one_shot_work(scheduler, clock, log):
    await scheduler.schedule(86_400, log.work, 3600)
    series = await scheduler.schedule(Every(1), noop)
    assert await scheduler.stop(timeout=None) == StopReport(dropped=(series,))
    assert log.entries[-1] == (90_000, "work ended")


async def test_retries_run_on_time_within_the_timeout(scheduler, clock, log):
    retry = Retry(9, backoff=2, randomize=False)
    job = await scheduler.schedule(Debounce(60), log.fail, key="doc", retry=retry)
    report = await scheduler.stop()
    assert (log.times, report.dropped, clock.monotonic()) == ([0, 2], (job,), 2)


async def test_the_last_edit_survives_a_drain_during_a_run(scheduler, clock, log):
    await scheduler.schedule(Debounce(1), log.work, 2, "v1", key="doc")
    await clock.advance(2)
    await scheduler.schedule(Debounce(60), log.work, 1, "v2", key="doc")
    assert await scheduler.stop() == StopReport()
    assert log.entries[1:] == [(3, "v1 ended"), (3, "v2 began"), (4, "v2 ended")]


async def test_a_series_finishes_its_run_and_no_more(scheduler, clock, log, caplog):
    endless = await scheduler.schedule(Every(1), log.work, 3)
    last_run = await scheduler.schedule(Every(1, times=1), log.work, 3)
    await clock.advance(1)
    assert await scheduler.stop() == StopReport(dropped=(endless,))
    assert (log.times, last_run.state) == ([1, 1, 4, 4], "succeeded")
    assert messages(caplog, "WARNING") == []


async def test_dropping_the_retry_of_a_series_is_a_loss(scheduler, clock, log, caplog):
    job = await scheduler.schedule(Every(100, first=0), log.fail, retry=Retry(2, backoff=60))
    assert (await scheduler.stop()).dropped == (job,)
    assert (log.times, len(messages(caplog, "WARNING"))) == ([0], 1)


async def test_only_one_shot_follow_ups_join_a_drain(scheduler, clock, log):
    async def parent():
        await clock.sleep(1)
        await scheduler.schedule(1, log.note, "in time")
        await scheduler.schedule(Debounce(60), log.note, "flushed", key="doc")
        await anyio.to_thread.run_sync(scheduler.schedule_threadsafe, 2, log.note, "from a thread")
        with pytest.raises(SchedulerClosedError):
            await scheduler.schedule(Every(1), noop)
        return await scheduler.schedule(900, noop)

    async def outsider():
        await clock.sleep(0.5)
        with pytest.raises(SchedulerClosedError, match="draining"):
            await scheduler.schedule(0, noop)

    job = await scheduler.schedule(0, parent)
    async with anyio.create_task_group() as group:
        group.start_soon(outsider)
        await turns()
        report = await scheduler.stop()
    assert log.entries == [(1, "flushed"), (2, "in time"), (3, "from a thread")]
    assert report.dropped == (await job.result(),)


async def test_cleanup_cannot_schedule_after_a_cancel(scheduler, clock, log):
    async def parent():
        try:
            await clock.sleep(60)
        finally:
            with pytest.raises(SchedulerClosedError):
                await scheduler.schedule(0, noop)
            log.note_sync("refused")

    await scheduler.schedule(0, parent)
    await clock.advance(0)
    await scheduler.stop("cancel")
    assert log.values == ["refused"]


async def test_a_run_that_outlasts_the_grace_is_abandoned(scheduler, clock):
    async def stubborn():
        try:
            await clock.sleep(60)
        finally:
            with anyio.CancelScope(shield=True):
                await clock.sleep(10)

    job = await scheduler.schedule(0, stubborn)
    assert await scheduler.stop() == StopReport(interrupted=(job,), abandoned=(job,))
    assert clock.monotonic() == 6
    await clock.advance(10)


@pytest.mark.parametrize("build", ["heap"], indirect=True)
async def test_an_abandoned_thread_keeps_its_key_across_a_restart(build, log):
    gate, scheduler = Gate(), build()
    async with scheduler:
        job = await scheduler.schedule(0, gate, key="k")
        await until(gate.entered.is_set)
        assert (await scheduler.stop("cancel")).abandoned == (job,)
    async with scheduler:
        successor = await scheduler.schedule(0, log.note, key="k")
        await turns(30)
        assert successor.state == "pending"
        gate.open()
        await successor.result()


@pytest.mark.parametrize(
    ("second", "ends_at"), [({"mode": "cancel"}, 1), ({"timeout": 2}, 3), ({}, 5)]
)
async def test_two_stops_share_the_sooner_end(scheduler, clock, log, second, ends_at):
    reports = []

    async def stop_later():
        await clock.sleep(1)
        reports.append(await scheduler.stop(**second))

    job = await scheduler.schedule(0, log.work, 60)
    async with anyio.create_task_group() as group:
        group.start_soon(stop_later)
        await turns()
        reports.append(await scheduler.stop())
    assert reports == [StopReport(interrupted=(job,))] * 2
    assert log.entries[-1] == (ends_at, "work cancelled")


async def test_a_drain_goes_on_without_its_cancelled_caller(scheduler, log):
    job = await scheduler.schedule(1, log.work, 1)
    with anyio.move_on_after(0):
        await scheduler.stop()
    assert await job.result() == "work"


@pytest.mark.parametrize("mode", ["drain", "cancel"])
async def test_a_run_may_stop_the_scheduler(build, clock, mode):
    async def stopper():
        blocked.append(await scheduler.schedule(0, noop, key="k", inline=True))
        blocked.append(await scheduler.schedule(1, noop))
        return await scheduler.stop(mode, timeout=None)

    blocked = []
    async with build(max_concurrency=1) as scheduler:
        job = await scheduler.schedule(0, stopper, key="k")
        assert await job.result() == StopReport(dropped=tuple(blocked))
    assert clock.monotonic() == 0


async def test_a_series_may_stop_the_scheduler(scheduler, clock):
    async def stopper():
        await clock.sleep(1.5)
        reports.append(await scheduler.stop(timeout=None))

    reports = []
    job = await scheduler.schedule(Every(1, overlap="queue"), stopper)
    await clock.advance(3)
    await until(lambda: reports)
    assert reports == [StopReport(dropped=(job,))]


async def test_on_error_may_stop_the_scheduler(build, log):
    async def on_error(job, error):
        reports.append(await scheduler.stop())

    reports = []
    async with build(on_error=on_error) as scheduler:
        await scheduler.schedule(0, log.fail)
        await scheduler.schedule(1, log.note, "drained")
        await scheduler.join()
    assert (reports, log.values[-1]) == ([StopReport()], "drained")


async def test_a_handler_that_is_cut_off_leaves_the_error_in_the_log(build, clock, log, caplog):
    async with build(on_error=lambda job, error: clock.sleep(60)) as scheduler:
        await scheduler.schedule(0, log.fail, "boom")
    assert "OSError: boom" in caplog.text


@pytest.mark.parametrize("mode", ["drain", "cancel"])
async def test_no_task_outlives_a_stop(build, clock, log, mode):
    before = all_tasks()
    async with build() as scheduler:
        for callback in log.work, log.fail, log.note_sync:
            await scheduler.schedule(0, callback, 60)
        await clock.advance(0)
        await scheduler.stop(mode)
        assert all_tasks() == before


async def test_the_scheduler_does_not_keep_the_report(scheduler):
    payload, reference = Payload.watched()
    await scheduler.schedule(900, noop, payload)
    del payload
    await scheduler.stop()
    await turns()
    assert is_collected(reference)
    assert await scheduler.stop() == StopReport()


@pytest.mark.parametrize("options", [{}, {"key": "k"}, {"inline": True}])
async def test_nothing_starts_once_a_cancel_is_asked_for(scheduler, log, options):
    await turns()
    callback = log.note_sync if "inline" in options else log.note
    job = await scheduler.schedule(0, callback, **options)
    assert await scheduler.stop("cancel") == StopReport(dropped=(job,))
    assert (log.entries, scheduler.statistics().runs) == ([], 0)


@pytest.mark.parametrize("every", [Every(60, first=0), Every(60, first=0, times=1)])
async def test_the_on_error_of_a_series_may_stop_the_scheduler(build, clock, log, every):
    async def on_error(job, error):
        reports.append(await scheduler.stop(timeout=None))

    reports = []
    async with build(on_error=on_error) as scheduler:
        job = await scheduler.schedule(every, log.fail)
        await until(lambda: reports)
    assert (job.state, clock.monotonic()) == ("failed" if every.times else "cancelled", 0)


async def test_a_thread_that_stops_drops_what_it_blocks(build, log):
    async with build(max_threads=1) as scheduler:
        job = await scheduler.schedule(0, anyio.from_thread.run, scheduler.stop, "drain", None)
        blocked = await scheduler.schedule(0, log.note_sync)
        assert await job.result() == StopReport(dropped=(blocked,))


async def test_a_run_cannot_restart_the_scheduler_that_waits_for_it(scheduler, clock, errors):
    async def restart():
        await clock.sleep(1)
        await scheduler.__aenter__()

    await scheduler.schedule(0, restart)
    await scheduler.stop(timeout=None)
    assert [type(error) for error in errors] == [SchedulerClosedError]


@pytest.mark.parametrize("move", [lambda job: job.reschedule(900), lambda job: job.reset()])
async def test_a_job_postponed_past_the_timeout_is_dropped_at_once(scheduler, clock, move):
    job = await scheduler.schedule(4, noop)
    await scheduler.schedule(2, move, job, inline=True)
    assert ((await scheduler.stop()).dropped, clock.monotonic()) == ((job,), 2)


async def test_work_is_drained_before_the_far_future_is_dropped(scheduler):
    def count_dropped():
        return scheduler.statistics().cancelled

    for _ in range(3000):
        await scheduler.schedule(900, noop)
    flushed = await scheduler.schedule(Debounce(1000), count_dropped, key="doc", inline=True)
    assert len((await scheduler.stop()).dropped) == 3000
    assert await flushed.result() < 3000


async def test_interrupting_an_expendable_job_gives_no_warning(scheduler, clock, caplog):
    job = await scheduler.schedule(0, clock.sleep, 60, on_stop="drop")
    assert (await scheduler.stop()).interrupted == (job,)
    assert messages(caplog, "WARNING") == []


async def test_missed_slots_that_a_drain_leaves_count_as_skipped(scheduler, clock, log):
    await scheduler.schedule(Every(10, missed="all"), log.work, 1)
    clock.jump(50)
    await scheduler.stop()
    counts = scheduler.statistics()
    assert (counts.runs, counts.skipped) == (1, 4)


async def test_a_large_flush_keeps_the_order_of_deadlines(scheduler, log):
    for delay in range(3000, -1, -1):
        on_stop = "flush" if delay else "wait"
        await scheduler.schedule(delay, log.note_sync, delay, inline=True, on_stop=on_stop)
    await scheduler.stop()
    assert log.values == list(range(3001))

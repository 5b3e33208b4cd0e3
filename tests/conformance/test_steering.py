"""Queued and updated keys, pausing, running now, interrupting, and finding jobs."""

from datetime import timedelta

import pytest

from aiodefer import Cron, Every, KeyConflictError, Limit, Retry, Snooze, current_run

from ..durable.support import at

pytestmark = [pytest.mark.anyio, pytest.mark.rules_only]


async def test_queued_jobs_keep_their_order_through_retries_and_delays(jobs, clock, log):
    queue = {"key": "hook", "on_conflict": "queue"}
    await jobs.schedule(5, log.fail, "created", retry=Retry(2, randomize=False), **queue)
    await jobs.schedule(0, log.note, "updated", priority=5, **queue)
    await jobs.schedule(20, log.note, "paid", **queue)
    await jobs.schedule(0, log.note, "shipped", **queue)
    await clock.advance(30)
    assert log.entries == [
        *[(5, "created"), (6, "created"), (6, "updated")],
        *[(20, "paid"), (20, "shipped")],
    ]


@pytest.mark.parametrize("how", ["cancel", "replace"])
async def test_a_whole_queue_is_withdrawn_together(jobs, clock, log, how):
    for index in range(8):
        await jobs.schedule(1, log.note, index, key="k", on_conflict="queue")
    if how == "cancel":
        assert await jobs.cancel("k")
    else:
        await jobs.schedule(1, log.note, "new", key="k", on_conflict="replace")
    await clock.advance(5)
    assert log.values == ([] if how == "cancel" else ["new"])


async def test_nothing_queues_behind_a_series(jobs, log):
    series = await jobs.schedule(Every(10), log.note, key="k")
    with pytest.raises(KeyConflictError, match="series"):
        await jobs.schedule(0, log.note, key="k", on_conflict="queue")
    assert await jobs.live() == [series]


async def test_update_keeps_the_slot_and_the_count_of_an_equal_series(jobs, clock, log):
    def remind(text, **options):
        return jobs.schedule(Every(10, times=3), log.note, text, key="k", **options)

    old = await remind("old", tag="before")
    await clock.advance(15)
    new = await remind("new", on_conflict="update", tag="after")
    assert (new.id, await jobs.live(tag="before")) == (old.id, [])
    assert [job.id for job in await jobs.live(tag="after")] == [old.id]
    await clock.advance(60)
    assert log.entries == [(10, "old"), (20, "new"), (30, "new")]


async def test_update_keeps_an_overdue_slot_and_a_pause(build, clock, log):
    jobs = build()
    for key in "overdue", "paused":
        await jobs.schedule(Every(10), log.note, "old", key=key)
    await jobs.steer("pause", "paused")
    clock.jump(15)
    for key in "overdue", "paused":
        await jobs.schedule(Every(10), log.note, key, key=key, on_conflict="update")
    async with jobs:
        await clock.advance(6)
        assert (await jobs.get("paused")).paused
    assert log.entries == [(15, "overdue"), (20, "overdue")]


async def test_update_to_another_trigger_keeps_a_pause(jobs, clock, log):
    await jobs.schedule(Every(7), log.note, "old", key="k")
    await jobs.steer("pause", "k")
    new = await jobs.schedule(Every(10), log.note, "new", key="k", on_conflict="update")
    assert new.paused
    await clock.advance(25)
    await jobs.steer("resume", "k")
    await clock.advance(10)
    assert log.entries == [(30, "new")]


async def test_update_to_a_trigger_with_no_slot_ends_a_paused_series(jobs, clock, log):
    await jobs.schedule(Every(7), log.note, key="k")
    await jobs.steer("pause", "k")
    await clock.advance(2)
    spent = Every(10, until=clock.now() - timedelta(seconds=1))
    await jobs.schedule(spent, log.note, key="k", on_conflict="update")
    await clock.advance(0)
    assert await jobs.live() == []


@pytest.mark.parametrize(
    ("old", "new", "on_conflict"),
    [(Every(7), Every(10), "replace"), (Every(7), 10, "update"), (7, Every(10), "update")],
)
async def test_a_job_that_starts_afresh_is_not_paused(jobs, log, old, new, on_conflict):
    await jobs.schedule(old, log.note, key="k")
    await jobs.steer("pause", "k")
    assert not (await jobs.schedule(new, log.note, key="k", on_conflict=on_conflict)).paused


@pytest.mark.parametrize("old", [Every(7), 7])
async def test_update_replaces_anything_else(jobs, clock, log, old):
    replaced = await jobs.schedule(old, log.note, "old", key="k")
    await jobs.schedule(Every(10, times=1), log.note, "new", key="k", on_conflict="update")
    await clock.advance(30)
    assert log.entries == [(10, "new")]
    await jobs.expect_state(replaced, "cancelled")


async def test_a_paused_job_waits_and_then_runs_if_it_is_due(jobs, clock, log):
    for key, delay in ("due", 5), ("later", 30):
        await jobs.schedule(delay, log.note, key, key=key)
        assert await jobs.steer("pause", key)
    await clock.advance(20)
    assert [(job.state, job.paused) for job in await jobs.live()] == [("pending", True)] * 2
    for key in "due", "later":
        assert await jobs.steer("resume", key)
    await clock.advance(20)
    assert log.entries == [(20, "due"), (30, "later")]
    assert [await jobs.steer(verb, "due") for verb in ("pause", "resume", "run_now")] == [False] * 3


async def test_a_run_goes_on_in_a_pause_but_its_retry_waits(jobs, clock, log):
    await jobs.schedule(0, log.fail, None, 5, key="k", retry=Retry(2))
    await clock.advance(1)
    assert await jobs.steer("pause", "k")
    await clock.advance(29)
    await jobs.steer("resume", "k")
    await clock.advance(10)
    assert log.times == [0, 30]


@pytest.mark.parametrize("missed", ["coalesce", "all"])
@pytest.mark.parametrize("kind", ["every", "cron"])
async def test_a_paused_series_skips_its_slots_and_keeps_its_phase(jobs, clock, log, kind, missed):
    series = {"missed": missed, "times": 3}
    trigger = Every(10, **series) if kind == "every" else Cron("*/10 * * * * *", **series)
    await jobs.schedule(trigger, log.note, key="s")
    await clock.advance(15)
    await jobs.steer("pause", "s")
    await clock.advance(30)
    await jobs.steer("resume", "s")
    await clock.advance(60)
    assert log.times == [10, 50, 60]
    await jobs.expect_counts(skipped=3)


async def test_a_paused_job_holds_up_nobody_in_its_group(jobs, clock, log):
    limit = Limit("one", concurrency=1)
    for name in "abc":
        await jobs.schedule(0, log.work, 10, name, limit=limit, key=name)
    await clock.advance(1)
    await jobs.steer("pause", "b")
    await clock.advance(14)
    await jobs.steer("resume", "b")
    await clock.advance(20)
    began = [entry for entry in log.entries if entry[1].endswith("began")]
    assert began == [(0, "a began"), (10, "c began"), (20, "b began")]


@pytest.mark.parametrize(("missed", "caught_up"), [("coalesce", 1), ("all", 3)])
async def test_pausing_everything_is_a_stall(jobs, clock, log, missed, caught_up):
    await jobs.schedule(Every(10, missed=missed), log.note, "tick", key="s")
    await jobs.schedule(0, log.work, 5)
    await clock.advance(1)
    await jobs.pause_all()
    await jobs.schedule(1, log.note, "new")
    await clock.advance(34)
    assert log.values == ["work began", "work ended"]
    await jobs.resume_all()
    await clock.advance(5)
    assert sorted(log.entries[2:]) == [(35, "new"), *[(35, "tick")] * caught_up, (40, "tick")]


async def test_run_now_brings_a_job_forward_even_if_it_is_paused(jobs, clock, log):
    await jobs.schedule(900, log.fail, key="k", retry=Retry(2))
    await jobs.steer("pause", "k")
    await clock.advance(1)
    assert await jobs.steer("run_now", "k")
    await clock.advance(2000)
    assert (log.times, (await jobs.get("k")).paused) == ([1], True)


@pytest.mark.parametrize("is_paused", [False, True])
async def test_run_now_adds_a_run_to_a_series(jobs, clock, log, is_paused):
    async def work():
        log.note_sync(current_run().slot_at)
        await clock.sleep(2)

    await jobs.schedule(Every(10, times=2), work, key="s")
    await clock.advance(3)
    if is_paused:
        await jobs.steer("pause", "s")
    assert await jobs.steer("run_now", "s")
    await clock.advance(1)
    assert not await jobs.steer("run_now", "s")
    await clock.advance(3)
    await jobs.steer("resume", "s")
    await clock.advance(50)
    assert log.entries == [(3, at(3)), (10, at(10)), (20, at(20))]


async def test_run_now_obeys_keys_and_limits(jobs, clock, log):
    limit = Limit("one", concurrency=1)
    await jobs.schedule(0, log.work, 10, "hog", limit=limit, key="k")
    await clock.advance(1)
    await jobs.schedule(900, log.note, "same key", key="k")
    await jobs.schedule(Every(900), log.work, 1, "same limit", limit=limit, key="s")
    assert await jobs.steer("run_now", "s")
    assert await jobs.steer("run_now", "k")
    await clock.advance(10)
    assert sorted(log.entries[2:4]) == [(10, "same key"), (10, "same limit began")]


@pytest.mark.parametrize("when", [0, Every(60, first=0)])
async def test_cancel_can_interrupt(jobs, clock, log, errors, when):
    job = await jobs.schedule(when, log.work, 30, key="k", retry=Retry(3))
    await clock.advance(5)
    assert await jobs.cancel("k", interrupt=True)
    await clock.advance(100)
    assert (log.values, errors) == (["work began", "work cancelled"], [])
    assert log.times[1] <= 6
    await jobs.expect_state(job, "cancelled")


async def test_jobs_are_found_by_name_and_tag(jobs, clock, log):
    plans = [(4, "mail", "ann"), (3, "mail", "bob"), (2, "push", "ann"), (1, "push", None)]
    callbacks = {"mail": log.note, "push": log.note_sync}
    made = [await jobs.schedule(d, callbacks[name], name=name, tag=tag) for d, name, tag in plans]
    assert [job.tag for job in made] == ["ann", "bob", "ann", None]
    assert await jobs.live(tag="ann") == [made[2], made[0]]
    assert await jobs.live(name="mail") == [made[1], made[0]]
    assert await jobs.live(name="mail", tag="ann") == [made[0]]
    await clock.advance(2)
    assert (await jobs.live(tag="ann"), await jobs.live(tag="nobody")) == ([made[0]], [])


@pytest.mark.parametrize("missed", ["coalesce", "all"])
@pytest.mark.parametrize("trouble", [OSError(), Snooze(5)], ids=["retry", "snooze"])
async def test_a_series_paused_between_attempts_skips_its_slots(jobs, clock, log, missed, trouble):
    async def work():
        await log.note()
        if len(log.times) == 1:
            raise trouble

    await jobs.schedule(Every(10, missed=missed), work, key="s", retry=Retry(2, backoff=[5]))
    await clock.advance(11)
    await jobs.steer("pause", "s")
    await clock.advance(44)
    await jobs.steer("resume", "s")
    await clock.advance(10)
    assert log.times == [10, 55, 60]


async def test_an_added_run_has_one_slot_queued_behind_it_at_most(jobs, clock, log):
    async def work():
        await log.note()
        if len(log.times) == 1:
            await clock.sleep(34)

    await jobs.schedule(Every(10, missed="all", overlap="queue"), work, key="s")
    await clock.advance(1)
    await jobs.steer("run_now", "s")
    await clock.advance(40)
    assert log.times == [1, 35, 40]


@pytest.mark.parametrize("when", [100, Every(100)], ids=["one-shot", "series"])
@pytest.mark.parametrize("was_paused", [False, True])
async def test_a_pause_holds_what_run_now_has_not_yet_started(jobs, clock, log, when, was_paused):
    limit = Limit("one", concurrency=1)

    async def occupy():
        await clock.sleep(5)

    await jobs.schedule(0, occupy, limit=limit)
    await jobs.schedule(when, log.note, key="k", limit=limit)
    await clock.advance(1)
    for verb in ["pause"] * was_paused + ["run_now", "pause"]:
        assert await jobs.steer(verb, "k")
        await clock.advance(0)
    await clock.advance(19)
    await jobs.steer("resume", "k")
    await clock.advance(1)
    assert log.times == [20]


@pytest.mark.parametrize("obstacle", ["limit", "key", "slot"])
async def test_run_now_adds_nothing_to_a_run_that_waits(build, clock, log, obstacle):
    shared = {"limit": {"limit": Limit("one", concurrency=1)}, "key": {"key": "s"}}.get(
        obstacle, {}
    )

    async def occupy():
        await clock.sleep(15)

    async with build(max_concurrency=1 if obstacle == "slot" else 9) as jobs:
        await jobs.schedule(0, occupy, **shared)
        await clock.advance(0)
        await jobs.schedule(Every(10), log.note, **{"key": "s"} | shared)
        await clock.advance(11)
        if jobs.is_stored:
            assert not await jobs.steer("run_now", "s")
        else:
            assert not any(job.run_now() for job in await jobs.live())
        await clock.advance(10)
    assert log.times == [15, 20]


async def test_a_delay_that_begins_during_a_pause_counts_from_the_end_of_its_run(jobs, clock, log):
    async def work():
        await log.note()
        await clock.sleep(2)

    await jobs.schedule(Every(10, mode="delay"), work, key="s")
    await clock.advance(11)
    await jobs.steer("pause", "s")
    await clock.advance(9)
    await jobs.steer("resume", "s")
    await clock.advance(17)
    assert log.times == [10, 22, 34]

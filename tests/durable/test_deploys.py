"""What a stop, a crash, a rename or a new store does to work that is under way."""

import pytest

from aiodefer import Cron, Debounce, Every, Retry, current_run

from .support import ONE_LOOP, elapsed, eventually, recorder

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.rules_only]


async def end_worker(db, jobs, how):
    """Leave the one running row as a stop does, or as a crash does."""
    if how == "crash":
        # With another token, the stop's release is fenced out.
        db.execute("UPDATE aiodefer_jobs SET token = token + 1")
    await jobs.stop("cancel")


@pytest.mark.parametrize("how", ["stop", "crash"])
@pytest.mark.parametrize("withdrawal", ["cancel", "delete", "replace", "debounce"])
async def test_withdrawn_work_never_starts_again(db, jobs, clock, errors, withdrawal, how):
    note, runs = recorder(jobs, clock, takes=10, retry=Retry(3))
    async with jobs:
        stored = await jobs.schedule(Debounce(0), note, "old", key="k")
        await clock.advance(1)
        if withdrawal == "cancel":
            await jobs.cancel("k")
        elif withdrawal == "delete":
            await jobs.delete(stored.id)
        elif withdrawal == "replace":
            await jobs.schedule(0, note, "new", key="k", on_conflict="replace")
        else:
            await jobs.schedule(Debounce(0), note, "new", key="k")
        await end_worker(db, jobs, how)
    async with jobs:
        await clock.advance(100)
    expected = ["old"] if withdrawal in ("cancel", "delete") else ["old", "new"]
    assert ([label for _, label in runs], errors) == (expected, [])
    # Its caller was told that the run goes on, so the job must not just vanish.
    kept = [("failed",)] if withdrawal == "cancel" else []
    assert db.execute("SELECT state FROM aiodefer_jobs") == kept


async def test_a_deleted_job_is_listed_as_cancelled_until_it_lets_go(jobs, clock):
    note, _ = recorder(jobs, clock, takes=10)
    async with jobs:
        stored = await jobs.schedule(0, note, key="k")
        await clock.advance(1)
        await jobs.delete(stored.id)
        [listed] = await jobs.jobs("cancelled")
        assert (listed.id, listed.state, await jobs.jobs()) == (stored.id, "cancelled", [])
        await clock.advance(10)
        assert await jobs.jobs("cancelled") == []


@pytest.mark.parametrize("how", ["stop", "crash"])
@pytest.mark.parametrize("when", [10, Every(1000, first=10)], ids=["one-shot", "series"])
async def test_a_run_that_began_in_time_is_never_too_late_to_repeat(db, jobs, clock, when, how):
    note, runs = recorder(jobs, clock, takes=10)
    async with jobs:
        await jobs.schedule(when, note, max_lateness=60)
        await clock.advance(15)
        await end_worker(db, jobs, how)
    clock.jump(120)
    async with jobs:
        await clock.advance(20)
        clock.jump(1000)  # The next slot is judged afresh.
        await clock.advance(20)
    assert runs == [(10,), (135,)]


def declare(jobs, clock, runs, *decorators):
    async def nightly():
        runs.append((elapsed(clock), current_run().job.name))
        await clock.sleep(5)

    for decorator in reversed(decorators):
        decorator(nightly)


@pytest.mark.parametrize("stays_as", ["task", "series"])
@pytest.mark.parametrize("deployed_at", [62, 90], ids=["in mid-run", "between runs"])
async def test_a_renamed_series_goes_on_where_it_was(deploy, clock, stays_as, deployed_at):
    old, new, runs, trigger = deploy(), deploy(), [], Every(60, times=3)
    declare(old, clock, runs, old.scheduled(trigger, name="old"))
    below = new.task("old") if stays_as == "task" else new.scheduled(trigger, name="old")
    declare(new, clock, runs, new.scheduled(trigger, name="new"), below)
    async with old:
        await clock.advance(deployed_at)
        for _ in range(2):
            async with new:
                await clock.advance(100)
    assert runs == [(60, "old"), (120, "new"), (180, "new")]


async def test_one_function_can_serve_several_series(jobs, clock):
    runs = []

    @jobs.scheduled(Every(40), name="a")
    @jobs.scheduled(Every(50), name="b")
    async def sync():
        runs.append(current_run().job.name)

    for name in "cd":
        jobs.scheduled(Every(50), name=name)(sync)
    async with jobs:
        await clock.advance(60)
    assert sorted(runs) == list("abcd")


async def test_a_declaration_that_replaces_a_trigger_names_both(deploy, clock, caplog):
    for trigger in (Every(60), Every(60), Cron("@daily")):
        jobs = deploy()
        declare(jobs, clock, [], jobs.scheduled(trigger, name="cleanup"))
        async with jobs:
            pass
    [record] = caplog.records
    assert (record.levelname, record.job_name) == ("WARNING", "cleanup")
    assert repr(Every(60)) in record.message
    assert repr(Cron("@daily")) in record.message


async def test_a_start_brings_back_the_series_that_a_wrong_clock_left_behind(jobs, clock, caplog):
    note, runs = recorder(jobs, clock)
    declare(jobs, clock, runs, jobs.scheduled(Every(3600), name="declared"))
    year = 365 * 86_400
    async with jobs:
        await jobs.schedule(Every(3600), note, "scheduled")
        await jobs.schedule(Every(3600, first=2 * year), note, "not yet begun", key="k")
        clock.step_wall(year)
        await clock.advance(20)
    clock.step_wall(-year)
    runs.clear()
    async with jobs:
        await clock.advance(3610)
    assert sorted(label for _, label in runs) == ["declared", "scheduled"]
    assert caplog.text.count("the clock must have been ahead") == 2


async def test_a_run_that_displaces_slots_is_warned_of_while_it_hangs(jobs, clock, caplog):
    note, _ = recorder(jobs, clock, takes=5000)
    async with jobs:
        await jobs.schedule(Every(60, first=0), note)
        for seconds, count in [(170, 0), (30, 1), (1590, 1), (30, 2)]:
            await clock.advance(seconds)
            assert caplog.text.count("has displaced") == count
        await jobs.stop("cancel")


@pytest.mark.parametrize(*ONE_LOOP)
@pytest.mark.parametrize("takes", [0, 1000], ids=["outcome", "renewal"])
async def test_a_store_that_is_replaced_gets_the_series_and_no_old_claim(
    db, deploy, clock, caplog, takes
):
    jobs, stranger = deploy(poll_interval=600), deploy(worker=False)
    other, _ = recorder(stranger, clock, "other")
    runs, theirs = [], []

    @jobs.task("replace-the-store")
    async def replace_the_store():
        db.run_script("DROP TABLE aiodefer_jobs; DROP TABLE aiodefer_schema;")
        if db.kind == "sqlite":
            db.execute("DROP TABLE aiodefer_job_ids")
        # A row with the id and the token of this very claim.
        stranger.schedule_blocking(0, other)
        db.execute("UPDATE aiodefer_jobs SET state = 'running', token = 1")
        theirs.extend(db.execute("SELECT * FROM aiodefer_jobs WHERE id = 1"))
        await clock.sleep(takes)

    await jobs.schedule(1, replace_the_store)
    declare(jobs, clock, runs, jobs.scheduled(Every(60), name="series"))
    async with jobs:
        await clock.advance(12)
        await eventually(lambda: jobs.get("series"))
        await clock.advance(70)
    assert db.execute("SELECT * FROM aiodefer_jobs WHERE id = 1") == theirs != []
    assert [name for _, name in runs] == ["series"]
    assert ("its store has been replaced" if takes else "is ignored") in caplog.text

import pytest

from aiodefer import Debounce, KeyConflictError, Retry, current_run

from ..durable.support import at

pytestmark = [pytest.mark.anyio, pytest.mark.rules_only]

STEADY = Retry(3, backoff=10, factor=1, randomize=False)


async def test_calls_merge_until_a_pause_or_max_wait(jobs, clock, log):
    ids = []
    for edit in range(6):
        ids.append((await jobs.schedule(Debounce(3, max_wait=7), log.note, edit, key="doc")).id)
        await clock.advance(2)
    await clock.advance(60)
    assert log.entries == [(7, 3), (13, 5)]
    assert [ids.count(each) for each in dict.fromkeys(ids)] == [4, 2]


async def test_a_merge_brings_its_own_callback_and_options(jobs, clock, log, errors):
    await jobs.schedule(Debounce(2), log.note, "first", key="doc")
    await jobs.schedule(Debounce(2), log.fail, "second", key="doc", retry=STEADY)
    await clock.advance(60)
    assert (log.entries, len(errors)) == ([(2, "second"), (12, "second"), (22, "second")], 1)


async def test_a_merge_with_a_shorter_wait_runs_sooner(jobs, clock, log):
    await jobs.schedule(Debounce(60), log.note, key="doc")
    await jobs.schedule(Debounce(1), log.note, key="doc")
    await clock.advance(100)
    assert log.times == [1]


async def test_calls_during_a_run_lead_to_one_more_with_the_newest(jobs, clock, log):
    await jobs.schedule(Debounce(1), log.work, 10, "v1", key="doc")
    for version in "v2", "v3":
        await clock.advance(3)
        await jobs.schedule(Debounce(1), log.work, 1, version, key="doc", on_conflict="keep")
    await clock.advance(30)
    assert log.entries == [(1, "v1 began"), (11, "v1 ended"), (11, "v3 began"), (12, "v3 ended")]


async def test_a_call_during_a_run_takes_the_place_of_its_retries(jobs, clock, log):
    await jobs.schedule(Debounce(1), log.fail, "v1", 2, key="doc", retry=STEADY)
    await clock.advance(2)
    await jobs.schedule(Debounce(5), log.note, "v2", key="doc")
    await clock.advance(60)
    assert log.entries == [(1, "v1"), (7, "v2")]


async def test_a_merge_into_a_waiting_retry_starts_the_attempts_again(jobs, clock, log):
    async def save(version):
        await log.fail(f"{version} #{current_run().attempt}")

    debounce = Debounce(1, max_wait=2)
    job = await jobs.schedule(debounce, save, "v1", key="doc", retry=STEADY)
    await clock.advance(15)
    merged = await jobs.schedule(debounce, save, "v2", key="doc", retry=STEADY)
    assert (merged.id, merged.due_at) == (job.id, at(16))
    assert merged.attempts == 0 if jobs.is_stored else merged is job
    await clock.advance(60)
    assert log.entries == [(1, "v1 #1"), (11, "v1 #2"), (16, "v2 #1"), (26, "v2 #2"), (36, "v2 #3")]


async def test_debounce_conflicts_with_a_job_of_another_kind(jobs, log):
    await jobs.schedule(5, log.note, key="doc")
    with pytest.raises(KeyConflictError):
        await jobs.schedule(Debounce(1), log.note, key="doc")

"""The buttons, pressed as a reader would."""

import anyio
import pytest

from aiodefer import Every
from aiodefer.dashboard import _changes

pytestmark = pytest.mark.anyio

stores = pytest.mark.parametrize("kind", ["sqlite", "postgres"])


@pytest.mark.parametrize("key", [None, "k"])
async def test_one_job_is_paused_resumed_and_run(site, key):
    job = await site.add(10, "mail", "first", key=key)
    other = await site.add(500, "mail", "second", key=key, on_conflict="queue")
    page = await site.press(await site.open("job", id=job.id), "Pause")
    assert "Paused 1 job" in page.text
    assert "Why it is waiting Paused." in page.text
    assert (await site.open("jobs", state="paused")).ids == [job.id]
    await site.clock.advance(20)
    assert site.ran == []
    await site.press(page, "Resume")
    await site.clock.advance(0)
    assert site.ran == ["first"]
    await site.press(await site.open("jobs"), f"Run now: job {other.id}")
    await site.clock.advance(0)
    assert site.ran == ["first", "second"]


async def test_a_filter_acts_on_all_its_pages_and_on_nothing_else(site):
    await site.add_many(100, "mail", 60, tag="t")
    await site.add(100, "mail", "spared")
    page = await site.confirm(await site.open("jobs", tag="t"), "Pause: all")
    assert "Paused 60 jobs" in page.text
    await site.clock.advance(100)
    assert site.ran == ["spared"]
    assert "Resumed 60 jobs" in (await site.confirm(page, "Resume: all")).text
    await site.clock.advance(0)
    assert len(site.ran) == 61


async def test_a_cancel_asks_first_and_spares_what_came_later(site):
    await site.add_many(100, "mail", 3)
    await site.add(100, "slow")
    question = await site.press(await site.open("jobs", name="mail"), "Cancel: all")
    assert "Cancel 3 jobs?" in question.text
    assert len((await site.open("jobs")).ids) == 4
    later = await site.add(100, "mail")
    page = await site.press(question, "destroy")
    assert "Cancelled 3 jobs" in page.text
    assert page.ids == [later.id]
    assert len((await site.open("jobs")).ids) == 2


async def test_it_asks_again_if_more_have_come_to_match(site):
    await site.add(10, "slow")
    await site.add(0, "slow")
    await site.clock.advance(1)
    question = await site.press(await site.open("jobs", state="running"), "Cancel: all")
    assert "Cancel 1 job?" in question.text
    await site.clock.advance(10)
    again = await site.press(question, "destroy")
    assert "Cancel 2 jobs? More jobs match" in again.text
    assert len((await site.open("jobs", state="running")).ids) == 2
    await site.press(again, "destroy")
    await site.clock.advance(601)
    assert (await site.open("jobs")).ids == []


async def test_a_series_is_run_once_more_and_then_ended(site):
    job = await site.add(Every(1000), "mail", "tick", key="s")
    page = await site.press(await site.open("series"), "Run now")
    await site.clock.advance(0)
    await site.press(await site.press(page, f"Cancel: job {job.id}"), "destroy")
    await site.clock.advance(2000)
    assert site.ran == ["tick"]


async def test_a_button_of_a_job_that_has_ended_does_nothing(site):
    job = await site.add(10, "mail")
    page = await site.open("job", id=job.id)
    await site.clock.advance(10)
    assert "Nothing was changed" in (await site.press(page, "Run now")).text
    assert "There is nothing to cancel" in (await site.press(page, "Cancel")).text


async def test_a_task_or_the_scheduler_is_paused_as_a_whole(site):
    job = await site.add(10, "mail", "held")
    page = await site.open("" if site.is_stored else "workers")
    await site.press(page, "Pause: the task mail" if site.is_stored else "Pause")
    await site.clock.advance(20)
    page = await site.open("job", id=job.id)
    assert ("Its task is paused" if site.is_stored else "The scheduler is paused") in page.text
    assert site.ran == []
    await site.press(page, "Resume the")
    await site.clock.advance(0)
    assert site.ran == ["held"]


@stores
async def test_failed_jobs_are_retried_or_deleted(site):
    jobs = [await site.add(0, "broken", text, key=text) for text in "abcd"]
    await site.clock.advance(20)
    site.is_broken = False
    rival = await site.add(999, "mail", key="d")
    page = await site.open("jobs", state="failed")
    refused = await site.press(page, f"Retry: job {jobs[3].id}")
    assert refused.status == 409
    assert f"now belongs to job {rival.id}" in refused.text
    await site.press(page, f"Retry: job {jobs[0].id}")
    await site.press(await site.press(page, f"Delete: job {jobs[1].id}"), "destroy")
    page = await site.confirm(await site.open(), "Retry all")
    assert "Retrying 1 job. 1 other was left" in page.text
    await site.clock.advance(0)
    assert sorted(site.ran) == ["a", "c"]


async def test_running_many_at_once_asks_first(site):
    await site.add_many(9000, "mail", 2)
    page = await site.open("jobs", name="mail")
    token = page.all("input")[-1]["value"]
    unasked = await site.client.post("change?do=run&name=mail", data={"token": token})
    assert "Run 2 jobs now?" in unasked.text
    question = await site.press(page, "Run now: all")
    await site.add(9000, "mail", "later")
    await site.clock.advance(0)
    assert site.ran == []
    assert "Asked to run 2 jobs" in (await site.press(question, "destroy")).text
    await site.clock.advance(0)
    assert site.ran == ["", ""]


@stores
async def test_cancelling_the_paused_spares_the_jobs_of_a_paused_task(site):
    waiting = await site.add(100, "mail")
    await site.add(100, "mail", key="k")
    await site.scheduler.pause("k")
    await site.scheduler.pause_task("mail")
    question = await site.press(await site.open("jobs", state="paused"), "Cancel: all")
    assert "Cancel 1 job?" in question.text
    assert (await site.press(question, "destroy")).ids == [waiting.id]


@pytest.mark.parametrize(
    ("label", "warning", "news"),
    [
        ("Cancel", "interrupted. A series ends", "Cancelled"),
        ("Run now", "runs too", "Asked to run"),
    ],
)
async def test_a_change_to_the_paused_spares_one_that_is_resumed_meanwhile(
    site, monkeypatch, label, warning, news
):
    resumed, _ = [await site.add(100, "mail", key=key) for key in "ab"]
    await site.confirm(await site.open("jobs", name="mail"), "Pause: all")
    question = await site.press(await site.open("jobs", state="paused"), f"{label}: all")
    assert warning in question.text
    confirmed = _changes._confirmed

    async def resume_one(*args):
        if site.is_stored:
            await site.scheduler.resume("a")
        else:
            resumed.resume()
        return await confirmed(*args)

    monkeypatch.setattr(_changes, "_confirmed", resume_one)
    assert f"{news} 1 job. 1 other was left" in (await site.press(question, "destroy")).text
    await site.clock.advance(0)
    assert (await site.open("jobs")).ids == [resumed.id]


@pytest.mark.parametrize("kind", ["memory"])
async def test_another_process_refuses_a_button_about_memory(site):
    job = await site.add(100, "mail")
    page, workers = await site.open("jobs"), await site.open("workers")
    question = await site.press(page, "Cancel")
    site.restart()
    for old, label in (page, "Pause"), (page, "Cancel"), (question, "destroy"), (workers, "Pause"):
        refusal = await site.press(old, label)
        assert (refusal.status, "another server process" in refusal.text) == (409, True)
    assert (job.state, job.paused, site.scheduler.paused) == ("pending", False, False)


@stores
async def test_any_process_takes_a_confirmation_about_a_store(site):
    await site.add_many(100, "mail", 2)
    question = await site.press(await site.open("jobs", name="mail"), "Cancel: all")
    await site.add(50, "mail")
    site.restart()
    assert "Cancelled 2 jobs" in (await site.press(question, "destroy")).text


@stores
async def test_a_delete_asks_again_if_the_job_has_been_retried(site):
    job = await site.add(0, "broken")
    await site.clock.advance(20)
    page = await site.open("job", id=job.id)
    question = await site.press(page, "Delete")
    assert "Retrying 1 job." in (await site.press(page, "Retry")).text
    again = await site.press(question, "destroy")
    assert "Cancel 1 job? The job has changed" in again.text
    await site.clock.advance(20)
    assert "Deleted 1 job." in (await site.confirm(page, "Delete")).text


async def test_a_confirmation_asks_again_after_a_swap_but_not_after_a_loss(site):
    first, second, third = [await site.add(100, "mail") for _ in range(3)]

    async def steer(label, job):
        await site.press(await site.open("job", id=job.id), label)

    await steer("Pause", second)
    await steer("Pause", third)
    question = await site.press(await site.open("jobs", state="paused"), "Cancel: all")
    await steer("Resume", second)
    await steer("Pause", first)
    again = await site.press(question, "destroy")
    assert "Cancel 2 jobs? The jobs have changed" in again.text
    await steer("Resume", third)
    assert "Cancelled 1 job." in (await site.press(again, "destroy")).text
    assert (await site.open("jobs")).ids == [second.id, third.id]


async def test_a_form_that_is_sent_twice_is_answered_twice_with_the_true_count(site):
    await site.add_many(100, "mail", 3)
    question = await site.press(await site.open("jobs", name="mail"), "Cancel: all")
    answers = []

    async def click():
        answers.append("Cancelled 3 jobs." in (await site.press(question, "destroy")).text)

    async with anyio.create_task_group() as clicks:
        clicks.start_soon(click)
        clicks.start_soon(click)
    await click()
    assert answers == [True] * 3


@stores
async def test_a_bulk_retry_shows_its_filter_and_its_count_first(site):
    await site.add_many(0, "broken", 2)
    await site.clock.advance(20)
    question = await site.press(await site.open("jobs", state="failed"), "Retry: all")
    assert "Retry 2 jobs? State failed Task any" in question.text
    assert len((await site.open("jobs", state="failed")).ids) == 2


async def test_a_resume_first_says_what_it_would_drop(site):
    late = await site.add(10, "mail", "late", max_lateness=5)
    paused = await site.add(10, "mail", "paused", max_lateness=5)
    await site.add(10, "mail", "patient", max_lateness=500)
    page = await site.open("job", id=paused.id)
    assert "unless it starts by" in page.text
    await site.press(page, "Pause")
    page = await site.open("jobs?name=mail" if site.is_stored else "workers")
    await site.press(page, "Pause the task" if site.is_stored else "Pause")
    await site.clock.advance(20)
    for job, label in ((late, "Resume the"), (paused, "Resume: job")):
        page = await site.open("job", id=job.id)
        assert "Its max_lateness ran out" in page.text
        question = await site.press(page, label)
        assert "1 job is past its max_lateness, and will be dropped" in question.text
        await site.clock.advance(0)
        assert job.id in (await site.open("jobs")).ids
        assert "Resumed" in (await site.press(question, "destroy")).text
        await site.clock.advance(0)
    assert (site.ran, (await site.open("jobs")).ids) == (["patient"], [])


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_resume_says_when_it_has_not_checked_every_job(site):
    await site.add_many(10, "mail", 1001)
    page = await site.press(await site.open("jobs", name="mail "), "Pause the task")
    await site.clock.advance(20)
    assert "later ones were not checked" in (await site.press(page, "Resume the task")).text


async def test_running_a_far_off_or_a_paused_job_says_so_first(site):
    job = await site.add(86_400, "mail", "far")
    page = await site.open("job", id=job.id)
    assert "Run 1 job now?" in (await site.press(page, "Run now")).text
    await site.press(page, "Pause")
    question = await site.press(await site.open("jobs", name="mail"), "Run now: all")
    assert "A job that you have paused runs too" in question.text
    await site.clock.advance(0)
    assert site.ran == []
    await site.press(question, "destroy")
    await site.clock.advance(0)
    assert site.ran == ["far"]


async def test_a_paused_job_is_not_paused_again(site):
    job, _ = [await site.add(100, "mail") for _ in range(2)]
    page, twin = [await site.open("jobs", name="mail") for _ in range(2)]
    await site.press(page, f"Pause: job {job.id}")
    assert "it is paused already" in (await site.press(twin, f"Pause: job {job.id}")).text
    assert "Paused 1 job." in (await site.confirm(page, "Pause: all")).text


async def test_cancelling_a_running_job_says_what_it_does_and_has_done(site):
    job = await site.add(0, "slow")
    await site.clock.advance(1)
    question = await site.press(await site.open("job", id=job.id), "Cancel")
    assert "It will start no further run" in question.text
    page = await site.press(question, "destroy")
    assert (page.status, "Cancelled 1 job." in page.text) == (200, True)

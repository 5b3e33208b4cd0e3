"""Rules, calendars, dialects, `start` and `skip` are series like any other."""

from datetime import timedelta
from itertools import count

import pytest

from aiodefer import Calendar, Cron, Every, RRule, current_run
from aiodefer._policy import patience

from ..durable.support import START, at

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("build", ["heap", "sqlite", "postgres"], indirect=True),
]

DAY = 86_400


def seconds(moment):
    return (moment - START).total_seconds()


def next_ten(moment):
    return at((seconds(moment) // 10 + 1) * 10)


class Tens(Cron):
    def next_after(self, moment):
        return next_ten(moment)


def is_odd(slot):
    return round(seconds(slot)) % 10 != 0


# Each has a slot every ten seconds.
KINDS = {
    "rrule": lambda **options: RRule("FREQ=SECONDLY;INTERVAL=10", start=at(-DAY), **options),
    "calendar": lambda **options: Calendar(next_ten, **options),
    "quartz": lambda **options: Cron("0/10 * * ? * 1-7 *", **options),
    "subclass": lambda **options: Tens("@yearly", **options),
    "cron-skip": lambda **options: Cron("*/5 * * * * *", skip=is_odd, **options),
    "every-skip": lambda **options: Every(5, start=at(-DAY), skip=is_odd, **options),
}


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """One for each store. Triggers never meet the loop, which test_series.py varies."""
    return request.param


@pytest.fixture
def runs(clock):
    """A callback, which keeps the time and the slot of each of its runs."""

    class Runs:
        def __init__(self):
            self.by_name = {}

        def callback(self, name, takes=0):
            seen = self.by_name[name] = []

            async def work() -> None:
                seen.append((seconds(clock.now()), seconds(current_run().slot_at)))
                await clock.sleep(takes)

            return work

        def expect(self, expected, part=0):
            found = {name: [run[part] for run in seen] for name, seen in self.by_name.items()}
            assert found == dict.fromkeys(self.by_name, expected)

    return Runs()


def with_every_kind(jobs, runs, takes=0, **options):
    for name, kind in KINDS.items():
        jobs.declare(kind(**options), runs.callback(name, takes), name)
    return jobs


@pytest.mark.parametrize(
    ("options", "takes", "starts"),
    [
        ({"times": 3}, 0, [10, 20, 30]),
        ({"until": at(20)}, 0, [10, 20]),
        ({"overlap": "skip"}, 25, [10, 40]),
        ({"overlap": "queue"}, 25, [10, 35]),
    ],
    ids=str,
)
async def test_options(build, clock, runs, options, takes, starts):
    async with with_every_kind(build(), runs, takes, **options) as jobs:
        await clock.advance(55)
        await jobs.stop("cancel")
    runs.expect(starts)


@pytest.mark.parametrize(("missed", "slots"), [("coalesce", [30, 40]), ("all", [10, 20, 30, 40])])
async def test_missed_slots(build, clock, runs, missed, slots):
    async with with_every_kind(build(), runs, missed=missed) as jobs:
        clock.jump(37)
        await clock.advance(5)
        await jobs.expect_counts(skipped=(4 - len(slots)) * len(KINDS))
    runs.expect(slots, part=1)


async def test_a_year_of_missed_slots_is_one_run_at_the_latest(build, clock, runs):
    async with with_every_kind(build(), runs):
        clock.jump(365 * DAY + 7)
        await clock.advance(5)
    runs.expect([365 * DAY, 365 * DAY + 10], part=1)


async def test_jitter_moves_runs_and_not_slots(build, clock, runs, monkeypatch):
    monkeypatch.setattr("aiodefer._policy.recurring.entropy.uniform", lambda low, high: high)
    async with with_every_kind(build(), runs, jitter=3):
        await clock.advance(25)
    runs.expect([13, 23])
    runs.expect([10, 20], part=1)


async def test_a_pause_keeps_the_phase(build, clock, runs):
    async with with_every_kind(build(), runs) as jobs:
        for verb, wait in ("pause", 12), ("resume", 25):
            await clock.advance(wait)
            assert all([await jobs.steer(verb, name) for name in KINDS])
        await clock.advance(15)
    runs.expect([10, 40, 50])


async def test_no_slot_comes_before_the_start(jobs, clock, runs):
    rule = f"DTSTART:{START:%Y%m%dT%H%M%S}Z\nRRULE:FREQ=SECONDLY;INTERVAL=10"
    for trigger in (
        Every(10, start=at(30)),
        Every(10, start=at(30), mode="delay"),
        Cron("*/10 * * * * *", start=at(30)),
        Cron("0/10 * * * * ?", dialect="quartz", start=at(21)),
        RRule(rule, start=at(30)),
    ):
        await jobs.schedule(trigger, runs.callback(repr(trigger)), key=repr(trigger))
    await clock.advance(45)
    runs.expect([30, 40])


async def test_an_export_keeps_its_own_zone_and_its_moved_occurrence(jobs, clock, runs):
    first, second, moved = (f"{at(3600 + each):%Y%m%dT%H%M%S}" for each in (10, 20, 25))
    export = f"""
        BEGIN:VTIMEZONE
        TZID:Office
        BEGIN:STANDARD
        DTSTART:16010101T000000
        TZOFFSETFROM:+0100
        TZOFFSETTO:+0100
        END:STANDARD
        END:VTIMEZONE
        BEGIN:VEVENT
        DTSTART;TZID=Office:{first}
        RRULE:FREQ=SECONDLY;INTERVAL=10;COUNT=3
        END:VEVENT
        BEGIN:VEVENT
        RECURRENCE-ID;TZID=Office:{second}
        DTSTART;TZID=Office:{moved}
        END:VEVENT
    """
    await jobs.schedule(RRule(export), runs.callback("export"), key="export")
    await clock.advance(45)
    runs.expect([10, 25, 30])


async def test_restarts_run_nothing_for_the_slots_since_the_start(build, clock, runs):
    work = runs.callback("fortnightly")
    for wait in 1, 1, 1, 20 * DAY:
        jobs = build()
        jobs.declare(Every(timedelta(days=14), start=at((4 - 14 * 30) * DAY)), work)
        async with jobs:
            await clock.advance(wait)
    runs.expect([4 * DAY, 18 * DAY])


async def test_a_calendar_ends_its_series_with_none(build, clock, runs, errors):
    jobs = build()
    jobs.declare(Calendar(lambda t: next_ten(t) if t < at(20) else None), runs.callback("short"))
    async with jobs:
        await clock.advance(45)
        assert (await jobs.live(), errors) == ([], [])
    runs.expect([10, 20])


async def test_a_calendar_that_ran_out_goes_on_once_it_has_more_dates(build, clock, runs):
    work, dates = runs.callback("dates"), []

    def next_date(moment):
        return next((date for date in dates if date > moment), None)

    for known in [10], [20, 50], [], [40]:
        dates[:] = map(at, known)
        jobs = build()
        jobs.declare(Calendar(next_date), work)
        async with jobs:
            await clock.advance(12)
    runs.expect([10, 20, 40])


class Stuck(Cron):
    def next_after(self, moment):
        return moment if moment >= at(20) else next_ten(moment)


@pytest.mark.parametrize(
    ("trigger", "starts", "error", "words"),
    [
        (Calendar(lambda t: 1 / 0), [], ZeroDivisionError, "by zero"),
        (Calendar(lambda t: t.replace(tzinfo=None)), [], ValueError, "an aware datetime"),
        (Calendar(lambda t: next_ten(t) if t < at(20) else {}[0]), [10, 20], KeyError, "0"),
        (Stuck("@daily"), [10, 20], ValueError, "a later time"),
        (Every(10, mode="delay", skip=lambda t: t > at(15) and {}[0]), [10], KeyError, "0"),
        (Cron("*/10 * * * * *", skip=lambda t: t > at(15)), [10], ValueError, "gave up"),
    ],
    ids=["at-once", "naive", "later", "subclass", "skip", "endless"],
)
async def test_a_trigger_that_fails_ends_its_series_alone(
    build, clock, runs, errors, monkeypatch, trigger, starts, error, words
):
    monkeypatch.setattr(patience, "monotonic", count(step=0.01).__next__)
    jobs = build()
    jobs.declare(trigger, runs.callback("broken"), "broken")
    jobs.declare(Every(15), runs.callback("sound"), "sound")
    async with jobs:
        await clock.advance(45)
        assert [job.name for job in await jobs.live()] == ["sound"]
        await jobs.expect_counts(failed=1)
    assert [[time for time, _ in seen] for seen in runs.by_name.values()] == [starts, [15, 30, 45]]
    assert [(type(each), words in str(each)) for each in errors] == [(error, True)]


async def test_a_series_whose_trigger_failed_starts_again_once_it_is_mended(
    build, clock, runs, errors
):
    work = runs.callback("series")
    for function in (lambda t: 1 / 0), (lambda t: next_ten(t)):
        jobs = build()
        jobs.declare(Calendar(function), work)
        async with jobs:
            await clock.advance(12)
    runs.expect([20])
    assert len(errors) == 1


async def test_a_holiday_that_is_added_removes_the_slot_that_was_next(build, clock, runs):
    holidays, works = set(), {name: runs.callback(name) for name in ("every", "cron", "calendar")}

    def skip(slot):
        return slot in holidays

    for wait in 12, 25:
        jobs = build()
        jobs.declare(Every(10, start=START, skip=skip), works["every"], "every")
        jobs.declare(Cron("*/10 * * * * *", skip=skip), works["cron"], "cron")
        jobs.declare(Calendar(next_ten, skip=skip), works["calendar"], "calendar")
        async with jobs:
            await clock.advance(wait)
        holidays.add(at(20))
    runs.expect([10, 30])


async def test_a_store_takes_code_in_a_declaration_only(jobs, runs):
    for name in "calendar", "subclass", "cron-skip":
        call = jobs.schedule(KINDS[name](), runs.callback(name))
        if jobs.is_stored:
            with pytest.raises(TypeError, match=r"@jobs\.scheduled"):
                await call
        else:
            await call
    assert len(await jobs.live()) == (0 if jobs.is_stored else 3)

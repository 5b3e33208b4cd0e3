"""The cursor that every series uses, and the rules that move a stored one with it."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from aiodefer import Cron, Every
from aiodefer._log import Subject
from aiodefer._policy.slots import slots_of, warn_of_displaced
from aiodefer._policy.stored import from_text, to_text
from aiodefer._policy.timescales import seconds_to_micros, to_micros
from aiodefer.durable._rules import series
from aiodefer.durable._rules.row import Row
from aiodefer.testing import ManualClock

START = datetime(2030, 1, 1, tzinfo=UTC)
HOUR, DAY, YEAR = 3600, 86_400, 365 * 86_400


def at(seconds):
    return START + timedelta(seconds=seconds)


def micros(seconds):
    return to_micros(at(seconds))


def stored(trigger):
    """Its row, as registered at the start."""
    return series.begin_series(Row(1, "s", "s", "[]", "pending", 0), trigger, micros(0))


def claim(row, trigger, seconds):
    return series.catch_up(row, trigger, micros(seconds))._replace(state="running", attempts=1)


def run(row, trigger, seconds, takes=0):
    return series.advance(claim(row, trigger, seconds), trigger, micros(seconds + takes), ran=True)


DEFAULTS = '"jitter": 0.0, "times": null, "until": null, "overlap": "skip", "missed": "coalesce"}'


@pytest.mark.parametrize(
    ("trigger", "text"),
    [
        (Every(60), '{"every": 60.0, "first": null, "mode": "rate", ' + DEFAULTS),
        (
            Every(1, first=0, mode="delay"),
            '{"every": 1.0, "first": 0.0, "mode": "delay", ' + DEFAULTS,
        ),
        (Cron("@daily"), '{"cron": "@daily", "tz": "UTC", ' + DEFAULTS),
        (
            Cron("0 9 * * *", tz="Asia/Tokyo"),
            '{"cron": "0 9 * * *", "tz": "Asia/Tokyo", ' + DEFAULTS,
        ),
        (
            Cron("@daily", tz=timezone(timedelta(hours=-5.5))),
            '{"cron": "@daily", "tz": -19800.0, ' + DEFAULTS,
        ),
        (
            Every(5, first=START, jitter=1, times=2, until=at(9), overlap="queue", missed="all"),
            '{"every": 5.0, "first": "2030-01-01T00:00:00+00:00", "mode": "rate", "jitter": 1.0, '
            '"times": 2, "until": "2030-01-01T00:00:09+00:00", "overlap": "queue", '
            '"missed": "all"}',
        ),
    ],
)
def test_the_stored_text_never_changes(trigger, text):
    assert (to_text(trigger), from_text(text)) == (text, trigger)


@pytest.mark.parametrize(
    ("before", "after", "warnings"),
    [(0, 2, 0), (2, 3, 1), (3, 3, 0), (3, 29, 0), (29, 30, 1), (30, 299, 0), (0, 5000, 1)],
)
def test_displaced_slots_are_warned_of_at_each_tenfold(caplog, before, after, warnings):
    warn_of_displaced(Subject("poll", None, 7), before, after)
    assert [(each.levelname, each.job_id) for each in caplog.records] == [("WARNING", 7)] * warnings


@pytest.mark.parametrize(
    ("trigger", "count"),
    [
        (Every(10), 3),
        (Cron("*/10 * * * * *"), 3),
        (Every(10, overlap="queue"), 2),
        (Every(10, until=at(25)), 1),
        (Every(10, times=1), 0),
        (Every(10, mode="delay"), 0),
    ],
    ids=repr,
)
def test_the_slots_that_a_stored_run_has_displaced(trigger, count):
    row = claim(stored(trigger), trigger, 10)
    assert [series.count_displaced(row, trigger, micros(now)) for now in (11, 45)] == [0, count]


def test_a_stored_slot_finds_the_run_over_if_its_jitter_outlasts_it(monkeypatch):
    monkeypatch.setattr(Every, "_draw_jitter", lambda self: 5.0)
    every = Every(10, jitter=8)
    assert run(stored(every), every, 15, takes=7).due_at == micros(25)


def test_a_waiting_queued_run_shows_an_older_worker_no_negative_jitter():
    every = Every(10, overlap="queue")
    queued = run(stored(every), every, 10, takes=35)
    claimed = claim(queued, every, 45)
    assert claimed.due_at == micros(20)
    assert all(row.due_at == row.slot_at for row in (queued, series.release(claimed)))


@pytest.mark.parametrize(
    ("expression", "ran_at", "set_to", "due"),
    [
        ("0 * * * *", YEAR, 20, HOUR),
        ("0 0 * * *", YEAR, 20, DAY),
        ("0 * * * *", DAY, DAY - 3 * HOUR - 1, DAY - 3 * HOUR),
        ("0 * * * *", DAY, DAY - 3 * HOUR, DAY + HOUR),
        ("0 0 * * *", DAY, DAY - 1, 2 * DAY),
        ("0 0 * * *", DAY, DAY - 3 * HOUR, 2 * DAY),
        ("0 9,10 * * *", 9 * HOUR, 0, 10 * HOUR),
    ],
)
def test_only_a_large_step_back_bases_a_cron_on_now_again(expression, ran_at, set_to, due):
    cron, clock = Cron(expression), ManualClock(START)
    slots = slots_of(cron, clock, None)
    clock.step_wall(ran_at)
    slots.catch_up(0)
    slots.step()
    before = slots.due(0)
    clock.step_wall(set_to - ran_at)
    assert slots.rebase() == (before - at(due)).total_seconds()
    assert (slots.due(0), slots.rebase()) == (at(due), 0)
    assert series.rebase(run(stored(cron), cron, ran_at), cron, micros(set_to)).due_at == micros(
        due
    )


@pytest.mark.parametrize(
    ("every", "due"),
    [
        (Every(HOUR), 20 + HOUR),
        (Every(HOUR, first=0, mode="delay"), 20 + HOUR),
        (Every(HOUR, first=at(-60)), HOUR - 60),
        (Every(HOUR, first=at(30 * DAY)), 30 * DAY),
    ],
    ids=repr,
)
def test_a_stored_every_comes_back_from_a_year_ahead(every, due):
    row = series.rebase(run(stored(every), every, YEAR), every, micros(20))
    assert (row.slot_at, row.due_at, row.runs) == (micros(due), micros(due), 1)


def test_a_stored_series_that_is_far_off_for_a_reason_stays(monkeypatch):
    monkeypatch.setattr(Every, "_draw_jitter", lambda self: self.jitter)
    far, jittery, weekly, hourly = (
        Every(1, first=YEAR),
        Every(1, jitter=DAY),
        Every(7 * DAY),
        Every(HOUR),
    )
    retrying = claim(stored(hourly), hourly, HOUR)._replace(state="pending", due_at=micros(YEAR))
    for row, trigger, now in [
        (stored(far), far, 0),
        (run(stored(jittery), jittery, DAY + 1), jittery, DAY + 1),
        (run(stored(weekly), weekly, 7 * DAY), weekly, 7 * DAY - 60),
        (retrying, hourly, HOUR),
    ]:
        assert series.rebase(row, trigger, micros(now)) is row


@pytest.mark.parametrize("options", [{}, {"missed": "all"}, {"mode": "delay"}], ids=str)
def test_a_stored_every_has_missed_slots_only_until_it_is_over(options):
    assert stored(Every(DAY, first=at(-YEAR), until=at(0), **options)).state == "pending"
    assert stored(Every(DAY, first=at(-YEAR), until=at(-1), **options)).state == "finished"


def test_a_period_below_a_microsecond_still_moves_a_stored_series():
    every = Every(1e-9)
    assert run(stored(every), every, 1).slot_at == micros(1) + seconds_to_micros(1e-6)

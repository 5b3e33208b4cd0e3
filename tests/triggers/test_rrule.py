"""Recurrence rules: their times, held to dateutil's, and their text as people paste it."""

import sys
from datetime import UTC, datetime, timedelta
from itertools import groupby, islice
from textwrap import indent
from zoneinfo import ZoneInfo

import pytest
from dateutil.rrule import rrulestr
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from aiodefer import RRule
from aiodefer._policy.rrule.pattern import RulePattern
from aiodefer._policy.slots import Slots
from aiodefer._policy.timescales import WallScale, to_micros

BERLIN = ZoneInfo("Europe/Berlin")
MONDAY = datetime(2026, 3, 16, 9, tzinfo=BERLIN)
BEFORE = datetime(2026, 1, 1, tzinfo=UTC)


def slots(trigger, count, after=BEFORE):
    found = []
    while len(found) < count and (after := trigger.next_after(after)):
        found.append(after)
    return found


def shown(trigger, count=5, after=BEFORE):
    return [f"{slot:%m-%d %H:%M%z}"[:-2] for slot in slots(trigger, count, after)]


def passed(trigger, slot, now):
    cursor = Slots(trigger, WallScale(lambda: to_micros(now)), to_micros(slot))
    return cursor.catch_up(0), cursor.due(0)


def test_nine_stays_nine_in_summer():
    rule = RRule("FREQ=WEEKLY;INTERVAL=2;BYDAY=MO", start=MONDAY)
    assert shown(rule, 3) == ["03-16 09:00+01", "03-30 09:00+02", "04-13 09:00+02"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("20260328T023000\nFREQ=DAILY", ["03-28 02:30+01", "03-29 03:00+02", "03-30 02:30+02"]),
        ("20260329T023000\nFREQ=DAILY", ["03-29 03:00+02", "03-30 02:30+02", "03-31 02:30+02"]),
        ("20261024T023000\nFREQ=DAILY", ["10-24 02:30+02", "10-25 02:30+02", "10-26 02:30+01"]),
        ("20261025T023000\nFREQ=HOURLY", ["10-25 02:30+02", "10-25 02:30+01", "10-25 03:30+01"]),
        ("20261025T023000\nFREQ=HOURLY;COUNT=2", ["10-25 02:30+02", "10-25 03:30+01"]),
        ("20260105T090000\nFREQ=DAILY;UNTIL=20260106", ["01-05 09:00+01", "01-06 09:00+01"]),
        ("20260105T090000\nFREQ=DAILY;UNTIL=20260106T075959Z", ["01-05 09:00+01"]),
        ("20260105T090000\nFREQ=DAILY;COUNT=2\nEXDATE:20260105T080000Z", ["01-06 09:00+01"]),
        ("20260105T090000\nFREQ=HOURLY;COUNT=16\nEXDATE;VALUE=DATE:20260105", ["01-06 00:00+01"]),
        ("20260328T023000\nFREQ=DAILY;COUNT=2\nEXDATE:20260329T023000", ["03-28 02:30+01"]),
        ("20260105T090000\nRDATE;VALUE=DATE:20260701", ["01-05 09:00+01", "07-01 09:00+02"]),
        (
            "20260105T090000\nRRULE:FREQ=WEEKLY\nRRULE:FREQ=DAILY;INTERVAL=3",
            ["01-05 09:00+01", "01-08 09:00+01", "01-11 09:00+01"],
        ),
        (
            "20260107T090000\nFREQ=WEEKLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=1",
            ["01-12 09:00+01", "01-19 09:00+01", "01-26 09:00+01"],
        ),
        (
            "20260101T090000\nFREQ=MONTHLY;BYDAY=MO,1FR",
            ["01-02 09:00+01", "01-05 09:00+01", "01-12 09:00+01"],
        ),
    ],
)
def test_times(text, expected):
    assert shown(RRule(f"DTSTART;TZID=Europe/Berlin:{text}"), 3) == expected


@pytest.mark.parametrize(
    ("start", "rule", "times"),
    [
        ("Europe/Berlin:20270328T010000", "HOURLY;COUNT=3", "01:00 03:00 04:00"),
        (
            "Europe/Berlin:20270328T013000",
            "MINUTELY;INTERVAL=20;COUNT=4",
            "01:30 01:50 03:00 03:10",
        ),
        ("Europe/Berlin:20270328T020000", "DAILY;BYHOUR=2,3;COUNT=2", "03:00 02:00"),
        ("America/Nuuk:20270327T220000", "HOURLY;COUNT=3", "22:00 00:00 01:00"),
    ],
)
def test_times_that_share_the_end_of_a_gap_count_once(start, rule, times):
    found = slots(RRule(f"DTSTART;TZID={start}\nFREQ={rule}"), 9)
    assert [f"{slot:%H:%M}" for slot in found] == times.split()


@pytest.mark.parametrize(
    ("start", "rule", "times"),
    [
        (";VALUE=DATE:20300105", "DAILY;BYHOUR=4,5;BYMINUTE=9", ["01-05 00:00", "01-06 00:00"]),
        (":20300105", "HOURLY;BYHOUR=4,5", ["01-05 04:00", "01-05 05:00"]),
    ],
)
def test_a_series_of_whole_days_has_no_times_of_day(start, rule, times):
    found = slots(RRule(f"DTSTART{start}\nFREQ={rule};COUNT=2", tz="UTC"), 9)
    assert [f"{slot:%m-%d %H:%M}" for slot in found] == times


@pytest.mark.parametrize(
    ("start", "rule", "days"),
    [
        ("20240101", "INTERVAL=2;BYWEEKNO=1;BYDAY=MO", "2024-01-01 2025-12-29"),
        ("20241230", "INTERVAL=2;BYWEEKNO=1;BYDAY=MO", "2024-12-30 2027-01-04"),
        ("20380101", "BYWEEKNO=52;BYDAY=SU", "2039-01-02 2040-01-01"),
        ("20240101", "BYWEEKNO=1;BYDAY=MO,FR;BYSETPOS=1", "2024-01-01 2024-12-30 2025-12-29"),
        ("20260101", "BYWEEKNO=1;BYDAY=SU;WKST=SU", "2026-01-04 2027-01-03"),
        ("20260101", "BYWEEKNO=20", "2026-05-11 2026-05-12"),
        ("20260501", "BYMONTHDAY=1", "2026-05-01 2026-06-01"),
    ],
)
def test_yearly_dates(start, rule, days):
    rule = RRule(f"DTSTART:{start}T090000Z\nFREQ=YEARLY;{rule}")
    found = slots(rule, len(days.split()), BEFORE.replace(year=2020))
    assert [str(slot.date()) for slot in found] == days.split()


@pytest.mark.parametrize("week", [1, 52, 53, -1, -52, -53])
def test_weeks_are_numbered_as_in_iso_8601(week):
    def is_in_week(day):
        year, number, _ = day.isocalendar()
        return week in (number, number - datetime(year, 12, 28).isocalendar().week - 1)

    expected = list(filter(is_in_week, (BEFORE + timedelta(n) for n in range(1, 29 * 365))))
    assert slots(RRule(f"FREQ=YEARLY;BYWEEKNO={week}", start=BEFORE), len(expected)) == expected


def test_the_zone_is_tz_or_else_that_of_the_start():
    text = "DTSTART:20260316T080000Z\nRRULE:FREQ=MONTHLY"
    assert shown(RRule(text), 2) == ["03-16 08:00+00", "04-16 08:00+00"]
    assert shown(RRule(text, tz=BERLIN), 2) == ["03-16 09:00+01", "04-16 09:00+02"]
    assert shown(RRule(text, start=MONDAY + timedelta(1)), 1) == ["04-16 08:00+00"]


@pytest.mark.parametrize("line", ["FREQ=MINUTELY;INTERVAL=20", "RDATE:20261025T015000Z"])
def test_a_start_in_the_second_pass_of_an_hour_has_no_slot_in_the_first(line):
    rule = RRule(f"DTSTART:20261025T013000Z\n{line}", tz=BERLIN)
    assert shown(rule, 2) == ["10-25 02:30+01", "10-25 02:50+01"]
    last = datetime(2026, 10, 25, 1, 50, tzinfo=UTC)
    assert passed(rule, BEFORE, last) == (2, last)


def test_a_start_within_a_second_keeps_its_first_slot():
    rule = RRule("FREQ=DAILY;COUNT=1", start=MONDAY + timedelta(microseconds=1))
    assert slots(rule, 2) == [MONDAY + timedelta(seconds=1)]


def listed(name, values, most=3):
    items = st.lists(st.sampled_from(values), min_size=1, max_size=most, unique=True)
    return items.map(lambda chosen: f";{name}={','.join(map(str, chosen))}")


def maybe(*parts):
    return st.one_of(st.just(""), *parts)


DAYS = ["MO", "TU", "WE", "TH", "FR", "SA", "SU"]
WEEKDAYS = listed("BYDAY", DAYS, 5)
NTH = listed("BYDAY", ["1MO", "2FR", "-1SU", "5WE"])
MONTH_DAYS = listed("BYMONTHDAY", [1, 15, 29, -1, -3])
DATES = {
    "YEARLY": maybe(
        *(WEEKDAYS, NTH, MONTH_DAYS),
        listed("BYWEEKNO", [2, 20, -3]),  # dateutil errs in weeks that span two years.
        listed("BYYEARDAY", [1, 88, 366, -1]),
    ),
    "MONTHLY": maybe(WEEKDAYS, NTH, MONTH_DAYS),
    "WEEKLY": maybe(WEEKDAYS),
    "DAILY": maybe(WEEKDAYS, MONTH_DAYS),
    "HOURLY": maybe(WEEKDAYS),
    "MINUTELY": maybe(WEEKDAYS),
    "SECONDLY": st.just(""),
}


@st.composite
def rules(draw):
    freq = draw(st.sampled_from(list(DATES)))
    parts = [
        maybe(listed("INTERVAL", [2, 3, 11, 53], 1)),
        DATES[freq],
        maybe(listed("WKST", DAYS, 1)),
        maybe(listed("BYMINUTE", [0, 30, 59])),
        maybe(listed("BYSETPOS", [1, -1]), st.just(";BYSETPOS=-1,2,-3")),
        st.just(";COUNT=25") | st.just(""),
    ]
    if freq != "SECONDLY":
        parts += maybe(listed("BYHOUR", [0, 2, 3, 23])), maybe(listed("BYMONTH", [1, 3, 10, 12]))
    return f"FREQ={freq}" + "".join(map(draw, parts))


def instant_of(wall, zone):
    """The first pass through a repeated hour, or the end of a gap."""
    while (moment := wall.replace(tzinfo=zone).astimezone(UTC)).astimezone(zone).replace(
        tzinfo=None
    ) != wall:
        wall = wall.replace(second=0) + timedelta(minutes=1)
    return moment


@settings(max_examples=250, deadline=None)
@given(
    rules(),
    st.sampled_from([datetime(2026, 3, 28), datetime(2026, 10, 24), datetime(2020, 12, 27)]),
    st.integers(0, 2 * 86_400),
    st.sampled_from([UTC, BERLIN, ZoneInfo("Australia/Lord_Howe")]),
)
def test_it_agrees_with_plain_iteration(text, day, seconds, zone):
    start = day + timedelta(seconds=seconds)
    if "WEEKLY" in text and "BYSETPOS" in text:  # dateutil would cut the first week short.
        first_day = DAYS.index(text.partition("WKST=")[2][:2] or "MO")
        start -= timedelta((start.weekday() - first_day) % 7)
    if "BYWEEKNO" in text:  # dateutil would count INTERVAL from the calendar year.
        start -= timedelta(7)
    if "COUNT" not in text and text.startswith(("FREQ=HOUR", "FREQ=MINUTE", "FREQ=SECOND")):
        zone = UTC  # Such rules follow real time, which dateutil knows nothing of.
    try:
        rule = RRule(f"DTSTART:{start:%Y%m%dT%H%M%S}\nRRULE:{text}", tz=zone)
    except ValueError as error:
        assume("no time in the 400 years" not in str(error))
        raise
    walls = rrulestr(text.replace(";COUNT=25", ""), dtstart=start)
    instants = (instant for instant, _ in groupby(instant_of(wall, zone) for wall in walls))
    expected = list(islice(instants, 25 if "COUNT" in text else 30))
    count = len(expected) + ("COUNT" in text)
    found = slots(rule, count, datetime(2020, 1, 1, tzinfo=UTC))
    assert [slot.astimezone(UTC) for slot in found] == expected
    assert passed(rule, expected[0], expected[-1]) == (len(expected) - 1, expected[-1])


def test_a_year_of_slots_is_counted_around_added_and_removed_dates():
    rule = RRule(
        "DTSTART:19960101T000000Z\nRRULE:FREQ=SECONDLY;INTERVAL=2\nEXDATE:20260501,20260601T000000Z"
        "\nRDATE:20260501T000001Z,20260701T000000Z,20260701T000001Z"
    )
    now = BEFORE + timedelta(365)
    assert passed(rule, BEFORE, now) == (364 * 43_200, now)


@pytest.mark.parametrize("tail", ["", ";COUNT=2000000000"])
def test_an_old_rule_looks_at_no_more_years_than_a_new_one(tail, monkeypatch):
    rule = RRule(f"FREQ=MINUTELY;INTERVAL=30{tail}", start=BEFORE.replace(year=1996))
    rule.next_after(BEFORE)
    years, year = set(), RulePattern._year
    monkeypatch.setattr(RulePattern, "_year", lambda self, n: years.add(n) or year(self, n))
    assert rule.next_after(MONDAY) == MONDAY + timedelta(minutes=30)
    assert years == {2026}


EVENT = """\
BEGIN:VCALENDAR
BEGIN:VTIMEZONE
TZID:Europe/Berlin
BEGIN:DAYLIGHT
DTSTART:19700329T020000
RRULE:FREQ=YEARLY;BYMONTH=3;BYDAY=-1SU
END:DAYLIGHT
END:VTIMEZONE
BEGIN:VEVENT
DESCRIPTION:Ask about\\nRRULE:FREQ=DAILY
DTSTART;TZID="Europe/Berlin":20260316T090000
DTEND;TZID=Europe/Berlin:20260316T091500
RRULE:FREQ=WEEKLY;BY
 DAY=MO,FR
END:VEVENT
END:VCALENDAR
"""
LINES = "DTSTART;TZID=Europe/Berlin:20260316T090000\nRRULE:FREQ=WEEKLY;BYDAY=MO,FR"


@pytest.mark.parametrize(
    "text",
    [
        *(EVENT, EVENT.lower(), "\ufeff" + EVENT.replace("\n", "\r\n")),
        "".join(f"    {line}\n" for line in LINES.splitlines()),
        *(indent(EVENT, "    "), indent("\nSUMMARY:Hi\n" + LINES.replace("RRULE:", ""), "\t")),
        LINES.replace("\n", "\n    "),
        *(
            LINES.replace(";TZID", spelling)
            for spelling in (";;TZID", ";X-A=;TZID ", ";\u00a0TZID")
        ),
        indent(EVENT.replace("DTEND", "COLOR:red\nDTEND"), "  "),
        "BEGIN:VEVENT\n" + indent(f"COLOR:red\n{LINES}", "  ") + "\nEND:VEVENT",
        *(EVENT.replace("about", f"about\n {rest}") for rest in ("Begin: 9", "RRULE:FREQ=DAILY")),
        *(LINES.upper(), f'"{LINES}"', f"\u201c{LINES};\u201d", LINES.replace(",", ", ")),
        *(LINES.replace("\n", joint) for joint in ("\r", " ", "\\n", "\n\n", "\nSUMMARY:Hi\n")),
    ],
)
def test_pasted_text(text):
    assert RRule(text) == RRule(LINES)
    assert shown(RRule(text), 2) == ["03-16 09:00+01", "03-20 09:00+01"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no RRULE or RDATE"),
        ("BYDAY=MO", "no FREQ"),
        ("FREQ=WEEKLY;INTERVALL=2", "'INTERVALL' is not a part .* INTERVAL"),
        ("FREQ=FORTNIGHTLY", "FREQ cannot be 'FORTNIGHTLY'"),
        ("FREQ=DAILY;INTERVAL=0", "INTERVAL cannot hold '0'"),
        ("FREQ=DAILY;BYHOUR=24", "BYHOUR cannot hold '24'; use 0 to 23"),
        ("FREQ=DAILY;BYHOUR=1;BYHOUR=2", "BYHOUR is given twice"),
        ("FREQ=WEEKLY;BYDAY=MON", "BYDAY cannot hold 'MON'"),
        ("FREQ=WEEKLY;BYDAY=2MO", "use FREQ=MONTHLY"),
        ("FREQ=MONTHLY;BYDAY=53MO", "never comes"),
        ("FREQ=DAILY;COUNT=1;UNTIL=20300101", "COUNT cannot go with UNTIL"),
        ("FREQ=DAILY;UNTIL=20300230", "UNTIL cannot be '20300230'"),
        ("FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30", "no time in the 400 years"),
        ("FREQ=HOURLY;INTERVAL=24;BYHOUR=10", "no time in the 400 years"),
        ("FREQ=DAILY\nEXRULE:FREQ=WEEKLY", "use EXDATE"),
        ("FREQ=DAILY\nEXDAT:20300101", "'EXDAT:20300101' is no"),
        ("DTSTART;TZID=Mars/Base:20260101T090000\nFREQ=DAILY", "'Mars/Base' is not a known"),
        (EVENT * 2, "2 events"),
        ("FREQ=DAILY\n" + "EXDATE:20300101\n" * 7000, "100 kB"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        RRule(text, start=MONDAY)


OUTLOOK = LINES.replace("Europe/Berlin", '"W. Europe Standard Time"')


def test_a_zone_as_outlook_names_it():
    pytest.importorskip("tzlocal")
    assert RRule(OUTLOOK) == RRule(OUTLOOK.upper()) == RRule(LINES)
    with pytest.raises(ValueError, match=r"'W\. Mars Standard Time' is not a known"):
        RRule(OUTLOOK.replace("Europe", "Mars"))


def test_without_tzlocal_a_zone_of_outlook_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tzlocal.windows_tz", None)
    with pytest.raises(ValueError, match="or install tzlocal"):
        RRule(OUTLOOK)


def test_it_needs_a_start_and_a_zone():
    with pytest.raises(ValueError, match="pass start="):
        RRule("FREQ=DAILY")
    with pytest.raises(ValueError, match="pass tz="):
        RRule("DTSTART:20260101T090000\nRRULE:FREQ=DAILY")


def test_without_dateutil_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "dateutil.rrule", None)
    with pytest.raises(ImportError, match=r"aiodefer\[rrule\]"):
        RRule(LINES)

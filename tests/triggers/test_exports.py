"""Calendar files in the shapes that programs export, and what a store keeps of them."""

import dataclasses
import json
import pickle
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from textwrap import indent

import pytest
from pydantic import TypeAdapter

from aiodefer import RRule, parse_trigger
from aiodefer._policy.stored import from_text, to_text

from .test_rrule import BEFORE, BERLIN, LINES, MONDAY, passed, shown, slots

# Each holds the same five Mondays, of which the second was moved and the fourth cancelled.
EXPORTS = {
    path.stem: path.read_text("utf-8") for path in Path(__file__).with_name("exports").glob("*.ics")
}
TIMES = ["03-16 09:00+01", "03-24 14:00+01", "03-30 09:00+02", "04-13 09:00+02"]
OUTLOOK = EXPORTS["outlook"]
ZONE = OUTLOOK[OUTLOOK.index("BEGIN:VTIMEZONE") : OUTLOOK.index("BEGIN:VEVENT")]

each_export = pytest.mark.parametrize("text", EXPORTS.values(), ids=EXPORTS)


def calendar(*events, head=""):
    body = "".join(f"BEGIN:VEVENT\nUID:a\n{event}\nEND:VEVENT\n" for event in events)
    return f"BEGIN:VCALENDAR\n{head}\n{body}END:VCALENDAR"


def assert_reads_back(rule):
    adapter = TypeAdapter(RRule)
    for copy in (
        from_text(to_text(rule)),
        adapter.validate_json(adapter.dump_json(rule)),
        pickle.loads(pickle.dumps(rule)),
        dataclasses.replace(rule),
    ):
        assert (copy, to_text(copy), shown(copy)) == (rule, to_text(rule), shown(rule))


@each_export
def test_an_export_is_its_series_with_the_changes(text):
    rule = RRule(text)
    assert shown(rule) == TIMES
    last = datetime(2026, 4, 13, 7, tzinfo=UTC)
    assert passed(rule, BEFORE, last + timedelta(30)) == (4, last)
    assert_reads_back(rule)
    assert eval(repr(rule)) == parse_trigger(text) == rule


@each_export
def test_an_export_as_it_is_saved_or_pasted(text):
    saved = "\ufeff" + text.replace("\n", "\r\n")
    assert {RRule(each) for each in (saved, text.lower(), indent(text, "    "))} == {RRule(text)}


def change(old, new=None, more=""):
    start = f"DTSTART:202603{new}T090000Z" if new else "STATUS:CANCELLED"
    return f"RECURRENCE-ID:202603{old}T090000Z\n{start}\n{more}"


DAILY = "DTSTART:20260310T090000Z\nRRULE:FREQ=DAILY;COUNT=3"


@pytest.mark.parametrize(
    ("events", "days"),
    [
        ([DAILY, change(10, "09")], [9, 11, 12]),
        ([DAILY, change(10, 11), change(11, 20)], [11, 12, 20]),
        ([DAILY + "\nEXDATE;VALUE=DATE:20260312", change(10, 12)], [11, 12]),
        ([DAILY + "\nRDATE:20260315T090000Z", change(15)], [10, 11, 12]),
        ([DAILY, change(11, 21, "SEQUENCE:10"), change(11, 20, "SEQUENCE:9")], [10, 12, 21]),
        ([DAILY, change(11, 20, "RRULE:FREQ=DAILY")], [10, 12, 20]),
        (
            [
                "DTSTART;VALUE=DATE:20260310\nRRULE:FREQ=DAILY;COUNT=2",
                "RECURRENCE-ID;TZID=Asia/Tokyo:20260311T000000\nDTSTART;VALUE=DATE:20260320",
            ],
            [10, 20],
        ),
    ],
)
def test_changes(events, days):
    rule = RRule(calendar(*events), tz="UTC")
    found = slots(rule, 9)
    assert [slot.day for slot in found] == days
    assert passed(rule, BEFORE, found[-1]) == (len(days), found[-1])
    assert RRule(calendar(*reversed(events)), tz="UTC") == rule
    assert_reads_back(rule)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (calendar(DAILY, change(11)).replace("UID:a", "UID:b", 1), "2 events"),
        (calendar(change(10), change(11)), "2 events"),
        (calendar(DAILY, change(11).replace("ID:", "ID;RANGE=THISANDFUTURE:")), "with UNTIL"),
        (OUTLOOK.replace("YEARLY", "SECONDLY").replace("-1SU", "SU"), "no yearly change"),
        (OUTLOOK.replace("TZOFFSETTO:+0100\n", ""), "'Customized Time Zone' cannot be read"),
    ],
    ids=range(5),
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        RRule(text)


def test_a_zone_with_punctuation_in_its_name():
    text = OUTLOOK.replace('"Customized Time Zone"', '"(UTC+01:00) Amsterdam, Berlin"')
    for name in "(UTC+01:00) Amsterdam, Berlin", r"(UTC+01:00) Amsterdam\, Berlin":
        assert RRule(text.replace("Customized Time Zone", name)) == RRule(OUTLOOK)


def test_two_files_may_give_one_name_to_different_zones():
    east = OUTLOOK.replace("+0200", "+0600").replace("+0100", "+0500")
    assert shown(RRule(OUTLOOK), 1) + shown(RRule(east), 1) == ["03-16 09:00+01", "03-16 09:00+05"]


@pytest.mark.parametrize("day", ["20260328", "20261024"])
@pytest.mark.parametrize("rule", ["DAILY", "HOURLY", "MINUTELY;INTERVAL=30;COUNT=55"])
def test_the_zone_of_a_file_changes_its_clocks_as_a_named_one_does(day, rule):
    lines = f"DTSTART;TZID=Customized Time Zone:{day}T023000\nRRULE:FREQ={rule}"
    named = RRule(lines.replace("Customized Time Zone", "Europe/Berlin"))
    assert shown(RRule(calendar(lines, head=ZONE)), 56) == shown(named, 56)


def test_a_zone_that_gave_up_summer_time_keeps_its_last_change():
    text = OUTLOOK.replace("BYMONTH=10", "BYMONTH=10;UNTIL=20201025T010000Z")
    text = text.replace("BYMONTH=3", "BYMONTH=3;UNTIL=20200329T010000Z")
    assert {slot.utcoffset() for slot in slots(RRule(text), 4)} == {timedelta(hours=1)}


def test_tz_stands_in_for_a_zone_that_nothing_defines():
    text = OUTLOOK.replace(ZONE, "")
    for read in RRule, parse_trigger:
        with pytest.raises(ValueError, match="tz= may stand in"):
            read(text, start=MONDAY)
        assert shown(read(text, tz=BERLIN)) == TIMES
    assert_reads_back(RRule(text, tz=BERLIN))


def test_tz_does_not_stand_in_for_a_stored_zone_that_this_host_lacks():
    with pytest.raises(ValueError, match="'Mars/Base' is not a known"):
        from_text(to_text(RRule(LINES, tz="UTC")).replace("Europe/Berlin", "Mars/Base"))


@pytest.mark.parametrize(
    ("start", "zone", "tz", "first"),
    [
        (";TZID=Asia/Tokyo;VALUE=DATE:20310301", "America/Lima", None, "00:00+09"),
        (";VALUE=DATE:20310301", "America/Lima", None, "00:00-05"),
        (":20310301T090000", "America/Lima", None, "09:00-05"),
        (":20310301T090000", "Customized Time Zone", None, "09:00+01"),
        (":20310301T090000", "America/Lima", "Asia/Tokyo", "09:00+09"),
        (":20310301T090000Z", "Mars/Base", None, "09:00+00"),
    ],
)
def test_the_zone_of_a_date_or_a_floating_time(start, zone, tz, first):
    text = calendar(f"DTSTART{start}\nRRULE:FREQ=YEARLY", head=f"X-WR-TIMEZONE:{zone}\n{ZONE}")
    rule = RRule(text, tz=tz)
    assert shown(rule, 1) == [f"03-01 {first}"]
    assert parse_trigger(text, tz=tz or "UTC") == rule
    assert_reads_back(rule)


def test_the_stored_text_of_a_plain_event_is_that_of_the_last_release():
    event = (
        'RRULE:wkst=SU;FREQ=MONTHLY;BYDAY=+1MO;\nDTSTART;VALUE=DATE-TIME;TZID="Europe/Berlin";:'
        "2026-03-02T09:00:00\nEXDATE;VALUE=DATE:20260406, 20260504"
    )
    stored = json.loads(to_text(RRule(calendar(event, head=f"X-WR-TIMEZONE:Asia/Tokyo\n{ZONE}"))))
    assert stored["tz"] == "Europe/Berlin"
    assert stored["rrule"] == (
        "RRULE:WKST=SU;FREQ=MONTHLY;BYDAY=+1MO\nDTSTART;TZID=Europe/Berlin:2026-03-02T09:00:00\n"
        "EXDATE:20260406,20260504"
    )


def test_without_icalendar_it_names_the_extra(monkeypatch):
    for module in "icalendar", "icalendar.parser":
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"icalendar.*aiodefer\[rrule\]"):
        parse_trigger(LINES)

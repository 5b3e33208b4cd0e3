"""Triggers to and from text: settings, reprs, the store, pydantic and the command."""

import dataclasses
import datetime
import pickle
import subprocess
import sys
import zoneinfo

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_settings import BaseSettings

import aiodefer
from aiodefer import Calendar, Cron, Debounce, Every, Limit, Retry, RRule, parse_trigger
from aiodefer.__main__ import main
from aiodefer._policy.stored import from_text, to_text

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
START = datetime.datetime(2026, 3, 29, 2, 30, tzinfo=BERLIN)  # In a gap.
RULE = "DTSTART;TZID=Europe/Berlin:20260316T090000\nRRULE:FREQ=WEEKLY"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("5m", 300), ("1h30m", 5400), ("90 seconds", 90), ("PT30S", 30), ("every 5m", 300)],
        *[("@every 1.5h", 5400), ("rate(5 minutes)", 300), ("P1DT1M", 86_460), ("250ms", 0.25)],
        *[('\ufeff"Every Hour"\r\n', 3600), ("1 hour, 30 min", 5400), ("P2W", 14 * 86_400)],
    ],
)
def test_periods(text, seconds):
    assert parse_trigger(text, times=2) == Every(seconds, times=2)


def test_expressions_and_rules():
    assert parse_trigger("@daily", tz=BERLIN, jitter=1) == Cron("@daily", tz=BERLIN, jitter=1)
    assert parse_trigger("cron(0 8 * * ? *)") == Cron("0 8 * * ? *", dialect="aws")
    assert parse_trigger(RULE) == RRule(RULE)
    assert parse_trigger("freq=daily", start=START) == RRule("FREQ=DAILY", start=START)
    assert parse_trigger("DTSTART:20260101T090000 RRULE:FREQ=DAILY").tz is datetime.UTC


@pytest.mark.parametrize(
    "text", ["300", 300, "", "P1M", "1 month", "5m5m", "-5m", "1,5h", "tomorrow", "61 * * * *"]
)
def test_anything_else_is_shown_the_forms(text):
    with pytest.raises(ValueError, match=r"'1h30m'.*'30 2 \* \* \*'.*'FREQ="):
        parse_trigger(text)


PIECES = """
    FREQ= DAILY YEARLY SECONDLY ; ; = , : DTSTART RRULE: RDATE: EXDATE: TZID= UTC UNTIL= COUNT=
    INTERVAL= BYDAY= BYSETPOS= BYWEEKNO= MO -1 0 5 53 2147483647 99991231 00020101 T235959 Z
    BEGIN:VEVENT END: cron( ) * ? L W # / m every P " TZ=
""".split()  # noqa: SIM905
junk = st.lists(st.sampled_from([*PIECES, " ", "\n"]), max_size=8).map("".join)
heads = st.sampled_from(["", "FREQ=YEARLY;", "FREQ=HOURLY\nDTSTART:", "FREQ=DAILY\nEXDATE:"])


@settings(max_examples=500, deadline=None)
@given(st.text() | st.builds(str.__add__, heads, junk))
def test_any_text_gives_a_trigger_or_a_value_error(text):
    try:
        trigger = parse_trigger(text, start=START)
    except ValueError:
        return
    assert from_text(to_text(trigger))._to_stored() == trigger._to_stored()


def is_weekend(slot):
    return slot.weekday() > 4


TEXT = [
    Every(5),
    Every(5, first=1, times=2),
    Every(5, start=START.replace(day=1)),
    Cron("@daily", tz=BERLIN),
    Cron("0 0 9 ? * 2-6", dialect="quartz", start=START.replace(day=1)),
    RRule(RULE),
    RRule(RULE, tz="UTC"),
    RRule("FREQ=DAILY", start=START, missed="all"),
]
CODE = [Calendar(is_weekend), Cron("@daily", skip=is_weekend), Every(1, skip=is_weekend)]
OTHERS = [Retry(on=(OSError,)), Retry(on=is_weekend), Debounce(1), Limit("a", rate=1, by=len)]


@pytest.mark.parametrize("value", [*TEXT, *CODE, *OTHERS], ids=repr)
def test_a_repr_reads_back(value):
    assert eval(repr(value), vars(aiodefer) | globals()) == value
    assert pickle.loads(pickle.dumps(value)) == value


@pytest.mark.parametrize("trigger", TEXT, ids=repr)
def test_text_comes_back_from_a_store_and_from_json(trigger):
    adapter = TypeAdapter(type(trigger))
    assert from_text(to_text(trigger)) == dataclasses.replace(trigger) == trigger
    assert adapter.validate_json(adapter.dump_json(trigger)) == trigger


@pytest.mark.parametrize("trigger", CODE, ids=repr)
def test_code_is_never_read_back_without_it(trigger):
    with pytest.raises(ValueError, match="depends on the code 'is_weekend'"):
        from_text(to_text(trigger))


def test_fields_of_settings(monkeypatch):
    class Settings(BaseSettings):
        nightly: Cron
        poll: Every = Every(1)
        meeting: RRule
        other: Cron | Every | None = None

    values = {"NIGHTLY": "30 2 * * *", "POLL": "5m", "MEETING": RULE, "OTHER": "1h"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    expected = [Cron("30 2 * * *"), Every(300), RRule(RULE), Every(3600)]
    assert [value for _, value in Settings()] == expected
    assert Settings.model_json_schema()["properties"]["nightly"]["type"] == "string"
    monkeypatch.setenv("POLL", "300")
    with pytest.raises(ValidationError, match="'300' is not a period"):
        Settings()


def test_collections_in_settings_are_json(monkeypatch):
    class Settings(BaseSettings):
        several: list[Cron]
        named: dict[str, Cron]
        optional: tuple[Every, ...] | None = None

    values = {"SEVERAL": '["@daily"]', "NAMED": '{"a": "@hourly"}', "OPTIONAL": '["5m"]'}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    expected = [[Cron("@daily")], {"a": Cron("@hourly")}, (Every(300),)]
    assert [value for _, value in Settings()] == expected


@pytest.mark.parametrize("trigger", [Cron("@daily"), Every(5), RRule(RULE)], ids=repr)
def test_a_field_of_a_response_model(trigger):
    class Plan(BaseModel):
        when: type(trigger)

    app = FastAPI()

    @app.post("/")
    def echo(plan: Plan) -> Plan:
        return plan

    client, sent = TestClient(app), Plan(when=trigger).model_dump(mode="json")
    assert client.post("/", json=sent).json() == sent
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    plans = [schema["properties"] for name, schema in schemas.items() if name.startswith("Plan")]
    assert {plan["when"]["type"] for plan in plans} == {"string"}


def test_the_core_imports_neither_dateutil_nor_pydantic():
    program = "import sys, aiodefer; aiodefer.parse_trigger('@daily'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"aiodefer", "dateutil", "icalendar", "pydantic"} & set(loaded) == {"aiodefer"}


@pytest.mark.parametrize(
    ("arguments", "days", "note"),
    [
        (["0 0 9 ? * 2", "--dialect", "quartz"], ["Mon", "Mon"], ""),
        (["FREQ=WEEKLY;BYDAY=FR"], ["Fri", "Fri"], "no DTSTART"),
        (["DTSTART:20990105T090000Z RRULE:FREQ=DAILY;COUNT=1"], ["Mon"], "no later time"),
    ],
)
def test_the_command(arguments, days, note, capsys):
    assert main(["cron", *arguments, "--count", "2"]) == 0
    out, err = capsys.readouterr()
    assert (out.split()[1::2], note in err) == (days, True)


def test_the_command_shows_the_warning():
    command = [sys.executable, "-m", "aiodefer", "cron", "*/90 * * * *"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (len(done.stdout.splitlines()), done.stderr.count("use Every")) == (5, 1)

"""Cron as other systems write it, and the warning for an expression that may be theirs."""

from calendar import monthrange
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiodefer import Cron, CronError
from aiodefer._policy.stored import from_text, to_text

FRIDAY = datetime(2026, 7, 31, 23, tzinfo=UTC)
NAMES = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]


def shown(cron, count):
    moment = FRIDAY
    return " ".join(f"{(moment := cron.next_after(moment)):%a%d}" for _ in range(count))


@pytest.mark.parametrize(
    ("expression", "dialect", "days"),
    [
        ("0 0 9 ? * 2-6", "quartz", "Mon03 Tue04 Wed05 Thu06 Fri07 Mon10"),
        ("0 0 9 ? * 2-6", None, "Sat01 Tue04 Wed05 Thu06 Fri07 Sat08"),
        ("0 0 9 ? * 2-6 *", None, "Mon03 Tue04"),
        ("0 0 12 1-7 * MON", "spring", "Mon03 Mon07 Mon05"),
        ("0 0 0 * * */2", "spring", "Sun02 Mon03 Wed05 Fri07 Sun09"),
        ("0 0 0 * * SUN-TUE", "spring", "Sun02 Mon03 Tue04 Sun09"),
        ("@weekly", "spring", "Sun02 Sun09"),
        ("cron(0 8 ? * MON-FRI *)", None, "Mon03 Tue04"),
        ("0 8 ? * 6L 2027", "aws", "Fri29 Fri26"),
        ("0 0 0 1W * ?", "quartz", "Mon03 Tue01 Thu01 Mon02"),
        ("0 0 0 L-2 * ?", "quartz", "Sat29 Mon28"),
        ("0 0 0 ? * L", "quartz", "Sat01 Sat08"),
        ("0 0 0 /10 * ?", "quartz", "Sat01 Tue11 Fri21 Mon31"),
        ("'0 0 * * 1'", None, "Mon03"),
    ],
)
def test_days(expression, dialect, days):
    assert shown(Cron(expression, dialect=dialect), len(days.split())) == days


def test_years_run_out():
    with pytest.raises(ValueError, match="its years are over"):
        Cron("0 0 0 1 1 ? 2020-2026/2").next_after(FRIDAY)


def test_a_prefix_names_the_zone():
    tokyo = Cron("0 6 * * *", tz="Asia/Tokyo")
    assert Cron("CRON_TZ=Asia/Tokyo 0 6 * * *") == tokyo
    assert Cron('"TZ=Asia/Tokyo 0 6 * * *"', tz="Asia/Tokyo") == tokyo
    with pytest.raises(CronError, match="'Asia/Tokyo', but tz is 'Europe/Berlin'"):
        Cron("TZ=Asia/Tokyo 0 6 * * *", tz="Europe/Berlin")


def test_a_dialect_that_is_unknown_or_contradicted():
    with pytest.raises(ValueError, match="dialect cannot be 'jenkins'"):
        Cron("@daily", dialect="jenkins")
    with pytest.raises(CronError, match="how AWS writes one, but dialect is 'quartz'"):
        Cron("cron(0 8 * * ? *)", dialect="quartz")


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("0 0 9 ? * 2-6", ["Tuesday to Saturday here", "Monday to Friday in Quartz", '"quartz"']),
        ("0 0 9 ? * 6#3", ["the 3rd Saturday here", "the 3rd Friday in Quartz"]),
        ("0 0 12 1-7 * MON", ["only one of", 'dialect="spring"']),
        ("0 0 0 * * */2", ["Sunday, Monday, Wednesday, Friday in Spring"]),
        ("*/90 * * * *", ["just minute 0", "Every"]),
        ("0 */90 9 ? * 2", ["just minute 0", "Quartz"]),
    ],
)
def test_one_warning_as_it_is_built_and_none_as_it_is_read(expression, words, caplog):
    cron = Cron(expression)
    assert from_text.__wrapped__(to_text(cron)) == cron == Cron(expression, dialect="unix")
    assert to_text(cron) == to_text(Cron(expression, dialect="unix"))
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert [word for word in words if word not in record.getMessage()] == []


@pytest.mark.parametrize(
    "expression",
    ["0 9 * * 1-5", "0 0 13 * FRI", "0 0 9 ? * MON-FRI", "0 0 9 * * 1-5", "*/60 * * * *", "@daily"],
)
def test_no_warning_where_all_agree(expression, caplog):
    Cron(expression)
    assert caplog.records == []


def length_of(day):
    return monthrange(day.year, day.month)[1]


def is_nearest_weekday(day, number):
    weekdays = [n for n in range(1, length_of(day) + 1) if day.replace(day=n).weekday() < 5]
    return number <= length_of(day) and day.day == min(weekdays, key=lambda n: abs(n - number))


@st.composite
def month_days(draw):
    n = draw(st.integers(1, 31))
    kinds = {
        f"{n}": lambda day: day.day == n,
        f"{n}/7": lambda day: day.day in range(n, 32, 7),
        f"1-{n}": lambda day: day.day <= n,
        f"L-{n - 1}": lambda day: day.day == length_of(day) - n + 1,
        f"{n}W": lambda day: is_nearest_weekday(day, n),
        "LW": lambda day: is_nearest_weekday(day, length_of(day)),
    }
    return draw(st.sampled_from(list(kinds.items())))


@st.composite
def week_days(draw, sunday):
    a, b, nth = draw(st.integers(0, 6)), draw(st.integers(0, 6)), draw(st.integers(1, 5))
    first = draw(st.sampled_from([a + sunday, NAMES[a]]))
    kinds = {
        f"{first}": lambda day: day.isoweekday() % 7 == a,
        f"{first}-{b + sunday}": lambda day: (day.isoweekday() - a) % 7 <= (b - a) % 7,
        f"{first}#{nth}": lambda day: day.isoweekday() % 7 == a and (day.day - 1) // 7 == nth - 1,
        f"{first}L": lambda day: day.isoweekday() % 7 == a and day.day > length_of(day) - 7,
    }
    return draw(st.sampled_from(list(kinds.items())))


@pytest.mark.parametrize("dialect", ["quartz", "spring", "aws"])
@settings(max_examples=60, deadline=None)
@given(data=st.data())
def test_each_agrees_with_a_day_by_day_model(dialect, data):
    fields = [data.draw(month_days()), data.draw(week_days(sunday=int(dialect != "spring")))]
    if (ignored := data.draw(st.integers(0, 1 + (dialect == "spring")))) < 2:
        fields[ignored] = "?", lambda day: True
    (day_text, is_day), (weekday_text, is_weekday) = fields
    middle = f"30 4 {day_text} * {weekday_text}"
    expression = f"{middle} 2026-2030" if dialect == "aws" else f"0 {middle}"
    days = (date(2027, 1, 1) + timedelta(n) for n in range(500))
    expected = [day for day in days if is_weekday(day) and is_day(day)]
    try:
        cron = Cron(expression, dialect=dialect)
    except CronError:
        assert (dialect, expected) == ("spring", [])
        return
    moment = datetime(2027, 1, 1, tzinfo=UTC)
    for day in expected:
        moment = cron.next_after(moment)
        assert moment == datetime(day.year, day.month, day.day, 4, 30, tzinfo=UTC)
    assert cron.next_after(moment).date() >= date(2027, 1, 1) + timedelta(500)

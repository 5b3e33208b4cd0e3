"""Every refusal names the field, the value and the fix."""

from datetime import UTC, datetime, timedelta, timezone, tzinfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiodefer import Cron, CronError


@pytest.mark.parametrize(
    ("expression", "what", "fix"),
    [
        ("60 * * * * *", "second field cannot hold '60'", "0-59"),
        ("5,61 * * * *", "minute field cannot hold '61'", "0-59"),
        ("? * * * *", "minute field cannot hold '?'", "use *"),
        ("\xb2 * * * *", "minute field cannot hold '\xb2'", "0-59"),
        ("*/0 * * * *", "minute field cannot hold '*/0'", "at least 1"),
        ("0, 30 * * * *", "field cannot hold '0,'", "remove the comma or space"),
        ("0 9-24 * * *", "hour field cannot hold '9-24'", "0-23"),
        ("0 0 0 * *", "day-of-month field cannot hold '0'", "1-31"),
        ("0 0 15W * *", "day-of-month field cannot hold '15W'", "LW"),
        ("0 0 1 Okt *", "month field cannot hold 'Okt'", "JAN-DEC"),
        ("0 0 * * 8", "day-of-week field cannot hold '8'", "0-7 or SUN-SAT"),
        ("0 0 * * L", "day-of-week field cannot hold 'L'", "FRIL"),
        ("0 0 * * MON#6", "day-of-week field cannot hold 'MON#6'", "1-5"),
        ("0 0 12 * * MOM", "'MOM' is no day-of-week", "SUN-SAT"),
        ("", "needs 5 fields, but has 0", "'30 2 * * *'"),
        ("* * * *", "needs 5 fields, but has 4", "'30 2 * * *'"),
        ("* * * * * * * *", "needs 5 fields, but has 8", "'30 2 * * *'"),
        ("0 12 * * ? *", "year field '*'", 'dialect="aws"'),
        ("0 8 ? * MON-FRI *", "year field '*'", 'dialect="aws"'),
        ("0 0 0 1W * ?", "cannot hold '1W'", 'dialect="quartz"'),
        ("0 0 0 L-2 * *", "cannot hold 'L-2'", 'dialect="spring"'),
        ("H/15 * * * *", "Jenkins", "jitter="),
        ("0 H(0-7) * * *", "Jenkins", "jitter="),
        ("0 12 * * * 30", "seconds come last", "'30 0 12 * * *'"),
        ("0 0 12 1 * MON 2030", "Quartz needs ? in exactly one", "the one to ignore"),
        ("0 0 12 29 2 ? 2027", "in year '2027'", "a date that exists"),
        ("0 0 12 * * ? 2031-2030", "year field cannot hold", "earlier to the later"),
        ("cron(0 8 ? * 0 *)", "day-of-week field cannot hold '0'", "1-7"),
        ("cron(0 8 * * *)", "needs 6 fields, but has 5", "and then the year"),
        ("0 12 * * * 2030-2035", "year field '2030-2035'", "until="),
        ("30 2 * * * /usr/bin/backup", "'/usr/bin/backup'", "keep only '30 2 * * *'"),
        ("30 2 * * * monitor", "looks like a crontab command", "keep only '30 2 * * *'"),
        ("30 2 * * * root backup -v", "'root backup -v' looks like", "keep only '30 2 * * *'"),
        ("30 2 * * * ls *", "'ls *' looks like", "keep only '30 2 * * *'"),
        ("0 5 2 * * MON backup", "'backup' looks like", "keep only '0 5 2 * * MON'"),
        ("@daily backup", "'backup' looks like", "keep only '@daily'"),
        ("CRON_TZ=Asia/Tokio 0 6 * * *", "'Asia/Tokio' is not a known", "IANA name"),
        ("@reboot", "@reboot names no time", "schedule(0, ...)"),
        ("@every 5m", "@every names a period", "Every("),
        ("@dayly", "'@dayly' is not a macro", "@daily"),
        ("0 0 30 2 *", "day-of-month '30' never comes in month '2'", "L is the last day"),
        ("0 0 31 APR,JUN ?", "'31' never comes in month 'APR,JUN'", "a date that exists"),
        ("0 0 */20 * 1L", "on day-of-week '1L'", "a date that exists"),
        ("0," * 500 + "0 * * * *", "may have 1,000 characters", "ranges and steps"),
        (None, "must be a str, not None", "'30 2 * * *'"),
        (b"@daily", "must be a str, not b'@daily'", "'30 2 * * *'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_expression(expression, what, fix):
    with pytest.raises(CronError) as caught:
        Cron(expression)
    assert what in str(caught.value)
    assert fix in str(caught.value)


def test_the_longest_expression():
    assert len(Cron("0," * 495 + "00 * * * *").expression) == 1000


def test_a_time_that_is_always_skipped():
    with pytest.raises(CronError, match=r"hour '2' never comes .* Europe/Berlin skip it"):
        Cron("*/5 2 * MAR SUNL", tz="Europe/Berlin")


@pytest.mark.parametrize(
    ("tz", "fix"),
    [
        ("Europe/Berln", "did you mean 'Europe/Berlin'?"),
        ("berlin", "did you mean 'Europe/Berlin'?"),
        ("America/New York", "did you mean 'America/New_York'?"),
        ("Eurpoe/Berlin", "did you mean 'Europe/Berlin'?"),
        ("Asia/Kolkatta", "did you mean 'Asia/Kolkata'?"),
        ("PST", "'America/Los_Angeles'"),
        ("IST", "'Asia/Kolkata' or 'Asia/Jerusalem'"),
        ("GMT+2", "timezone(timedelta("),
        ("+02:00", "timezone(timedelta("),
        ("CEST", "IANA name"),
        ("", "IANA name"),
        ("Europe", "IANA name"),
        ("/nowhere", "IANA name"),
        ("../nowhere", "IANA name"),
        ("zone.tab", "IANA name"),
        ("a\0b", "IANA name"),
        (None, "IANA name"),
        (2, "IANA name"),
        (timedelta(hours=2), "IANA name"),
        (tzinfo(), "IANA name"),
        (timezone(timedelta(microseconds=1)), "whole number of seconds"),
    ],
)
def test_bad_zone(tz, fix):
    with pytest.raises(CronError) as caught:
        Cron("@daily", tz=tz)
    assert str(caught.value).startswith("tz ")
    assert repr(tz) in str(caught.value)
    assert fix in str(caught.value)


@pytest.mark.parametrize(
    "tz", ["Asia/Mumbai", "Asia/China", "Europe/Bern", "America/San_Jose", "Etc/GMT+15", "Eastern"]
)
def test_a_zone_that_only_looks_alike_is_not_suggested(tz):
    with pytest.raises(CronError, match="not a known time zone; pass an IANA name"):
        Cron("@daily", tz=tz)


def test_a_long_zone_name_gets_a_short_message():
    with pytest.raises(CronError) as caught:
        Cron("@daily", tz="x" * 100_000)
    assert len(str(caught.value)) < 300


PIECES = [*"*?/-,#LW@0127", "29", "31", "60", "2030", "feb", "MON", "\u0663"]
junk = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
plausible = st.sampled_from(["*", "*", "*", "*/7", "2", "7-2", "2/3", "1,5"])
near_misses = st.lists(st.one_of(plausible, plausible, junk), min_size=5, max_size=7).map(" ".join)


@settings(max_examples=500)
@given(st.text() | near_misses)
def test_any_text_gives_a_cron_or_a_cron_error(text):
    try:
        cron = Cron(text, tz="Europe/Berlin")
    except CronError:
        return
    after = datetime(2026, 1, 1, tzinfo=UTC)
    assert cron.next_after(after) > after

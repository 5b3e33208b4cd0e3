"""The business calendar, run the way its docstring says."""

from ..test_examples import EXAMPLES, run


def test_the_business_calendar(tmp_path):
    assert run(EXAMPLES / "business_calendar.py", cwd=tmp_path).splitlines() == [
        "Wed 23 Dec 08:00  send the digest",
        "Mon 28 Dec 08:00  send the digest",
        "Mon 28 Dec 10:00  review",
        "Tue 29 Dec 08:00  send the digest",
        "Wed 30 Dec 08:00  send the digest",
        "Wed 30 Dec 17:00  close the books",
        "Mon 04 Jan 08:00  send the digest",
    ]

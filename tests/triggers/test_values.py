"""Triggers and Retry as values: checked when built, frozen, comparable and readable."""

import copy
import dataclasses
import math
import pickle
from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from zoneinfo import ZoneInfo

import pytest

from aiodefer import Cron, Debounce, DelayTooLongError, Every, Retry

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)

VALUES = [
    Every(5),
    Every(6),
    Every(5, first=0, mode="delay"),
    Every(5, times=3),
    Cron("30 2 * * *"),
    Cron("30 3 * * *"),
    Cron("30 2 * * *", tz="Europe/Berlin"),
    Cron("30 2 * * *", jitter=1, until=NOON, overlap="queue", missed="all"),
    Debounce(5),
    Debounce(5, max_wait=30),
    Retry(),
    Retry(backoff=3600),
    Retry(backoff=[5, 300]),
    Retry(on=(OSError, TimeoutError)),
]


@pytest.mark.parametrize("value", VALUES, ids=repr)
class TestEachValue:
    def test_is_frozen(self, value):
        for field in dataclasses.fields(value):
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(value, field.name, None)

    def test_differs_from_the_others(self, value):
        assert VALUES.count(value) == 1

    def test_equals_its_copies(self, value):
        pickled = pickle.loads(pickle.dumps(value))
        copies = {copy.copy(value), copy.deepcopy(value), dataclasses.replace(value), pickled}
        assert copies == {value}


def test_an_unpickled_cron_keeps_its_times():
    cron = pickle.loads(pickle.dumps(Cron("30 2 * * *", tz="Europe/Berlin")))
    assert cron.next_after(NOON).isoformat() == "2030-01-02T02:30:00+01:00"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Every(60), Every(timedelta(minutes=1))),
        (Every(1, until=NOON), Every(1, until=NOON.astimezone(timezone(timedelta(hours=2))))),
        (Cron("@daily", tz="Asia/Tokyo"), Cron(" @daily\n", tz=ZoneInfo("Asia/Tokyo"))),
        (Debounce(2), Debounce(timedelta(seconds=2))),
        (Retry(on=[OSError]), Retry(on=(OSError,))),
        (Retry(), Retry(factor=2, max_backoff=60, randomize=True)),
        (Retry(backoff=[5, 60]), Retry(backoff=(5.0, timedelta(minutes=1)))),
    ],
)
def test_spelling_does_not_affect_equality(one, other):
    assert one == other
    assert hash(one) == hash(other)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Every(5), "Every(5.0)"),
        (Every(5, first=0, mode="delay", times=3), "Every(5.0, first=0.0, mode='delay', times=3)"),
        (Cron("@daily"), "Cron('@daily')"),
        (Cron("@daily", tz="Asia/Tokyo", jitter=2), "Cron('@daily', tz='Asia/Tokyo', jitter=2.0)"),
        (Debounce(2, max_wait=30), "Debounce(wait=2.0, max_wait=30.0)"),
        (
            Retry(5),
            "Retry(attempts=5, backoff=1.0, factor=2.0, max_backoff=60.0, randomize=True, "
            "on=Exception)",
        ),
        (
            Retry(backoff=[5, 300]),
            "Retry(attempts=3, backoff=(5.0, 300.0), factor=1.0, randomize=False, on=Exception)",
        ),
    ],
)
def test_repr(value, text):
    assert repr(value) == text


async def async_predicate(error):
    return True


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (partial(Every, 0), ValueError, "period must be more than zero, not 0"),
        (partial(Every, math.nan), ValueError, "period must be finite, not nan"),
        (partial(Every, 1.7e9), DelayTooLongError, "period must be at most 10 years"),
        (partial(Every, "5"), TypeError, "period must be a number of seconds .* not '5'"),
        (partial(Every, True), TypeError, "period must be a number of seconds .* not True"),
        (partial(Every, 1, first=-1), ValueError, "first cannot be negative"),
        (partial(Every, 1, first=datetime(2030, 1, 1)), ValueError, "first must be an aware"),
        (partial(Every, 1, mode="fixed"), ValueError, "mode cannot be 'fixed'; choose one of"),
        (partial(Debounce, -1), ValueError, "wait cannot be negative"),
        (partial(Debounce, 1, max_wait=math.inf), ValueError, "max_wait must be finite"),
        (partial(Retry, 0), ValueError, "attempts must be at least 1, not 0"),
        (partial(Retry, 2.5), TypeError, "attempts must be a whole number"),
        (partial(Retry, backoff=-1), ValueError, "backoff cannot be negative"),
        (partial(Retry, backoff=[]), ValueError, "backoff must hold at least one wait"),
        (partial(Retry, backoff=[1, -1]), ValueError, r"backoff\[1\] cannot be negative"),
        (partial(Retry, backoff="5"), TypeError, "backoff must be a number .* not '5'"),
        (partial(Retry, backoff={1, 2}), TypeError, "backoff must be a number"),
        (partial(Retry, max_backoff=None), TypeError, "max_backoff must be a number"),
        (partial(Retry, factor=0.5), ValueError, "factor must be finite and at least 1"),
        (partial(Retry, factor=math.nan), ValueError, "factor must be finite and at least 1"),
        (partial(Retry, factor="2"), TypeError, "factor must be a number"),
        (partial(Retry, randomize=0.5), TypeError, "randomize is a flag"),
        (partial(Retry, on=int), TypeError, "on must be an exception type"),
        (partial(Retry, on=OSError()), TypeError, "on must be an exception type"),
        (partial(Retry, on=async_predicate), TypeError, "a sync predicate"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("series", [partial(Every, 1), partial(Cron, "@daily")])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"jitter": -1}, ValueError, "jitter cannot be negative"),
        ({"times": 0}, ValueError, "times must be at least 1"),
        ({"until": datetime(2030, 1, 1)}, ValueError, "until must be an aware datetime"),
        ({"until": 60}, TypeError, "until must be an aware datetime"),
        ({"overlap": "wait"}, ValueError, "overlap cannot be 'wait'"),
        ({"missed": "skip"}, ValueError, "missed cannot be 'skip'"),
        ({"key": "k"}, TypeError, "has no option 'key'"),
    ],
)
def test_series_refusals(series, options, error, message):
    with pytest.raises(error, match=message):
        series(**options)


def test_max_wait_bounds_a_debounce():
    assert Debounce(2)._deadline(first_call=100, last_call=109) == 111
    assert Debounce(2, max_wait=10)._deadline(first_call=100, last_call=105) == 107
    assert Debounce(2, max_wait=10)._deadline(first_call=100, last_call=109) == 110


def test_backoff_grows_to_its_cap_and_cannot_overflow():
    retry = Retry(factor=3, max_backoff=20, randomize=False)
    assert [retry._wait_after(attempt) for attempt in (1, 2, 3, 4, 10**6)] == [1, 3, 9, 20, 20]
    assert Retry(backoff=0)._wait_after(10**6) == 0


@pytest.mark.parametrize(
    ("retry", "waits"),
    [
        (Retry(backoff=60, randomize=False), [60, 60, 60, 60, 60]),
        (Retry(backoff=3600, randomize=False), [3600, 7200, 14_400, 28_800, 216_000]),
        (Retry(backoff=3600, max_backoff=60, randomize=False), [60, 60, 60, 60, 60]),
        (Retry(backoff=[5, 1800, 300]), [5, 1800, 300, 300, 300]),
        (Retry(backoff=[5, 1800], max_backoff=600), [5, 600, 600, 600, 600]),
        (Retry(backoff=[0, 10], factor=3), [0, 10, 30, 90, 3653 * 86_400]),
    ],
)
def test_long_and_listed_waits(retry, waits):
    assert [retry._wait_after(attempt) for attempt in (1, 2, 3, 4, 10**6)] == waits


def test_the_default_cap_of_a_very_long_backoff_is_a_valid_delay():
    assert Retry(backoff=timedelta(days=365)).max_backoff == 3653 * 86_400


def group(*errors):
    return ExceptionGroup("in a task group", errors)


@pytest.mark.parametrize(
    ("on", "error", "is_retried"),
    [
        (OSError, group(ConnectionError(), group(OSError())), True),
        (OSError, group(ConnectionError(), group(KeyError())), False),
        ((KeyError, OSError), group(ConnectionError(), group(KeyError())), True),
        (ExceptionGroup, group(KeyError()), True),
        (lambda error: error.errno == 5, group(OSError(5, "down")), True),
        (lambda error: error.errno == 5, group(OSError(5, "down"), OSError(2, "gone")), False),
        (lambda error: len(error.exceptions) == 1, group(KeyError()), True),
    ],
)
def test_a_group_is_retried_for_itself_or_for_all_of_its_leaves(on, error, is_retried):
    assert Retry(2, on=on)._allows(1, error) is is_retried


def test_a_predicate_that_raises_on_a_leaf_is_not_hushed():
    with pytest.raises(AttributeError, match="KeyError"):
        Retry(on=lambda error: error.errno == 5)._allows(1, group(KeyError()))


def test_a_randomized_wait_lies_in_the_upper_half():
    waits = {Retry(backoff=8)._wait_after(1) for _ in range(100)}
    assert 4 <= min(waits) < max(waits) <= 8


@pytest.mark.parametrize("on", [OSError, (EOFError, OSError), lambda error: "down" in str(error)])
def test_a_retry_needs_an_attempt_left_and_a_matching_error(on):
    retry = Retry(2, on=on)
    assert retry._allows(1, ConnectionError("down"))
    assert not retry._allows(2, ConnectionError("down"))
    assert not retry._allows(1, KeyError("absent"))

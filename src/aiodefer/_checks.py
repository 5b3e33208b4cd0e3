"""Checks on what users pass in. Each refusal gives the value, the rule and the remedy."""

import math
import reprlib
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from numbers import Real
from typing import TypeAlias

from ._errors import DelayTooLongError

Duration: TypeAlias = float | timedelta

# Ten years, with as many leap days as ten years can hold.
MAX_SECONDS = 3653 * 86_400.0

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120


def show(value: object) -> str:
    """A repr that is short enough for a message, and that cannot raise."""
    try:
        return _brief.repr(value)
    except BaseException:  # The user's `__repr__` can raise anything.
        return f"<{type(value).__name__}>"


def printable(text: str) -> str:
    """`text` on one line, with whatever could command a terminal or break an encoder escaped."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def to_seconds(value: object, name: str, *, positive: bool = False) -> float:
    """The duration `value` in seconds. `name` is what the user calls it."""
    if (type(value) is float or type(value) is int) and 0 < value <= MAX_SECONDS:
        return float(value)
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, float | int | Real) and not isinstance(value, bool):
        try:
            seconds = float(value)
        except OverflowError:
            seconds = -1.0 if value < 0 else 2 * MAX_SECONDS
    else:
        raise TypeError(
            f"{name} must be a number of seconds or a timedelta, not {show(value)}; "
            "write, for example, 90 or timedelta(minutes=1.5)"
        )
    if not math.isfinite(seconds):
        raise ValueError(f"{name} must be finite, not {show(value)}; pass a number of seconds")
    if positive and seconds <= 0:
        raise ValueError(f"{name} must be more than zero, not {show(value)}; pass a longer time")
    if seconds < 0:
        raise ValueError(
            f"{name} cannot be negative, but is {show(value)}; "
            "if it is computed, clamp it with max(0, seconds)"
        )
    if seconds > MAX_SECONDS:
        raise DelayTooLongError(
            f"{name} must be at most 10 years, but is {show(value)}; if that is a timestamp, "
            "subtract the time now, or pass datetime.fromtimestamp(value, UTC) as the time to run"
        )
    return seconds


def to_timeout(value: object, name: str) -> float:
    """As `to_seconds`, with None for no limit."""
    return math.inf if value is None else to_seconds(value, name)


def to_utc(value: object, name: str) -> datetime:
    """The aware datetime `value` in UTC, where subtraction and comparison mean real time."""
    if not isinstance(value, datetime):
        raise TypeError(
            f"{name} must be an aware datetime, not {show(value)}; "
            "write, for example, datetime(2030, 1, 1, tzinfo=UTC)"
        )
    if value.utcoffset() is None:
        raise ValueError(
            f"{name} must be an aware datetime, but {value.isoformat()} is naive: it has no "
            "time zone; use datetime.now(UTC), or add one with .replace(tzinfo=...)"
        )
    try:
        return value.astimezone(UTC)
    except OverflowError:
        raise ValueError(
            f"{name} must fall in the years 1 to 9999 in UTC, but is {value.isoformat()}; "
            "pass a nearer time"
        ) from None


def to_moment(value: object, name: str) -> float | datetime:
    """A delay in seconds or an instant in UTC, whichever `value` is."""
    if isinstance(value, datetime):
        return to_utc(value, name)
    if isinstance(value, bool) or not isinstance(value, float | int | timedelta | Real):
        raise TypeError(
            f"{name} must be a number of seconds, a timedelta or an aware datetime, "
            f"not {show(value)}; write, for example, 90 or timedelta(minutes=1.5)"
        )
    return to_seconds(value, name)


def check_count(value: object, name: str) -> int:
    """`value`, if it is a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {show(value)}; pass an int")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {show(value)}; pass a larger number")
    return value


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is a flag, not {show(value)}; pass True or False")
    return value


def check_choice(value: object, name: str, choices: Collection[str]) -> None:
    """Refuse a `value` that is none of `choices`."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} cannot be {show(value)}; choose one of {listed}")

"""A deadline is a monotonic time. One that was given as a datetime remembers that as well."""

from datetime import datetime
from math import inf
from typing import Self

from aiodefer._clock import WallAnchor


class WallDeadline(float):
    """Infinity until the wall clock has reached `instant`, so that no step makes it early.

    It is one value, so that another thread never sees half of it.
    """

    __slots__ = ("instant",)

    instant: datetime

    def __new__(cls, instant: datetime, monotonic: float = inf) -> Self:
        deadline = super().__new__(cls, monotonic)
        deadline.instant = instant
        return deadline


def to_deadline(due: float | datetime) -> float:
    return WallDeadline(due) if isinstance(due, datetime) else due


def awaited_instant(deadline: float) -> datetime | None:
    """The instant that the wall clock has yet to reach, if `deadline` waits for one."""
    return deadline.instant if type(deadline) is WallDeadline and deadline == inf else None


def to_wall(deadline: float, anchor: WallAnchor) -> datetime:
    return deadline.instant if type(deadline) is WallDeadline else anchor.to_wall(deadline)


def to_monotonic(deadline: float, anchor: WallAnchor) -> float:
    """When `deadline` will come, if the wall clock does not step."""
    instant = awaited_instant(deadline)
    return deadline if instant is None else anchor.to_monotonic(instant)

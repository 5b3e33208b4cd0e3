"""Limits on how many attempts go at once."""

from collections.abc import Awaitable, Sized
from typing import Any

from aiodefer._state.attempt import Attempt
from aiodefer._state.groups import Group
from aiodefer._state.job import Work
from aiodefer.timers._heap import HeapTimeline
from aiodefer.timers._timeline import TiedTimer


class Continuation(TiedTimer):
    """An attempt whose sync callback has returned an awaitable, which needs a task."""

    __slots__ = ("_serial", "attempt", "awaitable")

    def __init__(self, attempt: Attempt, awaitable: Awaitable[Any]) -> None:
        super().__init__()
        self.attempt = attempt
        self.awaitable = awaitable


class Pool:
    """One limit, and the due work that waits under it.

    The backlog is data in a heap, by `rank_of`. Tasks parked on a semaphore would cost more, lose
    that order, and take quadratic time to cancel.
    """

    __slots__ = ("backlog", "free", "limit", "lingering")

    def __init__(self, limit: float, lingering: Sized = ()) -> None:
        self.limit = self.free = limit
        self.lingering = lingering  # Threads that nobody awaits, which keep their places.
        self.backlog: HeapTimeline[Work | Continuation | Group] = HeapTimeline()

    def has_room(self) -> bool:
        return self.free > len(self.lingering)

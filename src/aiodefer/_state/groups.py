"""Pools, and the groups of limits: what each has used, and the due work that waits for it."""

from collections.abc import Awaitable, Hashable, Sized
from math import inf
from typing import Any

from aiodefer._policy.limit import Budget, Limit
from aiodefer.timers._compaction import Compaction
from aiodefer.timers._heap import HeapTimeline
from aiodefer.timers._timeline import Entry, TiedTimer, disarm

from .attempt import Attempt
from .inbox import Inbox
from .job import OwnedOptions, Work


class Group(TiedTimer):
    """Its budget and `first_limit` need the lock. The rest is the loop's.

    As a timer it stands for all of its backlog: in a pool's backlog if it has room for its first
    job, and otherwise among `Groups.timers` until it will have. So waiting work is never moved
    about, and holds up nobody outside its group.
    """

    __slots__ = ("_serial", "backlog", "budget", "first_limit", "key")

    def __init__(self, key: Hashable, inbox: Inbox) -> None:
        super().__init__()
        self.key = key
        self.budget = Budget()
        self.first_limit: Limit | None = None  # Of the first in its backlog, when last reviewed.
        self.backlog = _GroupBacklog(key, inbox)


class _GroupBacklog(HeapTimeline[Work]):
    __slots__ = ("_inbox", "_key")

    def __init__(self, key: Hashable, inbox: Inbox) -> None:
        super().__init__()
        self._key = key
        self._inbox = inbox

    def forget(self, entry: Entry[Any]) -> None:
        super().forget(entry)
        self._inbox.post_group(self._key, is_urgent=True)  # Another job may be first now.


class Groups:
    """Needs the table's lock, except for `timers`, which are the loop's."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._compaction = Compaction()
        self.by_key: dict[Hashable, Group] = {}
        self.holders: dict[Attempt, Group] = {}
        self._unbegun: set[Attempt] = set()
        self.timers: HeapTimeline[Group] = HeapTimeline()

    def of(self, options: OwnedOptions) -> Group:
        """The group of work that has a limit."""
        assert options.limit is not None
        key = options.limit.name, options.group
        if (group := self.by_key.get(key)) is None:
            group = self.by_key[key] = Group(key, self._inbox)
        return group

    def admit(self, group: Group, attempt: Attempt) -> None:
        self.holders[attempt] = group
        self._unbegun.add(attempt)
        group.budget.running += 1
        group.budget.reserved += 1

    def begin(self, attempt: Attempt, now: float) -> None:
        if attempt in self._unbegun:
            self._unbegun.remove(attempt)
            group, limit = self.holders[attempt], attempt.options.limit
            assert limit is not None
            group.budget.reserved -= 1
            group.budget.count_start(limit, now)
            if group.backlog.size and limit.rate is not None:  # It may be waiting for just this.
                self._inbox.post_group(group.key, is_urgent=True)

    def release(self, attempt: Attempt) -> None:
        if (group := self.holders.pop(attempt, None)) is not None:
            if attempt in self._unbegun:
                self._unbegun.remove(attempt)
                group.budget.reserved -= 1
            group.budget.running -= 1
            self._inbox.post_group(group.key, is_urgent=group.backlog.size > 0)

    def _forget(self, group: Group) -> None:
        self.by_key = self._compaction.remove(self.by_key, group.key)

    def forget_idle(self, now: float) -> None:
        """For when nothing waits, and no dispatcher is left to do it."""
        for group in list(self.by_key.values()):
            if group.budget.idle_at() <= now:
                disarm(group)
                self._forget(group)
            elif group._entry is None or group._shelf is not self.timers:
                self._inbox.post_group(group.key, is_urgent=False)

    # For the loop's review of a group. These take the lock themselves.

    def find(self, key: Hashable) -> Group | None:
        with self._inbox.lock:
            return self.by_key.get(key)

    def opens_at(self, group: Group, limit: Limit | None) -> float:
        """From when the group's first job, which is under `limit`, may start."""
        with self._inbox.lock:
            group.first_limit = limit
            return -inf if limit is None else group.budget.opens_at(limit)

    def forget_if_idle(self, group: Group, now: float) -> float:
        """For a group in which nothing waits. Returns when to ask again, or infinity."""
        with self._inbox.lock:
            if (idle_at := group.budget.idle_at()) > now:
                return idle_at
            self._forget(group)
            return inf


class Continuation(TiedTimer):
    """An attempt whose sync callback has returned an awaitable, which needs a task."""

    __slots__ = ("_serial", "attempt", "awaitable")

    def __init__(self, attempt: Attempt, awaitable: Awaitable[Any]) -> None:
        super().__init__()
        self.attempt = attempt
        self.awaitable = awaitable


class Pool:
    """The places for tasks or for threads. It is the loop's, but any thread may ask `has_room`.

    Due work waits as data in a heap, by `rank_of`. Tasks parked on a semaphore would cost more,
    lose that order, and take quadratic time to cancel.
    """

    __slots__ = ("backlog", "free", "limit", "lingering")

    def __init__(self, limit: float, lingering: Sized = ()) -> None:
        self.limit = self.free = limit
        self.lingering = lingering  # Threads that nobody awaits, which keep their places.
        self.backlog: HeapTimeline[Work | Continuation | Group] = HeapTimeline()

    def has_room(self) -> bool:
        return self.free > len(self.lingering)


class GroupName:
    """A group's name that is the user's own object, whose hash may change while its jobs wait."""

    __slots__ = ("_hash", "_value")

    def __init__(self, value: Hashable) -> None:
        self._value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self._value == (other._value if type(other) is GroupName else other)

"""The groups of all limits: what each has used, and the due work that waits for it."""

from collections.abc import Hashable
from typing import Any

from aiodefer._policy.limit import Budget
from aiodefer.timers._heap import HeapTimeline
from aiodefer.timers._timeline import Entry, TiedTimer

from .compaction import Compaction
from .inbox import Inbox
from .job import OwnedOptions, Work


class Group(TiedTimer):
    """Its budget needs the lock. The rest is the loop's.

    As a timer it stands for all of its backlog: in a pool's backlog if it has room for its first
    job, and otherwise among `Groups.timers` until it will have. So waiting work is never moved
    about, and holds up nobody outside its group.
    """

    __slots__ = ("_serial", "backlog", "budget", "key")

    def __init__(self, key: Hashable, inbox: Inbox) -> None:
        super().__init__()
        self.key = key
        self.budget = Budget()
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
        self.timers: HeapTimeline[Group] = HeapTimeline()

    def of(self, options: OwnedOptions) -> Group:
        """The group of work that has a limit."""
        assert options.limit is not None
        key = options.limit.name, options.group
        if (group := self.by_key.get(key)) is None:
            group = self.by_key[key] = Group(key, self._inbox)
        return group

    def forget(self, group: Group) -> None:
        self.by_key = self._compaction.remove(self.by_key, group.key)

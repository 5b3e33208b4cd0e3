"""Limits across workers: which group a job is in, and when that group has room. Free of I/O.

A leased row that holds a place has its group's digest as `budget`. Places in use are counted from
those rows, so a dead worker's come back with no counter to mend.

A due row that finds its group full is parked: it loses its `visible_at`, so that no claim meets it
again, and its `budget` names a waitlist. There is one for each task in the group, since a worker
may serve only some of them. The waitlist says when its rows are worth another look. That is only a
hint, and may come too soon: so a parked row can be changed or deleted without a thought for it.
"""

import hashlib
import json
from collections.abc import Sequence
from copy import deepcopy
from datetime import datetime
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple, TypeAlias

from aiodefer._checks import MAX_SECONDS, show
from aiodefer._policy.limit import Budget, Limit
from aiodefer._policy.timescales import END_OF_TIME, SECOND, Micros, seconds_to_micros, to_datetime
from aiodefer._policy.wait import Wait, limit_waits

from .row import START_OF_TIME, to_storable

_MAX_GROUP_LENGTH = 1000
# A deploy may change a limit's numbers under the rows that wait for it.
_LONGEST_WAIT = seconds_to_micros(600)
# For how long a place is left to a job that goes first, but that only other workers can run.
_COURTESY = seconds_to_micros(2)

# What a budget's row can hold.
_TIMES = range(START_OF_TIME, END_OF_TIME + seconds_to_micros(MAX_SECONDS))
_WINDOWS = range(seconds_to_micros(MAX_SECONDS) + 1)
_COUNTS = range(1, 2**53)

# The lower goes first: the priority, negated, then a time and an id.
Rank: TypeAlias = tuple[int, Micros, int]


def dump_group(limit: Limit | None, args: tuple[Any, ...]) -> str | None:
    """The `limit_group` for a job with these arguments. An error in `by` refuses the job."""
    if limit is None or limit.by is None:
        return None
    group = limit._group_of(args)
    if not isinstance(group, str | int):
        raise TypeError(
            f"`by` of Limit({limit.name!r}) gave {show(group)}, which cannot name a stored job's "
            "group; return a str or an int"
        )
    if isinstance(group, str) and len(group) > _MAX_GROUP_LENGTH:
        raise ValueError(
            f"`by` of Limit({limit.name!r}) gave {show(group)}, but a stored job's group can have "
            f"at most {_MAX_GROUP_LENGTH:,} characters; shorten it, or use a hash of it"
        )
    return json.dumps(group if isinstance(group, str) else int(group))


def dump_limit(limit: Limit) -> str:
    """A task's limit as its workers announce it, for processes that do not know the task."""
    numbers = {"concurrency": limit.concurrency, "rate": limit.rate, "per": limit.per}
    return json.dumps({"name": limit.name, **numbers, "has_groups": limit.by is not None})


def load_limit(text: str) -> Limit | None:
    """The limit that `dump_limit` wrote, with a stand-in for `by`. None if it is damaged."""
    try:
        members = json.loads(text)
        numbers = {name: members[name] for name in ("concurrency", "rate", "per")}
        return Limit(members["name"], by=str if members["has_groups"] else None, **numbers)
    except (LookupError, TypeError, ValueError, RecursionError):
        return None


@lru_cache(maxsize=4096)
def task_digest(name: str) -> str:
    """A hash of a task's name, since some names are too long for an index entry."""
    return hashlib.sha256(name.encode()).hexdigest()


def budget_digest(limit: Limit, limit_group: str | None) -> str:
    return _digest(limit.name, None if limit.by is None else limit_group)


def waitlist_digest(budget: str, name: str) -> str:
    return _digest("waitlist", budget, name)


@lru_cache(maxsize=4096)
def _digest(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class BudgetRow(NamedTuple):
    """One row of `aiodefer_budgets`. docs/schema.md describes the columns."""

    digest: str
    starts: str = "[]"
    per: Micros = 0
    held_until: Micros | None = None
    idle_at: Micros = 0


class Waitlist(NamedTuple):
    """One row of `aiodefer_waitlists`. docs/schema.md describes the columns."""

    digest: str
    budget: str
    task: str
    limit_group: str | None
    visible_at: Micros
    priority: int = 0
    due_at: Micros = 0
    job_id: int = 0

    @property
    def rank(self) -> Rank:
        """The place in line of the waitlist's first job."""
        return -self.priority, self.due_at, self.job_id

    @classmethod
    def from_columns(cls, values: Sequence[Any]) -> "Waitlist":
        """Read a row whose digests are sound. Damaged hints get stand-ins until the next claim."""
        digest, budget, task, group, *numbers = values
        if any(type(each) is not int for each in numbers):
            numbers = [END_OF_TIME]
        return cls(digest, budget, task, group and to_storable(str(group)), *numbers)


class SharedBudget:
    """A group's `Budget`, as one transaction has locked it.

    Args:
        running: How many of its leases have not lapsed.
        first_lapse: When the first of those leases will lapse, unless it is renewed.

    Attributes:
        is_damaged: Whether the row was unreadable, so that its starts and hold are forgotten.
    """

    def __init__(
        self, row: BudgetRow, running: int, first_lapse: Micros | None, now: Micros
    ) -> None:
        # The waitlists of tasks that only other workers serve.
        self.rivals: list[Waitlist] = []
        self.has_started = False
        self.row = row  # As it was read.
        self._now = now
        self._first_lapse = now + _LONGEST_WAIT if first_lapse is None else first_lapse
        try:
            self._budget, self.is_damaged = _to_budget(row, running, now), False
        except (TypeError, ValueError, RecursionError):
            self._budget, self.is_damaged = Budget(running), True

    def opens_at(self, limit: Limit, rank: Rank) -> Micros:
        """When to judge a job of this rank again. If the answer is now, the job may start."""
        now = self._now
        if (time := self._room_at(self._budget, limit)) > now:
            return min(time, now + _LONGEST_WAIT)
        if not self.rivals:
            return now
        ahead = [
            each.visible_at + _COURTESY
            for each in self.rivals
            if each.rank < rank and each.visible_at <= now < each.visible_at + _COURTESY
        ]
        return now if self.room(limit, len(ahead) + 1) > len(ahead) else min(ahead)

    def waits(self, limit: Limit, *, is_due: bool) -> list[Wait]:
        """The reasons that this group gives one of its jobs to wait."""

        def to_wall(seconds: float) -> datetime:
            return to_datetime(seconds_to_micros(seconds))

        # Half a microsecond on, so that a time which rounds to now has passed.
        now = (self._now + 0.5) / SECOND
        return list(limit_waits(limit, self._budget, now, to_wall, is_due=is_due))

    def open_since(self, limit: Limit) -> Micros | None:
        """Since when the group has had room, as far as its row tells. None if it has no room."""
        if self._room_at(self._budget, limit) > self._now:
            return None
        return seconds_to_micros(max(self._budget.opens_at(limit), 0))

    def room(self, limit: Limit, at_most: int) -> int:
        """How many jobs could start now."""
        trial = deepcopy(self._budget)
        for count in range(at_most):
            if self._room_at(trial, limit) > self._now:
                return count
            trial.take(limit, self._now / SECOND)
        return at_most

    def take(self, limit: Limit, lease: Micros) -> None:
        self._budget.take(limit, self._now / SECOND)
        self._first_lapse = min(self._first_lapse, self._now + lease)
        self.has_started = True

    def hold(self, until: Micros) -> None:
        self._budget.hold(until / SECOND)

    def to_row(self) -> BudgetRow:
        budget = self._budget
        idle_at = Budget(0, budget.starts, budget.window, budget.held_until).idle_at()
        return BudgetRow(
            self.row.digest,
            json.dumps([[seconds_to_micros(time), count] for time, count in budget.starts]),
            seconds_to_micros(budget.window),
            None if budget.held_until == -inf else seconds_to_micros(budget.held_until),
            seconds_to_micros(max(idle_at, 0)),
        )

    def _room_at(self, budget: Budget, limit: Limit) -> Micros:
        time = budget.opens_at(limit)
        if time == inf:
            return self._first_lapse
        return self._now if time == -inf else seconds_to_micros(time)


def _to_budget(row: BudgetRow, running: int, now: Micros) -> Budget:
    # A start that seems to lie ahead was counted by a wrong clock, and must not close the group.
    starts = [
        [min(_to_seconds(time, _TIMES), now / SECOND), _checked(count, _COUNTS)]
        for time, count in json.loads(row.starts)
    ]
    held_until = -inf if row.held_until is None else _to_seconds(row.held_until, _TIMES)
    return Budget(running, starts, _to_seconds(row.per, _WINDOWS), held_until)


def _checked(value: object, allowed: range) -> int:
    if type(value) is not int or value not in allowed:
        raise ValueError(value)
    return value


def _to_seconds(micros: object, allowed: range) -> float:
    return _checked(micros, allowed) / SECOND

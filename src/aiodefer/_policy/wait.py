"""Why a job has not started. Memory and the stores gather the facts, and this file answers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from math import inf
from typing import Literal, TypeAlias

from .limit import Budget, Limit

WaitReason: TypeAlias = (
    Literal["pause", "time", "retry", "snooze", "sleep", "signal", "children", "unreadable"]
    | Literal["key", "hold", "limit", "unserved", "capacity"]
)

_SENTENCES: dict[WaitReason, str] = {
    "pause": "It is paused, or its task or its scheduler is.",
    "time": "It is not due{until}.",
    "retry": "Its last attempt failed, and it is not tried again{until}.",
    "snooze": "Its last attempt snoozed it{until}.",
    "sleep": "It sleeps at a step{until}.",
    "signal": "It waits for a signal{until}.",
    "children": "It waits for its children to end.",
    "unreadable": "A worker could not read it, and no other tries{until}.",
    "key": "It waits behind job {job_id}, which has the same key.",
    "hold": "A snooze holds its group of the limit {limit}{until}.",
    "limit": "Its group of the limit {limit} is full{until}.",
    "unserved": "No live worker claims its task, or its scheduler is not running.",
    "capacity": "It waits only for room: all that could run it is busy.",
}


@dataclass(frozen=True, slots=True)
class Wait:
    """One reason why a job has not started. `str(wait)` is a sentence.

    Attributes:
        reason: `pause`, `time`, `retry`, `snooze`, `sleep`, `signal`, `children`, `unreadable`,
            `key`, `hold`, `limit`, `unserved` or `capacity`. Later releases may add others.
        until: When the reason ends, in UTC, if that is known.
        job_id: For `key`, the job that has the key.
        limit: For `hold` and `limit`, the limit's name.
    """

    reason: WaitReason
    until: datetime | None = None
    job_id: int | None = None
    limit: str | None = None

    def __str__(self) -> str:
        until = "" if self.until is None else f" until {self.until.isoformat(' ', 'seconds')}"
        limit = "that it is under" if self.limit is None else repr(self.limit)
        return _SENTENCES[self.reason].format(until=until, job_id=self.job_id, limit=limit)


def list_waits(
    *,
    is_paused: bool,
    own: Iterable[Wait],
    key_holder: int | None,
    of_limit: Iterable[Wait],
    is_served: bool,
    has_room: bool,
) -> tuple[Wait, ...]:
    """Put a pending job's reasons in their order. With none, the job is about to start.

    Args:
        own: The reasons that the job's own record gives, such as a due time that lies ahead.
        has_room: Whether any worker or pool that could run the job has room for it.
    """
    waits = [Wait("pause")] if is_paused else []
    waits += own
    if key_holder is not None:
        waits.append(Wait("key", job_id=key_holder))
    waits += of_limit
    if not is_served:
        waits.append(Wait("unserved"))
    return tuple(waits) if waits or has_room else (Wait("capacity"),)


def limit_waits(
    limit: Limit, budget: Budget, now: float, to_wall: Callable[[float], datetime], *, is_due: bool
) -> Iterator[Wait]:
    """The reasons that a job's group gives. `now` is on the budget's clock."""
    if budget.held_until > now:
        yield Wait("hold", to_wall(budget.held_until), limit=limit.name)
    opens_at = replace(budget, held_until=-inf).opens_at(limit)
    if is_due and opens_at > now:
        yield Wait("limit", None if opens_at == inf else to_wall(opens_at), limit=limit.name)

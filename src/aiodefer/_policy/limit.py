"""How many runs of a group may go at once, and how often one may start."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import inf
from typing import Any

from aiodefer._callbacks import discard
from aiodefer._checks import Duration, check_count, show, to_seconds

from .recurring import check_function, set_fields, show_changed

MAX_PRIORITY = 5

# Starts are counted in this many buckets to a window, so a job waits a bucket too long at most.
_BUCKETS = 50


@dataclass(frozen=True, init=False, repr=False)
class Limit:
    """A budget that jobs share. Those that must wait for it stay pending, and cost no slot.

    Args:
        name: Jobs with one name and one group share a budget.
        concurrency: How many of their runs may go at once.
        rate: How many may start in any `per` seconds, retries included.
        per: The length of that window.
        by: Called with a job's arguments when it is scheduled, to name its group. By default all
            jobs are one group.
    """

    name: str
    concurrency: int | None
    rate: int | None
    per: float
    by: Callable[..., Hashable] | None

    def __init__(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: int | None = None,
        per: Duration = 1.0,
        by: Callable[..., Hashable] | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(
                f"a Limit's name must be a str, not {show(name)}; the name comes first, as in "
                "Limit('crawl', concurrency=2)"
            )
        if concurrency is None and rate is None:
            raise ValueError(f"Limit({name!r}) limits nothing; pass concurrency=, rate= or both")
        if by is not None:
            check_function(by, "by", "a job's arguments", "by=lambda url: urlsplit(url).hostname")
        if isinstance(rate, float):
            raise TypeError(
                f"rate must be a whole number of starts, not {show(rate)}; "
                "for one start in two seconds, write rate=1, per=2"
            )
        set_fields(
            self,
            name=name,
            concurrency=None if concurrency is None else check_count(concurrency, "concurrency"),
            rate=None if rate is None else check_count(rate, "rate"),
            per=to_seconds(per, "per", positive=True),
            by=by,
        )

    def __repr__(self) -> str:
        changed = show_changed(self, concurrency=None, rate=None, per=1.0, by=None)
        return f"Limit({', '.join([repr(self.name), *changed])})"

    def _group_of(self, args: tuple[Any, ...]) -> Hashable:
        """Runs the user's `by`, whose error refuses the job."""
        if self.by is None:
            return None
        try:
            group = self.by(*args)
        except Exception as error:
            error.add_note(
                f"The job was refused, because `by` of Limit({self.name!r}) raised this. "
                f"It is called with the job's arguments, {show(args)}."
            )
            raise
        if type(group) not in (str, int) and not _can_name_a_group(group):
            discard(group)
            raise TypeError(
                f"`by` of Limit({self.name!r}) gave {show(group)}, which cannot name a group; "
                "return a string or a number"
            )
        return group


def _can_name_a_group(group: object) -> bool:
    try:
        hash(group)
    except TypeError:
        return False
    # Each of these would be a group of its own, and so escape the limit.
    return group == group and not (inspect.iscoroutine(group) or inspect.isgenerator(group))


@dataclass(slots=True)
class Budget:
    """What one group has used. Times are in seconds, on any one clock."""

    running: int = 0
    # [time, count], oldest first. The time is that of the bucket's last start, so that an error
    # makes a job wait, and never lets it start too soon.
    starts: list[list[float]] = field(default_factory=list)
    window: float = 0.0  # The longest `per` of the limits that have used it.
    held_until: float = -inf
    reserved: int = 0  # Runs that have been admitted, and whose start is still to be counted.

    def opens_at(self, limit: Limit) -> float:
        """From when a job under `limit` may start. Infinity if a run must begin or end first."""
        if limit.concurrency is not None and self.running >= limit.concurrency:
            return inf
        if limit.rate is not None:
            room: float = limit.rate - self.reserved
            if room <= 0:
                return inf
            for time, count in reversed(self.starts):
                if (room := room - count) <= 0:
                    return max(self.held_until, time + limit.per)
        return self.held_until

    def take(self, limit: Limit, now: float) -> None:
        """Count a run that starts now. Its end is the caller's to count, in `running`."""
        self.running += 1
        self.count_start(limit, now)

    def count_start(self, limit: Limit, now: float) -> None:
        if limit.rate is not None and limit.per > self.window:
            self.window = limit.per
        if not self.window:
            return
        starts = self.starts
        width = (self.window if limit.rate is None else limit.per) / _BUCKETS
        if starts and now // width <= (last := starts[-1])[0] // width:
            last[1] += 1
            if now > last[0]:
                last[0] = now
            return
        while starts and starts[0][0] + self.window <= now:
            del starts[0]
        starts.append([now, 1])

    def hold(self, until: float) -> None:
        self.held_until = max(self.held_until, until)

    def idle_at(self) -> float:
        """From when it is as good as new, and can be forgotten."""
        if self.running:
            return inf
        return max(self.held_until, self.starts[-1][0] + self.window if self.starts else -inf)


def check_priority(priority: object) -> int:
    if isinstance(priority, bool) or not isinstance(priority, int):
        raise TypeError(f"priority must be a whole number, not {show(priority)}; pass -5 to 5")
    if abs(priority) > MAX_PRIORITY:
        raise ValueError(
            f"priority must be from -5 to 5, not {show(priority)}; the higher goes first, "
            "and the default is 0"
        )
    return int(priority)


def rank_of(priority: int, deadline: float) -> float:
    """Where due work stands in a queue: by priority, and then by deadline. The least is first."""
    if not priority or deadline == inf:
        return deadline
    return round(deadline * 1e9) - priority * 10**30  # An int, which is exact at any size.

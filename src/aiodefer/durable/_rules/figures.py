"""What operators are told of a store's tasks, series and workers. Free of I/O."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from typing import NamedTuple

from aiodefer._policy.timescales import SECOND, Micros

from .status import DUE, RUNNING, Status

# Where the counts of `tasks()` stop, so that their cost does not grow with the store.
MAX_COUNT = 100_000


@dataclass(frozen=True, slots=True)
class TaskStatistics:
    """A task's jobs, as they were when they were read. May gain members.

    `pending`, `due` and `failed` stop at 100,000. `lateness` is exact at any size.

    Attributes:
        name: The task's name.
        pending: Jobs that wait for anything: their time, a worker, a key, a limit or a resume.
        due: Those of them whose time has come.
        running: Jobs under a lease, lapsed or not.
        failed: Jobs that are kept after their last attempt, and series whose last slot failed.
        lateness: The most seconds for which a job has lacked nothing but a worker. So it leaves
            out paused work, waits for a key or a limit, and a series that is no longer declared.
        paused: Whether `pause_task` holds it.
        workers: How many live workers claim its jobs. Those of 0.1 are not counted.
    """

    name: str
    pending: int = 0
    due: int = 0
    running: int = 0
    failed: int = 0
    lateness: float = 0.0
    paused: bool = False
    workers: int = 0


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """A live worker, from one start to its stop. May gain members.

    Attributes:
        id: As in `StoredRun.worker`.
        host: Its machine's name.
        pid: Its process id there.
        version: Of its aiodefer.
        tasks: The names of those that it claims.
        running: How many leases it holds.
        started_at: In UTC.
        seen_at: When it last announced itself.
        max_concurrency: How many jobs it runs at once. None for a worker of 0.2.
    """

    id: str
    host: str
    pid: int
    version: str
    tasks: tuple[str, ...]
    running: int
    started_at: datetime
    seen_at: datetime
    max_concurrency: int | None = field(default=None, hash=False)


@dataclass(frozen=True, slots=True)
class TaskFigures(TaskStatistics):
    """A task's statistics, with the details that the command, the metrics and the dashboard show.

    Each due job counts in one of `due_paused`, `due_held`, `due_unreadable` and `due_ready`.
    """

    failing_series: int = 0  # A part of `failed`.
    orphans: int = 0
    due_paused: int = 0
    due_held: int = 0  # The jobs that wait for their key or their limit.
    held_for: float = 0.0  # For how long the oldest held job has been due.
    lapsed: int = 0  # A part of `running`.
    running_for: float = 0.0  # The longest run.
    due_unreadable: int = 0
    due_ready: int = 0  # The jobs that lack nothing but a worker.

    def to_statistics(self) -> TaskStatistics:
        return TaskStatistics(*(getattr(self, each.name) for each in fields(TaskStatistics)))


class StatusTally(NamedTuple):
    """Some jobs of one task that have one status and one group, with the earliest of their times.

    Attributes:
        jobs: How many. With 0, the tally only tells a time, of jobs that may lie beyond a count.
        claimable_at: From when a worker could take one of them, were its group to have room.
    """

    status: Status
    group: str | None
    jobs: int
    claimable_at: Micros | None
    due_at: Micros | None = None
    started_at: Micros | None = None


def sum_up_task(
    task: TaskFigures,
    tallies: Iterable[StatusTally],
    open_since: Callable[[StatusTally], Micros | None],
    now: Micros,
) -> TaskFigures:
    """Complete a task's figures from the tallies of its leased and its due jobs.

    Args:
        open_since: Since when the group of a tally has had room, or None while it is full.
    """
    counts = dict.fromkeys(Status, 0)
    late, held, started = [now], [now], [now]
    for tally in tallies:
        status, since = tally.status, tally.claimable_at
        if task.paused and status in DUE:
            status = Status.PAUSED
        elif status in (Status.READY, Status.PARKED):
            # A row is parked or ready by the last claim that met it. Its group tells what is so.
            opened_at = open_since(tally)
            status = Status.PARKED if opened_at is None else Status.READY
            since = None if since is None or opened_at is None else max(since, opened_at)
        counts[status] += tally.jobs
        if status in (Status.PARKED, Status.BEHIND_KEY) and tally.due_at is not None:
            held.append(tally.due_at)
        if status in (Status.RUNNING, Status.REMOVED) and tally.started_at is not None:
            started.append(tally.started_at)
        is_claimable = status in (Status.READY, Status.LAPSED, Status.REMOVED)
        if is_claimable and since is not None and not task.paused:
            late.append(since)
    return replace(
        task,
        due=sum(counts[status] for status in DUE),
        running=sum(counts[status] for status in RUNNING),
        lateness=(now - min(late)) / SECOND,
        due_paused=counts[Status.PAUSED],
        due_held=counts[Status.PARKED] + counts[Status.BEHIND_KEY],
        held_for=(now - min(held)) / SECOND,
        lapsed=counts[Status.LAPSED],
        running_for=(now - min(started)) / SECOND,
        due_unreadable=counts[Status.UNREADABLE],
        due_ready=counts[Status.READY],
    )


@dataclass(frozen=True, slots=True)
class OldSnapshot:
    """A PostgreSQL session whose snapshot keeps vacuum from removing the rows of ended jobs.

    Attributes:
        seconds: The age of its transaction. None if this role may not see that.
        transactions: How many transactions have begun since its snapshot.
    """

    pid: int
    seconds: float | None
    transactions: int

    def __str__(self) -> str:
        age = "" if self.seconds is None else f"{self.seconds:.0f} s and "
        return (
            f"The database session with pid {self.pid} holds a snapshot that is {age}"
            f"{self.transactions:,} transactions old. Until that ends, vacuum cannot remove the "
            "rows of ended jobs, and every claim grows slower."
        )


@dataclass(frozen=True, slots=True)
class SeriesNote:
    id: int
    name: str
    key: str | None
    due_at: datetime
    last_error: str | None


@dataclass(frozen=True, slots=True)
class StoreFigures:
    """All that one look at a store has found.

    Attributes:
        limit: Where counts of jobs stop.
        orphans: The series that were once declared, and that no live worker declares.
        failing: The first of the series whose last slot failed.
    """

    now: datetime
    limit: int
    tasks: list[TaskFigures]
    workers: list[WorkerInfo]
    orphans: list[SeriesNote]
    failing: list[SeriesNote]
    old_snapshot: OldSnapshot | None

    @property
    def lateness(self) -> float:
        return max((task.lateness for task in self.tasks), default=0.0)

"""What operators are told of a store's tasks, series and workers."""

from dataclasses import dataclass, fields
from datetime import datetime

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
    """

    id: str
    host: str
    pid: int
    version: str
    tasks: tuple[str, ...]
    running: int
    started_at: datetime
    seen_at: datetime


@dataclass(frozen=True, slots=True)
class TaskFigures(TaskStatistics):
    """With the details that the command, the metrics and the dashboard show."""

    failing_series: int = 0  # A part of `failed`.
    orphans: int = 0
    due_paused: int = 0
    due_held: int = 0  # They wait for their key or their limit.
    held_for: float = 0.0  # The oldest of those.
    lapsed: int = 0  # A part of `running`.
    running_for: float = 0.0  # The longest run.

    def to_statistics(self) -> TaskStatistics:
        return TaskStatistics(*(getattr(self, each.name) for each in fields(TaskStatistics)))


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

    @property
    def lateness(self) -> float:
        return max((task.lateness for task in self.tasks), default=0.0)

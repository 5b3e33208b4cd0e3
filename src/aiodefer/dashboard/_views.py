"""What the pages show, the same for memory and a store. Plain data, with times in microseconds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from aiodefer._policy import JobProgress, Limit, Recurring, Wait
from aiodefer._policy.timescales import Micros, seconds_to_micros

T = TypeVar("T")

PAGE_SIZE = 50
MAX_SERIES = 500
MAX_TASKS = 1000
OUTCOMES_OF_A_SERIES = 10

DAY = seconds_to_micros(86_400)
TIMELINE_CELL = seconds_to_micros(1800)

# Where the next page begins. Its meaning is the source's own.
Cursor: TypeAlias = tuple[int, ...]


class Selection(NamedTuple):
    """The jobs that a page or a button is about. `paused` counts as a state."""

    state: str | None = None
    name: str | None = None
    tag: str | None = None
    key: str | None = None
    id: int | None = None


class RunSelection(NamedTuple):
    outcome: str | None = None
    name: str | None = None
    key: str | None = None
    id: int | None = None


@dataclass(frozen=True, kw_only=True)
class JobView:
    id: int
    name: str
    key: str | None
    tag: str | None
    state: str
    args: str | None = None  # None once the job has ended and let go of them.
    due_at: Micros | None
    attempts: int
    error: str | None
    priority: int = 0
    trigger: str | None = None  # As text. Only a series has one.
    is_paused: bool = False
    started_at: Micros | None = None
    worker: str | None = None
    has_lapsed: bool = False
    waits: Sequence[Wait] = ()
    is_task_paused: bool = False  # In memory: the whole scheduler.
    limit: Limit | None = None
    group: str | None = None
    expires_at: Micros | None = None  # When it becomes too late to start.
    progress: JobProgress | None = None
    has_steps: bool = False
    waits_for: str | None = None  # `sleep`, `signal` or `children`.
    waits_without_end: bool = False  # Then it has no `due_at`.
    parent_id: int | None = None
    is_kept: bool = True  # False for a job that is only remembered.


@dataclass(frozen=True, kw_only=True)
class SeriesView:
    job: JobView
    trigger: Recurring | None  # None if this process cannot follow it.
    slot_at: Micros | None
    runs: int
    is_failing: bool
    is_orphan: bool = False


@dataclass
class TaskView:
    """One task's figures, which a scan may still be counting."""

    name: str | None  # None for all the tasks past `MAX_TASKS`.
    pending: int = 0
    due: int = 0
    running: int = 0
    failed: int = 0
    paused: int = 0
    failing_series: int = 0
    lapsed: int = 0
    due_unreadable: int = 0
    due_ready: int = 0  # Those of the due that lack only a worker.
    is_ready_cut: bool = False  # More may be ready than were counted.
    # Losses of the last day that leave no job behind.
    expired: int = 0
    ended_series: int = 0  # Series that failed their last slot ever.
    # The longest that a job has lacked only a worker, has waited for a key or limit, and has run.
    lateness: Micros = 0
    held_for: Micros = 0
    running_for: Micros = 0
    timeline: Counter[int] = field(default_factory=Counter)  # One-shot jobs, by cell since 1970.
    is_paused: bool = False
    workers: int | None = None  # None in memory.
    orphans: int = 0
    orphan_due_at: Micros | None = None
    declared_at: Micros | None = None  # When a worker that declares the orphan was last seen.
    failing: JobView | None = None  # One of its failing series.
    is_failure_old: bool = False  # Memory keeps no failed job to deal with, so it is only news.


class JobCounts(dict[str | None, TaskView]):
    """Every job, counted by task."""

    def __missing__(self, name: str | None) -> TaskView:
        return self.setdefault(name, TaskView(name))

    def of(self, name: str) -> TaskView:
        """Where a scan counts a task's jobs. Past `MAX_TASKS` names, the rest count under None."""
        return self[name if name in self or len(self) < MAX_TASKS else None]


@dataclass(frozen=True, kw_only=True)
class Situation:
    """The state of all the tasks of a source, at one moment."""

    now: Micros
    tasks: list[TaskView]
    is_paused: bool = False
    phase: str = "started"
    lingering: int = 0
    slowed_by: str | None = None  # A sentence about what slows a store down.


def fill_in(kind: type[T], *sources: object, **members: object) -> T:
    """Build a view from these members, and from the sources' members that it has by name."""
    names = kind.__annotations__
    shared = {n: getattr(each, n) for each in sources for n in names if hasattr(each, n)}
    return kind(**shared | members)


class RunCounts:
    """Ended attempts in equal spans of time. The last span holds now.

    It is partly to come, so it is added to the `cells` whole spans before it.
    """

    def __init__(self, now: Micros, width: Micros, cells: int) -> None:
        self.width = width
        self.start = (now // width - cells) * width
        self.runs = [0] * (cells + 1)
        self.failures = [0] * (cells + 1)

    def add(self, cell: int, runs: int, failures: int) -> None:
        if 0 <= cell < len(self.runs):
            self.runs[cell] += runs
            self.failures[cell] += failures

"""Which stored jobs a reader asks for, and all that can be told of one. Free of I/O."""

from collections.abc import Collection
from typing import NamedTuple, TypeAlias

from aiodefer._policy import Limit, Recurring, Wait
from aiodefer._policy.timescales import Micros

from .notes import Notes
from .row import Row, RowState
from .status import Status

# The order of a listing: a job's due time, then its id.
JobPosition: TypeAlias = tuple[Micros, int]


class JobFilter(NamedTuple):
    """The jobs that match every member that is set.

    Attributes:
        paused: Only paused jobs, and those of `paused_tasks`.
    """

    states: Collection[RowState]
    name: str | None = None
    tag: str | None = None
    key: str | None = None
    paused: bool = False
    paused_tasks: Collection[str] = ()

    def accepts(self, row: Row) -> bool:
        return (
            row.state in self.states
            and self.name in (None, row.name)
            and self.tag in (None, row.tag)
            and self.key in (None, row.key)
            and (not self.paused or row.is_paused or row.name in self.paused_tasks)
        )


class JobDetails(NamedTuple):
    """A stored job's row, and what that means at one moment.

    Attributes:
        trigger: None for a one-shot job, and for code that this process lacks.
        limit: The task's limit, as its workers have announced it.
    """

    row: Row
    status: Status
    waits: tuple[Wait, ...]
    trigger: Recurring | None
    limit: Limit | None
    is_task_paused: bool

    @property
    def expires_at(self) -> Micros | None:
        """When a waiting one-shot job becomes too late to start, if it has a `max_lateness`."""
        row = self.row
        if row.max_lateness is None or row.state != "pending" or row.series is not None:
            return None
        has_begun = row.has_steps or Notes.of(row).was_interrupted
        return None if has_begun else row.due_at + row.max_lateness

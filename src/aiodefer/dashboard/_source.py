"""What the pages ask of a `Scheduler` or a store."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING, ClassVar

from aiodefer._policy.timescales import Micros

from ._recorder import Record
from ._scans import Scans, Visit
from ._views import Cursor, JobView, RunCounts, RunSelection, Selection, SeriesView, Situation

if TYPE_CHECKING:
    from aiodefer.durable._admin import RunRow, StepRow

_RECOVERY = 15  # In seconds.


class Source(ABC):
    """Reads the jobs and runs of a `Scheduler` or a store for the pages.

    Any method may raise an `AiodeferError`, whose text is fit for the page.
    """

    id: ClassVar[str]
    title: ClassVar[str]

    def __init__(self) -> None:
        self.scans = Scans()
        self._failed_at = -inf  # When a page last could not read it, by `time.monotonic`.

    def note_outage(self) -> None:
        self._failed_at = time.monotonic()

    @property
    def is_recovering(self) -> bool:
        """Whether an outage is so recent that healthy workers may not have reported since."""
        return time.monotonic() - self._failed_at < _RECOVERY

    async def paused_tasks(self) -> set[str] | None:
        """The names of the paused tasks, or None if this source cannot pause one task."""
        return None

    async def steps(self, job: JobView, offset: int) -> "list[StepRow]":
        """One more than a page of the job's saved steps, the latest first."""
        return []

    async def children(self, job: JobView, limit: int) -> list[JobView]:
        """Some of the job's children that have not succeeded, the failed ones first."""
        return []

    @property
    @abstractmethod
    def label(self) -> str:
        """Where the jobs are. It holds no password."""

    @abstractmethod
    async def now(self) -> Micros: ...

    @abstractmethod
    async def situation(self, visit: Visit) -> Situation: ...

    @abstractmethod
    async def activity(self, visit: Visit, width: Micros, cells: int) -> RunCounts: ...

    @abstractmethod
    async def jobs(
        self, visit: Visit, wanted: Selection, after: Cursor | None
    ) -> tuple[list[JobView], Cursor | None]:
        """A page of jobs, and where the next begins. A key's jobs are in their order in line."""

    @abstractmethod
    async def job(self, visit: Visit, id: int) -> JobView | None: ...

    @abstractmethod
    async def runs(
        self, wanted: RunSelection, after: Cursor | None, limit: int
    ) -> "Sequence[Record | RunRow]":
        """The runs that match, newest first."""

    @abstractmethod
    async def series(self) -> list[SeriesView]:
        """Up to `MAX_SERIES` series. The failing and the orphaned are the last to be left out."""

    @abstractmethod
    async def outcomes(self, series: Sequence[JobView]) -> list[list[tuple[str, Micros]]]:
        """For each series, how its latest runs ended and when, newest first."""

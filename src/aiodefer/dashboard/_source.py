"""What the pages ask of a `Scheduler` or a store."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from aiodefer._policy.timescales import Micros

from ._scans import Scans, Visit
from ._views import (
    Cursor,
    JobView,
    RunCounts,
    RunSelection,
    RunView,
    Selection,
    SeriesView,
    Situation,
)


class Source(ABC):
    """Any method may raise an `AiodeferError`, whose text is fit for the page."""

    id: ClassVar[str]
    title: ClassVar[str]

    def __init__(self) -> None:
        self.scans = Scans()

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
        """A page, and where the next begins."""

    @abstractmethod
    async def job(self, visit: Visit, id: int) -> JobView | None: ...

    @abstractmethod
    async def runs(self, wanted: RunSelection, after: Cursor | None, limit: int) -> list[RunView]:
        """Newest first."""

    @abstractmethod
    async def series(self) -> list[SeriesView]:
        """Up to `MAX_SERIES`. Those that are failing or orphaned have the first claim."""

    @abstractmethod
    async def outcomes(self, series: Sequence[JobView]) -> list[list[tuple[str, Micros]]]:
        """For each, how its latest runs ended and when, newest first."""

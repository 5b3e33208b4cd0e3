"""Which jobs share a key, and whose turn it is."""

from collections.abc import Hashable
from itertools import takewhile
from typing import Any

from aiodefer._policy import Debounce
from aiodefer._policy.conflict import Standing
from aiodefer.timers._compaction import Compaction

from .attempt import Attempt
from .job import Job
from .series import Series
from .states import PENDING


class Line:
    """The live jobs of one key. Only the eldest may run, and only while no attempt holds it."""

    __slots__ = ("first_call", "holder", "jobs", "key")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.jobs: list[Job[Any]] = []
        self.holder: Attempt | None = None
        self.first_call = 0.0  # Of the burst that its pending `Debounce` job stands for.

    def remove(self, job: Job[Any]) -> None:
        jobs = self.jobs
        if jobs and jobs[-1] is job:  # So that neither end of a long queue takes a search.
            del jobs[-1]
        elif job in jobs:
            jobs.remove(job)

    def jobs_behind(self, job: object) -> list[Job[Any]]:
        return list(takewhile(lambda other: other is not job, reversed(self.jobs)))


class Keys:
    """The lines of all keys in use. Needs the table's lock."""

    def __init__(self) -> None:
        self.lines: dict[Hashable, Line] = {}
        self._compaction = Compaction()

    def join(self, key: Hashable, job: Job[Any], first_call: float | None) -> None:
        """`first_call` is for a `Debounce` job."""
        if (line := self.lines.get(key)) is None:
            line = self.lines[key] = Line(key)
        if first_call is not None:
            line.first_call = first_call
        job._options.line = line
        line.jobs.append(job)

    def close(self, line: Line) -> None:
        try:
            if self.lines.get(line.key) is line:
                self.lines = self._compaction.remove(self.lines, line.key)
        except TypeError:
            return  # The user has changed the key, so that nobody can find its line any more.

    def jobs_of(self, key: Hashable) -> list[Job[Any]]:
        line = self.lines.get(key)
        return [] if line is None else line.jobs.copy()

    def holders(self) -> list[Attempt]:
        return [line.holder for line in self.lines.values() if line.holder is not None]


def standing_of(job: Job[Any]) -> Standing:
    if type(job._timing) is Series:
        return Standing.SERIES
    if type(job._timing) is Debounce:
        return Standing.PENDING_DEBOUNCE if job._state is PENDING else Standing.RUNNING_DEBOUNCE
    return Standing.PENDING if job._state is PENDING else Standing.RUNNING

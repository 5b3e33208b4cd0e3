"""The table's indexes: the live jobs of each key, in their turn, and those of each tag."""

from collections.abc import Hashable
from typing import Any

from aiodefer.timers._compaction import Compaction

from .attempt import Attempt
from .job import Job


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


class Tags:
    """Needs the table's lock. A signal handler may add or remove a job in the middle of a call."""

    def __init__(self) -> None:
        self._jobs: dict[Hashable, dict[Job[Any], None]] = {}

    def add(self, tag: Hashable, job: Job[Any]) -> None:
        while job not in self._jobs.get(tag, ()):  # Again, if a handler removed the tag's last job.
            self._jobs.setdefault(tag, {})[job] = None

    def remove(self, tag: Hashable, job: Job[Any]) -> None:
        try:
            jobs = self._jobs.get(tag)
        except TypeError:
            return  # The user has changed the tag, so that nobody can find its jobs any more.
        if jobs is not None:
            jobs.pop(job, None)
            if not jobs and tag in self._jobs and self._jobs[tag] is jobs:
                del self._jobs[tag]
                if not self._jobs:
                    self._jobs = {}  # An emptied dict keeps its table.

    def jobs_of(self, tag: Hashable) -> list[Job[Any]]:
        return list(self._jobs.get(tag, {}).copy())

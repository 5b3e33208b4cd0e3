"""Which live jobs have each tag."""

from collections.abc import Hashable
from typing import Any

from .job import Job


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

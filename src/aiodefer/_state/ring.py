"""A set of jobs that is linked through the jobs themselves."""

from collections.abc import Iterator
from typing import Any

from .job import Job


class Ring:
    """Needs the table's lock.

    A set would cost three times the memory, and stall the loop whenever it grew or was copied.
    `add` and `unlink` make no call, so nothing can find them half done.
    """

    def __init__(self) -> None:
        self._head = head = _marker()
        head._next = head._previous = head

    def add(self, job: Job[Any]) -> None:
        job._next = head = self._head
        job._previous = last = head._previous
        last._next = head._previous = job

    def is_empty(self) -> bool:
        job = self._head._next
        while not job._id and job is not self._head:
            job = job._next
        return job is self._head

    def walk(self) -> Iterator[Job[Any]]:
        """The jobs, newest first. Any may be removed on the way, so a marker keeps the place."""
        marker = _marker()
        try:
            self.add(marker)
            while True:
                # Not in the `while`, whose test comes before a jump, where a handler can run.
                if (job := marker._previous) is self._head:
                    return
                before, after = job._previous, marker._next
                before._next, marker._previous = marker, before
                marker._next, job._previous = job, marker
                job._next, after._previous = after, job
                if job._id:
                    yield job
        finally:
            unlink(marker)


def unlink(job: Any) -> None:
    """Take `job` out of its ring, if it is in one."""
    if (following := job._next) is not None:
        following._previous = previous = job._previous
        previous._next = following
        job._next = job._previous = None


def _marker() -> Any:
    marker: Job[Any] = Job()
    marker._id, marker._next = 0, None
    return marker

"""Every job of a table, from its acceptance until it is retired."""

from collections.abc import Generator
from typing import Any

from .job import Job
from .series import Series


class Registry:
    """A ring, linked through the jobs themselves. Needs the table's lock.

    A set would cost three times the memory, and stall the loop whenever it grew or was copied.
    `add` and `remove` make no call, so nothing can find them half done.
    """

    def __init__(self) -> None:
        self._head = head = _marker()
        head._next = head._previous = head
        self.one_shots = 0  # What `join` waits for.

    def add(self, job: Job[Any], is_one_shot: bool) -> None:
        head = self._head
        last: Any = head._previous
        job._previous, job._next = last, head
        last._next = head._previous = job
        self.one_shots += is_one_shot

    def remove(self, job: Job[Any]) -> None:
        is_one_shot = type(job._timing) is not Series
        if (following := job._next) is not None:
            previous: Any = job._previous
            previous._next, following._previous = following, previous
            job._next = job._previous = None
            self.one_shots -= is_one_shot

    def walk(self) -> Generator[Job[Any], None, None]:
        """The jobs, newest first. Any may be removed on the way, so a marker keeps the place."""
        marker = _marker()
        try:
            self.add(marker, False)
            while True:
                # Hop over the previous job.
                job: Any = marker._previous
                if job is self._head:
                    return
                before, after = job._previous, marker._next
                before._next, marker._previous = marker, before
                marker._next, job._previous = job, marker
                job._next, after._previous = after, job
                if job._id:
                    yield job
        finally:
            if marker._next is not None:
                marker._previous._next, marker._next._previous = marker._next, marker._previous


def _marker() -> Any:
    marker: Job[Any] = Job()
    marker._id, marker._next = 0, None
    return marker

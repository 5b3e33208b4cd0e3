"""What a callback may know of its own attempt."""

from datetime import datetime
from typing import Any

from aiodefer._policy.job_progress import to_progress

from .attempt import CURRENT_ATTEMPT, Attempt
from .deadlines import to_wall
from .job import Job


class Run:
    """One attempt at a job. A callback gets its own from `current_run()`."""

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def job(self) -> Job[Any]:
        """The job that this is an attempt at."""
        return self._attempt.job

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1."""
        return self._attempt.number

    @property
    def due_at(self) -> datetime:
        """When this attempt was due, in UTC."""
        if (keeper := self._attempt.options.keeper) is not None:
            return keeper.describe().due_at
        return to_wall(self._attempt.deadline, self.job._options.owner.anchor)

    @property
    def slot_at(self) -> datetime:
        """Its slot without jitter, or when its first attempt was due. The same on every attempt."""
        return self._attempt.slot_at

    @property
    def stored_id(self) -> int | None:
        """The id of its `StoredJob`, or None in memory. With `slot_at`, an idempotency key."""
        keeper = self._attempt.options.keeper
        return None if keeper is None else keeper.subject.id

    @property
    def _trace(self) -> str | None:
        keeper = self._attempt.options.keeper
        return None if keeper is None else keeper.describe().trace

    @property
    def cancel_requested(self) -> bool:
        """Whether it has timed out or been interrupted. A thread should look, and return."""
        return self._attempt.is_interrupted or self._attempt.is_timed_out

    def report(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Say how far the job has come, for its `progress`. Never waits, so call it at will.

        Args:
            done: How much of the work is done, in any unit.
            total: How much there is in all, if that is known.
            message: What the job is doing. It is cut to 200 characters.
        """
        self._attempt.options.owner.report(self._attempt, to_progress(done, total, message))

    def __repr__(self) -> str:
        return repr(self._attempt)


def run_of(attempt: Attempt) -> Run:
    """The attempt's one `Run`. Most callbacks never ask, so it is made on demand."""
    run: Run | None = attempt.run
    if run is None:
        run = attempt.run = Run(attempt)
    return run


def current_run() -> Run:
    """The `Run` of the calling callback, on the loop or in a thread.

    Raises:
        RuntimeError: The caller is no part of a run.
    """
    if (attempt := CURRENT_ATTEMPT.get()) is None:
        raise RuntimeError(
            "current_run() was called outside a run; call it from a callback that a scheduler runs"
        )
    return run_of(attempt)

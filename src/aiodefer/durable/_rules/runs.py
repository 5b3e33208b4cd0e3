"""An ended attempt as the history holds it, and as users see it. Free of I/O."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from aiodefer._policy.timescales import Micros, to_datetime

from .row import Row

RunOutcome: TypeAlias = Literal[
    "succeeded", "failed", "snoozed", "interrupted", "lapsed", "expired"
]
RUN_OUTCOMES: tuple[str, ...] = get_args(RunOutcome)

# The order of the history: `ended_at`, `job_id` and `token`.
RunPosition: TypeAlias = tuple[Micros, int, int]


class RunRow(NamedTuple):
    """One row of `aiodefer_runs`. docs/history.md describes the columns."""

    ended_at: Micros
    job_id: int
    token: int
    name: str
    key: str | None
    attempt: int
    outcome: RunOutcome
    slot_at: Micros
    started_at: Micros | None
    worker: str | None
    error: str | None = None
    traceback: str | None = None
    result: str | None = None
    is_final: bool = False
    is_listed: bool = True

    @classmethod
    def of(cls, claim: Row, outcome: RunOutcome, ended_at: Micros) -> "RunRow":
        return cls(
            *(ended_at, claim.id, claim.token, claim.name, claim.key, claim.attempts, outcome),
            *(claim.slot_of_run, claim.started_at, claim.worker),
        )

    @property
    def position(self) -> RunPosition:
        return self.ended_at, self.job_id, self.token

    def unlisted(self) -> "RunRow":
        """Only what `result` needs, for a worker that keeps no history."""
        return self._replace(key=None, error=None, traceback=None, is_listed=False)


@dataclass(frozen=True, slots=True)
class StoredRun:
    """An attempt at a stored job that has ended. Times are in UTC.

    Attributes:
        job_id: The `id` of its `StoredJob`.
        name: The name of its task.
        key: The job's key, if it has one.
        attempt: From 1. An interrupted attempt is repeated under the same number.
        outcome: `succeeded`, `failed`, `snoozed`, `interrupted`, `lapsed` or `expired`.
        slot_at: The slot of a series, or when a one-shot job was first due.
        started_at: When it was claimed. None if a 0.1 worker claimed it.
        ended_at: When it ended, or when its lease was found to have lapsed.
        worker: The host and process id of its worker, and a part that is new at each start.
        error: The type and message of its error, and of the causes.
        traceback: That error as Python prints it.
        result: What it returned, if its task has `keep_result=True`.
    """

    job_id: int
    name: str
    key: str | None
    attempt: int
    outcome: RunOutcome
    slot_at: datetime
    started_at: datetime | None
    ended_at: datetime
    worker: str | None
    error: str | None
    traceback: str | None = field(repr=False)
    result: Any
    _position: RunPosition = field(default=(0, 0, 0), repr=False, compare=False)

    @classmethod
    def _from_row(cls, run: RunRow, result: object) -> "StoredRun":
        started_at = None if run.started_at is None else to_datetime(run.started_at)
        return cls(
            *(run.job_id, run.name, run.key, run.attempt, run.outcome, to_datetime(run.slot_at)),
            *(started_at, to_datetime(run.ended_at), run.worker, run.error, run.traceback),
            *(result, run.position),
        )

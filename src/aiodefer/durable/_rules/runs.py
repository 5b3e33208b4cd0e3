"""An ended attempt as the history holds it, and as users see it. Free of I/O."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from aiodefer._policy.timescales import Micros, to_datetime
from aiodefer._state.states import JobState

from .row import Row, StoredJob

RunOutcome: TypeAlias = Literal[
    "succeeded", "failed", "snoozed", "suspended", "interrupted", "lapsed", "expired"
]
RUN_OUTCOMES: tuple[str, ...] = get_args(RunOutcome)

# The order of the history: `ended_at`, `job_id` and `token`.
RunPosition: TypeAlias = tuple[Micros, int, int]


class RunFilter(NamedTuple):
    """Selects the runs that match every member that is set. `id` is the job's id."""

    name: str | None = None
    key: str | None = None
    id: int | None = None
    outcome: str | None = None
    after: RunPosition | None = None


class RunRow(NamedTuple):
    """One row of `aiodefer_runs`. docs/schema.md describes the columns."""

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
            ended_at=ended_at,
            job_id=claim.id,
            token=claim.token,
            name=claim.name,
            key=claim.key,
            attempt=claim.attempts,
            outcome=outcome,
            slot_at=claim.slot_of_run,
            started_at=claim.started_at,
            worker=claim.worker,
        )

    @property
    def position(self) -> RunPosition:
        return self.ended_at, self.job_id, self.token

    def to_job(self, state: JobState) -> StoredJob:
        """What this last run tells of a job whose row has gone."""
        due_at = to_datetime(self.slot_at)
        return StoredJob(
            self.job_id, self.name, self.key, (), state, due_at, self.attempt, self.error
        )

    def unlisted(self) -> "RunRow":
        """The run with only what `result` needs, for a worker that keeps no history."""
        return self._replace(key=None, error=None, traceback=None, is_listed=False)


@dataclass(frozen=True, slots=True)
class StoredRun:
    """An attempt at a stored job that has ended. Times are in UTC.

    Attributes:
        job_id: The `id` of its `StoredJob`.
        name: The name of its task.
        key: The job's key, if it has one.
        attempt: From 1. An interrupted attempt is repeated under the same number.
        outcome: `succeeded`, `failed`, `snoozed`, `suspended`, `interrupted`, `lapsed` or
            `expired`.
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
        return cls(
            job_id=run.job_id,
            name=run.name,
            key=run.key,
            attempt=run.attempt,
            outcome=run.outcome,
            slot_at=to_datetime(run.slot_at),
            started_at=None if run.started_at is None else to_datetime(run.started_at),
            ended_at=to_datetime(run.ended_at),
            worker=run.worker,
            error=run.error,
            traceback=run.traceback,
            result=result,
            _position=run.position,
        )


class JobLookup(NamedTuple):
    """What the store holds of one id."""

    row: Row | None
    last_run: RunRow | None  # Only of a job that has ended.

    def ending(self, seen: Row | None = None) -> JobState | None:
        """How a job that is no longer live has ended. None if the store knows nothing of it.

        Args:
            seen: The job's row, if the asker has found it live before.
        """
        row, run = self
        if row is not None and row.state == "failed":
            return JobState.FAILED
        if run is not None and run.is_final and not (seen and _was_retried_since(run, seen)):
            is_own_state = run.outcome in ("succeeded", "expired")
            return JobState(run.outcome) if is_own_state else JobState.FAILED
        if row is not None and row.state == "finished":
            return JobState.SUCCEEDED if row.runs else JobState.EXPIRED
        # Unless it was marked, a worker without a history may have run it and left no record.
        return JobState.CANCELLED if row or run or (seen and seen.is_awaited) else None


def _was_retried_since(run: RunRow, live: Row) -> bool:
    """Whether the job was retried by hand after `run` had failed it for good."""
    return run.token < live.token if live.is_leased else run.token <= live.token

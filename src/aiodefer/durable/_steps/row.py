"""A step as the store holds it, and as users see it. Free of I/O."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias

from aiodefer._policy.timescales import Micros

StepKind: TypeAlias = Literal["run", "sleep", "receive", "gather"]
StepState: TypeAlias = Literal["waiting", "succeeded", "failed", "expired"]
# Two kinds of row are no steps: a signal that is yet to be received, and the rows of a gather.
Extra: TypeAlias = Literal["signal", "plan"]

MAX_STEPS = 10_000
MAX_CHILDREN = 100_000
MAX_JOB_BYTES = 64 * 1024 * 1024


def digest_of(name: str, extra: Extra | None = None) -> str:
    """What finds a row within its job. A name can be too long for an index."""
    return hashlib.sha256(f"{extra or 'step'}:{name}".encode(errors="replace")).hexdigest()[:32]


class StepRow(NamedTuple):
    """One row of `aiodefer_steps`. docs/schema.md describes the columns."""

    job_id: int
    digest: str
    name: str
    kind: StepKind | Extra
    state: StepState = "waiting"
    number: int = 0
    token: int = 0
    started_at: Micros = 0
    ended_at: Micros | None = None
    until: Micros | None = None
    value: str | None = None
    error: str | None = None
    plan_size: int = 0

    @property
    def mark(self) -> str:
        """What a job's `waits_on`, and a child's `parent_step`, call this step.

        Each slot of a series has a gather of this name, so the token tells their children apart.
        """
        return f"{self.digest}:{self.token}" if self.kind == "gather" else self.digest

    @property
    def has_answer(self) -> bool:
        """Whether a call of the task gets its answer at once. A gather can forget its failure."""
        return self.state != "waiting" and (self.kind != "gather" or self.value is not None)

    @property
    def size(self) -> int:
        """The bytes that count against its job's limit."""
        return len((self.value or self.error or "").encode(errors="replace")) + self.plan_size

    def ended(self, state: StepState, now: Micros, value: str | None = None) -> "StepRow":
        return self._replace(state=state, ended_at=now, value=value)


class ChildEnd(NamedTuple):
    """One row of `aiodefer_children`: how a child has ended, with its result or its error."""

    parent_id: int
    child_id: int
    outcome: Literal["succeeded", "failed", "cancelled", "expired"]
    value: str | None = None


@dataclass(frozen=True, slots=True)
class StoredStep:
    """A saved step of a stored job. Times are in UTC.

    Attributes:
        kind: `run`, `sleep`, `receive` or `gather`.
        state: `waiting`, `succeeded`, `failed`, or `expired` for a `receive` that has timed out.
        started_at: When it was first reached. For a `run`, when the call that was saved began.
        ended_at: When it got its answer. None while it waits.
        result: That answer, as plain JSON values. A gather's has None for each child that failed.
    """

    name: str
    kind: str
    state: str
    started_at: datetime
    ended_at: datetime | None
    result: Any = field(hash=False)

"""The states of a job, and the phases of its scheduler."""

from enum import Enum, StrEnum


class JobState(StrEnum):
    """Where a job is in its life. The last four are final."""

    pending = "pending"
    running = "running"
    succeeded = "succeeded"
    failed = "failed"
    cancelled = "cancelled"
    expired = "expired"

    # The same members, for those who spell enums in capitals.
    PENDING = pending
    RUNNING = running
    SUCCEEDED = succeeded
    FAILED = failed
    CANCELLED = cancelled
    EXPIRED = expired


PENDING, RUNNING, SUCCEEDED, FAILED, CANCELLED, EXPIRED = JobState


class Phase(Enum):
    """Which jobs a scheduler accepts."""

    OPEN = "all: it is not yet started, or running"
    DRAINING = "only follow-ups from its own runs"
    CLOSED = "none: it is cancelling, or stopped"


OPEN, DRAINING, CLOSED = Phase


class Hold(Enum):
    """What the pause of a job allows."""

    HELD = "nothing"
    ONE_ATTEMPT = "the one attempt that `run_now` asked for"


HELD, ONE_ATTEMPT = Hold

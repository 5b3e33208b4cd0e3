"""Run callbacks later, inside async services: never early, never silently lost."""

from . import testing as testing
from . import timers as timers
from ._clock import Clock, SystemClock
from ._errors import (
    AiodeferError,
    CronError,
    DelayTooLongError,
    JobCancelledError,
    JobExpiredError,
    KeyConflictError,
    SchedulerClosedError,
    SchedulerFullError,
)
from ._events import JobEvent
from ._job import Job
from ._policy import Cron, Debounce, Every, Retry
from ._run import Run, current_run
from ._scheduler import Scheduler
from ._shutdown import StopReport
from ._statistics import Statistics
from ._work import JobState

__all__ = [
    "AiodeferError",
    "Clock",
    "Cron",
    "CronError",
    "Debounce",
    "DelayTooLongError",
    "Every",
    "Job",
    "JobCancelledError",
    "JobEvent",
    "JobExpiredError",
    "JobState",
    "KeyConflictError",
    "Retry",
    "Run",
    "Scheduler",
    "SchedulerClosedError",
    "SchedulerFullError",
    "Statistics",
    "StopReport",
    "SystemClock",
    "current_run",
]

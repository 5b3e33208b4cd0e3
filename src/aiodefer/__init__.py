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
from ._loop.stop import StopReport
from ._policy import (
    Calendar,
    Cron,
    Debounce,
    Every,
    JobProgress,
    Limit,
    Retry,
    RRule,
    Snooze,
    Wait,
    parse_trigger,
)
from ._scheduler import Scheduler
from ._scope import Scope
from ._state.events import JobEvent
from ._state.job import Job
from ._state.run import Run, current_run
from ._state.states import JobState
from ._state.statistics import Statistics

__all__ = [
    "AiodeferError",
    "Calendar",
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
    "JobProgress",
    "JobState",
    "KeyConflictError",
    "Limit",
    "RRule",
    "Retry",
    "Run",
    "Scheduler",
    "SchedulerClosedError",
    "SchedulerFullError",
    "Scope",
    "Snooze",
    "Statistics",
    "StopReport",
    "SystemClock",
    "Wait",
    "current_run",
    "parse_trigger",
]

"""Decisions that memory and the stores share. Free of I/O and locks; they are told the time."""

from .cron.trigger import Cron
from .debounce import Debounce
from .every import Every
from .job_progress import JobProgress
from .limit import Limit
from .parsing import parse_trigger
from .recurring import Recurring
from .retry import Retry
from .rrule.trigger import RRule
from .snooze import Snooze
from .wait import Wait
from .wall import Calendar

__all__ = [
    "Calendar",
    "Cron",
    "Debounce",
    "Every",
    "JobProgress",
    "Limit",
    "RRule",
    "Recurring",
    "Retry",
    "Snooze",
    "Wait",
    "parse_trigger",
]

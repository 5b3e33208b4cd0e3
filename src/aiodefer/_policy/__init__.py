"""Decisions that memory and the stores share. Free of I/O and locks; they are told the time."""

from .cron.trigger import Cron as Cron
from .debounce import Debounce as Debounce
from .every import Every as Every
from .job_progress import JobProgress as JobProgress
from .limit import Limit as Limit
from .parsing import parse_trigger as parse_trigger
from .recurring import Recurring as Recurring
from .retry import Retry as Retry
from .rrule.trigger import RRule as RRule
from .snooze import Snooze as Snooze
from .wait import Wait as Wait
from .wall import Calendar as Calendar

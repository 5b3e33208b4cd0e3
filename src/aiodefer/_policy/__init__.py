"""Decisions that memory and the stores share. Free of I/O, locks and clocks of their own."""

from .cron.trigger import Cron
from .debounce import Debounce
from .every import Every
from .limit import Limit
from .recurring import Recurring
from .retry import Retry
from .snooze import Snooze

__all__ = ["Cron", "Debounce", "Every", "Limit", "Recurring", "Retry", "Snooze"]

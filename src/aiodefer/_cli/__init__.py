"""The subcommands of `aiodefer` that use a store. Each takes its parsed arguments by name."""

from .commands import cancel, delete, history, jobs, pause, resume, retry, run_now
from .migrate import migrate
from .run_worker import worker
from .show import show
from .stats import stats

__all__ = [
    "cancel",
    "delete",
    "history",
    "jobs",
    "migrate",
    "pause",
    "resume",
    "retry",
    "run_now",
    "show",
    "stats",
    "worker",
]

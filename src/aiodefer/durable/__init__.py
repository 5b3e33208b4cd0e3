"""Jobs that survive a restart and run once across workers, kept in SQLite or PostgreSQL."""

from aiodefer._errors import missing_extra as _missing_extra

try:
    import pydantic as _pydantic  # noqa: F401
except ImportError as error:
    raise _missing_extra("aiodefer.durable", "pydantic", "durable") from error

from . import steps
from ._current import current_jobs, resource
from ._results import JobFailedError
from ._rules.figures import TaskStatistics, WorkerInfo
from ._rules.row import StoredJob, StoreStatistics
from ._rules.runs import StoredRun
from ._scheduler import DurableScheduler
from ._steps.replay import StepFailedError
from ._steps.row import StoredStep
from ._store.base import StoreError
from ._tasks import Tasks

__all__ = [
    "DurableScheduler",
    "JobFailedError",
    "StepFailedError",
    "StoreError",
    "StoreStatistics",
    "StoredJob",
    "StoredRun",
    "StoredStep",
    "TaskStatistics",
    "Tasks",
    "WorkerInfo",
    "current_jobs",
    "resource",
    "steps",
]

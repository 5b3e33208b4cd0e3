"""A store's figures, as Prometheus metrics. Imported only for a `DurableScheduler`."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from aiodefer._log import logger
from aiodefer._runtime import is_loop_running
from aiodefer._state.run import Run
from aiodefer.durable import DurableScheduler
from aiodefer.durable._admin import PATIENCE, StoreFigures

# After this many seconds without an answer the store counts as down. Prometheus waits for ten.
_TIMEOUT = PATIENCE

# The metric's name, the field of `TaskFigures`, and the help text.
_BY_TASK = (
    ("jobs_pending", "pending", "Stored jobs that wait for anything."),
    ("jobs_due", "due", "Pending jobs whose time has come."),
    ("jobs_running", "running", "Jobs under a lease."),
    ("jobs_failed", "failed", "Failed jobs that are kept, and series whose last slot failed."),
    ("series_failing", "failing_series", "Series whose last slot failed."),
    ("series_orphaned", "orphans", "Series that no live worker declares any more."),
    ("lateness_seconds", "lateness", "The longest that a job has lacked nothing but a worker."),
    ("held_seconds", "held_for", "The longest that a due job has waited for its key or limit."),
    ("running_seconds", "running_for", "The longest that a run has been going on."),
    ("paused", "paused", "1 if the task is paused."),
    ("workers", "workers", "Live workers that claim the task's jobs."),
)


class _Reading(NamedTuple):
    pid: int  # A forked child never gets the answer to its parent's.
    began_at: float
    done: threading.Event


class StoreMetrics:
    """Each scrape asks the store's own thread for figures, unless the last has yet to get them."""

    def __init__(self, jobs: DurableScheduler) -> None:
        self._admin = jobs._admin
        self._reading: _Reading | None = None
        # When the last answer was asked for, and the figures unless it was an error.
        self._latest: tuple[float, StoreFigures | None] | None = None

    def lateness_of(self, run: Run) -> float:
        return (self._admin.clock.now() - run.due_at).total_seconds()

    def describe(self) -> Iterator[Metric]:
        return _to_metrics(None, None, None)

    def collect(self) -> Iterator[Metric]:
        reading = self._reading
        if reading is None or reading.done.is_set() or reading.pid != os.getpid():
            reading = self._reading = self._ask()
        give_up_at = reading.began_at + _TIMEOUT
        if not is_loop_running():
            reading.done.wait(give_up_at - time.monotonic())
        if not reading.done.is_set() and time.monotonic() >= give_up_at:
            return _to_metrics(False, None, None)
        if self._latest is None:
            return _to_metrics(None, None, None)
        asked_at, figures = self._latest
        return _to_metrics(figures is not None, figures, time.monotonic() - asked_at)

    def _ask(self) -> _Reading:
        reading = _Reading(os.getpid(), time.monotonic(), threading.Event())

        def keep_answer(answer: Callable[[], StoreFigures]) -> None:
            try:
                figures = answer()
            except Exception as error:
                if self._latest is None or self._latest[1] is not None:
                    logger.warning("The store's metrics cannot be read: %s", str(error))
                figures = None
            self._latest = reading.began_at, figures
            reading.done.set()

        self._admin.figures_later(keep_answer)
        return reading


def _to_metrics(
    is_up: bool | None, figures: StoreFigures | None, age: float | None
) -> Iterator[Metric]:
    """What is not known has no sample: a zero, or an old figure, would pass for good news."""
    yield GaugeMetricFamily(
        "aiodefer_store_up", "1 if the store answered.", None if is_up is None else int(is_up)
    )
    yield GaugeMetricFamily(
        "aiodefer_store_reading_age_seconds", "How long ago the store was asked.", age
    )
    yield GaugeMetricFamily(
        "aiodefer_store_workers", "Live workers.", None if figures is None else len(figures.workers)
    )
    for name, field, summary in _BY_TASK:
        family = GaugeMetricFamily(f"aiodefer_task_{name}", summary, labels=["task"])
        for task in [] if figures is None else figures.tasks:
            family.add_metric([task.name], float(getattr(task, field)))
        yield family

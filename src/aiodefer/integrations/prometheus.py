"""A scheduler's statistics, as Prometheus metrics."""

from collections.abc import Iterator

from aiodefer._checks import show
from aiodefer._errors import missing_extra
from aiodefer._scheduler import Scheduler

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ImportError as error:
    raise missing_extra(__name__, "prometheus-client", "prometheus") from error

__all__ = ["SchedulerCollector"]

# The metric's name, the field of `Statistics`, and the help text.
_COUNTERS = (
    ("jobs_scheduled", "scheduled", "Jobs accepted."),
    ("runs", "runs", "Attempts started."),
    ("runs_failed", "failed_runs", "Attempts that failed, retried or not."),
    ("retries", "retries", "Failed attempts after which another was planned."),
    ("slots_skipped", "skipped", "Slots of a series that were not run."),
    ("reschedules", "rescheduled", "Reschedules, resets and debounce merges."),
    ("wakeups", "wakeups", "Times that the dispatcher woke."),
)
_GAUGES = (
    ("jobs_pending", "pending", "Jobs waiting for their time, a slot, their key or a retry."),
    ("jobs_running", "running", "Jobs with a run in progress."),
    ("lateness_p50_seconds", "lateness_p50", "Median lateness of all runs so far."),
    ("lateness_p99_seconds", "lateness_p99", "99th percentile of lateness of all runs so far."),
    ("lateness_max_seconds", "lateness_max", "Greatest lateness of all runs so far."),
)
_FINAL_STATES = ("succeeded", "failed", "cancelled", "expired")


class SchedulerCollector(Collector):
    """Reads `scheduler.statistics()` at each scrape, from any thread. Jobs pay nothing for it.

    Register it with `prometheus_client.REGISTRY.register(SchedulerCollector(scheduler))`. No
    label names a job, so the number of time series is fixed.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        if not isinstance(scheduler, Scheduler):
            raise TypeError(
                f"SchedulerCollector needs a Scheduler, not {show(scheduler)}; "
                "pass the in-memory scheduler whose statistics you want"
            )
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        """The metrics, all from one snapshot."""
        statistics = self._scheduler.statistics()
        for name, field, summary in _COUNTERS:
            yield CounterMetricFamily(f"aiodefer_{name}", summary, getattr(statistics, field))
        for name, field, summary in _GAUGES:
            yield GaugeMetricFamily(f"aiodefer_{name}", summary, getattr(statistics, field))
        ended = CounterMetricFamily(
            "aiodefer_jobs_ended", "Jobs that have ended, by final state.", labels=["state"]
        )
        for state in _FINAL_STATES:
            ended.add_metric([state], getattr(statistics, state))
        yield ended

    def describe(self) -> Iterator[Metric]:
        """The same metrics, so that any registry refuses a second collector of these names."""
        return self.collect()

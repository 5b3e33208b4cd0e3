"""A scheduler's statistics, or a store's figures, as Prometheus metrics."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from types import FrameType
from typing import TYPE_CHECKING

from aiodefer._checks import check_flag, show
from aiodefer._errors import missing_extra
from aiodefer._scheduler import Scheduler
from aiodefer._state.run import Run

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector, CollectorRegistry
except ImportError as error:
    raise missing_extra(__name__, "prometheus-client", "prometheus") from error

from ._histograms import RunHistograms
from ._members import is_durable

if TYPE_CHECKING:
    from aiodefer.durable import DurableScheduler

    from ._store_metrics import StoreMetrics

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
    """Exports a `Scheduler`'s statistics, or the figures of a `DurableScheduler`'s store by task.

    Register it with `prometheus_client.REGISTRY.register(SchedulerCollector(scheduler))`. It can
    be scraped from any thread. On an event loop it never waits for a store, and gives what the
    scrape before it asked for.

    Args:
        by_name: Also keep histograms of this process's attempts, for up to 1,000 names. Only
            this costs the jobs anything.
        labels: Added to every sample. Collectors with different ones can share a registry.
    """

    def __init__(
        self,
        scheduler: "Scheduler | DurableScheduler",
        *,
        by_name: bool = False,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        check_flag(by_name, "by_name")
        self._source: _SchedulerMetrics | StoreMetrics
        if isinstance(scheduler, Scheduler):
            self._source = _SchedulerMetrics(scheduler)
            self._histograms = RunHistograms("aiodefer", "name", self._source.lateness_of)
            taken = ["state", "name", "le"] if by_name else ["state"]
        else:
            self._source = _to_store_metrics(scheduler)
            self._histograms = RunHistograms("aiodefer_task", "task", self._source.lateness_of)
            taken = ["task", "le"] if by_name else ["task"]
        self._labels = _check_labels({} if labels is None else labels, taken)
        self._is_by_name = by_name
        if by_name:
            scheduler.add_listener(self._histograms.hear)

    def collect(self) -> Iterator[Metric]:
        """The metrics. The first of a registry's collectors gives those of all."""
        frame = inspect.currentframe()
        peers = _collectors_of(frame and frame.f_back)
        if self not in peers:
            return self._own_metrics()
        return _merge(each._own_metrics() for each in peers) if self is peers[0] else iter(())

    def describe(self) -> Iterator[Metric]:
        """The names, with the labels in them: a registry then refuses only a true duplicate."""
        suffix = repr(sorted(self._labels.items())).encode().hex() if self._labels else ""
        for metric in self._with_histograms(self._source.describe()):
            yield Metric(metric.name + suffix, metric.documentation, metric.type)

    def _own_metrics(self) -> Iterator[Metric]:
        for metric in self._with_histograms(self._source.collect()):
            if self._labels:
                metric.samples = [
                    each._replace(labels=self._labels | each.labels) for each in metric.samples
                ]
            yield metric

    def _with_histograms(self, metrics: Iterator[Metric]) -> Iterator[Metric]:
        return chain(metrics, self._histograms.metrics() if self._is_by_name else ())


class _SchedulerMetrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def lateness_of(self, run: Run) -> float:
        return run._attempt.started_at - run._attempt.deadline

    def collect(self) -> Iterator[Metric]:
        """All from one snapshot."""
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

    describe = collect


def _to_store_metrics(jobs: object) -> "StoreMetrics":
    if not is_durable(jobs):
        raise TypeError(
            f"SchedulerCollector needs a Scheduler, not {show(jobs)}; pass the Scheduler or the "
            "DurableScheduler whose figures you want"
        )
    from ._store_metrics import StoreMetrics

    return StoreMetrics(jobs)


def _check_labels(labels: Mapping[str, str], taken: list[str]) -> dict[str, str]:
    if not isinstance(labels, Mapping) or not all(
        isinstance(each, str) for pair in labels.items() for each in pair
    ):
        raise TypeError(
            f"labels must map strings to strings, not {show(labels)}; write, for example, "
            "labels={'scheduler': 'mail'}"
        )
    for name, value in labels.items():
        if name in taken or not re.fullmatch("(?!__)[a-zA-Z_][a-zA-Z0-9_]*", name):
            raise ValueError(
                f"{show(name)} cannot name a label; use letters, digits and underscores, and "
                f"not {' or '.join(taken)}, which the metrics have already"
            )
        if not (value and value.isprintable()):  # To Prometheus, an empty label is no label.
            raise ValueError(f"the label {name} cannot be {show(value)}; give it printable text")
    return dict(labels)


def _collectors_of(caller: FrameType | None) -> list[SchedulerCollector]:
    """Those that a registry is scraping, if that is the caller.

    The format allows one heading for each metric. A registry neither merges its collectors'
    metrics nor tells them of each other, so they have to look. If they find nothing, headings
    repeat, which Prometheus accepts and stricter parsers do not.
    """
    if caller is None or not isinstance(caller.f_locals.get("self"), CollectorRegistry):
        return []
    found = caller.f_locals.get("collectors") or ()
    return [each for each in found if type(each) is SchedulerCollector]


def _merge(sources: Iterable[Iterator[Metric]]) -> Iterator[Metric]:
    merged: dict[str, Metric] = {}
    for metric in chain.from_iterable(sources):
        if merged.setdefault(metric.name, metric) is not metric:
            merged[metric.name].samples += metric.samples
    return iter(merged.values())

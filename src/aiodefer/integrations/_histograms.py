"""How long runs took and how late they began, by name, from a listener."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate
from math import inf

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from aiodefer._state.events import JobEvent
from aiodefer._state.run import Run

MAX_NAMES = 1000
OTHER_NAMES = "(other)"

_BOUNDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600, inf)


class RunHistograms:
    """The loop writes, and any thread reads. A list is copied in one step, so neither locks.

    `prometheus_client.Histogram` would do, but in multiprocess mode it writes to the files of
    another collector, and without this one's labels.
    """

    def __init__(self, prefix: str, label: str, lateness_of: Callable[[Run], float]) -> None:
        self._prefix = prefix
        self._label = label
        self._lateness_of = lateness_of
        # For each name, two lists: the count in each bucket, and then the sum.
        self._by_name: dict[str, tuple[list[float], list[float]]] = {}

    def hear(self, event: JobEvent) -> None:
        if event.duration is not None:
            _observe(self._of(event.job.name)[0], event.duration)
        elif event.kind == "started" and event.run is not None:
            _observe(self._of(event.job.name)[1], self._lateness_of(event.run))

    def metrics(self) -> Iterator[Metric]:
        summaries = {
            "duration": "How long this process's attempts took.",
            "lateness": "How long after their time this process's attempts began.",
        }
        for index, (what, summary) in enumerate(summaries.items()):
            family = HistogramMetricFamily(
                f"{self._prefix}_run_{what}_seconds", summary, labels=[self._label]
            )
            for name, pair in self._by_name.copy().items():
                *counts, total = pair[index].copy()
                buckets = zip(map(floatToGoString, _BOUNDS), accumulate(counts), strict=True)
                # A lone surrogate would fail the whole scrape.
                label = name.encode(errors="backslashreplace").decode()
                family.add_metric([label], list(buckets), total)
            yield family

    def _of(self, name: str) -> tuple[list[float], list[float]]:
        if (pair := self._by_name.get(name)) is None:
            if len(self._by_name) >= MAX_NAMES and name != OTHER_NAMES:
                return self._of(OTHER_NAMES)
            pair = self._by_name[name] = [0] * (len(_BOUNDS) + 1), [0] * (len(_BOUNDS) + 1)
        return pair


def _observe(histogram: list[float], seconds: float) -> None:
    seconds = max(seconds, 0.0)
    histogram[bisect_left(_BOUNDS, seconds)] += 1
    histogram[-1] += seconds

"""Counters, and the frozen snapshot of them that users see."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass

from .states import JobState


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """What a scheduler has done since it was built. Later releases may add members.

    At rest, `scheduled == pending + running + succeeded + failed + cancelled + expired`.

    Attributes:
        scheduled: Jobs accepted. A series is one job, and a merged call is none.
        pending: Jobs that wait for their time, a slot, their key or a retry.
        running: Jobs with a run in progress.
        succeeded: Jobs that ended in that state, as with `failed`, `cancelled` and `expired`.
        runs: Attempts started.
        failed_runs: Attempts that failed, whether or not they were retried.
        retries: Attempts that were followed by a wait for another.
        skipped: Slots of a series that were not run.
        rescheduled: Successful calls of `reschedule` and `reset`, and `Debounce` merges.
        wakeups: Times that the dispatcher woke from sleep.
        lateness_p50: Seconds from deadline to start. Percentiles err upward, by 3% at most.
    """

    scheduled: int
    pending: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    runs: int
    failed_runs: int
    retries: int
    skipped: int
    rescheduled: int
    wakeups: int
    lateness_p50: float
    lateness_p99: float
    lateness_max: float


_BUCKETS_PER_DOUBLING = 32
_SMALLEST = 1e-6


class Histogram:
    """Samples in buckets that each span 2%, so that its memory does not grow with their number."""

    def __init__(self) -> None:
        # Sorting a thousand samples into buckets together is cheaper than a logarithm for each.
        self.unsorted: list[float] = []
        self._buckets: Counter[int] = Counter()
        self._max = 0.0

    def percentile(self, percent: int) -> float:
        self.sort()
        remaining = math.ceil(self._buckets.total() * percent / 100)
        for bucket, count in sorted(self._buckets.items()):
            remaining -= count
            if remaining <= 0:
                return min(_upper_edge(bucket), self._max) if bucket else 0.0
        return 0.0

    def max(self) -> float:
        self.sort()
        return self._max

    def sort(self) -> None:
        samples, start = sorted(self.unsorted), 0
        self.unsorted.clear()
        while start < len(samples):
            doublings = math.log2(max(1.0, samples[start] / _SMALLEST))
            bucket = math.ceil(doublings * _BUCKETS_PER_DOUBLING)
            end = bisect_right(samples, _upper_edge(bucket), start + 1)
            self._buckets[bucket] += end - start
            start = end
        if samples:
            self._max = max(self._max, samples[-1])


def _upper_edge(bucket: int) -> float:
    return _SMALLEST * math.exp2(bucket / _BUCKETS_PER_DOUBLING)


class Counters:
    """The live counts. They need the table's lock, except `wakeups`, which is the loop's."""

    def __init__(self) -> None:
        self.jobs = dict.fromkeys(JobState, 0)
        self.runs = 0
        self.failed_runs = 0
        self.retries = 0
        self.skipped = 0
        self.rescheduled = 0
        self.wakeups = 0
        self.lateness = Histogram()

    def snapshot(self) -> Statistics:
        jobs = self.jobs.copy()
        return Statistics(
            scheduled=sum(jobs.values()),
            **{state.value: count for state, count in jobs.items()},
            runs=self.runs,
            failed_runs=self.failed_runs,
            retries=self.retries,
            skipped=self.skipped,
            rescheduled=self.rescheduled,
            wakeups=self.wakeups,
            lateness_p50=self.lateness.percentile(50),
            lateness_p99=self.lateness.percentile(99),
            lateness_max=self.lateness.max(),
        )

"""Keeps a short history of a `Scheduler`, which has none of its own, through a listener."""

import threading
from collections import deque
from collections.abc import Hashable
from itertools import count
from traceback import TracebackException
from typing import Any, NamedTuple

from aiodefer._checks import show
from aiodefer._policy.timescales import Micros, seconds_to_micros, to_micros
from aiodefer._state.events import JobEvent
from aiodefer._state.inspection import is_series
from aiodefer._state.job import Job
from aiodefer._state.table import JobTable

from ._views import DAY, MAX_SERIES, MAX_TASKS, OUTCOMES_OF_A_SERIES, RunCounts

MAX_RUNS = 1000
# Apart, so that a flood of successes cannot push out the one failure.
MAX_FAILURES = 500

_MAX_HANDLES = 5000
_MINUTE = seconds_to_micros(60)
_MINUTES = 25 * 60  # The chart of a day begins up to a bar earlier.


def to_text(value: Hashable | None) -> str | None:
    """A name, key or tag, as it is shown and searched for."""
    if value is None:
        return None
    text = value if type(value) is str else show(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def summarize(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        return type(error).__name__


class Record(NamedTuple):
    """An ended attempt, which pages read as a store's `RunRow`. It holds no argument or frame."""

    position: tuple[int]  # A serial number.
    job_id: int
    name: str
    key: str | None
    tag: str | None
    attempt: int
    outcome: str
    is_final: bool  # It has ended its job.
    started_at: Micros
    ended_at: Micros
    error: str | None
    trace: TracebackException | None
    worker: None = None
    result: None = None

    @property
    def traceback(self) -> str | None:
        """The traceback as text. This reads source files, so keep it off the loop."""
        return None if self.trace is None else "".join(self.trace.format())


class Recorder:
    """Remembers a bounded number of runs. It hears on the scheduler's loop, and any may read."""

    def __init__(self, table: JobTable) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._serials = count()
        self._runs: deque[Record] = deque(maxlen=MAX_RUNS)
        self._failures: deque[Record] = deque(maxlen=MAX_FAILURES)
        self._minutes: dict[int, list[int]] = {}  # Runs and failures.
        self._failed: dict[str, tuple[int, Micros]] = {}  # By name: how many, and the last.
        self._expired: dict[str, tuple[int, Micros]] = {}  # The same, since a day without any.
        self._series: dict[int, deque[tuple[str, Micros]]] = {}
        self._failing: dict[int, Job[Any]] = {}  # Series, which may be too many to search.
        # The live jobs that pages have listed, since a scheduler cannot find one by its id.
        self._handles: dict[int, Job[Any]] = {}

    def hear(self, event: JobEvent) -> None:
        job = event.job
        # A series' slots expire one by one, so its own end is not a further run.
        if event._is_too_late or (event.kind == "expired" and not is_series(job)):
            self._record(event, "expired")
        elif event.kind in ("succeeded", "failed", "retrying", "snoozed"):
            self._record(event, "failed" if event.kind == "retrying" else event.kind)
        if job._has_ended():
            with self._lock:
                self._handles.pop(job.id, None)
                self._series.pop(job.id, None)
                self._failing.pop(job.id, None)

    def _record(self, event: JobEvent, outcome: str) -> None:
        job, error, now = event.job, event.error, to_micros(self._table.clock.now())
        trace = (
            None if error is None else TracebackException.from_exception(error, lookup_lines=False)
        )
        record = Record(
            position=(next(self._serials),),
            job_id=job.id,
            name=to_text(job.name) or "",
            key=to_text(job.key),
            tag=to_text(job.tag),
            attempt=1 if event.run is None else event.run.attempt,
            outcome=outcome,
            is_final=event.kind != "retrying" and job._has_ended(),
            started_at=now - seconds_to_micros(event.duration or 0),
            ended_at=now,
            error=None if error is None else summarize(error),
            trace=trace,
        )
        # How a retried job ended must not be forgotten before its failures are.
        is_of_failure = error is not None or (record.is_final and record.attempt > 1)
        with self._lock:
            (self._failures if is_of_failure else self._runs).append(record)
            if outcome == "expired":
                before, last_at = self._expired.get(record.name, (0, now))
                expired = 1 + (before if now - last_at <= DAY else 0)
                _put(self._expired, record.name, (expired, now), MAX_TASKS)
            if (minute := self._minutes.get(now // _MINUTE)) is None:
                minute = _put(self._minutes, now // _MINUTE, [0, 0], _MINUTES)
            minute[0] += 1
            minute[1] += error is not None
            if error is not None and record.is_final:
                before, _ = self._failed.get(record.name, (0, 0))
                _put(self._failed, record.name, (before + 1, now), MAX_TASKS)
            if is_series(job):
                outcomes = self._series.get(job.id) or deque(maxlen=OUTCOMES_OF_A_SERIES)
                _put(self._series, job.id, outcomes, 2 * MAX_SERIES).appendleft((outcome, now))
                if error is not None:
                    _put(self._failing, job.id, job, MAX_SERIES)
                elif outcome == "succeeded":
                    self._failing.pop(job.id, None)

    def records(self, **wanted: object) -> list[Record]:
        """The remembered runs that have these members, newest first. None stands for any."""
        with self._lock:
            found = sorted([*self._runs, *self._failures], reverse=True)
        for name, value in wanted.items():
            found = [each for each in found if value in (None, getattr(each, name))]
        return found

    def failed(self) -> dict[str, tuple[int, Micros]]:
        with self._lock:
            return self._failed.copy()

    def expired(self, since: Micros) -> dict[str, int]:
        with self._lock:
            return {name: runs for name, (runs, at) in self._expired.items() if at >= since}

    def failing_series(self) -> list[Job[Any]]:
        with self._lock:
            return list(self._failing.values())

    def outcomes(self, id: int) -> list[tuple[str, Micros]]:
        with self._lock:
            return list(self._series.get(id, ()))

    def fill(self, activity: RunCounts) -> None:
        with self._lock:
            for minute, (runs, failures) in self._minutes.items():
                activity.add((minute * _MINUTE - activity.start) // activity.width, runs, failures)

    def remember(self, job: Job[Any]) -> None:
        with self._lock:
            if not job._has_ended():
                _put(self._handles, job.id, job, _MAX_HANDLES)

    def recall(self, id: int) -> Job[Any] | None:
        return self._handles.get(id) or self._failing.get(id)


def _put(kept: dict[Any, Any], key: object, value: Any, limit: int) -> Any:
    """Make `key` the newest entry, and drop the oldest if there are too many."""
    kept.pop(key, None)
    kept[key] = value
    if len(kept) > limit:
        del kept[next(iter(kept))]
    return value

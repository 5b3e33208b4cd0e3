"""What users may ask about jobs that have run: `history` and `result`."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, TypeAlias

from aiodefer._checks import Duration, check_choice, check_count, show, to_seconds
from aiodefer._clock import VirtualClock, to_clock
from aiodefer._errors import AiodeferError, JobCancelledError, JobExpiredError
from aiodefer._runtime import Signal

from ._codec import plain_value
from ._rules.requests import Change
from ._rules.row import Row
from ._rules.rowset import RowSet
from ._rules.runs import RUN_OUTCOMES, RunRow, StoredRun
from ._store.history import RunFilter, find_job_and_run, list_runs, live_ids
from ._store.thread import Work
from ._tasks import TaskRegistry, check_text
from ._worker.waiters import ResultWaiter, ResultWaiters
from ._worker.worker import WorkerSettings

Ask: TypeAlias = Callable[[Work[Any]], Awaitable[Any]]

# It doubles, up to `poll_interval`.
_FIRST_POLL = 0.01


class JobFailedError(AiodeferError):
    """The stored job has failed for good. The message ends with its last error."""


@dataclass(frozen=True, kw_only=True)
class MarkAwaited(Change[bool]):
    """Has the job's end recorded even by a worker that keeps no history."""

    id: int

    def apply(self, rows: RowSet) -> bool:
        if (row := rows.get(self.id)) is not None:
            rows.put(row._replace(is_awaited=True))
        return row is not None


class History:
    """However many tasks wait for results, one of them polls the store for all."""

    def __init__(
        self,
        settings: WorkerSettings,
        tasks: TaskRegistry,
        waiters: ResultWaiters,
        read: Ask,
        write: Ask,
    ) -> None:
        self._settings = settings
        self._tasks = tasks
        self._waiters = waiters
        self._read = read
        self._write = write
        self._monotonic = to_clock(settings.clock).monotonic
        self._pause = _FIRST_POLL
        self._poll_at = -inf  # On the real clock, which other processes follow.

    async def runs(
        self,
        name: str | None,
        key: str | None,
        id: int | None,
        outcome: str | None,
        limit: int,
        after: StoredRun | None,
    ) -> list[StoredRun]:
        for text, what in ((name, "name"), (key, "key")):
            if text is not None:
                check_text(text, what)
        if id is not None:
            check_id(id)
        if outcome is not None:
            check_choice(outcome, "outcome", RUN_OUTCOMES)
        check_count(limit, "limit")
        if after is not None and not isinstance(after, StoredRun):
            raise TypeError(
                f"after must be a StoredRun, not {show(after)}; pass the last one of the page "
                "before"
            )
        wanted = RunFilter(name, key, id, outcome, None if after is None else after._position)
        runs = await self._read(partial(list_runs, wanted=wanted, limit=limit))
        return [StoredRun._from_row(run, self._shown_result(run)) for run in runs]

    async def result(self, id: int, timeout: Duration | None) -> Any:
        check_id(id)
        seconds = inf if timeout is None else to_seconds(timeout, "timeout")
        seen: Row | None = None
        with self._waiters.join(id, self._monotonic() + seconds, self._settings.clock) as waiter:
            while True:
                waiter.signal, waiter.must_look = Signal(), False
                row, run = await self._read(partial(find_job_and_run, id=id))
                if row is None or not row.is_live:
                    return self._conclude(id, row, run, seen)
                if self._monotonic() >= waiter.deadline:
                    raise TimeoutError(
                        f"stored {row.subject} is still {row.state} after {seconds:g} s, and goes "
                        "on; ask again, or check that a worker knows its task"
                    )
                if not (row.is_awaited or await self._write(MarkAwaited(id=id, key=row.key))):
                    # It has just gone. Without a history, no record does not mean no run.
                    seen = None if self._settings.history is None else row
                    continue
                if seen is None:
                    self._pause = min(_FIRST_POLL, self._settings.poll_interval)
                    self._poll_at = min(self._poll_at, time.monotonic() + self._pause)
                seen = row
                await self._wait(waiter)

    async def _wait(self, waiter: ResultWaiter) -> None:
        """Until its job may have ended, or its time is up."""
        is_virtual = isinstance(self._settings.clock, VirtualClock)
        while not waiter.must_look and (left := waiter.deadline - self._monotonic()) > 0:
            if (until_poll := self._poll_at - time.monotonic()) > 0:
                waiter.is_asleep = True
                await waiter.signal.wait_for(until_poll if is_virtual else min(until_poll, left))
                waiter.is_asleep = False
                waiter.signal = Signal()  # A poke that set only the old one has left its flag.
                continue
            self._poll_at = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, self._settings.poll_interval)
            ids = self._waiters.ids()
            self._waiters.notify(ids - await self._read(partial(live_ids, ids=ids)))

    def _conclude(self, id: int, row: Row | None, run: RunRow | None, seen: Row | None) -> Any:
        """`seen` is the row when it was last found live."""
        if row is not None and row.state == "failed":
            raise JobFailedError(f"stored job {id} ({row.name!r}) has failed: {row.last_error}")
        # A job that failed for good can be retried by hand, and then that run was not its last.
        is_outdated = run and seen and run.token < seen.token + (not seen.is_leased)
        if run is not None and run.is_final and not is_outdated:
            if run.outcome == "succeeded":
                return self._kept_result(run)
            if run.outcome == "expired":
                raise JobExpiredError(
                    f"stored job {id} ({run.name!r}) was later than its max_lateness"
                )
            reason = run.error or "its error was not kept"
            raise JobFailedError(f"stored job {id} ({run.name!r}) has failed: {reason}")
        if row is not None and row.state == "finished":
            if row.runs:
                return None
            raise JobExpiredError(f"stored job {id} ({row.name!r}) had no slot left")
        if known := row or run or seen:
            raise JobCancelledError(
                f"stored job {id} ({known.name!r}) was cancelled, replaced or deleted; or a 0.1 "
                "worker ran it, and left no record"
            )
        raise LookupError(
            f"the store has no job with the id {show(id)}; it never had one, the job was removed "
            "before it ran, or its runs are no longer in the history"
        )

    def _kept_result(self, run: RunRow) -> Any:
        if run.result is None or run.result == "null":  # Or it could not be stored.
            return None
        task = self._tasks.by_name.get(run.name)
        return plain_value(run.result) if task is None else task.codec.decode_result(run.result)

    def _shown_result(self, run: RunRow) -> Any:
        try:
            return self._kept_result(run)
        except Exception:  # The annotation has changed, and a listing must still work.
            return plain_value(run.result or "null")


def check_id(id: object) -> None:
    if isinstance(id, bool) or not isinstance(id, int):
        raise TypeError(f"id must be an int, not {show(id)}; pass the id of a StoredJob")

"""What users may ask about jobs that have run: `history` and `result`."""

import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, TypeAlias

import anyio

from aiodefer._checks import Duration, check_choice, check_count, show, to_seconds
from aiodefer._clock import VirtualClock, to_clock
from aiodefer._errors import AiodeferError, JobCancelledError, JobExpiredError
from aiodefer._log import logger
from aiodefer._runtime import Signal

from ._codec import plain_value
from ._rules.requests import Change
from ._rules.row import Row
from ._rules.rowset import RowSet
from ._rules.runs import RUN_OUTCOMES, RunRow, StoredRun
from ._store.base import StoreError
from ._store.history import RunFilter, list_runs
from ._store.results import SharedReads, Sighting, live_ids
from ._store.thread import Work
from ._tasks import TaskRegistry, check_sought_key, check_text
from ._worker.waiters import Polling, ResultWaiter, ResultWaiters
from ._worker.worker import WorkerSettings

Ask: TypeAlias = Callable[[Work[Any]], Awaitable[Any]]

# How long after its timeout `result` still waits for a look at the store: `timeout=0` needs one.
_LAST_LOOK = 1.0
_WARN_EVERY = 60.0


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
        self._reads = SharedReads()
        self._polling = Polling(settings.poll_interval, waiters, self._poll)
        self._warned_at = -inf

    async def runs(
        self,
        name: str | None,
        key: str | None,
        id: int | None,
        outcome: str | None,
        limit: int,
        after: StoredRun | None,
    ) -> list[StoredRun]:
        if name is not None:
            check_text(name, "name")
        if key is not None:
            check_sought_key(key)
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
                waiter.signal, waiter.must_look, waiter.is_unmarked = Signal(), False, False
                is_first = seen is None
                if (sighting := await self._look(waiter, is_first=is_first)) is not None:
                    row, run = sighting
                    if row is None or not row.is_live:
                        return self._conclude(id, row, run, seen)
                    if waiter.is_own_run(row):
                        raise RuntimeError(
                            f"stored {row.subject} cannot wait for its own result, which would "
                            "never come; await it from outside the job"
                        )
                    seen = row
                if seen is None or self._time_left(waiter) <= 0:
                    raise _timed_out(id, sighting and sighting.row, seconds)
                if not seen.is_awaited:
                    seen = seen._replace(is_awaited=await self._mark(waiter, seen))
                if is_first:
                    self._polling.hurry(waiter)
                await self._polling.wait(waiter, partial(self._time_left, waiter))

    async def _look(self, waiter: ResultWaiter, *, is_first: bool) -> Sighting | None:
        """None if the store is too slow or is out, though a first look raises for an outage."""
        with anyio.move_on_after(self._time_left(waiter, grace=_LAST_LOOK)):
            try:
                sighting: Sighting = await self._read(self._reads.look_for(waiter.id))
                return sighting
            except StoreError as error:
                if is_first:
                    raise
                self._note_outage(error)
        return None

    async def _mark(self, waiter: ResultWaiter, row: Row) -> bool:
        with anyio.move_on_after(self._time_left(waiter)):
            try:
                if await self._write(MarkAwaited(id=row.id, key=row.key)):
                    return True
                waiter.must_look = True  # It has just gone.
            except StoreError as error:
                self._note_outage(error)
                waiter.is_unmarked = True
        return False

    async def _poll(self, waiters: Collection[ResultWaiter]) -> None:
        try:
            live = await self._read(partial(live_ids, ids={each.id for each in waiters}))
        except StoreError as error:
            self._note_outage(error)
        else:
            self._waiters.notify(
                {each.id for each in waiters if each.is_unmarked or each.id not in live}
            )

    def _time_left(self, waiter: ResultWaiter, *, grace: float = 0) -> float:
        """In real seconds. A virtual clock pokes its followers when their time is up."""
        left = waiter.deadline - self._monotonic()
        if isinstance(self._settings.clock, VirtualClock) and (left > 0 or grace):
            return inf
        return left + grace

    def _note_outage(self, error: StoreError) -> None:
        if time.monotonic() >= self._warned_at + _WARN_EVERY:
            self._warned_at = time.monotonic()
            logger.warning(
                "Calls of result() go on waiting, but the store is in trouble: %s", error
            )

    def _conclude(self, id: int, row: Row | None, run: RunRow | None, seen: Row | None) -> Any:
        """`seen` is the row when it was last found live."""
        if row is not None and row.state == "failed":
            raise JobFailedError(f"stored job {id} ({row.name!r}) has failed: {row.last_error}")
        if run is not None and run.is_final and not (seen and _was_retried_since(run, seen)):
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
        # Unless it was marked, a worker without a history may have run it and left no record.
        if known := row or run or (seen if seen and seen.is_awaited else None):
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


def _was_retried_since(run: RunRow, live: Row) -> bool:
    """A job that failed for good can be retried by hand, and then that run was not its last."""
    return run.token < live.token if live.is_leased else run.token <= live.token


def _timed_out(id: int, row: Row | None, seconds: float) -> TimeoutError:
    if row is None:
        return TimeoutError(
            f"the store has not told within {seconds:g} s whether job {show(id)} has ended; check "
            "the database, then ask again"
        )
    return TimeoutError(
        f"stored {row.subject} is still {row.state} after {seconds:g} s, and goes on; ask again, "
        "or check that a worker knows its task"
    )


def check_id(id: object) -> None:
    if isinstance(id, bool) or not isinstance(id, int):
        raise TypeError(f"id must be an int, not {show(id)}; pass the id of a StoredJob")

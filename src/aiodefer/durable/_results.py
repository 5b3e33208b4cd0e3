"""`result`: waiting for the end of a stored job, with any number of other waiters."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import anyio

from aiodefer._checks import show
from aiodefer._clock import VirtualClock, to_clock
from aiodefer._errors import AiodeferError, JobCancelledError, JobExpiredError
from aiodefer._log import logger
from aiodefer._runtime import Signal

from ._rules.requests import Change
from ._rules.row import Row
from ._rules.rowset import RowSet
from ._rules.runs import JobLookup
from ._store.base import Store, StoreError
from ._store.reads.jobs import live_ids, look_up
from ._store.thread import StoreThread
from ._tasks import TaskRegistry
from ._worker.waiters import ResultWaiter, notify_waiters, waiting_for

# How long after its timeout `result` still waits for a look at the store: `timeout=0` needs one.
_LAST_LOOK = 1.0
_WARN_EVERY = 60.0
# The pause between polls doubles, up to `poll_interval`.
_FIRST_PAUSE = 0.01


class JobFailedError(AiodeferError):
    """The stored job has failed for good. The message ends with its last error."""


@dataclass(frozen=True, kw_only=True)
class MarkAwaited(Change[bool]):
    """Marks a job as awaited, so that even a worker with no history records its end."""

    id: int

    def apply(self, rows: RowSet) -> bool:
        if (row := rows.get(self.id)) is not None:
            rows.put(row._replace(is_awaited=True))
        return row is not None


class Results:
    """One scheduler's calls of `result`. Any thread may use it.

    A worker in this process tells the waiters of a job's end. For other processes' jobs, the
    reading thread polls: for all waiters each `interval`, and more often for those that are new.
    """

    def __init__(
        self, reader: StoreThread, writer: StoreThread, tasks: TaskRegistry, interval: float
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._tasks = tasks
        self._clock = reader.store.context.clock
        self._monotonic = to_clock(self._clock).monotonic
        self._lookups = _SharedLookups()
        # These times are on the real clock, which other processes follow.
        self._waiters: set[ResultWaiter] = set()
        self._newcomers: dict[ResultWaiter, float] = {}  # With when each ceases to be one.
        self._interval = self._pause = interval
        self._poll_all_at = self._warned_at = -inf

    async def result(self, id: int, seconds: float) -> Any:
        with waiting_for(id, self._monotonic() + seconds, self._clock) as waiter:
            try:
                return await self._wait(waiter, seconds)
            finally:
                self._waiters.discard(waiter)
                self._newcomers.pop(waiter, None)

    async def _wait(self, waiter: ResultWaiter, seconds: float) -> Any:
        seen: Row | None = None
        while True:
            waiter.signal, waiter.must_look, waiter.is_unmarked = Signal(), False, False
            is_first = seen is None
            if (lookup := await self._look_up(waiter, is_first=is_first)) is not None:
                if (row := lookup.row) is None or not row.is_live:
                    return conclude(waiter.id, lookup, seen, self._tasks)
                if waiter.is_own_run(row):
                    raise RuntimeError(
                        f"stored {row.subject} cannot wait for its own result, which would "
                        "never come; await it from outside the job"
                    )
                seen = row
            if seen is None or self._time_left(waiter) <= 0:
                raise _timed_out(waiter.id, lookup and lookup.row, seconds)
            if not seen.is_awaited:
                seen = seen._replace(is_awaited=await self._mark(waiter, seen))
            if is_first:  # Poll soon and often, since most jobs that are awaited end soon.
                self._waiters.add(waiter)
                self._newcomers[waiter] = time.monotonic() + self._interval
                self._pause = min(_FIRST_PAUSE, self._interval)
                self._reader.call_after(self._pause, self._poll)
            while not waiter.must_look and (left := self._time_left(waiter)) > 0:
                await waiter.sleep(left)

    async def _look_up(self, waiter: ResultWaiter, *, is_first: bool) -> JobLookup | None:
        """Look the job up. None if the store is slow or down, but then a first look raises."""
        with anyio.move_on_after(self._time_left(waiter, grace=_LAST_LOOK)):
            try:
                return await self._reader.call(self._lookups.look_for(waiter.id))
            except StoreError as error:
                if is_first:
                    raise
                self._note_outage(error)
        return None

    async def _mark(self, waiter: ResultWaiter, row: Row) -> bool:
        with anyio.move_on_after(self._time_left(waiter)):
            try:
                if await self._writer.call(MarkAwaited(id=row.id, key=row.key)):
                    return True
                waiter.must_look = True  # The row has just gone.
            except StoreError as error:
                self._note_outage(error)
                waiter.is_unmarked = True
        return False

    def _poll(self, store: Store) -> None:
        """Wake the waiters whose jobs have ended.

        It runs on the reading thread, and asks for its next call first, so that no error ends the
        polling.
        """
        if not self._waiters:
            return
        now = time.monotonic()
        self._pause = min(2 * self._pause, self._interval)
        for waiter, new_until in self._newcomers.copy().items():
            if new_until <= now:
                self._newcomers.pop(waiter, None)
        is_for_all = self._poll_all_at <= now
        until_all = self._interval if is_for_all else self._poll_all_at - now
        self._reader.call_after(min(self._pause, until_all), self._poll)
        if not (waiters := self._waiters.copy() if is_for_all else self._newcomers.copy()):
            return
        try:
            live = store.read(partial(live_ids, ids={each.id for each in waiters}))
        except StoreError as error:
            self._note_outage(error)
        else:
            notify_waiters({each.id for each in waiters if each.is_unmarked or each.id not in live})
        if is_for_all:
            self._poll_all_at = now + self._interval

    def _time_left(self, waiter: ResultWaiter, *, grace: float = 0) -> float:
        """The real seconds until the waiter's timeout. A virtual clock pokes the waiter instead."""
        left = waiter.deadline - self._monotonic()
        if isinstance(self._clock, VirtualClock) and (left > 0 or grace):
            return inf
        return left + grace

    def _note_outage(self, error: StoreError) -> None:
        if time.monotonic() >= self._warned_at + _WARN_EVERY:
            self._warned_at = time.monotonic()
            logger.warning(
                "Calls of result() go on waiting, but the store is in trouble: %s", error
            )


class _Batch:
    def __init__(self, *ids: int) -> None:
        self.ids = set(ids)
        self.has_begun = False
        self.answer: dict[int, JobLookup] | StoreError | None = None


class _SharedLookups:
    """Lets the lookups that queue up on a store's thread share a transaction. For any thread."""

    def __init__(self) -> None:
        self._next = _Batch()

    def look_for(self, id: int) -> Callable[[Store], JobLookup]:
        """Work for the store's thread, whose answer is read after this call."""
        batch = self._next
        batch.ids.add(id)
        if batch.has_begun:  # Asked second, so an id that came too late is never taken as read.
            batch = _Batch(id)
        return partial(self._read, batch, id)

    def _read(self, batch: _Batch, id: int, store: Store) -> JobLookup:
        if batch.answer is None:
            if self._next is batch:
                self._next = _Batch()
            batch.has_begun = True
            try:
                batch.answer = store.read(partial(look_up, ids=batch.ids.copy(), args="none"))
            except StoreError as error:  # Or each in turn would wait for a store that is down.
                batch.answer = StoreError(*error.args)
        if isinstance(batch.answer, StoreError):
            raise StoreError(*batch.answer.args)
        return batch.answer[id]


def conclude(id: int, lookup: JobLookup, seen: Row | None, tasks: TaskRegistry) -> Any:
    """Return or raise what `result` does for a job that is no longer live."""
    row, run = lookup
    known = row or run or seen
    if (state := lookup.ending(seen)) is None or known is None:
        raise no_such_job(id)
    is_by_run = run is not None and run.is_final
    if state == "succeeded":
        return tasks.result_of(run) if run is not None and is_by_run else None
    if state == "expired" and not is_by_run:
        raise JobExpiredError(f"stored job {id} ({known.name!r}) had no slot left")
    error = row.last_error if row is not None and row.state == "failed" else run and run.error
    raise error_of_ending(id, known.name, state, error)


def error_of_ending(id: int, name: str, state: str, error: str | None) -> AiodeferError:
    """What `result` raises for a job that has ended in this state, other than by success."""
    job = f"stored job {id} ({name!r})"
    if state == "expired":
        return JobExpiredError(f"{job} was later than its max_lateness")
    if state == "failed":
        return JobFailedError(f"{job} has failed: {error or 'its error was not kept'}")
    return JobCancelledError(
        f"{job} was cancelled, replaced or deleted; or a 0.1 worker ran it, and left no record"
    )


def no_such_job(id: int) -> LookupError:
    return LookupError(
        f"the store has no job with the id {show(id)}; it never had one, the job was removed "
        "before it ran, or its runs are no longer in the history"
    )


def _timed_out(id: int, row: Row | None, seconds: float) -> TimeoutError:
    if row is None:
        return TimeoutError(
            f"the store has not told within {seconds:g} s whether job {show(id)} has ended; check "
            "the database, then ask again"
        )
    return TimeoutError(
        f"stored {row.subject} is still {row.state} after {seconds:g} s, and goes on; ask again, "
        "or see why it waits with explain()"
    )

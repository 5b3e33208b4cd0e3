"""`result`: waiting for the end of a stored job, with any number of other waiters."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from threading import RLock
from typing import Any

import anyio

from aiodefer._checks import show
from aiodefer._clock import Activity, VirtualClock, to_clock
from aiodefer._errors import AiodeferError, JobCancelledError, JobExpiredError
from aiodefer._log import logger
from aiodefer._options import Keeper
from aiodefer._runtime import Signal, call_on_loops, new_host
from aiodefer._state.attempt import CURRENT_ATTEMPT

from ._rules.requests import Change
from ._rules.row import Row
from ._rules.rowset import RowSet
from ._rules.runs import JobLookup
from ._store.base import Store, StoreError
from ._store.reads.jobs import live_ids, look_up
from ._store.thread import StoreThread
from ._tasks import TaskRegistry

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


class ResultWaiter:
    """One call of `result`. A virtual clock waits for it, and does not leap past its timeout."""

    def __init__(self, id: int, deadline: float) -> None:
        self.id = id
        self.deadline = deadline
        self.host = new_host()
        self.signal = Signal()
        self.must_look = True
        self.is_asleep = False
        self.has_slept = False  # So its job had not ended when it first looked.
        self.is_unmarked = False  # The store refused its mark, so it tries again after each poll.
        self._attempt = CURRENT_ATTEMPT.get()

    def poke(self) -> None:
        self.must_look = True
        self.signal.set()

    async def sleep(self, seconds: float) -> None:
        """Wait for a poke, for at most this many real seconds."""
        self.is_asleep = self.has_slept = True
        await self.signal.wait_for(seconds)
        self.is_asleep = False
        self.signal = Signal()  # A poke that set only the old one has left its flag.

    def is_own_run(self, row: Row) -> bool:
        """Whether the waiter is inside the very attempt that this row is claimed for."""
        attempt = self._attempt
        if attempt is None or attempt.is_over or (keeper := attempt.options.keeper) is None:
            return False
        return row.is_leased and keeper.subject == row.subject

    def is_idle(self) -> bool:
        return self.is_asleep and not self.must_look

    def next_deadline(self) -> float:
        return self.deadline

    def active_runs(self) -> Collection[Activity]:
        return ()

    def blocked_runs(self) -> Collection[Activity]:
        return () if self._attempt is None else (self._attempt,)


# The waiters under their job's id, and under the keeper of any run that they are in. So finding a
# few costs the same beside any number.
# A job's end is told to every scheduler's waiters: a virtual clock would not wait for their polls.
# A waiter for the same id in another store only looks in vain.
_index: dict[object, set[ResultWaiter]] = {}
_index_lock = RLock()  # The collector may close an abandoned waiter while this is held.


@contextmanager
def _indexed(key: object, waiter: ResultWaiter) -> Iterator[None]:
    with _index_lock:
        (waiters := _index.setdefault(key, set())).add(waiter)
    try:
        yield
    finally:
        with _index_lock:
            waiters.discard(waiter)
            if not waiters:
                _index.pop(key, None)


def notify_waiters(ids: Iterable[int]) -> None:
    """Have the waiters for these jobs look at the store. From any thread."""
    if _index and (waiters := [waiter for id in ids for waiter in tuple(_index.get(id, ()))]):
        for waiter in waiters:
            waiter.must_look = True
        call_on_loops((waiter.host, waiter.poke) for waiter in waiters)


def is_awaiting_result(keeper: Keeper) -> bool:
    """Whether the stored run that `keeper` stands for is waiting in `result`."""
    return any(waiter.has_slept for waiter in tuple(_index.get(keeper, ())))


def _forget_waiters() -> None:
    # Their loops are the parent's, and so are the pipes that would wake them.
    global _index, _index_lock
    _index, _index_lock = {}, RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_waiters)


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
        waiter = ResultWaiter(id, self._monotonic() + seconds)
        with ExitStack() as stack:
            stack.enter_context(_indexed(id, waiter))
            if (attempt := CURRENT_ATTEMPT.get()) is not None:
                stack.enter_context(_indexed(attempt.options.keeper, waiter))
            if isinstance(self._clock, VirtualClock):
                stack.callback(self._clock._follow(waiter))
            stack.callback(self._newcomers.pop, waiter, None)
            stack.callback(self._waiters.discard, waiter)
            return await self._wait(waiter, seconds)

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

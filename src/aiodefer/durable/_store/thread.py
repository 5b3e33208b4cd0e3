"""The thread that talks to a store, so that no event loop waits for a database.

Whatever changes queue up during one commit go into the next, together. Whatever callers have
committed to the outbox is settled before any of them, and before any other work.
"""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from math import inf
from typing import Any, Generic, Literal, TypeAlias, TypeVar, cast

from aiodefer._errors import KeyConflictError
from aiodefer._lock import new_lock
from aiodefer._log import logger
from aiodefer._runtime import Host, Signal, call_on_loops, new_host
from aiodefer.durable._rules.requests import Change, Enqueue
from aiodefer.durable._rules.rowset import WAKE_ALL

from .base import PATIENCE, RejectedError, Store, StoreError, UnsettledError
from .transactions import commit_changes

T = TypeVar("T")

Work: TypeAlias = Change[T] | Callable[[Store], T]

_MAX_BATCH = 500
_MAX_BATCH_CHARACTERS = 4_000_000
# Longer than every timeout of the stores: it is for a server that has frozen, timeouts and all.
_CALL_TIMEOUT = 6 * PATIENCE
# A store that is catching up gets this many times that patience.
_MAX_TIMEOUTS = 20
# How long the thread and its connection stay after a call, unless something holds them.
_LINGER = 1.0


class Call(Generic[T]):
    """One piece of work, and later its answer."""

    def __init__(self, work: Work[T], on_done: Callable[[], None] | None = None) -> None:
        self.work = work
        self.on_done = on_done
        self.waiter: tuple[Host, Callable[[], None]] | None = None
        self.answer: T | Exception | None = None
        self.is_done = False
        self.is_withdrawn = False

    def result(self) -> T:
        if isinstance(self.answer, Exception):
            raise self.answer
        return cast(T, self.answer)


class StoreThread:
    """Does work on one store, in order. Any thread may call its methods."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._reset()
        _threads.add(self)

    def _reset(self) -> None:
        self._lock = new_lock()  # Ctrl-C can land inside a condition's own `__enter__`.
        self._changed = threading.Condition(self._lock)
        self._queue: deque[Call[Any]] = deque()
        self._urgent: deque[Call[Any]] = deque()
        self._delayed: dict[Callable[[Store], None], float] = {}  # With when each is due.
        self._holders: set[object] = set()
        self._has_thread = False
        self._is_busy = False
        self._linger = _LINGER
        self._behind_at = -inf  # When a part of the outbox was last left unsettled.
        self._warned_at = -inf

    def hold(self, holder: object) -> None:
        """Stay connected between calls, until `let_go(holder)`."""
        with self._lock:
            self._holders.add(holder)

    def let_go(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            self._linger = 0
            self._changed.notify()

    def is_idle(self) -> bool:
        return not (self._has_work() or self._is_busy)

    def submit(self, call: Call[Any], *, urgent: bool = False) -> None:
        """Queue a call. An urgent call waits for one batch at most, however many are queued."""
        with self._lock:
            if self._start_thread():
                (self._urgent if urgent else self._queue).append(call)
                self._changed.notify()
                return
            # As in `atexit`, on some Pythons. To hold up the caller beats losing its job.
            while not self._run([call]):
                pass
            self.store.close()

    def call_after(self, seconds: float, work: Callable[[Store], None]) -> None:
        """Do `work` once, at the earliest time that has been asked for it, and drop any error."""
        with self._lock:
            if self._start_thread():
                self._delayed[work] = min(self._delayed.get(work, inf), time.monotonic() + seconds)
                self._changed.notify()

    def _start_thread(self) -> bool:
        """Start the store's thread if need be, and return whether it is running."""
        if not self._has_thread:
            try:
                threading.Thread(target=self._serve, name="aiodefer-store", daemon=True).start()
            except RuntimeError:
                return False
            self._has_thread, self._linger = True, _LINGER
        return True

    async def call(self, work: Work[T], timeout: float | None = None) -> T:
        """Do `work`. It goes ahead, whole, even if the caller is cancelled."""
        call = Call(work)
        host, signal = new_host(), Signal()
        call.waiter = host, signal.set
        self.submit(call)
        timeouts = 1
        try:
            await signal.wait_for(timeout or _CALL_TIMEOUT)
            while not (call.is_done or timeout) and self._may_wait_on(timeouts):
                timeouts += 1
                call.waiter = host, (signal := Signal()).set
                if not call.is_done:  # Or else the old signal may have been told.
                    await signal.wait_for(_CALL_TIMEOUT)
        except BaseException:
            call.on_done = lambda: _log_if_lost(call)
            raise
        return self._collect(call, timeout or timeouts * _CALL_TIMEOUT)

    def call_blocking(self, work: Work[T]) -> T:
        done = threading.Event()
        call = Call(work, done.set)
        self.submit(call)
        timeouts = 1
        while not done.wait(_CALL_TIMEOUT) and self._may_wait_on(timeouts):
            timeouts += 1
        return self._collect(call, timeouts * _CALL_TIMEOUT)

    def call_later(self, work: Work[Any]) -> None:
        """Do `work` with nobody waiting for it."""
        call: Call[Any] = Call(work, lambda: _log_if_lost(call))
        self.submit(call)

    async def disconnect(self, timeout: float) -> None:
        """Finish what is queued and close the connection. The next call makes another."""
        if self._has_thread:
            await self.call(lambda store: store.close(), timeout)

    def _may_wait_on(self, timeouts: int) -> bool:
        """Whether a long wait is for a big migration or a long outbox, and so is no outage."""
        now, is_migrating = time.monotonic(), self.store.is_migrating
        if timeouts >= _MAX_TIMEOUTS or not (is_migrating or now < self._behind_at + PATIENCE):
            return False
        if now >= self._warned_at + _CALL_TIMEOUT:
            self._warned_at = now
            logger.warning(
                "Calls to the store at %s have waited %g s for %s",
                self.store.label,
                timeouts * _CALL_TIMEOUT,
                "its upgrade" if is_migrating else "the requests that transactions have committed",
            )
        return True

    def _collect(self, call: Call[T], timeout: float) -> T:
        if not call.is_done:
            call.is_withdrawn = True
            raise StoreError(
                f"the store at {self.store.label} has not answered in {timeout:g} s; check the "
                "database, then try again"
            )
        return call.result()

    # The rest runs on the store's thread.

    def _serve(self) -> None:
        while self._wait_for_work():
            self._is_busy = True
            if self._urgent:
                self._run([self._urgent.popleft()], is_urgent=True)
            if (batch := self._take_batch()) and not self._run(batch):
                self._queue.extendleft(reversed(batch))
            self._is_busy = False

    def _wait_for_work(self) -> bool:
        with self._lock:
            while not self._queue_delayed() and (self._holders or self._delayed):
                due_at = min(self._delayed.values(), default=None)
                self._changed.wait(due_at and due_at - time.monotonic())
            if not self._has_work():
                self._changed.wait(self._linger)
            if self._has_work() or self._holders or self._delayed:
                return True
        self.store.close()  # It can take a while, so callers must not find the lock held.
        with self._lock:
            self._has_thread = self._has_work() or bool(self._delayed)
            return self._has_thread

    def _queue_delayed(self) -> bool:
        """Queue the delayed work that is due, and say whether there is any work."""
        for work, due_at in list(self._delayed.items()):
            if due_at <= time.monotonic():
                del self._delayed[work]
                self._queue.append(Call(work))
        return self._has_work()

    def _has_work(self) -> bool:
        return bool(self._queue or self._urgent)

    def _take_batch(self) -> list[Call[Any]]:
        """The changes at the front of the queue, or else one piece of other work."""
        batch: list[Call[Any]] = []
        characters = 0
        while self._queue and len(batch) < _MAX_BATCH and characters < _MAX_BATCH_CHARACTERS:
            work = self._queue[0].work
            if batch and not (isinstance(work, Change) and isinstance(batch[0].work, Change)):
                break
            if not (call := self._queue.popleft()).is_withdrawn:
                batch.append(call)
                characters += len(work.args) if isinstance(work, Enqueue) else 0
        return batch

    def _run(self, batch: list[Call[Any]], *, is_urgent: bool = False) -> bool:
        """Run a batch. False if it must run again, because a part of a long outbox went first."""
        answers = self._answer_after_outbox([call.work for call in batch], is_urgent)
        if answers is None:
            return False
        for call, answer in zip(batch, answers, strict=True):
            call.answer, call.is_done = answer, True
            if call.on_done is not None:
                call.on_done()
        call_on_loops(call.waiter for call in batch if call.waiter is not None)
        return True

    def _answer_after_outbox(self, works: list[Any], is_urgent: bool) -> list[Any] | None:
        """Settle a part of the outbox, then answer the calls.

        None if they must wait for the rest. Urgent work never waits, because leases cannot.
        """
        answers = self._answer(works, outbox="unknown")
        if not isinstance(answers[0], UnsettledError):
            return answers
        [is_settled] = self._answer([self._settle], outbox="behind")
        if isinstance(is_settled, Exception):
            return _for_each(works, is_settled)
        if is_settled or is_urgent:
            return self._answer(works, outbox="settled" if is_settled else "behind")
        return None

    def _settle(self, store: Store) -> bool:
        if not (is_settled := store.settle_outbox()):
            self._behind_at = time.monotonic()
            store.on_wake(WAKE_ALL)  # A worker can claim nothing meanwhile, so it may help.
        return is_settled

    def _answer(
        self, works: list[Any], *, outbox: Literal["unknown", "settled", "behind"]
    ) -> list[Any]:
        """Do the calls' work.

        Entries in the outbox that were not expected are an `UnsettledError`.
        """
        self.store.outbox = outbox
        try:
            if not isinstance(works[0], Change):
                return [works[0](self.store)]
            return commit_changes(self.store, works)
        except Exception as error:
            if not isinstance(error, RejectedError) or len(works) == 1:
                return _for_each(works, error)
        # Any one call may be what the database refused, and must fail alone. The calls would not
        # have come so far before the outbox.
        return [self._answer([work], outbox="settled")[0] for work in works]


def _for_each(works: list[Any], error: Exception) -> list[Any]:
    if isinstance(error, StoreError):
        # New errors, with no way back to the driver's, whose frames hold the password.
        copies = [StoreError(*error.args) for _ in works]
        for each in copies:
            each._is_rejection = isinstance(error, RejectedError)
        return copies
    return [error] * len(works)


def _log_if_lost(call: Call[Any]) -> None:
    work, answer = call.work, call.answer
    if isinstance(work, Enqueue) and isinstance(answer, StoreError | KeyConflictError):
        logger.warning(
            "Could not store a job of task %r, and no caller knows: %s", work.name, answer
        )


_threads: weakref.WeakSet[StoreThread] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    # The threads did not come along, and what was queued is the parent's to commit.
    for thread in _threads:
        thread._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)

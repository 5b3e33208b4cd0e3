"""Who waits for a job to end, or for all of them."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from aiodefer._callbacks import THREAD, Place, is_fatal
from aiodefer._log import logger
from aiodefer._runtime import BaseSignal, Signal

from .attempt import CURRENT_ATTEMPT, Attempt
from .job import Job
from .states import PENDING


class Waiters:
    """Tasks on any loop, and futures. Kept here, so that a job nobody awaits pays nothing.

    A waiter signs up and then checks its condition; a notifier changes the condition and then
    looks for waiters. One of them always sees the other.
    """

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._lock = lock
        self._blocked: dict[object, tuple[Attempt, Callable[[], bool]]] = {}
        # For each pool, the runs that hold a place while they await a job that needs one too.
        self._awaited: dict[Place, dict[Attempt, Job[Any]]] = {place: {} for place in Place}
        self._has_warned = False
        self._settling: set[Future[Any]] = set()
        self.signals: dict[object, dict[BaseSignal, None]] = {}  # The inner dict keeps order.
        self.futures: dict[Job[Any], Future[Any]] = {}

    async def wait(self, subject: object, is_done: Callable[[], bool]) -> None:
        """Wait until `is_done()`, checking whenever `subject` is notified."""
        while not is_done():
            signal = Signal()
            with self._lock:
                waiting = self.signals.setdefault(subject, {})
                waiting[signal] = None
            try:
                if not is_done():
                    with self.blocked_until(subject, is_done):
                        await signal.wait()
            finally:
                with self._lock:
                    del waiting[signal]
                    if not waiting:
                        self.signals.pop(subject, None)

    def future(self, job: Job[Any]) -> Future[Any]:
        future: Future[Any] = _JobFuture(self, job)
        future.set_running_or_notify_cancel()
        if job._has_ended():
            _settle(future, job)
            return future
        with self._lock:
            future = self.futures.setdefault(job, future)
        if job._has_ended():
            self.notify_ended(job)
        return future

    def notify(self, subject: object) -> None:
        with self._lock:
            signals = list(self.signals.get(subject, {}).copy())
        for signal in signals:
            signal.set()

    def notify_ended(self, job: Job[Any]) -> None:
        if job in self.signals:
            self.notify(job)
        if (roster := job._options.roster) in self.signals:
            self.notify(roster)
        with self._lock:
            if (
                (future := self.futures.get(job)) is None
                or future in self._settling
                or future.done()
            ):
                return
            self._settling.add(future)
        try:
            _settle(future, job)
        except BaseException as error:  # A future contains only its callbacks' ordinary errors.
            if is_fatal(error):
                raise
            logger.exception("a callback of the future of %s failed", job._subject())
        finally:
            self._settling.discard(future)
            if future.done():  # Otherwise an exit came first, and the stop does it again.
                self.futures.pop(job, None)

    def notify_all_ended(self) -> None:
        for job in [*self.futures.copy(), *self.signals.copy()]:
            if isinstance(job, Job) and job._has_ended():
                self.notify_ended(job)

    @contextmanager
    def blocked_until(self, subject: object, is_done: Callable[[], bool]) -> Iterator[None]:
        """Note that the calling run, if there is one, can do nothing until `is_done()`."""
        if (attempt := CURRENT_ATTEMPT.get()) is None:
            yield
            return
        self._blocked[token := object()] = attempt, is_done
        try:
            if isinstance(subject, Job):
                self._warn_of_standstill(attempt, subject)
            yield
        finally:
            del self._blocked[token]
            self._awaited[attempt.options.place].pop(attempt, None)

    def _warn_of_standstill(self, attempt: Attempt, job: Job[Any]) -> None:
        pool, place = attempt.pool, attempt.options.place
        is_same_pool = job._options.owner is attempt.options.owner and job._options.place is place
        if self._has_warned or pool is None or not is_same_pool:
            return
        awaited = self._awaited[place]
        awaited[attempt] = job
        if len(awaited) >= pool.limit and all(
            each._state is PENDING for each in awaited.copy().values()
        ):
            self._has_warned = True
            logger.warning(
                "The scheduler's %s of %d is used up by runs that wait for the result() of a job "
                "which has no room to start, so it stands still; raise that limit, or call the "
                "job's function directly",
                "max_threads" if place is THREAD else "max_concurrency",
                pool.limit,
            )

    def blocked_attempts(self) -> list[Attempt]:
        """The runs, of any scheduler, that a virtual clock need not wait for."""
        return [attempt for attempt, is_done in self._blocked.copy().values() if not is_done()]


def _settle(future: Future[Any], job: Job[Any]) -> None:
    if (error := job._error) is None:
        future.set_result(job._outcome)
    else:
        future.set_exception(error)


class _JobFuture(Future[Any]):
    def __init__(self, waiters: Waiters, job: Job[Any]) -> None:
        super().__init__()
        self._job = job
        self._job_waiters = waiters

    def result(self, timeout: float | None = None) -> Any:
        with self._job_waiters.blocked_until(self._job, self.done):
            return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with self._job_waiters.blocked_until(self._job, self.done):
            return super().exception(timeout)

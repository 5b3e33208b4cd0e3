"""The one door for a layer that keeps its jobs elsewhere, and only needs attempts carried out.

It gets the scheduler's tasks, threads, timeouts, `on_error` and stop, and nothing of its timers.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from enum import Enum
from math import inf
from threading import get_ident
from typing import Any, NamedTuple

from aiodefer._callbacks import THREAD, place_of
from aiodefer._clock import Clock
from aiodefer._log import Subject
from aiodefer._options import Keeper, KeptDetails
from aiodefer._policy.snooze import snooze_in
from aiodefer._state.admission import admit_kept
from aiodefer._state.attempt import CURRENT_ATTEMPT, Attempt, new_attempt
from aiodefer._state.job import Job, OwnedOptions, new_job
from aiodefer._state.requests import Requests
from aiodefer._state.run import Run, run_of
from aiodefer._state.states import FAILED
from aiodefer._state.table import JobTable
from aiodefer.timers._heap import HeapTimeline

from .error_handlers import OnError
from .lifecycle import Lifecycle
from .middleware import Middleware
from .session import NO_DRAIN, SessionSettings


class Ending(Enum):
    SUCCEEDED = "it returned a value"
    FAILED = "it raised or timed out"
    EXITED = "it raised KeyboardInterrupt or SystemExit on the loop, which is now ending"
    SNOOZED = "it raised a `Snooze`, which is the error"
    NEVER_BEGAN = "it was cut short before its callback was called"
    INTERRUPTED = "`interrupt` or a stop cut it short"
    CANCELLED = "the user's own code cut it short, through `current_run().job`"


class AttemptResult(NamedTuple):
    ending: Ending
    value: object = None
    error: Exception | None = None


_CANCELLED = AttemptResult(Ending.CANCELLED)
_RETURNED_NONE = AttemptResult(Ending.SUCCEEDED)


class _KeptOptions(OwnedOptions):
    """The options of a kept attempt. Its keeper has checked them, and applies most rules itself."""

    __slots__ = ()

    key = retry = max_lateness = limit = group = tag = line = roster = None
    is_plain = is_key_alone = False
    priority = 0
    on_stop = "drop"  # The job goes back to its keeper, so it is no loss.

    __init__ = object.__init__


class _KeptRequests(Requests):
    """The owner of one runner's jobs."""

    home: object


def current_home() -> object:
    """The `home` of the runner whose attempt or `on_error` the caller is part of, or None."""
    owner = None if (attempt := CURRENT_ATTEMPT.get()) is None else attempt.options.owner
    return owner.home if isinstance(owner, _KeptRequests) else None


class KeptAttempt(Keeper, ABC):
    """One attempt, as its keeper sees it."""

    __slots__ = ("_has_begun", "_job", "_result", "number", "run")

    def __init__(self, number: int) -> None:
        self.number = number
        self.run: Run | None = None  # Until `result`, if `admit` was asked for it.
        self._has_begun = False
        self._job: Job[Any] | None = None
        self._result = _CANCELLED

    @abstractmethod
    def is_allowed(self) -> bool:
        """Asked last thing before the callback, in its task or thread."""

    def interrupt(self) -> bool:
        """From any thread. False if it has ended already."""
        if self._job is None or self._job._has_ended():
            return False
        self.note_stop()
        return self._job.cancel(interrupt=True)

    def result(self) -> AttemptResult:
        """Only once `note_vacated` has been called."""
        self._job = self.run = None  # They lead back here.
        is_unrun = not self._has_begun and self._result.error is None
        return AttemptResult(Ending.NEVER_BEGAN) if is_unrun else self._result

    def may_begin(self) -> bool:
        self._has_begun = self.is_allowed()
        return self._has_begun

    def note_success(self, value: object) -> None:
        self._result = _RETURNED_NONE if value is None else AttemptResult(Ending.SUCCEEDED, value)

    def note_failure(self, error: Exception, *, is_exit: bool) -> None:
        if (snooze := snooze_in(error)) is not None:
            self._result = AttemptResult(Ending.SNOOZED, None, snooze)
        else:
            self._result = AttemptResult(Ending.EXITED if is_exit else Ending.FAILED, None, error)

    def note_stop(self) -> None:
        if self._result.ending is Ending.CANCELLED:
            self._result = AttemptResult(Ending.INTERRUPTED)


class _Reported(KeptAttempt):
    """Stands for an attempt that is over, during its `on_error`."""

    def __init__(self, subject: Subject, due_at: datetime) -> None:
        super().__init__(subject.attempt or 1)
        self._due_at = due_at
        self._subject = subject

    @property
    def subject(self) -> Subject:
        return self._subject

    def describe(self) -> KeptDetails:
        return KeptDetails(self._due_at, self._due_at)

    def is_allowed(self) -> bool:
        return False


class AttemptRunner:
    """Good for one start. Its owner limits how many attempts there are, so each begins at once.

    Args:
        after_runs: Awaited in the stop once the attempts are over. Until it returns, failures can
            still be reported, and they get at least a second more.
        home: What `current_home` gives inside the attempts.
    """

    def __init__(
        self,
        clock: Clock,
        after_runs: Callable[[], Awaitable[None]],
        middleware: tuple[Middleware, ...],
        home: object,
    ) -> None:
        self._table = table = JobTable(clock)
        self._requests = requests = _KeptRequests(table)
        requests.home = home
        settings = SessionSettings(inf, inf, None, HeapTimeline(), middleware, after_runs)
        self._lifecycle = Lifecycle(table, requests, inf, settings)

    async def open(self) -> None:
        await self._lifecycle.enter_block()

    async def stop(self, timeout: float) -> None:
        """As `Scheduler.stop`, from any task. `NO_DRAIN` cancels."""
        await self._lifecycle.stop(timeout)

    async def close(self) -> None:
        """On trio, in the task that called `open`."""
        await self._lifecycle.leave_block(NO_DRAIN)

    def prepare(
        self,
        keeper: KeptAttempt,
        name: str,
        callback: Callable[..., Any],
        args: tuple[Any, ...],
        timeout: float | None,
    ) -> Job[Any]:
        """Build the job for one attempt. Nothing comes of the job until it is admitted."""
        options = _KeptOptions()
        options.owner, options.keeper = self._requests, keeper
        options.name, options.timeout, options.place = name, timeout, place_of(callback, None)
        job = keeper._job = new_job(callback, args, None, options, None, self._table.monotonic())
        return job

    def admit(self, jobs: Sequence[Job[Any]], *, wants_runs: bool) -> list[Attempt]:
        """Accept prepared jobs on the loop, or none if it is stopping. `start` must follow."""
        if (session := self._lifecycle.session) is None:
            return []
        attempts = admit_kept(self._table, jobs, session.runner)
        for attempt in attempts:
            keeper: Any = attempt.options.keeper
            attempt.number = keeper.number
            if wants_runs:
                keeper.run = run_of(attempt)
        return attempts

    def start(self, attempts: Sequence[Attempt]) -> None:
        """Start admitted attempts, in this order."""
        assert self._lifecycle.session is not None
        runner = self._lifecycle.session.runner
        for attempt in attempts:
            if attempt.options.timeout is not None:  # An earlier run may have blocked the loop.
                attempt.started_at = self._table.monotonic()
            try:
                runner.start(attempt)
            except Exception as error:  # From a task factory, for example.
                runner.finish(attempt, None, error)
            if attempt.options.timeout is not None or attempt.options.place is THREAD:
                self._table.inbox.ring_from_loop()

    def report(
        self, on_error: OnError, subject: Subject, due_at: datetime, job: object, error: Exception
    ) -> bool:
        """Call `on_error(job, error)` as a scheduler would. False if it is too late for that."""
        session = self._lifecycle.session
        if session is None or session.report is not None or session.host.thread != get_ident():
            return False
        keeper = _Reported(subject, due_at)
        failed = self.prepare(keeper, subject.name, on_error, (), None)
        keeper._job = None  # Nothing interrupts it, and a cycle would outlast the report.
        failed._state = FAILED
        attempt = new_attempt(failed, failed, failed._deadline, session.runner)
        attempt.number = keeper.number
        session.handlers.report(on_error, attempt, job, error)
        return True

"""Calling tasks and `on_error` on the core. Nothing else in the worker knows how that is done."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, Literal, NamedTuple

from aiodefer._callbacks import THREAD, contain, is_fatal
from aiodefer._clock import Clock
from aiodefer._errors import JobCancelledError, SchedulerClosedError
from aiodefer._job import Job
from aiodefer._policy.timescales import to_datetime
from aiodefer._scheduler import Scheduler
from aiodefer._work import OPEN
from aiodefer.durable._rules.claims import Outcome
from aiodefer.durable._rules.row import Row
from aiodefer.durable._tasks import RegisteredTask


class TaskCallEnd(NamedTuple):
    """`SUCCEEDED`, `INTERRUPTED`, `LAPSED` if it raised an exit, or `FAILED` with an error."""

    outcome: Outcome
    error: Exception | None = None
    may_retry: bool = True


class TaskCall:
    """One attempt at a stored job."""

    def __init__(self, job: Job[Any]) -> None:
        self._job = job
        self._was_interrupted = False

    def interrupt(self) -> bool:
        """False if it has ended already."""
        self._was_interrupted = True
        return self._job.cancel(interrupt=True)

    def end(self) -> TaskCallEnd:
        """How it ended. Only once its `on_end` has been called."""
        job = self._job
        if job.state == "succeeded":
            return TaskCallEnd(Outcome.SUCCEEDED)
        if job.state == "failed" and (error := job._error) is not None:
            if _has_ended_the_program(job, error):
                return TaskCallEnd(Outcome.LAPSED)  # Ctrl-C lands in whichever task is running.
            return TaskCallEnd(Outcome.FAILED, error)
        if self._was_interrupted or job._ledger.phase is not OPEN:
            return TaskCallEnd(Outcome.INTERRUPTED)
        # Neither the worker nor a stop did this. Released, it would do the same for ever.
        error = JobCancelledError(
            "the run was interrupted through current_run().job, which stands for one attempt; "
            "to end a stored job, call `await jobs.cancel(key)` and return"
        )
        return TaskCallEnd(Outcome.FAILED, error, may_retry=False)


class TaskCaller:
    """Good for one start."""

    def __init__(self, max_threads: int, clock: Clock | None) -> None:
        # The worker limits its claims, so whatever is claimed must find a slot at once.
        self._tasks = Scheduler(
            max_concurrency=None,
            max_threads=max_threads,
            max_pending=None,
            clock=clock,
            on_error=lambda job, error: None,  # Only the store knows whether a failure is final.
        )
        # Apart from the tasks, because it must still accept failures while they drain.
        self._handlers = Scheduler(max_concurrency=None, max_pending=None, clock=clock)

    async def open(self, contexts: AsyncExitStack) -> None:
        await contexts.enter_async_context(self._handlers)
        await contexts.enter_async_context(self._tasks)

    def start(
        self, claim: Row, task: RegisteredTask, args: tuple[Any, ...], on_end: Callable[[], None]
    ) -> TaskCall | None:
        """None if the loop is shutting down.

        `on_end` is called once, from any thread, when none of the task's code is still running.
        """
        try:
            job = self._tasks._run_now(
                task.function,
                args,
                name=task.name,
                key=claim.key,
                timeout=task.timeout,
                attempt=claim.attempts,
                due_at=to_datetime(claim.due_at),
                on_vacate=lambda job: on_end(),
            )
        except SchedulerClosedError:
            return None
        return TaskCall(job)

    def call_handler(self, handler: Callable[..., object], job: object, error: Exception) -> bool:
        """Call `on_error` on the loop, from any thread. False if it is too late for that."""
        try:
            self._handlers.schedule_threadsafe(0, handler, job, error, inline=True)
        except SchedulerClosedError:
            return False
        return True

    async def stop_tasks(self, mode: Literal["drain", "cancel"], timeout: float | None) -> None:
        await self._tasks.stop(mode, timeout)

    async def stop_handlers(self, timeout: float | None) -> None:
        await self._handlers.stop("drain", timeout)


def _has_ended_the_program(job: Job[Any], error: Exception) -> bool:
    """Whether `error` is the core's wrapper around an exit that was raised on the loop."""
    cause = error.__cause__
    return (
        cause is not None
        and is_fatal(cause)
        and job._options.place is not THREAD
        and error.args == contain(cause, job.name).args
    )

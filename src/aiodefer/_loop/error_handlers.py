"""Telling the user about a failure: `on_error`, or else the log."""

from collections.abc import Awaitable, Callable
from contextvars import copy_context
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, TypeAlias

from aiodefer._callbacks import discard, fatal_part, is_fatal
from aiodefer._log import logger
from aiodefer._runtime import Host
from aiodefer._state.attempt import CURRENT_ATTEMPT, Attempt, stand_in_for
from aiodefer._state.progress import Progress
from aiodefer._state.states import OPEN
from aiodefer._state.table import JobTable

# Of a `Job`, or of whatever stands for one in a layer above.
OnError: TypeAlias = Callable[[Any, Exception], object]


@dataclass
class _Report:
    error: Exception
    awaitable: Awaitable[Any] | None = None  # What the handler returned, until it is awaited.


class ErrorHandlers:
    """A call of `on_error` is an attempt of its own, which holds no key and no place in a pool.

    So a drain waits for it, and it may schedule follow-ups or call `stop`. If it does not return
    normally, the error that it was given goes to the log after all.
    """

    def __init__(self, table: JobTable, progress: Progress, host: Host) -> None:
        self._table = table
        self._progress = progress
        self._host = host
        self.calls: dict[Attempt, _Report] = {}

    def report(
        self, on_error: OnError | None, failed: Attempt, job: object, error: Exception
    ) -> None:
        """Report that `failed`, which users know as `job`, has failed for good."""
        if on_error is None:
            logger.error("%s failed", failed.subject, exc_info=error)
            self._progress.note_reported(failed)
            return
        call = stand_in_for(failed)
        report, context = _Report(error), copy_context()
        context.run(CURRENT_ATTEMPT.set, call)
        try:
            self.calls[call] = report
            returned = context.run(on_error, job, error)
            if isawaitable(returned):
                report.awaitable = returned
                task = self._host.spawn(self._await_handler, call, context, "aiodefer on_error")
                call.task = None if call.is_over else task
                return
        except BaseException as raised:
            self._finish(call, raised)
        else:
            self._finish(call, None)

    def interrupt_all(self) -> None:
        """Cancel the handlers that a stop cannot wait for any longer."""
        for call in list(self.calls):
            if call.is_stopping or call.is_interrupted:
                continue
            call.is_interrupted = True
            if call.task is not None and call.is_in_task and not self._host.is_dead():
                self._host.cancel(call.task)
            else:
                self._finish(call, RuntimeError("the scheduler stopped first"))

    async def _await_handler(self, call: Attempt) -> None:
        if (report := self.calls.get(call)) is None or (awaitable := report.awaitable) is None:
            return
        call.is_in_task, report.awaitable = True, None
        if call.job._has_ended():
            self._table.waiters.notify_ended(call.job)  # A slow handler holds up no waiter.
        try:
            await awaitable
        except BaseException as raised:
            self._finish(call, raised)
        else:
            self._finish(call, None)

    def _finish(self, call: Attempt, raised: BaseException | None) -> None:
        if (report := self.calls.pop(call, None)) is None:
            return
        discard(report.awaitable)
        call.is_over, call.task, call.run = True, None, None
        if raised is not None:
            logger.error("%s failed", call.subject, exc_info=report.error)
            if is_fatal(raised):
                self._host.propagate(fatal_part(raised))
            elif not call.is_interrupted:
                logger.error("on_error failed for %s", call.subject, exc_info=raised)
        self._progress.note_reported(call)
        if self._table.phase is not OPEN or call.is_stopping:
            self._progress.note_task_end()

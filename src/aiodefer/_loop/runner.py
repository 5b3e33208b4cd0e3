"""One attempt, from its admission to its end: in a task, in a thread or inline."""

from collections.abc import Awaitable
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from math import inf
from threading import get_ident
from typing import Any

from anyio.lowlevel import checkpoint

from aiodefer._callbacks import INLINE, TASK, THREAD, discard
from aiodefer._checks import show
from aiodefer._policy.limit import rank_of
from aiodefer._runtime import Host, is_loop_running
from aiodefer._state.attempt import CURRENT_ATTEMPT, Attempt, Executor
from aiodefer._state.groups import Continuation, Pool
from aiodefer._state.progress import Progress
from aiodefer._state.states import OPEN
from aiodefer._state.table import JobTable
from aiodefer.timers._heap import HeapTimeline
from aiodefer.timers._timeline import disarm

from .middleware import Middleware, await_within, call_within
from .outcomes import Outcomes, log_late_error
from .threads import SyncCall, Threads, call_sync

_TASK_NAME = "aiodefer run"


@dataclass(eq=False, repr=False)
class Runner(Executor):
    _table: JobTable
    _progress: Progress
    _host: Host
    _outcomes: Outcomes
    _middleware: tuple[Middleware, ...]
    task_pool: Pool
    thread_pool: Pool

    def __post_init__(self) -> None:
        self._timeouts_armed = 0
        self._cancelled: set[Attempt] = set()
        # Only a `Group` ever waits for the pool of inline runs.
        self.pools = {TASK: self.task_pool, THREAD: self.thread_pool, INLINE: Pool(inf)}
        self.threads = Threads(self._progress, self._table.inbox, self._host, self._take_return)
        self.timeouts: HeapTimeline[Attempt] = HeapTimeline()
        self.attempts: set[Attempt] = set()  # This also keeps their tasks from being collected.
        self.continuations: dict[Attempt, Continuation] = {}  # Until their tasks have begun.

    def start(self, attempt: Attempt) -> None:
        work, options, table = attempt.work, attempt.options, self._table
        if options.timeout is not None:
            self._timeouts_armed += 1
            self.timeouts.arm(attempt, attempt.started_at + options.timeout, self._timeouts_armed)
        # Middleware stays out of the dispatcher's task, which its cancel scopes would cancel.
        if options.place is TASK or (options.place is INLINE and self._middleware):
            self.start_tasks([attempt], self.pools[options.place])
            return
        self.attempts.add(attempt)
        attempt.context = context = Context() if work._context is None else work._context.copy()
        callback = work._callback
        assert callable(callback)
        if self._middleware:
            callback = partial(call_within, self._middleware, attempt, context, callback)
        table.events.deliver()
        if options.place is THREAD:
            attempt.pool = self.thread_pool
            self.thread_pool.free -= 1
            self.threads.submit(SyncCall(attempt, context, callback, work._args))
        else:
            self._take_return(attempt, *context.run(call_sync, attempt, callback, work._args))

    def start_tasks(self, attempts: list[Attempt], pool: Pool) -> None:
        spawn, run_task = self._host.spawn, self._run_task
        self.attempts.update(attempts)
        if self._table.events.undelivered:
            self._table.events.deliver()
        for attempt in attempts:
            work = attempt.work
            attempt.pool = pool
            pool.free -= 1
            if (context := attempt.context) is None:
                context = Context() if work._context is None else work._context.copy()
                attempt.context = context
            task = spawn(run_task, attempt, context, attempt.options.name or _TASK_NAME)
            if not attempt.is_over:  # An eager task may be done already.
                attempt.task = task

    def time_out(self, attempt: Attempt) -> None:
        if not attempt.is_timed_out:
            attempt.is_timed_out = True
            self._cut_short(attempt)

    def interrupt(self, attempt: Attempt) -> None:
        """Cut short an attempt whose job has been cancelled. From any thread."""
        attempt.is_interrupted = True
        if self._host.is_dead():
            self.finish(attempt, None, None)
        elif get_ident() != self._host.thread:
            self._host.call_soon(partial(self.interrupt, attempt))
        else:
            self._cut_short(attempt)

    def lingering(self) -> list[Attempt]:
        """Its attempts whose threads have outlived them. From any thread."""
        return [each for each in self._table.lingering.copy() if each.executor is self]

    def _cut_short(self, attempt: Attempt) -> None:
        if not attempt.is_in_task:
            # It has no task, or one that would end without running any code of ours.
            self.finish(attempt, None, None)
        elif attempt.task is not None and attempt not in self._cancelled:
            self._cancelled.add(attempt)  # Once only, so that the callback's cleanup can finish.
            self._host.cancel(attempt.task)

    async def _run_task(self, attempt: Attempt) -> None:
        """The whole of an attempt's task. Never raises."""
        if attempt.is_over:
            return
        attempt.is_in_task = True
        work = attempt.work
        try:
            if self.continuations and attempt in self.continuations:
                value = await self.continuations.pop(attempt).awaitable
            elif (attempt.options.is_plain and not attempt.is_interrupted) or attempt.may_begin():
                CURRENT_ATTEMPT.set(attempt)
                if self._middleware:
                    value = await await_within(self._middleware, attempt)
                else:
                    value = await work._callback(*work._args)  # type: ignore[operator]
            else:
                value = None
        except BaseException as error:
            if isinstance(error, GeneratorExit) and (self._host.is_dead() or not is_loop_running()):
                return  # The task is being collected, along with its loop.
            if self._host.is_unwinding() and not (attempt.is_interrupted or attempt.is_timed_out):
                # The loop cancelled us and the dispatcher alike. Let the dispatcher go first, so
                # that this counts as an interrupt, and not as a stray cancellation.
                await checkpoint()
            self.finish(attempt, None, error)
        else:
            self.finish(attempt, value, None)
        finally:
            attempt.is_in_task = False  # If an exit has cut `finish` short, the stop repeats it.

    def _take_return(self, attempt: Attempt, value: object, error: BaseException | None) -> None:
        """A sync callback has returned or raised."""
        if attempt.is_over:
            discard(value)
            log_late_error(attempt, error)
        elif value is not None and isawaitable(value):
            self._continue_with(attempt, value)
        else:
            self.finish(attempt, value, error)

    def _continue_with(self, attempt: Attempt, awaitable: Awaitable[Any]) -> None:
        self._leave_pool(attempt)
        continuation = self.continuations[attempt] = Continuation(attempt, awaitable)
        pool = self.task_pool
        if pool.has_room() and not pool.backlog.size:
            self.start_tasks([attempt], pool)
        else:
            rank = rank_of(attempt.options.priority, attempt.deadline)
            pool.backlog.arm(continuation, rank, attempt.work._id)
            self._table.inbox.ring_from_loop()

    def _leave_pool(self, attempt: Attempt) -> None:
        if (pool := attempt.pool) is not None:
            attempt.pool = None
            pool.free += 1
            if pool.backlog.size:
                self._table.inbox.ring_from_loop()

    def finish(self, attempt: Attempt, value: object, error: BaseException | None) -> None:
        """End `attempt` with its callback's value or error, unless it is over already."""
        if attempt.is_over:
            return
        self._leave_pool(attempt)
        if attempt._entry is not None:
            disarm(attempt)
        try:
            if error is None and not (attempt.is_interrupted or attempt.is_timed_out):
                self._progress.succeed(attempt, value)
            else:
                self._finish_badly(attempt, error)
        finally:
            if attempt.is_over:
                # Each of these leads back to the attempt, and a cycle would outlast the job.
                attempt.task = attempt.context = attempt.run = None
                self.attempts.discard(attempt)
        if self._table.phase is not OPEN or attempt.is_stopping:
            self._progress.note_task_end()

    def _finish_badly(self, attempt: Attempt, error: BaseException | None) -> None:
        self._cancelled.discard(attempt)
        if (continuation := self.continuations.pop(attempt, None)) is not None:
            disarm(continuation)
            discard(continuation.awaitable)
        # In the job's context, for the sake of log filters and `on_error`.
        context = Context() if attempt.context is None else attempt.context.copy()
        try:
            context.run(self._outcomes.record_failure, attempt, error)
        except Exception as trouble:
            if attempt.is_over:
                raise
            # Judging an error reads its attributes, which can be properties that raise.
            stand_in = RuntimeError(f"judging the job's error {show(error)} raised {show(trouble)}")
            context.run(self._outcomes.record_failure, attempt, stand_in)
        if attempt.is_in_thread and not self._host.is_dead():
            self.threads.leave_behind(attempt)

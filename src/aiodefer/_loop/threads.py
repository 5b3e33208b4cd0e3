"""Sync callbacks, in anyio's worker threads.

A call of `to_thread` costs far more than most callbacks do, so each call goes on taking waiting
callbacks until there are none. But any callback may block, so none may be left to wait for a busy
thread. Whenever one waits, either a call is on its way to a thread, and will ring the dispatcher
if it finds more than it can take, or else the dispatcher is yet to call `send_for_threads`.
"""

import math
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from threading import Lock, Thread, current_thread
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

import anyio
import anyio.to_thread

from aiodefer._callbacks import INLINE, contain, discard, forget_async_library
from aiodefer._runtime import Host, Task
from aiodefer._state.attempt import CURRENT_ATTEMPT, Attempt
from aiodefer._state.inbox import Inbox
from aiodefer._state.progress import Progress

from .outcomes import log_late_error

OnReturn: TypeAlias = Callable[[Attempt, object, BaseException | None], None]

# How asyncio, trio and anyio say that the calling thread has no loop.
_NO_LOOP = re.compile(r"no (running|current) event loop|async context|any asynchronous event loop")


class SyncCall(NamedTuple):
    attempt: Attempt
    context: Context
    callback: Callable[..., Any]
    args: tuple[Any, ...]


class _ThreadTask:
    """One call of `to_thread`, and the task that awaits it."""

    def __init__(self) -> None:
        self.task: Task | None = None
        self.thread: Thread | None = None
        self.attempt: Attempt | None = None  # The one that it has taken.
        self.busy = Lock()  # Held for as long as it has the thread.

    def delay_exit(self) -> None:
        """Have Python's exit wait for the callback, which no task awaits any longer."""
        # Python would end a daemon thread at exit, and none of its `finally` would run.
        if self.thread is not None and self.thread.daemon and self.busy.locked():
            with suppress(RuntimeError):  # Python is exiting already.
                Thread(target=self.busy.acquire, name="aiodefer-exit", daemon=False).start()


class Threads:
    """Calls `on_return` on the loop with what each callback returned or raised."""

    def __init__(self, progress: Progress, inbox: Inbox, host: Host, on_return: OnReturn) -> None:
        self._progress = progress
        self._inbox = inbox
        self._host = host
        self._on_return = on_return
        self._on_their_way: set[_ThreadTask] = set()
        self._used: WeakSet[Thread] = WeakSet()
        self._left_behind: WeakSet[_ThreadTask] = WeakSet()
        # The pool does the limiting. This only keeps us off anyio's default limiter, which
        # FastAPI's `def` endpoints depend on.
        self._limiter = anyio.CapacityLimiter(math.inf)
        self.waiting: deque[SyncCall] = deque()
        self.returned: deque[tuple[Attempt, object, BaseException | None]] = deque()
        self.tasks: set[_ThreadTask] = set()

    def submit(self, call: SyncCall) -> None:
        """The dispatcher must take a turn afterwards, or be in one."""
        forget_async_library(call.context)
        self.waiting.append(call)

    def send_for_threads(self) -> None:
        if self._on_their_way:
            return
        # As many again as there are: quick callbacks need one, and slow ones soon have one each.
        for _ in range(min(len(self.waiting), len(self.tasks) or 1)):
            self.tasks.add(each := _ThreadTask())
            self._on_their_way.add(each)
            each.task = self._host.spawn(self._await_thread, each, Context(), "aiodefer threads")
            self._host.if_cancelled_early(each.task, partial(self._forget, each))

    def collect(self) -> None:
        while self.returned:
            self._on_return(*self.returned.popleft())

    def leave_behind(self, attempt: Attempt) -> None:
        """Stop awaiting the thread of `attempt`, which has outlived it."""
        for each in self.tasks.copy():
            if each.attempt is attempt and each.task is not None:
                self._left_behind.add(each)
                self._host.cancel(each.task)

    def exiting_threads(self) -> set[Thread]:
        """The worker threads that end with the loop, and that are in no callback."""
        stuck = {each.thread for each in self._left_behind if each.attempt is not None}
        # From 4.17, anyio's threads are daemons that stay for other loops to use.
        return {thread for thread in self._used if thread not in stuck and not thread.daemon}

    async def _await_thread(self, each: _ThreadTask) -> None:
        try:
            await anyio.to_thread.run_sync(
                self._serve, each, abandon_on_cancel=True, limiter=self._limiter
            )
        except Exception as error:  # There is no thread to be had.
            with suppress(IndexError):
                self.returned.append((self.waiting.popleft().attempt, None, error))
        except anyio.get_cancelled_exc_class():
            each.delay_exit()  # `leave_behind` has cancelled this task, or the loop's end has.
        self._forget(each)

    def _forget(self, each: _ThreadTask) -> None:
        self._on_their_way.discard(each)
        self.tasks.discard(each)
        self.collect()  # Here too, since a run that called `stop` outlives the dispatcher.
        self._progress.note_task_end()

    # The rest runs in a worker thread.

    def _serve(self, each: _ThreadTask) -> None:
        each.thread = current_thread()
        self._used.add(each.thread)
        self._on_their_way.discard(each)
        with each.busy:
            while True:
                try:
                    call = self.waiting.popleft()
                except IndexError:
                    return
                # This call may block, and must hold up neither those behind it nor the outcomes.
                if self.waiting or self.returned:
                    self._inbox.ring()
                each.attempt = call.attempt
                is_awaited = self._run(call)
                each.attempt = None
                if not is_awaited:
                    return

    def _run(self, call: SyncCall) -> bool:
        """False if the callback has outlived its attempt."""
        attempt, context, callback, args = call
        if not self._progress.enter_thread(attempt):
            return True  # Whoever cut it short ends it.
        value, error = context.run(call_sync, attempt, callback, args)
        if self._progress.leave_thread(attempt):
            self.returned.append((attempt, value, error))
            return True
        discard(value)
        context.run(log_late_error, attempt, error)
        return False


def call_sync(
    attempt: Attempt, callback: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[object, BaseException | None]:
    """What the callback returns or raises. In the attempt's context, in a thread or inline."""
    CURRENT_ATTEMPT.set(attempt)
    try:
        return (callback(*args) if attempt.may_begin() else None), None
    except BaseException as error:
        if attempt.options.place is INLINE:
            return None, error
        with suppress(BaseException):  # The user's `__str__` can raise anything.
            if isinstance(error, RuntimeError) and _NO_LOOP.search(str(error)):
                # A stored task has no `inline`.
                inline = ", or schedule it with inline=True" * (attempt.options.keeper is None)
                error.add_note(
                    f"Job {attempt.job.name!r} is sync, so it ran in a thread, which has no event "
                    f"loop; make it an `async def`{inline}."
                )
        return None, contain(error, attempt.job.name)

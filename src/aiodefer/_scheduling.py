"""The two calls that make a job, which a scheduler and its scopes have in common."""

import time
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from threading import get_ident
from typing import Any, TypeVar, TypeVarTuple, Unpack, overload

from ._callbacks import MISSING, forget_async_library
from ._intake import Intake, When
from ._loop.lifecycle import Lifecycle
from ._loop.session import NO_DRAIN
from ._options import JobOptions
from ._state.job import Job
from ._state.requests import Requests
from ._state.roster import Roster
from ._state.table import JobTable

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Scheduling:
    """Makes jobs for one scheduler. They belong to `_roster`, if there is one."""

    _table: JobTable
    _requests: Requests
    _intake: Intake
    _lifecycle: Lifecycle
    _roster: Roster | None

    @overload
    async def schedule(
        self,
        when: When,
        callback: Callable[[*Ts], Awaitable[T]],
        /,
        *args: *Ts,
        **options: Unpack[JobOptions],
    ) -> Job[T]: ...

    @overload
    async def schedule(
        self, when: When, callback: Callable[[*Ts], T], /, *args: *Ts, **options: Unpack[JobOptions]
    ) -> Job[T]: ...

    async def schedule(
        self,
        when: When,
        callback: Callable[[*Ts], Any] = MISSING,
        /,
        *args: *Ts,
        **options: Unpack[JobOptions],
    ) -> Job[Any]:
        """Run `callback(*args)` later. Never suspends, and the job outlives its caller.

        A coroutine function runs on the loop, and any other callback in a thread.

        Args:
            when: Seconds or a `timedelta` from now, an aware `datetime`, or a `Debounce`, `Every`,
                `Cron`, `RRule` or `Calendar`.
            callback: What to call. Keyword arguments go through `functools.partial`.
            key: Any hashable. Runs that share a key never overlap.
            on_conflict: If the key has a pending or recurring job: `"error"`, `"replace"` it,
                `"keep"` it and return it, `"queue"` behind it, or `"update"` an equal series.
            name: For logs, reports and `repr`. By default the callback's qualified name.
            timeout: How long each attempt may take.
            retry: A `Retry`.
            max_lateness: A run that would start later than this is dropped, counted and logged.
            inline: Whether a sync callback runs on the loop. By default only methods of the
                loop's own objects do, such as `event.set`.
            on_stop: If a drain finds it not yet due: `"wait"`, `"flush"` or `"drop"`.
            context: The context that each run gets a copy of. By default the caller's.
            limit: A `Limit` that it shares with other jobs.
            priority: From -5 to 5. Of the due jobs that wait for a slot, the higher goes first.
            tag: Any hashable, by which `jobs` finds it among many.

        Raises:
            KeyConflictError: The key is taken, and `on_conflict` is `"error"`.
            SchedulerFullError: `max_pending` jobs are waiting already.
            SchedulerClosedError: The scheduler is stopping or has stopped, or the scope was left.
        """
        session = self._lifecycle.session
        if session is None or session.host.thread != get_ident() or session.host.is_dead():
            return self.schedule_threadsafe(when, callback, *args, **options)
        job = self._intake.register(
            when, callback, args, options, copy_context(), session.file, self._roster
        )
        if self._table.events.undelivered:
            self._table.events.deliver()
        return job

    @overload
    def schedule_threadsafe(
        self,
        when: When,
        callback: Callable[[*Ts], Awaitable[T]],
        /,
        *args: *Ts,
        **options: Unpack[JobOptions],
    ) -> Job[T]: ...

    @overload
    def schedule_threadsafe(
        self, when: When, callback: Callable[[*Ts], T], /, *args: *Ts, **options: Unpack[JobOptions]
    ) -> Job[T]: ...

    def schedule_threadsafe(
        self,
        when: When,
        callback: Callable[[*Ts], Any] = MISSING,
        /,
        *args: *Ts,
        **options: Unpack[JobOptions],
    ) -> Job[Any]:
        """`schedule` for sync code, in any thread. It never waits for the loop.

        For a job without a key, this also works in a signal handler and in `__del__`.
        """
        session = self._lifecycle.session
        if session is not None and session.host.is_dead():
            session.request_stop(NO_DRAIN)
        context = copy_context()
        forget_async_library(context)
        job = self._intake.register(when, callback, args, options, context, None, self._roster)
        if session is None:
            self._requests.follow_up_without_loop()  # It may have replaced a job.
        elif self._table.inbox.is_behind and session.host.thread != get_ident():
            # Give up the GIL. With equal shares of it, a few threads can register jobs faster
            # than the loop can start them, and lateness grows for as long as they keep it up.
            time.sleep(0)
        return job

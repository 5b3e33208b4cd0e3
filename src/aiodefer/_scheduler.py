"""What users may ask of a scheduler."""

import warnings
from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable
from contextvars import copy_context
from enum import Enum
from functools import partial
from math import inf
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from ._callbacks import check_on_error, forget_async_library
from ._checks import Duration, check_choice, check_count, show, to_seconds, to_timeout
from ._clock import Clock, to_clock
from ._intake import Intake, context_for
from ._loop.lifecycle import Lifecycle
from ._loop.loop_thread import LoopThread
from ._loop.middleware import Middleware, check_middleware
from ._loop.session import NO_DRAIN, SessionSettings
from ._loop.stop import StopReport
from ._map import Map, Pairs
from ._options import JobOptions, KeylessOptions, check_key, check_keyless
from ._policy import Recurring
from ._runtime import is_loop_running, trio_task
from ._scheduling import Scheduling
from ._scope import Scope
from ._state.attempt import calling_attempt
from ._state.events import Listener
from ._state.job import Job
from ._state.requests import Requests
from ._state.roster import Roster
from ._state.statistics import Statistics
from ._state.table import JobTable
from .timers._heap import TimerHeap
from .timers._timeline import TimerStructure

T = TypeVar("T")
Item = TypeVar("Item")
F = TypeVar("F", bound=Callable[[], object])


class _Default(Enum):
    STOP_TIMEOUT = "the scheduler's stop_timeout"


class Scheduler(Scheduling):
    """Runs callbacks later: never early, never silently lost, and safe from any thread.

    Use it as `async with Scheduler() as scheduler:`, or in a program with no event loop as
    `with Scheduler() as scheduler:`. Leaving the block drains; leaving it by an exception cancels.

    Args:
        max_concurrency: How many coroutine runs may go at once. None lifts the limit.
        max_threads: How many sync callbacks may be in threads at once.
        max_pending: How many jobs may wait. None lifts the limit.
        stop_timeout: How long a drain may take. None waits for all accepted one-shot work.
        timers: A structure from `aiodefer.timers`, for this scheduler alone. By default a heap.
        clock: By default the system's. Tests pass an `aiodefer.testing.ManualClock`.
        on_error: Called on the loop with a job and its error, when a run fails for good. Sync or
            async. By default the error is logged.
        middleware: Functions from a `Run` to a sync context manager. They are entered in order
            around each callback, in its own task or thread.
    """

    def __init__(
        self,
        *,
        max_concurrency: int | None = 10_000,
        max_threads: int = 32,
        max_pending: int | None = 1_000_000,
        stop_timeout: Duration | None = 5.0,
        timers: TimerStructure | None = None,
        clock: Clock | None = None,
        on_error: Callable[[Job[Any], Exception], object] | None = None,
        middleware: Iterable[Middleware] = (),
    ) -> None:
        concurrency = _to_limit(max_concurrency, "max_concurrency")
        pending = _to_limit(max_pending, "max_pending")
        check_count(max_threads, "max_threads")
        self._stop_timeout = to_timeout(stop_timeout, "stop_timeout")
        check_on_error(on_error)
        if timers is not None and not isinstance(timers, TimerStructure):
            raise TypeError(
                f"timers cannot be {show(timers)}; pass a new TimerHeap(), TimerWheel() or "
                "HierarchicalTimerWheel() from aiodefer.timers"
            )
        middleware = check_middleware(middleware)
        table = JobTable(to_clock(clock))
        timeline = (TimerHeap() if timers is None else timers)._claim(table.monotonic())
        self._requests = requests = Requests(table)
        settings = SessionSettings(concurrency, max_threads, on_error, timeline, middleware)
        self._lifecycle = Lifecycle(table, requests, pending, settings)
        self._intake = Intake(table, requests, self._lifecycle.registration)
        self._loop_threads: list[LoopThread] = []
        self._roster = None
        self._table = table

    def scheduled(self, trigger: Recurring, /, **options: Unpack[JobOptions]) -> Callable[[F], F]:
        """A decorator that makes a function a series, armed at every start.

        It takes the options of `schedule`, and returns the function unchanged.
        """
        if not isinstance(trigger, Recurring):
            raise TypeError(
                f"scheduled() needs an Every or a Cron, or else an RRule or a Calendar, not "
                f"{show(trigger)}; write, for example, @scheduler.scheduled(Every(60))"
            )

        def declare(function: F) -> F:
            checked = self._intake.check_options(function, (), options)
            context = context_for(options, copy_context())
            forget_async_library(context)
            build = partial(self._intake.build, trigger, function, (), checked, context)
            self._lifecycle.declare(build, trigger)
            return function

        return declare

    def scope(self, timeout: Duration | None = None) -> Scope:
        """An `async with` block that owns the jobs scheduled through it, and winds them up.

        Args:
            timeout: How long leaving the block may wait for jobs that are due or running. None
                stands for the scheduler's `stop_timeout`.
        """
        seconds = self._stop_timeout if timeout is None else to_seconds(timeout, "timeout")
        return Scope(self, Roster(self._table, self._requests), seconds)

    @overload
    def map(
        self,
        callback: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        window: int = 100,
        **options: Unpack[KeylessOptions],
    ) -> Pairs[Item, T]: ...

    @overload
    def map(
        self,
        callback: Callable[[Item], T],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        window: int = 100,
        **options: Unpack[KeylessOptions],
    ) -> Pairs[Item, T]: ...

    def map(
        self,
        callback: Callable[[Item], Any],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        window: int = 100,
        **options: Unpack[KeylessOptions],
    ) -> Pairs[Item, Any]:
        """Run `callback(item)` for each item, and give each `(item, job)` as its job ends.

        Use it as `async with scheduler.map(...) as finished:`, with `async for item, job in
        finished:` inside. `await job.result()` returns or raises; `on_error` is not called.
        Leaving the block early cancels and interrupts the rest.

        Args:
            window: How many items may have been read and not yet given.
            options: Those of `schedule`, but for `key` and `on_conflict`.
        """
        check_keyless(callback, options)
        roster = Roster(self._table, self._requests, keeps_ended=True)
        schedule = partial(Scope(self, roster, 0).schedule, 0, callback, **options)
        return Map(roster, schedule, items, check_count(window, "window"))

    def get(self, key: Hashable) -> Job[Any] | None:
        """The newest live job with this key."""
        check_key(key)
        return self._table.newest_with_key(key)

    def cancel(self, key: Hashable, *, interrupt: bool = False) -> bool:
        """Cancel every live job with this key. False if none, or if a one-shot run goes on.

        With `interrupt`, a run in progress is cancelled as well.
        """
        check_key(key)
        answers = self._requests.cancel_each(self._table.keys, key, interrupt)
        return bool(answers) and all(answers)

    def cancel_all(self, tag: Hashable, *, interrupt: bool = False) -> int:
        """Call `cancel` on every live job with this tag, and count those that answered True."""
        if tag is None:
            raise TypeError("tag cannot be None; pass the tag that the jobs were scheduled with")
        check_key(tag, "tag")
        return sum(self._requests.cancel_each(self._table.tags, tag, interrupt))

    def jobs(self, *, name: str | None = None, tag: Hashable | None = None) -> list[Job[Any]]:
        """The jobs that are pending or running, soonest first: all, or those that match."""
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a str, not {show(name)}; pass the name of a job")
        check_key(tag, "tag")
        return self._table.live_jobs(name, tag)

    def pause(self) -> None:
        """Start nothing until `resume`, as if the loop had stalled. Runs in progress go on."""
        self._requests.pause_all(True)

    def resume(self) -> None:
        """End a pause. What has fallen due runs, and each series follows its `missed`."""
        self._requests.pause_all(False)

    @property
    def paused(self) -> bool:
        """Whether `pause` holds the whole scheduler."""
        return self._table.is_paused

    def statistics(self) -> Statistics:
        """A snapshot of its counters."""
        return self._table.statistics()

    def add_listener(self, listener: Listener) -> Callable[[], None]:
        """Have a sync function called on the loop with every `JobEvent`. Returns its remover."""
        return self._table.events.add_listener(listener)

    async def start(self) -> None:
        """Start, unless it is running. On asyncio only; another task may call `stop`."""
        if trio_task() is not None:
            raise RuntimeError(
                "start() does not work on trio, where a background task needs an enclosing "
                "block; use `async with scheduler:`"
            )
        await self._lifecycle.start()

    async def join(self) -> None:
        """Wait until no one-shot job is pending or running. Stops nothing."""
        if (run := calling_attempt(self._requests)) is not None:
            raise RuntimeError(
                f"job {run.job.name!r} called join(), but a run cannot wait for all runs, its "
                "own among them; await the result() of the jobs that it needs"
            )
        self._requests.follow_up_without_loop()
        await self._table.waiters.wait(self._table, self._table.is_joinable)

    async def stop(
        self,
        mode: Literal["drain", "cancel"] = "drain",
        timeout: Duration | _Default | None = _Default.STOP_TIMEOUT,
    ) -> StopReport:
        """Stop, and report the jobs that this cost. It can be started again.

        Args:
            mode: `"drain"` finishes what is running or due within the timeout. `"cancel"` drops
                and interrupts everything, and cuts a drain short.
            timeout: How long a drain may take, by default `stop_timeout`. None waits for all
                accepted one-shot work. Interrupted runs get one more second to clean up.
        """
        check_choice(mode, "mode", ("drain", "cancel"))
        is_default = timeout is _Default.STOP_TIMEOUT
        seconds = self._stop_timeout if is_default else to_timeout(timeout, "timeout")
        return await self._lifecycle.stop(seconds if mode == "drain" else NO_DRAIN)

    async def __aenter__(self) -> Self:
        await self._lifecycle.enter_block()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._lifecycle.leave_block(self._stop_timeout if kind is None else NO_DRAIN)

    def __enter__(self) -> Self:
        if is_loop_running():
            raise RuntimeError(
                "`with Scheduler()` would block the running event loop; "
                "use `async with Scheduler()` there"
            )
        thread = LoopThread(self._lifecycle)
        thread.open()
        self._loop_threads.append(thread)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._loop_threads.pop().close(self._stop_timeout if kind is None else NO_DRAIN)

    def __repr__(self) -> str:
        counts = self.statistics()
        state = self._lifecycle.describe()
        state += ", paused" if self.paused else ""
        return f"<Scheduler {state}, {counts.pending} pending, {counts.running} running>"

    def __del__(self) -> None:
        table: JobTable | None = getattr(self, "_table", None)  # A refused constructor sets none.
        if table is None or table.inbox.is_open or self._lifecycle.describe() != "not started":
            return
        if waiting := [job for job in table.live_jobs() if job.cancel()]:
            warnings.warn(
                f"a Scheduler was discarded without being started, so {len(waiting)} of its jobs "
                f"never ran (the first is {waiting[0].name!r}); use it in `async with`",
                RuntimeWarning,
                stacklevel=2,
            )


def _to_limit(value: object, name: str) -> float:
    return inf if value is None else check_count(value, name)

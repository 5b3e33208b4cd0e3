"""One stretch of a scheduler's life, from a start to its stop, on one loop."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from math import inf
from typing import NamedTuple

import anyio
from anyio.lowlevel import checkpoint

from aiodefer._callbacks import fatal_part, is_fatal
from aiodefer._clock import VirtualClock
from aiodefer._log import logger
from aiodefer._runtime import new_host
from aiodefer._state.attempt import Attempt
from aiodefer._state.groups import Pool
from aiodefer._state.job import Work
from aiodefer._state.progress import Progress
from aiodefer._state.states import PENDING
from aiodefer._state.table import JobTable
from aiodefer.timers._timeline import Timeline

from .dispatcher import Dispatcher
from .error_handlers import ErrorHandlers, OnError
from .filing import Filing
from .middleware import Middleware
from .outcomes import Outcomes
from .runner import Runner
from .starter import Starter
from .stop import Stop, StopReport

# How long interrupted runs get for their cleanup.
GRACE = 1.0

# The timeout of a stop that cancels: a drain that is over before it begins.
NO_DRAIN = -inf


class SessionSettings(NamedTuple):
    max_concurrency: float
    max_threads: float
    on_error: OnError | None
    timers: Timeline[Work]
    middleware: tuple[Middleware, ...]
    # Awaited in a stop once the runs are over, for a layer that only then knows which have failed.
    after_runs: Callable[[], Awaitable[None]] | None = None


class Session:
    """Everything that is tied to a loop. The background task carries out the stop as well, so
    that it is neither repeated nor left half done, whoever asks for it and whatever befalls them.
    """

    def __init__(self, table: JobTable, settings: SessionSettings) -> None:
        self._table = table
        self._after_runs = settings.after_runs
        self.host = host = new_host()
        self.progress = progress = Progress(table)
        self.handlers = ErrorHandlers(table, progress, host)
        outcomes = Outcomes(table, progress, host, self.handlers, settings.on_error)
        tasks, threads = Pool(settings.max_concurrency), Pool(settings.max_threads, table.lingering)
        runner = Runner(table, progress, host, outcomes, settings.middleware, tasks, threads)
        self.runner = runner
        self._filing = filing = Filing(table, progress, outcomes, settings.timers)
        starter = Starter(table, filing, runner, outcomes)
        self._dispatcher = Dispatcher(table, table.inbox, progress, filing, runner, starter)
        self._stop = Stop(table, progress, runner)
        self._unfollow: Callable[[], object] = lambda: None
        self._stop_times: list[float] = []  # When the drain gives up, by each request for a stop.
        self._stoppers: list[Attempt] = []
        self.file = self._filing.file_new
        self.report: StopReport | None = None

    @property
    def is_stopping(self) -> bool:
        return bool(self._stop_times)

    async def open(self) -> None:
        table = self._table
        try:
            table.pools = self.runner.pools
            table.events.on_fatal = self.host.propagate
            if isinstance(table.clock, VirtualClock):
                self._unfollow = table.clock._follow(self)
            await self.host.open(self._main, self.finish)
        except BaseException:
            self.finish()
            raise

    def request_stop(self, timeout: float, caller: Attempt | None = None) -> None:
        """From any thread. Of several requests, the one that gives up first wins."""
        if caller is not None:
            caller.is_stopping = True
            self._stoppers.append(caller)
        self.progress.begin_stop(drain=timeout != NO_DRAIN)
        self._stop_times.append(self._table.monotonic() + timeout)
        self._table.inbox.ring()

    async def stopped(self) -> StopReport:
        """From any loop."""
        if self.host.is_dead():
            self.finish()
        await self._table.waiters.wait(self, lambda: self.report is not None)
        assert self.report is not None
        return self.report

    async def stoppers_finished(self) -> None:
        """Wait for the runs that called `stop`, and so outlived it."""
        await self.progress.wait_until(lambda: all(each.is_over for each in self._stoppers))

    async def _main(self) -> None:
        try:
            self._table.deliver_early_events()
            await self._dispatcher.serve(lambda: bool(self._stop_times))
            await self._drain()
        except anyio.get_cancelled_exc_class():
            pass  # The loop is exiting without a stop. Account for the jobs all the same.
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            if is_fatal(error):
                self.host.propagate(fatal_part(error))
            else:
                logger.exception("the dispatcher failed, so the scheduler is stopping")
        await self._cancel()
        if self._has_tasks():
            self.finish()  # Otherwise the host calls it, once this last task is gone.
            with suppress(anyio.get_cancelled_exc_class()):
                # To keep them from being collected. A loop that is exiting holds them itself.
                if not self.host.is_unwinding():
                    await self.progress.wait_until(lambda: not self._has_tasks())

    async def _drain(self) -> None:
        table, stop = self._table, self._stop
        examined = (0, 0, 0)

        def is_drained() -> bool:
            # Looking for blocked work takes a pass over every job, so wait for news of any.
            nonlocal examined
            news = len(self._stoppers), sum(table.counts.values()), len(self.runner.continuations)
            if self._stoppers and news != examined:
                examined = news
                stop.drop_what_stoppers_block()
            if table.counts[PENDING] or not _are_over(self.runner.attempts):
                return False
            return self._after_runs is not None or self._have_handlers_ended()

        def apply_rules(stop_by: float) -> Iterator[None]:
            stop.deadline = stop_by
            return self._filing.begin_stop(stop)

        await self._serve_in_drain(is_drained, apply_rules)

    async def _serve_in_drain(
        self, is_done: Callable[[], bool], prepare: Callable[[float], Iterable[None]]
    ) -> None:
        # Round again whenever another caller brings the deadline forward.
        while (stop_by := min(self._stop_times)) != NO_DRAIN:
            for _ in prepare(stop_by):
                await checkpoint()
            await self._dispatcher.serve(
                lambda: min(self._stop_times) != stop_by or is_done(),
                stop_by,
            )
            if min(self._stop_times) == stop_by:
                return

    async def _cancel(self) -> None:
        monotonic, serve = self._table.monotonic, self._dispatcher.serve
        for _ in self._cancel_in_steps():
            await checkpoint()
        grace_ends = monotonic() + GRACE
        if self._after_runs is None:
            # A call of `on_error` is no job's run, so it gets half the grace before it is cut off.
            await serve(self._have_handlers_ended, grace_ends - GRACE / 2)
        else:
            await serve(self._have_runs_ended, grace_ends)
            await self._after_runs()
            # Calls of `on_error` get the grace, and then whatever is left of the drain.
            await serve(self._have_handlers_ended, monotonic() + GRACE)
            await self._serve_in_drain(self._have_handlers_ended, lambda stop_by: ())
        self.handlers.interrupt_all()
        await serve(self._have_handlers_ended, monotonic() + GRACE / 2)
        await serve(self._have_runs_ended, grace_ends)

    def _cancel_in_steps(self) -> Iterator[None]:
        if not self._stop_times:
            self._stop_times.append(NO_DRAIN)
        self.progress.begin_stop(drain=False)
        self._stop.is_cancelling = True
        self._stop.interrupt_all()
        yield from self._filing.begin_stop(self._stop)
        while True:
            self._dispatcher.read_mail()
            if not self._table.inbox.arrivals:
                return
            yield

    def finish(self) -> None:
        """Close the books without waiting. It must do, alone, if the loop gives us no more time."""
        if self.report is not None:
            return
        table = self._table
        for _ in self._cancel_in_steps():
            pass
        self.handlers.interrupt_all()
        self.progress.close({call.job for call in self.handlers.calls})
        table.deliver_early_events()
        table.events.on_fatal = None
        self._unfollow()
        self.report = self._stop.report()
        table.waiters.notify(self)

    def _have_runs_ended(self) -> bool:
        runner = self.runner
        in_stop = sum(each.is_in_thread for each in self._stoppers)
        are_threads_busy = len(runner.threads.tasks) > in_stop or runner.lingering()
        return _are_over(runner.attempts) and not are_threads_busy

    def _have_handlers_ended(self) -> bool:
        return _are_over(self.handlers.calls)

    def _has_tasks(self) -> bool:
        return bool(self.runner.attempts or self.runner.threads.tasks or self.handlers.calls)

    # The `Follower` protocol, for a virtual clock.

    def poke(self) -> None:
        self._table.inbox.ring()

    def is_idle(self) -> bool:
        return self._table.inbox.is_asleep() or self.host.is_dead()

    def next_deadline(self) -> float:
        return inf if self.host.is_dead() else self._dispatcher.sleeps_until

    def active_runs(self) -> Collection[Attempt]:
        runner = self.runner
        queued = [each for each, it in runner.continuations.copy().items() if it._entry is not None]
        attempts = runner.attempts.union(self.handlers.calls, self._table.lingering)
        return attempts.difference(queued, self._stoppers)

    def blocked_runs(self) -> Collection[Attempt]:
        return self._table.waiters.blocked_attempts()


def _are_over(attempts: Collection[Attempt]) -> bool:
    """Whether only attempts that await the stop are left."""
    return all(attempt.is_stopping for attempt in attempts)

"""A `DurableScheduler`'s starts and stops, and the worker that lives between each pair."""

import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import anyio

from aiodefer._log import logger
from aiodefer._loop.session import NO_DRAIN
from aiodefer._policy.timescales import Micros
from aiodefer._runtime import Latch, trio_task

from ._borrowed import BORROWERS
from ._capture import Capture, ClosedThread
from ._results import Results
from ._rules.requests import Declare
from ._rules.row import Row
from ._store.base import StoreError
from ._store.statements import StoreContext
from ._store.thread import StoreThread
from ._store.transactions import rebase_series
from ._store.turn.limits import prepare_waitlists
from ._store.url import StoreFactory
from ._tasks import TaskRegistry
from ._worker.driver import WorkerDriver, tell_peers
from ._worker.lifespan import LifespanTask
from ._worker.reports import ResultReporter
from ._worker.settings import WorkerSettings
from ._worker.worker import Worker

_DISCONNECT_TIMEOUT = 2.0


class Home(NamedTuple):
    """What a stored run can ask for: its `DurableScheduler`, and its worker's lifespan."""

    jobs: object
    lifespan: LifespanTask | None


@dataclass(eq=False, repr=False)
class Lifetime:
    """Keeps the store's threads connected between start and stop, and runs any worker.

    Args:
        _jobs: The `DurableScheduler`, for its runs to find.
        capture: With one, nothing starts, and whatever would reach the store raises.
    """

    new_store: StoreFactory
    settings: WorkerSettings
    _tasks: TaskRegistry
    _reporter: ResultReporter
    _jobs: object
    capture: Capture | None = None

    def __post_init__(self) -> None:
        new_thread = StoreThread if self.capture is None else ClosedThread
        # Two connections, so that listing a million rows cannot hold up the renewal of a lease.
        self.writer, self.reader = new_thread(self.new_store()), new_thread(self.new_store())
        for store in (self.writer.store, self.reader.store):
            store.context = StoreContext(self.settings.clock, self._tasks.triggers)
            store.on_wake = self._wake
        self.borrower = BORROWERS[self.writer.store.database](self.writer, self.reader)
        self.results = Results(self.reader, self.writer, self._tasks, self.settings.poll_interval)
        self._started_in: int | None = None  # A process id: a forked child has not started.
        self._stops = 0
        self._driver: WorkerDriver | None = None
        self._lifespan: LifespanTask | None = None  # From before a start until after its stop.
        self._entering: Latch | None = None  # While a start that has a lifespan is under way.
        # For each trio task, what its open `async with` blocks have opened and must close.
        self._blocks: dict[object, list[AsyncExitStack]] = {}

    def is_started(self) -> bool:
        driver = self._own_driver()
        return self._started_in == os.getpid() and (driver is None or driver.is_on_loop())

    def check_at_rest(self, caller: str) -> None:
        driver = self._own_driver()
        if self.is_started() or (driver is not None and driver.is_on_loop()):
            raise RuntimeError(
                f"{caller}() cannot change a DurableScheduler that is running; start it inside "
                "the block, and stop it before the block ends"
            )

    def running(self) -> list[Row]:
        """The claims whose tasks have not returned in this process, even after a stop."""
        driver = self._own_driver()
        return [] if driver is None else driver.worker.running()

    def has_lost_lifespan(self) -> bool:
        return self._lifespan is not None and self._lifespan.is_lost

    def declare(self, declaration: Declare) -> None:
        """Store a series that was declared after the worker's start."""
        if self.is_started() and self.settings.is_worker:
            self.writer.call_later(declaration)

    def _wake(self, visible_at: Micros) -> None:
        """Have this process's workers look at the store at this time. For any thread."""
        if (driver := self._own_driver()) is not None and driver.is_on_loop():
            driver.worker.expect_job(visible_at)
        tell_peers(self.settings.clock, visible_at)

    async def start(self) -> AsyncExitStack:
        """Open the store and start any worker. Returns what its task must close on trio."""
        stops, opened = self._stops, AsyncExitStack()
        if self._lifespan is not None and self._lifespan.is_around_caller():
            raise RuntimeError(
                "a lifespan cannot start its own DurableScheduler, which is waiting for it; open "
                "only what the tasks use in it, and start the scheduler elsewhere"
            )
        while self._entering is not None:
            await self._entering.wait()
        if self.is_started() or self.capture is not None:
            return opened
        if self.settings.lifespan is None or not self.settings.is_worker:
            await self._wait_for_last_stop()
            await self._open(opened, stops, None)
            return opened
        self._entering = entering = Latch()
        try:
            await self._wait_for_last_stop()
            if self._stops != stops:
                return opened
            self._lifespan = lifespan = LifespanTask(self.settings.lifespan)
            async with opened:
                opened.push_async_callback(lifespan.close)
                opened.push_async_callback(lifespan.leave)
                has_started = await lifespan.enter() and await self._open(opened, stops, lifespan)
                return opened.pop_all() if has_started else opened
        finally:
            self._entering = None
            entering.set()

    async def _wait_for_last_stop(self) -> None:
        if (draining := self._own_driver()) is not None:
            lifespan = self._lifespan
            await draining.stopped()
            if lifespan is not None:
                await lifespan.until_left()

    async def _open(
        self, opened: AsyncExitStack, stops: int, lifespan: LifespanTask | None
    ) -> bool:
        """Returns False if it has been started or stopped meanwhile, or has lost its lifespan."""
        writer = self.writer
        await writer.call(lambda store: store.check())
        await self.borrower.prepare()
        generation = writer.store.generation
        worker = None
        if self.settings.is_worker:
            for declaration in self._tasks.declarations:
                await writer.call(declaration)
            await writer.call(rebase_series)
            names = list(self._tasks.by_name)
            await writer.call(lambda store: prepare_waitlists(store, names))
            home = Home(self._jobs, lifespan)
            worker = Worker(self.settings, self._tasks, writer, self._reporter, generation, home)
            await worker.heartbeat.begin()
        if self.is_started() or self._stops != stops or self.has_lost_lifespan():
            if worker is not None:
                worker.resign()
            return False
        self._started_in = os.getpid()
        writer.hold(self)
        self.reader.hold(self)
        if worker is None:
            return True
        if unknown := (self.settings.queues or frozenset()) - self._tasks.queues():
            logger.warning(
                "This worker serves %s, but has no task there; check `queues` against its tasks' "
                "queues, which are %s",
                sorted(unknown),
                sorted(self._tasks.queues()),
            )
        self._driver = driver = WorkerDriver(worker, writer, self.settings.clock)
        if lifespan is not None:
            lifespan.on_lost = partial(driver.stop, NO_DRAIN)
        await driver.open()
        opened.push_async_callback(driver.close)
        return True

    async def stop(self, timeout: float) -> None:
        driver, lifespan, entering = self._own_driver(), self._lifespan, self._entering
        self._started_in = None
        self._stops += 1
        try:
            try:
                if driver is not None:
                    await driver.stop(timeout)
            finally:
                if lifespan is not None and entering is not None:
                    lifespan.cancel_entering()  # That start leaves it, once it finds this stop.
                    await lifespan.until_left()
                elif lifespan is not None and driver is not None:
                    await lifespan.leave()
            for thread in (self.writer, self.reader):
                with suppress(StoreError):
                    await thread.disconnect(_DISCONNECT_TIMEOUT)
        finally:
            if not self.is_started():
                self.writer.let_go(self)
                self.reader.let_go(self)

    async def enter_block(self) -> None:
        opened = await self.start()
        if (task := trio_task()) is not None:
            self._blocks.setdefault(task, []).append(opened)

    async def leave_block(self, stop: Callable[..., Awaitable[None]], *, has_failed: bool) -> None:
        """End an `async with` block by calling `stop`, which a subclass may have extended."""
        try:
            with anyio.CancelScope(shield=has_failed):
                await stop("cancel" if has_failed else "drain")
        finally:
            if begun := self._blocks.get(task := trio_task()):
                opened = begun.pop()
                if not begun:
                    del self._blocks[task]
                await opened.aclose()

    def _own_driver(self) -> WorkerDriver | None:
        driver = self._driver
        return driver if driver is not None and driver.pid == os.getpid() else None

"""A `DurableScheduler`'s starts and stops, and the worker that lives between each pair."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

import anyio

from aiodefer._log import logger
from aiodefer._policy.timescales import Micros
from aiodefer._runtime import trio_task

from ._borrowed.borrower import Borrower
from ._results import Results
from ._rules.row import Row
from ._store.base import StoreError
from ._store.statements import StoreContext
from ._store.thread import StoreThread
from ._store.transactions import rebase_series
from ._store.turn.limits import prepare_waitlists
from ._store.url import StoreFactory
from ._tasks import TaskRegistry
from ._worker.driver import WorkerDriver
from ._worker.peers import tell_peers
from ._worker.reports import ResultReporter
from ._worker.settings import WorkerSettings
from ._worker.worker import Worker

_DISCONNECT_TIMEOUT = 2.0


class Lifetime:
    """Keeps the store's threads connected between start and stop, and runs any worker."""

    def __init__(
        self,
        new_store: StoreFactory,
        settings: WorkerSettings,
        tasks: TaskRegistry,
        reporter: ResultReporter,
    ) -> None:
        # Two connections, so that listing a million rows cannot hold up the renewal of a lease.
        self.writer, self.reader = StoreThread(new_store()), StoreThread(new_store())
        for store in (self.writer.store, self.reader.store):
            store.context, store.on_wake = StoreContext(settings.clock, tasks.triggers), self._wake
        self.borrower = Borrower(self.writer, self.reader)
        self.results = Results(self.reader, self.writer, tasks, settings.poll_interval)
        self.new_store = new_store
        self.settings = settings
        self._tasks = tasks
        self._reporter = reporter
        self._started_in: int | None = None  # A process id: a forked child has not started.
        self._stops = 0
        self._driver: WorkerDriver | None = None
        # For each trio task, the drivers that its open `async with` blocks began.
        self._blocks: dict[object, list[WorkerDriver | None]] = {}

    def is_started(self) -> bool:
        driver = self._own_driver()
        return self._started_in == os.getpid() and (driver is None or driver.is_on_loop())

    def check_at_rest(self) -> None:
        driver = self._own_driver()
        if self.is_started() or (driver is not None and driver.is_on_loop()):
            raise RuntimeError(
                "override() cannot change a DurableScheduler that is running; start it inside the "
                "block, and stop it before the block ends"
            )

    def running(self) -> list[Row]:
        """The claims whose tasks have not returned in this process, even after a stop."""
        driver = self._own_driver()
        return [] if driver is None else driver.worker.running()

    def _wake(self, visible_at: Micros) -> None:
        """Have this process's workers look at the store at this time. For any thread."""
        if (driver := self._own_driver()) is not None and driver.is_on_loop():
            driver.worker.expect_job(visible_at)
        tell_peers(self.settings.clock, visible_at)

    async def start(self) -> WorkerDriver | None:
        """Open the store and start any worker.

        Returns the worker's driver, if this call made it.
        """
        if self.is_started():
            return None
        stops, writer, clock = self._stops, self.writer, self.settings.clock
        if (draining := self._own_driver()) is not None:
            await draining.stopped()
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
            worker = Worker(self.settings, self._tasks, writer, self._reporter, generation)
            await worker.heartbeat.begin()
        if self.is_started() or self._stops != stops:
            if worker is not None:
                worker.leave_worker_list()
            return None  # Another task has started it, or stopped it, in the meantime.
        self._started_in = os.getpid()
        writer.hold(self)
        self.reader.hold(self)
        if worker is None:
            return None
        if unknown := (self.settings.queues or frozenset()) - self._tasks.queues():
            logger.warning(
                "This worker serves %s, but has no task there; check `queues` against its tasks' "
                "queues, which are %s",
                sorted(unknown),
                sorted(self._tasks.queues()),
            )
        self._driver = driver = WorkerDriver(worker, writer, clock)
        await driver.open()
        return driver

    async def stop(self, mode: Literal["drain", "cancel"], timeout: float | None) -> None:
        driver = self._own_driver()
        self._started_in = None
        self._stops += 1
        try:
            if driver is not None:
                await driver.stop(mode, timeout)
            for thread in (self.writer, self.reader):
                with suppress(StoreError):
                    await thread.disconnect(_DISCONNECT_TIMEOUT)
        finally:
            if not self.is_started():
                self.writer.let_go(self)
                self.reader.let_go(self)

    async def enter_block(self) -> None:
        driver = await self.start()
        if (task := trio_task()) is not None:
            self._blocks.setdefault(task, []).append(driver)

    async def leave_block(self, stop: Callable[..., Awaitable[None]], *, has_failed: bool) -> None:
        """End an `async with` block by calling `stop`, which a subclass may have extended."""
        try:
            with anyio.CancelScope(shield=has_failed):
                await stop("cancel" if has_failed else "drain")
        finally:
            if begun := self._blocks.get(task := trio_task()):
                driver = begun.pop()
                if not begun:
                    del self._blocks[task]
                if driver is not None:
                    await driver.close()

    def _own_driver(self) -> WorkerDriver | None:
        driver = self._driver
        return driver if driver is not None and driver.pid == os.getpid() else None

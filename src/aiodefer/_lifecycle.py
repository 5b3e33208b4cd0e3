"""Starting and stopping, again and again, and across forks."""

import atexit
import os
from collections.abc import Callable
from contextvars import Context
from threading import get_ident
from typing import Any, NamedTuple
from weakref import WeakSet

import anyio

from ._errors import SchedulerClosedError
from ._intake import Intake, conflict
from ._job import Job
from ._ledger import Ledger
from ._options import Options
from ._policy import Recurring
from ._run import calling_run
from ._runtime import Host, trio_task
from ._session import NO_DRAIN, Session, Settings
from ._shutdown import StopReport
from ._work import OPEN


class Declaration(NamedTuple):
    """A series that is armed at every start."""

    trigger: Recurring
    callback: Callable[[], Any]
    options: Options
    context: Context


class Lifecycle:
    """Keeps a scheduler to one session at a time."""

    def __init__(self, ledger: Ledger, intake: Intake, settings: Settings) -> None:
        self._ledger = ledger
        self._intake = intake
        self._settings = settings
        self._declarations: list[Declaration] = []
        # The open `async with` blocks on trio: each one's task, and the host if it opened one.
        self._blocks: list[tuple[object, Host | None]] = []
        self.session: Session | None = None
        _all.add(self)

    def describe(self) -> str:
        session = self.session
        if session is None or session.report is not None:
            return "not started" if self._ledger.phase is OPEN else "stopped"
        return "stopping" if session.is_stopping else "started"

    def declare(self, declaration: Declaration) -> None:
        options = declaration.options
        job = self._build(declaration)
        with self._ledger.lock:
            if options.key is not None and options.on_conflict == "error":
                for other in self._declarations:
                    if other.options.key == options.key:
                        raise conflict(options.key, f"another series, {other.trigger!r}")
            if self.session is not None and not self.session.is_stopping:
                self._arm(job)
            self._declarations.append(declaration)

    async def start(self) -> tuple[Session, bool]:
        """The running session, and whether this call began it."""
        while True:
            with self._ledger.lock:
                session = self.session
                if session is None or session.report is not None:
                    session = self.session = self._begin()
                    break
            if not session.is_stopping and not session.host.is_dead():
                return session, False
            if (run := calling_run(self._ledger)) is not None and not run._is_stopping:
                raise SchedulerClosedError(
                    f"job {run.job.name!r} cannot start the scheduler, whose stop is waiting for "
                    "that very job; await stop() first"
                )
            await session.stopped()
        await session.open()
        return session, True

    async def stop(self, timeout: float) -> StopReport:
        ledger = self._ledger
        with ledger.lock:
            session = self.session
            if is_unstarted := session is None:
                if ledger.phase is not OPEN:
                    return StopReport()
                session = self.session = Session(ledger, self._settings)
            assert session is not None
            session.request_stop(timeout, calling_run(ledger))
        if is_unstarted:
            session.finish()
        report = await session.stopped()
        with ledger.lock:
            if self.session is session:
                self.session = None  # It holds the report, and the report holds arguments.
        return report

    async def enter_block(self) -> None:
        session, is_new = await self.start()
        if (task := trio_task()) is not None:
            self._blocks.append((task, session.host if is_new else None))

    async def leave_block(self, timeout: float) -> None:
        try:
            if timeout != NO_DRAIN:
                try:
                    await self.stop(timeout)
                except BaseException:  # Cancelled in mid-drain.
                    await self._cancel_regardless()
                    raise
            else:
                await self._cancel_regardless()
        finally:
            task = trio_task()
            if mine := [block for block in self._blocks if block[0] is task]:
                self._blocks.remove(mine[-1])
                if (host := mine[-1][1]) is not None:
                    await host.close()

    async def _cancel_regardless(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.stop(NO_DRAIN)

    def _begin(self) -> Session:
        jobs = [self._build(declaration) for declaration in self._declarations]
        for job in jobs:
            if job._options.on_conflict == "error" and (rivals := self._intake.rivals(job.key)):
                raise conflict(job.key, repr(rivals[-1]))
        session = Session(self._ledger, self._settings)
        session.take_over()
        for job in jobs:
            self._arm(job)
        return session

    def _build(self, declaration: Declaration) -> Job[Any]:
        trigger, callback, options, context = declaration
        job = self._intake.build(trigger, callback, (), options)
        job._context = context
        return job

    def _arm(self, job: Job[Any]) -> None:
        self._intake.accept(job, self._ledger.post, always_fits=True)

    def _reset_after_fork(self) -> None:
        # The jobs of a running scheduler stay with the parent. Those that wait for a first
        # start are each child's to run.
        session, self.session = self.session, None
        was_running = session is not None and session.report is None
        self._ledger.reset_after_fork(forget_jobs=was_running)
        if session is not None and was_running:
            self._blocks.clear()
            self._settings.timers.clear()


_all: WeakSet[Lifecycle] = WeakSet()


def _reset_all_after_fork() -> None:
    for lifecycle in _all:
        lifecycle._reset_after_fork()


@atexit.register
def _account_for_unstopped() -> None:
    """A loop that merely stops running cancels no task, so nothing else would report its jobs."""
    for lifecycle in list(_all):
        session = lifecycle.session
        if session is not None and (session.host.thread == get_ident() or session.host.is_dead()):
            session.finish()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all_after_fork)

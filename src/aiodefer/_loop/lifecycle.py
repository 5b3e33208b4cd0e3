"""Starting and stopping, again and again, from any thread, and across forks."""

import atexit
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any
from weakref import WeakSet

import anyio

from aiodefer._clock import Clock
from aiodefer._errors import SchedulerClosedError
from aiodefer._lock import new_lock
from aiodefer._policy.conflict import key_conflict
from aiodefer._runtime import Host, trio_task
from aiodefer._state.attempt import calling_attempt
from aiodefer._state.job import Job
from aiodefer._state.registration import Registration
from aiodefer._state.requests import Requests
from aiodefer._state.states import OPEN
from aiodefer._state.table import JobTable
from aiodefer.timers._heap import HeapTimeline

from .session import NO_DRAIN, Session, SessionSettings
from .stop import StopReport


class Lifecycle:
    """Keeps a scheduler to one session at a time."""

    def __init__(
        self, table: JobTable, requests: Requests, max_pending: float, settings: SessionSettings
    ) -> None:
        self._table = table
        self._requests = requests
        self.registration = Registration(table, requests, max_pending)
        self._settings = settings
        self._changing = new_lock()  # Held while the session or the declarations change.
        self._declarations: list[Callable[[], Job[Any]]] = []
        self._declared_keys: dict[Hashable, str] = {}
        # The open `async with` blocks on trio: each one's task, and the host if it opened one.
        self._blocks: list[tuple[object, Host | None]] = []
        self.session: Session | None = None
        _all.add(self)

    def describe(self) -> str:
        session = self.session
        if session is None or session.report is not None:
            return "not started" if self._table.phase is OPEN else "stopped"
        return "stopping" if session.is_stopping else "started"

    def declare(self, build: Callable[[], Job[Any]], trigger: object) -> None:
        """Add the series that `build` makes at every start, and now if it has started."""
        job = build()
        with self._changing:
            if job.key in self._declared_keys and job._options.on_conflict in ("error", "queue"):
                raise key_conflict(job.key, self._declared_keys[job.key])
            if self.session is not None and not self.session.is_stopping:
                self.registration.add(job, None, always_fits=True)
            self._declarations.append(build)
            if job.key is not None:
                self._declared_keys[job.key] = f"another series, {trigger!r}"

    async def start(self) -> tuple[Session, bool]:
        """The running session, and whether this call began it."""
        while True:
            with self._changing:
                session = self.session
                if session is None or session.report is not None:
                    session = Session(self._table, self._settings)
                    self.registration.open([build() for build in self._declarations])
                    self.session = session
                    break
            if not session.is_stopping and not session.host.is_dead():
                return session, False
            if (caller := calling_attempt(self._requests)) is not None and not caller.is_stopping:
                raise SchedulerClosedError(
                    f"job {caller.job.name!r} cannot start the scheduler, whose stop is waiting "
                    "for that very job; await stop() first"
                )
            await session.stopped()
        await session.open()
        return session, True

    async def stop(self, timeout: float) -> StopReport:
        with self._changing:
            session = self.session
            if is_unstarted := session is None:
                if self._table.phase is not OPEN:
                    return StopReport()
                session = self.session = Session(self._table, self._settings)
                self.registration.open([])
            assert session is not None
            session.request_stop(timeout, calling_attempt(self._requests))
        if is_unstarted:
            session.finish()
        report = await session.stopped()
        with self._changing:
            if self.session is session:
                self.session = None  # It holds the report, and the report holds arguments.
        return report

    @contextmanager
    def using_clock(self, clock: Clock) -> Iterator[None]:
        table, settings, usual = self._table, self._settings, self._table.clock
        if table.inbox.is_open or table.live_jobs():
            raise RuntimeError(
                "the clock of a scheduler cannot be overridden while it is running or has jobs, "
                "whose times are on the old one; enter the block before you start or schedule"
            )
        table.set_clock(clock)
        self._settings = settings._replace(timers=HeapTimeline())  # A wheel is tied to its clock.
        try:
            yield
        finally:
            if table.inbox.is_open:
                raise RuntimeError(
                    "the scheduler is still running on its overriding clock; "
                    "stop it before the block ends"
                )
            for job in table.live_jobs():  # It was never started.
                job.cancel()
            table.set_clock(usual)
            self._settings = settings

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

    def _reset_after_fork(self) -> None:
        # The jobs of a running scheduler stay with the parent. Those that wait for a first
        # start are each child's to run.
        self._changing = new_lock()
        session, self.session = self.session, None
        was_running = session is not None and session.report is None
        self._table.reset_after_fork(forget_jobs=was_running)
        if was_running:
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

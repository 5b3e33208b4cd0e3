"""The scheduler's one background task: it starts what is due, and sleeps until more is."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from anyio.lowlevel import checkpoint

from aiodefer._clock import VirtualClock
from aiodefer._runtime import Signal
from aiodefer._state.inbox import Inbox
from aiodefer._state.progress import Progress
from aiodefer._state.table import WALL_CHECK_INTERVAL, JobTable

from .filing import Filing
from .runner import Runner
from .starter import Starter

# How much of each kind of work one turn does, before the loop's other tasks get theirs.
_BATCH = 256
_MAIL_PER_TURN = 4 * _BATCH


@dataclass(eq=False)
class Dispatcher:
    _table: JobTable
    _inbox: Inbox
    _progress: Progress
    _filing: Filing
    _runner: Runner
    _starter: Starter
    sleeps_until: float = inf

    async def serve(self, is_done: Callable[[], bool], until: float = inf) -> None:
        """Take turns until `is_done()` after one of them, or until that monotonic time."""
        table, inbox = self._table, self._inbox
        while True:
            self._take_turn()
            if is_done():
                return
            deadline = self._next_deadline()
            if inbox.has_mail() or deadline <= table.monotonic():
                await checkpoint()
            else:
                await self._sleep(deadline, until)
                # A virtual clock has reached `until` only once all that was due by then has run.
                if table.is_virtual and self._filing.stop is not None and not inbox.has_mail():
                    return
            if not table.is_virtual and table.monotonic() >= until:
                return

    def read_mail(self) -> int:
        """Returns how many jobs may then start without overtaking any that is still unread.

        An unread arrival is later than all that were read, so it is not among that many.
        """
        inbox = self._inbox
        if inbox.cancellations:
            self._progress.follow_up(inbox.take_cancellations(2 * _MAIL_PER_TURN))
        if not inbox.arrivals:
            return _BATCH
        arrivals, unread = inbox.take_arrivals(_MAIL_PER_TURN)
        filed = 0
        for work in arrivals:
            self._filing.file(work)
            filed += work._entry is not None
        is_flood = len(arrivals) == _MAIL_PER_TURN and unread <= self._table.monotonic()
        return min(filed, _BATCH) if is_flood else _BATCH

    def _take_turn(self) -> None:
        table, inbox, filing, runner = self._table, self._inbox, self._filing, self._runner
        inbox.was_rung = False
        if table.events.undelivered:
            table.events.deliver()
        if runner.threads.returned:
            runner.threads.collect()
        budget = self.read_mail()
        for wall in filing.walls:
            if wall.size:
                filing.read_wall_clock(wall, _BATCH)

        now = table.monotonic()
        if runner.timeouts.size:
            for _ in range(_BATCH):
                if (timeout := runner.timeouts.pop_due(now)) is None:
                    break
                runner.time_out(timeout[2])
        starter = self._starter
        if inbox.groups or table.groups.timers.size:
            starter.review_groups(now, _MAIL_PER_TURN)
        unreached = inf if self._is_held() else starter.release_timers(now, budget)
        inbox.is_behind = unreached != inf
        for pool in runner.pools.values():
            if pool.backlog.size:
                starter.admit_backlog(pool, unreached, _BATCH)
        if runner.threads.waiting:
            runner.threads.send_for_threads()
        table.tidy()

    def _is_held(self) -> bool:
        """Whether due work stays in its timers. A stop has to reach it, in order to drop it."""
        return self._table.is_paused and self._filing.stop is None

    def _next_deadline(self) -> float:
        filing, runner, clock = self._filing, self._runner, self._table.clock
        for pool in runner.pools.values():
            if pool.backlog.size and pool.has_room():
                return -inf
        if filing.flushed.size:
            return -inf
        groups = self._table.groups.timers
        deadline = groups.next_deadline() if groups.size else inf
        if not self._is_held():
            for timeline in filing.by_priority.values():
                deadline = min(deadline, timeline.next_deadline())
        if runner.timeouts.size:
            deadline = min(deadline, runner.timeouts.next_deadline())
        for wall in filing.walls:
            if wall.size:
                # Rounded, because a float cannot hold a timestamp's microseconds exactly.
                wait = round(wall.next_deadline() - clock.now().timestamp(), 6)
                if not self._table.is_virtual:  # A virtual clock says when it steps.
                    wait = min(wait, WALL_CHECK_INTERVAL)
                deadline = min(deadline, clock.monotonic() + wait)
        return deadline

    async def _sleep(self, deadline: float, until: float) -> None:
        """Wait for the bell, the deadline or `until`. In a stop, drive a virtual clock on."""
        inbox, clock, bell = self._inbox, self._table.clock, Signal()
        is_stopping = self._filing.stop is not None
        self.sleeps_until = deadline
        try:
            if not inbox.fall_asleep(bell, inf if is_stopping else deadline):
                await checkpoint()
                return
            if not isinstance(clock, VirtualClock):
                await bell.wait_for(min(deadline, until) - clock.monotonic())
            elif is_stopping:
                await clock._run_until(lambda: inbox.was_rung, until)
            else:
                await bell.wait()
        finally:
            inbox.wake_up()
        self._table.counters.wakeups += 1

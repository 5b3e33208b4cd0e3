"""The scheduler's one background task: it starts what is due, and sleeps until more is."""

from collections.abc import Callable
from math import inf

from aiodefer._callbacks import TASK, THREAD
from aiodefer._clock import VirtualClock
from aiodefer._runtime import Host, Signal
from aiodefer._state.job import Attempt, Job, Work
from aiodefer._state.progress import Obstacle, Progress
from aiodefer._state.series import Series
from aiodefer._state.table import WALL_CHECK_INTERVAL, JobTable
from aiodefer.timers._timeline import Entry, Timeline

from .filing import Filing
from .outcomes import Outcomes
from .pool import Continuation, Pool
from .runner import Runner

# How much of each kind of work one turn does, before the loop's other tasks get theirs.
_BATCH = 256
_MAIL_PER_TURN = 4 * _BATCH


class Dispatcher:
    def __init__(
        self,
        table: JobTable,
        progress: Progress,
        host: Host,
        filing: Filing,
        runner: Runner,
        outcomes: Outcomes,
    ) -> None:
        self._table = table
        self._inbox = table.inbox
        self._progress = progress
        self._host = host
        self._filing = filing
        self._runner = runner
        self._outcomes = outcomes
        self._is_virtual = isinstance(table.clock, VirtualClock)
        self.sleeps_until = inf

    async def serve(self, is_done: Callable[[], bool], until: float = inf) -> None:
        """Take turns until `is_done()` after one of them, or until that monotonic time."""
        inbox, monotonic = self._inbox, self._table.monotonic
        while True:
            self._take_turn()
            if is_done():
                return
            deadline = self._next_deadline()
            if inbox.has_mail() or deadline <= monotonic():
                await self._host.checkpoint()
            else:
                await self._sleep(deadline, until)
                # A virtual clock has reached `until` only once all that was due by then has run.
                if self._is_virtual and self._filing.stop is not None and not inbox.has_mail():
                    return
            if not self._is_virtual and monotonic() >= until:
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
        if filing.wall.size:
            filing.read_wall_clock(_BATCH)

        now = table.monotonic()
        if runner.timeouts.size:
            for _ in range(_BATCH):
                if (timeout := runner.timeouts.pop_due(now)) is None:
                    break
                runner.time_out(timeout[2])
        inbox.is_behind = self._release(filing.timers, now, budget)
        if filing.flushed.size and not inbox.is_behind:
            self._release(filing.flushed, inf, budget)
        for pool in runner.task_pool, runner.thread_pool:
            if pool.backlog.size:
                self._admit_backlog(pool, now)
        if runner.threads.waiting:
            runner.threads.send_for_threads()
        table.tidy()

    def _release(self, timeline: Timeline[Work], now: float, budget: int) -> bool:
        """Offer the work that is due. Returns whether any is left."""
        pop_due, pool = timeline.pop_due, self._runner.task_pool
        while budget > 0:
            # Plain jobs start together, for as long as they have room and overtake nobody.
            plain: list[Entry[Work]] = []
            room = 0 if pool.backlog.size else min(budget, pool.free)
            while (entry := pop_due(now)) is not None and room > 0 and entry[2]._options.is_plain:
                plain.append(entry)
                room -= 1
            if plain:
                self._start_plain(plain)
            if entry is None:
                break
            budget -= len(plain) + 1
            work = entry[2]
            if type(work) is Job and type(work._timing) is Series:
                self._filing.take_slot(work, work._timing)
                self._filing.file(work)
            else:
                self._offer(work, entry[0], False)
        return timeline.next_deadline() <= now

    def _start_plain(self, due: list[Entry[Work]]) -> None:
        attempts = self._progress.start_all(due, self._runner)
        if len(attempts) < len(due):
            for entry in due:
                self._filing.file(entry[2])  # Those that were postponed.
        self._runner.start_tasks(attempts)

    def _admit_backlog(self, pool: Pool, now: float) -> None:
        for _ in range(_BATCH):
            if not pool.has_room():
                return
            # Due jobs that this turn has not reached may belong ahead of the backlog.
            unreached = self._filing.timers.next_deadline()
            if (entry := pool.backlog.pop_due(unreached if unreached <= now else inf)) is None:
                return
            waiter = entry[2]
            if isinstance(waiter, Continuation):
                self._runner.start_tasks([waiter.attempt])
            else:
                self._offer(waiter, entry[0], True)

    def _offer(self, work: Work, deadline: float, is_next_in_line: bool) -> None:
        """Start `work`, which fell due at `deadline`, or leave it waiting for what it lacks."""
        runner, options = self._runner, work._options
        place = options.place
        pool = (
            runner.task_pool if place is TASK else runner.thread_pool if place is THREAD else None
        )
        has_room = pool is None or (pool.has_room() and (is_next_in_line or not pool.backlog.size))
        answer = self._progress.start(work, deadline, options, has_room, runner)
        if type(answer) is Attempt:
            runner.start(answer)
        elif answer is Obstacle.ROOM:
            assert pool is not None
            pool.backlog.arm(work, deadline, work._id)
        elif answer is Obstacle.MOVED or (
            answer is Obstacle.LATE and not self._outcomes.expire_if_late(work)
        ):
            self._filing.file(work)

    def _next_deadline(self) -> float:
        filing, runner, clock = self._filing, self._runner, self._table.clock
        for pool in runner.task_pool, runner.thread_pool:
            if pool.backlog.size and pool.has_room():
                return -inf
        if filing.flushed.size:
            return -inf
        deadline = filing.timers.next_deadline()
        if runner.timeouts.size:
            deadline = min(deadline, runner.timeouts.next_deadline())
        if filing.wall.size:
            # Rounded, because a float cannot hold a timestamp's microseconds exactly.
            wait = round(filing.wall.next_deadline() - clock.now().timestamp(), 6)
            if not self._is_virtual:  # A virtual clock says when it steps.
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
                await self._host.checkpoint()
                return
            if not self._is_virtual:
                await bell.wait_for(min(deadline, until) - clock.monotonic())
            elif is_stopping:
                assert isinstance(clock, VirtualClock)
                await clock._run_until(lambda: inbox.was_rung, until)
            else:
                await bell.wait()
        finally:
            inbox.wake_up()
        self._table.counters.wakeups += 1

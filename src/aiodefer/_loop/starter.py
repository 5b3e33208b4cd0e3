"""Starting due work in order: by priority and deadline, as pools and limits allow."""

from dataclasses import dataclass
from math import inf

from aiodefer._policy.limit import rank_of
from aiodefer._state.admission import Obstacle, admit, admit_all
from aiodefer._state.attempt import Attempt
from aiodefer._state.groups import Continuation, Group, Pool
from aiodefer._state.job import Job, Work
from aiodefer._state.series import Series
from aiodefer._state.table import JobTable
from aiodefer.timers._timeline import Entry, Timeline, disarm

from .filing import Filing
from .outcomes import Outcomes
from .runner import Runner


@dataclass(eq=False)
class Starter:
    """Work goes from its timer to the runner. If it cannot, it waits in the backlog of its group
    or else of its pool, and while anything waits there, newcomers queue behind it.
    """

    _table: JobTable
    _filing: Filing
    _runner: Runner
    _outcomes: Outcomes

    def release_timers(self, now: float, budget: int) -> float:
        """Offer what is due. Returns the rank of the first due work that is left, or infinity."""
        for priority, timeline in self._filing.by_priority.items():
            budget = self._release(timeline, now, budget)
            if (deadline := timeline.next_deadline()) <= now:
                return rank_of(priority, deadline) if deadline > -inf else deadline
        while self._filing.flushed.size and budget > 0:
            budget -= 1
            if (entry := self._filing.flushed.pop_due(inf)) is not None:
                self._offer_ranked(entry[2], entry[0], False)
        return inf

    def review_groups(self, now: float, budget: int) -> None:
        """Look again at the groups whose room has changed, or whose time has come."""
        mail, timers = self._table.inbox.groups, self._table.groups.timers
        for _ in range(budget):
            if mail:
                if (group := self._table.groups.find(mail.popleft())) is not None:
                    self._review(group)
            elif (entry := timers.pop_due(now)) is not None:
                self._review(entry[2])
            else:
                return

    def admit_backlog(self, pool: Pool, unreached: float, budget: int) -> None:
        """`unreached` is the rank of due work that is still in a timer, and may belong ahead."""
        for _ in range(budget):
            if not pool.has_room() or (entry := pool.backlog.pop_due(unreached)) is None:
                return
            waiter = entry[2]
            if isinstance(waiter, Continuation):
                self._runner.start_tasks([waiter.attempt], pool)
            elif isinstance(waiter, Group):
                first = waiter.backlog.first()
                if first is not None and first[:2] == entry[:2]:
                    waiter.backlog.pop_due(inf)
                    self._offer_ranked(first[2], first[0], True)
                self._review(waiter)
            else:
                self._offer_ranked(waiter, entry[0], True)

    def _release(self, timeline: Timeline[Work], now: float, budget: int) -> int:
        """Returns what is left of `budget`."""
        pop_due, pool, table = timeline.pop_due, self._runner.task_pool, self._table
        while budget > 0:
            # Plain jobs start together, for as long as they have room and overtake nobody.
            room = 0 if pool.backlog.size else min(budget, pool.free)
            plain = []
            while (entry := pop_due(now)) is not None and room > 0 and entry[2]._options.is_plain:
                plain.append(entry)
                room -= 1
            if plain:
                budget -= len(plain)
                self._start_plain(plain)
            if entry is None:
                break
            budget -= 1
            work = entry[2]
            if type(work) is Job and type(work._timing) is Series:
                self._filing.take_slot(work, work._timing)
                self._filing.file(work)
            else:
                self._offer(work, entry[0], False)
            if table.inbox.arrivals and table.inbox.arrivals[0][0] == now:
                return 0  # A run has posted a job for this very instant, which may come first.
        return budget

    def _start_plain(self, due: list[Entry[Work]]) -> None:
        attempts = admit_all(self._table, due, self._runner)
        if len(attempts) < len(due):
            for entry in due:
                self._filing.file(entry[2])  # Those that were postponed or paused.
        self._runner.start_tasks(attempts, self._runner.task_pool)

    def _offer_ranked(self, work: Work, rank: float, is_next_in_line: bool) -> None:
        deadline = work._deadline
        if rank_of(work._options.priority, deadline) == rank:
            self._offer(work, deadline, is_next_in_line)
        else:
            self._filing.file(work)

    def _offer(self, work: Work, deadline: float, is_next_in_line: bool) -> None:
        """Start `work`, which fell due at `deadline`, or leave it waiting for what it lacks."""
        runner, options = self._runner, work._options
        pool = runner.pools[options.place]
        answer = admit(self._table, work, deadline, options, runner, pool, is_next_in_line)
        if type(answer) is Attempt:
            runner.start(answer)
        elif type(answer) is Group:
            answer.backlog.arm(work, rank_of(options.priority, deadline), work._id)
            if answer.backlog.might_be_first(work):
                self._review(answer)
        elif answer is Obstacle.ROOM:
            pool.backlog.arm(work, rank_of(options.priority, deadline), work._id)
        elif answer is Obstacle.CHANGED or (
            answer is Obstacle.LATE and not self._outcomes.expire_if_late(work)
        ):
            self._filing.file(work)

    def _review(self, group: Group) -> None:
        """Put `group` where it should now wait: for a pool, for a time, or for a run to end."""
        table = self._table
        disarm(group)
        if not group.backlog.size:
            look_at = table.groups.forget_if_idle(group, table.monotonic())
        elif (first := group.backlog.first()) is None:
            look_at = -inf  # Cancelled jobs still hide it.
        else:
            options = first[2]._options
            look_at = table.groups.opens_at(group, options.limit)
            if look_at <= table.monotonic():
                self._runner.pools[options.place].backlog.arm(group, first[0], first[1])
                return
        if look_at != inf:
            table.groups.timers.arm(group, look_at, group._serial)

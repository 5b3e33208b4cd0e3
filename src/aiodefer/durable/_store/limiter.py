"""The limits of one turn: their locks, who may start, and the waitlists of those who may not."""

from collections.abc import Iterable, Sequence

from aiodefer._policy.limit import Limit
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.claims import ClaimResult, NewJob
from aiodefer.durable._rules.limits import (
    BudgetRow,
    Rank,
    SharedBudget,
    Waitlist,
    budget_digest,
    task_digest,
    waitlist_digest,
)
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.turn import Turn

from . import budgets
from .statements import Statements, Survey

# How many rows one turn may park, or un-park, beyond those that it has met.
_SWEEP = 2000


class Limiter:
    """Call `lock`, `load`, whatever the claim needs, and then `close`.

    Attributes:
        has_moved_on: Whether another claim would meet other rows or waitlists than this one.
    """

    def __init__(self, statements: Statements, turn: Turn, survey: Survey) -> None:
        self.has_moved_on = False
        self._statements = statements
        self._turn = turn
        self._survey = survey
        self._now = survey.now
        self._names = {
            digest: name
            for name in turn.names
            if (digest := task_digest(name)) not in survey.paused_tasks
        }
        self._freed = {result.claim.budget for result in turn.results if result.claim.budget}
        self._locked: list[BudgetRow] = []
        self._budgets: dict[str, SharedBudget] = {}
        self._stored: dict[str, Waitlist] = {}
        self._waitlists: dict[str, Waitlist] = {}
        self._parking: dict[int, str] = {}

    def lock(self, visible: Iterable[NewJob | Row]) -> bool:
        """Lock each budget that this turn can touch. False if there is none."""
        limits, room = self._turn.limits, self._turn.room
        digests = self._freed | {
            budget_digest(limit, job.limit_group)
            for job in visible
            if (limit := limits.get(job.name)) is not None
        }
        if room and self._survey.has_waitlists:
            due = budgets.due_waitlists(self._statements, self._names, self._now, room)
            digests.update(each.budget for each in due)
        if digests:
            self._locked = self._statements.lock_budgets(sorted(digests))
        return bool(digests)

    def load(self, now: Micros, holds: Sequence[tuple[ClaimResult, Micros]]) -> None:
        """`now` was read after the locks were taken, so a group's starts are counted in order."""
        self._now = now
        self._budgets = budgets.load_budgets(self._statements, self._locked, now)
        for result, until in holds:
            if result.claim.budget:
                self._budgets[result.claim.budget].hold(until)
        for waitlist in budgets.waitlists_of(self._statements, self._budgets):
            self._stored[waitlist.digest] = waitlist
            if waitlist.task not in self._names:
                if waitlist.budget in self._freed:
                    waitlist = self._reopened(waitlist)
                if waitlist.task not in self._survey.paused_tasks:
                    self._budgets[waitlist.budget].rivals.append(waitlist)
            elif self._limit_of(waitlist) is None and self._turn.room:
                budgets.unpark(self._statements, waitlist.digest, _SWEEP)
                self.has_moved_on = True
            self._waitlists[waitlist.digest] = waitlist

    def first_parked(self) -> list[tuple[Rank, str]]:
        """The parked rows that their groups have room for, each with its waitlist's digest."""
        turn, counts = self._turn, {}
        for waitlist in self._waitlists.values():
            if (limit := self._limit_of(waitlist)) is not None:
                counts[waitlist.digest] = self._budgets[waitlist.budget].room(limit, turn.room)
        return budgets.first_parked(self._statements, counts, turn.room, suspects=turn.suspects)

    def waitlist_of(self, job: NewJob | Row) -> str | None:
        if (limit := self._turn.limits.get(job.name)) is None:
            return None
        return waitlist_digest(budget_digest(limit, job.limit_group), job.name)

    def has_room(self, job: NewJob | Row, rank: Rank) -> bool:
        if (limit := self._turn.limits.get(job.name)) is None:
            return True
        budget = self._budgets[budget_digest(limit, job.limit_group)]
        return budget.opens_at(limit, rank) <= self._now

    def take(self, job: NewJob | Row) -> str | None:
        """Count its start, and return the `budget` of its claim."""
        if (limit := self._turn.limits.get(job.name)) is None:
            return None
        digest = budget_digest(limit, job.limit_group)
        self._budgets[digest].take(limit, self._turn.lease)
        return digest

    def park(self, job: NewJob | Row) -> None:
        """At `close`, by when its row must be pending."""
        budget = budget_digest(self._turn.limits[job.name], job.limit_group)
        digest = self._parking[job.id] = waitlist_digest(budget, job.name)
        # Even over one that is there: if its group is stale, each turn would un-park these rows.
        task = task_digest(job.name)
        self._waitlists[digest] = Waitlist(digest, budget, task, job.limit_group, self._now)
        self.has_moved_on = True

    def sweep(self, name: str, priority: int) -> None:
        """Also park the next rows of this task that are in groups which were found full."""
        limit, full = self._turn.limits[name], set(self._parking.values())
        self._flush()
        for id, group in self._statements.peek_waiting(name, priority, self._now, _SWEEP):
            if (digest := waitlist_digest(budget_digest(limit, group), name)) in full:
                self._parking[id] = digest

    def close(self) -> Micros | None:
        """Write it all. Returns the earliest time that a waitlist was brought forward to."""
        statements = self._statements
        self._flush()
        rows = [(row, self._budgets[row.digest].to_row()) for row in self._locked]
        if changed_budgets := [new for old, new in rows if new != old]:
            statements.upsert("aiodefer_budgets", BudgetRow._fields, changed_budgets)

        own = {each.digest: 1 for each in self._waitlists.values() if each.task in self._names}
        heads = budgets.first_parked(statements, own, len(own), suspects=True)
        ranks = {digest: rank for rank, digest in heads}
        changed, emptied, news = [], own.keys() - ranks.keys(), []
        for digest, waitlist in self._waitlists.items():
            if digest in ranks:
                waitlist = self._judged(waitlist, ranks[digest])
            elif digest not in own and self._budgets[waitlist.budget].has_started:
                waitlist = self._reopened(waitlist)  # It may have stood back for this start.
            before = self._stored.get(digest)
            if digest in emptied or waitlist.visible_at > self._now:
                self.has_moved_on |= before is not None and before.visible_at <= self._now
            if digest not in emptied and waitlist != before:
                changed.append(waitlist)
                if before is None or waitlist.visible_at < before.visible_at:
                    news.append(waitlist.visible_at)
        budgets.write_waitlists(statements, changed, emptied)
        return min(news, default=None)

    def next_visible(self, horizon: Micros) -> Micros | None:
        if not (self._survey.has_waitlists or self._waitlists):
            return None
        return budgets.next_waitlist(self._statements, self._names, horizon)

    def _flush(self) -> None:
        if self._parking:
            self._statements.park(self._parking, self._now)
            self._parking = {}

    def _limit_of(self, waitlist: Waitlist) -> Limit | None:
        """None unless this worker's declaration would park those rows there."""
        limit = self._turn.limits.get(self._names.get(waitlist.task, ""))
        if limit is None or budget_digest(limit, waitlist.limit_group) != waitlist.budget:
            return None
        return limit

    def _reopened(self, waitlist: Waitlist) -> Waitlist:
        return waitlist._replace(visible_at=min(waitlist.visible_at, self._now))

    def _judged(self, waitlist: Waitlist, rank: Rank) -> Waitlist:
        waitlist = waitlist._replace(priority=-rank[0], due_at=rank[1], job_id=rank[2])
        if (limit := self._limit_of(waitlist)) is not None:
            opens_at = self._budgets[waitlist.budget].opens_at(limit, rank)
            if opens_at > self._now:
                return waitlist._replace(visible_at=opens_at)
        return self._reopened(waitlist)

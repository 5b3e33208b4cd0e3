"""The limits of one turn: who may start, and the waitlists of those who may not. Free of I/O."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from aiodefer._policy.limit import Limit
from aiodefer._policy.timescales import Micros

from .claims import Candidate
from .limits import (
    BudgetRow,
    Rank,
    SharedBudget,
    Waitlist,
    budget_digest,
    task_digest,
    waitlist_digest,
)
from .turn import Turn


class GroupWrites(NamedTuple):
    """What a turn has to write about its groups."""

    budgets: list[BudgetRow]
    waitlists: list[Waitlist]
    emptied: Collection[str]  # The digests of the waitlists to delete.
    wake_at: Micros | None  # The earliest time that a waitlist was brought forward to.
    has_closed_one: bool  # Whether a waitlist that was due is so no longer.


def budgets_to_lock(turn: Turn, jobs: Iterable[Candidate], due: Iterable[str]) -> list[str]:
    """The budgets that a turn can touch, in locking order. `due` are those with a due waitlist."""
    of_jobs = (
        budget_digest(limit, job.limit_group)
        for job in jobs
        if (limit := turn.limits.get(job.name)) is not None
    )
    return sorted({*_freed_budgets(turn), *of_jobs, *due})


def _freed_budgets(turn: Turn) -> set[str]:
    return {result.claim.budget for result in turn.results if result.claim.budget}


class LockedGroups:
    """The budgets that a turn has locked, and their waitlists.

    Args:
        paused: The digests of the paused tasks.
        now: Read after the locks were taken, so that a group's starts are counted in order.
    """

    def __init__(
        self,
        turn: Turn,
        paused: Collection[str],
        budgets: Mapping[str, SharedBudget],
        waitlists: Iterable[Waitlist],
        now: Micros,
    ) -> None:
        self._turn = turn
        self._budgets = budgets
        self._now = now
        self._names = {
            digest: name for name in turn.names if (digest := task_digest(name)) not in paused
        }
        self._stored = {waitlist.digest: waitlist for waitlist in waitlists}
        self._waitlists = dict(self._stored)
        self._parked: list[tuple[Rank, str]] = []
        freed = _freed_budgets(turn)
        for digest, waitlist in self._stored.items():
            if waitlist.task not in self._names:
                if waitlist.budget in freed:
                    waitlist = self._waitlists[digest] = self._made_due(waitlist)
                if waitlist.task not in paused:
                    budgets[waitlist.budget].rivals.append(waitlist)

    def room_on_waitlists(self) -> dict[str, int]:
        """How many jobs could start from each of this worker's waitlists."""
        rooms = {}
        for each in self._own_waitlists():
            limit, budget = self._limit_of(each), self._budgets[each.budget]
            rooms[each.digest] = 0 if limit is None else budget.room(limit, self._turn.room)
        return rooms

    def outdated_waitlists(self) -> list[str]:
        """This worker's waitlists that its limits would not use. Their jobs are judged afresh."""
        return [each.digest for each in self._own_waitlists() if self._limit_of(each) is None]

    def waitlist_of(self, name: str, limit_group: str | None) -> str | None:
        if (limit := self._turn.limits.get(name)) is None:
            return None
        return waitlist_digest(budget_digest(limit, limit_group), name)

    def has_room(self, job: Candidate, rank: Rank) -> bool:
        if (limit := self._turn.limits.get(job.name)) is None:
            return True
        budget = self._budgets[budget_digest(limit, job.limit_group)]
        return budget.opens_at(limit, rank) <= self._now

    def take(self, job: Candidate) -> str | None:
        """Count the job's start, and return the `budget` of its claim."""
        if (limit := self._turn.limits.get(job.name)) is None:
            return None
        digest = budget_digest(limit, job.limit_group)
        self._budgets[digest].take(limit, self._turn.lease)
        return digest

    def park(self, job: Candidate) -> str:
        """Put a job whose group is full on a waitlist, and return that waitlist's digest."""
        budget = budget_digest(self._turn.limits[job.name], job.limit_group)
        digest, task = waitlist_digest(budget, job.name), task_digest(job.name)
        # Even over one that is there: if its group is stale, each turn would un-park these rows.
        self._waitlists[digest] = Waitlist(digest, budget, task, job.limit_group, self._now)
        self._parked.append(((-job.priority, job.due_at, job.id), digest))
        return digest

    def writes(self, still_parked: Iterable[tuple[Rank, str]]) -> GroupWrites:
        """Work out what the turn must write about its budgets and waitlists.

        `still_parked` includes the first job that is left on each of this worker's waitlists.
        """
        heads = {digest: rank for rank, digest in sorted([*still_parked, *self._parked])[::-1]}
        own = {each.digest for each in self._own_waitlists()}
        emptied = own - heads.keys()
        changed, wake_times, has_closed_one = [], [], False
        for digest, waitlist in self._waitlists.items():
            if digest in heads:
                waitlist = self._with_first_job(waitlist, heads[digest])
            elif digest not in own and self._budgets[waitlist.budget].has_started:
                waitlist = self._made_due(waitlist)  # It may have stood back for this start.
            before = self._stored.get(digest)
            if digest in emptied or waitlist.visible_at > self._now:
                has_closed_one |= before is not None and before.visible_at <= self._now
            if digest not in emptied and waitlist != before:
                changed.append(waitlist)
                if before is None or waitlist.visible_at < before.visible_at:
                    wake_times.append(waitlist.visible_at)
        budgets = [row for each in self._budgets.values() if (row := each.to_row()) != each.row]
        return GroupWrites(budgets, changed, emptied, min(wake_times, default=None), has_closed_one)

    def _own_waitlists(self) -> list[Waitlist]:
        return [each for each in self._waitlists.values() if each.task in self._names]

    def _limit_of(self, waitlist: Waitlist) -> Limit | None:
        """The limit of a waitlist's task, unless this worker would park its jobs elsewhere."""
        limit = self._turn.limits.get(self._names.get(waitlist.task, ""))
        if limit is None or budget_digest(limit, waitlist.limit_group) != waitlist.budget:
            return None
        return limit

    def _made_due(self, waitlist: Waitlist) -> Waitlist:
        return waitlist._replace(visible_at=min(waitlist.visible_at, self._now))

    def _with_first_job(self, waitlist: Waitlist, rank: Rank) -> Waitlist:
        waitlist = waitlist._replace(priority=-rank[0], due_at=rank[1], job_id=rank[2])
        if (limit := self._limit_of(waitlist)) is not None:
            opens_at = self._budgets[waitlist.budget].opens_at(limit, rank)
            if opens_at > self._now:
                return waitlist._replace(visible_at=opens_at)
        return self._made_due(waitlist)

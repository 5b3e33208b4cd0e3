"""The part of a turn that finds due rows, and claims those that may start."""

from collections.abc import Sequence
from operator import attrgetter, itemgetter

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.claims import (
    ClaimResult,
    NewJob,
    claim_row,
    keep_own,
    plain_claims,
    set_aside,
    will_be_suspect,
    will_run,
)
from aiodefer.durable._rules.limits import Rank, task_digest
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.rowset import RowSet
from aiodefer.durable._rules.turn import Turn

from .limiter import Limiter
from .statements import Statements, Survey
from .transactions import write_rows


class Claim:
    """Call `lock`, then `load_limits` if that says so, and then `take`."""

    def __init__(self, statements: Statements, turn: Turn, survey: Survey) -> None:
        self.has_met_suspect = False
        self.has_moved_on = False
        self.news: Micros | None = None
        self._statements = statements
        self._turn = turn
        self._survey = survey
        self._now = survey.now
        self._names = turn.names
        if paused := survey.paused_tasks:
            self._names = [name for name in turn.names if task_digest(name) not in paused]
        self._visible: list[NewJob | Row] = []
        self._limiter: Limiter | None = None

    def lock(self) -> bool:
        """Lock the first visible rows, and the turn's budgets. False if it has no budgets."""
        turn, survey = self._turn, self._survey
        if turn.room:
            self._visible = self._lock_visible()
        if turn.limits or survey.has_waitlists:
            self._limiter = Limiter(self._statements, turn, survey)
            return self._limiter.lock(self._visible)
        return False

    def load_limits(self, now: Micros, holds: Sequence[tuple[ClaimResult, Micros]]) -> None:
        assert self._limiter is not None
        self._now = now
        self._limiter.load(now, holds)

    def take(self) -> list[Row]:
        """The claims, in the order in which they should start."""
        visible, limiter = self._visible, self._limiter
        new = [job for job in visible if isinstance(job, NewJob)]
        if limiter is None and len(new) == len(visible):
            return self._claim_plain(new, {})
        claims = self._judge(self._meet())
        if limiter is not None:
            self._announce(limiter.close())
            self.has_moved_on |= limiter.has_moved_on
        return claims

    def next_visible(self, horizon: Micros) -> Micros | None:
        """When there is next something to claim, unless that is after `horizon`."""
        time = self._statements.next_visible(
            self._names, self._survey.priorities, horizon, suspects=self._turn.suspects
        )
        opening = None if self._limiter is None else self._limiter.next_visible(horizon)
        return min((each for each in (time, opening) if each is not None), default=None)

    def _lock_visible(self) -> list[NewJob | Row]:
        statements, turn, now = self._statements, self._turn, self._now
        visible: list[NewJob | Row] = []
        for priority in self._survey.priorities:
            if room := turn.room - len(visible):
                visible += statements.lock_waiting(
                    self._names, priority, now, room, suspects=turn.suspects
                )
        if turn.seeks_lapses or len(visible) < turn.room:
            lapsed = statements.lock_lapsed(self._names, now, turn.room, suspects=turn.suspects)
            if lapsed:  # Renewed at once, so that they count among their groups' runs.
                rows = RowSet(lapsed, (), now, tick=0)
                visible += keep_own(rows, lapsed, turn.held, turn.lease)
                write_rows(statements, rows)
        visible.sort(key=attrgetter("visible_at", "id"))
        if len(self._survey.priorities) > 1:
            visible.sort(key=attrgetter("priority"), reverse=True)
        return visible[: turn.room]

    def _meet(self) -> list[tuple[Rank, NewJob | Row]]:
        """The first rows, visible or parked, as many as there is room for. All are locked."""
        met = [((-job.priority, job.visible_at or 0, job.id), job) for job in self._visible]
        limiter, room = self._limiter, self._turn.room
        if limiter is None or not (parked := limiter.first_parked()):
            return met
        ranks = sorted([*map(itemgetter(0), met), *map(itemgetter(0), parked)])
        last = ranks[:room][-1]
        wanted = {rank[2]: (rank, waitlist) for rank, waitlist in parked if rank <= last}
        met = [(rank, job) for rank, job in met if rank <= last]
        found = self._statements.lock_parked(wanted)
        rows = RowSet(found, (), self._now, tick=0)
        for row in found:
            rank, waitlist = wanted[row.id]
            if limiter.waitlist_of(row) == waitlist and row.due_at <= self._now:
                met.append((rank, row))
            else:  # It has changed since it was parked, or the clock has.
                rows.put(row._replace(budget=None))
                self.has_moved_on = True
        self._announce(write_rows(self._statements, rows))
        return sorted(met, key=itemgetter(0))

    def _judge(self, met: list[tuple[Rank, NewJob | Row]]) -> list[Row]:
        turn, limiter = self._turn, self._limiter
        locked = (job for _, job in met if isinstance(job, Row))
        rows = RowSet(locked, (), self._now, tick=0, declared=self._statements.declared)
        met = self._keep_suspect_apart(met)
        claims: dict[int, Row] = {}
        budgets: dict[int, str | None] = {}
        new, refused = [], []
        for rank, job in met:
            if isinstance(job, Row) and _is_paused(job):
                set_aside(rows, job)
                self.has_moved_on = True
                continue
            if limiter is not None and will_run(rows, job):
                if not limiter.has_room(job, rank):
                    refused.append(job)
                    if isinstance(job, Row) and job.is_leased:
                        set_aside(rows, job)
                    continue
                budgets[job.id] = limiter.take(job)
            if isinstance(job, Row):
                claims[job.id] = claim_row(rows, job, turn.lease, turn.worker, budgets.get(job.id))
            else:
                new.append(job)
        write_rows(self._statements, rows)
        write_runs(self._statements, rows, turn)
        claims.update((row.id, row) for row in self._claim_plain(new, budgets))
        if limiter is not None and refused:
            for job in refused:
                limiter.park(job)
            if len(self._visible) == turn.room < 2 * len(refused):
                limiter.sweep(refused[-1].name, refused[-1].priority)
        return [claims[job.id] for _, job in met if job.id in claims]

    def _keep_suspect_apart(
        self, met: list[tuple[Rank, NewJob | Row]]
    ) -> list[tuple[Rank, NewJob | Row]]:
        for rank, job in met:
            is_suspect = isinstance(job, Row) and will_be_suspect(job) and not _is_paused(job)
            if is_suspect and (self._limiter is None or self._limiter.has_room(job, rank)):
                self.has_met_suspect = True
                return [(rank, job)] if self._turn.is_calm else []
        return met

    def _claim_plain(self, jobs: list[NewJob], budgets: dict[int, str | None]) -> list[Row]:
        turn, now = self._turn, self._now
        if jobs:
            ids = [job.id for job in jobs]
            self._statements.claim_plain(ids, now, turn.lease, turn.worker, budgets)
        return plain_claims(jobs, now, turn.lease, turn.worker, budgets)

    def _announce(self, visible_at: Micros | None) -> None:
        if visible_at is not None and (self.news is None or visible_at < self.news):
            self.news = visible_at
            self._statements.announce(visible_at)


def _is_paused(row: Row) -> bool:
    """One that is withdrawn or damaged is claimed all the same, for its worker to end it."""
    return row.awaits_resume and not (row.is_withdrawn or row.is_damaged)


def write_runs(statements: Statements, rows: RowSet, turn: Turn) -> None:
    if turn.keeps_history:
        runs = [run for run, _ in rows.runs]
    else:
        runs = [run.unlisted() for run, is_wanted in rows.runs if is_wanted]
    if runs:
        statements.write_runs(runs)

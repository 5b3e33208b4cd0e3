"""The part of a turn that locks due jobs and their budgets, and writes which of them start."""

from collections.abc import Sequence

from aiodefer._log import logger
from aiodefer._policy.timescales import Micros, soonest
from aiodefer.durable._rules.claims import Candidate, end_of_snooze, keep_own, will_be_suspect
from aiodefer.durable._rules.groups import LockedGroups, budgets_to_lock
from aiodefer.durable._rules.limits import Rank, task_digest
from aiodefer.durable._rules.row import SAME_ARGS, Row
from aiodefer.durable._rules.rowset import RowSet, Writes
from aiodefer.durable._rules.starts import Starts, choose_starts, rank_of
from aiodefer.durable._rules.turn import Turn
from aiodefer.durable._steps.tables import write_rows
from aiodefer.durable._store.sql import Answer, known
from aiodefer.durable._store.statements import Statements

from . import limits


class Claim:
    """Asks for the due jobs along with the turn's first statements, and judges them afterwards."""

    def __init__(self, statements: Statements, turn: Turn) -> None:
        self._statements = statements
        self._turn = turn
        self._due = statements.lock_due(turn) if turn.room else known([])
        self._due_budgets = limits.budgets_of_due_waitlists(statements, turn)
        self._paused = statements.paused_tasks("digest")

    def receive(self) -> None:
        """Wait for what has been asked."""
        self._paused()

    def take(self, ended: RowSet, writes: Writes) -> tuple[Starts, Micros]:
        """Claim what may start once the turn's `writes` are made. Also gives the time of that."""
        statements, turn = self._statements, self._turn
        candidates = self._candidates(ended, writes)
        groups, now = self._lock_groups(candidates, ended)
        parked: Answer[list[tuple[Rank, str]]] = known([])
        if rooms := groups.room_on_waitlists():
            outdated = groups.outdated_waitlists() if turn.room else []
            for waitlist in outdated:
                limits.unpark(statements, waitlist)
            first = statements.lock_parked(rooms, turn)
            # One more of each waitlist than can start, so that its next job is among them.
            parked = statements.first_parked({digest: room + 1 for digest, room in rooms.items()})
            candidates += first()

        locked = [job for job in candidates if isinstance(job, Row)]
        rows = RowSet(locked, (), now, tick=0, declared=statements.context.declared)
        starts = choose_starts(turn, rows, candidates, groups, self._sizes(locked))
        starts.should_claim_again |= bool(rooms and outdated)
        is_full_of_parked = len(candidates) >= turn.room and 2 * len(starts.parked) > turn.room
        more = limits.in_full_groups(statements, groups, starts, now) if is_full_of_parked else {}

        later = write_with_history(statements, rows, turn)
        statements.claim_plain(starts.new)
        limits.park(statements, {job.id: each for job, each in starts.parked.items()} | more, now)
        moved = {*later.deleted, *(row.id for row in later.updated)}
        group_writes = groups.writes(each for each in parked() if each[0][2] not in moved)
        limits.write_groups(statements, group_writes)
        starts.should_claim_again |= group_writes.has_closed_one
        if len(self._due_budgets()) >= turn.room > 0:
            limits.mark_open(statements, turn, now)

        taken = {job.id for job in (*starts.claims, *starts.parked)}
        for row in (*writes.opened, *later.opened):
            if row.id not in taken:
                statements.wake_workers(row.visible_at)
        statements.wake_workers(group_writes.wake_at)
        return starts, now

    def next_visible(self, horizon: Micros) -> Answer[Micros | None]:
        """When there is next something to claim, unless that is after `horizon`."""
        times = [
            self._statements.next_visible(self._turn, horizon),
            limits.next_waitlist(self._statements, self._turn, horizon),
        ]
        return lambda: soonest(each() for each in times)

    def with_arguments(self, claims: list[Row]) -> Answer[list[Row]]:
        """The claims, with the arguments that were too large to be read before."""
        found = self._statements.with_ids([each.id for each in claims if each.args == SAME_ARGS])

        def complete() -> list[Row]:
            whole = {row.id: row for row in found()}
            return [whole.get(claim.id, claim) for claim in claims] if whole else claims

        return complete

    def _candidates(self, ended: RowSet, writes: Writes) -> list[Candidate]:
        """The first jobs in line: the due ones that were locked, as the turn's writes left them."""
        turn, now, paused = self._turn, ended.now, self._paused()
        changed = {*writes.deleted, *(row.id for row in writes.updated)}
        due = [job for job in self._due() if job.id not in changed]
        if lapsed := [job for job in due if isinstance(job, Row) and job.is_leased]:
            # Renewed at once, so that they count among their groups' runs.
            rows = RowSet(lapsed, (), now, tick=0)
            due = [job for job in due if not keep_own(rows, job, turn.running, turn.lease)]
            write_rows(self._statements, rows)
        due += [
            row
            for row in writes.opened
            if row.name in turn.names
            and task_digest(row.name) not in paused
            and (turn.suspects or not will_be_suspect(row))
        ]
        # The database's clock may have stepped back since it found them.
        due = [job for job in due if (job.visible_at or 0) <= now]
        return due if len(due) <= turn.room else sorted(due, key=rank_of)[: turn.room]

    def _lock_groups(self, jobs: Sequence[Candidate], ended: RowSet) -> tuple[LockedGroups, Micros]:
        statements, turn = self._statements, self._turn
        if not (digests := budgets_to_lock(turn, jobs, self._due_budgets())):
            return LockedGroups(turn, (), {}, (), ended.now), ended.now
        rows = statements.lock_budgets(digests)
        waitlists = limits.waitlists_of(statements, digests)
        budgets, now = limits.load_budgets(statements, digests, rows)
        if damaged := [digest for digest, budget in budgets.items() if budget.is_damaged]:
            logger.warning(
                "The rows %s of aiodefer_budgets are damaged, so those groups' recent starts and "
                "holds are forgotten",
                damaged,
            )
        for result in turn.results:
            if result.snooze is not None and result.snooze.hold_limit and result.claim.budget:
                budgets[result.claim.budget].hold(end_of_snooze(ended, result.snooze))
        return LockedGroups(turn, self._paused(), budgets, waitlists(), now), now

    def _sizes(self, rows: Sequence[Row]) -> dict[int, int]:
        statements = self._statements
        if len(ids := [row.id for row in rows if row.args == SAME_ARGS]) <= 2:
            return {}  # No two are too much for a turn.
        sizes = f"SELECT id, {statements.args_size} FROM aiodefer_jobs"
        return dict(statements.query(f"{sizes} WHERE id {statements.in_numbers(':ids')}", ids=ids))


def write_with_history(statements: Statements, rows: RowSet, turn: Turn) -> Writes:
    """Write these rows, and those of their ended attempts that the worker keeps."""
    if turn.keeps_history:
        statements.write_runs([run for run, _ in rows.runs])
    else:
        statements.write_runs([run.unlisted() for run, is_wanted in rows.runs if is_wanted])
    return write_rows(statements, rows)

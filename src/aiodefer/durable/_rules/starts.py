"""Which of the jobs that a turn has locked start now. Free of I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from .claims import Candidate, claim_row, plain_claim, set_aside, will_be_suspect, will_run
from .groups import LockedGroups
from .limits import Rank
from .row import Row
from .rowset import RowSet
from .turn import MAX_TURN_BYTES, Turn


@dataclass
class Starts:
    """What a turn has decided, beside the changes to its `RowSet`.

    Attributes:
        claims: In the order in which their runs should begin.
        new: The claims that come from a `NewJob`, and so are not in the `RowSet`.
        parked: The waitlist of each job whose group is full.
        has_met_suspect: Whether a job on its last lease is next. It is then the only claim, if any.
        should_claim_again: Whether another claim would find other jobs than this one did.
    """

    claims: list[Row] = field(default_factory=list)
    new: list[Row] = field(default_factory=list)
    parked: dict[Candidate, str] = field(default_factory=dict)
    has_met_suspect: bool = False
    should_claim_again: bool = False


def rank_of(job: Candidate) -> Rank:
    """A job's place in line. A parked job has no `visible_at`, and counts from its due time."""
    return -job.priority, job.due_at if job.visible_at is None else job.visible_at, job.id


def choose_starts(
    turn: Turn,
    rows: RowSet,
    candidates: Iterable[Candidate],
    groups: LockedGroups,
    sizes: Mapping[int, int],
) -> Starts:
    """Go through the first candidates in line, and claim, park or set aside each.

    Args:
        rows: Holds each candidate that is a `Row`.
        sizes: The bytes of the arguments that were too large to be read along with their rows.
    """
    starts, size = Starts(), 0
    line = sorted(((rank_of(job), job) for job in candidates), key=itemgetter(0))[: turn.room]
    if (suspect := _first_suspect(line, groups)) is not None:
        starts.has_met_suspect, line = True, [suspect] if turn.can_run_alone else []
    for rank, job in line:
        if size >= MAX_TURN_BYTES:
            starts.should_claim_again = True
            break
        if isinstance(job, Row) and _is_paused(job):
            set_aside(rows, job)
            starts.should_claim_again = True
        elif isinstance(job, Row) and _is_misplaced(job, groups, rows):
            rows.put(job._replace(budget=None))
            starts.should_claim_again = True
        elif (needs_room := will_run(rows, job)) and not groups.has_room(job, rank):
            if isinstance(job, Row) and job.is_leased:
                set_aside(rows, job)
            starts.parked[job] = groups.park(job)
            starts.should_claim_again = True
        else:
            budget = groups.take(job) if needs_room else None
            if isinstance(job, Row):
                claim = claim_row(rows, job, turn.lease, turn.worker, budget)
            else:
                claim = plain_claim(job, rows.now, turn.lease, turn.worker, budget)
                starts.new.append(claim)
            starts.claims.append(claim)
            size += sizes.get(job.id, 0)
    return starts


def _first_suspect(
    line: Sequence[tuple[Rank, Candidate]], groups: LockedGroups
) -> tuple[Rank, Candidate] | None:
    for rank, job in line:
        is_suspect = isinstance(job, Row) and will_be_suspect(job) and not _is_paused(job)
        if is_suspect and groups.has_room(job, rank):
            return rank, job
    return None


def _is_paused(row: Row) -> bool:
    """Whether a pause holds the row. A withdrawn or damaged row is claimed anyway, to be ended."""
    return row.awaits_resume and not (row.is_withdrawn or row.is_damaged)


def _is_misplaced(row: Row, groups: LockedGroups, rows: RowSet) -> bool:
    """Whether a row is parked, and has changed since then or the clock has."""
    if row.visible_at is not None:
        return False
    return groups.waitlist_of(row.name, row.limit_group) != row.budget or row.due_at > rows.now

"""What a worker and its store tell each other."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from aiodefer._policy.limit import Limit
from aiodefer._policy.timescales import Micros

from .claims import ClaimResult
from .requests import Declare
from .row import Row

# A turn takes no further results, and no further large arguments, once it has this much of either.
# So no renewal waits long behind a turn.
MAX_TURN_BYTES = 2_000_000


class Turn(NamedTuple):
    """All that a worker has to tell the store and to ask of it, for one commit.

    Attributes:
        generation: How many times the store had been replaced at the worker's last turn.
        names: The tasks that the worker claims.
        room: How many jobs the worker can take.
        reports: The claims whose runs have reported progress, each with its latest.
        running: The token of each job that the worker holds, by id.
        suspects: Whether to look at jobs that are on their last lease.
        can_run_alone: Whether the worker can start such a job now.
        look_ahead: How far ahead to look for the next job.
        limits: The limit of each task that has one.
        watched: The jobs of which the worker asks whether to interrupt them.
    """

    generation: int
    lease: Micros
    worker: str
    keeps_history: bool
    names: Collection[str]
    look_ahead: Micros
    room: int = 0
    declarations: Sequence[Declare] = ()
    results: Sequence[ClaimResult] = ()
    renewals: Sequence[Row] = ()
    reports: Sequence[tuple[Row, str]] = ()
    running: Mapping[int, int] = MappingProxyType({})
    suspects: bool = True
    can_run_alone: bool = True
    limits: Mapping[str, Limit] = MappingProxyType({})
    watched: Collection[int] = ()

    @property
    def names_a_job_twice(self) -> bool:
        """Whether the worker has lost a job and claimed it again, and now speaks of both claims."""
        ids = [result.claim.id for result in self.results] + [row.id for row in self.renewals]
        return len(set(ids)) < len(ids)


class TurnReply(NamedTuple):
    """What a turn has done and found.

    Attributes:
        recorded: For each result, the row after it, or None if the result came too late.
        next_visible: When there is next something to claim, if the worker has room left.
        before_now: The worker's monotonic time before `now` was read. Leases count from it.
        after_now: The same time after `now` was read. Due times count from this one, so that
            leases and due times both err on the safe side.
        has_met_suspect: As in `Starts`, and so is `should_claim_again`.
        passed_over: The jobs whose results seemed plain, but need the general rules, because a
            signal has come for them. They are still leased.
    """

    recorded: list[Row | None]
    renewed: list[bool]
    claims: list[Row]
    to_interrupt: Collection[int]
    next_visible: Micros | None
    now: Micros
    before_now: float
    after_now: float
    has_met_suspect: bool = False
    should_claim_again: bool = False
    passed_over: Collection[int] = ()


class StoreReplacedError(Exception):
    """A turn was meant for a store that has since been replaced, and has done nothing."""

    def __init__(self, generation: int) -> None:
        self.generation = generation

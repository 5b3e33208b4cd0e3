"""What a worker and its store tell each other."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from aiodefer._policy.limit import Limit
from aiodefer._policy.timescales import Micros

from .claims import ClaimResult
from .requests import Declare
from .row import Row


class Turn(NamedTuple):
    """All that a worker has to tell the store and to ask of it, for one commit."""

    replacements: int  # The store's count of those, when the worker last heard from it.
    declarations: Sequence[Declare]
    results: Sequence[ClaimResult]
    renewals: Sequence[Row]
    lease: Micros
    names: Collection[str]
    room: int  # How many jobs it can take.
    held: Mapping[int, int]  # The token of each job that it runs, by id.
    suspects: bool  # Whether to look at jobs that are on their last lease.
    is_calm: bool  # Whether it can start one of those now.
    look_ahead: Micros
    worker: str
    keeps_history: bool
    seeks_lapses: bool = True  # Even if waiting jobs would fill its room.
    limits: Mapping[str, Limit] = MappingProxyType({})  # Of those of `names` that have one.
    watched: Collection[int] = ()  # The jobs of which it asks whether to interrupt them.


class TurnReply(NamedTuple):
    settled: list[Row | None]  # As `settle` returns them; for a plain result, its claim.
    renewed: list[bool]
    claims: list[Row]
    has_met_suspect: bool  # Then that is the only claim, if there is any.
    next_visible: Micros | None
    news: Micros | None  # The earliest time for which it has made a job claimable.
    now: Micros
    # The worker's monotonic time on either side of the reading of `now`. Leases count from the
    # first and due times from the second, so that both err on the safe side.
    before_now: float
    after_now: float
    has_moved_on: bool  # It has set rows aside, so that another claim would meet others.
    to_interrupt: Collection[int]


class StoreReplaced(NamedTuple):
    """The reply to a turn that was meant for an earlier store. Its claims were left alone."""

    replacements: int

"""The two transactions that write: a batch of callers' changes, and a worker's turn."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from aiodefer._clock import Clock, SystemClock
from aiodefer._errors import KeyConflictError
from aiodefer.durable._rules.claims import (
    Verdict,
    claim_rows,
    first_suspect,
    keep_own,
    renew,
    settle,
)
from aiodefer.durable._rules.requests import Change, Enqueue
from aiodefer.durable._rules.row import END_OF_TIME, Micros, Row, to_micros
from aiodefer.durable._rules.rowset import Ledger

from .base import Store


class Turn(NamedTuple):
    """All that a worker has to tell the store and to ask of it, for one commit."""

    verdicts: Sequence[Verdict]
    renewals: Sequence[Row]
    lease: Micros
    names: Collection[str]
    room: int  # How many jobs it can take.
    held: Mapping[int, int]  # The token of each job that it runs, by id.
    suspects: bool  # Whether to look at jobs that are on their last lease.
    is_calm: bool  # Whether it can start one of those now.
    look_ahead: Micros


class Reply(NamedTuple):
    settled: list[Row | None]
    renewed: list[bool]
    claims: list[Row]
    has_met_suspect: bool  # Then that is the only claim, if there is any.
    next_visible: Micros | None
    news: Micros | None  # The earliest time for which the verdicts made a job claimable.
    now: Micros
    # The worker's monotonic time on either side of the reading of `now`. Leases count from the
    # first and due times from the second, so that both err on the safe side.
    before_now: float
    after_now: float


def read_now(store: Store, clock: Clock | None) -> Micros:
    """The database's time, unless a clock was given to replace it."""
    return store.now() if clock is None else to_micros(clock.now())


def commit_changes(
    store: Store, clock: Clock | None, changes: Sequence[Change[Any]]
) -> tuple[list[Any], Micros | None]:
    """Returns the result or refusal of each change, and when the earliest new work is due."""
    keys = {change.key for change in changes if change.key is not None}
    ids = {change.id for change in changes if change.id is not None}
    new_rows = sum(isinstance(change, Enqueue) for change in changes)
    results: list[Any] = []
    with store.transaction():
        rows = store.lock(ids, keys)
        spare_ids = store.reserve_ids(new_rows) if new_rows else ()
        ledger = Ledger(rows, keys, read_now(store, clock), _tick(store, clock), spare_ids)
        for change in changes:
            try:
                results.append(change.apply(ledger))
            except KeyConflictError as refusal:
                results.append(refusal.with_traceback(None))
        return results, _write(store, ledger)


def take_turn(store: Store, clock: Clock | None, turn: Turn) -> Reply:
    monotonic = (clock or SystemClock()).monotonic
    ended = [verdict.claim for verdict in turn.verdicts]
    keys = {row.key for row in ended if row.key is not None}
    with store.transaction():
        rows = store.lock([row.id for row in (*ended, *turn.renewals)], keys)
        before_now, now, after_now = monotonic(), read_now(store, clock), monotonic()
        ledger = Ledger(rows, keys, now, _tick(store, clock))
        settled = [settle(ledger, verdict) for verdict in turn.verdicts]
        renewed = [renew(ledger, row, turn.lease) for row in turn.renewals]
        news = _write(store, ledger)

        claims, suspect, next_visible = [], None, None
        if turn.room:
            rows = store.lock_visible(turn.names, now, turn.room, suspects=turn.suspects)
            ledger = Ledger(rows, (), now, _tick(store, clock))
            rows = keep_own(ledger, rows, turn.held, turn.lease)
            if (suspect := first_suspect(rows)) is not None:
                rows = [suspect] if turn.is_calm else []
            claims = claim_rows(ledger, rows, turn.lease)
            _write(store, ledger)
        if len(claims) < turn.room:
            horizon = min(now + turn.look_ahead, END_OF_TIME)
            next_visible = store.next_visible(turn.names, horizon, suspects=turn.suspects)
    return Reply(
        settled,
        renewed,
        claims,
        suspect is not None,
        next_visible,
        news,
        now,
        before_now,
        after_now,
    )


def _tick(store: Store, clock: Clock | None) -> Micros:
    return store.clock_tick if clock is None else 0


def _write(store: Store, ledger: Ledger) -> Micros | None:
    writes = ledger.close()
    store.write(writes.rows, writes.deleted)
    if writes.visible_at is not None:
        store.announce(writes.visible_at)
    return writes.visible_at

"""The transactions that write: a batch of callers' changes, a worker's start, and its turn."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from aiodefer._clock import Clock, SystemClock
from aiodefer._errors import KeyConflictError
from aiodefer._log import logger
from aiodefer._policy.slots import warn_of_rebase
from aiodefer._policy.timescales import END_OF_TIME, Micros, span, to_micros
from aiodefer.durable._rules.claims import (
    ClaimResult,
    claim_rows,
    first_suspect,
    keep_own,
    renew,
    settle,
)
from aiodefer.durable._rules.requests import Change, Declare, Enqueue, Rebase, rebased
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.rowset import RowSet

from .base import Store
from .statements import Statements

_REBASE_BATCH = 500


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


class TurnReply(NamedTuple):
    settled: list[Row | None]
    renewed: list[bool]
    claims: list[Row]
    has_met_suspect: bool  # Then that is the only claim, if there is any.
    next_visible: Micros | None
    news: Micros | None  # The earliest time for which the results made a job claimable.
    now: Micros
    # The worker's monotonic time on either side of the reading of `now`. Leases count from the
    # first and due times from the second, so that both err on the safe side.
    before_now: float
    after_now: float


class StoreReplaced(NamedTuple):
    """The reply to a turn that was meant for an earlier store. Its claims were left alone."""

    replacements: int


def read_now(statements: Statements, clock: Clock | None) -> Micros:
    """The database's time, unless a clock was given to replace it."""
    return statements.now() if clock is None else to_micros(clock.now())


def commit_changes(
    store: Store, clock: Clock | None, changes: Sequence[Change[Any]]
) -> tuple[list[Any], Micros | None]:
    """Returns the result or refusal of each change, and when the earliest new work is due."""
    keys = {key for change in changes for key in change.keys}
    ids = {change.id for change in changes if change.id is not None}
    new_rows = sum(isinstance(change, Enqueue) for change in changes)
    results: list[Any] = []
    with store.transaction() as statements:
        locked = statements.lock(ids, keys)
        spare_ids = statements.reserve_ids(new_rows) if new_rows else ()
        rows = RowSet(
            locked, keys, read_now(statements, clock), _tick(statements, clock), spare_ids
        )
        for change in changes:
            try:
                results.append(change.apply(rows))
            except KeyConflictError as refusal:
                results.append(refusal.with_traceback(None))
        news = _write(statements, rows)
    _log_warnings(rows)
    return results, news


def rebase_series(store: Store, clock: Clock | None) -> None:
    """Bring back the series that a clock which was far ahead has left in the future."""
    while True:
        with store.transaction(write=False) as statements:
            now = read_now(statements, clock)
            furthest = statements.furthest_series(now, _REBASE_BATCH)
        stranded = [row for row in furthest if rebased(row, now) is not row]
        if not stranded:
            return
        shifts, _ = commit_changes(store, clock, [Rebase(id=r.id, key=r.key) for r in stranded])
        for row, shift in zip(stranded, shifts, strict=True):
            if shift:
                warn_of_rebase(row.subject, shift / span(1))
        if not any(shifts):
            return


def take_turn(store: Store, clock: Clock | None, turn: Turn) -> TurnReply | StoreReplaced:
    if turn.declarations:
        commit_changes(store, clock, turn.declarations)
    monotonic = (clock or SystemClock()).monotonic
    ended = [result.claim for result in turn.results]
    keys = {row.key for row in ended if row.key is not None}
    with store.transaction() as statements:
        if store.replacements != turn.replacements:
            # Ids and tokens have begun again, so an old claim could pass for a stranger's.
            return StoreReplaced(store.replacements)
        locked = statements.lock([row.id for row in (*ended, *turn.renewals)], keys)
        before_now, now, after_now = monotonic(), read_now(statements, clock), monotonic()
        rows = RowSet(locked, keys, now, _tick(statements, clock))
        settled = [settle(rows, result) for result in turn.results]
        renewed = [renew(rows, row, turn.lease) for row in turn.renewals]
        news = _write(statements, rows)

        claims, has_met_suspect = _claim(statements, turn, now) if turn.room else ([], False)
        next_visible = None
        if len(claims) < turn.room:
            horizon = min(now + turn.look_ahead, END_OF_TIME)
            next_visible = statements.next_visible(turn.names, horizon, suspects=turn.suspects)
    _log_warnings(rows)
    return TurnReply(
        settled, renewed, claims, has_met_suspect, next_visible, news, now, before_now, after_now
    )


def _claim(statements: Statements, turn: Turn, now: Micros) -> tuple[list[Row], bool]:
    """The claims, and whether a suspect was among the visible rows."""
    visible = statements.lock_visible(turn.names, now, turn.room, suspects=turn.suspects)
    rows = RowSet(visible, (), now, tick=0)
    visible = keep_own(rows, visible, turn.held, turn.lease)
    if (suspect := first_suspect(visible)) is not None:
        visible = [suspect] if turn.is_calm else []
    claims = claim_rows(rows, visible, turn.lease)
    _write(statements, rows)
    return claims, suspect is not None


def _tick(statements: Statements, clock: Clock | None) -> Micros:
    return statements.clock_tick if clock is None else 0


def _write(statements: Statements, rows: RowSet) -> Micros | None:
    writes = rows.close()
    statements.write(writes.rows, writes.deleted)
    if writes.visible_at is not None:
        statements.announce(writes.visible_at)
    return writes.visible_at


def _log_warnings(rows: RowSet) -> None:
    for row, text in rows.warnings:
        logger.warning("stored %s %s", row.subject, text, extra=row.subject.extra)

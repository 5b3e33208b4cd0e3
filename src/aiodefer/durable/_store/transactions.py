"""The transactions that write: a batch of callers' changes, a worker's start, and its turn."""

from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from aiodefer._clock import Clock, SystemClock
from aiodefer._errors import KeyConflictError
from aiodefer._log import logger
from aiodefer._policy.slots import warn_of_rebase
from aiodefer._policy.timescales import END_OF_TIME, Micros, span, to_micros
from aiodefer.durable._rules.claims import (
    ClaimResult,
    NewJob,
    claim_rows,
    first_suspect,
    keep_own,
    plain_claims,
    renew,
    settle,
)
from aiodefer.durable._rules.requests import Change, Declare, Rebase, rebased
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
    worker: str
    keeps_history: bool
    seeks_lapses: bool = True  # Even if waiting jobs would fill its room.


class TurnReply(NamedTuple):
    settled: list[Row | None]  # As `settle` returns them; for a plain result, its claim.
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
    with store.transaction() as statements:
        results, news, rows = apply_changes(statements, clock, changes)
    log_warnings(rows)
    return results, news


def apply_changes(
    statements: Statements, clock: Clock | None, changes: Sequence[Change[Any]]
) -> tuple[list[Any], Micros | None, RowSet]:
    """`commit_changes` inside a transaction. The rows are for `log_warnings`, if that commits."""
    keys = {key for change in changes for key in change.keys}
    ids = {change.id for change in changes if change.id is not None}
    new_rows = sum(change.new_rows for change in changes)
    locked = statements.lock(ids, keys)
    spare_ids = statements.reserve_ids(new_rows) if new_rows else ()
    rows = RowSet(locked, keys, read_now(statements, clock), _tick(statements, clock), spare_ids)
    results: list[Any] = []
    for change in changes:
        try:
            results.append(change.apply(rows))
        except KeyConflictError as refusal:
            results.append(refusal.with_traceback(None))
    return results, _write(statements, rows), rows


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
    is_plain = _is_plain(turn)
    ids = [] if is_plain else [row.id for row in (*ended, *turn.renewals)]
    keys = {row.key for row in ended if row.key is not None}
    with store.transaction() as statements:
        if store.replacements != turn.replacements:
            # Ids and tokens have begun again, so an old claim could pass for a stranger's.
            return StoreReplaced(store.replacements)
        locked = statements.lock(ids, keys, args=False)
        before_now, now, after_now = monotonic(), read_now(statements, clock), monotonic()
        rows = RowSet(locked, keys, now, _tick(statements, clock))
        if is_plain:
            held = statements.end_plain(turn.results, now, listed=turn.keeps_history)
            settled = [claim if claim.id in held else None for claim in ended]
        else:
            settled = [settle(rows, result) for result in turn.results]
        renewed = [renew(rows, row, turn.lease) for row in turn.renewals]
        news = _write(statements, rows)
        _write_runs(statements, rows, turn)

        # A request that is still in the outbox may cancel or replace what a claim would find.
        room = 0 if store.outbox == "behind" else turn.room
        claims, has_met_suspect = _claim(statements, turn, now) if room else ([], False)
        next_visible = now if room < turn.room else None
        if len(claims) < room:
            horizon = min(now + turn.look_ahead, END_OF_TIME)
            next_visible = statements.next_visible(turn.names, horizon, suspects=turn.suspects)
    log_warnings(rows)
    return TurnReply(
        settled, renewed, claims, has_met_suspect, next_visible, news, now, before_now, after_now
    )


def _is_plain(turn: Turn) -> bool:
    """Whether one statement can do all that it tells the store, and so take all its locks."""
    results = turn.results
    if turn.renewals or not results or not all(result.is_plain for result in results):
        return False
    # A worker that has lost a job can claim it again, and end both claims in one turn.
    return len({result.claim.id for result in results}) == len(results)


def _claim(statements: Statements, turn: Turn, now: Micros) -> tuple[list[Row], bool]:
    """The claims, and whether a suspect was among the visible rows."""
    visible = statements.lock_waiting(turn.names, now, turn.room, suspects=turn.suspects)
    if turn.seeks_lapses or len(visible) < turn.room:
        visible += statements.lock_lapsed(turn.names, now, turn.room, suspects=turn.suspects)
    visible = sorted(visible, key=attrgetter("visible_at", "id"))[: turn.room]
    new = [job for job in visible if isinstance(job, NewJob)]
    others = [row for row in visible if isinstance(row, Row)]
    if not others:
        return _claim_plain(statements, turn, now, new), False
    rows = RowSet(others, (), now, tick=0)
    others = keep_own(rows, others, turn.held, turn.lease)
    if (suspect := first_suspect(others)) is not None:
        new, others = [], [suspect] if turn.is_calm else []
    claims = {row.id: row for row in claim_rows(rows, others, turn.lease, turn.worker)}
    _write(statements, rows)
    _write_runs(statements, rows, turn)
    claims.update((row.id, row) for row in _claim_plain(statements, turn, now, new))
    return [claims[each.id] for each in visible if each.id in claims], suspect is not None


def _claim_plain(statements: Statements, turn: Turn, now: Micros, jobs: list[NewJob]) -> list[Row]:
    if jobs:
        statements.claim_plain([job.id for job in jobs], now, turn.lease, turn.worker)
    return plain_claims(jobs, now, turn.lease, turn.worker)


def _write_runs(statements: Statements, rows: RowSet, turn: Turn) -> None:
    if turn.keeps_history:
        runs = [run for run, _ in rows.runs]
    else:
        runs = [run.unlisted() for run, is_wanted in rows.runs if is_wanted]
    if runs:
        statements.write_runs(runs)


def _tick(statements: Statements, clock: Clock | None) -> Micros:
    return statements.clock_tick if clock is None else 0


def _write(statements: Statements, rows: RowSet) -> Micros | None:
    writes = rows.close()
    statements.write(writes.rows, writes.deleted)
    if writes.visible_at is not None:
        statements.announce(writes.visible_at)
    return writes.visible_at


def log_warnings(rows: RowSet) -> None:
    for row, text in rows.warnings:
        logger.warning("stored %s %s", row.subject, text, extra=row.subject.extra)

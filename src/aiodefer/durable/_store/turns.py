"""A worker's turn: one transaction that records ends, renews leases and claims due jobs."""

from collections.abc import Sequence

from aiodefer._clock import Clock, SystemClock
from aiodefer._policy.timescales import END_OF_TIME, Micros, to_micros
from aiodefer.durable._rules.claims import ClaimResult, end_of_snooze, renew, settle, settle_again
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.rowset import RowSet
from aiodefer.durable._rules.runs import RunRow
from aiodefer.durable._rules.turn import StoreReplaced, Turn, TurnReply

from .base import Store
from .claiming import Claim, write_runs
from .statements import RUN_COLUMNS, Statements
from .transactions import commit_changes, log_warnings, read_now, tick_of, write_rows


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
        locked = statements.lock(ids, keys, whole_keys=(), args=False)
        before_now, survey, after_now = monotonic(), statements.survey(), monotonic()
        if clock is not None:
            survey = survey._replace(now=to_micros(clock.now()))
            after_now = monotonic()
        now = survey.now
        rows = RowSet(locked, keys, now, tick_of(statements, clock), declared=store.declared)
        if is_plain:
            held = statements.end_plain(turn.results, now, listed=turn.keeps_history)
            settled = [claim if claim.id in held else None for claim in ended]
        else:
            settled = [settle(rows, result) for result in turn.results]
        if None in settled:
            settled = [
                row or _find_repeat(statements, result, turn.worker, now)
                for result, row in zip(turn.results, settled, strict=True)
            ]
        renewed = [renew(rows, row, turn.lease) for row in turn.renewals]
        news = write_rows(statements, rows)
        write_runs(statements, rows, turn)
        to_interrupt = statements.to_interrupt(turn.watched) if turn.watched else ()

        # A request that is still in the outbox may cancel or replace what a claim would find.
        room = 0 if store.outbox == "behind" else turn.room
        claim = Claim(statements, turn._replace(room=room), survey)
        if claim.lock():
            now, after_now = read_now(statements, clock), monotonic()
            holds = [
                (result, end_of_snooze(rows, result.snooze))
                for result in turn.results
                if result.snooze is not None and result.snooze.hold_limit
            ]
            claim.load_limits(now, holds)
        claims = claim.take()
        next_visible = now if room < turn.room else None
        if len(claims) < room and not claim.has_moved_on:
            next_visible = claim.next_visible(min(now + turn.look_ahead, END_OF_TIME))
    log_warnings(rows)
    return TurnReply(
        *(settled, renewed, claims, claim.has_met_suspect, next_visible),
        *(_earliest([news, claim.news]), now, before_now, after_now),
        *(claim.has_moved_on, to_interrupt),
    )


def _find_repeat(
    statements: Statements, result: ClaimResult, worker: str, now: Micros
) -> Row | None:
    """As `settle`, if the history shows that an earlier turn has, and its answer was lost."""
    # Whoever takes a job over records the lapse, under the token and name of the one who lost it.
    runs = statements.query(
        f"SELECT {RUN_COLUMNS} FROM aiodefer_runs"
        " WHERE job_id = ? AND token = ? AND worker = ? AND outcome <> 'lapsed'",
        *(result.claim.id, result.claim.token, worker),
    )
    return settle_again(result, RunRow._make(runs[0]), now) if runs else None


def _is_plain(turn: Turn) -> bool:
    """Whether one statement can do all that it tells the store, and so take all its locks."""
    results = turn.results
    if turn.renewals or not results or not all(result.is_plain for result in results):
        return False
    # A worker that has lost a job can claim it again, and end both claims in one turn.
    return len({result.claim.id for result in results}) == len(results)


def _earliest(times: Sequence[Micros | None]) -> Micros | None:
    return min((time for time in times if time is not None), default=None)

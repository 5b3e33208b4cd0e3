"""A turn by the general rules, which can deal with any row.

It asks for as much as it can before it needs an answer, since each answer may cost a round trip.
"""

from collections.abc import Sequence

from aiodefer._clock import to_clock
from aiodefer._policy.timescales import END_OF_TIME, Micros
from aiodefer.durable._rules.claims import (
    ClaimResult,
    record_again,
    record_progress,
    record_result,
    renew,
)
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.rowset import WAKE_ALL, RowSet
from aiodefer.durable._rules.runs import RunRow
from aiodefer.durable._rules.starts import Starts
from aiodefer.durable._rules.turn import StoreReplacedError, Turn, TurnReply
from aiodefer.durable._steps.tables import cancel_children
from aiodefer.durable._store.base import Store
from aiodefer.durable._store.sql import RUN_COLUMNS, Answer, known
from aiodefer.durable._store.statements import Statements
from aiodefer.durable._store.transactions import commit_changes

from .claim import Claim, write_with_history


def take_turn(store: Store, turn: Turn) -> TurnReply:
    if turn.declarations:
        commit_changes(store, turn.declarations)
    # A request that is still in the outbox may cancel or replace what a claim would find.
    is_behind = store.outbox == "behind" and turn.room > 0
    if not store.needs_rules and (reply := store.take_turn_at_once(turn)) is not None:
        store.needs_rules = reply.should_claim_again
        return reply
    reply = _take_by_the_rules(store, turn._replace(room=0) if is_behind else turn)
    return reply._replace(next_visible=reply.now) if is_behind else reply


def _take_by_the_rules(store: Store, turn: Turn) -> TurnReply:
    monotonic = to_clock(store.context.clock).monotonic
    ended = [result.claim for result in turn.results]
    is_plain = _is_plain(turn)
    ids = [] if is_plain else [row.id for row in (*ended, *turn.renewals)]
    ids += [row.id for row, _ in turn.reports]
    ids += {row.parent_id for row in ended if row.parent_id is not None}
    keys = {row.key for row in ended if row.key is not None}
    with store.transaction() as statements:
        locked = statements.lock(ids, keys, (), "small")
        if is_plain:
            gone = statements.end_plain(turn.results, listed=turn.keeps_history)
        to_interrupt = _to_interrupt(statements, turn)
        claim = Claim(statements, turn)
        before_now, time = monotonic(), statements.now()
        rows = RowSet(locked(), keys, time(), statements.tick, declared=store.context.declared)
        claim.receive()
        after_now = monotonic()
        if store.generation != turn.generation:
            # Ids and tokens have begun again, so an old claim could pass for a stranger's.
            raise StoreReplacedError(store.generation)

        if is_plain:
            gone_ids = gone()
            recorded = [row if row.id in gone_ids else None for row in ended]
        else:
            recorded = [record_result(rows, result) for result in turn.results]
        passed_over = find_passed_over(statements, turn, recorded) if is_plain else ()
        recorded = find_repeats(statements, turn, recorded, rows.now)
        renewed = [renew(rows, row, turn.lease) for row in turn.renewals]
        for row, progress in turn.reports:
            record_progress(rows, row, progress)
        writes = write_with_history(statements, rows, turn)
        if cancelled := cancel_children(statements, rows.cleared):  # So that none is claimed.
            opened = [row for row in writes.opened if row.id not in cancelled]
            writes = writes._replace(deleted=[*writes.deleted, *cancelled], opened=opened)
        if writes.must_wake_all:
            statements.wake_workers(WAKE_ALL)

        starts, now = claim.take(rows, writes)
        if turn.room:
            store.needs_rules = _were_most_unusual(starts)
        if now != rows.now:
            after_now = monotonic()
        next_visible: Answer[Micros | None] = known(None)
        if len(starts.claims) < turn.room and not starts.should_claim_again:
            next_visible = claim.next_visible(min(now + turn.look_ahead, END_OF_TIME))
        claims = claim.with_arguments(starts.claims)
    return TurnReply(
        recorded=recorded,
        renewed=renewed,
        claims=claims(),
        to_interrupt=to_interrupt(),
        next_visible=next_visible(),
        now=now,
        before_now=before_now,
        after_now=after_now,
        has_met_suspect=starts.has_met_suspect,
        should_claim_again=starts.should_claim_again,
        passed_over=passed_over,
    )


def _were_most_unusual(starts: Starts) -> bool:
    """Whether most of the jobs that a turn met needed the general rules, as the next's may too."""
    usual = sum(job.budget is None for job in starts.new)
    return 2 * usual < len(starts.claims) + len(starts.parked)


def find_passed_over(statements: Statements, turn: Turn, recorded: list[Row | None]) -> set[int]:
    """The jobs that a plain statement has not ended, although their claims still hold."""
    results = zip(turn.results, recorded, strict=True)
    tokens = {result.claim.id: result.claim.token for result, row in results if row is None}
    found = statements.with_ids(tokens.keys(), "none")()
    return {row.id for row in found if row.is_leased and row.token == tokens[row.id]}


def find_repeats(
    statements: Statements, turn: Turn, recorded: list[Row | None], now: Micros
) -> list[Row | None]:
    """Fill in the results that seem too late because a turn whose answer was lost recorded them."""
    late = [result for result, row in zip(turn.results, recorded, strict=True) if row is None]
    if not late:
        return recorded
    # Whoever takes a job over records the lapse, under the token and name of the one who lost it.
    found = statements.query(
        f"SELECT {RUN_COLUMNS} FROM aiodefer_runs WHERE job_id {statements.in_numbers(':ids')}"
        " AND token >= :token AND worker = :worker AND outcome || '' <> 'lapsed'",
        ids=[result.claim.id for result in late],
        token=min(result.claim.token for result in late),
        worker=turn.worker,
    )
    runs = {(run.job_id, run.token): run for run in map(RunRow._make, found)}

    def repeat(result: ClaimResult) -> Row | None:
        run = runs.get((result.claim.id, result.claim.token))
        return None if run is None else record_again(result, run, now)

    return [row or repeat(result) for result, row in zip(turn.results, recorded, strict=True)]


def _to_interrupt(statements: Statements, turn: Turn) -> Answer[Sequence[int]]:
    """Those of the watched jobs whose runs must be cut short."""
    if not turn.watched:
        return known(())
    found = statements.ask(
        f"SELECT id FROM aiodefer_jobs WHERE id {statements.in_numbers(':ids')}"
        " AND must_interrupt = true",
        ids=list(turn.watched),
    )
    return lambda: [id for (id,) in found()]


def _is_plain(turn: Turn) -> bool:
    """Whether one statement can do all that the turn tells the store, and so take all its locks."""
    are_all_plain = bool(turn.results) and all(result.is_plain for result in turn.results)
    return are_all_plain and not (turn.renewals or turn.reports or turn.names_a_job_twice)

"""An ordinary `schedule`, step or turn, each as one call of a function in `functions.sql`.

Those functions repeat the rules for jobs that need few of them, and tests hold them to the general
rules. Where they do not apply they change nothing, and the general rules take over.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeAlias

from aiodefer._clock import to_clock
from aiodefer._policy.timescales import seconds_to_micros, soonest, to_micros
from aiodefer.durable._rules.claims import NewJob, plain_claim
from aiodefer.durable._rules.requests import Change, Enqueue
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.rowset import ALREADY, RowSet
from aiodefer.durable._rules.starts import rank_of
from aiodefer.durable._rules.turn import Turn, TurnReply
from aiodefer.durable._steps.row import StepRow
from aiodefer.durable._steps.rules import SaveRun
from aiodefer.durable._store.base import Store, StoreError
from aiodefer.durable._store.sql import to_json
from aiodefer.durable._store.turn.turn import find_passed_over, find_repeats

from .pipeline import Wake
from .statements import stripes_of, to_array, to_end_arrays

# Calls a function in a transaction of its own, and gives its JSON, or None if it did nothing. The
# function gets the store's identity and the given time, and then these arguments. The
# keyword `wake` has the workers notified.
CallFunction: TypeAlias = Callable[..., Any]


def is_plain_request(change: Change[Any]) -> bool:
    """Whether the change only stores a job that has no key, for a delay or a time."""
    return type(change) is Enqueue and {change.key, change.id, change.called_at} == {None}


def is_plain_save(change: Change[Any]) -> bool:
    return type(change) is SaveRun and change.claim.series is None


def save_plain(call: CallFunction, saves: Sequence[SaveRun]) -> list[StepRow] | None:
    """Save the steps and give their rows, or else do nothing and give None."""
    now = call(
        "aiodefer_save_runs_v1",
        to_array([each.id for each in saves]),
        to_array({f"{each.id} {each.claim.token} {each.claim.started_at}" for each in saves}),
        to_json([each.step._asdict() | {"duration": each.duration} for each in saves]),
    )
    return None if now is None else [each.saved_at(now) for each in saves]


def add_plain(call: CallFunction, requests: Sequence[Enqueue]) -> list[Row] | None:
    """Store the jobs and give their rows, or else do nothing and give None."""
    times = [to_micros(each.when) if isinstance(each.when, datetime) else None for each in requests]
    delays = [
        seconds_to_micros(each.when) if isinstance(each.when, float) else None for each in requests
    ]
    jobs = [
        {"name": each.name, "args": each.args, "delay": delay, "due_at": time, **each.options}
        for each, time, delay in zip(requests, times, delays, strict=True)
    ]
    wake = Wake(
        at=ALREADY if 0 in delays else soonest(times),
        delay=soonest(delays),
        task=requests[0].name if len(requests) == 1 else None,
    )
    if (answer := call("aiodefer_add_v1", to_json(jobs), wake=wake)) is None:
        return None
    now, ids = answer
    rows = RowSet((), (), now, tick=0, spare_ids=ids)
    return [each.new_row(rows) for each in requests]


def is_plain_turn(turn: Turn) -> bool:
    """Whether all that the turn has to record is successes that free no place in a limit."""
    return (
        turn.suspects  # Or else it is the others' turn, and must not pass with no claim.
        and all(each.is_bare_success and each.claim.budget is None for each in turn.results)
        and not (turn.reports or turn.names_a_job_twice)
    )


def take_plain_turn(store: Store, call: CallFunction, turn: Turn) -> TurnReply | None:
    """Take the turn in one call and give its reply, or else do nothing and give None.

    If the next jobs need the general rules, the reply has no claims, and `should_claim_again`.
    """
    ended = [result.claim for result in turn.results]
    children = [
        {"parent": row.parent_id, "step": row.parent_step, "child": row.id, "answer": each.answer}
        for each, row in zip(turn.results, ended, strict=True)
        if row.parent_id is not None
    ]
    monotonic = to_clock(store.context.clock).monotonic
    before_now = monotonic()
    answer = call(
        "aiodefer_turn_v1",
        json.dumps(
            {
                "worker": turn.worker,
                "lease": turn.lease,
                "keeps_history": turn.keeps_history,
                "room": turn.room,
                "look_ahead": turn.look_ahead,
                "limited": list(turn.limits),
            }
        ),
        to_json(turn.names),
        stripes_of([row.key for row in ended if row.key is not None]),
        *to_end_arrays(turn.results),
        to_array(sorted({row.parent_id for row in ended if row.parent_id is not None})),
        to_json(children) if children else None,
        to_array([row.id for row in turn.renewals]),
        to_array([row.token for row in turn.renewals]),
        to_array(turn.watched),
    )
    after_now = monotonic()
    if answer is None:
        return None
    now, gone, renewed, to_interrupt, columns, needs_rules, next_visible = answer
    jobs = sorted(map(NewJob, *columns), key=rank_of) if columns else []
    recorded: list[Row | None] = list(ended)
    passed_over = {row.id for row in ended}.difference(gone) if len(gone) < len(ended) else set()
    if passed_over:
        recorded = [None if row.id in passed_over else row for row in ended]
        # The turn has committed, so its claims must reach the worker even if this read fails.
        store.outbox = "settled"  # Nothing in it bears on runs that have ended.
        with suppress(StoreError), store.transaction(write=False) as statements:
            passed_over = find_passed_over(statements, turn, recorded)
            recorded = find_repeats(statements, turn, recorded, now)
    renewed_ids = set(renewed)
    return TurnReply(
        recorded=recorded,
        renewed=[row.id in renewed_ids for row in turn.renewals],
        claims=[plain_claim(job, now, turn.lease, turn.worker) for job in jobs],
        to_interrupt=to_interrupt,
        next_visible=next_visible,
        now=now,
        before_now=before_now,
        after_now=after_now,
        should_claim_again=needs_rules,
        passed_over=passed_over,
    )

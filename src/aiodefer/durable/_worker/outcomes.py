"""Whether a claim may run, and what its run came to."""

import json
from dataclasses import replace
from logging import ERROR

from aiodefer._callbacks import contain, is_fatal
from aiodefer._errors import JobCancelledError
from aiodefer._loop.attempts import AttemptResult, Ending
from aiodefer._options import KeptDetails
from aiodefer._policy.retry import Retry, wait_before_retry
from aiodefer._policy.snooze import Snooze
from aiodefer._policy.stored import Declared
from aiodefer._policy.timescales import Micros, to_datetime
from aiodefer.durable._rules.claims import ClaimResult, Outcome, is_too_late
from aiodefer.durable._rules.notes import describe
from aiodefer.durable._rules.payloads import Arguments, load_progress
from aiodefer.durable._rules.row import DAMAGED, MAX_LAPSES, Row
from aiodefer.durable._rules.series import search_failure, trigger_of
from aiodefer.durable._tasks import RegisteredTask, TaskRegistry

from .leases import Lease
from .reports import log


def admit(
    claim: Row, tasks: TaskRegistry, now: Micros
) -> tuple[RegisteredTask, Arguments] | ClaimResult:
    """What to call for `claim`, or else why nothing is called."""
    has_past = claim.last_error is not None or claim.lapses or claim.is_withdrawn
    if has_past and (refusal := _refuse(claim, tasks)) is not None:
        return refusal
    task = tasks.by_name[claim.name]
    try:
        if claim.series is not None:
            trigger_of(claim, tasks.triggers)
        args = task.codec.decode(claim.args)  # It runs the user's validators.
    except BaseException as raised:
        if is_fatal(raised):
            raise
        outcome = Outcome.UNREADABLE if _is_well_formed(claim) else Outcome.DAMAGED
        return ClaimResult.of_error(claim, outcome, contain(raised, claim.name))
    return ClaimResult(claim, Outcome.EXPIRED) if is_too_late(claim, now) else (task, args)


def _refuse(claim: Row, tasks: TaskRegistry) -> ClaimResult | None:
    """The result of a claim whose past forbids a run: a withdrawal, an error or its lapses."""
    if claim.state == "cancelled" or (claim.is_withdrawn and not claim.is_damaged):
        return ClaimResult(claim, Outcome.RELEASED)  # Its worker died before it could end the row.
    if (failure := search_failure(claim, tasks.triggers)) is not None:
        return ClaimResult.of_error(claim, Outcome.DAMAGED, failure)
    if claim.is_damaged:
        damage = (claim.last_error or "").removeprefix(DAMAGED)
        error = ValueError(f"its row is damaged: {damage}; delete the job, and schedule it again")
        return ClaimResult.of_error(claim, Outcome.DAMAGED, error)
    if claim.lapses >= MAX_LAPSES:
        lapsed = RuntimeError(
            f"its lease lapsed {MAX_LAPSES} times, so it may be killing or freezing its workers; "
            "look for crashes, memory limits and code that blocks the loop, then retry it"
        )
        return ClaimResult.of_error(claim, Outcome.FAILED, lapsed)
    return None


def details_of(lease: Lease, declared: Declared) -> KeptDetails:
    """What `current_run()` tells of a claim that was admitted."""
    claim = lease.claim
    trigger = None if claim.series is None else trigger_of(claim, declared)
    due_at, slot_at = to_datetime(claim.due_at), to_datetime(claim.slot_of_run)
    progress = lease.progress or load_progress(claim.progress)
    return KeptDetails(due_at, slot_at, trigger, claim.tag, claim.trace, progress)


def judge(
    lease: Lease,
    task: RegisteredTask,
    ended_at: Micros | None,
    result: AttemptResult,
    is_error_lost: bool = False,
) -> ClaimResult:
    """The result of a claim whose attempt has ended.

    Args:
        is_error_lost: The error stands for one that a step raised in an earlier call. `Retry(on=)`
            cannot judge that, so it passes, and the retry meets the real one.
    """
    if result.ending is not Ending.SUCCEEDED:
        retry = replace(task.retry, on=Exception) if is_error_lost and task.retry else task.retry
        return _judge_trouble(lease, retry, result)._replace(ended_at=ended_at)
    claim, is_child = lease.claim, lease.claim.parent_id is not None
    if not (is_child or task.keep_result):
        return ClaimResult(claim, Outcome.SUCCEEDED, ended_at)
    try:
        value = task.codec.encode_result(result.value)  # It runs the user's serializers.
    except BaseException as raised:
        if is_fatal(raised):
            raise
        if is_child:  # Its parent needs the value, so it fails.
            error = TypeError(f"its result cannot be stored for its parent: {describe(raised)}")
            return ClaimResult.of_error(claim, Outcome.FAILED, error)._replace(ended_at=ended_at)
        log(ERROR, claim, f"has succeeded, but its result is not kept: {describe(raised)!r}")
        value = "null"
    kept, answer = value if task.keep_result else None, value if is_child else None
    return ClaimResult(claim, Outcome.SUCCEEDED, ended_at, kept, answer=answer)


def _judge_trouble(lease: Lease, retry: Retry | None, result: AttemptResult) -> ClaimResult:
    claim, (ending, _, error) = lease.claim, result
    if ending is Ending.NEVER_BEGAN:
        return ClaimResult(claim, Outcome.RELEASED)
    if isinstance(error, Snooze) and ending is Ending.SNOOZED:
        return ClaimResult(claim, Outcome.SNOOZED, snooze=error)
    if ending is Ending.EXITED:
        return ClaimResult(claim, Outcome.LAPSED)  # Ctrl-C lands in whichever task is running.
    if ending is Ending.INTERRUPTED:
        # Without the lapse, a task that blocks the loop for most of a lease would run for ever.
        return ClaimResult(claim, Outcome.LAPSED if lease.was_neglected else Outcome.INTERRUPTED)
    if error is None:
        # Neither the worker nor a stop did this. Released, it would do the same for ever.
        error = JobCancelledError(
            "the run was interrupted through current_run().job, which stands for one attempt; "
            "to end a stored job, call `await jobs.cancel(key)` and return"
        )
        return ClaimResult.of_error(claim, Outcome.FAILED, error)
    # An attempt that died with its worker is repeated, and uses up none of the retries.
    attempt = max(1, claim.attempts - claim.lapses)
    retry_in = wait_before_retry(retry, attempt, error, claim.subject)
    return ClaimResult.of_error(claim, Outcome.FAILED, error)._replace(retry_in=retry_in)


def _is_well_formed(claim: Row) -> bool:
    """Whether the claim's arguments and trigger are JSON that other code might understand."""
    try:
        args, series = json.loads(claim.args), json.loads(claim.series or "{}")
    except (ValueError, RecursionError):
        return False
    return isinstance(args, list) and isinstance(series, dict) and claim.series != ""

"""What a claim, and the end of its run, do to a row. Free of I/O.

    pending --claim--> running --> (deleted)    it succeeded, expired or was withdrawn
       ^                | ^ |  --> failed       no attempt is left, three leases have lapsed,
       +----------------+ +-+                   or the row is damaged or stays unreadable
    a retry, a release,    a renewal; or a lapse,
    a snooze, a wait,      and another claim
    a new slot

Each claim raises the row's token. A worker writes only through `leased_row`, which finds nothing
once the token has moved on: that is the fence.

Most rows need none of these rules, and the store claims and ends them with statements of its own:
see `plain_claim` and `ClaimResult.is_plain`.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from enum import Enum
from typing import NamedTuple, TypeAlias, cast

from aiodefer._policy.snooze import Snooze
from aiodefer._policy.timescales import SECOND, Micros, seconds_to_micros, to_micros
from aiodefer.durable._steps.row import ChildEnd, StepRow

from .notes import Notes, describe, format_traceback
from .row import MAX_LAPSES, Row
from .rowset import RowSet
from .runs import RunOutcome, RunRow
from .series import advance, catch_up, release, trigger_of
from .status import has_begun_slot
from .steering import end_extra_run

# A row that a worker cannot read may be a newer deploy's, so it is offered again for this long.
_UNREADABLE_FOR = seconds_to_micros(3600)
_SHORTEST_OFFER, _LONGEST_OFFER = SECOND, seconds_to_micros(60)

_CUT_SHORT = "it was cancelled in mid-run, and that run was cut short; retry it, or delete it"


class Outcome(Enum):
    """How a claim ended. The history has most of these under the same names."""

    SUCCEEDED = "it ran to its end"
    FAILED = "it raised or timed out, or its leases keep lapsing"
    SNOOZED = "it asked to be called again later"
    SUSPENDED = "it waits at a step"
    DAMAGED = "its row holds what no version of aiodefer writes"
    UNREADABLE = "its arguments, its trigger or a saved step mean nothing to this worker"
    EXPIRED = "it was later than its max_lateness"
    RELEASED = "it never began"
    INTERRUPTED = "it was cut short, through no fault of its own"
    LAPSED = "its worker stalled or began to exit, which it may have caused"


UNFINISHED = (Outcome.RELEASED, Outcome.INTERRUPTED, Outcome.LAPSED)


class ClaimResult(NamedTuple):
    """How a claim ended. `claim` is the row as it was claimed."""

    claim: Row
    outcome: Outcome
    ended_at: Micros | None = None  # None stands for the time of recording.
    value: str | None = None  # What the task returned, as JSON, if that is kept.
    error: Exception | None = None
    last_error: str | None = None
    traceback: str | None = None
    retry_in: float | None = None
    snooze: Snooze | None = None
    progress: str | None = None  # The run's last report, if it made any.
    until: Micros | None = None  # When a wait ends by itself.
    forgotten: Sequence[StepRow] = ()  # The failed steps that the next attempt must try again.
    answer: str | None = None  # What a child returned, as JSON, for its parent.
    needs_rules: bool = False  # The job has steps or signals, which its claim may not show.

    @classmethod
    def of_error(cls, claim: Row, outcome: Outcome, error: Exception) -> "ClaimResult":
        return cls(claim, outcome, None, None, error, describe(error), format_traceback(error))

    @property
    def is_bare_success(self) -> bool:
        """Whether a one-shot job has succeeded, with no result to keep and no step to delete."""
        return (
            self.outcome is Outcome.SUCCEEDED
            and self.value is self.claim.series is None
            and self.ended_at is not None
            and not self.needs_rules
        )

    @property
    def is_plain(self) -> bool:
        """Whether all that `record_result` would do is to delete the row, if it is still leased."""
        return self.is_bare_success and self.claim.key is self.answer is None

    def is_retried(self, after: Row | None) -> bool:
        """Whether a failed attempt will be retried, given the row that `record_result` returned."""
        if after is None or after.state != "pending":
            return False
        # A saved step takes the earlier lapses off both counts.
        return after.attempts > 0 and (
            after.attempts - after.lapses == self.claim.attempts - self.claim.lapses
        )


class NewJob(NamedTuple):
    """A visible one-shot job that has never been claimed: its other columns have their defaults."""

    due_at: Micros
    id: int
    name: str
    key: str | None
    args: str
    max_lateness: Micros | None
    first_call_at: Micros | None
    priority: int
    tag: str | None
    trace: str | None
    limit_group: str | None
    parent_id: int | None
    parent_step: str | None

    @property
    def visible_at(self) -> Micros:
        return self.due_at


Candidate: TypeAlias = NewJob | Row


def plain_claim(
    job: NewJob, now: Micros, lease: Micros, worker: str, budget: str | None = None
) -> Row:
    """The row that `claim_row` would make of a new job, but for what no worker reads."""
    return Row(
        job.id,
        job.name,
        job.key,
        job.args,
        "running",
        job.due_at,
        visible_at=now + lease,
        token=1,
        attempts=1,
        max_lateness=job.max_lateness,
        first_call_at=job.first_call_at,
        worker=worker,
        started_at=now,
        priority=job.priority,
        tag=job.tag,
        trace=job.trace,
        limit_group=job.limit_group,
        budget=budget,
        parent_id=job.parent_id,
        parent_step=job.parent_step,
    )


def will_be_suspect(row: Row) -> bool:
    """Whether a claim would put the job on its last lease."""
    return row.lapses_if_claimed == MAX_LAPSES - 1


def will_run(rows: RowSet, row: Candidate) -> bool:
    """Whether a claim would run the job. A claim that only ends it needs no room in its group."""
    if isinstance(row, NewJob):
        return row.max_lateness is None or rows.now - row.visible_at <= row.max_lateness
    if row.is_withdrawn or row.is_damaged or row.lapses_if_claimed >= MAX_LAPSES:
        return False
    return row.max_lateness is None or not is_too_late(_about_to_run(row, rows), rows.now)


def keep_own(rows: RowSet, job: Candidate, running: Mapping[int, int], lease: Micros) -> bool:
    """Renew a job's lapsed lease if this worker still runs the job, and say whether it does.

    A step of the database's clock, or a suspend, ends a lease long before its renewal is due.
    """
    return isinstance(job, Row) and running.get(job.id) == job.token and renew(rows, job, lease)


def claim_row(rows: RowSet, row: Row, lease: Micros, worker: str, budget: str | None) -> Row:
    """Lease the row to `worker`, and record the lapse of any earlier lease."""
    lapses = row.lapses_if_claimed
    if row.is_leased:
        rows.runs.append((RunRow.of(row, "lapsed", rows.now), False))
    row = _about_to_run(row, rows)
    is_new_slot = row.series and not (row.attempts or row.snoozed_until or row.has_steps)
    claim = row._replace(
        progress=None if is_new_slot else row.progress,
        state="cancelled" if row.state == "cancelled" else "running",
        visible_at=rows.now + lease,
        token=row.token + 1,
        attempts=row.attempts + (lapses < MAX_LAPSES),
        lapses=lapses,
        worker=worker,
        started_at=rows.now,
        budget=budget,
        waits_for=None,
        waits_on=None,
    )
    return rows.put(claim)


def set_aside(rows: RowSet, row: Row) -> None:
    """Hide a visible row that may not start. If its lease has lapsed, make it pending again."""
    if row.is_leased:
        record_result(rows, ClaimResult(row, Outcome.LAPSED))
    else:
        rows.put(row._replace(visible_at=None))


def _about_to_run(row: Row, rows: RowSet) -> Row:
    if row.state == "running":
        row = _note_interruption(row)
    if row.series is not None and not row.is_extra_run:
        with suppress(Exception):  # The worker will find it unreadable, and say why.
            trigger = trigger_of(row, rows.declared)
            begun = row._replace(attempts=row.attempts or int(has_begun_slot(row, trigger)))
            row = catch_up(begun, trigger, rows.now)._replace(attempts=row.attempts)
    return row


def end_of_snooze(rows: RowSet, snooze: Snooze) -> Micros:
    delay = snooze.delay
    return max(rows.now, to_micros(delay)) if isinstance(delay, datetime) else rows.after(delay)


def is_too_late(claim: Row, now: Micros) -> bool:
    if claim.max_lateness is None or now - claim.due_at <= claim.max_lateness:
        return False
    return not (claim.has_steps or Notes.of(claim).was_interrupted)


def renew(rows: RowSet, claim: Row, lease: Micros) -> bool:
    if (row := leased_row(rows, claim)) is not None:
        rows.put(row._replace(visible_at=rows.now + lease))
    return row is not None


def record_progress(rows: RowSet, claim: Row, progress: str) -> None:
    if (row := leased_row(rows, claim)) is not None:
        rows.put(_with_progress(row, progress))


def _with_progress(row: Row, progress: str | None) -> Row:
    """`row` with a run's report, unless its progress is counting its children."""
    is_kept = progress is None or row.waits_for == "children"
    return row if is_kept else row._replace(progress=progress)


def record_result(rows: RowSet, result: ClaimResult) -> Row | None:
    """Record `result`. Returns the row afterwards, or None if the result came too late."""
    row = leased_row(rows, result.claim)
    if row is None:
        # Only this result can have failed the row under this token: its commit went unanswered.
        row = rows.get(result.claim.id)
        is_repeat = row is not None and (row.token, row.state) == (result.claim.token, "failed")
        return row if is_repeat else None
    for step in result.forgotten:
        if step.kind == "gather":  # It keeps its children, so that only the failed run again.
            rows.put_step(step._replace(value=None))
        else:
            rows.drop_step(step)
    after = _apply(rows, _with_progress(row, result.progress), result)
    _add_to_history(rows, result, row, after)
    return after


def record_again(result: ClaimResult, run: RunRow, now: Micros) -> Row:
    """What `record_result` returned in the unanswered commit that recorded `result` as `run`."""
    claim = result.claim._replace(may_retry=result.claim.may_retry and not run.is_final)
    return _apply(RowSet([claim], (), now, tick=0), claim, result)


def _add_to_history(rows: RowSet, result: ClaimResult, before: Row, after: Row) -> None:
    outcome = result.outcome
    if outcome is Outcome.RELEASED or (outcome is Outcome.UNREADABLE and after.state != "failed"):
        return  # No attempt was made, and none is used up.
    is_over = rows.get(after.id) is None or not after.is_live
    ended_at = rows.now if result.ended_at is None else result.ended_at
    is_unusable = outcome in (Outcome.DAMAGED, Outcome.UNREADABLE)
    word = cast(RunOutcome, "failed" if is_unusable else outcome.name.lower())
    run = RunRow.of(result.claim, word, ended_at)._replace(
        error=result.last_error,
        traceback=result.traceback,
        result=result.value,
        is_final=is_over and after.state != "cancelled",
    )
    rows.runs.append((run, run.is_final and (before.is_awaited or result.value is not None)))
    if run.is_final and before.parent_id is not None:
        ending = run.outcome if run.outcome == "succeeded" or run.outcome == "expired" else "failed"
        value = result.answer or result.last_error
        rows.child_ends[before.id] = ChildEnd(before.parent_id, before.id, ending, value)


def _apply(rows: RowSet, row: Row, result: ClaimResult) -> Row:
    outcome = result.outcome
    if outcome is not Outcome.SUSPENDED and row.waits_for is not None:
        row = row._replace(waits_for=None, waits_on=None)
    if outcome in UNFINISHED or outcome is Outcome.UNREADABLE:
        return _put_back(rows, row, result)
    # A one-shot job has had the attempt that `run_now` allowed it.
    row = row._replace(snoozed_until=None, run_now_at=row.run_now_at if row.series else None)
    if result.snooze is not None:
        return _come_back(rows, row, end_of_snooze(rows, result.snooze))
    if result.until is not None:
        return _come_back(rows, row, max(rows.now, result.until if row.waits_for else 0))

    if not row.is_damaged:  # Its stand-ins must not pass for its own values at the next claim.
        earlier = Notes.of(row).error or None if outcome is Outcome.EXPIRED else None
        row = row._replace(last_error=result.last_error or earlier)
    if row.state == "cancelled":
        return rows.delete(row)
    row = row._replace(slot_at=row.slot)  # A retry moves `due_at`, and so does one by hand.
    if result.retry_in is not None and row.may_retry:
        return rows.put(row._replace(state="pending", due_at=rows.after(result.retry_in)))
    if row.series is not None and outcome is not Outcome.DAMAGED:
        return _end_slot(rows, row, ran=outcome is not Outcome.EXPIRED or row.attempts > 1)
    if result.error is not None:
        return rows.put(row._replace(state="failed"))
    return rows.delete(row)


def _come_back(rows: RowSet, row: Row, until: Micros) -> Row:
    """Make the row pending until then, after a snooze or at a wait. No attempt is used."""
    if row.is_withdrawn:
        return rows.delete(row._replace(state="cancelled"))
    row = Notes(False, None, Notes.of(row).error).onto(row)
    row = row._replace(state="pending", slot_at=row.slot, attempts=row.attempts - 1)
    return rows.put(row._replace(due_at=until, snoozed_until=until))


def leased_row(rows: RowSet, claim: Row) -> Row | None:
    """The row of `claim` as it is now, unless the claim has ended or been taken over."""
    row = rows.get(claim.id)
    return row if row is not None and row.token == claim.token and row.is_leased else None


def _put_back(rows: RowSet, row: Row, result: ClaimResult) -> Row:
    """Make the row pending again, or end a withdrawn job, after a claim that was cut short."""
    if row.is_withdrawn:
        if row.state == "cancelled" or any(each.id > row.id for each in rows.live(row.key)):
            return rows.delete(row._replace(state="cancelled"))
        # `cancel` has answered that this run goes on, so the job must not just vanish.
        return rows.put(row._replace(state="failed", last_error=_CUT_SHORT))
    if not row.is_extra_run:
        row = release(row)
    if result.outcome is Outcome.LAPSED:
        return rows.put(_note_interruption(row)._replace(state="pending", lapses=row.lapses + 1))
    row = row._replace(state="pending", attempts=row.attempts - (row.lapses < MAX_LAPSES))
    if result.outcome is Outcome.UNREADABLE:
        return _offer_again(rows, row, result.last_error or "")
    return rows.put(_note_interruption(row) if result.outcome is Outcome.INTERRUPTED else row)


def _note_interruption(row: Row) -> Row:
    notes = Notes.of(row)._replace(unreadable_since=None)
    return notes._replace(was_interrupted=row.max_lateness is not None).onto(row)


def _offer_again(rows: RowSet, row: Row, error: str) -> Row:
    notes = Notes.of(row)
    since = rows.now if notes.unreadable_since is None else min(notes.unreadable_since, rows.now)
    if rows.now - since >= _UNREADABLE_FOR:
        return rows.put(row._replace(state="failed", last_error=error))
    # Back off exponentially without a counter: wait as long as the row has been unreadable.
    wait = min(max(rows.now - since, _SHORTEST_OFFER), _LONGEST_OFFER)
    row = notes._replace(unreadable_since=since, error=error).onto(row)
    return rows.hide(row, rows.now + wait)


def _end_slot(rows: RowSet, row: Row, *, ran: bool) -> Row:
    try:
        if row.has_step_rows:
            rows.clear_steps(row)
            row = row.after_slot()
        if row.is_extra_run:
            return rows.put_or_forget(end_extra_run(row, trigger_of(row, rows.declared), rows.now))
        return rows.put_or_forget(advance(row, trigger_of(row, rows.declared), rows.now, ran=ran))
    except Exception as error:  # Raised, it would fail this turn and every later one.
        rows.warn(row, f"has failed, because its next slot cannot be found: {describe(error)}")
        return rows.put(row._replace(state="failed", last_error=describe(error)))

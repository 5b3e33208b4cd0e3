"""Counts, logs, `on_error` and listeners' events, once the store has taken a claim's result."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from logging import DEBUG, ERROR, INFO, WARNING
from threading import get_ident
from typing import Any, TypeAlias

from aiodefer._callbacks import check_on_error, place_of
from aiodefer._log import logger
from aiodefer._loop.attempts import AttemptRunner
from aiodefer._policy.slots import warn_of_displaced
from aiodefer._policy.stored import Declared
from aiodefer._policy.timescales import SECOND, Micros
from aiodefer._state.events import EventKind, Events, JobEvent
from aiodefer._state.run import Run
from aiodefer._state.states import JobState
from aiodefer.durable._rules.claims import UNFINISHED, ClaimResult, Outcome
from aiodefer.durable._rules.row import Row, StoredJob
from aiodefer.durable._rules.series import count_displaced, trigger_of
from aiodefer.durable._tasks import TaskRegistry

OnStoredError: TypeAlias = Callable[[StoredJob, Exception], object]

_UNRUN = (*UNFINISHED, Outcome.UNREADABLE)


class ResultReporter:
    """Counts and reports results. It outlives each worker, so its counts survive a restart."""

    def __init__(self, tasks: TaskRegistry, on_error: OnStoredError | None) -> None:
        check_on_error(on_error)
        if on_error is not None:
            place_of(on_error, None)  # Refuses what could never run.
        self.succeeded = 0
        self.expired = 0
        self.events = Events(threading.Lock())
        self._on_error = on_error
        self._tasks = tasks

    def report(self, result: ClaimResult, row: Row, now: Micros, runner: AttemptRunner) -> None:
        """Count and log any recorded result but a success."""
        claim, outcome, error = result.claim, result.outcome, result.error
        if outcome is Outcome.EXPIRED:
            self.expired += 1
            late = (now - claim.due_at) / SECOND
            text = f"was dropped: it was {late:.3f} s late, which is more than its max_lateness"
            if claim.attempts > 1 and claim.last_error:
                text += f"; its last attempt failed with {claim.last_error!r}"
            log(WARNING, claim, text)
        elif row.state == "cancelled" and (error is None or outcome is Outcome.UNREADABLE):
            log(INFO, claim, "was withdrawn before its run could end, and will not run again")
        elif row.state == "failed" and row.is_withdrawn and outcome in _UNRUN:
            log(WARNING, claim, f"is kept as failed: {row.last_error}")
        elif outcome in (Outcome.SNOOZED, Outcome.SUSPENDED):
            log(DEBUG, claim, "has snoozed" if outcome is Outcome.SNOOZED else "waits at a step")
        elif error is None:
            log(INFO, claim, "was released, and will run again")
        elif outcome is Outcome.UNREADABLE and row.state == "pending":
            text = "cannot be read by this worker, and is left to a newer one for up to an hour"
            log(WARNING, claim, f"{text}: {result.last_error!r}")
        elif result.is_retried(row):
            log(INFO, claim, f"will be retried after {result.last_error!r}")
        else:
            self._report_failure(result, row, error, runner)

    def _report_failure(
        self, result: ClaimResult, row: Row, error: Exception, runner: AttemptRunner
    ) -> None:
        is_handled = False
        if self._on_error is not None:
            # The run that failed: the row of a series has moved on to its next slot by now.
            failed = row if row.state == "failed" else result.claim
            failed = failed._replace(
                args=result.claim.args,
                state="pending" if row.state == "pending" else "failed",
                last_error=row.last_error,
            )
            job = self._tasks.snapshot(failed)
            is_handled = runner.report(self._on_error, result.claim.subject, job.due_at, job, error)
        # Damage is the operator's business too, whatever the application makes of it.
        if not is_handled or result.outcome is Outcome.DAMAGED:
            log(ERROR, result.claim, "failed", error)


class DisplacedSlots:
    """Warns when a series' unfinished run costs later slots their runs."""

    def __init__(self, declared: Declared) -> None:
        self._declared = declared
        self._counts: dict[tuple[int, int], int] = {}  # By id and token.

    def note_running(self, claim: Row, now: Micros) -> None:
        if claim.series is None:
            return
        with suppress(Exception):  # Its claim reports a trigger that is unreadable.
            trigger = trigger_of(claim, self._declared)
            if (before := self._counts.get((claim.id, claim.token))) is None:
                # The last attempt, on whichever worker, has counted up to this one's due time.
                before = count_displaced(claim, trigger, claim.due_at) if claim.attempts > 1 else 0
            after = self._counts[claim.id, claim.token] = count_displaced(claim, trigger, now)
            warn_of_displaced(claim.subject, before, after)

    def note_ended(self, result: ClaimResult, row: Row | None, now: Micros) -> None:
        if row is not None and result.outcome in (Outcome.SUCCEEDED, Outcome.FAILED):
            self.note_running(result.claim, now if result.retry_in is None else row.due_at)
        self._counts.pop((result.claim.id, result.claim.token), None)


def report_ignored(result: ClaimResult, *, may_be_recorded: bool = False) -> None:
    if result.outcome not in UNFINISHED:
        outcome = result.outcome.name.lower()
        text = f"was no longer this worker's when it ended, so its outcome ({outcome}) is ignored"
        if may_be_recorded:
            text += "; or that was already recorded, by a commit whose answer was lost"
        log(WARNING, result.claim, text, result.error)


def log(level: int, row: Row, text: str, error: BaseException | None = None) -> None:
    logger.log(level, "stored %s %s", row.subject, text, exc_info=error)


class EventReporter:
    """Makes a worker's events. An end is told once the store has decided whether to retry."""

    def __init__(self, events: Events, tasks: TaskRegistry) -> None:
        self._events = events
        self._tasks = tasks
        self._loop_thread = get_ident()
        self._ended: dict[tuple[int, int], tuple[Run, float]] = {}  # By id and token.

    def note_start(self, claim: Row, run: Run) -> None:
        job: Any = self._tasks.snapshot(claim)
        self._events.undelivered.append(JobEvent("started", job, run=run))

    def note_end(self, claim: Row, run: Run, duration: float) -> None:
        self._ended[claim.id, claim.token] = run, duration

    def note_recorded(self, recorded: Sequence[tuple[ClaimResult, Row | None]]) -> None:
        """Queue the events of recorded results. A row is None if its result came too late."""
        if not self._ended:
            return
        for result, row in recorded:
            claim = result.claim
            ended = self._ended.pop((claim.id, claim.token), None)
            if ended is None or (kind := _kind_of(result, row)) is None:
                continue
            if get_ident() != self._loop_thread:
                continue  # Its thread has outlived the stop, and listeners are called on the loop.
            job: Any = self._tasks.snapshot((row or claim)._replace(args=claim.args))
            if row is not None and row.state == "finished":  # A series ends as its last run did.
                job = replace(job, state=JobState(kind))
            elif kind == "succeeded" and job.state == "running":  # As its row was when deleted.
                job = replace(job, state=JobState.SUCCEEDED)
            self._events.undelivered.append(JobEvent(kind, job, result.error, *ended))


def _kind_of(result: ClaimResult, row: Row | None) -> EventKind | None:
    if result.outcome is Outcome.SUCCEEDED:
        return "succeeded"
    if result.outcome in (Outcome.SNOOZED, Outcome.SUSPENDED):
        kind: EventKind = "snoozed" if result.outcome is Outcome.SNOOZED else "suspended"
        return kind if row is not None and row.state == "pending" else None
    if result.outcome is Outcome.FAILED:
        return "retrying" if result.is_retried(row) else "failed"
    return None

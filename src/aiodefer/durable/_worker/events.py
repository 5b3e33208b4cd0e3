"""Telling listeners of a worker's attempts."""

from collections.abc import Sequence
from dataclasses import replace
from threading import get_ident
from typing import Any

from aiodefer._state.events import EventKind, Events, JobEvent
from aiodefer._state.run import Run
from aiodefer._state.states import JobState
from aiodefer.durable._rules.claims import ClaimResult, Outcome
from aiodefer.durable._rules.row import Row
from aiodefer.durable._tasks import TaskRegistry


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

    def deliver(self) -> None:
        self._events.deliver()


def _kind_of(result: ClaimResult, row: Row | None) -> EventKind | None:
    if result.outcome is Outcome.SUCCEEDED:
        return "succeeded"
    if result.outcome in (Outcome.SNOOZED, Outcome.SUSPENDED):
        kind: EventKind = "snoozed" if result.outcome is Outcome.SNOOZED else "suspended"
        return kind if row is not None and row.state == "pending" else None
    if result.outcome is Outcome.FAILED:
        return "retrying" if result.is_retried(row) else "failed"
    return None

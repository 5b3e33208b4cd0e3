"""What steps, signals and the ends of children do to a job's row. Free of I/O.

A job's row is the lock for all its steps, so whoever reads or writes one holds that row. Hence a
signal and a timeout are decided once, and no wait can miss what ends it:

1. A wait is first saved, and noted in the row's `waits_for`, while the job is still leased.
2. Whatever ends the wait clears `waits_for`, and makes the job due if it is pending by then.
3. When the task has left, the job is due at once unless `waits_for` is still set.

A child's end locks its parent's row too, in the one order of ids. `audit.py` finds the few children
that end without that lock.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from aiodefer._policy import JobProgress
from aiodefer._policy.timescales import Micros, to_datetime, to_micros
from aiodefer.durable._rules.claims import leased_row
from aiodefer.durable._rules.payloads import dump_progress, load_progress, plain_value
from aiodefer.durable._rules.requests import Change, StepKey
from aiodefer.durable._rules.row import Row, WaitsFor
from aiodefer.durable._rules.rowset import RowSet

from .row import ChildEnd, StepRow, StoredStep, digest_of

_WAITS_FOR: dict[str, WaitsFor] = {"sleep": "sleep", "receive": "signal", "gather": "children"}


def own_row(rows: RowSet, claim: Row) -> Row | None:
    """The row of a claim, unless its lease is lost. Tokens begin again in a replaced store."""
    row = leased_row(rows, claim)
    return row if row is not None and row.started_at == claim.started_at else None


def save_step(rows: RowSet, row: Row, claim: Row, step: StepRow) -> Row:
    """Save a step that is new or has got its answer. That forgives the job's earlier lapses."""
    rows.put_step(step)
    if row.series is not None and not row.has_steps:
        # An "update" may have come since the claim, and this slot must keep the claim's arguments.
        row = row.with_call_of(claim)
    return rows.put(
        row._replace(has_steps=True, attempts=max(1, row.attempts - row.lapses), lapses=0)
    )


def note_wait(row: Row, step: StepRow) -> Row:
    """`row`, waiting on this step if the step has no answer yet."""
    if step.state != "waiting":
        return row._replace(waits_for=None, waits_on=None)
    return row._replace(waits_for=_WAITS_FOR[step.kind], waits_on=step.mark)


@dataclass(frozen=True, kw_only=True)
class _StepChange(Change[StepRow | None]):
    """Answers with the step as it is stored, or with None if the claim has lost its lease.

    It may be sent again when its answer was lost.
    """

    key: None = None
    claim: Row
    step: StepRow

    @property
    def needs_arguments(self) -> bool:
        return self.claim.series is not None


@dataclass(frozen=True, kw_only=True)
class SaveRun(_StepChange):
    """Saves the result or the failure of a function that has just taken `duration`."""

    duration: Micros

    def apply(self, rows: RowSet) -> StepRow | None:
        if (row := own_row(rows, self.claim)) is None:
            return None
        save_step(rows, row, self.claim, step := self.saved_at(rows.now))
        return step

    def saved_at(self, now: Micros) -> StepRow:
        return self.step._replace(started_at=now - self.duration, ended_at=now)


@dataclass(frozen=True, kw_only=True)
class ReachWait(_StepChange):
    """Saves a `sleep` or a `receive` that is new, and ends it if its signal or time has come."""

    when: float | datetime | None

    def wanted_steps(self, rows: RowSet) -> Iterable[StepKey]:
        return _step_and_signal([rows.get(self.claim.id)], self.step.name)

    def apply(self, rows: RowSet) -> StepRow | None:
        if (row := own_row(rows, self.claim)) is None:
            return None
        saved = rows.steps.get((row.id, self.step.digest))
        step = saved or self.step._replace(started_at=rows.now, until=self._until(rows))
        signal = rows.steps.get((row.id, digest_of(step.name, "signal")))
        if step.state == "waiting":
            if step.kind == "receive" and signal is not None:
                rows.drop_step(signal)
                step = step.ended("succeeded", rows.now, signal.value)
            elif step.until is not None and step.until <= rows.now:
                step = step.ended("succeeded" if step.kind == "sleep" else "expired", rows.now)
        if step is not saved:
            row = save_step(rows, row, self.claim, step)
        rows.put(note_wait(row, step))
        return step

    def _until(self, rows: RowSet) -> Micros | None:
        if isinstance(self.when, datetime):
            return to_micros(self.when)
        return None if self.when is None else rows.after(self.when)


@dataclass(frozen=True, kw_only=True)
class SendSignal(Change[Row | None]):
    """Gives a signal to a key's job. Answers with that job's row, or None if it was not taken.

    Attributes:
        called_at: For one that is applied later than it was made.
        promised_to: The id and the task of the job that such a call was told would take it.
    """

    name: str
    value: str
    called_at: Micros | None = None
    promised_to: tuple[int, str] | None = None

    whole_keys = ()

    def wanted_steps(self, rows: RowSet) -> Iterable[StepKey]:
        return _step_and_signal(rows.with_key(self.key), self.name)

    def apply(self, rows: RowSet) -> Row | None:
        row = next((each for each in rows.live(self.key) if not each.is_withdrawn), None)
        if self.promised_to is None:
            return row and self._give(rows, row)
        id, task = self.promised_to
        if row is None or row.id != id or (row := self._give(rows, row)) is None:
            rows.warn(
                Row(id, task, self.key, "", "pending", rows.now),
                f"has not got the signal {self.name!r}: the job's end, its timeout or another "
                "such signal came before the sender's commit",
            )
            return None
        return row

    def _give(self, rows: RowSet, row: Row) -> Row | None:
        digest, now = digest_of(self.name, "signal"), rows.now
        step = rows.steps.get((row.id, digest_of(self.name)))
        if step is None or step.kind != "receive":
            if (row.id, digest) in rows.steps:
                return None
            signal = StepRow(row.id, digest, self.name, "signal", started_at=now, value=self.value)
            rows.put_step(signal)
            return rows.put(row._replace(has_signals=True))
        if step.state != "waiting":
            return None
        if step.until is not None and step.until <= (self.called_at or now):
            rows.end_wait(row, step.ended("expired", now))
            return None
        return rows.end_wait(row, step.ended("succeeded", now, self.value))


def _step_and_signal(jobs: Iterable[Row | None], name: str) -> Iterable[StepKey]:
    for row in jobs:
        if row is not None and row.has_step_rows:
            yield row.id, digest_of(name)
            yield row.id, digest_of(name, "signal")


def wake_parent(rows: RowSet, row: Row) -> None:
    """Have a job that waits for its children look at them again."""
    if row.waits_for == "children":
        rows.wake(row)


def tell_parents(rows: RowSet) -> list[ChildEnd]:
    """Count the children that have ended or been revived, and wake each parent at its last."""
    ends: list[ChildEnd] = []
    counts: dict[int, int] = {}
    for before, after in rows.before_and_after():
        if before.parent_id is None or (parent := rows.get(before.parent_id)) is None:
            continue
        had_ended, has_ended = before.state == "failed", after is None or after.state == "failed"
        if had_ended == has_ended or not parent.has_steps:
            continue
        if has_ended:
            ends.append(_end_of(rows, parent.id, before.id, after))
        if parent.waits_on == before.parent_step:
            counts[parent.id] = counts.get(parent.id, 0) + has_ended - had_ended
    for id, count in counts.items():
        _count_children(rows, id, count)
    return ends


def _end_of(rows: RowSet, parent_id: int, id: int, after: Row | None) -> ChildEnd:
    if after is not None:
        return ChildEnd(parent_id, id, "failed", after.last_error)
    return rows.child_ends.get(id) or ChildEnd(parent_id, id, "cancelled")


def _count_children(rows: RowSet, id: int, count: int) -> None:
    # While a job waits for children, its progress is their count. A wrong count does no harm: a
    # parent that wakes too soon counts afresh, and the audit finds one that is not woken.
    parent = rows.get(id)
    assert parent is not None
    counted = load_progress(parent.progress) or JobProgress(0)
    counted = JobProgress(max(0, counted.done + count), counted.total, counted.message)
    parent = rows.put(parent._replace(progress=dump_progress(counted)))
    if counted.done >= (counted.total or 0):
        rows.wake(parent)


def to_stored_step(step: StepRow) -> StoredStep:
    result = None if step.value is None else plain_value(step.value)
    if step.kind == "gather" and isinstance(result, list):
        result = [plain_value(text) if end == "succeeded" else None for _, end, text in result]
    return StoredStep(
        name=step.name,
        kind=step.kind,
        state=step.state,
        started_at=to_datetime(step.started_at),
        ended_at=None if step.ended_at is None else to_datetime(step.ended_at),
        result=result,
    )

"""Pausing a key's jobs, resuming them, and running one now. Free of I/O.

A run that `run_now` adds to a series borrows the row: `due_at` and `attempts` are that run's, and
`slot_at` stays where the series is. `run_now_at` marks it until the run and its retries are over.
"""

from collections.abc import Iterable
from contextlib import suppress

from aiodefer._policy import Recurring
from aiodefer._policy.timescales import Micros

from .requests import Change, StepKey
from .row import Row
from .rowset import RowSet
from .series import _cursor, _wait_for, known_trigger, trigger_of, wait_at
from .status import has_begun_slot


class Pause(Change[bool]):
    def apply(self, rows: RowSet) -> bool:
        live = _targets(self, rows)
        for row in live:
            rows.put(_without_run_now(row)._replace(is_paused=True))
        return bool(live)


class Resume(Change[bool]):
    def apply(self, rows: RowSet) -> bool:
        live = _targets(self, rows)
        for row in live:
            if row.is_paused:
                row = _resume_attempt(_after_pause(row, rows), rows)._replace(is_paused=False)
                rows.put_or_forget(row if row.series else row._replace(run_now_at=None))
        return bool(live)


class RunNow(Change[bool]):
    """Makes the key's first pending job due now, ends its sleep, or adds a run to its series."""

    whole_keys = ()

    def wanted_steps(self, rows: RowSet) -> Iterable[StepKey]:
        return [(row.id, row.waits_on) for row in _targets(self, rows) if row.waits_on]

    def apply(self, rows: RowSet) -> bool:
        row = next((row for row in _targets(self, rows) if row.state == "pending"), None)
        if row is not None and row.waits_for is not None:
            sleep = rows.steps.get((row.id, row.waits_on or ""))
            if row.waits_for != "sleep" or sleep is None or (row.series and row.is_paused):
                return False
            row = rows.end_wait(row, sleep.ended("succeeded", rows.now))
            if row.series is not None:
                return True
        if row is None or (row.series is not None and _has_unfinished_run(row, rows)):
            return False
        if row.series is not None and row.due_at <= rows.now and not row.is_paused:
            return False  # The run of its slot is waiting, and a series keeps one at most.
        if row.series is None and not row.is_paused:
            rows.put(row._replace(due_at=min(row.due_at, rows.now)))
            return True
        if row.is_paused and (row := _after_pause(row, rows)).state == "finished":
            rows.put_or_forget(row)
            return False
        rows.put(row._replace(due_at=rows.now, run_now_at=rows.now))
        return True


def _targets(change: Change[bool], rows: RowSet) -> list[Row]:
    """The live jobs of the change's key, or the one job that the change names by id."""
    if change.id is None:
        return rows.live(change.key)
    return [row] if (row := rows.get(change.id)) is not None and row.is_live else []


def end_extra_run(row: Row, trigger: Recurring, now: Micros) -> Row:
    """`row`, waiting for its slot again. A slot that came meanwhile has met an unfinished run."""
    assert row.run_now_at is not None
    came_meanwhile = row.run_now_at < row.slot < now
    row = row._replace(attempts=0, lapses=0, run_now_at=None)
    row = _wait_for(row, trigger, row.slot, trigger._draw_jitter())
    if not came_meanwhile or row.state != "pending":
        return row
    if trigger._skips_slot(is_busy=True, is_one_waiting=False):
        return _skip_passed(row, trigger, now)
    slots, lag = _cursor(row, trigger, now), trigger._draw_jitter()
    slots.catch_up(lag + 1e-6)  # One queued run stands for them all, whatever `missed` says.
    return wait_at(row, trigger, slots, lag)


def _without_run_now(row: Row) -> Row:
    """`row`, without the attempt that `run_now` has allowed it: see `Row.awaits_resume`."""
    if row.series is None:
        return row._replace(run_now_at=None)
    # The added run is still owed, so it keeps its mark.
    return row._replace(due_at=row.due_at - 1) if row.run_now_at == row.due_at else row


def _resume_attempt(row: Row, rows: RowSet) -> Row:
    """Make a series' overdue attempt due now, so that the pause's slots do not count as missed."""
    if row.series is None or row.state != "pending" or not _has_unfinished_run(row, rows):
        return row
    if row.max_lateness is not None and rows.now - row.due_at > row.max_lateness:
        return row  # It must still expire.
    return row._replace(due_at=max(row.due_at, rows.now))


def _has_unfinished_run(row: Row, rows: RowSet) -> bool:
    if row.is_leased or row.run_now_at is not None:
        return True
    return has_begun_slot(row, known_trigger(row, rows.declared))


def _after_pause(row: Row, rows: RowSet) -> Row:
    if row.series is not None and not _has_unfinished_run(row, rows):
        with suppress(Exception):  # Its claim will say why it is unreadable.
            return _skip_passed(row, trigger_of(row, rows.declared), rows.now)
    return row


def _skip_passed(row: Row, trigger: Recurring, now: Micros) -> Row:
    if row.state != "pending" or row.due_at >= now:
        return row
    slots, lag = _cursor(row, trigger, now), trigger._draw_jitter()
    slots.catch_up(1e-6)  # A slot that is due this very microsecond has not passed.
    slots.step()
    slots.resume()
    return wait_at(row._replace(is_behind=False), trigger, slots, lag)

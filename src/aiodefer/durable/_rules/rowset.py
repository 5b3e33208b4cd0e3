"""The rows that a transaction has locked, and what it has decided about them. Free of I/O.

Runs that share a key never overlap, because of one invariant: of the rows with a key, at most one
has a `visible_at`. That is the leased row if there is one, and else the eldest pending row. The
others cannot be claimed, so a claim need not look at keys at all. Whatever adds, moves or ends a
keyed row locks the key, and `close` then restores the invariant.

A key may have thousands of rows queued. Most rules need only its ends: the first few, among which
are the leased row and the next to run, and the last few, among which is a new job's rival. So
no new row may go before one that has been claimed, which could then leave the first few.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from aiodefer._policy.stored import NONE_DECLARED, Declared
from aiodefer._policy.timescales import END_OF_TIME, Micros, seconds_to_micros
from aiodefer.durable._steps.row import ChildEnd, StepRow

from .row import SAME_ARGS, Row
from .runs import RunRow
from .status import key_holder

# The ends of a key. Before its next row there can be a finished series and a leased row.
FIRST_OF_KEY, LAST_OF_KEY = 3, 2

# A wake time that has every worker look at the store now, and check its running jobs too.
WAKE_ALL: Micros = 0
# As a time to wake at, it is past by any clock.
ALREADY: Micros = 1


class Writes(NamedTuple):
    """What has changed in a `RowSet`."""

    added: list[Row]
    updated: list[Row]  # With `SAME_ARGS`, unless the arguments have changed.
    deleted: list[int]
    opened: list[Row]  # The rows that can now be claimed, from their `visible_at`.
    must_wake_all: bool

    @property
    def wake_at(self) -> Micros | None:
        """When workers should next look at the store, because of these changes."""
        times = (row.visible_at for row in self.opened if row.visible_at is not None)
        return WAKE_ALL if self.must_wake_all else min(times, default=None)


class RowSet:
    """Locked rows, to which changes are applied in order, so that each sees the ones before.

    Args:
        rows: The locked rows, which include the unfailed rows of each of `keys`, or its ends.
        tick: How far `now` may be behind the true time.
    """

    def __init__(
        self,
        rows: Iterable[Row],
        keys: Collection[str],
        now: Micros,
        tick: Micros,
        spare_ids: Iterable[int] = (),
        declared: Declared = NONE_DECLARED,
    ) -> None:
        self.now = now
        self.declared = declared
        # To be logged if the transaction commits. Each text continues a sentence about its row.
        self.warnings: list[tuple[Row, str]] = []
        # The attempts that have ended, and whether `result` may ask for each.
        self.runs: list[tuple[RunRow, bool]] = []
        # The steps that a change has asked for or has saved, by their job's id and their digest.
        self.steps: dict[tuple[int, str], StepRow] = {}
        self.changed_steps: set[tuple[int, str]] = set()
        self.cleared: dict[int, Row] = {}  # The jobs whose steps and signals must all go.
        self.child_ends: dict[int, ChildEnd] = {}  # Of the children whose runs have ended them.
        self._tick = tick
        self._spare_ids = iter(spare_ids)
        self._before = {row.id: row for row in rows}
        self._rows: dict[int, Row] = {}
        self._hidden_until: dict[int, Micros] = {}
        self._ids_by_key: dict[str, list[int]] = {key: [] for key in keys}  # Unfailed, in order.
        self._must_wake = False
        for row in self._before.values():
            self.put(row)

    def after(self, seconds: float) -> Micros:
        """A time that is no less than `seconds` from now."""
        return self.now + self._tick + seconds_to_micros(seconds) if seconds else self.now

    def new_id(self) -> int:
        return next(self._spare_ids)

    def get(self, id: int) -> Row | None:
        return self._rows.get(id)

    def before_and_after(self) -> Iterator[tuple[Row, Row | None]]:
        """Each row as it was locked, and as it is now."""
        return ((row, self._rows.get(id)) for id, row in self._before.items())

    def with_key(self, key: str | None, *, ends_only: bool = False) -> list[Row]:
        """The unfailed rows with this key, eldest first."""
        ids = [] if key is None else self._ids_by_key[key]
        if ends_only and len(ids) > FIRST_OF_KEY + LAST_OF_KEY:
            ids = ids[:FIRST_OF_KEY] + ids[-LAST_OF_KEY:]
        return [self._rows[id] for id in ids]

    def behind(self, key: str | None, id: int) -> Iterator[Row]:
        """The unfailed rows with this key whose ids are higher than `id`, newest first."""
        ids = [] if key is None else self._ids_by_key[key]
        return (self._rows[each] for each in takewhile(lambda each: each > id, reversed(ids)))

    def live(self, key: str | None, *, ends_only: bool = False) -> list[Row]:
        return [row for row in self.with_key(key, ends_only=ends_only) if row.is_live]

    def put(self, row: Row) -> Row:
        self._rows[row.id] = row
        self._index_by_key(row, is_indexed=row.state != "failed")
        return row

    def put_or_forget(self, row: Row) -> Row:
        """Store `row`, unless it is a series that has run out and that no worker will declare."""
        if row.state == "finished" and row.key != row.name:
            return self.delete(row)
        return self.put(row)

    def hide(self, row: Row, until: Micros) -> Row:
        """Keep a pending row from claims, until then or the next change to its key."""
        self._hidden_until[row.id] = until
        return self.put(row)

    def delete(self, row: Row) -> Row:
        self.clear_steps(self._rows.pop(row.id, row))
        self._index_by_key(row, is_indexed=False)
        return row

    def remove(self, row: Row) -> None:
        """End a job. If it is running, its row stays until that run has let go of the key."""
        if row.is_leased:
            self.put(row._replace(state="cancelled"))
        else:
            self.delete(row)

    def withdraw(self, row: Row) -> None:
        """End a job as `remove` does, but let a running one-shot job finish, without a retry."""
        if row.state == "running" and row.series is None:
            self.put(row._replace(may_retry=False))
        else:
            self.remove(row)

    def interrupt(self, row: Row) -> None:
        """End a job as `remove` does, and have its worker cut the run short."""
        self.remove(row._replace(must_interrupt=True))
        self._must_wake |= row.is_leased

    def put_step(self, step: StepRow) -> None:
        self.steps[step.job_id, step.digest] = step
        self.changed_steps.add((step.job_id, step.digest))

    def drop_step(self, step: StepRow) -> None:
        self.steps.pop((step.job_id, step.digest), None)
        self.changed_steps.add((step.job_id, step.digest))

    def clear_steps(self, row: Row) -> None:
        """Have a job's steps and signals deleted, and its children cancelled."""
        if row.has_step_rows:
            self.cleared[row.id] = row

    def end_wait(self, row: Row, step: StepRow) -> Row:
        """Save the answer of a wait, and wake the job if that is the wait which it is in."""
        self.put_step(step)
        return self.wake(row) if row.waits_on == step.mark else row

    def wake(self, row: Row) -> Row:
        """End a job's wait. One whose task is still leaving is due as soon as it has left."""
        row = row._replace(waits_for=None, waits_on=None)
        if row.state == "pending" and row.due_at > self.now:
            row = row._replace(due_at=self.now, snoozed_until=self.now)
        return self.put(row)

    def warn(self, row: Row, text: str) -> None:
        self.warnings.append((row, text))

    def close(self) -> Writes:
        """Decide which rows can be claimed, and return what has changed."""
        holders = (key_holder(self.with_key(key)) for key in self._ids_by_key)
        heads = {row.id for row in holders if row is not None}
        added, updated, opened = [], [], []
        for row in self._rows.values():
            before = self._before.get(row.id)
            if not row.is_leased and (row is not before or row.key in self._ids_by_key):
                is_head = row.id in heads if row.key in self._ids_by_key else _was_head(before)
                claimable = row.state == "pending" and is_head and not row.awaits_resume
                visible_at = self._hidden_until.get(row.id, row.due_at)
                row = row._replace(
                    visible_at=visible_at if claimable else None,
                    worker=None,
                    started_at=None,
                    budget=None,  # If it was parked, the next claim judges it afresh.
                    failed_at=self._failed_at(row, before),
                )
                if claimable and row != before and (visible_at < END_OF_TIME or not row.waits_for):
                    opened.append(row)
            if before is None:
                added.append(row)
            elif row != before:
                updated.append(row._replace(args=SAME_ARGS) if row.args == before.args else row)
        deleted = [id for id in self._before if id not in self._rows]
        return Writes(added, updated, deleted, opened, self._must_wake)

    def _failed_at(self, row: Row, before: Row | None) -> Micros | None:
        if row.state != "failed":
            return None
        return row.failed_at if before is not None and before.state == "failed" else self.now

    def _index_by_key(self, row: Row, *, is_indexed: bool) -> None:
        if row.key is None or (ids := self._ids_by_key.get(row.key)) is None:
            return
        index = bisect_left(ids, row.id)
        was_indexed = index < len(ids) and ids[index] == row.id
        ids[index : index + was_indexed] = [row.id] * is_indexed


def _was_head(row: Row | None) -> bool:
    """Whether a row is first of its key, for a claim or a child's end, which lock no key."""
    return row is None or row.key is None or row.visible_at is not None or row.budget is not None

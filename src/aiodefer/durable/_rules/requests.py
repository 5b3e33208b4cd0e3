"""What callers can ask of the store, as rules over a `Ledger`. Free of I/O.

A change that refuses does so before it touches the ledger, so the rest of its batch is unharmed.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeVar

from aiodefer._checks import show
from aiodefer._errors import KeyConflictError
from aiodefer._options import OnConflict
from aiodefer._policy import Cron, Debounce, Every

from .row import Micros, Row, span, to_micros
from .rowset import Ledger
from .series import begin_series

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Change(ABC, Generic[T]):
    """Locks `key` and the row `id`, where it has them."""

    key: str | None
    id: int | None = None

    @abstractmethod
    def apply(self, ledger: Ledger) -> T: ...


@dataclass(frozen=True, kw_only=True)
class Enqueue(Change[Row]):
    name: str
    args: str
    when: float | datetime | Debounce | Every | Cron
    series: str | None
    on_conflict: OnConflict
    max_lateness: Micros | None

    def apply(self, ledger: Ledger) -> Row:
        rows = ledger.with_key(self.key)
        debounced = isinstance(self.when, Debounce)
        rivals = _rivals(rows)
        if debounced and rivals and rivals[-1].first_call_at is not None:
            row = self._merge(ledger, rivals[-1])
        elif rivals and self.on_conflict == "keep":
            return rivals[-1]
        elif rivals and self.on_conflict == "error":
            raise KeyConflictError(
                f"the key {show(self.key)} already has a pending or recurring job, "
                f"{rivals[-1].name!r} with id {rivals[-1].id}; pass on_conflict='replace' or "
                "'keep', or cancel it first"
            )
        else:
            for rival in rivals:
                ledger.withdraw(rival)
            row = self._new_row(ledger, ledger.new_id())
        for other in rows:
            if other.state == "running" and other.series is None:
                if self.on_conflict == "replace" or (debounced and other.first_call_at is not None):
                    ledger.put(other._replace(may_retry=False))
            elif other.state == "finished" and self.series is not None:
                ledger.delete(other)
        return keep_or_forget(ledger, row)

    def _new_row(self, ledger: Ledger, id: int) -> Row:
        row = Row(
            *(id, self.name, self.key, self.args, "pending", ledger.now),
            max_lateness=self.max_lateness,
            series=self.series,
        )
        when = self.when
        if isinstance(when, float):
            return row._replace(due_at=ledger.after(when))
        if isinstance(when, datetime):
            return row._replace(due_at=to_micros(when))
        if isinstance(when, Debounce):
            return row._replace(due_at=ledger.after(when._deadline(0, 0)), first_call_at=ledger.now)
        return begin_series(row, when, ledger.now)

    def _merge(self, ledger: Ledger, burst: Row) -> Row:
        assert isinstance(self.when, Debounce)
        assert burst.first_call_at is not None
        # The token goes on counting, or a worker from an earlier claim could pass for a new one.
        row = self._new_row(ledger, burst.id)._replace(token=burst.token)
        if burst.attempts:
            return row  # Its burst has had a run, so this call begins another.
        began = (burst.first_call_at - ledger.now) / span(1)
        due_at = ledger.after(self.when._deadline(began, 0))
        return row._replace(due_at=due_at, first_call_at=burst.first_call_at)


@dataclass(frozen=True, kw_only=True)
class Declare(Enqueue):
    """A series from `@scheduled`. It replaces whatever has its key, except its unchanged self."""

    def apply(self, ledger: Ledger) -> Row:
        for row in ledger.with_key(self.key):
            if (row.name, row.series) == (self.name, self.series) and row.state != "cancelled":
                return ledger.put(row._replace(max_lateness=self.max_lateness))
        return super().apply(ledger)


@dataclass(frozen=True, kw_only=True)
class Cancel(Change[bool]):
    def apply(self, ledger: Ledger) -> bool:
        rows = ledger.with_key(self.key)
        goes_on = False
        for row in rows:
            if row.state == "running" and row.series is None:
                ledger.put(row._replace(may_retry=False))
                goes_on = True
            else:
                ledger.withdraw(row)
        return not goes_on and any(row.is_live for row in rows)


@dataclass(frozen=True, kw_only=True)
class Revive(Change[bool]):
    id: int

    def apply(self, ledger: Ledger) -> bool:
        row = ledger.get(self.id)
        if row is None or row.state != "failed":
            return False
        if rivals := _rivals(ledger.with_key(self.key)):
            raise KeyConflictError(
                f"job {row.id} cannot be retried, because its key {show(self.key)} now belongs "
                f"to job {rivals[-1].id}; cancel that one first, or delete this one"
            )
        # A series keeps its due time, which is tied to its slot.
        due_at = ledger.now if row.series is None else row.slot_at or ledger.now
        ledger.put(
            row._replace(state="pending", due_at=due_at, attempts=0, lapses=0, may_retry=True)
        )
        return True


@dataclass(frozen=True, kw_only=True)
class Delete(Change[bool]):
    id: int

    def apply(self, ledger: Ledger) -> bool:
        row = ledger.get(self.id)
        if row is None or not (row.is_live or row.state == "failed"):
            return False
        ledger.withdraw(row)
        return True


def keep_or_forget(ledger: Ledger, row: Row) -> Row:
    """Store `row`, unless it is a series that has run out and that no worker will declare."""
    if row.state == "finished" and row.key != row.name:
        ledger.delete(row)
        return row
    return ledger.put(row)


def _rivals(rows: list[Row]) -> list[Row]:
    """Those of a key's rows that a new job conflicts with. A running one-shot job is not one."""
    return [row for row in rows if row.state == "pending" or (row.is_live and row.series)]

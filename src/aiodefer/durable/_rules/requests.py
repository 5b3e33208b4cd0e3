"""What callers can ask of the store, as rules over a `RowSet`. Free of I/O.

A change that refuses does so before it touches a row, so the rest of its batch is unharmed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from aiodefer._checks import show
from aiodefer._errors import KeyConflictError
from aiodefer._policy import Debounce, Recurring
from aiodefer._policy.conflict import OnConflict, Standing, newest_rival, resolve_conflict
from aiodefer._policy.stored import Declared
from aiodefer._policy.timescales import SECOND, Micros, to_micros

from .row import DAMAGED, Row
from .rowset import RowSet
from .series import advance, begin_series, known_trigger, rebase, recheck, reopen, trigger_of
from .status import JobFilter

T = TypeVar("T")

# A step's job and its digest.
StepKey: TypeAlias = tuple[int, str]

_OPTIONS = ("max_lateness", "priority", "tag", "trace", "limit_group")


@dataclass(frozen=True, kw_only=True)
class Change(ABC, Generic[T]):
    """Locks its `keys`, and any rows `id` and `parent_id`, the parent of the job `id`."""

    key: str | None
    id: int | None = None
    parent_id: int | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        return () if self.key is None else (self.key,)

    @property
    def whole_keys(self) -> tuple[str, ...]:
        """Those of its keys of which it needs every row, and not only the ends."""
        return self.keys

    @property
    def new_rows(self) -> int:
        """The most ids that it can need."""
        return 0

    @property
    def needs_arguments(self) -> bool:
        return True

    def wanted_steps(self, rows: RowSet) -> Iterable[StepKey]:
        """The steps of the locked jobs that must be read into `rows.steps` before `apply`."""
        return ()

    @abstractmethod
    def apply(self, rows: RowSet) -> T: ...


@dataclass(frozen=True, kw_only=True)
class Enqueue(Change[Row]):
    """One that is applied later than it was made has a `called_at`, and may have its job's `id`."""

    name: str
    args: str
    when: float | datetime | Debounce | Recurring
    series: str | None
    on_conflict: OnConflict
    max_lateness: Micros | None
    called_at: Micros | None = None
    priority: int = 0
    tag: str | None = None
    trace: str | None = None
    limit_group: str | None = None

    new_rows = 1

    @property
    def whole_keys(self) -> tuple[str, ...]:
        return self.keys if self.on_conflict in ("replace", "update") else ()

    @property
    def options(self) -> dict[str, Any]:
        """The columns that the job's row takes from the request as they are."""
        return {name: getattr(self, name) for name in _OPTIONS}

    @property
    def _updates_series(self) -> bool:
        return self.series is not None and self.on_conflict == "update"

    def apply(self, rows: RowSet) -> Row:
        if self.key is None:
            return rows.put(self.new_row(rows))
        is_debounce = isinstance(self.when, Debounce)
        holders = rows.live(self.key, ends_only=not self.whole_keys)
        burst, kept, withdrawn, updated, passes_on_pause = resolve_conflict(
            self.key,
            self.on_conflict,
            is_debounce,
            holders,
            partial(_standing, for_debounce=is_debounce),
            _mention,
            self._can_continue,
        )
        for row in withdrawn if updated is None else [updated]:
            if self._shares_default_key(row):
                rows.warn(
                    row,
                    "has given way to a series with other arguments, since both have their task's "
                    "name as their key; if these are two series, give each a key of its own",
                )
        if updated is not None:
            new = updated._replace(name=self.name, args=self.args, **self.options)
            return rows.put(new.with_call_of(updated) if updated.has_steps else new)
        if kept is not None:
            return kept
        if burst is not None:
            return rows.put(self._merge(rows, burst))
        for row in withdrawn:
            if self._updates_series and row.has_steps and row.name == self.name:
                rows.put(row.as_one_shot())  # Its slot goes on, and the new series waits for it.
            else:
                rows.withdraw(row)
        if self.series is not None:
            for row in rows.with_key(self.key, ends_only=True):
                if row.state == "finished":
                    rows.delete(row)
        new = self.new_row(rows)
        if self.series is not None and passes_on_pause is not None:
            new = new._replace(is_paused=passes_on_pause.is_paused)
        if new.state == "finished":
            rows.warn(new, f"expired: {self.when!r} has no slot left, so it will never run")
        return rows.put_or_forget(new)

    def new_row(self, rows: RowSet) -> Row:
        if self.id is None:
            return self._to_row(rows, rows.new_id())
        # A key's jobs are in the order of their ids, and later calls may have been stored first.
        if not rows.get(self.id) and all(map(self._may_precede, rows.behind(self.key, self.id))):
            return self._to_row(rows, self.id)
        # Its caller's next request may have an id below this new one. A token keeps that behind.
        return self._to_row(rows, rows.new_id())._replace(token=1)

    def to_original(self, tick: Micros) -> Row:
        """The row of a keyless request that has a `called_at`, for the database to copy."""
        assert self.called_at is not None
        row = self._to_row(RowSet((), (), self.called_at, tick), id=0)
        return row._replace(visible_at=row.due_at)

    def _may_precede(self, row: Row) -> bool:
        """Whether the new job may go before `row`, which has a token if it was ever claimed.

        A job that has begun must stay at the front of its key, and a series at the back.
        """
        return not row.token and row.series is None and self.series is None

    def _shares_default_key(self, row: Row) -> bool:
        """Whether this and `row` look like two series of one task that were given no key."""
        are_series = self.series is not None and row.series is not None
        return are_series and self.key == self.name == row.name and self.args != row.args

    def _to_row(self, rows: RowSet, id: int) -> Row:
        when, called_at = self.when, self._time_of_call(rows)
        if isinstance(when, float):
            due_at = rows.after(when) - rows.now + called_at
        elif isinstance(when, Debounce):
            due_at = rows.after(when._deadline(0, 0)) - rows.now + called_at
        else:
            due_at = to_micros(when) if isinstance(when, datetime) else called_at
        row = Row(
            id=id,
            name=self.name,
            key=self.key,
            args=self.args,
            state="pending",
            due_at=due_at,
            first_call_at=called_at if isinstance(when, Debounce) else None,
            series=self.series,
            **self.options,
        )
        return begin_series(row, when, called_at) if isinstance(when, Recurring) else row

    def _can_continue(self, row: Row) -> bool:
        return row.series == self.series and row.state != "cancelled" and not row.is_damaged

    def _merge(self, rows: RowSet, burst: Row) -> Row:
        assert isinstance(self.when, Debounce)
        assert burst.first_call_at is not None
        # The token goes on counting, or a worker from an earlier claim could pass for a new one.
        row = self._to_row(rows, burst.id)._replace(
            token=burst.token, is_paused=burst.is_paused, has_signals=burst.has_signals
        )
        if burst.attempts:
            return row  # Its burst has had a run, so this call begins another.
        began = (burst.first_call_at - rows.now) / SECOND
        called = (self._time_of_call(rows) - rows.now) / SECOND
        due_at = rows.after(self.when._deadline(began, called))
        if called:  # A later call may have overtaken this one, and its wait must not be cut short.
            due_at = max(due_at, min(burst.due_at, rows.after(self.when._deadline(began, 0))))
        return row._replace(due_at=due_at, first_call_at=burst.first_call_at)

    def _time_of_call(self, rows: RowSet) -> Micros:
        return rows.now if self.called_at is None else self.called_at


@dataclass(frozen=True, kw_only=True)
class Declare(Enqueue):
    """A series from `@scheduled`. It replaces whatever has its key, except its unchanged self.

    It also ends the series that was declared under any of its `former_names`, and if that has the
    same trigger, goes on from where that one was. A pause outlasts either change.
    """

    former_names: tuple[str, ...] = ()
    _updates_series = True

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.name, *self.former_names)

    def apply(self, rows: RowSet) -> Row:
        former = [
            row
            for name in self.former_names
            for row in rows.with_key(name)
            if (row.name, row.args) == (name, self.args) and row.series and row.state != "cancelled"
        ]
        for row in former:
            if row.has_steps:
                rows.put(row.as_one_shot())
            else:
                rows.remove(row)
            rows.warn(row, f"was taken over by the series {self.name!r}, which is its new name")

        for row in rows.with_key(self.key):
            if row.name == self.name and self._can_continue(row):
                assert isinstance(self.when, Recurring)
                # Nothing can follow a series, so it reopens only if no other job has its key.
                revise = recheck if rows.live(self.key) else reopen
                return rows.put(revise(row._replace(**self.options), self.when, rows.now))
        is_paused = any(row.is_paused and row.is_live for row in former)
        for row in rows.live(self.key):
            if row.series is not None:
                is_paused |= row.is_paused
                rows.warn(
                    row,
                    f"had the trigger {_show_trigger(row)}, and a declaration has replaced it with "
                    f"{self.when!r}; if these are two series, give each a name of its own",
                )
        new = super().apply(rows)
        if (old := next(filter(self._can_continue, former), None)) is not None:
            new = self._continue(old, new, rows.now)
        return rows.put_or_forget(new._replace(is_paused=is_paused))

    def _continue(self, old: Row, new: Row, now: Micros) -> Row:
        has_begun, old = old.is_leased or old.has_steps, old.after_slot()
        if has_begun and old.is_extra_run:
            old = old._replace(state="pending", due_at=old.slot, attempts=0, run_now_at=None)
        elif has_begun:  # The old job does this slot.
            assert isinstance(self.when, Recurring)
            old = advance(old._replace(snoozed_until=None), self.when, now, ran=True)
        return old._replace(id=new.id, name=new.name, key=new.key, **self.options)


@dataclass(frozen=True, kw_only=True)
class Cancel(Change[bool]):
    interrupt: bool = False

    def apply(self, rows: RowSet) -> bool:
        return cancel(rows, *rows.with_key(self.key), interrupt=self.interrupt)


def cancel(rows: RowSet, *targets: Row, interrupt: bool) -> bool:
    """Cancel these jobs. False if none was live, or if the run of a one-shot job goes on."""
    for row in targets:
        (rows.interrupt if interrupt else rows.withdraw)(row)
    goes_on = any(row.state == "running" and row.series is None for row in targets)
    return any(row.is_live for row in targets) and (interrupt or not goes_on)


class Answers(NamedTuple):
    results: list[Any]  # Of the requests before the refused one.
    kept: int  # How many of those added no job, because the one that the key had stands for them.
    refusal: KeyConflictError | None


@dataclass(frozen=True, kw_only=True)
class RequestBatch(Change[Answers]):
    """Several requests, as far as the first that is refused."""

    key: None = None
    requests: Sequence[Change[Any]]

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(request.key for request in self.requests if request.key is not None)

    @property
    def whole_keys(self) -> tuple[str, ...]:
        return tuple(key for request in self.requests for key in request.whole_keys)

    @property
    def new_rows(self) -> int:
        return sum(request.new_rows for request in self.requests)

    def wanted_steps(self, rows: RowSet) -> Iterable[StepKey]:
        return [key for request in self.requests for key in request.wanted_steps(rows)]

    def apply(self, rows: RowSet) -> Answers:
        results: list[Any] = []
        kept = 0
        for request in self.requests:
            earlier = rows.with_key(request.key, ends_only=True)
            try:
                results.append(request.apply(rows))
            except KeyConflictError as refusal:
                return Answers(results, kept, refusal.with_traceback(None))
            kept += isinstance(results[-1], Row) and any(r.id == results[-1].id for r in earlier)
        return Answers(results, kept, None)


@dataclass(frozen=True, kw_only=True)
class EditJob(Change[Any]):
    """Applies `edit` to one job. Answers False if that has gone, or has ceased to match `wanted`.

    Attributes:
        may_end_job: Then the next job of its key may be any, so all of them are locked.
    """

    id: int
    edit: Callable[[RowSet, Row], object]
    wanted: JobFilter | None = None
    may_end_job: bool = False

    @property
    def whole_keys(self) -> tuple[str, ...]:
        return self.keys if self.may_end_job else ()

    def apply(self, rows: RowSet) -> object:
        if (row := rows.get(self.id)) is None or (self.wanted and not self.wanted.accepts(row)):
            return False
        return self.edit(rows, row)


def revive(rows: RowSet, row: Row, delay: float = 0) -> bool:
    """Retry a failed job. A one-shot job falls due after `delay` seconds."""
    if row.state != "failed":
        return False
    if (rival := newest_rival(rows.live(row.key), _standing)) is not None:
        raise KeyConflictError(
            f"job {row.id} cannot be retried, because its key {show(row.key)} now belongs "
            f"to job {rival.id}; cancel that one first, or delete this one"
        )
    # A series keeps its due time, which is tied to its slot.
    due_at = rows.after(delay) if row.series is None else row.slot_at or rows.now
    # Whatever damage is left will be found again.
    row = row._replace(last_error=row.last_error and row.last_error.removeprefix(DAMAGED))
    row = row._replace(is_paused=False, run_now_at=None)  # Those ended with the job.
    rows.put(row._replace(state="pending", due_at=due_at, attempts=0, lapses=0, may_retry=True))
    return True


def delete(rows: RowSet, row: Row, *, interrupt: bool) -> bool:
    (rows.interrupt if interrupt else rows.remove)(row)
    return True


def delete_if_old(rows: RowSet, row: Row, cutoff: Micros) -> bool:
    """Delete the job if it failed before `cutoff`.

    Older releases do not note when a job fails, nor forget that when they retry it. Such a job's
    time counts from now.
    """
    if row.state != "failed":
        return False
    if row.failed_at is None or row.failed_at < row.due_at <= rows.now:
        rows.put(row._replace(failed_at=rows.now))
    elif row.failed_at < cutoff:
        rows.delete(row)
    return rows.get(row.id) is None


def judge_afresh(rows: RowSet, row: Row) -> None:
    """Take a parked row off its waitlist, for the next claim to judge."""
    if row.state == "pending":
        rows.put(row._replace(budget=None))


def pull_back(rows: RowSet, row: Row) -> Micros:
    """Rebase a series, and answer how far its slot has moved back."""
    if (moved := rebased(row, rows.now, rows.declared)) is not row:
        rows.put_or_forget(moved)
    return (row.slot_at or 0) - (moved.slot_at or 0)


def rebased(row: Row, now: Micros, declared: Declared) -> Row:
    """`rebase` for any row. One that is unreadable is left for its claim to report."""
    with suppress(Exception):
        if not (row.is_damaged or row.is_extra_run or row.has_steps):
            return rebase(row, trigger_of(row, declared), now)
    return row


def _standing(row: Row, *, for_debounce: bool = False) -> Standing:
    if row.series is not None:
        return Standing.SERIES
    if row.has_steps and not row.is_withdrawn:
        # It is unfinished even while it runs, and takes no other arguments even while it waits.
        return Standing.RUNNING if for_debounce else Standing.PENDING
    if row.first_call_at is not None:
        return Standing.RUNNING_DEBOUNCE if row.is_leased else Standing.PENDING_DEBOUNCE
    return Standing.RUNNING if row.is_leased else Standing.PENDING


def _mention(row: Row) -> str:
    return f"the stored job {row.name!r} with id {row.id}"


def _show_trigger(row: Row) -> str:
    return show(row.series) if (trigger := known_trigger(row, {})) is None else repr(trigger)

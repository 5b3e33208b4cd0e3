"""A request as an entry of the outbox, where it waits for its caller's commit. Free of I/O.

An entry holds a whole request as JSON, field by field. A field that has its default is left out,
so a version that lacks the field still settles every request that does not use it.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import datetime
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from aiodefer._checks import check_choice
from aiodefer._errors import KeyConflictError
from aiodefer._policy import Debounce, Recurring
from aiodefer._policy.conflict import ON_CONFLICT
from aiodefer._policy.stored import from_text
from aiodefer._policy.timescales import Micros
from aiodefer.durable._steps.row import StepRow
from aiodefer.durable._steps.rules import SendSignal

from .notes import describe
from .requests import Answers, Cancel, Change, Enqueue, RequestBatch, StepKey
from .row import DAMAGED, MAX_ID, Row, row_from_columns, to_storable
from .rowset import RowSet

# What a caller's transaction can ask for.
Request: TypeAlias = Enqueue | Cancel | SendSignal
_KINDS: dict[type, str] = {Enqueue: "schedule", Cancel: "cancel", SendSignal: "send"}

# The task of a failed job that stands for an entry which could not be used.
_UNUSABLE_NAME = "aiodefer.outbox"


class Entry(NamedTuple):
    """One row of `aiodefer_outbox`. Its id is drawn at the call, and becomes that of its job."""

    id: int
    key: str
    request: str


@dataclass(frozen=True, kw_only=True)
class Committed(Change[None]):
    """Applies a request from the outbox. Its caller has gone, so a refusal becomes a failed job."""

    request: Request

    @property
    def whole_keys(self) -> tuple[str, ...]:
        return self.request.whole_keys

    @property
    def new_rows(self) -> int:
        return self.request.new_rows

    def wanted_steps(self, rows: RowSet) -> Iterable[StepKey]:
        return self.request.wanted_steps(rows)

    def apply(self, rows: RowSet) -> None:
        try:
            self.request.apply(rows)
        except KeyConflictError as refusal:
            assert isinstance(self.request, Enqueue)
            row = self.request.new_row(rows)
            if self.id is not None and rows.get(self.id) is None:
                row = row._replace(id=self.id)  # It takes no place in its key's order.
            row = rows.put(row._replace(state="failed", last_error=describe(refusal)))
            rows.warn(row, f"has failed, because its key was taken before its commit: {refusal}")


@dataclass(frozen=True, kw_only=True)
class Unusable(Change[None]):
    """Keeps the text of an entry that cannot be carried out, as a failed job's arguments."""

    key: None = None
    entry: Entry
    reason: str

    new_rows = 1

    def apply(self, rows: RowSet) -> None:
        error = f"{DAMAGED}entry {self.entry.id} of the outbox could not be used: {self.reason}"
        args = json.dumps([to_storable(self.entry.key), to_storable(self.entry.request)])
        row = Row(rows.new_id(), _UNUSABLE_NAME, None, args, "failed", rows.now, last_error=error)
        rows.warn(rows.put(row), f"is kept as failed: {error}")


def to_entry(request: Request) -> Entry:
    assert request.id is not None
    assert request.key is not None
    members = {
        field.name: value
        for field in fields(request)
        if field.name not in ("id", "key")
        and (value := getattr(request, field.name)) != field.default
    }
    if isinstance(request, Enqueue):
        members["when"] = _dump_when(request.when)
    kind = _KINDS[type(request)]
    return Entry(request.id, request.key, json.dumps({kind: members}, ensure_ascii=False))


def to_change(entry: Entry) -> Committed | Unusable:
    """The change that carries out an entry. No content makes this function or the change raise."""
    try:
        return Committed(key=entry.key, id=entry.id, request=_to_request(entry))
    except Exception as error:
        return Unusable(entry=entry, reason=describe(error))


def foresee(
    change: RequestBatch,
    stored: Iterable[Row],
    steps: Iterable[StepRow],
    entries: Iterable[Entry],
    now: Micros,
) -> tuple[Answers, Micros | None]:
    """What `change` would answer if it were settled now, and when its work would be claimable.

    Args:
        stored: The unfailed rows with the change's keys, or the ends of each key.
        steps: Those of their steps and signals that the change wants.
        entries: The entries with those keys that the caller can see: committed, or its own.
    """
    rows = RowSet(stored, change.keys, now, 0, count(MAX_ID))
    for step in steps:
        rows.put_step(step)
    for entry in sorted(entries):
        to_change(entry).apply(rows)
    answers = change.apply(rows)
    for index, result in enumerate(answers.results):
        if isinstance(result, Row) and result.id >= MAX_ID:
            answers.results[index] = result._replace(id=change.requests[index].id or 0)
    return answers, rows.close().wake_at


def _to_request(entry: Entry) -> Request:
    if to_storable(entry.key) != entry.key:
        raise ValueError("its key is not UTF-8")
    [(kind, members)] = json.loads(entry.request).items()
    check_choice(kind, "its kind", _KINDS.values())
    if kind == "cancel":
        return Cancel(id=entry.id, key=entry.key, **members)
    if kind == "send":
        return _to_signal(entry, **members)
    when = _load_when(members.pop("when"), members["series"])
    request = Enqueue(id=entry.id, key=entry.key, when=when, **members)
    check_choice(request.on_conflict, "on_conflict", ON_CONFLICT)
    # A trial, so that no value can raise half way through the real change.
    trial = row_from_columns(request.new_row(RowSet((), request.keys, 0, 0)))
    if trial.is_damaged:
        raise ValueError((trial.last_error or "").removeprefix(DAMAGED))
    return request


def _to_signal(entry: Entry, name: str, value: str, called_at: int, promised_to: Any) -> SendSignal:
    id, task = promised_to
    return SendSignal(
        key=entry.key,
        name=to_storable(name),
        value=to_storable(value),
        called_at=int(called_at),
        promised_to=(int(id), to_storable(task)),
    )


def _dump_when(when: float | datetime | Debounce | Recurring) -> object:
    if isinstance(when, Debounce):
        return {"wait": when.wait, "max_wait": when.max_wait}
    if isinstance(when, datetime):
        return when.isoformat()
    return None if isinstance(when, Recurring) else when  # A trigger is in `series`.


def _load_when(when: Any, series: str | None) -> float | datetime | Debounce | Recurring:
    if series is not None:
        return from_text(series)
    if isinstance(when, dict):
        return Debounce(**when)
    return datetime.fromisoformat(when) if isinstance(when, str) else float(when)

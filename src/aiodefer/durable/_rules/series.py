"""The slots of a stored series, and its trigger as text. Free of I/O."""

import functools
import json
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any, TypeAlias
from zoneinfo import ZoneInfo

from aiodefer._checks import show
from aiodefer._policy import Cron, Every

from .row import END_OF_TIME, Micros, Row, span, to_datetime, to_micros

Trigger: TypeAlias = Every | Cron


def dump_trigger(trigger: Trigger) -> str:
    if trigger.overlap == "allow":
        raise ValueError(
            f"{trigger!r} cannot be stored: a stored series always has a key, and runs that "
            "share a key never overlap; use overlap='skip' or 'queue', or have each run "
            "schedule a job of its own"
        )
    fields: dict[str, Any]
    if isinstance(trigger, Cron):
        fields = {"cron": trigger.expression, "tz": _dump_zone(trigger.tz)}
    else:
        fields = {"every": trigger.period, "first": trigger.first, "mode": trigger.mode}
    for option in ("jitter", "times", "until", "overlap", "missed"):
        fields[option] = getattr(trigger, option)
    return json.dumps(fields, default=datetime.isoformat)


@functools.lru_cache(maxsize=256)
def _load_trigger(text: str) -> Trigger:
    fields = json.loads(text)
    for option in ("first", "until"):
        if isinstance(fields.get(option), str):
            fields[option] = datetime.fromisoformat(fields[option])
    if "every" in fields:
        return Every(fields.pop("every"), **fields)
    if not isinstance(fields["tz"], str):
        fields["tz"] = timezone(timedelta(seconds=fields["tz"]))
    return Cron(fields.pop("cron"), **fields)


def _dump_zone(zone: tzinfo) -> str | float:
    if isinstance(zone, timezone):
        return zone.utcoffset(None).total_seconds() or "UTC"
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    raise TypeError(
        f"the time zone {show(zone)} cannot be stored, because other workers could not look it "
        "up; pass an IANA name such as 'Europe/Berlin', a ZoneInfo or a datetime.timezone"
    )


def begin_series(row: Row, trigger: Trigger, now: Micros) -> Row:
    """`row`, waiting for its first slot."""
    if isinstance(trigger, Cron) or trigger.first is None:
        slot = _slot_after(trigger, now, now)
    elif isinstance(trigger.first, datetime):
        slot = to_micros(trigger.first)
    else:
        slot = now + span(trigger.first)
    return _wait_for(row, trigger, slot)


def trigger_of(row: Row) -> Trigger:
    """Raises, with any exception, if this process cannot follow the series in `row`."""
    if row.series is None or row.slot_at is None:
        raise ValueError("the row has no trigger, or no slot")
    return _load_trigger(row.series)


def catch_up(row: Row, trigger: Trigger, now: Micros) -> Row:
    """`row`, about to run, having dealt with the slots that came while no worker took it."""
    assert row.slot_at is not None
    if _waits_between_runs(trigger):
        return row
    if row.attempts == 0 and trigger.missed == "coalesce":
        jitter = row.due_at - row.slot_at
        slot = _latest_slot(trigger, row.slot_at, now - jitter)
        return row._replace(slot_at=slot, due_at=slot + jitter)
    following = _slot_after(trigger, row.slot_at, row.due_at if row.attempts else row.slot_at)
    return row._replace(is_behind=row.is_behind or (following is not None and following <= now))


def advance(row: Row, trigger: Trigger, now: Micros, *, ran: bool) -> Row:
    """`row`, whose slot is over, waiting for the next."""
    assert row.slot_at is not None
    slot = _slot_after(trigger, row.slot_at, row.slot_at)
    if _waits_between_runs(trigger):
        slot = _slot_after(trigger, now, now)
    elif ran and not row.is_behind and slot is not None and slot < now:
        # These slots were not missed: they found the run unfinished.
        if trigger.overlap == "skip":
            slot = _slot_after(trigger, slot, now - 1)
        else:
            slot = _latest_slot(trigger, slot, now)
    row = row._replace(runs=row.runs + ran, attempts=0, lapses=0, is_behind=False)
    return _wait_for(row, trigger, slot)


def _wait_for(row: Row, trigger: Trigger, slot: Micros | None) -> Row:
    used_up = trigger.times is not None and row.runs >= trigger.times
    if used_up or slot is None or slot > _last_moment(trigger):
        return row._replace(state="finished")
    return row._replace(state="pending", slot_at=slot, due_at=slot + span(trigger._draw_jitter()))


def _slot_after(trigger: Trigger, known_slot: Micros, moment: Micros) -> Micros | None:
    if isinstance(trigger, Every):
        return moment - (moment - known_slot) % _period(trigger) + _period(trigger)
    try:
        return to_micros(trigger.next_after(to_datetime(moment)))
    except ValueError:
        return None  # The calendar has ended.


def _latest_slot(trigger: Trigger, known_slot: Micros, moment: Micros) -> Micros:
    """The last slot from `known_slot` up to `moment`, and up to `until`."""
    moment = max(known_slot, min(moment, _last_moment(trigger)))
    if isinstance(trigger, Every):
        return moment - (moment - known_slot) % _period(trigger)
    _, latest = trigger._slots_passed(to_datetime(known_slot), to_datetime(moment))
    return to_micros(latest)


def _period(trigger: Every) -> Micros:
    return max(1, span(trigger.period))


def _last_moment(trigger: Trigger) -> Micros:
    return END_OF_TIME if trigger.until is None else to_micros(trigger.until)


def _waits_between_runs(trigger: Trigger) -> bool:
    return isinstance(trigger, Every) and trigger.mode == "delay"

"""A stored series as a row, moved by the cursor that memory uses. Free of I/O.

Nobody watches the slots of a stored series go by. So what memory decides at each slot is decided
here afterwards: missed slots at a claim, and overlap at the end of a run.

A run that `overlap="queue"` has kept is due at the first slot that was displaced, and the series
goes on after the last: `due_at` lies before `slot_at`. Version 0.1 would take that for a negative
jitter as it coalesces. So under `missed="coalesce"` such a row waits at the first slot, marked
`is_behind`, and only its claim moves `slot_at`.
"""

from aiodefer._callbacks import contain
from aiodefer._policy import Recurring
from aiodefer._policy.slots import Slots
from aiodefer._policy.stored import Declared, from_text, to_text
from aiodefer._policy.timescales import SECOND, Micros, WallScale, seconds_to_micros

from .notes import describe
from .row import DAMAGED, Row

# Marked so, a row is claimed only to be failed and reported, and the next declaration replaces it.
_NO_SLOT = f"{DAMAGED}its next slot cannot be found: "

# Bounds the work in a transaction. Past this bound, the queued run takes the latest slot.
_MAX_HANDOVERS = 100


def dump_trigger(trigger: Recurring, *, is_declared: bool = False) -> str:
    if trigger._code is not None and not is_declared:
        raise TypeError(
            f"{trigger!r} cannot be stored, because it depends on your code, which other workers "
            "could not find; declare the series with @jobs.scheduled, or use an RRule, with "
            "EXDATE for the dates to skip"
        )
    if trigger.overlap == "allow":
        raise ValueError(
            f"{trigger!r} cannot be stored: a stored series always has a key, and runs that "
            "share a key never overlap; use overlap='skip' or 'queue', or have each run "
            "schedule a job of its own"
        )
    return to_text(trigger)


def trigger_of(row: Row, declared: Declared) -> Recurring:
    """The trigger of a series' row. Raises, with any exception, if this process cannot read it."""
    if row.series is None or row.slot_at is None:
        raise ValueError("the row has no trigger, or no slot")
    own = declared.get(row.name)
    if own is not None and own._code is not None and to_text(own) == row.series:
        return own
    return from_text(row.series)


def known_trigger(row: Row, declared: Declared) -> Recurring | None:
    """A row's trigger, unless it has none, or one that is damaged or is code that is not here."""
    try:
        return None if row.series is None else trigger_of(row, declared)
    except Exception:
        return None


def search_failure(claim: Row, declared: Declared) -> Exception | None:
    """The error for `on_error`, if the claimed series has no slot because its trigger failed.

    The row holds only the error's text, so the trigger is asked again. Runs the user's code.
    """
    if not _has_no_slot(claim):
        return None
    if (trigger := declared.get(claim.name)) is not None:
        slots = _cursor(claim, trigger, claim.slot)
        slots.step()
        slots.resume()
        if slots.error is not None:
            return contain(slots.error, claim.name)
    return RuntimeError((claim.last_error or "").removeprefix(DAMAGED))


def begin_series(row: Row, trigger: Recurring, now: Micros) -> Row:
    """`row`, waiting for its first slot."""
    slots = Slots.begin(trigger, WallScale(lambda: now))
    return wait_at(row, trigger, slots, trigger._draw_jitter())


def recheck(row: Row, trigger: Recurring, now: Micros) -> Row:
    """`row`, waiting for the slot that is next by the code that is declared now."""
    is_waiting = row.state == "pending" and not (row.attempts or row.is_behind or row.is_extra_run)
    if trigger._code is None or not is_waiting or row.has_steps or row.slot <= now:
        return row
    slots = _cursor(row, trigger, now)
    slots.revise()
    if slots.slot == row.slot:
        return row
    row = row._replace(slot_at=now, due_at=now)  # Where `reopen` goes on, if no slot is left.
    return _wait_for(row, trigger, slots.slot, trigger._draw_jitter())


def reopen(row: Row, trigger: Recurring, now: Micros) -> Row:
    """`row`, which has run out, waiting again if the code that is declared now has more slots."""
    if trigger._code is None or not trigger._follows_wall_clock:
        return row
    slots = Slots(trigger, WallScale(lambda: now), max(now, row.slot))
    slots.step()
    return wait_at(row, trigger, slots, trigger._draw_jitter())


def catch_up(row: Row, trigger: Recurring, now: Micros) -> Row:
    """`row`, about to run, having dealt with the slots that came while no worker took it."""
    assert row.slot_at is not None
    if _has_no_slot(row):
        return row
    slots = _cursor(row, trigger, now)
    if row.attempts == 0 and trigger.missed == "coalesce":
        if row.is_behind and _is_last(row, trigger):
            return row._replace(is_behind=False)
        lag = max(0, row.due_at - row.slot_at) / SECOND
        slots.catch_up(lag)
        return _run_once(row, slots, lag, is_queued=row.is_behind)
    if row.attempts:  # Slots up to the time of this attempt were displaced, not missed.
        slots.catch_up((now - row.due_at) / SECOND)
    return row._replace(is_behind=row.is_behind or slots.is_behind(0))


def advance(row: Row, trigger: Recurring, now: Micros, *, ran: bool) -> Row:
    """`row`, whose slot is over, waiting for the next."""
    slots, lag = _cursor(row, trigger, now), trigger._draw_jitter()
    slots.step()
    slots.resume()
    could_displace = ran and not row.is_behind
    row = row._replace(runs=row.runs + ran, attempts=0, lapses=0, is_behind=False)
    following = wait_at(row, trigger, slots, lag)
    if not (could_displace and following.state == "pending" and following.due_at < now):
        return following
    slots.catch_up(lag + 1e-6)  # A slot that is due this very microsecond finds the run over.
    if trigger._skips_slot(is_busy=True, is_one_waiting=False):
        slots.step()
        return wait_at(row, trigger, slots, lag)
    if _is_last(following, trigger):
        return following._replace(is_behind=trigger.missed == "coalesce")
    queued = _pass_on_queued(following, trigger, now, lag)
    if trigger.missed == "coalesce":
        return queued._replace(is_behind=True)
    return _run_once(queued, slots, lag, is_queued=True)


def release(row: Row) -> Row:
    """`row`, given back by its worker. A queued run moves to the last slot that it displaced."""
    return row if row.slot_at is None else row._replace(due_at=max(row.due_at, row.slot_at))


def count_displaced(row: Row, trigger: Recurring, now: Micros) -> int:
    """How many slots have gone without a run because the claimed row's run is unfinished."""
    if row.is_behind or _is_last(row, trigger):
        return 0
    passed = _cursor(row, trigger, now).catch_up(0)
    is_one_queued = passed and not trigger._skips_slot(is_busy=True, is_one_waiting=False)
    return passed - is_one_queued


def rebase(row: Row, trigger: Recurring, now: Micros) -> Row:
    """`row`, based on now again if a clock that was far ahead left it there. Else `row` itself.

    Only the slot is judged: jitter and the wait for a retry may put `due_at` anywhere.
    """
    slots = _cursor(row, trigger, now)
    if row.state != "pending" or not (row.runs or row.attempts) or not slots.pull_back():
        return row
    row = row._replace(attempts=0, lapses=0, is_behind=False)
    return wait_at(row, trigger, slots, trigger._draw_jitter())


def wait_at(row: Row, trigger: Recurring, slots: Slots, lag: float) -> Row:
    """`row`, waiting for the cursor's slot. If the trigger has failed, it is due to be reported."""
    if slots.slot is not None or slots.error is None or trigger._is_used_up(row.runs):
        return _wait_for(row, trigger, slots.slot, lag)
    now, last_error = int(slots.now()), _NO_SLOT + describe(contain(slots.error, row.name))
    return row._replace(state="pending", slot_at=now, due_at=now, last_error=last_error)


def _has_no_slot(row: Row) -> bool:
    return (row.last_error or "").startswith(_NO_SLOT)


def _cursor(row: Row, trigger: Recurring, now: Micros) -> Slots:
    return Slots(trigger, WallScale(lambda: now), row.slot_at)


def _is_last(row: Row, trigger: Recurring) -> bool:
    """Whether the row's run uses up `times`. No slot comes while that run waits or goes on."""
    return trigger._is_used_up(row.runs + 1)


def _wait_for(row: Row, trigger: Recurring, slot: float | None, lag: float) -> Row:
    if slot is None or trigger._is_used_up(row.runs):
        return row._replace(state="finished")
    return row._replace(
        state="pending", slot_at=int(slot), due_at=int(slot) + seconds_to_micros(lag)
    )


def _pass_on_queued(row: Row, trigger: Recurring, now: Micros, lag: float) -> Row:
    """The queued `row`, after each slot that found it past `max_lateness` has taken its place."""
    if (max_lateness := row.max_lateness) is None:
        return row
    for _ in range(_MAX_HANDOVERS):
        slots = _cursor(row, trigger, min(now, row.due_at + max_lateness))
        slots.catch_up(lag)
        slots.step()
        heir = _wait_for(row, trigger, slots.slot, lag)
        if heir.state != "pending" or heir.due_at >= now:
            break
        row = heir
    return row


def _run_once(row: Row, slots: Slots, lag: float, *, is_queued: bool) -> Row:
    """`row`, with one run for all the slots from its own to the cursor's."""
    assert slots.slot is not None
    slot = int(slots.slot)
    due_at = slot + seconds_to_micros(lag)
    # A queued run that could no longer start in time gives way to a later slot.
    if is_queued and (row.max_lateness is None or due_at - row.due_at <= row.max_lateness):
        due_at = row.due_at
    return row._replace(slot_at=slot, due_at=due_at, is_behind=False)

"""What a claim, and the end of its run, do to a row. Free of I/O.

    pending --claim--> running --> (deleted)    it succeeded, or expired
       ^                | ^ |  --> failed       no attempt is left, or three leases have lapsed
       +----------------+ +-+
    a retry, a release,    a renewal; or a lapse,
    or the next slot       and another claim

Each claim raises the row's token. A worker writes only through `held_row`, which finds nothing
once the token has moved on: that is the fence.
"""

from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from .requests import keep_or_forget
from .row import MAX_LAPSES, Micros, Row
from .rowset import Ledger
from .series import advance, catch_up, trigger_of

_MAX_ERROR_LENGTH = 2000


class Outcome(Enum):
    SUCCEEDED = "it ran to its end"
    FAILED = "it raised or timed out, or its leases keep lapsing"
    UNREADABLE = "its arguments or its trigger mean nothing to this worker"
    EXPIRED = "it was later than its max_lateness"
    RELEASED = "it was interrupted or never began, through no fault of its own"
    LAPSED = "its worker stalled or began to exit, which it may have caused"


class Verdict(NamedTuple):
    """How a claim ended. `claim` is the row as it was claimed."""

    claim: Row
    outcome: Outcome
    error: Exception | None = None
    last_error: str | None = None
    retry_in: float | None = None


def describe(error: Exception) -> str:
    """`error` as short text that any database can hold."""
    try:
        message = str(error)
    except Exception:
        message = "<its str() raised>"
    text = f"{type(error).__name__}: {message}".removesuffix(": ")[:_MAX_ERROR_LENGTH]
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def first_suspect(rows: list[Row]) -> Row | None:
    """The first of these visible rows that a claim would put on its last lease."""
    return next((row for row in rows if row.lapses_if_claimed == MAX_LAPSES - 1), None)


def keep_own(ledger: Ledger, rows: list[Row], held: Mapping[int, int], lease: Micros) -> list[Row]:
    """Renew those of these visible rows that this worker still runs, and return the others.

    A step of the database's clock, or a suspend, ends a lease long before its renewal is due.
    """
    others = []
    for row in rows:
        if row.is_leased and held.get(row.id) == row.token:
            renew(ledger, row, lease)
        else:
            others.append(row)
    return others


def claim_rows(ledger: Ledger, rows: list[Row], lease: Micros) -> list[Row]:
    """Take a lease on each of these visible rows."""
    claims: list[Row] = []
    for row in rows:
        lapses = row.lapses_if_claimed
        if row.series is not None:
            with suppress(Exception):  # The worker will find it unreadable, and say why.
                row = catch_up(row, trigger_of(row), ledger.now)
        row = row._replace(
            state="cancelled" if row.state == "cancelled" else "running",
            visible_at=ledger.now + lease,
            token=row.token + 1,
            attempts=row.attempts + (lapses < MAX_LAPSES),
            lapses=lapses,
        )
        claims.append(ledger.put(row))
    return claims


def held_row(ledger: Ledger, claim: Row) -> Row | None:
    """The row of `claim` as it is now, unless the claim has been settled or taken over."""
    row = ledger.get(claim.id)
    return row if row is not None and row.token == claim.token and row.is_leased else None


def renew(ledger: Ledger, claim: Row, lease: Micros) -> bool:
    if (row := held_row(ledger, claim)) is not None:
        ledger.put(row._replace(visible_at=ledger.now + lease))
    return row is not None


def settle(ledger: Ledger, verdict: Verdict) -> Row | None:
    """Record `verdict`. Returns the row as that leaves it, or None if it came too late."""
    row, outcome = held_row(ledger, verdict.claim), verdict.outcome
    if row is None:
        # Only this verdict can have failed the row under this token: its commit went unanswered.
        row = ledger.get(verdict.claim.id)
        is_repeat = row is not None and (row.token, row.state) == (verdict.claim.token, "failed")
        return row if is_repeat else None
    if outcome is Outcome.SUCCEEDED or verdict.error is not None:
        row = row._replace(last_error=verdict.last_error)

    if row.state == "cancelled":
        ledger.delete(row)
        return row
    if outcome is Outcome.RELEASED:
        attempts = row.attempts - (row.lapses < MAX_LAPSES)
        return ledger.put(row._replace(state="pending", attempts=attempts))
    if outcome is Outcome.LAPSED:
        return ledger.put(row._replace(state="pending", lapses=row.lapses + 1))
    if verdict.retry_in is not None and row.may_retry:
        return ledger.put(row._replace(state="pending", due_at=ledger.after(verdict.retry_in)))
    if row.series is not None and outcome is not Outcome.UNREADABLE:
        ran = outcome is not Outcome.EXPIRED or row.attempts > 1
        return keep_or_forget(ledger, advance(row, trigger_of(row), ledger.now, ran=ran))
    if verdict.error is not None:
        return ledger.put(row._replace(state="failed"))
    ledger.delete(row)
    return row

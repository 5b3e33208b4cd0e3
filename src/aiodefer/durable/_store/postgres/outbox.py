"""Settling PostgreSQL's outbox: carrying out the requests that callers' transactions have left.

A caller's transaction may stay open for any time, so it must hold no lock on a key. It only inserts
an entry. The first transaction of ours that finds committed entries turns them into changes.
"""

import json
from contextlib import suppress
from itertools import accumulate

from aiodefer._log import logger
from aiodefer.durable._rules.entries import Entry, Unusable, to_change
from aiodefer.durable._store.base import RejectedError, Store
from aiodefer.durable._store.statements import Statements
from aiodefer.durable._store.transactions import apply_changes

from .statements import LOCK_SPACE, OUTBOX_LOCK

_MAX_ENTRIES = 500
_MAX_BYTES = 4_000_000

# For each key and id, the last later row that no job may go before: see `Enqueue.new_row`.
# Only settling gives a token to a row in the middle of a key, so the outbox's lock is enough.
_BARRIERS = """SELECT (
        SELECT max(id) FROM aiodefer_jobs WHERE key IS NOT NULL AND state <> 'failed'
        AND left(key, 500) = left(wanted, 500) AND key = wanted AND id > first::bigint AND token > 0
    ) FROM json_each_text(:first_ids::json) AS entry (wanted, first)"""


def settle_outbox(store: Store) -> bool:
    """Settle the oldest entries, as many as suit one commit. Returns whether none is left."""
    with suppress(RejectedError):
        return _settle(store, _MAX_ENTRIES, [])
    # The database has refused one entry, which must not hold up the others.
    for _ in range(_MAX_ENTRIES):
        taken: list[Entry] = []
        try:
            if _settle(store, 1, taken):
                return True
        except RejectedError as refusal:
            if not taken:
                raise
            _set_aside(store, taken[0], str(refusal))
    return False


def _settle(store: Store, limit: int, taken: list[Entry]) -> bool:
    with store.transaction() as statements:
        # One process settles at a time, so entries keep their order, and a reader waits for them.
        statements.ask(f"SELECT pg_advisory_xact_lock({LOCK_SPACE}, {OUTBOX_LOCK})")
        waiting = statements.query(
            "SELECT id, octet_length(request) FROM aiodefer_outbox ORDER BY id LIMIT :limit",
            limit=limit + 1,
        )
        if not waiting:
            return True
        bytes_before = accumulate((size for _, size in waiting), initial=0)
        ids = [id for id, _ in waiting[:limit] if next(bytes_before) < _MAX_BYTES]
        taken += _take(statements, ids)
        apply_changes(statements, list(map(to_change, taken)), _barriers(statements, taken))
    return len(ids) == len(waiting)


def _set_aside(store: Store, entry: Entry, reason: str) -> None:
    try:
        with store.transaction() as statements:
            taken = _take(statements, [entry.id])  # Another process may have been first.
            apply_changes(statements, [Unusable(entry=each, reason=reason) for each in taken])
    except RejectedError:
        with store.transaction() as statements:
            _take(statements, [entry.id])
        logger.error("Dropped the committed request %d for key %r: %s", entry.id, entry.key, reason)


def _barriers(statements: Statements, entries: list[Entry]) -> list[int]:
    first_ids = json.dumps({entry.key: entry.id for entry in reversed(entries)})
    return [id for (id,) in statements.query(_BARRIERS, first_ids=first_ids) if id is not None]


def _take(statements: Statements, ids: list[int]) -> list[Entry]:
    found = statements.query(
        f"DELETE FROM aiodefer_outbox WHERE id {statements.in_numbers(':ids')}"
        " RETURNING id, key, request",
        ids=ids,
    )
    return sorted(map(Entry._make, found))

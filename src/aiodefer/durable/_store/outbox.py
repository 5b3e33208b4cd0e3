"""Settling PostgreSQL's outbox: carrying out the requests that callers' transactions have left.

A caller's transaction may stay open for any time, so it must hold no lock on a key. It only inserts
an entry. The first transaction of ours that finds committed entries turns them into changes.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate

from aiodefer._clock import Clock
from aiodefer._log import logger
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.entries import Entry, Unusable, to_change

from .base import RejectedError, Store
from .postgres_statements import LOCK_SPACE
from .statements import Statements, to_json
from .transactions import apply_changes, log_warnings

# One process settles at a time, so that entries keep their order, and a reader waits for them.
_OUTBOX_LOCK = -9
_MAX_ENTRIES = 500
_MAX_BYTES = 4_000_000

# For each key and id, the last later row that no job may go before: see `Enqueue.new_row`.
# Only settling gives a token to a row in the middle of a key, so the outbox's lock is enough.
_BARRIERS = """SELECT (
        SELECT max(id) FROM aiodefer_jobs WHERE key IS NOT NULL AND state <> 'failed'
        AND left(key, 500) = left(wanted, 500) AND key = wanted AND id > first::bigint AND token > 0
    ) FROM json_each_text(?::json) AS entry (wanted, first)"""


def settle_outbox(store: Store, clock: Clock | None, on_news: Callable[[Micros], None]) -> bool:
    """Settle the oldest entries, as many as suit one commit. Returns whether those were all."""
    with suppress(RejectedError):
        return _settle(store, clock, on_news, _MAX_ENTRIES, [])
    # The database has refused one of them, which must not hold up the others.
    for _ in range(_MAX_ENTRIES):
        taken: list[Entry] = []
        try:
            if _settle(store, clock, on_news, 1, taken):
                return True
        except RejectedError as refusal:
            if not taken:
                raise
            _set_aside(store, clock, taken[0], str(refusal))
    return False


def _settle(
    store: Store,
    clock: Clock | None,
    on_news: Callable[[Micros], None],
    limit: int,
    taken: list[Entry],
) -> bool:
    with store.transaction() as statements:
        statements.query(f"SELECT pg_advisory_xact_lock({LOCK_SPACE}, {_OUTBOX_LOCK})")
        waiting = statements.query(
            f"SELECT id, octet_length(request) FROM aiodefer_outbox ORDER BY id LIMIT {limit + 1}"
        )
        if not waiting:
            return True
        bytes_before = accumulate((size for _, size in waiting), initial=0)
        ids = [id for id, _ in waiting[:limit] if next(bytes_before) < _MAX_BYTES]
        taken += _take(statements, ids)
        changes = list(map(to_change, taken))
        _, news, rows = apply_changes(statements, clock, changes, _barriers(statements, taken))
    log_warnings(rows)
    if news is not None:
        on_news(news)
    return len(ids) == len(waiting)


def _set_aside(store: Store, clock: Clock | None, entry: Entry, reason: str) -> None:
    try:
        with store.transaction() as statements:
            taken = _take(statements, [entry.id])  # Another process may have been first.
            changes = [Unusable(entry=each, reason=reason) for each in taken]
            _, _, rows = apply_changes(statements, clock, changes)
        log_warnings(rows)
    except RejectedError:
        with store.transaction() as statements:
            _take(statements, [entry.id])
        logger.error("Dropped the committed request %d for key %r: %s", entry.id, entry.key, reason)


def _barriers(statements: Statements, entries: list[Entry]) -> list[int]:
    first_ids = {entry.key: entry.id for entry in reversed(entries)}
    return [id for (id,) in statements.query(_BARRIERS, json.dumps(first_ids)) if id is not None]


def _take(statements: Statements, ids: list[int]) -> list[Entry]:
    found = statements.query(
        "DELETE FROM aiodefer_outbox"
        " WHERE id = ANY(ARRAY(SELECT json_array_elements_text(?::json)::bigint))"
        " RETURNING id, key, request",
        to_json(ids),
    )
    return sorted(map(Entry._make, found))

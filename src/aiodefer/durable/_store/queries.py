"""The transactions that only read."""

from collections.abc import Collection

from aiodefer._clock import Clock
from aiodefer._policy.timescales import span
from aiodefer.durable._rules.row import Row

from .base import Store
from .statements import MAX_INTEGER
from .transactions import read_now


def find_row(store: Store, id: int) -> Row | None:
    if abs(id) > MAX_INTEGER:
        return None
    with store.transaction(write=False) as statements:
        return next(iter(statements.find(id=id)), None)


def newest_live_row(store: Store, key: str) -> Row | None:
    with store.transaction(write=False) as statements:
        return next((row for row in reversed(statements.find(key=key)) if row.is_live), None)


def find_keys(store: Store, ids: Collection[int]) -> dict[int, str | None]:
    """The key of each of these jobs that is still there."""
    with store.transaction(write=False) as statements:
        rows = statements._select(f"id IN ({', '.join(f'{id:d}' for id in ids)})", args=False)
    return {row.id: row.key for row in rows}


def count_rows(store: Store, clock: Clock | None) -> tuple[int, int, int, int, float]:
    """The first members of `StoreStatistics`."""
    with store.transaction(write=False) as statements:
        now = read_now(statements, clock)
        tallies = {state: rest for state, *rest in statements.tally(now)}
    (pending, due, earliest), (running, *_), (failed, *_) = (
        tallies.get(state, (0, 0, now)) for state in ("pending", "running", "failed")
    )
    return pending, running, failed, due, max(0, now - earliest) / span(1)

"""The rows that a transaction has locked, and what it has decided about them. Free of I/O.

Runs that share a key never overlap, because of one invariant: of the rows with a key, at most one
has a `visible_at`. That is the leased row if there is one, and else the eldest pending row. The
others cannot be claimed, so a claim need not look at keys at all. Whatever adds, moves or ends a
keyed row locks the key, and `close` then restores the invariant.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from aiodefer._policy.timescales import Micros, span

from .row import SAME_ARGS, Row
from .runs import RunRow


class Writes(NamedTuple):
    rows: list[Row]
    deleted: list[int]
    # The earliest time at which a row that this made claimable becomes so.
    visible_at: Micros | None


class RowSet:
    """A batch of changes is applied here in turn, so that each sees those before it.

    Args:
        rows: The locked rows, which include every unfailed row of each of `keys`.
        tick: How far `now` may be behind the true time.
    """

    def __init__(
        self,
        rows: Iterable[Row],
        keys: Collection[str],
        now: Micros,
        tick: Micros,
        spare_ids: Iterable[int] = (),
    ) -> None:
        self.now = now
        # To be logged if the transaction commits. Each text continues a sentence about its row.
        self.warnings: list[tuple[Row, str]] = []
        # The attempts that have ended, and whether `result` may ask for each.
        self.runs: list[tuple[RunRow, bool]] = []
        self._tick = tick
        self._spare_ids = iter(spare_ids)
        self._before = {row.id: row for row in rows}
        self._rows: dict[int, Row] = {}
        self._hidden_until: dict[int, Micros] = {}
        self._ids_by_key: dict[str, set[int]] = {key: set() for key in keys}
        for row in self._before.values():
            self.put(row)

    def after(self, seconds: float) -> Micros:
        """A time that is no less than `seconds` from now."""
        return self.now + self._tick + span(seconds) if seconds else self.now

    def new_id(self) -> int:
        return next(self._spare_ids)

    def get(self, id: int) -> Row | None:
        return self._rows.get(id)

    def with_key(self, key: str | None) -> list[Row]:
        """The unfailed rows with this key, eldest first."""
        if key is None:
            return []
        rows = (self._rows.get(id) for id in sorted(self._ids_by_key[key]))
        return [row for row in rows if row is not None and row.state != "failed"]

    def put(self, row: Row) -> Row:
        self._rows[row.id] = row
        if row.key is not None and row.key in self._ids_by_key:
            self._ids_by_key[row.key].add(row.id)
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
        self._rows.pop(row.id, None)
        return row

    def remove(self, row: Row) -> None:
        """End a job. If it is running, its row stays until that run has let go of the key."""
        if row.is_leased:
            self.put(row._replace(state="cancelled"))
        else:
            self.delete(row)

    def withdraw(self, row: Row) -> None:
        """As `remove`, but a running one-shot job only loses its right to another attempt."""
        if row.state == "running" and row.series is None:
            self.put(row._replace(may_retry=False))
        else:
            self.remove(row)

    def warn(self, row: Row, text: str) -> None:
        self.warnings.append((row, text))

    def close(self) -> Writes:
        """Decide which rows can be claimed, and return what has changed."""
        heads = {self._head_of(key) for key in self._ids_by_key}
        changed, news = [], []
        for row in self._rows.values():
            before = self._before.get(row.id)
            if not row.is_leased and (row is not before or row.key in self._ids_by_key):
                claimable = row.state == "pending" and (row.key is None or row.id in heads)
                visible_at = self._hidden_until.get(row.id, row.due_at)
                row = row._replace(
                    visible_at=visible_at if claimable else None, worker=None, started_at=None
                )
                if claimable and row != before:
                    news.append(visible_at)
            if before is None or row.args != before.args:
                changed.append(row)
            elif row != before:
                changed.append(row._replace(args=SAME_ARGS))
        deleted = [id for id in self._before if id not in self._rows]
        return Writes(changed, deleted, min(news, default=None))

    def _head_of(self, key: str) -> int | None:
        """The id of the pending row that may be claimed next, if any may."""
        rows = self.with_key(key)
        if any(row.is_leased for row in rows):
            return None
        return next((row.id for row in rows if row.state == "pending"), None)

"""A transaction of ours: the settings that begin it, its statements, and the NOTIFY after it.

A setting lasts for one transaction, since a pooler shares sessions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from aiodefer._policy.timescales import Micros
from aiodefer.durable._store.base import PATIENCE
from aiodefer.durable._store.sql import Answer, to_json
from aiodefer.durable._store.statements import StoreContext

from .statements import CHANNEL
from .wire import Statement, Wire

BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
# A thread cannot be cancelled, so the server must end whatever takes too long. That includes a
# frozen worker's transaction, whose locks would otherwise stay.
_ALWAYS = {
    "lock_timeout": f"{PATIENCE:g}s",
    "statement_timeout": f"{4 * PATIENCE:g}s",
    "idle_in_transaction_session_timeout": f"{2 * PATIENCE:g}s",
    "jit": "off",
}
# A queue goes from empty to huge faster than its statistics do, so leave the planner no choice.
_BY_INDEX = {"enable_seqscan": "off", "enable_bitmapscan": "off"}
# The planner has no statistics on our indexes' expressions, and would sort a whole task for a page.
_IN_ORDER = {"enable_sort": "off"}
# Every other value already waits for the disk, and some for more than `on` does.
_FLUSH = """CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""
# A NOTIFY waits for a lock that all who notify share.
_BE_PATIENT = f"set_config('lock_timeout', '{PATIENCE:g}s', true)"


class Settings:
    """For each kind of transaction, the one statement that makes its settings."""

    def __init__(self, schema: str | None) -> None:
        always = _ALWAYS if schema is None else {**_ALWAYS, "search_path": f'"{schema}"'}
        self.for_migrating = _to_select(always)
        self.for_writing = _to_select(always | _BY_INDEX)
        self.for_reading = _to_select(always | _BY_INDEX | _IN_ORDER)


def _to_select(settings: dict[str, str]) -> str:
    calls = (f"set_config('{name}', '{value}', true)" for name, value in settings.items())
    return f"SELECT {', '.join(calls)}, {_FLUSH}"


class Pipeline:
    """The statements of one transaction, held back until an answer is needed.

    Args:
        first_trip: Carries out the first statements, along with the transaction's beginning, and
            gives the connection that it has begun on.
    """

    def __init__(self, first_trip: Callable[[list[Statement]], Wire]) -> None:
        self._first_trip = first_trip
        self._wire: Wire | None = None
        self._held: list[Statement] = []

    def __call__(self, sql: str, /, *parameters: object) -> Answer[list[Any]]:
        self._held.append(statement := Statement(sql, *parameters))

        def answer() -> list[Any]:
            if statement.rows is None:
                self._flush()
            assert statement.rows is not None
            return statement.rows

        return answer

    def commit(self, notify: Statement | None) -> None:
        # No commit may travel with an opening that is still unchecked.
        wire = self._wire or self._flush()
        wire.commit(self._held, notify)

    def _flush(self) -> Wire:
        held, self._held = self._held, []
        if self._wire is None:
            self._wire = self._first_trip(held)
        else:
            self._wire.exchange(held)
        return self._wire


class Wake(NamedTuple):
    """When workers should look at the store: at a time or after a delay, whichever is first."""

    at: Micros | None
    delay: Micros | None = None
    task: str | None = None  # Set for a lone job. If that is due, one worker is picked to look.

    def to_statement(self, context: StoreContext, schema: str | None) -> Statement:
        """The NOTIFY. It runs after the commit, where the store's schema is not on the path."""
        if context.lacks:
            return Statement(f"SELECT pg_notify('{CHANNEL}', $1::text)", self.at)
        prefix, path = ("", None) if schema is None else (f'"{schema}".', f'"{schema}"')
        sql = f"SELECT {_BE_PATIENT}, {prefix}aiodefer_notify_v1($1, $2, $3, $4, $5)"
        task = None if self.task is None else to_json(self.task)
        return Statement(sql, path, context.given_time(), self.at, self.delay, task)

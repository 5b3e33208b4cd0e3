"""Telling the workers of other processes when to look at the store."""

from typing import NamedTuple

from aiodefer._policy.timescales import Micros
from aiodefer.durable._store.base import PATIENCE
from aiodefer.durable._store.sql import to_json
from aiodefer.durable._store.statements import StoreContext

from .statements import CHANNEL
from .wire import Statement

# A NOTIFY waits for a lock that all who notify share.
_BE_PATIENT = f"set_config('lock_timeout', '{PATIENCE:g}s', true)"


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

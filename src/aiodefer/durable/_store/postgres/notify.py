"""Telling the workers of other processes when to look at the store."""

from typing import NamedTuple

from aiodefer._policy.timescales import Micros
from aiodefer.durable._store.sql import to_json
from aiodefer.durable._store.statements import StoreContext

from .statements import CHANNEL, PostgresStatements
from .wire import Statement

# The message is a time, and then perhaps the id of one worker. A worker of 0.2, which announces no
# `max_concurrency`, would take any such message for itself, so none is picked while there is one.
_NOTIFY = f"""SELECT pg_notify('{CHANNEL}', concat_ws(' ', least($1::bigint, now + $2::bigint), (
        SELECT (array_agg(id ORDER BY random()))[1] FROM {{prefix}}aiodefer_workers
        WHERE $1::bigint <= now AND expires_at > now AND strpos(tasks, $3::text) > 0
        HAVING count(*) > 1 AND count(*) = count(max_concurrency)
    ))) FROM (
        SELECT coalesce($4::bigint, {PostgresStatements.clock_sql}) AS now OFFSET 0
    ) AS clock"""


class Wake(NamedTuple):
    """When workers should look at the store: at a time or after a delay, whichever is first."""

    at: Micros | None
    delay: Micros | None = None
    task: str | None = None  # Set for a lone job. If that is due, one worker is picked to look.

    def to_statement(self, context: StoreContext, schema: str | None) -> Statement:
        """The NOTIFY. It runs after the commit, where the store's schema is not on the path."""
        if context.lacks:
            return Statement(f"SELECT pg_notify('{CHANNEL}', $1::text)", self.at)
        sql = _NOTIFY.format(prefix="" if schema is None else f'"{schema}".')
        task = None if self.task is None else to_json(self.task)
        return Statement(sql, self.at, self.delay, task, context.given_time())

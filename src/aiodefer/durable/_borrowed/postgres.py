"""A caller's transaction on PostgreSQL.

It only reads and inserts, so it holds nothing that a worker or another caller could wait for: a job
without a key goes straight into its table, and any other request into the outbox. Values travel as
text, which the caller's own codecs leave alone.
"""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from aiodefer._clock import Clock
from aiodefer._policy.timescales import Micros, span, to_micros
from aiodefer.durable._rules.entries import Entry, foresee, to_entry
from aiodefer.durable._rules.requests import Answers, Cancel, Enqueue, InTurn
from aiodefer.durable._rules.row import Row, row_from_columns
from aiodefer.durable._store.base import Store
from aiodefer.durable._store.copies import postgres_insert, postgres_parameters, to_original
from aiodefer.durable._store.layout import SCHEMA_VERSION
from aiodefer.durable._store.postgres_statements import CHANNEL, ends_of_keys
from aiodefer.durable._store.statements import to_json

from .base import CallerTransaction, another_database
from .drivers import MARK, Link

# A copy of a database has its name and its store's id, but not its server's time of birth. This
# names no table, so that it cannot fail in another database and take the transaction with it.
_IDENTITY = """json_build_array(
    extract(epoch FROM pg_postmaster_start_time())::text, current_database())::text"""
_PROBE = f"SELECT {_IDENTITY}, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint::text"

# A NOTIFY makes commits queue up across the whole server, and polls find what is further off.
_NEAR = span(600)

_COLUMNS = ", ".join(Row._fields)


class Location(NamedTuple):
    identity: list[str]
    prefix: str  # Of the store's tables, whatever the caller's `search_path`.


def locate(store: Store) -> Location:
    with store.transaction(write=False) as statements:
        [(identity,)] = statements.query(f"SELECT {_IDENTITY}")
    return Location(json.loads(identity), store.table(""))


class PostgresTransaction(CallerTransaction):
    def __init__(self, link: Link, now: Micros, store: Store, prefix: str) -> None:
        super().__init__(link, now)
        self._store = store
        self._prefix = prefix
        # A caller's snapshot may be older than the store, and then it sees no version.
        self._version = (
            f"(SELECT coalesce(max(version), {SCHEMA_VERSION}) FROM {prefix}aiodefer_schema)"
        )
        self._announced: Micros | None = None

    @classmethod
    async def join(
        cls,
        link: Link,
        store: Store,
        clock: Clock | None,
        known: Location | None,
        locate_again: Callable[[], Awaitable[Location]],
    ) -> Self:
        [(text, time)] = await link.execute(_PROBE)
        now = int(time) if clock is None else to_micros(clock.now())
        identity = json.loads(text)
        if known is None or known.identity != identity:  # The server may have restarted.
            known = await locate_again()
        if known.identity != identity:
            server = "" if known.identity[0] == identity[0] else " on another server"
            raise another_database(store.label, f"the database {identity[1]!r}{server}")
        return cls(link, now, store, known.prefix)

    async def apply(self, change: InTurn) -> Answers:
        requests = [
            replace(each, called_at=self.now) if isinstance(each, Enqueue) else each
            for each in change.requests
        ]
        match requests:
            case [Enqueue(key=None) as request]:
                return Answers([await self.copy(request, [request.args])], 0, None)
        return await self._post(requests)

    async def copy(
        self, request: Enqueue, payloads: Sequence[str], groups: Sequence[str | None] = ()
    ) -> Row:
        original = to_original(request, tick=0)
        insert = f"{postgres_insert(self._prefix, MARK)} WHERE {self._version} = {SCHEMA_VERSION}"
        [(id, version)] = await self._link.execute(
            f"WITH new AS ({insert} RETURNING id)"
            f" SELECT min(id)::text, {self._version}::text FROM new",
            *postgres_parameters(self._prefix, original, payloads, groups),
        )
        self._store.check_version(int(version))
        await self._announce(original.due_at)
        return original._replace(id=int(id))

    async def _post(self, requests: Sequence[Enqueue | Cancel]) -> Answers:
        ids, rows, entries = await self._look_up([each.key or "" for each in requests])
        requests = [replace(each, id=id) for each, id in zip(requests, ids, strict=True)]
        answers, visible_at = foresee(InTurn(requests=requests), rows, entries, self.now)
        if answers.refusal is None:
            await self._link.execute(
                f"INSERT INTO {self._prefix}aiodefer_outbox (id, key, request)"
                " SELECT (entry->>0)::bigint, entry->>1, entry->>2"
                f" FROM json_array_elements({MARK}::text::json) AS entry",
                to_json([to_entry(each) for each in requests]),
            )
            # A job that waits for its key now may be free to run by the time of the commit.
            times = [each.due_at for each in answers.results if isinstance(each, Row)]
            await self._announce(min(times, default=visible_at))
        return answers

    async def _look_up(self, keys: list[str]) -> tuple[list[int], list[Row], list[Entry]]:
        """A new id for each key, and their rows and entries: at one instant, as entries move."""
        # With IN, the planner would expect a hundred keys, and read the whole table for them.
        has_key = "left(key, 500) = ANY(ARRAY(SELECT left(wanted, 500) FROM keys))"
        ends = ends_of_keys(f"{self._prefix}aiodefer_jobs", "(SELECT DISTINCT * FROM keys) AS keys")
        [(text,)] = await self._link.execute(
            f"""WITH keys (wanted) AS (SELECT json_array_elements_text({MARK}::text::json))
            SELECT json_build_array(
                {self._version},
                ARRAY(SELECT nextval((SELECT {MARK}::text::regclass)) FROM keys),
                ARRAY(SELECT json_build_array({_COLUMNS}) FROM {self._prefix}aiodefer_jobs
                    WHERE id = ANY({ends})),
                ARRAY(SELECT json_build_array(id, key, request) FROM {self._prefix}aiodefer_outbox
                    WHERE {has_key})
            )::text""",
            to_json(keys),
            f"{self._prefix}aiodefer_job_ids",
        )
        version, ids, rows, entries = json.loads(text)
        self._store.check_version(version)
        wanted = set(keys)
        return (
            sorted(ids),
            [row for row in map(row_from_columns, rows) if row.key in wanted],
            [entry for entry in map(Entry._make, entries) if entry.key in wanted],
        )

    async def _announce(self, visible_at: Micros | None) -> None:
        if visible_at is None:
            return
        if visible_at > self.now:  # The commit may come first, and a pooler passes on no NOTIFY.
            self._note(visible_at)
        if visible_at < (self.now + _NEAR if self._announced is None else self._announced):
            self._announced = visible_at
            await self._link.execute(f"NOTIFY {CHANNEL}, '{max(0, visible_at):d}'")

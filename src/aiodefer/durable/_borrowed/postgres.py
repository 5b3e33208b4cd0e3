"""A caller's transaction on PostgreSQL.

It only reads and inserts, so it holds nothing that a worker or another caller could wait for: a job
without a key goes straight into its table, and any other request into the outbox. Values travel as
text, which the caller's own codecs leave alone.

A commit that sends a NOTIFY keeps every other such commit of the server waiting through its flush.
So only one open transaction at a time gets to send one. For any other, our own connection does,
once it has seen that transaction end.
"""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from aiodefer._policy.timescales import Micros, seconds_to_micros
from aiodefer.durable._rules.entries import Entry, foresee, to_entry
from aiodefer.durable._rules.requests import Answers, Enqueue, RequestBatch
from aiodefer.durable._rules.row import Row, row_from_columns
from aiodefer.durable._steps.row import StepRow, digest_of
from aiodefer.durable._steps.rules import SendSignal
from aiodefer.durable._steps.tables import STEP_COLUMNS
from aiodefer.durable._store.base import Store, StoreError
from aiodefer.durable._store.layout import SCHEMA_VERSION
from aiodefer.durable._store.postgres.statements import (
    CHANNEL,
    INSERT_COPIES,
    LOCK_SPACE,
    NOTIFY_LOCK,
    PostgresStatements,
)
from aiodefer.durable._store.sql import bind
from aiodefer.durable._store.thread import StoreThread

from .base import Borrower, CallerTransaction, another_database
from .drivers import MARK, Link

# A copy of a database has its name and its store's id, but not its server's time of birth. This
# names no table, so that it cannot fail in another database and take the transaction with it.
_IDENTITY = """json_build_array(
    extract(epoch FROM pg_postmaster_start_time())::text, current_database())::text"""
_PROBE = f"SELECT {_IDENTITY}, {PostgresStatements.clock_sql}::text"
_LOCATE = f"""SELECT {_IDENTITY}, relnamespace::regnamespace::text
    FROM pg_catalog.pg_class WHERE oid = 'aiodefer_jobs'::regclass"""
# A caller's snapshot may be older than the store, and then it sees no version.
_VERSION = f"(SELECT coalesce(max(version), {SCHEMA_VERSION}) FROM @aiodefer_schema)"
_LOOK_UP = f"""SELECT json_build_array({_VERSION},
    @aiodefer_new_ids_v1(json_array_length(:keys::text::json), :path::text, true),
    @aiodefer_look_up_v1(:keys::text::json, :path::text))::text"""
# Gives the transaction's id, if it is left to us to notify the workers.
_NOTIFY = f"""CASE WHEN :wake_at::text IS NULL THEN ''
    WHEN pg_try_advisory_xact_lock({LOCK_SPACE}, {NOTIFY_LOCK})
    THEN pg_notify('{CHANNEL}', :wake_at::text)::text ELSE pg_current_xact_id()::text END"""
_COPY = f"""WITH new AS ({INSERT_COPIES} WHERE {_VERSION} = {SCHEMA_VERSION} RETURNING id)
    SELECT {_NOTIFY}, min(id)::text, {_VERSION}::text FROM new"""
_POST = f"""WITH new AS (
        INSERT INTO @aiodefer_outbox (id, key, request)
        SELECT (entry->>0)::bigint, entry->>1, entry->>2
        FROM json_array_elements(:entries::text::json) AS entry
    ) SELECT {_NOTIFY}"""
_STEPS = f"""SELECT json_build_array({STEP_COLUMNS})::text FROM @aiodefer_steps
    WHERE job_id = ANY(ARRAY(SELECT json_array_elements_text(:ids::text::json)::bigint))
    AND digest IN (:step::text, :signal::text)"""
_HAVE_ENDED = """SELECT id FROM json_array_elements_text(:ids::json) AS id
    WHERE pg_visible_in_snapshot(id::xid8, pg_current_snapshot())"""

# Polls find a job that is further off than this.
_NEAR = seconds_to_micros(600)
# In seconds: the pauses between looks at open transactions, and when one is left to the polls.
_FIRST_PAUSE, _LONGEST_PAUSE, _WATCH_FOR = 0.005, 0.1, 60.0


class Location(NamedTuple):
    identity: list[str]
    schema: str  # The store's, quoted, whatever the caller's `search_path`.


class PostgresBorrower(Borrower):
    def __init__(self, writer: StoreThread, reader: StoreThread) -> None:
        super().__init__(writer, reader)
        self._location: Location | None = None
        self._watcher = CommitWatcher(reader)

    async def prepare(self) -> None:
        """Find the store now, since callers' transactions may later fill a pooler."""
        self._location = await self._writer.call(_locate)

    async def _join(self, link: Link, *, is_blocking: bool) -> CallerTransaction:
        store, known = self._writer.store, self._location
        [(text, time)] = await link.execute(_PROBE)
        given, identity = store.context.given_time(), json.loads(text)
        now = int(time) if given is None else given
        if known is None or known.identity != identity:  # The server may have restarted.
            known = self._location = await self._locate_for_caller(is_blocking=is_blocking)
        if known.identity != identity:
            server = "" if known.identity[0] == identity[0] else " on another server"
            raise another_database(store.label, f"the database {identity[1]!r}{server}")
        return PostgresTransaction(link, now, store, known.schema, self._watcher)

    async def _locate_for_caller(self, *, is_blocking: bool) -> Location:
        try:
            if is_blocking:
                return self._writer.call_blocking(_locate)
            return await self._writer.call(_locate)
        except StoreError as error:
            raise StoreError(
                f"{error} (a first call with `connection` needs one of aiodefer's own too; if open "
                "transactions can fill a pooler, start the scheduler or make such a call at boot)"
            ) from None


def _locate(store: Store) -> Location:
    [(identity, schema)] = store.read(lambda statements: statements.query(_LOCATE))
    return Location(json.loads(identity), schema)


class CommitWatcher:
    """Notifies the workers for callers' transactions, once those have ended. For any thread."""

    def __init__(self, thread: StoreThread) -> None:
        self._thread = thread
        # A transaction's id, when its work can be claimed, and when the call was made.
        self._open: set[tuple[str, Micros, float]] = set()

    def watch(self, transaction: str, wake_at: Micros) -> None:
        self._open.add((transaction, wake_at, time.monotonic()))
        self._thread.call_after(_FIRST_PAUSE, self._look)

    def _look(self, store: Store) -> None:
        now = time.monotonic()
        self._open -= {each for each in self._open.copy() if each[2] < now - _WATCH_FOR}
        if not (watched := self._open.copy()):
            return
        youngest = now - max(called_at for _, _, called_at in watched)
        self._thread.call_after(min(max(youngest / 2, _FIRST_PAUSE), _LONGEST_PAUSE), self._look)
        with store.transaction(write=False) as statements:
            found = statements.query(_HAVE_ENDED, ids={id for id, _, _ in watched})
            ids = {id for (id,) in found}
            ended = {each for each in watched if each[0] in ids}
            statements.wake_workers(min((wake_at for _, wake_at, _ in ended), default=None))
        self._open -= ended


class PostgresTransaction(CallerTransaction):
    def __init__(
        self, link: Link, now: Micros, store: Store, schema: str, watcher: CommitWatcher
    ) -> None:
        super().__init__(link, now, store)
        self._schema = schema
        self._watcher = watcher
        self._notified_for = now + _NEAR

    async def apply(self, change: RequestBatch) -> Answers:
        requests = [
            replace(each, called_at=self.now) if isinstance(each, Enqueue | SendSignal) else each
            for each in change.requests
        ]
        match requests:
            case [Enqueue(key=None) as request]:
                return Answers([await self.copy(request, [request.args])], 0, None)
        return await self._post(requests)

    async def copy(
        self, request: Enqueue, payloads: Sequence[str], groups: Sequence[str | None] = ()
    ) -> Row:
        original = request.to_original(tick=0)
        values = {"original": original._asdict(), "payloads": payloads, "groups": groups}
        id, version = await self._write(_COPY, original.due_at, values)
        self._store.check_version(int(version))
        return original._replace(id=int(id))

    async def _post(self, requests: Sequence[Any]) -> Answers:
        [(text,)] = await self._execute(_LOOK_UP, {"keys": [each.key for each in requests]})
        version, ids, (jobs, entries) = json.loads(text)
        self._store.check_version(version)
        rows = [row_from_columns([job[column] for column in Row._fields]) for job in jobs]
        requests = [replace(each, id=id) for each, id in zip(requests, ids, strict=True)]
        batch = RequestBatch(requests=requests)
        signal = requests[0] if isinstance(requests[0], SendSignal) else None  # It comes alone.
        steps = [] if signal is None else await self._find_steps(rows, signal.name)
        answers, wake_at = foresee(batch, rows, steps, map(Entry._make, entries), self.now)
        if signal is not None:
            if (job := answers.results[0]) is None:
                return answers  # That is final, so nothing may be settled later.
            requests = [replace(signal, promised_to=(job.id, job.name))]
        if answers.refusal is None:
            # A job that waits for its key now may be free to run by the time of the commit.
            times = [each.due_at for each in answers.results if isinstance(each, Row)]
            entries = [to_entry(each) for each in requests]
            await self._write(_POST, min(times, default=wake_at), {"entries": entries})
        return answers

    async def _find_steps(self, jobs: Sequence[Row], name: str) -> list[StepRow]:
        digests = {"step": digest_of(name), "signal": digest_of(name, "signal")}
        found = await self._execute(_STEPS, {"ids": [row.id for row in jobs], **digests})
        return [StepRow._make(json.loads(text)) for (text,) in found]

    async def _write(self, sql: str, wake_at: Micros | None, values: Mapping[str, object]) -> Any:
        """Run a statement that gives `_NOTIFY` and then other columns, and return those."""
        if wake_at is not None and wake_at > self.now:
            self._note(wake_at)  # The commit may come first, and a pooler passes on no NOTIFY.
        if wake_at is not None and wake_at < self._notified_for:
            self._notified_for = wake_at = max(0, wake_at)
        else:
            wake_at = None
        text = None if wake_at is None else str(wake_at)
        [(transaction, *rest)] = await self._execute(sql, {**values, "wake_at": text})
        if transaction and wake_at is not None:
            self._watcher.watch(transaction, wake_at)
        return rest

    async def _execute(self, sql: str, values: dict[str, object]) -> list[Any]:
        text, parameters = bind(sql, MARK, values | {"path": self._schema})
        return await self._link.execute(text.replace("@", f"{self._schema}."), *parameters)

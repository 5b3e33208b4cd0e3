"""A caller's transaction on SQLite.

It holds the file's one write lock, so it can follow the ordinary rules there and then. For the same
reason nothing here may use a connection of our own, which would wait for that lock.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.requests import Answers, Enqueue, RequestBatch
from aiodefer.durable._store.base import log_warnings
from aiodefer.durable._store.sql import Execute, at_once
from aiodefer.durable._store.sqlite.statements import SqliteStatements
from aiodefer.durable._store.sqlite.store import SqliteStore
from aiodefer.durable._store.statements import Statements
from aiodefer.durable._store.transactions import apply_changes, insert_copies

from .base import Borrower, CallerTransaction, another_database
from .drivers import Link

T = TypeVar("T")

# A write must come first: after a read, SQLite refuses the lock at once instead of waiting for it.
# The write also makes `sqlite3` begin the transaction, as any write of the caller's would.
_LOCK = "UPDATE aiodefer_job_ids SET last_id = last_id WHERE 0"
_SAVEPOINT = "SAVEPOINT aiodefer"


class SqliteBorrower(Borrower):
    async def _join(self, link: Link, *, is_blocking: bool) -> CallerTransaction:
        store = self._writer.store
        assert isinstance(store, SqliteStore)
        return SqliteTransaction(link, await link.run(partial(_prepare, store)), store)


class SqliteTransaction(CallerTransaction):
    async def apply(self, change: RequestBatch) -> Answers:
        answers: list[Answers] = await self._write(partial(apply_changes, changes=[change]))
        return answers[0]

    async def copy(
        self, request: Enqueue, payloads: Sequence[str], groups: Sequence[str | None] = ()
    ) -> None:
        await self._write(lambda statements: insert_copies(statements, request, payloads, groups))

    async def _write(self, work: Callable[[Statements], T]) -> T:
        def run(execute: Execute) -> T:
            statements = SqliteStatements(at_once(execute), self._store.context)
            with _savepoint(execute):
                execute(_LOCK)  # Again, for a connection that commits each statement.
                result = work(statements)
            log_warnings(statements)  # Now, since nothing tells us of the commit.
            # The worker's turn waits for the write lock, and so follows the commit at once.
            self._note(statements.wake_at)
            return result

        return await self._link.run(run)


def _prepare(store: SqliteStore, execute: Execute) -> Micros:
    """Check the file, take its lock, see that it holds a store, and return the time."""
    (_, _, file), *_ = execute("PRAGMA database_list")
    if not _is_same_file(file, store.path):
        found = f"the file {os.fsdecode(file)!r}" if file else "a SQLite database in memory"
        raise another_database(store.label, found)
    try:
        execute(_LOCK)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
            raise
        with _savepoint(execute):
            if store.may_migrate:  # The lock, where there is no table yet to write to.
                execute("CREATE TABLE aiodefer_lock (unused)")
                execute("DROP TABLE aiodefer_lock")
            store.migrate_through(execute)
        execute(_LOCK)
    with _savepoint(execute):
        execute(_LOCK)
        store.migrate_through(execute)
    return SqliteStatements(at_once(execute), store.context).now()()


def _is_same_file(one: str | bytes, other: os.PathLike[str]) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


@contextmanager
def _savepoint(execute: Execute) -> Iterator[None]:
    execute(_SAVEPOINT)
    try:
        yield
        execute(f"RELEASE {_SAVEPOINT}")
    except BaseException:
        with suppress(Exception):  # Some errors end the whole transaction.
            execute(f"ROLLBACK TO {_SAVEPOINT}")
            execute(f"RELEASE {_SAVEPOINT}")
        raise

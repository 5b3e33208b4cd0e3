"""A caller's transaction on SQLite.

It holds the file's one write lock, so it can follow the ordinary rules there and then. For the same
reason nothing here may use a connection of our own, which would wait for that lock.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self, TypeVar

from aiodefer._clock import Clock
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.requests import Answers, Enqueue, InTurn
from aiodefer.durable._store.copies import insert_copies
from aiodefer.durable._store.sqlite import SqliteStore
from aiodefer.durable._store.sqlite_statements import SqliteStatements
from aiodefer.durable._store.statements import Execute, Statements
from aiodefer.durable._store.transactions import apply_changes, log_warnings, read_now

from .base import CallerTransaction, another_database
from .drivers import Link

T = TypeVar("T")

# A write must come first: after a read, SQLite refuses the lock at once instead of waiting for it.
# It also makes `sqlite3` begin the transaction that it would for any other write of the caller's.
_LOCK = "UPDATE aiodefer_job_ids SET last_id = last_id WHERE 0"
_SAVEPOINT = "SAVEPOINT aiodefer"


class SqliteTransaction(CallerTransaction):
    def __init__(self, link: Link, now: Micros, clock: Clock | None) -> None:
        super().__init__(link, now)
        self._clock = clock

    @classmethod
    async def join(cls, link: Link, store: SqliteStore, clock: Clock | None) -> Self:
        return cls(link, await link.run(partial(_prepare, store, clock)), clock)

    async def apply(self, change: InTurn) -> Answers:
        answers: list[Answers]
        answers, news, rows = await self._write(
            partial(apply_changes, clock=self._clock, changes=[change])
        )
        log_warnings(rows)  # Now, since nothing tells us of the commit.
        # The worker's turn waits for the write lock, and so follows the commit at once.
        self._note(news)
        return answers[0]

    async def copy(
        self, request: Enqueue, payloads: Sequence[str], groups: Sequence[str | None] = ()
    ) -> None:
        self._note(
            await self._write(
                lambda sql: insert_copies(sql, self._clock, request, payloads, groups)
            )
        )

    async def _write(self, work: Callable[[Statements], T]) -> T:
        def run(execute: Execute) -> T:
            with _savepoint(execute):
                execute(_LOCK)  # Again, for a connection that commits each statement.
                return work(SqliteStatements(execute))

        return await self._link.run(run)


def _prepare(store: SqliteStore, clock: Clock | None, execute: Execute) -> Micros:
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
    return read_now(SqliteStatements(execute), clock)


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

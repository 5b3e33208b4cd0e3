"""The store for one host: a connection to a SQLite file in WAL mode."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from aiodefer.durable._store.base import (
    PATIENCE,
    STORE_ID,
    VERSION,
    RejectedError,
    Store,
    StoreError,
)
from aiodefer.durable._store.layout import RECORD_MIGRATION
from aiodefer.durable._store.sql import Execute, at_once, to_text
from aiodefer.durable._store.statements import Statements

from .schema import SQLITE
from .statements import SqliteStatements

T = TypeVar("T")

_OLDEST_SQLITE = (3, 24)  # The first with upserts.

# A migration commits once it has had the lock for so long, and then leaves it to others.
_MIGRATION_HOLD = 0.25
_MIGRATION_PAUSE = 0.1
_BIG_FILE = 10_000_000

_REMEDIES = {
    sqlite3.SQLITE_BUSY: f"another connection held it for {PATIENCE:g} s or more; try again",
    sqlite3.SQLITE_NOTADB: "name a SQLite database, or a file that does not exist yet",
    sqlite3.SQLITE_CANTOPEN: "check that its directory exists and can be written",
}

_LAST_JOB_ID = "SELECT CAST(total(last_id) AS integer) FROM aiodefer_job_ids"
_PRESENT = """SELECT name FROM sqlite_master WHERE name LIKE 'aiodefer%'
    UNION SELECT own.name || '.' || info.name
    FROM sqlite_master AS own, pragma_table_info(own.name) AS info
    WHERE own.type = 'table' AND own.name LIKE 'aiodefer%'"""


class Inodes(NamedTuple):
    file: int | None
    wal: int | None


class Identity(NamedTuple):
    """Tells one store from the next at the same path."""

    id: str | None
    # A backup has its store's id. But it is another file, or has handed out fewer ids.
    inode: int | None
    last_job_id: int

    def continues(self, earlier: "Identity") -> bool:
        is_same = (self.id, self.inode) == (earlier.id, earlier.inode)
        return is_same and self.last_job_id >= earlier.last_job_id


def _find_parts(execute: Execute) -> set[str]:
    return {name for (name,) in execute(_PRESENT)}


def _primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _inode(path: str | Path) -> int | None:
    """The file's inode, if it exists.

    Unlike `Path.exists` from Python 3.14, this raises for a path that cannot be looked at.
    """
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None


class SqliteStore(Store):
    database = "SQLite"
    layout = SQLITE

    def __init__(self, path: Path, may_migrate: bool) -> None:
        super().__init__(f"sqlite:///{path}", may_migrate)
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._real_path = str(path)  # SQLite follows a symlink, and puts the WAL beside its target.
        self._opened: Inodes | None = None  # Once the connection is ready for use.
        self._identity: Identity | None = None  # At the last write.
        self._in_use = threading.Condition()
        with _forking:
            _stores.add(self)

    def close(self) -> None:
        with self._in_use:
            connection, self._connection = self._connection, None
            opened, self._opened = self._opened, None
            if connection is not None:
                if opened is not None:
                    with suppress(sqlite3.Error, OSError):
                        self._leave_if_moved(connection, opened)
                connection.close()

    def _leave_if_moved(self, connection: sqlite3.Connection, opened: Inodes) -> None:
        found = self._find_inodes()
        if found.file == opened.file:
            return
        if self._identity is not None:
            # The next file may reuse the number.
            self._identity = self._identity._replace(inode=None)
        if found.wal is not None and found.wal == opened.wal:
            # SQLite would leave this WAL behind, and then apply it to the next file of that name.
            connection.rollback()
            connection.execute("PRAGMA wal_checkpoint")
            for suffix in ("-shm", "-wal"):
                Path(self._real_path + suffix).unlink(missing_ok=True)

    def _find_inodes(self) -> Inodes:
        return Inodes(_inode(self.path), _inode(f"{self._real_path}-wal"))

    def _has_moved(self) -> bool:
        """Whether the connection writes to a file that has been deleted, renamed or replaced."""
        return self._opened is not None and self._opened != self._find_inodes()

    @contextmanager
    def _session(self) -> Iterator[None]:
        with self._in_use:
            try:
                yield
            except sqlite3.Error as error:
                rejected = isinstance(error, sqlite3.IntegrityError | sqlite3.DataError)
                remedy = _REMEDIES.get(_primary_code(error), "check the file and its disk")
                raise (RejectedError if rejected else StoreError)(
                    f"cannot use the store at {self.label}: {error}; {remedy}"
                ) from None
            except OSError as error:
                raise StoreError(
                    f"cannot use the store at {self.label}: {error.strerror}; check the path and "
                    "its permissions"
                ) from None

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Statements]:
        self._retry_while_busy(lambda: self._try_to_begin(write=write), PATIENCE)
        yield SqliteStatements(at_once(self._execute), self.context)
        self._execute("COMMIT")  # SQLite has no way to tell another process.
        if self._has_moved():
            raise StoreError(
                f"the file of the store at {self.label} was deleted or replaced during a "
                "transaction; try again"
            )

    def _retry_while_busy(
        self, attempt: Callable[[], T], patience: float, pause: float = 0.001
    ) -> T:
        # SQLite's own busy handler backs off to 100 ms, which lets busy writers starve a patient
        # one, and it is not called at all when two processes switch to WAL together.
        give_up_at = time.monotonic() + patience
        while True:
            try:
                return attempt()
            except sqlite3.OperationalError as error:
                if _primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                    raise
            if self._opened is None or (self._connection and self._connection.in_transaction):
                self.close()  # The connection was half way through something.
            self._in_use.wait(pause)  # Lets a fork go ahead, so that it waits for no other process.

    def _try_to_begin(self, *, write: bool) -> None:
        if self._has_moved():
            self.close()
        if self._opened is None:
            self._opened = self._open()
        # In any journal mode this takes each lock that a write needs, so nothing later is busy.
        self._execute("BEGIN EXCLUSIVE" if write else "BEGIN")
        store_id = "NULL" if self.is_from_first_release else STORE_ID
        [(version, id, last_job_id)] = self._execute(
            f"SELECT ({VERSION}), ({store_id}), ({_LAST_JOB_ID})"
        )
        is_replaced = False
        if write:
            earlier, self._identity = self._identity, Identity(id, self._opened.file, last_job_id)
            is_replaced = earlier is not None and not self._identity.continues(earlier)
        self._check_opening(version, id, is_replaced=is_replaced)

    def _open(self) -> Inodes:
        inode = self._connect()
        present = _find_parts(self._execute)
        self._note_parts(present)
        if self._needs_migrating(self._execute, present):
            with self._migrating():
                self._migrate()
            inode = self._connect()
        if not self.is_for_command:
            # Only now, because it writes to the file, and a newer store must stay untouched.
            self._execute("PRAGMA journal_mode = WAL")
            self._execute(VERSION)  # Opens the WAL.
        return self._find_inodes()._replace(file=inode)

    def _connect(self) -> int | None:
        """Open the connection, and return the inode of the file."""
        self.close()
        if not self.may_migrate and _inode(self.path) is None:
            raise self._no_store()
        self._connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode={'rwc' if self.may_migrate else 'rw'}",
            uri=True,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,  # A fork closes it from the forking thread.
        )
        inode, self._real_path = _inode(self.path), str(self.path.resolve())
        self._connection.text_factory = to_text
        self._check_library()
        # In WAL mode anything less than FULL can lose a commit when the power fails.
        self._execute("PRAGMA synchronous = FULL")
        self._execute("PRAGMA fullfsync = ON")
        return inode

    def _check_library(self) -> None:
        try:
            self._execute("SELECT json_array()")
        except sqlite3.OperationalError as error:
            if _primary_code(error) != sqlite3.SQLITE_ERROR:
                raise
        else:
            if sqlite3.sqlite_version_info >= _OLDEST_SQLITE:
                return
        raise StoreError(
            f"a store needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later with its JSON "
            f"functions, which this Python's SQLite {sqlite3.sqlite_version} is not; upgrade it"
        )

    def _obstacle_to_writing(self, statements: Statements) -> str | None:
        if os.access(self.path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            return None
        return "the file is read-only; let this user write to it and to its directory"

    def migrate_through(self, execute: Execute) -> None:
        """Migrate if need be, in a write transaction of someone else's. From any thread."""
        if self._needs_migrating(execute, present := _find_parts(execute)):
            for statement in chain.from_iterable(self._steps(execute, present)):
                execute(statement)

    def _migrate(self) -> bool:
        # Another process may be building an index, which takes longer than any other write.
        is_big = self.path.exists() and self.path.stat().st_size > _BIG_FILE
        patience, was_needed = 6 * PATIENCE if is_big else PATIENCE, False
        while self._retry_while_busy(self._migrate_a_little, patience, _MIGRATION_PAUSE):
            was_needed = True
        return was_needed

    def _migrate_a_little(self) -> bool:
        self._connect()
        self._execute("BEGIN EXCLUSIVE")
        # Workers start together, so another may have done it while this one waited.
        steps = self._steps(self._execute, _find_parts(self._execute))
        commit_at = time.monotonic() + _MIGRATION_HOLD
        for step in steps:
            for statement in step:
                self._execute(statement)
            if is_overdue := time.monotonic() >= commit_at:
                break
        self._execute("COMMIT")
        if steps and is_overdue:
            self._in_use.wait(_MIGRATION_PAUSE)
        return bool(steps)

    def _steps(self, execute: Execute, present: Collection[str]) -> list[list[str]]:
        """Migrate the store one step at a time. A commit may follow any step."""
        if self._is_current(execute, present):
            return []
        tables = self.layout.table_statements(present)
        steps = [[index.creation()] for index in self.layout.missing_indexes(present)]
        if not (steps and self.layout.is_usable(present)):
            steps.insert(0, tables)
        steps[-1].append(RECORD_MIGRATION)
        return steps

    def _script(self) -> list[str]:
        def attempt() -> list[list[str]]:
            self._connect()
            return self._steps(self._execute, _find_parts(self._execute))

        steps = (
            self._retry_while_busy(attempt, PATIENCE)
            if self.path.exists()
            else self._steps(self._execute, ())
        )
        wait = f"PRAGMA busy_timeout = {PATIENCE * 1000:g}"
        return [wait, "BEGIN EXCLUSIVE", *chain.from_iterable(steps), "COMMIT"] if steps else []

    def _execute(self, sql: str, /, *parameters: object) -> list[Any]:
        assert self._connection is not None
        return self._connection.execute(sql, parameters).fetchall()


# A child inherits SQLite's record of which locks it holds, but not the locks. Even a new
# connection there would trust that record and could lose commits, so none may be open at a fork.
_stores: weakref.WeakSet[SqliteStore] = weakref.WeakSet()
_paused: list[SqliteStore] = []
_forking = threading.RLock()


def _before_fork() -> None:
    _forking.acquire()
    for store in list(_stores):
        store._in_use.acquire()
        _paused.append(store)
        store.close()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._in_use.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

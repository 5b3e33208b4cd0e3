"""The store for one host: a connection to a SQLite file in WAL mode."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from aiodefer._policy.timescales import Micros

from .base import PATIENCE, VERSION, RejectedError, Store, StoreError
from .migrations import SQLITE_MIGRATIONS
from .sqlite_statements import SqliteStatements
from .statements import to_text

_OLDEST_SQLITE = (3, 24)  # The first with upserts.

_REMEDIES = {
    sqlite3.SQLITE_BUSY: f"another connection held it for {PATIENCE:g} s; try again",
    sqlite3.SQLITE_NOTADB: "name a SQLite database, or a file that does not exist yet",
    sqlite3.SQLITE_CANTOPEN: "check that its directory exists and can be written",
}

_VERSION_AND_TRAITS = f"""SELECT ({VERSION}),
    (SELECT CAST(total(last_id) AS integer) FROM aiodefer_job_ids),
    (SELECT schema_version FROM pragma_schema_version),
    (SELECT total(length(sql)) FROM sqlite_master)"""
# Dropping the three tables, and making them and their two indexes again.
_CHANGES_TO_REMAKE = 8


class Inodes(NamedTuple):
    file: int | None
    wal: int | None


class Traits(NamedTuple):
    """What tells one store from the next at the same path, since a store holds no name."""

    inode: int | None
    last_id: int
    schema_changes: int
    schema_size: float

    def continues(self, earlier: "Traits") -> bool:
        is_remade = (
            self.schema_size == earlier.schema_size
            and self.schema_changes - earlier.schema_changes >= _CHANGES_TO_REMAKE
        )
        return self.inode == earlier.inode and self.last_id >= earlier.last_id and not is_remade


def _primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _inode(path: str | Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None


class SqliteStore(Store):
    dialect = SqliteStatements
    migrations = SQLITE_MIGRATIONS

    def __init__(self, path: Path) -> None:
        super().__init__(f"sqlite:///{path}")
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._real_path = str(path)  # SQLite follows a symlink, and puts the WAL beside its target.
        self._opened: Inodes | None = None  # Once the connection is ready for use.
        self._traits: Traits | None = None  # At the last write.
        self._in_use = threading.Condition()
        with _forking:
            _stores.add(self)

    def watch(self, on_news: Callable[[Micros], None]) -> Callable[[], None]:
        return lambda: None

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
        if self._traits is not None:
            self._traits = self._traits._replace(inode=None)  # The next file may reuse the number.
        if found.wal is not None and found.wal == opened.wal:
            # SQLite would leave this WAL behind, and then apply it to the next file of that name.
            connection.rollback()
            connection.execute("PRAGMA wal_checkpoint")
            for suffix in ("-shm", "-wal"):
                Path(self._real_path + suffix).unlink(missing_ok=True)

    def _find_inodes(self) -> Inodes:
        return Inodes(_inode(self._path), _inode(f"{self._real_path}-wal"))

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

    def _begin(self, *, write: bool) -> tuple[int, bool]:
        # SQLite's own busy handler backs off to 100 ms, which lets busy writers starve a patient
        # one, and it is not called at all when two processes switch to WAL together.
        give_up_at = time.monotonic() + PATIENCE
        while True:
            try:
                return self._try_to_begin(write=write)
            except sqlite3.OperationalError as error:
                if _primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                    raise
            if self._opened is None or (self._connection and self._connection.in_transaction):
                self.close()  # It was half way through something.
            self._in_use.wait(0.001)  # Lets a fork go ahead, so that it waits for no other process.

    def _try_to_begin(self, *, write: bool) -> tuple[int, bool]:
        if self._has_moved():
            self.close()
        if self._opened is None:
            self._opened = self._connect()
        # In any journal mode this takes each lock that a write needs, so nothing later is busy.
        self._execute("BEGIN EXCLUSIVE" if write else "BEGIN")
        [(version, *traits)] = self._execute(_VERSION_AND_TRAITS)
        if not write:
            return version, False
        earlier, self._traits = self._traits, Traits(self._opened.file, *traits)
        return version, earlier is not None and not self._traits.continues(earlier)

    def _commit(self) -> None:
        super()._commit()
        if self._has_moved():
            raise StoreError(
                f"the file of the store at {self.label} was deleted or replaced during a "
                "transaction; try again"
            )

    def _connect(self) -> Inodes:
        if not self.may_create and not self._path.exists():
            raise self._wrong_version(0)
        self._connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode={'rwc' if self.may_create else 'rw'}",
            uri=True,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,  # A fork closes it from the forking thread.
        )
        inode, self._real_path = _inode(self._path), str(self._path.resolve())
        self._connection.text_factory = to_text
        self._check_library()
        # In WAL mode anything less than FULL can lose a commit when the power fails.
        self._execute("PRAGMA synchronous = FULL")
        self._execute("PRAGMA fullfsync = ON")
        self._migrate()
        if self.may_create:
            # Only now, because it writes to the file, and a newer store must stay untouched.
            self._execute("PRAGMA journal_mode = WAL")
            self._execute(VERSION)  # Opens the WAL.
        return self._find_inodes()._replace(file=inode)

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

    def _obstacle_to_writing(self) -> str | None:
        if os.access(self._path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            return None
        return "the file is read-only; let this user write to it and to its directory"

    def _begin_migration(self) -> None:
        self._execute("BEGIN EXCLUSIVE")

    def _has_schema(self) -> bool:
        return bool(self._execute("SELECT 1 FROM sqlite_master WHERE name = 'aiodefer_schema'"))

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

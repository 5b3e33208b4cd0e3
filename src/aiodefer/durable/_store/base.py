"""A store owns a connection: it makes one, has the schema migrated, and lends out transactions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, ClassVar, Literal, TypeVar

from aiodefer._errors import AiodeferError
from aiodefer._log import logger
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.requests import Change
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.turn import Turn, TurnReply

from .layout import MIGRATION, SCHEMA_VERSION, Layout
from .sql import Execute
from .statements import Statements, StoreContext

T = TypeVar("T")

# How long to wait for a connection or for another process's lock.
PATIENCE = 5.0

VERSION = "SELECT coalesce((SELECT version FROM aiodefer_schema ORDER BY 1 DESC LIMIT 1), 0)"
STORE_ID = "SELECT id FROM aiodefer_store"


class StoreError(AiodeferError):
    """The store could not be reached or used. A write that raises this may have been committed."""

    _is_rejection = False  # In a caller's copy of a `RejectedError`.


class RejectedError(StoreError):
    """The database refused what was written, and rolled all of it back."""


class UnsettledError(Exception):
    """Nothing was done, because the outbox holds committed requests, which come first."""


class Store(ABC):
    """One connection, made when first needed and again after a failure. For one thread at a time.

    Args:
        label: Names the database in messages. It holds no password.
        may_migrate: Whether to create a store that does not exist, and upgrade an old one.
    """

    database: ClassVar[Literal["SQLite", "PostgreSQL"]]
    layout: ClassVar[Layout]
    address_parts: ClassVar[str] = "the URL"  # What tells one store from another, for messages.

    def __init__(self, label: str, may_migrate: bool) -> None:
        self.label = label
        self.may_migrate = may_migrate
        self.context = StoreContext()
        # Told, after each commit that makes work, when workers should look at the store.
        self.on_wake: Callable[[Micros], None] = lambda at: None
        # The command leaves a store as it finds it, and may have only a standby or a reader's role.
        self.is_for_command = False
        # How often a write has found another store than the write before it. Ids and tokens
        # begin again there, so a claim that was made in an earlier generation means nothing.
        self.generation = 0
        self.needs_rules = False  # Whether the next turn is likely to need the general rules.
        self.is_migrating = False  # Then a slow answer is no outage.
        # Set by the store's thread, around the work that it has settled the outbox for.
        self.outbox: Literal["unknown", "settled", "behind"] = "unknown"

    @property
    def is_from_first_release(self) -> bool:
        """Whether the store has had no migration, which only the command accepts."""
        return "aiodefer_store" in self.context.lacks

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[Statements]:
        """Commit at the end of the block, or roll back."""
        with self._session():
            try:
                with self._transaction(write=write) as statements:
                    yield statements
            except UnsettledError:
                self._execute("ROLLBACK")
                raise
            except BaseException:
                self.close()  # Rolls back, whatever state the connection is in.
                raise
        log_warnings(statements)
        if statements.wake_at is not None:
            self.on_wake(statements.wake_at)

    def read(self, work: Callable[[Statements], T]) -> T:
        with self.transaction(write=False) as statements:
            return work(statements)

    def read_jobs(self, ids: Collection[int]) -> list[Row]:
        """The rows with these ids, without their arguments."""
        return self.read(lambda statements: statements.with_ids(ids, "none")()) if ids else []

    def commit_at_once(self, changes: Sequence[Change[Any]]) -> list[Any] | None:
        """As `commit_changes`, if the database has a quicker way for these. Else None."""
        return None

    def take_turn_at_once(self, turn: Turn) -> TurnReply | None:
        """As `take_turn`, if the database has a quicker way for this one. Else None."""
        return None

    def settle_outbox(self) -> bool:
        """Carry out the oldest requests in the outbox. Returns whether none is left."""
        return True

    def _check_opening(self, version: int, store_id: str | None, *, is_replaced: bool) -> None:
        """Raise if a transaction that has found these as it began must not go on.

        Args:
            is_replaced: Whether this is a write to another store than the last.
        """
        if is_replaced:
            self.generation += 1
            logger.error(
                "The store at %s was replaced, and the jobs of the old one are gone "
                "unless they were copied; carrying on with the new one",
                self.label,
            )
        # Every time, because a newer deploy can migrate the store under this one.
        self.check_version(version)
        if store_id is None and not self.is_from_first_release:
            raise self._needs_migration()

    def _note_parts(self, present: Collection[str]) -> None:
        """Note which parts an old store lacks, so that the command does not use them."""
        self.context.lacks = self.layout.lacks(present) if self.is_for_command else ()

    def check(self) -> None:
        """Open the store, and raise now for whatever would make its writes fail later."""
        with self.transaction(write=False) as statements:
            if not self.is_for_command and (obstacle := self._obstacle_to_writing(statements)):
                raise StoreError(f"cannot write to the store at {self.label}: {obstacle}")

    def migrate(self) -> bool:
        """Create or upgrade the store, however long that takes. False if there was no need."""
        with self._session(), closing(self):
            return self._migrate()

    def migration_script(self) -> str:
        """What `migrate` would do now, and any grants, for the database's own shell."""
        with self._session(), closing(self):
            return "".join(f"{statement};\n" for statement in self._script())

    def watch(self, on_wake: Callable[[Micros, str | None], None]) -> Callable[[], None]:
        """Pass other processes' wakes to `on_wake`, from any thread. Returns a function to stop.

        A wake is a time, and the id of the one worker that should look then, if one was picked.
        It only saves time. Any may be lost, so workers also poll.
        """
        return lambda: None

    @abstractmethod
    def close(self) -> None:
        """Drop the connection, if there is one."""

    @abstractmethod
    def _session(self) -> AbstractContextManager[None]:
        """Surrounds each use of the connection, and turns the driver's errors into `StoreError`."""

    @abstractmethod
    def _transaction(self, *, write: bool) -> AbstractContextManager[Statements]:
        """Begin, check the opening, and after the block commit and tell those who `watch`.

        A new connection may migrate first. After an error, the caller rolls back.
        """

    @abstractmethod
    def _execute(self, sql: str, /, *parameters: object) -> list[Any]:
        """Run one statement and return its rows."""

    @abstractmethod
    def _obstacle_to_writing(self, statements: Statements) -> str | None:
        """What would make a write fail, with its remedy."""

    # The schema.

    @abstractmethod
    def _migrate(self) -> bool: ...

    @abstractmethod
    def _script(self) -> list[str]: ...

    @contextmanager
    def _migrating(self) -> Iterator[None]:
        self.is_migrating = True
        try:
            yield
        finally:
            self.is_migrating = False

    def _needs_migrating(self, execute: Execute, present: Collection[str]) -> bool:
        """Whether a store with these parts must be migrated before use. Raises if it may not be."""
        if self._is_current(execute, present):
            return False
        if self.may_migrate:
            return True
        if "aiodefer_schema" not in present:
            raise self._no_store()
        if not self.is_for_command:
            raise self._needs_migration()
        return False

    def _is_current(self, execute: Execute, present: Collection[str]) -> bool:
        """Whether the store needs no migration. Raises if this release must not touch it."""
        if "aiodefer_schema" in present:
            self.check_version(execute(VERSION)[0][0])
        return not self.layout.lacks(present) and bool(
            execute(f"{STORE_ID} WHERE migration >= {MIGRATION}")
        )

    def check_version(self, version: int) -> None:
        """Refuse a store whose version this release must not touch. From any thread."""
        if version == 0:
            raise self._no_store()
        if version != SCHEMA_VERSION:
            raise StoreError(
                f"the store at {self.label} has schema version {version}, but this aiodefer uses "
                f"version {SCHEMA_VERSION}, and has left it untouched; upgrade aiodefer"
            )

    def _no_store(self) -> StoreError:
        return StoreError(
            f"there is no job store at {self.label}; check {self.address_parts}, or create one "
            "with `aiodefer migrate`"
        )

    def _needs_migration(self) -> StoreError:
        return StoreError(
            f"the store at {self.label} lacks what this aiodefer has added to it; run "
            "`aiodefer migrate`, which older processes can work through"
        )


def log_warnings(statements: Statements) -> None:
    for row, text in statements.warnings:
        logger.warning("stored %s %s", row.subject, text)

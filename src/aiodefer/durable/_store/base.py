"""A store owns a connection: it makes one, has the schema migrated, and lends out transactions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

from aiodefer._errors import AiodeferError
from aiodefer._log import logger
from aiodefer._policy.timescales import Micros

from .statements import Statements

# How long to wait for a connection or for another process's lock.
PATIENCE = 5.0

VERSION = "SELECT coalesce(max(version), 0) FROM aiodefer_schema"


class StoreError(AiodeferError):
    """The store could not be reached or used. A write that raises this may have been committed."""


class RejectedError(StoreError):
    """The database refused what was written, and rolled all of it back."""


class Store(ABC):
    """One connection, made when first needed and again after a failure. For one thread at a time.

    Args:
        label: Names the database in messages. It holds no password.
    """

    dialect: ClassVar[type[Statements]]
    # Each entry takes the schema from the version that is its index to the next.
    migrations: ClassVar[Sequence[Sequence[str]]]

    def __init__(self, label: str) -> None:
        self.label = label
        self.may_create = True  # A store that does not exist; and to upgrade an old one.
        # How often a write has found another store than the write before it. Ids and tokens
        # begin again there, so a claim that was made under a lower count means nothing.
        self.replacements = 0

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[Statements]:
        """Commit at the end of the block, or roll back."""
        with self._session():
            try:
                version, is_another = self._begin(write=write)
                if is_another:
                    self.replacements += 1
                    logger.error(
                        "The store at %s was replaced, and the jobs of the old one are gone "
                        "unless they were copied; carrying on with the new one",
                        self.label,
                    )
                # Every time, because a newer deploy can migrate the store under this one.
                if version != len(self.migrations):
                    raise self._wrong_version(version)
                yield self.dialect(self._execute)
                self._commit()
            except BaseException:
                self.close()  # Rolls back, whatever state the connection is in.
                raise

    def check(self) -> None:
        """Open the store, and raise now for whatever would make its writes fail later."""
        with self.transaction(write=False):
            # The command must be able to list a standby's jobs, or with a reader's role.
            if self.may_create and (obstacle := self._obstacle_to_writing()):
                raise StoreError(f"cannot write to the store at {self.label}: {obstacle}")

    @abstractmethod
    def watch(self, on_news: Callable[[Micros], None]) -> Callable[[], None]:
        """Pass announcements to `on_news`, from any thread, until the result is called.

        They only save time. Any of them may be lost, so workers also poll.
        """

    @abstractmethod
    def close(self) -> None:
        """Drop the connection, if there is one."""

    @abstractmethod
    def _session(self) -> AbstractContextManager[None]:
        """Surrounds each use of the connection, and turns the driver's errors into `StoreError`."""

    @abstractmethod
    def _begin(self, *, write: bool) -> tuple[int, bool]:
        """Begin a transaction. Call `_migrate` first if the connection is new.

        Returns the schema's version, and whether this is a write to another store than the last.
        """

    @abstractmethod
    def _execute(self, sql: str, /, *parameters: object) -> list[Any]:
        """Run one statement and return its rows."""

    def _commit(self) -> None:
        self._execute("COMMIT")

    @abstractmethod
    def _obstacle_to_writing(self) -> str | None:
        """What it is, and its remedy."""

    # The schema.

    def _migrate(self) -> None:
        if self._version() == len(self.migrations):
            return
        self._begin_migration()
        # Workers start together, so another may have done it while this one waited.
        version = self._version()
        for number, statements in enumerate(self.migrations[version:], version + 1):
            for statement in statements:
                self._execute(statement)
            self._execute(f"INSERT INTO aiodefer_schema VALUES ({number})")
        self._execute("COMMIT")

    def _version(self) -> int:
        """The schema's version, unless this store can neither use it nor upgrade it."""
        version: int = self._execute(VERSION)[0][0] if self._has_schema() else 0
        known = len(self.migrations)
        if version > known or (version < known and not self.may_create):
            raise self._wrong_version(version)
        return version

    @abstractmethod
    def _begin_migration(self) -> None:
        """Begin a transaction that excludes every other writer."""

    @abstractmethod
    def _has_schema(self) -> bool:
        """Whether the table `aiodefer_schema` exists."""

    def _wrong_version(self, version: int) -> StoreError:
        if version == 0:
            return StoreError(
                f"there is no job store at {self.label}; check the URL, or start a "
                "DurableScheduler on it, which creates one"
            )
        known = len(self.migrations)
        remedy = "upgrade aiodefer" if version > known else "start a DurableScheduler to upgrade it"
        return StoreError(
            f"the store at {self.label} has schema version {version}, but this aiodefer uses "
            f"version {known}, and has left it untouched; {remedy}"
        )

"""What a database must do. The rules about jobs are elsewhere; a store only locks, reads and
writes rows, many at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

from aiodefer._errors import AiodeferError
from aiodefer.durable._rules.row import MAX_LAPSES, Micros, Row, RowState

# How long to wait for a connection or for another process's lock.
PATIENCE = 5.0

COLUMNS = ", ".join(Row._fields)

# Arguments can be a mebibyte, so a row that keeps its own is written with these in their place.
SAME_ARGS = ""

ON_CONFLICT_UPDATE = "ON CONFLICT (id) DO UPDATE SET " + ", ".join(
    "args = coalesce(nullif(excluded.args, ''), aiodefer_jobs.args)"
    if column == "args"
    else f"{column} = excluded.{column}"
    for column in Row._fields
    if column not in ("id", "key")
)

# `Row.is_suspect`, counting the lapse that a claim of this row would discover.
IS_SUSPECT = f"lapses + CASE state WHEN 'running' THEN 1 ELSE 0 END = {MAX_LAPSES - 1}"


class StoreError(AiodeferError):
    """The store could not be reached or used. A write that raises this may have been committed."""


class RejectedError(StoreError):
    """The database refused what was written, and rolled all of it back."""


class Store(ABC):
    """One connection, made when first needed and again after a failure. For one thread at a time.

    Args:
        label: Names the database in messages. It holds no password.
    """

    # Each entry takes the schema from the version that is its index to the next.
    migrations: ClassVar[Sequence[Sequence[str]]]
    # How far behind the true time `now()` can be.
    clock_tick: ClassVar[Micros] = 0

    def __init__(self, label: str) -> None:
        self.label = label
        self.may_create = True  # A store that does not exist; and to upgrade an old one.

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        """Commit at the end of the block, or roll back. The methods below work only inside it."""
        with self._session():
            try:
                self._begin(write=write)
                # Every time, because a newer deploy can migrate the store under this one.
                version = self._read_version()
                if version != len(self.migrations):
                    raise self._wrong_version(version)
                yield
                self._execute("COMMIT")
            except BaseException:
                self.close()  # Rolls back, whatever state the connection is in.
                raise

    @abstractmethod
    def now(self) -> Micros:
        """The time by the database's clock."""

    @abstractmethod
    def reserve_ids(self, count: int) -> Sequence[int]:
        """Ascending ids that no job has ever had."""

    @abstractmethod
    def lock(self, ids: Collection[int], keys: Collection[str]) -> list[Row]:
        """Lock these keys, then the rows with these ids and the unfailed rows with these keys.

        It is the only call that waits for other transactions, and it takes its locks in one
        order. So a transaction that makes it first, and once, cannot be part of a deadlock.
        """

    @abstractmethod
    def lock_visible(
        self, names: Collection[str], now: Micros, limit: int, *, suspects: bool
    ) -> list[Row]:
        """Lock the rows that have been claimable for longest, passing over any that are locked.

        Those are the visible rows of these tasks, and the `cancelled` rows of any task.
        """

    @abstractmethod
    def next_visible(
        self, names: Collection[str], horizon: Micros, *, suspects: bool
    ) -> Micros | None:
        """When the next row becomes claimable, unless that is after `horizon`."""

    @abstractmethod
    def write(self, rows: Collection[Row], deleted: Collection[int]) -> None:
        """Insert or update `rows`, and delete the rows with the other ids."""

    @abstractmethod
    def find(self, *, id: int | None = None, key: str | None = None) -> list[Row]:
        """The row with this id, or the unfailed rows with this key, oldest first."""

    @abstractmethod
    def soonest(self, states: Collection[RowState], limit: int) -> list[Row]:
        """The first rows in these states, by due time."""

    @abstractmethod
    def tally(self, now: Micros) -> list[tuple[RowState, int, int, Micros]]:
        """For each state: its rows, how many of them are due, and the earliest due time."""

    @abstractmethod
    def announce(self, visible_at: Micros) -> None:
        """At commit, tell those who `watch` that a job becomes claimable at this time."""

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
        """Surrounds each transaction, and turns the driver's errors into `StoreError`."""

    @abstractmethod
    def _begin(self, *, write: bool) -> None:
        """Begin a transaction. Call `_prepare_schema` first if the connection is new."""

    @abstractmethod
    def _begin_migration(self) -> None:
        """Begin a transaction that excludes every other writer."""

    @abstractmethod
    def _has_schema(self) -> bool:
        """Whether the table `aiodefer_schema` exists."""

    @abstractmethod
    def _execute(self, sql: str, *parameters: object) -> list[Any]:
        """Run one statement and return its rows."""

    def _read_version(self) -> int:
        [(version,)] = self._execute("SELECT coalesce(max(version), 0) FROM aiodefer_schema")
        return int(version)

    def _needs_migration(self) -> bool:
        version = self._read_version() if self._has_schema() else 0
        if version == len(self.migrations):
            return False
        if version > len(self.migrations) or not self.may_create:
            raise self._wrong_version(version)
        return True

    def _prepare_schema(self) -> None:
        if not self._needs_migration():
            return
        self._begin_migration()
        # Workers start together, so another may have done it while this one waited.
        version = self._read_version() if self._has_schema() else 0
        for number, statements in enumerate(self.migrations[version:], version + 1):
            for statement in statements:
                self._execute(statement)
            self._record_version(number)
        self._execute("COMMIT")

    @abstractmethod
    def _record_version(self, version: int) -> None:
        """Note that the migration to `version` has been applied."""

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

"""Migrating a PostgreSQL store while other processes use it, migrate it too, or are killed.

Each step starts from what the catalog shows, and is one short transaction or one concurrent index
build. Nothing is held between steps, so they work through a pooler.

A concurrent build waits for every older snapshot, and one of those may belong to the very caller
who waits for the migration. So a call only ever waits for the tables: the indexes are for speed.
"""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from psycopg import errors

from aiodefer._log import logger
from aiodefer.durable._store.base import PATIENCE, StoreError
from aiodefer.durable._store.layout import RECORD_MIGRATION, Column, Index
from aiodefer.durable._store.sql import Execute

from .grants import grants, inherited_grants
from .schema import POSTGRES
from .statements import LOCK_SPACE, MIGRATION_LOCK

# Up to this many bytes in their tables, building indexes under the lock takes a moment. A
# concurrent build would have to wait for every older transaction in the database.
_SMALL = 2_000_000
_PAUSE = 0.1
_LONG_PAUSE = 1.0

_TRY_LOCK = f"SELECT pg_try_advisory_xact_lock({LOCK_SPACE}, {MIGRATION_LOCK})"
# A role's timeouts could end every try. Only from version 17 is there a `transaction_timeout`, so
# these set whichever the server has. The first lasts for a transaction, the second for a session.
_LIFT_TRANSACTION_TIMEOUT = """SELECT set_config(name, '0', true) FROM pg_catalog.pg_settings
    WHERE name = 'transaction_timeout'"""
_SET_TIMEOUTS = """SELECT set_config(name, {}, false) FROM pg_catalog.pg_settings
    WHERE name IN ('statement_timeout', 'lock_timeout', 'transaction_timeout')"""
_LIFT_TIMEOUTS = _SET_TIMEOUTS.format("'0'")
_RESET_TIMEOUTS = _SET_TIMEOUTS.format("reset_val")
_LOCK_JOBS = [
    # This blocks no worker, and has autovacuum give way, which takes it a second.
    "LOCK TABLE aiodefer_jobs IN SHARE UPDATE EXCLUSIVE MODE",
    # Everybody queues behind the next one, even while it only waits.
    "SET LOCAL lock_timeout = '500ms'",
    "LOCK TABLE aiodefer_jobs",
]

# These read the catalog's tables, since its caches can miss what is newer than the transaction.
_SCHEMA_IN_PATH = """SELECT name::text FROM unnest(current_schemas(false))
    WITH ORDINALITY AS path (name, place)
    ORDER BY NOT EXISTS (
        SELECT FROM pg_catalog.pg_tables WHERE schemaname = name AND tablename = 'aiodefer_schema'
    ), place LIMIT 1"""
_PARTS = """WITH schema AS (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = $1),
    relation AS (
        SELECT oid, relname, relkind FROM pg_catalog.pg_class
        WHERE relnamespace = (TABLE schema) AND relname LIKE 'aiodefer%')
    SELECT relname::text, coalesce(indisvalid, true)
    FROM relation LEFT JOIN pg_catalog.pg_index ON indexrelid = relation.oid
    UNION SELECT relname || '.' || attname, true
    FROM relation JOIN pg_catalog.pg_attribute ON attrelid = relation.oid WHERE relkind = 'r'
    UNION SELECT proname::text, true FROM pg_catalog.pg_proc
    WHERE pronamespace = (TABLE schema) AND proname LIKE 'aiodefer%'"""
_INDEXED_TABLES = ", ".join(
    f"to_regclass('{table}')" for table in sorted({index.table for index in POSTGRES.indexes})
)
# A build holds this lock. So does a vacuum, and a build would have to wait for that as well.
_IS_BUILDING = f"""SELECT 1 FROM pg_catalog.pg_locks
    WHERE relation IN ({_INDEXED_TABLES}) AND mode = 'ShareUpdateExclusiveLock'
    AND database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())"""
# Two builds at once deadlock. A build begins outside any transaction, and so outside the
# migration's lock: this keeps others off until it holds its own.
_CLAIM_BUILD = """UPDATE aiodefer_store SET build_began_at = clock_timestamp()
    WHERE build_began_at IS NULL OR abs(extract(epoch FROM clock_timestamp() - build_began_at)) > 3
    RETURNING to_json(build_began_at) #>> '{}'"""


class Catalog(NamedTuple):
    schema: str | None  # Quoted. None if the search_path names none that the role can use.
    present: set[str]
    invalid: set[str]  # Indexes that are being built, or whose build was cut short.

    @property
    def prefix(self) -> str:
        return "" if self.schema is None else f"{self.schema}."


@dataclass
class Migrator:
    """Migrates a store through one connection, which is in no transaction between the calls."""

    execute: Execute
    is_current: Callable[[Collection[str]], bool]
    begin: str
    schema: str | None
    label: str
    backend_pid: int  # As the connection was told it. A pooler makes one up.

    @contextmanager
    def inspect(self) -> Iterator[Catalog]:
        self.execute(self.begin)
        yield self._read_catalog()
        self.execute("COMMIT")

    def is_usable(self, catalog: Catalog) -> bool:
        """Whether the store lacks no more than indexes. Call it inside a transaction."""
        return POSTGRES.is_usable(catalog.present) and bool(
            self.execute(f"TABLE {catalog.prefix}aiodefer_store")
        )

    def run(self, *, until: Callable[[Catalog], bool], patience: float) -> bool:
        """Take steps until the store is current or `until` holds. Returns whether any was due.

        Args:
            patience: For how many seconds another migration or a long transaction may hold it up.
        """
        began_at, has_warned, was_needed = time.monotonic(), False, False
        abandoned: set[str] = set()
        while True:
            pause = _LONG_PAUSE if has_warned else _PAUSE
            try:
                has_lock = self.execute(f"{self.begin}; {_TRY_LOCK}") == [(True,)]
                self.execute(_LIFT_TRANSACTION_TIMEOUT)
                is_building = bool(self.execute(_IS_BUILDING))
                catalog = self._read_catalog()
                if self.is_current(catalog.present) or until(catalog):
                    self.execute("COMMIT")
                    return was_needed
                if has_lock:
                    was_needed = True
                    # A build lets go of its lock just before it commits, so look twice.
                    may_build = not is_building and catalog.invalid <= abandoned
                    abandoned = set() if is_building else catalog.invalid
                    if self._step(catalog, may_build=may_build):
                        continue
            except (errors.LockNotAvailable, errors.DeadlockDetected):
                pause = _LONG_PAUSE  # Everybody has queued behind this try.
            self.execute("ROLLBACK")
            waited = time.monotonic() - began_at
            if waited >= patience:
                raise StoreError(
                    f"cannot upgrade the store at {self.label}, because a long transaction keeps "
                    "a lock on aiodefer_jobs, or on the upgrade; end it (it may be the caller's "
                    "own), or run `aiodefer migrate`, which waits"
                )
            if waited > PATIENCE and not has_warned:
                has_warned = True
                logger.warning(
                    "The upgrade of the store at %s waits for another process's, or for a long "
                    "transaction or a vacuum",
                    self.label,
                )
            time.sleep(pause)

    def script(self) -> list[str]:
        with self.inspect() as catalog:
            if catalog.schema is None:
                raise StoreError(
                    f"the search_path at {self.label} names no schema that its role can use; "
                    "say where the store belongs with --schema"
                )
            [(role,)] = self.execute("SELECT quote_ident(current_user)")
            columns = _columns_beside_jobs(catalog)
            present = catalog.present | {each.path for each in columns}
            steps = self._table_statements(catalog._replace(present=present))
            try:
                is_current = self.is_current(catalog.present)
            except (errors.InsufficientPrivilege, errors.UndefinedTable):
                # The role is still waiting for its grants.
                is_current = not POSTGRES.lacks(catalog.present)
        script = [f"SET search_path = {catalog.schema}"]
        if not is_current:
            script += [
                _LIFT_TIMEOUTS,
                *(each.addition for each in columns),
                "BEGIN",
                f"SELECT pg_advisory_xact_lock({LOCK_SPACE}, {MIGRATION_LOCK})",
                *steps,
                "COMMIT",
                *self._index_statements(catalog, concurrently=True),
                RECORD_MIGRATION,
            ]
        return script + grants(catalog.schema, role)

    def _read_catalog(self) -> Catalog:
        name = self.schema or next((name for (name,) in self.execute(_SCHEMA_IN_PATH)), None)
        parts = self.execute(_PARTS, name)
        return Catalog(
            None if name is None else '"{}"'.format(name.replace('"', '""')),
            present={part for part, is_valid in parts if is_valid},
            invalid={part for part, is_valid in parts if not is_valid},
        )

    def _step(self, catalog: Catalog, *, may_build: bool) -> bool:
        """Take the next step and commit.

        False if the step must wait; the transaction stays open.
        """
        if catalog.schema is not None:  # The store may not be in the first schema of the path.
            self.execute("SELECT set_config('search_path', $1, true)", catalog.schema)
        indexes = POSTGRES.missing_indexes(catalog.present)
        if columns := _columns_beside_jobs(catalog):
            statements = ["SET LOCAL lock_timeout = '500ms'", columns[0].addition]
        elif not indexes or self._are_small({index.table for index in indexes}):
            statements = [
                *self._table_statements(catalog),
                *self._index_statements(catalog, concurrently=False),
                RECORD_MIGRATION,
            ]
        elif not self.is_usable(catalog):
            statements = self._table_statements(catalog)
        elif may_build and (claim := self.execute(_CLAIM_BUILD)):
            self.execute("COMMIT")
            self._build(indexes[0], catalog)
            self.execute(
                f"UPDATE {catalog.prefix}aiodefer_store SET build_began_at = NULL"
                " WHERE build_began_at = $1::timestamptz",
                *claim[0],
            )
            return True
        else:
            return False
        self.execute("; ".join([*statements, "COMMIT"]))
        return True

    def _are_small(self, tables: Collection[str]) -> bool:
        sizes = [self.execute("SELECT pg_relation_size($1::regclass)", each) for each in tables]
        return bool(sum(size for [(size,)] in sizes) <= _SMALL)

    def _table_statements(self, catalog: Catalog) -> list[str]:
        statements = POSTGRES.table_statements(catalog.present)
        if "aiodefer_schema" not in catalog.present:
            # Not IF NOT EXISTS, which needs the right to create a schema even if there is one.
            if self.schema and not self.execute(
                "SELECT 1 FROM pg_catalog.pg_namespace WHERE nspname = $1", self.schema
            ):
                return [f"CREATE SCHEMA {catalog.schema}", *statements]
            return statements
        if POSTGRES.is_usable(catalog.present):
            return statements
        assert catalog.schema is not None
        inherited = inherited_grants(self.execute, catalog.schema, catalog.present)
        return [*_LOCK_JOBS, *statements, *inherited]

    def _index_statements(self, catalog: Catalog, *, concurrently: bool) -> list[str]:
        missing = POSTGRES.missing_indexes(catalog.present)
        needs_lock = missing and not concurrently and POSTGRES.is_usable(catalog.present)
        statements = [*_LOCK_JOBS] if needs_lock else []
        for index in missing:
            if index.name in catalog.invalid:
                statements.append(f"DROP INDEX {'CONCURRENTLY ' * concurrently}{index.name}")
            statements.append(index.creation(concurrently=concurrently))
        return statements

    def _build(self, index: Index, catalog: Catalog) -> None:
        logger.info(
            "Building the index %s of the store at %s, once older transactions have ended",
            index.name,
            self.label,
        )
        # A pooler would pass the lifted timeouts on to its other clients.
        has_own_session = self.execute("SELECT pg_backend_pid()") == [(self.backend_pid,)]
        if has_own_session:
            self.execute(_LIFT_TIMEOUTS)
        try:
            if index.name in catalog.invalid:
                self.execute(f"DROP INDEX CONCURRENTLY IF EXISTS {catalog.prefix}{index.name}")
            else:
                self.execute(index.creation(prefix=catalog.prefix, concurrently=True))
        except (errors.DuplicateTable, errors.DeadlockDetected):
            pass  # The build met another, and the next step sees what has come of both.
        if has_own_session:
            self.execute(_RESET_TIMEOUTS)


def _columns_beside_jobs(catalog: Catalog) -> list[Column]:
    """The missing columns of the tables that are there, but for `aiodefer_jobs`.

    Each is added in a transaction of its own. Workers lock these tables and the jobs in either
    order, so a transaction that altered two of them would keep running into theirs.
    """
    return [
        each
        for each in POSTGRES.columns
        if each.table in catalog.present - {"aiodefer_jobs"} and each.path not in catalog.present
    ]

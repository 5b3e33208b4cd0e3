"""A store's database, as seen from outside the library."""

import os
import sqlite3
import uuid
from contextlib import closing, contextmanager

import psycopg

from aiodefer.durable._store.postgres.schema import POSTGRES
from aiodefer.durable._store.url import to_store_factory

# Where a commit waits for no disk, if the system has such a place.
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None

_IN_SCHEMA = "relnamespace = %(schema)s::regnamespace"
# Any change to a part of the schema writes a new version of its row in the catalog.
_VERSIONS = f"""SELECT
    ARRAY(SELECT concat_ws(' ', oid, xmin, reltuples) FROM pg_class WHERE {_IN_SCHEMA} ORDER BY 1),
    ARRAY(SELECT xmin::text FROM pg_attribute WHERE attnum > 0 AND attrelid = ANY(ARRAY(
        SELECT oid FROM pg_class WHERE {_IN_SCHEMA} AND relkind = 'r')) ORDER BY 1),
    ARRAY(SELECT xmin::text FROM pg_proc WHERE pronamespace = %(schema)s::regnamespace ORDER BY 1),
    (SELECT nspacl::text FROM pg_namespace WHERE oid = %(schema)s::regnamespace)"""
_USED_TABLES = f"""SELECT relname FROM pg_class
    WHERE {_IN_SCHEMA} AND relkind = 'r' AND pg_relation_size(oid) > 0"""
_SEQUENCES = f"SELECT relname FROM pg_class WHERE {_IN_SCHEMA} AND relkind = 'S'"


class Database:
    def execute(self, sql):
        with closing(self.connect()) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def create_store(self):
        with closing(to_store_factory(self.url)()) as store:
            store.check()

    def count(self):
        return self.execute("SELECT count(*) FROM aiodefer_jobs")[0][0]

    def drop_tables(self):
        tables = ["aiodefer_schema", "aiodefer_jobs", "aiodefer_job_ids", *POSTGRES.tables]
        drops = "".join(f"DROP TABLE IF EXISTS {table};" for table in tables)
        self.run_script(f"{self.lock_statement}; {drops} COMMIT")

    @contextmanager
    def locked(self):
        """No worker is inside a transaction, and any that begins one has to wait."""
        with closing(self.connect()) as connection:
            connection.execute(self.lock_statement)
            yield

    @contextmanager
    def broken(self):
        """Every transaction fails at once."""
        self.execute("ALTER TABLE aiodefer_schema RENAME TO out_of_order")
        try:
            yield
        finally:
            self.execute("ALTER TABLE out_of_order RENAME TO aiodefer_schema")


class Sqlite(Database):
    kind = "sqlite"
    lock_statement = "BEGIN IMMEDIATE"

    def __init__(self, path):
        self.path = path
        self.url = f"sqlite:///{path}"

    def connect(self):
        return sqlite3.connect(self.path, timeout=60, isolation_level=None)

    def run_script(self, sql):
        with closing(self.connect()) as connection:
            connection.executescript(sql)

    def refuse_key(self, key):
        self.execute(
            f"CREATE TRIGGER refuse BEFORE INSERT ON aiodefer_jobs WHEN new.key = '{key}'"
            " BEGIN SELECT raise(ABORT, 'refused by a rule'); END"
        )

    def layout(self):
        return sorted(self.execute("SELECT name, sql FROM sqlite_master"))


class Postgres(Database):
    """One schema of the database at `server_url`: a named one, or else its default.

    A named one is created, unless it `exists`.
    """

    kind = "postgres"
    lock_statement = "BEGIN; LOCK TABLE aiodefer_schema"

    def __init__(self, server_url, schema=None, *, exists=False):
        self.url, self.schema = server_url, schema
        if schema is not None:
            self.url += f"{'&' if '?' in server_url else '?'}options=-csearch_path%3D{schema}"
            if not exists:
                self.execute(f"CREATE SCHEMA {schema}")

    def connect(self):
        return psycopg.connect(self.url, autocommit=True)

    def run_script(self, sql):
        self.execute(sql)

    def refuse_key(self, key):
        self.execute(f"ALTER TABLE aiodefer_jobs ADD CONSTRAINT refuse CHECK (key <> '{key}')")

    def layout(self):
        return self.execute(
            "SELECT table_name || '.' || column_name,"
            "   concat_ws(' ', data_type, is_nullable, collation_name, column_default)"
            " FROM information_schema.columns WHERE table_schema = current_schema()"
            " UNION SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = current_schema()"
            " ORDER BY 1"
        )

    def drop(self):
        self.execute(f"DROP SCHEMA {self.schema} CASCADE")


class PostgresStock:
    """Lends one store to test after test, each time empty and in a schema of another name.

    The new name keeps out whatever an earlier test has left running. If a test has changed more
    than the store's rows, the store is dropped, and the next test gets a new one.
    """

    def __init__(self, server_url):
        self._server_url = server_url
        self._connection = None
        self._schema = None  # Where the store is now, if there is one.
        self._seeded = set()  # The tables that a new store has rows in.
        self._state = None  # As it was last left.

    @contextmanager
    def lend(self):
        self._connect()
        if self._schema is None:
            self._create()
        database = Postgres(self._server_url, self._schema, exists=True)
        yield database
        self._connect()
        try:
            is_intact = self._read_state() == self._state
        except psycopg.errors.UndefinedTable:
            is_intact = False
        if is_intact:
            self._empty()
        else:
            self._drop()

    def close(self):
        if self._schema is not None:
            self._connect()
            self._drop()
        if self._connection is not None:
            self._connection.close()

    def _connect(self):
        if self._connection is not None:
            try:
                self._connection.execute("")
                return
            except psycopg.OperationalError:  # A test has restarted the server.
                self._connection.close()
        self._connection = psycopg.connect(self._server_url, autocommit=True)

    def _create(self):
        database = Postgres(self._server_url, f"test_{uuid.uuid4().hex}")
        database.create_store()
        self._schema = database.schema
        self._seeded = self._find(_USED_TABLES)
        self._state = self._read_state()

    def _empty(self):
        # Not DELETE, after which the order of rows on disk would depend on the earlier tests.
        old, new = self._schema, f"test_{uuid.uuid4().hex}"
        statements = [
            *(f"TRUNCATE {old}.{name}" for name in self._find(_USED_TABLES) - self._seeded),
            *(f"ALTER SEQUENCE {old}.{name} RESTART" for name in self._find(_SEQUENCES)),
            f"ALTER SCHEMA {old} RENAME TO {new}",
        ]
        self._schema = None  # A store that could not be emptied is not lent again.
        self._connection.execute("; ".join(statements))
        self._schema = new
        self._state = self._read_state()

    def _drop(self):
        schema, self._schema = self._schema, None
        self._connection.execute(f"DROP SCHEMA {schema} CASCADE")

    def _read_state(self):
        """Everything about the store that emptying it would not put back."""
        seeds = [self._query(f"TABLE {self._schema}.{name}") for name in sorted(self._seeded)]
        return self._query(_VERSIONS), seeds

    def _find(self, sql):
        return {name for (name,) in self._query(sql)}

    def _query(self, sql):
        return self._connection.execute(sql, {"schema": self._schema}, prepare=False).fetchall()

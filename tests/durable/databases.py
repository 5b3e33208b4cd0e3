"""A store's database, as seen from outside the library."""

import sqlite3
from contextlib import closing, contextmanager

import psycopg

from aiodefer.durable._store.postgres.schema import POSTGRES


class Database:
    def execute(self, sql):
        with closing(self.connect()) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def count(self):
        return self.execute("SELECT count(*) FROM aiodefer_jobs")[0][0]

    def drop_tables(self):
        added = [table.name for table in POSTGRES.tables]
        tables = ["aiodefer_schema", "aiodefer_jobs", "aiodefer_job_ids", *added]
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
    """One schema of the database at `server_url`: a new one, or else its default."""

    kind = "postgres"
    lock_statement = "BEGIN; LOCK TABLE aiodefer_schema"

    def __init__(self, server_url, schema=None):
        self.url, self.schema = server_url, schema
        if schema is not None:
            self.url += f"{'&' if '?' in server_url else '?'}options=-csearch_path%3D{schema}"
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

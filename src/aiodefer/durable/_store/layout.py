"""What a store consists of, and the statements that supply whatever it lacks.

Processes of several releases share one store, so a migration only adds. 0.1 refuses a store once
`aiodefer_schema` holds another version than 1. Additions are therefore recorded in
`aiodefer_store`, and the version is raised only by a change that older code cannot live with.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

SCHEMA_VERSION = 1
# The last migration that this release knows. A store may have had later ones.
MIGRATION = 1

RECORD_MIGRATION = (
    f"UPDATE aiodefer_store SET migration = {MIGRATION} WHERE migration < {MIGRATION}"
)


class Table(NamedTuple):
    name: str
    body: str


class Column(NamedTuple):
    """Of `aiodefer_jobs`. Older code inserts rows without it, so it needs a constant default."""

    name: str
    type: str


class Index(NamedTuple):
    name: str  # Begins with its table's, as in `aiodefer_jobs_key`.
    body: str

    @property
    def table(self) -> str:
        return "_".join(self.name.split("_")[:2])

    def creation(self, *, prefix: str = "", concurrently: bool = False) -> str:
        how = " CONCURRENTLY" if concurrently else ""
        return f"CREATE INDEX{how} {self.name} ON {prefix}{self.table} {self.body}"


class Layout(NamedTuple):
    """Of one dialect. Each method takes the names of the tables, usable indexes and columns of
    `aiodefer_jobs` that are there now, so a migration that was cut short goes on where it stopped.
    """

    first_release: Sequence[str]
    new_id: str  # An expression for 32 random hex digits.
    tables: Sequence[Table]
    columns: Sequence[Column]
    indexes: Sequence[Index]

    def is_complete(self, present: Collection[str]) -> bool:
        return self.has_tables(present) and not self.missing_indexes(present)

    def has_tables(self, present: Collection[str]) -> bool:
        """With all their columns."""
        names = [table.name for table in self.tables] + [column.name for column in self.columns]
        return all(name in present for name in ["aiodefer_schema", *names])

    def missing_indexes(self, present: Collection[str]) -> list[Index]:
        """Of the tables that are there. A new table comes with its indexes."""
        return [each for each in self.indexes if each.table in present and each.name not in present]

    def table_statements(self, present: Collection[str]) -> list[str]:
        """For one transaction. None of them reads the jobs."""
        statements = [] if "aiodefer_schema" in present else [*self.first_release]
        if not any(column.name in present for column in self.columns):
            # If the jobs were dropped and these were not, they would pass for the new store's.
            leftovers = [name for name in ("aiodefer_store", "aiodefer_runs") if name in present]
            statements += [f"DELETE FROM {name}" for name in leftovers]
        statements += [
            f"CREATE TABLE {table.name} {table.body}"
            for table in self.tables
            if table.name not in present
        ]
        statements += [
            f"ALTER TABLE aiodefer_jobs ADD COLUMN {column.name} {column.type}"
            for column in self.columns
            if column.name not in present
        ]
        return [
            *statements,
            *(index.creation() for index in self.indexes if index.table not in present),
            f"INSERT INTO aiodefer_store (id, migration) SELECT {self.new_id}, 0"
            " WHERE NOT EXISTS (SELECT 1 FROM aiodefer_store)",
        ]

"""What a store consists of, and the statements that supply whatever it lacks.

Processes of several releases share one store, so a migration only adds. 0.1 refuses a store once
`aiodefer_schema` holds another version than 1. Additions are therefore recorded in
`aiodefer_store`, and the version is raised only by a change that older code cannot live with.
"""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

SCHEMA_VERSION = 1
# The last migration that this release knows. A store may have had later ones.
MIGRATION = 2

RECORD_MIGRATION = (
    f"UPDATE aiodefer_store SET migration = {MIGRATION} WHERE migration < {MIGRATION}"
)


class Column(NamedTuple):
    """An added column. Older code inserts rows without it, so it needs a constant default."""

    name: str
    type: str
    table: str = "aiodefer_jobs"

    @property
    def path(self) -> str:
        return f"{self.table}.{self.name}"

    @property
    def addition(self) -> str:
        return f"ALTER TABLE {self.table} ADD COLUMN {self.name} {self.type}"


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
    """The parts of a store in one database.

    Each method takes the names of the parts that are there now: tables, usable indexes, functions,
    and columns as `table.column`. So a migration that was cut short goes on where it stopped.
    """

    first_release: Sequence[str]
    new_id: str  # An expression for 32 random hex digits.
    tables: Mapping[str, str]  # What follows each name in its CREATE TABLE.
    columns: Sequence[Column]
    indexes: Sequence[Index]
    functions: Mapping[str, str] = MappingProxyType({})  # The statement that creates each.

    def lacks(self, present: Collection[str]) -> set[str]:
        return {*self._needed(), *(index.name for index in self.indexes)}.difference(present)

    def is_usable(self, present: Collection[str]) -> bool:
        """Whether a store lacks no more than indexes."""
        return all(name in present for name in self._needed())

    def _needed(self) -> list[str]:
        columns = [each.path for each in self.columns]
        return ["aiodefer_schema", *self.tables, *columns, *self.functions]

    def missing_indexes(self, present: Collection[str]) -> list[Index]:
        """The indexes that existing tables lack. A new table comes with its indexes."""
        return [each for each in self.indexes if each.table in present and each.name not in present]

    def table_statements(self, present: Collection[str]) -> list[str]:
        """The statements that make a store usable, in one transaction and reading no job."""
        statements = [] if "aiodefer_schema" in present else [*self.first_release]
        if self.columns[0].path not in present:
            # If the jobs were dropped and these were not, they would pass for the new store's.
            leftovers = ("aiodefer_store", "aiodefer_runs", "aiodefer_steps", "aiodefer_children")
            statements += [f"DELETE FROM {name}" for name in leftovers if name in present]
        statements += [
            f"CREATE TABLE {name} {body}"
            for name, body in self.tables.items()
            if name not in present
        ]
        statements += [each.addition for each in self.columns if each.path not in present]
        return [
            *statements,
            *(index.creation() for index in self.indexes if index.table not in present),
            *(creation for name, creation in self.functions.items() if name not in present),
            f"INSERT INTO aiodefer_store (id, migration) SELECT {self.new_id}, 0"
            " WHERE NOT EXISTS (SELECT 1 FROM aiodefer_store)",
        ]

"""The command's SQL for a store that only 0.1 has used, and that it must not need to upgrade."""

from collections.abc import Collection

from aiodefer.durable._rules.row import Row, row_from_columns

from .postgres_statements import PostgresStatements
from .sqlite_statements import SqliteStatements
from .statements import Statements

_FIELDS = Row._fields[: Row._fields.index("is_behind") + 1]
_LATER_DEFAULTS = [Row._field_defaults[name] for name in Row._fields[len(_FIELDS) :]]


class OldStatements(Statements):
    """It lists and changes rows, a few at a time. It stores no new job, and claims none."""

    placeholder: str

    def write(self, rows: Collection[Row], deleted: Collection[int]) -> None:
        for id in deleted:
            self._execute(f"DELETE FROM aiodefer_jobs WHERE id = {id:d}")
        names = [name for name in _FIELDS if name not in ("id", "key", "args")]
        changes = ", ".join(f"{name} = {self.placeholder}" for name in names)
        for row in rows:
            self._execute(
                f"UPDATE aiodefer_jobs SET {changes} WHERE id = {row.id:d}",
                *(getattr(row, name) for name in names),
            )

    def _select(self, condition: str, *parameters: object) -> list[Row]:
        rows = self._execute(
            f"SELECT {', '.join(_FIELDS)} FROM aiodefer_jobs WHERE {condition}", *parameters
        )
        return [row_from_columns([*row, *_LATER_DEFAULTS]) for row in rows]


class OldSqliteStatements(OldStatements, SqliteStatements):
    placeholder = "?"


class OldPostgresStatements(OldStatements, PostgresStatements):
    placeholder = "%s"

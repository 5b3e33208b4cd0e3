"""The command's SQL for a store that only 0.1 has used. It can list and change rows."""

from aiodefer.durable._rules.row import Row

from .postgres_statements import PostgresStatements
from .sqlite_statements import SqliteStatements

_FIELDS = Row._fields[: Row._fields.index("is_behind") + 1]


class OldSqliteStatements(SqliteStatements):
    fields = _FIELDS


class OldPostgresStatements(PostgresStatements):
    fields = _FIELDS

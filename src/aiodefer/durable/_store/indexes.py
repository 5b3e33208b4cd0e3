"""SQL for those who list or count jobs, spelled as the indexes have it so that they are used."""

from .sqlite_statements import SqliteStatements
from .statements import IS_LEASED, IS_UNLEASED, LEASED_UNTIL, WAITS_UNTIL, Statements


class JobIndexes:
    """For one transaction, which it keeps to the indexes from now on."""

    def __init__(self, statements: Statements) -> None:
        self.is_sqlite = isinstance(statements, SqliteStatements)
        collation = "" if self.is_sqlite else ' COLLATE "C"'
        self.name, self.state = statements.indexed("name") + collation, "state" + collation
        self.is_leased, self.waits_until = IS_LEASED, "visible_at"
        if not self.is_sqlite:
            self.is_leased, self.waits_until = f"{LEASED_UNTIL} IS NOT NULL", WAITS_UNTIL
            # The planner has no statistics on these indexes, and a bitmap scan would ignore a
            # limit. A last sort is of a page or so, but would now seem costly enough to compile.
            statements.query(
                "SELECT set_config(name, 'off', true) FROM unnest("
                "ARRAY['enable_sort', 'enable_seqscan', 'enable_bitmapscan', 'jit']) AS name"
            )

    def jobs_by(self, index: str) -> str:
        return "aiodefer_jobs" + (f" INDEXED BY aiodefer_jobs_{index}" if self.is_sqlite else "")

    def with_names(self) -> str:
        """Defines `names`: each task that has an unleased row, as indexed, at one probe each."""
        first = f"SELECT {self.name} FROM aiodefer_jobs WHERE {IS_UNLEASED}"
        return (
            f"WITH RECURSIVE names (found) AS (SELECT ({first} ORDER BY 1 LIMIT 1) UNION ALL"
            f" SELECT ({first} AND {self.name} > found ORDER BY 1 LIMIT 1)"
            " FROM names WHERE found IS NOT NULL)"
        )

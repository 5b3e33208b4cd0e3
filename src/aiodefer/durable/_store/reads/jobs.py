"""Pages of jobs in the order of (due time, id), which cost only their matches.

No index orders all jobs, since each would slow every claim. A page is merged from ranges of the
indexes that there are: of a key, a tag, the paused jobs, the leased jobs, and each task's jobs in
each state. It is one statement, so that a job which changes its state meanwhile is met only once.
"""

from collections.abc import Collection, Iterator
from itertools import starmap
from typing import Any

from aiodefer._policy.timescales import END_OF_TIME
from aiodefer.durable._rules.row import Row, row_from_columns
from aiodefer.durable._rules.runs import JobLookup, RunRow
from aiodefer.durable._rules.status import JobFilter, JobPosition
from aiodefer.durable._store.sql import IS_UNLEASED, MAX_INTEGER, RUN_COLUMNS, STATE
from aiodefer.durable._store.statements import Args, Statements

_SOONEST = "ORDER BY due_at, id LIMIT :limit"
# The states that read as pending: that one, and any damage around the two that are listed by task.
_PENDING = (
    "{0} = 'pending'",
    "{0} < 'failed'",
    "{0} > 'failed' AND {0} < 'pending' AND state <> 'finished'",
    "{0} > 'pending'",
)


def list_rows(
    statements: Statements,
    wanted: JobFilter,
    after: JobPosition | None,
    limit: int,
    args: Args = "all",
) -> list[Row]:
    """The soonest jobs that match."""
    # A damaged time reads as a stand-in, from which the pages would begin again. The plus keeps
    # this from an index, where it would displace a narrower bound.
    where = "true" if after is None else f"+due_at <= {END_OF_TIME}"
    found = _Listing(statements, wanted, after, where).page(statements.columns(args), limit)
    return sorted(map(row_from_columns, found), key=lambda row: (row.due_at, row.id))


def list_key_rows(
    statements: Statements, wanted: JobFilter, after: JobPosition | None, limit: int, args: Args
) -> list[Row]:
    """The matching jobs of `wanted.key` in their order in line, and then the failed ones."""
    found = _Listing(statements, wanted, None).line(statements.columns(args), after, limit)
    return sorted(map(row_from_columns, found), key=place_in_line)[:limit]


def place_in_line(row: Row) -> JobPosition:
    """Where a job stands in the order of `list_key_rows`."""
    return int(row.state == "failed"), row.id


def list_positions(
    statements: Statements, wanted: JobFilter, after: JobPosition | None, limit: int
) -> list[JobPosition]:
    """As `list_rows`, but only where the jobs stand, and with any damage as it is stored."""
    return _Listing(statements, wanted, after).page("due_at, id", limit)


def count_rows(statements: Statements, wanted: JobFilter, limit: int = MAX_INTEGER) -> int:
    """How many jobs `list_rows` would give."""
    return _Listing(statements, wanted, None).count(limit)


def task_names(name: str, rows: str = f"FROM aiodefer_jobs WHERE {IS_UNLEASED}") -> str:
    """Defines `names`: each task among `rows`, as the index has its `name`, at one probe each."""
    first = f"SELECT {name} {rows}"
    return (
        f"WITH RECURSIVE names (found) AS (SELECT ({first} ORDER BY 1 LIMIT 1) UNION ALL"
        f" SELECT ({first} AND {name} > found ORDER BY 1 LIMIT 1)"
        " FROM names WHERE found IS NOT NULL)"
    )


def look_up(statements: Statements, ids: Collection[int], args: Args) -> dict[int, JobLookup]:
    """The row of each of these jobs, and the last run of each that has ended."""
    possible = [id for id in ids if abs(id) <= MAX_INTEGER]
    # The rows first: once one is gone, the run that ended it has been committed too.
    rows = {row.id: row for row in statements.with_ids(possible, args)()}
    last_runs = {
        id: statements.ask(
            f"SELECT {RUN_COLUMNS} FROM aiodefer_runs WHERE job_id = :id"
            " ORDER BY token DESC, ended_at DESC LIMIT 1",
            id=id,
        )
        for id in possible
        if id not in rows or not rows[id].is_live
    }
    runs = {id: RunRow._make(run) for id, found in last_runs.items() for run in found()}
    return {id: JobLookup(rows.get(id), runs.get(id)) for id in ids}


def live_ids(statements: Statements, ids: Collection[int]) -> set[int]:
    """Those of these jobs that have not ended."""
    found = statements.ask_many(
        "id",
        f"SELECT id FROM aiodefer_jobs WHERE id {statements.in_numbers(':ids')}"
        " AND state || '' NOT IN ('failed', 'cancelled', 'finished')",
        ids=[id for id in ids if abs(id) <= MAX_INTEGER],
    )
    return {id for (id,) in found()}


class _Listing:
    """The statement for the jobs that match a filter, from a position on."""

    def __init__(
        self,
        statements: Statements,
        wanted: JobFilter,
        after: JobPosition | None,
        where: str = "true",
    ) -> None:
        self._statements = statements
        self._wanted = wanted
        self._is_indexed = "aiodefer_store" not in statements.context.lacks
        self._values = wanted._asdict() | {"paused_tasks": list(wanted.paused_tasks)}
        self._rests: Collection[str] = ["true"]
        if after is not None:
            self._values |= {"after_due": after[0], "after_id": after[1]}
            self._rests = statements.after_position
        # No index may take these. Each range adds the one condition that its own index serves.
        conditions = [where]
        for column in ("name", "tag", "key"):
            if self._values[column] is not None:
                conditions.append(f"{statements.column('aiodefer_jobs', column)} || '' = :{column}")
        if wanted.paused:
            of_paused_task = f"name || '' {statements.in_texts(':paused_tasks')}"
            conditions.append(f"(is_paused OR {of_paused_task})")
        self._where = " AND ".join(conditions)

    def page(self, columns: str, limit: int) -> list[Any]:
        if not self._wanted.states:
            return []
        is_in_page = self._statements.among(f"{self._merged('id')} {_SOONEST}")
        sql = f"SELECT {columns} FROM aiodefer_jobs WHERE id {is_in_page} {_SOONEST}"
        return self._statements.query(sql, **self._values, limit=min(limit, MAX_INTEGER))

    def line(self, columns: str, after: JobPosition | None, limit: int) -> list[Any]:
        is_past_line, after_id = after or (0, -MAX_INTEGER)
        (live, is_live), (failed, is_failed) = self._of_key(self._where)
        # The plus keeps the failed jobs, whose index has no order, from a walk of the primary key.
        return self._statements.query(
            f"SELECT * FROM (SELECT {columns} FROM {live} WHERE {is_live} AND id > :after_live"
            " ORDER BY id LIMIT :limit) AS live UNION ALL"
            f" SELECT * FROM (SELECT {columns} FROM {failed} WHERE {is_failed}"
            " AND id + 0 > :after_failed ORDER BY id + 0 LIMIT :limit) AS failed",
            **self._values,
            after_live=MAX_INTEGER if is_past_line else after_id,
            after_failed=after_id if is_past_line else -MAX_INTEGER,
            limit=limit,
        )

    def count(self, limit: int) -> int:
        if not self._wanted.states:
            return 0
        [(count,)] = self._statements.query(self._merged("count(*)"), **self._values, limit=limit)
        return min(int(count), limit)

    def _merged(self, column: str) -> str:
        statements, wanted = self._statements, self._wanted
        names = task_names(statements.listed_name)
        if wanted.paused:
            paused = statements.each(":paused_tasks")
            names = f"WITH names (found) AS (SELECT DISTINCT {statements.indexed('value')}"
            names += f" FROM ({paused}) AS paused)"
        elif wanted.name is not None:
            names = f"WITH names (found) AS (SELECT {statements.indexed('CAST(:name AS text)')})"
        ranges = " UNION ALL ".join(
            each for rest in self._rests for each in self._ranges(f"{self._where} AND {rest}")
        )
        return f"{names} SELECT {column} FROM ({ranges}) AS merged"

    def _ranges(self, where: str) -> Iterator[str]:
        """Queries for `due_at, id`, which together hold each match once."""
        statements, wanted, states = self._statements, self._wanted, self._wanted.states
        matches = self._in_states(where)
        if not self._is_indexed:
            yield _first("aiodefer_jobs", matches)
        elif wanted.key is not None:
            yield from starmap(_first, self._of_key(where))
        elif wanted.tag is not None:
            of_tag = f"{matches} AND {statements.has_text('tag', ':tag')}"
            yield _first(statements.jobs_by("tag"), of_tag)
        else:
            if "running" in states or "cancelled" in states:
                yield _first(statements.jobs_by("leased"), f"{matches} AND {statements.is_leased}")
            if wanted.paused:
                is_unleased = "state || '' NOT IN ('running', 'cancelled')"
                yield _first(
                    statements.jobs_by("paused"), f"{matches} AND is_paused AND {is_unleased}"
                )
                where += " AND NOT is_paused"
            of_states = [
                *["{0} = 'failed'"] * ("failed" in states),
                *_PENDING * ("pending" in states),
            ]
            for state in of_states:
                yield self._first_of_each_task(
                    f"{where} AND {state.format(statements.listed_state)}"
                )

    def _in_states(self, where: str) -> str:
        return f"{where} AND {STATE} IN ({', '.join(map(repr, sorted(self._wanted.states)))})"

    def _of_key(self, where: str) -> Iterator[tuple[str, str]]:
        """The table and the condition for the key's jobs in line, and for its failed jobs."""
        statements = self._statements
        of_key = f"{self._in_states(where)} AND {statements.has_text('key', ':key')}"
        yield statements.jobs_by("key"), f"{of_key} AND state <> 'failed'"
        yield statements.jobs_by("failed_key"), f"{of_key} AND state = 'failed'"

    def _first_of_each_task(self, where: str) -> str:
        statements = self._statements
        rest = (
            f"FROM {statements.jobs_by('listed')} WHERE {where}"
            f" AND {statements.listed_name} = found AND {IS_UNLEASED} {_SOONEST}"
        )
        of_each = statements.for_each("names", "aiodefer_jobs", "id", rest)
        return f"SELECT part.due_at, part.id {of_each}"


def _first(table: str, where: str) -> str:
    return f"SELECT * FROM (SELECT due_at, id FROM {table} WHERE {where} {_SOONEST}) AS part"

"""Pages of jobs in the order of (due time, id), which cost only their matches.

No index orders all jobs, since each would slow every claim. A page is merged from ranges of three:
a tag's rows, the leased rows, and each task's rows in each state. It is one statement, so that a
job which changes its state meanwhile is met exactly once.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, TypeAlias

from aiodefer._policy.timescales import END_OF_TIME, Micros
from aiodefer.durable._rules.row import Row, RowState, row_from_columns

from .base import Store
from .history import Condition
from .indexes import JobIndexes
from .statements import IS_UNLEASED, MAX_INTEGER, STATE, Statements

JobPosition: TypeAlias = tuple[Micros, int]

_SOONEST = "ORDER BY due_at, id LIMIT {:d}"
# Around the two states that are listed by task. A damaged state there reads as pending.
_GAPS = (
    "{0} < 'failed'",
    "{0} > 'failed' AND {0} < 'pending' AND state <> 'finished'",
    "{0} > 'pending'",
)


class JobFilter(NamedTuple):
    states: Collection[RowState]
    name: str | None = None
    tag: str | None = None

    def accepts(self, row: Row) -> bool:
        return (
            row.state in self.states
            and self.name in (None, row.name)
            and self.tag in (None, row.tag)
        )


def list_rows(store: Store, wanted: JobFilter, after: JobPosition | None, limit: int) -> list[Row]:
    """The soonest rows that match."""
    with store.transaction(write=False) as statements:
        page = _PageQuery(statements, wanted, after, limit, is_indexed=not store.is_old)
        if after is not None:
            # A damaged time reads as a stand-in, from which the pages would begin again. The
            # plus keeps this from an index, where it would displace a narrower bound.
            page.where = page.where.also(f"+due_at <= {END_OF_TIME:d}")
        rows = map(row_from_columns, page.read(", ".join(statements.fields)))
    return sorted(rows, key=lambda row: (row.due_at, row.id))


def list_positions(
    store: Store, wanted: JobFilter, after: JobPosition | None, limit: int
) -> list[JobPosition]:
    """As `list_rows`, but only where they stand, and with any damage as it is stored."""
    with store.transaction(write=False) as statements:
        page = _PageQuery(statements, wanted, after, limit, is_indexed=not store.is_old)
        return page.read("due_at, id")


class _PageQuery:
    """The statement for one page.

    Args:
        is_indexed: False for a store that only 0.1 has used, which has no tags either.
    """

    def __init__(
        self,
        statements: Statements,
        wanted: JobFilter,
        after: JobPosition | None,
        limit: int,
        *,
        is_indexed: bool,
    ) -> None:
        self._statements = statements
        self._wanted = wanted
        self._is_indexed = is_indexed
        self._indexes = JobIndexes(statements)
        self._soonest = _SOONEST.format(min(limit, MAX_INTEGER))
        if after is None:
            self._rests = [Condition("true")]
        elif self._indexes.is_sqlite:  # Given a pair, it would walk all that are due at that time.
            self._rests = [
                Condition("due_at = ? AND id > ?", after),
                Condition("due_at > ?", after[:1]),
            ]
        else:
            self._rests = [Condition("(due_at, id) > (?, ?)", after)]
        self.where = Condition("true")
        if wanted.name is not None:
            self.where = Condition("name || '' = ?", (wanted.name,))  # No index may take this one.

    def read(self, columns: str) -> list[Any]:
        if not self._wanted.states or not (self._is_indexed or self._wanted.tag is None):
            return []
        names, ranges = self._names(), list(self._ranges())
        merged = " UNION ALL ".join(each.sql for each in ranges)
        ids = f"{names.sql} SELECT id FROM ({merged}) AS merged {self._soonest}"
        is_in_page = f"id IN ({ids})" if self._indexes.is_sqlite else f"id = ANY(ARRAY({ids}))"
        return self._statements.query(
            f"SELECT {columns} FROM aiodefer_jobs WHERE {is_in_page} {self._soonest}",
            *(value for each in (names, *ranges) for value in each.parameters),
        )

    def _names(self) -> Condition:
        """Defines `names`: the tasks to look at, as indexed, at one probe each."""
        if self._wanted.name is not None:
            only = self._statements.indexed("CAST(? AS text)")
            return Condition(f"WITH names (found) AS (SELECT {only})", (self._wanted.name,))
        return Condition(self._indexes.with_names())

    def _ranges(self) -> Iterator[Condition]:
        """Queries for `due_at, id`, which together hold the page."""
        states, tag, indexed = self._wanted.states, self._wanted.tag, self._statements.indexed
        has_state = f"{STATE} IN ({', '.join(map(repr, states))})"
        for rest in self._rests:
            where = self.where.also(rest.sql, *rest.parameters)
            if not self._is_indexed:
                yield self._first("aiodefer_jobs", where.also(has_state))
            elif tag is not None:
                of_tag = where.also(f"{indexed('tag')} = {indexed('?')} AND tag = ?", tag, tag)
                yield self._first(self._indexes.jobs_by("tag"), of_tag.also(has_state))
            else:
                if "running" in states or "cancelled" in states:
                    leased = where.also(f"{self._indexes.is_leased} AND {has_state}")
                    yield self._first(self._indexes.jobs_by("leased"), leased)
                if "failed" in states:
                    yield self._first_of_each_task(where, f"{self._indexes.state} = 'failed'")
                if "pending" in states:
                    for state in ("{0} = 'pending'", *_GAPS):
                        yield self._first_of_each_task(where, state.format(self._indexes.state))

    def _first(self, table: str, where: Condition) -> Condition:
        first = f"SELECT due_at, id FROM {table} WHERE {where.sql} {self._soonest}"
        return Condition(f"SELECT due_at, id FROM ({first}) AS part", where.parameters)

    def _first_of_each_task(self, where: Condition, has_state: str) -> Condition:
        where = where.also(f"{self._indexes.name} = found AND {has_state} AND {IS_UNLEASED}")
        rows = f"FROM {self._indexes.jobs_by('listed')} WHERE {where.sql} {self._soonest}"
        if self._indexes.is_sqlite:
            joined = f"CROSS JOIN aiodefer_jobs AS job WHERE job.id IN (SELECT id {rows})"
        else:
            joined = f"CROSS JOIN LATERAL (SELECT due_at, id {rows}) AS job"
        return Condition(f"SELECT job.due_at, job.id FROM names {joined}", where.parameters)

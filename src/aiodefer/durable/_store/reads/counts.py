"""Counting jobs by their status. Only `count_all` looks at every row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aiodefer._policy.limit import MAX_PRIORITY, Limit
from aiodefer._policy.timescales import SECOND, Micros, to_datetime
from aiodefer.durable._rules.figures import (
    MAX_COUNT,
    OldSnapshot,
    SeriesNote,
    StatusTally,
    StoreFigures,
    TaskFigures,
    sum_up_task,
)
from aiodefer.durable._rules.limits import budget_digest, task_digest
from aiodefer.durable._rules.row import Row, StoreStatistics
from aiodefer.durable._rules.status import DUE, PENDING, RUNNING, Status
from aiodefer.durable._store.sql import IS_UNLEASED, STATUS, Answer, as_text, earliest, is_time
from aiodefer.durable._store.statements import Statements

from .details import read_budgets
from .jobs import task_names
from .series import IS_FAILING, failing_series
from .workers import announced_limits, find_orphans, live_workers

ROWS_PER_STEP = 2000
_MAX_NOTES = 100
# Of a task's groups, so many are looked at. The others count as the last claim has found them.
_MAX_GROUPS = 1000
_PRIORITIES = ", ".join(f"({each})" for each in range(-MAX_PRIORITY, MAX_PRIORITY + 1))


class TimeSpans(NamedTuple):
    """Equal spans of time, one after another."""

    start: Micros
    width: Micros
    cells: int

    @property
    def end(self) -> Micros:
        return self.start + self.width * self.cells


class StepTally(NamedTuple):
    """Some jobs of one step of a scan that are alike."""

    name: str
    status: Status
    is_paused: bool
    cell: int | None  # The span in which they are due, if they are one-shot and that is to come.
    jobs: int
    last_id: int


def count_all(statements: Statements) -> StoreStatistics:
    """The store's part of `statistics()`."""
    now, status = statements.now()(), STATUS
    if "aiodefer_store" in statements.context.lacks:
        status = status.replace("is_paused", "false").replace("run_now_at", "NULL")
        status = status.replace("budget", "NULL")
    statements.allow_scans()
    found = statements.query(
        f"SELECT {status}, count(*), {earliest('due_at')} FROM aiodefer_jobs GROUP BY 1", now=now
    )
    counts = Counter({each: count for each, count, _ in found})
    due_since = min((at for each, _, at in found if each in DUE and at is not None), default=now)
    return StoreStatistics(
        pending=sum(counts[each] for each in PENDING),
        running=sum(counts[each] for each in RUNNING),
        failed=counts[Status.FAILED],
        due=sum(counts[each] for each in DUE),
        lateness=(now - due_since) / SECOND,
        succeeded=0,
        expired=0,
    )


def tally_step(
    statements: Statements, after_id: int, now: Micros, spans: TimeSpans
) -> list[StepTally]:
    """Count the next `ROWS_PER_STEP` jobs, in order of id.

    A job has a cell if it is due no further ahead of `now` than all the spans together are long.
    """
    found = statements.query(
        f"SELECT name, {STATUS}, is_paused = true,"
        " CASE WHEN series IS NULL AND due_at > :now AND due_at <= :end"
        " THEN CAST((due_at - :start) / :width AS bigint) END, count(*), max(id)"
        f" FROM (SELECT {statements.columns('none')} FROM aiodefer_jobs"
        " WHERE id > :after_id ORDER BY id LIMIT :limit) AS step GROUP BY 1, 2, 3, 4",
        now=now,
        start=spans.start,
        width=spans.width,
        end=now + spans.width * spans.cells,
        after_id=after_id,
        limit=ROWS_PER_STEP,
    )
    return [StepTally(as_text(name), Status(status), *rest) for name, status, *rest in found]


def read_figures(statements: Statements, limit: int = MAX_COUNT) -> StoreFigures:
    """Each task's figures, at a cost that `limit` bounds whatever the store holds.

    On PostgreSQL a job that moves meanwhile may count twice.
    """
    return _Census(statements, limit).figures()


class _Census:
    """The statements of one call of `read_figures`."""

    def __init__(self, statements: Statements, limit: int) -> None:
        self._statements = statements
        self._now = statements.now()()
        self._limit = limit
        self._limits = announced_limits(statements)
        self._orphans = find_orphans(statements, self._now)
        # An orphan is not late, whatever it lacks.
        self._may_be_late = f"NOT id + 0 {statements.in_numbers(':orphans')}"
        self._values = {"now": self._now, "limit": limit, "orphans": [r.id for r in self._orphans]}

    def figures(self) -> StoreFigures:
        statements = self._statements
        workers = live_workers(statements, self._now)
        members: dict[str, dict[str, Any]] = defaultdict(dict)
        tallies: dict[str, list[StatusTally]] = defaultdict(list)
        for name, count in Counter(name for each in workers for name in each.tasks).items():
            members[name]["workers"] = count
        for name in statements.paused_tasks()():
            members[as_text(name)]["paused"] = True
        for row in self._orphans:
            members[row.name]["orphans"] = 1
        for name, tally in self._leased():
            tallies[name].append(tally)
        due = {}
        for stored_name, pending, failed, has_due in self._unleased():
            if pending or failed:
                members[name := as_text(stored_name)].update(pending=pending, failed=failed)
                if has_due and name == stored_name:  # No worker claims a job with a damaged name.
                    due[name] = self._due(name)
        for name, answers in due.items():
            tallies[name] += [
                StatusTally(Status(status), group and as_text(group), *rest)
                for found in answers
                for status, group, *rest in found()
            ]
        for name, count in self._failing():
            failed = min(members[name].get("failed", 0) + count, self._limit)
            members[name].update(failing_series=count, failed=failed)
        return StoreFigures(
            now=to_datetime(self._now),
            limit=self._limit,
            tasks=[
                sum_up_task(
                    TaskFigures(name, **members[name]),
                    tallies[name],
                    self._open_since(self._limits.get(name), tallies[name]),
                    self._now,
                )
                for name in sorted(members.keys() | tallies.keys())
            ],
            workers=workers,
            orphans=list(map(_to_note, self._orphans)),
            failing=list(map(_to_note, failing_series(statements, _MAX_NOTES))),
            old_snapshot=next((OldSnapshot(*each) for each in statements.old_snapshot()()), None),
        )

    def _open_since(
        self, limit: Limit | None, tallies: list[StatusTally]
    ) -> Callable[[StatusTally], Micros | None]:
        """How `sum_up_task` learns since when each group of one task has had room."""
        digests = {}
        if limit is not None:
            due = [each for each in tallies if each.status in (Status.READY, Status.PARKED)]
            eldest = sorted(due, key=lambda each: (each.jobs > 0, each.due_at or 0))[:_MAX_GROUPS]
            digests = {each.group: budget_digest(limit, each.group) for each in eldest}
        budgets = read_budgets(self._statements, set(digests.values()))[0] if digests else {}

        def open_since(tally: StatusTally) -> Micros | None:
            if limit is not None and tally.group in digests:
                return budgets[digests[tally.group]].open_since(limit)
            return None if tally.status is Status.PARKED and tally.jobs else 0

        return open_since

    def _unleased(self) -> list[Any]:
        """Each task's name as it is stored, its pending and failed jobs, and whether any is due."""

        def count(condition: str, limit: str = ":limit") -> str:
            rows = self._in_order("found", "task", condition, limit)
            return f"(SELECT count(*) FROM (SELECT 1 {rows}) AS few)"

        statements, state = self._statements, self._statements.listed_state
        pending, failed = (count(f"{state} = '{each}'") for each in ("pending", "failed"))
        return statements.query(
            f"{task_names(statements.listed_name)},"
            f" tasks (found, task) AS ({statements.whole_names})"
            f" SELECT task, {pending}, {failed}, {count(self._is_due(), '1')} FROM tasks",
            **self._values,
        )

    def _in_order(self, indexed: str, name: str, condition: str, limit: str) -> str:
        """The first of a task's rows in one state. The order keeps the query to that index."""
        return (
            f"FROM aiodefer_jobs WHERE {self._statements.listed_name} = {indexed} AND name = {name}"
            f" AND {condition} AND {IS_UNLEASED} ORDER BY due_at, id LIMIT {limit}"
        )

    def _is_due(self) -> str:
        return f"{self._statements.listed_state} = 'pending' AND due_at <= :now"

    def _due(self, name: str) -> list[Answer[list[Any]]]:
        """The members of the tallies of one task's due jobs."""
        statements, since = self._statements, self._statements.waits_until
        rows = self._in_order(statements.indexed(":name"), ":name", self._is_due(), ":limit")
        counted = f"""SELECT {STATUS}, CASE WHEN :has_limit THEN limit_group END, count(*),
            {earliest("visible_at", self._may_be_late)}, {earliest("due_at")}
            FROM (SELECT {statements.columns("none")} {rows}) AS due GROUP BY 1, 2"""
        # The next two keep the lateness exact beyond the jobs that are counted.
        first_of_priority = f"""FROM {statements.jobs_by("waiting")}
            WHERE {statements.listed_name} = {statements.indexed(":name")} AND name = :name
            AND priority = level AND {is_time(since)} AND {since} <= :now AND {IS_UNLEASED}
            AND {self._may_be_late} ORDER BY {since}, id LIMIT 1"""
        ready = f"""WITH levels (level) AS (VALUES {_PRIORITIES})
            SELECT {STATUS}, limit_group, 0, CAST(visible_at AS bigint)
            {statements.for_each("levels", "aiodefer_jobs", "id", first_of_priority)}"""
        # A waitlist that is due says since when its group has had room, if it still has.
        parked = f"""SELECT '{Status.PARKED}', limit_group, 0,
            CAST(CASE WHEN visible_at > due_at THEN visible_at ELSE due_at END AS bigint)
            FROM aiodefer_waitlists WHERE task = :task AND visible_at <= :now
            AND {is_time("due_at")} AND (SELECT 1 FROM aiodefer_jobs
                WHERE budget = digest AND {self._may_be_late} LIMIT 1) = 1
            ORDER BY visible_at LIMIT {_MAX_GROUPS}"""
        own = {"name": name, "task": task_digest(name), "has_limit": name in self._limits}
        return [statements.ask(sql, **self._values, **own) for sql in (counted, ready, parked)]

    def _leased(self) -> Iterator[tuple[str, StatusTally]]:
        may_be_taken = f"visible_at <= :now AND NOT is_paused AND {self._may_be_late}"
        found = self._statements.query(
            f"SELECT name, {STATUS}, count(*), {earliest('visible_at', may_be_taken)},"
            f" {earliest('started_at', 'visible_at > :now')}"
            f" FROM aiodefer_jobs WHERE {self._statements.is_leased} GROUP BY 1, 2",
            **self._values,
        )
        for name, status, jobs, lapsed_at, started_at in found:
            yield (
                as_text(name),
                StatusTally(Status(status), None, jobs, lapsed_at, None, started_at),
            )

    def _failing(self) -> list[tuple[str, int]]:
        # This bound is on all tasks together, so a low one would let one task hide another.
        failing = f"SELECT name FROM aiodefer_jobs WHERE {IS_FAILING} ORDER BY id LIMIT {MAX_COUNT}"
        found = self._statements.query(
            f"SELECT name, count(*) FROM ({failing}) AS failing GROUP BY name"
        )
        return [(as_text(name), count) for name, count in found]


def _to_note(row: Row) -> SeriesNote:
    return SeriesNote(row.id, row.name, row.key, to_datetime(row.due_at), row.last_error)

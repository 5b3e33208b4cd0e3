"""Counting each task's jobs, at a cost that a limit bounds whatever the store holds."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

from aiodefer._clock import Clock
from aiodefer._policy.limit import MAX_PRIORITY
from aiodefer._policy.timescales import Micros, span, to_datetime
from aiodefer.durable._rules.figures import MAX_COUNT, SeriesNote, StoreFigures, TaskFigures
from aiodefer.durable._rules.limits import task_digest
from aiodefer.durable._rules.row import Row, row_from_columns

from .base import Store
from .indexes import JobIndexes
from .paused_tasks import paused_names
from .statements import IS_UNLEASED, Statements
from .transactions import read_now
from .workers import as_text, find_orphans, is_time, live_workers

# A task's name as it is stored, and some members of its `TaskFigures`.
_Part: TypeAlias = tuple[object, dict[str, Any]]

_MAX_NOTES = 100
_PRIORITIES = ", ".join(f"({each})" for each in range(-MAX_PRIORITY, MAX_PRIORITY + 1))

# `last_error` is that of the last attempt. Once a slot has had one, only the history can tell
# how the slot before it ended. Without that, a series that retries would seem to keep recovering.
_IS_FAILING = """series IS NOT NULL AND last_error IS NOT NULL AND last_error <> '[interrupted]'
    AND state IN ('pending', 'running')
    AND (attempts = CASE state WHEN 'running' THEN 1 ELSE 0 END OR 'failed' = (
        SELECT outcome FROM aiodefer_runs AS run WHERE job_id = aiodefer_jobs.id
        AND run.slot_at <> coalesce(aiodefer_jobs.run_now_at, aiodefer_jobs.slot_at)
        ORDER BY job_id DESC, run.token DESC LIMIT 1))"""


def read_figures(store: Store, clock: Clock | None, limit: int = MAX_COUNT) -> StoreFigures:
    with store.transaction(write=False) as statements:
        return _Census(statements, read_now(statements, clock), limit).figures()


def failing_ids(statements: Statements, limit: int) -> list[int]:
    """Of the first series whose last slot failed."""
    statements.avoid_sorting()
    return [id for (id,) in statements.query(_first_failing("id", limit))]


def _first_failing(columns: str, limit: int) -> str:
    return f"SELECT {columns} FROM aiodefer_jobs WHERE {_IS_FAILING} ORDER BY id LIMIT {limit:d}"


class _Census:
    """The statements of one look. On PostgreSQL a job that moves meanwhile may count twice."""

    def __init__(self, statements: Statements, now: Micros, limit: int) -> None:
        self._statements = statements
        self._now = now
        self._limit = limit
        self._indexes = JobIndexes(statements)
        self._orphans = find_orphans(statements, now)
        ids = ", ".join(f"{row.id:d}" for row in self._orphans)
        self._is_wanted = f"id NOT IN ({ids})" if ids else "true"

    def figures(self) -> StoreFigures:
        workers = live_workers(self._statements, self._indexes, self._now)
        served = Counter(name for worker in workers for name in worker.tasks)
        parts: list[_Part] = [
            *((name, {"workers": count}) for name, count in served.items()),
            *((name, {"paused": True}) for name in paused_names(self._statements)),
            *((row.name, {"orphans": 1}) for row in self._orphans),
            *self._unleased(),
            *self._leased(),
            *self._failing(),
        ]
        members: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, part in parts:
            members[as_text(name)].update(part)
        return StoreFigures(
            now=to_datetime(self._now),
            limit=self._limit,
            tasks=[self._to_task(name, **members[name]) for name in sorted(members)],
            workers=workers,
            orphans=list(map(_to_note, self._orphans)),
            failing=list(map(_to_note, self._failing_rows())),
        )

    def _to_task(
        self, name: str, waited_for: float = 0.0, lapsed_for: float = 0.0, **members: Any
    ) -> TaskFigures:
        failed = members.get("failed", 0) + members.get("failing_series", 0)
        members["failed"] = min(failed, self._limit)
        if members.get("paused"):
            members.update(due_paused=members.get("due", 0), due_held=0, held_for=0.0)
            return TaskFigures(name, **members)
        return TaskFigures(name, lateness=max(waited_for, lapsed_for), **members)

    def _unleased(self) -> Iterator[_Part]:
        def count(condition: str, limit: int) -> str:
            rows = self._in_order("found", "task", condition, limit)
            return f"(SELECT count(*) FROM (SELECT 1 {rows}) AS few)"

        counts = (
            count(f"{self._indexes.state} = 'pending'", self._limit),
            count(f"{self._indexes.state} = 'failed'", self._limit),
            count(self._is_due(), 1),
        )
        found = self._statements.query(
            f"{self._tasks()} SELECT task, {', '.join(counts)} FROM tasks"
        )
        for name, pending, failed, has_due in found:
            if pending or failed:
                yield name, {"pending": pending, "failed": failed}
            if has_due and as_text(name) == name:  # No worker claims a job whose name is damaged.
                yield name, self._due(name)
                times = self._first_claimable(name), self._first_with_room(name)
                yield name, {"waited_for": max(map(self._since, times))}

    def _tasks(self) -> str:
        """Defines `tasks`: each name as it is indexed, at one probe each, and in full."""
        in_full = "SELECT found, found FROM names WHERE found IS NOT NULL"
        if not self._indexes.is_sqlite:
            in_full += (
                " AND length(found) < 500 UNION ALL SELECT found, name FROM names, LATERAL ("
                f"SELECT DISTINCT name FROM aiodefer_jobs WHERE {self._indexes.name} = found"
                f" AND {IS_UNLEASED}) AS long WHERE length(found) = 500"
            )
        return f"{self._indexes.with_names()}, tasks (found, task) AS ({in_full})"

    def _in_order(self, indexed: str, name: str, condition: str, limit: int) -> str:
        """The first of a task's rows in one state. The order keeps it to that index."""
        return (
            f"FROM aiodefer_jobs WHERE {self._indexes.name} = {indexed} AND name = {name}"
            f" AND {condition} AND {IS_UNLEASED} ORDER BY due_at, id LIMIT {limit:d}"
        )

    def _is_due(self) -> str:
        return f"{self._indexes.state} = 'pending' AND due_at <= {self._now:d}"

    def _due(self, name: str) -> dict[str, Any]:
        rows = self._in_order(self._statements.indexed("?"), "?", self._is_due(), self._limit)
        is_held = f"NOT is_paused AND coalesce(visible_at > {self._now:d}, true)"
        [(due, paused, held, held_since)] = self._statements.query(
            "SELECT count(*), count(CASE WHEN is_paused AND visible_at IS NULL THEN 1 END),"
            f" count(CASE WHEN {is_held} THEN 1 END),"
            f" min(CASE WHEN {is_held} AND {is_time('due_at')} THEN due_at END)"
            f" FROM (SELECT due_at, visible_at, is_paused {rows}) AS due",
            *(name, name),
        )
        held_for = self._since(held_since)
        return {"due": due, "due_paused": paused, "due_held": held, "held_for": held_for}

    def _first_claimable(self, name: str) -> Micros | None:
        since = self._indexes.waits_until
        [(first,)] = self._statements.query(
            f"WITH priorities (wanted) AS (VALUES {_PRIORITIES}) SELECT min(("
            f"SELECT visible_at FROM {self._indexes.jobs_by('waiting')}"
            f" WHERE {self._indexes.name} = {self._statements.indexed('?')} AND name = ?"
            f" AND priority = wanted AND {is_time(since)} AND {IS_UNLEASED} AND {self._is_wanted}"
            f" ORDER BY {since}, id LIMIT 1)) FROM priorities",
            *(name, name),
        )
        return None if first is None else int(first)

    def _first_with_room(self, name: str) -> Micros | None:
        """Since when a parked row's limit has had room. A worker would have started it."""
        [(first,)] = self._statements.query(
            "SELECT min(CASE WHEN visible_at > due_at THEN visible_at ELSE due_at END)"
            f" FROM aiodefer_waitlists WHERE task = ? AND visible_at <= {self._now:d}"
            f" AND {is_time('due_at')} AND (SELECT 1 FROM aiodefer_jobs"
            f" WHERE budget = digest AND {self._is_wanted} LIMIT 1) = 1",
            task_digest(name),
        )
        return None if first is None else int(first)

    def _leased(self) -> Iterator[_Part]:
        has_lapsed = f"{is_time('visible_at')} AND visible_at <= {self._now:d}"
        found = self._statements.query(
            "SELECT name, count(CASE state WHEN 'running' THEN 1 END),"
            f" count(CASE WHEN state = 'running' AND {has_lapsed} THEN 1 END),"
            f" min(CASE WHEN {has_lapsed} AND NOT is_paused AND {self._is_wanted}"
            " THEN visible_at END),"
            f" min(CASE WHEN NOT ({has_lapsed}) AND {is_time('started_at')} THEN started_at END)"
            f" FROM aiodefer_jobs WHERE {self._indexes.is_leased} GROUP BY name"
        )
        for name, running, lapsed, lapsed_at, started_at in found:
            yield name, {"running": running, "running_for": self._since(started_at)}
            yield name, {"lapsed": lapsed, "lapsed_for": self._since(lapsed_at)}

    def _failing(self) -> Iterator[_Part]:
        # This bound is on all tasks together, so a low one would let one task hide another.
        failing = _first_failing("name", MAX_COUNT)
        found = self._statements.query(
            f"SELECT name, count(*) FROM ({failing}) AS failing GROUP BY name"
        )
        return ((name, {"failing_series": count}) for name, count in found)

    def _failing_rows(self) -> Iterator[Row]:
        columns = ", ".join("''" if each == "args" else each for each in Row._fields)
        return map(row_from_columns, self._statements.query(_first_failing(columns, _MAX_NOTES)))

    def _since(self, moment: Micros | None) -> float:
        return 0.0 if moment is None else max(0, self._now - moment) / span(1)


def _to_note(row: Row) -> SeriesNote:
    return SeriesNote(row.id, row.name, row.key, to_datetime(row.due_at), row.last_error)

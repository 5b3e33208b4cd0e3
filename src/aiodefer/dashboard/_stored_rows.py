"""A store's rows as the pages show them, each with the reasons why it waits."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress

from aiodefer._checks import show
from aiodefer._policy import Recurring
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.runs import RunRow
from aiodefer.durable._rules.series import trigger_of
from aiodefer.durable._store import survey
from aiodefer.durable._store.listing import JobFilter
from aiodefer.durable._store.paused_tasks import paused_names
from aiodefer.durable._store.statements import Statements
from aiodefer.durable._store.survey import BEFORE_ALL_IDS
from aiodefer.durable._tasks import TaskRegistry

from ._views import JobView, Reason, RunView, describe_limit


class RowViewer:
    """For one transaction, on the store's thread.

    Args:
        served: The tasks that some live worker claims.
    """

    def __init__(
        self, statements: Statements, now: Micros, tasks: TaskRegistry, served: Collection[str]
    ) -> None:
        self._statements = statements
        self._now = now
        self._tasks = tasks
        self._served = served
        self._paused = paused_names(statements)

    def view(self, row: Row, *, is_whole: bool) -> JobView:
        trigger = known_trigger(row, self._tasks)
        return JobView(
            id=row.id,
            name=row.name,
            key=row.key,
            tag=row.tag,
            state=row.state,
            args=_show_args(row.args, is_whole=is_whole),
            due_at=row.due_at,
            attempts=row.attempts,
            error=row.last_error,
            priority=row.priority,
            trigger=row.series if trigger is None else show(trigger),
            is_paused=row.is_paused,
            started_at=row.started_at if row.is_leased else None,
            worker=row.worker if row.is_leased else None,
            has_lapsed=row.is_leased and (row.visible_at or 0) <= self._now,
            reasons=list(self._reasons(row)) if row.state == "pending" else (),
        )

    def _reasons(self, row: Row) -> Iterator[Reason]:
        if row.awaits_resume:
            yield Reason("paused")
        if row.name in self._paused:
            yield Reason("task")
        if row.due_at > self._now:
            yield Reason("time", row.due_at)
        if row.name not in self._served:
            yield Reason("unserved")
        if row.visible_at is not None:
            return
        holders: list[Row] = []
        if row.key is not None:
            live = JobFilter(("pending", "running", "cancelled"))
            first = survey.ids_of_key(self._statements, row.key, live, BEFORE_ALL_IDS, 2)
            others = survey.preview_rows(self._statements, [id for id in first if id != row.id])
            # A failed job that is retried can be older than a cancelled run that has its key.
            holders = [each for each in others if each.id < row.id or each.is_leased]
        if holders:
            yield Reason("key", job_id=holders[0].id, detail=holders[0].state)
        elif row.budget is not None:
            task = self._tasks.by_name.get(row.name)
            limit = None if task is None or task.limit is None else describe_limit(task.limit)
            yield Reason("limit", detail=limit, group=row.limit_group)


def known_trigger(row: Row, tasks: TaskRegistry) -> Recurring | None:
    if row.series is not None:
        with suppress(Exception):  # It is damaged, or is code that only the workers have.
            return trigger_of(row, tasks.triggers)
    return None


def _show_args(args: str, *, is_whole: bool) -> str:
    """A preview may have been cut short, and so be no JSON."""
    indent, between = (2, "\n") if is_whole else (None, ", ")
    try:
        values = json.loads(args)
        return between.join(
            json.dumps(each, indent=indent, ensure_ascii=False) for each in values[:]
        )
    except (ValueError, TypeError, KeyError, RecursionError):
        return args.removeprefix("[")


def to_run_view(run: RunRow) -> RunView:
    return RunView(
        job_id=run.job_id,
        name=run.name,
        key=run.key,
        attempt=run.attempt,
        outcome=run.outcome,
        ended_at=run.ended_at,
        duration=None if run.started_at is None else run.ended_at - run.started_at,
        cursor=run.position,
        worker=run.worker,
        error=run.error,
        traceback=run.traceback,
        result=run.result,
    )

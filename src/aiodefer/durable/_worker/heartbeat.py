"""When a worker announces itself. Like the worker it never waits, and it is no part of a turn."""

import os
import secrets
import socket
from collections.abc import Callable, Collection
from functools import cache, partial
from importlib import metadata
from logging import DEBUG, WARNING
from math import inf

from aiodefer._clock import to_clock
from aiodefer._log import logger
from aiodefer._policy import Limit
from aiodefer._policy.timescales import Micros, seconds_to_micros
from aiodefer.durable._rules.row import Row, to_storable
from aiodefer.durable._store import announcements
from aiodefer.durable._store.base import Store, StoreError
from aiodefer.durable._store.reads.workers import declared_rows, find_orphans
from aiodefer.durable._store.sql import MAX_INTEGER, to_json
from aiodefer.durable._store.thread import Call, StoreThread
from aiodefer.durable._tasks import RegisteredTask, TaskRegistry

from .settings import WorkerSettings

# An announcement lasts for a lease, within these bounds, and is renewed after a third of that.
_SHORTEST, _LONGEST = 3.0, 30.0
_FIRST_TIMEOUT = 2.0


class Heartbeat:
    """Keeps one worker's row alive, on the store's thread.

    Args:
        claimed: Gives the tasks that the worker claims.
    """

    def __init__(
        self,
        thread: StoreThread,
        settings: WorkerSettings,
        tasks: TaskRegistry,
        claimed: Callable[[], Collection[RegisteredTask]],
    ) -> None:
        self._host = to_storable(socket.gethostname())
        self.worker_id = f"{self._host}:{os.getpid()}:{secrets.token_hex(3)}"
        self._thread = thread
        self._settings = settings
        self._lasts = min(max(settings.lease, _SHORTEST), _LONGEST)
        self._tasks = tasks
        self._claimed = claimed
        self._due_at = -inf  # On the worker's clock.
        self._task_count = 0
        self._call: Call[None] | None = None
        self._has_ended = False
        # The rest belongs to the store's thread.
        self._started_at: Micros | None = None
        self._marked: frozenset[str] | None = None
        self._failures = 0
        # Series that this worker could run and does not declare, and has not yet warned of.
        self._undeclared: set[int] = set()

    async def begin(self) -> None:
        """Once the series are declared. A store that is locked must not fail the start."""
        beat = self._next_beat(to_clock(self._settings.clock).monotonic(), 0)
        try:
            await self._thread.call(beat, _FIRST_TIMEOUT)
        except StoreError:
            self._due_at = -inf

    def begin_again(self) -> None:
        """For a store that has replaced the old one, and again once the series are in it."""
        self._thread.call_later(self._forget_marks)  # Behind a beat that is on its way.
        self._call, self._due_at = None, -inf

    def step(self, now: float, running: int) -> float:
        """Returns when it is next due, by the worker's clock."""
        if self._has_ended:
            return inf
        has_new_task = len(self._tasks.by_name) != self._task_count
        if now >= self._due_at or has_new_task:
            beat = self._next_beat(now, running)
            # A beat that is on its way can stand for this one, unless it lacks a task.
            if has_new_task or self._call is None or self._call.is_done:
                self._call = Call(partial(self._try, beat))
                self._thread.submit(self._call)
        return self._due_at

    def end(self, *, is_store_up: bool) -> None:
        """A stop must not wait for a store that is down. The row then ages out."""
        self._has_ended = True
        if is_store_up:
            self._thread.call_later(partial(announcements.remove_worker, id=self.worker_id))

    def _next_beat(self, now: float, running: int) -> Callable[[Store], None]:
        self._due_at, self._task_count = now + self._lasts / 3, len(self._tasks.by_name)
        series = frozenset(each.name for each in self._tasks.declarations)
        tasks = {task.name: task.limit for task in self._claimed()}
        return partial(self._beat, tasks=tasks, series=series, running=running)

    def _forget_marks(self, store: Store) -> None:
        self._marked = None

    def _try(self, beat: Callable[[Store], None], store: Store) -> None:
        try:
            beat(store)
        except Exception as error:
            self._failures += 1
            # Once it has cost the worker its place in the list. A turn reports an outage.
            level = WARNING if self._failures == 3 else DEBUG
            logger.log(level, "The worker cannot announce itself, and passes for dead: %s", error)
        else:
            self._failures = 0

    def _beat(
        self, store: Store, tasks: dict[str, Limit | None], series: frozenset[str], running: int
    ) -> None:
        with store.transaction() as statements:
            now = statements.now()()
            self._started_at = now if self._started_at is None else self._started_at
            has_new_series = series != self._marked
            announcements.announce_tasks(statements, tasks, series if has_new_series else (), now)
            if has_new_series:
                announcements.forget_dead_workers(statements, now)
            if self._marked is None:
                others = declared_rows(statements, besides=series)
                self._undeclared = {row.id for row in others if row.name in self._tasks.by_name}
            announcement = announcements.Announcement(
                id=self.worker_id,
                host=self._host,
                pid=os.getpid(),
                version=_version(),
                tasks=to_json(sorted(tasks)),
                series=to_json(sorted(series)),
                running=running,
                max_concurrency=min(self._settings.max_concurrency, MAX_INTEGER),
                started_at=self._started_at,
                seen_at=now,
                expires_at=now + seconds_to_micros(self._lasts),
            )
            announcements.announce_worker(statements, announcement)
            # In a rolling deploy, a series is orphaned only when the last old worker has gone.
            orphans = find_orphans(statements, now) if self._undeclared else []
        self._marked = series
        for row in orphans:
            if row.id in self._undeclared:
                self._undeclared.remove(row.id)
                _warn_of_orphan(row)


def _warn_of_orphan(row: Row) -> None:
    logger.warning(
        "stored %s is a series that no live worker declares any more, and it goes on running; "
        "end it with `await jobs.cancel(%r)` or `aiodefer cancel URL KEY`, or declare it again",
        row.subject,
        row.key,
        extra=row.subject.extra,
    )


@cache
def _version() -> str:
    try:
        return metadata.version("aiodefer")
    except metadata.PackageNotFoundError:  # Vendored, or frozen without its metadata.
        return "unknown"

"""Announces a worker at intervals, apart from its turns and without waiting for the store."""

import os
import secrets
import socket
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from logging import DEBUG, WARNING
from math import inf

from aiodefer._clock import to_clock
from aiodefer._log import logger
from aiodefer._policy import Limit
from aiodefer._policy.timescales import Micros, seconds_to_micros
from aiodefer.durable._rules.row import to_storable
from aiodefer.durable._store import announcements
from aiodefer.durable._store.base import Store, StoreError
from aiodefer.durable._store.reads.workers import declared_rows, find_orphans
from aiodefer.durable._store.sql import MAX_INTEGER, to_json
from aiodefer.durable._store.thread import Call, StoreThread
from aiodefer.durable._tasks import TaskRegistry

from .settings import WorkerSettings

# An announcement lasts for a lease, within these bounds, and is renewed after a third of that.
_SHORTEST, _LONGEST = 3.0, 30.0
_FIRST_TIMEOUT = 2.0
_ORPHANED = (
    "stored %s is a series that no live worker declares any more, and it goes on running; "
    "end it with `await jobs.cancel(%r)` or `aiodefer cancel URL KEY`, or declare it again"
)


class Heartbeat:
    """Keeps one worker's row alive, on the store's thread."""

    def __init__(self, thread: StoreThread, settings: WorkerSettings, tasks: TaskRegistry) -> None:
        self._host = to_storable(socket.gethostname())
        self.worker_id = f"{self._host}:{os.getpid()}:{secrets.token_hex(3)}"
        self._thread = thread
        self._settings = settings
        self._duration = min(max(settings.lease, _SHORTEST), _LONGEST)
        self._tasks = tasks
        self._due_at = -inf  # On the worker's clock.
        self._task_count = 0
        self._call: Call[None] | None = None
        self._has_ended = False
        # The rest belongs to the store's thread.
        self._started_at: Micros | None = None
        self._announced_series: frozenset[str] | None = None
        self._failures = 0
        # Series that this worker could run and does not declare, and has not yet warned of.
        self._undeclared: set[int] = set()

    async def begin(self) -> None:
        """Announce the worker, once its series are declared. A locked store fails no start."""
        beat = self._next_beat(to_clock(self._settings.clock).monotonic(), 0)
        try:
            await self._thread.call(beat, _FIRST_TIMEOUT)
        except StoreError:
            self._due_at = -inf

    def begin_again(self) -> None:
        """Announce everything afresh, because the store was replaced or the series redeclared."""
        self._thread.call_later(self._forget_announced_series)  # Behind a beat that is on its way.
        self._call, self._due_at = None, -inf

    def step(self, now: float, running: int) -> float:
        """Announce the worker if that is due.

        Returns when it is next due, by the worker's clock.
        """
        if self._has_ended:
            return inf
        has_new_task = len(self._tasks.by_name) != self._task_count
        if now >= self._due_at or has_new_task:
            beat = self._next_beat(now, running)
            # A beat that is on its way can stand for this one, unless it lacks a task.
            if has_new_task or self.is_idle():
                self._call = Call(partial(self._try_beat, beat))
                self._thread.submit(self._call)
        return self._due_at

    def is_idle(self) -> bool:
        return self._call is None or self._call.is_done

    def end(self, *, is_store_up: bool) -> None:
        """Stop announcing, and delete the worker's row. If the store is down, the row ages out."""
        self._has_ended = True
        if is_store_up:
            self._thread.call_later(partial(announcements.remove_worker, id=self.worker_id))

    def _next_beat(self, now: float, running: int) -> Callable[[Store], None]:
        self._due_at, self._task_count = now + self._duration / 3, len(self._tasks.by_name)
        series = frozenset(each.name for each in self._tasks.declarations)
        tasks = {task.name: task.limit for task in self._tasks.in_queues(self._settings.queues)}
        return partial(self._beat, tasks=tasks, series=series, running=running)

    def _forget_announced_series(self, store: Store) -> None:
        self._announced_series = None

    def _try_beat(self, beat: Callable[[Store], None], store: Store) -> None:
        try:
            beat(store)
        except Exception as error:
            self._failures += 1
            # Warn only when the worker's row has expired, since a turn reports an outage.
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
            has_new_series = series != self._announced_series
            announcements.announce_tasks(statements, tasks, series if has_new_series else (), now)
            if has_new_series:
                announcements.forget_dead_workers(statements, now)
            if self._announced_series is None:
                others = declared_rows(statements, besides=series)
                self._undeclared = {row.id for row in others if row.name in self._tasks.by_name}
            announcements.announce_worker(
                statements,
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
                expires_at=now + seconds_to_micros(self._duration),
            )
            # In a rolling deploy, a series is orphaned only when the last old worker has gone.
            orphans = find_orphans(statements, now) if self._undeclared else []
        self._announced_series = series
        for row in orphans:
            if row.id in self._undeclared:
                self._undeclared.remove(row.id)
                logger.warning(_ORPHANED, row.subject, row.key)


@cache
def _version() -> str:
    try:
        return metadata.version("aiodefer")
    except metadata.PackageNotFoundError:  # Vendored, or frozen without its metadata.
        return "unknown"

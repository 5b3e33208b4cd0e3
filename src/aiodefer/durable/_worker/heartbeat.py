"""When a worker announces itself. Like the worker it never waits, and it is no part of a turn."""

import os
import secrets
import socket
from collections.abc import Callable, Collection
from functools import cache, partial
from importlib import metadata
from logging import DEBUG, WARNING
from math import inf

from aiodefer._clock import Clock, to_clock
from aiodefer._log import logger
from aiodefer._policy.timescales import Micros, span
from aiodefer.durable._rules.row import Row, to_storable
from aiodefer.durable._store import workers
from aiodefer.durable._store.base import Store, StoreError
from aiodefer.durable._store.statements import Statements
from aiodefer.durable._store.thread import Call, StoreThread
from aiodefer.durable._store.transactions import read_now
from aiodefer.durable._tasks import RegisteredTask, TaskRegistry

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
        clock: Clock | None,
        lease: float,
        tasks: TaskRegistry,
        claimed: Callable[[], Collection[RegisteredTask]],
    ) -> None:
        self._host = to_storable(socket.gethostname())
        self.worker_id = f"{self._host}:{os.getpid()}:{secrets.token_hex(3)}"
        self._thread = thread
        self._clock = clock
        self._lasts = min(max(lease, _SHORTEST), _LONGEST)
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
        beat = self._next_beat(to_clock(self._clock).monotonic(), 0)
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
        if now >= self._due_at or len(self._tasks.by_name) != self._task_count:
            beat = self._next_beat(now, running)
            if self._call is None or self._call.is_done:
                self._call = Call(partial(self._try, beat))
                self._thread.submit(self._call)
        return self._due_at

    def end(self, *, is_store_up: bool) -> None:
        """A stop must not wait for a store that is down. The row then ages out."""
        self._has_ended = True
        if is_store_up:
            self._thread.call_later(partial(workers.remove_worker, id=self.worker_id))

    def _next_beat(self, now: float, running: int) -> Callable[[Store], None]:
        self._due_at, self._task_count = now + self._lasts / 3, len(self._tasks.by_name)
        series = frozenset(each.name for each in self._tasks.declarations)
        tasks = [task.name for task in self._claimed()]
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
        self, store: Store, tasks: Collection[str], series: frozenset[str], running: int
    ) -> None:
        with store.transaction() as statements:
            now = read_now(statements, self._clock)
            self._started_at = now if self._started_at is None else self._started_at
            if series != self._marked:
                self._mark(statements, series, now)
            announcement = workers.Announcement(
                *(self.worker_id, self._host, os.getpid(), _version(), tasks, series, running),
                *(self._started_at, span(self._lasts)),
            )
            workers.announce_worker(statements, announcement, now)
            # In a rolling deploy, a series is orphaned only when the last old worker has gone.
            orphans = workers.find_orphans(statements, now) if self._undeclared else []
        self._marked = series
        for row in orphans:
            if row.id in self._undeclared:
                self._undeclared.remove(row.id)
                _warn_of_orphan(row)

    def _mark(self, statements: Statements, series: frozenset[str], now: Micros) -> None:
        workers.mark_declared(statements, series, now)
        workers.forget_dead_workers(statements, now)
        if self._marked is None:
            others = workers.declared_rows(statements, besides=series)
            self._undeclared = {row.id for row in others if row.name in self._tasks.by_name}


def _warn_of_orphan(row: Row) -> None:
    logger.warning(
        "stored %s is a series that no live worker declares any more, and it goes on running; "
        "end it with `await jobs.cancel(%r)` or `aiodefer cancel URL KEY`, or declare it again",
        *(row.subject, row.key),
        extra=row.subject.extra,
    )


@cache
def _version() -> str:
    try:
        return metadata.version("aiodefer")
    except metadata.PackageNotFoundError:  # Vendored, or frozen without its metadata.
        return "unknown"

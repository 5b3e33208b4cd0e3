"""A job for each item of an iterable, with only a window of them alive at a time."""

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
)
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from contextvars import copy_context
from time import perf_counter
from types import TracebackType
from typing import Any, Generic, Self, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from ._callbacks import fatal_part, is_fatal
from ._checks import show
from ._log import logger
from ._loop.session import GRACE
from ._runtime import Signal, Task, new_host
from ._scope import may_wait
from ._state.job import Job
from ._state.roster import Roster
from ._state.states import FAILED

T = TypeVar("T")
Item = TypeVar("Item")

Pairs: TypeAlias = AbstractAsyncContextManager[AsyncIterator[tuple[Item, Job[T]]]]

# The real seconds for which a map may read items and give pairs before other tasks get a turn.
_TIME_SLICE = 0.002


class Map(Generic[Item]):
    """The block of `Scheduler.map`, and the iterator of its pairs.

    The consumer's own task reads a sync iterable, whenever it asks for a pair. An async one may
    block while pairs are ready, so a `_Feeder` reads it.
    """

    def __init__(
        self,
        roster: Roster,
        schedule: Callable[[Item], Awaitable[Job[Any]]],
        items: Iterable[Item] | AsyncIterable[Item],
        window: int,
    ) -> None:
        assert roster.ended is not None
        self.roster = roster
        self._ended = roster.ended
        self._schedule = schedule
        self._is_async = isinstance(items, AsyncIterable)
        self._items = _iterator_of(items)
        self._window = window
        self._begun: dict[Job[Any], Item] = {}  # The items that are read and not yet given.
        self._feeder: _Feeder[Item] | None = None
        self._turn_due = 0.0
        self._is_exhausted = False
        self._error: Exception | None = None  # What ended the reading, until it is raised.

    async def __aenter__(self) -> Self:
        self.roster.open("map")
        self._turn_due = perf_counter() + _TIME_SLICE
        if self._is_async:
            self._feeder = _Feeder(self, self._items)
            await self._feeder.start()
        try:
            await self._fill()
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.roster.interrupt()
        self.roster.table.waiters.notify(self.roster)  # Another task may be waiting for a pair.
        try:
            if self._feeder is not None:
                await self._feeder.stop()
        finally:
            self._log_unseen()
        if not self.roster.is_idle() and may_wait(error):
            await self.roster.wait_until_idle(GRACE)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Item, Job[Any]]:
        # Nothing suspends once a pair is taken, so a cancellation of this call loses none.
        await self.share_loop()
        while True:
            if not self.roster.was_opened or self.roster.is_closed:
                raise RuntimeError(
                    "a map gives its pairs only inside its block; write `async with "
                    "scheduler.map(...) as finished:`, and `async for` over `finished` in there"
                )
            await self._fill()
            if self._ended:
                job = self._ended.popleft()
                if self._feeder is not None:
                    self._feeder.wake()
                return self._begun.pop(job), job
            if self._is_exhausted and not self._begun:
                error, self._error = self._error, None
                raise StopAsyncIteration if error is None else error
            await self.roster.table.waiters.wait(self.roster, self._has_news)

    def has_room(self) -> bool:
        return len(self._begun) < self._window

    async def begin(self, item: Item) -> None:
        self._begun[await self._schedule(item)] = item

    def end_reading(self, error: Exception | None) -> None:
        self._is_exhausted, self._error = True, error
        self.roster.table.waiters.notify(self.roster)

    async def share_loop(self) -> None:
        if perf_counter() > self._turn_due:
            await anyio.lowlevel.checkpoint()
            self._turn_due = perf_counter() + _TIME_SLICE

    def _can_fill(self) -> bool:
        is_over = self._is_exhausted or self.roster.is_closed
        return not (self._is_async or is_over) and self.has_room()

    async def _fill(self) -> None:
        while self._can_fill():
            try:
                await self.begin(next(self._items))
            except Exception as error:
                self.end_reading(None if isinstance(error, StopIteration) else error)
            await self.share_loop()

    def _has_news(self) -> bool:
        is_over = self.roster.is_closed or (self._is_exhausted and not self._begun)
        return is_over or bool(self._ended) or self._can_fill()

    def _log_unseen(self) -> None:
        for job in self._ended:
            if job.state is FAILED:
                subject = job._subject()
                logger.error("%s failed", subject, exc_info=job._error)
        if self._error is not None:
            logger.error("a map was left before its loop raised this error", exc_info=self._error)
        self._ended.clear()
        self._begun.clear()
        self._error = None


class _Feeder(Generic[Item]):
    """Reads an async iterable into a map, in one task from the first item to the last.

    A generator may hold a cancel scope across its `yield`, so that task also closes it. A read is
    cancelled only when the map's block is left.
    """

    def __init__(self, target: Map[Item], items: AsyncIterator[Item]) -> None:
        self._map = target
        self._items = items
        self._host = new_host()
        self._task: Task | None = None
        self._room = Signal()
        self._done = Signal()
        self._is_in_read = False

    async def start(self) -> None:
        context = copy_context()

        async def spawn() -> None:
            self._task = self._host.spawn(self._run, self._items, context, "aiodefer map")
            self._host.if_cancelled_early(self._task, self._done.set)

        # A loop that is exiting may cancel either task before its first step.
        await self._host.open(spawn, lambda: self._done.set() if self._task is None else None)

    def wake(self) -> None:
        self._room.set()

    async def stop(self) -> None:
        self.wake()
        if self._is_in_read and self._task is not None:
            self._host.cancel(self._task)
        try:
            with anyio.CancelScope(shield=True):
                await self._done.wait()
        finally:
            await self._host.close()

    async def _run(self, items: AsyncIterator[Item]) -> None:
        error = None
        try:
            async with aclosing(items) if isinstance(items, AsyncGenerator) else nullcontext():
                await self._read(items)
        except StopAsyncIteration:
            pass
        except Exception as raised:
            error = raised
        except BaseException as raised:
            if is_fatal(raised):
                self._host.propagate(fatal_part(raised))
            elif not self._map.roster.is_closed:
                # Raised as it is, a stray cancellation would look like the consumer's own.
                error = RuntimeError(f"the items of a map raised {show(raised)}")
                error.__cause__ = raised
        self._map.end_reading(error)
        self._done.set()

    async def _read(self, items: AsyncIterator[Item]) -> None:
        while not self._map.roster.is_closed:
            if not self._map.has_room():
                self._room = Signal()
                await self._room.wait()
                continue
            self._is_in_read = True
            try:
                item = await anext(items)
            finally:
                self._is_in_read = False
            if not self._map.roster.is_closed:
                await self._map.begin(item)
                await self._map.share_loop()


def _iterator_of(items: Iterable[object] | AsyncIterable[object]) -> Any:
    try:
        return aiter(items) if isinstance(items, AsyncIterable) else iter(items)
    except TypeError as error:
        raise TypeError(
            f"items must be an iterable or an async iterable, not {show(items)}; pass, for "
            "example, a list, or what a generator function returns when it is called"
        ) from error

"""From the object that a caller passes as `connection` to its transaction."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiodefer._clock import Clock
from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.requests import Cancel, Enqueue, InTurn
from aiodefer.durable._store.base import StoreError
from aiodefer.durable._store.sqlite import SqliteStore
from aiodefer.durable._store.thread import StoreThread

from .base import CallerTransaction, another_database
from .drivers import to_link
from .postgres import Location, PostgresTransaction, locate
from .sqlite import SqliteTransaction


class Borrower:
    """Makes requests through callers' connections. Its methods can be called from any thread.

    Args:
        thread: Asked where a PostgreSQL store is: at first, and when a connection disagrees.
    """

    def __init__(
        self, thread: StoreThread, clock: Clock | None, on_news: Callable[[Micros], None]
    ) -> None:
        self._thread = thread
        self._clock = clock
        self._on_news = on_news
        self._location: Location | None = None

    async def prepare(self) -> None:
        """Ask now, since callers' transactions may later hold all of a pooler's connections."""
        if not isinstance(self._thread.store, SqliteStore):
            await self._locate(is_blocking=False)

    async def call(
        self, request: Enqueue | Cancel, connection: object, *, is_blocking: bool = False
    ) -> Any:
        async with self.join(connection, is_blocking=is_blocking) as transaction:
            answers = await transaction.apply(InTurn(requests=[request]))
        if answers.refusal is not None:
            raise answers.refusal
        return answers.results[0]

    def call_blocking(self, request: Enqueue | Cancel, connection: object) -> Any:
        try:
            self.call(request, connection, is_blocking=True).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("a sync connection has suspended")

    @asynccontextmanager
    async def join(
        self, connection: object, *, is_blocking: bool = False
    ) -> AsyncIterator[CallerTransaction]:
        link, store = await to_link(connection, is_blocking=is_blocking), self._thread.store
        transaction: CallerTransaction
        if isinstance(store, SqliteStore) != (link.database == "SQLite"):
            raise another_database(store.label, f"a {link.database} database")
        if isinstance(store, SqliteStore):
            transaction = await SqliteTransaction.join(link, store, self._clock)
        else:
            transaction = await PostgresTransaction.join(
                *(link, store, self._clock, self._location),
                locate_again=lambda: self._locate_for_caller(is_blocking=is_blocking),
            )
        yield transaction
        if transaction.news is not None:
            self._on_news(transaction.news)

    async def _locate_for_caller(self, *, is_blocking: bool) -> Location:
        try:
            return await self._locate(is_blocking=is_blocking)
        except StoreError as error:
            raise StoreError(
                f"{error} (a first call with `connection` needs one of aiodefer's own too; if open "
                "transactions can fill a pooler, start the scheduler or make such a call at boot)"
            ) from None

    async def _locate(self, *, is_blocking: bool) -> Location:
        thread = self._thread
        self._location = thread.call_blocking(locate) if is_blocking else await thread.call(locate)
        return self._location

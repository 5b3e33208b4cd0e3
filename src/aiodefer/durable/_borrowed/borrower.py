"""Turns the object that a caller passes as `connection` into a `CallerTransaction`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiodefer.durable._rules.entries import Request
from aiodefer.durable._rules.requests import RequestBatch
from aiodefer.durable._store.thread import StoreThread

from .base import CallerTransaction, Joiner, another_database
from .drivers import to_link
from .postgres import PostgresJoiner
from .sqlite import SqliteJoiner

_JOINERS: dict[str, type[Joiner]] = {"SQLite": SqliteJoiner, "PostgreSQL": PostgresJoiner}


class Borrower:
    """Makes requests through callers' connections. Its methods can be called from any thread."""

    def __init__(self, writer: StoreThread, reader: StoreThread) -> None:
        self._store = writer.store
        self._joiner = _JOINERS[writer.store.database](writer, reader)
        self.prepare = self._joiner.prepare

    async def call(self, request: Request, connection: object, *, is_blocking: bool = False) -> Any:
        async with self.join(connection, is_blocking=is_blocking) as transaction:
            answers = await transaction.apply(RequestBatch(requests=[request]))
        if answers.refusal is not None:
            raise answers.refusal
        return answers.results[0]

    def call_blocking(self, request: Request, connection: object) -> Any:
        try:
            self.call(request, connection, is_blocking=True).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("a sync connection has suspended")

    @asynccontextmanager
    async def join(
        self, connection: object, *, is_blocking: bool = False
    ) -> AsyncIterator[CallerTransaction]:
        link, store = await to_link(connection, is_blocking=is_blocking), self._store
        if link.database != store.database:
            raise another_database(store.label, f"a {link.database} database")
        transaction = await self._joiner.join(link, is_blocking=is_blocking)
        yield transaction
        if transaction.wake_at is not None:
            store.on_wake(transaction.wake_at)

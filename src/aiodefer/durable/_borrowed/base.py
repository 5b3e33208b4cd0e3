"""What can be done inside a caller's transaction, whichever the database."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio

from aiodefer._policy.timescales import Micros, soonest
from aiodefer.durable._rules.entries import Request
from aiodefer.durable._rules.requests import Answers, Enqueue, RequestBatch
from aiodefer.durable._store.base import PATIENCE, Store
from aiodefer.durable._store.thread import StoreThread

from .drivers import Link, to_link

# The savepoint lets a call that fails leave nothing, though its caller goes on to commit.
_SAVEPOINT = "SAVEPOINT aiodefer_many"


class CallerTransaction(ABC):
    """A caller's open transaction, as one call of the API uses it. The call never ends it.

    Attributes:
        now: The time of the call.
        wake_at: When this process's worker should look for what was stored, if that is of any use.
    """

    def __init__(self, link: Link, now: Micros, store: Store) -> None:
        self.now = now
        self.wake_at: Micros | None = None
        self._link = link
        self._store = store

    @abstractmethod
    async def apply(self, change: RequestBatch) -> Answers:
        """Carry out the requests.

        If one is refused, the requests before it may have been stored.
        """

    @abstractmethod
    async def copy(
        self, request: Enqueue, payloads: Sequence[str], groups: Sequence[str | None] = ()
    ) -> object:
        """Store a job for each of `payloads`, as the keyless `request` asks, in its own group."""

    @asynccontextmanager
    async def all_or_nothing(self) -> AsyncIterator[None]:
        """Undo the block's writes if the block fails, with a savepoint.

        A success leaves the savepoint for the caller's commit to release, because a cancellation
        could land in a RELEASE of ours, and then there would be no way back.
        """
        link = self._link
        if not link.is_in_transaction():
            raise ValueError(
                "connection commits each statement by itself, so the jobs could not be stored all "
                "or none; begin a transaction on it first, or leave connection out"
            )
        await link.execute(_SAVEPOINT)
        try:
            yield
        except BaseException:
            # If this fails, so has the transaction, and the first error says why.
            with anyio.move_on_after(PATIENCE, shield=True), suppress(Exception):
                await link.execute(f"ROLLBACK TO {_SAVEPOINT}")
                await link.execute(f"RELEASE {_SAVEPOINT}")
            raise

    def _note(self, visible_at: Micros | None) -> None:
        self.wake_at = soonest((self.wake_at, visible_at))


class Borrower(ABC):
    """Makes one scheduler's requests through callers' connections, from any thread."""

    def __init__(self, writer: StoreThread, reader: StoreThread) -> None:
        self._writer = writer
        self._reader = reader

    async def prepare(self) -> None:  # noqa: B027
        """Do at a scheduler's start what a first call would have to."""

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
        """Turn the object that a caller passes as `connection` into its open transaction."""
        link, store = await to_link(connection, is_blocking=is_blocking), self._writer.store
        if link.database != store.database:
            raise another_database(store.label, f"a {link.database} database")
        transaction = await self._join(link, is_blocking=is_blocking)
        yield transaction
        if transaction.wake_at is not None:
            store.on_wake(transaction.wake_at)

    @abstractmethod
    async def _join(self, link: Link, *, is_blocking: bool) -> CallerTransaction: ...


def another_database(label: str, found: str) -> ValueError:
    return ValueError(
        f"connection leads to {found}, but the store is at {label}, and a transaction cannot span "
        "two databases; keep the store in the database of your data, or leave connection out"
    )

"""What can be done inside a caller's transaction, whichever the database."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio

from aiodefer._policy.timescales import Micros
from aiodefer.durable._rules.requests import Answers, Enqueue, RequestBatch
from aiodefer.durable._store.base import PATIENCE
from aiodefer.durable._store.thread import StoreThread

from .drivers import Link

# The savepoint lets a call that fails leave nothing, though its caller goes on to commit.
_SAVEPOINT = "SAVEPOINT aiodefer_many"


class CallerTransaction(ABC):
    """A caller's open transaction, as one call of the API uses it. The call never ends it.

    Attributes:
        now: The time of the call.
        wake_at: When this process's worker should look for what was stored, if that is of any use.
    """

    def __init__(self, link: Link, now: Micros) -> None:
        self.now = now
        self.wake_at: Micros | None = None
        self._link = link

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
        if visible_at is not None:
            self.wake_at = visible_at if self.wake_at is None else min(self.wake_at, visible_at)


class Joiner(ABC):
    """One database's way into callers' transactions, for one scheduler."""

    def __init__(self, writer: StoreThread, reader: StoreThread) -> None:
        self._writer = writer
        self._reader = reader

    async def prepare(self) -> None:  # noqa: B027
        """Do at a scheduler's start what a first call would have to."""

    @abstractmethod
    async def join(self, link: Link, *, is_blocking: bool) -> CallerTransaction: ...


def another_database(label: str, found: str) -> ValueError:
    return ValueError(
        f"connection leads to {found}, but the store is at {label}, and a transaction cannot span "
        "two databases; keep the store in the database of your data, or leave connection out"
    )

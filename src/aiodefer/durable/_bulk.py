"""`schedule_many`: any number of rows, a chunk at a time."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Protocol, Self

import anyio.lowlevel

from aiodefer._checks import show
from aiodefer._clock import Clock
from aiodefer._errors import KeyConflictError
from aiodefer._policy.timescales import Micros

from ._codec import Codec
from ._rules.requests import Answers, Enqueue, InTurn
from ._store.base import Store, StoreError
from ._store.copies import insert_copies
from ._store.thread import StoreThread
from ._store.transactions import commit_changes, read_now
from ._tasks import check_text

_MAX_COPIES = 5000
_MAX_KEYS = 500  # Each takes a lock.
_MAX_CHARACTERS = 2_000_000
# For how many seconds the rows may keep the loop to themselves.
_SLICE = 0.002


class Destination(Protocol):
    now: Micros

    async def apply(self, change: InTurn) -> Answers: ...

    async def copy(self, request: Enqueue, payloads: Sequence[str]) -> object: ...


class OwnCommits:
    """Gives each chunk a commit of its own, so that other callers' commits pass between them."""

    def __init__(
        self,
        thread: StoreThread,
        clock: Clock | None,
        on_news: Callable[[Micros], None],
        now: Micros,
    ) -> None:
        self.now = now
        self._thread = thread
        self._clock = clock
        self._on_news = on_news

    @classmethod
    async def begin(
        cls, thread: StoreThread, clock: Clock | None, on_news: Callable[[Micros], None]
    ) -> Self:
        def look(store: Store) -> Micros:
            with store.transaction(write=False) as statements:
                return read_now(statements, clock)

        return cls(thread, clock, on_news, await thread.call(look))

    async def apply(self, change: InTurn) -> Answers:
        def commit(store: Store) -> Answers:
            answers: list[Answers]
            answers, news = commit_changes(store, self._clock, [change])
            if news is not None:
                self._on_news(news)
            return answers[0]

        return await self._thread.call(commit)

    async def copy(self, request: Enqueue, payloads: Sequence[str]) -> None:
        def commit(store: Store) -> None:
            with store.transaction() as statements:
                news = insert_copies(statements, self._clock, request, payloads)
            self._on_news(news)

        await self._thread.call(commit)


class Bulk:
    """One call of `schedule_many`.

    Args:
        pattern: The request of every row, but for its arguments and what `key_of` gives.
    """

    def __init__(
        self,
        pattern: Enqueue,
        codec: Codec,
        rows: Iterable[Sequence[Any]],
        key_of: Callable[..., str] | None,
    ) -> None:
        if key_of is not None and not callable(key_of):
            raise TypeError(
                f"key must be a function of a row's arguments, not {show(key_of)}; write, for "
                "example, key=lambda order_id: f'order:{order_id}'"
            )
        if not isinstance(rows, Iterable):
            raise TypeError(
                f"rows must be an iterable of argument tuples, not {show(rows)}; pass a list or "
                "a generator, and an async one's rows a batch at a time"
            )
        self._pattern = pattern
        self._codec = codec
        self._rows: Iterator[Sequence[Any]] = iter(rows)
        self._key_of = key_of
        self._passed = 0  # Rows that were stored, or that kept their key's job.
        self._stored = 0

    async def store(self, destination: Destination, *, is_atomic: bool) -> int:
        """Returns how many jobs it stored. Unless it `is_atomic`, all before a bad row are."""
        pattern = replace(self._pattern, called_at=destination.now)
        while True:
            payloads, keys, error = await self._read_chunk()
            if payloads and not (error and is_atomic):
                try:
                    error = await self._write_chunk(destination, pattern, payloads, keys) or error
                except StoreError as failure:
                    self._fail(failure, self._passed, len(payloads), is_atomic)
            elif error:
                self._passed += len(payloads)
            if error is not None:
                self._fail(error, self._passed, 1, is_atomic)
            if not payloads:
                return self._stored

    async def _read_chunk(self) -> tuple[list[str], list[str], Exception | None]:
        """The arguments and keys of the next rows, and the error of the one after, if any."""
        payloads: list[str] = []
        keys: list[str] = []
        limit = _MAX_COPIES if self._pattern.key is None else _MAX_KEYS
        characters, pause_at = 0, time.monotonic() + _SLICE
        try:
            for row in self._rows:
                args = row if type(row) is tuple else _to_arguments(row)
                payload = self._codec.encode(args)
                if self._key_of is not None:
                    check_text(key := self._key_of(*args), "the key")
                    keys.append(key)
                payloads.append(payload)
                characters += len(payload)
                if len(payloads) == limit or characters >= _MAX_CHARACTERS:
                    break
                if time.monotonic() > pause_at:
                    await anyio.lowlevel.checkpoint()
                    pause_at = time.monotonic() + _SLICE
        except Exception as error:
            return payloads, keys, error
        return payloads, keys, None

    async def _write_chunk(
        self, destination: Destination, pattern: Enqueue, payloads: list[str], keys: list[str]
    ) -> KeyConflictError | None:
        if pattern.key is None:
            await destination.copy(pattern, payloads)
            passed, kept, refusal = len(payloads), 0, None
        else:
            pairs = zip(payloads, keys or [pattern.key] * len(payloads), strict=True)
            requests = [replace(pattern, args=args, key=key) for args, key in pairs]
            results, kept, refusal = await destination.apply(InTurn(requests=requests))
            passed = len(results)
        self._passed += passed
        self._stored += passed - kept
        return refusal

    def _fail(self, error: Exception, index: int, count: int, is_atomic: bool) -> NoReturn:
        place = f"the row at index {index}"
        if count > 1:
            place = f"the rows at indexes {index} to {index + count - 1}"
        stored = "no job is stored" if is_atomic else f"{self._stored} earlier job(s) are stored"
        summary = f"schedule_many stopped at {place}, and {stored}"
        if type(error) in (TypeError, ValueError, KeyConflictError, StoreError):
            error.args = (f"{summary}: {error}",)
        else:  # The rows' own, or the key function's, whose `args` may have a meaning.
            error.add_note(summary)
        raise error


def _to_arguments(row: object) -> tuple[Any, ...]:
    if isinstance(row, str | bytes | bytearray) or not isinstance(row, Sequence):
        raise TypeError(
            f"each row must be a tuple of the task's arguments, not {show(row)}; for one "
            "argument write (value,)"
        )
    return tuple(row)

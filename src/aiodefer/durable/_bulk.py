"""`schedule_many`: any number of rows, a chunk at a time."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import anyio.lowlevel

from aiodefer._checks import show
from aiodefer._errors import KeyConflictError
from aiodefer._policy.timescales import Micros

from ._calls import BoundTask
from ._checks import check_text
from ._rules.limits import dump_group
from ._rules.requests import Answers, Enqueue, RequestBatch
from ._store.base import Store, StoreError
from ._store.thread import StoreThread
from ._store.transactions import commit_changes, insert_copies

_MAX_COPIES = 5000
_MAX_KEYS = 500  # Each takes a lock.
_MAX_CHARACTERS = 2_000_000
# For how many seconds the rows may keep the loop to themselves.
_SLICE = 0.002


class Destination(Protocol):
    now: Micros

    async def apply(self, change: RequestBatch) -> Answers: ...

    async def copy(
        self, request: Enqueue, payloads: Sequence[str], groups: Sequence[str | None] = ()
    ) -> object: ...


class OwnCommits:
    """Gives each chunk a commit of its own, so that other callers' commits pass between them."""

    def __init__(self, thread: StoreThread, now: Micros) -> None:
        self.now = now
        self._thread = thread

    async def apply(self, change: RequestBatch) -> Answers:
        answers: list[Answers] = await self._thread.call(partial(commit_changes, changes=[change]))
        return answers[0]

    async def copy(
        self, request: Enqueue, payloads: Sequence[str], groups: Sequence[str | None] = ()
    ) -> None:
        def commit(store: Store) -> None:
            with store.transaction() as statements:
                insert_copies(statements, request, payloads, groups)

        await self._thread.call(commit)


class _Chunk(NamedTuple):
    """The rows for one write. A member is empty if its value is the same for all rows."""

    payloads: list[str]
    keys: list[str]
    groups: list[str | None]


@dataclass(repr=False)
class Bulk:
    """One call of `schedule_many`.

    Args:
        _pattern: The request of every row, but for its arguments, its group and any key of its own.
    """

    _pattern: Enqueue
    _bound: BoundTask
    _rows: Iterable[Sequence[Any]]
    _key_of: Callable[..., str] | None
    _passed: int = 0  # Rows that were stored, or that kept their key's job.
    _stored: int = 0

    def __post_init__(self) -> None:
        if self._key_of is not None and not callable(self._key_of):
            raise TypeError(
                f"key must be a function of a row's arguments, not {show(self._key_of)}; write, "
                "for example, key=lambda order_id: f'order:{order_id}'"
            )
        if not isinstance(self._rows, Iterable):
            raise TypeError(
                f"rows must be an iterable of argument tuples, not {show(self._rows)}; pass a list "
                "or a generator, and an async one's rows a batch at a time"
            )
        self._rows = iter(self._rows)  # So that each chunk goes on where the last one ended.

    async def store(self, destination: Destination, *, is_atomic: bool) -> int:
        """Store the rows' jobs, and return how many.

        Unless `is_atomic`, the jobs before a bad row stay stored.
        """
        pattern = replace(self._pattern, called_at=destination.now)
        while True:
            chunk, error = await self._read_chunk()
            payloads = chunk.payloads
            if payloads and not (error and is_atomic):
                try:
                    error = await self._write_chunk(destination, pattern, chunk) or error
                except StoreError as failure:
                    self._fail(failure, self._passed, len(payloads), is_atomic)
            elif error:
                self._passed += len(payloads)
            if error is not None:
                self._fail(error, self._passed, 1, is_atomic)
            if not payloads:
                return self._stored

    async def _read_chunk(self) -> tuple[_Chunk, Exception | None]:
        """The next rows, and the error of the one after, if any."""
        payloads, keys, groups = chunk = _Chunk([], [], [])
        limit = _MAX_COPIES if self._pattern.key is None else _MAX_KEYS
        characters, pause_at = 0, time.monotonic() + _SLICE
        try:
            for row in self._rows:
                args = row if type(row) is tuple else to_arguments(row)
                payload = self._bound.encode(args)
                if self._key_of is not None:
                    check_text(key := self._key_of(*args), "the key")
                if self._bound.task.limit is not None:
                    groups.append(dump_group(self._bound.task.limit, args))
                if self._key_of is not None:  # Only now, when nothing can refuse the row.
                    keys.append(key)
                payloads.append(payload)
                characters += len(payload)
                if len(payloads) == limit or characters >= _MAX_CHARACTERS:
                    break
                if time.monotonic() > pause_at:
                    await anyio.lowlevel.checkpoint()
                    pause_at = time.monotonic() + _SLICE
        except Exception as error:
            return chunk, error
        return chunk, None

    async def _write_chunk(
        self, destination: Destination, pattern: Enqueue, chunk: _Chunk
    ) -> KeyConflictError | None:
        payloads, keys, groups = chunk
        if pattern.key is None:
            await destination.copy(pattern, payloads, groups)
            passed, kept, refusal = len(payloads), 0, None
        else:
            count = len(payloads)
            rows = zip(
                payloads, keys or [pattern.key] * count, groups or [None] * count, strict=True
            )
            requests = [
                replace(pattern, args=args, key=key, limit_group=group) for args, key, group in rows
            ]
            results, kept, refusal = await destination.apply(RequestBatch(requests=requests))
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


def to_arguments(row: object) -> tuple[Any, ...]:
    if isinstance(row, str | bytes | bytearray) or not isinstance(row, Sequence):
        raise TypeError(
            f"each row must be a tuple of the task's arguments, not {show(row)}; for one "
            "argument write (value,)"
        )
    return tuple(row)

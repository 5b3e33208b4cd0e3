"""From a call that stores or cancels jobs to a commit: aiodefer's own, or the caller's."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ._bulk import Bulk, OwnCommits
from ._lifetime import Lifetime
from ._rules.requests import Cancel, Change, Enqueue
from ._tasks import CallOptions, TaskRegistry, check_flag, check_sought_key


class Producer:
    def __init__(self, lifetime: Lifetime, tasks: TaskRegistry) -> None:
        self._lifetime = lifetime
        self._tasks = tasks
        # Tracing middleware notes where a job comes from, for the worker that will run it.
        self._note_origin: Callable[[], str | None] | None = None
        for each in lifetime.settings.middleware:
            self._note_origin = getattr(each, "_note_origin", self._note_origin)

    def to_enqueue(
        self,
        when: object,
        task: Callable[..., Any],
        args: tuple[Any, ...] | None,
        options: CallOptions,
    ) -> Enqueue:
        trace = None if self._note_origin is None else self._note_origin()
        return self._tasks.to_enqueue(when, task, args, options, trace)

    async def send(self, request: Enqueue | Cancel, connection: object) -> Any:
        if connection is None:
            return await self._lifetime.writer.call(request)
        return await self._lifetime.borrower.call(request, connection)

    def send_blocking(self, request: Enqueue | Cancel, connection: object) -> Any:
        if connection is None:
            change: Change[Any] = request
            return self._lifetime.writer.call_blocking(change)
        return self._lifetime.borrower.call_blocking(request, connection)

    async def send_many(
        self,
        pattern: Enqueue,
        rows: Iterable[Sequence[Any]],
        key_of: Callable[..., str] | None,
        connection: object,
    ) -> int:
        lifetime = self._lifetime
        bulk = Bulk(pattern, self._tasks.by_name[pattern.name], rows, key_of)
        if connection is None:
            own = await OwnCommits.begin(lifetime.writer, lifetime.settings.clock, lifetime.hear)
            return await bulk.store(own, is_atomic=False)
        async with lifetime.borrower.join(connection) as transaction, transaction.all_or_nothing():
            return await bulk.store(transaction, is_atomic=True)


def to_cancel(key: str, interrupt: bool) -> Cancel:
    check_sought_key(key)
    return Cancel(key=key, interrupt=check_flag(interrupt, "interrupt"))

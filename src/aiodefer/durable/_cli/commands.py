"""The subcommands that look at a store or change one job. None creates or upgrades a store."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiodefer.durable._rules.row import RowState
from aiodefer.durable._rules.runs import RunOutcome, StoredRun
from aiodefer.durable._scheduler import DurableScheduler

from .errors import CommandError
from .output import print_jobs, print_json, print_runs

T = TypeVar("T")

_ALL_STATES: tuple[RowState, ...] = ("pending", "running", "failed", "cancelled")


def jobs(url: str, schema: str | None, state: RowState | None, limit: int, as_json: bool) -> None:
    states = _ALL_STATES if state is None else (state,)
    found = _ask(url, schema, lambda store: store._list(states, limit + 1))
    _show(found, limit, print_json if as_json else print_jobs)


def history(
    url: str,
    schema: str | None,
    name: str | None,
    key: str | None,
    outcome: RunOutcome | None,
    limit: int,
    as_json: bool,
) -> None:
    async def list_runs(store: DurableScheduler) -> list[StoredRun]:
        if store._writer.store.is_old:
            raise CommandError(
                "only aiodefer 0.1 has used this store, and it keeps no history; run "
                "`aiodefer migrate`, and upgrade the workers"
            )
        return await store.history(name=name, key=key, outcome=outcome, limit=limit + 1)

    _show(_ask(url, schema, list_runs), limit, print_json if as_json else print_runs)


def retry(url: str, schema: str | None, id: int) -> None:
    if not _ask(url, schema, lambda store: store.retry(id)):
        raise CommandError(
            f"there is no failed job with id {id}; list them with jobs --state failed"
        )
    print(f"Job {id} is pending again.")


def cancel(url: str, schema: str | None, key: str) -> None:
    async def cancel_or_explain(store: DurableScheduler) -> None:
        if await store.cancel(key):
            return
        if (job := await store.get(key)) is not None:
            raise CommandError(f"job {job.id} is already running; it goes on, without retries")
        raise CommandError(
            f"no pending job has the key {key!r}; cancel takes a key, and delete an id"
        )

    _ask(url, schema, cancel_or_explain)
    print(f"Cancelled {key!r}.")


def delete(url: str, schema: str | None, id: int) -> None:
    if not _ask(url, schema, lambda store: store.delete(id)):
        raise CommandError(
            f"there is no pending, running or failed job with id {id}; list the ids with jobs"
        )
    print(f"Deleted job {id}.")


def _show(found: list[T], limit: int, show: Callable[[list[T]], None]) -> None:
    show(found[:limit])
    if len(found) > limit:
        print(f"Only the first {limit} are shown; --limit shows more.", file=sys.stderr)


def _ask(url: str, schema: str | None, question: Callable[[DurableScheduler], Awaitable[T]]) -> T:
    async def ask() -> T:
        store = DurableScheduler(url, worker=False, schema=schema, migrate=False)
        for thread in (store._writer, store._reader):
            thread.store.is_for_command = True
        async with store:
            return await question(store)

    return asyncio.run(ask())

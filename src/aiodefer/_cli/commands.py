"""The subcommands that look at a store or change its jobs. None creates or upgrades a store."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiodefer.durable import DurableScheduler
from aiodefer.durable._admin import RowState, RunOutcome, to_filter

from .errors import CommandError
from .output import print_jobs, print_json, print_runs

T = TypeVar("T")

_ALL_STATES: tuple[RowState, ...] = ("pending", "running", "failed", "cancelled")


def jobs(
    url: str,
    schema: str | None,
    state: RowState | None,
    name: str | None,
    tag: str | None,
    limit: int,
    as_json: bool,
) -> None:
    wanted = to_filter(_ALL_STATES if state is None else (state,), name, tag)
    found = ask(url, schema, lambda store: store._admin.page(wanted, None, limit + 1))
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
    found = ask(
        url,
        schema,
        lambda store: store.history(name=name, key=key, outcome=outcome, limit=limit + 1),
        old_store_lacks="keeps no history",
    )
    _show(found, limit, print_json if as_json else print_runs)


def pause(url: str, schema: str | None, key: str | None, task: str | None) -> None:
    async def pause_or_explain(store: DurableScheduler) -> None:
        if task is not None:
            await store.pause_task(task)
            if not (
                await store.jobs(name=task, limit=1) or await store.history(name=task, limit=1)
            ):
                print(f"The store has no job or run of {task!r}; check the name.", file=sys.stderr)
        elif key is not None and not await store.pause(key):
            raise _no_such_key(key)

    ask(url, schema, pause_or_explain, old_store_lacks="knows no pauses")
    print(f"Paused {key!r}." if task is None else f"Paused the task {task!r}.")


def resume(url: str, schema: str | None, key: str | None, task: str | None) -> None:
    async def resume_or_explain(store: DurableScheduler) -> str:
        if task is None:
            assert key is not None
            if not await store.resume(key):
                raise _no_such_key(key)
            await _warn_if_task_is_paused(store, key)
            return f"Resumed {key!r}."
        was_paused = task in await store._admin.paused_tasks()
        await store.resume_task(task)
        if was_paused:
            return f"Resumed the task {task!r}."
        return f"The task {task!r} was not paused. `aiodefer stats` shows those that are."

    print(ask(url, schema, resume_or_explain, old_store_lacks="knows no pauses"))


def run_now(url: str, schema: str | None, key: str) -> None:
    async def run_or_explain(store: DurableScheduler) -> None:
        if await store.run_now(key):
            return await _warn_if_task_is_paused(store, key)
        if (job := await store.get(key)) is not None:
            if job.state == "pending":
                raise CommandError(
                    f"job {job.id} already has a run that waits to start or to be retried; "
                    "stats shows whether its task is paused or lacks a worker"
                )
            raise CommandError(f"job {job.id} has a run that is unfinished; wait for its end")
        raise _no_such_key(key)

    ask(url, schema, run_or_explain, old_store_lacks="cannot be asked for a run")
    print(f"{key!r} is due now.")


def retry(
    url: str,
    schema: str | None,
    id: int | None,
    name: str | None,
    tag: str | None,
    spread: float | None,
) -> None:
    if id is None:
        count = ask(
            url, schema, lambda store: store.retry_all(name=name, tag=tag, spread=spread or 0)
        )
        print(f"{count} job(s) are pending again.")
    elif ask(url, schema, lambda store: store.retry(id)):
        print(f"Job {id} is pending again.")
    else:
        raise CommandError(
            f"there is no failed job with id {id}; list them with jobs --state failed"
        )


def cancel(url: str, schema: str | None, key: str, interrupt: bool) -> None:
    async def cancel_or_explain(store: DurableScheduler) -> None:
        if await store.cancel(key, interrupt=interrupt):
            return
        if (job := await store.get(key)) is not None:
            raise CommandError(
                f"job {job.id} is already running; it goes on, without retries, unless you pass "
                "--interrupt"
            )
        raise CommandError(
            f"no pending job has the key {key!r}; cancel takes a key, and delete an id"
        )

    lack = "cannot interrupt a run" if interrupt else None
    ask(url, schema, cancel_or_explain, old_store_lacks=lack)
    print(f"Cancelled {key!r}.")


def delete(
    url: str,
    schema: str | None,
    id: int | None,
    state: str | None,
    name: str | None,
    tag: str | None,
) -> None:
    if id is None:
        count = ask(
            url, schema, lambda store: store.delete_all(state=state or "", name=name, tag=tag)
        )
        print(f"Deleted {count} job(s).")
    elif ask(url, schema, lambda store: store.delete(id)):
        print(f"Deleted job {id}.")
    else:
        raise CommandError(
            f"there is no pending, running or failed job with id {id}; list the ids with jobs"
        )


async def _warn_if_task_is_paused(store: DurableScheduler, key: str) -> None:
    job = await store.get(key)
    if job is not None and job.name in await store._admin.paused_tasks():
        print(
            f"Its task {job.name!r} is paused, so it will not start; end that with resume --task.",
            file=sys.stderr,
        )


def _no_such_key(key: str) -> CommandError:
    return CommandError(f"no pending or running job has the key {key!r}; list the keys with jobs")


def _show(found: list[T], limit: int, show: Callable[[list[T]], None]) -> None:
    show(found[:limit])
    if len(found) > limit:
        print(f"Only the first {limit} are shown; --limit shows more.", file=sys.stderr)


def ask(
    url: str,
    schema: str | None,
    question: Callable[[DurableScheduler], Awaitable[T]],
    *,
    old_store_lacks: str | None = None,
) -> T:
    async def connect_and_ask() -> T:
        store = DurableScheduler(url, worker=False, schema=schema, migrate=False)
        store._admin.accept_old_store()
        async with store:
            if store._admin.is_from_first_release and old_store_lacks is not None:
                raise CommandError(
                    f"only aiodefer 0.1 has used this store, and it {old_store_lacks}; run "
                    "`aiodefer migrate`, and upgrade the workers"
                )
            return await question(store)

    return asyncio.run(connect_and_ask())

"""The short subcommands. Only `migrate` creates or upgrades a store."""

import asyncio
import json
import logging
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiodefer._checks import show
from aiodefer._errors import AiodeferError
from aiodefer.durable import DurableScheduler
from aiodefer.durable._admin import ALL_STATES, JobFilter, RowState, to_filter

from .output import print_jobs, print_json, print_runs

T = TypeVar("T")

_LIVE: tuple[RowState, ...] = ("pending", "running")
# The waits that `run-now` cannot end.
_REMEDIES = {
    "signal": "a signal, which run-now cannot stand in for; give it one with send",
    "children": "its children, and goes on once they have all ended; stats shows what holds them",
}


class CommandError(AiodeferError):
    """A command could not do what it was asked."""


def on_store(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Give a command the store at its `url` and `schema`, as that is, however old."""

    async def open_and_run(url: str, schema: str | None, **options: object) -> None:
        store = DurableScheduler(url, worker=False, schema=schema, migrate=False)
        store._admin.accept_old_store()
        async with store:
            await command(store, **options)

    return lambda **options: asyncio.run(open_and_run(**options))


def refuse_first_release(store: DurableScheduler, lack: str) -> None:
    if store._admin.lacks("aiodefer_store"):
        raise CommandError(
            f"only aiodefer 0.1 has used this store, and it {lack}; run `aiodefer migrate`, and "
            "upgrade the workers"
        )


def migrate(url: str, schema: str | None, sql: bool) -> None:
    store = DurableScheduler(url, schema=schema)._admin
    if sql:
        print(store.migration_script() or "-- The store is up to date.\n", end="")
        return
    logging.basicConfig(level=logging.INFO, format="%(message)s")  # It says what it waits for.
    has_changed = store.migrate()
    print(f"The store at {store.label} {'is now' if has_changed else 'was already'} up to date.")


@on_store
async def jobs(
    store: DurableScheduler, state: RowState | None, limit: int, as_json: bool, **filters: str
) -> None:
    wanted = to_filter(ALL_STATES if state is None else (state,), **filters)
    found = await store._admin.page(wanted, None, limit + 1)
    _print_first(found, limit, print_json if as_json else print_jobs)


@on_store
async def history(store: DurableScheduler, limit: int, as_json: bool, **filters: Any) -> None:
    refuse_first_release(store, "keeps no history")
    found = await store.history(**filters, limit=limit + 1)
    _print_first(found, limit, print_json if as_json else print_runs)


@on_store
async def pause(store: DurableScheduler, key: str, task: str | None) -> None:
    refuse_first_release(store, "knows no pauses")
    if task is not None:
        await store.pause_task(task)
        if not (await store.jobs(name=task, limit=1) or await store.history(name=task, limit=1)):
            print(f"The store has no job or run of {task!r}; check the name.", file=sys.stderr)
    elif not await store.pause(key):
        raise _no_such_key(key)
    print(f"Paused {key!r}." if task is None else f"Paused the task {task!r}.")


@on_store
async def resume(store: DurableScheduler, key: str, task: str | None) -> None:
    refuse_first_release(store, "knows no pauses")
    if task is None:
        if not await store.resume(key):
            raise _no_such_key(key)
        await _warn_if_task_is_paused(store, key)
        print(f"Resumed {key!r}.")
        return
    was_paused = task in await store._admin.paused_tasks()
    await store.resume_task(task)
    if was_paused:
        print(f"Resumed the task {task!r}.")
    else:
        print(f"The task {task!r} was not paused. `aiodefer stats` shows those that are.")


@on_store
async def run_now(store: DurableScheduler, key: str) -> None:
    refuse_first_release(store, "cannot be asked for a run")
    if await store.run_now(key):
        await _warn_if_task_is_paused(store, key)
        print(f"{key!r} is due now.")
        return
    if not (line := await store._admin.page_in_detail(JobFilter(_LIVE, key=key), None, 1)):
        raise _no_such_key(key)
    job = line[0].row
    if job.waits_for in _REMEDIES:
        raise CommandError(f"job {job.id} waits for {_REMEDIES[job.waits_for]}")
    if job.state == "pending":
        raise CommandError(
            f"job {job.id} already has a run that waits to start or to be retried; "
            "stats shows whether its task is paused or lacks a worker"
        )
    raise CommandError(f"job {job.id} has a run that is unfinished; wait for its end")


@on_store
async def send(store: DurableScheduler, key: str, name: str, text: str | None) -> None:
    try:
        value = None if text is None else json.loads(text)
        json.dumps(value, allow_nan=False)  # Python reads NaN and Infinity, which JSON lacks.
    except (ValueError, RecursionError) as error:
        raise CommandError(
            f"{show(text)} is not JSON ({error}); a string needs its own double quotes, inside "
            """the shell's, as in '"yes"' or '{"by": "ann"}'"""
        ) from None
    if store._admin.lacks("aiodefer_steps"):
        raise CommandError(
            "this store is older than aiodefer 0.3, and takes no signals; run `aiodefer migrate`, "
            "and upgrade the workers"
        )
    if await store.send(key, name, value):
        print(f"Sent {name!r} to {key!r}.")
    elif await store.get(key) is None:
        raise _no_such_key(key)
    else:
        raise CommandError(
            f"the job with the key {key!r} did not take the signal {name!r}: it has one of that "
            "name already, its wait has timed out, or it was cancelled; show lists its steps"
        )


@on_store
async def retry(
    store: DurableScheduler, id: int | None, spread: float | None, **filters: str
) -> None:
    if id is None:
        print(f"{await store.retry_all(**filters, spread=spread or 0)} job(s) are pending again.")
    elif await store.retry(id):
        print(f"Job {id} is pending again.")
    else:
        raise CommandError(
            f"there is no failed job with id {id}; list them with jobs --state failed"
        )


@on_store
async def cancel(store: DurableScheduler, key: str, interrupt: bool) -> None:
    if interrupt:
        refuse_first_release(store, "cannot interrupt a run")
    if await store.cancel(key, interrupt=interrupt):
        print(f"Cancelled {key!r}.")
    elif (job := await store.get(key)) is not None:
        raise CommandError(
            f"job {job.id} is already running; it goes on, without retries, unless you pass "
            "--interrupt"
        )
    else:
        raise CommandError(
            f"no pending job has the key {key!r}; cancel takes a key, and delete an id"
        )


@on_store
async def delete(store: DurableScheduler, id: int | None, **filters: Any) -> None:
    if id is None:
        print(f"Deleted {await store.delete_all(**filters)} job(s).")
    elif await store.delete(id):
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


def _print_first(found: list[T], limit: int, print_all: Callable[[list[T]], None]) -> None:
    print_all(found[:limit])
    if len(found) > limit:
        print(f"Only the first {limit} are shown; --limit shows more.", file=sys.stderr)

"""The subcommands of `aiodefer` that use a store."""

import asyncio
import json
import logging
import os
import pkgutil
import re
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import TypeVar

from aiodefer._errors import AiodeferError

from ._rules.row import StoredJob
from ._scheduler import DurableScheduler

T = TypeVar("T")

_MAX_CELL_WIDTH = 60

logger = logging.getLogger("aiodefer")


class CommandError(AiodeferError):
    """A command could not do what it was asked."""


def _run_worker(options: Namespace) -> None:
    jobs = _import_scheduler(options.target)
    # After the import, so that it does nothing if the application sets up its own logging.
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # The web processes that share this object may well be built with `worker=False`.
    jobs._is_worker = True
    asyncio.run(_work_until_signalled(jobs))


async def _work_until_signalled(jobs: DurableScheduler) -> None:
    loop, signalled = asyncio.get_running_loop(), asyncio.Event()
    numbers = (signal.SIGTERM, signal.SIGINT)

    def on_signal(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
        loop.call_soon_threadsafe(signalled.set)

    for number in numbers:
        if sys.platform == "win32":
            signal.signal(number, on_signal)
        else:
            loop.add_signal_handler(
                number, on_signal
            )  # It wakes the loop, whichever thread is hit.
    async with jobs:
        logger.info("Started %r", jobs)
        await signalled.wait()
        logger.info("Draining")
    logger.info("Stopped")


def _import_scheduler(target: str) -> DurableScheduler:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", target):
        raise CommandError(
            "worker takes MODULE:ATTRIBUTE, not a path or a URL; write myapp.tasks:jobs for the "
            "DurableScheduler called jobs in myapp/tasks.py"
        )
    sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(target)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.name == "<module>" for frame in frames):
            traceback.print_exc()  # It failed inside the application's own code.
        raise CommandError(
            f"cannot load {target}: {error}; check the name, and run this from the directory "
            "where the module can be imported"
        ) from None
    if not isinstance(found, DurableScheduler):
        raise CommandError(
            f"{target} is a {type(found).__name__}, not a DurableScheduler; name the object "
            "whose @task decorators declare your tasks"
        )
    return found


def _ask(url: str, question: Callable[[DurableScheduler], Awaitable[T]]) -> T:
    async def ask() -> T:
        async with DurableScheduler._on_existing_store(url) as jobs:
            return await question(jobs)

    return asyncio.run(ask())


def _list_jobs(options: Namespace) -> None:
    found = _ask(options.url, lambda jobs: jobs.jobs(options.state, options.limit + 1))
    shown = found[: options.limit]
    if options.json:
        print(json.dumps([asdict(job) | {"due_at": job.due_at.isoformat()} for job in shown]))
    else:
        _print_table(shown)
    if len(found) > len(shown):
        print(f"Only the first {len(shown)} are shown; --limit shows more.", file=sys.stderr)


def _print_table(jobs: list[StoredJob]) -> None:
    rows = [["ID", "STATE", "DUE", "ATTEMPTS", "NAME", "KEY", "ARGS", "LAST ERROR"]]
    for job in jobs:
        due_at = job.due_at.isoformat(timespec="seconds").replace("+00:00", "Z")
        args = json.dumps(job.args, ensure_ascii=False)
        cells = job.id, job.state, due_at, job.attempts, job.name, job.key, args, job.last_error
        rows.append([_to_cell(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _to_cell(value: object) -> str:
    """Stored text comes from anywhere, and must not be able to command the terminal."""
    text = "-" if value is None else str(value)[: _MAX_CELL_WIDTH + 1]
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    encoding = sys.stdout.encoding or "ascii"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return text if len(text) <= _MAX_CELL_WIDTH else f"{text[: _MAX_CELL_WIDTH - 3]}..."


def _retry(options: Namespace) -> None:
    if not _ask(options.url, lambda jobs: jobs.retry(options.id)):
        raise CommandError(
            f"there is no failed job with id {options.id}; list them with jobs --state failed"
        )
    print(f"Job {options.id} is pending again.")


def _cancel(options: Namespace) -> None:
    async def cancel(jobs: DurableScheduler) -> None:
        if await jobs.cancel(options.key):
            return
        if (job := await jobs.get(options.key)) is not None:
            raise CommandError(f"job {job.id} is already running; it goes on, without retries")
        raise CommandError(
            f"no pending job has the key {options.key!r}; cancel takes a key, and delete an id"
        )

    _ask(options.url, cancel)
    print(f"Cancelled {options.key!r}.")


def _delete(options: Namespace) -> None:
    if not _ask(options.url, lambda jobs: jobs.delete(options.id)):
        raise CommandError(f"there is no job with id {options.id}; list the ids with jobs")
    print(f"Deleted job {options.id}.")


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "worker": _run_worker,
    "jobs": _list_jobs,
    "retry": _retry,
    "cancel": _cancel,
    "delete": _delete,
}

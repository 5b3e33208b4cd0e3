"""`aiodefer worker`: an application's `DurableScheduler`, run until a signal."""

import asyncio
import inspect
import logging
import os
import pkgutil
import re
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial

import anyio

from aiodefer._log import Subject, logger
from aiodefer.durable import DurableScheduler

from .commands import CommandError

_MAX_NAMED = 10
_POLL_INTERVAL = 0.05
_LIFESPAN_CHECK_INTERVAL = 1.0


def worker(target: str, queues: list[str] | None, concurrency: int | None) -> None:
    found = _load(target)
    # An async factory runs on the worker's loop, to which whatever it opens may be tied.
    with asyncio.Runner() as runner:
        jobs = runner.run(asyncio.wait_for(found, None)) if inspect.isawaitable(found) else found
        if not isinstance(jobs, DurableScheduler):
            raise CommandError(
                f"{target} gives a {type(jobs).__name__}, not a DurableScheduler; name the "
                "scheduler that has your tasks, or a function with no arguments that returns it"
            )
        _prepare(jobs, target, queues, concurrency)
        runner.run(_work_until_signalled(jobs))


def _prepare(
    jobs: DurableScheduler, target: str, queues: list[str] | None, concurrency: int | None
) -> None:
    # After the import, so that it does nothing if the application sets up its own logging.
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    known = jobs._admin.queues
    if not known:
        logger.warning(
            "%s has no tasks, so this worker will run nothing. The modules that declare them were "
            "probably never imported; import them in that module, or list their Tasks in tasks=",
            target,
        )
    if unknown := sorted(set(queues or ()) - known):
        raise CommandError(
            f"no task is in the queue {unknown[0]!r}; the tasks' queues are {sorted(known)}"
        )
    # The web processes that share this object may well be built with `worker=False`.
    jobs._admin.become_worker(queues, concurrency)


async def _work_until_signalled(jobs: DurableScheduler) -> None:
    signalled, starting = asyncio.Event(), anyio.CancelScope()
    _catch_first_signal(signalled.set, starting.cancel)
    async with AsyncExitStack() as started:
        with starting:  # A lifespan may be waiting for a database that is down.
            await started.enter_async_context(jobs)
        if starting.cancelled_caught:
            logger.info("Stopped before it had started")
            return
        logger.info("Started %r", jobs)
        while not (signalled.is_set() or jobs._admin.has_lost_lifespan):
            with anyio.move_on_after(_LIFESPAN_CHECK_INTERVAL):
                await signalled.wait()
        running = jobs._admin.running()
        logger.info("Draining%s", f": waiting for {_name(running)}" if running else "")
    if running := jobs._admin.running():
        logger.warning(
            "Still waiting for %s, which did not end when interrupted; "
            "a second signal ends the process at once",
            _name(running),
        )
        while jobs._admin.running():
            await asyncio.sleep(_POLL_INTERVAL)
    logger.info("Stopped")


def _catch_first_signal(*callbacks: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    numbers = (signal.SIGTERM, signal.SIGINT)

    def on_signal(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
        for callback in callbacks:
            loop.call_soon_threadsafe(callback)

    for number in numbers:
        if sys.platform == "win32":
            signal.signal(number, on_signal)
        else:
            # This wakes the loop, whichever thread is hit.
            loop.add_signal_handler(number, on_signal)


def _name(claims: list[Subject]) -> str:
    names = ", ".join(map(str, claims[:_MAX_NAMED]))
    return names if len(claims) <= _MAX_NAMED else f"{names} and {len(claims) - _MAX_NAMED} more"


def _load(target: str) -> object:
    """What `target` names, or what that returns if it is a function."""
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
    if not (inspect.isroutine(found) or isinstance(found, partial)):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise CommandError(
            f"{target} is not a DurableScheduler, and a function that gives one must take no "
            f"arguments ({error}); name a function that calls it"
        ) from None
    return found()

"""A scheduler that lives as long as an aiohttp application."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

from aiodefer._checks import show
from aiodefer._errors import missing_extra
from aiodefer._log import logger
from aiodefer._scheduler import Scheduler

from ._members import Member, Members, check_members

try:
    from aiohttp import web
except ImportError as error:
    raise missing_extra(__name__, "aiohttp", "aiohttp") from error

if TYPE_CHECKING:
    from aiodefer.durable import DurableScheduler

__all__ = ["get_jobs", "get_scheduler", "setup"]

_MEMBERS = web.AppKey("schedulers", Members)


class _StartupFailedError(Exception):
    """Leaves the schedulers by an exception, so that they cancel rather than drain."""


def setup(app: web.Application, *schedulers: Member) -> None:
    """Start these with the application, and stop them in reverse order.

    They start in their turn among `app.cleanup_ctx`, so call this after adding the contexts that
    jobs use. They drain after the last request has ended, and before any context exits or any
    `on_cleanup` handler runs, whenever those were added.

    Args:
        app: The root application, not yet started.
        schedulers: Each a `Scheduler` or a `DurableScheduler`. Handlers get the first
            `Scheduler`, or a new one if there is none, and the first `DurableScheduler`.
    """
    if not isinstance(app, web.Application):
        raise TypeError(
            f"setup needs an aiohttp Application first, not {show(app)}; "
            "write setup(app) or setup(app, scheduler)"
        )
    if _MEMBERS in app:
        raise RuntimeError(
            f"setup was already called for {app!r}, and an application has one set of "
            "schedulers; pass them all to one call, as in setup(app, scheduler, jobs)"
        )
    if app.on_startup.frozen:
        raise RuntimeError(
            f"{app!r} has been started or mounted, so its start-up cannot change; "
            "call setup(app) before run_app or add_subapp"
        )
    check_members(schedulers, "setup(app, Scheduler())")
    members = Members(schedulers)
    started = AsyncExitStack()

    async def run(app: web.Application) -> AsyncIterator[None]:
        with suppress(_StartupFailedError):
            async with started:
                await started.enter_async_context(members.running())
                yield
                # `drain` has emptied the stack, unless the start-up failed: aiohttp then skips
                # `on_cleanup`, and may already have closed what the jobs use.
                raise _StartupFailedError("the application failed to start")

    async def drain(app: web.Application) -> None:
        try:
            await started.aclose()
        except Exception:
            # Raising would keep aiohttp from running the rest of the application's cleanup.
            logger.exception("a scheduler failed to stop")

    app[_MEMBERS] = members
    app.cleanup_ctx.append(run)
    # `on_shutdown` comes while requests are still in flight, and the contexts exit from a handler
    # that aiohttp puts at the head of this list.
    app.on_cleanup.insert(0, drain)


def get_scheduler(source: web.Request | web.Application) -> Scheduler:
    """The `Scheduler` of a request or of the root application, from `setup` onward.

    Raises:
        RuntimeError: `setup` was not called.
    """
    return _find_members(source, "get_scheduler").scheduler


def get_jobs(source: web.Request | web.Application) -> "DurableScheduler":
    """The first `DurableScheduler` of a request or of the root application, from `setup` onward.

    Raises:
        RuntimeError: `setup` was not called, or was given none.
    """
    return _find_members(source, "get_jobs").find_jobs("setup(app, jobs)")


def _find_members(source: object, caller: str) -> Members:
    if isinstance(source, web.Application):
        members = source.get(_MEMBERS)
    elif isinstance(source, web.Request):
        members = source.config_dict.get(_MEMBERS)
    else:
        raise TypeError(
            f"{caller} needs a request or an application, not {show(source)}; "
            "pass the handler's request"
        )
    if members is None:
        # An app does not know its parent, and `request.app` is the innermost one.
        if_nested = ". If this is a sub-app, pass the request instead"
        raise RuntimeError(
            "this application has no scheduler, because setup(app) never ran for it; call "
            "aiodefer.integrations.aiohttp.setup(app) on the root app before it starts"
            f"{if_nested if isinstance(source, web.Application) else ''}"
        )
    return members

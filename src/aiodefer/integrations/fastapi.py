"""A scheduler that lives as long as a FastAPI or Starlette application."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from aiodefer._checks import show
from aiodefer._errors import missing_extra
from aiodefer._scheduler import Scheduler

from ._members import Member, Members, check_members

try:
    from starlette.applications import Starlette
    from starlette.requests import HTTPConnection
except ImportError as error:
    raise missing_extra(__name__, "FastAPI or Starlette", "fastapi") from error

__all__ = ["JobsDep", "SchedulerDep", "get_jobs", "get_scheduler", "lifespan"]

_STATE_KEY = "aiodefer_members"
_ROUTER_ATTRIBUTE = "aiodefer_schedulers"

if TYPE_CHECKING:
    from aiodefer.durable import DurableScheduler

    _Source: TypeAlias = HTTPConnection | Starlette
else:
    _Source = HTTPConnection  # `Depends(get_scheduler)` reads this, and cannot inject a union.


def lifespan(*schedulers: Member) -> Callable[[Any], AbstractAsyncContextManager[dict[str, Any]]]:
    """Build the `lifespan=` of an application, which starts these and stops them in reverse.

    To nest it in a lifespan of your own, write `async with lifespan(...)(app):` there, inside
    whatever the jobs use. You need not pass on the state that it yields.

    Args:
        schedulers: Each a `Scheduler` or a `DurableScheduler`. Handlers get the first of each
            kind. If there is no `Scheduler`, a new one is made at each start.
    """
    check_members(schedulers, "FastAPI(lifespan=lifespan(Scheduler()))")

    @asynccontextmanager
    async def run(app: Any) -> AsyncIterator[dict[str, Any]]:
        members = Members(schedulers)
        # A mounted app hides `scope["app"]`, and an outer lifespan may withhold our state. The
        # root's router is the one thing that every request still carries.
        router = getattr(app, "router", None)
        running = [] if router is None else vars(router).setdefault(_ROUTER_ATTRIBUTE, [])
        running.append(members)
        try:
            async with members.running():
                yield {"aiodefer_scheduler": members.scheduler, _STATE_KEY: members}
        finally:
            running.remove(members)

    return run


def get_scheduler(source: _Source) -> Scheduler:
    """The `Scheduler` of a request, a websocket or the root application.

    Raises:
        RuntimeError: The application's lifespan is not running.
    """
    return _find_members(source, "get_scheduler").scheduler


def get_jobs(source: _Source) -> "DurableScheduler":
    """The first `DurableScheduler` of a request, a websocket or the root application.

    Raises:
        RuntimeError: The application's lifespan is not running, or was given none.
    """
    return _find_members(source, "get_jobs").find_jobs("FastAPI(lifespan=lifespan(jobs))")


def _find_members(source: object, caller: str) -> Members:
    if isinstance(source, Starlette):
        running, from_state = _running_under(source.router), None
    elif isinstance(source, HTTPConnection):
        nearest = getattr(source.scope.get("app"), "router", None)
        running = _running_under(nearest) or _running_under(source.scope.get("router"))
        from_state = source.scope.get("state", {}).get(_STATE_KEY)
    else:
        raise TypeError(
            f"{caller} needs a request, a websocket or an application, not {show(source)}; "
            "pass the handler's request"
        )
    # Two test clients may run one app at once. Only the state tells their requests apart.
    if isinstance(from_state, Members) and (from_state in running or not running):
        return from_state
    if running:
        return running[-1]
    # An app does not know that it is mounted, and `request.app` is the innermost one.
    if_mounted = ". If this is a mounted app, pass the request instead"
    raise RuntimeError(
        "this application has no scheduler, because aiodefer's lifespan never ran or has ended; "
        "build the root app with lifespan=lifespan(), and in tests write `with TestClient(app)`, "
        "since a client runs the lifespan only as a context manager"
        f"{if_mounted if isinstance(source, Starlette) else ''}"
    )


def _running_under(router: object) -> list[Members]:
    return list(getattr(router, _ROUTER_ATTRIBUTE, ()))


async def _provide_scheduler(connection: HTTPConnection) -> Scheduler:
    # FastAPI would send a sync dependency through its thread pool on every request.
    return get_scheduler(connection)


class _ProvideJobs:
    """`get_jobs` as an async dependency, and equal to it, so that its overrides apply."""

    async def __call__(self, connection: HTTPConnection) -> object:
        return get_jobs(connection)

    def __eq__(self, other: object) -> bool:
        return other is self or other is get_jobs

    def __hash__(self) -> int:
        return hash(get_jobs)


if TYPE_CHECKING:
    SchedulerDep: TypeAlias = Annotated[Scheduler, ...]
    """Annotate a parameter of an endpoint or a dependency with this to get the `Scheduler`."""
    JobsDep: TypeAlias = Annotated[DurableScheduler, ...]
    """Annotate a parameter with this to get the first `DurableScheduler`."""
else:
    # Each is made at its first use: Starlette's users lack FastAPI, and `durable` is slow to load.
    @cache
    def __getattr__(name):
        if name not in ("SchedulerDep", "JobsDep"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            from fastapi import Depends
        except ImportError as error:
            raise missing_extra(name, "FastAPI", "fastapi") from error
        if name == "SchedulerDep":
            return Annotated[Scheduler, Depends(_provide_scheduler)]
        from aiodefer.durable import DurableScheduler

        return Annotated[DurableScheduler, Depends(_ProvideJobs())]

"""The ASGI app: every request is authorized, routed, and answered with the same headers."""

import os
import secrets
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, quote

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aiodefer._checks import check_flag, show
from aiodefer._errors import AiodeferError, KeyConflictError
from aiodefer._scheduler import Scheduler
from aiodefer.integrations._members import is_durable

from ._changes import ACTIONS, Changes, UnconfirmedError
from ._guards import HEADERS, Authorize, form_token, keep_form_token, read_form, refusal_of
from ._memory import MemorySource
from ._pages import PAGES, Asking, Context, Source
from ._query import Query, as_typed
from ._scans import Visit
from ._text import in_thread, link, render

if TYPE_CHECKING:
    from aiodefer.durable import DurableScheduler

_STATIC = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
# What a change adds to the address that it returns to.
_NEWS = ("done", "changed", "left")
_VISIT = "aiodefer.visit"


def dashboard(
    *schedulers: "Scheduler | DurableScheduler", authorize: Authorize, read_only: bool = True
) -> ASGIApp:
    """Build an ASGI app that shows these jobs, to mount under any path.

    Args:
        schedulers: A `Scheduler`, a `DurableScheduler`, or one of each. It starts neither.
        authorize: Sync or async, and given each Starlette `Request`. A true answer admits it. It
            may also return a response to send instead, or raise an `HTTPException`.
        read_only: With False, whoever is admitted can also retry, cancel, pause, resume and run.
    """
    if not callable(authorize):
        raise TypeError(
            f"authorize must be a function of the request, not {show(authorize)}; it decides who "
            "may see jobs and their arguments, as in authorize=lambda request: is_admin(request)"
        )
    check_flag(read_only, "read_only")
    sources = sorted(map(_to_source, schedulers), key=lambda source: source.id != "store")
    if not sources or len({source.id for source in sources}) < len(sources):
        raise TypeError(
            "dashboard() takes a Scheduler, a DurableScheduler or one of each, but got "
            f"{len(sources)} scheduler(s); for more, mount one dashboard for each"
        )
    return DashboardApp(sources, authorize, read_only, "read_only=False")


def _to_source(scheduler: object) -> Source:
    if isinstance(scheduler, Scheduler):
        return MemorySource(scheduler)
    if is_durable(scheduler):
        from ._stored import StoredSource

        return StoredSource(scheduler)
    # Only its type, since a URL may hold a password.
    raise TypeError(
        f"dashboard() cannot show a {type(scheduler).__name__}; pass a Scheduler, or a "
        "DurableScheduler such as DurableScheduler(url, worker=False)"
    )


class DashboardApp:
    """Serves the pages. `how_to_allow` names the option that would allow changes."""

    def __init__(
        self, sources: Sequence[Source], authorize: Authorize, read_only: bool, how_to_allow: str
    ) -> None:
        self._sources: dict[str, Source] = {source.id: source for source in sources}
        self._authorize = authorize
        self._read_only = read_only
        self._how_to_allow = how_to_allow
        self._changes = Changes()
        self._id = secrets.token_hex(4)
        routes = [Route(f"/{path}", partial(self._answer, path)) for path in (*PAGES, "confirm")]
        routes.append(Route("/change", partial(self._answer, "change"), methods=["POST"]))
        for name, media_type in _STATIC.items():
            content = (files("aiodefer.dashboard") / "static" / name).read_bytes()
            file = Response(content, media_type=media_type)
            routes.append(Route(f"/{name}", file, methods=["GET"]))
        self._router = Router(routes, redirect_slashes=False, default=_elsewhere)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._router(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": list(message.get("headers", ()))}
                MutableHeaders(scope=message).update(HEADERS)
                if scope["method"] == "POST" and message["status"] in (307, 308):
                    message["status"] = 303  # Or the browser would post the form to a login page.
            await send(message)

        scope = {**scope, _VISIT: (visit := Visit())}
        try:
            refusal = await refusal_of(self._authorize, Request(scope, receive))
            await (refusal or self._router)(scope, receive, send_with_headers)
            await visit.finish()
        except HTTPException as error:
            response = PlainTextResponse(error.detail, error.status_code, error.headers)
            await response(scope, receive, send_with_headers)
        finally:
            await visit.close()

    async def _answer(self, path: str, request: Request) -> Response:
        if self._read_only and path not in PAGES:
            raise HTTPException(
                403, f"This dashboard only looks. To change jobs, it needs {self._how_to_allow}."
            )
        sources, given = list(self._sources.values()), request.query_params
        source = self._sources.get(given.get("in", ""), sources[0])
        asking = Asking(source, sources, Query(given), request.scope[_VISIT])
        template, status = path or "overview", 200
        try:
            asking.query.choice("in", self._sources)
            if path == "change":
                return await self._change(request, asking)
            if path == "confirm":
                self._check_process(asking)
                context = await self._changes.ask(asking)
            else:
                context = await PAGES[path](asking)
                context["now"] = context.get("now") or await source.now()
            is_missing = path == "job" and not (context["job"] or context["runs"])
            # A cancel returns to the page of a job that it has just removed.
            if is_missing and not asking.visit.is_partial and not asking.query.text("done"):
                status = 404
        except HTTPException as error:
            template, status = "trouble", error.status_code
            context = {"status": status, "text": error.detail}
        except AiodeferError as error:
            template, status = "trouble", 409 if isinstance(error, KeyConflictError) else 503
            context = {"status": status, "text": str(error)}
            if status == 503:
                source.note_outage()
        token = form_token(request)
        context |= self._frame(request, asking, path) | {"token": token}
        response = HTMLResponse(await in_thread(render, template, context), status)
        if not self._read_only:
            keep_form_token(request, response, token)
        return response

    async def _change(self, request: Request, asking: Asking) -> Response:
        page_id = (await read_form(request)).get("page") or secrets.token_hex(8)
        self._check_process(asking)
        try:
            news = await self._changes.carry_out_once(asking, f"{page_id} {request.url.query}")
        except UnconfirmedError:
            return RedirectResponse(link("confirm", request.query_params), 303)
        return RedirectResponse(_way_back(request, **dict(zip(_NEWS, news, strict=True))), 303)

    @property
    def _process(self) -> str:
        """Names this process. A fork keeps the random part, and a restart may keep the pid."""
        return f"{os.getpid()}-{self._id}"

    def _check_process(self, asking: Asking) -> None:
        """Refuse a button that is about another process's memory, where ids mean other jobs."""
        if asking.query.text("process") not in (None, self._process):
            raise HTTPException(
                409,
                "That page came from another server process, or from before a restart, so nothing "
                "was changed. Each process has its own jobs in memory. Go back, and look again.",
            )

    def _frame(self, request: Request, asking: Asking, path: str) -> Context:
        """The data that every template has."""
        source, sources, _, visit = asking
        own = {"in": source.id} if len(sources) > 1 else {}
        given = request.query_params
        done, changed, left = (given.get(name, "") for name in _NEWS)
        is_news = done in (*ACTIONS, "delete") and all(
            n.isascii() and n.isdigit() for n in (changed, left)
        )
        return {
            "path": path,
            "source": source,
            "sources": sources,
            "link": lambda page, query=None, /, **more: link(page, own | (query or {}), **more),
            "here": link(path, {name: each for name, each in given.items() if name not in _NEWS}),
            "back": _way_back(request),
            "may_change": not self._read_only,
            "page_id": secrets.token_hex(8),
            "process": self._process,
            "as_typed": as_typed,
            "is_partial": visit.is_partial,
            "age": visit.age,
            "news": (done, int(changed[:18]), int(left[:18])) if is_news else None,
        }


def _way_back(request: Request, **news: object) -> str:
    """Link to the page that a button was on. The link is built anew, so it stays on the site."""
    path, _, query = request.query_params.get("back", "").partition("?")
    return link(path if path in PAGES else "", dict(parse_qsl(query)), **news)


async def _elsewhere(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["path"] not in ("", scope.get("root_path")):
        raise HTTPException(404, "The dashboard has no such page.")
    # Relative links need the slash.
    folder = quote(scope.get("root_path", "").rpartition("/")[2], safe="") or "."
    await RedirectResponse(f"{folder}/")(scope, receive, send)

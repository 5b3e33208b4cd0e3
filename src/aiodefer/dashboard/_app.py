"""The ASGI app: every request is authorized, routed, and answered with the same headers."""

import os
import secrets
from collections.abc import Awaitable, Callable, Sequence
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

from aiodefer._checks import show
from aiodefer._errors import AiodeferError, KeyConflictError
from aiodefer._scheduler import Scheduler
from aiodefer.integrations._members import is_durable

from ._changes import ACTIONS, Changes, UnconfirmedError
from ._guards import HEADERS, Authorize, form_token, keep_form_token, read_form, refusal_of
from ._memory import MemorySource
from ._pages import PAGES, Asking, Context
from ._query import Query, as_typed
from ._scans import Visit
from ._source import Source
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
    if not isinstance(read_only, bool):
        raise TypeError(f"read_only is a flag, not {show(read_only)}; pass True or False")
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
        self._sources = {source.id: source for source in sources}
        self._authorize = authorize
        self._read_only = read_only
        self._how_to_allow = how_to_allow
        self._changes = Changes()
        self._id = secrets.token_hex(4)
        routes = [Route(f"/{path}", partial(self._show, path)) for path in PAGES]
        routes += [Route(f"/{name}", _static_file(name)) for name in _STATIC]
        routes += [
            Route("/confirm", self._confirm),
            Route("/change", self._change, methods=["POST"]),
        ]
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

    async def _show(self, path: str, request: Request) -> Response:
        async def show_page(asking: Asking) -> Response:
            context = await PAGES[path](asking)
            context["now"] = context.get("now") or await asking.source.now()
            is_missing = path == "job" and not (context["job"] or context["runs"])
            # A cancel returns to the page of a job that it has just removed.
            is_error = is_missing and not asking.visit.is_partial and not asking.query.text("done")
            status = 404 if is_error else 200
            return await self._respond(request, path, path or "overview", context, status)

        return await self._attempt(request, path, show_page)

    async def _confirm(self, request: Request) -> Response:
        self._check_may_change()

        async def ask(asking: Asking) -> Response:
            self._check_process(asking)
            context = await self._changes.ask(asking) | {"back": _way_back(request)}
            return await self._respond(request, "confirm", "confirm", context, 200)

        return await self._attempt(request, "confirm", ask)

    async def _change(self, request: Request) -> Response:
        self._check_may_change()

        async def change(asking: Asking) -> Response:
            page_id = (await read_form(request)).get("page") or secrets.token_hex(8)
            self._check_process(asking)
            try:
                news = await self._changes.carry_out_once(asking, f"{page_id} {request.url.query}")
            except UnconfirmedError:
                return RedirectResponse(link("confirm", request.query_params), 303)
            return RedirectResponse(_way_back(request, **dict(zip(_NEWS, news, strict=True))), 303)

        return await self._attempt(request, "change", change)

    def _check_may_change(self) -> None:
        if self._read_only:
            raise HTTPException(
                403, f"This dashboard only looks. To change jobs, it needs {self._how_to_allow}."
            )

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

    async def _attempt(
        self, request: Request, path: str, answer: Callable[[Asking], Awaitable[Response]]
    ) -> Response:
        query = Query(request.query_params)
        sources = list(self._sources.values())
        try:
            query.choice("in", self._sources)
            return await answer(
                Asking(self._source(request), sources, query, request.scope[_VISIT])
            )
        except HTTPException as error:
            status, text = error.status_code, error.detail
        except AiodeferError as error:
            status, text = 409 if isinstance(error, KeyConflictError) else 503, str(error)
            if status == 503:
                self._source(request).note_outage()
        context: Context = {"status": status, "text": text, "back": _way_back(request)}
        return await self._respond(request, path, "trouble", context, status)

    def _source(self, request: Request) -> Source:
        first = next(iter(self._sources.values()))
        return self._sources.get(request.query_params.get("in", ""), first)

    async def _respond(
        self, request: Request, path: str, template: str, context: Context, status: int
    ) -> Response:
        source, visit, given = self._source(request), request.scope[_VISIT], request.query_params
        own = {"in": source.id} if len(self._sources) > 1 else {}
        token = form_token(request)
        done, changed, left = (given.get(name, "") for name in _NEWS)
        is_news = done in (*ACTIONS, "delete") and all(
            n.isascii() and n.isdigit() for n in (changed, left)
        )
        context |= {
            "path": path,
            "source": source,
            "sources": list(self._sources.values()),
            "link": lambda page, query=None, /, **more: link(page, own | (query or {}), **more),
            "here": link(path, {name: each for name, each in given.items() if name not in _NEWS}),
            "may_change": not self._read_only,
            "token": token,
            "page_id": secrets.token_hex(8),
            "process": self._process,
            "as_typed": as_typed,
            "is_partial": visit.is_partial,
            "age": visit.age,
            "news": (done, int(changed[:18]), int(left[:18])) if is_news else None,
        }
        response = HTMLResponse(await in_thread(render, template, context), status)
        if not self._read_only:
            keep_form_token(request, response, token)
        return response


def _way_back(request: Request, **news: object) -> str:
    """Link to the page that a button was on. The link is built anew, so it stays on the site."""
    path, _, query = request.query_params.get("back", "").partition("?")
    return link(path if path in PAGES else "", dict(parse_qsl(query)), **news)


def _static_file(name: str) -> Callable[[Request], Awaitable[Response]]:
    content = (files("aiodefer.dashboard") / "static" / name).read_bytes()

    async def serve(request: Request) -> Response:
        return Response(content, media_type=_STATIC[name])

    return serve


async def _elsewhere(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["path"] not in ("", scope.get("root_path")):
        raise HTTPException(404, "The dashboard has no such page.")
    # Relative links need the slash.
    folder = quote(scope.get("root_path", "").rpartition("/")[2], safe="") or "."
    await RedirectResponse(f"{folder}/")(scope, receive, send)

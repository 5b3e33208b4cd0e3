"""Who may look, and whether a change really comes from the dashboard's own page."""

import inspect
import re
import secrets
from collections.abc import Callable
from typing import TypeAlias
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ._text import in_thread

Authorize: TypeAlias = Callable[[Request], object]

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    # Not `no-referrer`, under which a browser sends no origin with a form.
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}

_COOKIE = "aiodefer_form"
_MAX_FORM = 1000


async def refusal_of(authorize: Authorize, request: Request) -> Response | None:
    """Ask `authorize`, and return the response that it refuses with, or None if it admits."""
    answer: object
    if inspect.iscoroutinefunction(authorize):
        answer = authorize(request)
    else:
        answer = await in_thread(authorize, request)
    while inspect.isawaitable(answer):
        answer = await answer
    if isinstance(answer, Response):
        return answer
    if not answer:
        raise HTTPException(403, "You may not see this dashboard.")
    return None


def form_token(request: Request) -> str:
    """The token that a form must repeat. It lives in a cookie, so processes share no secret."""
    known = request.cookies.get(_COOKIE, "")
    return known if re.fullmatch("[0-9a-f]{32}", known) else secrets.token_hex(16)


def keep_form_token(request: Request, response: Response, token: str) -> None:
    if request.cookies.get(_COOKIE) != token:
        # With no path, the browser takes the dashboard's folder, whatever a proxy calls that.
        is_secure = request.scope.get("scheme") == "https"
        response.set_cookie(_COOKIE, token, path=None, secure=is_secure, httponly=True)


async def read_form(request: Request) -> dict[str, str]:
    """Return a form's fields, or raise unless the dashboard's own page has sent it.

    The cookie alone is not enough: a sibling domain, or another port, can set one.
    """
    headers = request.headers
    if (site := headers.get("sec-fetch-site")) is not None:
        is_own = site == "same-origin"
    else:
        hosts = {headers.get("host"), headers.get("x-forwarded-host", "/").split(",")[0].strip()}
        is_own = "origin" not in headers or headers["origin"].partition("://")[2] in hosts - {""}
    if not is_own:
        raise HTTPException(
            403,
            "This request came from another site, so nothing was changed. If it did not, have "
            "your proxy pass on the Host header, or set X-Forwarded-Host.",
        )
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_FORM:
            raise HTTPException(413, "This form is too long to be the dashboard's.")
    form = dict(parse_qsl(body.decode("latin-1")))
    if not secrets.compare_digest(form.get("token", "").encode(), form_token(request).encode()):
        raise HTTPException(
            403, "This form has expired, so nothing was changed. Go back, reload, and try again."
        )
    return form

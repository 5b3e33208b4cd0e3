"""`aiodefer dashboard`: one store, on loopback, for whoever has the link."""

import logging
import os
import re
import secrets
import socket
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from aiodefer._cli.commands import CommandError, on_store, refuse_first_release
from aiodefer._errors import missing_extra
from aiodefer.durable import DurableScheduler

from ._app import DashboardApp
from ._stored import StoredSource

try:
    import uvicorn
except ImportError as error:
    raise missing_extra("aiodefer dashboard", "uvicorn", "dashboard") from error

# With any port, since an SSH tunnel may have another.
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)


def dashboard(**options: object) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with suppress(KeyboardInterrupt):
        _serve(**options)


@on_store
async def _serve(jobs: DurableScheduler, port: int, allow_changes: bool) -> None:
    refuse_first_release(jobs, "lacks what the dashboard shows")
    power, token = "change" if allow_changes else "see", secrets.token_urlsafe(24)
    app = DashboardApp([StoredSource(jobs)], lambda _: True, not allow_changes, "--allow-changes")
    guarded = _behind_token(app, token)
    config = uvicorn.Config(guarded, lifespan="off", ws="none", log_level="warning")
    with _listen(port) as listener:
        print(
            f"The dashboard is at http://127.0.0.1:{listener.getsockname()[1]}/{token}/\n"
            f"Anyone on this machine who has that link can {power} the jobs. Ctrl-C ends it.",
            flush=True,
        )
        await uvicorn.Server(config).serve([listener])


def _listen(port: int) -> socket.socket:
    if not 0 <= port <= 65_535:
        raise CommandError(f"a port is from 0 to 65535, not {port}; leave it out for a free one")
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise CommandError(
            f"cannot listen on port {port}: {reason}; choose another, or leave --port out"
        ) from None


def _behind_token(app: ASGIApp, token: str) -> ASGIApp:
    """Serve `app` only in the token's folder. A cookie would go to every port of the host."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        folder = scope["path"].removeprefix("/").partition("/")[0]
        answer: ASGIApp = app
        # Another site can point its own name at 127.0.0.1, and then read what that serves.
        if not _LOCAL_HOST.fullmatch(Headers(scope=scope).get("host", "")):
            answer = PlainTextResponse("This dashboard answers only to 127.0.0.1.", 400)
        elif not secrets.compare_digest(folder.encode(errors="replace"), token.encode()):
            answer = PlainTextResponse("Open the whole link that the command printed.", 403)
        await answer({**scope, "root_path": f"/{token}"}, receive, send)

    return guarded

"""A websocket echo server that hangs up on clients who fall silent.

    python examples/aiohttp_websockets.py --idle 10
    python -m websockets ws://localhost:8080/

Each connection has a scope with one job, which each message puts off. Needs aiohttp.
"""

import argparse
import socket

from aiohttp import WSCloseCode, WSMsgType, web

from aiodefer import Scheduler
from aiodefer.integrations.aiohttp import get_scheduler, setup

IDLE_SECONDS = web.AppKey("idle_seconds", float)
WEBSOCKETS = web.AppKey("websockets", set[web.WebSocketResponse])


async def hang_up(websocket: web.WebSocketResponse, reason: bytes) -> None:
    await websocket.close(code=WSCloseCode.GOING_AWAY, message=reason)


async def echo(request: web.Request) -> web.WebSocketResponse:
    websocket = web.WebSocketResponse()
    await websocket.prepare(request)
    request.app[WEBSOCKETS].add(websocket)
    try:
        async with get_scheduler(request).scope() as scope:
            idle_timeout = await scope.schedule(
                request.app[IDLE_SECONDS], hang_up, websocket, b"idle", on_stop="drop"
            )
            async for message in websocket:
                # False means that the timeout won the race, and is closing the connection.
                if idle_timeout.reset() and message.type is WSMsgType.TEXT:
                    await websocket.send_str(message.data)
    finally:
        request.app[WEBSOCKETS].discard(websocket)
    return websocket


async def hang_up_on_all(app: web.Application) -> None:
    # The drain waits for requests to end, and a websocket's does not end by itself.
    for websocket in list(app[WEBSOCKETS]):
        await get_scheduler(app).schedule(0, hang_up, websocket, b"shutdown")


def create_app(idle_seconds: float, scheduler: Scheduler) -> web.Application:
    app = web.Application()
    app[IDLE_SECONDS] = idle_seconds
    app[WEBSOCKETS] = set()
    app.router.add_get("/", echo)
    app.on_shutdown.append(hang_up_on_all)
    setup(app, scheduler)
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Echo messages, and hang up on silence.")
    parser.add_argument("--idle", type=float, default=60, help="the seconds of silence allowed")
    parser.add_argument("--port", type=int, default=8080)
    options = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", options.port))
    web.run_app(create_app(options.idle, Scheduler()), sock=listener)

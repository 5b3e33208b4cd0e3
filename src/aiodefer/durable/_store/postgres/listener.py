"""Hearing at once of jobs that other processes store."""

import selectors
import socket
import threading
from collections.abc import Callable

import psycopg

from aiodefer._log import logger
from aiodefer._policy.timescales import Micros

from .server import Connection, Server
from .statements import CHANNEL

_RECONNECT_AFTER = 1.0


def _session_of(connection: Connection) -> int:
    [(pid,)] = connection.execute("SELECT pg_backend_pid()").fetchall()
    return int(pid)


def _keeps_its_session(connection: Connection, server: Server) -> bool:
    """Whether the connection ends at the server itself, or at a pooler in session mode."""
    own = _session_of(connection)
    if own == connection.info.backend_pid:  # A pooler makes up the one that it tells its clients.
        return True
    # In transaction mode, a pooler either moves this client on or lends its session to the next.
    with server.connect() as other:
        return all(
            _session_of(connection) == _session_of(connection) == own != _session_of(other)
            for _ in range(5)
        )


class Listener:
    """A thread with a connection of its own, on which it does nothing but LISTEN."""

    def __init__(self, server: Server, on_wake: Callable[[Micros, str | None], None]) -> None:
        self._server = server
        self._on_wake = on_wake
        self._closed = threading.Event()
        self._alarm, self._alarm_button = socket.socketpair()
        threading.Thread(target=self._run, name="aiodefer-listener", daemon=True).start()

    def close(self) -> None:
        """Have the thread end. Does not wait, because it may be in the middle of connecting."""
        # Unlike close(), this is heard even if a forked child has a copy of the socket.
        self._alarm_button.shutdown(socket.SHUT_WR)
        self._alarm_button.close()
        self._closed.set()

    def _run(self) -> None:
        with self._alarm:
            while not self._closed.is_set():
                try:
                    self._listen()
                except psycopg.Error as error:
                    # The worker's own calls report an outage, and polling covers for this one.
                    logger.debug("Not listening for new jobs: %s", self._server.explain(error))
                self._closed.wait(_RECONNECT_AFTER)

    def _listen(self) -> None:
        with self._server.connect() as connection, selectors.DefaultSelector() as selector:
            if not _keeps_its_session(connection, self._server):
                # The LISTEN would stay on a shared session, and its messages go to other clients.
                logger.info("Polling for new jobs, since %s pools transactions", self._server.label)
                self._closed.set()
                return
            connection.execute(f"LISTEN {CHANNEL}")
            selector.register(connection.fileno(), selectors.EVENT_READ)
            selector.register(self._alarm, selectors.EVENT_READ)
            self._on_wake(0, None)  # Anything may have been stored while nobody listened.
            while not any(ready.fileobj is self._alarm for ready, _ in selector.select()):
                for message in connection.notifies(timeout=0):
                    time, _, worker = message.payload.partition(" ")
                    self._on_wake(_to_time(time), worker or None)


def _to_time(payload: str) -> Micros:
    """The wake time in a NOTIFY. A bare NOTIFY, from an operator's script, means now."""
    return int(payload) if payload.isdecimal() and len(payload) < 20 else 0

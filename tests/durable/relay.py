"""A relay on loopback in front of PostgreSQL, which delays the traffic and counts it."""

import multiprocessing
import selectors
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

_ROUND_TRIPS, _STATEMENTS, _ANSWERS_TO_LOSE = range(3)
_QUERY_AND_EXECUTE = b"QE"
_ENCRYPTION_REQUESTS = (80877103, 80877104)
# A sleep overshoots by about this much, so the relay wakes early and polls for what is left.
_OVERSLEEP = 0.0001


class Relay:
    """Use it with `with`, and connect to `url`. It serves a database of a `Cluster`.

    With no `delay` it runs in a thread. With one, in seconds each way, it runs in a process, so
    that the clients' threads cannot make it late.

    The counts cover all connections, and only grow. A request is counted before it is passed on.
    """

    def __init__(self, url, *, delay=0.0):
        self._database, self._delay = urlsplit(url), delay

    @property
    def round_trips(self):
        """How often a client began to send after an answer. Logging in is left out."""
        return self._counts[_ROUND_TRIPS]

    @property
    def statements(self):
        """The Query and Execute messages. A Query is one, whatever its text holds."""
        return self._counts[_STATEMENTS]

    def lose_next_answer(self):
        """Hang up on the next client that the server answers, and pass none of the answer on."""
        self._counts[_ANSWERS_TO_LOSE] += 1

    def __enter__(self):
        options = parse_qs(self._database.query)
        path = f"{options['host'][0]}/.s.PGSQL.{options['port'][0]}"
        self._listener = socket.create_server(("127.0.0.1", 0))
        address = f"{self._database.username}@127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = f"postgresql://{address}{self._database.path}"
        self._alarm, self._alarm_button = socket.socketpair()
        spawning = multiprocessing.get_context("spawn")
        self._counts = spawning.RawArray("q", 3) if self._delay else [0, 0, 0]
        self._runner = (spawning.Process if self._delay else threading.Thread)(
            target=_serve,
            args=(self._listener, self._alarm, path, self._delay, self._counts),
            daemon=True,
        )
        self._runner.start()
        return self

    def __exit__(self, *exc_info):
        self._alarm_button.shutdown(socket.SHUT_WR)
        self._runner.join()
        for each in (self._alarm_button, self._alarm, self._listener):
            each.close()


class _Tally:
    """Counts what one client sends."""

    def __init__(self, counts):
        self.is_answered = True
        self._counts = counts
        self._unread = bytearray()
        self._has_started = False

    def read(self, data):
        if self._has_started and self.is_answered and not self._is_goodbye(data):
            self._counts[_ROUND_TRIPS] += 1
        self.is_answered = False
        self._unread += data
        while len(self._unread) >= 5:
            # Up to the startup message, messages begin with their length and have no type.
            start = int(self._has_started)
            end = start + int.from_bytes(self._unread[start : start + 4])
            if len(self._unread) < end:
                break
            if not self._has_started:
                self._has_started = int.from_bytes(self._unread[4:8]) not in _ENCRYPTION_REQUESTS
            elif self._unread[0] in _QUERY_AND_EXECUTE:
                self._counts[_STATEMENTS] += 1
            del self._unread[:end]

    def _is_goodbye(self, data):
        return not self._unread and data.startswith(b"X")


class _End:
    """One of the two sockets of a relayed connection."""

    def __init__(self, connection, tally, *, is_client):
        connection.setblocking(False)
        self.socket, self.tally, self.is_client = connection, tally, is_client
        self.peer = None
        self.unsent = bytearray()
        self.is_read_out = False  # Nothing more will come from this socket.
        self.is_closing = False  # It is closed once `unsent` is empty.


class _Traffic:
    """Moves bytes between the ends of every connection, and never waits for any one of them."""

    def __init__(self, selector, delay, counts):
        self._selector, self._delay, self._counts = selector, delay, counts
        self._ends = set()
        self._on_the_way = deque()  # When due, to which end, and what. No bytes means a hang-up.

    def connect(self, client, path):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = socket.socket(socket.AF_UNIX)
        if server.connect_ex(path):
            server.close()
            client.close()
            return
        tally = _Tally(self._counts)
        near, far = _End(client, tally, is_client=True), _End(server, tally, is_client=False)
        near.peer, far.peer = far, near
        for end in (near, far):
            self._ends.add(end)
            self._watch(end)

    def time_to_sleep(self):
        if not self._on_the_way:
            return None
        return self._on_the_way[0][0] - time.monotonic() - _OVERSLEEP

    def receive(self, end):
        try:
            data = end.socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        if data and not end.is_client and self._counts[_ANSWERS_TO_LOSE]:
            self._counts[_ANSWERS_TO_LOSE] -= 1
            data = b""
        self._on_the_way.append((time.monotonic() + self._delay, end.peer, data))
        if not data:
            end.is_read_out = True
            self._watch(end)
        elif end.is_client:
            end.tally.read(data)

    def deliver(self):
        while self._on_the_way and self._on_the_way[0][0] <= time.monotonic():
            _, end, data = self._on_the_way.popleft()
            end.unsent += data
            end.is_closing = not data
            end.tally.is_answered |= end.is_client
            self.send(end)

    def send(self, end):
        if end not in self._ends:
            return
        try:
            del end.unsent[: end.socket.send(end.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            end.unsent.clear()
        if end.is_closing and not end.unsent:
            self._close(end)
            self._close(end.peer)
        else:
            self._watch(end)

    def close(self):
        for end in list(self._ends):
            self._close(end)

    def _watch(self, end):
        reading = 0 if end.is_read_out else selectors.EVENT_READ
        events = reading | (selectors.EVENT_WRITE if end.unsent else 0)
        if end.socket.fileno() not in self._selector.get_map():
            if events:
                self._selector.register(end.socket, events, end)
        elif events:
            self._selector.modify(end.socket, events, end)
        else:
            self._selector.unregister(end.socket)

    def _close(self, end):
        with suppress(KeyError):
            self._selector.unregister(end.socket.fileno())
        end.socket.close()
        self._ends.remove(end)


def _serve(listener, alarm, path, delay, counts):
    # Only select() takes a timeout that is finer than a millisecond.
    selector = selectors.SelectSelector() if delay else selectors.DefaultSelector()
    with listener, alarm, selector:
        selector.register(listener, selectors.EVENT_READ)
        selector.register(alarm, selectors.EVENT_READ)
        traffic = _Traffic(selector, delay, counts)
        while True:
            for key, events in selector.select(traffic.time_to_sleep()):
                if key.fileobj is alarm:
                    traffic.close()
                    return
                if key.fileobj is listener:
                    traffic.connect(listener.accept()[0], path)
                elif key.data.socket.fileno() != -1:
                    if events & selectors.EVENT_READ:
                        traffic.receive(key.data)
                    if events & selectors.EVENT_WRITE:
                        traffic.send(key.data)
            traffic.deliver()

"""A loop in a thread of its own, for programs that have none."""

import asyncio
import threading
from concurrent.futures import Future

from aiodefer._runtime import BaseSignal, Signal

from .lifecycle import Lifecycle
from .session import NO_DRAIN, Session

# An idle worker has been told to exit by the time we wait for it, so this is never reached.
_WORKER_EXIT_TIMEOUT = 1.0


class LoopThread:
    """Starts a session on a new asyncio loop, and keeps that loop until `close`."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._started: Future[tuple[Session, BaseSignal]] = Future()
        # Before Python 3.13, a `join` that Ctrl-C interrupts marks the thread as finished.
        self._finished: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="aiodefer")

    def open(self) -> None:
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            if self._started.exception() is None:  # It was Ctrl-C, and the session has started.
                self.close(NO_DRAIN)
            self._thread.join()
            raise

    def close(self, timeout: float) -> None:
        """Stop the session and join the thread. Raises what ended the loop, if anything did."""
        session, leaving = self._started.result()
        try:
            session.request_stop(timeout)
            leaving.set()
            error = self._finished.exception()
        except BaseException:
            session.request_stop(NO_DRAIN)  # Ctrl-C cuts a drain short.
            leaving.set()
            self._thread.join()
            raise
        self._thread.join()
        for worker in session.runner.threads.exiting_threads():
            worker.join(_WORKER_EXIT_TIMEOUT)
        if error is not None:
            raise error

    def _run(self) -> None:
        try:
            asyncio.run(self._main())
        except BaseException as error:
            (self._finished if self._started.done() else self._started).set_exception(error)
        else:
            self._finished.set_result(None)

    async def _main(self) -> None:
        session, _ = await self._lifecycle.start()
        leaving = Signal()
        self._started.set_result((session, leaving))
        await leaving.wait()
        await session.stopped()
        await session.stoppers_finished()

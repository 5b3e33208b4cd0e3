"""A block that owns jobs, such as those of one connection or request."""

from math import inf
from types import TracebackType
from typing import Any, Self

import anyio

from ._checks import show
from ._log import logger
from ._loop.session import GRACE
from ._scheduling import Scheduling
from ._state.job import Job
from ._state.roster import Roster


class Scope(Scheduling):
    """Owns the jobs that are scheduled through it. Made by `Scheduler.scope`.

    However its `async with` block is left, it takes no more jobs. Those with `on_stop="flush"` run
    now. Series, paused jobs and others that are not yet due are cancelled. Those that are due or
    running get no further retry, and are awaited until the timeout, which cancels and interrupts
    them. An owner that is cancelled does not wait, and those runs go on.

    Where a key makes `schedule` return a job that exists, that job passes to this scope.
    """

    _roster: Roster

    def __init__(self, scheduler: Scheduling, roster: Roster, timeout: float, /) -> None:
        self._table, self._requests = scheduler._table, scheduler._requests
        self._intake, self._lifecycle = scheduler._intake, scheduler._lifecycle
        self._roster = roster
        self._timeout = timeout

    def jobs(self) -> list[Job[Any]]:
        """The scope's jobs that are pending or running, soonest first."""
        return self._roster.live_jobs()

    async def __aenter__(self) -> Self:
        self._roster.open("scope")
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        roster = self._roster
        retrying = roster.close()
        timed_out: list[Job[Any]] = []
        try:
            if not roster.is_idle() and may_wait(error):
                await roster.wait_until_idle(self._timeout)
                timed_out = roster.interrupt()
        finally:
            if lost := timed_out + retrying:
                logger.warning(
                    "a scope was left with work undone: %d cancelled at its timeout, %d awaiting "
                    "a retry (%s). To lose less, give the scope a longer timeout, or schedule "
                    "such jobs on the scheduler itself",
                    len(timed_out),
                    len(retrying),
                    show(list(dict.fromkeys(job.name for job in lost))),
                )
        if timed_out:
            await roster.wait_until_idle(GRACE)


def may_wait(error: BaseException | None) -> bool:
    """Whether a task that leaves a block with `error` is neither cancelled nor exiting."""
    # Under a cancelled anyio or trio scope, any wait would put a cancellation in the error's place.
    return isinstance(error, Exception | None) and anyio.current_effective_deadline() != -inf

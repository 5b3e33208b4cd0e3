"""Claims due rows, runs them on an ordinary `Scheduler`, and records how they ended.

`step` never waits: it sends the clerk one turn at a time and goes on watching the leases. So a
run is interrupted in time even if the store never answers.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from aiodefer._checks import MAX_SECONDS
from aiodefer._clock import Clock, VirtualClock, to_clock
from aiodefer._errors import SchedulerClosedError
from aiodefer._job import Job
from aiodefer._scheduler import Scheduler
from aiodefer.durable._rules.claims import Outcome, Verdict
from aiodefer.durable._rules.row import Micros, to_datetime
from aiodefer.durable._store.base import StoreError
from aiodefer.durable._store.thread import Clerk, Request
from aiodefer.durable._store.transactions import Reply, Turn, take_turn
from aiodefer.durable._tasks import Tasks

from .leases import Agenda, Lease
from .outcomes import Reporter, admit, judge, label
from .peers import tell_peers

_FIRST_BACKOFF = 0.05
_MAX_BACKOFF = 2.0
# After a stop, how many turns may fail before what is unrecorded is left to lapse.
_LAST_TRIES = 3

logger = logging.getLogger("aiodefer")


@dataclass(frozen=True)
class Settings:
    lease: float
    max_concurrency: int
    poll_interval: float
    clock: Clock | None


class Worker:
    """Good for one start. Only `wake`, `hear` and `poke` may be called from other threads."""

    def __init__(self, settings: Settings, tasks: Tasks, clerk: Clerk, reporter: Reporter) -> None:
        # The agenda limits the claims, so whatever is claimed must find a slot at once.
        self.runs = Scheduler(
            max_concurrency=None,
            max_threads=settings.max_concurrency,
            max_pending=None,
            clock=settings.clock,
            on_error=_wait_for_the_verdict,
        )
        # Apart from `runs`, because it must still accept failures while that one drains.
        self.handlers = Scheduler(max_concurrency=None, max_pending=None, clock=settings.clock)
        self.wake: Callable[[], None] = lambda: None

        self._settings = settings
        self._tasks = tasks
        self._clerk = clerk
        self._reporter = reporter
        self._monotonic = to_clock(settings.clock).monotonic
        self._is_virtual = isinstance(settings.clock, VirtualClock)
        self._agenda = Agenda(
            settings.lease,
            settings.max_concurrency,
            # Past the next poll. A virtual clock leaps, and must be told of whatever it can reach.
            look_ahead=MAX_SECONDS if self._is_virtual else 2 * settings.poll_interval,
        )
        self._jobs: dict[Lease, Job[Any]] = {}
        self._vacated: deque[Lease] = deque()
        self._news: deque[Micros] = deque()
        self._in_flight: tuple[Turn, Request[Reply]] | None = None
        self._is_stepping = False
        self._has_warned_of_slow_claims = False
        self._failures = 0
        self._tries_left = _LAST_TRIES
        # On the real clock whatever `clock` is: other processes and outages do not follow it.
        self._poll_at = -inf

    def hear(self, visible_at: Micros) -> None:
        """A job becomes claimable at this time."""
        self._news.append(visible_at)
        self.wake()

    def poke(self) -> None:
        self.hear(0)

    def stop_claiming(self) -> None:
        self._agenda.is_claiming = False

    def is_idle(self) -> bool:
        return not (self._vacated or self._news or self._in_flight or self._is_stepping)

    def has_recorded_all(self) -> bool:
        """Whether the store knows of every run that has ended."""
        return not (self._vacated or self._agenda.verdicts or self._in_flight)

    def is_finished(self) -> bool:
        """Whether it has stopped claiming, and owes the store nothing."""
        agenda = self._agenda
        return not (agenda.is_claiming or agenda.leases or agenda.verdicts or self._in_flight)

    def next_deadline(self) -> float:
        """By the worker's clock, when it next has something to do."""
        is_waiting = self._in_flight is not None or self._failures
        return min(
            self._agenda.next_give_up_at(), inf if is_waiting else self._agenda.next_turn_at()
        )

    def step(self) -> float:
        """Act on all that has happened. Returns the real seconds for which nothing else will."""
        self._is_stepping = True
        try:
            if self._in_flight is not None and self._in_flight[1].is_done:
                (turn, request), self._in_flight = self._in_flight, None
                self._end_turn(turn, request)
            now = self._monotonic()
            self._give_up_on_old_leases(now)
            while self._vacated:
                lease = self._vacated.popleft()
                task = self._tasks.by_name[lease.claim.name]
                self._agenda.end(lease, judge(lease, task, self._jobs.pop(lease)))
            if self._in_flight is None:
                self._consider_a_turn(now)
        finally:
            self._is_stepping = False
        until_poll = self._poll_at - time.monotonic() if self._in_flight is None else inf
        if self._is_virtual:
            return until_poll
        return min(until_poll, self.next_deadline() - self._monotonic())

    def _consider_a_turn(self, now: float) -> None:
        agenda = self._agenda
        is_poll_due = self._poll_at <= time.monotonic()
        if is_poll_due:
            agenda.look_now()
            self._poll_at = time.monotonic() + self._settings.poll_interval
        # News comes by way of the store, so it is a sign that an outage is over.
        may_try = is_poll_due or bool(self._news) or not self._failures
        while self._news:
            agenda.expect(self._news.popleft())
        if may_try and agenda.next_turn_at() <= now:
            turn = agenda.begin_turn(now, list(self._tasks.by_name))
            work = partial(take_turn, clock=self._settings.clock, turn=turn)
            self._in_flight = turn, Request(work, lambda: self.wake())
            self._clerk.submit(self._in_flight[1], urgent=True)

    def _end_turn(self, turn: Turn, request: Request[Reply]) -> None:
        try:
            reply = request.result()
        except Exception as error:
            self._back_off(error)
            return
        if self._failures:
            self._failures = 0
            logger.warning("The store at %s is working again", self._clerk.store.label)
        if turn.room:
            self._poll_at = time.monotonic() + self._settings.poll_interval
        if reply.news is not None:
            tell_peers(self._settings.clock, reply.news)
        gained, lost = self._agenda.end_turn(turn, reply)
        for verdict, row in zip(turn.verdicts, reply.settled, strict=True):
            self._reporter.report(verdict, row, reply.now, self.handlers)
        for lease in lost:
            self._interrupt(lease, "another worker has taken it over")
        # A reply can be so slow that the leases it brings are nearly over.
        self._give_up_on_old_leases(self._monotonic())
        if gained and gained[0].is_given_up and not self._has_warned_of_slow_claims:
            self._has_warned_of_slow_claims = True
            logger.warning(
                "A claim took most of its lease of %g s to arrive, so its jobs were released "
                "unrun; if that goes on, raise lease",
                self._settings.lease,
            )
        for lease in gained:
            if (verdict_at_once := self._begin_run(lease, reply.now)) is not None:
                self._agenda.end(lease, verdict_at_once)

    def _begin_run(self, lease: Lease, now: Micros) -> Verdict | None:
        claim = lease.claim
        if lease.is_given_up or not self._agenda.is_claiming:
            return Verdict(claim, Outcome.RELEASED)
        admitted = admit(claim, self._tasks, now)
        if isinstance(admitted, Verdict):
            return admitted
        task, args = admitted
        try:
            self._jobs[lease] = self.runs._run_now(
                task.function,
                args,
                name=task.name,
                key=claim.key,
                timeout=task.timeout,
                attempt=claim.attempts,
                due_at=to_datetime(claim.due_at),
                on_vacate=partial(self._on_vacate, lease),
            )
        except SchedulerClosedError:
            self.stop_claiming()  # The loop is shutting down, and took the scheduler first.
            return Verdict(claim, Outcome.RELEASED)
        return None

    def _on_vacate(self, lease: Lease, job: Job[Any]) -> None:
        self._vacated.append(lease)
        self.wake()

    def _give_up_on_old_leases(self, now: float) -> None:
        for lease in self._agenda.give_up(now):
            if self._in_flight is not None or self._failures:
                self._interrupt(lease, "the store has not renewed its lease in time")
            else:
                lease.was_neglected = True
                self._interrupt(lease, "the process or its loop stalled for most of a lease")

    def _interrupt(self, lease: Lease, reason: str) -> None:
        if (job := self._jobs.get(lease)) is not None and job.cancel(interrupt=True):
            logger.warning("%s was interrupted, because %s", label(lease.claim), reason)

    def _back_off(self, error: Exception) -> None:
        agenda = self._agenda
        logger.log(
            logging.DEBUG if self._failures else logging.WARNING,
            "The worker is waiting for its store: %s",
            str(error),
            exc_info=None if isinstance(error, StoreError) else error,
        )
        pause = min(_FIRST_BACKOFF * 2 ** min(self._failures, 10), _MAX_BACKOFF)
        if agenda.leases:
            pause = min(pause, self._settings.lease / 10)
        self._failures += 1
        self._poll_at = time.monotonic() + pause
        agenda.look_now()
        if not (agenda.is_claiming or agenda.leases):
            self._tries_left -= 1
            if self._tries_left <= 0 and agenda.verdicts:
                logger.warning(
                    "Stopped without recording the end of %d stored job(s); "
                    "they will run again when their leases have lapsed",
                    len(agenda.verdicts),
                )
                agenda.verdicts.clear()


def _wait_for_the_verdict(job: Job[Any], error: BaseException) -> None:
    """Keeps `runs` from logging a failure: only the store knows whether it is final."""

"""Claims due rows, has their tasks called, and records how they ended.

`step` never waits: it sends the store's thread one turn at a time and goes on watching the leases.
So a run is interrupted in time even if the store never answers.
"""

import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from logging import DEBUG, ERROR, WARNING
from math import inf
from typing import Any

from aiodefer._clock import VirtualClock, to_clock
from aiodefer._log import Subject, logger
from aiodefer._loop.attempts import AttemptRunner, KeptAttempt
from aiodefer._options import KeptDetails
from aiodefer._policy import JobProgress
from aiodefer._policy.timescales import Micros
from aiodefer._state.job import Job
from aiodefer.durable._results import is_awaiting_result, notify_waiters
from aiodefer.durable._rules.claims import ClaimResult, Outcome
from aiodefer.durable._rules.row import Row
from aiodefer.durable._rules.rowset import WAKE_ALL
from aiodefer.durable._rules.turn import StoreReplacedError, Turn, TurnReply
from aiodefer.durable._steps.replay import Replay
from aiodefer.durable._store.base import StoreError
from aiodefer.durable._store.thread import Call, StoreThread
from aiodefer.durable._store.turn.turn import take_turn
from aiodefer.durable._tasks import TaskRegistry

from .heartbeat import Heartbeat
from .leases import Lease, LeaseTable
from .outcomes import admit, details_of, judge
from .pruner import Pruner
from .reports import DisplacedSlots, EventReporter, ResultReporter, log, report_ignored
from .settings import WorkerSettings

_FIRST_BACKOFF = 0.05
_MAX_BACKOFF = 2.0
# After a stop, how many turns may fail before what is unrecorded is left to lapse.
_LAST_TRIES = 3
_STANDSTILL_WARNING_PERIOD = 600.0
# Runs that begin are a crowd if they outnumber those that have just ended by this factor.
_CROWD = 4
_SUCCEEDED = Outcome.SUCCEEDED  # A member of an enum is slow to look up.


class Worker:
    """Claims and runs jobs, from one start to its stop.

    Only `wake`, `expect_job`, `look_within`, `running` and a clock's calls are for other threads.

    Args:
        generation: The store's generation, from before the series were declared.
        home: What the worker's runs can find through `current_home`.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        tasks: TaskRegistry,
        thread: StoreThread,
        reporter: ResultReporter,
        generation: int,
        home: object,
    ) -> None:
        self.heartbeat = Heartbeat(thread, settings, tasks)
        self.runner = AttemptRunner(
            to_clock(settings.clock), lambda: self.until_recorded(), settings.middleware, home
        )
        # The worker's driver sets these two.
        self.until_recorded: Callable[[], Awaitable[None]]
        self.wake: Callable[[], None] = lambda: None

        self._settings = settings
        self._tasks = tasks
        self._thread = thread
        self._reporter = reporter
        self._monotonic = to_clock(settings.clock).monotonic
        self._is_virtual = isinstance(settings.clock, VirtualClock)
        self._table = LeaseTable(settings, generation, self.heartbeat.worker_id)
        self._pruner = Pruner(thread, settings, lambda: self.wake())
        self._calls: dict[Lease, LeasedAttempt] = {}
        self._ended: deque[Lease] = deque()
        self._displaced = DisplacedSlots(self._tasks.triggers)
        self._events = EventReporter(reporter.events, tasks)
        self._wake_times: deque[Micros] = deque()
        self._in_flight: tuple[Turn, Call[TurnReply]] | None = None
        self._is_stepping = False
        self._is_woken = False  # By the end of a run, since the last step began.
        self._has_warned_of_slow_claims = False
        self._failures = 0
        self._tries_left = _LAST_TRIES
        # On the real clock whatever `clock` is: other processes and outages do not follow it.
        self._poll_at = self._watch_at = self._may_warn_at = -inf
        self._look_by = inf  # Kept apart until no turn is in flight, whose end would put it off.

    def expect_job(self, visible_at: Micros) -> None:
        """Note that a job becomes claimable at this time, and wake the worker."""
        self._wake_times.append(visible_at)
        self.wake()

    def look_within(self, seconds: float) -> None:
        """Bring the next poll forward, if it is further off than this. From any thread."""
        self._look_by = min(self._look_by, time.monotonic() + seconds)
        self.wake()

    def has_room_to_spare(self) -> bool | None:
        """Whether the worker could take another job, or None while it has yet to look for one."""
        if not self._table.has_room():
            return False
        return None if self._wake_times or self._in_flight else not self._failures

    def running(self) -> list[Row]:
        """The claims whose task has not yet returned."""
        return [lease.claim for lease in self._calls.copy()]

    def stop_claiming(self) -> None:
        self._table.is_claiming = False

    def resign(self) -> None:
        """Claim no more jobs, and leave the list of workers."""
        self.stop_claiming()
        self.heartbeat.end(is_store_up=not self._failures)

    def has_recorded_all(self) -> bool:
        """Whether the store knows of every run that has ended."""
        return not (self._ended or self._table.results or self._in_flight)

    def is_finished(self) -> bool:
        """Whether the worker has stopped claiming, and owes the store nothing."""
        table = self._table
        return not (table.is_claiming or table.leases or table.results or self._in_flight)

    def step(self) -> float:
        """Act on all that has happened. Returns the real seconds for which nothing else will.

        If it raises, the worker is still sound, and can be stepped again.
        """
        self._is_stepping, self._is_woken = True, False
        try:
            if self._in_flight is not None and self._in_flight[1].is_done:
                (turn, call), self._in_flight = self._in_flight, None
                running = len(self._calls)
                self._end_turn(turn, call)
                unrecorded = len(self._ended) + len(self._table.results)
                if 0 < _CROWD * unrecorded <= len(self._calls) - running:
                    return 0  # The crowd may end at once, and one turn can then serve them all.
            now = self._monotonic()
            self._give_up_on_old_leases(now)
            ended_at = self._table.to_stored(now)
            while self._ended:
                self._end_run(self._ended.popleft(), ended_at)
            if self._in_flight is None:
                self._consider_a_turn(now)
            until_pruning = self._pruner.step(now, self._table.is_claiming and not self._failures)
            beat_at = inf if self._failures else self.heartbeat.step(now, len(self._calls))
            self._reporter.events.deliver()
            self._warn_of_standstill()
        except BaseException:
            self._recover()
            raise
        finally:
            self._is_stepping = False
        poll_at = self._poll_at
        if self._table.leases and not self._failures:
            poll_at = min(poll_at, self._watch_at)
        until_poll = poll_at - time.monotonic() if self._in_flight is None else inf
        if self._is_virtual:
            return min(until_poll, until_pruning)
        wake_at = min(self.next_deadline(), beat_at)
        return min(until_poll, until_pruning, wake_at - self._monotonic())

    def _recover(self) -> None:
        """End the leases that have no run, after a step that was cut short."""
        for lease in self._table.leases - self._calls.keys():
            self._table.end(lease, ClaimResult(lease.claim, Outcome.LAPSED))
        self._table.look_now()

    # As a `Follower` of a virtual clock.

    def poke(self) -> None:
        self.expect_job(WAKE_ALL)

    def is_idle(self) -> bool:
        # The store's thread first: it tells the worker of a new job before it counts as idle.
        if not self._thread.is_idle():
            return False
        is_busy = self._ended or self._wake_times or self._in_flight or self._is_stepping
        return not is_busy and self._pruner.is_idle() and self.heartbeat.is_idle()

    def next_deadline(self) -> float:
        """When the worker next has something to do, by its own clock."""
        is_waiting = self._in_flight is not None or self._failures
        return min(self._table.next_give_up_at(), inf if is_waiting else self._table.next_turn_at())

    def active_runs(self) -> tuple[()]:
        return ()  # The runner follows the clock too.

    blocked_runs = active_runs

    # Turns.

    def _consider_a_turn(self, now: float) -> None:
        table = self._table
        look_by, self._look_by = self._look_by, inf
        self._poll_at = min(self._poll_at, look_by)
        is_poll_due = self._poll_at <= time.monotonic()
        if is_poll_due:
            table.look_now()
            self._poll_at = time.monotonic() + self._settings.poll_interval
        # A wake comes by way of the store, so it is a sign that an outage is over.
        may_try = is_poll_due or bool(self._wake_times) or not self._failures
        # Claims put the poll off, but they do not ask about the jobs that are running.
        must_watch = is_poll_due or self._watch_at <= time.monotonic()
        while self._wake_times:
            table.expect(visible_at := self._wake_times.popleft())
            must_watch |= visible_at == WAKE_ALL
        if must_watch:
            table.watch_now()
            self._watch_at = time.monotonic() + self._settings.poll_interval
        if may_try and table.next_turn_at() <= now:
            turn = table.begin_turn(now, self._tasks)
            work = partial(take_turn, turn=turn)
            call = Call(work, lambda: self.wake())
            self._thread.submit(call, urgent=True)
            self._in_flight = turn, call

    def _end_turn(self, turn: Turn, call: Call[TurnReply]) -> None:
        try:
            reply = call.result()
        except StoreReplacedError as replaced:
            self._note_recovery()
            self._leave_old_store(replaced.generation)
            return
        except Exception as error:
            self._back_off(error)
            return
        # Only the history could have told whether a turn that failed was committed after all.
        may_be_recorded = self._failures > 0 and not turn.keeps_history
        self._note_recovery()
        if turn.declarations:
            self.heartbeat.begin_again()
        if turn.room:
            self._poll_at = time.monotonic() + self._settings.poll_interval
        gained, lost = self._table.end_turn(turn, reply)
        for lease in lost:
            self._interrupt(lease, "another worker has taken it over")
        if reply.to_interrupt:
            for lease, attempt in list(self._calls.items()):
                if lease.claim.id in reply.to_interrupt and not lease.is_void:
                    attempt.interrupt()
        for claim, is_renewed in zip(turn.renewals, reply.renewed, strict=True):
            if is_renewed:
                self._displaced.note_running(claim, reply.now)
        recorded = list(zip(turn.results, reply.recorded, strict=True))
        if reply.passed_over:
            recorded = [each for each in recorded if each[0].claim.id not in reply.passed_over]
        for result, row in recorded:
            if result.claim.series is not None:
                self._displaced.note_ended(result, row, reply.now)
            if row is not None and result.outcome is _SUCCEEDED:
                self._reporter.succeeded += 1
                continue
            try:
                if row is None:
                    report_ignored(result, may_be_recorded=may_be_recorded)
                else:
                    self._reporter.report(result, row, reply.now, self.runner)
            except Exception as error:
                log(ERROR, result.claim, f"ended as {result.outcome.name}, unreported", error)
        self._events.note_recorded(recorded)
        notify_waiters(result.claim.id for result in turn.results)
        self._pruner.note_turn([r.claim.name for r in turn.results], reply.after_now, reply.now)
        self._begin_runs(gained, reply.now)

    def _note_recovery(self) -> None:
        if self._failures:
            self._failures = 0
            logger.warning("The store at %s is working again", self._thread.store.label)

    def _leave_old_store(self, generation: int) -> None:
        for result in self._table.leave_old_store(generation):
            report_ignored(result)
        for lease in self._table.leases:
            self._interrupt(lease, "its store has been replaced")
        self._displaced = DisplacedSlots(self._tasks.triggers)
        self.heartbeat.begin_again()

    def _back_off(self, error: Exception) -> None:
        table = self._table
        logger.log(
            DEBUG if self._failures else WARNING,
            "The worker is waiting for its store: %s",
            str(error),
            exc_info=None if isinstance(error, StoreError) else error,
        )
        pause = min(_FIRST_BACKOFF * 2 ** min(self._failures, 10), _MAX_BACKOFF)
        if table.leases:
            pause = min(pause, self._settings.lease / 10)
        self._failures += 1
        self._poll_at = time.monotonic() + pause
        table.look_now()
        if not (table.is_claiming or table.leases):
            self._tries_left -= 1
            if self._tries_left <= 0 and table.results:
                logger.warning(
                    "Stopped without recording the end of %d stored job(s); "
                    "they will run again when their leases have lapsed",
                    len(table.results),
                )
                table.results.clear()

    # Runs.

    def _begin_runs(self, gained: list[Lease], now: Micros) -> None:
        # A reply can be so slow that the leases it brings are nearly over.
        self._give_up_on_old_leases(self._monotonic())
        if gained and gained[0].is_given_up and not self._has_warned_of_slow_claims:
            self._has_warned_of_slow_claims = True
            logger.warning(
                "A claim took most of its lease of %g s to arrive, so its jobs were released "
                "unrun; if that goes on, raise lease",
                self._settings.lease,
            )
        calls, jobs = {}, []
        for lease in gained:
            try:
                if lease.is_given_up or not self._table.is_claiming:
                    self._table.end(lease, ClaimResult(lease.claim, Outcome.RELEASED))
                elif isinstance(admitted := admit(lease.claim, self._tasks, now), ClaimResult):
                    self._table.end(lease, admitted)
                else:
                    (task, (args, kwargs)), call = admitted, LeasedAttempt(self, lease)
                    function = partial(task.function, **kwargs) if kwargs else task.function
                    jobs.append(self.runner.prepare(call, task.name, function, args, task.seconds))
                    calls[lease] = call
            except Exception as error:
                self._table.end(lease, ClaimResult.of_error(lease.claim, Outcome.FAILED, error))
        if calls:
            self._start_together(calls, jobs)

    def _start_together(self, calls: dict[Lease, "LeasedAttempt"], jobs: list[Job[Any]]) -> None:
        attempts = self.runner.admit(jobs, wants_runs=bool(self._reporter.events.listeners))
        if not attempts:
            self.stop_claiming()
            for lease in calls:
                self._table.end(lease, ClaimResult(lease.claim, Outcome.RELEASED))
            return
        self._calls.update(calls)
        self.runner.start(attempts)
        for lease, call in calls.items():
            if call.run is not None:
                self._events.note_start(lease.claim, call.run)

    def _end_run(self, lease: Lease, ended_at: Micros | None) -> None:
        if (call := self._calls.pop(lease, None)) is None:
            return  # An exit fell between its start and its entry here, and it has lapsed.
        if call.run is not None and not lease.is_void:
            self._events.note_end(lease.claim, call.run, call.duration)
        result = call.judge(ended_at)
        if not self._table.end(lease, result):
            report_ignored(result)

    def _warn_of_standstill(self) -> None:
        is_full = len(self._calls) >= self._settings.max_concurrency
        if (
            is_full
            and self._may_warn_at <= time.monotonic()
            and all(map(is_awaiting_result, self._calls.values()))
        ):
            self._may_warn_at = time.monotonic() + _STANDSTILL_WARNING_PERIOD
            logger.warning(
                "This worker's max_concurrency of %d is used up by tasks that await "
                "result(), so it stands still unless another worker runs the jobs they wait for; "
                "give those jobs a queue and a worker of their own, or raise max_concurrency",
                len(self._calls),
            )

    def _give_up_on_old_leases(self, now: float) -> None:
        for lease in self._table.give_up(now):
            if self._in_flight is not None or self._failures:
                self._interrupt(lease, "the store has not renewed its lease in time")
            else:
                lease.was_neglected = True
                self._interrupt(lease, "the process or its loop stalled for most of a lease")

    def _interrupt(self, lease: Lease, reason: str) -> None:
        if (call := self._calls.get(lease)) is not None and call.interrupt():
            log(WARNING, lease.claim, f"was interrupted, because {reason}")


class LeasedAttempt(KeptAttempt):
    """The part of a worker that a run calls, from its task or thread."""

    __slots__ = ("_began_at", "_lease", "_replay", "_worker", "duration")

    def __init__(self, worker: Worker, lease: Lease) -> None:
        super().__init__(lease.claim.attempts)
        self.duration = 0.0  # Measured only for a listener.
        self._began_at = inf
        self._worker = worker
        self._lease = lease
        self._replay: Replay | None = None

    def replay(self) -> Replay:
        """The run's steps. Most runs have none, so this is made on demand."""
        if self._replay is None:
            lease = self._lease
            self._replay = Replay(lease.claim, self._worker._thread, lambda: lease.is_void)
        return self._replay

    def judge(self, ended_at: Micros | None) -> ClaimResult:
        """The result of the claim, once the run has ended."""
        task = self._worker._tasks.by_name[self._lease.claim.name]
        if self._replay is None:
            return judge(self._lease, task, ended_at, self.result())
        plainly = partial(judge, self._lease, task, ended_at)
        return self._replay.conclude(self.result(), plainly)._replace(ended_at=ended_at)

    @property
    def subject(self) -> Subject:
        return self._lease.claim.subject

    def describe(self) -> KeptDetails:
        return details_of(self._lease, self._worker._tasks.triggers)

    def note_progress(self, progress: JobProgress) -> None:
        if self._worker._table.note_progress(self._lease, progress):
            self._worker.wake()

    def is_allowed(self) -> bool:
        # An earlier run may have blocked the loop since its start.
        self._began_at = now = self._worker._monotonic()
        return self._worker._table.is_safe(self._lease, now)

    def note_vacated(self) -> None:
        worker = self._worker
        if self.run is not None:
            self.duration = max(0.0, worker._monotonic() - self._began_at)
        worker._ended.append(self._lease)
        if not worker._is_woken:
            worker._is_woken = True
            worker.wake()

"""A scheduler's jobs, and the steps that every change of one is made of.

    pending --> running --> succeeded | failed
      |  ^        | |
      |  +--------+ +-----> cancelled    (back to pending: a retry, or a series between runs)
      +--> cancelled | expired           (or succeeded | failed, when a series runs out of slots)

A job that has ended is retired once its listeners and `on_error` have heard: it lets go of its
call, leaves its ring, and wakes its waiters. Callers change jobs through `registration` and
`requests`, and the loop through `admission` and `progress`. The rules for all four:

1. A state changes only under the lock, with its counters. Whoever's move succeeds has won the race.
2. A signal handler or a finalizer may register or cancel a keyless job at any call, so the lock is
   re-entrant, and a state that was read earlier proves nothing: only a successful move does.
3. Any call may also raise Ctrl-C. So a state and its counters change with no call between them,
   and what must follow can be done twice: `Requests.mend` repeats it for a caller, and
   `Progress.close` for the loop, which such an exception ends.
4. The user's objects die outside the lock. Whatever drops one keeps it in a `released` variable.
5. Only the loop touches timers. Everyone else changes the job and posts it to the inbox.
"""

from collections.abc import Generator, Hashable, Mapping, Sequence
from itertools import islice, takewhile
from types import FunctionType
from typing import Any

from aiodefer._callbacks import Place, name_of
from aiodefer._clock import Clock, VirtualClock, WallAnchor
from aiodefer._lock import new_lock

from .attempt import Attempt, attempts_of
from .deadlines import awaited_instant
from .events import EventKind, Events, new_attempt_event, new_event
from .groups import Groups, Pool
from .inbox import Inbox
from .indexes import Keys, Line, Tags
from .job import Job, Occurrence, Work
from .ring import Ring, unlink
from .series import Series
from .states import (
    CANCELLED,
    HELD,
    OPEN,
    PENDING,
    Hold,
    JobState,
)
from .statistics import Counters, Statistics
from .waiters import Waiters

# The longest that a wall-clock job goes without a look at the wall clock.
WALL_CHECK_INTERVAL = 10.0
_JOBS_PER_STEP = 1024
_MAX_UNSORTED_SAMPLES = 1024


# A forked child must not run the finalizers of its parent's arguments, such as temporary files.
_inherited: list[Job[Any]] = []


class JobTable:
    """It lasts as long as its scheduler, through stops and starts."""

    def __init__(self, clock: Clock) -> None:
        self.lingering: set[Attempt] = set()  # Threads that have outlived their attempt.
        self.is_paused = False
        self.lock = new_lock()
        self.events = Events(self.lock)
        self.waiters = Waiters(self.lock)
        self._start_afresh()
        self.set_clock(clock)

    def set_clock(self, clock: Clock) -> None:
        """Only while it has no jobs."""
        self.clock = clock
        self.is_virtual = isinstance(clock, VirtualClock)
        self.monotonic = clock.monotonic
        self.anchor = WallAnchor(clock)
        self.groups = Groups(self.inbox)

    def _start_afresh(self) -> None:
        self.phase = OPEN
        self.counters = Counters()
        self.inbox = Inbox(self.lock)
        self.counts = self.counters.jobs
        # Each job is in one of these from its acceptance until it is retired.
        self.one_shots, self.series = Ring(), Ring()
        self.keys = Keys()
        self.tags = Tags()
        self.paused: dict[Job[Any], Hold] = {}
        self.pools: Mapping[Place, Pool] = {}  # Those of its session, while there is one.
        self.unheard: list[Job[Any]] = []  # Cancelled with no loop to tell the listeners on.

    # What every transition is made of. These need the lock.

    def enter(self, job: Job[Any]) -> None:
        event = new_event("scheduled", job) if self.events.listeners else None
        (self.series if type(job._timing) is Series else self.one_shots).add(job)
        self.counts[PENDING] += 1
        if event is not None:
            self.events.undelivered.append(event)

    def move(self, job: Job[Any], old: JobState, new: JobState, kind: EventKind | None) -> bool:
        """A job that ends also leaves the indexes."""
        event = new_event(kind, job) if self.events.listeners and kind else None
        # Python runs handlers and finalizers only at calls, backward jumps and allocations.
        # There is none between this test and the event.
        if job._state is not old:
            return False
        job._state = new
        counts = self.counts
        counts[old] -= 1
        counts[new] += 1
        if event is not None:
            self.events.undelivered.append(event)
        if (self.paused or not job._options.is_plain) and job._has_ended():
            self.leave_indexes(job)
        return True

    def end_quietly(self, job: Job[Any], old: JobState, new: JobState) -> object | None:
        """`move` and `release` at once, for a one-shot job, which stays in the indexes.

        Returns the user's objects that the job held. None, with nothing changed, if the move is
        lost, or if anybody may have to hear of it.
        """
        callback, waiters = job._callback, self.waiters
        name = callback.__qualname__ if type(callback) is FunctionType else name_of(callback)
        released = callback, job._args, job._context
        # As in `move`, there is no call from these tests on.
        if self.events.listeners or job in self.paused or self.phase is not OPEN:
            return None
        following, previous = job._next, job._previous
        if job._state is not old or following is None or previous is None:
            return None
        if job in waiters.signals or job in waiters.futures:
            return None
        if self in waiters.signals and not (following._id or previous._id):
            return None  # It may be the last job that `join` waits for.
        job._state = new
        self.counts[old] -= 1
        self.counts[new] += 1
        job._callback, job._args = name, ()
        following._previous, previous._next = previous, following
        job._context = job._attempt = job._next = job._previous = None
        return released

    def leave_indexes(self, job: Job[Any]) -> None:
        options = job._options
        if self.paused:
            self.paused.pop(job, None)
        if options.tag is not None:
            self.tags.remove(options.tag, job)
        if options.roster is not None:
            options.roster.remove(job)
        if options.key is not None and (line := options.line) is not None:
            line.remove(job)
            self._pass_key_on(line)

    def close_attempt(self, attempt: Attempt) -> None:
        attempt.is_over = True
        if (roster := attempt.job._options.roster) in self.waiters.signals:
            self.waiters.notify(roster)
        if attempt.is_in_thread:
            self.lingering.add(attempt)
            if type(attempt.work) is Occurrence:
                attempt.work.series.lingering += 1
        else:
            self.vacate(attempt)

    def vacate(self, attempt: Attempt) -> None:
        """Free what `attempt` held besides its place in a pool, now that none of its code runs."""
        options = attempt.options
        if options.limit is not None:
            self.groups.release(attempt)
        if options.key is not None:
            if options.line.holder is attempt:
                options.line.holder = None
                self._pass_key_on(options.line)
        elif options.keeper is not None:
            options.keeper.note_vacated()

    def _pass_key_on(self, line: Line) -> None:
        if line.holder is not None:
            return
        if not line.jobs:
            self.keys.close(line)
        # A pending job that is in no timer has fallen due, and been waiting for this.
        elif (job := line.jobs[0])._entry is None or type(job._timing) is Series:
            self.inbox.post(job)

    def release(self, job: Job[Any]) -> object:
        """Retire `job`, but for waking its waiters. Returns the user's objects that it held."""
        released = job._let_go()
        unlink(job)
        return released

    def walk(self) -> Generator[Job[Any], None, None]:
        yield from self.one_shots.walk()
        yield from self.series.walk()

    def record_end(self, kind: EventKind, attempt: Attempt, error: Exception | None = None) -> None:
        if self.events.listeners:
            event = new_attempt_event(kind, attempt, self.monotonic(), error)
            self.events.undelivered.append(event)

    def is_held(self, job: Job[Any]) -> bool:
        """Whether its own pause keeps `job` from starting."""
        return self.paused.get(job) is HELD

    def post(self, work: Work) -> None:
        is_urgent = self.events.undelivered or (type(work) is Job and type(work._timing) is Series)
        if is_urgent:
            self.inbox.ring()
        self.inbox.post(work, self.needed_by(work._deadline))

    def needed_by(self, deadline: float) -> float:
        if (instant := awaited_instant(deadline)) is None:
            return deadline
        return min(self.anchor.to_monotonic(instant), self.monotonic() + WALL_CHECK_INTERVAL)

    # The rest take the lock themselves.

    def retire(self, job: Job[Any], *, keep_call: bool = False) -> None:
        """The last step for every job, after its listeners. It can be taken twice."""
        if job._next is not None:
            with self.lock:
                if keep_call:
                    unlink(job)
                    job._attempt = None
                else:
                    _released = self.release(job)
        waiters = self.waiters
        if waiters.signals or waiters.futures:
            waiters.notify_ended(job)
            if self in waiters.signals and self.is_joinable():
                waiters.notify(self)

    def is_joinable(self) -> bool:
        with self.lock:
            return self.one_shots.is_empty()

    def interrupt_attempts(self, job: Job[Any]) -> None:
        """Pass on the interrupts that the cancellation of `job` asked for."""
        for attempt in attempts_of(job):
            if attempt.is_interrupted or attempt.work is job:
                attempt.executor.interrupt(attempt)

    def deliver_early_events(self) -> None:
        """On a new loop: tell the listeners of what happened while there was none."""
        with self.lock:
            jobs, self.unheard = self.unheard, []
        self.events.deliver()
        for job in jobs:
            job._let_go()

    def newest_with_key(self, key: Hashable) -> Job[Any] | None:
        with self.lock:
            line = self.keys.lines.get(key)
            return line.jobs[-1] if line is not None and line.jobs else None

    def queued_behind(self, job: Job[Any]) -> list[Job[Any]]:
        """The later jobs of its key that asked for `on_conflict="queue"`, eldest first."""
        if (line := job._options.line) is None:
            return []
        with self.lock:
            newest_first = () if job._has_ended() else reversed(line.jobs)
            behind = list(takewhile(lambda other: other is not job, newest_first))
        return [each for each in reversed(behind) if each._options.on_conflict == "queue"]

    def live_jobs(self, name: str | None = None, tag: Hashable | None = None) -> list[Job[Any]]:
        """Soonest first."""
        with self.lock:
            found = self.walk() if tag is None else self.tags.jobs_of(tag)
            jobs = [job for job in found if not job._has_ended()]
        return sorted((job for job in jobs if name is None or job.name == name), key=Job._sort_key)

    def walk_in_steps(self) -> Generator[list[Job[Any]], None, None]:
        """Every job that is not yet retired, a few at a time."""
        walk = self.walk()
        try:
            while True:
                with self.lock:
                    some = list(islice(walk, _JOBS_PER_STEP))
                if not some:
                    return
                yield some
        finally:
            with self.lock:
                walk.close()

    def statistics(self) -> Statistics:
        with self.lock:
            return self.counters.snapshot()

    def tidy(self) -> None:
        if len(self.counters.lateness.unsorted) >= _MAX_UNSORTED_SAMPLES:
            with self.lock:
                self.counters.lateness.sort()

    def post_all(self, mail: Sequence[tuple[Work, float]]) -> None:
        with self.lock:
            for work, needed_by in mail:
                self.inbox.post(work, needed_by)

    def reset_after_fork(self, *, forget_jobs: bool) -> None:
        """In a child: the parent's threads are gone, with whatever they held."""
        self.lock = self.inbox.lock = self.events.lock = new_lock()
        self.waiters = Waiters(self.lock)
        self.lingering = set()
        if forget_jobs:
            for job in self.walk():
                job._state = CANCELLED  # Uncounted: the table starts afresh.
                unlink(job)
                _inherited.append(job)
            self.events.undelivered.clear()
            self._start_afresh()
        else:
            for attempt in self.keys.holders():
                self.vacate(attempt)
        self.groups = Groups(self.inbox)

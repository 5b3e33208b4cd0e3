"""Where pending work waits for its time, and how a series gets from one slot to the next."""

from collections.abc import Iterator
from datetime import datetime
from math import inf
from typing import Any

from aiodefer._log import logger
from aiodefer._policy.limit import rank_of
from aiodefer._policy.slots import LONGEST_CLOCK_STEP, warn_of_displaced, warn_of_rebase
from aiodefer._state.deadlines import WallDeadline, awaited_instant, to_deadline
from aiodefer._state.job import Job, Occurrence, Work, job_of
from aiodefer._state.progress import Progress
from aiodefer._state.series import Series
from aiodefer._state.states import EXPIRED, PENDING
from aiodefer._state.table import JobTable
from aiodefer.timers._heap import HeapTimeline
from aiodefer.timers._timeline import Timeline, disarm

from .outcomes import Outcomes
from .stop import Fate, Stop


class Filing:
    """Timelines by monotonic time, one for each priority; by wall time; and for a drain's flush."""

    def __init__(
        self, table: JobTable, progress: Progress, outcomes: Outcomes, timers: Timeline[Work]
    ) -> None:
        self._table = table
        self._progress = progress
        self._outcomes = outcomes
        self._stale: list[Timeline[Work]] = []
        self._highest_offset = -inf  # Of the wall clock from the monotonic one.
        self._timers = timers
        self.by_priority = {0: timers}  # Highest first. It is replaced, never changed.
        # By timestamp, so that a step moves nothing. The first is for priorities above 0.
        self.walls: list[HeapTimeline[Work]] = [HeapTimeline(), HeapTimeline()]
        self.flushed: HeapTimeline[Work] = HeapTimeline()  # By rank.
        self.stop: Stop | None = None

    def file(self, work: Work) -> None:
        """Put `work` where it should now wait, wherever it was."""
        if type(work) is Job and type(work._timing) is Series:
            self._file_series(work, work._timing)
        elif work._state is PENDING:
            self._file_under_deadline(work)
        elif self.stop is not None and self.stop.is_cancelling and isinstance(work, Job):
            self.stop.cancel(work)  # An exit may have come between its start and its attempt's.

    def file_new(self, job: Job[Any]) -> None:
        """`file`, for a job that has just been accepted."""
        deadline = job._deadline
        if not job._options.is_plain or self.stop is not None or deadline == inf:
            self.file(job)
        else:
            self._timers.arm(job, deadline, job._id)
            if deadline < self._table.inbox.alarm_at:
                self._wake_by(deadline)

    def begin_stop(self, stop: Stop) -> Iterator[None]:
        """Put all work to the rules of `stop`, now and whenever it is filed. Yields on the way."""
        self._stale += *self.by_priority.values(), *self.walls, self.flushed
        # A heap, because a wheel's rounding could take a job past the timeout.
        self._timers, self.flushed = HeapTimeline(), HeapTimeline()
        self.walls = [HeapTimeline(), HeapTimeline()]
        self.by_priority = {0: self._timers}
        self.stop = stop
        while self._stale:
            yield from self._stale[-1].clear_in_steps()
            self._stale.pop()
        # By way of the inbox, so that dropping a million jobs does not use up the others' time.
        for number, jobs in enumerate(self._table.walk_in_steps()):
            if number:
                yield
            works: list[Work] = list(jobs)
            for job in jobs:
                if type(series := job._timing) is Series and not stop.is_cancelling:
                    self._close_series(job, series)
                    works += series.occurrences
            self._table.post_all([(work, stop.urgency_of(work)) for work in works])

    def read_wall_clock(self, wall: HeapTimeline[Work], limit: int) -> None:
        """Hand work whose instant has come to the monotonic timers."""
        timestamp = self._table.clock.now().timestamp()
        offset = timestamp - self._table.monotonic()
        if offset < self._highest_offset - LONGEST_CLOCK_STEP:
            self._highest_offset = offset
            self._rebase_series()
        self._highest_offset = max(self._highest_offset, offset)
        for _ in range(limit):
            if (entry := wall.pop_due(timestamp)) is None:
                return
            work = entry[2]
            instant = awaited_instant(awaited := work._deadline)
            # Otherwise it was retimed, and so posted.
            if instant is not None and instant.timestamp() == entry[0]:
                monotonic = self._passed(instant)
                if self._progress.pin(work, awaited, monotonic):
                    self._timers_of(work).arm(work, monotonic, work._id)

    def take_slot(self, job: Job[Any], series: Series[Occurrence]) -> None:
        """Decide on the slot that is due."""
        if series.unstarted is not None:  # If it can no longer run, it must not displace this slot.
            self._outcomes.expire_if_late(series.unstarted)
        if job._has_ended():
            return
        now, displaced = self._table.monotonic(), series.displaced
        due, slot, skipped = series.take_slot(now - self._timers_of(job).last_tick(now))
        if skipped:
            self._progress.skip_slots(job, skipped)
            self._table.events.deliver()
        if due is not None and slot is not None:
            deadline = WallDeadline(due, self._passed(due)) if isinstance(due, datetime) else due
            if occurrence := self._progress.add_occurrence(job, deadline, to_deadline(slot)):
                self.file(occurrence)
        elif attempt := next((each._attempt for each in series.occurrences if each._attempt), None):
            warn_of_displaced(attempt.subject, displaced, series.displaced)
        elif series.lingering:
            warn_of_displaced(job._subject(), displaced, series.displaced)

    def _file_under_deadline(self, work: Work) -> None:
        disarm(work)
        timeline, inbox = self._timers_of(work), self._table.inbox
        if self.stop is not None:
            fate = self.stop.apply_rules(work)
            if fate is Fate.FLUSHED:
                self.flushed.arm(work, rank_of(work._options.priority, work._deadline), work._id)
            if fate is not Fate.ON_TIME:
                inbox.ring_from_loop()
                return
        elif self._table.paused and self._table.is_held(job_of(work)):
            return  # It waits nowhere, until `resume` or `run_now` posts it.
        # Another thread may retime it as we read. It then posts the job, or `admit` notices.
        deadline = work._deadline
        if deadline != inf:
            timeline.arm(work, deadline, work._id)
            if deadline < inbox.alarm_at:
                self._wake_by(deadline)
        elif (instant := awaited_instant(deadline)) is not None:
            wall = self.walls[work._options.priority <= 0]
            wall.arm(work, instant.timestamp(), work._id)
            if wall.might_be_first(work):
                inbox.ring()

    def _timers_of(self, work: Work) -> Timeline[Work]:
        priority = work._options.priority
        if priority not in self.by_priority:
            timelines = self.by_priority | {priority: self._timers.new_sibling()}
            self.by_priority = {each: timelines[each] for each in sorted(timelines, reverse=True)}
        return self.by_priority[priority]

    def _wake_by(self, deadline: float) -> None:
        table = self._table
        if self.stop is None and not table.is_virtual:
            table.inbox.set_alarm(deadline, deadline - table.monotonic())
        else:
            table.inbox.ring_from_loop()  # It must look again at what it is waiting for.

    def _file_series(self, job: Job[Any], series: Series[Occurrence]) -> None:
        if job._has_ended():
            return
        if self.stop is not None and self.stop.is_cancelling:
            self.stop.cancel(job)
            return
        is_paused = job in self._table.paused  # First: `resume` notes its time, and then ends this.
        if series.is_run_asked or series.resumed_at is not None:
            self._obey_requests(job, series)
        if is_paused and series.unstarted is not None:
            self._progress.skip_occurrence(series.unstarted)
        if (turn := series.next_in_turn()) is not None and turn._entry is None:
            self.file(turn)
        due = series.next_due()  # Even if paused: a delay counts from the end of the last run.
        if due is not None and not is_paused:
            self._progress.await_slot(job, to_deadline(due))
            self._file_under_deadline(job)
            return
        disarm(job)
        if series.has_run_its_course():
            self._end_series(job, series)
        elif (error := series.trigger_error()) is not None:
            self._outcomes.fail_series(job, error)
        elif self.stop is not None and not series.occurrences:
            self.stop.drop(job)

    def _obey_requests(self, job: Job[Any], series: Series[Occurrence]) -> None:
        extra, resumed_at = self._progress.take_requests(job)
        if resumed_at is not None:
            age = self._table.monotonic() - resumed_at
            self._progress.skip_slots(job, series.skip_slots(age, self._has_come))
            self._table.events.deliver()
        if extra is not None:
            self.file(extra)

    def _end_series(self, job: Job[Any], series: Series[Occurrence]) -> None:
        if not self._progress.end_series(job, series.final_state):
            return
        if series.final_state is EXPIRED:
            logger.warning("%s expired: %r ended without a run", job._subject(), series.trigger)
        self._table.events.deliver()
        self._progress.retire_if_done(job)

    def _close_series(self, job: Job[Any], series: Series[Occurrence]) -> None:
        if series.is_closed:
            return
        self._obey_requests(job, series)
        if job not in self._table.paused and self._has_come(series.next_due()):
            self.take_slot(job, series)
        self._progress.skip_slots(job, series.close())

    def _has_come(self, due: float | datetime | None) -> bool:
        if isinstance(due, datetime):
            return due <= self._table.clock.now()
        return due is not None and due <= self._table.monotonic()

    def _rebase_series(self) -> None:
        for jobs in self._table.walk_in_steps():
            for job in jobs:
                if type(series := job._timing) is Series and (seconds := series.slots.rebase()):
                    warn_of_rebase(job._subject(), seconds)
                    self.file(job)

    def _passed(self, instant: datetime) -> float:
        """The monotonic time of an instant that the wall clock has reached."""
        return min(self._table.anchor.to_monotonic(instant), self._table.monotonic())

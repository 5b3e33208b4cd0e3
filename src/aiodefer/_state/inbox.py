"""How any thread, signal handler or finalizer reaches the dispatcher."""

from collections import deque
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from heapq import heappop, heappush
from math import inf
from typing import Any

from aiodefer._policy.limit import rank_of
from aiodefer._runtime import BaseSignal

from .job import Job, Work

# More mail than this is worth a wake, even if none of it is urgent.
_MAX_UNREAD = 1024


class Inbox:
    """Mail is only a request to look at a job, so too much of it does no harm.

    No wake is lost: a sender adds its mail and looks at the bell under the lock, and the
    dispatcher hangs up the bell and looks for mail under the lock.
    """

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self.lock = lock
        self.is_open = False  # Whether there is a dispatcher.
        # Work to be filed again. A heap, so that under a flood the soonest is read first.
        self.arrivals: list[tuple[float, int, Work]] = []
        self.cancellations: deque[Job[Any]] = deque()
        self.groups: deque[Hashable] = deque()  # The keys of those whose room may have changed.
        self.alarm_at = -inf  # When the dispatcher will wake anyway.
        self.was_rung = False
        self.is_behind = False  # The dispatcher's last turn left due jobs unstarted.
        self._bell: BaseSignal | None = None  # What it sleeps on, while it does.

    # For senders. The first two need the lock.

    def post(self, work: Work, needed_by: float = -inf) -> None:
        """Have the dispatcher file `work` again, by this monotonic time."""
        if self.is_open:
            if needed_by < self.alarm_at or len(self.arrivals) > _MAX_UNREAD:
                self.ring()  # First, so that a Ctrl-C cannot leave the mail unannounced.
            if (priority := work._options.priority) > 0 and needed_by > -inf:
                needed_by = rank_of(priority, needed_by)  # So that no flood hides it.
            heappush(self.arrivals, (needed_by, work._id, work))

    def post_cancellation(self, job: Job[Any], is_urgent: bool) -> None:
        is_piling_up = len(self.cancellations) > _MAX_UNREAD and not self.was_rung
        if (is_urgent or is_piling_up) and self.is_open:
            self.ring()
        self.cancellations.append(job)

    def post_group(self, key: Hashable, *, is_urgent: bool) -> None:
        with self.lock:
            if is_urgent or len(self.groups) > _MAX_UNREAD:
                self.ring()
            self.groups.append(key)

    def ring(self) -> None:
        """Wake the dispatcher, from anywhere."""
        # All of it under the lock. trio's wake takes a lock too, and a signal handler may come
        # for ours while that one is held, so ours must always be the first.
        with self.lock:
            self.was_rung = True
            if (bell := self._bell) is not None:
                bell.set_soon()

    def ring_from_loop(self) -> None:
        """Wake the dispatcher more cheaply, from ordinary code on its own loop."""
        self.was_rung = True
        if (bell := self._bell) is not None:
            bell.set()
        self.alarm_at = -inf

    def set_alarm(self, deadline: float, seconds: float) -> None:
        """From the loop: have the dispatcher wake at `deadline`, `seconds` from now, if asleep."""
        if (bell := self._bell) is not None:
            bell.set_within(seconds)
            self.alarm_at = deadline

    # For the dispatcher.

    def take_arrivals(self, limit: int) -> tuple[list[Work], float]:
        """The soonest arrivals, and by when the first of the rest is needed."""
        arrivals = self.arrivals
        with self.lock:
            taken = [heappop(arrivals)[2] for _ in range(min(limit, len(arrivals)))]
            return taken, arrivals[0][0] if arrivals else inf

    def take_cancellations(self, limit: int) -> Iterable[Job[Any]]:
        with self.lock:
            take = self.cancellations.popleft
            return [take() for _ in range(min(limit, len(self.cancellations)))]

    def fall_asleep(self, bell: BaseSignal, alarm_at: float) -> bool:
        """Hang up `bell`. False if there is mail, so that it must not be waited for."""
        with self.lock:
            self._bell, self.alarm_at = bell, alarm_at
            if has_mail := self.has_mail():
                self.wake_up()
            return not has_mail

    def wake_up(self) -> None:
        self._bell, self.alarm_at = None, -inf  # Nobody need ring: it looks again before it sleeps.

    def is_asleep(self) -> bool:
        return not self.was_rung and self._bell is not None

    def has_mail(self) -> bool:
        return bool(self.was_rung or self.arrivals or self.cancellations or self.groups)

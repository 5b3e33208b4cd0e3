"""A clock for tests, which need never sleep."""

import math
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import count

import anyio
import anyio.lowlevel

from ._checks import Duration, to_seconds, to_utc
from ._clock import Activity, Follower, VirtualClock
from ._lock import new_lock
from ._runtime import Signal
from ._state.attempt import CURRENT_ATTEMPT
from .timers._heap import HeapTimeline
from .timers._timeline import Timer, disarm

# Time is added up in whole picoseconds, so that ten steps of 0.1 make exactly 1.
_TICKS_PER_SECOND = 10**12

_PATIENCE = 5.0  # Real seconds for a run to settle.
_BRIEF_PATIENCE = 0.25  # For a thread whose attempt is over, and the least that a drain allows.
_TURNS_BEFORE_POLLING = 50
_POLL_INTERVAL = 0.001
# A run with several tasks may wait in one while a wake or a cancellation reaches another.
_TURNS_TO_CONFIRM = 10


class _Sleeper(Timer):
    __slots__ = ("run", "signal")

    def __init__(self) -> None:
        self._entry = None
        self.run: Activity | None = CURRENT_ATTEMPT.get()
        self.signal = Signal()


class ManualClock(VirtualClock):
    """A `Clock` that moves only when the test says so.

    Delays, timeouts and retries all follow it, and a drain advances it by itself.

    Args:
        start: The wall clock's first reading, an aware datetime. By default midnight UTC on
            1 January 2000. The monotonic clock starts at 0.
    """

    def __init__(self, start: datetime | None = None) -> None:
        self._wall_at_zero = (
            datetime(2000, 1, 1, tzinfo=UTC) if start is None else to_utc(start, "start")
        )
        self._lock = new_lock()
        self._ticks = 0
        self._monotonic = 0.0
        self._followers: dict[object, Follower] = {}
        self._sleepers: HeapTimeline[_Sleeper] = HeapTimeline()
        self._serials = count()
        self._asleep: Counter[Activity] = Counter()
        self._awake_since: dict[Activity, float] = {}
        self._given_up: set[Activity] = set()
        self._limits: dict[object, int] = {}  # When each drain or scope gives up, in ticks.

    def monotonic(self) -> float:
        """The virtual seconds that have passed."""
        return self._monotonic

    def now(self) -> datetime:
        """The virtual wall clock's time, in UTC."""
        return self._wall_at_zero + timedelta(seconds=self._monotonic)

    async def advance(self, seconds: Duration) -> None:
        """Move both clocks on, deadline by deadline, and return once the runs have settled.

        A run has settled when it has ended, is in `sleep`, or waits for the result of another
        job. Threads count.

        Raises:
            RuntimeError: A run did none of these in five real seconds.
        """
        target = self._ticks + _to_ticks(to_seconds(seconds, "seconds"))
        self._awake_since, self._given_up = {}, set()
        self._poke()
        while True:
            if stuck := await self._settle(_PATIENCE, lambda: False):
                raise RuntimeError(
                    f"{', '.join(sorted(map(repr, stuck)))} has not settled after {_PATIENCE:g} "
                    "real seconds: a run must end or be in `await clock.sleep(...)` before the "
                    "clock can advance; give it what it waits for first"
                )
            if not self._step_towards(target):
                return

    async def sleep(self, seconds: Duration) -> None:
        """Wait for this much virtual time. In a callback, this is how to test a timeout."""
        if not (seconds := to_seconds(seconds, "seconds")):
            await anyio.lowlevel.checkpoint()
            return
        sleeper = _Sleeper()
        with self._lock:
            self._sleepers.arm(sleeper, self._monotonic + seconds, next(self._serials))
            if sleeper.run is not None:
                self._asleep[sleeper.run] += 1
                self._awake_since.pop(sleeper.run, None)
                self._given_up.discard(sleeper.run)
        try:
            await sleeper.signal.wait()
        finally:
            with self._lock:
                disarm(sleeper)
                self._count_as_awake(sleeper)

    def jump(self, seconds: Duration) -> None:
        """Move both clocks on at once, while nothing runs, as when the loop stalls."""
        with self._lock:
            ticks = self._ticks + _to_ticks(to_seconds(seconds, "seconds"))
            self._move(ticks, ticks / _TICKS_PER_SECOND)

    def step_wall(self, seconds: Duration) -> None:
        """Move only the wall clock, forward or back, as a time service or a suspend does."""
        zero = timedelta() if isinstance(seconds, timedelta) else 0
        is_back = isinstance(seconds, timedelta | int | float) and seconds < zero  # type: ignore[operator]
        step = timedelta(seconds=to_seconds(-seconds if is_back else seconds, "seconds"))
        with self._lock:
            self._wall_at_zero += -step if is_back else step
        self._poke()

    def __repr__(self) -> str:
        return f"<ManualClock at {self._monotonic:g} s, {self.now().isoformat()}>"

    def _follow(self, follower: Follower) -> Callable[[], object]:
        token = object()
        self._followers[token] = follower
        return lambda: self._followers.pop(token, None)

    async def _run_until(self, done: Callable[[], bool], limit: float) -> None:
        token = object()
        try:
            if limit != math.inf:
                self._limits[token] = _to_ticks(limit)
            while True:
                # A drain must end, so it leaves a stuck run behind, as a real clock would.
                patience = max(_BRIEF_PATIENCE, min(_PATIENCE, limit - self._monotonic))
                if stuck := await self._settle(patience, done):
                    self._given_up |= stuck
                elif done():
                    return
                elif (end := min(limit, max(self._next_deadline(), self._monotonic))) == math.inf:
                    await anyio.sleep(_POLL_INTERVAL)
                elif not self._step_towards(_to_ticks(end)):
                    return
        finally:
            self._limits.pop(token, None)

    def _next_deadline(self) -> float:
        with self._lock:
            deadline = self._sleepers.next_deadline()
        return min([deadline, *(each.next_deadline() for each in self._followers.copy().values())])

    def _step_towards(self, goal: int) -> bool:
        """Move to the next deadline, or to `goal` if that is sooner. False if already there."""
        # Several tasks may move the clock. None passes another's timeout before that has acted.
        target = min([goal, *self._limits.copy().values()])
        deadline = self._next_deadline()
        with self._lock:
            end = max(target / _TICKS_PER_SECOND, self._monotonic)
            # 0.1 + 0.2 is a little more than 0.3. Go the little further, rather than run early.
            if deadline <= end + 1e-9 + 4 * math.ulp(end):
                deadline = max(deadline, self._monotonic)
                self._move(min(target, _to_ticks(deadline)), deadline)
            elif self._ticks < target or self._monotonic < end:
                self._move(target, end)
            else:
                return target < goal
        return True

    def _move(self, ticks: int, monotonic: float) -> None:
        self._ticks = max(self._ticks, ticks)
        self._monotonic = max(self._monotonic, monotonic)
        while self._sleepers.next_deadline() <= self._monotonic:
            if (entry := self._sleepers.pop_due(self._monotonic)) is not None:
                self._count_as_awake(entry[2])
                entry[2].signal.set()
        self._poke()

    def _count_as_awake(self, sleeper: _Sleeper) -> None:
        run, sleeper.run = sleeper.run, None
        if run is not None:
            self._asleep[run] -= 1
            if not self._asleep[run]:
                del self._asleep[run]

    def _poke(self) -> None:
        for follower in self._followers.copy().values():
            follower.poke()

    async def _settle(self, patience: float, give_up: Callable[[], bool]) -> set[Activity]:
        """Wait until nothing more happens at this time. Returns the runs that are stuck, if any."""
        for turn in count():
            if turn < _TURNS_BEFORE_POLLING:
                await anyio.lowlevel.checkpoint()
            else:
                if stuck := self._find_stuck(patience):
                    return stuck
                await anyio.sleep(_POLL_INTERVAL)
            if give_up():
                break
            if self._is_at_rest():
                is_any_blocked = any(f.blocked_runs() for f in self._followers.copy().values())
                for _ in range(_TURNS_TO_CONFIRM if self._asleep or is_any_blocked else 2):
                    await anyio.lowlevel.checkpoint()
                if self._is_at_rest():
                    break
        return set()

    def _is_at_rest(self) -> bool:
        followers = self._followers.copy().values()
        # Twice, because a follower on another thread may be woken by a run that we saw end.
        return (
            all(follower.is_idle() for follower in followers)
            and not self._awake_runs()
            and all(follower.is_idle() for follower in followers)
        )

    def _awake_runs(self) -> set[Activity]:
        runs: set[Activity] = set()
        followers = self._followers.copy().values()
        for follower in followers:
            runs.update(follower.active_runs())
        for follower in followers:
            runs.difference_update(follower.blocked_runs())
        with self._lock:
            return runs.difference(self._asleep, self._given_up)

    def _find_stuck(self, patience: float) -> set[Activity]:
        now = time.monotonic()
        self._awake_since = {run: self._awake_since.get(run, now) for run in self._awake_runs()}
        stuck = set()
        for run, since in self._awake_since.copy().items():
            if run.is_lingering:
                if now - since > _BRIEF_PATIENCE:
                    self._given_up.add(run)
            elif now - since > patience:
                stuck.add(run)
        return stuck


def _to_ticks(seconds: float) -> int:
    whole, fraction = divmod(seconds, 1)
    return int(whole) * _TICKS_PER_SECOND + round(fraction * _TICKS_PER_SECOND)

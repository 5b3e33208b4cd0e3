"""Decides when a worker prunes the history, without waiting for the store."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from logging import DEBUG, WARNING
from math import inf

from aiodefer._log import logger
from aiodefer._policy.timescales import Micros, seconds_to_micros
from aiodefer.durable._store.base import Store
from aiodefer.durable._store.pruning import Pruning
from aiodefer.durable._store.thread import Call, StoreThread

from .settings import WorkerSettings

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 1.0, 600.0
# A busy task cannot wait for the interval: it is pruned after this many runs on one worker.
_RUNS_BETWEEN_PASSES = 10_000
# A step is followed by a pause this many times as long, so jobs keep most of the store's time.
_PAUSE_FACTOR = 9


class Pruner:
    """Runs one pass at a time on the store's thread, a step between turns.

    Args:
        is_paced: False under a virtual clock, which waits until all is done.
    """

    def __init__(
        self,
        thread: StoreThread,
        settings: WorkerSettings,
        wake: Callable[[], None],
        is_paced: bool,
    ) -> None:
        self._thread = thread
        history, keep_failed = settings.history, settings.keep_failed
        self._history = None if history is None else seconds_to_micros(history)
        self._keep_failed = None if keep_failed is None else seconds_to_micros(keep_failed)
        self._wake = wake
        self._pause_factor = _PAUSE_FACTOR if is_paced else 0
        tenth = min(inf if each is None else each for each in (history, keep_failed)) / 10
        self._interval = min(max(tenth, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        self._pass_at = -inf  # On the worker's clock.
        self._resume_at = -inf  # On the real clock.
        self._runs: Counter[str] = Counter()
        self._pruning: Pruning | None = None
        self._call: Call[bool] | None = None
        self._has_failed = False

    def is_idle(self) -> bool:
        return self._pruning is None

    def note_turn(self, ended: Iterable[str], now: float, stored_now: Micros) -> None:
        """Count the runs that a turn has recorded, by task, and begin a pass if one is due."""
        self._runs.update(ended)
        if self._pruning is not None:
            return
        if self._pass_at <= now:
            self._pass_at = now + self._interval
            self._runs.clear()
            self._pruning = Pruning(stored_now, self._history, self._keep_failed)
        elif busy := [name for name, runs in self._runs.items() if runs >= _RUNS_BETWEEN_PASSES]:
            for name in busy:
                del self._runs[name]
            self._pruning = Pruning(stored_now, self._history, names=busy)

    def step(self, may_go_on: bool) -> float:
        """Go on with the pass. Returns the real seconds until the next step, or until a wake."""
        if self._call is not None:
            if not self._call.is_done:
                return inf
            call, self._call = self._call, None
            may_go_on = self._has_more(call) and may_go_on
        if not may_go_on:
            self._pruning = None
        if self._pruning is None:
            return inf
        if (pause := self._resume_at - time.monotonic()) > 0:
            return pause
        call = Call(self._prune, self._wake)
        self._thread.submit(call)
        self._call = call
        return inf

    def _prune(self, store: Store) -> bool:
        assert self._pruning is not None
        began = time.monotonic()
        has_more = self._pruning.step(store)
        ended = time.monotonic()
        self._resume_at = ended + (ended - began) * self._pause_factor
        return has_more

    def _has_more(self, call: Call[bool]) -> bool:
        try:
            has_more = call.result()
        except Exception as error:
            # A single failure is most likely an outage, which the worker reports.
            level = WARNING if self._has_failed else DEBUG
            logger.log(level, "The history could not be pruned, and grows until it is: %s", error)
            self._has_failed = True
            return False
        self._has_failed &= has_more  # Only a whole pass shows that it works again.
        return has_more

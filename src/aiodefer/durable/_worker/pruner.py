"""Decides when a worker prunes the history and audits the steps, without waiting for the store."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from logging import DEBUG, WARNING
from math import inf

from aiodefer._clock import VirtualClock
from aiodefer._log import logger
from aiodefer._policy.timescales import Micros, seconds_to_micros
from aiodefer.durable._steps.audit import AUDIT_INTERVAL, Audit
from aiodefer.durable._store.base import Store
from aiodefer.durable._store.pruning import prune, prune_runs
from aiodefer.durable._store.thread import Call, StoreThread

from .settings import WorkerSettings

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 1.0, 600.0
# A busy task cannot wait for the interval: it is pruned after this many runs on one worker.
_RUNS_BETWEEN_PASSES = 10_000
# A step is followed by a pause this many times as long, so jobs keep most of the store's time.
_PAUSE_FACTOR = 9


class Pruner:
    """Prunes the store, and audits its steps, on the store's thread and between turns."""

    def __init__(
        self, thread: StoreThread, settings: WorkerSettings, wake: Callable[[], None]
    ) -> None:
        history, keep_failed = settings.history, settings.keep_failed
        self._history = None if history is None else seconds_to_micros(history)
        self._keep_failed = None if keep_failed is None else seconds_to_micros(keep_failed)
        tenth = min(inf if each is None else each for each in (history, keep_failed)) / 10
        self._interval = min(max(tenth, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        # A virtual clock waits until all is done.
        self._is_paced = not isinstance(settings.clock, VirtualClock)
        self._pass_at = self._audit_at = -inf  # On the worker's clock.
        self._runs: Counter[str] = Counter()
        self._store, self._audit = thread.store, Audit()
        chore = partial(_Chore, thread, wake, _PAUSE_FACTOR if self._is_paced else 0)
        self._pruning = chore("The history could not be pruned, and grows until it is: %s")
        self._auditing = chore("The jobs that wait for children could not be checked: %s")

    def is_idle(self) -> bool:
        return self._pruning.work is None and self._auditing.work is None

    def note_turn(self, ended: Iterable[str], now: float, stored_now: Micros) -> None:
        """Count the runs that a turn has recorded, by task, and begin a pass if one is due."""
        self._runs.update(ended)
        if self._pruning.work is not None:
            return
        if self._pass_at <= now:
            self._pass_at = now + self._interval
            self._runs.clear()
            self._pruning.work = prune(self._store, stored_now, self._history, self._keep_failed)
        elif busy := [name for name, runs in self._runs.items() if runs >= _RUNS_BETWEEN_PASSES]:
            for name in busy:
                del self._runs[name]
            self._pruning.work = prune_runs(self._store, stored_now, self._history, busy)

    def step(self, now: float, may_go_on: bool) -> float:
        """Go on with both. Returns the real seconds until the next step, or until a wake."""
        if self._audit_at <= now and may_go_on:
            self._audit_at = now + AUDIT_INTERVAL
            self._auditing.work = self._auditing.work or self._audit.run(self._store)
        until_audit = self._audit_at - now if self._is_paced and may_go_on else inf
        return min(self._pruning.step(may_go_on), self._auditing.step(may_go_on), until_audit)


@dataclass
class _Chore:
    """Long work on the store's thread, one short step at a time.

    Attributes:
        _complaint: Logged with the error, if a step fails.
        work: The pass that is under way. It yields between its steps, and an error ends it.
    """

    _thread: StoreThread
    _wake: Callable[[], None]
    _pause_factor: int
    _complaint: str
    work: Iterator[None] | None = None
    _resume_at: float = -inf  # On the real clock.
    _call: Call[bool] | None = None
    _has_failed: bool = False

    def step(self, may_go_on: bool) -> float:
        """Go on with the pass. Returns the real seconds until the next step, or until a wake."""
        if self._call is not None:
            if not self._call.is_done:
                return inf
            call, self._call = self._call, None
            may_go_on = self._has_more(call) and may_go_on
        if not may_go_on:
            self.work = None
        if self.work is None:
            return inf
        if (pause := self._resume_at - time.monotonic()) > 0:
            return pause
        call = Call(self._take_step, self._wake)
        self._thread.submit(call)
        self._call = call
        return inf

    def _take_step(self, store: Store) -> bool:
        assert self.work is not None
        # A generator that has raised cannot be run again, so no request may come before its step.
        # None bears on its work either.
        store.outbox = "settled"
        began = time.monotonic()
        has_more = next(self.work, False) is None
        ended = time.monotonic()
        self._resume_at = ended + (ended - began) * self._pause_factor
        return has_more

    def _has_more(self, call: Call[bool]) -> bool:
        try:
            has_more = call.result()
        except Exception as error:
            # A single failure is most likely an outage, which the worker reports.
            level = WARNING if self._has_failed else DEBUG
            logger.log(level, self._complaint, error)
            self._has_failed = True
            return False
        self._has_failed &= has_more  # Only a whole pass shows that it works again.
        return has_more

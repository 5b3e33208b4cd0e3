"""A worker's life, from one start to its stop: the thin layer that waits and spawns."""

import atexit
import os
import threading
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import anyio

from aiodefer._callbacks import fatal_part, is_fatal
from aiodefer._clock import Clock, VirtualClock
from aiodefer._log import logger
from aiodefer._loop.session import NO_DRAIN
from aiodefer._policy.timescales import Micros
from aiodefer._runtime import Latch, Signal, new_host
from aiodefer.durable._rules.rowset import ALREADY
from aiodefer.durable._store.base import PATIENCE, Store
from aiodefer.durable._store.thread import StoreThread

from .worker import Worker

# After a step that raised, so that an error which repeats does not spin the loop.
_PAUSE_AFTER_ERROR = 0.5
# In seconds: when to look for a job that another worker was picked for, unless a poll comes first.
_BACKUP = 1.0
# A full worker passes on all the jobs of this many seconds in one message.
_PASS_ON_AFTER = 0.02

# The workers on each virtual clock. Such a clock leaps as soon as every worker is idle, so neither
# a poll nor a NOTIFY would be in time, and the schedulers of a test wake each other directly.
_peers: dict[Worker, Clock] = {}


class WorkerDriver:
    """Steps a worker on the loop, and afterwards in a thread if it still holds anything."""

    def __init__(self, worker: Worker, thread: StoreThread, clock: Clock | None) -> None:
        self.worker = worker
        self.pid = os.getpid()
        self._host = new_host()
        self._thread = thread
        self._clock = clock
        self._contexts = AsyncExitStack()
        self._is_picked = False
        self._must_leave_loop = False
        self._has_left_loop = Latch()
        self._has_stepped = Signal()

    def is_on_loop(self) -> bool:
        return not (self._has_left_loop.is_set or self._host.is_dead())

    async def open(self) -> None:
        worker, host = self.worker, self._host
        worker.until_recorded = self._until_recorded
        await worker.runner.open()
        self._contexts.push_async_callback(worker.runner.close)
        self._thread.hold(self)
        subscriptions = ExitStack()
        subscriptions.callback(self._thread.store.watch(self._hear))
        if isinstance(self._clock, VirtualClock):
            subscriptions.callback(self._clock._follow(worker))
            _peers[worker] = self._clock
            subscriptions.callback(_peers.pop, worker)
        worker.poke()
        await host.open(self._step_on_loop, lambda: self._leave_loop(subscriptions))
        self._contexts.push_async_callback(host.close)

    async def stop(self, timeout: float) -> None:
        """Stop the worker and wait for its end. Any number of tasks may call this, even a run."""
        self.worker.stop_claiming()
        try:
            await self._wind_down(timeout)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True):
                await self._wind_down(NO_DRAIN)
            raise

    async def _wind_down(self, timeout: float) -> None:
        await self.worker.runner.stop(timeout)
        self._must_leave_loop = True
        self.worker.wake()
        await self.stopped()

    async def stopped(self) -> None:
        if self.is_on_loop():
            await self._has_left_loop.wait()

    async def close(self) -> None:
        """Close the worker's task groups. Call it after `stop`, on trio in the task of `open`."""
        self._must_leave_loop = True  # In case a KeyboardInterrupt cut the stop short.
        self.worker.wake()
        await self._contexts.aclose()

    async def _until_recorded(self) -> None:
        """For the runner's stop, which is one task on the worker's own loop."""
        give_up_at = anyio.current_time() + PATIENCE
        while self.is_on_loop() and not self.worker.has_recorded_all():
            if (left := give_up_at - anyio.current_time()) <= 0:
                return
            self._has_stepped = Signal()
            await self._has_stepped.wait_for(left)

    def _hear(self, at: Micros, picked: str | None) -> None:
        """Another process has made a job claimable, and may have picked one worker for it."""
        if picked in (None, self.worker.heartbeat.worker_id):
            self._is_picked |= picked is not None
            self.worker.expect_job(at)
        else:
            self.worker.look_within(_BACKUP)  # The other worker may have died.

    def _pass_on_if_full(self) -> None:
        """If this worker was picked for a job that it may have no room for, tell all the others."""
        if self._is_picked and (has_room := self.worker.has_room_to_spare()) is not None:
            self._is_picked = False
            if not has_room:
                self._thread.call_after(_PASS_ON_AFTER, _wake_all_workers)

    def _step(self) -> float:
        """Step the worker once. An error is logged; an exit goes to the loop, which then ends."""
        try:
            return self.worker.step()
        except BaseException as error:
            if is_fatal(error) and not self._has_left_loop.is_set:
                self._host.propagate(fatal_part(error))
            else:
                logger.exception("The worker met an unexpected error, and goes on")
            return _PAUSE_AFTER_ERROR

    async def _step_on_loop(self) -> None:
        while not self._must_leave_loop:
            # The new signal comes first, so that what happens during the step is not slept through.
            signal = Signal()
            self.worker.wake = signal.set
            pause = self._step()
            self._pass_on_if_full()
            self._has_stepped.set()
            await signal.wait_for(pause)

    def _leave_loop(self, subscriptions: ExitStack) -> None:
        subscriptions.close()
        self.worker.resign()
        self._has_left_loop.set()
        if self.worker.is_finished():
            self._thread.let_go(self)
        else:
            # A thread has outlived the stop, or the store is slow. Releasing a job that still
            # runs would let another worker run its key beside it, and the loop may close now.
            threading.Thread(
                target=self._step_in_thread, name="aiodefer-leases", daemon=True
            ).start()
        self._has_stepped.set()

    def _step_in_thread(self) -> None:
        # Python joins a run's thread first, and calls this next, which leaves time to release it.
        wait_at_exit = partial(threading.current_thread().join, PATIENCE)
        atexit.register(wait_at_exit)
        try:
            while True:
                event = threading.Event()
                self.worker.wake = event.set
                pause = self._step()
                if self.worker.is_finished():
                    return
                event.wait(min(pause, PATIENCE))
        finally:
            self._thread.let_go(self)
            atexit.unregister(wait_at_exit)


def tell_peers(clock: Clock | None, visible_at: Micros) -> None:
    """Tell the workers on this clock when a job becomes claimable, whatever their store."""
    for worker, its_clock in _peers.copy().items():
        if its_clock is clock:
            worker.expect_job(visible_at)


def _wake_all_workers(store: Store) -> None:
    store.read(lambda statements: statements.wake_workers(ALREADY))

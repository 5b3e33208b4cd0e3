"""A signal handler may raise at any moment of a call. That gets out, and nothing sticks."""

import asyncio
import gc
import inspect
import random
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count
from types import CoroutineType

import anyio
import pytest

from aiodefer import Debounce, Every, Scheduler

from .support import is_balanced, noop

PATIENCE = 20  # Only ever waited out by a test that is about to fail.
HOUR = 3600
KEYS = "new", "keyed", "debounced", "running", "series"

OPERATIONS = {
    "schedule": lambda t: t.schedule(0, t.note),
    "schedule a sync callback": lambda t: t.schedule(0, t.note_sync),
    "schedule with a key": lambda t: t.schedule(0, t.note, key="new", timeout=HOUR),
    "replace": lambda t: t.schedule(0, t.note, key="keyed", on_conflict="replace"),
    "replace a series": lambda t: t.schedule(0, t.note, key="series", on_conflict="replace"),
    "merge": lambda t: t.schedule(Debounce(0), t.note, key="debounced"),
    "cancel": lambda t: t.plain.cancel(),
    "cancel with a key": lambda t: t.keyed.cancel(),
    "cancel by key": lambda t: t.scheduler.cancel("keyed"),
    "interrupt": lambda t: t.running.cancel(interrupt=True),
    "reschedule": lambda t: t.plain.reschedule(0),
    "reset": lambda t: t.plain.reset(),
}


class Trial:
    """A scheduler with a job of each kind for an operation to act on, and a check of the damage."""

    def __init__(self, method):
        self.scheduler = Scheduler(stop_timeout=0)
        self.schedule = getattr(self.scheduler, method)
        self.ran = []

    async def note(self):
        self.note_sync()

    def note_sync(self):
        self.ran.append(None)

    def populate(self):
        """Returns a future that is done once the loop has taken all of it in."""
        schedule = self.scheduler.schedule_threadsafe
        self.plain = schedule(HOUR, self.note)
        self.keyed = schedule(HOUR, self.note, key="keyed")
        self.running = schedule(0, anyio.sleep_forever, key="running")
        debounced = schedule(Debounce(HOUR), self.note, key="debounced")
        series = schedule(Every(HOUR), self.note, key="series")
        self.known = [self.plain, self.keyed, self.running, debounced, series]
        self.futures = [job.future() for job in self.known]
        return schedule(0, self.note).future()

    async def check(self):
        scheduler = self.scheduler
        with anyio.fail_after(PATIENCE):
            await scheduler.schedule_threadsafe(0, self.note).result()
            # Whatever the operation made due is left alone: it has to run unaided.
            for job in self.known:
                if job is self.running or job.remaining > HOUR / 2:
                    job.cancel(interrupt=True)
            await scheduler.join()
            for key in KEYS:
                await scheduler.schedule_threadsafe(0, self.note, key=key).result()
            await scheduler.join()
            while not all(future.done() for future in self.futures):
                await anyio.sleep(0.001)
        counts = scheduler.statistics()
        assert is_balanced(counts)
        assert (counts.pending, counts.running, counts.failed, scheduler.jobs()) == (0, 0, 0, [])
        assert [scheduler.get(key) for key in KEYS] == [None] * len(KEYS)
        assert counts.succeeded <= len(self.ran) <= counts.runs


class CtrlC:
    """Raises in this thread at the n-th point of the block where CPython would run a handler.

    Those are the start of a Python function and the return of a built-in one.
    """

    def __init__(self, n):
        self._left = n
        self.place = None

    def __enter__(self):
        sys.setprofile(self._on_event)

    def __exit__(self, kind, error, traceback):
        sys.setprofile(None)
        assert error is not None or self.place is None, f"Ctrl-C {self.place} was swallowed"

    def _on_event(self, frame, event, function):
        code = frame.f_code
        if event not in ("call", "c_return") or code.co_filename == __file__:
            return
        if event == "call" and code.co_flags & inspect.CO_GENERATOR:
            return  # It may be closing, when no handler runs and an exception would be ignored.
        if self._left == 0:
            what = "on entry to" if event == "call" else f"after {function.__name__}() in"
            self.place = f"{what} {code.co_qualname}, {code.co_filename}:{frame.f_lineno}"
            raise KeyboardInterrupt
        self._left -= 1

    @contextmanager
    def blamed(self):
        try:
            yield
        except Exception as error:
            error.add_note(f"Ctrl-C came {self.place}")
            raise


def each_point():
    for n in count():
        yield (ctrl_c := CtrlC(n))
        if ctrl_c.place is None:
            assert n > 1
            return


@pytest.fixture(autouse=True)
def _no_collections():
    """An exception that is raised inside a finalizer or a collector's callback is ignored."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_ctrl_c_at_any_point_leaves_the_block_and_a_restart_finds_nothing_stuck(operation):
    for ctrl_c in each_point():
        trial = Trial("schedule_threadsafe")
        with ctrl_c.blamed():
            with suppress(KeyboardInterrupt), trial.scheduler:
                trial.populate().result(PATIENCE)
                with ctrl_c:
                    OPERATIONS[operation](trial)
            assert all(future.done() for future in trial.futures)
            with trial.scheduler:
                asyncio.run(trial.check())


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_thread_that_catches_ctrl_c_at_any_point_can_go_on(operation):
    for ctrl_c in each_point():
        trial = Trial("schedule_threadsafe")
        with ctrl_c.blamed(), trial.scheduler:
            trial.populate().result(PATIENCE)
            with suppress(KeyboardInterrupt), ctrl_c:
                OPERATIONS[operation](trial)
            asyncio.run(trial.check())


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("operation", OPERATIONS)
async def test_a_task_that_catches_ctrl_c_at_any_point_can_go_on(operation):
    for ctrl_c in each_point():
        trial = Trial("schedule")
        with ctrl_c.blamed():
            async with trial.scheduler:
                await asyncio.wrap_future(trial.populate())
                with suppress(KeyboardInterrupt), ctrl_c:
                    if isinstance(answer := OPERATIONS[operation](trial), CoroutineType):
                        await answer
                await trial.check()


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@pytest.mark.timeout(120, method="thread")  # The other method needs SIGALRM itself.
def test_a_real_signal_in_a_busy_caller_leaves_nothing_stuck():
    def keep_busy(schedule, note):
        give_up_at = time.monotonic() + PATIENCE
        while time.monotonic() < give_up_at:
            schedule(0, note)
            job = schedule(HOUR, note)
            job.reset()
            job.reschedule(0)
            job.cancel()
            schedule(0, note, key="keyed", on_conflict="replace")
            schedule(Debounce(0), note, key="debounced")
            trial.scheduler.cancel("keyed")
        pytest.fail("the signal was swallowed")

    dice = random.Random(1)
    with handling(signal.SIGALRM, signal.default_int_handler):
        for _ in range(40):
            trial = Trial("schedule_threadsafe")
            with suppress(KeyboardInterrupt), trial.scheduler:
                trial.populate().result(PATIENCE)
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.0001, 0.005))
                keep_busy(trial.schedule, trial.note)
            with trial.scheduler:
                asyncio.run(trial.check())


class Holder:
    """A key whose comparison, which needs the scheduler's lock, lasts until a signal is handled."""

    def __init__(self):
        self.is_holding, self.is_handled = threading.Event(), threading.Event()

    def __hash__(self):
        return hash("key")

    def __eq__(self, other):
        if not self.is_holding.is_set():
            self.is_holding.set()
            time.sleep(0.05)  # If the loop is not waiting by now, the test is only weaker.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            self.is_handled.wait(1)
        return False

    def handle(self, number, frame):
        self.is_handled.set()
        sys.exit(3)


@pytest.mark.parametrize("waiter", ["schedule", "schedule with a key", "cancel", "a run's end"])
def test_an_exit_while_the_loop_waits_for_the_lock_is_an_exit(waiter):
    scheduler, holder = Scheduler(), Holder()
    thread = threading.Thread(target=scheduler.cancel, args=[holder])

    async def have_the_lock_held():
        thread.start()
        assert holder.is_holding.wait(PATIENCE)

    async def main():
        async with scheduler:
            job = await scheduler.schedule(HOUR, noop, key="key")
            if waiter == "a run's end":
                await scheduler.schedule(0, have_the_lock_held)
            else:
                await have_the_lock_held()
                if waiter == "cancel":
                    job.cancel()
                else:
                    await scheduler.schedule(0, noop, **({"key": 1} if "key" in waiter else {}))
            await asyncio.sleep(PATIENCE)

    with handling(signal.SIGUSR1, holder.handle), pytest.raises(SystemExit, match="3"):
        asyncio.run(main())
    thread.join()
    assert is_balanced(scheduler.statistics())

"""Random operations against a slow and simple model.

Callbacks take no time here, so the model needs no slots and no turns: it only keeps deadlines.
"""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from math import inf

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from aiodefer import Cron, Debounce, Every, KeyConflictError, Retry, Scheduler, current_run
from aiodefer.testing import ManualClock

from .support import TIMERS

BACKOFF, MAX_WAIT, TIMES, PERIOD = 2, 7, 3, 5


@dataclass(eq=False)
class Plan:
    kind: str
    delay: int
    key: str | None
    failures: int  # Each run fails this many times. Two attempts are allowed, or one.
    on_stop: str | None
    label: int
    due: float = inf  # Of the next attempt.
    slot: float = inf
    first_call: float = 0
    attempt: int = 0
    runs: int = 0
    state: str = "pending"
    may_retry: bool = True

    @property
    def is_series(self):
        return self.kind in ("every", "cron")


class Model:
    def __init__(self):
        self.now = 0
        self.plans = []
        self.attempts = []

    def live(self):
        return [plan for plan in self.plans if plan.state == "pending"]

    def schedule(self, new, on_conflict):
        """The plan that the call returns, or None for a conflict."""
        rival = next((p for p in self.live() if new.key and p.key == new.key), None)
        if rival and rival.kind == new.kind == "debounce":
            first_call = self.now if rival.attempt else rival.first_call
            vars(rival).update(vars(new), first_call=first_call)
            rival.due = min(self.now + new.delay, first_call + MAX_WAIT)
            return rival
        if rival and on_conflict != "replace":
            return rival if on_conflict == "keep" else None
        if rival:
            rival.state = "cancelled"
        new.first_call = self.now
        new.due = new.slot = self.now + new.delay
        if new.kind == "debounce":
            new.due = min(new.due, self.now + MAX_WAIT)
        elif new.kind == "cron":
            new.due = new.slot = (self.now // PERIOD + 1) * PERIOD
        self.plans.append(new)
        return new

    def run_until(self, end, is_draining=False):
        while (plan := min(self.live(), key=lambda p: p.due, default=None)) and plan.due <= end:
            self.now = max(self.now, plan.due)
            self.attempts.append((self.now, plan.label))
            plan.attempt += 1
            if plan.attempt == 1 and plan.failures and plan.may_retry:
                plan.due = self.now + BACKOFF
                continue
            plan.runs += 1
            if not plan.is_series or plan.runs == TIMES:
                plan.state = "failed" if plan.failures >= plan.attempt else "succeeded"
            else:
                plan.slot += PERIOD
                plan.due, plan.attempt = inf if is_draining else plan.slot, 0

    def drain(self, timeout):
        for plan in self.live():
            rule = plan.on_stop or ("flush" if plan.kind == "debounce" else "wait")
            if plan.attempt:
                continue
            if plan.is_series or rule == "drop":
                plan.due = inf
            elif rule == "flush":
                plan.due = self.now
        self.run_until(self.now + timeout, is_draining=True)


delays = st.integers(0, 12)


class Machine(RuleBasedStateMachine):
    def __init__(self, portal, timers):
        super().__init__()
        self.portal = portal
        self.clock = ManualClock()
        self.scheduler = Scheduler(clock=self.clock, timers=timers(), on_error=lambda *_: None)
        self.model = Model()
        self.jobs, self.attempts, self.labels = {}, [], 0
        self.block = ExitStack()
        self.start()

    def start(self):
        self.block.enter_context(self.portal.wrap_async_context_manager(self.scheduler))

    def teardown(self):
        self.block.close()

    async def callback(self, label, failures):
        self.attempts.append((self.clock.monotonic(), label))
        if current_run().attempt <= failures:
            raise OSError

    def pass_time(self, seconds):
        self.portal.call(self.clock.advance, seconds)
        end = self.model.now + seconds
        self.model.run_until(end)
        self.model.now = end

    def pick(self, index):
        plan = self.model.plans[index % len(self.model.plans)]
        return plan, self.jobs[plan]

    @rule(
        kind=st.sampled_from(["delay", "datetime", "debounce", "every", "cron"]),
        delay=delays,
        key=st.sampled_from([None, "a", "b"]),
        failures=st.integers(0, 2),
        on_stop=st.sampled_from([None, "wait", "flush", "drop"]),
        on_conflict=st.sampled_from(["error", "replace", "keep"]),
        is_threadsafe=st.booleans(),
    )
    def schedule(self, kind, delay, key, failures, on_stop, on_conflict, is_threadsafe):
        self.labels += 1
        key = key or ("a" if kind == "debounce" else None)
        when = {
            "delay": delay,
            "datetime": self.clock.now() + timedelta(seconds=delay),
            "debounce": Debounce(delay, max_wait=MAX_WAIT),
            "every": Every(PERIOD, first=delay, times=TIMES),
            "cron": Cron(f"*/{PERIOD} * * * * *", times=TIMES),
        }[kind]
        method = self.scheduler.schedule_threadsafe if is_threadsafe else self.scheduler.schedule
        call = partial(
            method,
            *(when, self.callback, self.labels, failures),
            key=key,
            on_stop=on_stop,
            on_conflict=on_conflict,
            retry=Retry(2, backoff=BACKOFF, randomize=False),
        )
        call = call if is_threadsafe else partial(self.portal.call, call)
        plan = self.model.schedule(
            Plan(kind, delay, key, failures, on_stop, self.labels), on_conflict
        )
        if plan is None:
            with pytest.raises(KeyConflictError):
                call()
        else:
            job = call()
            assert self.jobs.setdefault(plan, job) is job
        self.pass_time(0)

    @rule(calls=st.lists(st.tuples(delays, st.integers(0, 1)), min_size=1, max_size=4))
    def schedule_without_options(self, calls):
        """A delay, a coroutine function and nothing else, from the loop: the fast path."""

        async def schedule_all():
            for delay, failures in calls:
                self.labels += 1
                plan = Plan("delay", delay, None, failures, None, self.labels, may_retry=False)
                self.model.schedule(plan, "error")
                self.jobs[plan] = await self.scheduler.schedule(
                    delay, self.callback, self.labels, failures
                )

        self.portal.call(schedule_all)
        self.pass_time(0)

    @precondition(lambda self: self.jobs)
    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        plan, job = self.pick(index)
        assert job.cancel() == (plan.state == "pending")
        if plan.state == "pending":
            plan.state = "cancelled"

    @precondition(lambda self: self.jobs)
    @rule(index=st.integers(0, 99), delay=delays, as_datetime=st.booleans())
    def reschedule(self, index, delay, as_datetime):
        plan, job = self.pick(index)
        if not plan.is_series:
            when = self.clock.now() + timedelta(seconds=delay) if as_datetime else delay
            assert job.reschedule(when) == (plan.state == "pending")
            plan.due = self.model.now + delay
            self.pass_time(0)

    @rule(seconds=st.integers(1, 8))
    def advance(self, seconds):
        self.pass_time(seconds)

    @precondition(lambda self: len(self.model.live()) > 2)
    @rule(mode=st.sampled_from(["drain", "cancel"]), timeout=delays)
    def stop_and_restart(self, mode, timeout):
        report = self.portal.call(self.scheduler.stop, mode, timeout)
        if mode == "drain":
            self.model.drain(timeout)
        assert Counter(report.dropped) == Counter(self.jobs[plan] for plan in self.model.live())
        assert report.interrupted == ()
        for plan in self.model.live():
            plan.state = "cancelled"
        self.block.close()
        self.start()

    @invariant()
    def agrees_with_the_model(self):
        plans = self.model.plans
        assert self.clock.monotonic() == self.model.now
        assert sorted(self.attempts) == sorted(self.model.attempts)
        assert [self.jobs[plan].state for plan in plans] == [plan.state for plan in plans]
        soonest_first = sorted(self.model.live(), key=lambda plan: plan.due)
        assert [(job, job.remaining) for job in self.scheduler.jobs()] == [
            (self.jobs[plan], plan.due - self.model.now) for plan in soonest_first
        ]
        counts, states = self.scheduler.statistics(), Counter(plan.state for plan in plans)
        assert (counts.scheduled, counts.runs) == (len(plans), len(self.attempts))
        for state in "pending", "running", "succeeded", "failed", "cancelled":
            assert getattr(counts, state) == states[state]


@pytest.mark.rules_only
@pytest.mark.parametrize("timers", TIMERS)
def test_the_scheduler_agrees_with_the_model(anyio_backend, timers):
    with start_blocking_portal(*anyio_backend) as portal:
        run_state_machine_as_test(
            lambda: Machine(portal, TIMERS[timers]),
            settings=settings(max_examples=15, stateful_step_count=40),
        )

"""Random limits, priorities, pauses and snoozes, checked by what must always hold."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from math import inf

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from aiodefer import Limit, Scheduler, Snooze
from aiodefer.testing import ManualClock

from .support import TIMERS, is_balanced

SLOTS = 3
LIMITS = {
    None: None,
    "few": Limit("few", concurrency=1, by=lambda plan: plan.group),
    "slow": Limit("slow", rate=2, per=5, by=lambda plan: plan.group),
    "both": Limit("both", concurrency=2, rate=3, per=7, by=lambda plan: plan.group),
}


@dataclass(eq=False)
class Plan:
    limit: str | None
    group: int
    priority: int
    takes: int
    snoozes: list = field(default_factory=list)  # Of (seconds, hold_limit).
    due: float = 0
    is_paused: bool = False
    is_running: bool = False
    job: object = None

    @property
    def budget(self):
        return self.limit and (self.limit, self.group)

    @property
    def rank(self):
        return -self.priority, self.due, self.job.id


class Machine(RuleBasedStateMachine):
    def __init__(self, portal, timers):
        super().__init__()
        self.portal, self.clock = portal, ManualClock()
        self.scheduler = Scheduler(clock=self.clock, timers=timers(), max_concurrency=SLOTS)
        self.plans, self.wrongs = [], []
        self.starts, self.held_until = defaultdict(list), defaultdict(lambda: -inf)
        self.block = ExitStack()
        self.block.enter_context(portal.wrap_async_context_manager(self.scheduler))

    def teardown(self):
        self.portal.call(self.scheduler.stop, "cancel")
        self.block.close()

    def running(self, budget=...):
        return sum(plan.is_running and budget in (..., plan.budget) for plan in self.plans)

    def has_room(self, plan, slack=0.0):
        now, limit = self.clock.monotonic(), LIMITS[plan.limit]
        if self.running() >= SLOTS or plan.due > now or plan.is_paused or self.scheduler.paused:
            return False
        if limit is None:
            return True
        window = limit.per * (1 + slack)
        recent = [time for time in self.starts[plan.budget] if time > now - window + 1e-9]
        return (
            self.running(plan.budget) < (limit.concurrency or inf)
            and len(recent) < (limit.rate or inf)
            and self.held_until[plan.budget] <= now
        )

    def waiting(self):
        return [plan for plan in self.plans if plan.job.state == "pending"]

    async def callback(self, plan):
        now = self.clock.monotonic()
        if not self.has_room(plan):
            self.wrongs.append(("started without room", now, plan))
        # Those that fall due at this very instant may not have been reached yet.
        rivals = [other for other in self.waiting() if other.budget == plan.budget]
        if any(o.due < now and not o.is_paused and o.rank < plan.rank for o in rivals):
            self.wrongs.append(("overtook", now, plan))
        self.starts[plan.budget].append(now)
        plan.is_running = True
        try:
            # It ends between two instants at which jobs fall due, so that each event is apart.
            await self.clock.sleep(plan.takes + 0.01 * (plan.job.id % 7 + 1))
        finally:
            plan.is_running = False
        if plan.snoozes:
            seconds, hold_limit = plan.snoozes.pop()
            plan.due = self.clock.monotonic() + seconds
            if hold_limit:
                self.held_until[plan.budget] = max(self.held_until[plan.budget], plan.due)
            raise Snooze(seconds, hold_limit=hold_limit)

    def settle(self, seconds=0):
        self.portal.call(self.clock.advance, seconds)

    @rule(
        plans=st.lists(
            st.builds(
                Plan,
                limit=st.sampled_from(list(LIMITS)),
                group=st.integers(0, 1),
                priority=st.integers(-1, 1),
                takes=st.integers(0, 6),
                snoozes=st.lists(st.tuples(st.integers(1, 8), st.booleans()), max_size=2),
            ),
            min_size=1,
            max_size=5,
        ),
        delay=st.integers(0, 3),
    )
    def schedule(self, plans, delay):
        async def register():
            for plan in plans:
                plan.due = self.clock.monotonic() + delay
                options = {"limit": LIMITS[plan.limit], "priority": plan.priority}
                plan.job = await self.scheduler.schedule(delay, self.callback, plan, **options)
                self.plans.append(plan)

        self.portal.call(register)
        self.settle()

    @rule(seconds=st.integers(1, 6))
    def pass_time(self, seconds):
        self.settle(seconds)

    @rule(index=st.integers(0), verb=st.sampled_from(["pause", "resume", "cancel"]))
    def steer(self, index, verb):
        if live := [plan for plan in self.plans if plan.job.state in ("pending", "running")]:
            plan = live[index % len(live)]
            plan.is_paused = verb == "pause" or (plan.is_paused and verb == "cancel")
            getattr(plan.job, verb)()
            self.settle()

    @rule(verb=st.sampled_from(["pause", "resume", "resume"]))
    def steer_all(self, verb):
        getattr(self.scheduler, verb)()
        self.settle()

    @invariant()
    def nothing_starts_without_room_or_out_of_turn(self):
        assert self.wrongs == []

    @invariant()
    def nothing_waits_while_it_has_room(self):
        assert [plan for plan in self.waiting() if self.has_room(plan, slack=1 / 50)] == []

    @invariant()
    def every_job_is_counted(self):
        counts = self.scheduler.statistics()
        assert is_balanced(counts)
        assert (counts.running, counts.failed_runs) == (self.running(), 0)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_invariants(backend):
    with start_blocking_portal(backend) as portal:
        run_state_machine_as_test(
            lambda: Machine(portal, TIMERS["heap"]),
            settings=settings(max_examples=40, stateful_step_count=25),
        )

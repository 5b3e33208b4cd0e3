"""Random traffic on two workers, held to what a limit promises."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from aiodefer import Limit, Retry, Snooze
from aiodefer.durable import DurableScheduler

from .support import ONE_LOOP, elapsed

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]

CONCURRENCY, RATE, PER = 2, 3, 10
LIMIT = Limit("host", concurrency=CONCURRENCY, rate=RATE, per=PER, by=lambda group, number: group)


@dataclass
class Expected:
    task: str
    group: int
    due: float
    is_paused: bool = False
    is_running: bool = False


class Model:
    def __init__(self, seed, clock):
        self.random, self.clock = random.Random(seed), clock
        self.live, self.paused_tasks, self.complaints = {}, set(), []
        self.running, self.holds, self.starts = Counter(), Counter(), {0: [], 1: []}
        self.waits = 0

    def recent(self, group, window):
        return sum(time > round(elapsed(self.clock) - window, 6) for time in self.starts[group])

    async def run(self, group: int, number: int):
        job, now = self.live[number], elapsed(self.clock)
        broken = {
            "early": now < job.due,
            "paused": job.is_paused or job.task in self.paused_tasks,
            "held": now < self.holds[group],
            "concurrency": self.running[group] >= CONCURRENCY,
            "rate": self.recent(group, PER) >= RATE,
        }
        self.complaints += [(rule, number, now) for rule, is_so in broken.items() if is_so]
        self.starts[group].append(now)
        self.running[group] += 1
        job.is_running = True
        # An odd length, so that no other run starts at the instant when this one sets a hold.
        await self.clock.sleep(round(self.random.uniform(0.1, 9), 4))
        self.running[group] -= 1
        job.is_running, now = False, elapsed(self.clock)
        match self.random.choice(["succeed"] * 5 + ["fail", "snooze", "hold"]):
            case "succeed":
                del self.live[number]
            case "fail":
                job.due = round(now + 2, 6)
                raise OSError
            case how:
                job.due = round(now + 4, 6)
                self.holds[group] = max(self.holds[group], job.due * (how == "hold"))
                raise Snooze(4, hold_limit=how == "hold")

    def check(self):
        assert self.complaints == []
        now = elapsed(self.clock)
        for number, job in self.live.items():
            if job.is_running or job.is_paused or job.task in self.paused_tasks or job.due > now:
                continue
            self.waits += 1
            assert (
                self.running[job.group] == CONCURRENCY
                or self.recent(job.group, PER + PER / 50) >= RATE
                or self.holds[job.group] > now
            ), f"job {number} waits at {now}, though its group has room"

    async def act(self, number, jobs, tasks):
        draw = self.random
        waiting = [each for each, job in self.live.items() if not job.is_running]
        victim, name = draw.choice(waiting or [None]), draw.choice("ab")
        match draw.choice(["schedule"] * 5 + ["cancel", "pause", "pause task"]):
            case "cancel" if waiting:
                assert await jobs.cancel(str(victim))
                del self.live[victim]
            case "pause" if waiting:
                job = self.live[victim]
                job.is_paused = not job.is_paused
                assert await (jobs.pause if job.is_paused else jobs.resume)(str(victim))
            case "pause task":
                self.paused_tasks ^= {name}
                await (jobs.pause_task if name in self.paused_tasks else jobs.resume_task)(name)
            case _:
                group, delay = draw.randrange(2), draw.choice([0, 0, 3])
                self.live[number] = Expected(name, group, round(elapsed(self.clock) + delay, 6))
                options = {"key": str(number), "priority": draw.choice([0, 0, 2, -1])}
                await jobs.schedule(delay, tasks[name], group, number, **options)


def build(db, clock, model, queues):
    jobs, tasks = DurableScheduler(db.url, clock=clock, queues=queues), {}
    for name in "ab":

        @jobs.task(name, limit=LIMIT, queue=name, retry=Retry(99, backoff=[2]))
        async def task(group: int, number: int):
            await model.run(group, number)

        tasks[name] = task
    return jobs, tasks


@pytest.mark.parametrize("seed", range(3))
async def test_no_limit_is_exceeded_and_nothing_waits_in_vain(sqlite, clock, seed):
    model = Model(seed, clock)
    one, tasks = build(sqlite, clock, model, ["a"] if seed else None)
    other, _ = build(sqlite, clock, model, ["b"] if seed == 1 else None)
    async with one, other:
        for number in range(70):
            await model.act(number, one, tasks)
            await clock.advance(model.random.choice([0, 0, 0.5, 3]))
            model.check()
        await one.stop("cancel")
        await other.stop("cancel")

    assert model.waits > 20
    assert all(len(starts) > RATE for starts in model.starts.values())

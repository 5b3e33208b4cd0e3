"""Random programs of steps on two workers, with faults and callers between any two commits.

A seed fixes the programs and the dice, but not the order in which the workers' threads commit.
AIODEFER_TEST_SEEDS sets how many seeds each database gets.
"""

import asyncio
import itertools
import logging
import os
import random
from collections import Counter, defaultdict
from contextlib import closing

import anyio
import pytest

from aiodefer import Every, JobCancelledError, Retry, current_run
from aiodefer.durable import DurableScheduler, StepFailedError, StoreError, steps
from aiodefer.durable._steps.row import StepRow

from .support import ONE_LOOP, elapsed

pytestmark = [pytest.mark.anyio, pytest.mark.existing_store, pytest.mark.parametrize(*ONE_LOOP)]

SEEDS = int(os.environ.get("AIODEFER_TEST_SEEDS", 2))
ROOTS, STORMY_ROUNDS, CALM_ROUNDS, LEASE = 5, 30, 200, 20
NAMES = [f"step {n}" for n in range(4)]
TABLES = ["jobs", "steps", "children", "budgets", "waitlists"]
FAULTS = {None: 80, "caller": 10, "lost answer": 5, "outage": 2, "crash": 2}

STRANDED = """SELECT id FROM aiodefer_jobs AS parent
    WHERE state = 'pending' AND waits_for = 'children' AND NOT EXISTS (
        SELECT 1 FROM aiodefer_jobs WHERE parent_id = parent.id AND state <> 'failed')"""


class Model:
    """Runs the programs, and notes whatever they see that breaks a promise.

    A *label* names what a job is for: a root's key, or a child's place in its parent's gather.
    An *owner* is a label with the job's id and, for a series, its slot. Steps belong to it.
    """

    def __init__(self, seed, db, clock):
        self.random, self.db, self.clock = random.Random(seed), db, clock
        self.caller = DurableScheduler(db.url, clock=clock, worker=False)
        self.history = self.random.choice([None, 10**6])
        self.is_stormy, self.workers, self.crashed = True, [], set()
        self.programs, self.roots, self.series = [], {}, set()
        self.complaints, self.serials = [], itertools.count()
        self.answers, self.reached_at, self.calls = {}, {}, Counter()
        self.ids, self.returned, self.raised = defaultdict(set), defaultdict(list), set()
        self.removed, self.lapsed = set(), set()  # Ids.
        self.accepted, self.saved_signals, self.received = {}, set(), set()

    def expect(self, is_so, *complaint):
        if not is_so:
            self.complaints.append((elapsed(self.clock), *complaint))

    # The programs.

    def new_program(self, depth=0):
        """Add a random program, and return its number."""
        draw = self.random
        kinds = ["run", "run", "pair", "sleep", "receive", *["gather"] * (2 - depth)]
        program = []
        for name in NAMES[: draw.randint(0, 2) if depth else draw.randint(2, 4)]:
            match kind := draw.choice(kinds):
                case "run" | "pair":
                    args = draw.choice([0, 0, 1, 2]), draw.random() < 0.5, draw.choice([0, 0, 4])
                case "sleep":
                    args = (draw.choice([0, 3, 25]),)
                case "receive":  # A child has no key, and so can get no signal.
                    args = (draw.choice([0, 6] if depth else [0, 6, 30, None]),)
                case "gather":
                    children = [self.new_program(depth + 1) for _ in range(draw.randint(0, 3))]
                    args = children, draw.random() < 0.5
            program.append((draw.choice([0, 0, 0, 5]), kind, name, args))
        self.programs.append(program)
        return len(self.programs) - 1

    async def call(self, task, label, number):
        id = current_run().stored_id
        owner = f"{label}#{id}" + (f"@{current_run().slot_at}" if label in self.series else "")
        self.ids[label].add(id)
        self.expect(self.ids[label] - {max(self.ids[label])} <= self.removed, "stored twice", label)
        saved = {step.name for step in await self.caller.steps(id) if step.state == "succeeded"}
        saved |= {name for each, name in self.answers if each == owner}
        answers = [label]
        try:
            for pause, kind, name, args in self.programs[number]:
                await self.clock.sleep(pause)
                self.reached_at.setdefault((owner, name), elapsed(self.clock))
                context = {"run": saved, "pair": saved, "gather": task}.get(kind)
                answer = await getattr(self, kind)(context, owner, name, *args)
                self.note_answer(owner, name, answer)
                answers.append(answer)
        except Exception as error:
            members = error.exceptions if isinstance(error, ExceptionGroup) else [error]
            is_planned = all("planned" in str(each) or "'job'" in str(each) for each in members)
            self.expect(is_planned, "an unplanned error", owner, error)
            self.raised.add(label)
            raise
        self.returned[label].append(repr(answers))
        return repr(answers)

    def note_answer(self, owner, name, answer):
        first = self.answers.setdefault((owner, name), answer)
        self.expect(answer == first, "an answer has changed", owner, name, first, answer)

    def has_waited(self, owner, name, seconds):
        return elapsed(self.clock) >= self.reached_at[owner, name] + seconds

    async def run(self, saved, owner, name, failures, is_caught, seconds):
        async def function() -> str:
            self.expect(name not in saved, "a saved step ran again", owner, name)
            self.calls[owner, name] += 1
            count = self.calls[owner, name]
            await self.clock.sleep(seconds)
            if count <= failures:
                raise OSError(f"planned, {owner} {name} {count}")
            return f"{owner} {name} {count}"

        try:
            answer = await steps.run(name, function)
        except StepFailedError as error:
            if not is_caught:
                raise
            answer = str(error)
        self.expect(f"{owner} {name} " in answer, "another's answer", owner, name, answer)
        return answer

    async def pair(self, saved, owner, name, failures, is_caught, seconds):
        async def run(name, *args):
            self.note_answer(owner, name, await self.run(saved, owner, name, *args))

        async with anyio.create_task_group() as group:
            group.start_soon(run, f"{name} left", failures, is_caught, 0)
            group.start_soon(run, f"{name} right", 0, False, seconds)

    async def sleep(self, _, owner, name, seconds):
        await steps.sleep(name, seconds)
        self.expect(self.has_waited(owner, name, seconds), "a sleep ended early", owner, name)

    async def receive(self, _, owner, name, timeout):
        try:
            id, sent_as, serial = await steps.receive(name, timeout=timeout)
        except TimeoutError:
            self.expect(self.has_waited(owner, name, timeout), "an early timeout", owner, name)
            return None
        self.expect((id, sent_as) == (current_run().stored_id, name), "a stray signal", owner)
        self.received.add(serial)
        return serial

    async def gather(self, task, owner, name, children, is_caught):
        rows = [(f"{owner}/{name}/{n}", number) for n, number in enumerate(children)]
        results = await steps.gather(name, task, rows, return_exceptions=is_caught)
        for (label, _), result in zip(rows, results, strict=True):
            if isinstance(result, JobCancelledError):
                is_right = int(str(result).split()[2]) in self.removed
            elif isinstance(result, Exception):
                is_right = label in self.raised or "lapsed" in str(result) or "cut" in str(result)
            else:
                is_right = result in self.returned[label]
            self.expect(is_right, "a wrong result", label, result)
        return list(map(str, results))

    # The workers, and their faults.

    def declare(self, jobs):
        @jobs.task("job", retry=Retry(2, backoff=[3]))
        async def job(label: str, number: int) -> str:
            return await self.call(job, label, number)

        return job

    def note_failure(self, job, error):
        if "lapsed" in str(error):
            self.lapsed.add(job.id)

    async def start_worker(self):
        options = {"lease": LEASE, "max_concurrency": 4, "history": self.history}
        jobs = DurableScheduler(
            self.db.url, clock=self.clock, on_error=self.note_failure, **options
        )
        self.declare(jobs)
        await jobs.start()
        thread, loop = jobs._lifetime.writer, asyncio.get_running_loop()
        dice, answer = random.Random(self.random.random()), thread._answer

        def answer_with_faults(works, **options):
            [fault] = dice.choices(list(FAULTS), FAULTS.values()) if self.is_stormy else [None]
            if fault == "caller":
                asyncio.run_coroutine_threadsafe(self.act(), loop).result()
            if jobs in self.crashed or fault == "outage":
                return [StoreError("no connection") for _ in works]
            answers = answer(works, **options)
            for step in answers:
                if isinstance(step, StepRow) and step.kind == "receive" and step.value:
                    self.saved_signals.add(int(step.value.strip("[]").split(",")[-1]))
            if fault == "crash":
                self.crashed.add(jobs)
            if fault in ("crash", "lost answer"):
                return [StoreError("the connection was cut") for _ in works]
            return answers

        thread._answer = answer_with_faults
        self.workers.append(jobs)

    async def replace_crashed_workers(self):
        while dead := [jobs for jobs in self.workers if jobs in self.crashed]:
            self.workers.remove(dead[0])
            await dead[0].stop("cancel")
            await self.start_worker()

    # The callers.

    async def schedule(self, task):
        key, number = f"root {len(self.roots)}", self.new_program()
        when = self.random.choice([1, 1, 1, Every(40, first=1, times=2)])
        if isinstance(when, Every):
            self.series.add(key)
        self.roots[key] = (await self.caller.schedule(when, task, key, number, key=key)).id

    async def send(self, key, name):
        id, serial = self.roots[key], next(self.serials)
        if await self.caller.send(key, name, [id, name, serial]):
            self.accepted[serial] = id, name
            if [id, name, serial] in [step.result for step in await self.caller.steps(id)]:
                self.saved_signals.add(serial)

    async def act(self):
        draw, caller = self.random, self.caller
        key, listed = draw.choice(list(self.roots)), await caller.jobs()
        match draw.choice(["send"] * 12 + ["retry"] * 4 + ["retry all", "delete", "cancel"]):
            case "send":
                await self.send(key, draw.choice(NAMES))
            case "retry" if failed := [job for job in listed if job.state == "failed"]:
                await caller.retry(draw.choice(failed).id)
            case "retry all":
                await caller.retry_all()
            case "delete" if listed:
                self.removed.add(id := draw.choice(listed).id)
                await caller.delete(id)
            case "cancel":
                self.removed.add(self.roots[key])
                await caller.cancel(key, interrupt=draw.random() < 0.5)

    async def storm(self):
        task = self.declare(self.caller)
        await self.schedule(task)
        for _ in range(2):
            await self.start_worker()
        for round in range(STORMY_ROUNDS):
            if round % 3 == 2 and len(self.roots) < ROOTS:
                await self.schedule(task)
            await self.act()
            if self.random.random() < 0.15:  # The runs go on, unaware that they can be taken over.
                self.db.execute("UPDATE aiodefer_jobs SET visible_at = 0 WHERE state = 'running'")
            await self.clock.advance(self.random.choice([0, 1, 2, 4]))
            await self.replace_crashed_workers()
        self.is_stormy = False
        await self.clock.advance(0)
        await self.replace_crashed_workers()

    async def calm(self):
        """With no more faults, retries and the awaited signals must bring every job to its end."""
        with closing(self.db.connect()) as connection:
            for _ in range(CALM_ROUNDS):
                await self.clock.advance(15)
                self.expect(not connection.execute(STRANDED).fetchall(), "a parent was not woken")
                if not connection.execute("SELECT 1 FROM aiodefer_jobs").fetchall():
                    break
                await self.caller.retry_all()
                for key, id in self.roots.items():
                    for step in await self.caller.steps(id):
                        if (step.kind, step.state) == ("receive", "waiting"):
                            await self.send(key, step.name)

    def check(self, log):
        assert self.complaints == []
        outbox = ["outbox"] if self.db.kind == "postgres" else []
        for table in TABLES + outbox + ([] if self.history else ["runs"]):
            assert self.db.execute(f"SELECT * FROM aiodefer_{table}") == [], table
        for key, id in self.roots.items():
            assert self.returned[key] or id in self.removed or key in self.series, key
        assert [record.getMessage() for record in log if record.levelno >= logging.ERROR] == []

        assert self.received <= self.accepted.keys()
        # A signal that a `receive` has saved is received, even if its job is then ended unawares.
        unreceived = Counter(
            (id, name)
            for serial, (id, name) in self.accepted.items()
            if serial not in self.received
            and not (serial in self.saved_signals and id in self.removed | self.lapsed)
        )
        warned = Counter(
            (record.job_id, name)
            for record, name in itertools.product(log, NAMES)
            if record.levelno == logging.WARNING and f"signal {name!r}" in record.getMessage()
        )
        assert unreceived == warned


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_every_promise_of_steps_holds_under_faults(db, clock, caplog, monkeypatch, seed):
    monkeypatch.setattr("aiodefer.durable._steps.replay._PAUSES", (0.001, 0, 0))
    model = Model(seed, db, clock)
    async with model.caller:
        try:
            await model.storm()
            await model.calm()
        finally:
            model.is_stormy = False
            for jobs in model.workers:
                await jobs.stop("cancel")
    model.check(caplog.records)

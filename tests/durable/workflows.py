"""An application of workflows, for the tests' worker processes."""

import logging
import os
import uuid

import anyio

from aiodefer import current_run
from aiodefer.durable import DurableScheduler, steps

from .service import write


async def stamp(label, name):
    """A step with a new answer at each run, so that the journal shows any second answer."""

    async def draw() -> str:
        write("ran", f"{label}.{name}")
        await anyio.sleep(float(os.environ["STEP_SECONDS"]))
        return uuid.uuid4().hex

    write("answer", f"{label}.{name}={await steps.run(name, draw)}")


def declare_workflow(jobs):
    @jobs.task("leaf")
    async def leaf(label: str, value: int) -> int:
        write("child", f"{label}={current_run().stored_id}")
        return value

    @jobs.task("part")
    async def part(label: str, number: int, index: int) -> int:
        write("child", f"{label}={current_run().stored_id}")
        await stamp(label, "work")
        rows = [(f"{label}/{n}", n) for n in range(2)] if index == 0 else None
        return number * index + (sum(await steps.gather("leaves", leaf, rows)) if rows else 0)

    @jobs.task("workflow")
    async def workflow(number: int, width: int):
        await stamp(number, "first")
        rows = [(f"{number}/{n}", number, n) for n in range(width)]
        parts = await steps.gather("parts", part, rows)
        await steps.sleep("rest", 0.05)
        bonus = await steps.receive("bonus", int)
        await stamp(number, "last")
        write("result", f"{number}={','.join(map(str, [*parts, bonus]))}")

    return workflow


def expected_result(number, width):
    """What a workflow writes, if its bonus is minus its number."""
    return ",".join(map(str, [1, *(number * n for n in range(1, width)), -number]))


def work(url, directory, lease, step_seconds):
    """Be a worker, until killed."""
    os.environ.update(DIRECTORY=str(directory), STEP_SECONDS=str(step_seconds))
    logging.basicConfig(filename=directory / "log", level=logging.INFO)

    async def serve():
        jobs = DurableScheduler(url, lease=lease, poll_interval=0.2, max_concurrency=8)
        declare_workflow(jobs)
        async with jobs:
            write("worker", "started")
            await anyio.sleep_forever()

    anyio.run(serve)

"""Workflows whose steps are saved in a database, each committed before the next one begins.

A workflow takes a number and passes it through `length` steps in a row. Each step adds one, and
hands its workflow's number and its own index to `on_step`. `run` starts a workflow for each number,
and returns their ids once every outcome is committed. `results` reads those outcomes back.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from uuid import uuid4

OnStep = Callable[[int, int], None]

# Variants of DBOS.
ASYNC, SYNC = "async", "sync"

# How many workflows DBOS runs at once: one for each connection of its default pool.
_AT_ONCE = 20


class Aiodefer:
    """A `DurableScheduler` with its defaults and its worker running. The task keeps its result."""

    def __init__(self, url: str, length: int, on_step: OnStep) -> None:
        from aiodefer.durable import DurableScheduler, steps

        self._jobs, self._ended = DurableScheduler(url), asyncio.Queue()

        async def add_one(number: int, index: int, total: int) -> int:
            on_step(number, index)
            return total + 1

        @self._jobs.task("workflow", keep_result=True)
        async def workflow(number: int) -> int:
            total = number
            for index in range(length):
                total = await steps.run(f"add-{index}", add_one, number, index, total)
            self._ended.put_nowait(number)
            return total

        self._task = workflow

    @classmethod
    @asynccontextmanager
    async def open(cls, url: str, length: int, on_step: OnStep) -> AsyncIterator["Aiodefer"]:
        workflows = cls(url, length, on_step)
        async with workflows._jobs:
            yield workflows

    async def run(self, numbers: Sequence[int]) -> list[int]:
        stored = await asyncio.gather(*(self._jobs.schedule(0, self._task, n) for n in numbers))
        for _ in numbers:
            await self._ended.get()
        while (await self._jobs.statistics()).running:
            await asyncio.sleep(0.001)
        return [job.id for job in stored]

    async def results(self, ids: Sequence[int]) -> list[int]:
        return await asyncio.gather(*map(self._jobs.result, ids))


class Dbos:
    """DBOS with its defaults, which include no Conductor and no telemetry, and with quiet logs.

    Workflows are called directly, which spares them a queue's polling and its transactions. They
    are `async` functions on the loop, or `sync` ones in threads.
    """

    def __init__(self, dbos, length: int, on_step: OnStep, variant: str) -> None:
        self._dbos, self._variant = dbos, variant

        @dbos.DBOS.step()
        async def add_one(number: int, index: int, total: int) -> int:
            on_step(number, index)
            return total + 1

        @dbos.DBOS.workflow()
        async def workflow(number: int) -> int:
            total = number
            for index in range(length):
                total = await add_one(number, index, total)
            return total

        @dbos.DBOS.step()
        def add_one_sync(number: int, index: int, total: int) -> int:
            on_step(number, index)
            return total + 1

        @dbos.DBOS.workflow()
        def workflow_sync(number: int) -> int:
            total = number
            for index in range(length):
                total = add_one_sync(number, index, total)
            return total

        self._workflow, self._workflow_sync = workflow, workflow_sync

    @classmethod
    @asynccontextmanager
    async def open(
        cls, url: str, length: int, on_step: OnStep, variant: str
    ) -> AsyncIterator["Dbos"]:
        import dbos

        config = {"system_database_url": url, "enable_otlp": False, "log_level": "ERROR"}
        dbos.DBOS(config={"name": "benchmark", "application_version": "1", **config})
        try:
            workflows = cls(dbos, length, on_step, variant)
            dbos.DBOS.launch()
            yield workflows
        finally:
            await asyncio.to_thread(dbos.DBOS.destroy, destroy_registry=True)

    async def run(self, numbers: Sequence[int]) -> list[str]:
        places = asyncio.Semaphore(_AT_ONCE)

        async def call(number: int) -> str:
            async with places:
                with self._dbos.SetWorkflowID(id := str(uuid4())):
                    await self._workflow(number)
            return id

        def call_sync(number: int) -> str:
            with self._dbos.SetWorkflowID(id := str(uuid4())):
                self._workflow_sync(number)
            return id

        if self._variant == ASYNC:
            return await asyncio.gather(*map(call, numbers))
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(call_sync, numbers))

    async def results(self, ids: Sequence[str]) -> list[int | None]:
        found = await self._dbos.DBOS.list_workflows_async(workflow_ids=ids, status="SUCCESS")
        outputs = {each.workflow_id: each.output for each in found}
        return [outputs.get(id) for id in ids]


def open_workflows(name: str, url: str, length: int, on_step: OnStep, variant: str):
    if name == "DBOS":
        return Dbos.open(url, length, on_step, variant)
    return Aiodefer.open(url, length, on_step)

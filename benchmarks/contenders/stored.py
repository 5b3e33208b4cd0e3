"""Job queues in a database. A job carries one number, which its task hands to `on_run`.

`open` connects, and with `install` creates the schema. Leaving `working` stops the worker
gracefully, so the outcome of every job that ran has been committed by then.

aiodefer and PgQueuer can have several `tasks`, among which `fill` shares its jobs out, a task at a
time. With `is_keyed`, `fill` gives each job a key of its own.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta

from ..databases import new_postgres_database, new_sqlite_database

OnRun = Callable[[int], None]

_POOL_SIZE = 10


def _task_names(count: int) -> list[str]:
    return ["report", *(f"report{number}" for number in range(1, count))]


class Aiodefer:
    """A `DurableScheduler` with its defaults, but for `options`."""

    def __init__(self, url: str, *, tasks: int = 1, is_keyed: bool = False, **options) -> None:
        self._url, self._options = url, options
        self._names, self._key = _task_names(tasks), str if is_keyed else None
        self._jobs, self._tasks = self._build(None, worker=False)

    @classmethod
    @asynccontextmanager
    async def open(cls, url: str, *, install: bool, **options) -> AsyncIterator["Aiodefer"]:
        queue = cls(url, **options)
        async with queue._jobs:  # It installs its schema whenever that is missing.
            yield queue

    async def enqueue(self, number: int, delay: float = 0) -> None:
        await self._jobs.schedule(delay, self._tasks[0], number)

    async def fill(self, numbers: Sequence[int]) -> None:
        if hasattr(self._jobs, "schedule_many"):
            for index, task in enumerate(self._tasks):
                share = numbers[index :: len(self._tasks)]
                await self._jobs.schedule_many(0, task, zip(share), key=self._key)
        else:  # `--before` may name 0.1.
            await asyncio.gather(*map(self.enqueue, numbers))

    async def count(self) -> int:
        counts = await self._jobs.statistics()
        return counts.pending + counts.running + counts.failed

    def working(self, on_run: OnRun):
        return self._build(on_run, worker=True)[0]

    def _build(self, on_run: OnRun | None, *, worker: bool):
        from aiodefer.durable import DurableScheduler

        jobs = DurableScheduler(self._url, worker=worker, **self._options)

        def add_task(name: str):
            @jobs.task(name)
            async def report(number: int) -> None:
                on_run(number)

            return report

        return jobs, [add_task(name) for name in self._names]


class PgQueuer:
    """On an asyncpg pool, with its default durable tables, dequeuing in batches of 100."""

    def __init__(self, pgqueuer, pool, *, tasks: int = 1, is_keyed: bool = False) -> None:
        self._names, self._is_keyed = _task_names(tasks), is_keyed
        self._queries = pgqueuer.Queries(pgqueuer.AsyncpgPoolDriver(pool))
        self._manager = pgqueuer.QueueManager(self._queries)

    @classmethod
    @asynccontextmanager
    async def open(cls, url: str, *, install: bool, **options) -> AsyncIterator["PgQueuer"]:
        import asyncpg
        import pgqueuer

        async with asyncpg.create_pool(url, min_size=_POOL_SIZE, max_size=_POOL_SIZE) as pool:
            queue = cls(pgqueuer, pool, **options)
            if install:
                await queue._queries.install()
            yield queue

    async def enqueue(self, number: int, delay: float = 0) -> None:
        await self._queries.enqueue("report", b"%d" % number, 0, timedelta(seconds=delay))

    async def fill(self, numbers: Sequence[int]) -> None:
        for index, name in enumerate(self._names):
            share = numbers[index :: len(self._names)]
            payloads = [b"%d" % number for number in share]
            keys = list(map(str, share)) if self._is_keyed else None
            names, priorities = [name] * len(share), [0] * len(share)
            await self._queries.enqueue(names, payloads, priorities, dedupe_key=keys)

    async def count(self) -> int:
        return sum(each.count for each in await self._queries.queue_size())

    @asynccontextmanager
    async def working(self, on_run: OnRun) -> AsyncIterator[None]:
        async def report(job) -> None:
            on_run(int(job.payload))

        for name in self._names:
            self._manager.entrypoint(name)(report)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._manager.run(batch_size=100))
            yield
            self._manager.shutdown.set()


class Procrastinate:
    """On its psycopg pool, running 100 jobs at once, and deleting those that succeed."""

    def __init__(self, app) -> None:
        self._app = app
        self._on_run: OnRun | None = None

        @app.task(name="report")
        async def report(number: int) -> None:
            self._on_run(number)

        self._task = report

    @classmethod
    @asynccontextmanager
    async def open(cls, url: str, *, install: bool) -> AsyncIterator["Procrastinate"]:
        from procrastinate import App, PsycopgConnector

        app = App(connector=PsycopgConnector(conninfo=url, min_size=_POOL_SIZE))
        async with app.open_async():
            if install:
                await app.schema_manager.apply_schema_async()
            yield cls(app)

    async def enqueue(self, number: int) -> None:
        await self._task.defer_async(number=number)

    async def fill(self, numbers: Sequence[int]) -> None:
        await self._task.batch_defer_async(*({"number": number} for number in numbers))

    async def count(self) -> int:
        return sum(each["jobs_count"] for each in await self._app.job_manager.list_queues_async())

    @asynccontextmanager
    async def working(self, on_run: OnRun) -> AsyncIterator[None]:
        self._on_run = on_run
        running = self._app.run_worker_async(
            concurrency=100, delete_jobs="successful", install_signal_handlers=False
        )
        async with asyncio.TaskGroup() as group:
            worker = group.create_task(running)
            yield
            worker.cancel()  # Its graceful stop: running jobs finish first.


_BY_NAME = {
    "aiodefer-postgres": (Aiodefer, new_postgres_database),
    "aiodefer-sqlite": (Aiodefer, new_sqlite_database),
    "PgQueuer": (PgQueuer, new_postgres_database),
    "Procrastinate": (Procrastinate, new_postgres_database),
}


def new_database(name: str):
    return _BY_NAME[name][1]()


def open_queue(name: str, url: str, *, install: bool = True, **options):
    return _BY_NAME[name][0].open(url, install=install, **options)

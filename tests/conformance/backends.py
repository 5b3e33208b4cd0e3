"""One face on `Scheduler` and `DurableScheduler`, so that a scenario is written once.

Options pass through untouched. What only one side has is reached through `.scheduler`.
"""

import dataclasses

import pytest

from aiodefer import JobCancelledError, JobExpiredError, Scheduler, Statistics
from aiodefer.durable import DurableScheduler

from ..scheduler.support import is_balanced

# A store takes these where a task is declared, and the others where a job is scheduled.
TASK_OPTIONS = {"retry", "timeout", "limit", "queue", "keep_result"}


class Backend:
    async def __aenter__(self):
        await self.scheduler.__aenter__()
        return self

    async def __aexit__(self, *exc_info):
        return await self.scheduler.__aexit__(*exc_info)

    async def stop(self, *args, **options):
        await self.scheduler.stop(*args, **options)

    async def expect_counts(self, **expected):
        """Compare the statistics. A store keeps only some of those that memory does."""
        assert expected.keys() <= {field.name for field in dataclasses.fields(Statistics)}
        counts = dataclasses.asdict(await self.statistics())
        kept = expected.keys() & counts.keys()
        assert {name: counts[name] for name in kept} == {name: expected[name] for name in kept}


class Memory(Backend):
    is_stored = False

    def __init__(self, **options):
        self.scheduler = Scheduler(**options)

    async def schedule(self, when, callback, *args, **options):
        return await self.scheduler.schedule(when, callback, *args, **options)

    def declare(self, trigger, callback, name="series", **options):
        assert (
            self.scheduler.scheduled(trigger, name=name, key=name, **options)(callback) is callback
        )

    async def cancel(self, key, **options):
        return self.scheduler.cancel(key, **options)

    async def get(self, key):
        return self.scheduler.get(key)

    async def steer(self, verb, key):
        job = self.scheduler.get(key)
        return job is not None and getattr(job, verb)()

    async def pause_all(self):
        self.scheduler.pause()

    async def resume_all(self):
        self.scheduler.resume()

    async def live(self, **filters):
        return self.scheduler.jobs(**filters)

    async def statistics(self):
        return self.scheduler.statistics()

    async def expect_state(self, job, state, error=None):
        """`error` is the type that a failed job ended with."""
        assert job.state == state
        if error := {"cancelled": JobCancelledError, "expired": JobExpiredError}.get(state, error):
            with pytest.raises(error):
                await job.result()

    def audit(self):
        counts = self.scheduler.statistics()
        assert is_balanced(counts)
        assert (counts.pending, counts.running, self.scheduler.jobs()) == (0, 0, [])


class Stored(Backend):
    is_stored = True

    def __init__(self, db, **options):
        self.db = db
        self.scheduler = DurableScheduler(db.url, **options)
        self._names = set()
        self._declared = {}

    async def schedule(self, when, callback, *args, name=None, **options):
        declared = {each: options.pop(each) for each in TASK_OPTIONS & options.keys()}
        if self._declared.get(callback) != (name, declared):
            # Of a function's several names, new jobs get the latest.
            self._declared[callback] = name, declared
            self.scheduler.task(name or self._free_name(callback), **declared)(callback)
        return await self.scheduler.schedule(when, callback, *args, **options)

    def declare(self, trigger, callback, name="series", **options):
        assert self.scheduler.scheduled(trigger, name=name, **options)(callback) is callback

    async def cancel(self, key, **options):
        return await self.scheduler.cancel(key, **options)

    async def get(self, key):
        return await self.scheduler.get(key)

    async def steer(self, verb, key):
        return await getattr(self.scheduler, verb)(key)

    async def pause_all(self):
        for name in self._names:
            await self.scheduler.pause_task(name)

    async def resume_all(self):
        for name in self._names:
            await self.scheduler.resume_task(name)

    async def live(self, **filters):
        listed = await self.scheduler.jobs(**filters)
        return [job for job in listed if job.state in ("pending", "running")]

    async def statistics(self):
        return await self.scheduler.statistics()

    async def expect_state(self, job, state, error=None):
        """Success, expiry and cancelling leave no row, but for the mark of a finished series."""
        found = [each for each in await self.scheduler.jobs() if each.id == job.id]
        if state in ("pending", "running", "failed"):
            assert [each.state for each in found] == [state]
            assert error is None or found[0].last_error.startswith(error.__name__)
        else:
            rows = self.db.execute(f"SELECT state FROM aiodefer_jobs WHERE id = {job.id}")
            assert found == []
            assert rows in ([], [("finished",)])

    def _free_name(self, callback):
        name = callback.__qualname__
        while name in self._names:
            name += "+"
        self._names.add(name)
        return name

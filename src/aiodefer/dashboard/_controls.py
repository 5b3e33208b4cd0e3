"""Finds and changes the jobs that a button is about, in memory or in a store."""

from array import array
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, closing
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

import anyio.lowlevel

from aiodefer._state.admission import lateness_past_limit
from aiodefer._state.job import Job

from ._memory import MemorySource, accepts, expires_at
from ._scans import in_steps
from ._source import Source
from ._views import Selection

if TYPE_CHECKING:
    from ._stored import StoredSource

Action: TypeAlias = Literal["retry", "cancel", "pause", "resume", "run"]

# Before a resume, so many of a store's soonest jobs are checked against their `max_lateness`.
MAX_CHECKED = 1000
_CHANGES_PER_STEP = 100
_CHANGES: dict[Action, Callable[[Job[Any]], bool]] = {
    "cancel": methodcaller("cancel", interrupt=True),
    "pause": methodcaller("pause"),
    "resume": methodcaller("resume"),
    "run": methodcaller("run_now"),
}


def _states_for(action: Action, *, is_paused: bool) -> tuple[str, ...]:
    """The states in which this action would change a job that is paused, or is not."""
    if action in ("pause", "resume"):
        return ("pending", "running") if is_paused == (action == "resume") else ()
    return {"retry": ("failed",), "run": ("pending",)}.get(action, ("pending", "running", "failed"))


class MemoryControls:
    def __init__(self, source: MemorySource) -> None:
        self._source = source
        self._table = source.scheduler._table

    async def matches(self, action: Action, wanted: Selection) -> Sequence[int]:
        """The ids of all the wanted jobs that the action would change."""
        async with aclosing(self._select(wanted)) as jobs:
            return [
                job.id
                async for job in jobs
                if job.state in _states_for(action, is_paused=job.paused)
            ]

    async def change(self, action: Action, ids: Sequence[int], wanted: Selection) -> int:
        """Act on the jobs with these ids that are still as wanted, and return how many changed."""
        chosen = await _to_set(ids)
        changed = seen = 0
        async with aclosing(self._select(wanted)) as jobs:
            async for job in jobs:
                if job.id in chosen:
                    changed += _CHANGES[action](job)
                    if (seen := seen + 1) % _CHANGES_PER_STEP == 0:
                        await anyio.lowlevel.checkpoint()
        return changed

    async def set_paused(self, name: str | None, *, is_paused: bool) -> None:
        scheduler = self._source.scheduler
        (scheduler.pause if is_paused else scheduler.resume)()

    async def count_too_late(self, wanted: Selection, *, is_paused: bool) -> tuple[int, bool]:
        """Count the jobs that a resume would drop, and say whether some jobs went unchecked."""
        count, now = 0, self._table.monotonic()
        async with aclosing(self._select(wanted)) as jobs:
            async for job in jobs:
                if expires_at(job) is not None and job.paused == is_paused:
                    count += lateness_past_limit(job, now) is not None
        return count, False

    async def _select(self, wanted: Selection) -> AsyncGenerator[Job[Any], None]:
        if wanted.id is not None and (known := self._source.recorder.recall(wanted.id)) is not None:
            if accepts(wanted, known):
                yield known
            return
        with closing(self._table.walk_in_steps()) as steps:
            for some in steps:
                for job in some:
                    if accepts(wanted, job):
                        yield job
                await anyio.lowlevel.checkpoint()


class StoredControls:
    """Does for a store what `MemoryControls` does for a `Scheduler`."""

    def __init__(self, source: "StoredSource") -> None:
        self._source = source
        self._admin = source.admin

    async def matches(self, action: Action, wanted: Selection) -> Sequence[int]:
        listed = self._source.to_filter(wanted)
        if wanted.id is not None:
            job = await self._admin.details(wanted.id, "none")
            if job is None or not listed.accepts(row := job.row):
                return []
            if action == "run" and row.waits_for in ("signal", "children"):
                return []
            return [row.id] if row.state in _states_for(action, is_paused=row.is_paused) else []
        states = _states_for(action, is_paused=action == "resume")
        listed = listed._replace(states=[each for each in listed.states if each in states])
        paused = listed._replace(paused=True)
        ids = await self._admin.ids_of(paused if action == "resume" else listed)
        return await without(ids, await self._admin.ids_of(paused)) if action == "pause" else ids

    async def change(self, action: Action, ids: Sequence[int], wanted: Selection) -> int:
        if action == "retry" and wanted.id is not None:
            return int(bool(ids) and await self._admin.change_one("retry", wanted.id))
        listed = self._source.to_filter(wanted)
        return await self._admin.change_many(
            "remove" if action == "cancel" else action, ids, listed
        )

    async def set_paused(self, name: str | None, *, is_paused: bool) -> None:
        if name is not None:
            await self._admin.set_paused(name, is_paused=is_paused)

    async def count_too_late(self, wanted: Selection, *, is_paused: bool) -> tuple[int, bool]:
        now = await self._admin.now()
        if wanted.id is None:
            listed = self._source.to_filter(wanted)
            listed = listed._replace(states=["pending"], paused=is_paused)
            jobs = await self._admin.page_in_detail(listed, None, MAX_CHECKED + 1)
        else:
            jobs = [job] if (job := await self._admin.details(wanted.id, "none")) else []
        deadlines = (job.expires_at for job in jobs if job.row.is_paused == is_paused)
        count = sum(each is not None and each < now for each in deadlines)
        return count, len(jobs) > MAX_CHECKED and jobs[-1].row.due_at < now


def controls_of(source: Source) -> MemoryControls | StoredControls:
    if isinstance(source, MemorySource):
        return MemoryControls(source)
    return StoredControls(cast("StoredSource", source))


async def without(ids: Sequence[int], others: Sequence[int]) -> Sequence[int]:
    """The ids that are not among the others, found in steps that do not hold up the loop."""
    unwanted, kept = await _to_set(others), array("q")
    async for some in in_steps(ids):
        kept.extend(id for id in some if id not in unwanted)
    return kept


async def _to_set(ids: Sequence[int]) -> set[int]:
    return {id async for some in in_steps(ids) for id in some}

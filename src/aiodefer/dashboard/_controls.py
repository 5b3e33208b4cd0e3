"""Finds and changes the jobs that a button is about, in memory or in a store."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, closing
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

import anyio.lowlevel

from aiodefer._state.job import Job

from ._memory import MemorySource, accepts
from ._scans import in_steps
from ._source import Source
from ._views import Selection

if TYPE_CHECKING:
    from ._stored import StoredSource

Action: TypeAlias = Literal["retry", "cancel", "pause", "resume", "run"]

_CHANGES_PER_STEP = 100
_CHANGES: dict[Action, Callable[[Job[Any]], bool]] = {
    "retry": lambda job: False,  # A job that has failed has let go of its call.
    "cancel": methodcaller("cancel", interrupt=True),
    "pause": methodcaller("pause"),
    "resume": methodcaller("resume"),
    "run": methodcaller("run_now"),
}


class MemoryControls:
    def __init__(self, source: MemorySource) -> None:
        self._source = source

    async def matches(self, wanted: Selection) -> Sequence[int]:
        async with aclosing(self._select(wanted)) as jobs:
            return [job.id async for job in jobs]

    async def change(self, action: Action, ids: Sequence[int], wanted: Selection) -> int:
        chosen: set[int] = set()
        async for some in in_steps(ids):
            chosen.update(some)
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

    async def _select(self, wanted: Selection) -> AsyncGenerator[Job[Any], None]:
        if wanted.id is not None and (known := self._source.recorder.recall(wanted.id)) is not None:
            if accepts(wanted, known):
                yield known
            return
        with closing(self._source.scheduler._table.walk_in_steps()) as steps:
            for some in steps:
                for job in some:
                    if accepts(wanted, job):
                        yield job
                await anyio.lowlevel.checkpoint()


class StoredControls:
    def __init__(self, source: "StoredSource") -> None:
        self._source = source

    async def matches(self, wanted: Selection) -> Sequence[int]:
        listed = self._source.to_filter(wanted)
        if wanted.id is None:
            return await self._source.admin.ids_of(listed)
        job = await self._source.admin.details(wanted.id, "none")
        return [wanted.id] if job is not None and listed.accepts(job.row) else []

    async def change(self, action: Action, ids: Sequence[int], wanted: Selection) -> int:
        if action == "retry" and wanted.id is not None:
            return len(ids) and await self._source.admin.change_one("retry", wanted.id)
        listed = self._source.to_filter(wanted)
        return await self._source.admin.change_many(
            "remove" if action == "cancel" else action, ids, listed
        )

    async def set_paused(self, name: str | None, *, is_paused: bool) -> None:
        if name is not None:
            await self._source.admin.set_paused(name, is_paused=is_paused)


def controls_of(source: Source) -> MemoryControls | StoredControls:
    if isinstance(source, MemorySource):
        return MemoryControls(source)
    return StoredControls(cast("StoredSource", source))

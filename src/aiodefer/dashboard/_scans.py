"""Answers that need every job or run, at a bounded cost to each request.

A scan goes in short steps, and a request waits for only so many. If they are enough, its page is
exact and fresh. If not, the page shows the scan's last whole result, or says that it is still
counting, and the scan goes on once the response has been sent. So nothing runs unless someone is
looking, and no task has to outlive its request.
"""

import time
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Sequence
from math import inf
from typing import Any, Generic, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from aiodefer._errors import AiodeferError
from aiodefer._log import logger

T = TypeVar("T")

# Fills in a result, and yields how many rows or jobs each step has looked at.
Steps: TypeAlias = AsyncGenerator[int, None]

WORK_PER_REQUEST = 12_000
# A long scan rests this many times as long as it took, however many people are looking.
_REST = 20
# An older result would mislead more than a partial one. In seconds, beyond that rest.
_SHELF_LIFE = 30
_MAX_KEPT = 32
_IDS_PER_STEP = 20_000


async def in_steps(ids: Sequence[int]) -> AsyncIterator[Sequence[int]]:
    """Yield the ids in chunks, since even `max` of a million would hold up the loop."""
    for start in range(0, len(ids), _IDS_PER_STEP):
        yield ids[start : start + _IDS_PER_STEP]
        await anyio.lowlevel.checkpoint()


async def without(ids: Sequence[int], others: Sequence[int]) -> Sequence[int]:
    """The ids that are not among the others, found in steps that do not hold up the loop."""
    unwanted, kept = await to_set(others), array("q")
    async for some in in_steps(ids):
        kept.extend(id for id in some if id not in unwanted)
    return kept


async def to_set(ids: Sequence[int]) -> set[int]:
    return {id async for some in in_steps(ids) for id in some}


class Scan(Generic[T]):
    def __init__(self, result: T, steps: Steps) -> None:
        self.result = result
        self.began_at = time.monotonic()
        self.rests_until: float | None = None  # Set once it is whole.
        self.is_open = True
        self._steps = steps

    async def advance(self, work: float) -> None:
        async for done in self._steps:
            if (work := work - done) < 0:
                return
            await anyio.lowlevel.checkpoint()
        now = time.monotonic()
        self.rests_until = now + _REST * (now - self.began_at)

    async def close(self) -> None:
        self.is_open = False
        await self._steps.aclose()


class Visit:
    """One request: how good its page's figures are, and the scans that it has to finish."""

    def __init__(self) -> None:
        self.is_partial = False
        self.age = 0.0  # Of the oldest figure, in seconds.
        self.scans: list[Scan[Any]] = []

    async def finish(self) -> None:
        try:
            for scan in self.scans:
                if scan.rests_until is None:
                    await scan.advance(inf)
        except AiodeferError as error:
            logger.warning("The dashboard could not finish counting: %s", error)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            for scan in self.scans:
                await scan.close()


class Scans:
    """The long scans of one source: for each question, the last whole one and the latest."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Scan[Any] | None, Scan[Any]]] = {}

    def forget(self) -> None:
        self._kept = {}

    async def read(
        self, visit: Visit, question: Hashable, empty: T, fill: Callable[[T], Steps]
    ) -> T:
        """Answer a question by a scan. The result may still grow, so use it before any `await`."""
        now = time.monotonic()
        kept = self._kept  # If a change comes meanwhile, this scan is forgotten with the rest.
        whole, latest = kept.get(question, (None, None))
        if latest is not None and latest.rests_until is not None:
            whole = latest
        if latest is not None and (latest is whole or not latest.is_open):
            latest = None
        rests_until = -inf if whole is None or whole.rests_until is None else whole.rests_until
        if now > rests_until + _SHELF_LIFE:
            whole = None

        if latest is None and now > rests_until:
            latest = Scan(empty, fill(empty))
            visit.scans.append(latest)
            await latest.advance(WORK_PER_REQUEST)
            kept.pop(question, None)
            if latest.rests_until is not None:
                return empty
            kept[question] = whole, latest
            for old in list(kept)[:-_MAX_KEPT]:
                kept.pop(old, None)

        shown: Scan[T] | None = whole or latest
        assert shown is not None
        visit.is_partial |= whole is None
        visit.age = max(visit.age, now - shown.began_at)
        return shown.result

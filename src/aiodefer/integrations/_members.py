"""The schedulers that start and stop with an application."""

import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

from aiodefer._checks import show
from aiodefer._scheduler import Scheduler

if TYPE_CHECKING:
    from aiodefer.durable import DurableScheduler

# Known by its protocol alone, so that a `DurableScheduler` fits without being imported.
Member: TypeAlias = AbstractAsyncContextManager[object]


def is_durable(value: object) -> "TypeGuard[DurableScheduler]":
    """Whoever has a `DurableScheduler` has imported it. Anyone else may lack its extra."""
    durable = sys.modules.get("aiodefer.durable")
    return durable is not None and isinstance(value, durable.DurableScheduler)


def check_members(members: tuple[Member, ...], example: str) -> None:
    for member in members:
        if not isinstance(member, AbstractAsyncContextManager):
            raise TypeError(
                f"{show(member)} is not a Scheduler or a DurableScheduler, nor anything else "
                f"that works in `async with`; write, for example, {example}"
            )


class Members:
    """The members in starting order, and the schedulers that handlers get."""

    def __init__(self, members: tuple[Member, ...]) -> None:
        scheduler = next((each for each in members if isinstance(each, Scheduler)), None)
        if scheduler is None:
            # First to start and last to stop, so that the others' jobs can use it throughout.
            scheduler = Scheduler()
            members = (scheduler, *members)
        self.scheduler = scheduler
        self._members = members

    def find_jobs(self, example: str) -> "DurableScheduler":
        """The first `DurableScheduler`. `example` shows how to give the application one."""
        for member in filter(is_durable, self._members):
            return member
        raise RuntimeError(f"this application was given no DurableScheduler; write {example}")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """If one member fails to start, those before it are left by that error, and so cancel."""
        async with AsyncExitStack() as stack:
            for member in self._members:
                await stack.enter_async_context(member)
            yield

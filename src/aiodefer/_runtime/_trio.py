"""trio, through anyio's event and task group."""

from collections.abc import Callable
from contextvars import Context

import anyio
import trio

from aiodefer._callbacks import leaves

from ._base import A, BaseSignal, Host, MainFunction, Task, TaskFunction


class TrioSignal(BaseSignal):
    def __init__(self) -> None:
        self._scope = trio.CancelScope()
        super().__init__(anyio.Event(), trio.lowlevel.current_trio_token().run_sync_soon)

    def set_within(self, seconds: float) -> None:
        self._scope.deadline = trio.current_time() + seconds

    async def wait_for(self, seconds: float) -> None:
        self.set_within(seconds)
        with self._scope:
            await self._event.wait()


class TrioHost(Host):
    """The background task is a child of the task that opens it, as trio requires."""

    def __init__(self) -> None:
        super().__init__(trio.lowlevel.current_trio_token().run_sync_soon)
        self._outer = anyio.create_task_group()
        self._group = anyio.create_task_group()

    async def open(self, main: MainFunction, on_exit: Callable[[], None]) -> None:
        # Ctrl-C goes to the main task instead, whose exit from the block stops us in good order.
        @trio.lowlevel.enable_ki_protection
        async def host() -> None:
            try:
                with trio.CancelScope(shield=True):
                    async with self._group:
                        await main()
            finally:
                on_exit()

        await self._outer.__aenter__()
        Context().run(lambda: self._outer.start_soon(host, name="aiodefer"))

    async def close(self) -> None:
        # The group never sees the body's exception, so it cannot wrap it. With the shield, it
        # cannot replace it with a Cancelled either.
        self._outer.cancel_scope.shield = True
        try:
            await self._outer.__aexit__(None, None, None)
        except BaseExceptionGroup as group:
            error = next(leaves(group))
        else:
            return
        raise error

    def spawn(self, function: TaskFunction[A], argument: A, context: Context, name: str) -> Task:
        async def scoped() -> None:
            with scope:
                await function(argument)

        scope = trio.CancelScope()
        context.run(lambda: self._group.start_soon(scoped, name=name))
        return scope

    def propagate(self, error: BaseException) -> None:
        # In the outer group it cancels the body, whose exit then stops the runs in good order.
        async def reraise() -> None:
            raise error

        self._outer.start_soon(reraise)

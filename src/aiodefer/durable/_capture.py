"""What stands in for the store under `testing.capture`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NoReturn

from aiodefer._clock import Clock
from aiodefer._policy.timescales import to_micros
from aiodefer.testing import CapturedCall

from ._rules.requests import Answers, Enqueue, RequestBatch
from ._rules.row import Row
from ._rules.rowset import RowSet
from ._store.thread import Call, StoreThread
from ._tasks import TaskRegistry


class Capture:
    """The calls that would have changed the store, and the ids for their made-up jobs."""

    def __init__(self) -> None:
        self.calls: list[CapturedCall] = []
        self.ids = count(1)


class CapturedRows:
    """Takes the jobs of one call of `schedule`, or of `schedule_many` as its `Destination`."""

    def __init__(self, capture: Capture, tasks: TaskRegistry, when: object, clock: Clock) -> None:
        self.now = to_micros(clock.now())
        self._capture = capture
        self._tasks = tasks
        self._when = when

    def store(self, request: Enqueue) -> Row:
        """Note a job, and make up the row that an empty store would have given it."""
        row = request.new_row(RowSet((), (), self.now, tick=0, spare_ids=self._capture.ids))
        job = self._tasks.snapshot(row)
        self._capture.calls.append(
            CapturedCall("schedule", self._when, job.name, job.args, job.kwargs, job.key, job.tag)
        )
        return row

    async def apply(self, change: RequestBatch) -> Answers:
        rows = [self.store(each) for each in change.requests if isinstance(each, Enqueue)]
        return Answers(rows, kept=0, refusal=None)

    async def copy(
        self, request: Enqueue, payloads: Sequence[str], groups: Sequence[str | None] = ()
    ) -> None:
        for payload in payloads:
            self.store(replace(request, args=payload))


class ClosedThread(StoreThread):
    """Refuses all work on the store."""

    def submit(self, call: Call[Any], *, urgent: bool = False) -> NoReturn:
        raise RuntimeError(
            "this call needs the store, and inside capture() there is none; assert on the captured "
            "calls, or use override(jobs, url=...) in its place, for a store of the test's own"
        )

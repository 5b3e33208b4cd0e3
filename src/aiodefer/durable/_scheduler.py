"""What users may ask of a store."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime, timedelta
from types import EllipsisType, TracebackType
from typing import Any, Literal, Self, TypeVar, TypeVarTuple

from aiodefer._callbacks import name_of, place_of
from aiodefer._checks import Duration, check_choice, check_count, show, to_seconds
from aiodefer._clock import Clock, to_clock
from aiodefer._policy import Debounce, Recurring, Retry
from aiodefer._policy.conflict import OnConflict
from aiodefer._runtime import trio_task
from aiodefer._state.states import JobState

from ._bulk import Bulk, OwnCommits
from ._history import History, check_id
from ._lifetime import Lifetime
from ._rules.requests import Cancel, Change, Delete, Enqueue, Revive
from ._rules.row import Row, RowState, StoredJob, StoreStatistics
from ._rules.runs import RunOutcome, StoredRun
from ._store.queries import count_rows, find_row, list_rows, newest_live_row
from ._store.url import StoreUrl, to_store_factory
from ._tasks import TaskRegistry, check_text
from ._worker.reports import OnStoredError, ResultReporter
from ._worker.worker import WorkerSettings

F = TypeVar("F", bound=Callable[..., Any])
Ts = TypeVarTuple("Ts")

_LISTED_STATES: tuple[RowState, ...] = ("pending", "running", "failed")


class DurableScheduler:
    """Keeps jobs in a database and runs each at least once, in one of any number of processes.

    Tasks should be idempotent: a run whose worker dies is repeated. Building one touches neither
    a loop nor the database. Only running jobs needs a start; the other methods work at any time,
    and raise `StoreError` if the database cannot be used.

    Args:
        url: `sqlite:///relative.db`, `sqlite:////absolute.db` or `postgresql://...`.
        lease: How long a claim lasts unless it is renewed, and so how long the jobs of a dead
            worker wait for another.
        worker: Whether this process runs jobs and declares its series, or only stores jobs.
        max_concurrency: How many jobs this worker runs at once, coroutines and threads together.
        poll_interval: How often an idle worker looks for jobs that it was not told of.
        stop_timeout: How long `stop` lets running jobs go on.
        on_error: Called on the loop with the `StoredJob` and the error, once a run has failed for
            good. Sync or async. By default the error is logged.
        clock: Replaces the database's clock, for tests.
        history: How long this worker lets ended attempts be kept, with their keys and errors.
            With None it records none.
        schema: The PostgreSQL schema that holds the store. It is created if need be. By default
            the `search_path` decides.
        migrate: Whether to create the store, or upgrade an old one. With False nothing runs DDL;
            use `aiodefer migrate`.
    """

    def __init__(
        self,
        url: StoreUrl,
        *,
        lease: Duration = 30,
        worker: bool = True,
        max_concurrency: int = 100,
        poll_interval: Duration = 1.0,
        stop_timeout: Duration | None = 5.0,
        on_error: OnStoredError | None = None,
        clock: Clock | None = None,
        history: Duration | None = timedelta(days=7),
        schema: str | None = None,
        migrate: bool = True,
    ) -> None:
        if not isinstance(worker, bool):
            raise TypeError(f"worker is a flag, not {show(worker)}; pass True or False")
        if on_error is not None and not callable(on_error):
            raise TypeError(
                f"on_error must be callable, not {show(on_error)}; pass a function of (job, error)"
            )
        if on_error is not None:
            place_of(on_error, None)  # Refuses what could never run.
        self._settings = settings = WorkerSettings(
            lease=to_seconds(lease, "lease", positive=True),
            max_concurrency=check_count(max_concurrency, "max_concurrency"),
            poll_interval=to_seconds(poll_interval, "poll_interval", positive=True),
            clock=None if clock is None else to_clock(clock),
            history=None if history is None else to_seconds(history, "history", positive=True),
        )
        self._stop_timeout = _to_timeout(stop_timeout, "stop_timeout")
        self._is_worker = worker
        self._tasks = TaskRegistry()
        self._reporter = ResultReporter(self._tasks, on_error)
        new_store = to_store_factory(url, schema=schema, migrate=migrate)
        self._lifetime = Lifetime(new_store, settings, self._tasks, self._reporter)
        self._writer, self._reader = self._lifetime.writer, self._lifetime.reader
        self._borrower = self._lifetime.borrower
        self._history = History(
            settings, self._tasks, self._reporter.waiters, self._reader.call, self._writer.call
        )

    def __repr__(self) -> str:
        return f"<DurableScheduler {self._writer.store.label}, {len(self._tasks.by_name)} task(s)>"

    def task(
        self,
        name: str,
        *,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        keep_result: bool = False,
    ) -> Callable[[F], F]:
        """Register the decorated function, sync or async, and return it unchanged.

        Args:
            name: What stored jobs call it. Keep it when the function is renamed or moved.
            retry: How to try a failed run again. By default there is one attempt.
            timeout: The limit for each attempt.
            keep_result: Store what it returns, by its return annotation, for `result`.
        """
        if callable(name):
            raise TypeError(
                f"a task needs a name for its stored jobs to find it by, but got {show(name)}; "
                "write @jobs.task('some-name')"
            )
        scope = _names_of_caller()

        def register(function: F) -> F:
            self._tasks.add(name, function, retry, timeout, scope, keep_result)
            return function

        return register

    def scheduled(
        self,
        trigger: Recurring,
        *,
        name: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        max_lateness: Duration | None = None,
    ) -> Callable[[F], F]:
        """Run the decorated function once per slot, over all workers, and return it unchanged.

        Each worker declares the series when it starts. If the stored trigger is the same, it
        keeps its due time; otherwise this one replaces it. To rename a series, put this decorator
        with the new name above the old one.

        Args:
            name: The task's name and the series' key. By default the function's qualified name.
        """
        if not isinstance(trigger, Recurring):
            raise TypeError(
                f"scheduled needs an Every or a Cron, not {show(trigger)}; write, for example, "
                "@jobs.scheduled(Every(60), name='sweep')"
            )
        names_before = len(self._tasks.by_name)

        def register(function: F) -> F:
            known_as = name_of(function) if name is None else name
            declaration = self._tasks.declare(
                trigger, known_as, function, retry, timeout, max_lateness, names_before
            )
            if self._lifetime.is_started() and self._is_worker:
                self._writer.call_later(declaration)
            return function

        return register

    async def schedule(
        self,
        when: Duration | datetime | Debounce | Recurring,
        task: Callable[[*Ts], object],
        /,
        *args: *Ts,
        key: str | None = None,
        on_conflict: OnConflict = "error",
        max_lateness: Duration | None = None,
        connection: object = None,
    ) -> StoredJob:
        """Store a job. It is committed when this returns, and even if the caller is cancelled.

        Args:
            when: As for `Scheduler.schedule`, by the database's clock.
            task: A function that was registered with `task` or `scheduled`.
            key: Runs that share one never overlap. A series' key defaults to its task's name.
            on_conflict: If the key has a pending or recurring job: `"error"`, `"replace"` it, or
                `"keep"` and return it.
            max_lateness: Drop a run that would start later than this.
            connection: An async connection or session to the store's database. The job is then
                stored if and only if its transaction commits, which is left to the caller.

        Raises:
            TypeError: The arguments do not fit the task, or would not come back equal.
            KeyConflictError: The key is taken.
            StoreError: The database could not be used. The job may have been stored.
        """
        enqueue = self._tasks.to_enqueue(when, task, args, key, on_conflict, max_lateness)
        return self._tasks.snapshot(await self._request(enqueue, connection))

    def schedule_blocking(
        self,
        when: Duration | datetime | Debounce | Recurring,
        task: Callable[[*Ts], object],
        /,
        *args: *Ts,
        key: str | None = None,
        on_conflict: OnConflict = "error",
        max_lateness: Duration | None = None,
        connection: object = None,
    ) -> StoredJob:
        """`schedule` for sync code, in any thread, and for a sync `connection`."""
        enqueue = self._tasks.to_enqueue(when, task, args, key, on_conflict, max_lateness)
        return self._tasks.snapshot(self._request_blocking(enqueue, connection))

    async def schedule_many(
        self,
        when: Duration | datetime | Debounce | Recurring,
        task: Callable[[*Ts], object],
        rows: Iterable[tuple[*Ts]],
        *,
        key: Callable[[*Ts], str] | None = None,
        on_conflict: OnConflict = "error",
        connection: object = None,
    ) -> int:
        """Store a job for each row of arguments, a chunk at a time, and return how many.

        It stops at the first row that fails. The error gives that row's index and the number of
        jobs that are stored: those of all earlier rows, or with a `connection` none.

        Args:
            rows: Any iterable. It is read on the loop, so it should not block.
            key: Gives a row's key, from its arguments.
        """
        any_key = None if key is None else ""
        pattern = self._tasks.to_enqueue(when, task, None, any_key, on_conflict, None)
        bulk = Bulk(pattern, self._tasks.by_name[pattern.name].codec, rows, key)
        if connection is None:
            own = await OwnCommits.begin(self._writer, self._settings.clock, self._lifetime.hear)
            return await bulk.store(own, is_atomic=False)
        async with self._borrower.join(connection) as transaction, transaction.all_or_nothing():
            return await bulk.store(transaction, is_atomic=True)

    async def cancel(self, key: str, *, connection: object = None) -> bool:
        """Cancel every live job with this key.

        Returns False if there is none, or if a one-shot job is running: that run goes on, without
        further retries. A series ends, until it is next declared.

        Args:
            connection: As for `schedule`. The answer is as of the call, not of the commit.
        """
        check_text(key, "key")
        return bool(await self._request(Cancel(key=key), connection))

    def cancel_blocking(self, key: str, *, connection: object = None) -> bool:
        """`cancel` for sync code, in any thread, and for a sync `connection`."""
        check_text(key, "key")
        return bool(self._request_blocking(Cancel(key=key), connection))

    async def get(self, key: str) -> StoredJob | None:
        """The newest pending or running job with this key."""
        check_text(key, "key")
        row = await self._reader.call(lambda store: newest_live_row(store, key))
        return None if row is None else self._tasks.snapshot(row)

    async def jobs(self, state: JobState | str | None = None, limit: int = 100) -> list[StoredJob]:
        """The `pending`, `running` or `failed` jobs, or all three, soonest first.

        `cancelled` lists the jobs that were removed in mid-run, and still hold their key.
        """
        if state is not None:
            check_choice(state, "state", [each.value for each in JobState])
        check_count(limit, "limit")
        if state == "cancelled":
            return await self._list(["cancelled"], limit)
        return await self._list([each for each in _LISTED_STATES if state in (None, each)], limit)

    async def history(
        self,
        *,
        name: str | None = None,
        key: str | None = None,
        id: int | None = None,
        outcome: RunOutcome | None = None,
        limit: int = 100,
        after: StoredRun | None = None,
    ) -> list[StoredRun]:
        """The ended attempts that match every filter, newest first.

        Args:
            id: A job's id.
            after: The last run of the page before.
        """
        return await self._history.runs(name, key, id, outcome, limit, after)

    async def result(self, id: int, *, timeout: Duration | None = None) -> Any:
        """Wait for a job's end, in any process. Gives its value if its task has `keep_result`.

        Raises:
            JobFailedError: It has failed for good.
            JobCancelledError: It was cancelled, replaced or deleted.
            JobExpiredError: It was later than its `max_lateness`.
            TimeoutError: It has not ended in time. The job goes on.
            LookupError: The store has neither the job nor a run of it.
        """
        return await self._history.result(id, timeout)

    async def retry(self, id: int) -> bool:
        """Make a failed job due now, with all its attempts. False if there is no such job.

        Raises:
            KeyConflictError: Another job has taken its key since.
        """
        row = await self._find(id)
        return row is not None and await self._writer.call(Revive(id=id, key=row.key))

    async def delete(self, id: int) -> bool:
        """Remove a job in any state. A run in progress goes on. False if there is no such job."""
        row = await self._find(id)
        return row is not None and await self._writer.call(Delete(id=id, key=row.key))

    async def statistics(self) -> StoreStatistics:
        """Count the store's `pending`, `running`, `failed` and `due` jobs. It reads every row."""
        counts = await self._reader.call(lambda store: count_rows(store, self._settings.clock))
        return StoreStatistics(*counts, self._reporter.succeeded, self._reporter.expired)

    async def start(self) -> None:
        """Open the store, creating it if need be, declare the series, and begin to run jobs.

        Does nothing if it has started. On trio use `async with` instead.
        """
        if trio_task() is not None:
            raise RuntimeError(
                "start() cannot work on trio, where a background task needs a block to live in; "
                "write `async with jobs:` instead"
            )
        await self._lifetime.start(is_worker=self._is_worker)

    async def stop(
        self,
        mode: Literal["drain", "cancel"] = "drain",
        timeout: Duration | EllipsisType | None = ...,
    ) -> None:
        """Claim no more, let running jobs finish, and release those that do not.

        A released job stays stored, and the run that was interrupted costs it no attempt.

        Args:
            mode: `"cancel"` interrupts running jobs at once.
            timeout: How long they may go on. By default `stop_timeout`; None is for ever.
        """
        check_choice(mode, "mode", ("drain", "cancel"))
        seconds = self._stop_timeout if timeout is ... else _to_timeout(timeout, "timeout")
        await self._lifetime.stop(mode, seconds)

    async def __aenter__(self) -> Self:
        await self._lifetime.enter_block(is_worker=self._is_worker)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._lifetime.leave_block(self.stop, has_failed=error is not None)

    async def _request(self, request: Enqueue | Cancel, connection: object) -> Any:
        if connection is None:
            return await self._writer.call(request)
        return await self._borrower.call(request, connection)

    def _request_blocking(self, request: Enqueue | Cancel, connection: object) -> Any:
        if connection is None:
            change: Change[Any] = request
            return self._writer.call_blocking(change)
        return self._borrower.call_blocking(request, connection)

    def _running(self) -> list[Row]:
        return self._lifetime.running()

    async def _list(self, states: Collection[RowState], limit: int) -> list[StoredJob]:
        rows = await self._reader.call(lambda store: list_rows(store, states, limit))
        return list(map(self._tasks.snapshot, rows))

    async def _find(self, id: int) -> Row | None:
        check_id(id)
        return await self._reader.call(lambda store: find_row(store, id))


def _to_timeout(value: object, name: str) -> float | None:
    return None if value is None else to_seconds(value, name)


def _names_of_caller() -> Mapping[str, Any]:
    """The local names of whoever called this function's caller. Globals are looked up later."""
    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back
    return {} if caller is None or caller.f_locals is caller.f_globals else caller.f_locals

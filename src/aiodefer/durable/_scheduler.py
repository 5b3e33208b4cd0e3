"""`DurableScheduler`, the public methods for stored jobs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from types import EllipsisType, TracebackType
from typing import Any, Literal, Self, TypeAlias, TypeVarTuple, Unpack

from aiodefer._callbacks import MISSING
from aiodefer._checks import Duration, check_choice, check_count, check_flag, to_seconds, to_timeout
from aiodefer._clock import Clock, to_clock
from aiodefer._loop.middleware import Middleware, check_middleware
from aiodefer._loop.session import NO_DRAIN
from aiodefer._policy import Debounce, Recurring, Wait
from aiodefer._policy.conflict import OnConflict
from aiodefer._policy.timescales import to_micros
from aiodefer._runtime import trio_task
from aiodefer._state.events import Listener
from aiodefer._state.states import JobState
from aiodefer.testing import CapturedCall

from ._admin import Action, Admin, check_after, to_filter, to_states
from ._bulk import Bulk, OwnCommits
from ._calls import CallChecker, CallOptions, NamedTask, NoOptions, refuse_options
from ._capture import Capture, CapturedRows
from ._checks import check_id, check_sought_key, check_task_name, check_text
from ._codec import encode_signal
from ._lifetime import Lifetime
from ._results import no_such_job
from ._rules.entries import Request
from ._rules.figures import TaskStatistics, WorkerInfo
from ._rules.requests import Cancel, Change
from ._rules.row import LISTED_STATES, StoredJob, StoreStatistics
from ._rules.runs import RUN_OUTCOMES, RunFilter, RunOutcome, StoredRun
from ._rules.steering import Pause, Resume, RunNow
from ._steps.row import StoredStep
from ._steps.rules import SendSignal, to_stored_step
from ._store.url import StoreUrl, to_store_factory, to_test_store
from ._tasks import TaskDecorators, Tasks, registries_of
from ._worker.lifespan import check_lifespan
from ._worker.reports import OnStoredError, ResultReporter
from ._worker.settings import Lifespan, WorkerSettings, to_queues

Ts = TypeVarTuple("Ts")
When: TypeAlias = Duration | datetime | Debounce | Recurring


class DurableScheduler(TaskDecorators):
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
        queues: This worker claims only the tasks of these queues. By default it claims all.
        middleware: Functions from a `Run` to a context manager, entered around each attempt.
        tasks: `Tasks` whose tasks and series become this scheduler's.
        lifespan: A function that gives an async context manager. The worker enters that before its
            first claim and leaves it after its drain. Tasks get what it yields from `resource`.
        keep_failed: How long this worker lets failed jobs be kept. By default, for ever.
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
        queues: Iterable[str] | None = None,
        middleware: Iterable[Middleware] = (),
        tasks: Iterable[Tasks] = (),
        lifespan: Lifespan | None = None,
        keep_failed: Duration | None = None,
    ) -> None:
        super().__init__()
        settings = WorkerSettings(
            is_worker=check_flag(worker, "worker"),
            lease=to_seconds(lease, "lease", positive=True),
            max_concurrency=check_count(max_concurrency, "max_concurrency"),
            poll_interval=to_seconds(poll_interval, "poll_interval", positive=True),
            clock=None if clock is None else to_clock(clock),
            history=None if history is None else to_seconds(history, "history", positive=True),
            queues=None if queues is None else to_queues(queues),
            middleware=check_middleware(middleware),
            lifespan=check_lifespan(lifespan),
            keep_failed=None if keep_failed is None else to_seconds(keep_failed, "keep_failed"),
        )
        self._stop_timeout = to_timeout(stop_timeout, "stop_timeout")
        self._schema = schema
        self._calls = CallChecker(self._tasks, settings.middleware)
        self._reporter = ResultReporter(self._tasks, on_error)
        new_store = to_store_factory(url, schema=schema, migrate=migrate)
        self._lifetime = Lifetime(new_store, settings, self._tasks, self._reporter, self)
        self._admin = Admin(lambda: self._lifetime, self._tasks)
        self._tasks.on_declared = lambda declaration: self._lifetime.declare(declaration)
        self._tasks.follow(registries_of(tasks))

    def __repr__(self) -> str:
        return f"<DurableScheduler {self._admin.label}, {len(self._tasks.by_name)} task(s)>"

    def by_name(self, name: str) -> Callable[..., object]:
        """A stand-in for the task with this name, for a process that does not import the task.

        If this process knows the name, the stand-in is that task. Otherwise its arguments must be
        plain JSON, its priority is 0 unless given, and under a limit its jobs are one group.
        """
        check_task_name(name)
        return NamedTask(name)

    async def schedule(
        self,
        when: When,
        task: Callable[[*Ts], object] = MISSING,
        /,
        *args: *Ts,
        key: str | None = None,
        on_conflict: OnConflict = "error",
        max_lateness: Duration | None = None,
        priority: int | None = None,
        tag: str | None = None,
        connection: object = None,
        **unknown: Unpack[NoOptions],
    ) -> StoredJob:
        """Store a job. It is committed when this returns, and even if the caller is cancelled.

        Args:
            when: As for `Scheduler.schedule`, by the database's clock.
            task: A function that was registered with `task` or `scheduled`, or a stand-in from
                `by_name`. Keyword arguments go through `functools.partial`.
            key: Runs that share one never overlap. A series' key defaults to its task's name.
            on_conflict: If the key has a pending or recurring job: `"error"`, `"replace"` it,
                `"keep"` and return it, `"queue"` behind it, or `"update"` an equal series.
            max_lateness: Drop a run that would start later than this.
            priority: In place of its task's.
            tag: A label that many jobs share, for `jobs`, `cancel_all` and their like.
            connection: An async connection or session to the store's database. The job is then
                stored if and only if its transaction commits, which is left to the caller.

        Raises:
            TypeError: The arguments do not fit the task, or would not come back equal.
            KeyConflictError: The key is taken.
            StoreError: The database could not be used. The job may have been stored.
        """
        refuse_options(unknown)
        options = CallOptions(key, on_conflict, max_lateness, priority, tag)
        enqueue = self._calls.to_enqueue(when, task, args, options)
        if (captured := self._captured_rows(when)) is not None:
            return self._tasks.snapshot(captured.store(enqueue))
        return self._tasks.snapshot(await self._request(enqueue, connection))

    def schedule_blocking(
        self,
        when: When,
        task: Callable[[*Ts], object] = MISSING,
        /,
        *args: *Ts,
        key: str | None = None,
        on_conflict: OnConflict = "error",
        max_lateness: Duration | None = None,
        priority: int | None = None,
        tag: str | None = None,
        connection: object = None,
        **unknown: Unpack[NoOptions],
    ) -> StoredJob:
        """`schedule` for sync code, in any thread, and for a sync `connection`."""
        refuse_options(unknown)
        options = CallOptions(key, on_conflict, max_lateness, priority, tag)
        enqueue = self._calls.to_enqueue(when, task, args, options)
        if (captured := self._captured_rows(when)) is not None:
            return self._tasks.snapshot(captured.store(enqueue))
        return self._tasks.snapshot(self._request_blocking(enqueue, connection))

    async def schedule_many(
        self,
        when: When,
        task: Callable[[*Ts], object],
        rows: Iterable[tuple[*Ts]],
        *,
        key: Callable[[*Ts], str] | None = None,
        on_conflict: OnConflict = "error",
        priority: int | None = None,
        tag: str | None = None,
        connection: object = None,
        **unknown: Unpack[NoOptions],
    ) -> int:
        """Store a job for each row of arguments, a chunk at a time, and return how many.

        It stops at the first row that fails. The error gives that row's index and the number of
        jobs that are stored: those of all earlier rows, or with a `connection` none.

        Args:
            rows: Any iterable. It is read on the loop, so it should not block.
            key: Gives a row's key, from its arguments.
        """
        refuse_options(unknown)
        options = CallOptions(None if key is None else "", on_conflict, None, priority, tag)
        pattern = self._calls.to_enqueue(when, task, None, options)
        bulk = Bulk(pattern, self._calls.bind(task), rows, key)
        if (captured := self._captured_rows(when)) is not None:
            return await bulk.store(captured, is_atomic=False)
        if connection is None:
            own = OwnCommits(self._lifetime.writer, await self._admin.now())
            return await bulk.store(own, is_atomic=False)
        async with self._lifetime.borrower.join(connection) as theirs, theirs.all_or_nothing():
            return await bulk.store(theirs, is_atomic=True)

    async def cancel(self, key: str, *, interrupt: bool = False, connection: object = None) -> bool:
        """Cancel every live job with this key.

        Returns False if there is none, or if a one-shot job is running: that run goes on, without
        further retries. A series ends, until it is next declared.

        Args:
            interrupt: Also cut a run short. Its worker hears within `poll_interval`.
            connection: As for `schedule`. The answer is as of the call, not of the commit.
        """
        request = _to_cancel(key, interrupt)
        return self._captures("cancel", key=key) or bool(await self._request(request, connection))

    def cancel_blocking(
        self, key: str, *, interrupt: bool = False, connection: object = None
    ) -> bool:
        """`cancel` for sync code, in any thread, and for a sync `connection`."""
        request = _to_cancel(key, interrupt)
        return self._captures("cancel", key=key) or bool(
            self._request_blocking(request, connection)
        )

    async def cancel_all(self, tag: str, *, interrupt: bool = False) -> int:
        """`cancel` each live job with this tag, a chunk at a time.

        Returns for how many that answered True: all but the one-shot jobs whose runs go on.
        """
        if tag is None:
            raise TypeError(
                "cancel_all needs a tag, not None, which is no job's; pass the tag that the jobs "
                "were scheduled with, or use delete_all(state=...) for the jobs of every tag"
            )
        wanted = to_filter(["pending", "running"], None, tag)
        action: Action = "interrupt" if check_flag(interrupt, "interrupt") else "cancel"
        if self._captures("cancel_all", tag=tag):
            return 1
        # A parent goes before its children, or the end of the last would wake it.
        ids = sorted(await self._admin.ids_of(wanted))
        return await self._admin.change_many(action, ids, wanted)

    async def send(
        self, key: str, name: str, value: object = None, *, connection: object = None
    ) -> bool:
        """Give a signal to the key's eldest live job, for its `steps.receive`, now or later.

        Returns False if there is no such job, if it has a signal of this name already, or if its
        `receive` has timed out.

        Args:
            connection: As for `schedule`. On PostgreSQL, True is then provisional: a signal that
                is too late at the commit is dropped, with a warning.
        """
        request = _to_signal(key, name, value)
        is_captured = self._captures("send", name=name, args=(value,), key=key)
        return is_captured or await self._request(request, connection) is not None

    def send_blocking(
        self, key: str, name: str, value: object = None, *, connection: object = None
    ) -> bool:
        """`send` for sync code, in any thread, and for a sync `connection`."""
        request = _to_signal(key, name, value)
        is_captured = self._captures("send", name=name, args=(value,), key=key)
        return is_captured or self._request_blocking(request, connection) is not None

    async def steps(self, id: int) -> list[StoredStep]:
        """A job's saved steps, in the order in which it reached them. They go with its row."""
        return list(map(to_stored_step, await self._admin.steps(check_id(id))))

    async def pause(self, key: str) -> bool:
        """Let this key's job start no run until `resume`. False if the key has no live job."""
        return await self._lifetime.writer.call(Pause(key=check_sought_key(key)))

    async def resume(self, key: str) -> bool:
        """End a `pause`. A series skips the slots that have passed."""
        return await self._lifetime.writer.call(Resume(key=check_sought_key(key)))

    async def run_now(self, key: str) -> bool:
        """Make a one-shot job due now, add a run to a series, or end a `steps.sleep`.

        False if a run is unfinished, or the job waits for a signal or for children.
        """
        return await self._lifetime.writer.call(RunNow(key=check_sought_key(key)))

    async def pause_task(self, name: str) -> None:
        """Let no worker start a job of this task until `resume_task`. Jobs can still be stored."""
        await self._admin.set_paused(name, is_paused=True)

    async def resume_task(self, name: str) -> None:
        """End a `pause_task`. Series treat the slots that have passed as `missed`."""
        await self._admin.set_paused(name, is_paused=False)

    async def get(self, key: str) -> StoredJob | None:
        """The newest pending or running job with this key."""
        return await self._admin.get(check_sought_key(key))

    async def find(self, id: int) -> StoredJob | None:
        """The job with this id, in any state.

        Once its row has gone, this is what the history knows: the state that `result` implies, and
        no arguments. It is None where `result` raises `LookupError`.
        """
        return await self._admin.find(check_id(id))

    async def explain(self, id: int) -> tuple[Wait, ...]:
        """Every reason why the job has not started. There is none once it is running or has ended.

        Raises:
            LookupError: `find` would give None.
        """
        if (details := await self._admin.details(check_id(id), "none")) is not None:
            return details.waits
        if await self._admin.find(id) is None:
            raise no_such_job(id)
        return ()

    async def jobs(
        self,
        state: JobState | str | None = None,
        limit: int = 100,
        *,
        name: str | None = None,
        tag: str | None = None,
        after: StoredJob | None = None,
    ) -> list[StoredJob]:
        """The `pending`, `running` or `failed` jobs, or all three, soonest first.

        `cancelled` lists the jobs that were removed in mid-run, and still hold their key.

        Args:
            after: The last job of the page before.
        """
        wanted, after = to_filter(to_states(state), name, tag), check_after(after, StoredJob)
        position = None if after is None else (to_micros(after.due_at), after.id)
        return await self._admin.page(wanted, position, check_count(limit, "limit"))

    async def count(
        self,
        state: JobState | str | None = None,
        *,
        name: str | None = None,
        tag: str | None = None,
    ) -> int:
        """How many jobs `jobs` would list with no limit. It is exact, and decodes no job."""
        return await self._admin.count(to_filter(to_states(state), name, tag))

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
        if name is not None:
            check_text(name, "name")
        if outcome is not None:
            check_choice(outcome, "outcome", RUN_OUTCOMES)
        wanted = RunFilter(
            name=name,
            key=None if key is None else check_sought_key(key),
            id=None if id is None else check_id(id),
            outcome=outcome,
            after=None if (after := check_after(after, StoredRun)) is None else after._position,
        )
        runs = await self._admin.runs(wanted, check_count(limit, "limit"))
        return list(map(self._tasks.snapshot_of_run, runs))

    async def result(self, id: int, *, timeout: Duration | None = None) -> Any:
        """Wait for a job's end, in any process. Gives its value if its task has `keep_result`.

        Raises:
            JobFailedError: It has failed for good.
            JobCancelledError: It was cancelled, replaced or deleted.
            JobExpiredError: It was later than its `max_lateness`.
            TimeoutError: It has not ended in time. The job goes on.
            LookupError: The store has neither the job nor a run of it.
        """
        seconds = to_timeout(timeout, "timeout")
        return await self._lifetime.results.result(check_id(id), seconds)

    async def retry(self, id: int) -> bool:
        """Make a failed job due now, with all its attempts. False if there is no such job.

        Raises:
            KeyConflictError: Another job has taken its key since.
        """
        return await self._admin.change_one("retry", check_id(id))

    async def retry_all(
        self, *, name: str | None = None, tag: str | None = None, spread: Duration = 0
    ) -> int:
        """`retry` the failed jobs that match, a chunk at a time, and return how many.

        A job whose key has been taken stays failed, and a warning counts those.

        Args:
            spread: They fall due evenly over this time, in the order in which they were due.
        """
        wanted, seconds = to_filter(["failed"], name, tag), to_seconds(spread, "spread")
        # All ids are listed first, so that it ends however fast jobs are added or fail again.
        ids = await self._admin.ids_of(wanted)
        return await self._admin.change_many("retry", ids, wanted, seconds)

    async def delete(self, id: int) -> bool:
        """Remove a job in any state. A run in progress goes on. False if there is no such job."""
        return await self._admin.change_one("delete", check_id(id))

    async def delete_all(
        self, *, state: JobState | str, name: str | None = None, tag: str | None = None
    ) -> int:
        """`delete` the `pending`, `running` or `failed` jobs that match, and return how many."""
        check_choice(state, "state", LISTED_STATES)
        wanted = to_filter(to_states(state), name, tag)
        return await self._admin.change_many("delete", await self._admin.ids_of(wanted), wanted)

    async def statistics(self) -> StoreStatistics:
        """Count the store's `pending`, `running`, `failed` and `due` jobs. It reads every row."""
        counts, reporter = await self._admin.statistics(), self._reporter
        return replace(counts, succeeded=reporter.succeeded, expired=reporter.expired)

    async def tasks(self) -> list[TaskStatistics]:
        """Figures for each task that has a job, a pause or a live worker, in order of name."""
        return [task.to_statistics() for task in (await self._admin.figures()).tasks]

    async def workers(self) -> list[WorkerInfo]:
        """The live workers, eldest first. One that has died is listed for up to 30 s more."""
        return await self._admin.workers()

    def add_listener(self, listener: Listener) -> Callable[[], None]:
        """Have a sync function hear this process's attempts, on the loop. Returns its remover."""
        return self._reporter.events.add_listener(listener)

    async def start(self) -> None:
        """Open the store, creating it if need be, declare the series, and begin to run jobs.

        Does nothing if it has started. On trio use `async with` instead.
        """
        if trio_task() is not None and self._lifetime.capture is None:
            raise RuntimeError(
                "start() cannot work on trio, where a background task needs a block to live in; "
                "write `async with jobs:` instead"
            )
        await self._lifetime.start()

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
        seconds = self._stop_timeout if timeout is ... else to_timeout(timeout, "timeout")
        await self._lifetime.stop(seconds if mode == "drain" else NO_DRAIN)

    async def __aenter__(self) -> Self:
        await self._lifetime.enter_block()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._lifetime.leave_block(self.stop, has_failed=error is not None)

    async def _request(self, request: Request, connection: object) -> Any:
        if connection is None:
            change: Change[Any] = request
            return await self._lifetime.writer.call(change)
        return await self._lifetime.borrower.call(request, connection)

    def _request_blocking(self, request: Request, connection: object) -> Any:
        if connection is None:
            change: Change[Any] = request
            return self._lifetime.writer.call_blocking(change)
        return self._lifetime.borrower.call_blocking(request, connection)

    # For `aiodefer.testing`.

    def _captures(self, method: Literal["cancel", "cancel_all", "send"], **members: Any) -> bool:
        """Note a call in place of making it, if the scheduler is being captured."""
        if (capture := self._lifetime.capture) is not None:
            capture.calls.append(CapturedCall(method, **members))
        return capture is not None

    def _captured_rows(self, when: When) -> CapturedRows | None:
        if (capture := self._lifetime.capture) is None:
            return None
        return CapturedRows(capture, self._tasks, when, self._admin.clock)

    @contextmanager
    def _capturing(self) -> Iterator[list[CapturedCall]]:
        capture = Capture()
        with self._replacing_lifetime("capture", capture=capture):
            yield capture.calls

    def _using(
        self,
        clock: Clock | None,
        url: object,
        worker: bool | EllipsisType,
        lifespan: Lifespan | EllipsisType | None,
    ) -> AbstractContextManager[None]:
        own = self._lifetime
        settings = replace(
            own.settings,
            clock=own.settings.clock if clock is None else to_clock(clock),
            is_worker=own.settings.is_worker if worker is ... else check_flag(worker, "worker"),
            lifespan=own.settings.lifespan if lifespan is ... else check_lifespan(lifespan),
        )
        new_store = own.new_store if url is None else to_test_store(url, self._schema)
        return self._replacing_lifetime("override", new_store=new_store, settings=settings)

    @contextmanager
    def _replacing_lifetime(self, caller: str, **changes: Any) -> Iterator[None]:
        own = self._lifetime
        own.check_at_rest(caller)
        self._lifetime = replace(own, **changes)
        try:
            yield
        finally:
            self._lifetime.check_at_rest(caller)  # Or `stop` could never reach that worker.
            self._lifetime = own


def _to_cancel(key: str, interrupt: bool) -> Cancel:
    return Cancel(key=check_sought_key(key), interrupt=check_flag(interrupt, "interrupt"))


def _to_signal(key: str, name: str, value: object) -> SendSignal:
    check_text(name, "a signal's name")
    return SendSignal(key=check_sought_key(key), name=name, value=encode_signal(value))

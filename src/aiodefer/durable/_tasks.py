"""The functions that stored jobs can name, their series, and the decorators that register them."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import InitVar, dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar
from weakref import WeakSet

from aiodefer._callbacks import is_fatal, name_of
from aiodefer._checks import Duration, check_flag, show
from aiodefer._options import JobOptions, Options
from aiodefer._policy import Limit, Recurring, Retry
from aiodefer._policy.limit import check_priority

from ._checks import check_queue, check_task_name, to_lateness
from ._codec import Codec
from ._rules.limits import dump_group
from ._rules.payloads import plain_arguments, plain_value
from ._rules.requests import Declare
from ._rules.row import Row, StoredJob
from ._rules.runs import RunRow, StoredRun
from ._rules.series import dump_trigger, known_trigger

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(eq=False)
class RegisteredTask:
    """A function and its options, which are checked as it is built.

    Args:
        scope: The local names where it was declared, which a string annotation may use.
    """

    name: str
    function: Callable[..., Any]
    scope: InitVar[Mapping[str, Any]]
    retry: Retry | None = None
    timeout: Duration | None = None
    limit: Limit | None = None
    priority: int = 0
    queue: str = "default"
    keep_result: bool = False

    def __post_init__(self, scope: Mapping[str, Any]) -> None:
        check_task_name(self.name)
        given: JobOptions = {"retry": self.retry, "timeout": self.timeout, "limit": self.limit}
        self.seconds = Options(self.function, given).timeout  # The timeout, as a number.
        if isinstance(self.function, partial):
            vars(self.function)  # With a __dict__, a partial around it no longer merges with it.
        self.codec = Codec(self.name, self.function, scope)
        check_flag(self.keep_result, "keep_result")
        self.priority = check_priority(self.priority)
        check_queue(self.queue)


class TaskRegistry:
    """The registered tasks and declared series, which any thread can read.

    Tasks are only ever added, and `declarations` is replaced whole.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, RegisteredTask] = {}
        self.declarations: list[Declare] = []
        self.triggers: dict[str, Recurring] = {}  # Of the declared series, by name.
        self.on_declared: Callable[[Declare], None] = lambda declaration: None
        self._followers: WeakSet[TaskRegistry] = WeakSet()

    def follow(self, sources: Collection["TaskRegistry"]) -> None:
        """Take over the tasks and series of these registries, and those that they gain later."""
        for source in sources:
            for task in source.by_name.values():
                self._check_name(task)
            self.triggers.update(source.triggers)
            self.by_name.update(source.by_name)
            self.declarations = [*self.declarations, *source.declarations]
        for source in sources:  # Only now, when no name can refuse this registry.
            source._followers.add(self)

    def add(self, task: RegisteredTask) -> None:
        for registry in self._with_followers(task):
            registry.by_name[task.name] = task

    def queues(self) -> set[str]:
        return {task.queue for task in list(self.by_name.values())}

    def in_queues(self, queues: Collection[str] | None) -> list[RegisteredTask]:
        """The tasks that a worker of these queues claims. None stands for all queues."""
        tasks = list(self.by_name.values())
        return [task for task in tasks if queues is None or task.queue in queues]

    def declare(
        self,
        trigger: Recurring,
        task: RegisteredTask,
        max_lateness: Duration | None,
        names_before: int,
    ) -> None:
        """Register a series.

        `names_before` counts the tasks from before its function's decorators.
        """
        series = dump_trigger(trigger, is_declared=True)
        former_names = self._former_names(task.function, series, names_before)
        declaration = Declare(
            key=task.name,
            name=task.name,
            args=task.codec.encode(()),
            when=trigger,
            series=series,
            former_names=former_names,
            on_conflict="replace",
            max_lateness=to_lateness(max_lateness),
            priority=task.priority,
            limit_group=dump_group(task.limit, ()),
        )
        for registry in self._with_followers(task):
            registry.triggers[task.name] = trigger
            registry.by_name[task.name] = task
            others = [each for each in registry.declarations if each.name not in former_names]
            registry.declarations = [*others, declaration]
            registry.on_declared(declaration)

    def _with_followers(self, task: RegisteredTask) -> list["TaskRegistry"]:
        """The registries that are to gain a task. Raises if any of them has its name."""
        registries = [self, *self._followers]
        for registry in registries:
            registry._check_name(task)
        return registries

    def _check_name(self, task: RegisteredTask) -> None:
        if (other := self.by_name.get(task.name)) is not None:
            raise ValueError(
                f"the name {task.name!r} already belongs to {_locate(other.function)}, and a "
                "stored job finds its task by name alone; choose another name for "
                f"{_locate(task.function)}"
            )

    def task_of(self, function: object) -> RegisteredTask | None:
        # The latest first: a renamed task keeps its old name too, for the rows that have it.
        for task in reversed(list(self.by_name.values())):
            if task.function == function:
                return task
        return None

    def _former_names(self, function: object, series: str, names_before: int) -> tuple[str, ...]:
        """The function's other names, except those of series that are meant to run as well.

        Such a series has another trigger, or was declared by a call of its own, as in a loop.
        """
        names = [name for name, task in self.by_name.items() if task.function == function]
        if not names:
            return ()
        earlier = set(islice(self.by_name, names_before))
        siblings = {
            each.name for each in self.declarations if each.series != series or each.name in earlier
        }
        return tuple(name for name in names if name not in siblings)

    def snapshot(self, row: Row) -> StoredJob:
        try:
            arguments = self.by_name[row.name].codec.decode(row.args)
        except BaseException as error:  # The user's validators can raise anything.
            if is_fatal(error):
                raise
            arguments = plain_arguments(row.args)
        return StoredJob._from_row(row, arguments, known_trigger(row, self.triggers))

    def result_of(self, run: RunRow) -> Any:
        """What a run returned. Raises `TypeError` if that no longer fits its task."""
        if run.result is None or run.result == "null":  # Or it could not be stored.
            return None
        task = self.by_name.get(run.name)
        return plain_value(run.result) if task is None else task.codec.decode_result(run.result)

    def snapshot_of_run(self, run: RunRow) -> StoredRun:
        try:
            result = self.result_of(run)
        except Exception:  # The annotation has changed, and a listing must still work.
            result = plain_value(run.result or "null")
        return StoredRun._from_row(run, result)


def _locate(function: object) -> str:
    """A function's name and its module, since two modules may each have a function of one name."""
    return f"{name_of(function)} (in {getattr(function, '__module__', None)})"


class TaskDecorators:
    """What `Tasks` and `DurableScheduler` have in common."""

    def __init__(self) -> None:
        self._tasks = TaskRegistry()

    def task(
        self,
        name: str,
        *,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        keep_result: bool = False,
        limit: Limit | None = None,
        priority: int = 0,
        queue: str = "default",
    ) -> Callable[[F], F]:
        """Register the decorated function, sync or async, and return it unchanged.

        Args:
            name: What stored jobs call it. Keep it when the function is renamed or moved.
            retry: How to try a failed run again. By default there is one attempt.
            timeout: The limit for each attempt.
            keep_result: Store what it returns, by its return annotation, for `result`.
            limit: A budget that holds over all workers. Its `by` must give a str or an int.
            priority: From -5 to 5. Among due jobs, the higher goes first.
            queue: Only workers that serve this queue claim its jobs.
        """
        if callable(name):
            raise TypeError(
                f"a task needs a name for its stored jobs to find it by, but got {show(name)}; "
                "write @jobs.task('some-name')"
            )
        scope = _names_of_caller()

        def register(function: F) -> F:
            self._tasks.add(
                RegisteredTask(
                    name, function, scope, retry, timeout, limit, priority, queue, keep_result
                )
            )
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
        limit: Limit | None = None,
        priority: int = 0,
        queue: str = "default",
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
                f"scheduled needs a series, such as an Every or a Cron, not {show(trigger)}; "
                "write, for example, @jobs.scheduled(Every(60), name='sweep')"
            )
        names_before = len(self._tasks.by_name)

        def register(function: F) -> F:
            known_as = name_of(function) if name is None else name
            task = RegisteredTask(known_as, function, {}, retry, timeout, limit, priority, queue)
            self._tasks.declare(trigger, task, max_lateness, names_before)
            return function

        return register


class Tasks(TaskDecorators):
    """Tasks and declared series that belong to no store yet, so that any module can have some.

    Pass it in `DurableScheduler(url, tasks=[...])`. Any number of schedulers can take it, and a
    task that is added later reaches them too.
    """

    def __repr__(self) -> str:
        return f"<Tasks {show(list(self._tasks.by_name))}>"


def registries_of(given: Iterable[Tasks]) -> list[TaskRegistry]:
    """Check a scheduler's `tasks`, and give the registry of each, once."""
    members = list(given) if isinstance(given, Iterable) else None
    if members is None or not all(isinstance(each, Tasks) for each in members):
        raise TypeError(
            f"tasks must be a list of Tasks, not {show(members or given)}; write tasks = Tasks() "
            "in a module, decorate its functions with @tasks.task(...), and pass tasks=[tasks]"
        )
    return [each._tasks for each in dict.fromkeys(members)]


def _names_of_caller() -> Mapping[str, Any]:
    """The local names of whoever called this function's caller. Globals are looked up later."""
    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back
    return {} if caller is None or caller.f_locals is caller.f_globals else caller.f_locals

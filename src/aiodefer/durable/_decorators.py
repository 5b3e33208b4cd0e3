"""The decorators that register tasks, and `Tasks`, which has them without a store."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from aiodefer._callbacks import name_of
from aiodefer._checks import Duration, show
from aiodefer._policy import Limit, Recurring, Retry

from ._tasks import RegisteredTask, TaskRegistry

F = TypeVar("F", bound=Callable[..., Any])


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

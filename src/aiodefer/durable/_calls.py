"""From the arguments of `schedule` to a request for the store, or to an error about them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn, TypedDict

from pydantic import JsonValue

from aiodefer._callbacks import advise_time_first, discard, name_of
from aiodefer._checks import Duration, check_choice, show, to_moment
from aiodefer._policy import Debounce, Recurring
from aiodefer._policy.conflict import ON_CONFLICT, OnConflict
from aiodefer._policy.limit import check_priority
from aiodefer._policy.recurring import SeriesOptions

from ._checks import check_text, to_lateness
from ._codec import NO_KEYWORDS
from ._rules.limits import dump_group
from ._rules.requests import Enqueue
from ._rules.series import dump_trigger
from ._tasks import RegisteredTask, TaskRegistry


class CallOptions(NamedTuple):
    """What a call of `schedule` was given, not yet checked."""

    key: str | None
    on_conflict: OnConflict
    max_lateness: Duration | None
    priority: int | None
    tag: str | None


class NoOptions(TypedDict):
    """The type of unknown keywords: type checkers refuse them, and `refuse_options` says why."""


@dataclass(frozen=True)
class NamedTask:
    """What `by_name` gives. It is callable only so that `partial` accepts it."""

    name: str

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"by_name({self.name!r}) only stands for a task, and cannot be called; pass it "
            "uncalled, as in jobs.schedule(0, jobs.by_name(name), *args)"
        )


class BoundTask(NamedTuple):
    """A task, and the arguments that a `partial` around it has given it."""

    task: RegisteredTask
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = NO_KEYWORDS

    def encode(self, more: tuple[Any, ...]) -> str:
        """The payload of a call with `more` arguments."""
        try:
            return self.task.codec.encode(self.args + more, self.kwargs)
        except TypeError:
            if self.task.function is not _unknown_function:
                raise
            raise TypeError(
                f"the arguments {show((*self.args, *more, *self.kwargs.values()))} must be plain "
                f"JSON, since this process lacks the task {self.task.name!r} and its annotations; "
                "pass only str, int, finite float, bool, None, and lists and dicts of those"
            ) from None


class CallChecker:
    """Checks the calls that store jobs, for one scheduler."""

    def __init__(self, tasks: TaskRegistry, middleware: Iterable[object]) -> None:
        self._tasks = tasks
        # Tracing middleware notes where a job comes from, for the worker that will run it.
        self.note_origin: Callable[[], str | None] = lambda: None
        for each in middleware:
            self.note_origin = getattr(each, "_note_origin", self.note_origin)

    def bind(self, function: object) -> BoundTask:
        """The task that a function, a stand-in or a `partial` of either stands for."""
        if (task := self._tasks.task_of(function)) is not None:
            return BoundTask(task)
        if isinstance(function, NamedTask):
            return BoundTask(self._tasks.by_name.get(function.name) or _unknown_task(function.name))
        if isinstance(function, partial):
            task, args, kwargs = self.bind(function.func)
            return BoundTask(task, args + function.args, {**kwargs, **function.keywords})
        if not callable(function):
            shown = "a coroutine object" if inspect.iscoroutine(function) else show(function)
            discard(function)
            by_name = f", or jobs.by_name({shown})" if isinstance(function, str) else ""
            raise TypeError(
                f"the task must be a function, not {shown}; pass the function itself{by_name}, "
                "uncalled, then its arguments, as in schedule(delay, function, *args)"
            )
        raise ValueError(
            f"{name_of(function)} is not a registered task of this DurableScheduler, so no worker "
            "could find it; decorate it with @jobs.task('some-name') or list its Tasks in "
            "tasks=[...], and pass it as it is or in a partial, with no lambda around it"
        )

    def to_enqueue(
        self, when: object, function: object, args: tuple[Any, ...] | None, options: CallOptions
    ) -> Enqueue:
        """Check a call of `schedule`, and build its request.

        With None as `args`, the request is a pattern for many, which each bring their own
        arguments.
        """
        key, on_conflict, max_lateness, priority, tag = options
        checked = _check_when(when, function, args)
        task = (bound := self.bind(function)).task
        check_choice(on_conflict, "on_conflict", ON_CONFLICT)
        if tag is not None:
            check_text(tag, "tag")
        series = dump_trigger(checked) if isinstance(checked, Recurring) else None
        if key is not None:
            check_text(key, "key")
        elif series is not None:
            key = task.name
        elif isinstance(checked, Debounce):
            raise ValueError(
                f"{checked!r} needs a key, to tell which calls belong together; pass key=..., "
                "such as 'document:42'"
            )
        return Enqueue(
            key=key,
            name=task.name,
            args="" if args is None else bound.encode(args),
            when=checked,
            series=series,
            on_conflict=on_conflict,
            max_lateness=to_lateness(max_lateness),
            priority=task.priority if priority is None else check_priority(priority),
            tag=tag,
            trace=self.note_origin(),
            limit_group=None if args is None else dump_group(task.limit, args),
        )


def refuse_options(unknown: Mapping[str, object]) -> None:
    """Refuse the keywords that a call which stores jobs does not take."""
    for name in unknown:
        if name in ("retry", "timeout", "limit", "priority", "queue", "keep_result"):
            remedy = f"it goes on the task, as in @jobs.task('some-name', {name}=...)"
        elif name in SeriesOptions.__annotations__:
            remedy = f"it goes on the trigger, as in Every(60, {name}=...)"
        else:
            remedy = (
                "check its spelling, and pass a task's own arguments by position, or as in "
                f"functools.partial(task, {name}=...)"
            )
        raise TypeError(f"unexpected keyword argument {name!r} for a stored job; {remedy}")


def _check_when(
    when: object, task: object, args: tuple[Any, ...] | None
) -> float | datetime | Debounce | Recurring:
    if isinstance(when, Debounce | Recurring):
        return when
    if callable(when):
        raise TypeError(
            f"when must be a time or a trigger, not {show(when)}; "
            f"{advise_time_first(when, task, args)}"
        )
    return to_moment(when, "when")


@lru_cache(maxsize=1024)
def _unknown_task(name: str) -> RegisteredTask:
    return RegisteredTask(name, _unknown_function, {})


def _unknown_function(*args: JsonValue, **kwargs: JsonValue) -> JsonValue:
    """The signature of a task that only other processes know."""

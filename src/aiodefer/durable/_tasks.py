"""The functions that stored jobs can name, and the checks on a call of `schedule`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple, TypedDict

from aiodefer._callbacks import advise_time_first, discard, is_fatal, name_of
from aiodefer._checks import Duration, check_choice, show, to_moment, to_seconds
from aiodefer._options import Options
from aiodefer._policy import Debounce, Limit, Recurring, Retry
from aiodefer._policy.conflict import ON_CONFLICT, OnConflict
from aiodefer._policy.limit import check_priority
from aiodefer._policy.recurring import SeriesOptions
from aiodefer._policy.timescales import Micros, seconds_to_micros

from ._codec import Codec, plain_value, plain_values
from ._rules.limits import dump_group
from ._rules.requests import Declare, Enqueue
from ._rules.row import Row, StoredJob
from ._rules.runs import RunRow, StoredRun
from ._rules.series import dump_trigger, known_trigger

MAX_TEXT_LENGTH = 1000


class TaskOptions(NamedTuple):
    """What a decorator was given, not yet checked."""

    retry: Retry | None
    timeout: Duration | None
    limit: Limit | None
    priority: int
    queue: str
    keep_result: bool = False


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
class RegisteredTask:
    name: str
    function: Callable[..., Any]
    retry: Retry | None
    timeout: float | None
    codec: Codec
    keep_result: bool = False
    limit: Limit | None = None
    priority: int = 0
    queue: str = "default"


class TaskRegistry:
    """The registered tasks and declared series, which any thread can read.

    Tasks are only ever added, and `declarations` is replaced whole.
    """

    def __init__(self, middleware: Iterable[object]) -> None:
        # Tracing middleware notes where a job comes from, for the worker that will run it.
        self._note_origin: Callable[[], str | None] = lambda: None
        for each in middleware:
            self._note_origin = getattr(each, "_note_origin", self._note_origin)
        self.by_name: dict[str, RegisteredTask] = {}
        self.declarations: list[Declare] = []
        self.triggers: dict[str, Recurring] = {}  # Of the declared series, by name.

    def add(
        self,
        name: str,
        function: Callable[..., Any],
        options: TaskOptions,
        scope: Mapping[str, Any],
    ) -> None:
        self.by_name[name] = self._build(name, function, options, scope)

    def queues(self) -> set[str]:
        return {task.queue for task in list(self.by_name.values())}

    def declare(
        self,
        trigger: Recurring,
        name: str,
        function: Callable[..., Any],
        options: TaskOptions,
        max_lateness: Duration | None,
        names_before: int,
    ) -> Declare:
        """Register a series.

        `names_before` counts the tasks from before its function's decorators.
        """
        task = self._build(name, function, options, {})
        series = dump_trigger(trigger, is_declared=True)
        former_names = self._former_names(function, series, names_before)
        declaration = Declare(
            key=name,
            name=name,
            args=task.codec.encode(()),
            when=trigger,
            series=series,
            former_names=former_names,
            on_conflict="replace",
            max_lateness=_to_lateness(max_lateness),
            priority=task.priority,
            limit_group=dump_group(task.limit, ()),
        )
        self.triggers[name] = trigger
        self.by_name[name] = task
        others = [each for each in self.declarations if each.name not in former_names]
        self.declarations = [*others, declaration]
        return declaration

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

    def to_enqueue(
        self,
        when: object,
        function: Callable[..., Any],
        args: tuple[Any, ...] | None,
        options: CallOptions,
    ) -> Enqueue:
        """Check a call of `schedule`, and build its request.

        With None as `args`, the request is a pattern for many, which each bring their own
        arguments.
        """
        key, on_conflict, max_lateness, priority, tag = options
        checked = _check_when(when, function, args)
        task = self._task_of(function)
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
            args="" if args is None else task.codec.encode(args),
            when=checked,
            series=series,
            on_conflict=on_conflict,
            max_lateness=_to_lateness(max_lateness),
            priority=task.priority if priority is None else check_priority(priority),
            tag=tag,
            trace=self._note_origin(),
            limit_group=None if args is None else dump_group(task.limit, args),
        )

    def snapshot(self, row: Row) -> StoredJob:
        try:
            args = self.by_name[row.name].codec.decode(row.args)
        except BaseException as error:  # The user's validators can raise anything.
            if is_fatal(error):
                raise
            args = plain_values(row.args)
        return StoredJob._from_row(row, args, known_trigger(row, self.triggers))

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

    def _build(
        self,
        name: str,
        function: Callable[..., Any],
        options: TaskOptions,
        scope: Mapping[str, Any],
    ) -> RegisteredTask:
        check_text(name, "a task's name")
        if not name:
            raise ValueError("a task's name cannot be empty; choose one such as 'expire-order'")
        if name in self.by_name:
            raise ValueError(
                f"the name {name!r} already belongs to {name_of(self.by_name[name].function)}, "
                "and a stored job finds its task by name alone; choose another name"
            )
        retry, timeout, limit, priority, queue, keep_result = options
        checked = Options(function, {"retry": retry, "timeout": timeout, "limit": limit})
        return RegisteredTask(
            name=name,
            function=function,
            retry=checked.retry,
            timeout=checked.timeout,
            codec=Codec(name, function, scope),
            keep_result=check_flag(keep_result, "keep_result"),
            limit=checked.limit,
            priority=check_priority(priority),
            queue=check_queue(queue),
        )

    def _task_of(self, function: object) -> RegisteredTask:
        # The latest first: a renamed task keeps its old name too, for the rows that have it.
        for task in reversed(list(self.by_name.values())):
            if task.function == function:
                return task
        if not callable(function):
            shown = "a coroutine object" if inspect.iscoroutine(function) else show(function)
            discard(function)
            raise TypeError(
                f"the task must be a function, not {shown}; pass the function itself, uncalled, "
                "then its arguments, as in schedule(delay, function, *args)"
            )
        raise ValueError(
            f"{name_of(function)} is not a registered task of this DurableScheduler, so no worker "
            "could find it; decorate it with @jobs.task('some-name'), and pass it as it is, "
            "with no partial or lambda around it"
        )


def names_of_caller() -> Mapping[str, Any]:
    """The local names of whoever called this function's caller. Globals are looked up later."""
    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back
    return {} if caller is None or caller.f_locals is caller.f_globals else caller.f_locals


def refuse_options(unknown: Mapping[str, object]) -> None:
    """Refuse the keywords that a call which stores jobs does not take."""
    for name in unknown:
        if name in TaskOptions._fields:
            remedy = f"it goes on the task, as in @jobs.task('some-name', {name}=...)"
        elif name in SeriesOptions.__annotations__:
            remedy = f"it goes on the trigger, as in Every(60, {name}=...)"
        else:
            remedy = "check its spelling, and pass a task's own arguments by position"
        raise TypeError(f"unexpected keyword argument {name!r} for a stored job; {remedy}")


def check_id(id: object) -> int:
    if isinstance(id, bool) or not isinstance(id, int):
        raise TypeError(f"id must be an int, not {show(id)}; pass the id of a StoredJob")
    return id


def check_sought_key(key: str) -> str:
    """Refuse a key to look jobs up by. The `str()` of a job or of its id would match nothing."""
    if isinstance(key, int | StoredJob):
        raise TypeError(
            f"key must be a str, not {show(key)}; a job and its id are not keys, so pass job.key, "
            "the text that it was scheduled with. The calls that take an id are find(id), "
            "delete(id), retry(id), result(id) and history(id=...)"
        )
    check_text(key, "key")
    return key


def check_text(value: object, what: str) -> None:
    """Refuse a key or a name that a database could not hold."""
    if not isinstance(value, str):
        remedy = "convert it with str()"
        if callable(value):  # Its str() would be accepted, and match nothing.
            remedy = "to name a task, pass the name that it was registered under"
        raise TypeError(f"{what} must be a str, not {show(value)}; {remedy}")
    if len(value) > MAX_TEXT_LENGTH:
        raise ValueError(
            f"{what} can have at most {MAX_TEXT_LENGTH:,} characters, but {show(value)} has "
            f"{len(value):,}; shorten it, or use a hash of it"
        )
    if "\0" in value or value.encode(errors="ignore").decode() != value:
        raise ValueError(
            f"{what} cannot contain a NUL or a lone surrogate, but is {show(value)}; "
            "remove it, or encode the text first"
        )


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is a flag, not {show(value)}; pass True or False")
    return value


def check_queue(queue: str) -> str:
    check_text(queue, "a queue's name")
    if not queue:
        raise ValueError("a queue's name cannot be empty; choose one such as 'mail'")
    return queue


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


def _to_lateness(max_lateness: Duration | None) -> Micros | None:
    return (
        None
        if max_lateness is None
        else seconds_to_micros(to_seconds(max_lateness, "max_lateness"))
    )

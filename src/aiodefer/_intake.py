"""From the arguments of `schedule` to a job, or to an error that says what is wrong with them."""

from collections.abc import Callable
from contextvars import Context
from datetime import datetime, timedelta
from numbers import Real
from typing import Any, TypeAlias

from ._callbacks import INLINE, TASK, THREAD, advise_time_first, forget_async_library, place_of
from ._checks import MAX_SECONDS, Duration, show, to_moment
from ._options import JobOptions
from ._policy import Debounce, Recurring
from ._policy.slots import slots_of
from ._state.deadlines import WallDeadline, to_deadline
from ._state.groups import GroupName
from ._state.job import Job, Occurrence, OwnedOptions, new_job
from ._state.registration import File, Registration
from ._state.requests import Requests
from ._state.roster import Roster
from ._state.series import Series
from ._state.table import JobTable

When: TypeAlias = Duration | datetime | Debounce | Recurring


class Intake:
    def __init__(self, table: JobTable, requests: Requests, registration: Registration) -> None:
        self._table = table
        self._requests = requests
        self._registration = registration
        # For the jobs that have no options, by where they run.
        self._shared = {
            TASK: self.check_options(_coroutine_function, (), {}),
            THREAD: self.check_options(print, (), {}),
            INLINE: self.check_options(print, (), {"inline": True}),
        }

    def register(
        self,
        when: When,
        callback: Callable[..., Any],
        args: tuple[Any, ...],
        given: JobOptions,
        context: Context,
        file: File | None,
        roster: Roster | None = None,
    ) -> Job[Any]:
        """Accept a call of `schedule` that was made in `context`. `file` is as for `add`."""
        if (type(when) is float or type(when) is int) and 0 <= when <= MAX_SECONDS:
            if given or roster is not None:
                options = self.check_options(callback, args, given, roster)
                context = context_for(given, context)
            else:
                options = self._shared[place_of(callback, None)]
            job = new_job(callback, args, context, options, when, self._table.monotonic() + when)
            return self._registration.add(job, file)

        has_one_option = len(given) == 1 and roster is None
        if type(when) is Debounce and has_one_option and place_of(callback, None) is TASK:
            merged = self._registration.merge_alike(given.get("key"), when, callback, args, context)
            if merged is not None:
                return merged
        checked = _check_when(when, callback, args)
        # Neither a series nor a scope's job is plain, so they cannot share the plain options.
        if given or roster is not None or isinstance(checked, Recurring):
            options = self.check_options(callback, args, given, roster)
        else:
            options = self._shared[place_of(callback, None)]
        job = self.build(checked, callback, args, options, context_for(given, context))
        return self._registration.add(job, file)

    def check_options(
        self,
        callback: object,
        args: tuple[Any, ...],
        given: JobOptions,
        roster: Roster | None = None,
    ) -> OwnedOptions:
        options = OwnedOptions(callback, given)
        options.owner, options.roster = self._requests, roster
        options.line = options.progress = None
        if roster is not None:
            options.is_plain = options.is_key_alone = False
        if options.limit is not None:
            group = options.limit._group_of(args)
            options.group = (
                group if group is None or type(group) in (str, int) else GroupName(group)
            )
        return options

    def build(
        self,
        when: float | datetime | Debounce | Recurring,
        callback: Callable[..., Any],
        args: tuple[Any, ...],
        options: OwnedOptions,
        context: Context,
    ) -> Job[Any]:
        """A job that the table does not know of yet."""
        now = self._table.monotonic()
        if isinstance(when, datetime):
            return new_job(callback, args, context, options, None, WallDeadline(when))
        if isinstance(when, Debounce):
            if options.key is None:
                raise ValueError(
                    f"{when!r} needs a key, to tell which calls belong together; pass key=..., "
                    "such as the id of the thing that changed"
                )
            return new_job(callback, args, context, options, when, when._deadline(now, now))
        if isinstance(when, Recurring):
            if when.overlap == "allow" and options.key is not None:
                raise ValueError(
                    f"overlap='allow' cannot go with key={show(options.key)}, because runs that "
                    "share a key never overlap; drop the key, or choose overlap='queue'"
                )
            options.is_plain = False
            slots = slots_of(when, self._table.clock, self._table.anchor)
            series: Series[Occurrence] = Series(when, slots)
            first = series.next_due()
            deadline = now if first is None else to_deadline(first)
            return new_job(callback, args, context, options, series, deadline)
        return new_job(callback, args, context, options, when, now + when)


def context_for(given: JobOptions, callers: Context) -> Context:
    """A job's own context: a copy of the one in its checked options, or else the caller's."""
    if (chosen := given.get("context")) is None:
        return callers
    context = chosen.copy()
    forget_async_library(context)
    return context


async def _coroutine_function() -> None:
    """Stands for any, since options depend only on where their callback runs."""


def _check_when(
    when: object, callback: object, args: tuple[Any, ...]
) -> float | datetime | Debounce | Recurring:
    if type(when) is Debounce or isinstance(when, Recurring):
        return when
    if isinstance(when, datetime | timedelta | Real) and not isinstance(when, bool):
        return to_moment(when, "when")
    if isinstance(when, type):
        remedy = f"build one first, as in {when.__name__}(...)"
    elif callable(when):
        remedy = advise_time_first(when, callback, args)
    elif isinstance(when, str):
        remedy = "convert the text first, with float(), datetime.fromisoformat() or parse_trigger()"
    else:
        remedy = "write, for example, schedule(90, callback, *args)"
    raise TypeError(
        "when must be a number of seconds, a timedelta, an aware datetime, Debounce, Every, "
        f"Cron, RRule or Calendar, not {show(when)}; {remedy}"
    )

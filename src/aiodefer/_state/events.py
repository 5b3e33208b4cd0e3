"""Listeners, and the events that they hear."""

import inspect
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from aiodefer._callbacks import discard, fatal_part, is_fatal, name_of
from aiodefer._checks import show
from aiodefer._log import logger

from .attempt import Attempt
from .job import Job
from .run import Run, run_of

EventKind: TypeAlias = Literal[
    "scheduled",
    "cancelled",
    "expired",
    "started",
    "succeeded",
    "failed",
    "retrying",
    "skipped",
    "snoozed",
    "suspended",
]


@dataclass(frozen=True)
class JobEvent:
    """Something that happened to a job. Later releases may add kinds.

    Attributes:
        kind: `"scheduled"`, `"cancelled"` or `"expired"` for the job. For each attempt
            `"started"`, then `"succeeded"`, `"retrying"`, `"snoozed"` or `"failed"` unless it is
            interrupted. `"skipped"` for a slot that was not run. An attempt at a stored job
            that waits at a step ends with `"suspended"`.
        job: The job, as it is now.
        error: The attempt's error, for `"retrying"` and `"failed"`.
        run: The attempt, for the events of one.
        duration: How many seconds it took, for the events that end one.
    """

    kind: EventKind
    job: Job[Any]
    error: Exception | None = None
    run: Run | None = None
    duration: float | None = None
    _is_too_late = False  # For the dashboard: the slot was skipped for its `max_lateness`.


Listener: TypeAlias = Callable[[JobEvent], object]


# These go around the frozen `__init__`, which would double the cost of a listener. A field that
# they leave out has its default on the class.


def new_event(kind: EventKind, job: Job[Any]) -> JobEvent:
    event = object.__new__(JobEvent)
    fields = event.__dict__
    fields["kind"] = kind
    fields["job"] = job
    return event


def new_attempt_event(
    kind: EventKind, attempt: Attempt, ended_at: float | None, error: Exception | None = None
) -> JobEvent:
    event = object.__new__(JobEvent)
    fields = event.__dict__
    fields["kind"] = kind
    fields["job"] = attempt.job
    fields["run"] = attempt.run or run_of(attempt)
    if ended_at is not None:
        fields["duration"] = ended_at - attempt.started_at
        fields["error"] = error
    return event


class Events:
    """Events are queued where they happen, and delivered on the loop in that order."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self.lock = lock
        self._by_token: dict[object, Listener] = {}
        self.listeners: tuple[Listener, ...] = ()
        self.undelivered: deque[JobEvent] = deque()
        self.on_fatal: Callable[[BaseException], None] | None = None

    def add_listener(self, listener: Listener) -> Callable[[], None]:
        if not callable(listener) or inspect.iscoroutinefunction(listener):
            raise TypeError(
                f"a listener must be a sync function of one event, not {show(listener)}; "
                "for async work, have it call scheduler.schedule_threadsafe(0, ...)"
            )
        token = object()
        self._by_token[token] = listener
        self._publish()

        def remove() -> None:
            self._by_token.pop(token, None)
            self._publish()

        return remove

    def deliver(self) -> None:
        """On the loop, without the lock. Events that are queued meanwhile wait their turn."""
        undelivered = self.undelivered
        for _ in range(len(undelivered)):
            if not undelivered:  # A listener's eager task has delivered the rest.
                return
            event, listeners = undelivered.popleft(), self.listeners
            for listener in listeners:
                # An earlier one may have removed it.
                if self.listeners is listeners or listener in self.listeners:
                    try:
                        if (returned := listener(event)) is not None:
                            _refuse_coroutine(returned)
                    except BaseException as error:
                        self._contain(error, listener, event)

    def _publish(self) -> None:
        with self.lock:
            self.listeners = tuple(self._by_token.values())

    def _contain(self, error: BaseException, listener: Listener, event: JobEvent) -> None:
        if not is_fatal(error):
            subject = event.job._subject()
            logger.error(
                "listener %s failed on the %r event of %s",
                name_of(listener),
                event.kind,
                subject,
                exc_info=error,
            )
        elif self.on_fatal is None:
            raise error
        else:
            self.on_fatal(fatal_part(error))


def _refuse_coroutine(returned: object) -> None:
    if inspect.iscoroutine(returned):
        discard(returned)
        raise TypeError("a listener must be sync, but this one returned a coroutine")

"""The keyword options of `schedule`, and their checks."""

from abc import abstractmethod
from collections.abc import Hashable
from contextvars import Context
from dataclasses import InitVar, dataclass, field
from datetime import datetime
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

from ._callbacks import TASK, Place, place_of
from ._checks import Duration, check_choice, show, to_seconds
from ._log import Subject
from ._policy import JobProgress, Limit, Recurring, Retry
from ._policy.conflict import ON_CONFLICT, OnConflict
from ._policy.limit import check_priority
from ._policy.recurring import SeriesOptions

OnStop: TypeAlias = Literal["wait", "flush", "drop"]


class _KeyOptions(TypedDict, total=False):
    key: Hashable | None
    on_conflict: OnConflict


class KeylessOptions(TypedDict, total=False):
    name: str | None
    timeout: Duration | None
    retry: Retry | None
    max_lateness: Duration | None
    inline: bool | None
    on_stop: OnStop | None
    context: Context | None
    limit: Limit | None
    priority: int
    tag: Hashable | None


class JobOptions(_KeyOptions, KeylessOptions):
    pass


_NAMES = frozenset(JobOptions.__annotations__)


class KeptDetails(NamedTuple):
    """What only the keeper of a job knows about it."""

    due_at: datetime
    slot_at: datetime
    trigger: Recurring | None = None
    tag: str | None = None
    trace: str | None = None  # Where it was scheduled, as its tracing middleware noted that.
    progress: JobProgress | None = None


class Keeper:
    """A layer that keeps a job elsewhere, and has lent one attempt at it to the scheduler.

    It counts the attempts, holds the key and reports the outcome itself.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def subject(self) -> Subject: ...

    @abstractmethod
    def describe(self) -> KeptDetails:
        """Called only if the user's code asks for one of its answers."""

    @abstractmethod
    def may_begin(self) -> bool:
        """Asked last thing before the callback, in its task or thread."""

    def note_progress(self, progress: JobProgress) -> None:
        """From the callback's task or thread. It must not block."""

    def note_success(self, value: object) -> None: ...

    def note_failure(self, error: Exception, *, is_exit: bool) -> None:
        """Not for an interrupt. `is_exit` if the error stands for one that ends the program."""

    def note_stop(self) -> None:
        """A stop is about to interrupt it."""

    def note_vacated(self) -> None:
        """Once, when it is over and none of its code runs. From any thread, and must not block."""


@dataclass(slots=True, repr=False, eq=False)
class Options:
    """A job's checked options. A scheduler's jobs without any share an instance."""

    callback: InitVar[object]
    given: InitVar[JobOptions]
    place: Place = field(init=False)
    key: Hashable | None = None
    on_conflict: OnConflict = "error"
    name: str | None = None
    timeout: float | None = None
    retry: Retry | None = None
    max_lateness: float | None = None
    on_stop: OnStop | None = None
    limit: Limit | None = None
    group: Hashable = None  # Under that limit. It depends on the arguments.
    priority: int = 0
    tag: Hashable | None = None
    keeper: Keeper | None = None
    is_key_alone: bool = field(init=False)
    is_plain: bool = field(init=False)

    def __post_init__(self, callback: object, given: JobOptions) -> None:
        """Check a callback and its options. `context` and `group` are the caller's to see to."""
        self.place = place_of(callback, given.get("inline"))
        value: Any
        for name, value in given.items():
            if name == "key":
                check_key(value)
                self.key = value
            elif name == "on_conflict":
                check_choice(value, name, ON_CONFLICT)
                self.on_conflict = value
            elif name not in _NAMES:
                raise TypeError(_why_unknown(name))
            elif value is None:
                pass
            elif name == "timeout":
                self.timeout = to_seconds(value, name)
            else:
                self._set(name, value)
        is_task = self.place is TASK
        self.is_key_alone = is_task and len(given) == 1 and self.key is not None
        # A one-shot coroutine job that is in no index, and that only its pool can hold back.
        self.is_plain = (
            is_task
            and self.key is self.limit is self.tag is None
            and self.timeout is self.max_lateness is None
            and not self.priority
        )

    def _set(self, name: str, value: Any) -> None:
        if name == "limit":
            _check_type(value, name, Limit, "limit=Limit('mail', concurrency=5)")
            self.limit = value
        elif name == "priority":
            self.priority = check_priority(value)
        elif name == "tag":
            check_key(value, name)
            self.tag = value
        elif name == "max_lateness":
            self.max_lateness = to_seconds(value, name)
        elif name == "on_stop":
            check_choice(value, name, ("wait", "flush", "drop"))
            self.on_stop = value
        elif name == "name":
            _check_type(value, name, str, "name='send-mail'")
            self.name = value
        elif name == "retry":
            _check_type(value, name, Retry, "retry=Retry(3)")
            self.retry = value
        elif name == "context":
            _check_type(value, name, Context, "context=contextvars.copy_context()")
        elif not isinstance(value, bool):
            raise ValueError(f"inline cannot be {show(value)}; choose one of True, False, None")


def check_keyless(callback: object, given: Any) -> None:
    """Check the callback and options of a map, before any item is read."""
    for name in _KeyOptions.__annotations__:
        if name in given:
            raise TypeError(
                f"map takes no {name}, since all its jobs would share one key; leave it out, and "
                "pass window=1 if the items must run one at a time"
            )
    Options(callback, given)


def check_key(key: object, name: str = "key") -> None:
    try:
        hash(key)
    except TypeError:
        raise TypeError(
            f"{name} must be hashable, but {show(key)} is not; use a string, a number or a tuple"
        ) from None


def _check_type(value: object, name: str, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__}, not {show(value)}; write, for example, {example}"
        )


def _why_unknown(name: str) -> str:
    if name in SeriesOptions.__annotations__:
        return (
            f"{name!r} is an option of the trigger, not of the job; write, for example, "
            f"Every(60, {name}=...) or Cron('0 * * * *', {name}=...)"
        )
    known = list(JobOptions.__annotations__)
    guess = get_close_matches(name, known, n=1, cutoff=0.75)
    return (
        f"there is no option {name!r}{f' (did you mean {guess[0]!r}?)' if guess else ''}; the "
        f"options are {', '.join(known)}. To give the callback a keyword argument, pass "
        f"functools.partial(callback, {name}=...)"
    )

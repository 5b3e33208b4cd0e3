"""The keyword options of `schedule`, and their checks."""

import sys
from collections.abc import Callable, Hashable
from contextvars import Context, copy_context
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from ._callbacks import Place, place_of
from ._checks import Duration, check_choice, show, to_seconds
from ._policy import Retry

if TYPE_CHECKING:
    from ._ledger import Ledger

OnConflict: TypeAlias = Literal["error", "replace", "keep"]
OnStop: TypeAlias = Literal["wait", "flush", "drop"]


class JobOptions(TypedDict, total=False):
    key: Hashable | None
    on_conflict: OnConflict
    name: str | None
    timeout: Duration | None
    retry: Retry | None
    max_lateness: Duration | None
    inline: bool | None
    on_stop: OnStop | None
    context: Context | None


_NAMES = frozenset(JobOptions.__annotations__)


class Loan:
    """Ties a job to its owner in a layer above, which counts attempts and holds the key itself."""

    def __init__(self, attempt: int, on_vacate: Callable[[Any], None]) -> None:
        self.attempt = attempt
        self._on_vacate = on_vacate
        # The job, and later its run. Whichever lets go last tells the owner.
        self.holders = 1

    def let_go(self, job: object) -> None:
        """Call with the ledger's lock held."""
        self.holders -= 1
        if not self.holders:
            self._on_vacate(job)


class Options:
    """A job's checked options. A scheduler's jobs without any share one of three instances."""

    __slots__ = (
        "context",
        "key",
        "ledger",
        "loan",
        "max_lateness",
        "name",
        "on_conflict",
        "on_stop",
        "place",
        "retry",
        "timeout",
    )

    ledger: "Ledger"  # Set by `Ledger.adopt`. Here, because a slot in each job would cost more.

    def __init__(self, place: Place) -> None:
        self.place = place
        self.key: Hashable | None = None
        self.on_conflict: OnConflict = "error"
        self.name: str | None = None
        self.timeout: float | None = None
        self.retry: Retry | None = None
        self.max_lateness: float | None = None
        self.on_stop: OnStop | None = None
        self.context: Context | None = None
        self.loan: Loan | None = None

    def take_context(self) -> Context:
        """The job's own context. The options outlive the job, so they do not keep it."""
        given, self.context = self.context, None
        context = copy_context() if given is None else given.copy()
        if context and (sniffio := sys.modules.get("sniffio")):
            # `anyio.run` notes its back end there, and the job's loop may be of another kind.
            library = getattr(sniffio, "current_async_library_cvar", None)
            if library is not None and context.get(library) == "trio":
                context.run(library.set, None)
        return context


def to_options(callback: object, given: JobOptions) -> Options:
    """Check a callback and its options."""
    options = Options(place_of(callback, given.get("inline")))
    for name, value in given.items():
        if name == "key":
            check_key(value)
            options.key = value
        else:
            _set_option(options, name, value)
    return options


def check_key(key: object) -> None:
    try:
        hash(key)
    except TypeError:
        raise TypeError(
            f"key must be hashable, but {show(key)} is not; use a string, a number or a tuple"
        ) from None


def _set_option(options: Options, name: str, value: Any) -> None:
    if name not in _NAMES:
        raise TypeError(_why_unknown(name))
    if name == "on_conflict":
        check_choice(value, name, ("error", "replace", "keep"))
        options.on_conflict = value
    elif value is None:
        return
    elif name == "timeout":
        options.timeout = to_seconds(value, name)
    elif name == "max_lateness":
        options.max_lateness = to_seconds(value, name)
    elif name == "on_stop":
        check_choice(value, name, ("wait", "flush", "drop"))
        options.on_stop = value
    elif name == "name":
        _check_type(value, name, str, "name='send-mail'")
        options.name = value
    elif name == "retry":
        _check_type(value, name, Retry, "retry=Retry(3)")
        options.retry = value
    elif name == "context":
        _check_type(value, name, Context, "context=contextvars.copy_context()")
        options.context = value
    elif not isinstance(value, bool):
        raise ValueError(f"inline cannot be {show(value)}; choose one of True, False, None")


def _check_type(value: object, name: str, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__}, not {show(value)}; write, for example, {example}"
        )


def _why_unknown(name: str) -> str:
    known = list(JobOptions.__annotations__)
    guess = get_close_matches(name, known, n=1, cutoff=0.75)
    return (
        f"there is no option {name!r}{f' (did you mean {guess[0]!r}?)' if guess else ''}; the "
        f"options are {', '.join(known)}. To give the callback a keyword argument, pass "
        f"functools.partial(callback, {name}=...)"
    )

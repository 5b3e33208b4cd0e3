"""Whether, and when, to try again."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from aiodefer._callbacks import is_fatal, leaves
from aiodefer._checks import MAX_SECONDS, Duration, check_count, check_flag, show, to_seconds
from aiodefer._log import Subject, logger

from .recurring import entropy, set_fields, show_code

ErrorFilter: TypeAlias = type[Exception] | tuple[type[Exception], ...] | Callable[[Any], object]


# For an argument whose default depends on `backoff`.
_UNSET: Any = object()

_USUAL_CAP = 60.0


@dataclass(frozen=True, init=False, repr=False)
class Retry:
    """Try a failed run again, with capped exponential backoff or after the waits that you list.

    The wait after attempt n is `min(max_backoff, backoff * factor ** (n - 1))`. A sequence as
    `backoff` is followed as written, and its last wait repeats: it has no factor, cap or
    randomness unless you pass them.

    Args:
        attempts: How many there may be, the first included. A sequence does not change this.
        backoff: The wait after the first attempt, or a sequence of waits.
        factor: What each further failure multiplies the wait by, once a sequence has run out.
            By default 2.
        max_backoff: The longest wait. By default 60 s, or 60 times a `backoff` that is longer.
        randomize: Draw each wait from its upper half, so that jobs which failed together do not
            come back together. By default on.
        on: The errors worth retrying: an exception type, a tuple of them, or a predicate. An
            exception group is retried if this accepts the group, or each of its leaves.
    """

    attempts: int
    backoff: float | tuple[float, ...]
    factor: float
    max_backoff: float
    randomize: bool
    on: ErrorFilter

    def __init__(
        self,
        attempts: int = 3,
        *,
        backoff: Duration | Sequence[Duration] = 1.0,
        factor: float = _UNSET,
        max_backoff: Duration = _UNSET,
        randomize: bool = _UNSET,
        on: ErrorFilter = Exception,
    ) -> None:
        waits = _to_backoff(backoff)
        if factor is _UNSET:
            factor = 1.0 if isinstance(waits, tuple) else 2.0
        if randomize is _UNSET:
            randomize = not isinstance(waits, tuple)
        if max_backoff is _UNSET:
            max_backoff = _default_cap(waits)
        if isinstance(factor, bool) or not isinstance(factor, int | float):
            raise TypeError(f"factor must be a number, not {show(factor)}; 2 doubles each wait")
        if not 1 <= factor < math.inf:
            raise ValueError(
                f"factor must be finite and at least 1, not {show(factor)}; 1 keeps waits equal"
            )
        check_flag(randomize, "randomize")
        set_fields(
            self,
            attempts=check_count(attempts, "attempts"),
            backoff=waits,
            factor=factor,
            max_backoff=to_seconds(max_backoff, "max_backoff"),
            randomize=randomize,
            on=_to_filter(on),
        )

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        if self.max_backoff == _default_cap(self.backoff) == MAX_SECONDS:
            del values["max_backoff"]  # No cap, but the longest of all delays.
        arguments = ", ".join(f"{name}={show_code(value)}" for name, value in values.items())
        return f"{type(self).__qualname__}({arguments})"

    def _allows(self, attempt: int, error: BaseException) -> bool:
        """Whether another attempt follows this one. Runs the user's predicate, which may raise."""
        if attempt >= self.attempts:
            return False
        if not isinstance(error, BaseExceptionGroup):
            return self._accepts(error)
        # A predicate that was written for the leaves may read what a group does not have.
        with suppress(Exception):
            if self._accepts(error):
                return True
        return all(self._accepts(leaf) for leaf in leaves(error))

    def _accepts(self, error: BaseException) -> bool:
        if isinstance(self.on, type | tuple):
            return isinstance(error, self.on)
        return bool(self.on(error))

    def _wait_after(self, attempt: int) -> float:
        waits = self.backoff if isinstance(self.backoff, tuple) else (self.backoff,)
        turn = min(attempt, len(waits))
        base = waits[max(0, turn - 1)]
        try:
            wait = min(self.max_backoff, base * math.pow(self.factor, attempt - turn))
        except OverflowError:
            wait = self.max_backoff if base else 0.0
        return entropy.uniform(wait / 2, wait) if self.randomize else wait


def wait_before_retry(
    retry: Retry | None, attempt: int, error: Exception, subject: Subject
) -> float | None:
    """The wait after this failed attempt, or None if it was the last.

    Runs the user's predicate. If that raises there is no retry, and only an exit propagates.
    """
    try:
        if retry is not None and retry._allows(attempt, error):
            return retry._wait_after(attempt)
    except BaseException as raised:
        logger.exception("the retry predicate of %s failed on %s", subject, show(error))
        if is_fatal(raised):
            raise
    return None


def _to_backoff(backoff: object) -> float | tuple[float, ...]:
    if not isinstance(backoff, Sequence) or isinstance(backoff, str | bytes | bytearray):
        return to_seconds(backoff, "backoff")
    if not backoff:
        raise ValueError(
            f"backoff must hold at least one wait, but is {show(backoff)}; "
            "write, for example, backoff=[5, 300, 1800]"
        )
    return tuple(to_seconds(wait, f"backoff[{index}]") for index, wait in enumerate(backoff))


def _default_cap(backoff: float | tuple[float, ...]) -> float:
    if isinstance(backoff, tuple):
        return MAX_SECONDS
    return _USUAL_CAP if backoff <= _USUAL_CAP else min(60 * backoff, MAX_SECONDS)


def _to_filter(on: object) -> object:
    if isinstance(on, list | set | frozenset):
        on = tuple(on)
    if isinstance(on, type | tuple):
        kinds = on if isinstance(on, tuple) else (on,)
        if all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            return on
    elif callable(on) and not inspect.iscoroutinefunction(on):
        return on
    raise TypeError(
        f"on must be an exception type, a tuple of them or a sync predicate, not {show(on)}; "
        "write, for example, on=(OSError, TimeoutError)"
    )

"""Whether, and when, to try again."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from aiodefer._callbacks import is_fatal
from aiodefer._checks import Duration, check_count, show, to_seconds
from aiodefer._log import Subject, logger

from .recurring import entropy, set_fields

ErrorFilter: TypeAlias = type[Exception] | tuple[type[Exception], ...] | Callable[[Any], object]


@dataclass(frozen=True, init=False)
class Retry:
    """Try a failed run again, with capped exponential backoff.

    The wait after attempt n is `min(max_backoff, backoff * factor ** (n - 1))`.

    Args:
        attempts: How many there may be, the first included.
        backoff: The wait after the first attempt.
        factor: What each further failure multiplies the wait by.
        max_backoff: The longest wait.
        randomize: Draw each wait from its upper half, so that jobs which failed together do not
            come back together.
        on: The errors worth retrying: an exception type, a tuple of them, or a predicate.
    """

    attempts: int
    backoff: float
    factor: float
    max_backoff: float
    randomize: bool
    on: ErrorFilter

    def __init__(
        self,
        attempts: int = 3,
        *,
        backoff: Duration = 1.0,
        factor: float = 2.0,
        max_backoff: Duration = 60.0,
        randomize: bool = True,
        on: ErrorFilter = Exception,
    ) -> None:
        if isinstance(factor, bool) or not isinstance(factor, int | float):
            raise TypeError(f"factor must be a number, not {show(factor)}; 2 doubles each wait")
        if not 1 <= factor < math.inf:
            raise ValueError(
                f"factor must be finite and at least 1, not {show(factor)}; 1 keeps waits equal"
            )
        if not isinstance(randomize, bool):
            raise TypeError(f"randomize is a flag, not {show(randomize)}; pass True or False")
        set_fields(
            self,
            attempts=check_count(attempts, "attempts"),
            backoff=to_seconds(backoff, "backoff"),
            factor=factor,
            max_backoff=to_seconds(max_backoff, "max_backoff"),
            randomize=randomize,
            on=_to_filter(on),
        )

    def _allows(self, attempt: int, error: BaseException) -> bool:
        """Whether another attempt follows this one. Runs the user's predicate, which may raise."""
        if attempt >= self.attempts:
            return False
        if isinstance(self.on, type | tuple):
            return isinstance(error, self.on)
        return bool(self.on(error))

    def _wait_after(self, attempt: int) -> float:
        try:
            wait = min(self.max_backoff, self.backoff * math.pow(self.factor, attempt - 1))
        except OverflowError:
            wait = self.max_backoff if self.backoff else 0.0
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
        logger.exception(
            "the retry predicate of %s failed on %s", subject, show(error), extra=subject.extra
        )
        if is_fatal(raised):
            raise
    return None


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

"""How far a run says that it has come."""

import sys
from dataclasses import dataclass
from numbers import Integral, Real

from aiodefer._checks import show

_MAX_MESSAGE_LENGTH = 200


@dataclass(frozen=True, slots=True)
class JobProgress:
    """A job's latest call of `current_run().report`. `str(progress)` puts it in words.

    Attributes:
        done: How much of the work is done, in any unit.
        total: How much there is in all, if that is known.
        message: What the job is doing, in at most 200 characters.
    """

    done: float
    total: float | None = None
    message: str | None = None

    def __str__(self) -> str:
        amounts = " of ".join(
            f"{each:,.12g}" for each in (self.done, self.total) if each is not None
        )
        return f"{amounts}: {self.message}" if self.message else amounts


def to_progress(done: object, total: object, message: object) -> JobProgress:
    """Check the arguments of `report`."""
    if not (message is None or isinstance(message, str)):
        raise TypeError(f"message must be a str, not {show(message)}; convert it with str()")
    return JobProgress(
        _to_amount(done, "done"),
        None if total is None else _to_amount(total, "total"),
        message and message[:_MAX_MESSAGE_LENGTH],
    )


def _to_amount(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | Real):
        raise TypeError(f"{name} must be a number, not {show(value)}; pass an int or a float")
    if value < 0 or not value <= sys.float_info.max:
        raise ValueError(
            f"{name} must be finite and not negative, but is {show(value)}; pass a count, and "
            "None for a total that is unknown"
        )
    return int(value) if isinstance(value, int | Integral) else float(value)

"""A callback's request to be called again later."""

from datetime import datetime
from functools import partial
from typing import Any

from aiodefer._callbacks import leaves
from aiodefer._checks import Duration, check_flag, to_moment


class Snooze(Exception):
    """Raise it in a callback to put the job back, as if this attempt had not been made.

    It is no failure: `on_error` is not called, and no retry is used.

    Args:
        delay: How long to wait, or an aware datetime to wait for.
        hold_limit: Also keep the job's whole group from starting until then, as for a 429.
    """

    def __init__(self, delay: Duration | datetime, hold_limit: bool = False) -> None:
        check_flag(hold_limit, "hold_limit")
        self.delay = to_moment(delay, "the delay of a Snooze")
        self.hold_limit = hold_limit
        super().__init__(self.delay)

    def __reduce__(self) -> tuple[Any, ...]:
        # So that it can come back from a process pool.
        return partial(type(self), self.delay, self.hold_limit), ()


def snooze_in(error: BaseException) -> Snooze | None:
    """The snooze that `error` amounts to: itself, or the first of a group that has nothing else."""
    snoozes = []
    for each in leaves(error):
        # A subclass that skips `Snooze.__init__` names no time, and so is an ordinary failure.
        if not (isinstance(each, Snooze) and {"delay", "hold_limit"} <= vars(each).keys()):
            return None
        snoozes.append(each)
    return snoozes[0]

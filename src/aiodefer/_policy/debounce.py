"""One run after a burst of calls."""

from dataclasses import dataclass

from aiodefer._checks import Duration, to_seconds


@dataclass(frozen=True, init=False)
class Debounce:
    """Run once the calls for a key have paused, with the arguments of the last one.

    Args:
        wait: How long after the last call the job runs.
        max_wait: The longest that further calls can put it off, counted from the first.
    """

    wait: float
    max_wait: float | None

    def __init__(self, wait: Duration, *, max_wait: Duration | None = None) -> None:
        # Most programs build one for every call, so it goes around the frozen `__setattr__`.
        fields = self.__dict__
        fields["wait"] = to_seconds(wait, "wait")
        fields["max_wait"] = None if max_wait is None else to_seconds(max_wait, "max_wait")

    def _deadline(self, first_call: float, last_call: float) -> float:
        deadline = last_call + self.wait
        if self.max_wait is not None and deadline > first_call + self.max_wait:
            return first_call + self.max_wait
        return deadline

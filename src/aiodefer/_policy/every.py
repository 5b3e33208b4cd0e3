"""A series with a fixed period."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Unpack

from aiodefer._checks import Duration, check_choice, to_moment, to_seconds

from .recurring import Recurring, SeriesOptions, set_fields


@dataclass(frozen=True, init=False, repr=False)
class Every(Recurring):
    """Run again and again, on the monotonic clock.

    Args:
        period: The time between runs.
        first: A delay or an aware datetime for the first slot. By default, one period from now.
        mode: `"rate"` puts slot n at first + n * period, so it never drifts. `"delay"` waits a
            period after each run ends.
        jitter: Adds up to this long to each run, without shifting later slots.
        times: Ends the series after this many runs.
        until: Ends the series after the last slot at or before this aware datetime.
        overlap: For a slot that finds the last run unfinished: `"skip"` it, `"queue"` one run,
            or `"allow"` both at once.
        missed: When several slots have passed: `"coalesce"` them into one run, or run `"all"`.
    """

    period: float = 0.0
    first: float | datetime | None = None
    mode: Literal["rate", "delay"] = "rate"

    def __init__(
        self,
        period: Duration,
        *,
        first: Duration | datetime | None = None,
        mode: Literal["rate", "delay"] = "rate",
        **series: Unpack[SeriesOptions],
    ) -> None:
        check_choice(mode, "mode", ("rate", "delay"))
        set_fields(
            self,
            period=to_seconds(period, "period", positive=True),
            first=None if first is None else to_moment(first, "first"),
            mode=mode,
        )
        self._set_series_options(series)

    def __repr__(self) -> str:
        arguments = [repr(self.period)]
        if self.first is not None:
            arguments.append(f"first={self.first!r}")
        if self.mode != "rate":
            arguments.append(f"mode={self.mode!r}")
        return self._describe(*arguments)

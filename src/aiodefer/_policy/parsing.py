"""A trigger from the text of a setting, in whichever form that is."""

import re
from contextlib import suppress
from datetime import UTC, tzinfo
from typing import Unpack

from aiodefer._checks import show
from aiodefer._errors import CronError

from .cron.trigger import Cron
from .cron.zone import to_zone
from .every import Every
from .pasting import unpaste
from .periods import PERIOD_FORMS, read_period
from .recurring import SeriesOptions
from .rrule.lines import looks_like_rule
from .rrule.recurrence import Recurrence
from .rrule.trigger import RRule

_FORMS = (
    f"write a period such as {PERIOD_FORMS}; a cron expression such as '30 2 * * *'; "
    "or a rule such as 'FREQ=WEEKLY;BYDAY=MO'"
)


def parse_trigger(
    text: str, *, tz: str | tzinfo = "UTC", **series: Unpack[SeriesOptions]
) -> Every | Cron | RRule:
    """The trigger that a setting stands for: a period, a cron expression or a recurrence rule.

    Args:
        text: Such as `5m`, `1h30m`, `90 seconds`, `PT30S`, `every 5m`, `@every 5m`,
            `rate(5 minutes)`, `30 2 * * *` or `FREQ=WEEKLY;BYDAY=MO`.
        tz: The zone of an expression or a rule. UTC gives way to a zone that the text names, and
            for a rule to that of `start`.
        series: The options of a series, as for `Every`.

    Raises:
        ValueError: The text is in none of these forms. A bare number is not, as it has no unit.
    """
    if not isinstance(text, str):
        raise ValueError(f"a trigger's text must be a str, not {show(text)}; {_FORMS}")
    zone = to_zone(tz)
    if looks_like_rule(text):
        needs_tz = zone is not UTC  # The default must not stand in for a TZID that is unknown.
        if not needs_tz and series.get("start") is None:
            with suppress(ValueError, ImportError):  # RRule puts it better.
                needs_tz = Recurrence(text).zone is None
        return RRule(text, tz=zone if needs_tz else None, **series)
    if (period := read_period(text)) is not None:
        return Every(period, **series)
    try:
        return Cron(text, tz=zone, **series)
    except CronError as error:
        if re.search(r"[*?]|^(@(?!every)|cron|tz)|^([0-9]\S* +){4}", unpaste(text)[:200].lower()):
            raise CronError(f"{error}. For a trigger, {_FORMS}") from None
    raise ValueError(f"{show(text)} is not a trigger; {_FORMS}")

"""What a rule's age costs, and how long a year of missed slots holds the loop."""

from datetime import UTC, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import aiodefer  # `--before` may name 0.1, which lacks some of the names.
from aiodefer import Cron, Scheduler, current_run
from aiodefer.testing import ManualClock

from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..meters import Stopwatch, cpu_per_call
from .rows import CPU_PER_CALL

CATCHING_UP = Figure("Time to catch up", "ms")

_TODAY = datetime(2026, 1, 5, tzinfo=ZoneInfo("Europe/Berlin"))
_MINUTE = timedelta(minutes=1)

_asking = partial(Entrant, size=10_000, loop="none")


@case(
    (
        Row(CPU_PER_CALL, _asking(name), _asking("today"), Target("≤", 3))
        for name in ("30-years", "30-years-counted")
    ),
    is_opt_in=True,
)
async def rule_age(entrant: Entrant) -> Reading:
    """CPU of `RRule.next_after` for a rule that began 30 years ago, against one that began today.

    Weekdays at 09:00 in Europe/Berlin, asked at instants 37 minutes apart. The counted rule has a
    `COUNT` that is not used up. The first call is included, and building the rule is not.
    """
    start = _TODAY if entrant.name == "today" else _TODAY.replace(year=_TODAY.year - 30)
    count = ";COUNT=100000" if entrant.name.endswith("counted") else ""
    rule = aiodefer.RRule(f"FREQ=WEEKLY;BYDAY=MO,TU,WE,TH,FR;BYHOUR=9{count}", start=start)
    instants = [_TODAY.astimezone(UTC) + 37 * number * _MINUTE for number in range(entrant.size)]
    cpu, answers = cpu_per_call(rule.next_after, [(each,) for each in instants])
    cron = Cron("0 9 * * MON-FRI", tz="Europe/Berlin")
    require(answers == [cron.next_after(each) for each in instants], "an answer was not cron's")
    return {CPU_PER_CALL: cpu}


_EACH_MINUTE = {
    "Cron": lambda: Cron("* * * * *", tz="Europe/Berlin"),
    "RRule": lambda: aiodefer.RRule("FREQ=MINUTELY", start=_TODAY),
    "Cron-skip": lambda: Cron("* * * * *", tz="Europe/Berlin", skip=lambda slot: slot.hour == 3),
    "Calendar": lambda: aiodefer.Calendar(
        lambda moment: moment.replace(second=0, microsecond=0) + _MINUTE
    ),
}


@case(
    (Row(CATCHING_UP, Entrant(name, 365), Entrant("Cron", 365)) for name in list(_EACH_MINUTE)[1:]),
    is_opt_in=True,
)
async def missed_year(entrant: Entrant) -> Reading:
    """Real time from a year's suspend to the one run of a per-minute series, against `Cron`.

    The loop is held for no longer than that. The run must be that of the latest slot.
    """
    clock, seen = ManualClock(_TODAY), []

    async def note_the_slot() -> None:
        seen.append(current_run().slot_at)

    async with Scheduler(clock=clock) as scheduler:
        await scheduler.schedule(_EACH_MINUTE[entrant.name](), note_the_slot)
        watch = Stopwatch()
        clock.jump(timedelta(days=entrant.size))
        await clock.advance(0)
        duration = watch.wall()
    require(seen == [clock.now()], "it did not run once, for the latest slot")
    return {CATCHING_UP: duration}


CASES = [rule_age, missed_year]

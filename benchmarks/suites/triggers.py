"""What debounce and cron cost, and how fast a test can pass a year."""

from datetime import UTC, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

from cronsim import CronSim

from aiodefer import Cron, Every, Scheduler
from aiodefer.testing import ManualClock

from ..contenders.in_memory import open_contender
from ..harness.cases import Entrant, Figure, Reading, Row, Target, case, require
from ..meters import RunCounter, Stopwatch, cpu_per_call
from ..workloads import HOUR, in_turns, shuffled
from .rows import CPU_PER_CALL, on_both_loops

DURATION = Figure("Time for all runs", "ms")

_asking = partial(Entrant, loop="none")


@case(on_both_loops(CPU_PER_CALL, 100_000, (0.9, 1.8)))
async def debounce(entrant: Entrant) -> Reading:
    """CPU of 100,000 debounce calls over 1,000 keys, against a dict of `call_later` handles.

    The keys come in a fixed random order, over and over, 100 calls in a turn of the loop. Each
    call builds its `Debounce(0.5)`. The runs and the clean-up are counted. Every key must run
    once, with its last argument.
    """
    keys = shuffled([f"key:{number}" for number in range(max(1, entrant.size // 100))])
    calls = [(keys[number % len(keys)], number) for number in range(entrant.size)]
    counter, delivered = RunCounter(), {}

    async def deliver(key: str, value: int) -> None:
        delivered[key] = value
        await counter.job()

    async with open_contender(entrant.name) as contender:
        watch = Stopwatch()
        async for some in in_turns(calls):
            await contender.debounce(some, 0.5, deliver)
        await counter.wait_for(len(keys))
    cpu = watch.cpu()
    counter.require(len(keys))
    require(delivered == dict(calls), "a key did not get its last argument")
    return {CPU_PER_CALL: cpu / entrant.size}


@case(
    [Row(CPU_PER_CALL, _asking("aiodefer", 10_000), _asking("cronsim", 10_000), Target("≤", 2))],
    is_opt_in=True,
)
async def next_after(entrant: Entrant) -> Reading:
    """CPU of `Cron.next_after` for `*/5 * * * *` in UTC, against plain cronsim.

    The instants are 37 s apart. The `Cron` is built once. Cronsim answers about a given instant
    through `next(CronSim(expression, instant))`, which parses the expression each time.
    """
    expression, step = "*/5 * * * *", timedelta(minutes=5)
    first = datetime(2025, 6, 1, tzinfo=UTC)
    instants = [first + timedelta(seconds=37 * number) for number in range(entrant.size)]

    def ask_cronsim(instant: datetime) -> datetime:
        return next(CronSim(expression, instant))

    ask = Cron(expression).next_after if entrant.name == "aiodefer" else ask_cronsim
    cpu, answers = cpu_per_call(ask, [(each,) for each in instants])
    expected = [each - (each - first) % step + step for each in instants]
    require(answers == expected, "an answer was not the next multiple of five minutes")
    return {CPU_PER_CALL: cpu}


_MOMENTS = {
    "ordinary-day": datetime(2025, 6, 15, 1, tzinfo=UTC),
    "spring-gap": datetime(2025, 3, 30, 1, tzinfo=UTC),
    "autumn-fold": datetime(2025, 10, 26, 1, tzinfo=UTC),
}


@case(
    (
        Row(CPU_PER_CALL, _asking(name, 7200), _asking("ordinary-day", 7200), Target("≤", 10))
        for name in ("spring-gap", "autumn-fold")
    ),
    is_opt_in=True,
)
async def clock_change(entrant: Entrant) -> Reading:
    """CPU of `next_after` for a per-second expression beside a clock change, against a plain day.

    `* * * * * *` in Europe/Berlin, asked at each second from an hour before the change to an hour
    after it. Every answer must be one second on.
    """
    second, zone = timedelta(seconds=1), ZoneInfo("Europe/Berlin")
    first = _MOMENTS[entrant.name] - entrant.size // 2 * second
    instants = [first + number * second for number in range(entrant.size)]
    cron = Cron("* * * * * *", tz=zone)
    cpu, answers = cpu_per_call(cron.next_after, [(each.astimezone(zone),) for each in instants])
    steps = {answer - instant for answer, instant in zip(answers, instants, strict=True)}
    require(steps == {second}, "an answer was not the next second")
    return {CPU_PER_CALL: cpu}


@case((Row(DURATION, Entrant(name, 365 * 24)) for name in ("Every", "Cron")), is_opt_in=True)
async def simulated_year(entrant: Entrant) -> Reading:
    """Real time that a year of an hourly job takes on `ManualClock`.

    One call of `advance`, with `Every(3600)` or with `Cron("0 * * * *", tz="Europe/Berlin")`.
    Each of the 8,760 runs must see its own hour on the clock.
    """
    clock, seen = ManualClock(), []
    trigger = Every(HOUR) if entrant.name == "Every" else Cron("0 * * * *", tz="Europe/Berlin")

    async def note_the_hour() -> None:
        seen.append(clock.monotonic() / HOUR)

    async with Scheduler(clock=clock) as scheduler:
        await scheduler.schedule(trigger, note_the_hour)
        watch = Stopwatch()
        await clock.advance(entrant.size * HOUR)
        duration = watch.wall()
    require(seen == list(range(1, entrant.size + 1)), "it did not run once on every hour")
    return {DURATION: duration}


CASES = [debounce, next_after, clock_change, simulated_year]

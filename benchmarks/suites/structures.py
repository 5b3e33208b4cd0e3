"""What the timer structures cost without a scheduler, from a thousand timers to a million."""

from collections.abc import Callable
from functools import partial
from math import ceil
from pathlib import Path
from statistics import median

from aiodefer.timers import DeadlineQueue

from ..chart import draw_panels
from ..contenders.structures import STRUCTURES, WHEELS, StillClock
from ..harness.cases import Entrant, Figure, Reading, Readings, Row, Target, case, require
from ..meters import Stopwatch, cpu_per_call
from ..workloads import random_delays, shuffled

SCHEDULE = Figure("Schedule", "µs")
RESCHEDULE = Figure("Reschedule", "µs")
CANCEL = Figure("Cancel", "µs")
EXPIRE = Figure("Expire", "µs")
OPERATIONS = (SCHEDULE, RESCHEDULE, CANCEL, EXPIRE)

SIZES = (1000, 10_000, 100_000, 1_000_000)

_entrant = partial(Entrant, loop="none")

_SPAN = 60.0
_POLLS = 100


def _time_one_life(timers, delays: list, pass_a_hundredth: Callable[[], list]) -> Reading:
    """CPU per timer to schedule all, move a tenth, cancel half, and let the rest expire."""
    size, reading = len(delays), {}
    reading[SCHEDULE], ids = cpu_per_call(
        timers.schedule, list(zip(delays, range(size), strict=True))
    )
    order = shuffled(range(size))
    moved, cancelled, kept = order[: ceil(size / 10)], order[size // 2 :], order[: size // 2]

    moves = [(ids[each], delays[-each]) for each in moved]
    reading[RESCHEDULE], answers = cpu_per_call(timers.reschedule, moves)
    require(all(answers), "a timer could not be moved")
    reading[CANCEL], answers = cpu_per_call(timers.cancel, [(ids[each],) for each in cancelled])
    require(all(answers), "a timer could not be cancelled")

    watch = Stopwatch()
    fired = [value for _ in range(_POLLS + 1) for value in pass_a_hundredth()]
    reading[EXPIRE] = watch.cpu() / max(1, len(kept))
    require(sorted(fired) == sorted(kept), "the timers that fired were not those that were left")
    return reading


def _time_lives(live_once: Callable[[], Reading], size: int) -> Reading:
    """A small structure's life is too short to time just once."""
    lives = [live_once() for _ in range(min(20, ceil(50_000 / size)))]
    return {figure: median(each[figure] for each in lives) for figure in OPERATIONS}


@case(
    (
        Row(figure, _entrant(name, 1_000_000), _entrant(name, 10_000), Target("≤", 2))
        for name in WHEELS
        for figure in OPERATIONS
    ),
    rounds=2,
    is_opt_in=True,
)
async def wheel_operations(entrant: Entrant) -> Reading:
    """CPU per operation on a wheel by itself, at 1,000,000 timers against 10,000.

    The timers get random delays of up to 60,000 ticks. A random tenth are moved, a random half are
    cancelled, and the rest expire over 100 calls of `advance`. Each figure is the mean over its
    phase. A small wheel goes through this several times, and gives the median.
    """
    ticks = int(_SPAN * 1000)
    delays = [ceil(each) for each in random_delays(entrant.size, 0, ticks)]

    def live_once() -> Reading:
        wheel = STRUCTURES[entrant.name]()
        return _time_one_life(wheel, delays, partial(wheel.advance, ticks // _POLLS))

    return _time_lives(live_once, entrant.size)


def _draw(readings: Readings, path: Path) -> None:
    panels = {figure.label: {name: [] for name in STRUCTURES} for figure in OPERATIONS}
    for entrant, rounds in readings.items():
        for label, lines in panels.items():
            lines[entrant.name].append((entrant.size, median(each[label] for each in rounds) * 1e6))
    draw_panels(panels, "timers in a DeadlineQueue", "µs of CPU per timer", path)


@case(
    (
        Row(figure, _entrant(name, size), _entrant("heap", size))
        for figure in OPERATIONS
        for size in SIZES
        for name in WHEELS
    ),
    rounds=2,
    is_opt_in=True,
    draw=_draw,
)
async def wheel_or_heap(entrant: Entrant) -> Reading:
    """CPU per operation of each wheel against the heap: below 1x the wheel wins.

    As `wheel_operations`, but in seconds through a `DeadlineQueue`, which is how the heap can be
    driven. The heap deletes lazily, so what a move or a cancel leaves behind is paid for by the
    rebuild within the cancelling, or by the expiry. This case draws the chart.
    """
    delays = random_delays(entrant.size, 0, _SPAN)

    def live_once() -> Reading:
        clock = StillClock()
        queue = DeadlineQueue(timers=STRUCTURES[entrant.name](), clock=clock)

        def pass_a_hundredth() -> list:
            clock.skip(_SPAN / _POLLS)
            return queue.poll()

        return _time_one_life(queue, delays, pass_a_hundredth)

    return _time_lives(live_once, entrant.size)


CASES = [wheel_operations, wheel_or_heap]
